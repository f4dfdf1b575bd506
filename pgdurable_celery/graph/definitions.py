"""A workflow's definition, and what each start of it takes from that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import sizes
from pgdurable_celery.graph.flow import Flow, Tags
from pgdurable_celery.graph.schedule import Schedule
from pgdurable_celery.graph.schemas import Model
from pgdurable_celery.graph.values import Input, Value


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    envelope: str = field(repr=False)
    _: dataclasses.KW_ONLY
    schedule: Schedule | None = None
    flow: Flow = field(default_factory=Flow, repr=False)
    input_model: Model | None = field(default=None, repr=False)

    def accept(self, given: object) -> Value:
        """An input as a run stores it. Raises `BadValue`."""
        if not (model := self.input_model):
            return Value.from_python(given, "input", limit=sizes.MAX_INPUT)
        sizes.check(given, "input", sizes.MAX_INPUT)
        return model.store(model.validate(given))

    def prepare(
        self, given: object, priority: int | None = None, tags: Tags | None = None
    ) -> tuple[Value, dict[str, Any] | None]:
        """The input and the flow of one start. A start without this code gets them from `settings`."""
        value = self.accept(given)
        return value, self.flow.of_start(value, priority, tags)

    def for_later(self, given: object) -> Input:
        """An input for a schedule. Each tick validates it anew, so that a default which a factory makes is the tick's own."""
        accepted = self.accept(given)
        if not (isinstance(given, BaseModel) or dataclasses.is_dataclass(given)):
            with contextlib.suppress(BadValue):
                return Input.of(Value.from_python(given), None)
        return Input(accepted.data, accepted.shape, is_valid=bool(self.input_model))

    def input_at(self, tick: datetime) -> object:
        return {"tick": tick} if self._takes_tick else None

    def check(self, given: Input) -> tuple[Input, dict[str, Any]]:
        """Finish a start that was made from `settings`. Returns the input, and the tags and fairness that follow from it."""
        unchecked, value = given.unchecked, Value(given.data, given.shape, is_exact=given.is_exact)
        assert unchecked
        if (model := self.input_model) and not unchecked.is_valid:
            if unchecked.defaults:  # Pydantic fills them in anew, and does not validate them.
                value = replace(value, data=_without(value.data, unchecked.defaults))
            try:
                value = model.store(model.read(value))
            except BadValue:
                raise
            except Exception as error:  # A validator is the user's code.
                raise BadValue(f"the input is not valid: {type(error).__name__}: {error}") from error
        flow = self.flow.of_input(value)
        flow["tags"] = _without(flow["tags"], unchecked.own_tags)
        return replace(given, data=value.data, shape=value.shape, unchecked=None), flow

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All but the graph, in the form that `df._with_settings` takes."""
        model = self.input_model
        settings = self.flow.to_publish() | (model.to_publish() if model else {})
        if model or self.flow.has_comparisons:
            described = json.dumps([settings, model and model.fields.schema], sort_keys=True)
            version = hashlib.sha256(described.encode()).hexdigest()[:16]
            settings["check"] = {"workflow": self.name, "version": version}
        return {name: each for name, each in settings.items() if each}

    def to_publish(self) -> dict[str, Any]:
        """The workflow in the form that `df._publish` takes."""
        published = {"graph": self.envelope, "is_scheduled": bool(self.schedule), **self.settings}
        if self.schedule:
            published["schedule"] = dataclasses.asdict(self.schedule)
        return published if self._takes_tick else published | {"takes_no_tick": True}

    @property
    def _takes_tick(self) -> bool:
        return not self.input_model or self.input_model.has("tick")


def _without(members: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: each for name, each in members.items() if name not in names}
