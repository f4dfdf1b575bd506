"""Whether Celery has a task that waits for a slot. The main process knows, and the slots read it from shared memory."""

from __future__ import annotations

import mmap
from typing import Any

from celery.concurrency import solo

from pgdurable_celery import internals


class Backlog:
    def __init__(self) -> None:
        self._flag: mmap.mmap | None = None
        self._worker: Any = None
        self._is_closing = False

    def open(self, worker: Any) -> None:
        """Call this before the pool forks. A solo worker, or one that does not prefetch, sees no message while it is busy."""
        if worker.pool_cls is not solo.TaskPool and not worker.app.conf.get("worker_disable_prefetch"):
            self._flag, self._worker = mmap.mmap(-1, 1), worker

    def exists(self) -> bool:
        """True also where that cannot be known."""
        return self._flag is None or bool(self._flag[0])

    def update(self) -> None:
        if self._flag is not None:
            self._flag[0] = self._is_closing or internals.reserved_count() > self._worker.pool.num_processes

    def close(self) -> None:
        """The worker is shutting down, and waits for its slots."""
        self._is_closing = True
        self.update()
