"""One advance in progress: the stored state with this turn's changes laid over it, and the moves
that every kind of node is made of."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.names import Names
from pgdurable_celery.engine.state import (
    Binding,
    Changes,
    Command,
    Execution,
    Item,
    Key,
    NameKey,
    RunProgress,
    Situation,
    State,
    Status,
    Subtree,
)
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.values import Value


class Entry(Struct, frozen=True):
    """A node to enter."""

    node: int
    item: Item
    generation: Generation
    is_resumed: bool


class Turn:
    def __init__(self, run: Situation, state: State) -> None:
        self.run = run
        self.plan = run.facts.plan
        self.state = state
        self.changes = Changes()
        #: Nodes to enter, and executions that have ended without their parents knowing yet.
        self.agenda: deque[Entry | Execution] = deque()
        #: What has ended is being recorded, but nothing new may begin.
        self.is_halted = False

    @property
    def progress(self) -> RunProgress:
        return self.changes.progress or self.run.progress

    # Reading

    def executions(self, keys: Sequence[Key]) -> list[Execution | None]:
        written = self.changes.executions
        stored = iter(self.state.executions([key for key in keys if key not in written]))
        return [written[key] if key in written else next(stored) for key in keys]

    def execution(self, place: Place, item: Item) -> Execution:
        """The execution of a node that has been entered, for the item or one around it."""
        key = (place.number, item[: place.maps])
        found = self.changes.executions.get(key) or self.state.executions([key])[0]
        assert found, f"node {place.id} has not been entered"
        return found

    def executions_of(self, places: Sequence[Place], status: Status | None = None) -> list[Execution]:
        nodes = {place.number for place in places}
        found = {each.key: each for each in self.state.executions_of(sorted(nodes), status)}
        found |= {key: each for key, each in self.changes.executions.items() if each.node in nodes}
        return [found[key] for key in sorted(found) if status in {None, found[key].status}]

    def bindings(self, keys: Sequence[NameKey]) -> list[Binding | None]:
        written = self.changes.bindings
        stored = iter(self.state.bindings([key for key in keys if key not in written]))
        return [written[key] if key in written else next(stored) for key in keys]

    def names(self, execution: Execution) -> Names:
        return Names(self, execution)

    def keys_of_line(self, key: Key) -> list[Key]:
        """A node and the ancestors that it runs under. An undo runs under none outside itself."""
        place, item = self.plan[key[0]], key[1]
        keys, above = [key], place.parent
        while above and above is not place.undo_of:
            keys.append((above.number, item[: above.maps]))
            above = above.parent
        return keys

    def line(self, key: Key, generation: Generation) -> list[Execution]:
        """Their executions, or none if that generation of the node is over."""
        found = self.executions(self.keys_of_line(key))
        line = [each for each in found if each and encloses(each, generation)]
        return line if len(line) == len(found) else []

    def is_live(self, line: list[Execution]) -> bool:
        """Whether its node is running, and has not been abandoned."""
        if (
            not line
            or self.changes.ending
            or (self.progress.undo_begun and not self.plan[line[0].node].undo_of)
        ):
            return False
        return all(each.status == "running" for each in line)

    def has_timed_out(self, execution: Execution) -> bool:
        place = self.plan[execution.node]
        return execution.error is not None and place.kind == "TIMEOUT" and execution.error.node == place.id

    def without_resumes(self, generation: Generation) -> Generation:
        """A resume moves everything one root generation on, but it is still the same work."""
        return (generation[0] - self.run.resumes, *generation[1:])

    def idempotency_key(self, execution: Execution) -> str:
        return str(
            uuid.uuid5(
                self.run.facts.handle, f"{execution.node}:{self.without_resumes(execution.generation)}"
            )
        )

    # Writing

    def write(self, execution: Execution) -> Execution:
        self.changes.executions[execution.key] = execution
        return execution

    def write_binding(self, binding: Binding) -> None:
        self.changes.bindings[binding.key] = binding

    def new_execution(self, place: Place, item: Item, generation: Generation, status: Status) -> Execution:
        return Execution(
            place.number, item, generation, lineage.stamp(self.run.facts.id, place, generation), status
        )

    def remember(self, execution: Execution, **progress: Any) -> Execution:
        return self.write(replace(execution, progress=replace(execution.progress, **progress)))

    def tick(self) -> int:
        self.changes.progress = replace(self.progress, clock=self.progress.clock + 1)
        return self.changes.progress.clock

    # Moves

    def enter(self, parent: Execution, child: Place, index: int | None = None) -> None:
        """Enter a child, for one item if the parent is a map."""
        item, generation = parent.item, parent.generation
        if index is not None:
            item, generation = (*item, index), (*generation, index + 1)
        if not self.is_halted:
            self.agenda.append(
                Entry(child.number, item, lineage.descend(generation, child), parent.progress.is_resumed)
            )

    def complete(self, execution: Execution, value: Value, *, broke: bool = False) -> None:
        name = self.plan[execution.node].name
        if broke:
            execution = self.remember(execution, broke=True)
        elif name:
            self.names(execution).bind(name, value)
        self._end(replace(execution, status="completed", value=value))

    def fail(self, execution: Execution, error: NodeError, prefix: str = "") -> None:
        if error.node is None:
            error = replace(error, node=self.plan[execution.node].id, item=execution.item)
        error = replace(error, message=prefix + error.message)
        self._end(replace(execution, status="failed", error=error))

    def _end(self, ended: Execution) -> None:
        was_waiting = ended.progress.waiting_since is not None
        self.agenda.append(
            self.remember(ended, waited_until=self.run.now) if was_waiting else self.write(ended)
        )

    def end_as(self, execution: Execution, child: Execution, prefix: str = "") -> None:
        """End in the way that a child did."""
        if child.error:
            self.fail(execution, child.error, prefix)
        else:
            assert child.value
            self.complete(execution, child.value, broke=child.progress.broke)

    def wait(self, execution: Execution, **command: Any) -> None:
        if not self.is_halted:
            is_undo = self.plan[execution.node].undo_of is not None
            self.changes.commands.append(Command(execution, is_undo=is_undo, **command))

    def set_timer(self, execution: Execution, until: float, **progress: Any) -> Execution:
        execution = self.remember(execution, until=until, **progress)
        self.wait(execution, due_at=until)
        return execution

    def abandon(self, place: Place, item: Item) -> None:
        """No further node of this subtree starts, and what it waits for is void.

        This one move serves a cancel, a timeout, a lost race and a fail-fast. Nothing is written
        to the nodes: that they were abandoned is inferred from their ancestor's end.
        """
        if self.is_halted:  # It is void already, and what is due there now may be an undo.
            return
        subtree = Subtree(place.number, place.last, item)
        self.changes.abandoned.append(subtree)
        self.changes.commands = [
            each for each in self.changes.commands if not subtree.holds(*each.execution.key)
        ]
        self.agenda = deque(each for each in self.agenda if not subtree.holds(each.node, each.item))

    def clear(self, place: Place, item: Item) -> None:
        subtree = Subtree(place.number, place.last, item)
        changes = self.changes
        changes.cleared.append(subtree)
        changes.executions = {
            key: each for key, each in changes.executions.items() if not subtree.holds(*key)
        }
        changes.bindings = {
            key: each for key, each in changes.bindings.items() if not subtree.holds(*key[:2])
        }


def encloses(outer: Execution, inner: Generation) -> bool:
    """Whether an ancestor is still in the generation that it entered a descendant in."""
    return inner[: len(outer.generation)] == outer.generation
