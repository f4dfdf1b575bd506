"""What a node can see: named results, the names that are provided, and variables.

Each branch, iteration and map item has names of its own, looked up before those around it. They
are handed outwards when it succeeds, or its loop's iteration ends (a map item's never are).
A binding is good only in the generation that made it.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Protocol

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Binding, Execution, Item, NameKey, RunProgress, Situation
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import configs, secrets
from pgdurable_celery.graph.plan import RETURNED, Mount, Place
from pgdurable_celery.graph.values import NULL, Value


class RunSoFar(Protocol):
    """What names need of a `Workspace`."""

    run: Situation
    spent: int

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
    def __init__(self, workspace: RunSoFar, place: Place, item: Item, generation: Generation) -> None:
        self.workspace, self.place, self.item, self.generation = workspace, place, item, generation

    def bind(self, name: str, value: Value) -> None:
        scope = self.place.name_scope
        self.workspace.write_binding(
            Binding(scope.number, self.item, name, _opened_in(scope, self.generation), value)
        )

    def adopt(self, scopes: list[Place], opened_in: Generation | None = None) -> None:
        """Take over what these children bound. Of two that bound one name, the later wins."""
        keys = [(scope.number, self.item, name) for scope in scopes for name in scope.names_inside()]
        for binding in self.workspace.bindings(keys):
            if binding and binding.generation == (opened_in or self.generation):
                self.bind(binding.name, binding.value)

    def variable(self, name: str) -> str | None:
        facts = self.workspace.run.facts
        if name.startswith("secret.") and isinstance(self.place.config, configs.Http):
            return secrets.stand_in(facts.handle, name.removeprefix("secret."))
        return {"sys_instance_id": facts.id, "sys_label": facts.label or ""}.get(name, facts.vars.get(name))

    def spend(self, units: int) -> None:
        self.workspace.spent += units

    def binds(self, name: str) -> bool:
        plan = self.place.plan
        is_outer = plan.mount and (name in plan.mount.names or name in self.workspace.run.facts.plan.binders)
        return name in plan.binders or bool(is_outer)

    def lookup(self, name: str) -> Value | None:
        step = self.place.undo_of
        # Another step may have bound the name since.
        is_its_own = step and name in {step.name, step.children[0].name}
        if step and is_its_own and (own := self._ended(step.children[0]).value):
            return own
        return (
            self._for_expression(name) if name.startswith("@") else self._bound(name) or self._provided(name)
        )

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

    def caught(self, further_out: int = 0) -> NodeError | None:
        """The error that the handler or undo around here is running for, or that of a handler further out."""
        catches = (
            up
            for up in self.place.ancestors()
            if isinstance(up.config, configs.Catch) and not up.config.always
        )
        if handling := [up for up in catches if up.children[1].contains(self.place)][further_out:]:
            return self._ended(handling[0].children[0]).error
        ending = self.workspace.progress.undo_begun
        return ending.error if ending else None

    def _ended(self, place: Place) -> Execution:
        return self.workspace.execution(place, self.item)

    def _scopes(self, name: str) -> Iterator[Place]:
        """The scopes in which something could have bound the name, innermost first."""
        place: Place | None = self.place
        while place:
            yield from _scopes_in_plan(place, name)
            mount: Mount | None = place.plan.mount
            place = self.workspace.place(mount.names.get(name, mount.origin)) if mount else None

    def _bound(self, name: str) -> Value | None:
        for scope in self._scopes(name):
            (binding,) = self.workspace.bindings([(scope.number, self.item[: scope.maps], name)])
            if binding and binding.generation == _opened_in(scope, self.generation):
                return binding.value
        return None

    def _for_expression(self, name: str) -> Value | None:
        """`@now`, `@decimals`, or `@error 0` for the nearest handler's error. No result can have such a name."""
        if name == "@now":
            return Value.from_python(datetime.fromtimestamp(self.workspace.run.now, UTC))
        if name == "@decimals":
            blocks = self.place.plan.by_kind.get("BLOCK")
            return Value(own) if blocks and (own := blocks[0].settings(configs.Block).decimals) else None
        if not (error := self.caught(int(name.removeprefix("@error ")))):
            return None
        message = error.original_message or error.message
        return Value(
            {
                "type": error.type,
                "message": "" if message == error.type else message,
                "classes": list(error.all_classes),
            }
        )

    def _provided(self, name: str) -> Value | None:
        if name == "input":
            return self.workspace.run.facts.input
        if name == "map" and self.item:
            return Value({"index": self.item[-1]})
        if name == "loop":
            loop = next((up for up in (self.place, *self.place.ancestors()) if up.kind == "LOOP"), None)
            counts = self.workspace.without_resumes(self.generation)
            return Value({"index": counts[len(loop.scopes) - 1] - 1}) if loop else None
        error = self.caught() if name == "error" else None
        return error_value(error) if error else None
