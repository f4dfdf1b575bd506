"""Doing a node's work in the test's own process, or having a stub stand in for it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock, patch

from celery import signals
from kombu.utils import json as kombu_json
from msgspec.structs import replace

from pgdurable_celery import internals
from pgdurable_celery.activities.http import activity as http
from pgdurable_celery.engine.calls import HttpCall, SqlCall, TaskCall, is_adopted
from pgdurable_celery.errors import ConfigurationError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.testing.transaction import Transaction
from pgdurable_celery.worker.imitation import arguments, errbacks
from pgdurable_celery.worker.imitation.headers import Headers
from pgdurable_celery.worker.slot import atomic, refusals
from pgdurable_celery.worker.slot.adopted import Delivery
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT, Attempt


@contextlib.contextmanager
def _outside_the_event_loop() -> Iterator[None]:
    """Set an async test's loop aside, so that a task runs as on a worker. Another thread would not have the test's connection."""
    loop = asyncio._get_running_loop()
    with contextlib.ExitStack() as restoring:
        if loop and (test := asyncio.current_task()):
            asyncio._leave_task(loop, test)
            restoring.callback(asyncio._enter_task, loop, test)
        asyncio._set_running_loop(None)
        restoring.callback(asyncio._set_running_loop, loop)
        yield


@_outside_the_event_loop()
def perform(attempt: Attempt, transaction: Transaction, stub: Mock | None) -> None:
    call = attempt.call
    if isinstance(call, TaskCall) and not stub and call.name not in attempt.runtime.app.tasks:
        raise ConfigurationError(
            f"the task {call.name} is not registered here: import its module, or stub it"
        )
    if is_adopted(call):
        _adopted_task(attempt, stub)
        return
    outer = CURRENT_ATTEMPT.set(attempt)
    try:
        attempt.begin()
        if isinstance(call, SqlCall):
            attempt.succeed(_rows(stub(call.sql)) if stub else transaction.run(call))
        elif isinstance(call, HttpCall):
            request = {"method": call.method, "url": call.url, "headers": call.headers, "body": call.body}
            attempt.succeed(_response(stub(**request)) if stub else http.run(call, attempt.settings))
        elif call.is_atomic:
            _atomic_task(attempt, call, transaction, stub)
        else:
            attempt.succeed(_task(attempt, call, stub))
    except Exception as error:  # noqa: BLE001 - whatever a step raises is its failure
        attempt.end(error)
    finally:
        CURRENT_ATTEMPT.reset(outer)


def _adopted_task(attempt: Attempt, stub: Mock | None) -> None:
    """It writes to the app's result backend, as it would on a worker."""
    delivery = Delivery(attempt, "harness")
    task = delivery.task
    if task is None:
        raise ConfigurationError(
            f"the adopted task {delivery.message.task} is not registered here: import its module"
        )
    if delivery.route(Profile(queues=(delivery.message.queue or "",))):
        with patch.object(task, "run", stub) if stub else contextlib.nullcontext():
            delivery.run(functools.partial(internals.run_with_new_tracer, task))


def _atomic_task(attempt: Attempt, call: TaskCall, transaction: Transaction, stub: Mock | None) -> None:
    connection = attempt.runtime.connection()
    hooks: list[Any] = getattr(connection, "run_on_commit", [])  # Django's
    earlier = len(hooks)
    try:
        with transaction.atomically():
            result = _task(attempt, call, stub)
            getattr(connection, "flush", lambda: None)()
    except Exception:
        del hooks[earlier:]
        raise
    attempt.succeed(result)
    hooks = getattr(connection, "run_on_commit", [])
    while hooks[earlier:]:
        hooks.pop(earlier)[1]()


def _task(attempt: Attempt, call: TaskCall, stub: Mock | None) -> object:
    args, kwargs = arguments.packed(call, arguments.of(call))
    if stub:
        args, kwargs = arguments.unpacked(call, kombu_json.loads(kombu_json.dumps((args, kwargs))))
        return stub(*args, **kwargs)
    task: Any = attempt.runtime.app.tasks[call.name]

    try:
        attempt.runtime.check_accepts(serializer := call.options.get("serializer") or task.serializer)
        args, kwargs = arguments.as_received(task, call, args, kwargs, serializer)
    except Exception as error:  # noqa: BLE001 - whatever would keep its message from being sent
        raise refusals.cannot_prepare(error) from None

    def retried_itself(**_: object) -> None:
        attempt.work = replace(attempt.work, call=replace(call, retries_itself=True))

    signals.task_retry.connect(retried_itself, sender=task)
    try:
        args, kwargs = arguments.as_declared(task, call, *arguments.unpacked(call, (args, kwargs)))
        args = errbacks.prepare(task, call, args, kwargs)
        headers = Headers.of(attempt.runtime.app).given(attempt.work, "")
        ended = task.apply(args, kwargs, task_id=attempt.work.celery_id, headers=headers, throw=False)
        if not ended.successful():
            raise ended.result
        return atomic.to_end(attempt, ended.result)
    finally:
        signals.task_retry.disconnect(retried_itself, sender=task)


def _rows(given: object) -> Value:
    listed = Value.from_python(given or [], "the stub's rows")
    columns = {name: row.member(name) for row in listed.members() for name in row.data}
    shape = Shape(rows=tuple((name, (cell and cell.shape.type) or "") for name, cell in columns.items()))
    return Value({"rows": listed.data, "row_count": len(listed.data)}, shape)


def _response(given: object) -> Value:
    body = codec.dumps(Value.from_python(given, "the stub's JSON").data)
    return http.envelope(200, body, "text", {"content-type": "application/json"}, seconds=0)
