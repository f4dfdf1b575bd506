"""Results and inputs: plain JSON, with a shape beside it that says how to read it.

The shape follows the kind of node that made the value, never its content. So a payload that looks
like a row set, or like one of kombu's typed values, stays the plain data that it is.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import psycopg
from kombu.utils import json as kombu_json
from msgspec.structs import replace
from psycopg.adapt import Transformer
from pydantic import BaseModel

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec, models, sizes
from pgdurable_celery.graph.standins import Member, MemberName, Members, Record

#: A column's name and its PostgreSQL type, written as in a cast.
Column = tuple[str, str]

_MAX_DEPTH = 100
#: Python 3.11 parses about 1,000 levels less the depth of its stack, which differs from place to place.
_MAX_JSON_DEPTH = 800
_MAX_INTEGER = 10**4000  # Python refuses to print an integer of over 4,300 digits.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Shape(msgspec.Struct, frozen=True, omit_defaults=True):
    """With no field set, the data is plain JSON."""

    type: str | None = None  # a scalar or array of this PostgreSQL type
    kombu_type: str | None = msgspec.field(default=None, name="marker")  # a type registered with kombu
    fields: dict[str, Shape] | None = None  # a list or object with shaped members
    rows: tuple[Column, ...] | None = None  # a SQL node's result
    row: tuple[Column, ...] | None = None
    is_response: bool = False
    is_literal: bool = False  # the text given to df.break(), which keeps pg_durable's rules
    # What JSON loses and a serializer such as pickle keeps. They are restored only when a value is read with `exact`.
    is_tuple: bool = False
    keys: tuple[str, ...] = ()  # those that were not strings
    # Only a function's values have these. See `standins`.
    is_set: bool = False
    member: MemberName | None = None
    member_keys: dict[str, MemberName] | None = None
    attributes: dict[str, str | int] | None = None


PLAIN = Shape()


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
        try:
            return cls(*_encode(given, 0, exact))
        except _Unstorable as error:
            where = "".join(f"[{key!r}]" for key in reversed(error.path[-10:]))
            raise BadValue(f"{what}{where} cannot be stored: {error}") from None

    @classmethod
    def from_list(cls, members: Sequence[Value]) -> Value:
        return cls([member.data for member in members], _fields(enumerate(m.shape for m in members)))

    @classmethod
    def from_dict(cls, members: Mapping[str, Value]) -> Value:
        data = {key: member.data for key, member in members.items()}
        return cls(data, _fields((key, member.shape) for key, member in members.items()))

    def to_python(self, *, exact: bool = False) -> Any:
        data, shape, exact = self.data, self.shape, exact or self.is_exact
        if exact and (shape.is_tuple or shape.keys or shape.is_set or shape.member or shape.member_keys):
            return self._exactly(
                lambda each: each.to_python(exact=True), lambda name, value: name.find() or value, set
            )
        if shape.rows is not None:
            rows = Rows(row.to_python() for row in self.members())
            rows.affected = data.get("rows_affected", data["row_count"])
            return rows
        if shape.is_response:
            body = self.member("json")
            return {**_plain(data), "json": body and body.to_python()}
        if shape.kombu_type:
            return kombu_json.object_hook({"__type__": shape.kombu_type, "__value__": _plain(data)})
        if shape.type in _RESTORE and isinstance(data, str):
            # What Python has no form for, such as the date 'infinity', stays text.
            with contextlib.suppress(ValueError, psycopg.Error):
                return _RESTORE[shape.type](data)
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
            or shape.type
            or shape.kombu_type
            or shape.rows is not None
            or shape.row is not None
        ):
            return self.to_python()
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


def ascii_text(text: str) -> str:
    """Text that a database of any encoding can hold."""
    return storable_text(text).encode("ascii", "backslashreplace").decode()


def storable_text(text: str) -> str:
    """Text such as an error's, with what PostgreSQL cannot hold replaced."""
    return _UNSTORABLE.sub("\ufffd", text)


def _plain(data: object) -> Any:
    """Stored JSON with its fractions as floats."""
    return data if data is None or isinstance(data, str | int) else json.loads(codec.dumps(data))


def _fields(shapes: Iterable[tuple[object, Shape]]) -> Shape:
    shaped = {str(key): shape for key, shape in shapes if shape != PLAIN}
    return Shape(fields=shaped) if shaped else PLAIN


def _interval(text: str) -> timedelta:
    loader = Transformer().get_loader(psycopg.postgres.types["interval"].oid, psycopg.pq.Format.TEXT)
    interval: timedelta = loader.load(text.encode())
    return interval


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("\\x"))


_RESTORE: dict[str | None, Callable[[str], object]] = {
    "numeric": Decimal,
    "uuid": UUID,
    "timestamp with time zone": datetime.fromisoformat,
    "timestamp without time zone": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time with time zone": time.fromisoformat,
    "time without time zone": time.fromisoformat,
    "interval": _interval,
    "bytea": _bytes,
}


