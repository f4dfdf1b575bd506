"""Recording attempts that ended where no guard could see it."""

from __future__ import annotations

import contextlib
from typing import Any
from uuid import UUID

from pgdurable_celery.engine.calls import is_adopted
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.slot.adopted import Delivery
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.verdicts import Final


def record(
    runtime: Runtime,
    task_id: UUID,
    number: int | None,
    ended: object,
    *,
    is_followed: bool = False,
    **marks: Any,
) -> Attempt | None:
    """`ended` is the task's result, or its error. Returns the attempt, unless that was over already."""
    if attempt := Attempt.seize(runtime, task_id, number):
        attempt.is_followed = is_followed
        try:
            if is_adopted(attempt.call) and isinstance(ended, BaseException):
                Delivery(attempt).end_outside(ended)
            elif isinstance(ended, BaseException | NodeError):
                attempt.end(ended)
            else:
                attempt.succeed(ended, **marks)
        except (BadValue, Final) as error:
            attempt.end(error)
        finally:
            attempt.close()
    return attempt


def failure_of(runtime: Runtime, task_id: str) -> NodeError:
    """A `link_error` message has only the task's id. The error is in the backend, if that is shared."""
    meta: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # Each backend fails in its own way.
        meta = runtime.app.backend.get_task_meta(task_id, cache=False)
    if not isinstance(error := meta.get("result"), BaseException):
        cause = f"task {task_id} failed on a worker that stores no results here; see that worker's log"
        return NodeError("TaskFailed", cause)
    return NodeError(
        type(error).__name__,
        storable_text(str(error)),
        traceback=storable_text(meta.get("traceback") or "") or None,
        bases=tuple(base.__name__ for base in type(error).__mro__[1:-3]),
    )
