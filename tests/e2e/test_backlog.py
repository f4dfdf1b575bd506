"""A fleet that is behind saves on messages, and still holds nothing up for long."""

import pytest

from pgdurable_celery import join, task
from tests.support.tasks import gated, inspect
from tests.support.waiting import PATIENCE, until


def start_late(fleet, graph, runs=1):
    """Runs that look as if they had waited an hour for a slot."""
    with fleet.connect() as connection:
        started = fleet.durable.start_many(graph, range(runs), connection=connection)
        connection.execute(
            "UPDATE df._due SET due_at = now() - interval '1 hour' WHERE instance_id = ANY (%s)",
            [[run.id for run in started]],
        )
    return started


def block_the_slot(fleet, tag):
    """One coordinator is stuck in the only slot, and another has been received behind it."""
    fleet.durable.start(task(gated, tag))
    until(lambda: fleet.marks(tag))
    fleet.durable.start("SELECT 1")
    until(lambda: fleet.log().count("] received") >= 2)


def test_a_coordinator_takes_runs_that_are_waiting_with_no_message_for_each(own_fleet, tag):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(concurrency=1)
    block_the_slot(fleet, tag)
    runs = start_late(fleet, task(inspect), runs=400)
    fleet.open_gate(tag)
    until(lambda: fleet.count("completed") == 402)
    assert len({run.result()["parent"] for run in runs}) < len(runs)


def test_a_relay_whose_slots_are_stuck_still_sends_every_run(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    block_the_slot(fleet, tag)
    fleet.durable.start_many("SELECT 1", range(40))
    until(lambda: fleet.value("SELECT count(queue) FROM df._due WHERE kind = 'wake'") == 41)
    fleet.open_gate(tag)
    until(lambda: fleet.count("completed") == 42)


def test_a_small_join_stays_in_its_slot_only_if_the_run_had_to_wait(own_fleet):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(concurrency=4)
    graph = join(*[task(inspect)] * 3)
    (late,) = start_late(fleet, graph)
    assert [each["is_ahead"] for each in late.result(PATIENCE)] == [True, True, True]
    assert [each["is_ahead"] for each in fleet.result(graph)] == [True, False, False]


@pytest.mark.parametrize("run_ahead", [0.25])
def test_a_slow_branch_of_such_a_join_does_not_keep_the_others_from_free_slots(fleet, tag):
    (run,) = start_late(fleet, join(*[task(gated, tag, number) for number in range(3)]))
    until(lambda: len(set(fleet.marks(tag))) == 3)  # Each marks its process's id.
    fleet.open_gate(tag)
    assert (run.result(PATIENCE), len(fleet.marks(tag))) == ([0, 1, 2], 3)
