"""Moving runs to new graphs, and forking them."""

from datetime import date

import pytest

from pgdurable_celery import (
    Limit,
    Refused,
    child,
    fail,
    if_,
    loop,
    map_,
    race,
    ref,
    seq,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from tests.support import tasks
from tests.support.simulator import Simulator
from tests.support.site import cli, error_of, insert, statuses
from tests.support.tasks import returning
from tests.support.waiting import PATIENCE, until

A, B, C, X = (task(name) for name in "abcx")
WAIT = wait_for_signal("go")


def waiting(run, count=1):
    return until(
        lambda: (
            len(waits := [each for each in run.waits() if each.waits_for in {"timer", "signal", "child"}])
            == count
            and waits
        )
    )


def test_a_sleeping_run_gets_what_is_ahead_and_keeps_what_is_behind(fleet, tag):
    charge = sql("SELECT date '2030-01-31' AS day").named("charge").compensate(insert(tag, "refund"))
    run = fleet.durable.start(
        charge >> insert(tag, "mail") >> sleep(3600).named("grace") >> insert(tag, "old")
    )
    (before,) = waiting(run)
    run.signal("early", 1)
    new = (
        insert(tag, "behind").named("behind") >> charge >> insert(tag, "mail") >> race(sleep(7200).named("grace"), WAIT)
        >> wait_for_signal("early") >> task("mark", tag, ref("charge.day")) >> fail("the end")
    )  # fmt: skip

    assert run.upgrade(new).upgraded == [run.id]
    assert waiting(run, 2)[0].until == before.until
    assert statuses(run) == {"behind": "skipped", "charge": "completed", "grace": "running"}
    assert fleet.value("SELECT df.explain(%s)", run.id) == run.explain()
    assert run.upgrade(new).unchanged == [run.id]
    fleet.hurry("instance_id = %s", run.id)
    assert error_of(run).message == "the end"
    assert fleet.marks(tag) == ["mail", "2030-01-31", "refund"]
    assert {node.node_id for node in run.nodes()} >= {each.node_id for each in run.attempts()}


def test_an_attempt_under_way_finishes_once_and_the_new_graph_follows_it(fleet, tag):
    slow = task("gated", tag + "gate", 5).named("slow")
    run = fleet.durable.start(task("echo", 1) >> slow >> insert(tag, "old") >> insert(tag, "older"))
    until(lambda: fleet.marks(tag + "gate"))
    run.upgrade(X >> task("echo", 1) >> slow >> tasks.add.s(1) >> tasks.add.s(1))
    fleet.open_gate(tag + "gate")

    assert run.result(PATIENCE) == 7
    assert (len(fleet.marks(tag + "gate")), fleet.marks(tag)) == (1, [])


def test_a_map_a_loop_a_child_a_limit_and_a_returned_graph_keep_their_places(fleet, tag):
    one = Limit(tag, concurrency=1)

    def graph(*more):
        items = map_(
            [1, 2, 3],
            task("mark", tag, ref("item")) >> wait_for_signal("item", match=ref("item")),
            concurrency=2,
        )
        rounds = loop(
            if_(ref("loop.index") == 2, WAIT, sleep(0)) >> task("mark", tag + "loop", ref("loop.index")),
            ref("loop.index") < 3,
            min_interval=0,
        )
        returned = returning(task("echo", 9).named("inner") >> returning(WAIT >> task("echo", ref("inner"))))
        return (
            seq(*more, items & rounds & child(WAIT, key=tag) & returned) >> seq(*more, tasks.echo.s())
        ).limit(one)

    run = fleet.durable.start(graph())
    waiting(run, 5)
    run.signal("item", match=1)
    until(lambda: len(fleet.marks(tag)) == 3 and waiting(run, 5))
    run.upgrade(graph(task("echo", "new")).timeout(3600))
    waiting(run, 6)
    assert [each.holders for each in fleet.durable.limits(one)] == [[run.id]]
    for match in (2, 3):
        run.signal("item", match=match)
    run.signal("go")
    fleet.durable.get(key=tag).signal("go")

    assert run.result(PATIENCE) == "new"
    assert sorted(fleet.marks(tag)) == ["1", "2", "3"]
    assert len(fleet.marks(tag + "loop")) == 4
    assert next(node.result for node in run.nodes() if node.node_type == "JOIN")[3] == 9
    until(lambda: not any(each.in_use for each in fleet.durable.limits(one)))


def test_a_failed_run_is_resumed_on_its_corrected_statement(fleet, tag):
    run, _ = fleet.failure(insert(tag, "once").named("a") >> "SELECT 1 / 0", attempts=1)
    run.upgrade(insert(tag, "once").named("a") >> "SELECT $a.note AS said")

    assert (run.status(), run.refresh().is_upgrading) == ("failed", True)
    assert run.resume().result(PATIENCE) == [{"said": "once"}]
    assert fleet.marks(tag) == ["once"]


def test_a_paused_run_is_upgraded_from_sql_and_stays_paused(fleet, tag):
    run = fleet.start_sql("'SELECT 1' ~> df.wait_for_signal('go')")
    waiting(run)
    run.pause()
    run.signal("go")
    fleet.rows("SELECT df.upgrade(%s, 'SELECT 1' ~> 'SELECT 2')", run.id)
    assert "which the new graph does not have" in until(lambda: run.refresh().upgrade_refusal)
    fleet.rows("SELECT df.upgrade(%s, 'SELECT 1' ~> df.wait_for_signal('go') ~> 'SELECT 3 AS n')", run.id)
    until(lambda: not run.refresh().is_upgrading)

    assert (run.info.paused, run.info.upgrade_refusal, len(run.nodes())) == (True, None, 5)
    assert run.resume().result(PATIENCE) == [{"n": 3}]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (A >> WAIT >> B, A >> B, "the run is at SIGNAL"),
        (A >> WAIT >> B, WAIT >> A >> B, "in another order"),
        (A >> WAIT >> B, A >> B >> WAIT, "b .* has not run, and the new graph has it before"),
        (A >> WAIT, X >> A >> A >> WAIT, "no telling which step"),
        (A >> WAIT, A >> loop(WAIT), "in another loop"),
        (A.compensate(C) >> WAIT, A >> WAIT, "has an undo that may be needed"),
        (
            A >> WAIT,
            A >> X.named("x") >> WAIT >> task("b", ref("x")),
            "needs the name 'x', which this run never bound",
        ),
        (
            A & WAIT,
            task("a", "edited") & WAIT,
            "has finished, and may be a step that the new graph would run",
        ),
    ],
)
def test_where_the_match_is_unsure_it_is_refused(old, new, reason):
    simulator = Simulator(old)
    simulator.finish("a")
    with pytest.raises(Refused, match=reason):
        simulator.upgrade(new)


