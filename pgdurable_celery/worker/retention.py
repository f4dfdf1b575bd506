"""Tidying up: runs that ended long ago, the keys of limits that nothing uses, and starts that wait for workers that have gone."""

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
        forgotten = self.runtime.database.call("_forget_buckets", self.runtime.settings.namespace, BATCH)
        return 0.1 if BATCH in {purged, forgotten} else min(retention or _INTERVAL, _INTERVAL)
