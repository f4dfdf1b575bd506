"""From what pydantic has validated to the plain Python values that a run stores.

Pydantic's own dump would turn a Decimal into text, and would run serializers that were written for other readers.
So fields are read as they are, and are dumped only where a run has no form for their type.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import numbers
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from kombu.utils import json as kombu_json
from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python

from pgdurable_celery.graph.standins import Member, Members, Record

SECRETS = (Secret, SecretStr, SecretBytes)

_KEPT = (type(None), str, int, float, bytes, Decimal, UUID, date, time, timedelta)
_MASK = "**********"
_TOO_DEEP = 101


class _NoForm(Exception):
    """Only its field's own serializer could dump the value."""


def plain(given: object, dump: Callable[[], Any] | None = None, *, standins: bool = False) -> Any:
    """What cannot be kept is left in place, for `Value.from_python` to refuse by its path. `dump` gives the JSON form."""
    try:
        return _plain(given, is_strict=True, standins=standins)
    except _NoForm:
        with contextlib.suppress(PydanticSerializationError):
            if dump and _MASK not in repr(dumped := dump()):
                return dumped
        return _plain(given, is_strict=False, standins=standins)


def with_standins(given: Any, depth: int = 0) -> Any:
    """For a function: the same value, with `standins` for the enums, sets and models in it."""
    if isinstance(given, enum.Enum | Set | BaseModel) or _is_named_tuple(given) or _is_dataclass(given):
        return plain(given, standins=True)
    if depth > _TOO_DEEP or not isinstance(given, list | tuple | dict):
        return given
    if isinstance(given, dict):
        return {with_standins(key): with_standins(each, depth + 1) for key, each in given.items()}
    return (tuple if isinstance(given, tuple) else list)(with_standins(each, depth + 1) for each in given)


def _is_named_tuple(given: object) -> bool:
    return isinstance(given, tuple) and hasattr(given, "_fields")


def _is_dataclass(given: object) -> bool:
    return dataclasses.is_dataclass(given) and not (isinstance(given, type) or _is_registered(given))


def _record(fields: Any, keys: Mapping[str, str | int], *, standins: bool) -> Any:
    return (
        Record.make(fields, {name: key for name, key in keys.items() if name != key}) if standins else fields
    )


def _plain(given: Any, *, is_strict: bool, standins: bool) -> Any:
    inner = functools.partial(_plain, is_strict=is_strict, standins=standins)
    if isinstance(given, enum.Enum):
        return Member.make(Member.name_of(given), inner(given.value)) if standins else inner(given.value)
    if isinstance(given, _KEPT) or (standins and isinstance(given, ZoneInfo)):
        return given
    if isinstance(given, BaseModel):
        return _of_model(given, standins=standins)
    if isinstance(given, Mapping):
        return {
            inner(key) if standins and isinstance(key, enum.Enum) else _key(key): inner(each)
            for key, each in given.items()
        }
    if _is_named_tuple(given):
        indexes = {name: index for index, name in enumerate(given._fields)}
        return _record(tuple(map(inner, given)), indexes, standins=standins)
    if standins and isinstance(given, Set):
        with contextlib.suppress(TypeError):  # A model is stored as a dict, which no set can hold.
            return Members(map(inner, given))
    if isinstance(given, list | tuple | Set | deque | Iterator):
        return (tuple if isinstance(given, tuple) else list)(map(inner, given))
    if _is_registered(given):
        return given
    if dataclasses.is_dataclass(given):
        names = _stored_names(given) or {each.name: each.name for each in dataclasses.fields(given)}
        return _record(
            {key: inner(getattr(given, name)) for name, key in names.items()}, names, standins=standins
        )
    # It must not become text, on which arithmetic means something else.
    if isinstance(given, numbers.Number):
        return int(given) if isinstance(given, numbers.Integral) else given
    if not isinstance(given, SECRETS):
        with contextlib.suppress(PydanticSerializationError):
            return bytes(given) if isinstance(given, bytearray) else to_jsonable_python(given)
    if is_strict:
        raise _NoForm
    return given


