"""The guard around a task's body: it claims the attempt, and records how that ended.

It is put around every task of a worker, and does nothing for a message that is not a node's.
Celery's signals could not do this: they can neither stop a task nor run before its chord fires.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery.app.trace import task_has_custom
from celery.exceptions import Ignore, Reject, Retry
from msgspec.structs import replace

from pgdurable_celery import tracing
from pgdurable_celery.activities.failures import Abandoned, describe
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.worker import errbacks, messages
from pgdurable_celery.worker.attempts import CURRENT_STEP, MAX_COUNTDOWN, Attempt
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.tickets import HEADER, Obsolete, Ticket, recognise

logger = logging.getLogger(__name__)

#: An attempt that a coordinator has claimed, and is about to run in its own slot.
AHEAD: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("pgdurable_ahead", default=None)

_EARLY_RETRY_PATIENCE = 2.0


def install(runtime: Runtime, task: Any) -> None:
    """Must come before Celery builds the task's tracer, which keeps what it is to call."""
    if task.name.startswith("celery.") or vars(task).get("_pgdurable_guarded"):
        return
    task._pgdurable_guarded = True
    if task_has_custom(task, "__call__"):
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


def ahead_of(request: Any) -> Attempt | None:
    """The attempt that this slot claimed before it made the request."""
    ahead = AHEAD.get()
    return ahead if ahead and str(ahead.ticket.id) == request.id else None


def _run(runtime: Runtime, task: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    request = task.request
    attempt = None if attempt_of(request) else _take_up(runtime, task)
    if attempt is None:
        return body(*args, **kwargs)
    request._pgdurable_attempt, ticket = attempt, attempt.ticket
    if isinstance(attempt.call, TaskCall) and attempt.call.failure:
        args = errbacks.arguments(task, attempt.call.failure, args, kwargs)
    step = CURRENT_STEP.set(attempt.step)
    try:
        attempt.begin()
        call = attempt.call
        with tracing.span(task.name, call.trace, run=call.run, node=call.node, attempt=ticket.attempt):
            return _Ending(task, attempt, is_ahead=attempt is AHEAD.get()).of(
                functools.partial(body, *args, **kwargs)
            )
    except Abandoned as reason:
        logger.info("Run %s node %s: %s", ticket.run, ticket.node, reason)
        attempt.release(reason, died=reason.died)
        raise Ignore from None
    finally:
        CURRENT_STEP.reset(step)
        attempt.close()


def _take_up(runtime: Runtime, task: Any) -> Attempt | None:
    """None if the request is no node's. A message that loses is ignored, which keeps it out of its chord's count."""
    request = task.request
    if ahead := ahead_of(request):
        return ahead
    try:
        ticket = recognise(runtime, task.name, request)
        return _claim(runtime, ticket, request.retries) if ticket else None
    except TRANSIENT as error:
        logger.warning("Task %s could not be claimed, and will be sent again: %s", request.id, error)
        raise Ignore from None
    except Obsolete:
        logger.debug("Task %s is a late or duplicate message, and is ignored", request.id)
        raise Ignore from None


def _claim(runtime: Runtime, ticket: Ticket, retries: int) -> Attempt:
    give_up_at = time.monotonic() + _EARLY_RETRY_PATIENCE
    while (attempt := Attempt.claim(runtime, ticket, retries)) == "early" and time.monotonic() < give_up_at:
        time.sleep(0.02)
    if not isinstance(attempt, Attempt):
        raise Obsolete
    return attempt


class _Ending:
    """Turns each way out of a task's body into a record, and then into what Celery should see."""

    def __init__(self, task: Any, attempt: Attempt, *, is_ahead: bool) -> None:
        self.task = task
        self.attempt = attempt
        self.is_ahead = is_ahead

    def of(self, body: Callable[[], Any]) -> Any:
        attempt = self.attempt
        try:
            result = body()
            if isinstance(result, Retry):  # self.retry(throw=False)
                raise result
            if not attempt.is_settled:
                attempt.succeed(result)
        except Abandoned:
            raise
        except Retry as retry:
            self._retried_itself(retry)
            raise
        except (Ignore, Reject) as refusal:
            self._refused(refusal)
            raise
        except Exception as error:
            self._failed(error)
            raise
        self._make_sure_of_coordinator()
        return result

    def _failed(self, error: Exception) -> None:
        attempt = self.attempt
        if attempt.is_settled:  # It has replaced itself, and its links will report this.
            return
        wait = attempt.fail(
            describe(error, attempt.call),
            may_retry=not isinstance(error, BadValue),
            at_least=getattr(error, "retry_after", 0) if not isinstance(attempt.call, TaskCall) else 0,
            can_send=True,
        )
        if wait is None:
            self._make_sure_of_coordinator()
            return
        # What Task.retry does, less its limit on retries, which would stick to the shared task.
        if wait <= MAX_COUNTDOWN:
            ticket = replace(attempt.ticket, attempt=attempt.ticket.attempt + 1)
            again = self.task.signature_from_request(countdown=wait, retries=attempt.next_retries)
            _attach(ticket, again)
            with messages.best_effort(ticket.run):
                again.apply_async()
        raise Retry(exc=error, when=wait) from error  # type: ignore[arg-type]

    def _retried_itself(self, retry: Any) -> None:
        attempt, sent, when = self.attempt, retry.sig, retry.when or 0
        wait = when.timestamp() - time.time() if isinstance(when, datetime) else float(when)
        queue = sent and sent.options.get("queue", attempt.ticket.queue)
        error = describe(retry.exc or retry, attempt.call)
        attempt.record_own_retry(
            error, max(wait, 0), getattr(queue, "name", queue), sent and [sent.args, sent.kwargs]
        )

    def _refused(self, refusal: Ignore | Reject) -> None:
        attempt = self.attempt
        if attempt.is_settled:
            return
        is_broker_down = isinstance(getattr(refusal, "reason", None), messages.BROKER_ERRORS)  # in self.retry
        if is_broker_down or getattr(refusal, "requeue", False):
            attempt.release(f"the task asked to be sent again: {refusal}")
            return
        name = type(refusal).__name__
        attempt.fail(
            NodeError(name, f"the task raised {name}, so it has no result: {refusal}"), may_retry=False
        )
        if not self.is_ahead:
            messages.wake_coordinator(attempt.runtime, attempt.call.run)

    def _make_sure_of_coordinator(self) -> None:
        """The retry of a node that was run ahead has no chord, nor has any without a result backend."""
        request = self.task.request
        if not (self.is_ahead or request.chord or request.callbacks):
            messages.wake_coordinator(self.attempt.runtime, self.attempt.call.run)


def _replace(runtime: Runtime, task: Any, replace_with: Callable[[Any], Any], signature: Any) -> Any:
    """The replacement is no node's message, so it leaves the chord and reports by links."""
    request = task.request
    if attempt := attempt_of(request):
        attempt.hand_over()
        request.chord = request.group = request.group_index = None
        request.callbacks, request.errbacks = ([link] for link in messages.links(runtime, attempt.ticket))
    return replace_with(signature)


def _signature_for_retry(task: Any, make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    signature, attempt = make(*args, **options), attempt_of(task.request)
    if attempt:
        attempt.before_retry()
        signature.set(kwargsrepr=messages.searchable(attempt.call, signature.kwargs))
        _attach(attempt.ticket, signature)  # Celery copies `request.headers`, which may not show it.
    return signature


def _attach(ticket: Ticket, signature: Any) -> None:
    signature.set(headers={**(signature.options.get("headers") or {}), HEADER: ticket.to_header()})
