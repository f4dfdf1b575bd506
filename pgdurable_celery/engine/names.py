"""What a node can see: named results, the names that are provided, and variables.

Each branch, iteration and map item has names of its own, looked up before those around it. They
are handed outwards when it succeeds (a map item's never are). A binding is good only in the
generation that made it, so a failed iteration's names are discarded by doing nothing.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Protocol

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Binding, Execution, Item, NameKey, RunProgress, Situation
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import configs, secrets
from pgdurable_celery.graph.plan import RETURNED, Mount, Place
from pgdurable_celery.graph.values import NULL, Value


class RunSoFar(Protocol):
    """What names need of a `Turn`."""

    run: Situation

    @property
    def progress(self) -> RunProgress: ...

    def place(self, node: int) -> Place: ...

    def execution(self, place: Place, item: Item) -> Execution: ...

    def bindings(self, keys: Sequence[NameKey]) -> list[Binding | None]: ...

    def write_binding(self, binding: Binding) -> None: ...

    def without_resumes(self, generation: Generation) -> Generation: ...


def error_value(error: NodeError) -> Value:
    fields = ["type", "message", "node", "attempts", "sqlstate"]
    if error.original_message not in {None, error.message}:
        fields += ["original_message", "step"]
    return Value({name: getattr(error, name) for name in fields})


def _opened_in(scope: Place, generation: Generation) -> Generation:
    return generation[: len(scope.parent.scopes)] if scope.parent else ()


def _scopes_in_plan(place: Place, name: str) -> Iterator[Place]:
    binders = place.plan.binders.get(name, [])
    scope: Place | None = place.name_scope
    while scope:
        above = scope.parent if scope.slot != RETURNED else None
        first = bisect.bisect_left(binders, scope.number, key=lambda binder: binder.number)
        is_item = above and isinstance(above.config, configs.Map) and above.config.item_name == name
        if is_item or (first < len(binders) and scope.contains(binders[first])):
            yield scope
        if scope.waits_for:
            branches = {up for each in binders for up in (each, *each.ancestors()) if up.parent is above}
            # This orders them: a branch has more predecessors than any branch that it comes after.
            yield from sorted(
                filter(scope.comes_after, branches), key=lambda up: (-up.upstream.bit_count(), -up.number)
            )
        scope = above and above.name_scope


class Names:
    def __init__(self, turn: RunSoFar, place: Place, item: Item, generation: Generation) -> None:
        self.turn, self.place, self.item, self.generation = turn, place, item, generation

    def bind(self, name: str, value: Value) -> None:
        scope = self.place.name_scope
        self.turn.write_binding(
            Binding(scope.number, self.item, name, _opened_in(scope, self.generation), value)
        )

    def adopt(self, scopes: list[Place]) -> None:
        """Take over what these children bound. Of two that bound one name, the later wins."""
        plan = self.place.plan
        keys = [
            (scope.number, self.item, name)
            for scope in scopes
            for name in {plan[number].name for number in range(scope.number, scope.last + 1)}
            if name
        ]
        for binding in self.turn.bindings(keys):
            if binding and binding.generation == self.generation:
                self.bind(binding.name, binding.value)

    def variable(self, name: str) -> str | None:
        facts = self.turn.run.facts
        if name.startswith("secret.") and isinstance(self.place.config, configs.Http):
            return secrets.stand_in(facts.handle, name.removeprefix("secret."))
        return {"sys_instance_id": facts.id, "sys_label": facts.label or ""}.get(name, facts.vars.get(name))

    def binds(self, name: str) -> bool:
        plan = self.place.plan
        is_outer = plan.mount and (name in plan.mount.names or name in self.turn.run.facts.plan.binders)
        return name in plan.binders or bool(is_outer)

    def lookup(self, name: str) -> Value | None:
        step = self.place.undo_of
        # Another step may have bound the name since.
        is_its_own = step and name in {step.name, step.children[0].name}
        if step and is_its_own and (own := self._ended(step.children[0]).value):
            return own
        return self._bound(name) or self._provided(name)

    def previous(self) -> Value | None:
        """What a `.s()` signature here receives."""
        below = self.place
        for above in below.ancestors():
            if below.slot == RETURNED:
                break
            if isinstance(above.config, configs.Map):
                return self.lookup(above.config.item_name)
            if below.slot == "right" and above.kind in {"THEN", "CATCH", "COMPENSATE"}:
                before = self._ended(above.children[0])
                caught = before.error if above.kind == "CATCH" else None
                return error_value(caught) if caught else before.value or NULL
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
        return self.turn.execution(place, self.item)

    def _scopes(self, name: str) -> Iterator[Place]:
        """The scopes in which something could have bound the name, innermost first."""
        place: Place | None = self.place
        while place:
            yield from _scopes_in_plan(place, name)
            mount: Mount | None = place.plan.mount
            place = self.turn.place(mount.names.get(name, mount.origin)) if mount else None

    def _bound(self, name: str) -> Value | None:
        for scope in self._scopes(name):
            (binding,) = self.turn.bindings([(scope.number, self.item[: scope.maps], name)])
            if binding and binding.generation == _opened_in(scope, self.generation):
                return binding.value
        return None

    def _provided(self, name: str) -> Value | None:
        if name == "input":
            return self.turn.run.facts.input
        if name == "map" and self.item:
            return Value({"index": self.item[-1]})
        if name == "loop":
            loop = next((up for up in (self.place, *self.place.ancestors()) if up.kind == "LOOP"), None)
            counts = self.turn.without_resumes(self.generation)
            return Value({"index": counts[len(loop.scopes) - 1] - 1}) if loop else None
        error = self.caught() if name == "error" else None
        return error_value(error) if error else None
