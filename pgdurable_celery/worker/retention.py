"""Tidying up: old runs, deletes, the keys of limits that nothing uses, and work that waits for workers that have gone."""

from __future__ import annotations

import contextlib

from pgdurable_celery.store import functions
from pgdurable_celery.store.connections import COMMIT
from pgdurable_celery.worker.service import Service

BATCH = 200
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
        database = self.runtime.database
        purged = database.call(functions.purge(age=retention or None, limit=BATCH, namespace=namespace))
        forgotten = database.call(functions.forget_buckets(namespace, limit=BATCH))
        return 0.1 if BATCH in {purged, forgotten} else min(retention or _INTERVAL, _INTERVAL)
