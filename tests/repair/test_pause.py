"""While a run is paused, no node of it starts."""

from pgdurable_celery import Limit, child, sleep, task, wait_for_signal
from tests.support.site import cli, insert, statuses
from tests.support.waiting import PATIENCE, until


def is_parked(fleet, run):
    """Nothing of it is ready, nor ever will be by itself."""
    return not fleet.rows(
        "SELECT FROM df._due WHERE instance_id = %s AND (state IN ('ready', 'claimed', 'sent') OR due_at IS NOT NULL)",
        run.id,
    )


def test_what_is_running_finishes_and_the_rest_waits(fleet, tag):
    timer = sleep(3600).named("timer") >> insert(tag, "timer")
    signal = wait_for_signal("go").named("wait") >> insert(tag, "signal")
    work = task("gated", tag + "gate").named("running") >> insert(tag, "next").named("next")
    run = fleet.durable.start(
        timer & signal & work & child(wait_for_signal("go") >> insert(tag, "child"), key=tag)
    )
    until(lambda: fleet.marks(tag + "gate") and len(run.waits()) == 4)
    kid = fleet.durable.get(key=tag)
    assert run.pause()
    fleet.open_gate(tag + "gate")
    fleet.hurry("instance_id = %s", run.id)
    assert run.signal("go")
    assert kid.signal("go")
    until(lambda: is_parked(fleet, run) and is_parked(fleet, kid))

    assert statuses(run) == {"timer": "running", "wait": "running", "running": "completed", "next": "pending"}
    assert (run.status(), run.refresh().paused, kid.refresh().paused, fleet.marks(tag)) == (
        "running",
        True,
        True,
        [],
    )
    assert all(
        "running (paused)" in cli(fleet.url, *asked).output
        for asked in (("show", run.id), ("list", "--paused"))
    )
    run.resume().result(PATIENCE)
    assert sorted(fleet.marks(tag)) == ["child", "next", "signal", "timer"]
    assert (run.refresh().paused, run.pause()) == (False, False)


def test_one_that_has_not_begun_stays_pending(fleet, tag):
    with fleet.connect() as both:
        run = fleet.durable.start(insert(tag), connection=both)
        both.execute("SELECT df.pause(%s)", [run.id])
    until(lambda: is_parked(fleet, run))

    assert run.status() == "pending"
    fleet.rows("SELECT df.resume(%s)", run.id)
    assert run.wait(PATIENCE) == "completed"


def test_a_retry_waits_and_holds_no_limit_and_a_cancel_still_undoes(fleet, tag):
    one = Limit(tag, concurrency=1)
    retried = task("flaky", tag + "flaky", 9).retry(9, delay=3600, max_delay=3600).limit(one)
    run = fleet.durable.start(insert(tag, "do").compensate(insert(tag, "undo")) >> retried, label=tag)
    until(lambda: [each for each in run.waits() if each.waits_for == "retry"])
    assert fleet.durable.pause(label=tag) == [run]
    fleet.hurry("instance_id = %s", run.id)
    until(lambda: [each.waits_for for each in run.waits()] == ["resume"])
    fleet.result(insert(tag, "other").limit(one))
    run.cancel()

    assert run.wait(PATIENCE) == "cancelled"
    assert (fleet.marks(tag), len(fleet.marks(tag + "flaky"))) == (["do", "other", "undo"], 1)
