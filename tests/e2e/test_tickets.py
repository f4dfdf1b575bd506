"""A node's message is known for one, whatever the app's handlers do to its headers."""

import pytest

from pgdurable_celery import task
from tests.support import tasks
from tests.support.waiting import PATIENCE, until

HANDLER = """
from celery import signals

@signals.before_task_publish.connect
def meddle(headers, **_):
    {}
"""
MEDDLING = {
    "nested": 'headers.setdefault("headers", {})["x"] = "1"',
    "copied": 'headers["headers"] = dict(headers)',
    "removed": 'headers.pop("pgdurable", None)',
    "as text": 'headers["pgdurable"] = str(headers.get("pgdurable"))',
}


@pytest.mark.parametrize("meddling", MEDDLING)
def test_every_kind_of_attempt_runs_once_and_is_recorded(own_fleet, run_ahead, meddling):
    fleet = own_fleet(run_ahead=run_ahead, unknown_task_timeout=0)
    fleet.worker(setup=HANDLER.format(MEDDLING[meddling]), concurrency=2)
    run = fleet.durable.start(
        "SELECT 1"
        >> task(tasks.mark, "once")
        >> task(tasks.flaky, "ours", 1)
        >> task(tasks.self_retrying, "own", 2)
        >> task(tasks.replacing, dict(tasks.add.s(1, 2)))
    )
    assert run.result(PATIENCE) == 3
    assert [len(fleet.marks(tag)) for tag in ("once", "ours", "own")] == [1, 2, 3]
    assert len(run.attempts()) == 8
    for failing, kind in [
        (task(tasks.custom, "refuse"), "PermissionError"),
        (task("no.such.task"), "NotRegistered"),
        (task(tasks.echo).set(expires=-1), "TaskRevokedError"),
    ]:
        assert fleet.failure(failing, attempts=1)[1].type == kind


def test_a_late_copy_without_its_header_does_not_run(fleet, tag):
    run = fleet.durable.start(task(tasks.mark, tag))
    run.result(PATIENCE)
    task_id = str(run.attempts()[0].task_id)
    fleet.app.send_task("mark", [tag], task_id=task_id)
    until(lambda: fleet.heard("ended", id=task_id, state="IGNORED"))
    assert len(fleet.marks(tag)) == 1
