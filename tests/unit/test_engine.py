"""Particular behaviours of the engine, one event at a time."""

import pytest

from pgdurable_celery import (
    NodeError,
    break_,
    fail,
    if_,
    join,
    loop,
    map_,
    race,
    ref,
    seq,
    sleep,
    task,
    wait_for_schedule,
    wait_for_signal,
)
from pgdurable_celery.engine.loop_metrics import LoopMetrics
from pgdurable_celery.engine.retry import Retry
from tests.support.simulator import Simulator

BOOM = NodeError("ValueError", "boom")


def step(name, *args):
    return task(name, *args).named(name)


def arguments(simulator):
    (command,) = [each for each in simulator.waiting if each.call]
    return command.call.arguments.to_python()[0]


def test_a_join_waits_for_every_branch_and_reports_the_first_that_failed():
    run = Simulator(join(step("a"), step("b"), step("c")))
    run.finish("c", error=NodeError("E", "third"))
    run.finish("b", error=NodeError("E", "second"))
    assert not run.ending
    run.finish("a")
    assert run.ending.error.message == "JOIN branch 2 failed: second"


def test_a_failure_in_a_join_is_not_hidden_by_an_earlier_break():
    run = Simulator(loop(join(break_(1), fail("seen"))))
    assert run.ending.error.message == "JOIN branch 2 failed: seen"


def test_a_join_merges_only_what_each_branch_bound():
    run = Simulator(step("a").named("x") >> (step("b").named("x") & step("c")) >> step("d", ref("x")))
    for name in "abc":
        run.finish(name, name)
    assert arguments(run) == ["b"]


def test_a_race_loser_recorded_in_the_same_batch_reads_completed_and_goes_no_further():
    run = Simulator(race(step("a"), step("b") >> step("c")) >> step("d"))
    first, second = sorted(run.waiting, key=lambda each: each.call.name)
    run.apply([run.event_for(first), run.event_for(second)])
    assert run.statuses() == {"a": "completed", "b": "completed", "c": "skipped", "d": "running"}


def test_the_unchosen_arm_reads_skipped_as_soon_as_it_is_decided():
    run = Simulator(if_(step("test"), step("yes"), step("no")))
    assert run.statuses() == {"test": "running", "yes": "pending", "no": "pending"}
    run.finish("test", False)
    assert run.statuses() == {"test": "completed", "yes": "skipped", "no": "running"}
    assert run.inferred()[2].inferred_status_from_ancestor_id == "00000001"


def test_an_earlier_iteration_reads_pending_even_if_it_was_left_running():
    run = Simulator(loop(step("a") >> race(step("b"), step("loser"))))
    run.finish("a")
    run.finish("b")
    assert run.statuses() == {"a": "completed", "b": "completed", "loser": "skipped"}
    run.fire_timer()
    assert run.statuses() == {"a": "running", "b": "pending", "loser": "pending"}


def test_stamps_nest_through_loops_and_branches():
    run = Simulator(loop(join(loop(step("a")), step("b") >> loop(step("c")))))
    run.finish("a")
    run.fire_timer()
    run.finish("b")
    stamps = {node.result_name: node.status_details["execution_id"] for node in run.rows()}
    assert stamps["a"] == "0a1b2c3d::1::00000003::2"
    assert stamps["b"] == "0a1b2c3d::1::00000005::1"
    assert stamps["c"] == "0a1b2c3d::1::00000005::1::00000007::1"


def test_iterations_start_min_interval_apart_even_after_a_failure():
    run = Simulator(loop(step("a"), min_interval=30))
    run.finish("a", error=BOOM)
    assert [each.due_at for each in run.waiting] == [1030]


def test_a_loop_with_no_work_in_it_yields_between_iterations():
    run = Simulator(loop(sleep(0), min_interval=0))
    assert len(run.waiting) == 1


def test_a_signal_wakes_every_waiter_and_is_otherwise_kept_in_order():
    run = Simulator(seq(wait_for_signal("go") & wait_for_signal("go"), step("a"), wait_for_signal("go")))
    for number in (1, 2, 3):
        run.signal("go", number)
    assert [each["data"] for each in run.stored[2, ()].value.data] == [1, 1]
    run.finish("a")
    assert run.ending.value.data["data"] == 2


def test_a_committed_signal_beats_a_timeout_that_is_due():
    run = Simulator(wait_for_signal("go", timeout=1))
    run.apply([run.event_for(*run.waiting), run.send("go", "made it")])
    assert run.ending.value.data == {"signal_name": "go", "timed_out": False, "data": "made it"}


