"""Living in someone's database: its publications, backups, encoding and settings."""

import contextlib
import re
import subprocess
import sys

import pytest
from psycopg.conninfo import make_conninfo

from pgdurable_celery import loop, ref, sleep, sql, task, wait_for_signal
from pgdurable_celery.local import servers
from tests.support import tasks
from tests.support.programs import program
from tests.support.site import Site, cli, wait_until_running
from tests.support.waiting import PATIENCE, until

CHECK_MARKS = """
@app.task(name="tick")
def tick():
    raise ValueError(chr(0x2713))

@app.task(name="say")
def say():
    return chr(0x2713)
"""


@contextlib.contextmanager
def role(site, name, options=""):
    site.rows(f"CREATE ROLE {name} LOGIN {options}")
    try:
        yield make_conninfo(site.url, user=name)
    finally:
        site.rows(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def run_program(site, name, *arguments):
    return subprocess.run([program(site, name), *arguments], capture_output=True, text=True, check=False)


def test_a_publication_of_all_tables_stops_neither_loops_nor_retention(own_fleet):
    fleet = own_fleet(retention=1)
    fleet.rows("CREATE PUBLICATION everything FOR ALL TABLES")
    keyless = """SELECT relname FROM pg_class c WHERE relnamespace = 'df'::regnamespace AND relkind = 'r'
                 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert fleet.rows(keyless) == []
    fleet.worker(concurrency=1)
    assert fleet.result(loop("SELECT $loop.index AS n", ref("loop.index") < 9, min_interval=0)) == [{"n": 9}]
    until(lambda: not fleet.rows("TABLE df._attempts"))


def test_the_remedy_for_a_backup_role_is_given_and_works(site, tag):
    run = site.durable.start("SELECT 1")
    with role(site, f"backup_{tag}", "IN ROLE pg_read_all_data") as url:
        assert "row-level security" in run_program(site, "pg_dump", url).stderr
        remedy = re.search("ALTER ROLE .*;", cli(site.url, "migrate").output)[0]
        assert remedy in cli(site.url, "doctor").output
        site.rows(remedy)
        dumped = run_program(site, "pg_dump", url)
        assert (dumped.returncode, run.id in dumped.stdout) == (0, True)
        assert "ALTER ROLE" not in cli(site.url, "doctor").output


def test_the_remedy_for_a_restore_under_another_owner_is_given_and_works(
    own_postgres, postgres, own_fleet, tmp_path, tag
):
    source, old, archive = Site(own_postgres.url), f"old_{tag}", tmp_path / "dump"
    source.rows(f"CREATE ROLE {old} LOGIN; SELECT df.grant_usage('{old}')")
    graph = (
        wait_for_signal("go").named("wait") & sql("SELECT current_user AS me").set(countdown=3600)
    ) >> sql("SELECT 1 AS n")
    run = Site(make_conninfo(source.url, user=old)).durable.start(graph)
    worker = own_fleet(source.url, database_url=source.url).worker(concurrency=1)
    wait_until_running(run, "wait")
    worker.stop()
    assert run_program(source, "pg_dump", "--format=custom", f"--file={archive}", source.url).returncode == 0

    def restore(url):
        return run_program(source, "pg_restore", "--no-owner", "--no-acl", f"--dbname={url}", archive)

    with servers.scratch_database(postgres.url) as url:
        assert restore(url).returncode
        assert all("lost in a restore" in cli(url, command).output for command in ("migrate", "doctor"))
    admin = Site(postgres.url)
    admin.rows(f"CREATE ROLE {old}")
    with servers.scratch_database(postgres.url) as url:
        assert restore(url).returncode == 0
        fleet = own_fleet(url)
        remedy = re.search(r"SELECT df.reassign_runs.*;", cli(url, "doctor").output)[0]
        assert fleet.value(remedy.replace("the new role", fleet.parameters["user"])) == 1
        admin.rows(f"DROP ROLE {old}")
        fleet.hurry("kind = 'work'")
        fleet.worker(concurrency=1)
        fleet.durable.get(run.id).signal("go")
        assert fleet.durable.get(run.id).result(PATIENCE) == [{"n": 1}]


@pytest.mark.parametrize(("encoding", "first"), [("LATIN1", None), ("WIN1252", 1)])
def test_other_encodings(postgres, own_fleet, tag, encoding, first):
    admin = Site(postgres.url)
    admin.rows(f"CREATE DATABASE db_{tag} ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
    fleet = own_fleet(make_conninfo(postgres.url, dbname=f"db_{tag}"))
    fleet.durable.migrate(first)
    fleet.durable.migrate()
    fleet.worker(
        setup=CHECK_MARKS,
        concurrency=1,
    )
    run = fleet.durable.start(task(tasks.echo, "café") & "SELECT 'é' AS e")
    assert run.result(PATIENCE) == ["café", [{"e": "é"}]]
    assert "`-SQL: SELECT 'é' AS e +" in fleet.value("SELECT df.explain(%s)", run.id)
    assert fleet.failure(task("tick"), attempts=2)[1].message == "\\u2713"
    assert "cannot be stored" in fleet.failure(task("say"))[1].message
    admin.rows(f"DROP DATABASE db_{tag} WITH (FORCE)")


def test_a_django_migration_passes_over_a_database_that_is_not_postgresql():
    program = """
import django
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()
from django.db import connection
from pgdurable_celery.django import MigrateDurable
with connection.schema_editor() as editor:
    MigrateDurable().database_forwards("shop", editor, None, None)
print(connection.introspection.table_names())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_floats_are_whole_whatever_the_server_prints(own_fleet):
    fleet = own_fleet()
    fleet.rows(f"ALTER DATABASE {fleet.parameters['dbname']} SET extra_float_digits = -15")
    fleet.worker(concurrency=1)
    assert fleet.result(sleep(0.1) >> "SELECT 0.1::float8 + 0.2 AS n") == [{"n": 0.1 + 0.2}]


def test_a_server_that_refuses_to_check_its_clients_runs_statements(own_fleet):
    """A value out of range gets the error that Windows gives for any."""
    fleet = own_fleet()
    setup = "from pgdurable_celery.activities import sql; sql._CHECK_CLIENT = sql._CHECK_CLIENT.replace('1000', '-1')"
    fleet.worker(setup=setup, concurrency=1)
    assert fleet.result("SHOW client_connection_check_interval") == [
        {"client_connection_check_interval": "0"}
    ]
