"""Workflows that start by themselves."""

from datetime import datetime, timedelta

import pytest

from pgdurable_celery import Schedule
from tests.support.waiting import until

SETUP = """
from pgdurable_celery import Schedule, wait_for_signal
durable.workflow("tick", "SELECT $input.tick::timestamptz AS tick", schedule="* * * * * *")
for overlap in ("skip", "wait"):
    durable.workflow(overlap, wait_for_signal("go"), schedule=Schedule("* * * * * *", missed="all", overlap=overlap))
"""


def ticks(fleet, workflow):
    given = "SELECT (input ->> 'tick')::timestamptz FROM df.runs WHERE workflow = %s ORDER BY 1"
    return [tick for (tick,) in fleet.rows(given, workflow)]


def test_each_tick_starts_once_and_overlaps_are_skipped_or_wait(own_fleet):
    fleet = own_fleet()
    for _ in range(2):
        fleet.worker(setup=SETUP, concurrency=1)
    until(lambda: len(ticks(fleet, "tick")) >= 4)
    assert len(set(seen := ticks(fleet, "tick"))) == len(seen)
    assert fleet.durable.list(workflow="tick")[-1].result(5) == [{"tick": seen[0]}]

    gaps = {}
    for overlap in ("skip", "wait"):
        (run,) = fleet.durable.list(workflow=overlap)
        run.signal("go")
        first, second = until(lambda: (found := ticks(fleet, overlap))[1:] and found)  # noqa: B023
        gaps[overlap] = second - first
    assert gaps["skip"] > gaps["wait"] == timedelta(seconds=1)


def due(schedule, last, now):
    found = schedule.due(datetime.fromisoformat(last).timestamp(), datetime.fromisoformat(now).timestamp())
    return [tick.isoformat(timespec="minutes") for tick in found]


@pytest.mark.parametrize(("missed", "hours"), [("all", ["01", "02", "03"]), ("latest", ["03"]), ("skip", [])])
def test_missed_ticks(missed, hours):
    found = due(Schedule("0 * * * *", missed=missed), "2030-01-01T00:00Z", "2030-01-01T03:30Z")
    assert found == [f"2030-01-01T{hour}:00+00:00" for hour in hours]


@pytest.mark.parametrize("missed", ["all", "latest"])
def test_a_time_that_daylight_saving_skips_or_repeats_ticks_once(missed):
    nightly = Schedule("30 2 * * *", "Europe/Paris", missed)
    assert due(nightly, "2030-03-30T12:00Z", "2030-03-31T12:00Z") == ["2030-03-31T03:00+02:00"]
    assert due(nightly, "2030-10-26T12:00Z", "2030-10-27T00:31Z") == ["2030-10-27T02:30+02:00"]
    assert due(nightly, "2030-10-27T00:30Z", "2030-10-27T12:00Z") == []
