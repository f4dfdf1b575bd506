"""Flow control as users write it: limits on nodes, and a run's priority, fairness, debounce and tags."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import configs, placeholders
from pgdurable_celery.graph.refs import Expression, Ref, Scope, literal, name_in
from pgdurable_celery.graph.values import Value

#: `"10/s"`, `"100/m"`, `"5/30s"`, a number for each second, or a count and a period.
RateLike = str | float | tuple[int, float | timedelta]
Tags = Mapping[str, object]

_RATE = re.compile(r"\s*(\d{1,9}(?:\.\d+)?)\s*(?:/\s*(\d{1,9}(?:\.\d+)?)?\s*([smhd]))?\s*", re.ASCII)
_UNITS = {None: 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_MAX_KEY = 1000


class Limit:
    """How much of something may run across the whole fleet: so many at once, so many in a period, or both.

    It is shared by every workflow of the role and namespace that names it. With `per`, each value has its own.
    """

    def __init__(
        self, name: str, concurrency: int | None = None, rate: RateLike | None = None, per: Ref | None = None
    ) -> None:
        if not isinstance(name, str) or not 1 <= len(name) <= 200:
            raise GraphError(f"a limit needs a name of up to 200 characters, not {name!r:.60}")
        if concurrency is None and rate is None:
            raise GraphError(f"the limit {name!r} needs a concurrency or a rate")
        if not (concurrency is None or (type(concurrency) is int and 0 <= concurrency < 2**31)):
            raise GraphError(f"concurrency must be a whole number from 0 up, not {concurrency!r:.60}")
        count, period = (None, None) if rate is None else _rate(rate)
        self.name = name
        self.rule = configs.Rule(
            name=name,
            concurrency=concurrency,
            rate_count=count,
            rate_period=period,
            per=_expression(per, "per"),
        )

    def rule_at(self, cost: float | Ref | None) -> configs.Rule:
        if cost is None:
            return self.rule
        return self.rule.model_copy(
            update={"cost": cost.expression if isinstance(cost, Ref) else literal(permits_for(cost))}
        )

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"


@dataclass(frozen=True, eq=False)
class Debounce:
    """Starts with one value of `per` become one run, once they have been quiet for so long or `max_wait` has passed."""

    seconds: float | timedelta
    per: Ref | None = None
    max_wait: float | timedelta | None = None


class Flow:
    """A workflow's settings that decide when its runs get their turn."""

    def __init__(
        self,
        priority: int = 0,
        fair_by: Ref | None = None,
        debounce: Debounce | None = None,
        tags: Tags | None = None,
    ) -> None:
        read = (
            {name: tag for name, tag in tags.items() if isinstance(tag, Ref)}
            if isinstance(tags, Mapping)
            else {}
        )
        self._tags = checked_tags({**tags, **dict.fromkeys(read, "")} if read and tags else tags)
        self._read_tags = {name: per for name, tag in read.items() if (per := _of_input(tag, "a tag"))}
        if not isinstance(debounce, Debounce | None):
            raise GraphError(f"debounce is a Debounce, such as Debounce(5), not {debounce!r:.60}")
        self._fixed: dict[str, Any] = {"priority": _priority(priority) or None}
        self._keys = {"fair_by": _of_input(fair_by, "fair_by")}
        if debounce:
            self._fixed["debounce"] = _seconds(debounce.seconds, "a debounce")
            self._fixed["max_wait"] = (
                None if debounce.max_wait is None else _seconds(debounce.max_wait, "max_wait")
            )
            self._keys["debounce_per"] = _of_input(debounce.per, "a debounce's per")

    def paths(self) -> Iterator[str]:
        for per in (*self._keys.values(), *self._read_tags.values()):
            yield from per.paths() if per else ()

    @property
    def has_comparisons(self) -> bool:
        """Whether it reads the input in a way that SQL cannot."""
        return any(per and per.op != "ref" for per in (*self._keys.values(), *self._read_tags.values()))

    def to_publish(self) -> dict[str, Any]:
        """These settings in the form that `df._with_settings` takes."""
        keys = {name: per.model_dump(exclude_defaults=True) for name, per in self._keys.items() if per}
        tags = {name: per.model_dump(exclude_defaults=True) for name, per in self._read_tags.items()}
        fixed = {name: tag for name, tag in self._tags.items() if name not in tags}
        return {"flow": _given(self._fixed | {"tags": fixed or None}), "keys": keys, "tags": tags}

    def of_input(self, given: Value) -> dict[str, Any]:
        """The keys and the tags that are read from a run's input."""
        read = {name: per.evaluate(_Input(given)).to_python() for name, per in self._read_tags.items()}
        keys = {name: key_of(per, _Input(given)) for name, per in self._keys.items() if per}
        return keys | {"tags": checked_tags(read)}

    def of_start(
        self, given: Value, priority: int | None = None, tags: Tags | None = None
    ) -> dict[str, Any] | None:
        """The settings of one start, in the form that `df._start_in` takes."""
        flow = self._fixed | self.of_input(given)
        flow["priority"] = flow["priority"] if priority is None else _priority(priority)
        flow["tags"] = self._tags | flow["tags"] | checked_tags(tags) or None
        return _given(flow) or None


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in settings.items() if each is not None}


