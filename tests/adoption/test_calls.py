"""Single calls."""

import time
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from celery import signals
from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from celery.result import AsyncResult
from kombu.common import Broadcast
from kombu.exceptions import EncodeError

from pgdurable_celery import DurableError, Refused, RunNotFound, task
from tests.support.waiting import PATIENCE, until


def test_a_call_is_a_run_with_celerys_id_and_result(fleet, t):
    result = t.add.delay(1, 2)
    run = fleet.run_of(result)
    assert (type(result).__name__, isinstance(result, AsyncResult), result.get(PATIENCE)) == (
        "AsyncResult",
        True,
        3,
    )
    assert (run.result(PATIENCE), run.info.workflow) == (3, "add")
    assert fleet.value("SELECT df.find_task(%s)", result.id) == run.id
    assert fleet.durable.list(search=result.id) == [run]
    assert [attempt.input for attempt in run.attempts()] == ["(1, 2) {}"]


def test_an_id_that_the_caller_chooses(fleet, t, tag):
    seen = t.about.apply_async(task_id=f"order {tag}", queue="other", headers={"tenant": "acme"}).get(
        PATIENCE
    )
    assert (seen["id"], seen["queue"], seen["headers"]["tenant"]) == (f"order {tag}", "other", "acme")
    assert seen["run"] == fleet.durable.get(task_id=f"order {tag}").id
    assert "pgdurable" not in seen["headers"]


def test_send_task_and_a_call_from_a_task(fleet):
    inner = fleet.app.AsyncResult(fleet.app.send_task("calls", (2, 3)).get(PATIENCE))
    assert (
        inner.get(PATIENCE),
        fleet.run_of(inner).result(PATIENCE),
        fleet.run_of(inner).info.parent_id,
    ) == (
        5,
        5,
        None,
    )


def test_a_call_from_a_workflows_step_is_its_child_and_the_step_is_no_call(fleet):
    run = fleet.durable.start(task("calls", 2, 3), tags={"customer": 7})
    inner = fleet.durable.get(task_id=run.result(PATIENCE))
    assert (inner.result(PATIENCE), inner.info.parent_id, inner.info.tags) == (5, run.id, {"customer": 7})
    assert fleet.durable.get(task_id=run.attempts()[0].task_id).id == run.id


def test_a_task_that_is_left_out_goes_by_the_broker(fleet, t):
    result = t.left_out.delay()
    assert result.get(PATIENCE) == [None]
    with pytest.raises(RunNotFound, match="is that task adopted"):
        fleet.run_of(result)


def test_a_failure_is_tried_once_and_can_be_resumed(fleet, t, tag):
    result = t.fails.delay(tag=tag, times=1)
    with pytest.raises(ValueError, match="no luck"):
        result.get(PATIENCE)
    run = fleet.run_of(result)
    assert (run.wait(PATIENCE), run.refresh().error.type, fleet.marks(tag)) == (
        "failed",
        "ValueError",
        ["tried"],
    )
    assert "in fails" in result.traceback
    assert "in fails" in run.attempts()[0].error.traceback
    for change in (run.fork, lambda: run.resume(result=5), lambda: run.upgrade(task("add", 1, 2))):
        with pytest.raises(DurableError, match="adopted Celery call"):
            change()
    run.resume()
    assert (run.result(PATIENCE), fleet.app.AsyncResult(result.id).result) == (1, 1)


def test_a_tasks_own_retries_stay_in_its_run(fleet, t, tag):
    result = t.retries.delay(tag, 2)
    assert (result.get(PATIENCE), fleet.end_of(result), fleet.marks(tag)) == (
        2,
        "completed",
        ["try 0", "try 1", "try 2"],
    )
    assert [each.error and each.error.type for each in fleet.run_of(result).attempts()] == [
        "KeyError",
        "KeyError",
        None,
    ]


def test_a_retry_waits_in_the_database(fleet, t, tag):
    result = t.retries.delay(tag, 1, countdown=3600)
    until(lambda: [each.waits_for for each in fleet.run_of(result).waits()] == ["retry"])
    assert result.state == "RETRY"


@pytest.mark.parametrize("option", ["countdown", "eta"])
def test_a_delay_waits_in_the_database(fleet, t, tag, option):
    def later(seconds):
        return {option: seconds if option == "countdown" else datetime.now(UTC) + timedelta(seconds=seconds)}

    far, sent_at = t.add.apply_async((1, 2), **later(3600)), time.time()
    assert t.marked.apply_async((), {"tag": tag, "note": 1}, **later(1)).get(PATIENCE) == 1
    assert fleet.value("SELECT extract(epoch FROM at) FROM marks WHERE tag = %s", tag) >= sent_at + 1
    (wait,) = until(lambda: [each for each in fleet.run_of(far).waits() if each.waits_for == "timer"])
    assert wait.until.timestamp() == pytest.approx(sent_at + 3600, abs=30)
    assert not fleet.heard("received", id=far.id)


