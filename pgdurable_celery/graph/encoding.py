"""How a Python value becomes JSON and a shape, and how a scalar is read back."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import psycopg
from kombu.utils import json as kombu_json
from msgspec.structs import replace
from psycopg.adapt import Transformer
from pydantic import BaseModel

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import models, zones
from pgdurable_celery.graph.standins import Member, MemberName, Members, Record

#: A column's name and its PostgreSQL type, written as in a cast.
Column = tuple[str, str]

_MAX_DEPTH = 100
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
    zone: str | None = None  # the name of a time's zone, or of the zone that this is
    # Only a function's values have these. See `standins`.
    is_set: bool = False
    member: MemberName | None = None
    member_keys: dict[str, MemberName] | None = None
    attributes: dict[str, str | int] | None = None


PLAIN = Shape()


def encode(given: object, what: str, *, exact: bool) -> tuple[Any, Shape]:
    """Raises `BadValue`, which says where in the value it went wrong."""
    try:
        return _encode(given, 0, exact)
    except _Unstorable as error:
        where = "".join(f"[{key!r}]" for key in reversed(error.path[-10:]))
        raise BadValue(f"{what}{where} cannot be stored: {error}") from None


def ascii_text(text: str) -> str:
    """Text that a database of any encoding can hold."""
    return storable_text(text).encode("ascii", "backslashreplace").decode()


def storable_text(text: str) -> str:
    """Text such as an error's, with what PostgreSQL cannot hold replaced."""
    return _UNSTORABLE.sub("\ufffd", text)


def shape_of_members(shapes: Iterable[tuple[object, Shape]]) -> Shape:
    shaped = {str(key): shape for key, shape in shapes if shape != PLAIN}
    return Shape(fields=shaped) if shaped else PLAIN


def _interval(text: str) -> timedelta:
    loader = Transformer().get_loader(psycopg.postgres.types["interval"].oid, psycopg.pq.Format.TEXT)
    interval: timedelta = loader.load(text.encode())
    return interval


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("\\x"))


RESTORE: dict[str | None, Callable[[str], object]] = {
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
            shape = shape_of_members(enumerate(shape for _, shape in members))
            is_tuple = exact and isinstance(given, tuple)
            return [data for data, _ in members], replace(shape, is_tuple=True) if is_tuple else shape
        case dict():
            fields = {
                _encode_key(key): _encode_member(key, each, depth, exact) for key, each in given.items()
            }
            shape = shape_of_members((key, shape) for key, (_, shape) in fields.items())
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
            kind += f" {'with' if given.tzinfo else 'without'} time zone"
            return given.isoformat(), Shape(kind, zone=zones.name_of(given) if exact else None)
        case ZoneInfo() if exact and given.key:
            return given.key, Shape(zone=given.key)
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
