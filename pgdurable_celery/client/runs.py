"""A handle on one run."""

from __future__ import annotations

import time
import warnings
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any, Generic, Self

from msgspec.structs import replace
from typing_extensions import TypeVar

from pgdurable_celery import context
from pgdurable_celery.client import resuming, streams, upgrades
from pgdurable_celery.client.calls import Awaited, Blocking, Client, call, run_to_end
from pgdurable_celery.client.streams import StreamEvent
from pgdurable_celery.client.upgrades import UpgradeReport
from pgdurable_celery.errors import (
    BadValue,
    DurableError,
    NodeError,
    NonRetryable,
    Refused,
    RunFailed,
    RunNotFound,
    WaitTimeout,
)
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.envelope import Named
from pgdurable_celery.graph.flow import text_of
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.graph.schemas import Model
from pgdurable_celery.graph.sizes import MAX_SIGNAL
from pgdurable_celery.graph.streams import DEFAULT
from pgdurable_celery.graph.values import NULL, Input, Value
from pgdurable_celery.reporting import explain, inference
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.reporting.reports import AttemptReport, LoopReport, MapReport
from pgdurable_celery.store.clients import filters, moves, queries
from pgdurable_celery.store.clients import streams as stream_queries
from pgdurable_celery.store.clients.operations import Wait
from pgdurable_celery.store.clients.queries import LIVE, Query, RunEnd, Status
from pgdurable_celery.store.database.gateway import OWN, Gateway
from pgdurable_celery.store.workers import tasks
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT

NOT_GIVEN: Any = object()

Timeout = float | timedelta | None
Out = TypeVar("Out", default=Any, covariant=True)  # noqa: PLC0105 - users read this name
T = TypeVar("T")


def as_key(given: object, what: str) -> str | None:
    """A number or a UUID will do for a key."""
    return None if given is None else str(Value.from_python(str(given), what).data)


def as_match(given: object) -> str | None:
    return None if given is None else text_of(Value.from_python(given, "match"))


def _seconds(timeout: Timeout) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


