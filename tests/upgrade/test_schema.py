"""A schema that a release made, upgraded by today's code."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgdurable_celery import Durable, SchemaError
from tests.support.history import add_ended_runs
from tests.support.programs import dump_schema
from tests.support.site import ROOT, cli
from tests.support.waiting import until

BUILDING = (
    "SELECT pid FROM pg_stat_progress_create_index WHERE datname = current_database() AND phase ~ 'old snap'"
)


def test_released_migrations_are_frozen(release_of):
    sql = release_of(3).root / "sql"
    frozen = {file: file.relative_to(sql / "migrations") for file in sql.glob("migrations/*/*.sql")}
    frozen |= {file: "0003_scheduler" / file.relative_to(sql) for file in sql.glob("functions/*.sql")}
    assert len(frozen) == 46
    for file, ours in frozen.items():
        assert (ROOT / "sql/migrations" / ours).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("how", ["migrate", "printed SQL"])
def test_an_upgraded_schema_equals_a_fresh_one(release, empty_site, site, how):
    if how == "migrate":
        empty_site.durable.migrate()
    else:
        empty_site.rows(cli("", "migrate", "--sql", "--from", str(release.version)).output)
    assert dump_schema(empty_site) == dump_schema(site)


def test_users_grants_and_views_outlive_an_upgrade(release, empty_site):
    empty_site.rows("""
        GRANT EXECUTE ON FUNCTION df.http TO PUBLIC;
        CREATE VIEW mine AS SELECT id, df.status(id), df.find(key), df.map('x', 'y') FROM df.runs;
        CREATE FUNCTION kick() RETURNS text RETURN df.start_with('SELECT 1', key => 'k')""")
    empty_site.durable.migrate()
    assert empty_site.value("SELECT kick()") == empty_site.value("SELECT find FROM mine")
    assert empty_site.value("SELECT has_function_privilege('public', 'df.http'::regproc, 'EXECUTE')")


def test_history_is_indexed_without_a_lock_and_a_broken_build_is_redone(release, empty_site, site):
    add_ended_runs(empty_site.url, 1000)
    files = """SELECT array_agg(relfilenode ORDER BY oid) FROM pg_class
               WHERE relname IN ('instances', 'nodes', '_runs', '_executions', '_bindings', '_attempts')"""
    before = empty_site.value(files)
    with ThreadPoolExecutor() as pool, empty_site.connect() as backup:
        backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")  # A build waits for it.
        migrating = pool.submit(empty_site.durable.migrate)
        ((pid,),) = until(lambda: empty_site.rows(BUILDING))
        assert empty_site.value("SELECT df.start('SELECT 1')")
        empty_site.rows("SELECT pg_cancel_backend(%s)", pid)
        with pytest.raises(psycopg.errors.QueryCanceled):
            migrating.result()
    empty_site.durable.migrate()
    assert (dump_schema(empty_site), empty_site.value(files)) == (dump_schema(site), before)
    assert len(empty_site.durable.list(limit=2000)) == 1001


def test_a_new_feature_says_to_migrate(previous, empty_site):
    of_acme = Durable(database_url=empty_site.url, tenant=lambda: "acme")
    with pytest.raises(SchemaError, match="run `pgdurable migrate`"):
        of_acme.start("SELECT 1", key="k")
    assert empty_site.durable.start("SELECT 1", key="k") == empty_site.durable.get(key="k")
    empty_site.durable.migrate()
    assert of_acme.start("SELECT 1", key="new").created


def test_stored_keys_hold_for_every_tenant(previous, empty_site):
    stored = empty_site.durable.start("SELECT 1", key="k")
    empty_site.durable.schedule("digest", "@daily", key="k")
    empty_site.durable.migrate()
    of_acme = Durable(database_url=empty_site.url, tenant=lambda: "acme")
    for durable in (of_acme, empty_site.durable):
        assert durable.start("SELECT 1", key="k") == durable.get(key="k") == stored
    of_acme.schedule("digest", "@weekly", key="k")
    assert [each.cron for each in empty_site.durable.schedules()] == ["@weekly"]
