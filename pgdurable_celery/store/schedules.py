"""The client's queries about schedules."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

from pgdurable_celery.store.queries import Query

_FEATURE = "a schedule as data"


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


def put(fields: dict[str, object]) -> Query[str]:
    return Query("SELECT df._schedule({namespace}, {fields}::json)", str, fields=fields, feature=_FEATURE)


def change(key: str, how: str) -> Query[bool]:
    sql = "SELECT df._change_schedule({namespace}, {key}, {how})"
    return Query(sql, bool, key=key, how=how, feature=_FEATURE)


def run_now(key: str) -> Query[str]:
    return Query("SELECT df._run_schedule({namespace}, {key})", str, key=key, feature=_FEATURE)


def report(workflow: str | None, limit: int | None, after: str | None = None) -> Query[list[ScheduleReport]]:
    sql = """SELECT to_json(ARRAY(SELECT s FROM df._list_schedules({namespace}) s
        WHERE workflow = coalesce({workflow}, workflow) AND ({after} IS NULL OR key > {after})
        ORDER BY key LIMIT {limit}::bigint))"""
    return Query(sql, list[ScheduleReport], float, _FEATURE, workflow=workflow, limit=limit, after=after)
