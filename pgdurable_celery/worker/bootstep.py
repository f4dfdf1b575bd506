"""Joining a Celery worker: the guard goes around its tasks, and the services into its main process."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
import uuid
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.app.task import Context
from celery.concurrency import prefork, solo, thread
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.utils.functional import maybe_list

from pgdurable_celery import internals
from pgdurable_celery.adoption import intercepting
from pgdurable_celery.adoption.calls import Adoption
from pgdurable_celery.engine.calls import is_adopted
from pgdurable_celery.errors import ConfigurationError
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.settings import Settings
from pgdurable_celery.store import migrations
from pgdurable_celery.store.database.connections import Database
from pgdurable_celery.store.database.gateway import Gateway
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.coordination import StoredRun
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.worker import tasks
from pgdurable_celery.worker.declared import Declared
from pgdurable_celery.worker.imitation.board import Overseer
from pgdurable_celery.worker.names import COORDINATOR, MARKER
from pgdurable_celery.worker.runtime import WORKER_ID, Runtime, supports_chords
from pgdurable_celery.worker.services import census, service
from pgdurable_celery.worker.services.leases import Heartbeat
from pgdurable_celery.worker.services.owed import Teller
from pgdurable_celery.worker.services.referee import Referee
from pgdurable_celery.worker.services.relay import Relay
from pgdurable_celery.worker.services.retention import Eraser, Retention, Unserved
from pgdurable_celery.worker.services.schedules import Scheduler
from pgdurable_celery.worker.slot import guard, logs, refusals, reports, routes
from pgdurable_celery.worker.slot.adopted import Delivery
from pgdurable_celery.worker.slot.verdicts import Revoked
from pgdurable_celery.worker.slot.watchdog import INTERVAL
from pgdurable_celery.worker.tickets import HEADER, Obsolete, Ticket, is_work_id, recognise, work_id_of

logger = logging.getLogger(__name__)

#: Celery has no way to say "no limit" for one task when the app or the worker has one.
_NO_TIME_LIMIT = 7 * 86_400
_SETTINGS = "_PGDURABLE_SETTINGS"


def install(runtime: Runtime, declared: Declared) -> None:
    """Add the engine to a Celery app. Nothing here connects or starts until a worker does."""
    tasks.register(runtime)
    step = type("PgDurable", (_Step,), {"runtime": runtime, "declared": declared})
    app: Any = runtime.app
    app.steps["worker"].add(step)


@signals.worker_process_init.connect
def _prepare_spawned_child(sender: str | None, **_: object) -> None:
    """A child that is not forked has a copy of the app, and has imported only the modules of its tasks."""
    if not (internals.was_spawned() and _SETTINGS in os.environ):
        return
    app: Any = internals.the_current_app()
    settings = Settings.model_validate_json(os.environ[_SETTINGS])
    runtime = Runtime(
        app, settings, functools.cache(lambda: Database(settings.database_url or "", settings.idle_limit))
    )
    for name in [name for name in app.tasks if name.startswith("pgdurable.")]:
        del app.tasks[name]
    tasks.register(runtime, lazy=False)
    intercepting.install(
        app, Adoption(Gateway(lambda: runtime.database, None, settings.namespace, app), settings.adopt)
    )
    _prepare_process(runtime)
    runtime.child_limits = internals.ChildLimits()
    internals.rebuild_tracers(app, sender)


def _prepare_process(runtime: Runtime) -> None:
    logs.install()
    for task in runtime.app.tasks.values():
        guard.install(runtime, task)
    # A node's success is not stored, so the error of an earlier attempt would stay for ever.
    internals.ignore_errors_as_asked(
        lambda request: bool((ticket := Ticket.of(request)) and not ticket.is_adopted)
    )

    def failed_before_guard(sender: Any, exception: BaseException, **_: object) -> None:
        """Record a failure that came before the guard ran, such as one in the task's `before_start`."""
        request = sender.request
        is_ours = sender.app is runtime.app and not isinstance(exception, WorkerLostError)
        if not is_ours or guard.attempt_of(request):
            return
        with contextlib.suppress(Obsolete):
            ended = refusals.unless_refused(exception)
            if attempt := guard.claimed_for(request):
                attempt.end(ended)
            elif ticket := recognise(runtime, sender.name, request):
                reports.record(runtime, ticket.id, ticket.attempt, ended)

    def exiting(**_: object) -> None:
        if not internals.is_being_terminated():
            runtime.wait_for_outcomes()

    signals.task_failure.connect(failed_before_guard, weak=False)
    signals.worker_process_shutdown.connect(exiting, weak=False)


