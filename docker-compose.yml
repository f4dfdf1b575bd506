# A fleet on one machine: POSTGRES_PASSWORD=... docker compose up --scale worker=3
name: pgdurable

x-app: &app
  build: .
  entrypoint: [python, entrypoint.py]
  environment: &environment
    # Not in PGPASSWORD, which libpq would send for every role, whatever .pgpass says.
    PGDURABLE_DATABASE_URL: host=postgres dbname=pgdurable user=pgdurable password='${POSTGRES_PASSWORD:-pgdurable}'
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-pgdurable}
    PGDURABLE_BROKER_URL: redis://redis

x-after-migration: &after-migration
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: pgdurable
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-pgdurable}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP: while it initialises, the server listens on its socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=pgdurable]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    restart: unless-stopped
    # Workflows lose nothing with Redis's data, but your other tasks would.
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  migrate:
    <<: *app
    command: [pgdurable, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: [*app, *after-migration]
    command: [celery, worker, --loglevel=INFO, --concurrency=4]
    stop_grace_period: 1m
    healthcheck:
      test: [CMD-SHELL, "celery inspect ping --destination=celery@$$(hostname)"]
      interval: 30s
      timeout: 15s

  flower:
    <<: [*app, *after-migration]
    command: [pgdurable, flower, --conf=flowerconfig.py]
    environment:
      <<: *environment
      FLOWER_ADDRESS: 0.0.0.0
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:-admin:pgdurable}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s

volumes:
  postgres:
  redis:
