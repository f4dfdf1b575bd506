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
from pgdurable_celery.store.clients.queries import Origin, Query, RunState, Status, about

STATUSES: tuple[Status, ...] = typing.get_args(Status)


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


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
    #: The name of the step that failed, or of its task.
    error_step: str | None
    #: The key of the schedule that started it.
    schedule: str | None
    ids: Iterable[_HasId | str] | None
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


class Batch(Struct):
    #: The runs that were acted on, and how many were looked at.
    ids: list[str]
    seen: int
    cursor: str | None


class Cause(Struct, frozen=True):
    """The failed runs that have one type of error at one step."""

    type: str
    step: str
    count: int
    message: str


def conditions(given: Mapping[str, Any], caller: Origin | None = None) -> Conditions:
    """A filter's conditions as JSON values."""
    for name in given.keys() - Filter.__annotations__.keys():
        close = difflib.get_close_matches(name, Filter.__annotations__, n=1)
        raise TypeError(
            f"runs cannot be filtered by {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    found = {
        name: plain
        for name, each in given.items()
        if each is not None and (plain := _plain(name, each)) is not None
    }
    return found | ({"schedule": {"key": found["schedule"], "caller": caller}} if "schedule" in found else {})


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
        case "ids":
            return [getattr(each, "id", each) for each in ([given] if isinstance(given, str) else given)]
        case "search":
            return str(given).strip() or None
        case "top_level":
            return bool(given) or None
        case "workflow" | "parent" | "error_type":
            return getattr(given, {"workflow": "name", "parent": "id", "error_type": "__name__"}[name], given)
    if isinstance(given, datetime):
        return given.isoformat()
    return given if isinstance(given, bool) else str(given)


def list_runs(only: Conditions, limit: int, after: str | None) -> Query[list[RunState]]:
    sql = "SELECT to_json(ARRAY(SELECT df._state(id) FROM df._find({only}::jsonb, {namespace}, {limit}::integer, {after})))"
    return Query(sql, list[RunState], float, only=only, limit=limit, after=after)


def state(run_id: str) -> Query[RunState | None]:
    return about(run_id, "df._state(i.id)", RunState, fraction=float)


def count(only: Conditions, most: int | None = None) -> Query[int]:
    return Query("SELECT df._count({only}::jsonb, {namespace}, {most}::bigint)", int, only=only, most=most)


def sample(only: Conditions, most: int) -> Query[dict[str, int]]:
    """By status, how many there are among the newest matches."""
    sql = """SELECT coalesce(json_object_agg(status, n), json_build_object()) FROM (
        SELECT (SELECT status FROM df.instances i WHERE i.id = f.id), count(*) AS n
        FROM df._find({only}::jsonb, {namespace}, {most}::integer, NULL) f GROUP BY 1) s"""
    return Query(sql, dict[str, int], only=only, most=most)


def causes(only: Conditions, most: int) -> Query[list[Cause]]:
    """The causes of failure among the newest failed runs that match, the commonest first."""
    sql = """SELECT to_json(ARRAY(SELECT c FROM (
        SELECT error ->> 'type' AS type, df._error_step(error) AS step, count(*),
               df._shorten(min(error ->> 'message'), 300) AS message
        FROM (SELECT (SELECT error FROM df._runs r WHERE r.id = f.id)
              FROM df._find({only}::jsonb, {namespace}, {most}::integer, NULL) f) f
        WHERE error IS NOT NULL GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2) c))"""
    return Query(sql, list[Cause], only=only | {"status": ["failed"]}, most=most)


def act(
    action: str, only: Conditions, how: Mapping[str, object], limit: int, after: str | None
) -> Query[Batch]:
    """See `df._act`."""
    sql = "SELECT df._act({action}, {only}::jsonb, {how}::json, {namespace}, {limit}::integer, {after})"
    return Query(sql, Batch, only=only, action=action, how=how, limit=limit, after=after)


def tasks_to_resume(only: Conditions) -> Query[list[str]]:
    """The Celery ids of the failed matches' adopted tasks that have not succeeded."""
    sql = """SELECT to_json(ARRAY(
        SELECT t.task_id FROM df._find({only}::jsonb, {namespace}, NULL, NULL) f JOIN df._tasks t ON t.instance_id = f.id
        WHERE t.key >= 0 AND t.task_id IS NOT NULL AND (t.state <> 'ended' OR t.message IS NOT NULL)))"""
    return Query(
        sql,
        list[str],
        only=only | {"status": [each for each in only.get("status", STATUSES) if each == "failed"]},
    ).or_empty()


def published_names() -> Query[list[str]]:
    return Query("SELECT to_json(ARRAY(SELECT df._workflow_names({namespace})))", list[str])
