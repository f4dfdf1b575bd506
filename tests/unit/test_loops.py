"""A failed iteration is never hurried, and loses nothing."""

import random

import pytest

from pgdurable_celery import (
    NodeError,
    break_,
    fail,
    for_each,
    if_,
    join,
    loop,
    race,
    ref,
    seq,
    sleep,
    task,
    wait_for_schedule,
    wait_for_signal,
)
from pgdurable_celery.engine.state import Outcome
from pgdurable_celery.graph.envelope import write
from pgdurable_celery.graph.values import Value
from tests.support.random_graphs import drive, random_tree, to_graph
from tests.support.simulator import Simulator

MONTH = 30 * 86_400
OOPS = NodeError("ValueError", "oops")
charge, receipt, other = task("charge").named("charged"), task("receipt").named("sent"), task("other")
month = sleep(MONTH).named("month")


def failing(body, while_=None, **options):
    """A loop in whose first iteration `charge` has completed and `receipt` has failed."""
    simulator = Simulator(loop(body, while_, min_interval=0, **options), {"days": MONTH, "yes": True})
    simulator.finish("charge", 5)
    simulator.finish("receipt", error=OOPS)
    return simulator


def waits(simulator):
    return sorted(round(each.due_at - simulator.run.now, -1) for each in simulator.waiting if each.due_at)


def keys(simulator, name="charge"):
    return [each.call.idempotency_key for each in simulator.issued if each.call and each.call.name == name]


@pytest.mark.parametrize(
    "body",
    [
        charge >> receipt >> month,
        seq(charge, receipt, other, other, month, other),
        (charge >> receipt).timeout(60) >> month,
        (charge >> receipt >> month).catch(other, on=KeyError),
        charge >> receipt >> sleep(ref("input.days")),
        charge >> receipt >> if_(ref("input.yes"), other >> month, sleep(1)),
        charge >> receipt >> if_(ref("sent.done"), break_()) >> month,
        charge >> receipt >> month >> break_(),
        if_(ref("input.yes"), charge >> receipt >> month >> break_()),
        charge >> receipt >> race(month, wait_for_signal("stop") >> break_()),
        charge >> receipt >> race(other, wait_for_signal("stop")) >> month,
        charge >> receipt >> wait_for_signal("go", timeout=MONTH),
        charge >> receipt >> wait_for_signal("go").timeout(MONTH),
        charge >> receipt >> for_each([1], other >> month),
        race(charge >> receipt >> month, wait_for_signal("stop") >> break_()),
        join(charge >> receipt >> month),
        join(charge >> receipt, month, fail_fast=True),
        join(charge >> receipt, month.after("sent")),
        for_each([1], charge >> receipt >> month),
        loop(charge >> receipt >> month, max_failures=1),
    ],
)
def test_it_serves_the_waits_that_are_left_and_does_no_more_work(body):
    simulator = failing(body)
    assert (simulator.running, waits(simulator)) == ([], [MONTH])
    assert simulator.stored[1, ()].progress.metrics.total_failures == 1

    simulator.fire_timer()

    assert simulator.running == ["charge"]
    assert len(set(keys(simulator))) == 2
    assert not keys(simulator, "other")


def test_statuses_show_the_failure_and_the_wait():
    simulator = failing(charge >> receipt >> wait_for_schedule("0 0 1 * *").named("tick"))
    assert simulator.statuses() == {"charged": "completed", "sent": "failed", "tick": "running"}


def test_it_serves_the_waits_of_a_branch_that_failed_earlier_and_keeps_the_names_of_all():
    ends = task("ends", ref("charged"), ref("last"))
    body = join(charge >> receipt >> sleep(ref("charged")), other.named("last"))
    simulator = Simulator(loop(body, ref("loop.index") < 0) >> ends)
    simulator.finish("charge", MONTH)
    simulator.finish("receipt", error=OOPS)
    simulator.finish("other", "kept")
    assert waits(simulator) == [MONTH]
    simulator.fire_timer()
    assert simulator.waiting[0].call.arguments.data == [[MONTH, "kept"], {}]


def test_it_serves_the_waits_of_a_returned_graph():
    simulator = Simulator(loop(task("plan"), min_interval=0))
    returns(simulator, charge >> receipt >> month)
    simulator.finish("charge")
    simulator.finish("receipt", error=OOPS)
    assert (simulator.running, waits(simulator)) == ([], [MONTH])
    simulator.fire_timer()
    assert len(set(keys(simulator, "plan"))) == 2


def returns(simulator, graph):
    event = simulator.event_for(simulator.waiting[0])
    simulator.apply([Outcome(event.key, event.generation, Value(write(graph), is_graph=True))])


def test_a_signal_that_it_serves_is_bound_and_can_end_the_loop():
    stop = wait_for_signal("stop").named("stop")
    by_break = failing(charge >> receipt >> stop >> if_(ref("stop.data"), break_("stopped")))
    by_condition = failing(charge >> receipt >> stop, ref("sent.more") & ~ref("stop.data"))
    for simulator, result in ((by_break, "stopped"), (by_condition, None)):
        simulator.signal("stop", True)
        assert (simulator.ending.status, simulator.ending.value.data) == ("completed", result)


