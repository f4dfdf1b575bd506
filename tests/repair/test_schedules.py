"""Schedules as data, and the checks of a deploy."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest
from celery.schedules import crontab

from pgdurable_celery import DurableError, Schedule, if_, loop, sleep, task, wait_for_signal
from tests.support.site import ROOT, cli
from tests.support.waiting import PATIENCE, until

DEFINED = """
from pgdurable_celery import *
durable.workflow("report", task("echo", ref("input")))
durable.workflow("own", task("echo", ref("input.tick")), schedule="@daily")
"""


@pytest.fixture
def fleet(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=DEFINED, concurrency=2)
    return fleet


def test_one_ticks_until_it_is_paused_or_deleted(fleet):
    durable = fleet.durable
    durable.schedule("report", "* * * * * *", key=7, input={"customer": 7}, tags={"customer": 7})
    fleet.rows("SELECT df.schedule('report', '* * * * * ?', 'from sql', tags => '{\"sql\": 1}')")
    until(lambda: durable.count(tags={"customer": 7}) >= 2)

    assert durable.list(tags={"customer": 7})[0].result(PATIENCE) == {"customer": 7}
    assert until(lambda: durable.list(tags={"sql": 1}))[0].result(PATIENCE)["tick"].tzinfo
    assert durable.pause_schedule(7)
    stopped_at, others = durable.count(tags={"customer": 7}), durable.count(tags={"sql": 1})
    until(lambda: durable.count(tags={"sql": 1}) >= others + 2)
    assert durable.count(tags={"customer": 7}) == stopped_at
    assert [(each.key, each.paused, each.is_in_code) for each in durable.schedules()] == [
        ("7", True, False),
        ("from sql", False, False),
        ("own", False, True),
    ]
    assert durable.run_schedule(7).result(PATIENCE) == {"customer": 7}
    assert durable.run_schedule("own").result(PATIENCE).tzinfo
    durable.resume_schedule(7)
    until(lambda: durable.count(tags={"customer": 7}) > stopped_at + 1)
    assert (durable.unschedule(7), durable.unschedule(7)) == (True, False)
    assert "00:00:00" in cli(fleet.url, "schedules", "--workflow", "own", TZ="UTC").output
    with pytest.raises(DurableError, match="is in the code"):
        durable.unschedule("own")


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("@Weekly", "2030-01-06T00:00:00+00:00"),
        ("0 12 $ * ?", "2030-01-31T12:00:00+00:00"),
        (Schedule("0 9 * * *", "america/new_york"), "2030-01-01T09:00:00-05:00"),
        (crontab(minute="*/15", hour=9, day_of_week="fri"), "2030-01-04T09:00:00+00:00"),
        (crontab(0, 0, day_of_week="fri", day_of_month=13), "2030-09-13T00:00:00+00:00"),
    ],
)
def test_it_is_taken_as_people_write_it(site, when, expected):
    assert Schedule.of(when).next_tick(datetime(2030, 1, 1, tzinfo=UTC).timestamp()).isoformat() == expected
    site.durable.schedule("report", when)
    assert site.durable.schedules()[0].next_tick > datetime.now(UTC)


def command(fleet, *arguments, setup=""):
    line = [sys.executable, "-m", "pgdurable_celery", "-A", "tests.support.worker_app", *arguments]
    return subprocess.run(
        line, env=fleet.environment(setup), cwd=ROOT, capture_output=True, text=True, check=False
    )


def test_doctor_and_check_say_what_the_code_lacks(fleet):
    assert command(fleet, "check", setup=DEFINED).returncode == 0
    passed = if_("SELECT true", "SELECT 1", task("never.needed"))
    run = fleet.durable.start(
        passed >> loop(task("echo") >> wait_for_signal("go")).compensate(task("old.undo")) >> task("old.name")
    )
    fleet.durable.start(task("add", 1, 2) >> sleep(3600))
    fleet.durable.schedule("gone", "* * * * * *")
    until(
        lambda: (
            fleet.durable.schedules("gone")[0].problem
            and [each.waits_for for each in run.waits()] == ["signal"]
        )
    )
    until(lambda: fleet.rows("SELECT FROM df._due WHERE kind = 'timer'"))

    said = command(
        fleet, "doctor", setup=DEFINED + "durable.workflow('forgotten', 'SELECT 1', schedule='@daily')"
    ).stdout
    assert f"no worker knows the task old.name (needed by 1, such as run {run.id}), the task old.undo" in said
    assert "no worker has loaded the schedule of forgotten" in said
    assert "the schedule gone starts nothing: no worker has published" in said
    checked = command(
        fleet, "check", "--ignore", "old.*", setup="app.tasks.pop('echo'), app.tasks.pop('add')"
    )
    assert checked.returncode == 1
    assert [line.split()[4:6] for line in checked.stdout.splitlines()] == [
        ["task", "echo"],
        ["workflow", "gone"],
    ]


MONTHLY = "durable.workflow('bill', 'SELECT 1', schedule={!r})"
LONG_AGO = "UPDATE df._schedules SET last_tick = now() - interval '70 days'"


def test_a_cron_that_is_changed_in_code_begins_at_the_deploy(own_fleet):
    fleet = own_fleet()
    old = fleet.worker(setup=MONTHLY.format("0 0 1 * *"), concurrency=1)
    until(fleet.durable.schedules)
    old.kill()
    fleet.rows(LONG_AGO)
    fleet.worker(setup=MONTHLY.format("0 0 5 * *"), concurrency=1)
    until(lambda: [each for each in fleet.durable.schedules() if each.next_tick and each.next_tick.day == 5])
    assert fleet.durable.count(workflow="bill") == 0


def test_during_a_deploy_the_newer_cron_holds(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=MONTHLY.format("*/2 * * * * *"), concurrency=1)
    until(fleet.durable.schedules)
    fleet.worker(setup=MONTHLY.format("1-59/2 * * * * *"), concurrency=1)
    odd = "SELECT extract(second FROM (input ->> 'tick')::timestamptz) % 2 = 1 FROM df.runs ORDER BY created_at DESC LIMIT 3"
    until(lambda: fleet.rows(odd) == [(True,)] * 3)


def test_a_schedule_that_a_deploy_has_dropped_misses_no_ticks(own_fleet):
    fleet = own_fleet(retention=1)
    old = fleet.worker(setup=MONTHLY.format("0 0 1 * *"), concurrency=1)
    until(fleet.durable.schedules)
    old.kill()
    fleet.rows(f"{LONG_AGO}; UPDATE df._workers SET expires_at = now()")
    fleet.worker(setup=MONTHLY.format(None), concurrency=1)
    until(lambda: fleet.value("SELECT last_tick > now() - interval '1 day' FROM df._schedules"))


def test_a_key_that_is_both_in_code_and_stored_pauses_both_and_runs_neither(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=MONTHLY.format("0 0 1 * *"), concurrency=1)
    until(fleet.durable.schedules)
    fleet.durable.schedule("bill", "@weekly", input={"stored": True})
    assert fleet.durable.pause_schedule("bill")
    assert [each.paused for each in fleet.durable.schedules()] == [True, True]
    with pytest.raises(DurableError, match="schedule it under a key of its own"):
        fleet.durable.run_schedule("bill")
    assert fleet.durable.unschedule("bill")
    assert fleet.durable.run_schedule("bill").wait(PATIENCE) == "completed"


def test_a_schedules_runs_are_found_and_running_it_keeps_to_its_overlap(own_fleet):
    fleet = own_fleet()
    fleet.worker(
        setup=DEFINED
        + 'durable.workflow("waits", wait_for_signal("go"), schedule=Schedule("@every 1s", overlap="skip"))'
    )
    durable = fleet.durable
    durable.schedule("report", "* * * * * *", key="stored")
    for key, workflow in (("stored", "report"), ("waits", "waits")):
        first = until(lambda key=key: durable.list(schedule=key))[-1]
        assert (first.info.workflow, first.info.schedule) == (workflow, key)
        assert first.id in cli(fleet.url, "list", "--schedule", key).output
        assert (first.id,) in fleet.rows("SELECT id FROM df.list(df.filter(schedule => %s))", key)
    with pytest.raises(DurableError, match=f"its run {first.id} has not ended"):
        durable.run_schedule("waits")
