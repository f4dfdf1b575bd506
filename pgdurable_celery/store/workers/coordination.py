"""A run in the store, as the engine sees it: lock it, read its state on demand, and save an advance."""

from __future__ import annotations

import enum
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import UUID, uuid4

import psycopg
from msgspec.structs import replace

from pgdurable_celery.engine.advance import advance, follow, whole_call
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.state import (
    RUNS_PERMITS,
    Binding,
    Changes,
    Command,
    Ending,
    Event,
    Execution,
    Facts,
    Key,
    Limits,
    NameKey,
    Outcome,
    RunProgress,
    SignalCursor,
    Situation,
    Subtree,
    Upgrade,
    Waiter,
    Woken,
)
from pgdurable_celery.engine.upgrades.upgrade import upgrade
from pgdurable_celery.errors import BadValue, GraphError, NodeError, Refused
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.checks import check_once
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.graph.plan import MAX_NODES, Place, Plan
from pgdurable_celery.graph.values import Input, Value, read_json
from pgdurable_celery.store.database.connections import Caller, Statements
from pgdurable_celery.store.workers import cache, functions
from pgdurable_celery.store.workers.due import UNREADABLE, Asked, DueRow, Locked, events_of
from pgdurable_celery.store.workers.functions import FunctionCall
from pgdurable_celery.store.workers.returned import row_of
from pgdurable_celery.store.workers.work import Slot, Work

logger = logging.getLogger(__name__)

_MAX_CALL_BYTES = 64 * 1024
_OVERTAKEN = "DF004"


class Remedy(enum.IntEnum):
    """What to do about a run that could not be advanced. Each is tried when the one before has failed."""

    NONE = 0
    #: Have PostgreSQL try each value first, and fail the node that made a bad one. Refuse an upgrade or a fork.
    VET = 1
    #: Fail the run, through its undo steps.
    UNDO = 2
    #: End the run without reading it.
    END = 3


class Overtaken(Exception):
    """An outcome has come in a part of the run that the advance abandons, so that must be done again."""


@functools.lru_cache(16)
def plan_of(envelope: str) -> Plan:
    """A cached plan, for a graph that many runs are being moved to."""
    return Plan(envelope)


