"""All that an expression can call. Any role can submit an expression, so nothing here does I/O or runs without a bound.

Each call is charged for the size of its arguments. One that can do more work than that has a `_Surcharge`.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, MappingView
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from urllib.parse import quote, quote_plus
from uuid import UUID

from pgdurable_celery.errors import BadValue, is_instance
from pgdurable_celery.graph.values import Rows

#: What one expression may cost. A unit is one member of a list, or 16 characters, and this many take about half a second.
BUDGET = 3_000_000
_MAX_DIGITS, _MAX_BITS = 4000, 13_000
_WORD = 2**60

#: Python's own, by the names that they are stored under.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        each.__name__: each
        for each in (
            abs, all, any, bool, chr, dict, divmod, enumerate, float, format, int, len, list, max, min, ord, range, repr,
            reversed, round, sorted, str, sum, tuple, zip, date, datetime, time, timedelta, timezone, Decimal, UUID, quote,
            quote_plus,
        )
    },
    **{f"math.{each.__name__}": each for each in (math.ceil, math.floor, math.sqrt, math.isclose)},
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
    dict: ["clear", "pop", "setdefault", "update"],
}
_OF_DATES, _OF_CLOCKS = ["year", "month", "day"], ["hour", "minute", "second", "microsecond"]
FIELDS: dict[type, list[str]] = {
    datetime: [*_OF_DATES, *_OF_CLOCKS, "tzinfo"],
    date: _OF_DATES,
    time: _OF_CLOCKS,
    timedelta: ["days", "seconds", "microseconds"],
    UUID: ["hex"],
    range: ["start", "stop", "step"],
    Rows: ["affected"],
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
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "is": operator.is_,
    "is not": operator.is_not,
    "in": lambda member, whole: member in whole,
    "not in": lambda member, whole: member not in whole,
}


def _is_listed(table: dict[type, list[str]], given: object, name: str) -> bool:
    return name in table.get(type(given), ()) or (isinstance(given, Rows) and name in table.get(list, ()))


def _lacks(given: object, name: str) -> AttributeError:
    return AttributeError(f"{type(given).__name__!r} object has no attribute {name!r}")


def field(given: Any, name: str) -> Any:
    """A run stores a model as a dict."""
    if isinstance(given, dict) and name in given:
        return given[name]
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


def _copy(given: Any) -> Any:
    return given.copy() if isinstance(given, list | dict) else given


def _with_item(given: Any, key: Any, item: Any) -> Any:
    (copy := _copy(given))[key] = item
    return copy


def _without_item(given: Any, key: Any) -> Any:
    del (copy := _copy(given))[key]
    return copy


def _unshared(given: Any) -> Any:
    if isinstance(given, list | dict):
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
    # In place of a set, whose order would differ from one process to the next.
    "distinct": lambda members: list(dict.fromkeys(members)),
    "is of type": lambda given, names: isinstance(given, tuple(TYPES[name] for name in names)),
    "is of class": is_instance,
}
#: These take no longer for a large first argument.
_QUICK = {
    "len",
    "bool",
    "not",
    "item",
    "field",
    "with method",
    "unshared",
    "is of type",
    ".get",
    ".keys",
    ".values",
    ".items",
}


class Meter:
    def __init__(self) -> None:
        self.spent = 0

    def spend(self, units: int) -> None:
        self.spent += units
        if self.spent > BUDGET:
            raise BadValue("the expression takes too long, or makes too large a value: do this in a task")

    def weigh(self, given: object) -> int:
        """Charge for a value, with each part as often as it occurs. Returns the charge."""
        before, pending = self.spent, [given]
        while pending:
            each = pending.pop()
            if isinstance(each, list | tuple | dict | MappingView):
                self.spend(len(each) + 1)
                pending += (*each, *each.values()) if isinstance(each, dict) else each  # type: ignore[arg-type]
            elif type(each) is not int or not -_WORD < each < _WORD:
                self.spend(_weight_of(each))
        return self.spent - before + 1

    def weighed(self, members: Iterable[Any]) -> Iterator[Any]:
        for each in members:
            self.spend(self.weigh(each))
            yield each

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A name that begins with a dot is that of a method of the first argument."""
        is_method = name.startswith(".")
        if not is_method and name not in SYNTAX and name not in FUNCTIONS:
            raise BadValue(f"an expression cannot call {name!r}")
        if name != "list of":
            args = [
                each if index == 0 and name in _QUICK else self._charged(name, each)
                for index, each in enumerate(args)
            ]
            kwargs = {
                key: each if key == "key" and callable(each) else self._charged(name, each)
                for key, each in kwargs.items()
            }
        if name == ".join" and args[1:] and isinstance(args[1], Iterable):
            args[1] = list(args[1])
        if surcharge := _SURCHARGES.get(name.removesuffix("=")):
            self.spend(max(surcharge(self, *args, *kwargs.values()), 0))
        if is_method:
            return method(args[0], name[1:])(*args[1:], **kwargs)
        return (SYNTAX.get(name) or FUNCTIONS[name])(*args, **kwargs)

    def compare(self, symbol: str, left: Any, right: Any) -> Any:
        if not symbol.startswith("is"):
            self.weigh(left)
            if not (symbol.endswith("in") and isinstance(right, dict)):
                right = self._charged(symbol, right)
        return COMPARISONS[symbol](left, right)

    def _charged(self, name: str, given: Any) -> Any:
        if isinstance(given, Iterator) and name not in {"str", "repr", "format", "ascii", "%"}:
            return self.weighed(given)
        self.weigh(given)
        return given


