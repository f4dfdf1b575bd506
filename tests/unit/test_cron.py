"""Cron expressions, and the releases of cronsim that can read them."""

import tomllib
from datetime import datetime, timedelta

import pytest
from celery import schedules
from packaging.requirements import Requirement

from pgdurable_celery import GraphError, Schedule
from pgdurable_celery.graph.cron import ticks
from tests.support.site import ROOT


def test_six_fields_tick_by_the_second():
    assert next(ticks("*/5 * * * * *", None, 61)).timestamp() == 65


def test_no_cronsim_that_refuses_six_fields_is_allowed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (cronsim,) = (each for each in map(Requirement, listed) if each.name == "cronsim")
    assert "2.6" not in cronsim.specifier


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 30 2 * * *"])
@pytest.mark.parametrize(
    "days",
    [
        ["2026-03-28T01:30Z", "2026-03-29T01:00Z", "2026-03-30T00:30Z"],
        ["2026-10-24T00:30Z", "2026-10-25T00:30Z", "2026-10-26T01:30Z"],
    ],
    ids=["spring", "autumn"],
)
def test_a_fixed_time_ticks_once_a_day_from_whatever_moment_it_is_asked(cron, days):
    expected = [at(each) for each in days]
    for now in range(int(expected[0]) + 300, int(expected[-1]), 300):
        forwards, backwards = (next(ticks(cron, "Europe/Paris", now, backwards=way)) for way in (False, True))
        assert forwards.timestamp() == min(each for each in expected if each > now)
        assert backwards.timestamp() == max(each for each in expected if each < now)


def test_times_that_spring_skips_become_one_tick():
    found = ticks("0 15,45 2 * * *", "Europe/Paris", at("2026-03-29T00:00Z"))
    assert [next(found).timestamp() for _ in range(2)] == [at("2026-03-29T01:00Z"), at("2026-03-30T00:15Z")]


def test_an_hourly_cron_ticks_in_both_of_the_repeated_hours():
    found = ticks("30 * * * *", "Europe/Paris", at("2026-10-25T00:00Z"))
    assert [next(found).timestamp() for _ in range(3)] == [at(f"2026-10-25T0{hour}:30Z") for hour in range(3)]


@pytest.mark.parametrize(
    "given", [timedelta(minutes=90), 5400, 5400.0, schedules.schedule(5400), " @Every 90 M"]
)
def test_an_interval_as_beat_takes_it(given):
    schedule = Schedule.of(given)
    assert [schedule.next_tick(after).timestamp() for after in (0, 5399.5, 5400)] == [5400, 5400, 10_800]
    assert [tick.timestamp() for tick in schedule.due(100, 16_300)] == [16_200]


@pytest.mark.parametrize("given", [timedelta(0), timedelta(seconds=-5), 0.5, 1.5, True, float("nan"), 1e30])
def test_an_interval_that_cannot_tick(given):
    with pytest.raises(GraphError, match=r"interval|a schedule is"):
        Schedule.of(given)
