"""What the parts of a worker share."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from uuid import UUID

import psycopg
from celery import Celery
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from msgspec import Struct

from pgdurable_celery import engine
from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.connections import Database
from pgdurable_celery.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

T = TypeVar("T")

SQL_TASK = "pgdurable.sql"
HTTP_TASK = "pgdurable.http"
COORDINATOR = "pgdurable.coordinator"
LANE = "pgdurable.lane"
REPORT = "pgdurable.report"
REPORT_FAILURE = "pgdurable.report_failure"
MARKER = "pgdurable.marker"

#: How a worker's id reaches its pool children, whether they are forked or spawned.
WORKER_ID = "_PGDURABLE_WORKER_ID"

STATUS_WRITE_TRIES = 3
STATUS_WRITE_WAIT = 1.0
#: What may pass by itself: an outage, a lock that is held, a deadlock, a cancelled query.
TRANSIENT = (DatabaseUnavailable, psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)

_FLEET_CACHE_SECONDS = 2


class Profile(Struct, frozen=True):
    """What only a worker's main process knows, and can change while it runs."""

    queues: frozenset[str] = frozenset()
    rate_limited: frozenset[str] = frozenset()
    has_time_limit: bool = False
    sends_events: bool = False
    slots: int = 0
    #: Its broker's address and the engine's queue there, which the workers of one fleet share.
    broker: str = ""
    engine_queue: str = ""
    #: It would answer a control command within a second.
    answers: bool = False


_MAYBE_PROFILE = Profile | None


class Runtime:
    def __init__(self, app: Celery, settings: Settings, database: Callable[[], Database]) -> None:
        self.app = app
        self.settings = settings
        self._database = database
        #: The named arguments that tell the engine's functions which runs this worker may touch.
        self.reach: dict[str, Any] = {"namespace": settings.namespace, "level": engine.LEVEL}
        #: Advances a run, and runs none of its nodes here.
        self.advance: Callable[[str], None]
        self._watchdogs: dict[int, Watchdog] = {}
        self._fleet: dict[tuple[object, ...], tuple[float, Any]] = {}

    @property
    def database(self) -> Database:
        return self._database()

    @functools.cached_property
    def queue(self) -> str:
        """For the engine's own tasks."""
        return self.settings.queue or self.app.conf.task_default_queue

    @functools.cached_property
    def worker_id(self) -> UUID:
        return UUID(os.environ[WORKER_ID])

    @property
    def watchdog(self) -> Watchdog:
        pid = os.getpid()
        return self._watchdogs.get(pid) or self._watchdogs.setdefault(
            pid, Watchdog(self.database, self.settings)
        )

    def wait_for_outcomes(self) -> None:
        """Until those that this process has kept are written."""
        if watchdog := self._watchdogs.get(os.getpid()):
            watchdog.wait_for_offers()

    @functools.cached_property
    def has_chords(self) -> bool:
        return supports_chords(self.app)

    @functools.cached_property
    def can_ignore_results(self) -> bool:
        """Results are in PostgreSQL, but other backends need their own copy to count a chord."""
        return isinstance(self.app.backend, RedisBackend) or not self.has_chords

    def profile(self) -> Profile:
        return self._ask_fleet("_worker_profile", self.worker_id, into=_MAYBE_PROFILE) or Profile()

    def is_served(self, task: str, queue: str) -> bool:
        """Whether a worker with this package runs the task from that queue."""
        is_served_here = task in self.app.tasks and queue in self.profile().queues
        return is_served_here or bool(
            self._ask_fleet("_is_served", task, queue, namespace=self.settings.namespace)
        )

    def fleet_slots(self) -> int:
        """How many of the engine's own tasks can run at once."""
        return int(self._ask_fleet("_fleet_slots", self.queue, namespace=self.settings.namespace) or 1)

    def _ask_fleet(self, *call: Any, **named: Any) -> Any:
        expires_at, answer = self._fleet.get(call, (0, None))
        if expires_at < time.monotonic():
            answer = self.database.call(*call, **named)
            if len(self._fleet) > 1000:
                self._fleet.clear()
            self._fleet[call] = (time.monotonic() + (_FLEET_CACHE_SECONDS if answer else 0.2), answer)
        return answer


def supports_chords(app: Celery) -> bool:
    return not isinstance(app.backend, DisabledBackend | RPCBackend)


def write_status(write: Callable[[], T]) -> T:
    """Try a write three times, a second apart."""
    for tried in range(1, STATUS_WRITE_TRIES):
        try:
            return write()
        except TRANSIENT as error:
            logger.warning("Status write failed (try %d of %d): %s", tried, STATUS_WRITE_TRIES, error)
            time.sleep(STATUS_WRITE_WAIT)
    return write()
