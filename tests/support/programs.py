"""PostgreSQL's client programs."""

import re
import subprocess

from psycopg.conninfo import make_conninfo

from pgdurable_celery.local import binaries


def program(site, name):
    """Of the server's own version, as pg_dump insists."""
    return binaries.postgres(int(site.value("SHOW server_version_num")) // 10_000) / name


def dump_schema(site):
    command = [program(site, "pg_dump"), "--schema-only", "--exclude-table=marks*", site.url]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    # The tests' own trigger is no part of the schema.
    parts = (each for each in re.split(r"(?=--\n-- )", printed.stdout) if "check_transition" not in each)
    return re.sub(r"\\(un)?restrict .*", "", "".join(parts))


def psql(site, *scripts, user=None):
    url = make_conninfo(site.url, user=user)
    options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", *(f"--file={script}" for script in scripts)]
    return subprocess.run([program(site, "psql"), *options, url], capture_output=True, text=True, check=False)
