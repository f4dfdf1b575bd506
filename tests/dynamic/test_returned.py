"""A task returns a graph, which takes its place."""

import json

import pytest

from pgdurable_celery import (
    Limit,
    break_,
    child,
    fail,
    if_,
    loop,
    map_,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from pgdurable_celery.engine.state import Outcome
from pgdurable_celery.graph import envelope, plan
from pgdurable_celery.graph.values import Value
from tests.support import tasks
from tests.support.simulator import Simulator
from tests.support.site import cli, error_of, insert, statuses
from tests.support.tasks import returning
from tests.support.waiting import PATIENCE, until


def waits_for_signal(run):
    until(lambda: any(each.waits_for == "signal" for each in run.waits()))


def test_its_result_is_the_nodes_and_it_is_drawn_where_the_task_stood(fleet):
    run = fleet.durable.start(task("count_down", 2).named("rocket") >> task("echo", ref("rocket")))

    assert run.result(PATIENCE) == "lift-off"
    assert [line.rstrip() for line in run.explain().splitlines()[4:]] == [
        "TASK count_down |=> 'rocket' ✓",
        "    ↳ returned:",
        "      └─SQL: SELECT 1 AS n |=> 'step' ✓",
        "      → TASK count_down ✓",
        "      ↳ SQL: SELECT 0 AS n |=> 'step' ✓",
        "      → TASK count_down ✓",
        "→ TASK echo ✓",
    ]
    assert fleet.value("SELECT df.explain(%s)", run.id) == run.explain()
    assert len(run.attempts()) == 6


def test_a_long_recursion_is_shown_whole_and_keeps_one_copy_of_a_large_result(fleet):
    run = fleet.durable.start(task("count_down", 300, "x" * 5000))

    assert run.result(120) == "x" * 5000
    assert {node.inferred_status for node in run.nodes()} == {"completed"}
    assert fleet.value("SELECT df.explain(%s)", run.id) == run.explain()
    assert cli(fleet.url, "show", run.id).output.count("TASK count_down") == 301
    assert (
        fleet.value(
            "SELECT count(*) FROM df.nodes WHERE instance_id = %s AND length(result::text) > 5000", run.id
        )
        == 2
    )


def test_recursion_through_joins_and_maps(fleet):
    run = fleet.durable.start(map_([1, 3, 0, 2], task("leaves", ref("item"))))

    assert run.result(PATIENCE) == [2, 8, 1, 4]
    assert run.explain().count("TASK leaves") == 7  # Those of the last item.
    assert {node.inferred_status for node in run.nodes()} == {"completed"}


def test_it_sees_the_names_around_it_and_keeps_its_own(fleet):
    inner = returning(
        task("gather", ref("input"), ref("outer"), ref("middle"), ref("item"), ref("map.index"))
    )
    middle = task("echo", "m").named("middle") >> task("echo", "shadow").named("outer") >> inner
    graph = task("echo", "o").named("outer") >> map_(["i"], returning(middle) >> tasks.gather.s(ref("outer")))

    assert fleet.result(graph, 7) == [[[[[7, "shadow", "m", "i", 0], {}], "o"], {}]]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (task("echo", ref("nope")), "returned: nothing binds the name 'nope'"),
        (break_(), "outside of a loop"),
        ([sql("SELECT 1"), sql("SELECT 2")], "return join(*graphs)"),
    ],
    ids=["name", "break", "list"],
)
def test_a_wrong_graph_fails_its_task_once(fleet, graph, message):
    run, error = fleet.failure(returning(graph))

    assert message in error.message
    assert (error.node, len(run.attempts())) == ("00000001", 1)


def test_data_never_becomes_a_graph(fleet, tag):
    written = envelope.write(insert(tag))
    lookalikes = [
        written,
        json.loads(written),
        {"data": written, "is_graph": True},
        insert(tag).model_dump(mode="json"),
    ]
    run = fleet.durable.start(wait_for_signal("go"))
    fleet.rows(
        "SELECT df._send(%s, df._handle(%s), 'go', %s::json, NULL, true)",
        run.id,
        run.id,
        json.dumps(lookalikes[2]),
    )

    assert fleet.result(map_(ref("input"), tasks.echo.s()), lookalikes) == lookalikes
    assert run.result(PATIENCE)["data"] == written
    assert fleet.marks(tag) == []


