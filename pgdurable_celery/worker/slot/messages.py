"""Publishing: a node as the header of a chord, or as an opaque message with links.

Every message has a due row behind it, so one that cannot be sent, or is lost, costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from celery.canvas import Signature
from celery.utils.saferepr import saferepr

from pgdurable_celery import internals
from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.store.workers.work import Verdict, Work
from pgdurable_celery.worker import names
from pgdurable_celery.worker.imitation import arguments, locks
from pgdurable_celery.worker.imitation.headers import Headers
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.slot import refusals
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.routes import Route

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def best_effort(run_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refusals.lies_in_the_message(error):
            raise
        logger.warning(
            "Run %s: the broker has not taken a message, so it will be sent later: %r", run_id, error
        )


def send(attempt: Attempt, route: Route) -> None:
    """The row is marked first, so that the message finds it unclaimed however soon it arrives."""
    runtime, work, deadline = attempt.runtime, attempt.work, attempt.settings.opaque_deadline
    if not route.is_served and attempt.has_lost_race():  # No guard will ask.
        attempt.end(GivenBack("its race is over"))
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
            seized.end(refusals.cannot_prepare(error))
        return
    # Markers cannot find a lost opaque message, so the claim was kept until it had been sent.
    if not route.is_served:
        attempt.work = Work(work.task_id, work.task_id, work.call)
        unsent = attempt.judge(GivenBack("its message could not be sent"))
        attempt.settle(Verdict("hand_over", delay=deadline) if is_published else unsent)


def _publish(runtime: Runtime, work: Work, route: Route) -> None:
    if route.delivery:
        with runtime.app.producer_or_acquire() as producer:
            route.delivery.publish(producer, _chord_for(runtime, work))
        return
    options = route.options | options_of(runtime, work, route)
    options |= {"task_id": work.celery_id, "add_to_parent": False}
    options["headers"] = Headers.of(runtime.app).given(work, route.queue)
    if not route.is_served:
        del options["ignore_result"]
        options["link"], options["link_error"] = links(runtime, work)
    else:
        options |= _chord_for(runtime, work)
    with producer_for(runtime, work.call) as options["producer"]:
        if not (arguments.are_whole(work.call) and route.task):
            runtime.app.send_task(route.name, route.args, route.kwargs, **route.routed | options)
        elif route.sends_itself:
            is_again = work.attempt > 1 or bool(work.retries or work.sends)
            locks.send(route.task, tuple(route.args), route.kwargs, options, is_again=is_again)
        else:
            route.task.apply_async(tuple(route.args), route.kwargs, **options)


def _chord_for(runtime: Runtime, work: Work) -> dict[str, Any]:
    """The options that make a message the header of a chord, with the coordinator as its body."""
    if not runtime.has_chords:
        return {}
    body = _signature(runtime, names.COORDINATOR, immutable=True, run=work.call.run)
    # A node that fails raises, and then the body does not run.
    errback = body | {"options": dict(body["options"])}
    body["options"] |= {"task_id": str(uuid.uuid4()), "link_error": [errback]}
    return internals.open_chord(runtime.app, body)


def options_of(runtime: Runtime, work: Work, route: Route) -> dict[str, Any]:
    """The Celery options that a node's task has, whether it runs in the slot or is sent."""
    # The tasks of a run share a root id, as those of a canvas do.
    root_id = f"{work.call.run}-0000-8000-8000-000000000000"
    return {
        "retries": work.retries,
        "kwargsrepr": searchable(work.call, route.kwargs),
        "ignore_result": not route.keeps_result,
        "root_id": root_id,
        "parent_id": root_id,
    }


class _Producer:
    """A producer that corrects a message's headers after the app's own handlers have run."""

    def __init__(self, producer: Any, amend: Callable[[dict[str, Any]], None]) -> None:
        self._producer, self._amend = producer, amend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: object, **options: Any) -> Any:
        if "task" in (options.get("headers") or ()):  # Else it is an event.
            self._amend(options["headers"])
        return self._producer.publish(body, **options)


@contextlib.contextmanager
def producer_for(runtime: Runtime, call: AnyCall) -> Iterator[_Producer]:
    with runtime.app.producer_or_acquire() as producer:
        yield _Producer(producer, functools.partial(Headers.of(runtime.app).restore, call=call))


def searchable(call: AnyCall, kwargs: dict[str, Any]) -> str:
    """Keyword arguments as Flower shows them, with the run's id, by which a search finds its tasks."""
    if not (isinstance(call, TaskCall) and kwargs):
        return repr(kwargs or {"run": call.run})
    return saferepr({"pgdurable_run" if "run" in kwargs else "run": call.run} | kwargs, 1024)


def links(runtime: Runtime, work: Work, **more: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The links by which an opaque task reports. They name their queue, since its worker has its own routes."""
    kwargs: dict[str, Any] = {"run": work.call.run, "work": str(work.task_id), "attempt": work.attempt}
    errback = _signature(runtime, names.REPORT_FAILURE, **kwargs)
    return _signature(runtime, names.REPORT, **kwargs, **more), errback


def _signature(runtime: Runtime, name: str, *, immutable: bool = False, **kwargs: Any) -> dict[str, Any]:
    """A plain dict, since yaml takes no other."""
    options = {"queue": runtime.queue, "ignore_result": True}
    return dict(Signature(name, (), kwargs, options, immutable=immutable))
