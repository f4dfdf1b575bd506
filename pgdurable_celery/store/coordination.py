"""A coordinator's side of the store: lock a run, read its state on demand, and save an advance."""

from __future__ import annotations

import enum
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from uuid import UUID

import msgspec
import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pgdurable_celery.engine.advance import advance
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import (
    Binding,
    Changes,
    Command,
    Ending,
    Event,
    Execution,
    Facts,
    Item,
    Key,
    NameKey,
    Outcome,
    Resumed,
    Rights,
    RunProgress,
    SignalCursor,
    Situation,
    Subtree,
    TimerFired,
    Waiter,
    Woken,
)
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.plan import MAX_NODES, Plan
from pgdurable_celery.graph.values import NULL, Value, read_json
from pgdurable_celery.store import released
from pgdurable_celery.store.connections import Caller, Statements

logger = logging.getLogger(__name__)

_CACHED_RUNS = 32
_OVERTAKEN = "DF004"
_UNREADABLE = (msgspec.DecodeError, RecursionError, ArithmeticError)


class Recorded(Struct, omit_defaults=True):
    """The payload of an outcome, a resume or a wake."""

    value: Value | None = None
    error: NodeError | None = None
    child: str | None = None
    link: UUID | None = None  # the row by which the node waited for that child
    signal: str | None = None
    serial: int = 0


class Due(Struct):
    """A due row, as a coordinator takes it."""

    id: UUID
    kind: str
    node: int | None
    item: Item | None
    generation: Generation | None
    payload: str | None
    attempt: int
    retries: int
    is_opaque: bool
    sends: int = 0

    @property
    def call(self) -> AnyCall:
        call: AnyCall = codec.load_as(AnyCall, self.payload or "")  # type: ignore[arg-type]
        return call


class DueRow(Struct, omit_defaults=True):
    """A due row to write, or with no `node` the new way for one that exists. See `df._due`."""

    id: UUID
    kind: Literal["work", "timer", "signal", "child"]
    node: int | None = None
    item: Item | None = None
    generation: Generation | None = None
    stamp: str | None = None
    payload: Any = None
    signal: str | None = None
    due_at: float | None = None
    ready_at: float | None = None
    deadline: float | None = None
    is_undo: bool = False
    race: tuple[int, ...] | None = None
    wins: str | None = None  # see `released`
    queue: str | None = None
    opaque_queue: str | None = None
    pooled_at: float | None = None
    token: UUID | None = None
    worker: UUID | None = None
    pid: int | None = None

    @classmethod
    def of(cls, command: Command, row_id: UUID) -> DueRow:
        at = command.execution
        waits_for = "signal" if command.due_at is None else "timer"
        kind: Any = "work" if command.call else "child" if command.child else waits_for
        payload = command.call or command.child
        return cls(
            row_id,
            kind,
            *at.key,
            at.generation,
            at.stamp,
            payload,
            command.signal,
            command.due_at,
            command.due_at,
            command.deadline,
            command.is_undo,
            (command.race[0], *command.race[1]) if command.race else None,
        )


class _StoredFacts(Struct):
    handle: UUID
    graph: str
    input: str | None
    vars: dict[str, str] | None
    label: str | None
    attempts: int
    database: str | None
    trace: str | None


class Locked(Struct):
    now: float
    version: int
    resumes: int
    progress: RunProgress | None
    cancel_reason: str | None
    has_undo: bool
    rights: Rights | None
    facts: _StoredFacts | None
    has_pool: bool
    due: list[Due]
    #: What the failed tries so far call for. Schema versions 1 and 2 do not count them.
    remedy: Literal["NONE", "UNDO", "END"] | None = None
    fault: NodeError | None = None


class Remedy(enum.IntEnum):
    """What to do about a run that could not be advanced. Each is tried when the one before has failed."""

    NONE = 0
    #: Have PostgreSQL try each value first, and fail the node that made a bad one.
    VET = 1
    #: Fail the run, through its undo steps.
    UNDO = 2
    #: End the run without reading it.
    END = 3


class Overtaken(Exception):
    """The advance cannot stand as it was worked out, and must be done again under the run's lock."""


_plan = functools.lru_cache(_CACHED_RUNS)(Plan)
_facts: dict[str, Facts] = {}


