"""Task events for a node that runs in a slot's loop. They are the main process's job, but it never sees one."""

from __future__ import annotations

import functools
import logging
import threading
import time
import types
from typing import Any

from celery import states
from celery.utils.saferepr import saferepr

logger = logging.getLogger(__name__)


class Announcer:
    """Events wait for `flush`, since a message for each would cost a third of a step."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._unsent: list[tuple[str, dict[str, Any]]] = []
        self._hostname = ""
        self._lock = threading.Lock()  # held while sending, which keeps the order

    def started(self, request: dict[str, Any]) -> None:
        self._add(
            "task-received",
            request,
            name=request["shadow"] or request["task"],
            args=request["argsrepr"],
            kwargs=request["kwargsrepr"],
            **{name: request[name] for name in ("root_id", "parent_id", "retries", "eta", "expires")},
        )
        self._add("task-started", request)

    def ended(self, request: dict[str, Any], returned: Any, info: Any, seconds: float, shown: str) -> None:
        """Announce a task's end. The arguments after `request` are what Celery's tracer returns."""
        if info is None:
            self._add("task-succeeded", request, result=shown, runtime=seconds)
        elif info.state in {states.FAILURE, states.RETRY}:
            self._add(
                "task-failed" if info.state == states.FAILURE else "task-retried",
                request,
                exception=saferepr(getattr(info.retval, "exc", None) or info.retval),
                traceback=returned.traceback,
            )
            self.flush()  # Ahead of the events of a retry.

    def eventer(self, hostname: str) -> Any:
        """Stands for the dispatcher with which a `Request` sends its events."""

        def send(kind: str, uuid: str, **fields: object) -> None:
            self._add(kind, {"id": uuid, "hostname": hostname}, **fields)

        return types.SimpleNamespace(enabled=True, send=send)

    def flush(self) -> None:
        """Send the waiting events together in one message, as the main process does."""
        with self._lock:
            events, self._unsent = self._unsent, []
            if not events:
                return
            try:
                with self._app.producer_or_acquire() as producer:
                    dispatcher = _dispatcher(self._app, producer, self._hostname)
                    for kind, fields in events:
                        dispatcher.send(kind, **fields)
                    dispatcher.flush(errors=False)
            except Exception as error:  # noqa: BLE001 - each broker fails in its own way, and no node should
                logger.warning("Task events could not be sent: %s", error)

    def _add(self, kind: str, request: dict[str, Any], **fields: object) -> None:
        with self._lock:
            self._unsent.append((kind, {"uuid": request["id"], "timestamp": time.time(), **fields}))
            self._hostname = request["hostname"]


@functools.lru_cache(16)
def _dispatcher(app: Any, producer: Any, hostname: str) -> Any:
    """Whoever holds a pooled producer has it alone, and so its dispatcher too."""
    dispatcher = app.events.Dispatcher(producer.connection, hostname, enabled=False, buffer_group=["task"])
    dispatcher.producer, dispatcher.enabled = producer, True
    return dispatcher
