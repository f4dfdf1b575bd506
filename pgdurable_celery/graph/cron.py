"""Cron expressions in a time zone."""

from __future__ import annotations

import functools
import itertools
import re
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from celery.schedules import crontab
from cronsim import CronSim, CronSimError

from pgdurable_celery.errors import GraphError

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_EVERY = re.compile(r"\s*@every\s+([1-9][0-9]{0,8})\s*([smhd])\s*", re.IGNORECASE)
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def ticks(cron: str, tz: str | None, after: float, *, backwards: bool = False) -> Iterator[datetime]:
    """The ticks strictly after (or before) a time. Raises ValueError for a bad expression or zone.

    As in Debian's cron, a fixed time that daylight saving skips or repeats ticks once.
    """
    zone = _zone(tz or "UTC")
    if every := _EVERY.fullmatch(cron):
        return _multiples(int(every[1]) * _SECONDS[every[2].lower()], after, zone, -1 if backwards else 1)
    start = datetime.fromtimestamp(after, zone)
    expression = _NICKNAMES.get(cron.strip().lower(), cron).replace("?", "*").replace("$", "L")
    *fields, weekday = expression.split() or [""]
    # A fixed time goes by the wall clock. cronsim would do that only for five fields, and is wrong in the repeated hour.
    is_fixed = not any(field.startswith("*") for field in fields[-4:-2])
    if is_fixed:
        repeated = after - start.replace(fold=0).timestamp() if backwards else 0
        start = start.replace(tzinfo=None) + timedelta(seconds=round(repeated))
    needs_both = weekday.startswith("+")
    try:
        if needs_both:
            CronSim(" ".join([*fields, "*"]), start)  # It refuses a day that none of the months has.
        found = CronSim(" ".join([*fields, weekday.removeprefix("+")]), start, reverse=backwards)
    except CronSimError as error:
        raise ValueError(f"Invalid cron expression '{cron}': {error}") from None
    found.day_and |= needs_both
    return _beyond(
        (_first_moment(each, zone) for each in found) if is_fixed else found, after, -1 if backwards else 1
    )


def _multiples(seconds: int, after: float, zone: zoneinfo.ZoneInfo, direction: int) -> Iterator[datetime]:
    """They count from 1970, so every worker finds the same ticks, and a deploy does not move them."""
    counts = itertools.takewhile(
        lambda count: 0 <= count * seconds < 2e11, itertools.count(int(after // seconds), direction)
    )
    return _beyond((datetime.fromtimestamp(count * seconds, zone) for count in counts), after, direction)


def of_interval(seconds: float) -> str:
    if not 1 <= seconds < 10**9 or seconds % 1:
        raise GraphError(
            f"an interval must be a whole number of seconds, from one to thirty years, not {seconds:g}"
        )
    unit = next(unit for unit, size in _SECONDS.items() if seconds % size == 0)
    return f"@every {int(seconds) // _SECONDS[unit]}{unit}"


def _first_moment(wall: datetime, zone: zoneinfo.ZoneInfo) -> datetime:
    """When the clocks first show this time or, if they skip it, a later one."""
    while (moment := wall.replace(tzinfo=zone, fold=0)).astimezone(UTC).astimezone(zone) != moment:
        wall = wall.replace(second=0) + timedelta(minutes=1)
    return moment


def _beyond(moments: Iterator[datetime], last: float, direction: int) -> Iterator[datetime]:
    for moment in moments:
        if (moment.timestamp() - last) * direction > 0:
            last = moment.timestamp()
            yield moment


def of_crontab(given: crontab) -> str:
    """Celery wants both the day and the weekday to fit, where cron takes either. A `+` says so."""
    sizes = {"minute": 60, "hour": 24, "day_of_month": 31, "month_of_year": 12, "day_of_week": 7}
    fields = [
        "*" if len(values := getattr(given, name)) == size else ",".join(map(str, sorted(values)))
        for name, size in sizes.items()
    ]
    return " ".join(fields[:4]) + (" " if "*" in {fields[2], fields[4]} else " +") + fields[4]


@functools.lru_cache(256)
def _zone(name: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        for known in zoneinfo.available_timezones():
            if known.lower() == name.strip().lower():
                return zoneinfo.ZoneInfo(known)
    raise ValueError(f"unknown time zone {name!r}; use a name such as 'Europe/Paris'")
