"""All that an expression can call.

Any role can submit an expression, so `meter` bounds each call, and nothing here does I/O but to read a time zone's rules.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from urllib.parse import quote, quote_plus
from uuid import UUID
from zoneinfo import ZoneInfo

from pgdurable_celery.errors import BadValue, is_instance
from pgdurable_celery.graph.standins import Member, Record
from pgdurable_celery.graph.values import Rows

#: Python's own, by the names that they are stored under.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        each.__name__: each
        for each in (
            abs, all, any, bool, chr, dict, divmod, enumerate, float, format, int, len, list, max, min, next, ord, range, repr,
            reversed, round, set, sorted, str, sum, tuple, zip, date, datetime, time, timedelta, timezone, Decimal, UUID, quote,
            quote_plus, ZoneInfo,
        )
    },
    **{f"math.{each.__name__}": each for each in (math.ceil, math.floor, math.sqrt, math.isclose)},
    "json.dumps": json.dumps,
    "json.loads": json.loads,
    "date.fromisoformat": date.fromisoformat,
    "datetime.fromisoformat": datetime.fromisoformat,
    "datetime.combine": datetime.combine,
}  # fmt: skip

_OF_TIMES = "isoformat replace strftime"
METHODS: dict[type, list[str]] = {
    str: [
        "capitalize",
        "casefold",
        "center",
        "count",
        "encode",
        "endswith",
        "find",
        "index",
        "isalnum",
        "isalpha",
        "isdecimal",
        "isdigit",
        "islower",
        "isspace",
        "isupper",
        "join",
        "ljust",
        "lower",
        "lstrip",
        "partition",
        "removeprefix",
        "removesuffix",
        "replace",
        "rfind",
        "rjust",
        "rpartition",
        "rsplit",
        "rstrip",
        "split",
        "splitlines",
        "startswith",
        "strip",
        "swapcase",
        "title",
        "upper",
        "zfill",
    ],
    bytes: ["decode", "hex"],
    list: ["copy", "count", "index"],
    tuple: ["count", "index"],
    dict: ["copy", "get", "items", "keys", "values"],
    set: ["copy", "difference", "intersection", "isdisjoint", "issubset", "issuperset", "union"],
    float: ["is_integer"],
    Decimal: ["normalize", "quantize", "to_integral_value"],
    datetime: f"{_OF_TIMES} astimezone date isoweekday time timestamp weekday".split(),
    date: f"{_OF_TIMES} isoweekday weekday".split(),
    time: _OF_TIMES.split(),
    timedelta: ["total_seconds"],
}
#: These change their object, so they are applied to a copy.
CHANGES: dict[type, list[str]] = {
    list: ["append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"],
    set: ["add", "clear", "discard", "remove", "update"],
    dict: ["clear", "pop", "setdefault", "update"],
}
_OF_DATES, _OF_CLOCKS = ["year", "month", "day"], ["hour", "minute", "second", "microsecond"]
FIELDS: dict[type, list[str]] = {
    datetime: [*_OF_DATES, *_OF_CLOCKS, "tzinfo"],
    date: _OF_DATES,
    time: _OF_CLOCKS,
    timedelta: ["days", "seconds", "microseconds"],
    UUID: ["hex"],
    ZoneInfo: ["key"],
    range: ["start", "stop", "step"],
    Rows: ["affected"],
    Member: ["name", "value"],
}
TYPES = {
    each.__name__: each
    for each in (
        bool,
        int,
        float,
        str,
        bytes,
        list,
        tuple,
        dict,
        set,
        Decimal,
        UUID,
        datetime,
        date,
        time,
        timedelta,
    )
}

#: For each operator, its function and that of its augmented assignment.
ARITHMETIC: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    symbol: (getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"))
    for symbol, name in {
        "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
        "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
    }.items()
}  # fmt: skip


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, Member) and one.is_same(other))


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "is": _is_same,
    "is not": lambda one, other: not _is_same(one, other),
    "in": lambda member, whole: member in whole,
    "not in": lambda member, whole: member not in whole,
}


def _is_listed(table: dict[type, list[str]], given: object, name: str) -> bool:
    return any(name in table.get(kind, ()) for kind in type(given).__mro__)


def _lacks(given: object, name: str) -> AttributeError:
    return AttributeError(f"{type(given).__name__!r} object has no attribute {name!r}")


def field(given: Any, name: str) -> Any:
    """A run stores a model as a dict."""
    key = given.attributes.get(name, name) if isinstance(given, Record) else name
    if isinstance(key, int) or (isinstance(given, dict) and key in given):
        return given[key]
    if not _is_listed(FIELDS, given, name):
        raise _lacks(given, name)
    return getattr(given, name)


def method(given: Any, name: str) -> Any:
    if not _is_listed(METHODS, given, name):
        raise _lacks(given, name)
    return getattr(given, name)


def changed(given: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_listed(CHANGES, given, name):
        raise _lacks(given, name)
    getattr(copy := given.copy(), name)(*args, **kwargs)
    return copy


def _popped(given: Any, *args: Any) -> Any:
    if not _is_listed(CHANGES, given, "pop"):
        raise _lacks(given, "pop")
    return given.copy().pop(*args)


def _member(members: list[Member], value: Any, kind: str) -> Member:
    for each in members:
        if each.is_same(value) or each.value == value:
            return each
    raise ValueError(f"{value!r} is not a valid {kind}")


def _is_of_type(given: object, names: list[str]) -> bool:
    is_model = isinstance(given, Record) and isinstance(given, dict)
    return not is_model and isinstance(given, tuple(TYPES[name] for name in names))


def _copy(given: Any) -> Any:
    return given.copy() if isinstance(given, list | dict | set) else given


def _with_item(given: Any, key: Any, item: Any) -> Any:
    (copy := _copy(given))[key] = item
    return copy


def _without_item(given: Any, key: Any) -> Any:
    del (copy := _copy(given))[key]
    return copy


def _unshared(given: Any) -> Any:
    if isinstance(given, list | dict | set):
        raise BadValue(
            f"this {type(given).__name__} may have another name, so it cannot be changed in place: write x = x + y"
        )
    return given


def _unpacked(given: Any, count: int, star: int | None) -> list[Any]:
    """The values for so many targets, of which one may be starred."""
    try:
        members = list(given)
    except TypeError:
        raise TypeError(f"cannot unpack non-iterable {type(given).__name__} object") from None
    if len(members) < (least := count - (star is not None)):
        raise ValueError(
            f"not enough values to unpack (expected {'at least ' * (star is not None)}{least}, got {len(members)})"
        )
    if star is None and len(members) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    end = len(members) - (count - (star or 0) - 1)
    return members if star is None else [*members[:star], members[star:end], *members[end:]]


def _merged(*parts: Any) -> dict[Any, Any]:
    return {key: each for part in parts for key, each in {**part}.items()}


def _keywords(*parts: Any) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for part in parts:
        given = dict(**given, **part)
    return given


#: What the compiler makes of Python's syntax.
SYNTAX: dict[str, Callable[..., Any]] = {
    **{symbol: plain for symbol, (plain, _) in ARITHMETIC.items()},
    **{
        f"{symbol}=": lambda a, b, change=change: change(_copy(a), b)
        for symbol, (_, change) in ARITHMETIC.items()
    },
    "negative": operator.neg,
    "positive": operator.pos,
    "inverse": operator.invert,
    "not": operator.not_,
    "item": operator.getitem,
    "slice": lambda given, *bounds: given[slice(*bounds)],
    "field": field,
    "with method": lambda given, name: method(given, name) and given,
    "changed": changed,
    "with item": _with_item,
    "without item": _without_item,
    "unshared": _unshared,
    "unpacked": _unpacked,
    "list of": lambda *members: list(members),
    "dict of": lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    "merged": _merged,
    "keywords": _keywords,
    "text of": lambda *parts: "".join(parts),
    "ascii": ascii,
    "popped": _popped,
    "member": _member,
    "is of type": _is_of_type,
    "is of class": is_instance,
}
