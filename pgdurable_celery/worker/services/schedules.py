"""Starting scheduled workflows. Every worker tries, and a row lock picks one for each tick."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from datetime import datetime

import psycopg

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.schedule import GRACE, MAX_TICKS, Schedule
from pgdurable_celery.store.database.connections import COMMIT, NOTIFY, Session
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.fleet import SchedulePosition, StoredSchedule
from pgdurable_celery.worker.runtime import RETRY_WAIT, Runtime
from pgdurable_celery.worker.services.service import Service

logger = logging.getLogger(__name__)

_BATCH = 100
#: The owner of a schedule that is part of a workflow's code.
_NO_ROLE = 0
#: A start may meet a lock of a user's open transaction, and must not hold up the other schedules.
_HARDLY_WAIT = "SET LOCAL lock_timeout = 10"


class _NotStarted(Exception):
    def __init__(self, problem: str, *, is_held_up: bool | None) -> None:
        super().__init__(problem)
        self.wait = RETRY_WAIT if is_held_up else GRACE / 2


class Scheduler(Service):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._namespace = runtime.settings.namespace
        self._next_look: dict[str, float] = {}

    def step(self) -> float:
        for name, workflow in list(self.runtime.workflows.items()):
            if workflow.schedule and self._next_look.get(name, 0) <= time.monotonic():
                # If it fails, it waits longer than the service does, and so does not hold up those after it.
                self._next_look[name] = time.monotonic() + 2 * RETRY_WAIT
                self._next_look[name] = self._start_due(workflow, workflow.schedule) + time.monotonic()
        stored = self._tick_stored()
        return min([stored, *(max(at - time.monotonic(), 0.01) for at in self._next_look.values())])

    def _start_due(self, workflow: Definition, schedule: Schedule) -> float:
        """Act on the schedule in a workflow's code. Returns how long until there can be more to do."""
        name = workflow.name
        with self.runtime.database.session() as session:

            def start(tick: datetime) -> str | None:
                given, flow = workflow.prepare(workflow.input_at(tick))
                flow = (flow or {}) | {"schedule": name}
                call = functions.start_in(
                    workflow.envelope, input=given, workflow=name, namespace=self._namespace, flow=flow
                )
                return session.call(call).id

            lock = functions.lock_schedule(name, namespace=self._namespace, schedule=schedule)
            at = session.call(lock, before=(*session.begin(self.runtime.settings.lease), _HARDLY_WAIT))
            if at is None or at.is_paused:
                return 1
            try:
                wait = self._pass_ticks(session, name, _NO_ROLE, schedule, at, start)
            except psycopg.errors.LockNotAvailable:
                return RETRY_WAIT
            except BadValue as problem:
                logger.error("The schedule of %s starts nothing: %s", name, problem)
                session.call(
                    functions.rest_schedule(
                        name, namespace=self._namespace, role=_NO_ROLE, look=None, problem=str(problem)
                    )
                )
                wait = GRACE
            session.execute(*COMMIT, NOTIFY)
        return min(wait, GRACE)

    def _tick_stored(self) -> float:
        """Act on the stored schedules. Only those whose time has come are read."""
        with self.runtime.database.session() as session:
            begin = session.begin(self.runtime.settings.lease)
            due = session.call(functions.due_schedules(self._namespace, limit=_BATCH), before=begin)
            for at in due:
                start = functools.partial(self._start_stored, session, at)
                try:
                    self._pass_ticks(session, at.key, at.role, at.schedule, at, start)
                except (_NotStarted, ValueError) as problem:
                    # The tick is kept, since a deploy may cure this.
                    look, why = at.now + getattr(problem, "wait", GRACE / 2), str(problem)
                    session.call(
                        functions.rest_schedule(
                            at.key, namespace=self._namespace, role=at.role, look=look, problem=why
                        )
                    )
            session.execute(*COMMIT, *[NOTIFY] * bool(due))
        return 0 if len(due) == _BATCH else 1 - time.time() % 1 + 0.01  # Ticks are on whole seconds.

    def _start_stored(self, session: Session, at: StoredSchedule, tick: datetime) -> str | None:
        call = functions.tick(at.key, tick.timestamp(), namespace=self._namespace, role=at.role)
        started = session.call(call)
        if started.problem:
            raise _NotStarted(started.problem, is_held_up=started.is_held_up)
        return started.id

    def _pass_ticks(
        self,
        session: Session,
        key: str,
        role: int,
        schedule: Schedule,
        at: SchedulePosition,
        start: Callable[[datetime], str | None],
    ) -> float:
        """Act on the ticks of a locked schedule that have come. Returns how long until there can be more to do."""
        due = schedule.due(at.last_tick, at.now)
        is_behind = len(due) == MAX_TICKS
        for tick in due:
            if at.is_running and schedule.overlap == "wait":
                is_behind = True
                break
            run_id = None if at.is_running and schedule.overlap == "skip" else start(tick)
            at.is_running = True
            session.call(
                functions.pass_tick(key, tick.timestamp(), run_id, namespace=self._namespace, role=role)
            )
        following = schedule.next_tick(at.now)
        next_at = following.timestamp() if following else None
        look_at = at.now + 0.25 if is_behind else next_at
        look = None if role == _NO_ROLE else look_at
        session.call(functions.rest_schedule(key, next_at, namespace=self._namespace, role=role, look=look))
        return look_at - at.now if look_at else GRACE
