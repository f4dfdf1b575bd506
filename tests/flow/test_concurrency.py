import json
import os
import signal

import pytest

from pgdurable_celery import Limit, child, fail, map_, race, ref, sleep, sql, task, wait_for_signal
from tests.flow.conftest import waits_for_limit
from tests.support.site import cli, error_of, insert
from tests.support.spans import most_at_once, spans
from tests.support.waiting import PATIENCE, until


def finish(runs):
    return [run.wait(PATIENCE) for run in runs]


def test_work_of_different_workflows_shares_a_limit_and_fills_it(fleet, tag):
    step = task("timed", tag, 0.1).limit(Limit(tag, concurrency=2))
    runs = [*fleet.durable.start_many(step >> step, range(4)), fleet.durable.start(map_(range(8), step))]
    assert set(finish(runs)) == {"completed"}
    assert (len(spans(fleet, tag)), most_at_once(spans(fleet, tag))) == (16, 2)


def test_each_key_has_its_own_and_a_number_is_its_text(fleet, tag):
    graph = task("timed", ref("input.tag")).limit(Limit(tag, concurrency=1, per=ref("input.tenant")))
    blocker = fleet.durable.start(
        wait_for_signal("go").limit(Limit(tag, concurrency=1, per=ref("input"))), "7"
    )
    until(lambda: [each.in_use for each in fleet.durable.limits(tag)] == [1])
    held, free = (fleet.durable.start(graph, {"tag": tag, "tenant": tenant}) for tenant in (7, 8))
    assert free.wait(PATIENCE) == "completed"
    assert waits_for_limit(held).detail == f"{tag} (7), held by {blocker.id}"
    assert f"waiting for the limit {tag} (7)" in cli(fleet.url, "show", held.id).output
    blocker.signal("go")
    assert held.wait(PATIENCE) == "completed"
    assert error_of(fleet.durable.start(graph, {"tag": tag})).type == "BadValue"


def test_a_structure_holds_its_place_through_its_waits(fleet, one, tag):
    graph = (insert(tag, "in") >> sleep(0.05) >> insert(tag, "out")).limit(one)
    finish(fleet.durable.start_many(graph, range(5)))
    assert fleet.marks(tag) == ["in", "out"] * 5


def test_work_gives_its_place_up_during_a_backoff(fleet, one, tag):
    backing_off = fleet.durable.start(task("flaky", tag, 1).retry(2, delay=600, max_delay=600).limit(one))
    until(backing_off.attempts)
    assert fleet.result(task("echo", 1).limit(one)) == 1


def test_a_tasks_own_retry_passes_the_limit_again(fleet, one, tag):
    runs = fleet.durable.start_many(task("self_retrying", tag, 2).limit(one), range(3))
    assert [run.result(PATIENCE) for run in runs] == [2] * 3


@pytest.mark.parametrize(
    "around",
    [lambda step: step, lambda step: step >> "SELECT 1", lambda step: child(child(step))],
    ids=["work", "structure", "child"],
)
@pytest.mark.parametrize("how", ["cancel", "timeout", "race", "delete"])
def test_an_abandoned_task_keeps_its_place_until_it_returns(fleet, one, tag, how, around):
    limited = around(task("gated", tag)).limit(one)
    graph = {"timeout": limited.timeout(600), "race": race(limited, wait_for_signal("won"))}.get(how, limited)
    first = fleet.durable.start(graph)
    until(lambda: fleet.marks(tag))
    if how == "delete":
        first.cancel()
        first.wait(PATIENCE)
        fleet.rows("DELETE FROM df.instances WHERE id = %s", first.id)
    else:
        {
            "cancel": first.cancel,
            "race": lambda: first.signal("won"),
            "timeout": lambda: fleet.hurry("instance_id = %s", first.id),
        }[how]()
        first.wait(PATIENCE)
    second = fleet.durable.start(task("echo", 2).limit(one))
    waits_for_limit(second)
    assert fleet.result(task("echo", 3)) == 3
    assert second.status() == "running"
    fleet.open_gate(tag)
    assert second.result(PATIENCE) == 2


