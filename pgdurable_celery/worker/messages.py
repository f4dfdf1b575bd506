"""Publishing: a node as the header of a chord, or as an opaque message with links.

Every message has a due row behind it, so one that cannot be sent, or is lost, costs only time.
"""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import redis
from celery.canvas import Signature
from celery.utils.saferepr import saferepr
from kombu.exceptions import OperationalError

from pgdurable_celery import internals
from pgdurable_celery.activities.failures import Abandoned
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.store.work import Verdict, Work
from pgdurable_celery.worker import runtime as names
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.routes import Route
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.tickets import HEADER, Ticket
from pgdurable_celery.worker.verdicts import Final

logger = logging.getLogger(__name__)

BROKER_ERRORS = (
    OperationalError, redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, redis.OutOfMemoryError, OSError,
)  # fmt: skip


@contextlib.contextmanager
def best_effort(run_id: str) -> Iterator[None]:
    try:
        yield
    except BROKER_ERRORS as error:
        logger.warning(
            "Run %s: the broker is unavailable, so a message will be sent later: %s", run_id, error
        )


def cannot_send(error: Exception) -> Final:
    return Final(type(error).__name__, f"the task cannot be sent: {error}")


def send(attempt: Attempt, route: Route) -> None:
    """The row is marked first, so that the message finds it unclaimed however soon it arrives."""
    runtime, work, deadline = attempt.runtime, attempt.work, attempt.settings.opaque_deadline
    if not route.is_served and attempt.has_lost_race():  # No guard will ask.
        attempt.end(Abandoned("its race is over"))
        return
    changes = {"queue": route.queue, "is_opaque": not route.is_served}
    if not attempt.record(Verdict("send", delay=0 if route.is_served else deadline, changes=changes)):
        return
    is_published = False
    try:
        with best_effort(work.call.run):
            _publish(runtime, work, route)
            is_published = True
    except Exception as error:  # noqa: BLE001 - such as arguments that the task does not take
        if seized := Attempt.seize(runtime, work.task_id, work.attempt):
            seized.end(cannot_send(error))
        return
    if not route.is_served:  # No marker looks for it, so its token has stood in case this process died.
        attempt.work = Work(work.task_id, work.task_id, work.call)
        unsent = attempt.judge(Abandoned("its message could not be sent"))
        attempt.settle(Verdict("hand_over", delay=deadline) if is_published else unsent)


def _publish(runtime: Runtime, work: Work, route: Route) -> None:
    options: dict[str, Any] = {
        **route.options,
        "task_id": str(work.task_id),
        "headers": headers_of(work, route),
        "retries": work.retries,
        "kwargsrepr": searchable(work.call, route.kwargs),
        "add_to_parent": False,
    }
    if not route.is_served:
        options["link"], options["link_error"] = links(runtime, work)
    else:
        options["ignore_result"] = runtime.can_ignore_results
        if runtime.has_chords:
            body = _signature(runtime, names.COORDINATOR, immutable=True, run=work.call.run)
            body.link_error(body.clone())  # A node that fails raises, and then the body does not run.
            body.set(task_id=str(uuid.uuid4()))
            options |= internals.open_chord(runtime.app, options["task_id"], body)
    if has_whole_arguments(work.call) and route.task:
        route.task.apply_async(tuple(route.args), route.kwargs, **options)
    else:
        runtime.app.send_task(route.name, route.args, route.kwargs, **route.routed | options)


def has_whole_arguments(call: AnyCall) -> bool:
    """An error callback's are not complete until it runs, so they cannot be checked."""
    return not (isinstance(call, TaskCall) and call.failure)


def headers_of(work: Work, route: Route) -> dict[str, Any]:
    return {**route.options.get("headers", {}), HEADER: Ticket.for_work(work, route.queue).to_header()}


def searchable(call: AnyCall, kwargs: dict[str, Any]) -> str:
    """Keyword arguments as Flower shows them, with the run's id, by which a search finds its tasks."""
    if not (isinstance(call, TaskCall) and kwargs):
        return repr(kwargs or {"run": call.run})
    return saferepr({"pgdurable_run" if "run" in kwargs else "run": call.run} | kwargs, 1024)


def links(runtime: Runtime, work: Work) -> tuple[Signature[Any], Signature[Any]]:
    """They name their queue, since the worker that sends them routes by its own settings."""
    kwargs: dict[str, Any] = {"run": work.call.run, "work": str(work.task_id), "attempt": work.attempt}
    return _signature(runtime, names.REPORT, **kwargs), _signature(runtime, names.REPORT_FAILURE, **kwargs)


def _signature(runtime: Runtime, name: str, *, immutable: bool = False, **kwargs: Any) -> Signature[Any]:
    options = {"queue": runtime.queue, "ignore_result": True}
    return Signature(name, (), kwargs, options, immutable=immutable, app=runtime.app)
