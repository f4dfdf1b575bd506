"""The coordinator, which is a slot's loop: it takes what is first in order, does that, and takes the next.

Within a slice of time it follows one branch of a run. It ends when there is nothing to do, or at the end of a slice if
Celery has a task waiting for its slot.
"""

from __future__ import annotations

import functools
import logging
import time
from typing import Any

import psycopg
from kombu.exceptions import ContentDisallowed
from msgspec.structs import replace

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import is_adopted
from pgdurable_celery.engine.state import Outcome
from pgdurable_celery.errors import NodeError
from pgdurable_celery.store.database.connections import Session
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.advancing import AdvanceTransaction, next_row
from pgdurable_celery.store.workers.coordination import StoredRun
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.store.workers.work import Slot, Taken, Verdict, Work
from pgdurable_celery.worker.imitation import in_slot
from pgdurable_celery.worker.runtime import NEW_RUNS_TURN, TRANSIENT, Runtime
from pgdurable_celery.worker.slot import messages, refusals, routes
from pgdurable_celery.worker.slot.adopted import Delivery
from pgdurable_celery.worker.slot.attempts import Attempt, Sequel
from pgdurable_celery.worker.slot.routes import Way
from pgdurable_celery.worker.slot.watchdog import INTERVAL

logger = logging.getLogger(__name__)

#: What to do next, and the `Slot` whose token claimed it.
Next = tuple[Taken | None, Slot]


#: The seconds after which a loop ends in any case, so that its pool can shrink or restart.
_LONGEST_LOOP = 60


def advance(runtime: Runtime, run: StoredRun | str, *, takes: bool = False, may_pass: bool = True) -> Next:
    """Advance a run. With `takes`, the slot gets what it is to do next in the same commit."""
    stored = StoredRun(run) if isinstance(run, str) else run
    return runtime.claiming(
        lambda slot: _advance_of(runtime, stored, slot, takes, may_pass).make(), takes=takes
    )


def _advance_of(
    runtime: Runtime, run: StoredRun, slot: Slot, takes: bool, may_pass: bool
) -> AdvanceTransaction:
    file, settings = functools.partial(routes.file, runtime), runtime.settings
    may_pass = may_pass and takes and settings.run_ahead > 0
    return AdvanceTransaction(runtime.database, run, slot, file, runtime.workflows, takes, may_pass)


