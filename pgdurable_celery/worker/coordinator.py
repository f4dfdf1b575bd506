"""The coordinator: advance a run, send out what is ready, and run some of it right here."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from msgspec import Struct

from pgdurable_celery import engine
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.state import Command, Outcome
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph.values import Value, ascii_text
from pgdurable_celery.store.connections import COMMIT, Session, is_outage
from pgdurable_celery.store.coordination import Locked, Overtaken, Remedy, StoredRun
from pgdurable_celery.worker import messages, run_ahead
from pgdurable_celery.worker.attempts import Attempt, Claim, Shortcut
from pgdurable_celery.worker.dispatch import Ahead, Dispatch
from pgdurable_celery.worker.events import Announcer
from pgdurable_celery.worker.messages import Message
from pgdurable_celery.worker.relay import take_due_runs
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status

logger = logging.getLogger(__name__)


#: A message that is lost this often may be killing the process that takes it.
_SUSPICIOUS_SENDS = 2
_DIED = NodeError("WorkerLost", "the process or connection that advances this run keeps dying", is_fatal=True)


class _Pooled(Struct):
    id: uuid.UUID
    call: AnyCall


def coordinate(runtime: Runtime, run_id: str, *, is_behind: bool) -> None:
    """Coordinate a run and, if the fleet is behind, those that wait after it for as long as a slice."""
    slice_ends = time.monotonic() + runtime.settings.run_ahead
    Coordinator(runtime, run_id, is_behind=is_behind).coordinate()
    with contextlib.suppress(*TRANSIENT):
        while is_behind and time.monotonic() < slice_ends and (taken := take_due_runs(runtime, 1)).runs:
            is_behind = taken.has_more
            Coordinator(runtime, taken.runs[0], is_behind=is_behind).coordinate()


def advance_only(runtime: Runtime, run_id: str) -> None:
    """For a slot that is in the middle of a node."""
    Coordinator(runtime, run_id, may_run_ahead=False).coordinate()


class Coordinator:
    """Safe to run at any time and any number of times: it acts only on the run's due rows."""

    def __init__(
        self, runtime: Runtime, run_id: str, *, is_behind: bool = False, may_run_ahead: bool = True
    ) -> None:
        self._runtime = runtime
        self._is_behind = is_behind
        self._run = StoredRun(run_id)
        self._announcer = Announcer(runtime, run_id)
        self._slice_ends = time.monotonic() + runtime.settings.run_ahead * may_run_ahead
        #: What follows from the node that is running here, once its record has settled that too.
        self._next: Dispatch | None = None
        self._has_emptied_pool = False

    def coordinate(self) -> None:
        with self._leaving_it_to_recovery():
            self._follow(self._advance())

    def work_through_pool(self, pooled_by: float | None) -> None:
        """A lane that comes after its work has been taken does nothing, so lanes never pile up."""
        with self._leaving_it_to_recovery():
            claim = Claim()
            with self._runtime.watchdog.claiming(claim.token):
                pooled = self._runtime.database.call(
                    "_take_pooled",
                    self._run.id,
                    pooled_by,
                    *self._claimant(claim),
                    into=_Pooled | None,
                    **self._runtime.reach,
                )
            self._took(claim, pooled)
            self._follow(self._next)

    @contextlib.contextmanager
    def _leaving_it_to_recovery(self) -> Iterator[None]:
        try:
            yield
        except TRANSIENT as error:
            logger.warning("Run %s: could not advance, which recovery will do later: %s", self._run.id, error)
        finally:
            if self._next:
                self._next.disown()
            self._announcer.flush()

    @property
    def _is_in_slice(self) -> bool:
        return time.monotonic() < self._slice_ends

    def _follow(self, dispatch: Dispatch | None) -> None:
        while dispatch:
            self._next, self._has_emptied_pool = None, False
            dispatch.publish()
            if ahead := dispatch.ahead:
                ahead.attempt.shortcut = self._shortcut_for(ahead)
                with self._runtime.watchdog.holding_up(ahead.after):
                    run_ahead.run(self._runtime, ahead.message, ahead.attempt, self._announcer)
                if ahead.is_lane and not (self._next or self._has_emptied_pool):
                    messages.send_lane(self._runtime, self._run.id)
            elif not dispatch.failures:
                return
            dispatch = self._next or self._advance()

    # The general way: lock the run, and act on whatever is due.

    def _advance(self) -> Dispatch | None:
        return write_status(self._try_to_advance)

    def _try_to_advance(self) -> Dispatch | None:
        runtime, run = self._runtime, self._run
        remedy, fault, is_counted = Remedy.NONE, None, False
        while True:
            try:
                with runtime.database.session() as session:
                    locked = run.lock(
                        session, before=session.begin(2 * runtime.settings.lease), **runtime.reach
                    )
                    if locked is None or not locked.due:
                        session.execute("COMMIT")
                        return None
                    if not is_counted and any(due.sends >= _SUSPICIOUS_SENDS for due in locked.due):
                        is_counted = True  # Now, since a process that is killed counts nothing.
                        session.call("_stall", run.id, _DIED, False, after=COMMIT)
                        continue
                    remedy = max(remedy, Remedy[locked.remedy or "NONE"])
                    return self._commit(locked, remedy, fault or locked.fault)
            except Overtaken:
                continue
            except psycopg.errors.LockNotAvailable:
                logger.debug("Run %s is locked; its due rows will bring a coordinator back", run.id)
                return None
            except Exception as error:
                if is_outage(error):
                    raise
                fault = fault or _fault_of(error)
                if _may_pass(error) or remedy == Remedy.END:
                    logger.warning("Run %s could not be advanced, and backs off: %s", run.id, error)
                    runtime.database.call("_stall", run.id, fault, True)
                    return None
                logger.exception("Run %s cannot be advanced as it is", run.id)
                remedy = Remedy(remedy + 1)

    def _commit(self, locked: Locked, remedy: Remedy, fault: NodeError | None) -> Dispatch:
        run = self._run
        changes, consumed = run.advance(locked, remedy, fault)
        dispatch = Dispatch(self._runtime, run.id, self._is_in_slice, self._is_behind)
        dispatch.plan(changes, locked)
        try:
            dispatch.has_woken = run.save(changes, consumed, dispatch.rows, after=COMMIT)
        except BaseException:
            dispatch.disown()
            raise
        run.committed(locked, changes)
        return dispatch

    # Shortcuts, for a node that has succeeded here.

    def _shortcut_for(self, ahead: Ahead) -> Callable[[Session, Value], Shortcut | None] | None:
        if ahead.attempt.call.role:  # Its rights are checked at each advance.
            return None
        if ahead.is_lane:
            return functools.partial(self._record_and_take, ahead.attempt.ticket.id)
        command = ahead.command
        return functools.partial(self._record_and_save, command) if command and not command.race else None

    def _record_and_save(self, command: Command, session: Session, value: Value) -> Shortcut | None:
        run, at = self._run, command.execution
        dispatch = Dispatch(self._runtime, run.id, self._is_in_slice, self._is_behind)
        try:
            locked, changes = run.foresee(session, Outcome(at.key, at.generation, value))
            dispatch.plan(changes, locked)
        except psycopg.Error:
            raise
        except Exception:  # noqa: BLE001 - the general way will meet it again, and deal with it
            return None

        def answered(woke: bool | None) -> None:
            if woke is not None:
                self._next, dispatch.has_woken = dispatch, woke
                run.committed(locked, changes)

        arguments = (run.id, locked.version, *run.writes(changes, dispatch.rows))
        return Shortcut(
            "_record_and_save", arguments, Any, answered, dispatch.disown, {"level": engine.LEVEL}
        )

    def _record_and_take(self, work: uuid.UUID, _: Session, __: Value) -> Shortcut | None:
        if not self._is_in_slice:
            return None
        claim = Claim()
        return Shortcut(
            "_record_and_take",
            (self._run.id, *self._claimant(claim)),
            _Pooled | None,
            functools.partial(self._took, claim, after=work),
            functools.partial(self._runtime.watchdog.disown, claim.token),
            self._runtime.reach,
        )

    def _claimant(self, claim: Claim) -> tuple[object, ...]:
        return claim.token, self._runtime.worker_id, os.getpid()

    def _took(self, claim: Claim, pooled: _Pooled | None, after: uuid.UUID | None = None) -> None:
        runtime, self._has_emptied_pool = self._runtime, pooled is None
        if pooled:
            with contextlib.suppress(Exception):  # Routing runs the user's code.
                message = Message.of(runtime, pooled.id, pooled.call, attempt=1, retries=0)
                if run_ahead.is_possible(runtime, message):
                    attempt = Attempt(runtime, message.ticket, claim, pooled.call, retries=0)
                    ahead = Ahead(message, attempt, is_lane=True, after=after)
                    self._next = Dispatch(runtime, self._run.id, ahead=ahead)
                    return
            runtime.watchdog.disown(claim.token)  # It then gets a message of its own.


def _may_pass(error: Exception) -> bool:
    """A timeout or a lack of memory may, while bad data or a fault in the engine would come again."""
    if isinstance(error, psycopg.Error):
        return not (error.sqlstate or "").startswith(("22", "54"))
    return isinstance(error, MemoryError)


def _fault_of(error: Exception) -> NodeError:
    message = ascii_text(str(error).partition("\n")[0] or "the run could not be advanced")[:1000]
    return NodeError(type(error).__name__, message, sqlstate=getattr(error, "sqlstate", None), is_fatal=True)
