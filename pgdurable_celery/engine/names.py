"""What a node can see: named results, the names that are provided, and variables.

Each branch, iteration and map item has names of its own, looked up before those around it. They
are handed outwards when it succeeds (a map item's never are). A binding is good only in the
generation that made it, so a failed iteration's names are discarded by doing nothing.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Binding, Execution
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import configs, secrets
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.values import NULL, Value

if TYPE_CHECKING:
    from pgdurable_celery.engine.turn import Turn


def error_value(error: NodeError) -> Value:
    fields = ["type", "message", "node", "attempts", "sqlstate"]
    if error.original_message not in {None, error.message}:
        fields += ["original_message", "step"]
    return Value({name: getattr(error, name) for name in fields})


def _opened_in(scope: Place, generation: Generation) -> Generation:
    return generation[: len(scope.parent.scopes)] if scope.parent else ()


class Names:
    def __init__(self, turn: Turn, execution: Execution) -> None:
        self.turn = turn
        self.execution = execution
        self.place = turn.plan[execution.node]

    def bind(self, name: str, value: Value) -> None:
        scope, here = self.place.name_scope, self.execution
        self.turn.write_binding(
            Binding(scope.number, here.item, name, _opened_in(scope, here.generation), value)
        )

    def adopt(self, scopes: list[Place]) -> None:
        """Take over what these children bound. Of two that bound one name, the later wins."""
        here, places = self.execution, self.turn.plan.places
        keys = [
            (scope.number, here.item, name)
            for scope in scopes
            for name in {place.name for place in places[scope.number - 1 : scope.last] if place.name}
        ]
        for binding in self.turn.bindings(keys):
            if binding and binding.generation == here.generation:
                self.bind(binding.name, binding.value)

    def variable(self, name: str) -> str | None:
        facts = self.turn.run.facts
        if name.startswith("secret.") and isinstance(self.place.config, configs.Http):
            return secrets.stand_in(facts.handle, name.removeprefix("secret."))
        return {"sys_instance_id": facts.id, "sys_label": facts.label or ""}.get(name, facts.vars.get(name))

    def binds(self, name: str) -> bool:
        return name in self.turn.plan.binders

    def lookup(self, name: str) -> Value | None:
        step = self.place.undo_of
        # Another step may have bound the name since.
        if (
            step
            and name in {step.name, step.children[0].name}
            and (own := self._ended(step.children[0]).value)
        ):
            return own
        return self._bound(name) or self._provided(name)

    def previous(self) -> Value | None:
        """What a `.s()` signature here receives."""
        below = self.place
        for above in below.ancestors():
            if isinstance(above.config, configs.Map):
                return self.lookup(above.config.item_name)
            if below.slot == "right" and above.kind in {"THEN", "CATCH", "COMPENSATE"}:
                before = self._ended(above.children[0])
                return (
                    error_value(before.error)
                    if above.kind == "CATCH" and before.error
                    else before.value or NULL
                )
            below = above
        return None

    def caught(self) -> NodeError | None:
        """The error that the handler or undo around here is running for."""
        for above in self.place.ancestors():
            if above.kind == "CATCH" and above.children[1].contains(self.place):
                return self._ended(above.children[0]).error
        ending = self.turn.progress.undo_begun
        return ending.error if ending else None

    def _ended(self, place: Place) -> Execution:
        return self.turn.execution(place, self.execution.item)

    def _scopes(self, name: str) -> Iterator[Place]:
        """Innermost first, those in which something could have bound the name."""
        binders = self.turn.plan.binders.get(name, [])
        scope: Place | None = self.place.name_scope
        while scope:
            above = scope.parent
            first = bisect.bisect_left(binders, scope.number, key=lambda binder: binder.number)
            is_item = above and isinstance(above.config, configs.Map) and above.config.item_name == name
            if is_item or (first < len(binders) and scope.contains(binders[first])):
                yield scope
            scope = above and above.name_scope

    def _bound(self, name: str) -> Value | None:
        scopes, here = list(self._scopes(name)), self.execution
        if not scopes:
            return None
        found = self.turn.bindings([(scope.number, here.item[: scope.maps], name) for scope in scopes])
        for scope, binding in zip(scopes, found, strict=True):
            if binding and binding.generation == _opened_in(scope, here.generation):
                return binding.value
        return None

    def _provided(self, name: str) -> Value | None:
        here, run = self.execution, self.turn.run
        if name == "input":
            return run.facts.input
        if name == "map" and here.item:
            return Value({"index": here.item[-1]})
        if name == "loop":
            loop = next((up for up in (self.place, *self.place.ancestors()) if up.kind == "LOOP"), None)
            counts = self.turn.without_resumes(here.generation)
            return Value({"index": counts[len(loop.scopes) - 1] - 1}) if loop else None
        error = self.caught() if name == "error" else None
        return error_value(error) if error else None
