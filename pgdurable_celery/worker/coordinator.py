"""The coordinator: advance a run, send out what is ready, and run some of it right here."""

from __future__ import annotations

import logging
import os
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import psycopg
from msgspec.structs import replace

from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.state import Changes, Command
from pgdurable_celery.errors import DatabaseUnavailable, NodeError
from pgdurable_celery.graph.values import storable_text
from pgdurable_celery.store.connections import NOTIFY, Session, begin
from pgdurable_celery.store.coordination import Due, DueRow, Locked, Overtaken, StoredRun
from pgdurable_celery.worker import messages, reports, run_ahead
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.messages import Message
from pgdurable_celery.worker.relay import POLL
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status

logger = logging.getLogger(__name__)


def coordinate(runtime: Runtime, run_id: str) -> None:
    """Safe to call at any time and any number of times: it acts only on the run's due rows."""
    run = StoredRun(run_id)
    slice_ends = time.monotonic() + runtime.settings.run_ahead
    try:
        while dispatch := write_status(
            lambda: _advance(runtime, run, may_run_ahead=time.monotonic() < slice_ends)
        ):
            dispatch.publish()
            if dispatch.ahead:
                run_ahead.run(runtime, *dispatch.ahead)
            elif not dispatch.failures:
                break
    except TRANSIENT as error:
        logger.warning("Run %s: could not advance, which recovery will do later: %s", run_id, error)


def _advance(runtime: Runtime, run: StoredRun, *, may_run_ahead: bool) -> Dispatch | None:
    fault: Exception | None = None
    while True:
        with runtime.database.session() as session:
            try:
                locked = run.lock(session, before=begin(2 * runtime.settings.lease))
                if locked is None or not locked.due:
                    session.execute("COMMIT")
                    return None
                return _commit(runtime, session, run, locked, fault, may_run_ahead)
            except Overtaken:
                continue
            except psycopg.errors.LockNotAvailable:
                logger.debug("Run %s is locked; its due rows will bring a coordinator back", run.id)
                return None
            except Exception as error:
                is_runs_fault = isinstance(
                    error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded
                ) or not isinstance(error, psycopg.Error | DatabaseUnavailable)
                if fault or not is_runs_fault:
                    raise
                # It would fail in the same way every time, and a failed run is better than a stuck one.
                logger.exception("Run %s cannot be advanced, and fails", run.id)
                fault = error


def _commit(
    runtime: Runtime,
    session: Session,
    run: StoredRun,
    locked: Locked,
    fault: Exception | None,
    may_run_ahead: bool,
) -> Dispatch:
    changes, consumed = run.give_up(locked, fault) if fault else run.advance(locked)
    dispatch = Dispatch(runtime, run.id, locked.now, may_run_ahead)
    try:
        dispatch.plan(changes, locked.due)
        woke = run.save(changes, consumed, dispatch.rows)
        session.execute("COMMIT", NOTIFY if woke or dispatch.is_due_soon else "")
    except BaseException:
        if dispatch.ahead:  # The claim may have committed with its answer lost.
            runtime.watchdog.disown(dispatch.ahead[1].ticket.id, dispatch.ahead[1].token)
        raise
    run.committed(locked, changes)
    return dispatch


@dataclass
class Dispatch:
    """Where each piece of ready work goes. Decided before the commit, and done after it."""

    runtime: Runtime
    run_id: str
    now: float
    may_run_ahead: bool
    rows: list[DueRow] = field(default_factory=list)
    chords: dict[object, list[Message]] = field(default_factory=lambda: defaultdict(list))
    ahead: tuple[Message, Attempt] | None = None
    #: Work that fails without being sent: its id, its attempt, why, and whether to retry it.
    failures: list[tuple[uuid.UUID, int, NodeError, bool]] = field(default_factory=list)

    @property
    def is_due_soon(self) -> bool:
        """Sooner than a relay would look by itself."""
        return any(row.due_at and row.due_at < self.now + POLL for row in self.rows)

    def plan(self, changes: Changes, taken: list[Due]) -> None:
        for due in taken:
            if due.kind == "work" and not any(
                subtree.holds(due.node or 0, due.item or ()) for subtree in changes.abandoned
            ):
                self._plan_again(due)
        for command in changes.commands:
            self._plan_new(command)

    def _plan_new(self, command: Command) -> None:
        row = DueRow.of(command, uuid.uuid4())
        self.rows.append(row)
        if command.call and not (command.due_at and command.due_at > self.now):
            self._place(row, command.call, attempt=1, retries=0, chord=command.join or row.id)

    def _plan_again(self, due: Due) -> None:
        if due.is_opaque:
            message = (
                f"the task has not reported within opaque_deadline ({self.runtime.settings.opaque_deadline:g} s): "
                "no worker serves its queue, or the one that got it died, did not know it, or had it revoked"
            )
            self.failures.append((due.id, due.attempt, NodeError("TaskLost", message), True))
        else:
            self.rows.append(DueRow(due.id, "work"))
            self._place(self.rows[-1], due.call, due.attempt, due.retries, chord=due.id)

    def _place(self, row: DueRow, call: AnyCall, attempt: int, retries: int, chord: object) -> None:
        runtime = self.runtime
        try:
            message = Message.of(runtime, row.id, call, attempt, retries)
        except TRANSIENT:
            raise
        except Exception as error:  # noqa: BLE001 - routing runs the user's code
            row.due_at = self.now
            self.failures.append((row.id, attempt, _cannot_send(error), False))
            return
        row.due_at = None
        if self.may_run_ahead and not self.ahead and run_ahead.is_possible(runtime, message):
            row.token, row.worker, row.pid = uuid.uuid4(), runtime.worker_id, os.getpid()
            self.ahead = message, Attempt(runtime, message.ticket, row.token, call, retries)
        elif message.is_opaque:
            row.is_opaque, row.due_at = True, self.now + runtime.settings.opaque_deadline
            self.chords[row.id].append(message)
        else:
            row.queue = message.ticket.queue
            self.chords[chord].append(message)

    def publish(self) -> None:
        try:
            for header in self.chords.values():
                self._publish(header)
            for work, attempt, error, may_retry in self.failures:
                reports.record_failure(self.runtime, work, attempt, error, may_retry=may_retry)
        except BaseException:
            if self.ahead:
                self.ahead[1].release(died=False)
            raise

    def _publish(self, header: list[Message]) -> None:
        runtime, unsent = self.runtime, list(reversed(header))
        with messages.best_effort(self.run_id):
            chord = (
                messages.open_chord(runtime, header) if runtime.has_chords and not header[0].is_opaque else {}
            )
            while unsent:
                message = unsent[-1]
                message.ticket = replace(message.ticket, shares_chord=len(header) > 1)
                try:
                    message.send(
                        runtime, **chord, **({"group_index": len(header) - len(unsent)} if chord else {})
                    )
                except messages.BROKER_ERRORS:
                    raise
                except Exception as error:  # noqa: BLE001 - such as arguments that the task does not take
                    self.failures.append(
                        (message.ticket.id, message.ticket.attempt, _cannot_send(error), False)
                    )
                unsent.pop()
        # No marker looks for an opaque message, which would otherwise wait out its whole deadline.
        if (
            unsent
            and unsent[0].is_opaque
            and (attempt := Attempt.seize(runtime, unsent[0].ticket.id, unsent[0].ticket.attempt))
        ):
            attempt.release(died=False)


def _cannot_send(error: Exception) -> NodeError:
    return NodeError(type(error).__name__, storable_text(f"the task cannot be sent: {error}"))
