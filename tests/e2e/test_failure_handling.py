"""Timeouts, handlers, undo steps, resuming, and child runs."""

from datetime import UTC, datetime

import pytest

from pgdurable_celery import (
    DurableError,
    child,
    fail,
    if_,
    join,
    map_,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from tests.support.site import error_of, insert, statuses, wait_until_running
from tests.support.tasks import add, boom, echo, flaky, gated, mark
from tests.support.waiting import PATIENCE, until


def test_a_timeout_interrupts_a_statement_and_can_be_caught(fleet, tag):
    slow = sql(f"INSERT INTO marks (tag) SELECT '{tag}' FROM pg_sleep(600)").named("slow").timeout(0.5)
    assert fleet.result(slow.catch(task(echo, ref("error.type")), on=TimeoutError)) == "Timeout"
    until(lambda: not fleet.is_executing(tag))
    assert fleet.marks(tag) == []


def test_a_whole_run_can_time_out(fleet):
    run, error = fleet.failure(wait_for_signal("never").named("wait"), timeout=0.2)
    assert (error.message, statuses(run)) == ("timed out after 0.2 s", {"wait": "skipped"})


def test_handlers_are_chosen_by_error_and_can_pass_it_on(fleet, tag):
    divide = sql("SELECT 1 / 0").retry(1)
    chosen = divide.catch(task(echo, "wrong"), on=KeyError).catch("SELECT $error.sqlstate AS code", on="22")
    assert fleet.result(chosen) == [{"code": "22012"}]
    _, error = fleet.failure(divide.catch(insert(tag, "seen"), reraise=True))
    assert (error.sqlstate, fleet.marks(tag)) == ("22012", ["seen"])


def test_a_join_can_fail_fast(fleet):
    run, error = fleet.failure(join(sleep(600).named("slow"), fail("now"), fail_fast=True))
    assert (error.message, statuses(run)) == ("JOIN branch 2 failed: now", {"slow": "skipped"})


def test_undo_steps_run_latest_first_and_see_their_own_results(fleet, tag):
    a, b = (insert(tag, note).named("step").compensate(insert(tag, "undo $step.note")) for note in "ab")
    never = fail("no").compensate(insert(tag, "undo of a step that failed"))
    run, error = fleet.failure(a >> b >> never)
    assert (error.message, fleet.marks(tag)) == ("no", ["a", "b", "undo b", "undo a"])
    with pytest.raises(DurableError, match="undone"):
        run.resume()


def test_a_cancel_undoes_unless_told_not_to(fleet, tag):
    for undo, expected in ((True, ["undo started", "undo"]), (False, [])):
        mine = f"{tag} {undo}"
        waiting = (
            wait_for_signal("never").named("wait").compensate(insert(mine, "undo started"), if_started=True)
        )
        run = fleet.durable.start(sql("SELECT 1").compensate(insert(mine, "undo")) >> waiting)
        wait_until_running(run, "wait")
        assert run.cancel(undo=undo)
        assert (run.wait(PATIENCE), fleet.marks(mine)) == ("cancelled", expected)


def test_a_failed_undo_does_not_stop_the_others_and_can_be_listed(fleet, tag):
    steps = sql("SELECT 1").compensate(insert(tag, "undo")) >> sql("SELECT 2").compensate(task(boom))
    run, _ = fleet.failure(steps >> fail("no"), label=tag, attempts=1)
    fleet.failure(fail("no"), label=tag)
    assert (fleet.durable.list(label=tag, undo_failed=True), fleet.marks(tag)) == ([run], ["undo"])


def test_a_resume_keeps_finished_work_and_the_idempotency_key(fleet, tag):
    graph = insert(tag, "first").named("first") >> task(flaky, f"flaky {tag}", 1).named("flaky")
    run, _ = fleet.failure(graph >> task(mark, tag, ref("first.note")).named("last"), attempts=1)
    assert statuses(run) == {"first": "completed", "flaky": "failed", "last": "skipped"}
    assert run.resume().result(PATIENCE) == "first"
    assert set(statuses(run).values()) == {"completed"}
    assert (fleet.marks(tag), len(set(fleet.marks(f"flaky {tag}")))) == (["first", "first"], 1)
    with pytest.raises(DurableError, match="only a failed run"):
        run.resume()


def test_an_operator_can_supply_the_failed_steps_result(fleet):
    run, _ = fleet.failure(map_(range(3), task(boom, when=ref("item") == 1), concurrency=1), attempts=1)
    assert run.resume(result="by hand").result(PATIENCE) == [None, "by hand", None]


def test_runs_are_resumed_in_bulk(fleet, tag):
    flow = fleet.durable.workflow(tag, task(flaky, ref("input"), 1))
    early, _ = fleet.failure(flow, f"{tag} early", label="x", attempts=1)
    since = datetime.now(UTC)
    wanted, other = (fleet.failure(flow, f"{tag} {label}", label=label, attempts=1)[0] for label in "xy")
    assert fleet.durable.resume(workflow=flow, label="x", since=since) == [wanted]
    assert [run.wait(PATIENCE) for run in (early, wanted, other)] == ["failed", "completed", "failed"]


def test_a_child_is_a_linked_run_that_holds_no_slot(fleet, tag):
    flow = fleet.durable.workflow(tag, wait_for_signal("go") >> task(add, ref("input"), 1))
    parent = fleet.durable.start(map_(range(8), child(flow, ref("item"))))  # Twice the worker's slots.
    until(lambda: len(fleet.durable.list(parent=parent, workflow=flow, status="running")) == 8)
    for each in fleet.durable.list(parent=parent):
        each.signal("go")
    assert parent.result(PATIENCE) == list(range(1, 9))


def test_a_child_is_cancelled_with_its_parent_or_when_it_is_abandoned(fleet):
    cancelled = fleet.durable.start(child(child(sleep(600))))
    (inner,) = until(lambda: fleet.durable.list(parent=cancelled))
    (innermost,) = until(lambda: fleet.durable.list(parent=inner))
    cancelled.cancel()
    timed_out, _ = fleet.failure(child(sleep(600)).timeout(0.3))
    assert {run.wait(PATIENCE) for run in (inner, innermost, *fleet.durable.list(parent=timed_out))} == {
        "cancelled"
    }


def test_a_resumed_parent_resumes_its_failed_child(fleet, tag):
    parent, error = fleet.failure(child(insert(tag, "once") >> task(flaky, f"flaky {tag}", 1)), attempts=1)
    (failed,) = fleet.durable.list(parent=parent)
    assert error.message == f"child run {failed.id} did not complete: failure 1"
    assert (parent.resume().result(PATIENCE), failed.status(), fleet.marks(tag)) == (2, "completed", ["once"])


def test_a_task_abandoned_by_a_timeout_finishes_and_changes_nothing(fleet, tag):
    run = fleet.durable.start(task(gated, tag).timeout(1) >> insert(tag, "after"))
    assert error_of(run).type == "Timeout"
    fleet.open_gate(tag)
    until(lambda: fleet.heard("ended", run=run.id, task="gated"))
    assert "after" not in fleet.marks(tag)


def test_a_signal_sent_before_a_failure_is_there_after_the_resume(fleet, tag):
    with fleet.connect() as connection:
        run = fleet.durable.start(
            task(flaky, tag, 1) >> wait_for_signal("go"), attempts=1, connection=connection
        )
        run.signal("go", "kept", connection=connection)
    error_of(run)
    assert run.resume().result(PATIENCE)["data"] == "kept"


def test_of_two_racing_statements_exactly_one_commits(fleet, tag):
    runs = [
        fleet.durable.start(race(insert(f"{tag} {n}", "a"), insert(f"{tag} {n}", "b"))) for n in range(30)
    ]
    for n, run in enumerate(runs):
        assert [row["note"] for row in run.result(PATIENCE)] == fleet.marks(f"{tag} {n}")


def test_a_parent_fails_if_its_child_is_deleted(fleet):
    parent = fleet.durable.start(child(sleep(600)))
    (deleted,) = until(lambda: fleet.durable.list(parent=parent))
    fleet.rows("DELETE FROM df.instances WHERE id = %s", deleted.id)
    assert error_of(parent).message == f"child run {deleted.id} did not complete: it was deleted"


def test_nodes_that_fail_again_at_once_show_the_new_error(fleet):
    run, _ = fleet.failure(
        sql("SELECT 1") >> if_("SELECT true", sql("SELECT 1 / 0") >> fail("the next")), attempts=1
    )
    error_of(run.resume(result=1))
    assert {node.result for node in run.nodes() if node.status == "failed"} == {"the next"}
