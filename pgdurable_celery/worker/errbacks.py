"""Calling a canvas's `link_error` callback with what Celery would give it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from celery.app.task import Context
from celery.utils.functional import arity_greater

from pgdurable_celery import internals
from pgdurable_celery.errors import NodeError


def arguments(
    task: Any, failure: NodeError, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """The message has the failed task's id first. A callback that takes more gets the details."""
    if not arity_greater(functools.partial(internals.signature_of(task), *args[1:], **kwargs), 1):
        return args
    kind = next((each for each in _subclasses(Exception) if each.__name__ == failure.type), None)
    kind = kind or type(failure.type, (Exception,), {})
    error = kind.__new__(kind)  # Its constructor may want anything.
    error.args = (failure.message,)
    return Context(id=failure.task_id), error, failure.traceback, *args[1:]


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
