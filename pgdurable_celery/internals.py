"""All that this package uses of Celery and billiard beyond their documented interfaces.

The differences between the supported versions are all here too. A worker calls `check` as it starts, and
tests/e2e/test_internals.py has a test for each use, which shows what a new version has changed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
import re
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

import billiard.pool
import celery
from billiard import common, compat
from billiard.einfo import ExceptionInfo as ExceptionInfo  # noqa: PLC0414
from celery import _state, current_app, states
from celery.app import trace
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import Ignore, WorkerLostError
from celery.local import Proxy
from celery.utils import functional
from celery.utils.functional import noop
from celery.utils.imports import symbol_by_name
from celery.worker import control, state
from celery.worker.request import Request as Request  # noqa: PLC0414

from pgdurable_celery.errors import ConfigurationError

_NEEDED = """
    billiard.common._should_have_exited billiard.compat.mem_rss celery._state._tls celery.Task.__trace__
    celery.Task._get_exec_options celery.app.trace.build_tracer celery.app.trace.task_has_custom celery.app.trace.trace_task
    celery.backends.base.Backend._call_task_errbacks celery.backends.base.Backend.set_chord_size celery.chord._get_app
    celery.utils.functional._regen celery.worker.control.Panel.data celery.worker.request.Request._announce_revoked
    celery.app.trace.TraceInfo.handle_failure celery.app.trace.TraceInfo.handle_retry celery.worker.request.Request.store_errors
    celery.worker.state.requests celery.worker.state.reserved_requests
""".split()  # noqa: SIM905


def check() -> None:
    """Raise `ConfigurationError` if a private name that is used below is missing."""
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(types.SimpleNamespace(billiard=billiard, celery=celery))
        except AttributeError:
            raise ConfigurationError(
                f"pgdurable supports Celery 5.4 to 5.7, and needs {name}, which is missing from Celery {version('celery')} "
                f"with billiard {version('billiard')}: install a supported version, or upgrade pgdurable-celery"
            ) from None


def check_child_limits() -> None:
    """Raise unless billiard still compares a child's count in the way that `ChildLimits` relies on."""
    if not re.search(
        r"completed < maxtasks.*completed == maxtasks",
        inspect.getsource(billiard.pool.Worker.workloop),
        re.DOTALL,
    ):
        raise ConfigurationError(
            f"pgdurable cannot count its nodes towards --max-tasks-per-child with billiard {version('billiard')}: "
            "use --max-memory-per-child, install billiard 4.2 or 4.3, or upgrade pgdurable-celery"
        )


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have calls of a class's method go to `around`, with the method and then its arguments."""
    method = getattr(owner, name)
    wrapped = functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))
    _OURS.add(wrapped)
    setattr(owner, name, wrapped)


_OURS: set[object] = set()


def is_customised(method: Any) -> bool:
    """Whether anyone but us has wrapped or overridden a bound method of Celery's."""
    function: Any = getattr(method, "__func__", None)
    while function in _OURS:
        function = function.__wrapped__
    return hasattr(function, "__wrapped__") or not getattr(function, "__module__", "").startswith("celery.")


# Tasks


def has_custom_call(task: Any) -> bool:
    return bool(trace.task_has_custom(task, "__call__"))


def has_success_hooks(task: Any) -> bool:
    return any(
        getattr(type(task), name) is not getattr(celery.Task, name) for name in ("on_success", "after_return")
    )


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


def takes_models(task: Any) -> bool:
    """Whether it has `pydantic=True`, which came with Celery 5.5."""
    code = getattr(getattr(task, "__wrapped__", None), "__code__", None)
    return code is not None and code.co_qualname.startswith("pydantic_wrapper.")


