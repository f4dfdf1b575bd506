"""A login that acts as the schema's owner is the owner."""

import secrets

import pytest
from psycopg.conninfo import make_conninfo

from pgdurable_celery import Durable, Limit, task, wait_for_signal
from tests.support import tasks
from tests.support.site import MARKS, Site, cli, wait_until_running
from tests.support.waiting import PATIENCE, until

ONE = Limit("one", concurrency=1)


@pytest.fixture
def logins(empty_site):
    """URLs of two members of an owner that cannot log in, and of a login that sets its role, as with `assume_role`."""
    owner = f"owner_{secrets.token_hex(4)}"
    empty_site.rows(
        f"CREATE ROLE {owner}; GRANT CREATE ON DATABASE {empty_site.parameters['dbname']} TO {owner}"
    )
    empty_site.rows(f"GRANT CREATE ON SCHEMA public TO {owner}; {MARKS}")
    empty_site.rows(f"CREATE ROLE {owner}_group IN ROLE {owner}")
    for name, inherits, within in (("a", "INHERIT", "_group"), ("b", "INHERIT", ""), ("c", "NOINHERIT", "")):
        empty_site.rows(
            f"CREATE ROLE {owner}_{name} LOGIN {inherits} PASSWORD 'secret' IN ROLE {owner}{within}"
        )
    a, b, c = (make_conninfo(empty_site.url, user=f"{owner}_{name}", password="secret") for name in "abc")
    return a, b, make_conninfo(c, options=f"-c role={owner}")


def drop(empty_site, url):
    name = Site(url).parameters["user"]
    empty_site.rows(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'; DROP ROLE {name}"
    )


def test_its_runs_keys_and_limits_outlast_a_rotation(empty_site, logins, own_fleet):
    a, b, assumed = (Durable(database_url=url) for url in logins)
    assumed.migrate()
    graph = wait_for_signal("go") >> task(tasks.gated, "gate").limit(ONE) >> "SELECT '{name}' AS name"
    Site(logins[0]).rows("SELECT df.setvar('name', 'shared')")
    runs = [each.start(graph, key=number) for number, each in enumerate((a, b, assumed))]
    assert b.start(graph, key=0) == assumed.start(graph, key=0) == b.get(key=0) == runs[0]
    drop(empty_site, logins[0])

    fleet = own_fleet(logins[1])
    fleet.worker()
    assert len(b.signal("go", status=["pending", "running"])) == 3
    until(lambda: [(each.in_use, each.waiting) for each in b.limits()] == [(1, 2)])
    fleet.open_gate("gate")
    assert [b.get(run.id).result(PATIENCE) for run in runs] == [[{"name": "shared"}]] * 3
    assert "ok    roles" in cli(logins[1], "doctor").stdout


def test_what_members_stored_before_the_migration_becomes_the_owners(empty_site, logins, own_fleet):
    a, b, assumed = (Durable(database_url=url) for url in logins)
    assumed.migrate(3)
    fleet = own_fleet(logins[1])
    fleet.worker()
    graph = wait_for_signal("go").named("go").limit(ONE)
    old = [a.start(graph, key="key"), b.start(graph)]
    for run in old:
        wait_until_running(run, "go")
    old.append(a.start(graph))
    until(lambda: [each for each in old[2].waits() if each.waits_for == "limit"])
    Site(logins[0]).rows("SELECT df.schedule('report', '@yearly'), df.set_limit('other', 7)")

    a.migrate()

    assert b.start(graph, key="key") == b.get(key="key") == old[0]
    new = b.start(graph)
    until(
        lambda: (
            [(each.name, each.in_use, each.waiting) for each in b.limits()]
            == [("one", 2, 2), ("other", 0, 0)]
        )
    )
    assert [each.key for each in b.schedules()] == ["report"]
    b.signal("go", status=["pending", "running"])
    assert {run.wait(PATIENCE) for run in (*old, new)} == {"completed"}
    until(lambda: not b.limits("one")[0].in_use)
    drop(empty_site, logins[0])  # It owns nothing that the migration made.
