"""What Celery's own tools show of a node, and do to one."""

import pytest

from pgdurable_celery import seq, task
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_inspect_shows_the_task_that_a_slot_is_running(own_fleet, run_ahead, pool, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(f"--pool={pool}", concurrency=2)
    run = fleet.durable.start(task("echo") >> task("gated", tag, value=5))
    (pid,) = until(lambda: fleet.marks(tag))
    inspect = fleet.app.control.inspect(limit=1, timeout=PATIENCE)
    (active,) = (each for each in inspect.active()["w0@test"] if not each["name"].startswith("pgdurable."))
    assert (active["name"], active["args"], active["kwargs"], active["worker_pid"]) == (
        "gated",
        [tag],
        {"value": 5},
        int(pid),
    )
    assert list(inspect.query_task(active["id"])["w0@test"]) == [active["id"]]
    fleet.open_gate(tag)
    assert (run.result(PATIENCE), str(run.attempts()[-1].task_id)) == (5, active["id"])


def test_revoke_terminates_a_running_node(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(concurrency=1)
    run = fleet.durable.start(task("echo") >> task("gated", tag))
    until(lambda: fleet.marks(tag))
    (active,) = fleet.app.control.inspect(limit=1, timeout=PATIENCE).active()["w0@test"]
    fleet.app.control.revoke(active["id"], terminate=True)
    assert (error_of(run).type, len(fleet.marks(tag))) == ("TaskRevokedError", 1)
    assert fleet.result(task("echo", 1)) == 1


def test_an_annotation_for_every_task_spares_the_engines_own(own_fleet, run_ahead):
    annotations = {"*": {"rate_limit": "1/h", "time_limit": 0.2}, "pgdurable.http": {"rate_limit": "5/s"}}
    fleet = own_fleet(run_ahead=run_ahead, celery={"task_annotations": annotations})
    fleet.worker(concurrency=1)
    assert fleet.result(seq(*["SELECT 1"] * 5, "SELECT 1 AS n FROM pg_sleep(1.5)")) == [{"n": 1}]
    registered = fleet.app.control.inspect(limit=1, timeout=PATIENCE).registered("rate_limit")["w0@test"]
    assert {"echo [rate_limit=1/h]", "pgdurable.http [rate_limit=5/s]"} <= set(registered)
