"""The SQL functions that workers call, each declared with the names and types of its arguments.

`release(token)` makes a `FunctionCall` of `df._release`, whose argument is `p_token`. A `Caller` then runs it. Each function
is described where `sql/functions` defines it.

Workers also run on the previous schema version. So a function that it has keeps its signature, and grows only through its JSON.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints
from uuid import UUID

from msgspec import Struct

from pgdurable_celery.engine.state import (
    Binding,
    Emitted,
    Ending,
    Execution,
    RunProgress,
    SignalCursor,
    Waiter,
)
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph.schedule import Schedule
from pgdurable_celery.graph.values import SignalData, Value
from pgdurable_celery.store.workers.due import DueRow, Locked
from pgdurable_celery.store.workers.fleet import (
    Beat,
    Look,
    Marker,
    Profile,
    SchedulePosition,
    Started,
    StoredSchedule,
)
from pgdurable_celery.store.workers.returned import ReturnedRow
from pgdurable_celery.store.workers.tasks import AdoptedCall, Owed, StoredTask
from pgdurable_celery.store.workers.work import Slot, Taken, Verdict, Work

P = ParamSpec("P")
T = TypeVar("T")
Row = Mapping[str, object]


class FunctionCall(Struct, Generic[T], frozen=True):
    function: str
    args: tuple[object, ...]
    named: dict[str, object]
    #: The type that its answer is read as.
    into: Any


def _declared(stub: Callable[P, T]) -> Callable[P, FunctionCall[T]]:
    parameters, returns = inspect.signature(stub).parameters.values(), get_type_hints(stub)["return"]
    positional = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    named = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    defaults = {each.name: each.default for each in parameters}
    function, into = f"_{stub.__name__}", Any if returns is type(None) else returns

    @functools.wraps(stub)
    def call(*args: P.args, **kwargs: P.kwargs) -> FunctionCall[T]:
        stub(*args, **kwargs)  # This checks the arguments. `Signature.bind` would cost a tenth of a step.
        given = defaults | dict(zip(positional, args, strict=False)) | kwargs
        return FunctionCall(
            function, tuple(map(given.get, positional)), {name: given[name] for name in named}, into
        )

    return call


# Claims and verdicts


@_declared
def take(slot: Slot) -> Taken | None: ...
@_declared
def claim_sent(id: UUID, attempt: int, retries: int, slot: Slot) -> Work | None: ...
@_declared
def seize(task: UUID, attempt: int | None, slot: Slot) -> Work | None: ...
@_declared
def begin(id: UUID, work: Row, at: float, slot: Slot) -> bool: ...
@_declared
def renew(id: UUID, token: UUID) -> bool: ...
@_declared
def unwanted(claims: Mapping[str, UUID]) -> list[UUID]: ...
@_declared
def is_undecided(id: UUID, token: UUID, locks: bool) -> bool: ...
@_declared
def report_progress(reports: Sequence[Row]) -> None: ...
@_declared
def emit(id: UUID, token: UUID, batch: int, streams: Row) -> bool: ...


@_declared
def settle(
    id: UUID, token: UUID, verdict: Verdict, value: Value | None, changes: Row | None, slot: Slot | None
) -> Taken | None: ...
@_declared
def record(
    id: UUID, token: UUID, outcome: Row, error: NodeError | None, atomic: bool, queue: str | None, show: bool
) -> bool: ...
@_declared
def record_unknown(id: UUID, attempt: int, patience: float) -> None: ...
@_declared
def release(token: UUID, max_deaths: int | None = None) -> bool: ...


# Celery's ids and messages


@_declared
def read_task(id: str, key: int) -> StoredTask | None: ...
@_declared
def is_revoked(id: str, task_id: str) -> bool: ...
@_declared
def revoke(ids: Sequence[str], namespace: str) -> int: ...
@_declared
def take_owed(namespace: str) -> list[Owed]: ...
@_declared
def start_calls_of(id: str, calls: Sequence[AdoptedCall]) -> None: ...


# Advancing a run


@_declared
def lock(id: str, known: UUID | None, namespace: str, level: int, is_thorough: bool) -> Locked | None: ...
@_declared
def read_run(id: str, known: UUID | None) -> Locked | None: ...
@_declared
def read_graph(id: str) -> str | None: ...
@_declared
def read_executions(id: str, keys: Sequence[Row]) -> list[Execution]: ...
@_declared
def read_nodes(id: str, nodes: Sequence[int]) -> list[Execution]: ...
@_declared
def read_all_executions(id: str) -> list[Execution]: ...
@_declared
def read_bindings(id: str, keys: Sequence[Row]) -> list[Binding]: ...
@_declared
def read_all_bindings(id: str) -> list[Binding]: ...
@_declared
def read_waiters(id: str, signal: str) -> list[Waiter]: ...
@_declared
def read_oldest_signals(id: str, cursors: Mapping[str, SignalCursor]) -> dict[str, int]: ...
@_declared
def take_signal(id: str, name: str, signal: int) -> SignalData: ...
@_declared
def read_returned(id: str, node: int) -> ReturnedRow | None: ...
@_declared
def read_returned_with_undo(id: str) -> list[int]: ...
@_declared
def mount(id: str, returned: Sequence[Row]) -> None: ...
@_declared
def save(
    id: str,
    consumed: str,
    abandoned: Collection[object] | None,
    children: Mapping[UUID, object] | None,
    progress: RunProgress | None,
    cleared: Collection[object] | None,
    pruned: Collection[object] | None,
    executions: list[Execution] | None,
    bindings: list[Binding] | None,
    due: Sequence[DueRow] | None,
    end: Ending | None,
    queue: str | None,
) -> bool | None: ...
@_declared
def log_waits(id: str, executions: Sequence[Execution]) -> None: ...


@_declared
def post(id: str, events: Sequence[Emitted]) -> None: ...


@_declared
def move(id: str, numbers: object, kept: Sequence[DueRow]) -> None: ...
@_declared
def share_steps(id: str, original: str, steps: Sequence[str]) -> None: ...
@_declared
def leave_shared_steps(id: str, has_completed: bool) -> list[str]: ...
@_declared
def accept_input(id: str, input: Value, flow: Row, edition: UUID) -> None: ...
@_declared
def leave_check(id: str, workflow: str, version: str, worker: UUID) -> bool: ...
@_declared
def refuse_upgrade(id: str, reason: str) -> None: ...
@_declared
def stall(id: str, error: NodeError, backs_off: bool) -> None: ...
@_declared
def hold_up(id: str, error: NodeError) -> None: ...
@_declared
def unfolded_runs(ids: Sequence[str]) -> list[str]: ...
@_declared
def count_loop_failures(count: int) -> None: ...


# The fleet


@_declared
def schema_version() -> int: ...
@_declared
def beat(
    id: UUID,
    name: str,
    tasks: list[str] | None,
    profile: Profile,
    lease: float,
    *,
    namespace: str,
    level: int = 0,
    is_direct: bool = False,
    pids: Sequence[int] = (),
    held: Sequence[str] | None = None,
) -> Beat | None: ...
@_declared
def publish(worker: UUID, workflows: Row, hooks: Sequence[Row]) -> None: ...
@_declared
def worker_profile(id: UUID) -> Profile | None: ...
@_declared
def is_served(task: str, queue: str, *, namespace: str) -> bool: ...
@_declared
def look(slot: Slot, most: int, seen: str | None) -> Look | None: ...
@_declared
def take_decision(slot: Slot) -> str | None: ...


@_declared
def announce(namespace: str, seen: str | None) -> str: ...
@_declared
def take_markers(queues: Collection[str], *, namespace: str, interval: float) -> list[Marker]: ...
@_declared
def marker_arrived(queue: str, sent_at: float, *, namespace: str, priority: int) -> None: ...
@_declared
def reap(worker: UUID, dead: Sequence[int], expired: bool, lease: float, max_deaths: int) -> int: ...
@_declared
def suspects(*, namespace: str, broker: str) -> dict[str, str] | None: ...
@_declared
def end_leases(workers: Mapping[str, str], max_deaths: int, *, namespace: str, broker: str) -> int: ...


# Tidying up


@_declared
def free_unserved(*, namespace: str) -> None: ...
@_declared
def erase(namespace: str) -> list[str]: ...
@_declared
def purge(age: float | None, limit: int, *, namespace: str) -> int: ...
@_declared
def forget_events(age: float | None, limit: int, *, namespace: str) -> int: ...


@_declared
def forget_buckets(namespace: str, limit: int) -> int: ...
@_declared
def forget_signal_keys(age: float | None, limit: int, *, namespace: str) -> int: ...


# Schedules


@_declared
def lock_schedule(workflow: str, *, namespace: str, schedule: Schedule) -> SchedulePosition | None: ...
@_declared
def due_schedules(namespace: str, limit: int) -> list[StoredSchedule]: ...
@_declared
def tick(key: str, tick: float, *, namespace: str, role: int) -> Started: ...
@_declared
def pass_tick(key: str, tick: float, run: str | None, *, namespace: str, role: int) -> None: ...
@_declared
def rest_schedule(
    key: str,
    next: float | None = None,
    *,
    namespace: str,
    role: int,
    look: float | None,
    problem: str | None = None,
) -> None: ...
@_declared
def start_in(
    graph: str,
    label: str | None = None,
    database: str | None = None,
    input: Value | None = None,
    key: str | None = None,
    reuse_key: bool = False,
    attempts: int | None = None,
    workflow: str | None = None,
    trace: str | None = None,
    *,
    namespace: str,
    flow: Row | None,
) -> Started: ...
