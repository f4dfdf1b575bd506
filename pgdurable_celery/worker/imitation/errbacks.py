"""Calling a canvas's `link_error` callback with what Celery would give it."""

from __future__ import annotations

import contextlib
import functools
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
from celery.app.task import Context
from celery.exceptions import ChordError
from celery.utils.functional import arity_greater
from celery.utils.saferepr import saferepr

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.encoding import ascii_text
from pgdurable_celery.graph.values import Value

#: The limit for each argument and attribute of an exception. It is low, since every ancestor stores the error too.
_MAX_BYTES = 4000


def preserve(error: BaseException) -> dict[str, Any]:
    """What is needed to make the exception again. A part that cannot be stored is kept as its repr."""
    kind, attributes = type(error), dict(vars(error))
    if isinstance(error, OSError):
        names = ("errno", "strerror", "filename")
        attributes |= {name: given for name in names if (given := getattr(error, name))}
    parts = {
        "args": Value.from_list([_stored(each) for each in error.args[:100]]),
        "attributes": Value.from_dict({name: _stored(each) for name, each in attributes.items()}),
    }
    return {"module": kind.__module__, "name": kind.__qualname__, **msgspec.to_builtins(parts)}


def sent_first(call: TaskCall) -> list[str]:
    """The arguments that an errback's message has in front of the errback's own."""
    return [_failed_id(call, call.failure)] if call.failure and call.takes_failure else []


def prepare(task: Any, call: TaskCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Put the failure where the callback may look for it, and return its arguments."""
    if not (failure := call.failure):
        return args
    request, error, traceback = _request(call, failure), _exception(failure), failure.traceback
    if call.canvas and call.canvas.body:
        cause, traceback = error, None
        if call.canvas.has_nested_header:
            error = ChordError(f"Join error: {cause!r}")
        elif call.canvas.gets_chord_error:
            error = ChordError(f"Dependency {failure.task_id} raised {cause!r}")
            error.__cause__ = cause
    failed = task.app.tasks.get(request.task)
    if not (failed and failed.ignore_result and not failed.store_errors_even_if_ignored):
        # Each backend fails in its own way, and the callback may not need it.
        with contextlib.suppress(Exception):
            task.backend.mark_as_failure(request.id, error, traceback)
    gets_id = not call.takes_failure or (call.canvas and call.canvas.gets_id)
    if gets_id or not _takes_details(task, args[1:], kwargs):
        return args
    return request, error, traceback, *args[1:]


def _takes_details(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    header = internals.signature_of(task)
    if isinstance(header, functools.partial):  # It is bound.
        return False
    try:
        return bool(arity_greater(functools.partial(header, *args, **kwargs), 1))
    except (TypeError, ValueError):
        return bool(arity_greater(header, 1))


def _failed_id(call: TaskCall, failure: NodeError) -> str:
    """A chord's body fails without being sent, so it has no id of its own."""
    body = call.canvas and call.canvas.body
    if failure.task_id and not body:
        return failure.task_id
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{call.run} {failure.node} {failure.item} {body}"))


def _request(call: TaskCall, failure: NodeError) -> Any:
    name, args, kwargs = call.canvas and call.canvas.body, [], {}
    if call.failed_call and not name:
        name, (args, kwargs) = call.failed_call[0], call.failed_call[1].to_python()
    known = {"id": _failed_id(call, failure), "task": name or failure.step, "args": args, "kwargs": kwargs}
    return Context(known, argsrepr=saferepr(tuple(args)), kwargsrepr=saferepr(kwargs), delivery_info={})


def _stored(given: object) -> Value:
    with contextlib.suppress(BadValue):
        if codec.size(value := Value.from_python(given, exact=True)) <= _MAX_BYTES:
            return value
    return Value(ascii_text(given if isinstance(given, str) else saferepr(given))[:_MAX_BYTES])


def _exception(failure: NodeError) -> BaseException:
    kind = _kind(failure)
    error = kind.__new__(kind)  # Its constructor may want anything.
    error.args = (failure.original_message or failure.message,)
    if failure.exception:
        args, attributes = (
            msgspec.convert(failure.exception[part], Value).to_python(exact=True)
            for part in ("args", "attributes")
        )
        error.args = tuple(args)
        for name, attribute in attributes.items():
            with contextlib.suppress(AttributeError):
                setattr(error, name, attribute)
    return error


def _kind(failure: NodeError) -> type[BaseException]:
    """The exception's class, if this process has imported it. Otherwise a new class with the same name."""
    if failure.exception:
        module, path = sys.modules.get(failure.exception["module"]), failure.exception["name"].split(".")
        found: Any = functools.reduce(lambda outer, name: getattr(outer, name, None), path, module)
        if isinstance(found, type) and issubclass(found, Exception):
            return found
    named = (each for each in _subclasses(Exception) if each.__name__ == failure.type)
    return next(named, None) or type(failure.type, (Exception,), {})


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
