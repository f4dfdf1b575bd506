"""The guard around a task's body: it claims the attempt, and records how that ended.

It is put around every task of a worker, and does nothing for a message that is not a node's.
Celery's signals could not do this: they can neither stop a task nor run before its chord fires.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import uuid
from collections.abc import Callable
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import Ignore, Retry
from msgspec.structs import replace

from pgdurable_celery import internals, tracing
from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.adoption.outbox import OUTBOX
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import RetryAfter
from pgdurable_celery.graph import models
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.store.workers.work import Verdict
from pgdurable_celery.worker.imitation import arguments, errbacks, locks, rewiring
from pgdurable_celery.worker.imitation.rewiring import Wiring
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.slot import adopted, atomic, messages, refusals, reports, routes
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT, Attempt
from pgdurable_celery.worker.slot.coroutines import awaited, in_event_loop
from pgdurable_celery.worker.slot.verdicts import Revoked
from pgdurable_celery.worker.tickets import HEADER, Obsolete, Ticket, recognise

logger = logging.getLogger(__name__)

#: The attempt that this slot's loop has claimed, and is running.
IN_SLOT: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("pgdurable_in_slot", default=None)


def install(runtime: Runtime, task: Any) -> None:
    """Put the guard around a task. This must come before Celery builds the task's tracer, which keeps what it is to call."""
    if vars(task).get("_pgdurable_guarded"):
        return
    task._pgdurable_guarded = True
    internals.wrap_tracer(task, functools.partial(_trace, runtime))
    if task.name.startswith("celery."):
        return
    internals.wrap_retried_body(task, _inside_autoretry)
    if internals.has_custom_call(task):
        # Around the custom call, which may change the result or raise.
        call = type(task).__call__
        type(task).__call__ = lambda self, *args, **kwargs: _run(
            runtime, self, functools.partial(call, self), args, kwargs
        )
    else:
        body = task.run
        task.run = functools.wraps(body)(lambda *args, **kwargs: _run(runtime, task, body, args, kwargs))
    for name, around in _AROUND.items():
        setattr(task, name, functools.partial(around, task, getattr(task, name)))


def _trace(
    runtime: Runtime, task: Any, tracer: Any, task_id: str, args: Any, kwargs: Any, request: Any = None
) -> Any:
    """An adopted task is claimed before its tracer, which sends on what follows the task, and is recorded after it."""
    ticket = Ticket.of(Context(request)) if request and HEADER in request else None
    if not (ticket and ticket.is_adopted):
        return tracer(task_id, args, kwargs, request)
    try:
        attempt = Attempt.by_message(runtime, ticket.id, ticket.attempt, request["retries"])
    except TRANSIENT as error:
        logger.warning("Task %s could not be claimed, and will be sent again: %s", task_id, error)
        attempt = None
    return adopted.deliver_from_broker(attempt, tracer, request) if attempt else internals.ignored()


class _PastAutoretry(Retry):
    """It carries a `RetryAfter`, which `autoretry_for` would take for a failure."""


