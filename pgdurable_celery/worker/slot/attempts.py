"""One claimed attempt at a node's work: beginning it, and getting its verdict recorded."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import UUID

import celery
import psycopg
from celery.exceptions import SoftTimeLimitExceeded
from msgspec.structs import replace

from pgdurable_celery import internals
from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import BadValue, DatabaseUnavailable, NodeError, SchemaError
from pgdurable_celery.graph.encoding import ascii_text
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.database.connections import COMMIT, NOTIFY, Session, Statements, is_outage
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.advancing import AdvanceTransaction, reserve
from pgdurable_celery.store.workers.coordination import Overtaken, StoredRun
from pgdurable_celery.store.workers.offers import Offer, settle
from pgdurable_celery.store.workers.work import Slot, Taken, Verdict, Work
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status
from pgdurable_celery.worker.slot import verdicts
from pgdurable_celery.worker.slot.channel import Channel
from pgdurable_celery.worker.slot.step import Step
from pgdurable_celery.worker.tickets import Ticket

logger = logging.getLogger(__name__)

#: For how long a claim is good without asking again. It is the margin of `df._window`.
_FRESH = 0.02
_ADVANCES_IN_A_RACE = 5


#: The attempt whose task is running.
CURRENT_ATTEMPT: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar(
    "pgdurable_attempt", default=None
)


def current_step() -> Step | None:
    """The node that the calling task is running as, or None if it was not sent by a workflow."""
    if attempt := CURRENT_ATTEMPT.get():
        return attempt.step
    # Outside the guard: in a hook or a signal's handler, or in a task's replacement.
    task = celery.current_app.current_worker_task
    ticket = task and (Ticket.of(task.request) or Ticket.replaced_by(task.request))
    if not ticket:
        return None
    return Step(ticket.run, ticket.node, ticket.item, ticket.attempt, ticket.idempotency_key)


class Sequel(NamedTuple):
    """What a slot wants done in the commit that records a success."""

    verdict: Verdict
    #: It asks for the next node, or for whatever is first in order.
    slot: Slot | None = None
    #: It would rather advance the run, which gives it its next work too.
    advance: AdvanceTransaction | None = None


class Attempt:
    def __init__(self, runtime: Runtime, work: Work, claim: Slot) -> None:
        self.runtime, self.database, self.settings = runtime, runtime.database, runtime.settings
        self.work, self.call, self.claim = work, work.call, claim
        #: True if whoever runs the attempt will advance the run afterwards, so that no relay need be told.
        self.is_followed = False
        #: Lets a slot ask for its next work in the commit that records a success. The answer is in `taken`.
        self.go_on: Callable[[Session, Verdict], Sequel] | None = None
        self.taken: Taken | None = None
        self.channel = Channel(runtime, work, claim)
        self.verdict: Verdict | None = None
        #: How often its task has started each thing without a key.
        self.starts: Counter[str] = Counter()
        self.has_advanced = self._has_begun = self._asked_to_pass = False

    def __str__(self) -> str:
        return f"Run {self.call.run} node {self.call.node}"

    @classmethod
    def by_message(cls, runtime: Runtime, task_id: UUID, attempt: int, retries: int) -> Attempt | None:
        return cls._granted(runtime, functools.partial(functions.claim_sent, task_id, attempt, retries))

    @classmethod
    def seize(cls, runtime: Runtime, task_id: UUID, attempt: int | None) -> Attempt | None:
        """Claim an attempt whose guard could not record its end, such as one killed at its time limit."""
        return cls._granted(runtime, functools.partial(functions.seize, task_id, attempt))

    @classmethod
    def _granted(
        cls, runtime: Runtime, ask: Callable[[Slot], functions.FunctionCall[Work | None]]
    ) -> Attempt | None:
        work, slot = runtime.claiming(lambda slot: runtime.database.call(ask(slot)))
        return cls(runtime, work, slot) if work else None

    @functools.cached_property
    def step(self) -> Step:
        call = self.call
        step = Step(call.run, call.node, call.item, self.work.attempt, call.idempotency_key)
        return step.connected_to(self.channel)

    def fill_in(self, run: StoredRun) -> None:
        """Make an abridged call whole."""
        if self.call.is_abridged:
            with self.database.session() as session:
                self.call = (run.take_up(session) and run.whole_call(self.work)) or self.call
            if self.call.is_abridged:
                raise GivenBack("the node is no longer wanted, and does not start")

    def begin(self) -> None:
        """Raises `GivenBack` if the node is no longer wanted, and `Revoked` if its task is not."""
        try:
            # Any other task has all that it needs in its message.
            if not isinstance(self.call, TaskCall) or self.call.failure:
                self.fill_in(StoredRun(self.call.run))
            self._check_revoked()
            is_unwanted = self.has_lost_race() or self._has_gone_stale()
        except TRANSIENT as error:
            raise GivenBack(error) from error
        if is_unwanted:
            raise GivenBack("the node is no longer wanted, and does not start")
        self._has_begun = True

    def _check_revoked(self) -> None:
        """A task with an id of its own may have been revoked long before its node was reached."""
        if isinstance(call := self.call, TaskCall) and call.task_id:
            with contextlib.suppress(SchemaError):  # The previous schema keeps no revokes.
                if self.database.call(functions.is_revoked(call.run, call.task_id)):
                    raise verdicts.Revoked

    def _has_gone_stale(self) -> bool:
        """Ask again if the claim is no longer fresh, since a cancel or a lost lease may have come meanwhile."""
        asked_at, is_good_for = self.claim.asked_at, _FRESH
        while (age := (now := time.monotonic()) - asked_at) >= is_good_for:
            # The answer can go stale too, so allow a wider margin. It follows the delay just seen, or a busy database
            # would be asked several times for each step. A rate needs its margin small.
            delay = 0 if self.call.is_limited else min(age, 1)
            asked_at, is_good_for = now, 2 * max(is_good_for, delay)
            if self.is_unwanted():
                return True
        return False

    def is_unwanted(self) -> bool:
        if self.call.is_limited:  # A rate counts from when the task really starts.
            return not self.database.call(functions.renew(self.work.id, self.claim.token))
        return bool(self.database.call(functions.unwanted({str(self.work.id): self.claim.token})))

    def has_lost_race(self) -> bool:
        """Only the engine can tell whether an outcome ends a race, so it is first given any that is waiting.

        A race that stays undecided counts as lost for now, and the work is tried again later.
        """
        if not self.call.is_racing:
            return False
        undecided = functions.is_undecided(self.work.id, self.claim.token, locks=False)
        for advances in range(_ADVANCES_IN_A_RACE):
            if not self.database.call(undecided):
                return advances > 0 and self.is_unwanted()
            self.runtime.advance(self.call.run)
        return True

    def watching(self, session: Session) -> contextlib.AbstractContextManager[None]:
        return self.runtime.watchdog.watching(self.work.id, self.claim.token, session)

    def commit(self, session: Session, value: Value, cleanup: Statements) -> None:
        """Record success inside the statement's own transaction, and commit both or neither."""
        verdict = Verdict("succeed", value, is_atomic=True, is_followed=self.is_followed)
        try:
            # The lock keeps further outcomes of the race out until this one has committed.
            claim = (self.work.id, self.claim.token)
            if self.call.is_racing and session.call(functions.is_undecided(*claim, locks=True)):
                self.runtime.advance(self.call.run)
            if not self._write(session, verdict, cleanup=cleanup):
                raise GivenBack("the statement was rolled back, since its node is no longer wanted")
        except (psycopg.Error, SchemaError) as error:
            is_lost = session.connection.broken
            # A migration cancels the calls that wait for it.
            is_transient = isinstance(error, psycopg.errors.QueryCanceled) or (
                is_outage(error) and isinstance(error, TRANSIENT)
            )
            # The next node's data may be at fault. So give the work back: its next try will not pass on.
            is_passing = self._asked_to_pass or is_lost or is_transient
            # `sql.run` finds out whether the server or the statement made a transaction read-only.
            if not is_passing or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                raise
            cause = f"the statement was rolled back, since its outcome could not be recorded: {error}"
            raise GivenBack(cause, died=is_lost) from error
        self.verdict = verdict

    def succeed(self, result: object, **marks: Any) -> None:
        """Raises `BadValue`, with nothing recorded, if the result cannot be stored."""
        try:
            value = self.value_of(result)
            self.end(replace(value, **marks) if marks else value)
        except psycopg.DataError as error:
            raise BadValue(f"the result cannot be stored: {error.diag.message_primary}") from None

    def value_of(self, result: object) -> Value:
        # A canvas's steps get what Celery would give them.
        if isinstance(self.call, TaskCall) and not self.call.canvas:
            result = verdicts.with_types(self.runtime.app.tasks.get(self.call.name), self.call, result)
        return verdicts.value_of(self.work, result, self.settings, exact=self.runtime.keeps_types)

    def judge(self, ended: Value | BaseException | NodeError) -> Verdict:
        task = self.runtime.app.tasks.get(self.call.name) if isinstance(self.call, TaskCall) else None
        facts = {"has_begun": self._has_begun, "has_own_retries": internals.retries_by_itself(task)}
        verdict = verdicts.judge(self.work, ended, self.settings, **facts, chance=random.random())
        is_outcome = verdict.kind in {"succeed", "fail"}
        return replace(verdict, is_followed=self.is_followed) if is_outcome else verdict

    def end(self, ended: Value | BaseException | NodeError) -> Verdict:
        """Judge and record the attempt's end, unless that is done already. Returns the verdict that stands."""
        return self.verdict or self.settle(self.judge(ended))

    def settle(self, verdict: Verdict) -> Verdict:
        """Record a verdict. A refused one becomes a release, and one that cannot be written yet is kept."""
        try:
            tries = (lambda write: write()) if verdict.kind == "release" else write_status
            is_accepted = tries(functools.partial(self.record, verdict))
        except (DatabaseUnavailable, psycopg.Error, SoftTimeLimitExceeded) as error:
            if isinstance(error, psycopg.DataError) and verdict.value:
                raise
            if isinstance(error, psycopg.DataError) and verdict != (plain := _in_ascii(verdict)):
                return self.settle(plain)  # The database's encoding lacks one of its characters.
            is_accepted, verdict = True, self._keep(verdict, error)
        if not is_accepted and verdict.kind != "release":
            dropped = GivenBack("the outcome was dropped, since the node is no longer this attempt's")
            logger.info("%s: %s", self, dropped)
            return self.settle(self.judge(dropped))
        self.verdict = verdict
        return verdict

    def record(self, verdict: Verdict) -> bool:
        """Try once to record a verdict, in a transaction of its own."""
        if not self.end_channel(verdict):
            return False
        if self.go_on:  # If this fails, the plain record below shows whether the node itself is at fault.
            with (
                contextlib.suppress(DatabaseUnavailable, psycopg.Error, Overtaken),
                self.database.session() as session,
            ):
                return self._write(session, verdict, session.begin())
        self.go_on = None
        with self.database.session() as session:
            return self._write(session, verdict, session.begin())

    def end_channel(self, verdict: Verdict) -> bool:
        """Write the task's last events. False for a success of a task that was told to stop, which may have done only a part."""
        try:
            self.channel.end(keeps_events=verdict.kind != "release")
        except (psycopg.DataError, SchemaError):
            if verdict.value:
                raise
        return not (verdict.value and self.channel.is_stopped)

    def _write(
        self, session: Session, verdict: Verdict, before: Statements = (), cleanup: Statements = ()
    ) -> bool:
        go_on, self.go_on = self.go_on, None
        verdict, slot, advance = go_on(session, verdict) if go_on and verdict.value else Sequel(verdict)
        if advance:
            if reserve(session, self.call.run, before):
                return self._write_and_advance(session, verdict, advance)
            before = ()
        self._asked_to_pass = verdict.passed_at is not None
        is_for_relays = not verdict.is_followed and verdict.kind not in {"send", "hand_over"}
        how: dict[str, Any] = {"before": before, "after": (*COMMIT, *cleanup, *[NOTIFY] * is_for_relays)}
        with self.runtime.watchdog.claiming(slot.token if slot else None):
            self.taken = settle(session, self.work, self.claim.token, verdict, slot, **how)
        return self.taken is not None

    def _write_and_advance(self, session: Session, verdict: Verdict, advance: AdvanceTransaction) -> bool:
        with self.runtime.watchdog.claiming(advance.slot.token):
            if settle(session, self.work, self.claim.token, verdict) is None:
                session.execute(*COMMIT)
                return False
            self.taken, self.has_advanced = advance.make_within(session), True
        return True

    def _keep(self, verdict: Verdict, cause: Exception) -> Verdict:
        kept, self.go_on = replace(verdict, is_followed=False), None
        if verdict.kind != "release":
            logger.warning("%s: the outcome could not be recorded, and is kept until it can: %s", self, cause)

        def fail(cause: Exception) -> bool:
            reason = ascii_text(str(cause).partition("\n")[0])
            message = f"the node ran, but its outcome cannot be stored: {reason}"
            sqlstate = getattr(cause, "sqlstate", None)
            error = NodeError(type(cause).__name__, message, attempts=self.work.attempt, sqlstate=sqlstate)
            return self.record(Verdict("fail", error=error))

        self.runtime.watchdog.keep(Offer(str(self), functools.partial(self.record, kept), fail))
        return kept

    def close(self) -> None:
        """Give the claim back if it has no verdict, as after a `SystemExit` that ends no process.

        One that is being terminated leaves that to the main process, which knows whether the cause
        is a time limit or a revoke.
        """
        if not internals.is_being_terminated():
            self.end(GivenBack("the task exited", died=True))


def _in_ascii(verdict: Verdict) -> Verdict:
    if not (error := verdict.error):
        return verdict
    traceback = error.traceback and ascii_text(error.traceback)
    return replace(verdict, error=replace(error, message=ascii_text(error.message), traceback=traceback))
