"""The one filter of runs, and the queries that take it. `df._matching` says what it means."""

from __future__ import annotations

import difflib
import typing
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Protocol, TypedDict

from msgspec import Struct

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.flow import checked_tags
from pgdurable_celery.store import released
from pgdurable_celery.store.queries import Query, RunState, Status, about

STATUSES: tuple[Status, ...] = typing.get_args(Status)


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


class _HasId(Protocol):
    id: str


class Filter(TypedDict, total=False):
    """A run matches if all that is given holds."""

    status: Status | Iterable[Status] | None
    workflow: _HasName | str | None
    label: str | None
    #: It has each of these. 7 and "7" are one value.
    tags: Mapping[str, object] | None
    #: Part of its key or label in any case, its id, or the id of one of its tasks.
    search: str | None
    error_type: type[BaseException] | str | None
    #: When it started.
    since: datetime | None
    until: datetime | None
    ended_since: datetime | None
    ended_until: datetime | None
    #: It is no other run's child.
    top_level: bool | None
    parent: _HasId | str | None
    paused: bool | None
    undo_failed: bool | None


Conditions = dict[str, Any]
_RELEASED = ("status", "workflow", "label", "parent", "since", "until", "undo_failed", "search")


class Batch(Struct):
    #: The runs that were acted on, and how many were looked at.
    ids: list[str]
    seen: int
    cursor: str | None


class Cause(Struct, frozen=True):
    """The failed runs that have one type of error at one step."""

    type: str
    step: str | None
    count: int
    message: str


def conditions(given: Mapping[str, Any]) -> Conditions:
    """A filter's conditions as JSON values."""
    for name in given.keys() - Filter.__annotations__.keys():
        close = difflib.get_close_matches(name, Filter.__annotations__, n=1)
        raise TypeError(
            f"runs cannot be filtered by {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    return {
        name: plain
        for name, each in given.items()
        if each is not None and (plain := _plain(name, each)) is not None
    }


def _plain(name: str, given: Any) -> object:
    match name:
        case "status":
            listed = [str(each).strip().lower() for each in ([given] if isinstance(given, str) else given)]
            for wrong in set(listed).difference(STATUSES):
                cure = "use paused=True" if wrong == "paused" else f"it is one of {', '.join(STATUSES)}"
                raise BadValue(f"there is no status {wrong!r}; {cure}")
            return listed
        case "tags":
            return checked_tags(given) or None
        case "search":
            return str(given).strip() or None
        case "top_level":
            return bool(given) or None
        case "workflow" | "parent" | "error_type":
            return getattr(given, {"workflow": "name", "parent": "id", "error_type": "__name__"}[name], given)
    if isinstance(given, datetime):
        return given.isoformat()
    return given if isinstance(given, bool) else str(given)


def _query(sql: str, into: Any, only: Conditions, before: str | None = None, **more: Any) -> Query[Any]:
    """A query that takes a filter. `before` is its form for schema versions 1 and 2, with `%s` for the filter."""
    if before and only.keys() <= {*_RELEASED}:
        status = ",".join(only["status"]) if "status" in only else None
        plain: Conditions = dict.fromkeys(_RELEASED) | only | {"status": status}
        more["released"] = Query(before % released.MATCHING, into, **plain, **more)
    return Query(sql, into, float, "this filter or action", only=only, **more)


def list_runs(only: Conditions, limit: int, after: str | None) -> Query[list[RunState]]:
    sql = "SELECT to_json(ARRAY(SELECT df._state(id) FROM df._find({only}::jsonb, {namespace}, {limit}::integer, {after})))"
    before = """SELECT coalesce(json_agg(page), '[]') FROM (
        SELECT i.id, status, workflow, key, i.label, parent_id, i.created_at, ended_at, undo_failed, r.error %s
          AND ({after} IS NULL OR (i.created_at, right({after}, 8)) < (left({after}, -9)::timestamptz, i.id))
        ORDER BY i.created_at DESC, i.id LIMIT {limit}::integer) page"""
    return _query(sql, list[RunState], only, before, limit=limit, after=after)


def state(run_id: str) -> Query[RunState | None]:
    fields = "i.id, i.status, r.workflow, r.key, i.label, r.parent_id, i.created_at, r.ended_at, r.undo_failed, r.error"
    before = about(run_id, f"(SELECT to_json(s) FROM (SELECT {fields}) s)", RunState)
    return about(run_id, "df._state(i.id)", RunState, fraction=float, released=before)


def count(only: Conditions, most: int | None = None) -> Query[int]:
    sql = "SELECT df._count({only}::jsonb, {namespace}, {most}::bigint)"
    return _query(sql, int, only, "SELECT count(*) FROM (SELECT %s LIMIT {most}::bigint) few", most=most)


def sample(only: Conditions, most: int) -> Query[dict[str, int]]:
    """By status, how many there are among the newest matches."""
    grouped = """SELECT coalesce(json_object_agg(status, n), json_build_object())
        FROM (SELECT status, count(*) AS n FROM (%s) f GROUP BY 1) s"""
    found = """SELECT (SELECT status FROM df.instances i WHERE i.id = f.id)
        FROM df._find({only}::jsonb, {namespace}, {most}::integer, NULL) f"""
    before = grouped % "SELECT i.status %s LIMIT {most}::integer"
    return _query(grouped % found, dict[str, int], only, before, most=most)


def causes(only: Conditions, most: int) -> Query[list[Cause]]:
    """The causes of failure among the newest failed runs that match, the commonest first."""
    grouped = """SELECT to_json(ARRAY(SELECT c FROM (
        SELECT error ->> 'type' AS type, error ->> 'step' AS step, count(*), left(min(error ->> 'message'), 300) AS message
        FROM (%s) f WHERE error IS NOT NULL GROUP BY 1, 2 ORDER BY 3 DESC, 1 LIMIT 10) c))"""
    found = """SELECT (SELECT error FROM df._runs r WHERE r.id = f.id)
        FROM df._find({only}::jsonb, {namespace}, {most}::integer, NULL) f"""
    before = grouped % "SELECT r.error %s LIMIT {most}::integer"
    return _query(grouped % found, list[Cause], only | {"status": ["failed"]}, before, most=most)


def act(
    action: str, only: Conditions, how: Mapping[str, object], limit: int, after: str | None
) -> Query[Batch]:
    """See `df._act`."""
    sql = "SELECT df._act({action}, {only}::jsonb, {how}::json, {namespace}, {limit}::integer, {after})"
    before = """SELECT json_build_object('seen', count(*), 'cursor', NULL,
            'ids', coalesce(json_agg(id || df._resume(id, handle, NULL)::text), '[]'))
        FROM (SELECT i.id, r.handle %s AND i.status = 'failed' AND r.progress ->> 'undo_begun' IS NULL AND r.parent_id IS NULL
              FOR UPDATE OF i) failed"""
    is_released = action == "resume" and not how["dry_run"]
    return _query(
        sql, Batch, only, before if is_released else None, action=action, how=how, limit=limit, after=after
    )


def published_names() -> Query[list[str]]:
    sql = "SELECT to_json(ARRAY(SELECT df._workflow_names({namespace})))"
    return Query(sql, list[str], released=Query("SELECT json_build_array()", list[str]))
