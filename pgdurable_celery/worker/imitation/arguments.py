"""A task's arguments, on their way from the database through its serializer."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from kombu import serialization

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.values import depth_of
from pgdurable_celery.worker.imitation import errbacks

#: A worker pickles arguments for its pool, and exits if they are nested about 470 deep.
_MAX_DEPTH = 400
#: Only pickle carries a timedelta, so it travels under this key, and the guard puts it back.
_INTERVAL = "pgdurable_interval"


def of(call: TaskCall) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = call.arguments.to_python(exact=True)
    if depth_of([args, kwargs]) > _MAX_DEPTH:
        raise BadValue(f"its arguments are nested over {_MAX_DEPTH} deep; pass them as text")
    return [*errbacks.sent_first(call), *args], kwargs


def are_whole(call: AnyCall) -> bool:
    """Whether the arguments can be checked. An errback gets more of them when it runs."""
    return not (isinstance(call, TaskCall) and call.failure)


def packed(call: TaskCall, given: Any) -> Any:
    """The arguments as they are sent to a worker with this package."""

    def pack(each: Any) -> Any:
        is_interval = isinstance(each, timedelta)
        return {_INTERVAL: [each.days, each.seconds, each.microseconds]} if is_interval else each

    return _mapped(given, pack) if call.has_intervals else given


def unpacked(call: TaskCall, given: Any) -> Any:
    def unpack(each: Any) -> Any:
        return timedelta(*each[_INTERVAL]) if isinstance(each, dict) and each.keys() == {_INTERVAL} else each

    return _mapped(given, unpack) if call.has_intervals else given


def as_received(task: Any, call: AnyCall, args: Any, kwargs: Any, serializer: str) -> tuple[Any, Any]:
    """Raises what `apply_async` would."""
    if task.typing and are_whole(call):
        internals.signature_of(task)(*args, **kwargs)
    if serializer != "pickle":
        args, kwargs = internals.dump_models(task, args, kwargs)
    content_type, encoding, data = serialization.dumps((tuple(args), kwargs), serializer)
    args, kwargs = serialization.loads(data, content_type, encoding, accept=[content_type])
    return args, kwargs


def _mapped(given: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(given := change(given), dict):
        return {key: _mapped(each, change) for key, each in given.items()}
    if isinstance(given, list | tuple):
        members = [_mapped(each, change) for each in given]
        return tuple(members) if isinstance(given, tuple) else members
    return given
