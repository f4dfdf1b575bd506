"""Data with refs in it, such as a task's arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from pydantic import BaseModel, ConfigDict

from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import placeholders, sizes
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.refs import NAME, Expression, Ref, Scope
from pgdurable_celery.graph.values import Value

Path = tuple[int | str, ...]

_WHOLE_REFERENCE = re.compile(rf"\$(?P<path>(?P<name>{NAME})(\.\w+)*)(?P<optional>\?)?")


class Template(BaseModel):
    """The refs are listed beside the data, so that no data can be mistaken for one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    value: Any = None
    shape: dict[str, Any] = {}
    refs: tuple[tuple[Path, Expression], ...] = ()
    #: Written in SQL, where references are `$name` in the strings.
    is_text: bool = False

    @classmethod
    def of(cls, given: object, what: str, *, exact: bool = False) -> Template:
        refs: list[tuple[Path, Expression]] = []
        try:
            sizes.check(given, what, sizes.MAX_INPUT)
            stored = Value.from_python(_lift_refs(given, (), refs), what, exact=exact)
        except BadValue as error:
            raise GraphError(str(error)) from None
        return cls(value=stored.data, shape=msgspec.to_builtins(stored.shape), refs=tuple(refs))

    @classmethod
    def of_arguments(cls, task: str, args: Iterable[object], kwargs: Mapping[str, object]) -> Template:
        return cls.of([list(args), kwargs], f"an argument of {task}", exact=True)

    def paths(self) -> Iterator[str]:
        for _, expression in self.refs:
            yield from expression.paths()

    def resolve(self, scope: Scope) -> Value:
        if self.is_text:
            return _resolve_text(self.value, scope)
        if self.refs and not self.refs[0][0]:
            return self.refs[0][1].evaluate(scope)
        stored = Value(self.value, msgspec.convert(self.shape, Shape))
        if not self.refs:
            return stored
        filled = stored.to_python(exact=True)
        for (*parents, last), expression in self.refs:
            holder = filled
            for key in parents:
                holder = holder[_key_in(holder, key)]
            holder[_key_in(holder, last)] = expression.evaluate(scope).to_python(exact=True)
        return Value.from_python(filled, exact=True)


def _key_in(holder: Any, key: int | str) -> Any:
    """A path has an object's keys as they are stored, which is as text."""
    if isinstance(key, int) or key in holder:
        return key
    return json.loads(key)


def _lift_refs(given: object, path: Path, refs: list[tuple[Path, Expression]]) -> object:
    """`given` with None for each ref, which is added to `refs`."""
    if isinstance(given, Ref):
        refs.append((path, given.expression))
        return None
    if len(path) > 100:
        raise BadValue("a value cannot be stored: it is nested over 100 deep, or contains itself")
    if isinstance(given, list | tuple):
        count = len(refs)
        members = [_lift_refs(each, (*path, index), refs) for index, each in enumerate(given)]
        return tuple(members) if isinstance(given, tuple) and len(refs) == count else members
    if isinstance(given, dict):
        texts = (str.__str__(key) if isinstance(key, str) else json.dumps(key, default=str) for key in given)
        return {
            key: _lift_refs(given[key], (*path, text), refs) for key, text in zip(given, texts, strict=True)
        }
    return given


def _resolve_text(data: object, scope: Scope) -> Value:
    if isinstance(data, list):
        return Value.from_list([_resolve_text(each, scope) for each in data])
    if isinstance(data, dict):
        return Value.from_dict({key: _resolve_text(each, scope) for key, each in data.items()})
    if not isinstance(data, str):
        return Value(data)
    whole = _WHOLE_REFERENCE.fullmatch(data)
    if whole and (scope.lookup(whole["name"]) or (whole["optional"] and scope.binds(whole["name"]))):
        default = {"data": None} if whole["optional"] else None
        return Expression(op="ref", path=whole["path"], value=default).evaluate(scope)
    return Value(placeholders.fill(data, scope))
