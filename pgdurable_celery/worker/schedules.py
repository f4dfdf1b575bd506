"""Starting scheduled workflows. Every worker tries, and a row lock picks one for each tick."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from datetime import datetime

from pgdurable_celery.graph.flow import Flow
from pgdurable_celery.graph.schedule import GRACE, MAX_TICKS, Schedule
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store import functions, released
from pgdurable_celery.store.connections import COMMIT, NOTIFY, Session
from pgdurable_celery.store.fleet import SchedulePosition, StoredSchedule
from pgdurable_celery.worker.runtime import RETRY_WAIT, Runtime
from pgdurable_celery.worker.service import Service

_BATCH = 100
#: The owner of a schedule that is part of a workflow's code.
_NO_ROLE = 0

#: By its name, each workflow's schedule, envelope and flow.
Scheduled = dict[str, tuple[Schedule, str, Flow]]


class _NotStarted(Exception):
    pass


class Scheduler(Service):
    def __init__(self, runtime: Runtime, scheduled: Scheduled) -> None:
        super().__init__(runtime)
        self._scheduled = scheduled
        self._namespace = runtime.settings.namespace
        self._next_look: dict[str, float] = {}

    def step(self) -> float:
        for name, (schedule, envelope, flow) in list(self._scheduled.items()):
            if self._next_look.get(name, 0) <= time.monotonic():
                # If it fails, it waits longer than the service does, and so does not hold up those after it.
                self._next_look[name] = time.monotonic() + 2 * RETRY_WAIT
                self._next_look[name] = self._start_due(name, schedule, envelope, flow) + time.monotonic()
        stored = self._tick_stored()
        return min([stored, *(max(at - time.monotonic(), 0.01) for at in self._next_look.values())])

    def _start_due(self, name: str, schedule: Schedule, envelope: str, flow: Flow) -> float:
        """Act on the schedule in a workflow's code. Returns how long until there can be more to do."""
        with self.runtime.database.session() as session:
            if session.has_released_schema():
                released.refuse_new_features({"graph": envelope})
                envelope = released.fit_graph(envelope)

            def start(tick: datetime) -> str | None:
                given = Value.from_python({"tick": tick})
                call = functions.start_in(
                    envelope, input=given, workflow=name, namespace=self._namespace, flow=flow.of_start(given)
                )
                return session.call(call).id

            lock = functions.lock_schedule(name, namespace=self._namespace, schedule=schedule)
            at = session.call(lock, before=session.begin(self.runtime.settings.lease))
            if at is None or at.is_paused:
                return 1
            wait = self._pass_ticks(session, name, _NO_ROLE, schedule, at, start)
            session.execute(*COMMIT)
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
                    look, why = at.now + GRACE / 2, str(problem)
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
            raise _NotStarted(started.problem)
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