class _Loop(internals.Request):
    overseer: Overseer

    def info(self, safe: bool = False) -> Any:
        """`inspect active` shows the node that it is running."""
        node = self.overseer.request_in(self.id)
        return node.info(safe) if node else super().info(safe)


class _Step(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)
    runtime: Runtime
    declared: Declared

    def __init__(self, worker: Any, **options: Any) -> None:
        """This runs before the pool forks."""
        super().__init__(worker, **options)
        internals.check()
        runtime, self.worker = self.runtime, worker
        if worker.pool_cls.__module__ == "celery.concurrency.eventlet":
            raise ConfigurationError(
                "pgdurable cannot run on the eventlet pool, where each wait for PostgreSQL would stop the whole worker: "
                "use --pool=gevent or --pool=threads"
            )
        self.declared.to_publish()  # A function that waited for the rest of its module is compiled now.
        os.environ[WORKER_ID] = str(uuid.uuid4())
        self.is_prefork = issubclass(worker.pool_cls, prefork.TaskPool)
        self.has_board = self.is_prefork and internals.forks_children(worker)
        if self.is_prefork and worker.max_tasks_per_child:
            internals.check_child_limits()
        if self.has_board or not self.is_prefork:
            runtime.backlog.open(worker)
        if self.has_board:
            runtime.board.open()
            signals.worker_process_init.connect(self.forked)
        elif self.is_prefork:
            os.environ[_SETTINGS] = runtime.settings.model_dump_json()
        runtime.app.tasks[MARKER].Strategy = self.marker_strategy  # type: ignore[assignment]
        self.overseer = Overseer(runtime.board, worker, self.reached_time_limit)
        runtime.app.tasks[COORDINATOR].Request = type("Loop", (_Loop,), {"overseer": self.overseer})  # type: ignore[assignment]
        _prepare_process(runtime)
        for task in runtime.app.tasks.values():
            if task.name.startswith("pgdurable.") and (worker.time_limit or worker.soft_time_limit):
                task.time_limit = task.soft_time_limit = _NO_TIME_LIMIT
        self.broker = census.broker_of(runtime.app)
        # A solo worker reads no control command while it runs a task.
        self.answers = census.has_remote_control(runtime.app) and worker.pool_cls is not solo.TaskPool
        self.takes_tasks = self.is_closing = False
        self.heartbeat = Heartbeat(runtime, worker, self.profile, self.declared)
        referee = Referee(runtime, self.is_full)
        self.relay = Relay(
            runtime,
            worker,
            lambda: self.heartbeat.published if self.takes_tasks else None,
            referee.has_news.set,
        )
        roll = census.Census(runtime, worker.hostname, self.profile)
        self.threads: list[list[service.Service]] = [
            [self.relay],
            [referee],
            [Scheduler(runtime)],
            [roll, Unserved(runtime), Retention(runtime), Eraser(runtime)],
            [Teller(runtime, worker)],
        ]

    def start(self, worker: Any) -> None:
        if not supports_chords(self.runtime.app):
            logger.warning(
                "pgdurable sends nodes as chords, which this app's result backend does not support, so it will "
                "advance a run without one. Set result_backend, for example to redis://localhost"
            )
        internals.on_hard_limit(self.timed_out)
        signals.task_revoked.connect(self.revoked)
        # The slot that takes an adopted task next decides what its death means.
        internals.ignore_lost_children(lambda request: "is_adopted" in request.request_dict.get(HEADER, ()))
        internals.on_revoke(self.heard_revoke)
        signals.task_unknown.connect(self.unknown)
        # This stops later than the other steps, since the lease must last until the pool has finished its tasks.
        signals.worker_shutdown.connect(self.shut_down)
        internals.on_ready(worker.consumer, self.ready)
        internals.on_reserved(worker.consumer, self.runtime.backlog.update)
        worker.timer.call_repeatedly(INTERVAL, self.runtime.backlog.update)
        service.start(self.heartbeat)
        for services in self.threads:
            service.start(*services)
        if self.has_board:
            worker.timer.call_repeatedly(INTERVAL, self.overseer.keep_time_limits)

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        hub.add_reader(self.relay.doorbell, self.relay.deliver_loops)

    def forked(self, **_: object) -> None:
        self.runtime.child_limits = internals.ChildLimits()

    def ready(self) -> None:
        self.takes_tasks = True

    def close(self, worker: Any) -> None:
        """A warm shutdown has begun. The worker reads no more control commands, though its tasks may run on."""
        self.answers, self.takes_tasks, self.is_closing = False, False, True
        self.runtime.backlog.close()

    def stop(self, worker: Any) -> None:
        for services in self.threads:
            services[0].stop()

    def terminate(self, worker: Any) -> None:
        self.stop(worker)

    def shut_down(self, **_: object) -> None:
        self.runtime.wait_for_outcomes()
        self.heartbeat.stop()

    def slots(self) -> int:
        """The most slots that the worker may have, since a pool can autoscale or be told to grow."""
        worker = self.worker
        return int(max(worker.concurrency, worker.max_concurrency or 0, worker.pool.num_processes))

    def is_full(self) -> bool:
        return internals.reserved_count() >= (self.worker.pool.num_processes or 1)

    def profile(self) -> Profile:
        worker = self.worker
        consumer = getattr(worker, "consumer", None)
        reader, events = getattr(consumer, "task_consumer", None), getattr(consumer, "event_dispatcher", None)
        queues = [queue.name for queue in reader.queues] if reader else worker.app.amqp.queues.consume_from
        return Profile(
            queues=tuple(queues),
            rate_limited=frozenset(name for name, task in list(worker.app.tasks.items()) if task.rate_limit),
            time_limits=(worker.soft_time_limit or 0, worker.time_limit or 0),
            times_slots=self.has_board or worker.pool_cls in {solo.TaskPool, thread.TaskPool},
            sends_events=not events.groups or "task" in events.groups if events else bool(worker.task_events),
            slots=self.slots(),
            broker=self.broker,
            engine_queue=self.runtime.queue,
            answers=self.answers,
            is_closing=self.is_closing,
        )

    def marker_strategy(self, task: Any, *_: object, **__: object) -> Callable[..., None]:
        def received(message: Any, body: Any, ack: Any, *_: object) -> None:
            kwargs = body["kwargs"] if body else message.decode()[1]
            self.heartbeat.reports.append(functools.partial(task.run, **kwargs))
            ack(logger, self.worker.consumer.connection_errors)

        return received

    def reached_time_limit(self, request: Any, seconds: float) -> None:
        def report() -> None:
            worker, work = self.worker, work_id_of(request)
            if work and (attempt := reports.record(self.runtime, work, None, TimeLimitExceeded(seconds))):
                attempt.fill_in(StoredRun(attempt.call.run))
                if is_adopted(attempt.call):
                    args, kwargs = operator.itemgetter("args", "kwargs")(Delivery(attempt).request)
                else:
                    args, kwargs = operator.attrgetter("args", "kwargs")(
                        routes.route_of(self.runtime, attempt.call)
                    )
                whole = request.request_dict | {"args": args, "kwargs": kwargs}
                killed = internals.request_of(
                    worker.app, whole, worker.hostname, worker.consumer.event_dispatcher
                )
                killed.on_timeout(False, seconds)  # The log line, the hooks, the signal and the event.

        self.heartbeat.reports.append(report)

    def timed_out(self, request: Any, seconds: float) -> None:
        if work := work_id_of(request):
            error = TimeLimitExceeded(seconds)
            self.heartbeat.reports.append(functools.partial(reports.record, self.runtime, work, None, error))

    def heard_revoke(self, task_ids: Any) -> None:
        """Its sender may not have had this package, as Flower often does not."""
        runtime = self.runtime
        self.overseer.look()  # So that it finds a node that has only just begun.
        if task_ids and runtime.schema_version == migrations.LATEST:
            ids = [storable_text(str(each))[:1000] for each in maybe_list(task_ids) or ()]
            self.heartbeat.reports.append(
                functools.partial(runtime.database.call, functions.revoke(ids, runtime.settings.namespace))
            )

    def revoked(self, request: Any, expired: bool, terminated: bool, **_: object) -> None:
        cause = "the task expired before it began" if expired else "the task was revoked"
        error = Revoked(cause)

        def record(ticket: Ticket) -> None:
            reports.record(self.runtime, ticket.id, None if terminated else ticket.attempt, error)

        self._report(request, record)

    def unknown(self, message: Any, name: str, id: str, **_: object) -> None:
        patience = self.runtime.settings.unknown_task_timeout

        def record(ticket: Ticket) -> None:
            call = functions.record_unknown(ticket.id, ticket.attempt, patience)
            self.runtime.database.call(call, notify=True)

        self._report(Context({**(message.headers or {}), "task": name, "id": id}), record)

    def _report(self, request: Any, record: Callable[[Ticket], object]) -> None:
        """Have the heartbeat record what became of a message, if that was a node's."""

        def report() -> None:
            with contextlib.suppress(Obsolete):
                if ticket := recognise(self.runtime, request.task, request):
                    record(ticket)

        if Ticket.of(request) or is_work_id(request.id, request.task):
            self.heartbeat.reports.append(report)
