"""Running a node's task in the coordinator's own slot, where nobody could tell the difference."""

from __future__ import annotations

from typing import Any

import celery
from celery import signals
from celery.app.trace import trace_task
from kombu import serialization

from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.worker import guard
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.events import Announcer
from pgdurable_celery.worker.messages import Message
from pgdurable_celery.worker.runtime import Runtime

_LIMITS = ("time_limit", "soft_time_limit", "expires")


def is_possible(runtime: Runtime, message: Message) -> bool:
    task: Any = runtime.app.tasks.get(message.name)
    profile = runtime.profile()
    if task is None or message.is_opaque or message.ticket.queue not in profile.queues:
        return False
    if message.name in profile.rate_limited or any(message.options.get(limit) for limit in _LIMITS):
        return False
    if not isinstance(message.call, TaskCall):
        return True
    is_limited = profile.has_time_limit or any(
        message.route.get(limit) for limit in (*_LIMITS, "countdown", "eta")
    )
    is_plain = (task.Request, task.Strategy, type(task).apply_async) == _PLAIN
    return is_plain and not is_limited


_TASK: Any = celery.Task
_PLAIN = (_TASK.Request, _TASK.Strategy, _TASK.apply_async)


def run(runtime: Runtime, message: Message, attempt: Attempt, announcer: Announcer) -> None:
    """Run a claimed attempt through Celery's tracer, as a pool child does with a message."""
    task: Any = runtime.app.tasks[message.name]
    ahead = guard.AHEAD.set(attempt)
    try:
        is_announced = task.send_events and runtime.profile().sends_events
        request = _deliver(runtime, task, message, is_announced=is_announced)
        if is_announced:
            announcer.started(request)
            attempt.before_retry = announcer.flush  # Or Flower would take these events for the later ones.
        traced: Any = trace_task(
            task, request["id"], request["args"], request["kwargs"], request, app=runtime.app
        )
        if is_announced:
            announcer.ended(request, *traced)
    finally:
        guard.AHEAD.reset(ahead)
        attempt.close()  # It may not have reached the guard.


def _deliver(runtime: Runtime, task: Any, message: Message, *, is_announced: bool) -> dict[str, Any]:
    """The request that the message would have become on its way through the broker."""
    app: Any = runtime.app
    parent, task_id = app.current_worker_task.request, str(message.ticket.id)
    args, kwargs = message.args, message.kwargs
    serializer = message.route.get("serializer") or task.serializer
    if task._dump_pydantic_arguments and serializer != "pickle":
        args, kwargs = task._dump_pydantic_arguments(args, kwargs)
    is_shown = is_announced or signals.before_task_publish.receivers or signals.after_task_publish.receivers
    shadow = message.options.get("shadow") or task.shadow_name(args, kwargs, message.options)
    lineage = {
        "retries": message.retries,
        "root_id": parent.root_id,
        "parent_id": parent.id,
        "shadow": shadow,
    }
    headers, properties = {"id": task_id, "task": task.name, "ignore_result": True, **lineage}, {}
    if is_shown:  # The full headers, with the arguments as text, cost a tenth of a step.
        headers, properties, body, _ = app.amqp.as_task_v2(
            task_id, task.name, args, kwargs, ignore_result=True, kwargsrepr=message.kwargsrepr, **lineage
        )
    headers |= message.headers
    if is_shown:
        # Tracing and error reporting pass their context along in these signals.
        sent = {
            "sender": task.name,
            "body": body,
            "exchange": "",
            "routing_key": message.ticket.queue,
            "headers": headers,
        }
        signals.before_task_publish.send(**sent, declare=[], properties=properties, retry_policy={})
        signals.after_task_publish.send(**sent)
    if isinstance(message.call, TaskCall):
        content_type, encoding, data = serialization.dumps((args, kwargs), serializer)
        args, kwargs = serialization.loads(data, content_type, encoding, accept=[content_type])
    delivery = {
        "exchange": "",
        "routing_key": message.ticket.queue,
        "priority": message.route.get("priority"),
        "redelivered": False,
    }
    return {
        **headers,
        "args": args,
        "kwargs": kwargs,
        "hostname": parent.hostname,
        "is_eager": False,
        "properties": properties,
        "correlation_id": task_id,
        "delivery_info": delivery,
    }
