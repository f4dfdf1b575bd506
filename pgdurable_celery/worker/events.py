"""Task events for a node that is run ahead. They are the main process's job, but it never sees one."""

from __future__ import annotations

import functools
from typing import Any

from celery import states
from celery.utils.saferepr import saferepr

from pgdurable_celery.worker import messages
from pgdurable_celery.worker.attempts import HEADER
from pgdurable_celery.worker.runtime import Runtime


def announce_start(runtime: Runtime, request: dict[str, Any]) -> None:
    received = {name: request[name] for name in ("root_id", "parent_id", "retries", "eta", "expires")}
    received |= {
        "name": request["shadow"] or request["task"],
        "args": request["argsrepr"],
        "kwargs": request["kwargsrepr"],
    }
    _send(runtime, request, {"task-received": received, "task-started": {}})


def announce_end(
    runtime: Runtime, request: dict[str, Any], returned: Any, info: Any, seconds: float, shown: str
) -> None:
    """The arguments after `request` are what Celery's tracer returns."""
    if info is None:
        _send(runtime, request, {"task-succeeded": {"result": shown, "runtime": seconds}})
    elif info.state in {states.FAILURE, states.RETRY}:
        failure = {
            "exception": saferepr(getattr(info.retval, "exc", None) or info.retval),
            "traceback": returned.traceback,
        }
        _send(runtime, request, {"task-failed" if info.state == states.FAILURE else "task-retried": failure})


def _send(runtime: Runtime, request: dict[str, Any], events: dict[str, dict[str, Any]]) -> None:
    """Several go in one message, as the main process sends them."""
    app: Any = runtime.app
    with messages.best_effort(request[HEADER]["run"]), app.producer_or_acquire() as producer:
        dispatcher = _dispatcher(app, producer, request["hostname"])
        for kind, fields in events.items():
            dispatcher.send(kind, uuid=request["id"], **fields)
        dispatcher.flush(errors=False)


@functools.lru_cache(16)
def _dispatcher(app: Any, producer: Any, hostname: str) -> Any:
    """Whoever holds a pooled producer has it alone, and so its dispatcher too."""
    dispatcher = app.events.Dispatcher(producer.connection, hostname, enabled=False, buffer_group=["task"])
    dispatcher.producer, dispatcher.enabled = producer, True
    return dispatcher
