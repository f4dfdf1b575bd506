"""Running a node's task in the slot that has taken it, as if it had come in a message."""

from __future__ import annotations

import functools
from typing import Any

from celery import signals

from pgdurable_celery import internals
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.worker.imitation import arguments
from pgdurable_celery.worker.imitation.headers import Headers
from pgdurable_celery.worker.slot import guard, messages, refusals
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.routes import Route
from pgdurable_celery.worker.tickets import HEADER


def run(attempt: Attempt, route: Route, profile: Profile) -> None:
    runtime, task = attempt.runtime, route.task
    loop = task.app.current_worker_task.request
    is_announced = task.send_events and profile.sends_events
    delivery, trace = route.delivery, functools.partial(internals.run_traced, task)
    try:
        request = (
            delivery.request | {HEADER: delivery.ticket}
            if delivery
            else _request(attempt, route, loop.hostname)
        )
        if delivery:
            attempt.begin()
    except Exception as error:  # noqa: BLE001 - whatever would have kept its message from being sent
        attempt.end(refusals.cannot_prepare(error))
        return
    in_slot = guard.IN_SLOT.set(attempt)
    try:
        if is_announced:
            runtime.announcer.started(request)
        with runtime.board.posting(loop.id, request, *route.time_limits(profile)):
            traced = delivery.run(trace) if delivery else trace(request)
        if is_announced:
            runtime.announcer.ended(request, *traced)
        # The tracer tells no hook of a failure that the result backend has refused to store.
        if not attempt.verdict and isinstance(failure := getattr(traced[1], "retval", None), Exception):
            attempt.end(refusals.unless_refused(failure))
    finally:
        guard.IN_SLOT.reset(in_slot)
        attempt.close()  # It may not have reached the guard.


def _request(attempt: Attempt, route: Route, hostname: str) -> dict[str, Any]:
    """What the message would have become on its way through the broker."""
    runtime, work, task, args, kwargs = attempt.runtime, attempt.work, route.task, route.args, route.kwargs
    options = messages.options_of(runtime, work, route)
    options["shadow"] = route.options.get("shadow") or task.shadow_name(args, kwargs, route.options)
    if route.is_users:
        options |= {name: route.routed.get(name) for name in ("time_limit", "soft_time_limit")}
    headers, properties, body, _ = task.app.amqp.as_task_v2(
        work.celery_id, task.name, tuple(args), kwargs, **options
    )
    headers |= Headers.of(runtime.app).given(work, route.queue)
    sent = {"sender": task.name, "body": body, "exchange": "", "routing_key": route.queue, "headers": headers}
    signals.before_task_publish.send(**sent, declare=[], properties=properties, retry_policy={})
    Headers.of(runtime.app).restore(headers, work.call)
    try:
        if route.is_users:
            args, kwargs = arguments.as_received(task, work.call, body[0], body[1], route.serializer)
    finally:
        signals.after_task_publish.send(**sent)
    priority = route.routed.get("priority", runtime.unset_priority)
    delivery = {"exchange": "", "routing_key": route.queue, "priority": priority, "redelivered": False}
    return {
        **headers,
        **body[2],
        "args": args,
        "kwargs": kwargs,
        "hostname": hostname,
        "is_eager": False,
        "properties": properties,
        "correlation_id": headers["id"],
        "delivery_info": delivery,
    }
