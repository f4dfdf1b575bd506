"""The filter's times and tags as people type them, in the shell or on a page. Each function raises `BadValue`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo

from pgdurable_celery.errors import BadValue

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([smhdw])\s*", text.lower())):
        raise BadValue(f"{text!r} is not an age such as 90s, 15m, 12h or 30d")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def moment(text: str, zone: tzinfo | None = None) -> datetime:
    """A time, or an age. Without a `zone`, a time that names none is local."""
    try:
        at = datetime.fromisoformat(text.strip())
    except ValueError:
        try:
            return datetime.now(UTC) - age(text)
        except (BadValue, OverflowError):
            raise BadValue(
                f"{text!r} is neither a time such as 2030-01-31T09:00 nor an age such as 2h"
            ) from None
    return at if at.tzinfo else at.replace(tzinfo=zone).astimezone(zone)


def tags(pairs: Iterable[str]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, equals, text in (map(str.strip, each.partition("=")) for each in pairs):
        if not equals:
            raise BadValue(f"the tag {name!r} has no value; write it as customer=7")
        tag = int(text) if re.fullmatch(r"-?[1-9]\d{0,14}|0", text) else text
        if found.setdefault(name, tag) != tag:
            raise BadValue(f"the tag {name!r} is given twice, and a run has only one value for it")
    return found
