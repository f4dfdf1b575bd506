import httpx
import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

from pgdurable_celery import from_canvas
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.needs_control


def test_a_revoke_holds_while_every_worker_is_down(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    t = fleet.t
    single, members = (
        t.marked.delay(tag="never"),
        group(t.marked.s(tag="never"), t.marked.s(tag="never")).delay(),
    )
    last = (t.marked.s(tag="first") | t.marked.s(tag="never")).delay()
    one_of = group(t.marked.s(tag="never"), t.marked.s(tag="other")).delay()
    body = chord([t.marked.s(tag="never"), t.add.s(1, 1)], t.marked.s(tag="never")).delay()
    for each in (single, members, last, one_of[0], body.parent[0]):
        each.revoke()
    assert [fleet.run_of(each).status() for each in (single, members, last)] == [
        "cancelled",
        "cancelled",
        "pending",
    ]
    fleet.worker()
    for each in (single, *members, last, one_of[0]):
        with pytest.raises(TaskRevokedError):
            each.get(PATIENCE)
    assert {fleet.end_of(each) for each in (last, one_of, body)} == {"cancelled"}
    assert ([len(fleet.marks(tag)) for tag in ("never", "first", "other")], type(body.result)) == (
        [0, 1, 1],
        ChordError,
    )


def test_a_revoke_from_a_flower_that_knows_nothing_of_runs(own_fleet):
    fleet = own_fleet()
    fleet.worker()
    flower = fleet.flower(FLOWER_UNAUTHENTICATED_API="1", PGDURABLE_ADOPT="")
    result = fleet.t.add.apply_async((1, 2), countdown=3600)
    until(lambda: fleet.run_of(result).waits())
    httpx.post(f"{flower}/api/task/revoke/{result.id}").raise_for_status()
    assert fleet.end_of(result) == "cancelled"
    until(lambda: result.state == "REVOKED")


def test_a_task_that_has_begun_goes_on_unless_it_is_terminated(fleet, t, tag):
    going, stopped = (
        t.gated.delay(tag=tag),
        (t.gated.s(tag=f"{tag} stopped") | t.marked.s(tag=f"{tag} never")).delay(),
    )
    until(lambda: fleet.marks(tag) and fleet.marks(f"{tag} stopped"))
    going.revoke()
    stopped.parent.revoke(terminate=True)
    assert (fleet.end_of(stopped), stopped.parent.state) == ("cancelled", "REVOKED")
    fleet.open_gate(tag)
    assert (fleet.end_of(going), going.get(PATIENCE), fleet.marks(f"{tag} never")) == ("completed", 1, [])


def test_a_cancelled_run_tells_celery(fleet, t, tag):
    result = (t.add.s(1, 1) | t.add.s(1).set(countdown=3600) | t.add.s(1)).delay()
    running = (t.gated.s(tag=tag) | t.marked.s(tag=f"{tag} never")).delay()
    until(lambda: fleet.marks(tag) and "timer" in [each.waits_for for each in fleet.run_of(result).waits()])
    for each in (running, result):
        fleet.run_of(each).cancel()
    until(lambda: {result.state, result.parent.state, running.state} == {"REVOKED"})
    assert (result.parent.parent.state, running.parent.state) == ("SUCCESS", "PENDING")
    fleet.open_gate(tag)
    assert (running.parent.get(PATIENCE), fleet.marks(f"{tag} never")) == (1, [])


def test_from_canvas_keeps_a_task_id(fleet, t, tag):
    first, last = f"{tag} first", f"{tag} last"
    canvas = (
        t.about.s().set(task_id=first) | t.gated.s(tag=tag) | t.marked.s(tag=f"{tag} never").set(task_id=last)
    )
    run = fleet.durable.start(from_canvas(canvas))
    assert (fleet.app.AsyncResult(first).get(PATIENCE)["id"], fleet.durable.get(task_id=last).id) == (
        first,
        run.id,
    )
    fleet.app.AsyncResult(last).revoke()
    fleet.open_gate(tag)
    assert (run.wait(PATIENCE), run.refresh().error.type) == ("failed", "TaskRevokedError")
    until(lambda: fleet.app.AsyncResult(last).state == "REVOKED")
    assert fleet.marks(f"{tag} never") == []


def test_a_task_that_retries_after_its_run_is_cancelled_reads_revoked(fleet, t, tag):
    result = t.gated_retry.delay(tag)
    until(lambda: fleet.marks(tag))
    fleet.run_of(result).cancel()
    until(lambda: fleet.run_of(result).attempts())
    fleet.open_gate(tag)
    until(lambda: result.state == "REVOKED")


def countdowns_of(run):
    return sum(each.waits_for in {"timer", "retry"} for each in run.waits())


def test_a_revoke_ends_a_countdown_while_the_rest_of_its_canvas_goes_on(fleet, t, tag):
    result = group(t.marked.s(tag=f"{tag} never").set(countdown=3600) for _ in range(2)).delay()
    run = fleet.run_of(result)
    until(lambda: countdowns_of(run) == 2)
    result[0].revoke()
    until(lambda: countdowns_of(run) == 1 and result[0].state == "REVOKED")
    assert (run.status(), result[1].state, fleet.marks(f"{tag} never")) == ("running", "PENDING", [])


@pytest.mark.parametrize("commits_late", [False, True])
def test_a_task_that_is_revoked_as_it_runs_does_not_wait_for_its_retry(fleet, t, tag, commits_late):
    result = t.gated_retry.delay(tag, countdown=3600)
    until(lambda: fleet.marks(tag))
    with fleet.connect(autocommit=not commits_late) as connection:
        # With no broadcast, as on SQS.
        connection.execute("SELECT df._revoke(json_build_array(%s::text), 'default')", [result.id])
        fleet.open_gate(tag)
        until(fleet.run_of(result).attempts)
        until(lambda: not commits_late or countdowns_of(fleet.run_of(result)))
    assert (fleet.end_of(result), result.state, len(fleet.marks(tag))) == ("cancelled", "REVOKED", 1)
