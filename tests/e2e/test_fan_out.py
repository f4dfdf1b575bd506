"""Slots take the branches of a join or a map from the database, with no message for each."""

import pytest

from pgdurable_celery import join, map_, race, ref, seq, sleep, task
from tests.support.site import insert, statuses
from tests.support.tasks import echo, flaky, gated, inspect, mark
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize("run_ahead", [0.25])
def test_a_join_wider_than_the_fleet_uses_every_slot_and_few_messages(fleet, tag):
    run = fleet.durable.start(join(*[task(gated, tag, number) for number in range(40)]))
    until(lambda: len(set(fleet.marks(tag))) == 4)  # Each marks its process's id.
    fleet.open_gate(tag)
    assert (run.result(PATIENCE), len(fleet.marks(tag))) == (list(range(40)), 40)
    assert (len(fleet.heard("began", run=run.id)), fleet.heard("received", run=run.id)) == (40, [])


@pytest.mark.parametrize("run_ahead", [0.25])
def test_an_item_that_fails_is_retried_and_a_cancel_stops_those_that_wait(fleet, tag):
    results = fleet.result(map_([f"{tag} {number}" for number in range(12)], task(flaky, ref("item"), 1)))
    assert results == [2] * 12
    run = fleet.durable.start(map_(range(50), task(gated, f"gate {tag}")))
    until(lambda: len(fleet.marks(f"gate {tag}")) == 4)
    run.cancel()
    fleet.open_gate(f"gate {tag}")
    until(fleet.is_idle)
    assert len(fleet.marks(f"gate {tag}")) == 4


def test_a_slot_whose_statement_cancels_the_run_takes_no_further_node(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    run = fleet.durable.start(join("SELECT df.cancel('{sys_instance_id}')", *[task(flaky, tag, 0)] * 4))
    assert run.wait(PATIENCE) == "cancelled"
    until(fleet.is_idle)
    assert fleet.marks(tag) == []


@pytest.mark.parametrize(
    "body",
    [task(echo) >> task(inspect), task(inspect).catch("SELECT 1"), task(inspect).timeout(600)],
    ids=["sequence", "catch", "timeout"],
)
def test_a_body_of_several_nodes_needs_no_messages_either(own_fleet, body):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    assert [each["is_ahead"] for each in fleet.result(map_(range(30), body))] == [True] * 30


def test_a_resume_redoes_only_what_its_items_had_left(fleet, tag):
    fleet.rows(f"CREATE TABLE divisor_{tag} AS SELECT 0 AS n")
    divide = f"SELECT 1 / (n + ($item <> 17)::int) FROM divisor_{tag}"
    body = seq(insert(tag, "first $item"), divide, insert(tag, "last $item"))
    run, error = fleet.failure(map_(range(40), body))
    assert error.item == (17,)
    fleet.rows(f"UPDATE divisor_{tag} SET n = 1")
    assert run.resume().wait(PATIENCE) == "completed"
    assert sorted(fleet.marks(tag)) == sorted(
        f"{step} {item}" for step in ("first", "last") for item in range(40)
    )


def test_a_slot_passes_over_the_losers_of_races(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    assert fleet.result(join(*[race(task(echo, number), task(mark, tag)) for number in range(10)])) == list(
        range(10)
    )
    assert fleet.marks(tag) == []
    assert fleet.heard("received", task="echo") == []


def test_a_slow_node_does_not_hold_up_the_branch_before_it(own_fleet, tag):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(concurrency=2)
    fleet.durable.start(task(gated, "slot"))
    until(lambda: fleet.marks("slot"))
    first = join(task(echo)).named("first")
    run = fleet.durable.start(join(first >> task(mark, tag), join(join(join(task(gated, "slow"))))))
    until(lambda: fleet.marks("slow") and statuses(run)["first"] == "completed")  # With no slot free.
    fleet.open_gate("slot")
    until(lambda: fleet.marks(tag))
    fleet.open_gate("slow")
    assert run.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("run_ahead", [0.25])
def test_races_side_by_side_do_not_roll_back_each_others_statements(fleet, tag):
    fleet.rows(f"CREATE SEQUENCE tries_{tag}")
    fleet.result(map_(range(300), race(f"SELECT nextval('tries_{tag}')", sleep(600))))
    assert fleet.value(f"SELECT last_value FROM tries_{tag}") == 300


@pytest.mark.parametrize("run_ahead", [0.25])
def test_statements_in_one_branch_of_a_race_do_not_roll_back_each_other(fleet, tag):
    fleet.rows(f"CREATE SEQUENCE tries_{tag}")
    fleet.result(race(map_(range(300), f"SELECT nextval('tries_{tag}')"), sleep(600)))
    assert fleet.value(f"SELECT last_value FROM tries_{tag}") == 300


def test_a_fan_out_after_races_gets_every_slot(own_fleet, tag):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(concurrency=3)
    fleet.durable.start_many(task(gated, "slots"), range(2))
    until(lambda: len(fleet.marks("slots")) == 2)
    run = fleet.durable.start(map_(range(6), race(task(echo), task(echo)) >> task(gated, tag)))
    until(lambda: fleet.marks(tag))
    fleet.open_gate("slots")
    until(lambda: len(set(fleet.marks(tag))) == 3)
    fleet.open_gate(tag)
    assert run.wait(PATIENCE) == "completed"