def dump_models(task: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What `apply_async` does to the arguments of a task with `pydantic=True`, from Celery 5.7 on."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump else (args, kwargs)


def run_traced(task: Any, request: dict[str, Any]) -> Any:
    """Run a task as a pool child does. Returns its result or error, a `TraceInfo` unless it succeeded, and more."""
    return trace.trace_task(task, request["id"], request["args"], request["kwargs"], request, app=task.app)


def run_with_new_tracer(task: Any, request: dict[str, Any]) -> Any:
    """The same outside a worker, where the task's function may have been replaced."""
    tracer = trace.build_tracer(task.name, task, app=task.app)
    return tracer(request["id"], request["args"], request["kwargs"], request)


def ignored() -> Any:
    """What a tracer returns for a task that has raised `Ignore`."""
    try:
        raise Ignore
    except Ignore as error:
        return trace.trace_ok_t(
            ExceptionInfo(internal=True), trace.TraceInfo(states.IGNORED, error), 0.0, None
        )


def wrap_tracer(task: Any, around: Callable[..., Any]) -> None:
    """Have a worker's calls of a task's tracer go to `around`, with the task, the tracer and then its arguments."""

    def wrapped(self: Any) -> Any:
        tracer = vars(self).get("__trace__")
        return tracer and functools.partial(around, self, tracer)

    # A property, since Celery builds the tracer anew in each child and at each reconnect.
    type(task).__trace__ = property(wrapped, lambda self, tracer: vars(self).update(__trace__=tracer))


def rebuild_tracers(app: Any, hostname: str | None) -> None:
    """Before Celery 5.7, `worker_process_init` does not give the hostname. Each request has it too."""
    for name, task in app.tasks.items():
        task.__trace__ = trace.build_tracer(name, task, app.loader, hostname, app=app)


def ignore_errors_as_asked(applies_to: Callable[[Any], bool]) -> None:
    """Keep some requests' errors out of the backend if they have `ignore_result`. Before 5.6, Celery asks only the task."""

    def ignores(task: Any, request: Any) -> bool:
        return bool(request.ignore_result and not task.store_errors_even_if_ignored and applies_to(request))

    def handle(
        method: Any, info: Any, task: Any, request: Any, store_errors: bool = True, **options: Any
    ) -> Any:
        return method(
            info, task, request, store_errors=store_errors and not ignores(task, request), **options
        )

    for name in ("handle_retry", "handle_failure"):
        wrap_method(trace.TraceInfo, name, handle)
    stores = vars(Request)["store_errors"].fget
    Request.store_errors = property(  # type: ignore[method-assign,assignment]
        lambda self: stores(self) and not ignores(self.task, Context(self.request_dict))
    )


def the_current_app() -> Any:
    return itself(current_app)


def itself(given: Any) -> Any:
    """What a proxy, such as `current_app`, stands for."""
    return given._get_current_object() if isinstance(given, Proxy) else given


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


def app_of_chord(chord: Any, body: Any) -> Any:
    return chord._get_app(body)


def is_lazy(members: object) -> bool:
    """Whether a group was given a generator."""
    return isinstance(members, vars(functional)["_regen"])


def forget_result(backend: Any, task_id: str) -> None:
    """An asynchronous backend would give a later `get()` its buffered copy, or take itself for subscribed and wait for ever."""
    backend.forget(task_id)
    consumer: Any = getattr(backend, "result_consumer", None)
    link = getattr(getattr(consumer, "_pubsub", None), "connection", None)
    # Redis has published it too, and that copy may be unread. Under gevent, a greenlet reads them as they come.
    if link and not hasattr(consumer.drainer, "spawn") and link.can_read():
        link.disconnect()  # No other result is missed, since `get()` reads the key before it waits.
        link.connect()
    for by_id in (getattr(backend, "_pending_messages", {}), *getattr(backend, "_pending_results", ())):
        by_id.pop(task_id, None)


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
    # Before Celery 5.7, a request that waits for its time is only in the timer.
    timed = (
        [waiting.entry.args[0] for waiting in consumer.timer.schedule.queue if waiting.entry.args]
        if consumer
        else []
    )
    return {*list(state.requests.values()), *limited, *(each for each in timed if isinstance(each, Request))}


def on_reserved(consumer: Any, heard: Callable[[], None]) -> None:
    """Tell of each request that is about to wait for a slot. This must come before the consumer starts."""
    hand_to_pool = consumer.on_task_request

    def reserved(request: Any) -> Any:
        heard()
        return hand_to_pool(request)

    consumer.on_task_request = reserved


def on_ready(consumer: Any, heard: Callable[[], None]) -> None:
    """Tell when the consumer has first started. The worker of Celery's test fixtures sends no `worker_ready`."""
    announce = consumer.init_callback

    def ready(consumer: Any) -> None:
        heard()
        announce(consumer)

    consumer.init_callback = ready


def reserved_count() -> int:
    return len(state.reserved_requests)


def forks_children(worker: Any) -> bool:
    """Celery 5.7 can be told to spawn them."""
    return getattr(worker, "pool_start_method", "fork") == "fork" and billiard.get_start_method() == "fork"


def on_hard_limit(heard: Callable[[Any, float], None]) -> None:
    """Tell of each request that the pool kills at its time limit. Before Celery 5.7, no signal does."""

    def timed_out(on_timeout: Any, request: Any, soft: bool, timeout: float) -> Any:
        if not soft:
            heard(request, timeout)
        return on_timeout(request, soft, timeout)

    wrap_method(Request, "on_timeout", timed_out)


def ignore_lost_children(applies_to: Callable[[Any], bool]) -> None:
    """Have the main process drop some requests in silence when their pool child dies."""

    def failed(on_failure: Any, request: Any, info: Any, *args: Any, **options: Any) -> Any:
        is_lost = isinstance(getattr(info.exception, "exc", info.exception), WorkerLostError)
        return on_failure(
            request, ignored()[0] if is_lost and applies_to(request) else info, *args, **options
        )

    wrap_method(Request, "on_failure", failed)


def on_revoke(heard: Callable[[Any], None]) -> None:
    """Tell of the ids in each revoke that reaches the worker. Celery's signal is only for the requests that it holds."""

    def revoking(command: Any) -> Any:
        def revoke(state: Any, *args: Any, **options: Any) -> Any:
            heard(options.get("task_id"))
            return command(state, *args, **options)

        return revoke

    commands: Any = control.Panel.data
    commands.update({name: revoking(commands[name]) for name in ("revoke", "terminate")})


def pool_pids(pool: Any) -> list[int]:
    return [child.pid for child in list(getattr(getattr(pool, "_pool", None), "_pool", ())) if child.pid]


def request_of(app: Any, task: dict[str, Any], hostname: str, eventer: Any) -> Any:
    """What the main process would hold for a task, if that had come in a message. `task` is what a tracer is given."""
    known = app.tasks.get(task["task"])
    kind: Any = symbol_by_name(known.Request) if known else Request
    message = _message()
    message.delivery_info, message.properties = task["delivery_info"], task.get("properties", {})
    body: Any = (task["args"], task["kwargs"], {})
    request = kind(
        message,
        headers=task,
        body=body,
        decoded=True,
        app=app,
        task=known or app.Task(),
        hostname=hostname,
        eventer=eventer,
    )
    request.delivery_info.update(task["delivery_info"])
    request.acknowledged = True
    return request


def announce_revoked(request: Any, *, is_expired: bool = False) -> None:
    """What a worker does as it drops a task: the event, the state in the backend, the chord's count and the signal."""
    request._announce_revoked("expired" if is_expired else "revoked", False, None, is_expired)


def known_requests() -> dict[str, Any]:
    """By task id, the requests that `revoke` and `query_task` can find."""
    requests: dict[str, Any] = state.requests
    return requests


# A pool child


def was_spawned() -> bool:
    return bool(os.environ.get("FORKED_BY_MULTIPROCESSING"))


def is_being_terminated() -> bool:
    return bool(vars(common)["_should_have_exited"][0])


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
