"""One advance in progress: the stored state with its own changes laid over it, and the moves
that every kind of node is made of."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.names import Names
from pgdurable_celery.engine.state import (
    RUNS_PERMITS,
    Binding,
    Changes,
    Command,
    Entry,
    Execution,
    Item,
    Key,
    NameKey,
    Returned,
    RunProgress,
    Situation,
    State,
    Status,
    Subtree,
)
from pgdurable_celery.engine.subtrees import Subtrees
from pgdurable_celery.errors import GraphError, NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.checks import check
from pgdurable_celery.graph.plan import MAX_NODES, Mount, Place, Plan
from pgdurable_celery.graph.values import Value

_LAST_NUMBER = 2**31 - 2
_COPIED_BYTES = 4096


class Workspace:
    def __init__(self, run: Situation, state: State) -> None:
        self.run = run
        self.plan = run.facts.plan
        self.state = state
        self.changes = Changes()
        #: What has ended is being recorded, but nothing new may begin.
        self.is_halted = False
        #: What is entered has been entered before, by a slot that has begun its work.
        self.is_replaying = False
        #: While a new run is being entered: when it was started, which may be long before a slot was free.
        self.started_at: float | None = None
        # Each step, command and write notes how many subtrees had been removed before it. A later removal can void it.
        self._abandoned, self._cleared = Subtrees(), Subtrees()
        self._agenda: deque[tuple[int, Entry | Execution]] = deque()
        self._commands: list[tuple[int, Command]] = []
        self._written_after: dict[Key | NameKey, int] = {}
        #: What goes on as it was before an upgrade, with the key that it had.
        self.carried: dict[Key, Key] = {}
        #: What its expressions and loops have cost. See `meter.BUDGET`.
        self.spent = 0
        self._returned: dict[int, Place] = {}
        #: The executions that have begun to wait for a signal, each with its address, until the mailbox has seen them.
        self.new_waiters: list[tuple[str, Execution]] = []

    @property
    def progress(self) -> RunProgress:
        return self.changes.progress or self.run.progress

    # Reading

    def find(self, node: int) -> Place | None:
        if node <= MAX_NODES:
            return self.plan[node]
        if node not in self._returned and (plan := self.state.returned_plan(node)):
            self._returned[node] = plan[node]
        return self._returned.get(node)

    def place(self, node: int) -> Place:
        found = self.find(node)
        assert found, f"the run has no node {node}"
        return found

    def executions(self, keys: Sequence[Key]) -> list[Execution | None]:
        written = self.changes.executions
        if not written:
            return list(self.state.executions(keys))
        stored = iter(self.state.executions([key for key in keys if key not in written]))
        return [written[key] if key in written else next(stored) for key in keys]

    def execution(self, place: Place, item: Item) -> Execution:
        """The execution of a node that has been entered, for the item or one around it."""
        key = (place.number, item[: place.maps])
        found = self.changes.executions.get(key) or self.state.executions([key])[0]
        assert found, f"node {place.id} has not been entered"
        return found

    def executions_of(self, places: Sequence[Place] | None) -> list[Execution]:
        nodes = None if places is None else {place.number for place in places}
        found = {each.key: each for each in self.state.executions_of(sorted(nodes) if nodes else None)}
        found |= {
            key: each for key, each in self.changes.executions.items() if not nodes or each.node in nodes
        }
        return [found[key] for key in sorted(found)]

    def bindings(self, keys: Sequence[NameKey]) -> list[Binding | None]:
        written = self.changes.bindings
        stored = iter(self.state.bindings([key for key in keys if key not in written]))
        return [written[key] if key in written else next(stored) for key in keys]

    def names(self, execution: Execution) -> Names:
        return Names(self, self.place(execution.node), execution.item, execution.generation)

    def ancestry_keys(self, key: Key) -> list[Key]:
        """A node and the ancestors that it runs under. An undo runs under none outside itself."""
        place, item = self.find(key[0]), key[1]
        return [(number, item[:maps]) for number, maps in place.ancestry] if place else []

    def ancestry(self, key: Key, generation: Generation) -> list[Execution]:
        """The executions of a node and its ancestors, or none if that generation of the node is over."""
        found = self.executions(self.ancestry_keys(key))
        ancestry = [each for each in found if each and generation[: len(each.generation)] == each.generation]
        return ancestry if len(ancestry) == len(found) else []

    def is_live(self, ancestry: list[Execution]) -> bool:
        """Whether its node is running, and has not been abandoned."""
        if not ancestry or self.changes.ending:
            return False
        is_stopped = self.progress.undo_begun and not self.place(ancestry[0].node).undo_of
        return not is_stopped and all(each.status == "running" for each in ancestry)

    def has_timed_out(self, execution: Execution) -> bool:
        place = self.place(execution.node)
        return execution.error is not None and place.kind == "TIMEOUT" and execution.error.node == place.id

    def without_resumes(self, generation: Generation) -> Generation:
        """A resume moves everything one root generation on, but it is still the same work."""
        return (generation[0] - self.run.resumes, *generation[1:])

    def loops_around(self, execution: Execution) -> list[Execution]:
        """The innermost first."""
        place = self.place(execution.node)
        if "LOOP" not in place.plan.kinds:
            return []
        return [self.execution(up, execution.item) for up in place.ancestors() if up.kind == "LOOP"]

    def idempotency_key(self, execution: Execution, *, keeps_on_retry: bool = True) -> str:
        counts, plan = list(self.without_resumes(execution.generation)), self.place(execution.node).plan
        for loop in self.loops_around(execution) if keeps_on_retry else ():
            counts[len(loop.generation) - 1] -= loop.progress.retries
        # A graph gets new numbers each time that it is returned, and an upgrade gives old numbers to other nodes.
        node = (
            f"{plan.mount.key}+{execution.node - plan.root_number}"
            if plan.mount and plan.mount.key
            else execution.node
        )
        upgrades = f":{self.progress.upgrades}" if self.progress.upgrades else ""
        return execution.progress.key or str(
            uuid.uuid5(self.run.facts.handle, f"{node}:{tuple(counts)}{upgrades}")
        )

    # Writing

    def write(self, execution: Execution) -> Execution:
        key = execution.key
        self.changes.executions[key], self._written_after[key] = execution, len(self._cleared)
        return execution

    def write_binding(self, binding: Binding) -> None:
        key = binding.key
        self.changes.bindings.pop(key, None)  # They are saved in the order in which they were bound.
        self.changes.bindings[key], self._written_after[key] = binding, len(self._cleared)

    def new_execution(self, place: Place, item: Item, generation: Generation, status: Status) -> Execution:
        return Execution(
            place.number, item, generation, lineage.stamp(self.run.facts.id, place, generation), status
        )

    def remember(self, execution: Execution, **progress: Any) -> Execution:
        return self.write(replace(execution, progress=replace(execution.progress, **progress)))

    def vet(self, data: object) -> None:
        if self.run.is_careful:
            self.state.vet(data)

    def tick(self) -> int:
        self.changes.progress = replace(self.progress, clock=self.progress.clock + 1)
        return self.changes.progress.clock

    def finish(self) -> Changes:
        changes, abandoned, cleared = self.changes, self._abandoned, self._cleared
        if changes.ending and any(place.limits_run for place in self.plan.by_kind.get("LIMIT", ())[:1]):
            abandoned.add(Subtree(RUNS_PERMITS, RUNS_PERMITS, ()))
        changes.abandoned, changes.cleared = abandoned.in_order, cleared.in_order
        changes.commands = [
            each for since, each in self._commands if not self._is_void(*each.execution.key, since)
        ]
        if cleared:
            stale = {key for key, since in self._written_after.items() if cleared.hold(*key[:2], since)}
            changes.executions = {key: each for key, each in changes.executions.items() if key not in stale}
            changes.bindings = {key: each for key, each in changes.bindings.items() if key not in stale}
        return changes

    # Moves

    def schedule(self, step: Entry | Execution) -> None:
        """A node to enter, or an execution that has ended without its parent knowing yet."""
        self._agenda.append((len(self._abandoned), step))

    def steps(self) -> Iterator[Entry | Execution]:
        while self._agenda:
            since, step = self._agenda.popleft()
            if not self._is_void(step.node, step.item, since):
                yield step

    def _is_void(self, node: int, item: Item, since: int) -> bool:
        if since == len(self._abandoned):
            return False
        # A subtree's range leaves out the graphs that were returned in it.
        place = self.place(node)
        outer = [each for each in place.ancestry if each[0] < place.plan.root_number]
        return any(self._abandoned.hold(up, item[:maps], since) for up, maps in [place.ancestry[0], *outer])

    def mount(self, task: Execution, envelope: str) -> Place:
        """Make the graph that a task has returned a part of the run, and give its root."""
        plan = Plan(
            envelope, Mount.at(self.place(task.node), self.progress.last_node + 1, self.idempotency_key(task))
        )
        assert plan.mount
        check(plan, {*self.plan.binders, *plan.mount.names})
        if plan.root.last > _LAST_NUMBER:
            raise GraphError(
                "the run's returned graphs have had 2 billion nodes in all; go on in a child run"
            )
        self.changes.progress = replace(self.progress, last_node=plan.root.last)
        self.add_returned(Returned(task, plan))
        return plan.root

    def add_returned(self, returned: Returned) -> None:
        self.changes.returned.append(returned)
        self._returned |= {place.number: place for place in returned.plan.places}

    def enter(self, parent: Execution, child: Place, index: int | None = None) -> None:
        """Enter a child, for one item if the parent is a map."""
        item, generation = parent.item, parent.generation
        if index is not None:
            item, generation = (*item, index), (*generation, index + 1)
        if not self.is_halted:
            self.schedule(
                Entry(child.number, item, lineage.descend(generation, child), parent.progress.is_resumed)
            )

    def complete(self, execution: Execution, value: Value, *, broke: bool | str = False) -> None:
        name = self.place(execution.node).name
        if broke:
            execution = self.remember(execution, broke=broke)
        elif name:
            self.names(execution).bind(name, value)
        self._end(replace(execution, status="completed", value=value))

    def fail(self, execution: Execution, error: NodeError, prefix: str = "") -> None:
        if error.node is None:
            place, message = self.place(execution.node), error.original_message or error.message
            step = error.step or place.title
            error = replace(error, node=place.id, item=execution.item, step=step, original_message=message)
            error = replace(error, line=error.line or place.config.source or None)
        error = replace(error, message=prefix + error.message)
        self._end(replace(execution, status="failed", error=error))

    def _end(self, ended: Execution) -> None:
        self.carried.pop(ended.key, None)
        was_waiting = ended.progress.waiting_since is not None
        ended = self.remember(ended, waited_until=self.run.now) if was_waiting else self.write(ended)
        self.schedule(ended)
        place = self.place(ended.node)
        if was_waiting and any(up.kind == "LOOP" for up in place.ancestors()):
            self.changes.waited.append(ended)
        # The last result of a long recursion passes through every graph, and no step reads it there.
        passes_through = place.is_tail and (place.children or ended.progress.returned)
        if passes_through and codec.size(ended.value) > _COPIED_BYTES:
            self.write(replace(ended, value=None))

    def end_as(self, execution: Execution, child: Execution, prefix: str = "") -> None:
        """End in the way that a child did."""
        if child.error:
            self.fail(execution, child.error, prefix)
        else:
            assert child.value
            self.complete(execution, child.value, broke=child.progress.broke)

    def wait(self, execution: Execution, **command: Any) -> None:
        if not self.is_halted:
            self.vet(command.get("child"))
            is_undo = self.place(execution.node).undo_of is not None
            carried_from = self.carried.get(execution.key)
            made = Command(execution, is_undo=is_undo, carried_from=carried_from, **command)
            self._commands.append((len(self._abandoned), made))
            if address := command.get("signal"):
                self.new_waiters.append((address, execution))

    def set_timer(self, execution: Execution, until: float, **progress: Any) -> Execution:
        execution = self.remember(execution, until=until, **progress)
        self.wait(execution, due_at=until)
        return execution

    def abandon(self, place: Place, item: Item) -> None:
        """No further node of this subtree starts, and what it waits for is void.

        This one move serves a cancel, a timeout, a lost race and a fail-fast. Nothing is written
        to the nodes: that they were abandoned is inferred from their ancestor's end.
        """
        # In a halted advance the subtree is void already, and what is due there now may be an undo step.
        if not self.is_halted:
            self._abandoned.add(Subtree(place.number, place.last, item))

    def release(self, execution: Execution) -> None:
        """Void only what a structure itself waits for or holds, now that its child has ended."""
        if not self.is_halted:
            self._abandoned.add(Subtree(execution.node, execution.node, execution.item))

    def clear(self, place: Place, item: Item) -> None:
        """Delete what an earlier generation left. This advance may still read those rows, and their generation tells it so."""
        self._cleared.add(Subtree(place.number, place.last, item))

    def reopen(self, failed: Execution) -> Execution:
        """Let a failed execution be entered again in its generation. The store refuses that, unless its row is deleted first."""
        place, pending = self.place(failed.node), replace(failed, status="pending")
        (stored,) = self.state.executions([failed.key])
        if stored and stored.generation == failed.generation and stored.status == "failed":
            item_name = getattr(place.parent and place.parent.config, "item_name", "")
            kept = self.bindings([(*failed.key, name) for name in {*place.names_inside(), item_name}])
            self._cleared.add(Subtree(failed.node, failed.node, failed.item))
            for binding in filter(None, kept):
                self.write_binding(binding)
        return self.write(pending)


def encloses(outer: Execution, inner: Generation) -> bool:
    """Whether an ancestor is still in the generation that it entered a descendant in."""
    return inner[: len(outer.generation)] == outer.generation