def test_no_way_of_ending_leaks_a_place(fleet, one, tag):
    slow = sql("SELECT pg_sleep(600)")
    graphs = [
        task("boom").limit(one),
        (sql("SELECT 1") >> fail("no")).limit(one),
        slow.limit(one).timeout(0.3),
        race((sleep(600) >> "SELECT 1").limit(one), sleep(0.2)),
        task("die", tag, 1).limit(one),
        task("hard_limited").retry(1).limit(one),
        task("replacing", dict(fleet.app.signature("echo"))).limit(one),
        child(sleep(0.01)).limit(one),
        task("unstorable", "nul").limit(one),
    ]
    finish([fleet.durable.start(graph) for graph in graphs])
    assert fleet.result(task("echo", 1).limit(one)) == 1


def test_a_resumed_run_takes_its_place_again(fleet, one, tag):
    run = fleet.failure((task("flaky", tag, 1) >> "SELECT 1").limit(one), attempts=1)[0]
    holder = fleet.durable.start(wait_for_signal("go").limit(one))
    until(lambda: fleet.durable.limits(one)[0].holders == [holder.id])
    waits_for_limit(run.resume())
    holder.signal("go")
    assert run.wait(PATIENCE) == "completed"


def test_the_roots_limit_is_held_through_the_undo_steps(fleet, one, tag):
    first = fleet.durable.start((sql("SELECT 1").compensate(task("gated", tag)) >> fail("no")).limit(one))
    until(lambda: fleet.marks(tag))
    second = fleet.durable.start(sleep(0).limit(one))
    assert first.id in waits_for_limit(second).detail
    fleet.open_gate(tag)
    assert finish([first, second]) == ["failed", "completed"]


def test_a_dead_workers_place_is_freed(own_fleet, one, tag):
    fleet = own_fleet(lease=2)
    doomed = fleet.worker(concurrency=1)
    first = fleet.durable.start(task("gated", tag).limit(one))
    (pid,) = until(lambda: fleet.marks(tag))
    fleet.worker(concurrency=1)
    first.cancel()
    second = fleet.durable.start(task("echo", 2).limit(one))
    waits_for_limit(second)
    os.kill(int(pid), signal.SIGSTOP)
    doomed.kill()
    assert second.result(PATIENCE) == 2


def test_several_limits_are_taken_together_or_not_at_all(fleet, one, tag):
    other = Limit(f"{tag} other", concurrency=1)
    holder = fleet.durable.start(wait_for_signal("go").limit(other))
    until(lambda: fleet.durable.limits(other))
    both = fleet.durable.start(task("echo", 1).limit(one, other))
    waits_for_limit(both)
    assert fleet.result(task("echo", 2).limit(one)) == 2
    holder.signal("go")
    step = task("timed", tag, 0.01)
    crossed = map_(range(10), step.limit(one, other) & step.limit(other).limit(one) & step.limit(one))
    assert finish([both, fleet.durable.start(crossed)]) == ["completed"] * 2
    assert most_at_once(spans(fleet, tag)) == 1


def test_a_backlog_on_two_limits_does_not_go_back_and_forth_between_them(fleet, one, tag):
    rate = Limit(f"{tag} rate", rate=(1, 0.1))
    runs = fleet.durable.start_many(task("timed", tag, ref("input")).limit(one, rate), [0.01, 0.15] * 150)
    xmins = "SELECT ARRAY(SELECT xmin::text FROM df._due WHERE blocked_on IS NOT NULL)"
    # All have reached the gate.
    until(lambda: len(fleet.marks(tag)) + len(fleet.value(xmins)) >= len(runs) - 1)
    before, seen = fleet.value(xmins), len(fleet.marks(tag))
    until(lambda: len(fleet.marks(tag)) >= seen + 6)
    untouched = set(fleet.value(xmins))
    assert sum(each in untouched for each in before) > len(runs) / 2


def test_a_new_run_takes_its_turn_at_a_limit_beside_anothers_wide_map(fleet, one, tag):
    step = task("mark", tag, ref("input")).limit(one)
    wide, single = (
        fleet.durable.workflow(f"{tag} {n}", graph, fair_by=ref("input"))
        for n, graph in enumerate([sleep(0.01) >> map_(range(20), step), step])
    )
    fleet.durable.set_limit(one, concurrency=0)
    runs = wide.start("wide"), single.start("single")
    until(lambda: [each.waiting for each in fleet.durable.limits(one)] == [21])
    fleet.durable.reset_limit(one)
    finish(runs)
    assert "single" in fleet.marks(tag)[:2]


