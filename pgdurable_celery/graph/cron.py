"""Cron expressions in a time zone."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError


def ticks(cron: str, tz: str | None, after: float, *, backwards: bool = False) -> Iterator[datetime]:
    """The ticks strictly after (or before) a time. Raises ValueError for a bad expression or zone.

    As in Debian's cron, a fixed time that daylight saving skips or repeats ticks once.
    """
    try:
        zone = ZoneInfo(tz or "UTC")
    except (ZoneInfoNotFoundError, ValueError):
        raise ValueError(f"unknown time zone {tz!r}; use a name such as 'Europe/Paris'") from None
    try:
        return CronSim(cron, datetime.fromtimestamp(after, zone), reverse=backwards)
    except CronSimError as error:
        raise ValueError(f"Invalid cron expression '{cron}': {error}") from None
