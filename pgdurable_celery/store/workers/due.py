"""The rows that an advance reads and writes, and the events that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import (
    Begun,
    Command,
    Entry,
    Event,
    Item,
    Limits,
    Outcome,
    Resumed,
    Rights,
    RunProgress,
    TimerFired,
    Woken,
)
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.workers.work import Line

UNREADABLE = (msgspec.DecodeError, RecursionError, ArithmeticError)


class Recorded(Struct, omit_defaults=True):
    """The payload of an outcome, a resume or a wake."""

    value: Value | None = None
    error: NodeError | None = None
    child: str | None = None
    link: UUID | None = None  # the row by which the node waited for that child
    signal: str | None = None
    serial: int = 0
    is_fleeting: bool = False
    is_resumed: bool = False
    carries: bool = False


class _Step(Struct):
    """A row of the step log that no advance has folded in. Node 0 is the start of the run."""

    node: int
    at: float
    generation: Generation = ()
    passed_at: str | None = None
    value: str | None = None
    error: NodeError | None = None


class Due(Struct):
    """A due row, as an advance takes it."""

    id: UUID
    kind: str
    node: int | None
    item: Item | None
    generation: Generation | None
    payload: str | None
    at: float = 0
    line: Line = "advance"
    sends: int = 0
    steps: list[_Step] | None = None


class DueRow(Struct, omit_defaults=True):
    """A due row to write. See `df._due`."""

    id: UUID
    kind: Literal["work", "timer", "signal", "child", "limit", "entry"]
    node: int
    item: Item
    generation: Generation
    stamp: str
    ready_at: float
    due_at: float | None = None
    payload: Any = None
    signal: str | None = None
    deadline: float | None = None
    is_undo: bool = False
    race: tuple[int, ...] | None = None
    queue: str = ""
    line: Line = "advance"
    priority: int = 0
    limits: Limits | None = None

    @classmethod
    def of(cls, command: Command, row_id: UUID, ready_at: float, skipped: float = 0) -> DueRow:
        at, due_at = command.execution, command.due_at and command.due_at - skipped
        entry = {"is_resumed": at.progress.is_resumed} if command.is_put_off else None
        return cls(
            *(row_id, _kind_of(command), *at.key, at.generation, at.stamp),
            ready_at=due_at or ready_at,
            due_at=due_at,
            payload=entry or command.call or command.child,
            signal=command.signal,
            deadline=command.deadline and command.deadline - skipped,
            is_undo=command.is_undo,
            limits=command.limits,
            race=(command.race[0], *command.race[1]) if command.race else None,
        )


def _kind_of(command: Command) -> Any:
    if command.call:
        return "work"
    if command.child:
        return "child"
    if command.is_put_off:
        return "entry"
    if command.limits:
        return "limit"
    return "signal" if command.due_at is None else "timer"


class StoredFacts(Struct):
    handle: UUID
    graph: str | None
    input: str | None
    vars: dict[str, str] | None
    label: str | None
    attempts: int
    database: str | None
    trace: str | None
    edition: UUID | None = None
    digest: str | None = None  # of a graph that is stored apart
    tenant: str | None = None
    search_path: str | None = None
    retries_children: bool = False
    #: Its graph may have come from SQL, which checks only the shape.
    needs_check: bool = False

    @property
    def key(self) -> str:
        """What its plan is cached under."""
        return self.digest or self.graph or ""


class Kept(Struct):
    """A due row that a move may keep."""

    id: UUID
    kind: str
    node: int
    item: Item
    is_busy: bool
    limits: Limits | None


class Asked(Struct):
    """See `df._runs.upgrade`."""

    graph: str
    edition: UUID
    rows: list[Kept] = []
    forked_at: int | None = None
    cut: str | None = None
    has_undone: bool = False
    original: str | None = None


class Locked(Struct):
    now: float
    version: int
    resumes: int
    progress: RunProgress | None
    cancel_reason: str | None
    has_undo: bool
    rights: Rights | None
    facts: StoredFacts | None
    due: list[Due]
    #: What the failed tries so far call for.
    remedy: Literal["NONE", "VET", "UNDO", "END"]
    fault: NodeError | None = None
    is_paused: bool = False
    upgrade: Asked | None = None
    has_shared_steps: bool = False
    has_children: bool = False
    schema: int = 3

    @property
    def start(self) -> Due | None:
        """The row that starts the run, if that is among those taken."""
        return next((due for due in self.due if due.kind == "wake" and due.line != "advance"), None)


def events_of(rows: Sequence[Due]) -> tuple[list[Event], list[UUID]]:
    """The rows' events in the order of time, and the ids of the rows that those use up."""
    events: list[tuple[float, Event]] = []
    consumed = [due.id for due in rows]
    for due in rows:
        events += [(step.at, _event_of_step(step, due.item or ())) for step in reversed(due.steps or ())]
        if due.payload or due.kind not in {"outcome", "passed"}:
            recorded = _read_payload(due)
            events.append((due.at, _event(due, recorded)))
            consumed += [recorded.link] if recorded.link else []
    return [event for _, event in sorted(events, key=lambda timed: timed[0])], consumed


def _read_payload(due: Due) -> Recorded:
    try:
        return codec.load_as(Recorded, due.payload or "{}")
    except UNREADABLE as error:
        if due.kind != "outcome":
            raise
        return Recorded(error=_unreadable(error))


def _unreadable(error: Exception) -> NodeError:
    return NodeError("BadValue", f"the result cannot be read: {error}")


def _event_of_step(step: _Step, item: Item) -> Event:
    if not step.node:
        return Begun(step.at)
    try:
        value, error = codec.load_as(Value, step.value) if step.value else None, step.error
    except UNREADABLE as cause:
        value, error = None, _unreadable(cause)
    return Outcome((step.node, item), step.generation, value, error, float(step.passed_at or 0) or None)


def _event(due: Due, recorded: Recorded) -> Event:
    error = recorded.error
    if due.kind == "resume":
        if recorded.value and error and error.node:
            return Resumed(((int(error.node, 16), error.item), recorded.value), recorded.carries)
        return Resumed(carries=recorded.carries)
    if due.node is None or due.item is None or due.generation is None:
        return Woken(recorded.signal, recorded.serial, recorded.is_fleeting)
    if due.kind == "entry":
        return Entry(due.node, due.item, due.generation, recorded.is_resumed)
    if due.kind == "timer":
        return TimerFired((due.node, due.item), due.generation)
    if error and recorded.child:
        error = replace(
            error, node=None, item=(), message=f"child run {recorded.child} did not complete: {error.message}"
        )
    return Outcome((due.node, due.item), due.generation, recorded.value, error)
