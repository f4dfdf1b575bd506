"""Tidying up: old runs, deletes, old keys and events, and work that waits for workers that have gone."""

from __future__ import annotations

import contextlib
from datetime import timedelta

from pgdurable_celery.store import migrations
from pgdurable_celery.store.database.connections import COMMIT
from pgdurable_celery.store.workers import functions
from pgdurable_celery.worker.services.service import Service

BATCH = 200
_ROWS = 5000
_INTERVAL = 60


class Unserved(Service):
    def step(self) -> float:
        self.runtime.database.call(functions.free_unserved(namespace=self.runtime.settings.namespace))
        return self.runtime.settings.lease / 3


class Eraser(Service):
    """Finishes deletes. The ids stay in the database until the result backend has forgotten them."""

    def step(self) -> float:
        with self.runtime.database.session() as session:
            ids = session.call(functions.erase(self.runtime.settings.namespace), before=session.begin(60))
            with contextlib.suppress(NotImplementedError):  # It keeps no results.
                for task_id in ids:
                    self.runtime.app.backend.forget(task_id)
            session.execute(*COMMIT)
        return 0 if ids else 1


class Retention(Service):
    def step(self) -> float:
        retention, namespace = self.runtime.settings.retention, self.runtime.settings.namespace
        database, is_latest = self.runtime.database, self.runtime.schema_version == migrations.LATEST
        purged = database.call(functions.purge(age=retention or None, limit=BATCH, namespace=namespace))
        forgotten = database.call(functions.forget_buckets(namespace, limit=BATCH))
        forgetters = (functions.forget_signal_keys, functions.forget_events) if is_latest else ()
        rows = [database.call(forget(retention or None, _ROWS, namespace=namespace)) for forget in forgetters]
        # A completed adopted run is kept only for as long as Celery keeps its result.
        expires = self.runtime.app.conf.result_expires
        shortest = min(
            retention or _INTERVAL,
            (expires.total_seconds() if isinstance(expires, timedelta) else expires) or _INTERVAL,
        )
        return 0.1 if max(purged, forgotten) >= BATCH or _ROWS in rows else min(shortest, _INTERVAL)
