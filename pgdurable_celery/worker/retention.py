"""Tidying up: runs that ended long ago, the keys of limits that nothing uses, and work that waits for workers that have gone."""

from __future__ import annotations

from pgdurable_celery.worker.service import Service

BATCH = 200
_INTERVAL = 60


class Unserved(Service):
    def step(self) -> float:
        self.runtime.database.call("_free_unserved", namespace=self.runtime.settings.namespace)
        return self.runtime.settings.lease / 3


class Retention(Service):
    def step(self) -> float:
        retention = self.runtime.settings.retention
        purged = self.runtime.database.call(
            "_purge", retention or None, BATCH, namespace=self.runtime.settings.namespace
        )
        forgotten = self.runtime.database.call("_forget_buckets", self.runtime.settings.namespace, BATCH)
        return 0.1 if BATCH in {purged, forgotten} else min(retention or _INTERVAL, _INTERVAL)