def test_a_step_can_be_named_later_and_a_new_one_has_a_key_of_its_own():
    simulator = Simulator(A >> B)
    simulator.finish("a", "result")
    simulator.upgrade(A.named("a") >> B >> task("c", ref("a")))
    simulator.finish("b")

    assert simulator.waiting[0].call.arguments.data[0] == ["result"]
    assert len({each.call.idempotency_key for each in simulator.issued}) == 3


def test_all_are_moved_to_the_published_definition_and_a_dry_run_says_what_would_be(own_fleet):
    fleet = own_fleet()
    fleet.worker(
        setup="from pgdurable_celery import *; durable.workflow('w', wait_for_signal('a') >> 'SELECT 2 AS n')",
        concurrency=2,
    )
    first, second = fleet.durable.workflow("w", wait_for_signal("a") >> wait_for_signal("b")).start_many(
        [1, 2]
    )
    second.signal("a")
    until(lambda: [each.detail for each in first.waits() + second.waits()] == ["a", "b"])
    assert "2 live run(s) of w are on an old definition" in cli(fleet.url, "doctor").output

    tried = cli(fleet.url, "upgrade", "--workflow", "w", "--dry-run")
    assert (tried.exit_code, len(first.nodes())) == (1, 3)
    assert f"1 upgraded, 0 unchanged\n1 refused, such as {second.id}: the run is at SIGNAL" in tried.output
    report = fleet.durable.upgrade(workflow="w")
    assert (report.upgraded, [*report.refused.values()]) == ([first.id], [[second.id]])
    first.signal("a")
    assert first.result(PATIENCE) == [{"n": 2}]


def test_a_fork_keeps_what_came_before_and_has_keys_of_its_own(fleet, tag):
    before = insert(tag, "once") >> (sql("SELECT date '2030-01-31' AS day") & sleep(0))
    charge = task(tasks.gather.s(ref("input"))).named("charge")
    run = fleet.durable.start(
        before >> charge >> task("flaky", tag + "keys", 0) >> task("echo", ref("charge")), 1, tags={tag: 1}
    )
    first = run.result(PATIENCE)
    fork = run.fork("charge", input=2)

    assert fork.result(PATIENCE) == [[first[0][0], 2], {}]
    assert first[0][0][0] == [{"day": date(2030, 1, 31)}]
    assert (fleet.marks(tag), len(set(fleet.marks(tag + "keys")))) == (["once"], 2)
    assert (run.refresh().forks, fork.refresh().forked_from, fork.info.tags) == ([fork.id], run.id, {tag: 1})
    assert {node.inferred_status for node in fork.nodes()} == {"completed"}
    assert fork.fork("charge", graph=before >> task("echo", 3).named("charge")).result(PATIENCE) == 3
    assert fleet.durable.get(fleet.value("SELECT df.fork(%s, 'charge')", run.id)).result(PATIENCE) == first
    assert (
        "no step named 'nope'"
        in error_of(fleet.durable.get(fleet.value("SELECT df.fork(%s, 'nope')", run.id))).message
    )
    assert fleet.marks(tag) == ["once"]


def test_a_fork_does_not_keep_what_has_been_undone(fleet, tag):
    graph = insert(tag, "charge").named("charge").compensate(insert(tag, "refund")) >> task(
        "flaky", tag + "f", 1
    ).named("ship")
    run, _ = fleet.failure(graph, attempts=1)
    with pytest.raises(Refused, match="'charge' has been undone"):
        run.fork("ship")

    assert run.fork("charge").result(PATIENCE) == 2
    assert fleet.marks(tag) == ["charge", "refund", "charge"]


def test_resuming_a_child_says_what_becomes_of_its_parent(fleet, tag):
    parent, _ = fleet.failure(child(task("flaky", tag, 1), key=tag), attempts=1)
    with pytest.warns(
        UserWarning,
        match=f"its parent {parent.id} has failed, and takes its result only when it is resumed too",
    ):
        assert fleet.durable.get(key=tag).resume().result(PATIENCE) == 2
    assert parent.resume().result(PATIENCE) == 2
