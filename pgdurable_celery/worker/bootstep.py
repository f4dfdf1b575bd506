"""Joining a Celery worker: the guard goes around its tasks, and the services into its main process."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import billiard
from billiard.common import terminate_handler_fired  # type: ignore[attr-defined]
from celery import bootsteps, current_app, signals
from celery.app.task import Context
from celery.app.trace import build_tracer
from celery.concurrency import solo
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from pgdurable_celery.errors import NodeError
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.connections import Database
from pgdurable_celery.worker import census, guard, logs, messages, reports, tasks
from pgdurable_celery.worker.leases import Keeper
from pgdurable_celery.worker.relay import Relay
from pgdurable_celery.worker.retention import Retention
from pgdurable_celery.worker.runtime import WORKER_ID, Profile, Runtime
from pgdurable_celery.worker.schedules import Schedule, Scheduler
from pgdurable_celery.worker.tickets import Obsolete, Ticket, is_work_id, recognise

logger = logging.getLogger(__name__)

#: Celery has no way to say "no limit" for one task when the app or the worker has one.
_NO_TIME_LIMIT = 7 * 86_400
_SETTINGS = "_PGDURABLE_SETTINGS"


def install(runtime: Runtime, scheduled: Mapping[str, tuple[Schedule, str]]) -> None:
    """Nothing here connects or starts until a worker does."""
    tasks.register(runtime)
    step = type("PgDurable", (_Step,), {"runtime": runtime, "scheduled": scheduled})
    app: Any = runtime.app
    app.steps["worker"].add(step)


@signals.worker_process_init.connect
def _prepare_spawned_child(sender: str, **_: object) -> None:
    """A child that is not forked has a copy of the app, and has imported only the modules of its tasks."""
    if not (os.environ.get("FORKED_BY_MULTIPROCESSING") and _SETTINGS in os.environ):
        return
    app: Any = current_app._get_current_object()  # type: ignore[attr-defined]
    settings = Settings.model_validate_json(os.environ[_SETTINGS])
    runtime = Runtime(app, settings, functools.cache(lambda: Database(settings.database_url or "")))
    for name in [name for name in app.tasks if name.startswith("pgdurable.")]:
        del app.tasks[name]
    tasks.register(runtime, lazy=False)
    _prepare_process(runtime)
    for name, task in app.tasks.items():
        task.__trace__ = build_tracer(name, task, app.loader, sender, app=app)


def _prepare_process(runtime: Runtime) -> None:
    logs.install()
    for task in runtime.app.tasks.values():
        guard.install(runtime, task)

    def failed_before_guard(sender: Any, exception: BaseException, **_: object) -> None:
        """Such as in the task's `before_start`."""
        request = sender.request
        if (
            sender.app is not runtime.app
            or guard.attempt_of(request)
            or isinstance(exception, WorkerLostError)
        ):
            return
        with contextlib.suppress(Obsolete):
            if ahead := guard.ahead_of(request):
                _fail(runtime, ahead.ticket.id, None, exception)
            elif ticket := recognise(runtime, sender.name, request):
                _fail(runtime, ticket.id, ticket.attempt, exception)

    def exiting(**_: object) -> None:
        if not terminate_handler_fired():
            runtime.wait_for_outcomes()

    signals.task_failure.connect(failed_before_guard, weak=False)
    signals.worker_process_shutdown.connect(exiting, weak=False)


def _fail(
    runtime: Runtime,
    work: uuid.UUID,
    attempt: int | None,
    error: NodeError | BaseException,
    *,
    may_retry: bool = True,
) -> None:
    if run_id := reports.record_failure(runtime, work, attempt, error, may_retry=may_retry):
        messages.wake_coordinator(runtime, run_id)