def _of_model(model: BaseModel, *, standins: bool) -> Any:
    dump = functools.partial(model.model_dump, mode="json", by_alias=True)
    if isinstance(model, RootModel):
        return plain(model.root, dump, standins=standins)
    if type(model).__pydantic_decorators__.model_serializers:  # It has a shape of its own.
        return plain(model.model_dump(by_alias=True), dump)

    def field(name: str, key: str) -> Any:
        return plain(getattr(model, name), lambda: dump(include={name})[key], standins=standins)

    names = _stored_names(model)
    fields = {key: field(name, key) for name, key in names.items() if hasattr(model, name)}
    fields |= {key: plain(each, standins=standins) for key, each in (model.model_extra or {}).items()}
    return _record(fields, names, standins=standins)


def classes_in(annotation: Any, found: set[type] | None = None) -> set[type]:
    """The enums, models, dataclasses and named tuples that a type has anywhere in it."""
    found = set() if found is None else found
    parts = typing.get_args(annotation)
    is_class = isinstance(annotation, type) and not parts and annotation not in found
    if is_class and (issubclass(annotation, enum.Enum | BaseModel) or _fields_of(annotation)):
        found.add(annotation)
        parts = tuple(_fields_of(annotation).values())
    for each in parts:
        classes_in(each, found)
    return found


def _fields_of(kind: type) -> dict[str, Any]:
    if declared := declared_fields(kind):
        return {name: each.annotation for name, each in declared.items()}
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        return {}
    try:
        return typing.get_type_hints(kind)
    except NameError:
        return dict(kind.__annotations__)


def is_stored(kind: type, name: str) -> bool | None:
    """Whether a run keeps this attribute of a class's instances. None if they have no such attribute."""
    if issubclass(kind, enum.Enum) and name in {"name", "value"}:
        return True
    if name in _fields_of(kind) or name in getattr(kind, "model_computed_fields", ()):
        return getattr(declared_fields(kind).get(name), "exclude", None) is not True
    return False if isinstance(getattr(kind, name, None), property | functools.cached_property) else None


def declared_fields(kind: Any) -> dict[str, Any]:
    """Pydantic's `FieldInfo` for each field of a model, or of one of its dataclasses."""
    return dict(getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {}))


def _stored_names(given: object) -> dict[str, str]:
    """For each attribute, its key: as in the JSON schema that refs are checked against."""
    fields = declared_fields(type(given)).items()
    names = {name: each.serialization_alias or name for name, each in fields if each.exclude is not True}
    computed = getattr(type(given), "model_computed_fields", {})
    return names | {name: each.alias or name for name, each in computed.items()}


def _key(given: object) -> object:
    key = given.value if isinstance(given, enum.Enum) else given
    return key if isinstance(key, str | int | float | None) else next(iter(to_jsonable_python({key: None})))


def _is_registered(given: object) -> bool:
    try:
        kombu_json.JSONEncoder().default(given)
    except TypeError:
        return False
    return True


def with_types(dumped: Any, typed: Any) -> Any:
    """A model's JSON dump, with the values of its Python dump wherever JSON has only turned those into text."""
    if isinstance(dumped, dict) and isinstance(typed, dict):
        return {key: with_types(each, typed.get(key)) for key, each in dumped.items()}
    if isinstance(dumped, list) and isinstance(typed, list | tuple) and len(dumped) == len(typed):
        return list(map(with_types, dumped, typed))
    if isinstance(typed, SECRETS) and dumped == _MASK:
        return typed  # It is then refused by its name.
    is_text_of_it = (
        isinstance(dumped, str) and isinstance(typed, _KEPT) and to_jsonable_python(typed) == dumped
    )
    return typed if is_text_of_it else dumped
