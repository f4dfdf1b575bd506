"""A task's arguments, on their way from the database through its serializer."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from kombu import serialization
from msgspec.structs import astuple

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import zones
from pgdurable_celery.graph.schemas import parameter_models
from pgdurable_celery.graph.standins import Member, MemberName
from pgdurable_celery.graph.values import depth_of
from pgdurable_celery.worker.imitation import errbacks

#: A worker pickles arguments for its pool, and exits if they are nested about 470 deep.
_MAX_DEPTH = 400
_STARRED = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
#: What only pickle would carry travels under these keys, and the guard puts it back.
_UNPACK: dict[str, Callable[[Any], Any]] = {
    "pgdurable_interval": lambda parts: timedelta(*parts),
    "pgdurable_tuple": tuple,
    "pgdurable_set": set,
    "pgdurable_dict": dict,
    "pgdurable_zone": zones.named,
    "pgdurable_zoned": lambda parts: zones.restored(*parts),
    "pgdurable_member": lambda parts: MemberName(*parts[1:]).find() or parts[0],
}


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
    args, kwargs = given
    pack = functools.partial(_packed, is_exact=call.is_exact)
    return (list(map(pack, args)), pack(kwargs)) if call.has_intervals or call.is_exact else given


def _packed(given: Any, *, is_exact: bool) -> Any:
    pack = functools.partial(_packed, is_exact=is_exact)
    match given:
        case timedelta():
            return {"pgdurable_interval": [given.days, given.seconds, given.microseconds]}
        case enum.Enum():
            return {"pgdurable_member": [pack(given.value), *astuple(Member.name_of(given))]}
        case ZoneInfo() if is_exact:
            return {"pgdurable_zone": given.key}
        case datetime() | time() if is_exact and (zone := zones.name_of(given)):
            return {"pgdurable_zoned": [given, zone]}
        case tuple() | set() if is_exact:
            return {f"pgdurable_{type(given).__name__}": list(map(pack, given))}
        case dict() if is_exact and any(type(key) is not str for key in given):
            return {"pgdurable_dict": [[pack(key), pack(each)] for key, each in given.items()]}
    return _with_members(given, pack)


def unpacked(call: TaskCall, given: Any) -> Any:
    def unpack(each: Any) -> Any:
        each = _with_members(each, unpack)
        is_packed = isinstance(each, dict) and len(each) == 1 and (key := next(iter(each))) in _UNPACK
        return _UNPACK[key](each[key]) if is_packed else each

    return unpack(given) if call.has_intervals or call.is_exact else given


def as_declared(task: Any, call: TaskCall, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A function has only a model's fields. Give the task the model again, if its annotation names one."""
    if not (call.is_exact and (wanted := parameter_models(task))):
        return args, kwargs
    bound = inspect.signature(task.run).bind(*args, **kwargs)
    for name in wanted.keys() & bound.arguments.keys():
        if bound.signature.parameters[name].kind not in _STARRED:
            bound.arguments[name] = wanted[name].validate(bound.arguments[name])
    return bound.args, bound.kwargs


def as_received(task: Any, call: AnyCall, args: Any, kwargs: Any, serializer: str) -> tuple[Any, Any]:
    """Raises what `apply_async` would."""
    if task.typing and are_whole(call):
        internals.signature_of(task)(*args, **kwargs)
    if serializer != "pickle":
        args, kwargs = internals.dump_models(task, args, kwargs)
    content_type, encoding, data = serialization.dumps((tuple(args), kwargs), serializer)
    args, kwargs = serialization.loads(data, content_type, encoding, accept=[content_type])
    return args, kwargs


def _with_members(given: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(given, dict):
        return dict(zip(given, map(change, given.values()), strict=True))
    if isinstance(given, list | tuple):
        members = list(map(change, given))
        return tuple(members) if isinstance(given, tuple) else members
    return given
