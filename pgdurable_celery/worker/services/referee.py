"""The referee decides races, timeouts and cancels while no slot is free: what they would stop may be what fills the slots."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from pgdurable_celery.store import migrations
from pgdurable_celery.store.workers import functions
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.services.service import Service

#: The seconds for which an event is left to a slot, and the least between two looks that find nothing.
_GRACE, _REST = 0.03, 0.07


class Referee(Service):
    def __init__(self, runtime: Runtime, is_full: Callable[[], bool]) -> None:
        super().__init__(runtime)
        self._is_full = is_full
        #: The relay sets this when there may be a new event.
        self.has_news = threading.Event()

    def step(self) -> float:
        runtime = self.runtime
        if not self.has_news.wait(1):
            return 0
        self.has_news.clear()
        time.sleep(_GRACE)
        while runtime.schema_version == migrations.LATEST and self._is_full() and not self.stopping.is_set():
            if not (run := runtime.database.call(functions.take_decision(runtime.new_slot()))):
                break
            runtime.advance(run)
        return _REST
