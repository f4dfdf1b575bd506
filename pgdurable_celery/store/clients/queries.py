"""What the client asks of PostgreSQL.

Each query takes text and returns one JSON text, so it runs alike on any driver's connection.
Queries about a run return no row for an unknown one, since an error would abort the caller's
transaction.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, cast

from msgspec import Struct

from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.values import Input, Value

T = TypeVar("T")
Status = Literal["pending", "running", "completed", "failed", "cancelled"]
LIVE: frozenset[Status] = frozenset({"pending", "running"})


class StartedRun(Struct, array_like=True):
    id: str
    is_new: bool
    is_signalled: bool = False


Started = list[StartedRun]


class Query(Generic[T]):
    """A scalar subquery, with `{name}` for each argument. The gateway supplies `{namespace}`."""

    def __init__(self, sql: str, into: Any, /, fraction: type = Decimal, **arguments: object) -> None:
        self.sql, self.arguments, self.into, self.fraction = sql, arguments, into, fraction
        self.before_migration: Query[T] | None = None

    def or_empty(self) -> Query[T]:
        """For a list: it is empty on the previous version of the schema, which lacks its tables."""
        self.before_migration = Query("SELECT '[]'::json", self.into)
        return self

    def read(self, answer: str | bytes | None) -> T:
        return cast(T, codec.load_as(self.into, answer or "null", self.fraction))


class CallingStep(Struct, frozen=True):
    run: str
    node: int
    item: tuple[int, ...]


class Origin(Struct, frozen=True, omit_defaults=True):
    """What the client knows of for whom it calls. `df._caller` adds what the connection says."""

    #: From the `Durable`'s own function, if it has one. It is empty for no tenant.
    tenant: str | None = None
    step: CallingStep | None = None


class Start(Struct, frozen=True, omit_defaults=True):
    input: Input
    label: str | None
    key: str | None
    flow: dict[str, Any] | None = None
    #: The step whose run is to be its parent.
    step: CallingStep | None = None
    caller: Origin | None = None
    #: What the publish handlers have been shown: see `context`.
    announced: dict[str, str] | None = None


class How(TypedDict):
    """What the runs of one start have in common."""

    attempts: int | None
    reuse_key: bool
    trace: str | None


class RunState(Struct, frozen=True):
    id: str
    status: Status
    workflow: str | None
    key: str | None
    label: str | None
    parent_id: str | None
    created_at: datetime
    ended_at: datetime | None
    undo_failed: bool
    paused: bool = False
    tags: dict[str, Any] = {}
    error: NodeError | None = None
    forked_from: str | None = None
    forks: list[str] = []
    #: An upgrade has been asked for, and the run has yet to make it.
    is_upgrading: bool = False
    #: Why the last upgrade was refused.
    upgrade_refusal: str | None = None
    tenant: str | None = None
    #: False for a run from before schema version 4, which holds its key for every tenant.
    keeps_to_tenant: bool = False
    #: The key of the schedule that started it.
    schedule: str | None = None

    @property
    def cursor(self) -> str:
        """For `list(after=)`. It is good even when the run has been deleted."""
        return f"{self.created_at.isoformat()} {self.id}"


class RunEnd(Struct, frozen=True):
    status: Status
    result: Value | None
    error: NodeError | None
    cancel_reason: str | None
    is_uncommitted: bool | None


def schema_version() -> Query[int]:
    return Query("SELECT df._schema_version()", int)


def start(envelope: str, workflow: str | None, starts: Sequence[Start], **how: Unpack[How]) -> Query[Started]:
    sql = """SELECT df._start_many_in({graph}::jsonb, {starts}::json, {reuse_key}::boolean, {attempts}::integer,
                                      {workflow}, {trace}, p_namespace => {namespace})"""
    return Query(sql, Started, graph=envelope, workflow=workflow, starts=starts, **how)


def start_workflow(name: str, starts: Sequence[Start], **how: Unpack[How]) -> Query[Started]:
    sql = "SELECT df._start_workflow({name}, {starts}::json, {reuse_key}::boolean, {attempts}::integer, {trace}, {namespace})"
    return Query(sql, Started, name=name, starts=starts, **how)


def with_signal(
    start: Query[Started], name: str, data: Value, match: str | None, key: str | None
) -> Query[Started]:
    sql = f"SELECT df._signal_started(({start.sql}), df._address({{signal}}, {{match}}), {{data}}::json, {{key}})"
    return Query(sql, Started, Decimal, **start.arguments, signal=name, data=data, match=match, key=key)


def find(run_id: str | None, key: str | None) -> Query[str | None]:
    sql = """SELECT id FROM df.instances WHERE id = coalesce({id}, (
        SELECT id FROM df._runs r
        WHERE key = {key} AND submitted_by = df._current_role() AND r.namespace = {namespace} LIMIT 1
    ), (  -- Before schema version 4, a run that a member of the owner started was that member's own.
        SELECT id FROM df._runs r JOIN pg_catalog.pg_roles m ON m.oid = submitted_by
        WHERE key = {key} AND r.namespace = {namespace}
          AND NOT rolsuper AND pg_has_role(m.oid, df._current_role(), 'USAGE') LIMIT 1
    ))"""
    return Query(sql, str | None, id=run_id, key=key)


def holder(key: str | None, caller: Origin) -> Query[str | None]:
    """The caller's tenant's run with this key, where `find` gives any tenant's."""
    sql = "SELECT df._holder({key}, df._current_role(), {namespace}, df._tenant({caller}::json))"
    return Query(sql, str | None, key=key, caller=caller)


