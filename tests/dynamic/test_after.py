"""Any acyclic graph, as a join whose branches wait for each other."""

import random

import pytest

from pgdurable_celery import NodeError, join, ref, task, wait_for_signal
from tests.support.simulator import Simulator
from tests.support.site import error_of, statuses
from tests.support.waiting import PATIENCE, until


def test_a_diamond_in_python_and_in_sql(fleet):
    graph = join(
        task("add", ref("b"), ref("c")).named("d").after("b", "c"),
        task("add", ref("a"), 1).named("b").after("a").timeout(60),
        task("echo", 1).named("a"),
        task("add", ref("a"), 2).named("c").after("a") >> task("echo", ref("c")),
    )
    written = """df.join_all(ARRAY[df.after('SELECT $a.n + $b.n AS n', 'b') |=> 'c', 'SELECT 1 AS n' |=> 'a',
                                  df.after('SELECT $a.n + 1 AS n' |=> 'b', 'a')]) ~> 'SELECT $c.n AS n'"""

    assert fleet.result(graph >> task("echo", ref("d"))) == 5
    assert fleet.start_sql(written).result(PATIENCE) == [{"n": 3}]


def test_what_follows_a_failure_reads_skipped_at_once_and_runs_on_a_resume(fleet, tag):
    run = fleet.durable.start(
        join(
            task("flaky", tag, 1).named("a"),
            task("echo", ref("a")).named("b").after("a"),
            task("echo", ref("b")).named("c").after("b", "slow"),
            wait_for_signal("go").named("slow"),
        ),
        attempts=1,
    )
    until(lambda: statuses(run) == {"a": "failed", "b": "skipped", "c": "skipped", "slow": "running"})
    assert fleet.value("SELECT df.explain(%s)", run.id) == run.explain()
    run.signal("go")

    assert error_of(run).step == "a"
    assert run.resume().result(PATIENCE)[:3] == [2, 2, 2]


@pytest.mark.parametrize("seed", range(40))
def test_each_branch_runs_once_and_as_soon_as_it_can(seed):
    rng = random.Random(seed)
    names = [f"n{number}" for number in range(9)]
    needs = {name: rng.sample(names[:at], rng.randint(0, min(at, 3))) for at, name in enumerate(names)}
    steps = [task(name, *map(ref, needs[name])).named(name) for name in names]
    branches = [step.after(*needs[step.name]) if needs[step.name] else step for step in steps]
    simulator, done, failed = Simulator(join(*rng.sample(branches, 9))), set(), set()
    while not simulator.ending:
        assert simulator.running == [
            name for name in names if done >= set(needs[name]) and name not in done | failed
        ]
        name, fails = rng.choice(simulator.running), rng.random() < 0.1
        simulator.finish(name, name, NodeError("Boom", "no") if fails else None)
        (failed if fails else done).add(name)

    assert all(each.call.arguments.data[0] == needs[each.call.name] for each in simulator.issued)
    assert simulator.statuses() == {
        name: "completed" if name in done else "failed" if name in failed else "skipped" for name in names
    }