def test_an_expired_task_is_revoked(fleet, t, tag):
    result = t.marked.apply_async((), {"tag": tag}, countdown=3600, expires=0.3)
    with pytest.raises(TaskRevokedError, match="expired"):
        result.get(PATIENCE)
    assert (fleet.end_of(result), fleet.marks(tag)) == ("cancelled", [])


def test_a_hard_time_limit(fleet, t, tag):
    result = t.too_slow.apply_async(link_error=t.on_error.s(tag=tag))
    with pytest.raises(TimeLimitExceeded):
        result.get(PATIENCE)
    assert (fleet.end_of(result), fleet.run_of(result).info.error.type) == ("failed", "TimeLimitExceeded")
    assert fleet.marks(tag) == ["TimeLimitExceeded"]


def test_reject_and_ignore(fleet, t, tag):
    assert t.rejects.delay(tag, requeue=True).get(PATIENCE) == "done"
    dropped, ignored = t.rejects.delay(f"{tag} dropped", requeue=False), t.ignores.delay()
    assert (fleet.end_of(dropped), fleet.marks(f"{tag} dropped")) == ("failed", ["tried"])
    assert (fleet.end_of(ignored), ignored.state) == ("completed", "PENDING")


def test_the_publish_signals_and_a_base_class_run_once_in_the_caller(fleet, tag):
    heard, fresh = [], fleet.client()

    def hear(signal, sender, headers, **_):
        heard.append((signal.name, sender, headers["id"]))
        headers["request"] = "r-1"

    for each in (signals.before_task_publish, signals.after_task_publish):
        each.connect(hear, weak=False)
    try:
        based, plain = fresh.own_base.delay(tag=tag), fresh.about.delay()
    finally:
        for each in (signals.before_task_publish, signals.after_task_publish):
            each.disconnect(hear)
    assert (based.get(PATIENCE), plain.get(PATIENCE)["headers"]["request"], fleet.marks(tag)) == (
        "other",
        "r-1",
        ["sent own_base"],
    )
    assert heard[:2] == [
        ("before_task_publish", "own_base", based.id),
        ("after_task_publish", "own_base", based.id),
    ]
    assert len(heard) == 4
    until(lambda: fleet.heard("ended", id=plain.id))
    assert len(fleet.heard("began", id=plain.id)) == 1


def test_arguments_go_through_the_tasks_serializer(fleet, t):
    assert t.pickled.delay({Fraction(1, 3): b"\0\xff"}).get(PATIENCE) == "{Fraction(1, 3): b'\\x00\\xff'}"
    assert t.add.delay("a\0", "\ud800").get(PATIENCE, propagate=False) is not None
    with pytest.raises(EncodeError):
        t.add.delay(object(), 1)
    with pytest.raises(TypeError, match="missing 1 required"):
        t.add.delay(1)


def test_masked_arguments_stay_masked(fleet, t):
    result = t.add.apply_async(("hunter", "2"), argsrepr="(***)", ignore_result=True)
    run = fleet.run_of(result)
    run.wait(PATIENCE)
    assert [attempt.input for attempt in run.attempts()] == ["(***) {}"]
    assert "hunter" not in fleet.value("SELECT input::text FROM df._runs WHERE id = %s", run.id)
    assert fleet.rows("SELECT message FROM df._tasks WHERE instance_id = %s", run.id) == [(None,)]


def test_a_result_that_no_serializer_takes_is_described(fleet, t):
    assert fleet.run_of(t.makes.delay(3)).result(PATIENCE) == "range(0, 3)"


def test_a_deleted_run_leaves_no_result(fleet, t):
    result = t.add.delay(1, 2)
    fleet.end_of(result)
    assert fleet.app.AsyncResult(result.id).state == "SUCCESS"
    fleet.run_of(result).delete()
    until(lambda: fleet.app.AsyncResult(result.id).state == "PENDING")
    assert not fleet.rows("SELECT FROM df._tasks WHERE task_id = %s", result.id)


def test_what_a_run_cannot_do_is_refused_by_name(fleet):
    t = fleet.client()
    with pytest.raises(Refused, match="add is broadcast to every worker"):
        t.add.apply_async((1, 2), queue=Broadcast("everyone"))
    t.app.conf.task_protocol = 1
    with pytest.raises(Refused, match="task_protocol 1"):
        t.add.delay(1, 2)


def test_a_task_that_calls_itself_still_sends_at_once(t):
    assert t.recurses.delay().get(PATIENCE) == 3
