"""Running a node's task in the slot that has taken it, as if it had come in a message."""

from __future__ import annotations

from typing import Any

from celery import signals
from kombu import serialization

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.store.work import Work
from pgdurable_celery.worker import guard, messages
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.routes import Route
from pgdurable_celery.worker.runtime import Profile


def run(attempt: Attempt, route: Route, profile: Profile) -> None:
    runtime, task = attempt.runtime, route.task
    is_announced = task.send_events and profile.sends_events
    try:
        request = _request(attempt.work, route, is_announced=is_announced)
    except Exception as error:  # noqa: BLE001 - whatever would have kept its message from being sent
        attempt.end(messages.cannot_send(error))
        return
    in_slot = guard.IN_SLOT.set(attempt)
    try:
        if is_announced:
            runtime.announcer.started(request)
        with runtime.board.timing(attempt.work.task_id, *route.time_limits(profile)):
            traced = internals.run_traced(task, request)
        if is_announced:
            runtime.announcer.ended(request, *traced)
    finally:
        guard.IN_SLOT.reset(in_slot)
        attempt.close()  # It may not have reached the guard.


def as_received(task: Any, call: AnyCall, args: Any, kwargs: Any, serializer: str) -> tuple[Any, Any]:
    """Raises what `apply_async` would."""
    if task.typing and messages.has_whole_arguments(call):
        internals.signature_of(task)(*args, **kwargs)
    if serializer != "pickle":
        args, kwargs = internals.dump_models(task, args, kwargs)
    content_type, encoding, data = serialization.dumps((args, kwargs), serializer)
    args, kwargs = serialization.loads(data, content_type, encoding, accept=[content_type])
    return args, kwargs


def _request(work: Work, route: Route, *, is_announced: bool) -> dict[str, Any]:
    """What the message would have become on its way through the broker."""
    task, task_id, args, kwargs = route.task, str(work.task_id), route.args, route.kwargs
    parent, serializer = (
        task.app.current_worker_task.request,
        route.routed.get("serializer") or task.serializer,
    )
    if route.is_users:
        args, kwargs = as_received(task, work.call, args, kwargs, serializer)
    shadow = route.options.get("shadow") or task.shadow_name(args, kwargs, route.options)
    given = {"retries": work.retries, "root_id": parent.root_id, "parent_id": parent.id, "shadow": shadow}
    limits = {name: route.routed.get(name) for name in ("time_limit", "soft_time_limit") if route.is_users}
    headers = {
        "id": task_id,
        "task": task.name,
        "ignore_result": True,
        "timelimit": [*limits.values()] or None,
        **given,
    }
    properties: dict[str, Any] = {}
    is_shown = is_announced or signals.before_task_publish.receivers or signals.after_task_publish.receivers
    if is_shown:  # The full headers, with the arguments as text, cost a tenth of a step.
        shown = messages.searchable(work.call, route.kwargs)
        headers, properties, body, _ = task.app.amqp.as_task_v2(
            task_id, task.name, args, kwargs, ignore_result=True, kwargsrepr=shown, **given, **limits
        )
    headers |= messages.headers_of(work, route)
    if is_shown:
        # Tracing and error reporting pass their context along in these signals.
        sent = {
            "sender": task.name,
            "body": body,
            "exchange": "",
            "routing_key": route.queue,
            "headers": headers,
        }
        signals.before_task_publish.send(**sent, declare=[], properties=properties, retry_policy={})
        signals.after_task_publish.send(**sent)
    delivery = {"exchange": "", "routing_key": route.queue, "priority": route.routed.get("priority")}
    return headers | {
        "args": args,
        "kwargs": kwargs,
        "hostname": parent.hostname,
        "is_eager": False,
        "properties": properties,
        "correlation_id": task_id,
        "delivery_info": delivery | {"redelivered": False},
    }