def test_a_message_for_a_queue_that_has_lost_its_worker_gives_its_place_up(own_fleet, one):
    fleet = own_fleet(run_ahead=0, lease=2)
    fleet.worker(concurrency=1)
    leaving = fleet.worker("--queues=other", concurrency=1, setup="app.tasks['echo'].rate_limit = '1/h'")
    fleet.result(elsewhere := task("echo").set(queue="other").limit(one))
    fleet.durable.start(elsewhere)
    until(lambda: fleet.rows("SELECT FROM df._due WHERE state = 'sent'"))
    leaving.kill()
    assert fleet.result(task("add", 1, 2).limit(one)) == 3


def test_waiters_are_served_by_priority_then_in_turns_then_by_age(fleet, one, tag):
    flow = fleet.durable.workflow(
        tag, task("mark", tag, ref("input.name")).limit(one), fair_by=ref("input.tenant")
    )
    fleet.durable.set_limit(one, concurrency=0)
    starts = [("a1", 0), ("a2", 0), ("a3", 0), ("b1", 0), ("b2", 0), ("c1", 5), ("c2", -1)]
    runs = [flow.start({"name": name, "tenant": name[0]}, priority=priority) for name, priority in starts]
    assert {waits_for_limit(run).detail for run in runs} == {f"{tag}, which is zero"}
    assert fleet.durable.reset_limit(one)
    finish(runs)
    assert fleet.marks(tag) in (
        ["c2", "a1", "b1", "a2", "b2", "a3", "c1"],
        ["c2", "b1", "a1", "b2", "a2", "a3", "c1"],
    )


def test_a_waiter_whose_queue_has_lost_its_worker_holds_up_no_other(own_fleet, one):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    leaving = fleet.worker("--queues=other", concurrency=1)
    fleet.durable.set_limit(one, concurrency=0)
    runs = [fleet.durable.start(task("echo").set(queue=queue).limit(one)) for queue in ("other", "celery")]
    for run in runs:
        waits_for_limit(run)
    leaving.kill()
    fleet.durable.reset_limit(one)
    assert runs[1].wait(PATIENCE) == "completed"


def test_a_setting_for_one_key_wins_over_one_for_all_and_that_over_the_code(fleet, tag):
    graph = wait_for_signal("go").limit(Limit(tag, concurrency=1, per=ref("input")))
    fleet.durable.start_many(graph, ["a"] * 4 + [7] * 4)

    def shows(*wanted):
        until(
            lambda: (
                [
                    (each.key, each.concurrency, each.in_use, each.waiting)
                    for each in fleet.durable.limits(tag)
                ]
                == list(wanted)
            )
        )

    shows(("7", 1, 1, 3), ("a", 1, 1, 3))
    with fleet.connect() as connection:
        fleet.durable.set_limit(tag, concurrency=4, connection=connection)
        connection.rollback()
    assert cli(fleet.url, "set-limit", tag, "--concurrency=3", "--key=7").output == "Set.\n"
    fleet.rows("SELECT df.set_limit(%s, concurrency => 2)", tag)
    shows(("7", 3, 3, 1), ("a", 2, 2, 2))
    assert [cli(fleet.url, "reset-limit", tag).output for _ in range(2)] == [
        "Reset.\n",
        "It had not been set.\n",
    ]
    shows(("7", 3, 3, 1), ("a", 1, 2, 2))
    assert [each["is_set"] for each in json.loads(cli(fleet.url, "limits", tag, "--json").output)] == [
        True,
        False,
    ]
    assert "set-limit" in cli(fleet.url, "limits").output


def test_a_deadlock_that_the_start_cannot_see_is_shown(fleet, one, tag):
    other = Limit(f"{tag} other", concurrency=1)
    runs = [
        fleet.durable.start((wait_for_signal("go") >> child(task("echo").limit(inner))).limit(outer))
        for outer, inner in ((one, other), (other, one))
    ]
    until(lambda: fleet.durable.limits(other) and fleet.durable.limits(one))

    def inner_wait(run):
        run.signal("go")
        return waits_for_limit(until(lambda: fleet.durable.list(parent=run))[0])

    assert inner_wait(runs[0]).detail == f"{other.name}, held by {runs[1].id}"
    assert inner_wait(runs[1]).detail == f"{tag}, held by {runs[0].id}, in a deadlock"
    assert "in a deadlock" in json.loads(cli(fleet.url, "doctor", "--json").output)["limits"]["detail"]
    runs[0].cancel()
    assert runs[1].wait(PATIENCE) == "completed"
