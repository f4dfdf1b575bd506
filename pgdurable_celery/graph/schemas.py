"""A workflow's types: validating its input and result, and refusing refs to fields that cannot be there."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import inspect
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import configs, models
from pgdurable_celery.graph.checks import paths_read_by
from pgdurable_celery.graph.encoding import PLAIN
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.plan import Place, Plan, invalid
from pgdurable_celery.graph.values import Rows, Value


class Model:
    """A type that pydantic can validate."""

    def __init__(self, annotation: Any, what: str, *, is_exact: bool = False) -> None:
        self._what, self._annotation, self._is_exact = what, annotation, is_exact
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        except (PydanticUserError, TypeError, AttributeError) as error:
            raise GraphError(
                f"{what} needs a type that pydantic can validate: {error}".partition("\n")[0]
            ) from None

    def validate(self, given: object) -> Any:
        """A SQL result of one row will do for an object, and so will None if no field is required."""
        try:
            return self._adapter.validate_python(given)
        except ValidationError as error:
            if isinstance(given, Rows) and len(given) == 1:
                return self.validate(given[0])
            if given is None and "properties" in self.fields.schema:
                return self.validate({})
            problems = (
                f"{'.'.join(map(str, each['loc'])) or 'it'}: {each['msg']}" for each in error.errors()
            )
            raise BadValue(f"{self._what} is not valid: {'; '.join(problems)}") from None

    def read(self, stored: Value) -> Any:
        """Validate a stored value. It is tried as JSON too, since a strict type takes a tuple or an enum only from that."""
        try:
            return self.validate(stored.to_validate())
        except BadValue:
            with contextlib.suppress(ValidationError, PydanticSerializationError):
                return self._adapter.validate_json(to_json(stored.to_python()))
            raise

    def store(self, valid: object) -> Value:
        def dump() -> Any:
            return self._adapter.dump_python(valid, mode="json", by_alias=True)

        return Value.from_python(
            models.plain(valid, dump, standins=self._is_exact), "input", exact=self._is_exact
        )

    def has(self, key: str) -> bool:
        try:
            self.fields.member(key)
        except LookupError:
            return False
        return True

    @functools.cached_property
    def fields(self) -> _Fields:
        with contextlib.suppress(PydanticUserError):
            schema = self._adapter.json_schema(mode="serialization")
            return _Fields(schema, schema.get("$defs", {}))
        return _UNKNOWN

    def to_publish(self) -> dict[str, Any]:
        """What a start from SQL can check and fill in."""
        try:
            schema = self._adapter.json_schema()
        except PydanticUserError:
            return {}
        defaults = self._defaults()
        shapes = {name: each.shape for name, each in defaults.items() if each.shape != PLAIN}
        return {
            "defaults": {name: each.data for name, each in defaults.items()},
            "shapes": msgspec.to_builtins(shapes),
            "required": schema.get("required", []),
        }

    def _defaults(self) -> dict[str, Value]:
        """The plain defaults, by the keys that they are stored under."""
        kind, stored = self._annotation, {}
        declared = {
            each.serialization_alias or name: each.default
            for name, each in models.declared_fields(kind).items()
        }
        if not declared and dataclasses.is_dataclass(kind):
            declared = {each.name: each.default for each in dataclasses.fields(kind)}
        for name, field in self.fields.schema.get("properties", {}).items():
            with contextlib.suppress(KeyError, BadValue):
                in_schema = field["default"]
                stored[name] = Value.from_python(models.plain(declared.get(name, in_schema)))
        return stored


class _Fields:
    """A part of a JSON schema, read only for which keys it has."""

    def __init__(self, schema: object, definitions: dict[str, Any]) -> None:
        found = schema if isinstance(schema, dict) else {}
        self.schema: dict[str, Any] = definitions.get(found.get("$ref", "").rpartition("/")[2], found)
        self._definitions = definitions

    def _choices(self) -> list[dict[str, Any]]:
        listed = self.schema.get("anyOf") or self.schema.get("oneOf")
        if not listed:
            return [] if self.schema.get("type") == "null" else [self.schema]
        return [choice for each in listed for choice in _Fields(each, self._definitions)._choices()]

    def member(self, key: str) -> _Fields:
        """Raises LookupError, with the cure, if no value of this type has the key."""
        found, known = [], set()
        for choice in (choices := self._choices()):
            if "properties" not in choice:
                found.append(choice.get("items") or choice.get("additionalProperties"))
            elif key in choice["properties"] or choice.get("additionalProperties"):
                found.append(choice["properties"].get(key))
            known |= choice.get("properties", {}).keys()
        if choices and not found:
            close = difflib.get_close_matches(key, known, n=1)
            cure = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(sorted(known))}"
            raise LookupError(f"{choices[0].get('title', 'it')} has no field {key!r}; {cure}")
        return _Fields({"anyOf": found}, self._definitions)


_UNKNOWN = _Fields({}, {})


def check_refs(graph: Node, plan: Plan, given: Model | None, of_start: Iterable[str]) -> None:
    """`of_start` are the paths that the workflow's own settings read."""
    checker = _Checker(graph, plan, given.fields if given else _UNKNOWN)
    read = [(plan.root, path) for path in of_start]
    read += [(place, path) for place in plan.places for path in paths_read_by(place)]
    for place, path in read:
        try:
            checker.follow(place, path)
        except LookupError as error:
            raise invalid(place.path, f"{path} cannot be read: {error}") from None


