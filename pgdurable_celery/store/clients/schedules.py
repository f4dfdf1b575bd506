"""The client's queries about schedules."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

from pgdurable_celery.store.clients.queries import Origin, Query

_KEY = "df._schedule_key({namespace}, {key}, df._tenant({caller}::json))"


class ScheduleReport(Struct, frozen=True):
    key: str
    workflow: str
    cron: str
    tz: str | None
    missed: str
    overlap: str
    input: Any
    tags: dict[str, Any] | None
    paused: bool
    #: None while it is paused, and until a worker has seen one that was made from SQL.
    next_tick: datetime | None
    last_run: str | None
    #: It is a workflow's `schedule=`, and its key is the workflow's name.
    is_in_code: bool
    #: Why its last tick started nothing.
    problem: str | None


class Listed(ScheduleReport, frozen=True):
    last_status: str | None


class Listing(Struct):
    count: int
    schedules: list[Listed]


def put(fields: dict[str, object]) -> Query[str]:
    return Query("SELECT df._schedule({namespace}, {fields}::json)", str, fields=fields)


def change(key: str, how: str, caller: Origin) -> Query[bool]:
    return Query(
        f"SELECT df._change_schedule({{namespace}}, {_KEY}, {{how}})", bool, key=key, how=how, caller=caller
    )


def run_now(key: str, caller: Origin, run_key: str | None = None) -> Query[str]:
    sql = f"SELECT df._run_schedule({{namespace}}, {_KEY}, {{run_key}})"
    return Query(sql, str, key=key, caller=caller, run_key=run_key)


def report(
    workflow: str | None, limit: int | None, after: str | None, caller: Origin
) -> Query[list[ScheduleReport]]:
    sql = """SELECT to_json(ARRAY(SELECT s FROM df._list_schedules({namespace}, df._tenant({caller}::json)) s
        WHERE workflow = coalesce({workflow}, workflow) AND ({after} IS NULL OR key > {after})
        ORDER BY key LIMIT {limit}::bigint))"""
    return Query(sql, list[ScheduleReport], float, workflow=workflow, limit=limit, after=after, caller=caller)


def search(text: str, limit: int, after: str | None = None, key: str | None = None) -> Query[Listing]:
    """The schedules with this text in their key or workflow."""
    sql = """WITH found AS (
        SELECT * FROM df._list_schedules({namespace}, df._tenant()) s
        WHERE key = coalesce({key}, key) AND strpos(df._folded(key || ' ' || workflow), df._folded({text})) > 0)
    SELECT json_build_object('count', (SELECT count(*) FROM found), 'schedules', ARRAY(SELECT s FROM (
        SELECT *, (SELECT status FROM df.instances WHERE id = last_run) AS last_status FROM found
        WHERE ({after} IS NULL OR key > {after}) ORDER BY key LIMIT {limit}::integer) s))"""
    return Query(sql, Listing, float, text=text, limit=limit, after=after, key=key)
