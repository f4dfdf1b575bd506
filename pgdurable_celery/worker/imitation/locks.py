"""Tasks whose `apply_async` takes a lock that their hooks release, as celery-once's and celery-singleton's do."""

from __future__ import annotations

import contextlib
from typing import Any

import celery
from celery import signals, states
from celery.exceptions import TaskRevokedError

from pgdurable_celery import internals
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.slot import refusals
from pgdurable_celery.worker.slot.verdicts import Final
from pgdurable_celery.worker.tickets import Ticket

_IS_DROPPED = """
SELECT to_json(NOT EXISTS (
    SELECT FROM df._due d JOIN df._runs r ON r.id = d.instance_id
    WHERE d.id = $1 AND (r.cancel_reason IS NULL OR d.is_undo) AND (d.deadline < now()) IS NOT TRUE
) AND NOT EXISTS (SELECT FROM df._attempts WHERE instance_id = $2 AND node = $3 AND task_id = $1 AND error IS NULL))
"""


def send(task: Any, args: Any, kwargs: Any, options: dict[str, Any], *, is_again: bool) -> None:
    """With `is_again`, the node has been sent before, so a lock that is in the way is its own."""
    published = []

    def seen(headers: dict[str, Any], **_: object) -> None:
        published.append(headers.get("id"))

    # Before Celery 5.7, a receiver that has been collected makes the sender miss all later ones.
    signals.after_task_publish.connect(seen, sender=task.name, weak=False)
    try:
        result = task.apply_async(args, kwargs, **options)
    except Exception as error:
        if not is_again:
            if isinstance(error, refusals.BROKER_ERRORS) or refusals.is_refusal(error):
                raise
            # The task has declined to be sent. Sent again, it would be taken past the other copy's lock.
            raise Final(type(error).__name__, f"the task cannot be sent: {error}") from error
    finally:
        signals.after_task_publish.disconnect(seen, sender=task.name)
    if options["task_id"] in published:
        return
    if is_again:
        celery.Task.apply_async(task, args, kwargs, **options)
    elif result is not None and getattr(result, "id", None) != options["task_id"]:
        raise Final(
            "AlreadyQueued", f"the apply_async of {task.name} did not send it, as when a copy holds its lock"
        )


def release_if_dropped(runtime: Runtime, task: Any, ticket: Ticket) -> None:
    """For a message that will not be run. If no other copy will be, call the hooks that release the task's lock."""
    request = task.request
    is_dropped = False
    with contextlib.suppress(*TRANSIENT), runtime.database.session() as session:
        is_dropped = session.query(_IS_DROPPED, ticket.id, ticket.run, int(ticket.node, 16))
    if not is_dropped:
        return
    try:
        raise TaskRevokedError("its node is no longer wanted")
    except TaskRevokedError as error:
        called = (request.id, request.args, request.kwargs, internals.ExceptionInfo())
        task.on_failure(error, *called)
        task.after_return(states.REVOKED, error, *called)
