"""Python is the oracle: a compiled function ends as the plain one does, after the same calls in the same order."""

import os
import random

import pytest

from pgdurable_celery import Durable, RunFailed
from pgdurable_celery.activities.failures import describe
from pgdurable_celery.compiler.statements import compile_function
from pgdurable_celery.graph.values import Value
from pgdurable_celery.testing import Harness
from tests.functions import oracle
from tests.functions.programs import load, random_function
from tests.support.simulator import Simulator
from tests.support.site import sized
from tests.support.waiting import PATIENCE, until

FIRST = int(os.environ.get("TEST_SEED", "0"))


def input_for(seed):
    return {"a": seed % 5, "b": seed % 11 - 3}


def simulated(graph, given, between=lambda _: None):
    simulator = Simulator(graph, given)
    while not simulator.ending:
        between(simulator)
        if simulator.ending:
            break
        (command,) = simulator.waiting
        if not (call := command.call):
            simulator.unpause()  # It enters what was put off.
            continue
        args, kwargs = call.arguments.to_python(exact=True)
        try:
            event = simulator.event_for(
                command, Value.from_python(oracle.app.tasks[call.name](*args, **kwargs), exact=True)
            )
        except Exception as error:  # noqa: BLE001
            event = simulator.event_for(command, error=describe(error, call))
        simulator.apply([event])
    ending = simulator.ending
    return str(ending.error) if ending.error else repr(ending.value.to_python(exact=True)), oracle.CALLS[:]


@pytest.mark.parametrize("batch", range(sized(100, 1)))
def test_in_the_engine(batch, tmp_path):
    for seed in range(FIRST + 20 * batch, FIRST + 20 * batch + 20):
        function, text = random_function(seed, tmp_path)
        expected = oracle.in_python(function, input_for(seed))
        assert simulated(compile_function(function), input_for(seed)) == expected, f"{seed}{text}"


def test_an_upgrade_to_an_edited_function_changes_nothing_that_has_run(tmp_path):
    for seed in range(FIRST, FIRST + sized(500, 15)):
        function, text = random_function(seed, tmp_path)
        expected, rng = oracle.in_python(function, input_for(seed)), random.Random(seed)
        edited = text.replace("    c = 7\n", "    unused = a + 1\n    c = 7\n").replace(
            "    return a, b, c,", "    z = c\n    return a, b, z,"
        )
        graphs = [
            compile_function(function),
            compile_function(load(edited, tmp_path, f"edited_{seed}").program),
        ]

        def upgrade(simulator, graphs=graphs, rng=rng):
            if rng.random() < 0.2:
                graphs.reverse()
                simulator.upgrade(graphs[0])

        assert simulated(graphs[0], input_for(seed), upgrade) == expected, f"{seed}{text}"


def test_in_the_database(site, tmp_path):
    durable = Durable(oracle.app, database_url=site.url)
    for seed in range(FIRST + 10_000, FIRST + 10_000 + sized(200, 10)):
        function, text = random_function(seed, tmp_path)
        expected, workflow = (
            oracle.in_python(function, input_for(seed)),
            durable.function(function, name=f"program {seed}"),
        )
        with Harness.around(durable) as workflows:
            run = workflow.start(input_for(seed), attempts=1)
            workflows.drain()
            try:
                ending = repr(run.result(0))
            except RunFailed as failed:
                ending = str(failed.error)
            in_sql = durable._gateway.default.execute("SELECT df.explain(%s)", [run.id]).fetchone()[0]
            assert (ending, oracle.CALLS, run.explain()) == (*expected, in_sql), f"{seed}{text}"
            assert "_fn_" not in in_sql


def test_on_workers_that_are_killed(own_fleet, tmp_path):
    fleet, rng = own_fleet(lease=2, max_deaths=100), random.Random(FIRST)
    worker, runs = (
        fleet.worker(setup="from tests.functions.oracle import record_in; record_in(app, durable)"),
        [],
    )
    for seed in range(FIRST + 20_000, FIRST + 20_000 + sized(150, 12)):
        function, text = random_function(seed, tmp_path)
        workflow = fleet.durable.function(function, name=f"program {seed}")
        runs.append((workflow, input_for(seed), oracle.in_python(function, input_for(seed)), text))
    runs = [(workflow.start(given, attempts=1), *rest) for workflow, given, *rest in runs]
    for share in sorted(rng.uniform(0.1, 0.8) for _ in range(sized(5, 1))):
        wanted = share * sum(len(calls) for _, (_, calls), _ in runs)
        until(lambda wanted=wanted: fleet.value("SELECT count(*) FROM marks") >= wanted)
        fleet.restart(worker)
    for run, expected, text in runs:
        try:
            ending = repr(run.result(PATIENCE))
        except RunFailed as failed:
            ending = str(failed.error)
        # A call that was cut short is made again, under the same idempotency key.
        calls = [each.partition(" ")[2] for each in dict.fromkeys(fleet.marks(run.id))]
        assert (ending, calls) == expected, text
