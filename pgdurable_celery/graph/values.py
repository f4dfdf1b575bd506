"""Results and inputs: plain JSON, with a shape beside it that says how to read it.

The shape follows the kind of node that made the value, never its content. So a payload that looks
like a row set, or like one of kombu's typed values, stays the plain data that it is.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import psycopg
from kombu.utils import json as kombu_json
from msgspec.structs import replace

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec, sizes, zones
from pgdurable_celery.graph.encoding import PLAIN, RESTORE, Shape, encode, shape_of_members
from pgdurable_celery.graph.standins import Member, MemberName, Members, Record

#: Python 3.11 parses about 1,000 levels less the depth of its stack, which differs from place to place.
_MAX_JSON_DEPTH = 800


class Rows(list[dict[str, Any]]):
    """A SQL node's rows. `affected` counts those it changed, or else those it returned."""

    affected: int = 0


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    data: Any
    shape: Shape = PLAIN
    #: The task of a canvas that made it has called off its "chain" or its "callbacks".
    stops: tuple[str, ...] = ()
    #: That task has added others to its chord, and this is a list of all their results.
    is_spread: bool = False
    #: It is the envelope of a graph that a task has returned. Only a task's outcome is read so.
    is_graph: bool = False
    #: It belongs to a workflow that is a function, so its tuples and keys are always restored.
    is_exact: bool = False

    @classmethod
    def from_python(
        cls, given: object, what: str = "the value", *, exact: bool = False, limit: int = sizes.MAX_VALUE
    ) -> Value:
        """Store whatever Celery's JSON carries, or raise `BadValue` saying where it went wrong."""
        if type(given) is Value:
            return given
        sizes.check(given, what, limit)
        return cls(*encode(given, what, exact=exact))

    @classmethod
    def from_list(cls, members: Sequence[Value]) -> Value:
        return cls([member.data for member in members], shape_of_members(enumerate(m.shape for m in members)))

    @classmethod
    def from_dict(cls, members: Mapping[str, Value]) -> Value:
        data = {key: member.data for key, member in members.items()}
        return cls(data, shape_of_members((key, member.shape) for key, member in members.items()))

    def to_python(self, *, exact: bool = False) -> Any:
        data, shape, exact = self.data, self.shape, exact or self.is_exact
        if exact and (shape.is_tuple or shape.keys or shape.is_set or shape.member or shape.member_keys):
            return self._exactly(
                lambda each: each.to_python(exact=True), lambda name, value: name.find() or value, set
            )
        if exact and shape.zone:
            plain = Value(data, Shape(shape.type)).to_python()
            return zones.restored(plain, shape.zone) if shape.type else zones.named(shape.zone)
        if shape.rows is not None:
            rows = Rows(row.to_python() for row in self.members())
            rows.affected = data.get("rows_affected", data["row_count"])
            return rows
        if shape.is_response:
            body = self.member("json")
            return {**_plain(data), "json": body and body.to_python()}
        if shape.kombu_type:
            return kombu_json.object_hook({"__type__": shape.kombu_type, "__value__": _plain(data)})
        if shape.type in RESTORE and isinstance(data, str):
            # What Python has no form for, such as the date 'infinity', stays text.
            with contextlib.suppress(ValueError, psycopg.Error):
                return RESTORE[shape.type](data)
        if isinstance(data, list) and (shape.fields or self.is_array):
            return [member.to_python(exact=exact) for member in self.members()]
        if shape.row is not None:
            return {name: Value(data[name], Shape(kind)).to_python() for name, kind in shape.row}
        if shape.fields:
            return {key: self._field(key, each).to_python(exact=exact) for key, each in data.items()}
        return _plain(data)

    def to_operand(self) -> Any:
        """As an expression has it."""
        shape = self.shape
        if (
            shape is PLAIN
            or shape.zone
            or shape.type
            or shape.kombu_type
            or shape.rows is not None
            or shape.row is not None
        ):
            return self.to_python(exact=bool(shape.zone))
        given = (
            self.to_python() if shape.is_response else self._exactly(Value.to_operand, Member.make, Members)
        )
        return given if shape.attributes is None else Record.make(given, shape.attributes)

    def _exactly(
        self, convert: Callable[[Value], Any], member: Callable[[MemberName, Any], Any], a_set: Any
    ) -> Any:
        data, shape = self.data, self.shape
        if shape.member:
            return member(shape.member, convert(Value(data, replace(shape, member=None))))
        if isinstance(data, list):
            return (a_set if shape.is_set else tuple if shape.is_tuple else list)(
                map(convert, self.members())
            )
        if not isinstance(data, dict):
            return _plain(data)
        keys: dict[str, Any] = {key: json.loads(key) for key in shape.keys}
        keys |= {key: member(name, keys.get(key, key)) for key, name in (shape.member_keys or {}).items()}
        return {keys.get(key, key): convert(self._field(key, each)) for key, each in data.items()}

    def to_validate(self) -> Any:
        """Like `to_python`, but a fraction from SQL that no float holds stays a Decimal, for a type to decide on."""
        if self.is_exact and self.shape != PLAIN:
            return self.to_python()
        if (
            self.shape.rows is None
            and self.shape.row is None
            and not (self.shape.type or self.shape.kombu_type)
        ):
            if isinstance(self.data, dict) and not self.shape.is_response:
                return {key: self._field(key, each).to_validate() for key, each in self.data.items()}
            if isinstance(self.data, list):
                return [each.to_validate() for each in self.members()]
            if isinstance(self.data, Decimal) and Decimal(repr(float(self.data))) != self.data:
                return self.data
        return self.to_python()

    @property
    def is_array(self) -> bool:
        """Whether this is a PostgreSQL array, as opposed to a JSON one."""
        return bool(self.shape.type and self.shape.type.endswith("[]")) and isinstance(self.data, list)

    def members(self) -> list[Value]:
        """The rows of a SQL result, or the members of a list."""
        if self.shape.rows is not None:
            shape = Shape(row=self.shape.rows)
            return [Value(row, shape) for row in self.data["rows"]]
        if not isinstance(self.data, list):
            raise BadValue(f"expected a list or a SQL result, not {codec.dumps(self.data)[:60]}")
        return [self._field(index, member) for index, member in enumerate(self.data)]

    def member(self, key: str) -> Value | None:
        """One step down. In a SQL result a number is a row, and a name a column of the first."""
        data, shape = self.data, self.shape
        if shape.rows is not None:
            rows = Value(data["rows"])
            if any(name == key for name, _ in shape.rows):
                return Value(data["rows"][0], Shape(row=shape.rows)).member(key) if rows.data else None
            if key == "rows_affected":
                return Value(data.get(key, data["row_count"]))
            if row := rows.member(key):
                return Value(row.data, Shape(row=shape.rows))
        if shape.is_response and key == "json":
            with contextlib.suppress(BadValue):
                return Value(read_json(data["body"]))
        if isinstance(data, dict) and key in data and not shape.kombu_type:
            return self._field(key, data[key])
        if isinstance(data, list) and re.fullmatch(r"-?\d{1,9}", key):
            index = int(key)
            if -len(data) <= index < len(data):
                return self._field(index % len(data), data[index])
        return None

    def first_cell(self) -> Value | None:
        """The first column of a SQL result's first row."""
        return self.member(self.shape.rows[0][0]) if self.shape.rows else None

    def is_true(self) -> bool:
        """As a condition: pg_durable's rules for what SQL made, and Python's for the rest."""
        if self.shape.rows is None and not self.shape.is_literal:
            return bool(self.to_python())
        tested = self if self.shape.is_literal else self.first_cell()
        if tested and isinstance(tested.data, str):
            return not re.fullmatch(
                r"|false|f|no|[+-]?(0+\.?0*|\.0+)(e[+-]?\d+)?", tested.data.strip().lower()
            )
        return bool(tested and tested.data)

    def _field(self, key: str | int, data: object) -> Value:
        shape = self.shape
        if shape.row is not None:
            return Value(data, Shape(dict(shape.row)[str(key)]))
        if self.is_array and shape.type:
            is_json = shape.type in {"json[]", "jsonb[]"}
            return Value(data, shape if isinstance(data, list) and not is_json else Shape(shape.type[:-2]))
        return Value(data, (shape.fields or {}).get(str(key), PLAIN))


