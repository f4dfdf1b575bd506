"""The relay: it gives its worker's slots a loop while there is work for them, and looks for lost messages.

A loop goes straight into the worker's own queue, behind the messages that are there already. So a backlog
waits in the database, in order, and nothing is sent that could be lost or pile up.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import psycopg
from msgspec.structs import replace

from pgdurable_celery import internals
from pgdurable_celery.store.database.connections import Session
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.advancing import POLL
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.worker import unseen
from pgdurable_celery.worker.names import COORDINATOR, MARKER
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.services.service import Service
from pgdurable_celery.worker.slot import refusals
from pgdurable_celery.worker.tickets import work_id_of

#: The seconds between two checks for a free slot while work waits. They grow longer while none comes free.
_GLANCE, _LONGEST_GLANCE = 0.01, 0.05
#: The seconds between markers while no slot is free, since a marker would then only wait in the queue.
_BUSY_MARKERS = 30
#: The seconds between one worker's checks for news on behalf of all. An idle fleet begins a run within about this.
_ANNOUNCE = 0.04
#: The priority that `df._look` gives an advance or an undo step.
_AT_ONCE = -32768


class Relay(Service):
    def __init__(
        self,
        runtime: Runtime,
        worker: Any,
        profile: Callable[[], Profile | None],
        tell_referee: Callable[[], None],
    ) -> None:
        """`profile` is what the worker's slots know of it, which is None until it takes tasks."""
        super().__init__(runtime)
        self._worker = worker
        self._profile = profile
        self._tell_referee = tell_referee
        self._listener: psycopg.Connection[Any] | None = None
        self._producer: Any = None
        self._next_look = self._next_due = self._last_start = 0.0
        self._listens = self._has_news = False
        #: The best priority of what was ready at the last look, and until when a more urgent message keeps loops back.
        self._priority: int | None = None
        self._outranked_until = 0.0
        #: The queues and the snapshot of the last look, if that found nothing.
        self._seen: tuple[tuple[str, ...], str | None] = ((), None)
        #: The snapshot of the last check for news, and when the next is due.
        self._announced: tuple[str | None, float] = (None, 0)
        #: Loops that the consumer's thread has still to deliver, and the pipe that tells it so.
        self._wanted: list[None] = []
        self.doorbell, self._bell_push = os.pipe()

    def step(self) -> float:
        if not (profile := self._profile()):
            return _GLANCE
        if self._listener is None:
            self._listener = self.runtime.database.open()
            # A pooler would go on to give that session, and its notifications, to other clients.
            self._listens = Session(self._listener).is_direct
            if self._listens:
                self._listener.execute("LISTEN pgdurable")
        if self._next_look <= time.monotonic() or (self._has_news and self._room(profile)):
            self._look(profile)
        now = time.monotonic()
        glance = min(max((now - self._last_start) / 4, _GLANCE), _LONGEST_GLANCE)
        longest = glance if self._has_news else POLL if self._listens else _LONGEST_GLANCE
        longest = min(longest, self._announce())
        for _ in self._listener.notifies(timeout=max(min(self._next_look - now, longest), 0), stop_after=1):
            self._has_news = True
            self._tell_referee()
        self._has_news |= not self._listens  # Behind a pooler there may be news at any time.
        return 0

    def _announce(self) -> float:
        """Users' transactions do not notify, so one worker polls for what they write. Returns the time until it next must."""
        runtime, (seen, due_at), now = self.runtime, self._announced, time.monotonic()
        if not runtime.announces:
            return math.inf
        if due_at <= now:
            seen = runtime.database.call(functions.announce(runtime.settings.namespace, seen))
            self._announced = seen, (due_at := now + _ANNOUNCE)
        return due_at - time.monotonic()

    def _ours(self) -> list[int | None]:
        """For each loop and node that the worker holds, the process that runs it, or None while it waits."""
        wanted, alive = list(self._wanted), {None, *internals.pool_pids(self._worker.pool)}
        return wanted + [
            request.worker_pid
            for request in internals.reserved_requests()
            if request.task_name == COORDINATOR or work_id_of(request)
            # Celery takes seconds to give up on a dead child's task.
            if request.worker_pid in alive or len(alive) == 1
        ]

    def _look(self, profile: Profile) -> None:
        runtime, now, ours = self.runtime, time.monotonic(), self._ours()
        seen = self._seen[1] if self._seen[0] == profile.queues and now < self._next_due else None
        slot = replace(runtime.new_slot(), queues=profile.queues)
        look = runtime.database.call(functions.look(slot, most=profile.slots + 1, seen=seen))
        self._has_news = False
        if look:
            # Wait at least a glance. A row that is due but not ready is locked, and spinning would not free it.
            wait = math.inf if look.next_in is None else max(look.next_in, _GLANCE)
            self._next_due = time.monotonic() + wait
            self._seen = profile.queues, None if look.ready or look.has_sent else look.seen
            unserved = look.ready - ours.count(None)
            self._priority = look.priority
            if look.priority == _AT_ONCE:
                self._tell_referee()
            room = self._room(profile)
            self._has_news = unserved > room
            self._start_loops(min(unserved, room))
            if look.has_sent:
                self._send_markers(profile)
        self._next_look = min(now + POLL, self._next_due)

    def _room(self, profile: Profile) -> int:
        """How many more loops the worker may have. None while more urgent messages fill its slots."""
        reserved = internals.reserved_requests()
        if self._priority is not None and len(reserved) >= profile.slots:
            others = [each.delivery_info for each in reserved if each.task_name != COORDINATOR]
            if any(self.runtime.rank_of(each.get("priority")) < self._priority for each in others):
                # The next such message may take a moment to arrive.
                self._outranked_until = time.monotonic() + 2 * _LONGEST_GLANCE
        is_outranked = time.monotonic() < self._outranked_until and self._priority != _AT_ONCE
        return 0 if is_outranked else max(profile.slots - len(self._ours()), 0)

    def _start_loops(self, count: int) -> None:
        if count > 0:
            self._last_start = time.monotonic()
            self._wanted += [None] * count
            if self._worker.hub:
                os.write(self._bell_push, b".")
            else:  # With no event loop, Celery too hands out tasks from other threads.
                self.deliver_loops()

    def deliver_loops(self) -> None:
        if self._worker.hub:
            os.read(self.doorbell, 4096)
        while self._wanted:
            try:
                if self._profile():
                    internals.deliver(self._worker.consumer, COORDINATOR)
            finally:
                self._wanted.pop()

    def _send_markers(self, profile: Profile) -> None:
        """Markers go only down queues that this worker consumes, so that they never pile up unread."""
        runtime, is_busy = self.runtime, len(internals.reserved_requests()) >= profile.slots
        app: Any = runtime.app
        interval = _BUSY_MARKERS if is_busy else 1
        take = functions.take_markers(profile.queues, namespace=runtime.settings.namespace, interval=interval)
        for marker in runtime.database.call(take):
            if self._producer is None:
                # Use a connection of its own, since a shared one's lock could be held when a child is forked.
                connection = app.connection_for_write().ensure_connection(max_retries=0)
                self._producer = app.amqp.Producer(connection, auto_declare=False)
            kwargs, priority = msgspec.to_builtins(marker), runtime.priority_of(marker.priority)
            message = app.amqp.as_task_v2(str(uuid.uuid4()), MARKER, (), kwargs, ignore_result=True)
            unseen.publish(app, self._producer, message, marker.queue, priority=priority)

    def reset(self) -> None:
        listener, producer, self._listener, self._producer = self._listener, self._producer, None, None
        # Another server may count its transactions differently.
        self._next_due, self._announced = (0, (None, 0))
        if listener:
            listener.close()
        if producer:
            with contextlib.suppress(*refusals.BROKER_ERRORS):
                producer.connection.release()
