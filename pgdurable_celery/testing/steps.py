"""Doing a node's work in the test's own process, or having a stub stand in for it."""

from __future__ import annotations

from typing import Any
from unittest.mock import Mock

from celery import signals
from kombu.utils import json as kombu_json
from msgspec.structs import replace

from pgdurable_celery.activities import http
from pgdurable_celery.engine.calls import HttpCall, SqlCall, TaskCall
from pgdurable_celery.errors import ConfigurationError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.values import Shape, Value
from pgdurable_celery.testing.transaction import Transaction
from pgdurable_celery.worker import arguments, errbacks, messages
from pgdurable_celery.worker.attempts import CURRENT_STEP, Attempt
from pgdurable_celery.worker.coroutines import awaited
from pgdurable_celery.worker.headers import Headers


def perform(attempt: Attempt, transaction: Transaction, stub: Mock | None) -> None:
    call = attempt.call
    if isinstance(call, TaskCall) and not stub and call.name not in attempt.runtime.app.tasks:
        raise ConfigurationError(
            f"the task {call.name} is not registered here: import its module, or stub it"
        )
    step = CURRENT_STEP.set(attempt.step)
    try:
        attempt.begin()
        if isinstance(call, SqlCall):
            attempt.succeed(_rows(stub(call.sql)) if stub else transaction.run(call.sql))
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
        CURRENT_STEP.reset(step)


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
        raise messages.cannot_send(error) from None

    def retried_itself(**_: object) -> None:
        attempt.work = replace(attempt.work, call=replace(call, retries_itself=True))

    signals.task_retry.connect(retried_itself, sender=task)
    try:
        args, kwargs = arguments.unpacked(call, (args, kwargs))
        args = errbacks.prepare(task, call, args, kwargs)
        headers = Headers.of(attempt.runtime.app).given(attempt.work, "")
        ended = task.apply(args, kwargs, task_id=str(attempt.work.task_id), headers=headers, throw=False)
        if not ended.successful():
            raise ended.result
        return awaited(ended.result)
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
