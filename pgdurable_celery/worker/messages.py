"""Publishing: nodes as chord headers, and the engine's own messages.

Every message has a due row behind it, so one that cannot be sent, or is lost, costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import redis
from celery.canvas import Signature
from celery.utils.functional import regen
from celery.utils.saferepr import saferepr
from kombu.exceptions import OperationalError
from msgspec import Struct

from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.values import depth_of
from pgdurable_celery.worker import runtime as names
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.tickets import HEADER, Ticket, task_of

logger = logging.getLogger(__name__)

BROKER_ERRORS = (
    OperationalError,
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.OutOfMemoryError,
    OSError,
)

#: A worker pickles arguments for its pool, and exits if they are nested about 470 deep.
_MAX_DEPTH = 400

# A header of one of these names would replace Celery's own, the task's name among them.
_RESERVED_HEADERS = frozenset(
    {"lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries", "timelimit", "root_id",
     "parent_id", "callbacks", "errbacks", "chain", "chord", "args", "kwargs", "headers", "called_directly", "is_eager"}
)  # fmt: skip


@contextlib.contextmanager
def best_effort(run_id: str) -> Iterator[None]:
    try:
        yield
    except BROKER_ERRORS as error:
        logger.warning(
            "Run %s: the broker is unavailable, so a message will be sent later: %s", run_id, error
        )


class Message(Struct):
    """A node's work as a Celery message."""

    call: AnyCall
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    route: dict[str, Any]
    retries: int
    ticket: Ticket
    #: It may go to a worker without this package, so it reports by links.
    is_opaque: bool

    @classmethod
    def of(cls, runtime: Runtime, work: uuid.UUID, call: AnyCall, attempt: int, retries: int) -> Message:
        name, options = task_of(call), dict(call.options)
        if reserved := _RESERVED_HEADERS & options.get("headers", {}).keys():
            raise BadValue(f"the header {min(reserved)!r} is Celery's own, and cannot be set")
        if isinstance(call, TaskCall):
            args, kwargs = call.arguments.to_python()
            if depth_of([args, kwargs]) > _MAX_DEPTH:
                raise BadValue(f"its arguments are nested over {_MAX_DEPTH} deep; pass them as text")
            args = [call.failure.task_id, *args] if call.failure else args
        else:
            args, kwargs = [], {"run": call.run, "node": call.node}
            options.setdefault("queue", runtime.queue)
        is_default = not (call.options or isinstance(call, TaskCall))
        route = _engine_route(runtime, name) if is_default else _route(runtime, name, args, kwargs, options)
        queue = route["queue"]
        goes_elsewhere = route.get("routing_key") not in {None, queue.routing_key} and "exchange" in route
        is_opaque = isinstance(call, TaskCall) and (goes_elsewhere or not runtime.is_served(name, queue.name))
        ticket = Ticket.for_call(work, call, attempt, queue.name)
        return cls(call, name, args, kwargs, options, route, retries, ticket, is_opaque)

    @property
    def headers(self) -> dict[str, Any]:
        return {**self.options.get("headers", {}), HEADER: self.ticket.to_header()}

    @property
    def kwargsrepr(self) -> str:
        return searchable(self.call, self.kwargs)

    def send(self, runtime: Runtime, **canvas: Any) -> None:
        options: dict[str, Any] = {
            **self.options,
            **canvas,
            "task_id": str(self.ticket.id),
            "headers": self.headers,
            "retries": self.retries,
            "kwargsrepr": self.kwargsrepr,
            "add_to_parent": False,
        }
        if self.is_opaque:
            options["link"], options["link_error"] = links(runtime, self.ticket)
        else:
            options["ignore_result"] = runtime.can_ignore_results
        task = runtime.app.tasks.get(self.name)
        # An error callback's arguments are not complete until it runs, so they cannot be checked.
        if task and not (isinstance(self.call, TaskCall) and self.call.failure):
            task.apply_async(tuple(self.args), self.kwargs, **options)
        else:
            runtime.app.send_task(self.name, self.args, self.kwargs, **self.route | options)


def searchable(call: AnyCall, kwargs: dict[str, Any]) -> str:
    """Keyword arguments as Flower shows them, with the run's id, by which a search finds its tasks."""
    if not (isinstance(call, TaskCall) and kwargs):
        return repr(kwargs or {"run": call.run})
    return saferepr({"pgdurable_run" if "run" in kwargs else "run": call.run} | kwargs, 1024)


def _route(runtime: Runtime, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> dict[str, Any]:
    app: Any = runtime.app
    task = app.tasks.get(name)
    own = (
        {key: option for key, option in task._get_exec_options().items() if option is not None}
        if task
        else {}
    )
    route: dict[str, Any] = app.amqp.router.route(own | options, name, args, kwargs, task)
    return route


@functools.lru_cache(8)
def _engine_route(runtime: Runtime, name: str) -> dict[str, Any]:
    return _route(runtime, name, (), {}, {"queue": runtime.queue})


def open_chord(runtime: Runtime, header: Sequence[Message]) -> dict[str, Any]:
    """Set up a chord whose body is the coordinator, and return the options that join it.

    These are the calls that `chord()` makes on the backend. It is not used itself because it keeps
    a subscription and a result for every header for as long as the process lives.
    """
    backend: Any = runtime.app.backend
    group_id, run_id = str(uuid.uuid4()), header[0].call.run
    body = _coordinator(runtime, run_id)
    body.link_error(
        _coordinator(runtime, run_id)
    )  # A node that fails raises, and then the body does not run.
    body.set(task_id=str(uuid.uuid4()))
    results = regen(runtime.app.AsyncResult(str(message.ticket.id)) for message in header)
    # A backend that cannot count polls instead, and must not do so for ever for an abandoned node.
    backend.apply_chord((group_id, results), body, max_retries=600)
    backend.set_chord_size(group_id, len(header))
    return {"chord": body, "group_id": group_id}


def links(runtime: Runtime, ticket: Ticket) -> tuple[Signature[Any], Signature[Any]]:
    """They name their queue, since the worker that sends them routes by its own settings."""
    kwargs = {"run": ticket.run, "work": str(ticket.id), "attempt": ticket.attempt}
    success, failure = (_signature(runtime, name, kwargs) for name in (names.REPORT, names.REPORT_FAILURE))
    return success, failure


def send(runtime: Runtime, name: str, kwargs: dict[str, Any], **options: Any) -> None:
    options = {"queue": runtime.queue, "ignore_result": True, "add_to_parent": False, **options}
    runtime.app.send_task(name, (), kwargs, argsrepr="()", kwargsrepr=repr(kwargs), **options)


def wake_coordinator(runtime: Runtime, run_id: str) -> None:
    with best_effort(run_id):
        send(runtime, names.COORDINATOR, {"run": run_id})


def send_lane(runtime: Runtime, run_id: str, pooled_by: float | None = None) -> None:
    with best_effort(run_id):
        send(runtime, names.LANE, {"run": run_id, "pooled_by": pooled_by})


def _coordinator(runtime: Runtime, run_id: str) -> Signature[Any]:
    return _signature(runtime, names.COORDINATOR, {"run": run_id}, immutable=True)


def _signature(
    runtime: Runtime, name: str, kwargs: dict[str, Any], *, immutable: bool = False
) -> Signature[Any]:
    return Signature(
        name,
        (),
        kwargs,
        {"queue": runtime.queue, "ignore_result": True},
        immutable=immutable,
        app=runtime.app,
    )
