"""How large a value is when written out. A few reused objects can stand for more than any memory holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from pgdurable_celery.errors import BadValue

MAX_INPUT = 64 * 2**20
MAX_SIGNAL = 16 * 2**20
#: The most that `max_result_bytes` can be.
MAX_VALUE = 128 * 2**20

_SMALL = frozenset({type(None), bool, int, float})
_TOO_DEEP = 101


def check(given: object, what: str, limit: int) -> None:
    """Raise `BadValue` if it is certain to be over the limit."""
    if at_least(given) > limit:
        raise BadValue(
            f"{what} is over the limit of {limit / 2**20:.3g} MiB; store the data in a table and pass its id"
        )


def at_least(given: object) -> int:
    """The fewest bytes that it can take as JSON. An object that is used many times is gone through once."""
    return 1 if type(given) in _SMALL else _with_comma(given, {}, 0) - 1


def _with_comma(given: Any, known: dict[int, int], depth: int) -> int:
    if isinstance(given, str | bytes):
        return len(given) + 3
    if id(given) not in known:
        known[id(given)] = size = 2  # What contains itself, or is too deep, is refused as it is stored.
        for each in _members(given) if depth < _TOO_DEEP else ():
            size += 2 if type(each) in _SMALL else _with_comma(each, known, depth + 1)
        known[id(given)] = size
    return known[id(given)]


def _members(given: Any) -> Iterable[object]:
    if isinstance(given, dict):
        return (*given, *given.values())
    if isinstance(given, list | tuple | set | frozenset):
        return given
    if isinstance(given, BaseModel) or dataclasses.is_dataclass(given):
        return getattr(given, "__dict__", {}).values()
    return ()
