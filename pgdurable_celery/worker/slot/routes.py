"""Where a node's work waits, and by which way it reaches its task."""

from __future__ import annotations

import enum
import functools
from typing import TYPE_CHECKING, Any

import celery
from celery.signals import before_task_publish
from msgspec import Struct

from pgdurable_celery import internals
from pgdurable_celery.engine.calls import AnyCall, TaskCall, is_adopted
from pgdurable_celery.errors import BadValue
from pgdurable_celery.store.workers.advancing import Filing
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.worker.imitation import arguments
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.tickets import new_work_id, task_of

if TYPE_CHECKING:
    from pgdurable_celery.worker.slot.adopted import Delivery

# A header of one of these names would replace Celery's own, the task's name among them.
_RESERVED_HEADERS = frozenset(
    {"lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries", "timelimit", "root_id",
     "parent_id", "callbacks", "errbacks", "chain", "chord", "args", "kwargs", "headers", "called_directly", "is_eager"}
)  # fmt: skip
_TASK: Any = celery.Task


class Way(enum.Enum):
    #: In the slot that has taken it.
    HERE = enum.auto()
    #: As the header of a chord of its own.
    CHORD = enum.auto()
    #: As an opaque message: it may go to a worker without this package, so it reports by links.
    LINKS = enum.auto()


class Route(Struct):
    """What `apply_async` is given for a node, and what Celery's routers make of that."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    routed: dict[str, Any]
    queue: str
    is_served: bool
    #: None if it is not registered here.
    task: Any
    is_users: bool
    serializer: str
    #: Its signature has given it an id, by which a caller may look for its result.
    has_own_id: bool = False
    #: For an adopted call, whose message has been made already.
    delivery: Delivery | None = None

    @property
    def sends_itself(self) -> bool:
        """Its task has an `apply_async` of its own, which may take a lock that the task's hooks release."""
        return self.task is not None and not self.delivery and sends_itself(self.task)

    @property
    def keeps_result(self) -> bool:
        """The database has the result, so the backend gets a copy only if the task's state is watched there."""
        task = self.task
        if task is None or not self.is_users:
            return False
        # A publish handler may record each task there as pending.
        is_watched = (
            self.has_own_id
            or task.track_started
            or not _may_run_ahead(task)
            or bool(before_task_publish.receivers)
        )
        return is_watched and not task.ignore_result and task.backend.persistent

    def time_limits(self, profile: Profile) -> tuple[float, float]:
        """Soft and hard, or 0 for none. A worker's own are not for SQL and HTTP nodes."""
        soft, hard = profile.time_limits if self.is_users else (0, 0)
        given = self.routed if self.is_users else self.options
        return given.get("soft_time_limit") or soft, given.get("time_limit") or hard


def sends_itself(task: Any) -> bool:
    # Looked up each time, since a tracing agent replaces Celery's method.
    return type(task).apply_async is not _TASK.apply_async


def _may_run_ahead(task: Any) -> bool:
    return bool(getattr(task, "run_ahead", True))


def route_of(runtime: Runtime, call: AnyCall) -> Route:
    """Route a call as Celery would. Raises whatever a router does."""
    name, options = task_of(call), dict(call.options)
    if reserved := _RESERVED_HEADERS & options.get("headers", {}).keys():
        raise BadValue(f"the header {min(reserved)!r} is Celery's own, and cannot be set")
    if is_users := isinstance(call, TaskCall):
        args, kwargs = arguments.of(call)
    else:
        args, kwargs = [], {"run": call.run, "node": call.node}
        options.setdefault("queue", runtime.queue)
    is_plain = not (is_users or call.options)
    routed = _by_default(runtime, name) if is_plain else _routed(runtime, name, args, kwargs, options)
    queue = routed["queue"]
    goes_elsewhere = routed.get("routing_key") not in {None, queue.routing_key} and "exchange" in routed
    # An atomic task waits for a worker with this package, since no other would run it in a transaction.
    needs_guard = not isinstance(call, TaskCall) or call.is_atomic
    is_served = needs_guard or (not goes_elsewhere and runtime.is_served(name, queue.name))
    if is_served and isinstance(call, TaskCall):
        args, kwargs = arguments.packed(call, [args, kwargs])
    task = runtime.app.tasks.get(name)
    serializer = routed.get("serializer") or runtime.app.conf.task_serializer
    has_own_id = isinstance(call, TaskCall) and call.task_id is not None
    return Route(
        name, args, kwargs, options, routed, queue.name, is_served, task, is_users, serializer, has_own_id
    )


def way_of(route: Route, profile: Profile, run_ahead: float) -> Way:
    """A node runs in the slot unless that would leave out something that a message gets."""
    task = route.task
    if not route.is_served:
        return Way.LINKS
    is_ours = task is not None and route.queue in profile.queues
    if not (run_ahead and is_ours) or route.name in profile.rate_limited:
        return Way.CHORD
    is_standard = (task.Request, task.Strategy) == (_TASK.Request, _TASK.Strategy) and not route.sends_itself
    # The main process revokes by stamps, and it sees only messages.
    wants_message = not _may_run_ahead(task) or "stamps" in route.options.get("headers", ())
    is_standard = (is_standard or not route.is_users) and not wants_message
    needs_clock = any(map(route.routed.get, ("expires", "countdown", "eta")))
    is_untimed = any(route.time_limits(profile)) and not profile.times_slots
    return Way.HERE if is_standard and not (needs_clock or is_untimed) else Way.CHORD


def file(runtime: Runtime, call: AnyCall, route: Route | None = None) -> Filing:
    task_id = new_work_id(call)
    if is_adopted(call):  # It was routed when it was sent.
        return Filing(
            task_id,
            call.options.get("queue", ""),
            runtime.rank_of(call.options.get("priority")),
            is_in_order=True,
        )
    try:
        route = route or route_of(runtime, call)
        priority = runtime.rank_of(route.routed.get("priority"))
    except TRANSIENT:
        raise
    except Exception:  # noqa: BLE001 - the slot that takes it meets this again, and fails the node
        return Filing(task_id)
    if route.task is None and runtime.queue not in runtime.profile().queues:
        return Filing(task_id, runtime.queue)  # The workers of the engine's queue may route it differently.
    return Filing(task_id, route.queue if route.is_served else "", priority)


def _routed(runtime: Runtime, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> dict[str, Any]:
    app: Any = runtime.app
    task = app.tasks.get(name)
    own = internals.options_of(task) if task else {}
    routed: dict[str, Any] = app.amqp.router.route(own | options, name, args, kwargs, task)
    return routed


@functools.lru_cache(8)
def _by_default(runtime: Runtime, name: str) -> dict[str, Any]:
    return _routed(runtime, name, (), {}, {"queue": runtime.queue})