def checked_tags(given: Tags | None) -> dict[str, object]:
    """Tags in the form in which they are stored. `df._check_tags` checks their number and size."""
    tags = Value.from_python(dict(given), "tags").data if isinstance(given, Mapping) else given
    if not isinstance(tags, dict | None) or any(
        isinstance(tag, list | dict) for tag in (tags or {}).values()
    ):
        raise BadValue(f'tags are names with plain values, such as {{"customer": 7}}, not {given!r:.80}')
    return tags or {}


def permits_for(cost: object) -> int:
    """A fraction is rounded up."""
    if (
        isinstance(cost, bool)
        or not isinstance(cost, int | float | Decimal)
        or not 0 <= float(cost) < 2**31 - 1
    ):
        raise BadValue(f"a cost is a number from 0 to two billion, and cannot be {cost!r:.60}")
    return math.ceil(cost)


def text_of(key: Value) -> str:
    """7 and "7" are one key, as they are in SQL and on the command line."""
    return placeholders.as_text((key.first_cell() or key).data)


def key_of(per: Expression, scope: Scope) -> str:
    if len(key := text_of(per.evaluate(scope))) > _MAX_KEY:
        raise BadValue(
            f"the value of {per.path or 'per'} is over {_MAX_KEY} characters, which is too long for a key"
        )
    return key


def _rate(given: RateLike) -> tuple[int, float]:
    """A rate as a count and a period. A fraction such as 0.5 a second becomes a whole count in a longer period."""
    text = (
        f"{given[0]}/{_seconds(given[1], 'a period'):f}s"
        if isinstance(given, tuple | list) and len(given) == 2
        else given
    )
    found = _RATE.fullmatch(str(text).lower())
    if not found or not 0 < (period := float(found[2] or 1) * _UNITS[found[3]]) < 1e9:
        raise GraphError(
            f"the rate {given!r:.60} is not valid: write it as '10/s', '100/m' or (count, period)"
        )
    if not (count := float(found[1])):
        return 0, period
    return (whole := max(math.floor(count), 1)), period * whole / count


def _seconds(given: object, what: str) -> float:
    number = given.total_seconds() if isinstance(given, timedelta) else given
    if not isinstance(number, int | float) or not 0 <= number <= configs.MAX_SECONDS:
        raise GraphError(f"{what} is a number of seconds or a timedelta, not {given!r:.60}")
    return number


def _priority(given: object) -> int:
    if not isinstance(given, int) or isinstance(given, bool) or not -(2**31) <= given < 2**31:
        raise GraphError(f"priority is a whole number, and lower goes first; it cannot be {given!r:.60}")
    return int(given)


def _expression(given: object, what: str) -> Expression | None:
    if not isinstance(given, Ref | None):
        raise GraphError(f'{what} is a ref, such as ref("input.tenant"), not {given!r:.60}')
    return None if given is None else given.expression


def _of_input(given: object, what: str) -> Expression | None:
    if (expression := _expression(given, what)) and {*map(name_in, expression.paths())} - {"input"}:
        raise GraphError(
            f'{what} is read at the start, so it can only be of the input, such as ref("input.tenant")'
        )
    return expression


@dataclass
class _Input:
    given: Value

    def lookup(self, name: str) -> Value | None:
        return None if name.startswith("@") else self.given

    def spend(self, units: int) -> None:
        pass

    def binds(self, name: str) -> bool:
        return False

    def variable(self, name: str) -> str | None:
        return None
