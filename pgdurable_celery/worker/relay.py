"""The relay: it turns due rows into coordinator messages, and finds messages that were lost.

While its worker has more coordinators and lanes than slots, it slows down and leaves the backlog
in the database. An idle worker's relay finds it there, or a coordinator that has time to spare.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psycopg
from celery.worker import state
from msgspec import Struct

from pgdurable_celery.store.connections import Session
from pgdurable_celery.worker import messages
from pgdurable_celery.worker.runtime import COORDINATOR, LANE, MARKER, Profile, Runtime
from pgdurable_celery.worker.service import Service

#: The longest that a due row waits when no notification comes, as behind PgBouncer.
POLL = 0.5
BATCH = 16
_LONGEST_PAUSE = 1.0
_MARKER_INTERVAL = 1.0


class _Taken(Struct):
    runs: list[str]
    next_in: float | None

    @property
    def has_more(self) -> bool:
        return self.next_in is not None and self.next_in <= 0


def take_due_runs(runtime: Runtime, limit: int) -> _Taken:
    """The caller owes each of them a coordinator. If it fails to, a marker finds that out."""
    taken: _Taken = runtime.database.call(
        "_relay", runtime.queue, limit, into=_Taken, namespace=runtime.settings.namespace
    )
    return taken


class Relay(Service):
    def __init__(self, runtime: Runtime, profile: Callable[[], Profile], slots: Callable[[], int]) -> None:
        super().__init__(runtime)
        self._profile = profile
        self._slots = slots  # Asked at every turn, where a whole profile would walk all the tasks.
        self._listener: psycopg.Connection[Any] | None = None
        self._producer: Any = None
        self._next_markers = 0.0

    def step(self) -> float:
        runtime = self.runtime
        if self._producer is None:
            # Its own connection: a pooled one's lock could be held at the moment a child is forked.
            app: Any = runtime.app
            self._producer = app.amqp.Producer(
                app.connection_for_write().ensure_connection(max_retries=0), auto_declare=False
            )
        if self._listener is None:
            self._listener = runtime.database.open()
            # A pooler would go on to give that session, and its notifications, to other clients.
            if Session(self._listener, runtime.database.schema).is_direct:
                self._listener.execute("LISTEN pgdurable")
        was_full = self._wait_for_room()
        taken = take_due_runs(runtime, BATCH)
        # A relay with a free slot behind it would have left no such backlog.
        hint = {"is_behind": True} if was_full and taken.has_more else {}
        for run_id in taken.runs:
            messages.send(runtime, COORDINATOR, {"run": run_id, **hint}, producer=self._producer)
        self._send_markers()
        # A row that is due and yet was not taken is locked by someone, who is not worth spinning for.
        wait = POLL if taken.next_in is None else min(max(taken.next_in, 0 if taken.runs else 0.01), POLL)
        for _ in self._listener.notifies(timeout=wait, stop_after=1):
            pass
        return 0

    def _wait_for_room(self) -> bool:
        """Whether there was none. The wait is bounded, so that no run depends on Celery's count."""
        give_up_at, was_full = time.monotonic() + _LONGEST_PAUSE, False
        while self._is_full() and time.monotonic() < give_up_at:
            was_full = True
            time.sleep(0.02)
        return was_full

    def _is_full(self) -> bool:
        received = list(state.requests.values())  # A copy, since the consumer's thread changes it.
        return sum(request.name in {COORDINATOR, LANE} for request in received) > self._slots()

    def _send_markers(self) -> None:
        """Only down queues that this worker consumes, so that they never pile up unread."""
        if time.monotonic() >= self._next_markers:
            self._next_markers = time.monotonic() + _MARKER_INTERVAL
            markers = self.runtime.database.call(
                "_take_markers",
                self._profile().queues,
                into=dict[str, float],
                namespace=self.runtime.settings.namespace,
            )
            for queue, sent_at in markers.items():
                messages.send(
                    self.runtime,
                    MARKER,
                    {"queue": queue, "sent_at": sent_at},
                    queue=queue,
                    producer=self._producer,
                )

    def reset(self) -> None:
        listener, producer, self._listener, self._producer = self._listener, self._producer, None, None
        if listener:
            listener.close()
        if producer:
            with contextlib.suppress(*messages.BROKER_ERRORS):
                producer.connection.release()
