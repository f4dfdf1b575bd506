"""Telling a node's message from any other, whatever the app's own handlers have done to it."""

from __future__ import annotations

import contextlib
import uuid
import zlib
from typing import Any
from uuid import UUID

import msgspec
from celery.app.task import Context
from msgspec import Struct

from pgdurable_celery.engine.calls import AnyCall, SqlCall, TaskCall
from pgdurable_celery.store.workers.work import Work
from pgdurable_celery.worker.names import HTTP_TASK, SQL_TASK
from pgdurable_celery.worker.runtime import Runtime

HEADER = "pgdurable"
#: The header in which a task that has replaced a node's task carries that node's ticket.
REPLACES = "pgdurable_replaces"

_WORK = """
SELECT json_build_object(
    'id', id, 'task_id', id, 'call', payload, 'attempt', attempt, 'is_replaced', is_opaque AND claimed_at IS NOT NULL)
FROM df._due WHERE id = $1 AND kind = 'work'
"""


class Ticket(Struct, frozen=True, omit_defaults=True):
    """The header that makes a message a node's. It gives no right: a claim must still be won."""

    id: UUID
    run: str
    node: str
    attempt: int
    queue: str
    idempotency_key: str
    item: tuple[int, ...] = ()
    #: Celery's id for the task, if that is not the work's.
    task_id: str | None = None
    is_adopted: bool = False

    @classmethod
    def for_work(cls, work: Work, queue: str) -> Ticket:
        call, given = work.call, getattr(work.call, "task_id", None)
        return cls(
            work.task_id, call.run, call.node, work.attempt, queue, call.idempotency_key, call.item, given
        )

    @classmethod
    def queue_of(cls, request: Any) -> str | None:
        ticket = cls.of(request)
        return ticket.queue if ticket else (request.delivery_info or {}).get("routing_key")

    def to_header(self) -> dict[str, Any]:
        header: dict[str, Any] = msgspec.to_builtins(self) | {"item": list(self.item)}
        return header

    @classmethod
    def of(cls, request: Any) -> Ticket | None:
        """Tracing agents add a header named `headers`, which then hides all others from `request.headers`."""
        for headers in (request, request.headers or {}):
            if header := headers.get(HEADER):
                with contextlib.suppress(msgspec.ValidationError):
                    ticket = msgspec.convert(header, cls)
                    # A task may pass its headers on to tasks of its own, which are no nodes.
                    return ticket if (ticket.task_id or str(ticket.id)) == str(request.id) else None
        return None

    @classmethod
    def replaced_by(cls, request: Any) -> Ticket | None:
        header = request.replaced_task_nesting and (
            request.get(REPLACES) or (request.headers or {}).get(REPLACES)
        )
        return msgspec.convert(header, cls) if header else None


class Obsolete(Exception):
    """The message was a node's, and that node has ended."""


class _Found(Work, frozen=True):
    is_replaced: bool = False


def recognise(runtime: Runtime, task: str, request: Any) -> Ticket | None:
    """The request's ticket, from the database if the message has lost it. Raises `Obsolete`."""
    if ticket := Ticket.of(request):
        return ticket
    # A task's replacement has its id, and reports by links.
    if request.replaced_task_nesting or not is_work_id(request.id, task):
        return None
    with runtime.database.session() as session:
        work = session.query(_WORK, request.id, into=_Found | None)
    if work is None:
        raise Obsolete
    return None if work.is_replaced else Ticket.for_work(work, Ticket.queue_of(request) or runtime.queue)


def task_of(call: AnyCall) -> str:
    return call.name if isinstance(call, TaskCall) else SQL_TASK if isinstance(call, SqlCall) else HTTP_TASK


def new_work_id(call: AnyCall) -> UUID:
    """The id begins with the run's id. It ends in a checksum, which marks a node's message even if its header is lost."""
    random = call.run + str(uuid.uuid4())[8:-8]
    # Version 8 is for layouts of one's own, so no id that Celery makes can match by chance.
    random = f"{random[:14]}8{random[15:]}"
    return UUID(random + _checksum(random, task_of(call)))


def work_id_of(request: Any) -> UUID | None:
    """For a request that the main process holds, the id of the node's work that it is for."""
    if is_work_id(request.id, request.task_name):
        return UUID(request.id)
    ticket = Ticket.of(Context(request.request_dict)) if HEADER in request.request_dict else None
    return ticket.id if ticket else None


def is_work_id(task_id: object, task: str) -> bool:
    text = task_id if isinstance(task_id, str) else ""
    return text[14:15] == "8" and text[-8:] == _checksum(text[:-8], task)


def _checksum(random: str, task: str) -> str:
    return f"{zlib.crc32(f'{random} {task}'.encode()):08x}"
