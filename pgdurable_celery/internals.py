"""All that this package uses of Celery and billiard beyond their documented interfaces.

tests/e2e/test_internals.py has a test for each, which shows what a new version of them has changed.
"""

from __future__ import annotations

import contextlib
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import billiard
from billiard import common, compat
from billiard.einfo import ExceptionInfo as ExceptionInfo  # noqa: PLC0414
from celery import _state, current_app
from celery.app import trace
from celery.backends.base import Backend
from celery.utils.functional import noop
from celery.worker import state
from celery.worker.request import Request as Request  # noqa: PLC0414

# Tasks


def has_custom_call(task: Any) -> bool:
    return bool(trace.task_has_custom(task, "__call__"))


def retries_by_itself(task: Any) -> bool:
    """Whether it has `autoretry_for`."""
    return hasattr(task, "_orig_run")


def options_of(task: Any) -> dict[str, Any]:
    """What `apply_async` takes from the task itself."""
    return {name: option for name, option in task._get_exec_options().items() if option is not None}


def task_in(signature: Any) -> Any:
    """The task that a signature was made from, or None. Its public `type` would finalize the app to look for one."""
    return signature._type


def wrap_retried_body(task: Any, wrap: Callable[[Any], Any]) -> None:
    """Go around the function whose errors `autoretry_for` catches."""
    if retries_by_itself(task):
        task._orig_run = wrap(task._orig_run)


def signature_of(task: Any) -> Any:
    """A function that does nothing, and takes the arguments that the task does."""
    return getattr(task, "__header__", noop)


def dump_models(task: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What `apply_async` does to the arguments of a task with `pydantic=True`."""
    dump = task._dump_pydantic_arguments
    return dump(args, kwargs) if dump else (args, kwargs)


def run_traced(task: Any, request: dict[str, Any]) -> Any:
    """Run a task as a pool child does. Returns its result or error, a `TraceInfo` unless it succeeded, and more."""
    return trace.trace_task(task, request["id"], request["args"], request["kwargs"], request, app=task.app)


def rebuild_tracers(app: Any, hostname: str) -> None:
    for name, task in app.tasks.items():
        task.__trace__ = trace.build_tracer(name, task, app.loader, hostname, app=app)


def the_current_app() -> Any:
    return current_app._get_current_object()  # type: ignore[attr-defined]


@contextlib.contextmanager
def as_current_app(app: Any) -> Iterator[None]:
    """Make an app the current one in this thread, for a while. `Celery.set_current` cannot be undone."""
    local: Any = vars(_state)["_tls"]
    before, local.current_app = local.current_app, app
    try:
        yield
    finally:
        local.current_app = before


# The broker and the result backend


_Backend: Any = Backend


class WatchedBackend(_Backend):  # type: ignore[misc]
    """A result backend that reports the errbacks which it would call, and does not call them."""

    def errbacks_called(self, request: Any, error: Exception) -> None:
        raise NotImplementedError

    def _call_task_errbacks(self, request: Any, error: Exception, _: object) -> None:
        self.errbacks_called(request, error)


def open_chord(app: Any, body: Any) -> dict[str, Any]:
    """Set up a chord with one header on Redis, and return that header's options.

    `chord()` is not used because it keeps a subscription and a result for as long as the process lives.
    """
    group_id = str(uuid.uuid4())
    app.backend.set_chord_size(group_id, 1)
    return {"chord": body, "group_id": group_id, "group_index": 0}


def broadcast(app: Any, command: str, names: list[str] | None, timeout: float, **arguments: Any) -> Any:
    """Every reply within the timeout, also from two workers of one name."""
    with app.connection_for_write() as connection:
        mailbox = type(app.control)(app).mailbox(connection.ensure_connection(max_retries=0))
        mailbox.producer_pool = None  # Its lock could be held at the moment a child is forked.
        return mailbox._broadcast(command, arguments, names, True, timeout, limit=100_000)


# A worker's main process. These copy what they read, since the consumer's thread changes it.


def _message(**payload: Any) -> Any:
    return types.SimpleNamespace(payload=payload, headers={}, body=None, delivery_info={}, properties={})


def deliver(consumer: Any, name: str) -> None:
    """Have the worker take a task with no arguments as if the broker had brought it."""
    message = _message(task=name, id=str(uuid.uuid4()), args=(), kwargs={}, argsrepr="()", kwargsrepr="{}")
    consumer.strategies[name](message, message.payload, noop, noop, consumer.on_task_message)


def reserved_requests() -> list[Any]:
    """The requests that have a slot, and those that wait for one."""
    return [request for request in list(state.requests.values()) if request in state.reserved_requests]


def held_requests(consumer: Any) -> Iterable[Any]:
    """The reserved requests, and also those that wait for their time or for a rate limit."""
    buckets = list(getattr(consumer, "task_buckets", {}).values())
    limited = [request for bucket in buckets if bucket for request, _ in list(bucket.contents)]
    return [*list(state.requests.values()), *limited]


def pool_pids(pool: Any) -> list[int]:
    return [child.pid for child in list(getattr(getattr(pool, "_pool", None), "_pool", ())) if child.pid]


def request_of(consumer: Any, task: dict[str, Any], pid: int, started_at: float) -> Any:
    """What the main process would hold for a running task, if it had handed that to the pool itself."""
    request: Any = Request(
        _message(),
        headers=task,
        body=(task["args"], task["kwargs"], {}),
        decoded=True,
        app=consumer.app,
        hostname=consumer.hostname,
        eventer=consumer.event_dispatcher,
    )
    request.delivery_info.update(task["delivery_info"])
    request.worker_pid, request.time_start, request.acknowledged = pid, started_at, True
    return request


def known_requests() -> dict[str, Any]:
    """By task id, the requests that `revoke` and `query_task` can find."""
    requests: dict[str, Any] = state.requests
    return requests


# A pool child


def is_being_terminated() -> bool:
    return bool(common.terminate_handler_fired())  # type: ignore[attr-defined]


def child_index() -> int | None:
    return getattr(billiard.current_process(), "index", None)


class ChildLimits:
    """Makes `--max-tasks-per-child` count each node that a slot's loop runs, where billiard sees one task."""

    def __init__(self) -> None:
        """Must come before the child's first task."""
        loop: Any = billiard.current_process()._target  # type: ignore[attr-defined]
        self._max_tasks, self._max_kb = loop.maxtasks, loop.max_memory_per_child
        self._counted = self._uncounted = 0
        if self._max_tasks:
            loop.maxtasks = self

    def count_another(self) -> None:
        self._uncounted += 1

    def allow_another(self) -> bool:
        is_spent = self._max_tasks and self._counted + self._uncounted + 1 >= self._max_tasks
        return not (is_spent or (self._max_kb and compat.mem_rss() > self._max_kb))

    # billiard goes on while `completed < maxtasks`, and its exit is a clean one if they are equal.

    def __gt__(self, completed: int) -> bool:
        self._counted = completed
        return bool(completed + self._uncounted < self._max_tasks)

    def __eq__(self, completed: object) -> bool:
        return isinstance(completed, int) and not self > completed

    __hash__ = object.__hash__
