"""One thread and one connection, which wait for new events on behalf of all the readers in a process.

It polls for what has changed since its last snapshot, which costs the same however many readers wait. LISTEN would not work
behind a pooler, and NOTIFY would make the writers' commits take turns.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from pgdurable_celery.store.clients import streams
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.store.clients.streams import Page, Wanted
from pgdurable_celery.store.database.connections import is_outage

#: The seconds between two polls, and between two checks for runs that have ended with no stream, or have been deleted.
_POLL, _SWEEP = 0.025, 0.4
_AT_ONCE = 100


@dataclass
class _Reader:
    wanted: Wanted
    #: It has reached the database before, so an outage is waited out.
    is_patient: bool
    future: Future[Page | None] = field(default_factory=Future)


class Watcher:
    def __init__(self, ask: Callable[[Query[Any]], Any]) -> None:
        self._ask = ask
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock, self._has_fresh = os.getpid(), threading.Lock(), threading.Event()
        self._fresh: list[_Reader] = []
        self._waiting: dict[str, list[_Reader]] = defaultdict(list)
        self._is_running = False

    def next_page(self, wanted: Wanted, *, is_patient: bool) -> Future[Page | None]:
        """It is done once there are events, or the run has ended or is gone. Cancel it to stop waiting."""
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            self._fresh.append(reader := _Reader(wanted, is_patient))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="pgdurable-watcher", daemon=True).start()
        self._has_fresh.set()
        return reader.future

    def _run(self) -> None:
        seen, next_sweep = None, time.monotonic() + _SWEEP
        while True:
            self._has_fresh.wait(_POLL)
            self._has_fresh.clear()
            if is_sweep := next_sweep <= time.monotonic():
                next_sweep = time.monotonic() + _SWEEP
                self._drop_cancelled()
            with self._lock:
                due, self._fresh = self._fresh, []
                if is_sweep and not (due or self._waiting):
                    self._is_running = False
                    return
            try:
                # The snapshot comes before the reads, so whatever they miss is news next time.
                news = self._ask(streams.news(seen, self._waiting if is_sweep else ()))
                seen, due = (
                    news.seen,
                    due + [each for run in news.runs for each in self._waiting.pop(run, ())],
                )
                while due:
                    self._serve(due[-_AT_ONCE:])
                    del due[-_AT_ONCE:]
            except Exception as error:  # noqa: BLE001 - it is the readers' to raise
                seen = None  # Another server may count its transactions differently.
                self._start_over(due, error)

    def _drop_cancelled(self) -> None:
        for run, readers in list(self._waiting.items()):
            readers[:] = [each for each in readers if not each.future.done()]
            if not readers:
                del self._waiting[run]

    def _serve(self, readers: list[_Reader]) -> None:
        wanted = list({each.wanted for each in readers})
        pages = dict(zip(wanted, self._ask(streams.read(wanted)), strict=True))
        for reader in readers:
            page, reader.is_patient = pages[reader.wanted], True
            if page and not page.is_news_after(reader.wanted.after):
                self._waiting[reader.wanted.run].append(reader)
            else:
                with contextlib.suppress(InvalidStateError):
                    reader.future.set_result(page)

    def _start_over(self, due: list[_Reader], error: Exception) -> None:
        readers = [*due, *(each for readers in self._waiting.values() for each in readers)]
        self._waiting.clear()
        for reader in readers:
            if not (reader.is_patient and is_outage(error)):
                with contextlib.suppress(InvalidStateError):
                    reader.future.set_exception(error)
        time.sleep(_SWEEP)
        with self._lock:
            self._fresh += [each for each in readers if not each.future.done()]