class StoredRun:
    """The engine's `State`. What it has read or saved is kept for as long as nobody else advances."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._caller: Caller
        self._known: Facts | None = None
        self._last: Locked  # as the last advance left it
        self._asked_at = 0.0
        self._is_foreseeing = self._has_released_schema = False
        self._version = -1
        self._is_whole = False  # The cache holds every row there is.
        self._executions: dict[Key, Execution | None] = {}
        self._bindings: dict[NameKey, Binding | None] = {}

    @property
    def plan(self) -> Plan:
        assert self._known
        return self._known.plan

    def lock(self, caller: Caller, **how: Any) -> Locked | None:
        """None if the run has ended, or is locked by a cancel that has not committed."""
        self._caller = caller
        self._known, self._asked_at = self._known or _facts.get(self.id), time.monotonic()
        locked: Locked | None = caller.call(
            "_lock_run", self.id, self._known and self._known.handle, into=Locked | None, **how
        )
        self._has_released_schema = bool(locked and not locked.remedy)
        if locked and locked.version != self._version:
            self._executions, self._bindings, self._is_whole = {}, {}, locked.version == 0
        self._version = -1  # Until the advance is known to have committed.
        return locked

    def advance(
        self, locked: Locked, remedy: Remedy = Remedy.NONE, fault: NodeError | None = None
    ) -> tuple[Changes, list[UUID]]:
        """What follows from the due rows, and which of them that uses up. `fault` is what called for the remedy."""
        if remedy == Remedy.END or (remedy == Remedy.UNDO and locked.progress and locked.progress.undo_begun):
            return _end(locked, fault), [due.id for due in locked.due]
        events: list[Event] = []
        consumed: list[UUID] = []
        for due in locked.due:
            if due.kind != "work":
                recorded = _read_payload(due)
                events.append(_event(due, recorded))
                consumed += filter(None, (due.id, recorded.link))
        situation = self._situation(locked)
        if remedy:
            situation = replace(situation, is_careful=True, fault=fault if remedy == Remedy.UNDO else None)
        return advance(situation, self, events), consumed

    def foresee(self, caller: Caller, outcome: Outcome) -> tuple[Locked, Changes]:
        """What follows from one outcome if nothing else has happened, worked out with no lock.

        Raises `Overtaken` if it needs the lock: to take a signal, or to touch other work or runs.
        """
        # Counted from before the database was asked, this clock is never behind: no timer is set early.
        now = self._last.now - self._asked_at + (asked_at := time.monotonic())
        locked = self._last = replace(self._last, now=now, has_pool=False)
        self._caller, self._asked_at, self._is_foreseeing = caller, asked_at, True
        try:
            changes = advance(self._situation(locked), self, [outcome])
        finally:
            self._is_foreseeing = False
        if changes.abandoned or any(command.child for command in changes.commands):
            raise Overtaken
        return locked, changes

    def _situation(self, locked: Locked) -> Situation:
        return Situation(
            self._read_facts(locked.facts),
            locked.now,
            locked.resumes,
            locked.progress or RunProgress(),
            locked.cancel_reason,
            locked.has_undo,
            locked.rights,
        )

    def save(
        self, changes: Changes, consumed: Sequence[UUID], rows: Sequence[DueRow], **how: Statements
    ) -> bool:
        """Returns whether some other run has become due."""
        ids = "{" + ",".join(map(str, consumed)) + "}"
        resent = {row.id: row for row in rows if row.node is None}
        children = {row.id: row.payload for row in rows if row.kind == "child"}
        rare = (each or None for each in (changes.abandoned, resent, children))
        new = [row for row in rows if row.node]
        try:
            return bool(self._caller.call("_save", self.id, ids, *rare, *self.writes(changes, new), **how))
        except psycopg.Error as error:
            if error.sqlstate == _OVERTAKEN:
                raise Overtaken from None
            raise

    def writes(self, changes: Changes, rows: Sequence[DueRow]) -> tuple[object, ...]:
        """The last arguments of `df._save`."""
        for row in rows if self._has_released_schema else ():
            if row.kind == "work" and row.node:
                row.wins = released.nodes_beaten_by(self.plan[row.node])
        written = (list(changes.executions.values()), list(changes.bindings.values()))
        return (
            changes.progress,
            *(each or None for each in (changes.cleared, changes.pruned, *written, rows)),
            changes.ending,
        )

    def committed(self, locked: Locked, changes: Changes) -> None:
        self._version = locked.version + 1
        progress = changes.progress or locked.progress
        self._last = replace(locked, version=self._version, progress=progress, facts=None, due=[])
        self._executions |= changes.executions
        self._bindings |= changes.bindings
        if changes.ending:
            _facts.pop(self.id, None)
        for loop, metrics in changes.iterations:
            level = logging.WARNING if metrics.consecutive_failures else logging.INFO
            error = metrics.recent_outcomes[-1].error
            logger.log(
                level,
                "Run %s loop %s: %s%s",
                self.id,
                loop,
                metrics,
                f" Last error: {error!r}" if error else "",
            )

    def _read_facts(self, stored: _StoredFacts | None) -> Facts:
        if stored:
            given = codec.load_as(Value, stored.input) if stored.input else NULL
            self._known = _facts[self.id] = Facts(
                self.id,
                stored.handle,
                _plan(stored.graph),
                given,
                stored.attempts,
                stored.vars or {},
                stored.label,
                stored.database,
                stored.trace,
            )
            for oldest in list(_facts)[:-_CACHED_RUNS]:
                _facts.pop(oldest, None)
        assert self._known
        return self._known

    def executions(self, keys: Sequence[Key]) -> list[Execution | None]:
        return self._fetch("_read_executions", keys, self._executions, Execution)

    def bindings(self, keys: Sequence[NameKey]) -> list[Binding | None]:
        return self._fetch("_read_bindings", keys, self._bindings, Binding)

    def _fetch(self, function: str, keys: Sequence[Any], cache: dict[Any, Any], kind: Any) -> list[Any]:
        if not self._is_whole and (missing := [key for key in keys if key not in cache]):
            wanted = [dict(zip(("node", "item", "name"), key, strict=False)) for key in missing]
            found = self._caller.call(function, self.id, wanted, into=list[kind])
            cache |= dict.fromkeys(missing) | {each.key: each for each in found}
        return list(map(cache.get, keys))

    def executions_of(self, nodes: Sequence[int]) -> list[Execution]:
        found: list[Execution] = self._caller.call("_read_nodes", self.id, nodes, into=list[Execution])
        self._executions |= {each.key: each for each in found}
        return found

    def waiters(self, signal: str) -> list[Waiter]:
        found: list[Waiter] = self._caller.call("_read_waiters", self.id, signal, into=list[Waiter])
        return found

    def oldest_signals(self, cursors: Mapping[str, SignalCursor]) -> dict[str, int]:
        oldest: dict[str, int] = self._caller.call("_read_oldest_signals", self.id, cursors)
        return oldest

    def take_signal(self, name: str, serial: int) -> Value | BadValue:
        if self._is_foreseeing:
            raise Overtaken
        try:
            value: Value = self._caller.call("_take_signal", self.id, name, serial, into=Value)
            read_json(codec.dumps(value.data))
        except (BadValue, *_UNREADABLE) as error:
            return BadValue(f"the data of the signal {name!r} cannot be used: {error}")
        return value

    def vet(self, data: object) -> None:
        if data is None:
            return
        read_json(text := codec.dumps(data))
        try:
            self._caller.try_out(text)
        except Exception as error:
            diag: Any = getattr(error, "diag", None)  # The test harness may be on psycopg2.
            if not (diag and (diag.sqlstate or "").startswith(("22", "54"))):
                raise
            cause = ": ".join(filter(None, (diag.message_primary, diag.message_detail)))
            raise BadValue(f"a value cannot be stored: {cause}") from None


def _end(locked: Locked, fault: NodeError | None) -> Changes:
    """Whatever steps the run has to undo are left as they are, which `undo_failed` says."""
    ending = (locked.progress and locked.progress.undo_begun) or Ending(
        "failed" if locked.cancel_reason is None else "cancelled", error=fault
    )
    ending = replace(ending, undo_failed=locked.has_undo and locked.version > 0)
    return Changes(abandoned=[Subtree(1, MAX_NODES, ())], ending=ending)


def _read_payload(due: Due) -> Recorded:
    try:
        return codec.load_as(Recorded, due.payload or "{}")
    except _UNREADABLE as error:
        if due.kind != "outcome":
            raise
        return Recorded(error=NodeError("BadValue", f"the result cannot be read: {error}"))


def _event(due: Due, recorded: Recorded) -> Event:
    error = recorded.error
    if due.kind == "resume":
        if recorded.value and error and error.node:
            return Resumed(((int(error.node, 16), error.item), recorded.value))
        return Resumed()
    if due.node is None or due.item is None or due.generation is None:
        return Woken(recorded.signal, recorded.serial)
    if due.kind == "timer":
        return TimerFired((due.node, due.item), due.generation)
    if error and recorded.child:
        error = replace(
            error, node=None, item=(), message=f"child run {recorded.child} did not complete: {error.message}"
        )
    return Outcome((due.node, due.item), due.generation, recorded.value, error)
