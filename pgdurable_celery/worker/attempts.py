"""One claimed attempt at a node's work, and every way that it can end."""

from __future__ import annotations

import contextlib
import contextvars
import functools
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
from celery.exceptions import SoftTimeLimitExceeded
from msgspec import Struct, field
from msgspec.structs import replace

from pgdurable_celery.activities.failures import Abandoned
from pgdurable_celery.engine.calls import AnyCall, SqlCall, TaskCall
from pgdurable_celery.errors import BadValue, DatabaseUnavailable, NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.values import Value, ascii_text
from pgdurable_celery.store.connections import COMMIT, Session, Statements, is_outage
from pgdurable_celery.store.coordination import Recorded
from pgdurable_celery.worker.offers import REFUSED, Offer, is_accepted
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status
from pgdurable_celery.worker.tickets import Ticket

logger = logging.getLogger(__name__)

#: A longer wait is left to the relay, so that no worker holds a message through it.
MAX_COUNTDOWN = 2.0
_FRESH = 0.05
_DROPPED = "the outcome was dropped, since the node is no longer this attempt's"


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
    named: dict[str, Any]


class Claim(Struct, frozen=True):
    """Made before it is asked for, since a process can be frozen while the answer waits to be read."""

    token: UUID = field(default_factory=uuid.uuid4)
    asked_at: float = field(default_factory=time.monotonic)


class _Seized(Struct):
    call: AnyCall
    attempt: int
    retries: int


