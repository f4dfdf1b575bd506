"""Running a node's task in the coordinator's own slot, where nobody could tell the difference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import celery
from celery import signals, states
from celery.app.trace import trace_task
from celery.utils.saferepr import saferepr
from kombu import serialization

from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.worker import guard, messages
from pgdurable_celery.worker.attempts import HEADER, Attempt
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


def run(runtime: Runtime, message: Message, attempt: Attempt) -> None:
    """Run a claimed attempt through Celery's tracer, as a pool child does with a message."""
    task: Any = runtime.app.tasks[message.name]
    ahead = guard.AHEAD.set(attempt)
    try:
        request = _deliver(runtime, task, message)
        announce = _announcer(runtime, task, request)
        announce(
            "task-received",
            name=request["shadow"] or task.name,
            args=request["argsrepr"],
            kwargs=request["kwargsrepr"],
            root_id=request["root_id"],
            parent_id=request["parent_id"],
            retries=request["retries"],
            eta=None,
            expires=None,
        )
        announce("task-started")
        returned, info, runtime_seconds, shown = trace_task(
            task, request["id"], request["args"], request["kwargs"], request, app=runtime.app
        )
        if info is None:
            announce("task-succeeded", result=shown, runtime=runtime_seconds)
        elif info.state in {states.FAILURE, states.RETRY}:
            error = getattr(info.retval, "exc", None) or info.retval
            announce(
                "task-failed" if info.state == states.FAILURE else "task-retried",
                exception=saferepr(error),
                traceback=returned.traceback,
            )
    finally:
        guard.AHEAD.reset(ahead)
        if not attempt.is_settled:  # It never reached the guard.
            attempt.release(died=True)


def _deliver(runtime: Runtime, task: Any, message: Message) -> dict[str, Any]:
    """The request that the message would have become on its way through the broker."""
    app: Any = runtime.app
    parent, task_id = app.current_worker_task.request, str(message.ticket.id)
    args, kwargs = message.args, message.kwargs
    serializer = message.route.get("serializer") or app.conf.task_serializer
    if task._dump_pydantic_arguments and serializer != "pickle":
        args, kwargs = task._dump_pydantic_arguments(args, kwargs)
    headers, properties, body, _ = app.amqp.as_task_v2(
        task_id,
        task.name,
        args,
        kwargs,
        retries=message.retries,
        root_id=parent.root_id,
        parent_id=parent.id,
        shadow=message.options.get("shadow") or task.shadow_name(args, kwargs, message.options),
        ignore_result=True,
        kwargsrepr=message.kwargsrepr,
    )
    headers |= message.headers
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
        content_type, encoding, data = serialization.dumps(body[:2], serializer)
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


def _announcer(runtime: Runtime, task: Any, request: dict[str, Any]) -> Callable[..., None]:
    """Events are the main process's job, and it does not see this task."""
    app: Any = runtime.app
    is_wanted = task.send_events and runtime.profile().sends_events

    def announce(kind: str, **fields: object) -> None:
        if is_wanted:
            with (
                messages.best_effort(request[HEADER]["run"]),
                app.events.default_dispatcher(hostname=request["hostname"]) as events,
            ):
                events.send(kind, uuid=request["id"], **fields)

    return announce
