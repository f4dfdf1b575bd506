"""Creating and upgrading the schema."""

import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgdurable_celery import Run, SchemaError
from pgdurable_celery.local import servers
from tests.support.programs import dump_schema as dump
from tests.support.site import Site, cli
from tests.support.waiting import PATIENCE, until


def columns(site, query):
    with site.connect() as connection:
        return [column.name for column in connection.execute(query).description]


@pytest.mark.parametrize("before", [0, 2, 3])
def test_migrate_is_safe_to_repeat_and_to_run_at_once(empty_site, before):
    if before:
        empty_site.durable.migrate(before)
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: empty_site.durable.migrate(), range(4)))
    assert sorted((each.before, each.after) for each in done) == [(before, 4), (4, 4), (4, 4), (4, 4)]
    assert cli(empty_site.url, "migrate").output == "The schema is at version 4 already.\n"


def test_version_two_adds_the_stamps(empty_site):
    assert cli(empty_site.url, "migrate", "--to", "1").output == "Migrated the schema from version 0 to 1.\n"
    assert "status_details" not in columns(empty_site, "TABLE df.nodes")
    assert "inferred_status" not in columns(empty_site, "SELECT * FROM df.instance_nodes('')")
    empty_site.durable.migrate(2)
    assert "status_details" in columns(empty_site, "TABLE df.nodes")
    assert "inferred_status" in columns(empty_site, "SELECT * FROM df.instance_nodes('')")


def test_the_printed_sql_makes_the_same_schema(empty_site, site):
    empty_site.rows(cli("", "migrate", "--sql", "--to", "1").output)
    empty_site.rows(cli("", "migrate", "--sql", "--from", "1").output)
    assert dump(empty_site) == dump(site)


def test_reports_probe_for_the_stamps(empty_site):
    empty_site.durable.migrate(1)
    run = Run(empty_site.durable._gateway, empty_site.value("SELECT df.start('SELECT 1')"))
    before = run.explain()
    empty_site.durable.migrate()
    assert "SQL: SELECT 1" in before
    assert run.explain() == before


def test_a_migration_waits_for_an_open_transaction_without_blocking_others(empty_site, caplog):
    empty_site.durable.migrate(3)
    with ThreadPoolExecutor() as pool, empty_site.connect() as slow:
        slow.execute("SELECT FROM df.nodes")
        migrating = pool.submit(empty_site.durable.migrate)
        until(lambda: "in the migration's way" in caplog.text)
        assert empty_site.durable.start("SELECT 1").status() == "pending"
        slow.commit()
        assert migrating.result().after == 4


def test_an_ordinary_role_can_migrate_and_work_and_is_told_the_grants_it_lacks(postgres, own_fleet, tag):
    admin, role = Site(postgres.url), f"app_{tag}"
    admin.rows(f"CREATE ROLE {role} LOGIN")
    with servers.scratch_database(postgres.url) as url:
        own = psycopg.conninfo.make_conninfo(url, user=role)
        refused = cli(own, "migrate")
        assert refused.exit_code == 1
        admin.rows(re.search("GRANT CREATE ON DATABASE .*;", refused.output)[0])
        without_operators = cli(own, "migrate")
        assert without_operators.exit_code == 0
        Site(url).rows(re.search("GRANT CREATE ON SCHEMA .*;", without_operators.output)[0])
        assert "GRANT" not in cli(own, "migrate").output
        fleet = own_fleet(own)
        fleet.worker(concurrency=1)
        assert fleet.start_sql("'SELECT 1' ~> 'SELECT current_user AS me'").result(PATIENCE) == [{"me": role}]
    admin.rows(f"DROP ROLE {role}")


def test_a_missing_schema_says_what_to_do_and_the_worker_waits_for_it(empty_site, own_fleet):
    fleet = own_fleet(empty_site.url)
    with pytest.raises(SchemaError, match="run `pgdurable migrate`"):
        fleet.durable.start("SELECT 1")
    fleet.worker(concurrency=1)
    until(lambda: "run `pgdurable migrate`" in fleet.log())
    fleet.durable.migrate()
    assert fleet.result("SELECT 1 AS n") == [{"n": 1}]


def test_a_schema_that_is_too_new_says_what_to_do(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    until(lambda: fleet.rows("TABLE df._workers"))
    fleet.rows("INSERT INTO df._migrations VALUES (5)")
    for call in (fleet.durable.list, fleet.durable.migrate):
        with pytest.raises(SchemaError, match=r"version 5.*upgrade pgdurable-celery"):
            call()
    until(lambda: "relay is waiting: the database has schema version 5" in fleet.log())


def test_a_run_that_needs_a_higher_engine_level_is_left_alone(own_fleet):
    fleet = own_fleet()
    newer = fleet.durable.start("SELECT 1")
    fleet.rows("UPDATE df._runs SET level = level + 1")
    fleet.worker(concurrency=1)
    assert (fleet.result("SELECT 1 AS n"), newer.status()) == ([{"n": 1}], "pending")
    fleet.worker(setup="import pgdurable_celery.engine as engine; engine.LEVEL += 1", concurrency=1)
    assert (newer.wait(PATIENCE), newer.attempts()[0].worker) == ("completed", "w1@test")


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("", "PGDURABLE_DATABASE_URL"),
        ("mysql://me:hunter2@db", "postgresql://user"),
        ("postgresql://me:hunter2@/x?host=/nowhere", "cannot connect"),
    ],
)
def test_a_wrong_url_is_one_line_without_its_password(url, cure):
    refused = cli(url, "migrate")
    assert (refused.exit_code, refused.output.count("\n")) == (1, 1)
    assert cure in refused.output
    assert "hunter2" not in refused.output
