"""Writing what one attempt emits, in batches."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import psycopg
from msgspec import Raw

from pgdurable_celery.errors import BadValue, DatabaseUnavailable, SchemaError
from pgdurable_celery.store.database.connections import is_outage
from pgdurable_celery.worker.runtime import RETRY_WAIT

#: For each stream, its events as JSON.
Batch = dict[str, list[Raw]]
#: The seconds between two batches. The first event after a pause is written at once.
_GAP = 0.02
#: A task that is this many bytes ahead of the database waits for it.
_MAX_PENDING = 2**20
_MAX_EVENTS, _MAX_MIB, _MAX_STREAMS = 1_000_000, 256, 100


class Outlet:
    def __init__(self, write: Callable[[int, Batch], None], *, in_background: bool) -> None:
        self._write, self._in_background = write, in_background
        self._adding, self._writing, self._has_news = threading.Lock(), threading.Lock(), threading.Event()
        self._pending: Batch = {}
        #: A batch is sent unchanged, under its number, until it is known to be written.
        self._unconfirmed: Batch = {}
        self._names: set[str] = set()
        self._batches = self._events = self._bytes = self._pending_bytes = 0
        self._is_closed = False
        #: Why a batch can never be written.
        self._refusal: Exception | None = None
        if in_background:
            threading.Thread(target=self._run, name="pgdurable-outlet", daemon=True).start()

    def add(self, name: str, event: bytes) -> None:
        with self._adding:
            self._count(name, len(event))
            self._pending.setdefault(name, []).append(Raw(event))
            self._pending_bytes += len(event)
        if self._in_background and self._pending_bytes < _MAX_PENDING:
            self._has_news.set()
            return
        while not self._try_flush():
            time.sleep(RETRY_WAIT)

    def _count(self, name: str, size: int) -> None:
        if self._refusal:
            raise self._refusal
        is_too_many = name not in self._names and len(self._names) >= _MAX_STREAMS
        if is_too_many or self._events >= _MAX_EVENTS or self._bytes + size > _MAX_MIB * 2**20:
            raise BadValue(
                f"an attempt can emit {_MAX_EVENTS:,} events and {_MAX_MIB} MiB, to {_MAX_STREAMS} streams; "
                "split the work into several steps"
            )
        self._names.add(name)
        self._events, self._bytes = self._events + 1, self._bytes + size

    def close(self) -> None:
        self._is_closed = True
        self._has_news.set()

    def flush(self) -> None:
        with self._writing:
            if self._refusal:
                raise self._refusal
            self._send()
            with self._adding:
                self._unconfirmed, self._pending, self._pending_bytes = self._pending, {}, 0
                self._batches += 1
            self._send()

    def _send(self) -> None:
        try:
            if self._unconfirmed:
                self._write(self._batches, self._unconfirmed)
        except (psycopg.DataError, SchemaError) as error:
            self._refusal = error
            raise
        self._unconfirmed = {}

    def _try_flush(self) -> bool:
        """False if the database is away or busy."""
        try:
            self.flush()
        except (DatabaseUnavailable, psycopg.Error) as error:
            if not (is_outage(error) or isinstance(error, psycopg.OperationalError)):
                raise
            return False
        return True

    def _run(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            try:
                while not (self._is_closed or self._try_flush()):
                    time.sleep(RETRY_WAIT)
            except (psycopg.Error, SchemaError):  # The task meets it again, as it emits or ends.
                return
            if self._is_closed:
                return
            time.sleep(_GAP)