def test_of_the_signals_that_are_kept_the_oldest_wins_a_race():
    run = Simulator(step("first") >> race(*map(wait_for_signal, "abc")))
    for name in "bca":
        run.signal(name)
    run.finish("first")
    assert run.ending.value.data["signal_name"] == "b"


def test_a_signal_does_not_overtake_an_outcome_on_the_back_of_another():
    run = Simulator(race(wait_for_signal("late"), step("a")))
    (work,) = [each for each in run.waiting if each.call]
    run.apply([run.send("other"), run.event_for(work, "first"), run.send("late")])
    assert run.ending.value.data == "first"


@pytest.mark.parametrize("second", ["manager", "finance"])
@pytest.mark.parametrize("in_first_advance", [1, 2, 3])
def test_signals_act_in_their_order_however_they_are_batched(second, in_first_advance):
    run = Simulator(race(wait_for_signal("manager") >> wait_for_signal(second), wait_for_signal("reject")))
    events = [run.send(name) for name in ("manager", "reject", second)]
    run.apply(events[:in_first_advance])
    run.apply(events[in_first_advance:])
    assert run.ending.value.data["signal_name"] == "reject"


def test_a_wait_that_begins_on_a_signal_needs_the_next_one():
    run = Simulator(join(wait_for_signal("go") >> wait_for_signal("go"), wait_for_signal("go")))
    run.signal("go", 1)
    assert [each.signal for each in run.waiting] == ["go"]
    run.signal("go", 2)
    assert [each["data"] for each in run.ending.value.data] == [2, 1]


def test_an_abandoned_wait_does_not_use_up_a_signal():
    run = Simulator(race(wait_for_signal("go"), sleep(1)) >> step("a") >> wait_for_signal("go"))
    run.fire_timer()
    run.signal("go", "kept")
    run.finish("a")
    assert run.ending.value.data["data"] == "kept"


def test_a_schedule_waits_for_the_next_tick_with_sunday_as_zero():
    (timer,) = Simulator(wait_for_schedule("0 0 * * 0")).waiting
    assert timer.due_at == 3 * 86_400  # The epoch was a Thursday.


def test_a_step_that_completes_as_the_run_is_cancelled_is_undone():
    run = Simulator((step("a") >> step("b")).compensate(step("undo", ref("b"))) >> step("c"))
    run.finish("a")
    run.cancel(run.event_for(run.waiting[0], "just in time"))
    assert run.running == ["undo"]
    assert arguments(run) == ["just in time"]


@pytest.mark.parametrize(
    "make",
    [lambda n: seq(*(step(f"s{i}") for i in range(n))), lambda n: map_(range(n), task("s"), concurrency=1)],
)
def test_a_step_reads_little_more_in_a_graph_a_hundred_times_the_size(make):
    def reads(size):
        run = Simulator(make(size))
        run.reads = 0
        for _ in range(10):
            run.finish(run.running[0])
        return run.reads

    assert reads(2000) < 3 * reads(20)


def test_the_default_waits_double_from_100_ms_to_30_s():
    policy = Retry(attempts=12)
    waits = [policy.wait_after(attempt, BOOM, chance=0.5) for attempt in range(1, 13)]
    assert waits == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30, None]


def test_jitter_takes_a_share_off_the_wait():
    assert [Retry(3, delay=10, jitter=0.5).wait_after(1, BOOM, chance) for chance in (0, 1)] == [10, 5]


@pytest.mark.parametrize(
    ("never", "is_retried"),
    [("Unique", False), ("Integrity", False), ("23505", False), ("23", False), ("22", True)],
)
def test_never_matches_a_type_a_base_a_sqlstate_or_its_class(never, is_retried):
    error = NodeError("Unique", "", sqlstate="23505", bases=("Integrity",))
    assert (Retry(3, never=(never,)).wait_after(1, error, 0) is not None) == is_retried


def test_loop_metrics_keep_the_last_five_outcomes_with_errors_cut_short():
    metrics = LoopMetrics()
    for error in (None, "a", None, None, "é" * 300, "c"):
        metrics = metrics.after(error)
    assert (
        str(metrics)
        == "6 iterations, 3 successes, 3 failures (consecutive: 2). Recent: [FAIL, ok, ok, FAIL, FAIL]"
    )
    assert metrics.recent_outcomes[3].error == "é" * 200 + "..."


def test_work_recorded_in_the_batch_that_fails_its_join_is_kept_even_under_a_timeout():
    run = Simulator(join(task("a"), task("b").named("b"), fail_fast=True).timeout(600))
    first, second = (each for each in run.waiting if each.call)
    run.apply([run.event_for(first, error=NodeError("Error", "no")), run.event_for(second)])
    assert (run.ending.status, run.statuses()) == ("failed", {"b": "completed"})
