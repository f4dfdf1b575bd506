"""Celery's ids and messages in the database: see `df._tasks`."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from pgdurable_celery.errors import NodeError
from pgdurable_celery.store.clients.queries import Query, Start, about


class TaskRow(Struct, frozen=True, omit_defaults=True):
    key: int
    task_id: str | None
    #: None while it is only expected.
    message: str | None = None


class AdoptedCall(Struct, frozen=True):
    """All that starts the run of an adopted call."""

    graph: str
    workflow: str
    tasks: list[TaskRow]
    starts: tuple[Start]


class StoredTask(Struct, frozen=True):
    message: str
    is_revoked: bool
    called_at: float
    #: For the step that closes a chord, what each member has reported.
    parts: list[str] | None


class Owed(Struct, frozen=True):
    """A task of which Celery has yet to be told."""

    run: str
    task_id: str
    message: str | None
    #: Its run is of the workers' own role.
    is_trusted: bool
    #: Its run's, or `announced`.
    status: str
    error: NodeError | None
    #: Its run counts the members of a chord, so the result backend does not.
    is_counted: bool


def start(call: AdoptedCall) -> Query[str]:
    return Query("SELECT df._start_call({call}::json, {namespace})", str, call=call)


def revoke(task_ids: Sequence[str]) -> Query[int]:
    return Query("SELECT df._revoke({ids}::json, {namespace})", int, ids=task_ids)


def announce(run_id: str, announced: dict[str, str]) -> Query[bool | None]:
    return about(run_id, "df._announce_task(i.id, r.handle, {task}::json) IS NULL", bool, task=announced)


def find(task_id: str) -> Query[str | None]:
    return Query("SELECT df._find_task({id}, {namespace})", str | None, id=task_id)


def has_written() -> Query[bool]:
    return Query("SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL", bool)
