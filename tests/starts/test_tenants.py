"""A run belongs to the tenant that started it."""

import contextlib

import pytest

from pgdurable_celery import Durable, RunNotFound, child, sql, task
from pgdurable_celery.testing import Harness
from tests.support.waiting import PATIENCE

COUNT = "UPDATE orders SET n = n + 1 RETURNING owner"


@pytest.fixture(scope="module", autouse=True)
def _schemas(fleet):
    for name in ("acme", "globex", "public", """"it's, odd\""""):
        fleet.rows(
            f"CREATE SCHEMA IF NOT EXISTS {name}; CREATE TABLE {name}.orders AS SELECT $${name}$$ AS owner, 0 AS n"
        )


@contextlib.contextmanager
def switched(site, path):
    with site.connect(autocommit=True) as connection:
        connection.execute(f"SET search_path = {path}")
        yield connection


def start(fleet, path, *args, **options):
    with switched(fleet, path) as connection:
        return fleet.durable.start(*args, **options, connection=connection)


@pytest.mark.parametrize("schema", ["acme", """"it's, odd\""""])
@pytest.mark.parametrize("graph", [COUNT, child(COUNT), sql("VACUUM orders") >> COUNT])
def test_its_sql_runs_under_the_starters_search_path(fleet, schema, graph):
    assert start(fleet, f"{schema}, public", graph).result(PATIENCE) == [{"owner": schema}]
    assert fleet.result(COUNT) == [{"owner": "public"}]


@pytest.mark.parametrize("call", ["df.start(%s)", "df.start_with(%s)"])
def test_so_does_a_start_from_sql_and_one_that_its_sql_makes(fleet, call):
    with switched(fleet, "acme, public") as connection:
        (outer,) = connection.execute(f"SELECT {call}", [f"SELECT df.start('{COUNT}') AS id"]).fetchone()
    inner = fleet.durable.get(fleet.durable.get(outer).result(PATIENCE)[0]["id"])
    assert (inner.result(PATIENCE), inner.info.tenant) == ([{"owner": "acme"}], "acme")


@pytest.mark.parametrize("path", ["pg_catalog, pg_temp", "df, public", "public", "''", "missing, public"])
def test_a_path_that_names_no_tenant_is_none(fleet, path):
    run = start(fleet, path, COUNT)
    assert (run.result(PATIENCE), run.refresh().tenant) == ([{"owner": "public"}], None)


def test_nor_is_the_databases_own_default(site):
    site.rows(f"CREATE SCHEMA app; ALTER DATABASE {site.parameters['dbname']} SET search_path = app, public")
    assert site.durable.start("SELECT 1").refresh().tenant is None
    assert start(site, "app", "SELECT 1").refresh().tenant is None


def test_keys_keep_to_a_tenant(fleet, tag):
    runs = {path: start(fleet, path, COUNT, key=tag) for path in ("acme", "globex", "public")}
    assert len(set(runs.values())) == 3
    for path, run in runs.items():
        with switched(fleet, path) as connection:
            assert fleet.durable.start(COUNT, key=tag, connection=connection) == run
            assert fleet.durable.get(key=tag, connection=connection) == run
            assert connection.execute("SELECT df.find(%s)", [tag]).fetchone() == (run.id,)
        assert start(fleet, path, child(COUNT, key=tag)).result(PATIENCE) == [{"owner": path}]
        assert start(fleet, path, task("billing.find", tag)).result(PATIENCE) == run.id


def test_the_durables_own_function_decides_if_it_has_one(fleet, tag):
    tenant = 7
    durable = Durable(database_url=fleet.url, tenant=lambda: tenant)
    first = durable.start("SELECT 1", key=tag)
    with switched(fleet, "acme") as connection:
        assert durable.start("SELECT 1", key=tag, connection=connection) == first
    with fleet.connect() as connection:
        connection.execute("SET pg_durable.tenant = 7")
        assert connection.execute("SELECT df.find(%s)", [tag]).fetchone() == (first.id,)
    tenant = 8
    with pytest.raises(RunNotFound, match="only another tenant has"):
        durable.get(key=tag)
    assert (durable.start("SELECT 1", key=tag).refresh().tenant, first.refresh().tenant) == ("8", "7")


def test_debounces_keep_to_a_tenant(fleet):
    with fleet.connect() as connection:
        runs = []
        for path in ("acme", "globex", "acme"):
            connection.execute(f"SET search_path = {path}")
            runs.append(fleet.durable.start("debounced", {}, connection=connection))
    assert runs[0] == runs[2] != runs[1]


def test_the_keys_of_schedules_keep_to_a_tenant(site):
    acme, globex = (
        Durable(database_url=site.url, tenant=lambda name=name: name) for name in ("acme", "globex")
    )
    assert acme.schedule("digest", "@daily") == globex.schedule("digest", "@weekly") == "digest"
    assert acme.pause_schedule("digest")
    assert [(each.key, each.cron, each.paused) for each in globex.schedules()] == [
        ("digest", "@weekly", False)
    ]
    assert [each.key for each in site.durable.schedules()] == ["acme/digest", "globex/digest"]
    assert site.durable.unschedule("globex/digest")
    assert (globex.schedules(), acme.schedules()[0].paused) == ([], True)


def test_the_harness_uses_the_starters_path_and_leaves_the_tests(fleet):
    durable = Durable(database_url=fleet.url)
    with switched(fleet, "acme") as connection:  # The graph's later starts then wait on a worker's queue.
        earlier = durable.start_many(COUNT, range(3), connection=connection)
    assert {each.wait(PATIENCE) for each in earlier} == {"completed"}
    with switched(fleet, "acme") as connection, Harness.around(durable, connection) as harness:
        run = durable.start(COUNT)
        connection.execute("SET search_path = globex")
        assert harness.finish(run) == [{"owner": "acme"}]
        assert connection.execute("SHOW search_path").fetchone() == ("globex",)
