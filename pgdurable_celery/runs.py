"""A handle on one run."""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from msgspec import Struct

from pgdurable_celery.engine.loop_metrics import LoopMetrics
from pgdurable_celery.errors import DurableError, NodeError, RunFailed, RunNotFound, WaitTimeout
from pgdurable_celery.graph.values import Value
from pgdurable_celery.reporting import explain, inference
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store import queries
from pgdurable_celery.store.gateway import Gateway
from pgdurable_celery.store.operations import Wait
from pgdurable_celery.store.queries import Query, RunEnd

LIVE = {"pending", "running"}
NOT_GIVEN: Any = object()

Timeout = float | timedelta | None


class AttemptReport(Struct, frozen=True):
    """One attempt at a node that has ended."""

    node_id: str
    item: tuple[int, ...]
    execution_id: str
    attempt: int
    task_id: UUID
    worker: str | None
    started_at: datetime | None
    ended_at: datetime
    error: NodeError | None
    #: False for SQL that committed, or rolled back, together with this record.
    at_least_once: bool
    #: The start of its statement, arguments or URL, with references filled in.
    input: str | None


class MapReport(Struct, frozen=True):
    """How far a map has come."""

    node_id: str
    item: tuple[int, ...]
    total: int
    started: int
    completed: int
    failed: int


class LoopReport(LoopMetrics, frozen=True, kw_only=True):
    """A loop's `LoopMetrics`, and which loop it is."""

    node_id: str
    item: tuple[int, ...]


class BaseRun:
    def __init__(
        self, gateway: Gateway, run_id: str, *, created: bool = False, known: queries.RunState | None = None
    ) -> None:
        self._gateway = gateway
        #: Eight hex digits.
        self.id = run_id
        #: Whether the call that returned this started the run, as opposed to finding its key.
        self.created = created
        #: From `list()`: its workflow, key, label, status and times as they were then.
        self.info = known

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseRun) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _found(self, answer: Any) -> Any:
        if answer is None and self.created:
            raise RunNotFound(
                f"run {self.id} does not exist until the transaction that started it commits: commit first"
            )
        if answer is None:
            raise RunNotFound(
                f"there is no run {self.id}: it belongs to another role, has been purged, "
                "or the transaction that started it has not committed"
            )
        return answer

    def _pause(self, end: RunEnd, began: float, timeout: Timeout) -> float:
        """How long to sleep before asking again."""
        waited = time.monotonic() - began
        limit = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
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

    def _result_of(self, end: RunEnd) -> Any:
        if end.status == "completed":
            app = self._gateway.app
            return end.result and end.result.to_python(
                exact=bool(app) and app.conf.result_serializer == "pickle"
            )
        raise RunFailed(self.id, end.status, end.error or NodeError("Cancelled", end.cancel_reason or ""))

    def _signal(self, name: str, data: object) -> Query[bool | None]:
        return queries.signal(self.id, name, Value.from_python(data, "the signal's data"))

    def _resume(self, result: object) -> Query[str | None]:
        return queries.resume(
            self.id, None if result is NOT_GIVEN else Value.from_python(result, "the result")
        )


class Run(BaseRun):
    """`connection=`, wherever it is taken, makes the call part of that connection's transaction."""

    def _ask(self, query: Query[Any], connection: object = None) -> Any:
        return self._found(self._gateway.ask(query, connection))

    def status(self, *, connection: object = None) -> str:
        """`pending`, `running`, `completed`, `failed` or `cancelled`."""
        return str(self._ask(queries.status(self.id), connection))

    def wait(self, timeout: Timeout = None) -> str:
        """Wait for the run to end, and return its status. Raises `WaitTimeout`."""
        return self._wait(timeout).status

    def result(self, timeout: Timeout = None) -> Any:
        """Wait for the run's result. Raises `RunFailed` if it failed or was cancelled."""
        return self._result_of(self._wait(timeout))

    def _wait(self, timeout: Timeout) -> RunEnd:
        began = time.monotonic()
        end: RunEnd
        while (end := self._ask(queries.end(self.id))).status in LIVE:
            time.sleep(self._pause(end, began, timeout))
        return end

    def signal(self, name: str, data: object = None, *, connection: object = None) -> bool:
        """Wake the nodes that wait on `name`, or the next that does. False if the run has ended."""
        return bool(self._ask(self._signal(name, data), connection))

    def cancel(
        self, reason: str = "Cancelled by user", *, undo: bool = True, connection: object = None
    ) -> bool:
        """Stop the run and, unless `undo` is false, run its undo steps. False if it has ended."""
        return bool(self._ask(queries.cancel(self.id, reason, undo), connection))

    def resume(self, *, result: object = NOT_GIVEN, connection: object = None) -> Run:
        """Go on from where a failed run failed. With `result`, that step is not run again."""
        self._ask(self._resume(result), connection)
        return self

    def nodes(self) -> list[NodeReport]:
        """Every node as written, in that order, with its stored and its inferred status."""
        return self._snapshot()[-1]

    def explain(self) -> str:
        """The graph drawn as text, with each node's inferred status."""
        root, status, label, output, nodes = self._snapshot(is_brief=True)
        return explain.explain(self.id, label, status, output, nodes, root)

    def _snapshot(
        self, *, is_brief: bool = False
    ) -> tuple[str, str, str | None, str | None, list[NodeReport]]:
        root, status, label, output, nodes = self._ask(
            queries.snapshot(self.id, NodeReport, is_brief=is_brief)
        )
        return root, status, label, output, inference.infer(nodes, root, has_ended=status not in LIVE)

    def attempts(self, node_id: str | None = None) -> list[AttemptReport]:
        """Attempts in the order they ended. A loop keeps those of its last five iterations."""
        attempts = self._ask(queries.rows_of("node_attempts", self.id, AttemptReport))
        return [attempt for attempt in attempts if node_id in {None, attempt.node_id}]

    def waits(self) -> list[Wait]:
        """What each running node is waiting for. A wait for a signal is there only if it has a timeout."""
        return list(self._ask(queries.rows_of("node_waits", self.id, Wait)))

    def loop_metrics(self) -> list[LoopReport]:
        """One for each loop that has begun."""
        return list(self._ask(queries.rows_of("loop_metrics", self.id, LoopReport)))

    def map_progress(self) -> list[MapReport]:
        """One for each map that has begun."""
        return list(self._ask(queries.rows_of("map_progress", self.id, MapReport)))
