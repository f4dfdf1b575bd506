"""The real engine and schema, driven by a test instead of by workers."""

from __future__ import annotations

import contextlib
import difflib
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, cast
from unittest.mock import Mock

import celery
from msgspec.structs import replace

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.runs import Run
from pgdurable_celery.client.starts import Workflow
from pgdurable_celery.engine.calls import AnyCall, TaskCall
from pgdurable_celery.engine.state import Changes
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.graph.plan import WRAPPERS, Place, Plan
from pgdurable_celery.store import migrations
from pgdurable_celery.store.clients import streams
from pgdurable_celery.store.clients.queries import LIVE, Query
from pgdurable_celery.store.clients.streams import Page, Wanted
from pgdurable_celery.store.clients.watching import Watcher
from pgdurable_celery.store.database.connections import Database
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.advancing import AdvanceTransaction, Filing
from pgdurable_celery.store.workers.coordination import StoredRun
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.store.workers.work import Slot, Taken
from pgdurable_celery.testing import steps
from pgdurable_celery.testing.transaction import Transaction
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.slot import routes
from pgdurable_celery.worker.slot.attempts import Attempt

MAX_ROUNDS = 40_000

# What the test's transaction has written, and waits for its time.
# Runs from before the test are left alone: their tasks would really run.
_WAITING = """
FROM df._due d WHERE written_by = pg_current_xact_id() AND namespace = df._namespace() AND due_at IS NOT NULL
  AND (deadline < clock_timestamp()) IS NOT TRUE AND CASE WHEN kind = 'errand' THEN NOT df._is_too_early(d) ELSE true END
"""
# A relay would do this at each row's due_at. A test need not wait for those that are only put off for a moment.
# The test serves every queue, and a start has one if workers have run its graph before.
_WAKE = f"""
UPDATE df._due SET state = 'ready', due_at = NULL, queue = ''
WHERE id IN (SELECT id {_WAITING} AND ready_at <= clock_timestamp())
   OR written_by = pg_current_xact_id() AND state = 'ready' AND queue <> ''
RETURNING 1
"""
_NEXT = f"""
SELECT extract(epoch FROM ready_at - clock_timestamp())::float8, retries > 0 OR attempt > 1 {_WAITING} ORDER BY ready_at LIMIT 1
"""
_SHIFT = """
WITH shift AS (SELECT seconds, make_interval(secs => seconds) AS span FROM CAST(%s AS float8) seconds),
runs AS (
    UPDATE df._runs SET not_before = not_before - span FROM shift WHERE started_by >= pg_current_xact_id() RETURNING id
), debounces AS (
    UPDATE df._debounces SET latest = latest - span FROM shift WHERE instance_id IN (TABLE runs)
), buckets AS (
    UPDATE df._buckets
    SET permit_times = ARRAY(SELECT at - seconds FROM unnest(permit_times) at), paused_until = paused_until - seconds,
        look_at = look_at - seconds
    FROM shift WHERE id IN (
        SELECT (classid::bigint << 32) + objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
)
UPDATE df._due SET ready_at = ready_at - span, deadline = deadline - span FROM shift
WHERE instance_id IN (TABLE runs) OR kind = 'errand' AND written_by >= pg_current_xact_id()
"""


class _Runtime(Runtime):
    worker_id, has_threads = uuid.uuid4(), False
    #: The seconds that the test has skipped.
    skipped = 0.0

    def now(self) -> float:
        return super().now() + self.skipped

    def new_slot(self, *, takes: bool = False) -> Slot:
        return replace(super().new_slot(), is_in_test=True)

    def is_served(self, task: str, queue: str) -> bool:
        return True

    def profile(self) -> Profile:
        return Profile()

    def file(self, call: AnyCall) -> Filing:
        """The test is the one slot of every queue."""
        return routes.file(self, call)._replace(queue="", is_in_order=True)


class _WatchedRun(StoredRun):
    """It notes the graphs that it has run."""

    def __init__(self, run_id: str, plans: set[Plan]) -> None:
        super().__init__(run_id)
        self._plans = plans

    def committed(self, changes: Changes) -> None:
        self._plans |= {each.plan for each in (self._known, *changes.returned) if each}
        super().committed(changes)


class _Watcher(Watcher):
    """Whoever waits for an event or an answer drains, since nothing else would move."""

    def __init__(self, ask: Callable[[Query[Any]], Any], harness: Harness) -> None:
        super().__init__(ask)
        self._harness = harness

    def next_page(self, wanted: Wanted, *, is_patient: bool) -> Future[Page | None]:
        self._harness.drain()
        (page,) = self._ask(streams.read([wanted]))
        if page and not page.is_news_after(wanted.after):
            raise DurableError(
                f"run {wanted.run} waits for a signal or for time to pass, with nothing more to say; "
                "for its events so far, use stream(follow=False)"
            )
        future = Future[Page | None]()
        future.set_result(page)
        return future


