"""A fresh database and an empty Redis for one turn, and the clock: the `steps` table."""

import contextlib
import time
from urllib.parse import urlsplit

import psycopg
import redis

from bench import step
from pgdurable_celery.local import servers


class Site:
    def __init__(self, url, redis_url, folder):
        self.url, self.redis_url, self.folder = url, redis_url, folder
        self.environment = {"BENCH_DATABASE_URL": url, "BENCH_REDIS_URL": redis_url}
        self.database = psycopg.connect(url, autocommit=True)
        self.database.execute(step.SCHEMA)

    def value(self, query, *params):
        return self.database.execute(query, params or None).fetchone()[0]

    def time(self, submit, steps):
        """Seconds from just before `submit()` to the last of so many steps."""
        self.database.execute("TRUNCATE steps")
        began = self.value("SELECT clock_timestamp()")
        submit()
        while (done := self.value("SELECT count(*) FROM steps")) < steps:
            time.sleep(0.1)
        assert done == steps
        return (self.value("SELECT max(at) FROM steps") - began).total_seconds()


@contextlib.contextmanager
def sites():
    """Yields a context manager for a site, on private servers with PostgreSQL's defaults (fsync on)."""
    with servers.postgres() as postgres, servers.redis_server() as broker, servers.scratch_folder() as folder:

        @contextlib.contextmanager
        def site():
            redis.Redis.from_url(broker.url).flushall()
            with servers.scratch_database(postgres.url) as conninfo:
                name = psycopg.conninfo.conninfo_to_dict(conninfo)["dbname"]
                made = Site(
                    f"postgresql://postgres@/{name}?{urlsplit(postgres.url).query}", broker.url, folder
                )
                with made.database:
                    yield made

        yield site
