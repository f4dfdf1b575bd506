"""The guard around a task's body: it claims the attempt, and records how that ended.

It is put around every task of a worker, and does nothing for a message that is not a node's.
Celery's signals could not do this: they can neither stop a task nor run before its chord fires.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable
from typing import Any

from celery.exceptions import Ignore, Retry
from msgspec.structs import replace

from pgdurable_celery import internals, tracing
from pgdurable_celery.activities.failures import Abandoned
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.store.work import Verdict
from pgdurable_celery.worker import errbacks, messages
from pgdurable_celery.worker.attempts import CURRENT_STEP, Attempt
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status
from pgdurable_celery.worker.tickets import HEADER, Obsolete, Ticket, recognise

logger = logging.getLogger(__name__)

#: The attempt that this slot's loop has claimed, and is running.
IN_SLOT: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("pgdurable_in_slot", default=None)


def install(runtime: Runtime, task: Any) -> None:
    """Must come before Celery builds the task's tracer, which keeps what it is to call."""
    if task.name.startswith("celery.") or vars(task).get("_pgdurable_guarded"):
        return
    task._pgdurable_guarded = True
    if internals.has_custom_call(task):
        # Around the custom call, which may change the result or raise.
        call = type(task).__call__
        type(task).__call__ = lambda self, *args, **kwargs: _run(
            runtime, self, functools.partial(call, self), args, kwargs
        )
    else:
        body = task.run
        task.run = functools.wraps(body)(lambda *args, **kwargs: _run(runtime, task, body, args, kwargs))
    task.replace = functools.partial(_replace, runtime, task, task.replace)
    task.signature_from_request = functools.partial(_signature_for_retry, task, task.signature_from_request)


def attempt_of(request: Any) -> Attempt | None:
    """The attempt that the guard has taken up for a request."""
    attempt: Attempt | None = getattr(request, "_pgdurable_attempt", None)
    return attempt


def claimed_for(request: Any) -> Attempt | None:
    """The attempt that this slot claimed before it made the request."""
    attempt = IN_SLOT.get()
    return attempt if attempt and str(attempt.work.task_id) == request.id else None


def _run(runtime: Runtime, task: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    request = task.request
    attempt = None if attempt_of(request) else claimed_for(request) or _claim(runtime, task)
    if attempt is None:
        return body(*args, **kwargs)
    request._pgdurable_attempt, call = attempt, attempt.call
    if isinstance(call, TaskCall) and call.failure:
        args = errbacks.arguments(task, call.failure, args, kwargs)
    step = CURRENT_STEP.set(attempt.step)
    try:
        attempt.begin()
        with tracing.span(task.name, call.trace, run=call.run, node=call.node, attempt=attempt.work.attempt):
            result = body(*args, **kwargs)
            if isinstance(result, Retry):  # self.retry(throw=False)
                raise result
            if not attempt.verdict:
                attempt.succeed(result)
    except Exception as error:
        _fail(task, attempt, error)
        raise
    finally:
        CURRENT_STEP.reset(step)
        attempt.close()
    if attempt.verdict and attempt.verdict.kind == "release":
        raise Ignore
    return result


def _claim(runtime: Runtime, task: Any) -> Attempt | None:
    """None if the request is no node's. A message that loses is ignored, which keeps it out of its chord's count."""
    request = task.request
    try:
        if not (ticket := recognise(runtime, task.name, request)):
            return None
        if attempt := Attempt.by_message(runtime, ticket.id, ticket.attempt, request.retries):
            attempt.is_followed = bool(request.chord)
            return attempt
    except TRANSIENT as error:
        logger.warning("Task %s could not be claimed, and will be sent again: %s", request.id, error)
    except Obsolete:
        pass
    raise Ignore


def _fail(task: Any, attempt: Attempt, error: Exception) -> None:
    """Record the verdict, and raise what Celery should see if that is not the error itself."""
    if attempt.verdict:  # It has replaced itself, and its links will report this.
        return
    if isinstance(error, Abandoned):
        logger.info("Run %s node %s: %s", attempt.call.run, attempt.call.node, error)
    verdict, again = attempt.judge(error), getattr(error, "sig", None)
    if verdict.kind == "retry" and verdict.is_followed:
        verdict = replace(verdict, changes={**(verdict.changes or {}), "queue": _queue_of(task, again)})
    verdict = attempt.settle(verdict)
    if verdict.kind == "release":
        raise Ignore from None
    if verdict.kind == "retry" and verdict.is_followed:
        attempt.runtime.flush_events()  # Or Flower would take them for those of the retry.
        with messages.best_effort(attempt.call.run):
            type(again).apply_async(again)  # type: ignore[union-attr]
    elif verdict.kind == "retry" and not isinstance(error, Retry):
        raise Retry(exc=error, when=verdict.delay) from error  # type: ignore[arg-type]


def _replace(runtime: Runtime, task: Any, replace_with: Callable[[Any], Any], signature: Any) -> Any:
    """The replacement is no node's message, so it leaves the chord and reports by links."""
    request = task.request
    if attempt := attempt_of(request):
        handed_over = Verdict("hand_over", delay=runtime.settings.opaque_deadline)
        while not attempt.verdict:  # It waits out an outage, since the replacement must not report first.
            with contextlib.suppress(*TRANSIENT):
                if not write_status(functools.partial(attempt.record, handed_over)):
                    raise Abandoned("the node is no longer this attempt's")
                attempt.verdict = handed_over
        request.chord = request.group = request.group_index = None
        request.callbacks, request.errbacks = ([link] for link in messages.links(runtime, attempt.work))
    return replace_with(signature)


def _signature_for_retry(task: Any, make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A task's own retry is held back until it has been recorded, so that its message is never early."""
    signature, attempt = make(*args, **options), attempt_of(task.request)
    if attempt:
        # Celery copies `request.headers`, which may not show the ticket.
        ticket = Ticket.for_work(attempt.work, _queue_of(task, signature))
        headers = {**(signature.options.get("headers") or {}), HEADER: ticket.to_header()}
        signature.set(headers=headers, kwargsrepr=messages.searchable(attempt.call, signature.kwargs))
        signature.apply_async = lambda: None
    return signature


def _queue_of(task: Any, retry: Any) -> str:
    queue = retry.options.get("queue") or Ticket.queue_of(task.request) or task.app.conf.task_default_queue
    return str(getattr(queue, "name", queue))
