"""The df functions, mostly through the psql scripts in tests/sql."""

import subprocess

import psycopg
import pytest

from pgdurable_celery import break_, http, if_, loop, race, sleep, sql, wait_for_schedule, wait_for_signal
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.local import servers
from tests.support.programs import program, psql
from tests.support.site import ROOT, Site, error_of
from tests.support.waiting import PATIENCE, until

SCRIPTS = ROOT / "tests" / "sql"


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.sql")), ids=lambda path: path.stem)
def test_script(fleet, script):
    ran = psql(fleet, SCRIPTS / "prelude.psql", script)
    assert ran.returncode == 0, ran.stderr


def test_python_and_sql_build_the_same_envelope(site):
    graph = sql("a").named("x") >> if_(
        "c",
        loop(sleep(5) & break_() & 'é\n"', "w"),
        race(wait_for_signal("go", 9), wait_for_schedule("0 9 * * *") >> http("https://example.com", "PUT")),
    )
    expression = """'a' |=> 'x' ~> df.if('c', df.loop(df.join3(df.sleep(5), df.break(), E'é\\n"'), 'w'),
        df.wait_for_signal('go', 9) | (df.wait_for_schedule('0 9 * * *') ~> df.http('https://example.com', 'PUT')))"""
    assert site.value(f"SELECT {expression}") == to_envelope(graph)


def test_a_run_in_another_database_lets_that_be_dropped_soon_after(fleet, postgres, tag):
    admin = Site(postgres.url)
    admin.rows(f'CREATE DATABASE "other {tag}"')
    run = fleet.start_sql(
        f"'CREATE TABLE t AS SELECT current_database() AS name' ~> 'TABLE t', database => 'other {tag}'"
    )
    assert run.result(PATIENCE) == [{"name": f"other {tag}"}]
    assert [attempt.at_least_once for attempt in run.attempts()] == [True, True]
    later = fleet.start_sql(f"df.wait_for_signal('go') ~> 'SELECT 1', database => 'other {tag}'")
    admin.rows(f'DROP DATABASE "other {tag}"')  # PostgreSQL gives other sessions five seconds to leave.
    later.signal("go")
    assert error_of(later).message.startswith(f"Failed to connect to database 'other {tag}'")


def test_a_new_transaction_start_outlives_a_rollback_or_says_what_it_needs(site):
    start = "SELECT df.start('SELECT 1', 'it''s', transaction_mode => 'NEW')"
    with pytest.raises(psycopg.Error, match="CREATE EXTENSION dblink"):
        site.value(start)
    site.rows("CREATE EXTENSION dblink")
    with site.connect() as connection:
        (run_id,) = connection.execute(start).fetchone()
        connection.rollback()
        connection.execute("SET pg_durable.dblink_options = 'port=1'")
        with pytest.raises(
            psycopg.Error, match=r"could not log in through dblink(.|\n)*pg_durable.dblink_options"
        ):
            connection.execute(start)
    assert site.rows("SELECT id, label FROM df.instances") == [(run_id, "it's")]


def test_operators_go_where_they_are_told_and_survive_a_dump(empty_site, postgres, own_fleet, tmp_path):
    empty_site.durable.migrate(operator_schema="My Ops")
    empty_site.durable.migrate()
    run_id = empty_site.value("SELECT df.start(df.wait_for_signal('go'))")
    subprocess.run(
        [program(empty_site, "pg_dump"), "--file", tmp_path / "dump.sql", empty_site.url], check=True
    )
    with servers.scratch_database(postgres.url) as url:
        fleet = own_fleet(url)
        restored = psql(fleet, tmp_path / "dump.sql")
        assert restored.returncode == 0, restored.stderr
        operators = "SELECT oprnamespace::regnamespace, count(*) FROM pg_operator WHERE oprcode::text LIKE 'df.%' GROUP BY 1"
        assert fleet.rows(operators) == [('"My Ops"', 7)]
        fleet.worker(concurrency=1)
        fleet.durable.get(run_id).signal("go")
        until(lambda: fleet.durable.get(run_id).status() == "completed")
