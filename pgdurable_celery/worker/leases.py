"""Leases: a worker's main process vouches for its claims, and frees those of the dead.

It is the main process that does this so that a task which holds the GIL keeps its lease.
"""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable

from pgdurable_celery.worker.runtime import Profile, Runtime
from pgdurable_celery.worker.service import Service

logger = logging.getLogger(__name__)


class Keeper(Service):
    def __init__(self, runtime: Runtime, hostname: str, profile: Callable[[], Profile]) -> None:
        super().__init__(runtime)
        self._hostname = hostname
        self._profile = profile
        self._last_beat = self._connected_since = 0.0
        #: What Celery's event loop has seen and must not block on recording.
        self.reports: deque[Callable[[], object]] = deque()

    def step(self) -> float:
        runtime, settings = self.runtime, self.runtime.settings
        holders = self._beat(None)
        if holders is None:
            holders = self._beat(list(runtime.app.tasks)) or []
        # Found dead first and reported second: a child killed at its time limit is in both.
        dead = [pid for pid in holders if not _is_alive(pid)]
        while self.reports:
            self.reports.popleft()()
        now = time.monotonic()
        if now - self._last_beat > settings.lease / 2:
            self._connected_since = now
        self._last_beat = now
        # After an outage every lease has run out. The others get a whole one to come back in.
        trusts_leases = now - self._connected_since >= settings.lease
        if dead or trusts_leases:
            released = runtime.database.call(
                "_reap", runtime.worker_id, dead, trusts_leases, settings.lease, settings.max_deaths
            )
            if released:
                logger.warning("Recovered %d node(s) whose worker or process was lost", released)
        return min(settings.lease / 5, 1)

    def reset(self) -> None:
        self._last_beat = 0

    def _beat(self, tasks: list[str] | None) -> list[int] | None:
        runtime = self.runtime
        holders: list[int] | None = runtime.database.call(
            "_heartbeat", runtime.worker_id, self._hostname, tasks, self._profile(), runtime.settings.lease
        )
        return holders


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
