"""Cron expressions in a time zone."""

from __future__ import annotations

import functools
import zoneinfo
from collections.abc import Iterator
from datetime import datetime

from celery.schedules import crontab
from cronsim import CronSim, CronSimError

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def ticks(cron: str, tz: str | None, after: float, *, backwards: bool = False) -> Iterator[datetime]:
    """The ticks strictly after (or before) a time. Raises ValueError for a bad expression or zone.

    As in Debian's cron, a fixed time that daylight saving skips or repeats ticks once.
    """
    start = datetime.fromtimestamp(after, _zone(tz or "UTC"))
    *fields, weekday = _NICKNAMES.get(cron.strip().lower(), cron).replace("?", "*").replace(
        "$", "L"
    ).split() or [""]
    needs_both = weekday.startswith("+")
    try:
        if needs_both:
            CronSim(" ".join([*fields, "*"]), start)  # It refuses a day that none of the months has.
        found = CronSim(" ".join([*fields, weekday.removeprefix("+")]), start, reverse=backwards)
    except CronSimError as error:
        raise ValueError(f"Invalid cron expression '{cron}': {error}") from None
    found.day_and |= needs_both
    return found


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