class Coordinator:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._slice = runtime.settings.run_ahead or INTERVAL
        self._began = time.monotonic()
        self._slice_ends = self._began + self._slice
        self._run = StoredRun("")
        self._has_run_a_node = self._is_cut_short = self._new_runs_had_turn = False
        #: Its last node outlasted a slice. If the next does too, a pass would only leave a fold to the watchdog.
        self._was_slow = False
        #: The runs for which this loop has logged steps that are not folded in yet, and since when.
        self._unfolded: dict[str, float] = {}
        #: What the last success asked for: the `Slot` that it used, and the next node with its route.
        self._pending_handoff: tuple[Slot, Work | None, routes.Route | None] | None = None

    def coordinate(self, run_id: str | None = None) -> None:
        """Work until there is a reason to end. If a run is given, advance that first."""
        runtime = self._runtime
        try:
            with runtime.watchdog.calling(self._keep_up):
                taken, slot = self._advance(run_id) if run_id else self._take()
                while taken:
                    taken, slot = self._act(taken, slot)
            self._fold(time.monotonic())
            if self._is_cut_short:
                self._end_slice()
                runtime.database.notify()
        except TRANSIENT as error:
            logger.warning("A slot has stopped, and recovery will go on from there: %s", error)
        finally:
            runtime.announcer.flush()

    def _act(self, taken: Taken, slot: Slot) -> Next:
        runtime = self._runtime
        runtime.turns = taken.turns or runtime.turns
        self._new_runs_had_turn |= (
            runtime.nodes_since_new >= NEW_RUNS_TURN and not taken.has_passed and taken.line != "advance"
        )
        if taken.line == "new" and (taken.work or taken.is_admitted):
            runtime.nodes_since_new = 0
        elif taken.work and not taken.has_passed:
            runtime.nodes_since_new = min(runtime.nodes_since_new + 1, NEW_RUNS_TURN)
        if not (taken.has_passed or self._is_cut_short) and time.monotonic() >= self._slice_ends:
            self._end_slice()
        if taken.work:
            return self._do(taken, taken.work, slot)
        if taken.run:
            return self._advance(taken.run)
        return self._take() if self._may_go_on() else (None, slot)

    def _end_slice(self) -> None:
        # The new runs' turn ends with the slice, unless they have not had it yet.
        if self._new_runs_had_turn:
            self._runtime.nodes_since_new %= NEW_RUNS_TURN
        self._new_runs_had_turn, self._slice_ends = False, time.monotonic() + self._slice

    def _may_go_on(self) -> bool:
        runtime, now = self._runtime, time.monotonic()
        is_spent = self._has_run_a_node and runtime.child_limits and not runtime.child_limits.allow_another()
        is_wanted = (
            not runtime.settings.run_ahead or runtime.backlog.exists() or now > self._began + _LONGEST_LOOP
        )
        self._is_cut_short |= bool(is_spent) or (is_wanted and now >= self._slice_ends)
        return not self._is_cut_short

    def _take(self) -> Next:
        self._run.is_current = False
        database = self._runtime.database
        return self._runtime.claiming(lambda slot: database.call(functions.take(slot)), takes=True)

    def _switch_to(self, run_id: str) -> StoredRun:
        self._run = self._run if run_id == self._run.id else StoredRun(run_id)
        return self._run

    def _advance(self, run_id: str) -> Next:
        self._unfolded.pop(run_id, None)
        return advance(
            self._runtime, self._switch_to(run_id), takes=self._may_go_on(), may_pass=not self._was_slow
        )

    def _keep_up(self) -> None:
        """The watchdog calls this, so that a slow node holds back neither statuses nor events."""
        self._runtime.announcer.flush()
        self._fold(time.monotonic() - INTERVAL)

    def _fold(self, before: float) -> None:
        old = [run for run, since in list(self._unfolded.items()) if since <= before]
        runs = [run for run in old if self._unfolded.pop(run, 0)]  # The other thread may have taken it.
        for run in self._runtime.database.call(functions.unfolded_runs(runs)) if runs else ():
            advance(self._runtime, run)

    def _do(self, taken: Taken, work: Work, slot: Slot) -> Next:
        runtime, run = self._runtime, self._switch_to(work.call.run)
        if taken.has_passed:
            self._unfolded.setdefault(run.id, time.monotonic())
        attempt = Attempt(runtime, work, slot)
        attempt.is_followed = True
        with runtime.watchdog.claiming(slot.token):
            route = (
                self._pending_handoff[2]
                if self._pending_handoff and self._pending_handoff[1] is work
                else None
            ) or self._route(attempt)
            profile, self._pending_handoff = runtime.profile(), None
            if route and route.queue in profile.queues:
                runtime.last_queue = route.queue
            route = route if route and self._is_readable(attempt, route, profile) else None
            if route and (way := routes.way_of(route, profile, runtime.settings.run_ahead)) is not Way.HERE:
                messages.send(attempt, route)
                # After sending a chord the loop ends. If it sent more, the backlog would move to the broker.
                return self._take() if way is Way.LINKS and self._may_go_on() else (None, slot)
        return (route and self._run_here(attempt, route, profile)) or self._advance(run.id)

    def _run_here(self, attempt: Attempt, route: routes.Route, profile: Profile) -> Next | None:
        """Run a node in this slot. Returns what the slot was given to do next along with the node's success, if anything."""
        if self._has_run_a_node and self._runtime.child_limits:
            self._runtime.child_limits.count_another()
        self._has_run_a_node = True
        # Work that was given back does not pass on, since the next node's data may have been the cause.
        attempt.go_on = None if attempt.work.sends else functools.partial(self._go_on, attempt, route)
        try:
            in_slot.run(attempt, route, profile)
        except BaseException:  # A hook may raise after the next claim has been granted.
            if self._pending_handoff:
                self._runtime.watchdog.disown(self._pending_handoff[0].token)
            raise
        answer = attempt.taken
        if attempt.has_advanced and self._pending_handoff:
            self._unfolded.pop(self._run.id, None)
            return answer, self._pending_handoff[0]
        if not (answer and self._pending_handoff and (answer.has_passed or answer.work or answer.run)):
            return None
        self._unfolded.setdefault(self._run.id, time.monotonic())
        self._run.is_current &= answer.has_passed
        slot, following, _ = self._pending_handoff
        return replace(answer, work=following) if answer.has_passed else answer, slot

    def _route(self, attempt: Attempt) -> routes.Route | None:
        """Fill in and route an attempt's call. Returns None if that has ended the attempt."""
        runtime, work = self._runtime, attempt.work
        if work.is_opaque:
            cause = (
                f"the task has not reported within opaque_deadline ({runtime.settings.opaque_deadline:g} s): "
                "no worker serves its queue, or the one that got it died, did not know it, or had it revoked"
            )
            attempt.end(NodeError("TaskLost", cause))
            return None
        try:
            attempt.fill_in(self._run)
            if is_adopted(attempt.call):
                loop: Any = runtime.app.current_worker_task
                return Delivery(attempt, loop.request.hostname).route(runtime.profile())
            return routes.route_of(runtime, attempt.call)
        except TRANSIENT:
            raise
        except Exception as error:  # noqa: BLE001 - routing runs the user's code
            attempt.end(refusals.cannot_prepare(error))
            return None

    def _is_readable(self, attempt: Attempt, route: routes.Route, profile: Profile) -> bool:
        try:
            if route.is_users and route.is_served and route.queue in profile.queues:
                self._runtime.check_accepts(route.serializer)
        except ContentDisallowed as error:
            attempt.end(refusals.cannot_prepare(error))
        return not attempt.verdict

    def _go_on(self, attempt: Attempt, route: routes.Route, session: Session, verdict: Verdict) -> Sequel:
        """Ask, along with a success, for the next node of its branch, for what is first in order, or for the run's advance."""
        runtime, call, now = self._runtime, attempt.work.call, time.monotonic()
        self._was_slow = now - attempt.claim.asked_at >= self._slice
        if call.role:
            return Sequel(verdict)
        takes = self._may_go_on()
        slot, is_in_slice = runtime.new_slot(takes=takes), takes and now < self._slice_ends
        if is_in_slice and (passing := self._pass_on(attempt.work, session, verdict, slot)):
            return Sequel(passing, slot)
        self._pending_handoff = slot, None, None
        # In a fan-out, quick outcomes wait to be folded in together.
        may_take = takes and call.may_wait
        if (may_take and not self._was_slow) or not _may_advance_with(verdict, attempt, route):
            return Sequel(verdict, slot if may_take else None)
        return Sequel(
            verdict, slot if may_take else None, _advance_of(runtime, self._run, slot, takes, may_pass=False)
        )

    def _pass_on(self, work: Work, session: Session, verdict: Verdict, slot: Slot) -> Verdict | None:
        """The verdict that passes the claim on to the next node of its branch, if that can be done."""
        call, run = work.call, self._run
        try:
            outcome = Outcome((int(call.node, 16), call.item), work.generation, verdict.value)
            is_current = not call.is_last and run.take_up(session) and run.is_edition_of(call)
            if is_current and (followed := run.follow(session, outcome)):
                command, at = followed
                assert command.call
                # An adopted task's message is stored with this verdict, and says where it is to run.
                route = None if is_adopted(command.call) else routes.route_of(self._runtime, command.call)
                filing = routes.file(self._runtime, command.call, route)
                if filing.queue in slot.queues or (filing.is_in_order and not filing.queue):
                    self._pending_handoff = (
                        slot,
                        Work(work.id, filing.task_id, command.call, command.execution.generation),
                        route,
                    )
                    return replace(verdict, passed_at=at, changes=next_row(command, filing))
        except psycopg.Error:
            raise
        except Exception:  # The advance will raise the same error, and knows how to deal with it.
            logger.debug("Run %s is left to an advance", run.id, exc_info=True)
        return None


def _may_advance_with(verdict: Verdict, attempt: Attempt, route: routes.Route) -> bool:
    """Whether the run can be advanced in the commit that records a success."""
    call = attempt.call
    # A statement's own transaction holds the user's locks. Races and limits have locks that other branches take in another order.
    has_other_locks = verdict.is_atomic or call.is_racing or (call.is_limited and call.may_wait)
    # What follows a task may count on its hooks, and on its result in the backend. Celery comes to those after this commit.
    has_more_to_do = not route.delivery and (route.keeps_result or internals.has_success_hooks(route.task))
    return not (has_other_locks or has_more_to_do)
