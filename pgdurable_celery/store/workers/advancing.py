"""One advance of a run, in one transaction, and what is tried when that fails."""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

import psycopg
from msgspec.structs import replace

from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.engine.state import Changes, Command, Woken
from pgdurable_celery.errors import DatabaseUnavailable, GraphError, NodeError, SchemaError
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.encoding import ascii_text
from pgdurable_celery.store.database.connections import (
    COMMIT,
    NOTIFY,
    Database,
    Session,
    Statements,
    is_outage,
)
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.coordination import Overtaken, Remedy, StoredRun
from pgdurable_celery.store.workers.due import DueRow, Locked
from pgdurable_celery.store.workers.work import Slot, Taken, Work

logger = logging.getLogger(__name__)

#: The longest that a relay waits between two looks, when no notification comes.
POLL = 0.5
#: An event that is taken this often may be killing the process that takes it.
_SUSPICIOUS_SENDS = 3
#: See `df._graphs`.
_ANY_QUEUE = "*"
#: The number is that of `df._advance_locks`, which the previous schema lacks.
_RESERVE = "SELECT to_json(pg_try_advisory_xact_lock(1885823093, hashtext($1)))"
_DIED = NodeError("WorkerLost", "the process or connection that advances this run keeps dying", is_fatal=True)


class Filing(NamedTuple):
    """Where some work waits for a slot."""

    task_id: UUID
    #: Empty if no slot serves its queue, so that any may send it there.
    queue: str = ""
    priority: int = 0
    #: It waits its turn even with no queue, since the slot that takes it may run it.
    is_in_order: bool = False


def next_row(command: Command, filing: Filing) -> dict[str, object]:
    """The columns that turn a claimed row into the work that it passes on to."""
    at = command.execution
    return {
        "task_id": filing.task_id,
        "queue": filing.queue,
        "priority": filing.priority,
        "line": "under way",
        "node": at.node,
        "generation": at.generation,
        "stamp": at.stamp,
        "payload": command.call,
        "attempt": 1,
        "retries": 0,
        "deaths": 0,
        "limits": command.limits,
    }


def reserve(session: Session, run_id: str, before: Statements) -> bool:
    """Take the lock of a run's advances, which comes before any due row's, unless another advance has it."""
    return bool(session.query(_RESERVE, run_id, before=before))


