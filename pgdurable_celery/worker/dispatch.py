"""Where each piece of ready work goes: this slot, a chord, or the run's pool.

A pool is for a fan-out with more nodes than the fleet has slots. Its nodes get no message each.
Instead one *lane* is sent for each slot, and works through them as run-ahead does. What is
still there after some seconds, being slow or having lost its lanes, gets messages after all.

While the fleet is behind, a message would only queue. So a small fan-out is pooled for this slot
alone, and what that has not reached within a slice is due for messages.
"""

from __future__ import annotations

import contextlib
import os
import uuid

from msgspec import Struct
from msgspec.structs import replace

from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.state import Changes, Command
from pgdurable_celery.engine.subtrees import Subtrees
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph.values import storable_text
from pgdurable_celery.store.coordination import Due, DueRow, Locked
from pgdurable_celery.worker import messages, reports, run_ahead
from pgdurable_celery.worker.attempts import Attempt, Claim
from pgdurable_celery.worker.messages import Message
from pgdurable_celery.worker.relay import POLL
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.tickets import new_work_id

#: The most nodes that are left to one slot.
FEW = 16


class Ahead(Struct):
    """Work that is claimed for this slot."""

    message: Message
    attempt: Attempt
    #: What made it ready, if that happened here.
    command: Command | None = None
    #: The pool's next node is to follow it.
    is_lane: bool = False
    #: The work that this lane has just recorded, and not advanced from.
    after: uuid.UUID | None = None

    def __post_init__(self) -> None:
        self.attempt.ticket = replace(self.attempt.ticket, shares_chord=self.is_lane)


class Dispatch(Struct):
    """Decided before the commit, and done after it."""

    runtime: Runtime
    run_id: str
    may_run_ahead: bool = True
    is_behind: bool = False
    now: float = 0
    rows: list[DueRow] = []
    chords: dict[object, list[Message]] = {}
    ahead: Ahead | None = None
    lanes: int = 0
    #: The commit has made some other run due.
    has_woken: bool = False
    #: Failed iterations, to count in the metrics.
    absorbed: int = 0
    #: Work that fails without being sent: its id, its attempt, why, and whether to retry it.
    failures: list[tuple[uuid.UUID, int, NodeError, bool]] = []
    _poolable: list[tuple[DueRow, Message, object]] = []

    @property
    def _is_due_soon(self) -> bool:
        """Sooner than a relay would look by itself."""
        return any(row.due_at and row.due_at < self.now + POLL for row in self.rows if not row.pooled_at)

    @property
    def _is_urgent(self) -> bool:
        """A delay could lose a race, or run into a timeout."""
        return any(row.race or row.deadline for row in self.rows)

    def plan(self, changes: Changes, locked: Locked) -> None:
        self.now, self.absorbed = locked.now, changes.absorbed
        work = [due for due in locked.due if due.kind == "work"]
        abandoned = Subtrees(changes.abandoned if work else ())
        for due in work:
            if not abandoned.hold(due.node or 0, due.item or ()):
                self._plan_again(due)
        for command in changes.commands:
            self.rows.append(
                row := DueRow.of(command, new_work_id(command.call) if command.call else uuid.uuid4())
            )
            if command.call and not (command.due_at and command.due_at > self.now):
                self._place(row, command.call, command=command)
        self._plan_pool(has_lanes=locked.has_pool)
        if locked.has_pool and work:
            self.lanes = max(self.lanes, 1)  # That work may be all that is left of a lane.

    def _plan_again(self, due: Due) -> None:
        if due.is_opaque:
            message = (
                f"the task has not reported within opaque_deadline ({self.runtime.settings.opaque_deadline:g} s): "
                "no worker serves its queue, or the one that got it died, did not know it, or had it revoked"
            )
            self.failures.append((due.id, due.attempt, NodeError("TaskLost", message), True))
        else:
            self.rows.append(DueRow(due.id, "work"))
            self._place(self.rows[-1], due.call, due.attempt, due.retries)

    def _place(
        self,
        row: DueRow,
        call: AnyCall,
        attempt: int = 1,
        retries: int = 0,
        *,
        command: Command | None = None,
    ) -> None:
        runtime = self.runtime
        try:
            message = Message.of(runtime, row.id, call, attempt, retries)
        except TRANSIENT:
            raise
        except Exception as error:  # noqa: BLE001 - routing runs the user's code
            row.due_at = self.now
            self.failures.append((row.id, attempt, _cannot_send(error), False))
            return
        row.due_at, chord = None, (command and command.join) or row.id
        can_run_here = runtime.settings.run_ahead and run_ahead.is_possible(runtime, message)
        if can_run_here and self.may_run_ahead and not self.ahead:
            claim = Claim()
            row.token, row.worker, row.pid = claim.token, runtime.worker_id, os.getpid()
            self.ahead = Ahead(message, Attempt(runtime, message.ticket, claim, call, retries), command)
        elif message.is_opaque:
            row.opaque_queue, row.due_at = message.ticket.queue, self.now + runtime.settings.opaque_deadline
            self.chords.setdefault(row.id, []).append(message)
        else:
            row.queue = message.ticket.queue
            # A lane's shortcut is for the workers' own role, and ignores priorities.
            is_plain = row.queue == runtime.queue and not (call.role or message.route.get("priority"))
            if can_run_here and command and command.may_be_pooled and is_plain:
                self._poolable.append((row, message, chord))
            else:
                self.chords.setdefault(chord, []).append(message)

    def _plan_pool(self, *, has_lanes: bool) -> None:
        ahead, count = self.ahead, len(self._poolable)
        is_branch_ahead = bool(ahead and ahead.command and ahead.command.may_be_pooled)
        is_kept = self.is_behind and is_branch_ahead and count <= FEW and not (has_lanes or self._is_urgent)
        lanes = self.runtime.fleet_slots() if count and not (has_lanes or is_kept) else 1
        if count < lanes and not has_lanes:
            for _, message, chord in self._poolable:
                self.chords.setdefault(chord, []).append(message)
            return
        for row, _, _ in self._poolable:
            row.pooled_at = self.now
            if is_kept:
                row.queue, row.due_at = None, self.now + self.runtime.settings.run_ahead
        self.lanes = lanes - is_branch_ahead if count else 0
        if ahead and is_branch_ahead:
            self.ahead = Ahead(ahead.message, ahead.attempt, is_lane=True)

    def publish(self) -> None:
        try:
            with contextlib.suppress(*TRANSIENT):  # Neither is worth failing for.
                if self.has_woken or self._is_due_soon:
                    self.runtime.database.notify()
                if self.absorbed:
                    self.runtime.database.call("_count_loop_failures", self.absorbed)
            for header in self.chords.values():
                self._publish(header)
            for _ in range(self.lanes):
                messages.send_lane(self.runtime, self.run_id, pooled_by=self.now)
            for work, attempt, error, may_retry in self.failures:
                reports.record_failure(self.runtime, work, attempt, error, may_retry=may_retry)
        except BaseException:
            self.disown()
            raise

    def disown(self) -> None:
        """Its claim will not be acted on. It may have committed, with the answer lost."""
        if self.ahead:
            self.runtime.watchdog.disown(self.ahead.attempt.token)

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
            attempt.release("its message could not be sent")


def _cannot_send(error: Exception) -> NodeError:
    return NodeError(type(error).__name__, storable_text(f"the task cannot be sent: {error}"))