class StoredRun:
    """The engine's `State`. What it has read or saved is kept for as long as nobody else advances."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._caller: Caller
        self._known: Facts | None = None
        self._last: Locked  # as it was last read or saved
        self._asked_at = 0.0
        self._version = -1
        self._is_whole = False  # The cache holds every row there is.
        self._executions: dict[Key, Execution | None] = {}
        self._bindings: dict[NameKey, Binding | None] = {}
        #: The steps that this slot has passed on from since it read the run. An advance replays them from the step log.
        self._followed = Changes()
        self._unsaved: dict[int, Plan] = {}
        #: Why its input is not valid.
        self._refusal: NodeError | None = None
        #: The run has been read since the slot took the claim that it has been passing on.
        self.is_current = False

    @property
    def plan(self) -> Plan:
        return self._read_facts().plan

    def place(self, node: int) -> Place:
        plan = self.plan if node <= MAX_NODES else self.returned_plan(node)
        assert plan
        return plan[node]

    def returned_plan(self, node: int) -> Plan | None:
        plan: Plan | None = self._unsaved.get(node) or cache.recall(self._key_of(node))[0]
        if not plan and (row := self._caller.call(functions.read_returned(self.id, node))):
            self._keep_plan(plan := row.plan(self.place))
        return plan

    def returned_with_undo(self) -> list[int]:
        return self._caller.call(functions.read_returned_with_undo(self.id))

    def _key_of(self, node: int) -> str:
        """The cache key of a returned graph. It stays good, since a committed number is never given to another node."""
        facts = self._read_facts()
        return f"{facts.edition or facts.handle}:{node}"

    def _keep_plan(self, plan: Plan) -> None:
        for place in plan.places:
            cache.remember(self._key_of(place.number), plan, len(plan.envelope) // len(plan.places) + 200)

    def lock(self, caller: Caller, slot: Slot, *, is_thorough: bool, **how: Statements) -> Locked | None:
        """Lock the run, or return None if it cannot be advanced now. See `df._lock`."""
        lock = functions.lock(self.id, self._edition(), slot.namespace, slot.level, is_thorough)
        locked = self._read(caller, lock, **how)
        self._version = -1  # Until the advance is known to have committed.
        return locked

    def take_up(self, caller: Caller) -> bool:
        """Read a run in which this slot has a claim, with no lock. False if that cannot be done."""
        self._caller = caller
        while not self.is_current:
            if not (read := self._read(caller, functions.read_run(self.id, self._edition()))):
                return False
            # An upgrade between this read and that of the graph would have the new graph cached under the old one's digest.
            plan = cache.recall(stored.key)[0] if (stored := read.facts) else None
            if stored and not plan:
                stored.graph = stored.graph or caller.call(functions.read_graph(self.id))
                self.is_current = self._is_still(stored.edition or stored.handle)
            if self.is_current:
                self._read_facts(plan)
        return True

    def _is_still(self, edition: UUID | None) -> bool:
        """Whether what has been read without a lock is all of this edition."""
        read = self._caller.call(functions.read_run(self.id, edition))
        return read is not None and read.facts is None

    def check_input(self, workflows: Mapping[str, Definition], worker: UUID) -> bool:
        """Apply its workflow's type to the input of a locked run, if its start could not. False if another worker is to."""
        self._refusal, locked = None, self._last
        if locked.cancel_reason is not None or not (given := self._read_facts().unchecked):
            return True
        assert given.unchecked
        name, version = given.unchecked.workflow, given.unchecked.version
        known = workflows.get(name)
        is_same = known and known.settings.get("check", {}).get("version") == version
        if not is_same and self._caller.call(functions.leave_check(self.id, name, version, worker)):
            return False
        try:
            accepted, flow = known.check(given) if known else (replace(given, unchecked=None), {})
        except BadValue as error:
            self._refusal = NodeError("BadValue", storable_text(str(error)), is_fatal=True)
            return True
        self._caller.call(functions.accept_input(self.id, accepted, flow, edition := uuid4()))
        value = Value(accepted.data, accepted.shape)
        self._known = replace(self._read_facts(), input=value, edition=edition, unchecked=None)
        return True

    def _edition(self) -> UUID | None:
        """The edition of the facts that this process has cached, so that they need not be sent again."""
        self._known = self._known or cache.recall(self.id)[0]
        return (self._known.edition or self._known.handle) if self._known else None

    def _read(self, caller: Caller, call: FunctionCall[Locked | None], **how: Statements) -> Locked | None:
        self._caller, self._followed, self._asked_at = caller, Changes(), time.monotonic()
        locked = caller.call(call, **how)
        self.is_current = locked is not None
        if locked:
            if locked.version != self._version:
                self._executions, self._bindings, self._is_whole = {}, {}, locked.version == 0
            self._last, self._version = locked, locked.version
        return locked

    def advance(
        self, remedy: Remedy = Remedy.NONE, fault: NodeError | None = None, skipped: float = 0
    ) -> tuple[Changes, list[UUID]]:
        """What follows from the locked run's due rows, and which those are. `fault` is what called for the remedy."""
        locked = self._last
        if remedy == Remedy.END or (remedy == Remedy.UNDO and locked.progress and locked.progress.undo_begun):
            return _end(locked, fault), [due.id for due in locked.due]
        events, consumed = events_of(locked.due)
        situation = self._situation(locked.now + skipped)
        situation = replace(situation, started_at=situation.started_at and situation.started_at + skipped)
        if remedy:
            situation = replace(
                situation, is_careful=True, fault=fault if remedy == Remedy.UNDO else self._refusal
            )
        # One suspicious try is no reason to refuse a move: a long lock looks the same.
        against = (fault if remedy else None) or self._refusal
        moved = self._move(locked.upgrade, situation, events, against) if locked.upgrade else None
        return moved or advance(situation, self, events), consumed

    def _move(
        self, asked: Asked, situation: Situation, events: list[Event], fault: NodeError | None
    ) -> Changes | None:
        """Make the move that has been asked for. Returns None if an upgrade is refused, and the run then goes on as it was."""
        busy = frozenset((row.node, row.item) for row in asked.rows if row.is_busy)
        try:
            if fault:
                raise Refused(f"the move failed: {fault}")
            if asked.graph != self.plan.envelope:
                check_once(plan_of(asked.graph))
            wanted = Upgrade(
                plan_of(asked.graph),
                asked.edition,
                busy,
                asked.forked_at,
                asked.cut,
                asked.has_undone,
                asked.original,
            )
            return upgrade(situation, self, events, wanted)
        except (Refused, GraphError) as refusal:
            logger.warning("Run %s cannot be moved: %s", self.id, refusal)
            if asked.forked_at is None:
                self._caller.call(functions.refuse_upgrade(self.id, str(refusal)))
                return None
            status: Any = "failed" if situation.cancel_reason is None else "cancelled"
            return Changes(ending=Ending(status, error=NodeError("Refused", str(refusal))))

    def follow(self, caller: Caller, event: Outcome | Woken) -> tuple[Command, float] | None:
        """The work that a slot may go straight on to, and the time as of which it is entered."""
        self._caller, now = caller, self._last.now
        if isinstance(event, Outcome):
            # This clock counts from before the database was asked. So it is never behind, and no timer is set early.
            # It has 15 digits, which PostgreSQL prints whole under any setting.
            now = round(now + time.monotonic() - self._asked_at, 5)
        if not (changes := follow(self._situation(now), self, event)):
            return None
        self._followed.executions |= changes.executions
        self._followed.bindings |= changes.bindings
        return changes.commands[0], now

    def unfollow(self) -> None:
        self._followed, self._unsaved = Changes(), {}

    def whole_call(self, work: Work) -> AnyCall | None:
        """The whole call of some abridged work, or None if its node has been abandoned since the work was read."""
        if not self.is_edition_of(work.call):
            return None
        key = (int(work.call.node, 16), work.call.item)
        call = whole_call(self._situation(self._last.now), self, key, work.generation)
        return call if self._is_still(self._edition()) else None

    def is_edition_of(self, call: AnyCall) -> bool:
        return call.edition == self._read_facts().edition

    def fill_in(self, command: Command, changes: Changes) -> AnyCall | None:
        """Like `whole_call`, for a command of an advance that has not been saved."""
        if changes.moved is not None:
            return None
        self._followed, at = changes, command.execution
        self._unsaved = {place.number: each.plan for each in changes.returned for place in each.plan.places}
        try:
            return whole_call(self._situation(self._last.now), self, at.key, at.generation)
        finally:
            self.unfollow()

    def _situation(self, now: float) -> Situation:
        locked = self._last
        return Situation(
            self._read_facts(),
            now,
            locked.resumes,
            locked.progress or RunProgress(),
            locked.cancel_reason,
            locked.has_undo,
            locked.rights,
            locked.is_paused,
            fault=self._refusal,
            max_call_bytes=_MAX_CALL_BYTES,
            started_at=start.at if (start := locked.start) else None,
            has_shared_steps=locked.has_shared_steps,
            has_children=locked.has_children,
            takes_costs=locked.schema >= 4,
        )

    def save(
        self, changes: Changes, consumed: Sequence[UUID], rows: Sequence[DueRow], queue: str | None = None
    ) -> bool:
        """Save an advance, and return whether some other run has become due. See `df._save`."""
        if changes.moved is not None:
            rows, queue = self._save_move(changes, consumed, rows), None
        children = {row.id: row.payload for row in rows if row.kind == "child"}
        # Keep only the last range of each loop, since it covers the earlier ones.
        pruned = {(each.first, each.item, each.since): each for each in changes.pruned}
        save = functions.save(
            self.id,
            consumed="{" + ",".join(map(str, consumed)) + "}",
            abandoned=changes.abandoned or None,
            children=children or None,
            progress=changes.progress,
            cleared=changes.cleared or None,
            pruned=list(pruned.values()) or None,
            executions=list(changes.executions.values()) or None,
            bindings=list(changes.bindings.values()) or None,
            due=rows or None,
            end=changes.ending,
            queue=queue,
        )
        if changes.returned:
            self._caller.call(functions.mount(self.id, [row_of(each) for each in changes.returned]))
        try:
            has_woken = bool(self._caller.call(save))
        except psycopg.Error as error:
            if error.sqlstate == _OVERTAKEN:
                raise Overtaken from None
            raise
        if changes.waited and self._last.schema >= 4:
            self._caller.call(functions.log_waits(self.id, changes.waited))
        if changes.emitted:
            self._caller.call(functions.post(self.id, changes.emitted))
        return has_woken

    def _save_move(self, changes: Changes, consumed: Sequence[UUID], rows: Sequence[DueRow]) -> list[DueRow]:
        """Wipe what the run has stored, but for the due rows that go on. Returns those that are new."""
        assert self._last.upgrade
        before = {
            (row.kind, (row.node, row.item)): row for row in self._last.upgrade.rows if row.id not in consumed
        }
        kept, new = [], []
        for command, row in zip(changes.commands, rows, strict=True):
            old = before.get((row.kind, command.carried_from)) if command.carried_from else None
            # Work that has not begun gives up its permits in the limits that it no longer has.
            has_same_limits = old and (old.limits or Limits()).needs == (row.limits or Limits()).needs
            if old and (old.is_busy or row.kind != "work" or has_same_limits):
                kept.append(replace(row, id=old.id))
            elif not (command.carried_from and row.kind == "limit"):
                new.append(row)
        self._caller.call(functions.move(self.id, changes.moved, kept))
        return new

    def committed(self, changes: Changes) -> None:
        if self._last.upgrade:  # All that is known of it is read again.
            self.is_current, self._last.upgrade = False, None
            return
        self._version = self._last.version + 1
        progress = changes.progress or self._last.progress
        self._last = replace(self._last, version=self._version, progress=progress, due=[])
        self._executions |= changes.executions
        self._bindings |= changes.bindings
        for each in changes.returned:
            self._keep_plan(each.plan)
        if changes.ending:
            cache.forget(self.id)
        for loop, metrics in changes.iterations:
            level = logging.WARNING if metrics.consecutive_failures else logging.INFO
            error = metrics.recent_outcomes[-1].error
            last_error = f" Last error: {error!r}" if error else ""
            logger.log(level, "Run %s loop %s: %s%s", self.id, loop, metrics, last_error)

    def _read_facts(self, plan: Plan | None = None) -> Facts:
        if stored := self._last.facts:
            if not (plan := plan or cache.recall(stored.key)[0]):
                graph = stored.graph or self._caller.call(functions.read_graph(self.id))
                assert graph
                cache.remember(stored.key, plan := Plan(graph), len(graph))
            if stored.needs_check and not self._last.version:
                check_once(plan)
            given = codec.load_as(Input, stored.input) if stored.input else Input(None)
            self._known = Facts(
                self.id,
                stored.handle,
                plan,
                Value(given.data, given.shape),
                stored.attempts,
                stored.vars or {},
                stored.label,
                stored.database,
                stored.trace,
                given.context,
                given.is_limited,
                stored.edition,
                given.depth,
                stored.tenant,
                stored.search_path,
                given if given.unchecked else None,
                stored.retries_children,
            )
            cache.remember(self.id, self._known, len(plan.envelope) + len(stored.input or "") + 1000)
            self._last.facts = None
        assert self._known
        return self._known

    def executions(self, keys: Sequence[Key]) -> list[Execution | None]:
        return self._fetch(functions.read_executions, keys, self._followed.executions, self._executions)

    def bindings(self, keys: Sequence[NameKey]) -> list[Binding | None]:
        return self._fetch(functions.read_bindings, keys, self._followed.bindings, self._bindings)

    def all_bindings(self) -> list[Binding]:
        return self._caller.call(functions.read_all_bindings(self.id))

    def _fetch(
        self,
        read: Callable[..., FunctionCall[list[Any]]],
        keys: Sequence[Any],
        followed: dict[Any, Any],
        known: dict[Any, Any],
    ) -> list[Any]:
        missing = [] if self._is_whole else [key for key in keys if key not in known and key not in followed]
        if missing:
            wanted = [dict(zip(("node", "item", "name"), key, strict=False)) for key in missing]
            found = self._caller.call(read(self.id, wanted))
            known |= dict.fromkeys(missing) | {each.key: each for each in found}
        return [followed.get(key) or known.get(key) for key in keys]

    def executions_of(self, nodes: Sequence[int] | None) -> list[Execution]:
        if nodes is None:
            found = self._caller.call(functions.read_all_executions(self.id))
        else:
            found = self._caller.call(functions.read_nodes(self.id, nodes))
        self._executions |= {each.key: each for each in found}
        return found

    def waiters(self, signal: str) -> list[Waiter]:
        return self._caller.call(functions.read_waiters(self.id, signal))

    def oldest_signals(self, cursors: Mapping[str, SignalCursor]) -> dict[str, int]:
        return self._caller.call(functions.read_oldest_signals(self.id, cursors))

    def take_signal(self, name: str, serial: int) -> Value | BadValue:
        try:
            value = self._caller.call(functions.take_signal(self.id, name, serial))
            read_json(codec.dumps(value.data))
        except (BadValue, *UNREADABLE) as error:
            return BadValue(f"the data of the signal {name!r} cannot be used: {error}")
        return value

    def share_steps(self, original: str, steps: Sequence[str]) -> None:
        self._caller.call(functions.share_steps(self.id, original, steps))

    def leave_shared_steps(self) -> list[str]:
        return self._caller.call(functions.leave_shared_steps(self.id, has_completed=False))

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
    """End a run without reading its state. Its undo steps do not run, and `undo_failed` says so."""
    ending = (locked.progress and locked.progress.undo_begun) or Ending(
        "failed" if locked.cancel_reason is None else "cancelled", error=fault
    )
    has_begun = locked.version > 0 or any(due.kind in {"outcome", "passed"} for due in locked.due)
    ending = replace(ending, undo_failed=locked.has_undo and has_begun)
    return Changes(abandoned=[Subtree(RUNS_PERMITS, MAX_NODES, ())], ending=ending)
