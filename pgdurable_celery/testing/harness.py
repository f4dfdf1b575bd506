"""The real engine and schema, driven by a test instead of by workers."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, cast
from unittest.mock import Mock

import celery

from pgdurable_celery.durable import Durable, Workflow
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.runs import LIVE, Run
from pgdurable_celery.store import migrations
from pgdurable_celery.store.connections import Database
from pgdurable_celery.store.coordination import Due, DueRow, Remedy, StoredRun
from pgdurable_celery.testing import steps
from pgdurable_celery.testing.transaction import Transaction
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.tickets import Ticket

MAX_TURNS = 20_000

# Runs from before the test are left alone: their tasks would really run.
_NEXT = """
SELECT d.instance_id, extract(epoch FROM d.due_at - clock_timestamp())::float8,
       d.kind = 'work' AND d.retries > 0 OR d.attempt > 1
FROM df._due d JOIN df._runs r ON r.id = d.instance_id
WHERE d.due_at IS NOT NULL AND r.started_by >= pg_current_xact_id() AND r.namespace = df._namespace()
ORDER BY d.due_at LIMIT 1
"""


class _Runtime(Runtime):
    worker_id = uuid.UUID(int=0)


class Harness:
    """Nothing moves until `drain`, `skip` or `finish` is called. Make one with `Harness.around`."""

    def __init__(self, durable: Durable, transaction: Transaction) -> None:
        self._durable = durable
        self._transaction = transaction
        self._runtime = _Runtime(durable.app, durable.settings, lambda: cast(Database, transaction))
        self._stubs: dict[str, Mock] = {}
        self._skipped = 0.0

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
            held.callback(setattr, gateway, "default", gateway.default)
            gateway.default = connection
            yield cls(durable, transaction)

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
        until = self._skipped + (duration.total_seconds() if isinstance(duration, timedelta) else duration)
        self._go(lambda wait, is_backoff: is_backoff or self._skipped + wait <= until)
        self._pass(max(until - self._skipped, 0))

    def finish(self, run: Run) -> Any:
        """Skip as much time as the run needs, and return its result."""
        self._go(lambda *_: run.status() in LIVE)
        return run.result()

    def _go(self, may_skip: Callable[[float, bool], bool]) -> None:
        for _ in range(MAX_TURNS):
            run_id, wait, is_backoff = next(iter(self._transaction.fetch(_NEXT)), (None, 0, False))
            if run_id is None or (wait > 0 and not may_skip(wait, is_backoff)):
                return
            self._pass(max(wait, 0))
            self._turn(StoredRun(run_id))
        raise DurableError(f"still not at rest after {MAX_TURNS} steps: does a loop have no end?")

    def _pass(self, seconds: float) -> None:
        """The engine's clock runs ahead of the database's by all that was skipped."""
        if seconds:
            self._skipped += seconds
            self._transaction.fetch(
                "UPDATE df._due SET due_at = due_at - shift, deadline = deadline - shift "
                "FROM make_interval(secs => %s) shift, df._runs r "
                "WHERE r.id = instance_id AND r.started_by >= pg_current_xact_id()",
                seconds,
            )

    def _turn(self, run: StoredRun) -> None:
        """Advance the run or, if there is nothing to advance on, do one piece of its work."""
        if not (locked := run.lock(self._transaction, **self._runtime.reach)) or not locked.due:
            return
        now, locked.now = locked.now, locked.now + self._skipped
        changes, consumed = run.advance(locked, Remedy.VET)
        if not consumed:
            self._perform(run, locked.due[0])
            return
        rows = [DueRow.of(command, uuid.uuid4()) for command in changes.commands]
        for order, row in enumerate(rows):
            ready = now - 1e-6 * (len(rows) - order) if row.kind == "work" else None
            row.due_at = row.ready_at = row.due_at - self._skipped if row.due_at else ready
            row.deadline = row.deadline and row.deadline - self._skipped
        run.save(changes, consumed, rows)

    def _perform(self, run: StoredRun, due: Due) -> None:
        call = due.call
        ticket = Ticket.for_call(due.id, call, due.attempt, self._runtime.queue)
        attempt = Attempt.claim(self._runtime, ticket, due.retries)
        if isinstance(attempt, Attempt):
            names = [*_names(run.plan[int(call.node, 16)]), call.name if isinstance(call, TaskCall) else None]
            stub = next((self._stubs[name] for name in names if name in self._stubs), None)
            steps.perform(attempt, self._transaction, stub)


def _names(place: Place) -> Iterator[str | None]:
    """A node's name is on its handler's wrapper, if it has one."""
    yield place.name
    if place.parent and place.slot == "left" and place.parent.kind in {"CATCH", "TIMEOUT", "COMPENSATE"}:
        yield from _names(place.parent)
