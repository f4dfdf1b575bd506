"""Random graphs that are paused, upgraded and edited at random moments."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from pgdurable_celery import Refused
from pgdurable_celery.engine.state import Resumed
from pgdurable_celery.graph.builders import value
from tests.support import random_graphs
from tests.support.random_graphs import drive, random_case, to_graph
from tests.support.simulator import Simulator
from tests.support.site import sized

BLOCKS = range(sized(40, 4))


def cases(block):
    for seed in range(block * 100, (block + 1) * 100):
        rng = random.Random(seed)
        yield seed, rng, *random_case(rng, depth=rng.randint(1, 4))


def end_of(simulator):
    ending = simulator.ending
    return ending.status, ending.value.to_python() if ending.status == "completed" else None


def is_movable(simulator):
    return not (simulator.ending or simulator.run.progress.undo_begun)


def what_it_waits_for(simulator):
    return Counter(
        (each.execution.key, each.due_at, each.call and (each.call.idempotency_key, str(each.call.arguments)))
        for each in simulator.waiting
    )


@pytest.mark.parametrize("block", BLOCKS)
def test_an_upgrade_to_the_same_graph_changes_nothing(block):
    for seed, rng, tree, ends in cases(block):
        simulator = Simulator(graph := to_graph(tree))
        while not simulator.ending:
            if is_movable(simulator):
                before = what_it_waits_for(simulator)
                simulator.upgrade(graph)
                assert what_it_waits_for(simulator) == before, seed
            drive(simulator, rng, steps=1)

        assert end_of(simulator) in ends, seed
        assert set(Counter(each.call.idempotency_key for each in simulator.issued if each.call).values()) <= {
            1
        }, seed


@pytest.mark.parametrize("block", BLOCKS)
def test_steps_added_all_round_a_run_leave_its_result_alone(block):
    for seed, rng, tree, ends in cases(block):
        simulator = Simulator(to_graph(tree))
        drive(simulator, rng, steps=rng.randint(0, 6))
        if is_movable(simulator):
            try:
                simulator.upgrade((value("before") >> to_graph(tree)).timeout(1e6).named("whole"))
            except Refused as refusal:
                assert "no telling" in str(refusal), seed  # noqa: PT017 - its constants are all alike
                continue
            simulator.waiting = [
                each for each in simulator.waiting if each.execution.node != 1
            ]  # It is not to time out.
            drive(simulator, rng)
            assert end_of(simulator) in ends, seed


def edited(tree, rng, labels):
    """With steps added, dropped, swapped and wrapped."""
    if not isinstance(tree, tuple | list):
        return tree
    parts = [edited(part, rng, labels) for part in tree]
    if isinstance(tree, list):
        if rng.random() < 0.3:
            parts.insert(rng.randint(0, len(parts)), ("work", next(labels)))
        if rng.random() < 0.15 and parts[2:]:
            parts.pop(rng.randrange(len(parts)))
        return rng.sample(parts, len(parts)) if rng.random() < 0.1 else parts
    tree, new = tuple(parts), ("work", next(labels))
    edits = [
        ("seq", [new, tree]),
        ("seq", [tree, new]),
        ("catch", tree, new),
        ("race", tree, new),
        ("join", [tree, new], False),
    ]
    return rng.choice(edits) if rng.random() < 0.1 else tree


@pytest.mark.parametrize("block", BLOCKS)
def test_after_any_edit_no_finished_step_repeats_and_the_run_ends(block):
    accepted = 0
    for seed, rng, tree, _ in cases(block):
        simulator, labels = Simulator(to_graph(tree)), itertools.count(1000)
        drive(simulator, rng, steps=rng.randint(0, 8))
        has_failed = (
            simulator.ending and simulator.ending.status == "failed" and not simulator.run.progress.undo_begun
        )
        if not (is_movable(simulator) or has_failed):
            continue
        done = [
            each
            for each in simulator.issued
            if each.call
            and (now := simulator.stored.get(each.execution.key))
            and (now.status, now.generation) == ("completed", each.execution.generation)
        ]
        before = len(simulator.issued)
        try:
            if has_failed:
                simulator.run = replace(simulator.run, resumes=1)
            simulator.upgrade(to_graph(edited(tree, rng, labels)), *[Resumed()] * bool(has_failed))
        except Refused:
            continue
        accepted += 1
        drive(simulator, rng)

        assert not simulator.waiting, seed
        assert not {node.inferred_status for node in simulator.inferred()} & {"running", "pending"}, seed
        again = {identity(each) for each in simulator.issued[before:] if each.call}
        assert not again & {identity(each) for each in done if not in_loop(tree)}, seed
    assert accepted > 25


def identity(command):
    return command.call.name, command.call.arguments.data[0][0], command.call.item


def in_loop(tree):
    return "'loop'" in str(tree)


@pytest.mark.parametrize("block", BLOCKS)
def test_nothing_begins_during_a_pause_and_nothing_is_lost(block):
    for seed, rng, tree, ends in cases(block):
        simulator = Simulator(graph := to_graph(tree))
        while not simulator.ending:
            simulator.pause()
            before = len(simulator.issued)
            for command in [each for each in simulator.waiting if each.call and rng.random() < 0.7]:
                if any(command is each for each in simulator.waiting):
                    simulator.apply([random_graphs.event_of(simulator, command)])
            if is_movable(simulator) and rng.random() < 0.3:
                simulator.upgrade(graph)
            assert not [each for each in simulator.issued[before:] if each.call or each.child], seed
            simulator.unpause()
            drive(simulator, rng, steps=1)
        assert end_of(simulator) in ends, seed