def about(run_id: str, expression: str, into: Any, /, **more: Any) -> Query[Any]:
    """A query of one run, whose rows are `i` and `r`."""
    sql = f"SELECT {expression} FROM df.instances i LEFT JOIN df._runs r ON r.id = i.id WHERE i.id = {{id}}"
    return Query(sql, into | None, id=run_id, **more)


def status(run_id: str) -> Query[Status | None]:
    return about(run_id, "i.status", str)


def end(run_id: str) -> Query[RunEnd | None]:
    fields = """json_build_object(
        'status', i.status, 'result', df._whole(r.id, r.result), 'error', r.error, 'cancel_reason', r.cancel_reason,
        'is_uncommitted', r.started_by = pg_current_xact_id_if_assigned())"""
    return about(run_id, fields, RunEnd)


def signal(
    run_id: str, name: str, data: Value, match: str | None, key: str | None, keep: bool
) -> Query[bool | None]:
    sql = "df._send(i.id, r.handle, df._address({name}, {match}), {data}::json, {key}, {keep}::boolean)"
    return about(run_id, sql, bool, name=name, data=data, match=match, key=key, keep=keep)


def value(run_id: str, name: str) -> Query[list[Value | None] | None]:
    sql = "json_build_array(df._value(i.id, {name}))"
    return about(run_id, sql, list[Value | None], name=name)


def cancel(run_id: str, reason: str, undo: bool) -> Query[bool | None]:
    return about(run_id, "df._cancel(i.id, {reason}, {undo}::boolean)", bool, reason=reason, undo=undo)


def resume(run_id: str, result: Value | None) -> Query[str | None]:
    """Resume a run. The answer is a warning about the run's parent, or is empty."""
    return about(run_id, "df._go_on(i.id, r.handle, {result}::json)", str, result=result)


def pause(run_id: str) -> Query[bool | None]:
    return about(run_id, "df._pause(i.id, r.handle, true)", bool)


def delete(run_id: str, cancel: bool) -> Query[bool | None]:
    sql = "df._delete(i.id, r.handle, {cancel}::boolean)"
    return about(run_id, sql, bool, cancel=cancel)


def rows_of(function: str, run_id: str, row: Any, limit: int | None = None) -> Query[list[Any] | None]:
    """The rows of one of the `df` functions that report on a run."""
    return about(run_id, f"to_json(ARRAY(SELECT df.{function}(i.id) LIMIT {limit or 'ALL'}))", list[row])


def snapshot(
    run_id: str, node: Any, *, is_brief: bool
) -> Query[tuple[str, str, str | None, str | None, list[Any]] | None]:
    """Root, status, label, output and nodes, all as of one moment. Brief nodes have no time, and no result but an error.

    `status_details` names the table's column where there is one, and else the NULL outside. That is
    the probe for the schema's version, and it sees an upgrade at once.
    """
    brief = "CASE WHEN status = 'failed' THEN result END AS result"
    more = brief if is_brief else "df._whole_result(instance_id, result) AS result, updated_at"
    fields = f"""json_build_array(i.root_node, i.status, i.label, (SELECT output FROM df.runs WHERE id = i.id), (
        SELECT ARRAY(SELECT n FROM (
            SELECT id AS node_id, node_type, query, result_name, left_node, right_node, status, status_details, {more}
            FROM df.nodes WHERE instance_id = i.id ORDER BY id) n)
        FROM (SELECT NULL::jsonb AS status_details) unstamped))"""
    return about(run_id, fields, tuple[str, str, str | None, str | None, list[node]], fraction=float)
