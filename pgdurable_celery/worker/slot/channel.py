"""A running task's channel to its run: its progress and its events go out, and a cancel comes in."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psycopg

from pgdurable_celery.errors import DurableError
from pgdurable_celery.store.clients.operations import TaskProgress
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.work import Slot, Work
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.slot.outlet import Batch, Outlet
from pgdurable_celery.worker.slot.watchdog import INTERVAL


class Channel:
    """Nothing is written or watched until the task first uses it."""

    def __init__(self, runtime: Runtime, work: Work, claim: Slot) -> None:
        self._runtime, self._work, self._token, self._began = runtime, work.id, claim.token, claim.asked_at
        self._outlet: Outlet | None = None
        self._lock = threading.Lock()
        self._interrupts: list[Callable[[], object]] = []
        self._is_watched = self._has_ended = False
        #: The attempt has been found to be unwanted.
        self.is_stopped = False

    def now(self) -> float:
        return self._runtime.now()

    def report(self, progress: TaskProgress) -> None:
        if self._runtime.has_threads:
            self._runtime.watchdog.report(self._work, self._token, progress)
        else:
            row = {"id": self._work, "token": self._token, "progress": progress}
            self._runtime.database.call(functions.report_progress([row]))

    def emit(self, name: str, event: bytes) -> None:
        if self.is_stopped:
            return
        with self._lock:
            if self._has_ended:
                raise DurableError("the task has ended, so it is too late to emit")
            outlet = self._outlet = self._outlet or Outlet(
                self._write, in_background=self._runtime.has_threads
            )
        outlet.add(name, event)

    def _write(self, number: int, batch: Batch) -> None:
        if not self._runtime.database.call(functions.emit(self._work, self._token, number, batch)):
            self._stop()

    def is_cancelled(self) -> bool:
        if not (self._is_watched or self.is_stopped or self._has_ended):
            self._watch()
            # The cancel may be long past, and the task may not ask again.
            if not self._runtime.has_threads or time.monotonic() - self._began > 2 * INTERVAL:
                with contextlib.suppress(DurableError, psycopg.Error):
                    if self._runtime.database.call(functions.unwanted({str(self._work): self._token})):
                        self._stop()
        return self.is_stopped

    @contextlib.contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call this once, from another thread, if the attempt is found to be unwanted during the block."""
        self._interrupts.append(interrupt)
        self._watch()
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                self._interrupts.remove(interrupt)

    def _watch(self) -> None:
        if self._runtime.has_threads and not self._is_watched:
            self._is_watched = True
            self._runtime.watchdog.watch(self._work, self._token, self._stop)

    def _stop(self) -> None:
        self.is_stopped = True
        with contextlib.suppress(IndexError):
            while True:
                self._interrupts.pop()()

    def end(self, *, keeps_events: bool) -> None:
        """With `keeps_events`, write those that are left, or raise why they cannot be. It can then be called again."""
        with self._lock:
            self._has_ended = True
        if self._is_watched:
            self._runtime.watchdog.unwatch(self._token)
        if self._outlet:
            self._outlet.close()
            if keeps_events:
                self._outlet.flush()
