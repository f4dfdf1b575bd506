"""Runs that a task starts."""

from pgdurable_celery import Durable, map_, sleep, task
from tests.support.waiting import PATIENCE


def test_a_task_that_is_tried_again_finds_its_runs_which_are_its_runs_children(fleet, tag):
    inputs = [{"customer": "a"}, {"customer": "b"}, {"customer": "b"}]
    of_acme = Durable(database_url=fleet.url, tenant=lambda: "acme")
    parent = of_acme.start(task("billing.spawn", tag, inputs), tags={"batch": tag})
    started = parent.result(PATIENCE)

    children = fleet.durable.list(parent=parent)
    assert len(fleet.marks(tag)) == 3
    assert sorted(each.id for each in children) == sorted(started)
    assert sorted(each.info.tags["customer"] for each in children) == ["A!", "B!", "B!"]
    assert {(each.info.tenant, each.info.tags["batch"]) for each in children} == {("acme", tag)}


def test_each_item_starts_its_own(fleet, tag):
    parent = fleet.durable.start(map_([1, 2], task("billing.spawn", tag, [{}])))
    assert len({run_id for (run_id,) in parent.result(PATIENCE)}) == fleet.durable.count(parent=parent) == 2


def test_a_key_of_its_own_is_left_as_it_is(fleet, tag):
    (run_id,) = fleet.result(task("billing.spawn", tag, [{}], key=tag))
    assert (fleet.durable.get(key=tag).id, fleet.durable.get(run_id).info.parent_id) == (run_id, None)


def test_a_node_cannot_wait_for_a_run_but_can_read_one_that_has_ended(fleet):
    error = fleet.failure(task("billing.result_of", fleet.durable.start(sleep(3600)).id))[1]
    assert ("child(" in error.message, error.attempts) == (True, 1)
    (ended := fleet.durable.start(task("echo", 7))).wait(PATIENCE)
    assert fleet.result(task("billing.result_of", ended.id)) == 7