class BaseRun(Client, Generic[Out]):
    """`connection=`, wherever it is taken, makes the call part of that connection's transaction."""

    def __init__(
        self,
        gateway: Gateway,
        run_id: str,
        *,
        created: bool = False,
        signalled: bool = False,
        known: queries.RunState | None = None,
        model: Model | None = None,
    ) -> None:
        self._gateway, self._model = gateway, model
        #: Eight hex digits.
        self.id = run_id
        #: Whether the call that returned this started the run, as opposed to finding its key.
        self.created = created
        #: Whether the start that returned this has sent its `signal`.
        self.signalled = signalled
        #: What `get()`, `list()` or `refresh()` last read of it.
        self.info = known

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseRun) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @call
    async def status(self, *, connection: object = None) -> Status:
        return await self._read(queries.status(self.id), connection)

    @call
    async def wait(self, timeout: Timeout = None) -> Status:
        """Wait for the run to end, and return its status. Raises `WaitTimeout`."""
        return (await self._wait(timeout)).status

    @call
    async def result(self, timeout: Timeout = None) -> Out:
        """Wait for the run's result. Raises `RunFailed` if it failed or was cancelled."""
        end = await self._wait(timeout)
        if end.status != "completed":
            raise RunFailed(self.id, end.status, end.error or NodeError("Cancelled", end.cancel_reason or ""))
        stored = end.result or NULL
        result: Out = self._model.read(stored) if self._model else self._to_python(stored)
        return result

    @call
    async def value(self, name: str, default: object = NOT_GIVEN, *, connection: object = None) -> Any:
        """What a step has last bound to `name`, though the run may go on. Raises `BadValue` if none has, without a default."""
        (found,) = await self._read(queries.value(self.id, name), connection)
        if found is None and default is NOT_GIVEN:
            raise BadValue(
                f"run {self.id} has no result named {name!r}: no such step has completed outside a map"
            )
        return self._to_python(found) if found else default

    @call
    async def signal(
        self,
        name: str,
        data: object = None,
        *,
        match: object = None,
        key: object = None,
        keep: bool = True,
        connection: object = None,
    ) -> bool:
        """Wake the nodes that wait on `name` with this `match`, or else the next that does.

        False if nothing was sent: the run has ended, the `key` has been used, or `keep` is false and no node waits.
        """
        value = Value.from_python(data, "the signal's data", limit=MAX_SIGNAL)
        signal = queries.signal(self.id, name, value, as_match(match), as_key(key, "the key"), keep)
        return await self._read(signal, connection)

    @call
    async def ask(
        self,
        name: str,
        data: object = None,
        *,
        timeout: Timeout = None,
        match: object = None,
        key: object = None,
    ) -> Any:
        """Send a signal, and return the workflow's reply to it. A repeat with the same `key` gets the same answer.

        The signal commits at once, outside any transaction of the caller's. Raises `AskFailed` or `WaitTimeout`.
        """
        self._refuse_in_node()
        value = Value.from_python(data, "the signal's data", limit=MAX_SIGNAL)
        ask = await self._read(
            stream_queries.ask(self.id, name, value, as_match(match), as_key(key, "the key")), OWN
        )
        return await streams.answer_to(self, ask, _seconds(timeout))

    @call
    async def cancel(
        self, reason: str = "Cancelled by user", *, undo: bool = True, connection: object = None
    ) -> bool:
        """Stop the run and, unless `undo` is false, run its undo steps. False if it has ended."""
        return await self._read(queries.cancel(self.id, reason, undo), connection)

    @call
    async def resume(self, *, result: object = NOT_GIVEN, connection: object = None) -> Self:
        """End a pause, or go on from where a failed run failed. With `result`, that step is not run again."""
        value = None if result is NOT_GIVEN else Value.from_python(result, "the result")
        if value is None:
            await resuming.forget_failures(self, {"ids": [self.id]}, connection)
        if for_parent := await self._read(queries.resume(self.id, value), connection):
            warnings.warn(for_parent, stacklevel=4)
        return self

    @call
    async def pause(self, *, connection: object = None) -> bool:
        """Until `resume()`, no node of it or of its descendants starts. False if it has ended."""
        return await self._read(queries.pause(self.id), connection)

    @call
    async def upgrade(
        self, to: Named | NodeLike | None = None, *, dry_run: bool = False, connection: object = None
    ) -> UpgradeReport:
        """Move a live or failed run to another graph, by default its workflow's current one.

        Raises `Refused`, unless this is a `dry_run`.
        """
        name = (await self._read(filters.state(self.id), connection)).workflow
        target, report = await upgrades.target_of(self, to, connection, name), UpgradeReport()
        await upgrades.upgrade(self, [self.id], target, report, dry_run=dry_run, connection=connection)
        if report.refused and not dry_run:
            raise Refused(f"run {self.id} cannot be upgraded: {min(report.refused)}")
        return report

    @call
    async def fork(
        self,
        from_: str | None = None,
        *,
        input: object = NOT_GIVEN,
        graph: Named | NodeLike | None = None,
        key: object = None,
        connection: object = None,
    ) -> Self:
        """Start a run that keeps what this one had finished before the step `from_`, and does the rest again.

        Without `from_` it goes on from where this one stopped. Raises `Refused`.
        """
        envelope, name = (None, None) if graph is None else await upgrades.target_of(self, graph, connection)
        original = self._found(await upgrades.at_rest(self, self.id, connection))
        original.try_fork(envelope, from_)
        known = (
            graph
            if isinstance(graph, Definition)
            else self._gateway.workflows.get(name or original.workflow or "")
        )
        given, key, settings = None, as_key(key, "the key"), known and known.settings
        starters, announced = context.Captured() if input is NOT_GIVEN else context.capture(self._gateway.app)
        if input is not NOT_GIVEN:
            value = (known or Definition("", "")).accept(input)
            given = replace(
                Input.of(value, starters),
                is_valid=bool(known and known.input_model),
            )
        fork = moves.fork(
            self.id, cut=from_, input=given, graph=envelope, name=name, key=key, settings=settings
        )
        run_id, created = await self._ask(fork, connection)
        if announced:
            await self._ask(tasks.announce(run_id, announced), connection)
        model = self._model if graph is None else None
        return type(self)(self._gateway, run_id, created=created, model=model)

    @call
    async def delete(self, *, cancel: bool = False, connection: object = None) -> bool:
        """Erase an ended run and its descendants. With `cancel`, a live one too.

        False if it has undo steps to run first, after which a worker erases it.
        """
        return await self._read(queries.delete(self.id, cancel), connection)

    @call
    async def refresh(self, *, connection: object = None) -> queries.RunState:
        """Read `info` again, and return it."""
        self.info = await self._read(filters.state(self.id), connection)
        return self.info

    @call
    async def nodes(self) -> list[NodeReport]:
        """Every node as written, in that order, with its stored and its inferred status."""
        root, status, _, _, nodes = await self._read(queries.snapshot(self.id, NodeReport, is_brief=False))
        return inference.infer(nodes, root, has_ended=status not in LIVE)

    @call
    async def explain(self) -> str:
        """The graph drawn as text, with each node's inferred status."""
        snapshot = queries.snapshot(self.id, NodeReport, is_brief=True)
        root, status, label, output, nodes = await self._read(snapshot)
        inferred = inference.infer(nodes, root, has_ended=status not in LIVE)
        return explain.explain(self.id, label, status, output, inferred, root)

    @call
    async def attempts(self, node_id: str | None = None) -> list[AttemptReport]:
        """Attempts in the order they ended. A loop keeps those of its last hundred iterations."""
        attempts = await self._read(queries.rows_of("node_attempts", self.id, AttemptReport))
        return [attempt for attempt in attempts if node_id in {None, attempt.node_id}]

    @call
    async def waits(self) -> list[Wait]:
        """What each running node is waiting for."""
        return await self._read(queries.rows_of("waits", self.id, Wait))

    @call
    async def loop_metrics(self) -> list[LoopReport]:
        """The counts and recent outcomes of each loop that has begun."""
        return await self._read(queries.rows_of("loop_metrics", self.id, LoopReport))

    @call
    async def map_progress(self) -> list[MapReport]:
        """How far each map that has begun has come."""
        return await self._read(queries.rows_of("map_progress", self.id, MapReport))

    async def _read(self, query: Query[T | None], connection: object = None) -> T:
        return self._found(await self._ask(query, connection))

    def _found(self, answer: T | None) -> T:
        if answer is None and self.created:
            raise RunNotFound(
                f"run {self.id} does not exist until the transaction that started it commits: commit first"
            )
        if answer is None:
            raise RunNotFound(
                f"there is no run {self.id}: it belongs to another role, has been deleted, "
                "or the transaction that started it has not committed"
            )
        return answer

    def _to_python(self, value: Value) -> Any:
        app = self._gateway.app
        return value.to_python(exact=bool(app) and app.conf.result_serializer == "pickle")

    async def _wait(self, timeout: Timeout) -> RunEnd:
        began = time.monotonic()
        while (end := await self._read(queries.end(self.id))).status in LIVE:
            interval = self._interval(end, began, timeout)
            self._refuse_in_node()
            await self._sleep(interval)
        return end

    def _refuse_in_node(self) -> None:
        if CURRENT_ATTEMPT.get():
            raise NonRetryable(
                f"a node cannot wait for the run {self.id}: it would keep its slot, and enough of those stop the fleet. "
                "Return child(workflow, input) from the task instead"
            )

    def _cursor(self, name: str, after: int | str | None, follow: bool, timeout: Timeout) -> streams.Cursor:
        if follow:
            self._refuse_in_node()
        return streams.Cursor(self, name, after, follows=follow, timeout=_seconds(timeout))

    def _interval(self, end: RunEnd, began: float, timeout: Timeout) -> float:
        """How long to sleep before asking again."""
        waited = time.monotonic() - began
        limit = _seconds(timeout)
        if end.is_uncommitted and end.status == "pending":
            raise DurableError(
                f"run {self.id} begins when this transaction commits: commit before waiting for it"
            )
        if end.is_uncommitted:  # Only a test's harness can have advanced it.
            raise DurableError(
                f"run {self.id} has not ended: send the signal that it waits for, or skip time"
            )
        if limit is not None and waited >= limit:
            cure = (
                "no worker has taken it up; is one running?"
                if end.status == "pending"
                else f"`pgdurable show {self.id}` says what it waits for"
            )
            raise WaitTimeout(f"run {self.id} is still {end.status} after {limit:g} s: {cure}")
        return min(0.005 + waited / 10, 0.25)


class Run(BaseRun[Out], Blocking):
    """One run."""

    def stream(
        self,
        name: str = DEFAULT,
        *,
        after: int | str | None = None,
        follow: bool = True,
        timeout: Timeout = None,
    ) -> Iterator[StreamEvent]:
        """The events after an offset, until the run ends. Without `follow`, only those that are stored already.

        Raises `WaitTimeout` if no event comes for `timeout`.
        """
        cursor = self._cursor(name, after, follow, timeout)
        while (events := run_to_end(cursor.read())) is not None:
            yield from events


class AsyncRun(BaseRun[Out], Awaited):
    """A `Run` whose methods are awaited."""

    async def stream(
        self,
        name: str = DEFAULT,
        *,
        after: int | str | None = None,
        follow: bool = True,
        timeout: Timeout = None,
    ) -> AsyncIterator[StreamEvent]:
        cursor = self._cursor(name, after, follow, timeout)
        while (events := await cursor.read()) is not None:
            for event in events:
                yield event
