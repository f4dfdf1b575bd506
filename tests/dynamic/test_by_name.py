"""Workflows that workers have published."""

import secrets

import psycopg
import pytest

from pgdurable_celery import BadValue, GraphError, child, ref, sql, task
from tests.support.site import cli
from tests.support.waiting import PATIENCE, until

DEFINED = """
import pydantic
from pgdurable_celery import *

class SyncIn(pydantic.BaseModel):
    tenant: int
    full: bool = False

durable.workflow("version", sql("SELECT {version} AS v"))
quiet = Debounce(0.5, per=ref("input.tenant"))
durable.workflow("sync all", task("echo", ref("input")), input=SyncIn, debounce=quiet, priority=3)
durable.workflow("walk", if_(
    ref("input") > 0, task("add", ref("input"), -1).named("less") >> child("walk", ref("less")), wait_for_signal("bottom")))
"""


@pytest.fixture
def fleet(own_fleet):
    fleet = own_fleet(lease=2)
    fleet.worker(setup=DEFINED.format(version=1), concurrency=2)
    until(lambda: fleet.rows("SELECT name FROM df.workflows()"))
    return fleet


def test_any_client_can_start_the_newest_live_workers_definition(fleet):
    assert fleet.result("version") == [{"v": 1}]
    assert '"v": 1' in cli(fleet.url, "start", "version", "--wait").stdout
    newer = fleet.worker(setup=DEFINED.format(version=2), concurrency=1)
    until(lambda: fleet.result(child("version")) == [{"v": 2}])
    assert fleet.start_sql("df.child('version')").result(PATIENCE) == [{"v": 2}]
    newer.kill()

    until(lambda: fleet.result("version") == [{"v": 1}], every=0.2)
    with pytest.raises(GraphError, match="named 'verison'; there are: sync all, version, walk"):
        fleet.durable.start("verison")
    assert "no worker has published a workflow named 'nope'" in fleet.failure(child("nope"))[1].message


def test_a_start_by_name_has_the_workflows_settings(fleet):
    with fleet.connect() as both:
        first = fleet.durable.start_workflow("sync all", {"tenant": 7, "full": True}, connection=both)
        (again,) = both.execute("""SELECT df.start_workflow('sync all', '{"tenant": 7}')""").fetchone()

    assert again == first.id
    assert first.result(PATIENCE) == {"tenant": 7, "full": False}
    assert [run.info.workflow for run in fleet.durable.list()] == ["sync all"]
    with pytest.raises(BadValue, match="tenant: Field required"):
        fleet.durable.start_workflow("sync all", {})


def test_a_start_by_name_has_the_workflows_priority(own_fleet):
    fleet = own_fleet()
    defined = "from pgdurable_celery import task\n"
    defined += "for n in (0, 3): durable.workflow(f'at {n}', task('mark', 'order', str(n)), priority=n)"
    fleet.worker(setup=defined, concurrency=1)
    until(lambda: fleet.rows("SELECT name FROM df.workflows()"))
    fleet.rows("SELECT df.start_workflow('at 3'), df.start_workflow('at 0')")
    until(lambda: fleet.count("completed") == 2)
    assert fleet.marks("order") == ["0", "3"]


def test_a_workflow_calls_itself_and_a_cancel_reaches_every_descendant(fleet):
    run = fleet.durable.start("walk", 400)
    until(lambda: fleet.rows("SELECT FROM df._due WHERE signal = 'bottom'"), 120)
    run.cancel()

    assert fleet.count("cancelled") == 401


def test_another_role_needs_the_grants_of_its_nodes(fleet):
    role = f"guest_{secrets.token_hex(4)}"
    fleet.rows(f"CREATE ROLE {role} LOGIN; SELECT df.grant_usage('{role}')")
    assert fleet.value("SELECT df.start_workflow('version')", user=role)
    assert fleet.rows("SELECT name FROM df.workflows() WHERE graph IS NOT NULL", user=role) == [("version",)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="grant_tasks"):
        fleet.value("SELECT df.start_workflow('walk', '1')", user=role)
    fleet.rows(f"SELECT df.grant_tasks('{role}')")

    assert fleet.value("SELECT df.start_workflow('walk', '1')", user=role)


def test_a_queue_can_be_a_ref(own_fleet):
    fleet = own_fleet()
    fleet.worker("--queues=celery,eu", concurrency=1)
    routed = (sql("SELECT 1") >> task("inspect")).set(
        queue=ref("input.region"), headers={"tenant": ref("input.id")}
    )
    seen = fleet.result(routed, {"region": "eu", "id": 7})
    from_sql = fleet.value(
        """SELECT df.start_with(df.task('inspect', options => '{"queue": "$input"}'), '"eu"')"""
    )

    assert (seen["queue"], seen["headers"]["tenant"]) == ("eu", 7)
    assert fleet.durable.get(from_sql).result(PATIENCE)["queue"] == "eu"
    assert "a queue's name must be text" in fleet.failure(routed, {"region": 5, "id": 7})[1].message
    with pytest.raises(GraphError, match="nothing binds the name 'inptu'"):
        fleet.durable.start(task("echo").set(queue=ref("inptu")))
