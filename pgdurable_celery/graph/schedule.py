"""When a workflow starts by itself."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from celery.schedules import crontab
from celery.schedules import schedule as interval

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs, cron

#: How late a tick may start and not count as missed.
GRACE = 60
#: The most ticks that are acted on at once.
MAX_TICKS = 100


@dataclass(frozen=True)
class Schedule:
    """When a workflow starts by itself. A sixth field in front of `cron` is seconds, and `"@every 90m"` is an interval.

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
        if isinstance(given, interval):
            given = vars(given)["run_every"]
        if isinstance(given, timedelta):
            given = given.total_seconds()
        if isinstance(given, int | float) and not isinstance(given, bool):
            given = cron.of_interval(given)
        if isinstance(given, crontab):
            given = cls(cron.of_crontab(given), str(zone) if zone else None)
        schedule = cls(given) if isinstance(given, str) else given
        if not isinstance(schedule, Schedule):
            raise GraphError(
                f'a schedule is a cron expression such as "30 2 * * *", a crontab, a timedelta or a Schedule, not {given!r:.60}'
            )
        configs.Schedule.checked({"cron_expr": schedule.cron, "tz": schedule.tz})
        return schedule

    def next_tick(self, after: float) -> datetime | None:
        return next(cron.ticks(self.cron, self.tz, after), None)

    def due(self, last_tick: float, now: float) -> list[datetime]:
        """The ticks to act on, oldest first."""
        if self.missed == "all":
            ticks = itertools.islice(cron.ticks(self.cron, self.tz, last_tick), MAX_TICKS)
            return [tick for tick in ticks if tick.timestamp() <= now]
        latest = itertools.islice(cron.ticks(self.cron, self.tz, int(now) + 1, backwards=True), 1)
        earliest = max(last_tick, now - GRACE) if self.missed == "skip" else last_tick
        return [tick for tick in latest if tick.timestamp() > earliest]


ScheduleLike = str | crontab | timedelta | float | interval | Schedule