def _inside_autoretry(body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            result, attempt = body(*args, **kwargs), CURRENT_ATTEMPT.get()
            may_await = attempt and not in_event_loop() and atomic.can_await(attempt)
            return awaited(result, attempt.channel) if attempt and may_await else result
        except RetryAfter as error:
            raise _PastAutoretry(exc=error) from None

    return run


def _call(body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return body(*args, **kwargs)
    except _PastAutoretry as carrier:
        raise carrier.exc or carrier from None


def _run_for_celery(task: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a plain message or an adopted one, `RetryAfter` is a retry that Celery does not count."""
    request = task.request
    try:
        return _call(body, args, kwargs)
    except RetryAfter as error:
        if request.called_directly or request.is_eager:
            raise
        again = task.signature_from_request(countdown=max(error.seconds, 0), retries=request.retries)
        again.apply_async()
        raise Retry(exc=error, when=error.seconds, sig=again) from None  # type: ignore[arg-type]


def attempt_of(request: Any) -> Attempt | None:
    """The attempt that the guard has taken up for a request."""
    attempt: Attempt | None = getattr(request, "_pgdurable_attempt", None)
    return attempt


def claimed_for(request: Any) -> Attempt | None:
    """The attempt that this slot claimed before it made the request."""
    attempt = IN_SLOT.get()
    return attempt if attempt and attempt.work.celery_id == request.id else None


def _run(runtime: Runtime, task: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    request = task.request
    attempt = None if attempt_of(request) else claimed_for(request) or _claim(runtime, task)
    if attempt is None:
        if ticket := Ticket.replaced_by(request):
            tracing.label(ticket.run, ticket.node)
        outbox = OUTBOX.get()
        with outbox.in_body() if outbox and request.id == outbox.request["id"] else contextlib.nullcontext():
            return _run_for_celery(task, body, args, kwargs)
    wiring = Wiring(attempt, request)
    request._pgdurable_attempt, request._pgdurable_wiring = attempt, wiring
    outer, ignores_result = CURRENT_ATTEMPT.set(attempt), request.ignore_result
    tracing.label(attempt.call.run, attempt.call.node)
    try:
        attempt.begin()
        if isinstance(call := attempt.call, TaskCall):
            args, kwargs = arguments.as_declared(task, call, *arguments.unpacked(call, (args, kwargs)))
            args = errbacks.prepare(task, call, args, kwargs)
        span = tracing.span(task.name, call.trace, run=call.run, node=call.node, attempt=attempt.work.attempt)
        with span, wiring.shown():
            to_end = functools.partial(_to_end, attempt, body, args, kwargs)
            result = atomic.run(attempt, to_end) if wiring.is_atomic else to_end()
            if not attempt.verdict:
                wiring.succeed(result)
    except Exception as error:
        _fail(task, attempt, error)
        raise
    finally:
        CURRENT_ATTEMPT.reset(outer)
        attempt.close()
    if isinstance(result, Node):  # The run has stored the graph, and Celery's serializers could not carry it.
        result = f"a graph, which run {attempt.call.run} goes on with"
    elif isinstance(attempt.call, TaskCall) and attempt.call.is_exact and not request.ignore_result:
        result = models.plain(result)
    if attempt.verdict and attempt.verdict.kind == "release":
        request.chord = None  # The task's hooks still run, but its chord must not count this attempt.
    elif ignores_result and not request.ignore_result:
        task.backend.store_result(request.id, result, states.SUCCESS, request=request)
    return result


def _to_end(attempt: Attempt, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if isinstance(
        result := atomic.to_end(attempt, _call(body, args, kwargs)), Retry
    ):  # self.retry(throw=False)
        raise result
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
    raise _ignored(runtime, task)


def _ignored(runtime: Runtime, task: Any) -> Ignore:
    if routes.sends_itself(task) and (ticket := Ticket.of(task.request)):
        locks.release_if_dropped(runtime, task, ticket)
    return Ignore()


def _fail(task: Any, attempt: Attempt, error: Exception) -> None:
    """Record the verdict, and raise what Celery should see if that is not the error itself."""
    runtime, work, again = attempt.runtime, attempt.work, getattr(error, "sig", None)
    # The task was replaced. Any error but `Ignore` means that the replacement was not sent.
    if attempt.verdict:
        if not isinstance(error, Ignore):
            reports.record(runtime, work.task_id, work.attempt, refusals.unless_refused(error))
        return
    if isinstance(error, Retry) and _is_errback(attempt):
        attempt.succeed(None)
        return
    if isinstance(error, GivenBack):
        logger.info("%s: %s", attempt, error)
    verdict = attempt.judge(error)
    if verdict.kind == "retry" and not verdict.is_followed and routes.sends_itself(task):
        verdict, again = _by_countdown(task, attempt, verdict)
    if verdict.kind == "retry" and verdict.is_followed:
        verdict = replace(verdict, changes={**(verdict.changes or {}), "queue": _queue_of(task, again)})
    verdict = attempt.settle(verdict)
    if verdict.kind == "release":
        raise _ignored(runtime, task) from None
    if isinstance(error, Revoked):
        task.backend.mark_as_revoked(work.celery_id, "revoked", store_result=not task.ignore_result)
        raise Ignore from None
    if verdict.kind == "retry" and verdict.is_followed:
        _send_again(task, attempt, again)
    if verdict.kind == "retry" and not isinstance(error, Retry):
        raise Retry(exc=error, when=verdict.delay) from error  # type: ignore[arg-type]


def _by_countdown(task: Any, attempt: Attempt, verdict: Verdict) -> tuple[Verdict, Any]:
    """Retry by a Celery countdown. A task that holds a lock needs a message on its way, to hear of a cancel."""
    counts = verdict.changes or {}
    again = task.signature_from_request(countdown=verdict.delay, retries=counts["retries"])
    again.options["headers"][HEADER]["attempt"] = counts["attempt"]
    return replace(verdict, is_followed=True), again


def _send_again(task: Any, attempt: Attempt, again: Any) -> None:
    # Send this attempt's events now, or Flower would take them for the retry's.
    attempt.runtime.announcer.flush()
    with (
        messages.best_effort(attempt.call.run),
        messages.producer_for(attempt.runtime, attempt.call) as producer,
    ):
        if routes.sends_itself(task):
            locks.send(task, again.args, again.kwargs, again.options | {"producer": producer}, is_again=True)
        else:
            type(again).apply_async(again, producer=producer)


def _is_errback(attempt: Attempt) -> bool:
    """An errback's retries are plain Celery messages, so that the run's failure is known at once."""
    return isinstance(attempt.call, TaskCall) and attempt.call.failure is not None


def _signature_for_retry(
    task: Any, make: Callable[..., Any], request: Any = None, *args: Any, **options: Any
) -> Any:
    """A task's own retry is held back until it has been recorded, so that its message is never early."""
    attempt = attempt_of(task.request)
    if not attempt or request not in {None, task.request}:
        return make(request, *args, **options)
    signature = make(task.request._pgdurable_wiring.real_request(), *args, **options)
    if _is_errback(attempt):
        return signature.set(task_id=str(uuid.uuid4()), chord=None, group_id=None)
    # Celery copies `request.headers`, which may not show the ticket.
    ticket = Ticket.for_work(attempt.work, _queue_of(task, signature))
    headers = (signature.options.get("headers") or {}) | {HEADER: ticket.to_header()}
    signature.set(headers=headers, kwargsrepr=messages.searchable(attempt.call, signature.kwargs))
    signature.apply_async = lambda: None
    return signature


def _queue_of(task: Any, retry: Any) -> str:
    queue = retry.options.get("queue") or Ticket.queue_of(task.request) or task.app.conf.task_default_queue
    return str(getattr(queue, "name", queue))


def _replace(task: Any, replace_with: Callable[[Any], Any], sig: Any) -> Any:
    return rewiring.replace(getattr(task.request, "_pgdurable_wiring", None), task, replace_with, sig)


def _add_to_chord(task: Any, add: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if wiring := getattr(task.request, "_pgdurable_wiring", None):
        wiring.add_to_chord()
    return add(*args, **options)


def _update_state(task: Any, update: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Have the task's result stored in the backend too, or the backend would show this state for ever."""
    if attempt_of(task.request):
        task.request.ignore_result = task.ignore_result
    return update(*args, **options)


#: The task's methods that mean something else for a node.
_AROUND: dict[str, Callable[..., Any]] = {
    "signature_from_request": _signature_for_retry,
    "replace": _replace,
    "add_to_chord": _add_to_chord,
    "update_state": _update_state,
}
