"""A slot's side of the store: being given work, and giving a verdict on it."""

from __future__ import annotations

import time
import uuid
from typing import Any, Literal
from uuid import UUID

from msgspec import Struct, field

from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients.queries import Query

#: The first part of the order in which slots take rows.
Line = Literal["advance", "undo", "under way", "unsorted", "new"]


class Slot(Struct, frozen=True):
    """Who asks for work. Each request makes a new one, with a new token."""

    worker: UUID
    pid: int
    namespace: str
    level: int
    #: In the order in which it is to serve them now.
    queues: tuple[str, ...] = ()
    favours_new: bool = False
    turns: dict[str, int] | None = None
    is_in_test: bool = False
    token: UUID = field(default_factory=uuid.uuid4)
    #: A claim ages from here, since a process can be frozen while the answer waits to be read.
    asked_at: float = field(default_factory=time.monotonic)


class Work(Struct, frozen=True):
    """A claimed attempt at a node's work."""

    id: UUID
    task_id: UUID
    call: AnyCall
    generation: Generation = ()
    attempt: int = 1
    retries: int = 0
    #: How often the work has been handed out without an attempt being recorded.
    sends: int = 0
    #: It had been sent to a task that reports only by its links.
    is_opaque: bool = False
    #: How often the process that had claimed it has died.
    deaths: int = 0

    @property
    def celery_id(self) -> str:
        """The id that Celery knows its task by."""
        return getattr(self.call, "task_id", None) or str(self.task_id)


class Taken(Struct):
    """What a slot is to do next: work that it has claimed, or the advance of a run. With neither, it asks again."""

    work: Work | None = None
    run: str | None = None
    line: Line = "under way"
    #: The slot's claim has passed on to the next node, as it asked.
    has_passed: bool = False
    #: The run is to be advanced because a structure has got its limits.
    is_admitted: bool = False
    #: For the next `Slot`.
    turns: dict[str, int] | None = None


class Verdict(Struct, frozen=True, omit_defaults=True):
    """How a claim ends. The type `df._verdict` describes the fields."""

    kind: Literal["succeed", "fail", "retry", "release", "send", "hand_over"]
    value: Value | None = None
    error: NodeError | None = None
    delay: float = 0
    max_deaths: int | None = None
    is_atomic: bool = False
    is_racing: bool = False
    is_followed: bool = False
    holds_back: float | None = None
    passed_at: float | None = None
    #: Columns of the work's row, for its next attempt or for the next node.
    changes: dict[str, Any] | None = None
    #: For an adopted task, what `df._record_sent` takes.
    sent: dict[str, Any] | None = None


def begin_atomic(work: Work, token: UUID) -> Query[str | None]:
    return Query("SELECT df._begin_atomic({id}::uuid, {token}::uuid)", str | None, id=work.id, token=token)


def end_atomic(work: Work, token: UUID, verdict: Verdict, idle: float) -> Query[bool]:
    sql = "SELECT df._end_atomic({id}::uuid, {token}::uuid, {value}::json, {followed}::bool, {idle}::float8)"
    value, followed = verdict.value, verdict.is_followed
    return Query(sql, bool, id=work.id, token=token, value=value, followed=followed, idle=idle)
