"""The rest of a loop's failed iteration, in which waits are served and work is skipped.

The failure first reaches the loop as usual, through any handlers. The loop then enters its body again, in the same generation,
and `treat` says what becomes of each node. A part with no work in it runs as it always does. Any other structure gets a
behaviour from this module, and ends as failed, so that a resume goes back into it.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable

from msgspec.structs import replace

from pgdurable_celery.engine import structures
from pgdurable_celery.engine.behaviour import Behaviour
from pgdurable_celery.engine.state import Execution
from pgdurable_celery.engine.workspace import Workspace, encloses
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph.checks import paths_read_by
from pgdurable_celery.graph.plan import WAITS, WORK, Place
from pgdurable_celery.graph.refs import name_in
from pgdurable_celery.graph.values import NULL, Value

_EXITS = {"BREAK", "FAIL"}


class Treatment(enum.Enum):
    RUN = enum.auto()
    PASS_OVER = enum.auto()
    SKIP_WORK = enum.auto()
    #: It depends on a step that has failed or been skipped, so the loop fails.
    UNKNOWN = enum.auto()


def treat(workspace: Workspace, execution: Execution, earlier: Execution | None) -> Treatment:
    """What to do with a node that is being entered. `earlier` is what it has done in this iteration so far."""
    place = workspace.place(execution.node)
    if "LOOP" not in place.plan.kinds or not place.parent or place.parent is place.undo_of:
        return Treatment.RUN
    above = workspace.execution(place.parent, execution.item).progress
    if not (above.is_skipping or (above.failure and place.slot == "left")):
        return Treatment.RUN
    if earlier and (earlier.status == "completed" or workspace.has_timed_out(earlier)):
        return Treatment.PASS_OVER
    has_failed = bool(earlier and (earlier.error or earlier.progress.has_failed))
    if has_failed and earlier and place.kind != "MAP" and (place.children or earlier.progress.returned):
        return Treatment.SKIP_WORK
    if not (place.has_wait or (place.kind != "MAP" and any(_exits_of(place)))):
        return Treatment.PASS_OVER
    if place.kind in _EXITS:
        return _treat_exit(workspace, execution, place)
    loop = _failed_loop(workspace, execution)
    always_exits = any(_branch_of(each, place) is None for each in _exits_of(place))
    if not (
        has_failed
        or always_exits
        or _has_work(place)
        or unknown_names(workspace, loop, execution, place.subtree())
    ):
        return Treatment.RUN
    if place.kind in WAITS or (place.kind == "LOOP" and not earlier):
        return Treatment.UNKNOWN
    is_unknown = place.kind == "MAP" and not earlier and unknown_names(workspace, loop, execution, [place])
    return Treatment.UNKNOWN if is_unknown else Treatment.SKIP_WORK


def _treat_exit(workspace: Workspace, execution: Execution, place: Place) -> Treatment:
    """A `break_()` after the failed step means "once that has succeeded". One that a condition or a signal leads to holds."""
    branch = _branch_of(place, workspace.place(_failed_loop(workspace, execution).node))
    if not branch or (
        branch is not place and workspace.execution(branch, execution.item).progress.has_failed
    ):
        return Treatment.PASS_OVER
    return Treatment.UNKNOWN if _has_work(branch) else Treatment.RUN


def _has_work(place: Place) -> bool:
    return any(each.kind in {*WORK, "CHILD", "EMIT", "REPLY"} for each in place.subtree())


def _exits_of(place: Place) -> Iterable[Place]:
    """The nodes in it that would end the loop around it."""
    for each in place.subtree():
        if each.kind in _EXITS and not any(
            up.kind == "LOOP" and place.contains(up) for up in each.ancestors()
        ):
            yield each


def _branch_of(place: Place, top: Place) -> Place | None:
    """The nearest arm of a condition, branch of a race or handler that a node is in, below `top`."""
    while place is not top and (above := place.parent):
        if above.kind in {"IF", "RACE"} or (above.kind, place.slot) == ("CATCH", "right"):
            return place
        place = above
    return None


def _failed_loop(workspace: Workspace, execution: Execution) -> Execution:
    return next(
        each
        for each in workspace.loops_around(execution)
        if each.progress.failure and not each.progress.is_skipping
    )


def unknown_names(workspace: Workspace, loop: Execution, at: Execution, readers: Iterable[Place]) -> set[str]:
    """Of the names that some nodes read, those that a failed or skipped step before `at` was to bind."""
    place, body = workspace.place(at.node), workspace.place(loop.node).children[0]
    body = body if body.plan is place.plan else place.plan.root
    is_ordered = at.node != loop.node and not any(up.waits_for for up in (place, *place.ancestors()))

    def is_missed(binder: Place) -> bool:
        if (
            not body.contains(binder)
            or binder.maps > place.maps
            or (is_ordered and binder.last >= place.number)
        ):
            return False
        ancestry = [
            (up.number, at.item[: up.maps]) for up in (binder, *binder.ancestors()) if body.contains(up)
        ]
        return not any(
            each and each.status == "completed" and encloses(loop, each.generation)
            for each in workspace.executions(ancestry)
        )

    read = {name_in(path) for reader in readers for path in paths_read_by(reader)}
    return {name for name in read if any(map(is_missed, place.plan.binders.get(name, ())))}


def cannot_be_worked_out(place: Place) -> NodeError:
    return NodeError(
        "BadValue", f"{place.title or place.kind} (node {place.id}) depends on a step that did not complete"
    )


def last_straw(loop: Execution, error: NodeError) -> NodeError:
    """What a loop fails with if its waits cannot be served: the failed step's error, so that a resume goes on from there."""
    failure = loop.progress.failure
    assert failure
    if error.is_fatal:
        return error
    why = f"; the loop cannot go on without it: {error.original_message or error.message}"
    return replace(failure, message=failure.message + why, is_fatal=True)


