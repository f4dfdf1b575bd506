"""Starting scheduled workflows. Every worker tries, and a row lock picks one for each tick."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from celery.schedules import crontab
from msgspec import Struct

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs, cron
from pgdurable_celery.graph.flow import Flow
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store import released
from pgdurable_celery.store.connections import COMMIT, NOTIFY, Session
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.service import Service

#: How late a tick may start and not count as missed.
GRACE = 60
_BATCH = 100
#: Longer than a service waits, so that one schedule that fails does not hold up those after it.
_AFTER_FAILURE = 2
_AFTER_PROBLEM = 30


@dataclass(frozen=True)
class Schedule:
    """When a workflow starts by itself. A sixth field in front of `cron` is seconds.

    `missed` is for ticks that pass while no worker runs: start the `"latest"` of them, `"all"`,
    or `"skip"` them. `overlap` is for a tick that comes while the last one's run is still going:
    `"allow"` it, `"skip"` it, or `"wait"` until that run ends.
    """

    cron: str
    tz: str | None = None
    missed: Literal["latest", "all", "skip"] = "latest"
    overlap: Literal["allow", "skip", "wait"] = "allow"

    @classmethod
    def of(cls, given: ScheduleLike, zone: object = None) -> Schedule:
        """Raises `GraphError`. `zone` is the Celery app's, in which it would read a `crontab`."""
        if isinstance(given, crontab):
            given = cls(cron.of_crontab(given), str(zone) if zone else None)
        schedule = cls(given) if isinstance(given, str) else given
        if not isinstance(schedule, Schedule):
            raise GraphError(
                f'a schedule is a cron expression such as "30 2 * * *", a crontab or a Schedule, not {given!r:.60}'
            )
        configs.Schedule.checked({"cron_expr": schedule.cron, "tz": schedule.tz})
        return schedule

    def next_tick(self, after: float) -> datetime | None:
        return next(cron.ticks(self.cron, self.tz, after), None)

    def due(self, last_tick: float, now: float) -> list[datetime]:
        """The ticks to act on, oldest first."""
        if self.missed == "all":
            ticks = itertools.islice(cron.ticks(self.cron, self.tz, last_tick), _BATCH)
            return [tick for tick in ticks if tick.timestamp() <= now]
        latest = itertools.islice(cron.ticks(self.cron, self.tz, int(now) + 1, backwards=True), 1)
        earliest = max(last_tick, now - GRACE) if self.missed == "skip" else last_tick
        return [tick for tick in latest if tick.timestamp() > earliest]


ScheduleLike = str | crontab | Schedule
#: By its name, each workflow's schedule, envelope and flow.
Scheduled = dict[str, tuple[Schedule, str, Flow]]


class _Position(Struct):
    now: float
    last_tick: float
    is_running: bool
    is_paused: bool = False


class _Stored(_Position, kw_only=True):
    key: str
    role: int
    schedule: Schedule


class _NotStarted(Exception):
    pass


class Scheduler(Service):
    def __init__(self, runtime: Runtime, scheduled: Scheduled) -> None:
        super().__init__(runtime)
        self._scheduled = scheduled
        self._next_look: dict[str, float] = {}

    def step(self) -> float:
        for name, (schedule, envelope, flow) in list(self._scheduled.items()):
            if self._next_look.get(name, 0) <= time.monotonic():
                self._next_look[name] = time.monotonic() + _AFTER_FAILURE
                self._next_look[name] = self._start_due(name, schedule, envelope, flow) + time.monotonic()
        return min(
            [self._tick_stored(), *(max(at - time.monotonic(), 0.01) for at in self._next_look.values())]
        )

    def _start_due(self, name: str, schedule: Schedule, envelope: str, flow: Flow) -> float:
        """For a workflow's own schedule. Returns how long until there can be more to do."""
        ours: dict[str, Any] = {"namespace": self.runtime.settings.namespace}
        with self.runtime.database.session() as session:
            if session.has_released_schema():
                released.refuse_new_features({"graph": envelope})
                envelope = released.fit_graph(envelope)

            def start(tick: datetime) -> str:
                given = Value.from_python({"tick": tick})
                run: dict[str, str] = session.call(
                    "_start_in",
                    envelope,
                    None,
                    None,
                    given,
                    None,
                    False,
                    None,
                    name,
                    None,
                    **ours,
                    flow=flow.of_start(given),
                )
                return run["id"]

            before = session.begin(self.runtime.settings.lease)
            at = session.call(
                "_lock_schedule", name, into=_Position | None, before=before, schedule=schedule, **ours
            )
            if at is None or at.is_paused:
                return 1
            wait = _pass_ticks(session, name, schedule, at, start, ours)
            session.execute(*COMMIT)
        return min(wait, GRACE)

    def _tick_stored(self) -> float:
        """For those that are data. Only one whose time has come is read."""
        settings = self.runtime.settings
        with self.runtime.database.session() as session:
            due = session.call(
                "_due_schedules",
                settings.namespace,
                _BATCH,
                into=list[_Stored],
                before=session.begin(settings.lease),
            )
            for at in due:
                ours: dict[str, Any] = {"namespace": settings.namespace, "role": at.role}
                try:
                    _pass_ticks(
                        session,
                        at.key,
                        at.schedule,
                        at,
                        functools.partial(_start_stored, session, at.key, ours),
                        ours,
                    )
                except (
                    _NotStarted,
                    ValueError,
                ) as problem:  # The tick is kept, since a deploy may cure this.
                    session.call(
                        "_rest_schedule",
                        at.key,
                        None,
                        **ours,
                        look=at.now + _AFTER_PROBLEM,
                        problem=str(problem),
                    )
            session.execute(*COMMIT, *[NOTIFY] * bool(due))
        return 0 if len(due) == _BATCH else 1 - time.time() % 1 + 0.01  # Ticks are on whole seconds.


def _start_stored(session: Session, key: str, ours: dict[str, Any], tick: datetime) -> str:
    started = session.call("_tick", key, tick.timestamp(), **ours)
    if started["problem"]:
        raise _NotStarted(started["problem"])
    return str(started["id"])


def _pass_ticks(
    session: Session,
    key: str,
    schedule: Schedule,
    at: _Position,
    start: Callable[[datetime], str],
    ours: dict[str, Any],
) -> float:
    """Act on the ticks of a locked schedule that have come. Returns how long until there can be more to do."""
    due = schedule.due(at.last_tick, at.now)
    is_behind = len(due) == _BATCH
    for tick in due:
        if at.is_running and schedule.overlap == "wait":
            is_behind = True
            break
        run_id = None if at.is_running and schedule.overlap == "skip" else start(tick)
        at.is_running = True
        session.call("_pass_tick", key, tick.timestamp(), run_id, **ours)
    following = schedule.next_tick(at.now)
    next_at = following.timestamp() if following else None
    look_at = at.now + 0.25 if is_behind else next_at
    session.call("_rest_schedule", key, next_at, **ours, look=look_at if "role" in ours else None)
    return look_at - at.now if look_at else GRACE
