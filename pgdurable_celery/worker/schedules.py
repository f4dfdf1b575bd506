"""Starting scheduled workflows. Every worker tries, and a row lock picks one for each tick."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from pgdurable_celery.graph import cron
from pgdurable_celery.graph.flow import Flow
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store import released
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.service import Service

#: How late a tick may start and not count as missed.
GRACE = 60
_BATCH = 100
#: Longer than a service waits, so that one schedule that fails does not hold up those after it.
_AFTER_FAILURE = 2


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

    def due(self, last_tick: float, now: float) -> list[datetime]:
        """The ticks to act on, oldest first."""
        if self.missed == "all":
            ticks = itertools.islice(cron.ticks(self.cron, self.tz, last_tick), _BATCH)
            return [tick for tick in ticks if tick.timestamp() <= now]
        latest = itertools.islice(cron.ticks(self.cron, self.tz, int(now) + 1, backwards=True), 1)
        earliest = max(last_tick, now - GRACE) if self.missed == "skip" else last_tick
        return [tick for tick in latest if tick.timestamp() > earliest]


#: By its name, each workflow's schedule, envelope and flow.
Scheduled = Mapping[str, tuple[Schedule, str, Flow]]


class _Position(Struct):
    now: float
    last_tick: float
    is_running: bool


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
        return min([1, *(max(at - time.monotonic(), 0.01) for at in self._next_look.values())])

    def _start_due(self, name: str, schedule: Schedule, envelope: str, flow: Flow) -> float:
        """Returns how long until there can be more to do."""
        settings = self.runtime.settings
        ours: dict[str, Any] = {"namespace": settings.namespace}
        with self.runtime.database.session() as session:
            if session.has_released_schema():
                released.refuse_new_features({"graph": envelope})
                envelope = released.fit_graph(envelope)
            before = session.begin(settings.lease)
            at = session.call("_lock_schedule", name, into=_Position | None, before=before, **ours)
            if at is None:
                return 1
            due = schedule.due(at.last_tick, at.now)
            for tick in due:
                if at.is_running and schedule.overlap == "wait":
                    break
                run_id = None
                if not (at.is_running and schedule.overlap == "skip"):
                    given = Value.from_python({"tick": tick})
                    if (of_start := flow.of_start(given)) and session.has_released_schema():
                        released.refuse_new_features({"flow": of_start})
                    run_id = session.call(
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
                        flow=of_start,
                    )["id"]
                    at.is_running = True
                session.call("_pass_tick", name, tick.timestamp(), run_id, **ours)
            session.execute("COMMIT")
        following = next(cron.ticks(schedule.cron, schedule.tz, at.now), None)
        return 0.25 if due else min(following.timestamp() - at.now if following else GRACE, GRACE)
