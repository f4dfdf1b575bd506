"""Random nested graphs, with events reordered and repeated, against the reference interpreter."""

import random
from collections import Counter

import pytest

from pgdurable_celery import join, race, seq, wait_for_signal
from tests.support.random_graphs import drive, random_case, random_tree, to_graph
from tests.support.simulator import Simulator

BLOCKS = range(8)


def cases(block, count=60, **options):
    for seed in range(block * count, (block + 1) * count):
        rng = random.Random(seed)
        tree, ends = random_case(rng, depth=rng.randint(1, 4), **options)
        yield seed, rng, Simulator(to_graph(tree)), ends


def end_of(simulator):
    ending = simulator.ending
    return ending.status, ending.value.to_python() if ending.status == "completed" else None


@pytest.mark.parametrize("block", BLOCKS)
def test_a_run_ends_as_the_reference_says_and_does_nothing_twice(block):
    for seed, rng, simulator, ends in cases(block):
        drive(simulator, rng)

        assert end_of(simulator) in ends, seed
        assert not simulator.waiting, seed
        calls = [each for each in simulator.issued if each.call]
        assert set(Counter((each.execution.key, each.execution.generation) for each in calls).values()) <= {
            1
        }, seed
        # Only a loop's retry of one node repeats a key.
        nodes = {(each.call.idempotency_key, each.execution.key) for each in calls}
        keys = {key for key, _ in nodes}
        assert len(keys) == len(nodes if "LOOP" in simulator.plan.kinds else calls), seed
        assert not {node.inferred_status for node in simulator.inferred()} & {"running", "pending"}, seed


@pytest.mark.parametrize("block", BLOCKS)
def test_the_work_in_flight_is_what_reads_as_running(block):
    for seed, rng, simulator, _ in cases(block, 30):
        while not simulator.ending:
            waiting = {each.execution.node for each in simulator.waiting if each.call}
            for place, node in zip(simulator.plan.places, simulator.inferred(), strict=True):
                if place.kind == "TASK" and not place.maps:  # A map shows only its highest item.
                    assert (node.inferred_status == "running") == (place.number in waiting), (seed, node)
            drive(simulator, rng, steps=1)


@pytest.mark.parametrize("block", BLOCKS)
def test_after_a_cancel_only_undo_steps_start_latest_first(block):
    for seed, rng, simulator, _ in cases(block):
        drive(simulator, rng, steps=rng.randint(0, 6))
        if simulator.ending or simulator.run.progress.undo_begun:
            continue
        steps = [each for each in simulator.stored.values() if simulator.plan[each.node].kind == "COMPENSATE"]
        done = [step for step in steps if simulator.stored[step.node + 1, step.item].status == "completed"]
        expected = [
            (simulator.plan[step.node].children[1].number, step.item)
            for step in sorted(done, key=lambda step: -step.progress.order)
        ]
        before = len(simulator.issued)

        simulator.cancel()
        drive(simulator, rng)

        assert simulator.ending.status == "cancelled", seed
        assert [each.execution.key for each in simulator.issued[before:]] == expected, seed


@pytest.mark.parametrize("block", BLOCKS)
def test_a_resume_never_repeats_completed_work(block):
    for seed, rng, simulator, _ in cases(block):
        drive(simulator, rng)
        if simulator.ending.status != "failed" or simulator.run.progress.undo_begun:
            continue
        completed = {
            (each.key, each.generation) for each in simulator.stored.values() if each.status == "completed"
        }
        keys = {
            each.call.idempotency_key
            for each in simulator.issued
            if each.call and (each.execution.key, each.execution.generation) in completed
        }
        before, simulator.voided = len(simulator.issued), []

        simulator.resume()
        drive(simulator, rng)

        assert simulator.ending, seed
        assert keys.isdisjoint(
            each.call.idempotency_key for each in simulator.issued[before:] if each.call
        ), seed


@pytest.mark.parametrize("block", BLOCKS)
def test_a_failed_run_undoes_every_step_that_completed(block):
    for seed in range(block * 100, (block + 1) * 100):
        rng = random.Random(seed)
        branches = [("timeout", ("compensate", random_tree(rng, 1), label)) for label in range(3)]
        simulator = Simulator(to_graph(("timeout", ("join", [("work", rng.randrange(30)), *branches], True))))
        drive(simulator, rng)
        if simulator.ending.status == "failed":
            done = {
                (place.children[1].number, item)
                for (node, item), each in simulator.stored.items()
                for place in [simulator.plan[node].parent]
                if each.status == "completed"
                and place
                and place.kind == "COMPENSATE"
                and node == place.number + 1
            }
            assert done == {each.execution.key for each in simulator.issued if each.is_undo}, seed


def random_waits(rng, depth):
    if not depth:
        return wait_for_signal(rng.choice("abc"))
    return rng.choice([seq, join, race])(*(random_waits(rng, rng.randrange(depth)) for _ in range(2)))


def test_how_signals_are_batched_changes_nothing():
    for seed in range(300):
        rng = random.Random(seed)
        graph, names = random_waits(rng, 5), rng.choices("abc", k=12)
        singly, batched = Simulator(graph), Simulator(graph)
        for order, name in enumerate(names):
            singly.signal(name, order)
        events = [batched.send(name, order) for order, name in enumerate(names)]
        split = rng.randrange(len(events))
        batched.apply(events[:split])
        batched.apply(events[split:])
        assert batched.stored.keys() == singly.stored.keys(), seed
        assert all(batched.stored[key].value == each.value for key, each in singly.stored.items()), seed
