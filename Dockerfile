FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /src/
COPY sql /src/sql
COPY pgdurable_celery /src/pgdurable_celery
RUN pip install --no-cache-dir "/src[flower]" && useradd --create-home --uid 10001 pgdurable

COPY config /config
USER pgdurable
WORKDIR /config
ENV CELERY_APP=pgdurable_celery.app CELERY_CONFIG_MODULE=celeryconfig
CMD ["celery", "worker", "--loglevel=INFO"]
