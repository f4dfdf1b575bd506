"""PostgreSQL's client programs."""

from pgdurable_celery.local import binaries


def program(site, name):
    """Of the server's own version, as pg_dump insists."""
    return binaries.postgres(int(site.value("SHOW server_version_num")) // 10_000) / name