class _Step(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)
    runtime: Runtime
    scheduled: Mapping[str, tuple[Schedule, str]]

    def __init__(self, worker: Any, **options: Any) -> None:
        """This runs before the pool forks."""
        super().__init__(worker, **options)
        runtime, self.worker = self.runtime, worker
        os.environ[WORKER_ID] = str(uuid.uuid4())
        if worker.pool_start_method == "spawn" or billiard.get_start_method() != "fork":
            os.environ[_SETTINGS] = runtime.settings.model_dump_json()
        _prepare_process(runtime)
        for task in runtime.app.tasks.values():
            if task.name.startswith("pgdurable.") and (worker.time_limit or worker.soft_time_limit):
                task.time_limit = task.soft_time_limit = _NO_TIME_LIMIT
        self.broker = census.broker_of(runtime.app)
        # A solo worker reads no control command while it runs a task.
        self.answers = census.has_remote_control(runtime.app) and worker.pool_cls is not solo.TaskPool
        self.keeper = Keeper(runtime, worker.hostname, self.profile)
        self.services = [
            Relay(runtime, self.profile, self.slots),
            Scheduler(runtime, self.scheduled),
            Retention(runtime),
            census.Census(runtime, worker.hostname, self.profile),
        ]

    def start(self, worker: Any) -> None:
        if not self.runtime.has_chords:
            logger.warning(
                "pgdurable sends nodes as chords, which this app's result backend does not support, so it will send "
                "a coordinator after every node instead. Set result_backend, for example to redis://localhost"
            )
        signals.task_failure.connect(self.timed_out)
        signals.task_revoked.connect(self.revoked)
        signals.task_unknown.connect(self.unknown)
        # Not with the other steps: the lease must last until the pool has finished its tasks.
        signals.worker_shutdown.connect(self.shut_down)
        for service in (self.keeper, *self.services):
            service.start()

    def close(self, worker: Any) -> None:
        """From here on it reads no control command, though its tasks may run for long."""
        self.answers = False

    def stop(self, worker: Any) -> None:
        for service in self.services:
            service.stop()

    def terminate(self, worker: Any) -> None:
        self.stop(worker)

    def shut_down(self, **_: object) -> None:
        self.runtime.wait_for_outcomes()
        self.keeper.stop()

    def slots(self) -> int:
        """The most that it may have: a pool can autoscale, or be told to grow."""
        worker = self.worker
        return int(max(worker.concurrency, worker.max_concurrency or 0, worker.pool.num_processes))

    def profile(self) -> Profile:
        worker = self.worker
        consumer = getattr(worker, "consumer", None)
        task_consumer, events = (
            getattr(consumer, "task_consumer", None),
            getattr(consumer, "event_dispatcher", None),
        )
        return Profile(
            queues=frozenset(
                [queue.name for queue in task_consumer.queues]
                if task_consumer
                else worker.app.amqp.queues.consume_from
            ),
            rate_limited=frozenset(name for name, task in list(worker.app.tasks.items()) if task.rate_limit),
            has_time_limit=bool(worker.time_limit or worker.soft_time_limit),
            sends_events=not events.groups or "task" in events.groups if events else bool(worker.task_events),
            slots=self.slots(),
            broker=self.broker,
            engine_queue=self.runtime.queue,
            answers=self.answers,
        )

    def timed_out(self, task_id: str, exception: BaseException, **_: object) -> None:
        if isinstance(exception, TimeLimitExceeded):
            with contextlib.suppress(ValueError):  # A node's task id is always a UUID.
                work = uuid.UUID(task_id)
                self.keeper.reports.append(lambda: _fail(self.runtime, work, None, exception))

    def revoked(self, request: Any, expired: bool, terminated: bool, **_: object) -> None:
        # Not retried: the task's id stays revoked.
        error = NodeError(
            "TaskRevokedError", "the task expired before it began" if expired else "the task was revoked"
        )
        self._report(
            request,
            lambda ticket: _fail(
                self.runtime, ticket.id, None if terminated else ticket.attempt, error, may_retry=False
            ),
        )

    def unknown(self, message: Any, name: str, id: str, **_: object) -> None:
        patience = self.runtime.settings.unknown_task_timeout
        self._report(
            Context({**(message.headers or {}), "task": name, "id": id}),
            lambda ticket: self.runtime.database.call("_record_unknown", ticket.id, ticket.attempt, patience),
        )

    def _report(self, request: Any, record: Callable[[Ticket], object]) -> None:
        """Have the keeper record what became of a message, if that was a node's."""

        def report() -> None:
            with contextlib.suppress(Obsolete):
                if ticket := recognise(self.runtime, request.task, request):
                    record(ticket)

        if Ticket.of(request) or is_work_id(request.id, request.task):
            self.keeper.reports.append(report)
