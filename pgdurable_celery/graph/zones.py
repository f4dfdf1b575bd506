"""A time's zone. Its ISO text has only the offset, with which a day later could be an hour off."""

from __future__ import annotations

from datetime import datetime, time
from typing import TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pgdurable_celery.errors import BadValue

Time = TypeVar("Time", datetime, time)


def name_of(given: datetime | time) -> str | None:
    return given.tzinfo.key if isinstance(given.tzinfo, ZoneInfo) else None


def named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadValue(f"this machine does not know the time zone {name!r}: update its tzdata") from None


def restored(given: Time, name: str) -> Time:
    """The offset says which of a repeated hour it is. If the zone's rules have changed since, the moment is kept."""
    zone = named(name)
    for fold in (0, 1):
        if (found := given.replace(tzinfo=zone, fold=fold)).utcoffset() == given.utcoffset():
            return found
    return given.astimezone(zone) if isinstance(given, datetime) else given
