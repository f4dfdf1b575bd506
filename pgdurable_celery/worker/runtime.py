"""What the parts of a worker share."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast
from uuid import UUID

import psycopg
from celery import Celery
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from kombu import serialization
from kombu.exceptions import ContentDisallowed

from pgdurable_celery import engine
from pgdurable_celery.errors import DatabaseUnavailable, SchemaError
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.internals import ChildLimits
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.database.connections import Database
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.store.workers.functions import FunctionCall
from pgdurable_celery.store.workers.work import Slot
from pgdurable_celery.worker.backlog import Backlog
from pgdurable_celery.worker.imitation.board import Board
from pgdurable_celery.worker.imitation.events import Announcer
from pgdurable_celery.worker.slot.watchdog import Watchdog

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: How a worker's id reaches its pool children, whether they are forked or spawned.
WORKER_ID = "_PGDURABLE_WORKER_ID"

STATUS_WRITE_TRIES = 3
#: The seconds before anything that has failed is tried again.
RETRY_WAIT = 1.0
#: What may pass by itself: an outage, a lock that is held, a deadlock, a cancelled query, a migration that is due.
TRANSIENT = (
    DatabaseUnavailable,
    SchemaError,
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
)

#: After so many nodes of runs under way, a process takes one of a new run.
NEW_RUNS_TURN = 8
_FLEET_CACHE_SECONDS = 2


class Runtime:
    #: False in the test harness, whose one connection no other thread may use.
    has_threads = True

    def __init__(self, app: Celery, settings: Settings, database: Callable[[], Database]) -> None:
        self.app = app
        self.settings = settings
        self._database = database
        #: Advances a run, and runs none of its nodes here.
        self.advance: Callable[[str], object]
        self.announcer = Announcer(app)
        self.board = Board()
        self.backlog = Backlog()
        self.child_limits: ChildLimits | None = None
        #: As the main process last saw it.
        self.schema_version = 0
        self.announces = False
        self.nodes_since_new = 0
        self.turns: dict[str, int] | None = None
        #: The queue of the last node that this process took.
        self.last_queue: str | None = None
        self._watchdogs: dict[int, Watchdog] = {}
        self._fleet: dict[tuple[object, ...], tuple[float, Any]] = {}

    @property
    def database(self) -> Database:
        return self._database()

    def now(self) -> float:
        """The time that an `eta` is held against."""
        return time.time()

    def connection(self) -> Any:
        """The default connection that the app has given to its `Durable`, if any."""
        durable = getattr(self.app, "pgdurable", None)
        return durable and durable._gateway.choose(None)

    @property
    def workflows(self) -> dict[str, Definition]:
        """Those that the app has declared on its `Durable`."""
        durable = getattr(self.app, "pgdurable", None)
        return durable.workflows if durable else {}

    @functools.cached_property
    def queue(self) -> str:
        """The queue of the engine's own tasks."""
        return self.settings.queue or self.app.conf.task_default_queue

    @functools.cached_property
    def worker_id(self) -> UUID:
        return UUID(os.environ[WORKER_ID])

    @property
    def watchdog(self) -> Watchdog:
        pid = os.getpid()
        return self._watchdogs.get(pid) or self._watchdogs.setdefault(pid, Watchdog(self.database))

    def new_slot(self, *, takes: bool = False) -> Slot:
        """With `takes`, the slot asks to be given whatever is first in order."""
        queues = self._queues_in_order() if takes else ()
        is_turn = self.nodes_since_new >= NEW_RUNS_TURN
        namespace = self.settings.namespace
        return Slot(self.worker_id, os.getpid(), namespace, engine.LEVEL, queues, is_turn, self.turns)

    def _queues_in_order(self) -> tuple[str, ...]:
        """As the broker would serve them: in turn, or by `queue_order_strategy`."""
        queues = self.profile().queues
        if self._queue_order == "priority":
            return queues
        if self._queue_order == "sorted":
            return tuple(sorted(queues))
        first = queues.index(self.last_queue) + 1 if self.last_queue in queues else 0
        return queues[first:] + queues[:first]

    @functools.cached_property
    def _queue_order(self) -> object:
        return self.app.conf.broker_transport_options.get("queue_order_strategy")

    def claiming(self, ask: Callable[[Slot], T], *, takes: bool = False) -> tuple[T, Slot]:
        """Ask for something that may grant a claim, under a new token for each try."""

        def once() -> tuple[T, Slot]:
            slot = self.new_slot(takes=takes)
            with self.watchdog.claiming(slot.token):
                return ask(slot), slot

        return write_status(once)

    def rank_of(self, priority: int | None) -> int:
        """A Celery priority's rank in the order: 0 for the app's default, and lower for a more urgent one."""
        given = self._default_priority if priority is None else min(max(int(priority), 0), 255)
        return self._direction * (given - self._default_priority)

    def priority_of(self, rank: int) -> int:
        return self._default_priority + self._direction * rank

    @functools.cached_property
    def _default_priority(self) -> int:
        return int(self.app.conf.task_default_priority or 0)

    @functools.cached_property
    def _direction(self) -> int:
        """Redis puts lower priorities first, and RabbitMQ higher ones."""
        connection: Any = self.app.connection_for_write()
        return 1 if connection.transport.driver_type == "redis" else -1

    @property
    def unset_priority(self) -> int | None:
        """The priority that a message arrives with if it was sent without one."""
        return 0 if self._direction > 0 else None

    def wait_for_outcomes(self) -> None:
        """Block until the outcomes that this process has kept are written."""
        if watchdog := self._watchdogs.get(os.getpid()):
            watchdog.wait_for_offers()

    @functools.cached_property
    def has_chords(self) -> bool:
        """Only on Redis. Other backends would poll for a chord's end, or leave its counter behind if the node is abandoned."""
        return isinstance(self.app.backend, RedisBackend)

    @functools.cached_property
    def keeps_types(self) -> bool:
        """Whether a result may go to a serializer that carries more than JSON does."""
        return self.accepted != {"application/json"}

    def check_accepts(self, serializer: str) -> None:
        """Raise if workers do not accept the serializer. They would throw the message away, and never report on it."""
        if cast(Any, serialization).registry.name_to_type.get(serializer) not in {None, *self.accepted}:
            raise ContentDisallowed(
                f"its serializer is {serializer}, which the worker's accept_content does not list"
            )

    @functools.cached_property
    def accepted(self) -> set[str]:
        """The content types that the app's workers read."""
        return set(serialization.prepare_accept_content(self.app.conf.accept_content) or ())

    def profile(self) -> Profile:
        return self._ask_fleet(functions.worker_profile(self.worker_id)) or Profile()

    def is_served(self, task: str, queue: str) -> bool:
        """Whether a worker with this package runs the task from that queue."""
        if task in self.app.tasks and queue in self.profile().queues:
            return True
        return self._ask_fleet(functions.is_served(task, queue, namespace=self.settings.namespace))

    def _ask_fleet(self, call: FunctionCall[T]) -> T:
        key = (call.function, *call.args)
        expires_at, answer = self._fleet.get(key, (0, None))
        if expires_at < time.monotonic():
            answer = self.database.read(call)
            if len(self._fleet) > 1000:
                self._fleet.clear()
            self._fleet[key] = (time.monotonic() + (_FLEET_CACHE_SECONDS if answer else 0.2), answer)
        return cast(T, answer)


def supports_chords(app: Celery) -> bool:
    return not isinstance(app.backend, DisabledBackend | RPCBackend)


def write_status(write: Callable[[], T]) -> T:
    """Try a write three times, a second apart."""
    for tried in range(1, STATUS_WRITE_TRIES):
        try:
            return write()
        except TRANSIENT as error:
            logger.warning("Status write failed (try %d of %d): %s", tried, STATUS_WRITE_TRIES, error)
            time.sleep(RETRY_WAIT)
    return write()