def test_a_cancel_stops_it_and_runs_every_undo_latest_first(fleet, tag):
    deepest = (
        insert(tag, "c").compensate(returning(insert(tag, "undo c")))
        >> wait_for_signal("go")
        >> insert(tag, "late")
    )
    middle = insert(tag, "b").compensate(insert(tag, "undo b")) >> returning(deepest)
    run = fleet.durable.start(insert(tag, "a") >> returning(middle))
    waits_for_signal(run)
    run.cancel()

    assert run.wait(PATIENCE) == "cancelled"
    assert fleet.marks(tag) == ["a", "b", "c", "undo c", "undo b"]
    assert (run.waits(), run.signal("go")) == ([], False)


def test_its_undo_runs_when_the_run_fails_later(fleet, tag):
    fleet.failure(returning(insert(tag, "do").compensate(insert(tag, "undo"))) >> fail("later"))
    assert fleet.marks(tag) == ["do", "undo"]


def test_a_timeout_or_a_lost_race_reaches_what_it_waits_for(fleet, tag):
    waiting = returning(returning(child(sleep(3600), key=tag) & wait_for_signal("never")).named("inner"))
    run = fleet.durable.start(race(waiting, wait_for_signal("go")) >> wait_for_signal("end"))
    until(lambda: len(run.waits()) == 3)
    run.signal("go")

    assert fleet.durable.get(key=tag).wait(PATIENCE) == "cancelled"
    assert [each.detail for each in run.waits()] == ["end"]
    assert statuses(run) == {"inner": "skipped"}
    assert (
        fleet.failure(returning(returning("SELECT pg_sleep(600)" >> sleep(0))).timeout(1))[1].type
        == "Timeout"
    )


def test_a_resume_goes_on_inside_it(fleet, tag):
    run = fleet.durable.start(
        returning(insert(tag + "-once") >> returning(task("flaky", tag, 1))), attempts=1
    )
    assert error_of(run).step == "flaky"

    assert run.resume().result(PATIENCE) == 2
    assert len(fleet.marks(tag + "-once")) == 1
    assert len(set(fleet.marks(tag))) == 1  # The same idempotency key.
    assert len(run.attempts()) == 5


def test_a_loop_keeps_one_iterations_graph_and_can_be_broken_from_it(fleet):
    body = returning(task("echo", 1) >> returning(if_(ref("loop.index") >= 19, break_("out"))))
    run = fleet.durable.start(loop(body, min_interval=0))

    assert run.result(PATIENCE) == "out"
    assert fleet.value("SELECT count(*) FROM df._returned WHERE instance_id = %s", run.id) == 2
    assert len(run.nodes()) == 7


def test_an_abandoned_task_in_it_keeps_the_place_of_a_limit_around_it(fleet, tag):
    one = Limit(tag, concurrency=1)
    first = fleet.durable.start((sleep(0) >> returning(task("gated", tag))).limit(one))
    until(lambda: fleet.marks(tag))
    first.cancel()
    second = fleet.durable.start((sleep(0) >> insert(tag, "second")).limit(one))
    until(lambda: [each for each in second.waits() if each.waits_for == "limit"])
    fleet.result(sleep(0.5))
    fleet.rows("INSERT INTO marks (tag, note) VALUES (%s, 'opened')", tag)
    fleet.open_gate(tag)

    second.result(PATIENCE)
    assert fleet.marks(tag)[1:] == ["opened", "second"]


def go_on(simulator, graph):
    (command,) = simulator.waiting
    event = simulator.event_for(command)
    simulator.apply([Outcome(event.key, event.generation, Value(envelope.write(graph), is_graph=True))])


def test_a_turn_reads_the_same_at_any_depth_and_fails_past_the_limit(monkeypatch):
    monkeypatch.setattr(plan, "MAX_RECURSION", 200)
    simulator, reads = Simulator(task("think").timeout(1e6).named("all"), given=1), []
    simulator.waiting = simulator.waiting[1:]  # Not its timer.
    for _ in range(200):
        before = simulator.reads
        go_on(simulator, task("tool", ref("input")).named("said") >> task("think", ref("said")))
        simulator.finish("tool")
        reads.append(simulator.reads - before)
    go_on(simulator, task("think"))

    assert reads[5] == reads[-1]
    assert "nested over the limit of 200 deep" in simulator.ending.error.message


def test_a_loops_retry_that_returns_another_child_starts_it(fleet, tag):
    first, second = (tasks.pickled(child(task(tasks.mark, tag, note))) for note in "ab")
    pick = sql(f"SELECT (ARRAY['{first}', '{first}', '{second}'])[$loop.index + 1] AS graph").named("pick")
    body = pick >> task("returns", ref("pick.graph")) >> task("flaky", f"mail {tag}", 2) >> break_()
    fleet.result(loop(body, min_interval=0), attempts=1)
    assert fleet.marks(tag) == ["a", "b"]