NULL = Value(None)


class SignalData(Value, frozen=True, omit_defaults=True):
    #: The id of the `Run.ask` that waits for an answer to it.
    ask: str | None = None


class Unchecked(msgspec.Struct, frozen=True):
    """A run was started without its workflow's Python code, so a worker has yet to apply that. See `df._with_settings`."""

    workflow: str
    version: str
    #: The fields that the start has filled in.
    defaults: tuple[str, ...] = ()
    #: The tags that the start gave, which win over the workflow's.
    own_tags: tuple[str, ...] = ()
    #: It has been validated, so only what is read from it is left to do.
    is_valid: bool = False


class Input(Value, frozen=True, omit_defaults=True):
    """A run's input as it is stored. The starter's context rides with it."""

    context: Value | None = None
    is_limited: bool = False
    #: How many runs it is a descendant of.
    depth: int = 0
    unchecked: Unchecked | None = None
    #: As in `Unchecked`.
    is_valid: bool = False

    @classmethod
    def of(cls, value: Value, context: Value | None, *, is_limited: bool = False, depth: int = 0) -> Input:
        return cls(
            value.data,
            value.shape,
            is_exact=value.is_exact,
            context=context,
            is_limited=is_limited,
            depth=depth,
        )


def read_json(text: str) -> Any:
    """JSON from outside. Raises `BadValue` unless every part of the engine could read it again."""
    too_deep = f"the JSON is nested over {_MAX_JSON_DEPTH} deep, which is near Python's recursion depth"
    try:
        data = codec.loads(text)
    except RecursionError:
        raise BadValue(too_deep) from None
    except (msgspec.DecodeError, ArithmeticError) as error:
        raise BadValue(f"the JSON cannot be read: {error}") from None
    if text.count("[") + text.count("{") > _MAX_JSON_DEPTH and depth_of(data) > _MAX_JSON_DEPTH:
        raise BadValue(too_deep)
    return data


def depth_of(data: object) -> int:
    level, depth = [data], 0
    while nested := [each for each in level if isinstance(each, list | dict)]:
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _plain(data: object) -> Any:
    """Stored JSON with its fractions as floats."""
    return data if data is None or isinstance(data, str | int) else json.loads(codec.dumps(data))