@pytest.mark.parametrize(
    "condition", [ref("sent.more"), ref("sent.more", default=False), task("test", ref("sent"))]
)
def test_a_condition_that_needs_the_failed_step_does_not_end_the_loop(condition):
    assert failing(charge >> receipt, condition).running == ["charge"]


@pytest.mark.parametrize(
    "rest",
    [
        sleep(ref("sent.days")),
        other.named("days") >> sleep(ref("days")),
        if_(ref("sent.again"), month),
        if_(other, month),
        for_each(ref("sent.items"), month),
        loop(other >> month),
        sleep(ref("input.missing")),
        if_(ref("input.yes"), other >> break_()) >> month,
    ],
)
def test_if_a_wait_cannot_be_worked_out_the_loop_fails_at_the_step_and_resumes_there(rest):
    simulator = failing(charge >> receipt >> rest)
    error = simulator.ending.error
    assert (error.type, error.step, error.original_message) == ("ValueError", "sent", "oops")
    assert "the loop cannot go on" in error.message

    simulator.resume()

    assert simulator.running == ["receipt"]
    assert len(set(keys(simulator, "receipt"))) == 1


def test_a_value_from_an_earlier_iteration_does_not_stand_in_for_the_failed_steps():
    simulator = Simulator(loop(receipt >> sleep(ref("sent"))))
    simulator.finish("receipt", 2)
    simulator.fire_timer()
    simulator.finish("receipt", error=OOPS)
    assert simulator.ending.error.step == "sent"


def test_a_fail_that_a_signal_leads_to_still_fails_the_loop():
    simulator = failing(charge >> receipt >> race(month, wait_for_signal("stop") >> fail("stopped")))
    simulator.signal("stop")
    assert simulator.ending.error.original_message == "stopped"


@pytest.mark.parametrize("is_returned", [False, True])
def test_with_no_wait_it_is_a_retry_under_the_same_keys(is_returned):
    simulator = Simulator(loop(task("plan") if is_returned else charge >> receipt, min_interval=0))
    for error in (OOPS, OOPS, None, OOPS, None):
        if is_returned:
            returns(simulator, charge >> receipt)
        simulator.finish("charge")
        simulator.finish("receipt", error=error)
    first, _, _, second, _ = keys(simulator)[:5]
    assert keys(simulator)[:5] == [first] * 3 + [second] * 2
    assert len({*keys(simulator)[:5], *keys(simulator, "receipt")}) == 4


def test_a_wait_earlier_in_the_body_makes_the_next_iteration_a_new_one():
    simulator = Simulator(loop(month >> charge))
    for _ in range(2):
        simulator.fire_timer()
        simulator.finish("charge", error=OOPS)
    assert len(set(keys(simulator))) == 2


@pytest.mark.parametrize("is_fork", [False, True])
def test_the_wait_outlasts_an_upgrade_or_a_fork(is_fork):
    simulator = failing(charge >> receipt >> month)
    newer = loop(charge >> receipt >> month >> other, min_interval=0)
    simulator.upgrade(newer, **{"forked_at": 0} if is_fork else {})
    assert (simulator.running, waits(simulator)) == ([], [MONTH])
    simulator.fire_timer()
    assert simulator.running == ["charge"]


@pytest.mark.parametrize("block", range(4))
def test_any_body_ends_and_runs_no_step_twice_in_an_iteration(block):
    for seed in range(block * 150, (block + 1) * 150):
        rng = random.Random(seed)
        tree = ("loop", with_waits(rng, random_tree(rng, rng.randint(1, 4), in_loop=True)), 3)
        simulator = Simulator(graph := to_graph(tree))
        while not simulator.ending:
            if rng.random() < 0.2:
                simulator.pause()
                calls = [each for each in simulator.waiting if each.call]
                simulator.apply(
                    [simulator.event_for(each, 1, rng.choice([None, OOPS])) for each in calls[:1]]
                )
                if not simulator.ending and rng.random() < 0.5:
                    simulator.upgrade(graph)
                simulator.unpause()
            drive(simulator, rng, steps=1)
        begun = [(each.execution.key, each.execution.generation) for each in simulator.issued if each.call]
        assert len(begun) == len(set(begun)), seed
        assert not {node.inferred_status for node in simulator.inferred()} & {"running", "pending"}, seed


def with_waits(rng, tree):
    """The tree with a wait in place of some of its work."""
    if isinstance(tree, tuple) and tree[0] == "work" and rng.random() < 0.35:
        return rng.choice(["sleep", "signal"]), tree[1]
    return type(tree)(with_waits(rng, each) for each in tree) if isinstance(tree, tuple | list) else tree


def test_a_handler_that_fails_too_leaves_the_bodys_sleep_to_be_served():
    simulator = failing((charge >> receipt >> month).catch(other))
    simulator.finish("other", error=OOPS)
    assert (waits(simulator), len(keys(simulator))) == ([MONTH], 1)


@pytest.mark.parametrize("rest", [race(receipt, sleep(60)), receipt >> race(other, wait_for_signal("stop"))])
def test_a_wait_that_only_cuts_work_short_does_not_make_the_next_iteration_a_new_one(rest):
    simulator = failing(charge >> rest)
    drive(simulator, random.Random(0), steps=1)
    first, second, *_ = keys(simulator)
    assert first == second
