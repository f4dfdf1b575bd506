"""One claimed attempt at a node's work, and every way that it can end."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

import psycopg
from billiard.common import terminate_handler_fired  # type: ignore[attr-defined]
from msgspec import Struct, field
from msgspec.structs import replace

from pgdurable_celery.activities.failures import Abandoned
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.connections import BEGIN, COMMIT, Session, Statements
from pgdurable_celery.store.coordination import Recorded
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status
from pgdurable_celery.worker.tickets import Ticket

logger = logging.getLogger(__name__)

#: A longer wait is left to the relay, so that no worker holds a message through it.
MAX_COUNTDOWN = 2.0
_FRESH = 0.05
REFUSED = "DF003"


@dataclass(frozen=True)
class Step:
    """What a task can know of the node that it is running as."""

    run_id: str
    node_id: str
    #: One index for each map that the node is in.
    item: tuple[int, ...]
    attempt: int
    #: The same across attempts and resumes, and different for each run, iteration and item.
    idempotency_key: str


CURRENT_STEP: contextvars.ContextVar[Step | None] = contextvars.ContextVar("pgdurable_step", default=None)


def current_step() -> Step | None:
    """The node that the calling task is running as, or None if it was not sent by a workflow."""
    return CURRENT_STEP.get()


class Shortcut(Struct, frozen=True):
    """A function of sql/ that records a success and does more, in the same commit."""

    function: str
    arguments: tuple[object, ...]  # after those of the record
    into: Any
    answered: Callable[[Any], None]
    unanswered: Callable[[], None]


class Claim(Struct, frozen=True):
    """Made before it is asked for, since a process can be frozen while the answer waits to be read."""

    token: UUID = field(default_factory=uuid.uuid4)
    asked_at: float = field(default_factory=time.monotonic)


class _NoShortcut(Exception):
    """Some data was refused, which may be a later node's and not this one's."""


class _Seized(Struct):
    call: AnyCall
    attempt: int
    retries: int


class Attempt:
    """Each method that records raises `Abandoned` if the record was refused or could not be made."""

    def __init__(self, runtime: Runtime, ticket: Ticket, claim: Claim, call: AnyCall, retries: int) -> None:
        self.runtime = runtime
        self.database = runtime.database
        self.settings = runtime.settings
        self.ticket = ticket
        self.token = claim.token
        self.call = call
        self.retries = retries
        self.is_settled = False
        self.shortcut: Callable[[Session, Value], Shortcut | None] | None = None
        #: Called before the message of a retry is made.
        self.before_retry: Callable[[], None] = lambda: None
        self._asked_at = claim.asked_at

    @classmethod
    def claim(cls, runtime: Runtime, ticket: Ticket, retries: int) -> Attempt | Literal["early"] | None:
        claim, call = _take(
            runtime, ticket.id, "_claim", ticket.attempt, retries, into=AnyCall | Literal["early"] | None
        )
        return call if call is None or call == "early" else cls(runtime, ticket, claim, call, retries)

    @classmethod
    def seize(cls, runtime: Runtime, work: UUID, attempt: int | None) -> Attempt | None:
        """Take over an attempt that has ended out of its guard's sight."""
        claim, seized = _take(runtime, work, "_seize", attempt, into=_Seized | None)
        if seized is None:
            return None
        ticket = Ticket.for_call(work, seized.call, seized.attempt, runtime.queue)
        return cls(runtime, ticket, claim, seized.call, seized.retries)

    @property
    def step(self) -> Step:
        call = self.call
        return Step(call.run, call.node, call.item, self.ticket.attempt, call.idempotency_key)

    def begin(self) -> None:
        """Publishing, or a frozen process, can leave time for a cancel or a lost lease since the claim."""
        asked_at, is_good_for = self._asked_at, _FRESH
        while (now := time.monotonic()) - asked_at >= is_good_for:
            # This answer can go stale too. It gets longer, or a slow database would be asked for ever.
            asked_at, is_good_for = now, self.settings.lease / 2
            try:
                is_unwanted = self.database.call("_unwanted", {str(self.ticket.id): self.token})
            except TRANSIENT as error:
                raise Abandoned(error) from error
            if is_unwanted:
                raise Abandoned("the node is no longer wanted, and does not start")

    def watching(self, session: Session) -> contextlib.AbstractContextManager[None]:
        return self.runtime.watchdog.watching(self.ticket.id, self.token, session)

    def commit(self, session: Session, value: Value, cleanup: Statements) -> None:
        """Record success inside the statement's own transaction, and commit both or neither."""
        try:
            self._record_success(session, value, is_atomic=True, after=(*COMMIT, *cleanup))
        except _NoShortcut:
            raise Abandoned(
                "the statement was rolled back, and will be run and recorded on its own"
            ) from None
        except psycopg.Error as error:
            if error.sqlstate == REFUSED:
                raise Abandoned("the statement was rolled back, since its node is no longer wanted") from None
            if isinstance(error, psycopg.OperationalError) and not (error.sqlstate or "").startswith("54"):
                raise Abandoned(
                    f"the outcome could not be recorded: {error}", died=session.connection.broken
                ) from error
            raise

    def _record_success(self, session: Session, value: Value, *, is_atomic: bool, **how: Statements) -> None:
        plan, self.shortcut = self.shortcut, None  # If it fails, the next try is a plain one.
        if not (shortcut := plan and plan(session, value)):
            session.call("_record", *self._record_arguments(Recorded(value), is_atomic=is_atomic), **how)
            return
        record = (self.ticket.id, self.token, Recorded(value), is_atomic, self.runtime.queue)
        try:
            answer = session.call(shortcut.function, *record, *shortcut.arguments, into=shortcut.into, **how)
        except BaseException as error:
            shortcut.unanswered()
            if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
                raise _NoShortcut from error
            raise
        shortcut.answered(answer)

    def succeed(self, result: object) -> None:
        """Raises `BadValue`, with nothing recorded, if the result cannot be stored."""
        value = result if isinstance(result, Value) else Value.from_python(result, "the result")
        if isinstance(self.call, TaskCall) and len(codec.dumps(value)) > self.settings.max_result_bytes:
            raise BadValue(
                f"the result is over max_result_bytes ({self.settings.max_result_bytes}); store it, and return its id"
            )

        def record() -> bool:
            with self.database.session() as session:
                self._record_success(session, value, is_atomic=False, before=BEGIN, after=COMMIT)
            return True

        try:
            with contextlib.suppress(_NoShortcut):
                if self.shortcut:
                    self._settle(record)
            if not self.is_settled:
                self._write("_record", *self._record_arguments(Recorded(value), is_atomic=False))
        except psycopg.DataError as error:
            raise BadValue(f"the result cannot be stored: {error.diag.message_primary}") from None

    def fail(
        self, error: NodeError, *, may_retry: bool = True, at_least: float = 0, can_send: bool = False
    ) -> float | None:
        """Record a failure, and return the wait before the next attempt if there is one.

        With `can_send`, the caller sends that attempt's message if the wait is a short one.
        """
        call, attempt = self.call, self.ticket.attempt
        error = replace(error, attempts=attempt, task_id=str(self.ticket.id))
        may_retry &= call.retry.is_explicit or not self._retries_itself
        wait = call.retry.wait_after(attempt, error, random.random()) if may_retry else None
        if wait is None:
            self._write("_record", *self._record_arguments(Recorded(error=error), is_atomic=False))
            return None
        wait = max(wait, at_least)
        queue = self.ticket.queue if can_send and wait <= MAX_COUNTDOWN else None
        self._write(
            "_record_retry",
            self.ticket.id,
            self.token,
            error,
            attempt + 1,
            self.next_retries,
            wait,
            queue,
            None,
            notify=not queue,
        )
        return wait

    @property
    def next_retries(self) -> int:
        """Celery's count for our next attempt. A task with retries of its own gets them afresh."""
        return 0 if self._retries_itself else self.retries + 1

    @property
    def _retries_itself(self) -> bool:
        call = self.call
        if not isinstance(call, TaskCall):
            return False
        return call.retries_itself or hasattr(
            self.runtime.app.tasks.get(call.name), "_orig_run"
        )  # autoretry_for

    def record_own_retry(self, error: NodeError, wait: float, queue: str | None, arguments: object) -> None:
        """The task has sent itself again. Keep what it sent, in case that message is lost."""
        assert isinstance(self.call, TaskCall)
        call = replace(self.call, retries_itself=True)
        with contextlib.suppress(BadValue):
            call = (
                replace(call, arguments=Value.from_python(arguments))
                if arguments and not call.failure
                else call
            )
        error = replace(error, attempts=self.ticket.attempt)
        self._write(
            "_record_retry",
            self.ticket.id,
            self.token,
            error,
            self.ticket.attempt,
            self.retries + 1,
            wait,
            queue,
            call,
        )

    def hand_over(self) -> None:
        self._write("_hand_over", self.ticket.id, self.token, self.settings.opaque_deadline)

    def release(self, *, died: bool) -> None:
        """Give the claim back, so that the work is done again without spending an attempt."""
        self.is_settled = True
        try:
            self.database.call("_release", self.token, self.settings.max_deaths if died else None)
        except TRANSIENT:
            self.runtime.watchdog.disown(self.token, died=died)

    def close(self) -> None:
        """Give the claim back if nothing has settled it, as after a `SystemExit` that ends no process.

        One that is being terminated leaves that to the main process, which knows whether the cause
        is a time limit or a revoke.
        """
        if not (self.is_settled or terminate_handler_fired()):
            self.release(died=True)

    def _record_arguments(self, outcome: Recorded, *, is_atomic: bool) -> tuple[object, ...]:
        return (
            self.ticket.id,
            self.token,
            outcome,
            outcome.error,
            is_atomic,
            self.runtime.queue,
            self.ticket.shares_chord,
        )

    def _write(self, function: str, *args: object, notify: bool = False) -> None:
        self._settle(lambda: self.database.call(function, *args, notify=notify))

    def _settle(self, write: Callable[[], bool]) -> None:
        try:
            accepted = write_status(write)
        except TRANSIENT as error:
            raise Abandoned(
                f"the outcome could not be recorded, so recovery will redo the node: {error}"
            ) from error
        except psycopg.Error as error:
            if error.sqlstate != REFUSED:
                raise
            accepted = False
        if not accepted:
            raise Abandoned("the outcome was dropped, since the node is no longer this attempt's")
        self.is_settled = True


def _take(runtime: Runtime, work: UUID, function: str, *which: object, into: Any) -> tuple[Claim, Any]:
    def take() -> tuple[Claim, Any]:
        claim = Claim()
        with runtime.watchdog.claiming(claim.token):
            return claim, runtime.database.call(
                function, work, *which, claim.token, runtime.worker_id, os.getpid(), into=into
            )

    return write_status(take)