class _Unstorable(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[object] = []


def _encode(given: object, depth: int, exact: bool = False) -> tuple[Any, Shape]:
    if depth > _MAX_DEPTH:
        raise _Unstorable(f"it is nested over {_MAX_DEPTH} deep, or contains itself")
    match given:
        case None | bool():
            return given, PLAIN
        case Member() | Members() | Record():
            return _encode_standin(given, depth, exact)
        case str() if _UNSTORABLE.search(given):
            raise _Unstorable("PostgreSQL text cannot hold a NUL or a lone surrogate; use bytes")
        case str():
            return str.__str__(given), PLAIN
        case int() if abs(given) >= _MAX_INTEGER:
            raise _Unstorable("the integer is over the limit of 4000 digits")
        case int():
            return int(given), PLAIN
        case float() if not math.isfinite(given):
            raise _Unstorable(f"JSON has no {given}; use None or a Decimal")
        case float():
            return float(given), PLAIN
        case list() | tuple():
            members = [_encode_member(index, each, depth, exact) for index, each in enumerate(given)]
            shape = _fields(enumerate(shape for _, shape in members))
            is_tuple = exact and isinstance(given, tuple)
            return [data for data, _ in members], replace(shape, is_tuple=True) if is_tuple else shape
        case dict():
            fields = {
                _encode_key(key): _encode_member(key, each, depth, exact) for key, each in given.items()
            }
            shape = _fields((key, shape) for key, (_, shape) in fields.items())
            return {key: data for key, (data, _) in fields.items()}, _with_keys(
                shape, given
            ) if exact else shape
        case _:
            return _encode_object(given, depth, exact)


def _with_keys(shape: Shape, given: dict[Any, Any]) -> Shape:
    if not (others := [key for key in given if type(key) is not str]):
        return shape
    keys = tuple(_encode_key(key) for key in others if not isinstance(getattr(key, "value", key), str))
    members = {_encode_key(key): key.stored for key in others if isinstance(key, Member)}
    return replace(shape, keys=keys, member_keys=members or None)


def _encode_standin(given: Any, depth: int, exact: bool) -> tuple[Any, Shape]:
    mark: dict[str, Any]
    if isinstance(given, Member):
        inner, mark = given.value, {"member": given.stored}
    elif isinstance(given, Record):
        inner, mark = given.fields, {"attributes": given.attributes}
    else:
        inner, mark = list(given), {"is_set": True}
    data, shape = _encode(inner, depth, exact)
    return data, replace(shape, **mark) if exact else shape


def _encode_member(key: object, member: object, depth: int, exact: bool) -> tuple[Any, Shape]:
    try:
        return _encode(member, depth + 1, exact)
    except _Unstorable as error:
        error.path.append(key)
        raise


def _encode_key(key: object) -> str:
    key = key.value if isinstance(key, Member) else key
    if not isinstance(key, str | int | float | None):
        raise _Unstorable(f"the key {key!r} is not a string or a number")
    data, _ = _encode(key, 0)
    return data if isinstance(data, str) else json.dumps(data)


def _plain_model(given: BaseModel) -> object:
    try:
        return models.plain(given)
    except RecursionError:
        raise _Unstorable("it contains itself") from None


def _encode_object(given: object, depth: int, exact: bool) -> tuple[Any, Shape]:
    match given:
        case datetime() | time():
            kind = "timestamp" if isinstance(given, datetime) else "time"
            return given.isoformat(), Shape(f"{kind} {'with' if given.tzinfo else 'without'} time zone")
        case date():
            return given.isoformat(), Shape("date")
        case Decimal():
            return str(given), Shape("numeric")
        case UUID():
            return str(given), Shape("uuid")
        case bytes():
            return f"\\x{given.hex()}", Shape("bytea")
        case timedelta():
            hours, seconds = divmod(given.seconds, 3600)
            clock = f"{hours:02}:{seconds // 60:02}:{seconds % 60:02}.{given.microseconds:06}"
            return f"{given.days} days +{clock}", Shape("interval")
        case BaseModel():
            return _encode(_plain_model(given), depth + 1, exact)
    if isinstance(given, models.SECRETS):
        raise _Unstorable(
            "it is a secret, and all who can read the run would see it; pass its name, and have the task look it up"
        )
    try:
        reduced = kombu_json.JSONEncoder().default(given)
    except TypeError:
        raise _Unstorable(f"{type(given).__name__} is not a type that Celery's JSON carries") from None
    if isinstance(reduced, dict) and reduced.keys() == {"__type__", "__value__"}:
        return json.loads(kombu_json.dumps(reduced["__value__"])), Shape(kombu_type=reduced["__type__"])
    return _encode(reduced, depth + 1)
