"""Each of these has the fleet's one slot."""

import contextlib

import pytest

from pgdurable_celery import child, race, sleep, task, wait_for_signal
from tests.support import tasks
from tests.support.site import Fleet
from tests.support.waiting import PATIENCE, until

STOP = wait_for_signal("stop")


@pytest.fixture(scope="module", params=[0.25, 0], ids=["ahead", "chords"])
def fleet(request, new_database, redis, route):
    with contextlib.ExitStack() as held:
        fleet = Fleet(held.enter_context(new_database()), redis.url, held, route, run_ahead=request.param)
        fleet.worker(concurrency=1)
        yield fleet


WORK = {
    "emitting": lambda tag: task(tasks.babble, tag),
    "silent": lambda tag: task(tasks.babble, tag, emits=False),
    "async": lambda tag: task(tasks.babble_async, tag),
    "in a child": lambda tag: child(task(tasks.babble, tag, emits=False)),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("how", ["race", "cancel", "timeout"])
def test_a_task_hears_that_it_is_unwanted(fleet, tag, work, how):
    run = fleet.durable.start(race(WORK[work](tag), STOP).timeout(2 if how == "timeout" else 600))
    until(lambda: fleet.marks(tag))
    if how != "timeout":
        run.signal("stop") if how == "race" else run.cancel()
    until(lambda: fleet.marks(tag) == ["began", "stopped"])
    assert run.wait(PATIENCE) == {"race": "completed", "cancel": "cancelled", "timeout": "failed"}[how]
    events = list(run.stream(timeout=PATIENCE))
    assert [each.superseded for each in events if each.data != "la"] == ["stopped"] * bool(events)
    assert all(each.error for each in run.attempts())  # What it returned as it stopped is no result.


def test_a_race_is_decided_while_other_work_has_the_slot(fleet, tag):
    by_signal, by_timer = (
        fleet.durable.start(race(sleep(600), STOP)),
        fleet.durable.start(race(sleep(600), STOP)),
    )
    until(lambda: by_signal.waits() and by_timer.waits())
    fleet.app.send_task("gated", [tag])
    until(lambda: fleet.marks(tag))
    by_signal.signal("stop")
    fleet.hurry("instance_id = %s", by_timer.id)
    assert (by_signal.result(PATIENCE)["signal_name"], by_timer.result(PATIENCE)["slept"]) == ("stop", True)
    fleet.open_gate(tag)