@dataclass
class AdvanceTransaction:
    """One advance of a run. It is safe at any time and any number of times, since it acts only on the run's due rows."""

    database: Database
    run: StoredRun
    slot: Slot
    file: Callable[[AnyCall], Filing]
    workflows: Mapping[str, Definition]
    #: The slot takes what it is to do next, in the same commit.
    takes: bool = False
    #: It may begin a new run's first work with nothing saved.
    may_pass: bool = False
    #: How many seconds the engine's clock is ahead of the database's, as after a test has skipped some.
    skipped: float = 0

    def make(self) -> Taken | None:
        run, slot = self.run, self.slot
        remedy, fault, is_counted, is_thorough = Remedy.NONE, None, False, False
        while True:
            try:
                with self.database.session() as session:
                    locked = run.lock(session, slot, is_thorough=is_thorough, before=session.begin())
                    if not (locked and locked.due):
                        return self._commit(session)
                    if not is_counted and any(due.sends >= _SUSPICIOUS_SENDS for due in locked.due):
                        is_counted = True  # Count it before trying, since a process that is killed cannot.
                        session.call(functions.stall(run.id, _DIED, backs_off=False), after=COMMIT)
                        continue
                    remedy = max(remedy, Remedy[locked.remedy])
                    if remedy < Remedy.UNDO and not run.check_input(self.workflows, slot.worker):
                        return self._commit(session)
                    begun = None if remedy else self._begin(session, locked)
                    return begun or self._save(session, locked, remedy, fault or locked.fault)
            except Overtaken:
                is_thorough = True
            except Exception as error:
                if isinstance(error, psycopg.Error) and is_outage(error):
                    self._hold_up(error)
                    if isinstance(error, psycopg.errors.LockNotAvailable):
                        return Taken() if self.takes else None
                if is_outage(error):
                    raise
                self._give_back()
                fault = fault or _fault_of(error)
                if _is_passing(error) or remedy == Remedy.END:
                    logger.warning("Run %s could not be advanced, and backs off: %s", run.id, error)
                    self.database.call(functions.stall(run.id, fault, backs_off=True))
                    return None
                remedy = _next_remedy(run.id, remedy, error)

    def make_within(self, session: Session) -> Taken | None:
        """Make it in a transaction that has `reserve`d the run and recorded a verdict, and commit both.

        Raises `Overtaken` or an error of the database's, after which the verdict must be recorded by itself.
        """
        locked = self.run.lock(session, self.slot, is_thorough=False)
        if not (locked and locked.due):
            return self._commit(session)
        if (
            locked.remedy != "NONE"
            or locked.fault
            or any(due.sends >= _SUSPICIOUS_SENDS for due in locked.due)
        ):
            session.execute(*COMMIT)
            return Taken(run=self.run.id)
        try:
            return self._save(session, locked, Remedy.NONE, None)
        except (psycopg.Error, DatabaseUnavailable):
            raise
        except Exception as error:  # `make` will meet it again, and knows how to deal with it.
            raise Overtaken from error

    def _hold_up(self, error: psycopg.Error) -> None:
        """The process and its connection are alive, so this try must not be counted as a death."""
        logger.debug("Run %s is held up: %s", self.run.id, error)
        is_lock = isinstance(error, psycopg.errors.LockNotAvailable)
        cause = replace(_fault_of(error), message="it waits for a lock") if is_lock else _fault_of(error)
        with contextlib.suppress(SchemaError, psycopg.Error):  # Its events come round again by themselves.
            self.database.call(functions.hold_up(self.run.id, cause))
        if is_lock:
            self._give_back()

    def _give_back(self) -> None:
        """Release any claim that this advance asked for, since an error can come after the commit that granted it."""
        if self.takes:
            self.database.call(functions.release(self.slot.token))

    def _begin(self, session: Session, locked: Locked) -> Taken | None:
        start, *others = locked.due
        is_untouched = not (others or locked.version or locked.upgrade)
        # An unsorted start has not had its turn.
        if not (self.may_pass and is_untouched and start.line in {"new", "under way"}):
            return None
        if not (followed := self.run.follow(session, Woken())):
            return None
        command, at = followed
        assert command.call
        filing = self.file(command.call)
        if filing.priority or filing.queue not in self.slot.queues:
            self.run.unfollow()
            return None
        begin = functions.begin(start.id, next_row(command, filing), at, self.slot)
        if not session.call(begin, after=COMMIT):
            self.may_pass = False
            raise Overtaken
        claimed = Work(start.id, filing.task_id, command.call, command.execution.generation)
        return Taken(claimed, line=start.line, has_passed=True)

    def _save(
        self, session: Session, locked: Locked, remedy: Remedy, fault: NodeError | None
    ) -> Taken | None:
        changes, consumed = self.run.advance(remedy, fault, self.skipped)
        rows, queue = self._rows(locked, changes)
        has_woken = self.run.save(changes, consumed, rows, queue)
        if changes.absorbed:
            session.call(functions.count_loop_failures(changes.absorbed))
        ready = [row.queue for row in rows if row.kind in {"work", "limit"} and not row.due_at]
        is_for_others = ready[1:] or (ready and not (self.takes and ready[0] in {"", *self.slot.queues}))
        is_due_soon = any(row.due_at and row.due_at < locked.now + POLL for row in rows)
        taken = self._commit(session, notifies=bool(has_woken or is_for_others or is_due_soon))
        self.run.committed(changes)
        return taken

    def _rows(self, locked: Locked, changes: Changes) -> tuple[list[DueRow], str | None]:
        """The due rows to write. A run's first advance also gives the queue on which later starts of its graph can wait."""
        start = next((due for due in locked.due if due.line in {"unsorted", "new"}), None)
        ready_at = start.at if start else locked.now  # A new run's work is as old as its start.
        rows, queues = [], set()
        for order, command in enumerate(changes.commands):
            rows.append(row := DueRow.of(command, uuid.uuid4(), ready_at + order * 1e-6, self.skipped))
            filing = None
            if call := command.call:
                if call.is_abridged and isinstance(call, TaskCall):  # A router may read its arguments.
                    call = self.run.fill_in(command, changes) or call
                filing = self.file(call)
                row.id, row.queue, row.priority = filing.task_id, filing.queue, filing.priority
                queues.add("" if filing.priority or command.due_at else filing.queue)
            else:  # A timer, a signal or a child must not wait for a slot of the work beside it.
                queues.add(_ANY_QUEUE if command.limits else "")
            if row.queue or command.limits or (filing and filing.is_in_order):
                row.line = "undo" if command.is_undo else "new" if start else "under way"
        return rows, (queues.pop() if len(queues) == 1 else "") if start and rows else None

    def _commit(self, session: Session, *, notifies: bool = False) -> Taken | None:
        after = (*COMMIT, NOTIFY) if notifies else COMMIT
        if self.takes:
            return session.call(functions.take(self.slot), after=after)
        session.execute(*after)
        return None


def _next_remedy(run_id: str, tried: Remedy, error: Exception) -> Remedy:
    if isinstance(error, GraphError):  # Its graph has a mistake, so nothing of it has run.
        return Remedy.END
    logger.error("Run %s cannot be advanced as it is", run_id, exc_info=error)
    return Remedy(tried + 1)


def _is_passing(error: Exception) -> bool:
    """Whether an error may go away by itself, as a timeout can. Bad data or a fault in the engine would come again."""
    if isinstance(error, psycopg.Error):
        return not (error.sqlstate or "").startswith(("22", "54"))
    return isinstance(error, MemoryError)


def _fault_of(error: Exception) -> NodeError:
    message = ascii_text(str(error).partition("\n")[0] or "the run could not be advanced")[:1000]
    return NodeError(type(error).__name__, message, sqlstate=getattr(error, "sqlstate", None), is_fatal=True)