class Attempt:
    """Each method that records raises `Abandoned` if the record was refused, and keeps one that cannot be made."""

    def __init__(self, runtime: Runtime, ticket: Ticket, claim: Claim, call: AnyCall, retries: int) -> None:
        self.runtime = runtime
        self.database = runtime.database
        self.settings = runtime.settings
        self.ticket = ticket
        self.token = claim.token
        self.call = call
        self.retries = retries
        self.is_settled = self._has_begun = False
        self.shortcut: Callable[[Session, Value], Shortcut | None] | None = None
        #: Called before the message of a retry is made.
        self.before_retry: Callable[[], None] = lambda: None
        self._asked_at = claim.asked_at

    @classmethod
    def claim(cls, runtime: Runtime, ticket: Ticket, retries: int) -> Attempt | Literal["early"] | None:
        into = AnyCall | Literal["early"] | None
        claim, call = _take(runtime, ticket.id, "_claim", ticket.attempt, retries, into=into, **runtime.reach)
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
        """Raises `Abandoned` if the node is no longer wanted."""
        try:
            is_unwanted = self._has_lost_race() or self._has_gone_stale()
        except TRANSIENT as error:
            raise Abandoned(error) from error
        if is_unwanted:
            raise Abandoned("the node is no longer wanted, and does not start")
        self._has_begun = True

    def _has_gone_stale(self) -> bool:
        """Publishing, or a frozen process, can leave time for a cancel or a lost lease since the claim."""
        asked_at, is_good_for = self._asked_at, _FRESH
        while (now := time.monotonic()) - asked_at >= is_good_for:
            # This answer can go stale too. It gets longer, or a slow database would be asked for ever.
            asked_at, is_good_for = now, self.settings.lease / 2
            if self._is_unwanted():
                return True
        return False

    def _is_unwanted(self) -> bool:
        return bool(self.database.call("_unwanted", {str(self.ticket.id): self.token}))

    def _has_lost_race(self) -> bool:
        claim = (self.ticket.id, self.token)
        if not (self.call.is_racing and self.database.call("_is_undecided", *claim, False)):
            return False
        with self.database.session() as session:
            self._decide_race(session, before=session.begin(2 * self.settings.lease))
            is_undecided = session.call("_is_undecided", *claim, True, after=COMMIT)
        return is_undecided or self._is_unwanted()

    def _decide_race(self, session: Session, before: Statements = ()) -> None:
        """Only the engine can tell whether an outcome ends a race, so it is given any that is waiting."""
        if session.call("_is_undecided", self.ticket.id, self.token, True, before=before):
            self.runtime.advance(self.call.run)

    def watching(self, session: Session) -> contextlib.AbstractContextManager[None]:
        return self.runtime.watchdog.watching(self.ticket.id, self.token, session)

    def commit(self, session: Session, value: Value, cleanup: Statements) -> None:
        """Record success inside the statement's own transaction, and commit both or neither."""
        has_shortcut = self.shortcut is not None
        try:
            if self.call.is_racing:
                self._decide_race(session)
            self._record_success(session, value, is_atomic=True, after=(*COMMIT, *cleanup))
        except psycopg.Error as error:
            if error.sqlstate == REFUSED:
                raise Abandoned("the statement was rolled back, since its node is no longer wanted") from None
            # A shortcut may fail on a later node's data. The statement is then run again without one.
            if (
                has_shortcut
                or session.connection.broken
                or (is_outage(error) and isinstance(error, TRANSIENT))
            ):
                if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    raise  # `sql.run` finds out whose doing that is.
                raise Abandoned(
                    f"the statement was rolled back, since its outcome could not be recorded: {error}",
                    died=session.connection.broken,
                ) from error
            raise

    def _record_success(self, session: Session, value: Value, *, is_atomic: bool, **how: Any) -> None:
        plan, self.shortcut = self.shortcut, None  # If it fails, the next try is a plain one.
        record = (self.ticket.id, self.token, Recorded(value))
        if not (shortcut := plan and plan(session, value)):
            session.call(
                "_record", *record, None, is_atomic, self.runtime.queue, self.ticket.shares_chord, **how
            )
            return
        arguments = (*record, is_atomic, self.runtime.queue, *shortcut.arguments)
        try:
            answer = session.call(shortcut.function, *arguments, into=shortcut.into, **how, **shortcut.named)
        except BaseException:
            shortcut.unanswered()
            raise
        shortcut.answered(answer)

    def succeed(self, result: object) -> None:
        """Raises `BadValue`, with nothing recorded, if the result cannot be stored."""
        value = result if isinstance(result, Value) else Value.from_python(result, "the result")
        if isinstance(self.call, TaskCall) and len(codec.dumps(value)) > self.settings.max_result_bytes:
            raise BadValue(
                f"the result is over max_result_bytes ({self.settings.max_result_bytes}); store it, and return its id"
            )
        if self.shortcut:
            # If the trouble is this node's own, the plain record meets it again.
            with contextlib.suppress(DatabaseUnavailable, psycopg.Error), self.database.session() as session:
                self._record_success(session, value, is_atomic=False, before=session.begin(), after=COMMIT)
                self.is_settled = True
                return
        try:
            self._settle(functools.partial(self._record, Recorded(value)), self.runtime.queue)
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
            self._settle_failure(error, self._record_failure, self.runtime.queue)
            return None
        wait = max(wait, at_least)
        queue = self.ticket.queue if can_send and wait <= MAX_COUNTDOWN else None
        record = functools.partial(self._record_retry, attempt + 1, self.next_retries, wait, None)
        self._settle_failure(error, record, queue)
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
        record = functools.partial(self._record_retry, self.ticket.attempt, self.retries + 1, wait, call)
        self._settle_failure(replace(error, attempts=self.ticket.attempt), record, queue)

    def hand_over(self) -> None:
        """This waits out an outage, since the replacement must not report before it is recorded."""
        arguments = (self.ticket.id, self.token, self.settings.opaque_deadline)
        while not self.is_settled:
            with contextlib.suppress(*TRANSIENT):
                if not write_status(lambda: self.database.call("_hand_over", *arguments)):
                    raise Abandoned(_DROPPED)
                self.is_settled = True

    def release(self, reason: object, *, died: bool = False) -> None:
        """Give the claim back, so that the work is done again without spending an attempt."""
        self.is_settled = True
        # What has taken effect shows among the attempts. A statement has been rolled back.
        has_effect = self._has_begun and not isinstance(self.call, SqlCall)
        cause = ascii_text(str(reason)) if has_effect else None
        try:
            self.database.call(
                "_release", self.token, self.settings.max_deaths if died else None, cause=cause
            )
        except (DatabaseUnavailable, psycopg.Error):
            self.runtime.watchdog.disown(self.token, died=died, cause=cause)

    def close(self) -> None:
        """Give the claim back if nothing has settled it, as after a `SystemExit` that ends no process.

        One that is being terminated leaves that to the main process, which knows whether the cause
        is a time limit or a revoke.
        """
        if not (self.is_settled or terminate_handler_fired()):
            self.release("the task exited", died=True)

    # Each record takes the queue of the message that will follow it. With None, that is left to a relay.

    def _record(self, outcome: Recorded, queue: str | None) -> bool:
        arguments = (
            self.ticket.id,
            self.token,
            outcome,
            outcome.error,
            False,
            queue,
            self.ticket.shares_chord,
        )
        return bool(self.database.call("_record", *arguments, notify=not queue))

    def _record_failure(self, error: NodeError, queue: str | None) -> bool:
        return self._record(Recorded(error=error), queue)

    def _record_retry(
        self,
        attempt: int,
        retries: int,
        wait: float,
        call: AnyCall | None,
        error: NodeError,
        queue: str | None,
    ) -> bool:
        arguments = (self.ticket.id, self.token, error, attempt, retries, wait, queue, call)
        return bool(self.database.call("_record_retry", *arguments, notify=not queue))

    def _record_unwritable(self, cause: Exception) -> bool:
        message = ascii_text(f"the node ran, but its outcome cannot be stored: {cause}".partition("\n")[0])
        sqlstate = getattr(cause, "sqlstate", None)
        error = NodeError(type(cause).__name__, message, attempts=self.ticket.attempt, sqlstate=sqlstate)
        return self._record_failure(error, None)

    def _settle_failure(
        self, error: NodeError, record: Callable[[NodeError, str | None], bool], queue: str | None
    ) -> None:
        try:
            self._settle(functools.partial(record, error), queue)
        except psycopg.DataError:  # The database's encoding lacks one of its characters.
            traceback = error.traceback and ascii_text(error.traceback)
            plain = replace(error, message=ascii_text(error.message), traceback=traceback)
            self._settle(functools.partial(record, plain), queue, passes_on=())

    def _settle(
        self,
        record: Callable[[str | None], bool],
        queue: str | None,
        passes_on: tuple[type[Exception], ...] = (psycopg.DataError,),
    ) -> None:
        try:
            accepted = write_status(lambda: is_accepted(lambda: record(queue)))
        except passes_on:
            raise
        except (DatabaseUnavailable, psycopg.Error, SoftTimeLimitExceeded) as error:
            name = f"Run {self.call.run} node {self.call.node}"
            logger.warning("%s: the outcome could not be recorded, and is kept until it can: %s", name, error)
            self.runtime.watchdog.keep(Offer(name, lambda: record(None), self._record_unwritable))
            accepted = True
        if not accepted:
            raise Abandoned(_DROPPED)
        self.is_settled = True


def _take(runtime: Runtime, work: UUID, function: str, *which: object, **named: Any) -> tuple[Claim, Any]:
    def take() -> tuple[Claim, Any]:
        claim = Claim()
        with runtime.watchdog.claiming(claim.token):
            return claim, runtime.database.call(
                function, work, *which, claim.token, runtime.worker_id, os.getpid(), **named
            )

    return write_status(take)