def passed_over(execution: Execution) -> Execution:
    """What a parent is told of a child that it need not wait for. This is never stored."""
    return replace(execution, status="completed", value=NULL, error=None)


class Skipping(Behaviour):
    """A structure that only passes on to its first child, and the base of the others."""

    def child_ended(self, child: Execution) -> None:
        # A wait that runs into its timeout has been served.
        if child.progress.broke or (child.error and child.error.type != "Timeout"):
            self.abandon()
            if self.place.kind in {"JOIN", "RACE"}:
                self.names.adopt([self.workspace.place(child.node)])
            self.workspace.end_as(self.execution, child)
        else:
            self.go_on(passed_over(child))

    def go_on(self, child: Execution) -> None:
        self.complete(NULL)

    def complete(self, value: Value, *, broke: bool | str = False) -> None:
        failure = _failed_loop(self.workspace, self.execution).progress.failure
        self.workspace.carried.pop(self.execution.key, None)
        self.workspace.schedule(
            passed_over(self.workspace.write(replace(self.execution, status="failed", error=failure)))
        )


class Then(Skipping, structures.Then):
    def go_on(self, child: Execution) -> None:
        left, right = self.place.children
        self.enter_child(right) if child.node == left.number else self.complete(NULL)


class If(Skipping, structures.If):
    def enter(self) -> None:
        loop = _failed_loop(self.workspace, self.execution)
        is_known = not (
            self.place.condition or unknown_names(self.workspace, loop, self.execution, [self.place])
        )
        if is_known or self.execution.progress.arm is not None:
            with contextlib.suppress(BadValue):
                return super().enter()
        return self.fail(cannot_be_worked_out(self.place)) if self.place.has_wait else self.complete(NULL)


class Join(Skipping, structures.Join):
    def go_on(self, child: Execution) -> None:
        self.names.adopt([self.workspace.place(child.node)])
        structures.Join.child_ended(self, child)

    def _gather(self) -> None:
        self.complete(NULL)


class Race(Skipping, structures.Race):
    """A branch that has no wait ends at once, as its work would have at some time."""

    def go_on(self, child: Execution) -> None:
        self.abandon()
        self.names.adopt([self.workspace.place(child.node)])
        self.complete(NULL)


class Map(Skipping, structures.Map):
    def go_on(self, child: Execution) -> None:
        structures.Map.child_ended(self, child)


class Timeout(Skipping, structures.Timeout):
    def go_on(self, child: Execution) -> None:
        self.workspace.release(self.execution)
        self.complete(NULL)


class Catch(Skipping, structures.Catch):
    def enter(self) -> None:
        """If its handler has failed, and has no wait of its own, the waits of its body are still left."""
        body, handler = self.place.children
        super().enter() if handler.has_wait or any(_exits_of(handler)) else self.enter_child(body)


class Task(Skipping):
    def enter(self) -> None:
        self.enter_child(self.workspace.place(self.execution.progress.returned or 0))


BEHAVIOURS: dict[str, type[Behaviour]] = {
    "THEN": Then,
    "IF": If,
    "JOIN": Join,
    "RACE": Race,
    "MAP": Map,
    "TIMEOUT": Timeout,
    "CATCH": Catch,
    "TASK": Task,
    "LOOP": Skipping,
    "LIMIT": Skipping,
    "BLOCK": Skipping,
}
