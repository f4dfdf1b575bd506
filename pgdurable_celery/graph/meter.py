"""What an expression costs.

Each call is charged for the size of its arguments. One that can do more work than that has a `_Surcharge`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, MappingView
from datetime import date, time
from decimal import Decimal
from typing import Any

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.library import COMPARISONS, FUNCTIONS, SYNTAX, method
from pgdurable_celery.graph.standins import Members

#: What one expression may cost. A unit is one member of a list, or 16 characters, and this many take about half a second.
BUDGET = 3_000_000
_MAX_DIGITS, _MAX_BITS = 4000, 13_000
_WORD = 2**60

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
            if isinstance(each, list | tuple | dict | MappingView | set):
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
        function = method(args.pop(0), name[1:]) if is_method else SYNTAX.get(name) or FUNCTIONS[name]
        result = function(*args, **kwargs)
        return Members(result) if type(result) is set else result

    def compare(self, symbol: str, left: Any, right: Any) -> Any:
        if not symbol.startswith("is"):
            self.weigh(left)
            if not (symbol.endswith("in") and isinstance(right, dict | set)):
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


def _indenting(meter: Meter, given: object = None, *options: Any) -> int:
    """For `json.dumps`, whose indent and separators are repeated for each member."""
    widths = (each if isinstance(each, int) else len(str(each)) for each in options)
    return meter.weigh(given) * sum(map(abs, widths))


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
    "json.dumps": _indenting,
    "round": _rounding,
    **dict.fromkeys(("str", ".encode", ".decode"), _in_utf8),
    **dict.fromkeys(("quote", "quote_plus"), lambda meter, *args: _in_utf8(meter, *args[1:])),
    ".timestamp": _with_zones(1),
    ".astimezone": _with_zones(2),
    "ZoneInfo": lambda *_: 200,  # It may read a file.
}