class _Checker:
    def __init__(self, graph: Node, plan: Plan, given: _Fields) -> None:
        self._plan, self._given = plan, given
        self._tasks = {node.target.name: node.target for node in _walk(graph) if node.target is not None}

    def follow(self, reader: Place, path: str) -> _Fields:
        name, *keys = path.removesuffix("?").split(".")
        fields = self._named(reader, name)
        for key in keys:
            fields = fields.member(key)
        return fields

    def _named(self, reader: Place, name: str) -> _Fields:
        binders = self._plan.binders.get(name, [])
        for up in reader.ancestors():
            if isinstance(up.config, configs.Map) and up.config.item_name == name:
                match up.config.items.refs:
                    case [((), items)] if items.op == "ref" and items.value is None and not binders:
                        return self.follow(up, items.path).member("0")
                return _UNKNOWN
        if name == "input":
            return _UNKNOWN if binders else self._given
        tasks = {each.config.task if isinstance(each.config, configs.Task) else "" for each in binders}
        return self._result_of(tasks.pop()) if len(tasks) == 1 else _UNKNOWN

    def _result_of(self, name: str) -> _Fields:
        model = result_model(self._tasks[name]) if name in self._tasks else None
        return model.fields if model else _UNKNOWN


def annotations_of(function: Any) -> dict[str, Any]:
    """Annotations that cannot be read say nothing."""
    try:
        return typing.get_type_hints(inspect.unwrap(function))
    except (NameError, TypeError):
        return {}


@functools.lru_cache(1024)
def parameter_models(task: Any) -> dict[str, Model]:
    """For those of a task's parameters that are to be given a model, a dataclass or an enum."""
    found = {}
    for name, kind in annotations_of(task.run).items():
        if name != "return" and models.classes_in(kind):
            with contextlib.suppress(GraphError):
                found[name] = Model(kind, f"the argument {name}")
    return found


@functools.lru_cache(1024)
def result_model(task: Any) -> Model | None:
    with contextlib.suppress(KeyError, TypeError, GraphError):
        result = annotations_of(task.run)["return"]
        if Node not in (result, *typing.get_args(result)):
            return Model(result, "the result")
    return None


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for inner in (*node.children, *node.wrappers, *filter(None, [node.condition])):
        yield from _walk(inner)
