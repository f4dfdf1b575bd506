"""Recording attempts that ended where no guard could see it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from pgdurable_celery.activities.failures import Abandoned, describe
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph.values import storable_text
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.runtime import Runtime


@contextlib.contextmanager
def _seized(runtime: Runtime, work: UUID, number: int | None) -> Iterator[Attempt | None]:
    attempt = Attempt.seize(runtime, work, number)
    try:
        with contextlib.suppress(Abandoned):
            yield attempt
    finally:
        if attempt:
            attempt.close()


def record_success(runtime: Runtime, work: UUID, number: int, result: object) -> None:
    with _seized(runtime, work, number) as attempt:
        if attempt:
            try:
                attempt.succeed(result)
            except BadValue as error:
                attempt.fail(describe(error, attempt.call), may_retry=False)


def record_failure(
    runtime: Runtime,
    work: UUID,
    number: int | None,
    error: NodeError | BaseException,
    *,
    may_retry: bool = True,
) -> str | None:
    """Returns the run's id, if this ended a node of one."""
    with _seized(runtime, work, number) as attempt:
        if attempt:
            described = error if isinstance(error, NodeError) else describe(error, attempt.call)
            return attempt.call.run if attempt.fail(described, may_retry=may_retry) is None else None
    return None


def failure_of(runtime: Runtime, task_id: str) -> NodeError:
    """A `link_error` message has only the task's id. The error is in the backend, if that is shared."""
    meta: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # Each backend fails in its own way.
        meta = runtime.app.backend.get_task_meta(task_id, cache=False)
    if not isinstance(error := meta.get("result"), BaseException):
        return NodeError(
            "TaskFailed",
            f"task {task_id} failed on a worker that stores no results here; see that worker's log",
        )
    return NodeError(
        type(error).__name__,
        storable_text(str(error)),
        traceback=storable_text(meta.get("traceback") or "") or None,
        bases=tuple(base.__name__ for base in type(error).__mro__[1:-3]),
    )