class Harness:
    """Nothing moves until `drain`, `skip`, `finish`, or a run's `ask` or `stream`. Make one with `Harness.around`."""

    def __init__(self, durable: Durable, transaction: Transaction) -> None:
        self._durable = durable
        self._transaction = transaction
        self._runtime = _Runtime(durable.app, durable.settings, lambda: cast(Database, transaction))
        self._stubs: dict[str, Mock] = {}
        #: The graphs that have been run, and those that tasks have returned.
        self._plans: set[Plan] = set()
        self._published = 0
        self._publish()

    @classmethod
    @contextlib.contextmanager
    def around(cls, durable: Durable, connection: object = None) -> Iterator[Harness]:
        """Work in a transaction of `connection`, else of `durable`'s default, else in one of its own.

        Meanwhile that is `durable`'s default connection. All that was done in it is rolled back.
        """
        gateway = durable._gateway
        with contextlib.ExitStack() as held:
            connection = gateway.choose(connection) or held.enter_context(durable._database.open())
            transaction = held.enter_context(Transaction.rolled_back(connection))
            migrations.apply(transaction.first_value)
            transaction.fetch(
                "SELECT set_config('pg_durable.namespace', %s, true)", durable.settings.namespace
            )
            held.callback(
                vars(gateway).update, default=gateway.default, own=gateway.own, watcher=gateway.watcher
            )
            gateway.default = gateway.own = connection
            gateway.watcher = _Watcher(gateway.ask, harness := cls(durable, transaction))
            yield harness
            harness._warn_of_stray_stubs()

    def stub(
        self, step: celery.Task[Any, Any] | str, result: object = None, *, side_effect: object = None
    ) -> Mock:
        """Have a `Mock` stand in for a task, or for the SQL, HTTP or task node with this name."""
        name = step if isinstance(step, str) else step.name
        self._stubs[name] = Mock(name=name, return_value=result, side_effect=side_effect)
        return self._stubs[name]

    def run(self, graph: Workflow | NodeLike, input: object = None, **options: Any) -> Run:
        """Start a run, and drain."""
        run = self._durable.start(graph, input, **options)
        self.drain()
        return run

    def signal(self, run: Run, name: str, data: object = None) -> None:
        """Send a signal, and drain."""
        run.signal(name, data)
        self.drain()

    def drain(self) -> None:
        """Advance every run until it ends or waits. The backoff before a retry is skipped."""
        self._go(lambda _, is_backoff: is_backoff)

    def skip(self, duration: float | timedelta) -> None:
        """Let time pass, for the engine's timers only, running each in its turn."""
        until = self._runtime.skipped + (
            duration.total_seconds() if isinstance(duration, timedelta) else duration
        )
        self._go(lambda wait, is_backoff: is_backoff or self._runtime.skipped + wait <= until)
        self._pass(max(until - self._runtime.skipped, 0))

    def finish(self, run: Run) -> Any:
        """Skip as much time as the run needs, and return its result."""
        self._go(lambda *_: run.status() in LIVE)
        return run.result()

    def _warn_of_stray_stubs(self) -> None:
        """A misspelt stub lets the real step run. Only at the end are all the graphs known."""
        if not (unused := [name for name, stub in self._stubs.items() if not stub.called]):
            return
        plans = [*self._plans, *(Plan(each.envelope) for each in self._durable.workflows.values())]
        known = {*self._durable.app.tasks}.union(
            *(plan.names for plan in plans),
            (place.settings(configs.Task).task for plan in plans for place in plan.by_kind.get("TASK", ())),
        )
        for name in sorted({*unused} - known):
            close = "".join(
                f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, known, n=1)
            )
            warnings.warn(
                f"the stub {name!r} is for no task or named step that this test knows{close}", stacklevel=2
            )

    def _go(self, may_skip: Callable[[float, bool], bool]) -> None:
        self._publish()
        for _ in range(MAX_ROUNDS):
            self._transaction.fetch(_WAKE)
            slot = self._runtime.new_slot()
            if taken := self._transaction.call(functions.take(slot)):
                self._act(taken, slot)
            elif not (found := self._transaction.fetch(_NEXT)) or (
                found[0][0] > 0 and not may_skip(*found[0])
            ):
                return
            else:
                self._pass(max(found[0][0], 0))
        raise DurableError(f"still not at rest after {MAX_ROUNDS} rounds: does a loop have no end?")

    def _publish(self) -> None:
        """As a worker that has just started does."""
        if (declared := self._durable._declared).count != self._published:
            self._published, ours = declared.count, self._durable.settings.namespace
            worker, call = _Runtime.worker_id, self._transaction.call
            call(functions.beat(worker, "harness", tasks=[], profile=Profile(), lease=3600, namespace=ours))
            call(functions.publish(worker, declared.to_publish(), declared.hooks))

    def _pass(self, seconds: float) -> None:
        """The engine's clock runs ahead of the database's by all that was skipped."""
        if seconds:
            self._runtime.skipped += seconds
            self._transaction.fetch(_SHIFT, seconds)

    def _act(self, taken: Taken, slot: Slot) -> None:
        runtime = self._runtime
        runtime.turns = taken.turns or runtime.turns
        if taken.work:
            self._perform(Attempt(runtime, taken.work, slot))
        elif taken.run:
            run = _WatchedRun(taken.run, self._plans)
            AdvanceTransaction(
                runtime.database, run, slot, runtime.file, runtime.workflows, skipped=runtime.skipped
            ).make()

    def _perform(self, attempt: Attempt) -> None:
        run = StoredRun(attempt.call.run)
        run.take_up(self._transaction)
        attempt.fill_in(run)
        call = attempt.call
        names = [*_names(run.place(int(call.node, 16))), call.name if isinstance(call, TaskCall) else None]
        stub = next((self._stubs[name] for name in names if name in self._stubs), None)
        steps.perform(attempt, self._transaction, stub)


def _names(place: Place) -> Iterator[str | None]:
    """A node's name is on its handler's wrapper, if it has one."""
    yield place.name
    if place.parent and place.slot == "left" and place.parent.kind in WRAPPERS:
        yield from _names(place.parent)
