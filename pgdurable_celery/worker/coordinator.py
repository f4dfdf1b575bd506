"""The coordinator, which is a slot's loop: for one slice it takes what is first in order, and does that."""

from __future__ import annotations

import functools
import logging
import time

import psycopg
from kombu.exceptions import ContentDisallowed
from msgspec.structs import replace

from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.engine.state import Outcome
from pgdurable_celery.errors import NodeError
from pgdurable_celery.store import functions
from pgdurable_celery.store.advancing import Advance, next_row
from pgdurable_celery.store.connections import Session
from pgdurable_celery.store.coordination import StoredRun
from pgdurable_celery.store.fleet import Profile
from pgdurable_celery.store.work import Slot, Taken, Verdict, Work
from pgdurable_celery.worker import in_slot, messages, routes
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.routes import Way
from pgdurable_celery.worker.runtime import NEW_RUNS_TURN, TRANSIENT, Runtime
from pgdurable_celery.worker.watchdog import INTERVAL

logger = logging.getLogger(__name__)

#: What to do next, and the `Slot` whose token claimed it.
Next = tuple[Taken | None, Slot]


def advance(runtime: Runtime, run: StoredRun | str, *, takes: bool = False) -> Next:
    """Advance a run. With `takes`, the slot gets what it is to do next in the same commit."""
    stored, file = StoredRun(run) if isinstance(run, str) else run, functools.partial(routes.file, runtime)
    patience, may_pass = 2 * runtime.settings.lease, takes and runtime.settings.run_ahead > 0

    def make(slot: Slot) -> Taken | None:
        return Advance(runtime.database, stored, slot, file, patience, takes, may_pass).make()

    return runtime.claiming(make, takes=takes)


class Coordinator:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._slice_ends = time.monotonic() + (runtime.settings.run_ahead or INTERVAL)
        self._run = StoredRun("")
        self._has_run_a_node = self._is_cut_short = self._new_runs_had_turn = False
        #: The runs for which this loop has logged steps that are not folded in yet, and since when.
        self._unfolded: dict[str, float] = {}
        #: What the last success asked for: the `Slot` that it used, and the next node with its route.
        self._asked: tuple[Slot, Work | None, routes.Route | None] | None = None

    def coordinate(self, run_id: str | None = None) -> None:
        """Work for one slice. If a run is given, advance that first."""
        runtime = self._runtime
        try:
            with runtime.watchdog.calling(self._keep_up):
                taken, slot = self._advance(run_id) if run_id else self._take()
                while taken:
                    taken, slot = self._act(taken, slot)
            self._fold(time.monotonic())
            if self._is_cut_short:
                # The new runs' turn ends with the slice, unless they have not had it yet.
                if self._new_runs_had_turn:
                    runtime.nodes_since_new %= NEW_RUNS_TURN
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
        if taken.work:
            return self._do(taken, taken.work, slot)
        if taken.run:
            return self._advance(taken.run)
        return self._take() if self._may_go_on() else (None, slot)

    def _may_go_on(self) -> bool:
        limits = self._runtime.child_limits
        is_spent = self._has_run_a_node and limits and not limits.allow_another()
        self._is_cut_short |= bool(is_spent) or time.monotonic() >= self._slice_ends
        return not self._is_cut_short

    def _take(self) -> Next:
        self._run.is_current = False
        database = self._runtime.database
        return self._runtime.claiming(lambda slot: database.call(functions.take(slot)), takes=True)

    def _turn_to(self, run_id: str) -> StoredRun:
        self._run = self._run if run_id == self._run.id else StoredRun(run_id)
        return self._run

    def _advance(self, run_id: str) -> Next:
        self._unfolded.pop(run_id, None)
        return advance(self._runtime, self._turn_to(run_id), takes=self._may_go_on())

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
        runtime, run = self._runtime, self._turn_to(work.call.run)
        if taken.has_passed:
            self._unfolded.setdefault(run.id, time.monotonic())
        attempt = Attempt(runtime, work, slot)
        attempt.is_followed = True
        with runtime.watchdog.claiming(slot.token):
            route = self._asked[2] if self._asked and self._asked[1] is work else self._route(attempt)
            profile, self._asked = runtime.profile(), None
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
        attempt.go_on = None if attempt.work.sends else functools.partial(self._go_on, attempt.work)
        try:
            in_slot.run(attempt, route, profile)
        except BaseException:  # A hook may raise after the next claim has been granted.
            if self._asked:
                self._runtime.watchdog.disown(self._asked[0].token)
            raise
        answer = attempt.taken
        if not (answer and self._asked and (answer.has_passed or answer.work or answer.run)):
            return None
        self._unfolded.setdefault(self._run.id, time.monotonic())
        self._run.is_current &= answer.has_passed
        slot, following, _ = self._asked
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
            return routes.route_of(runtime, attempt.call)
        except TRANSIENT:
            raise
        except Exception as error:  # noqa: BLE001 - routing runs the user's code
            attempt.end(error if isinstance(error, GivenBack) else messages.cannot_send(error))
            return None

    def _is_readable(self, attempt: Attempt, route: routes.Route, profile: Profile) -> bool:
        try:
            if route.is_users and route.is_served and route.queue in profile.queues:
                self._runtime.check_accepts(route.serializer)
        except ContentDisallowed as error:
            attempt.end(messages.cannot_send(error))
        return not attempt.verdict

    def _go_on(self, work: Work, session: Session, verdict: Verdict) -> tuple[Verdict, Slot | None]:
        """Ask, along with a success, for the next node of its branch, or else for what is first in order."""
        call, run, following, route = work.call, self._run, None, None
        if call.role or not self._may_go_on():
            return verdict, None
        slot = self._runtime.new_slot(takes=True)
        try:
            outcome = Outcome((int(call.node, 16), call.item), work.generation, verdict.value)
            is_current = not call.is_last and run.take_up(session) and run.is_edition_of(call)
            if is_current and (followed := run.follow(session, outcome)):
                command, at = followed
                assert command.call
                route = routes.route_of(self._runtime, command.call)
                filing = routes.file(self._runtime, command.call, route)
                if filing.queue in slot.queues:
                    verdict = replace(verdict, passed_at=at, changes=next_row(command, filing))
                    following = Work(work.id, filing.task_id, command.call, command.execution.generation)
        except psycopg.Error:
            raise
        except Exception:  # The advance will raise the same error, and knows how to deal with it.
            logger.debug("Run %s is left to an advance", run.id, exc_info=True)
        if not (following or call.may_wait):
            return verdict, None
        self._asked = slot, following, route
        return verdict, slot
