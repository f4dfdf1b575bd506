"""Tidying up: runs that ended long ago, and starts that wait for workers that have gone."""

from __future__ import annotations

from pgdurable_celery.worker.service import Service

BATCH = 200
_INTERVAL = 60


class Retention(Service):
    def step(self) -> float:
        retention = self.runtime.settings.retention
        # First, since the purge forgets the workers that have gone.
        self.runtime.database.call("_free_starts", namespace=self.runtime.settings.namespace)
        purged = self.runtime.database.call(
            "_purge", retention or None, BATCH, namespace=self.runtime.settings.namespace
        )
        return 0.1 if purged == BATCH else min(retention or _INTERVAL, _INTERVAL)
