"""Leases: a worker's main process vouches for its claims, and frees those of the dead.

It is the main process that does this so that a task which holds the GIL keeps its lease.
"""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from pgdurable_celery import engine, internals
from pgdurable_celery.store.database.connections import COMMIT
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.fleet import Beat, Profile
from pgdurable_celery.worker.declared import Declared
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.services.service import Service
from pgdurable_celery.worker.tickets import work_id_of

logger = logging.getLogger(__name__)


class Heartbeat(Service):
    outlives_schema = True  # Work that has begun keeps its lease until it is recorded.

    def __init__(
        self, runtime: Runtime, worker: Any, profile: Callable[[], Profile], declared: Declared
    ) -> None:
        super().__init__(runtime)
        self._worker = worker
        self._profile = profile
        self._declared = declared
        self._declared_count = -1
        self._last_beat = self._connected_since = 0.0
        #: The profile that the database has, which is where the worker's slots read it.
        self.published: Profile | None = None
        #: What Celery's event loop has seen and must not block on recording.
        self.reports: deque[Callable[[], object]] = deque()

    def step(self) -> float:
        runtime, settings, worker = self.runtime, self.runtime.settings, self.runtime.worker_id
        beat = self._beat(None) or self._beat(list(runtime.app.tasks))
        assert beat
        runtime.schema_version, runtime.announces = beat.version, beat.announces
        # Look for dead children before recording reports, so that one killed at its time limit gets that cause.
        dead = [pid for pid in beat.pids if not _is_alive(pid)]
        while self.reports:
            report = self.reports.popleft()
            try:
                report()
            except TRANSIENT:
                self.reports.appendleft(report)
                raise
        now = time.monotonic()
        if now - self._last_beat > settings.lease / 2:
            self._connected_since = now
        self._last_beat = now
        # After an outage every lease has run out. The others get a whole one to come back in.
        trusts_leases = now - self._connected_since >= settings.lease
        reap = functions.reap(
            worker, dead, expired=trusts_leases, lease=settings.lease, max_deaths=settings.max_deaths
        )
        if (dead or trusts_leases) and (count := runtime.database.call(reap)):
            runtime.database.notify()
            logger.warning("Recovered %d node(s) whose worker or process was lost", count)
        return min(settings.lease / 5, 1)

    def reset(self) -> None:
        self._last_beat = 0

    def _beat(self, tasks: list[str] | None) -> Beat | None:
        runtime, worker, profile = self.runtime, self._worker, self._profile()
        waiting = internals.held_requests(getattr(worker, "consumer", None))
        with runtime.database.session() as session:
            call = functions.beat(
                runtime.worker_id,
                worker.hostname,
                tasks,
                profile,
                runtime.settings.lease,
                is_direct=session.is_direct,
                namespace=runtime.settings.namespace,
                level=engine.LEVEL,
                pids=[os.getpid(), *filter(_is_alive, internals.pool_pids(worker.pool))],
                held=[str(work) for work in map(work_id_of, waiting) if work] or None,
            )
            beat = session.call(call, before=session.begin(runtime.settings.lease))
            # In the same commit, so that no worker is ever seen without its workflows.
            declared, count = self._declared, self._declared.count
            is_new = tasks is not None or count != self._declared_count
            if publishes := beat and is_new:
                session.call(functions.publish(runtime.worker_id, declared.to_publish(), declared.hooks))
            session.execute(*COMMIT)
        self._declared_count = count if publishes else self._declared_count
        self.published = profile if beat else self.published
        return beat


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
