"""A fleet that is behind saves on messages, and still holds nothing up for long."""

import re

import pytest

from pgdurable_celery import join, race, sleep, task
from tests.support.tasks import gated, inspect
from tests.support.waiting import PATIENCE, until

TRIO = join(*[task(inspect)] * 3)


def fill_the_slots(fleet, slots=4):
    """Coordinators are stuck in every slot, and one more has been received behind them."""
    fleet.worker(concurrency=slots)
    fleet.durable.start_many(task(gated, "slots"), range(slots))
    until(lambda: len(fleet.marks("slots")) == slots)
    fleet.durable.start("SELECT 1")
    until(lambda: fleet.log().count("] received") > slots)


def start_in_a_backlog(fleet, graph):
    """The run is first of many that come while no slot is free. Then all the slots come free."""
    fill_the_slots(fleet)
    with fleet.connect() as connection:
        run = fleet.durable.start(graph, connection=connection)
        fleet.durable.start_many("SELECT 1", range(20), connection=connection)
    until(lambda: fleet.value("SELECT count(queue) FROM df._due WHERE instance_id = %s", run.id))
    fleet.open_gate("slots")
    return run


def were_run_ahead(run):
    return [each["is_ahead"] for each in run.result(PATIENCE)]


def test_a_coordinator_takes_runs_that_are_waiting_with_no_message_for_each(own_fleet):
    fleet = own_fleet(run_ahead=60)
    fill_the_slots(fleet, 1)
    runs = fleet.durable.start_many(task(inspect), range(400))
    until(lambda: fleet.value("SELECT count(queue) FROM df._due") > 1)
    fleet.open_gate("slots")
    until(lambda: fleet.count("completed") == 402)
    assert len({run.result()["parent"] for run in runs}) < len(runs)


def test_a_relay_whose_slots_are_stuck_still_sends_every_run(own_fleet):
    fleet = own_fleet()
    fill_the_slots(fleet, 1)
    fleet.durable.start_many("SELECT 1", range(40))
    until(lambda: fleet.value("SELECT count(queue) FROM df._due WHERE kind = 'wake'") == 41)
    fleet.open_gate("slots")
    until(lambda: fleet.count("completed") == 42)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (TRIO, [True, True, True]),
        (TRIO.timeout(600), [True, False, False]),
        (race(TRIO, sleep(600)), [True, False, False]),
    ],
)
def test_a_small_join_stays_in_its_slot_unless_a_delay_could_matter(own_fleet, graph, expected):
    assert were_run_ahead(start_in_a_backlog(own_fleet(run_ahead=60), graph)) == expected


@pytest.mark.parametrize("run_ahead", [0.25])
def test_a_start_that_was_long_in_committing_is_no_backlog(fleet):
    with fleet.connect() as connection:
        run = fleet.durable.start(TRIO, connection=connection)
        connection.execute(
            "UPDATE df._due SET due_at = now() - interval '1 hour' WHERE instance_id = %s", [run.id]
        )
    assert were_run_ahead(run) == [True, False, False]


def test_a_slow_branch_does_not_keep_the_others_from_free_slots(own_fleet, tag):
    fleet = own_fleet()
    run = start_in_a_backlog(fleet, join(*[task(gated, tag, number) for number in range(3)]))
    until(lambda: len(set(fleet.marks(tag))) == 3)  # Each marks its process's id.
    fleet.open_gate(tag)
    assert (run.result(PATIENCE), len(fleet.marks(tag))) == ([0, 1, 2], 3)


def test_a_wide_join_gets_its_lanes_while_a_small_one_is_kept(own_fleet, tag):
    fleet = own_fleet(run_ahead=600)
    wide = task(inspect).set(priority=1) >> join(*[task(gated, f"wide {tag}")] * 40)
    start_in_a_backlog(fleet, join(task(gated, tag), task(inspect), wide))
    until(lambda: len(set(fleet.marks(f"wide {tag}"))) == 3)
    fleet.open_gate(f"wide {tag}")
    until(lambda: len(fleet.marks(f"wide {tag}")) == 40)
    assert not re.search(r"Task gated\[.*received", fleet.log())
    fleet.open_gate(tag)


def test_a_worker_that_autoscales_counts_the_slots_that_it_can_have(own_fleet):
    fleet = own_fleet()
    fleet.worker("--autoscale=3,1", concurrency=1)
    assert until(lambda: fleet.value("SELECT df._fleet_slots('celery')")) == 3