def _weight_of(given: object) -> int:
    if isinstance(given, str | bytes):
        return len(given) // 16
    if isinstance(given, range):
        return min(max((given.stop - given.start) // given.step, 0), BUDGET + 1)
    if isinstance(given, Iterator) or callable(given):  # Its text would have its address.
        raise BadValue("an iterator cannot be used here: make a list of it")
    if isinstance(given, Decimal) and max(abs(given.adjusted()), len(given.as_tuple().digits)) > _MAX_DIGITS:
        raise BadValue(f"a number is over the limit of {_MAX_DIGITS} digits")
    if isinstance(given, int) and abs(given) >= _WORD:  # Such keys can be made to collide.
        return 500 if given.bit_length() <= _MAX_BITS else BUDGET + 1
    return 0


_Surcharge = Callable[..., int]


def _repeating(meter: Meter, *operands: Any) -> int:
    counts = [each for each in operands if isinstance(each, int)]
    repeated = [each for each in operands if isinstance(each, str | bytes | list | tuple)]
    if not (counts and repeated and repeated[0]):
        return 0
    return (
        counts[0] * len(repeated[0]) // 16
        if isinstance(repeated[0], str | bytes)
        else counts[0] * meter.weigh(repeated[0])
    )


def _growing(bits: Callable[[int, int], int]) -> _Surcharge:
    def surcharge(_: Meter, *operands: Any) -> int:
        are_whole = len(operands) == 2 and all(isinstance(each, int) for each in operands)
        return BUDGET if are_whole and bits(*operands) > _MAX_BITS else 0

    return surcharge


def _widths(spec: str) -> int:
    return sum(int(digits[:12]) for digits in re.findall(r"[1-9]\d*", spec))


def _filling(meter: Meter, template: object = None, given: object = None, *_: object) -> int:
    """For `%` and `strftime`."""
    if isinstance(template, bytes):
        template = template.decode("latin-1")
    if not isinstance(template, str):
        return 0
    specs = "".join(re.findall(r"[%)][-+ #_^*.\d]+", template))
    return BUDGET if "*" in specs else _widths(specs) + template.count("%") * meter.weigh(given)


def _formatting(meter: Meter, given: object = None, spec: object = "", *_: object) -> int:
    return _filling(meter, spec) if isinstance(given, date | time) else _widths(str(spec))


def _padding(_: Meter, text: object = "", width: object = 0, *rest: object) -> int:
    return width // 16 if isinstance(width, int) else 0


def _product(_: Meter, *operands: object) -> int:
    return math.prod(len(each) for each in operands[:2] if isinstance(each, str | list | tuple | dict)) // 16


def _replacing(_: Meter, *args: Any) -> int:
    is_text = len(args) >= 3 and all(isinstance(each, str) for each in args[:3])
    return int(args[0].count(args[1]) * len(args[2]) // 16) if is_text else 0


def _summing(_: Meter, *args: object) -> int:
    if any(isinstance(start, list | tuple) for start in args[1:]):
        raise BadValue("sum() adds numbers; to join lists, use a comprehension")
    return 0


def _rounding(_: Meter, *args: object) -> int:
    return BUDGET if any(isinstance(each, int) and abs(each) > _MAX_DIGITS for each in args[1:]) else 0


def _in_utf8(_: Meter, *args: object) -> int:
    """Other encodings are modules, which Python would import."""
    if any(
        str(each).lower() not in {"utf-8", "utf8", "ascii", "strict", "ignore", "replace"}
        for each in args[1:]
    ):
        raise BadValue("an expression can encode and decode only UTF-8 and ASCII")
    return 0


def _with_zones(count: int) -> _Surcharge:
    def surcharge(_: Meter, *args: object) -> int:
        if len(args) < count or None in args or getattr(args[0], "tzinfo", True) is None:
            raise BadValue(
                "this would depend on the worker's time zone: use a time that has one, and name the zone"
            )
        return 0

    return surcharge


_SURCHARGES: dict[str, _Surcharge] = {
    "*": _repeating,
    "**": _growing(lambda base, exponent: (abs(base).bit_length() - 1) * exponent if base else 0),
    "<<": _growing(lambda _, shift: shift),
    "%": _filling,
    "format": _formatting,
    ".strftime": lambda meter, _, *args: _filling(meter, *args),
    **dict.fromkeys((".center", ".ljust", ".rjust", ".zfill"), _padding),
    **dict.fromkeys((".join", ".strip", ".lstrip", ".rstrip", ".rfind", ".rsplit", ".rpartition"), _product),
    ".replace": _replacing,
    "sum": _summing,
    "round": _rounding,
    **dict.fromkeys(("str", ".encode", ".decode"), _in_utf8),
    **dict.fromkeys(("quote", "quote_plus"), lambda meter, *args: _in_utf8(meter, *args[1:])),
    ".timestamp": _with_zones(1),
    ".astimezone": _with_zones(2),
}
