"""Hooks for runs that end, and erasing runs."""

import json

import pytest

from pgdurable_celery import DurableError, RunNotFound, child, fail, ref, sleep, task, wait_for_signal
from tests.support.site import insert
from tests.support.tasks import returning
from tests.support.waiting import PATIENCE, until

HOOKS = """
from tests.support.tasks import write_mark

@app.task(name="alert")
def alert(run, tag="failed"):
    if write_mark(f"tries {run['id']}") == 1:
        raise ConnectionError("the pager is down")
    write_mark(tag, json.dumps(run))

durable.on_end(alert)
durable.on_end(alert.s(tag="ended"), status=["completed", "cancelled"], workflow="w")
"""


def test_a_hook_hears_of_every_way_to_end(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=HOOKS, concurrency=1)
    fleet.worker(
        concurrency=1,
        setup="app.conf.task_routes = {'alert': {'queue': 'celery'}}" + HOOKS.partition("durable.on_end")[0],
    )
    durable = fleet.durable
    flow = durable.workflow("w", wait_for_signal("go"))
    failed = [durable.start(graph, tags={"customer": 7}) for graph in (fail("no"), sleep(60).timeout(0.01))]
    completed, cancelled, unwatched = flow.start(), flow.start(), durable.start("SELECT 1")
    completed.signal("go")
    fleet.rows("UPDATE df.instances SET status = 'cancelled' WHERE id = %s", cancelled.id)
    until(
        lambda: (
            len(fleet.marks("failed") + fleet.marks("ended")) == 4
            and not durable.count(status=["pending", "running"])
        )
    )

    told = {each["id"]: each for each in map(json.loads, fleet.marks("failed") + fleet.marks("ended"))}
    assert [(told[run.id]["tags"], told[run.id]["error"]["type"]) for run in failed] == [
        ({"customer": 7}, "Failed"),
        ({"customer": 7}, "Timeout"),
    ]
    assert [told[run.id]["status"] for run in (completed, cancelled)] == ["completed", "cancelled"]
    assert unwatched.id not in told


def traces_of(fleet, text):
    tables = fleet.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'df'")
    return [
        name
        for (name,) in tables
        if fleet.rows(f"SELECT FROM df.{name} t WHERE strpos(t::text, %s) > 0", text)
    ]


@pytest.mark.redis_backend
def test_a_delete_leaves_no_trace_of_a_run_or_its_descendants(fleet, tag):
    inner = child(child(task("reporting_state", ref("input")), ref("input")), ref("input")).named("kid")
    graph = inner >> returning(task("echo", tag)) >> wait_for_signal("go") >> f"SELECT '{tag}'" >> fail("no")
    run = fleet.durable.start(graph, tag, key=tag, label=tag, tags={"who": tag})
    run.signal("go", tag, key=tag)
    run.signal("spare", tag)
    run.wait(PATIENCE)
    family, stored = fleet.durable.list(tags={"who": tag}), fleet.app.AsyncResult(run.value("kid")["id"])
    until(lambda: fleet.app.backend.get_task_meta(stored.id, cache=False)["status"] == "SUCCESS")

    assert run.delete()
    until(lambda: fleet.app.backend.get_task_meta(stored.id, cache=False)["status"] == "PENDING")
    until(lambda: [traces_of(fleet, text) for text in (tag, *(each.id for each in family))] == [[]] * 4)
    with pytest.raises(RunNotFound):
        run.status()


def test_a_live_run_is_deleted_only_with_cancel_and_after_its_undo(fleet, tag):
    run = fleet.durable.start(
        insert(tag, "do").compensate(insert(tag, "undo")) >> child(sleep(3600)), tags={tag: 1}
    )
    until(lambda: fleet.durable.count(tags={tag: 1}) == 2)
    with pytest.raises(DurableError, match="has not ended: wait for it, or delete with cancel"):
        run.delete()
    assert fleet.durable.delete(tags={tag: 1}) == []

    assert run.delete(cancel=True) is False
    until(lambda: not fleet.durable.count(tags={tag: 1}))
    assert fleet.marks(tag) == ["do", "undo"]
