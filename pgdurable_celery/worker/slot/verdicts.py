"""The one ending: from what an attempt returned or raised to the verdict on it. No I/O."""

from __future__ import annotations

import contextlib
import time
from datetime import datetime
from typing import Any

from celery.exceptions import Ignore, Reject, Retry
from celery.result import AsyncResult, GroupResult
from msgspec.structs import replace

from pgdurable_celery import internals
from pgdurable_celery.activities.failures import GivenBack, describe
from pgdurable_celery.activities.http.errors import HttpError, retry_after
from pgdurable_celery.engine.calls import HttpCall, SqlCall, TaskCall
from pgdurable_celery.errors import BadValue, GraphError, NodeError, RetryAfter
from pgdurable_celery.graph import codec, envelope, models, sizes
from pgdurable_celery.graph.encoding import ascii_text, storable_text
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.schemas import result_model
from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.workers.work import Verdict, Work
from pgdurable_celery.worker.imitation import errbacks

#: A task that spends no attempt could otherwise spin for ever.
_SHORTEST_WAIT = 0.1


class Final(Exception):
    """A failure that another attempt would only repeat."""

    def __init__(self, kind: str, message: str) -> None:
        self.error = NodeError(kind, storable_text(message))


class Revoked(Final):
    """It is not retried, since the task's id stays revoked."""

    def __init__(self, cause: str = "the task was revoked") -> None:
        super().__init__("TaskRevokedError", cause)


class AtomicError(Final):
    def __init__(self, message: str) -> None:
        super().__init__("AtomicError", message)


def value_of(work: Work, result: object, settings: Settings, *, exact: bool = False) -> Value:
    """Raises `BadValue` if a result cannot be stored."""
    if isinstance(result, AsyncResult | GroupResult):  # Store it as a result backend does.
        result = result.as_tuple()
    members = list(result.values()) if isinstance(result, dict) else result
    if isinstance(members, list | tuple) and any(isinstance(each, Node) for each in members):
        raise BadValue("a graph must be the task's whole result; to run several, return join(*graphs)")
    if isinstance(result, Node):
        value = _graph(result)
    else:
        _check_size(sizes.at_least(result), settings)
        is_exact = isinstance(work.call, TaskCall) and work.call.is_exact
        result = models.with_standins(result) if is_exact else result
        value = Value.from_python(result, "the result", exact=exact or is_exact)
        value = replace(value, is_exact=True) if is_exact else value
    if isinstance(work.call, TaskCall):
        _check_size(codec.size(value), settings)
    return value


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_result_bytes:
        raise BadValue(
            f"the result is over max_result_bytes ({settings.max_result_bytes}); store it, and return its id"
        )


def with_types(task: Any, call: TaskCall, result: object) -> object:
    """With `pydantic=True`, Celery has dumped the model that a task returned as JSON. This gives its fields their types again."""
    if isinstance(result, dict) and internals.takes_models(task) and (model := result_model(task)):
        # Its validators are the user's code, and may not take its own dump.
        with contextlib.suppress(Exception):
            valid = model.validate(result)
            return valid if call.is_exact else models.with_types(result, valid.model_dump())
    return result


def _graph(returned: Node) -> Value:
    try:
        return replace(Value.from_python(envelope.write(returned), "the returned graph"), is_graph=True)
    except GraphError as error:
        raise BadValue(str(error)) from None


def judge(
    work: Work,
    ended: Value | BaseException | NodeError,
    settings: Settings,
    *,
    has_begun: bool = True,
    has_own_retries: bool = False,
    chance: float = 0,
) -> Verdict:
    """`chance` is from 0 to 1, for the jitter of a backoff."""
    if isinstance(ended, Value):
        is_turned_away = isinstance(work.call, HttpCall) and ended.data["status"] >= 400
        holds_back = (is_turned_away and retry_after(ended.data["headers"])) or None
        return Verdict("succeed", ended, holds_back=holds_back)
    if isinstance(ended, Retry) and isinstance(work.call, TaskCall):
        return _own_retry(work, work.call, ended)
    if isinstance(ended, GivenBack) or (isinstance(ended, Reject) and getattr(ended, "requeue", False)):
        # An attempt that may have had an effect is listed. A statement's has been rolled back, so it is not.
        is_rolled_back = isinstance(work.call, SqlCall) or getattr(work.call, "is_atomic", False)
        cause = NodeError("GivenBack", ascii_text(str(ended))) if has_begun and not is_rolled_back else None
        max_deaths = settings.max_deaths if isinstance(ended, GivenBack) and ended.died else None
        return Verdict("release", error=cause, delay=0.1, max_deaths=max_deaths)
    if isinstance(ended, Ignore | Reject):
        name = type(ended).__name__
        ended = Final(name, f"the task raised {name}, so it has no result: {ended}")
    error = replace(_error_of(work, ended), attempts=work.attempt, task_id=work.celery_id)
    if isinstance(ended, RetryAfter):
        delay, same = max(ended.seconds, _SHORTEST_WAIT), {"attempt": work.attempt, "retries": work.retries}
        return Verdict(
            "retry", error=replace(error, traceback=None), delay=delay, holds_back=delay, changes=same
        )
    policy = work.call.retry
    has_own_retries |= isinstance(work.call, TaskCall) and work.call.retries_itself
    is_final = isinstance(ended, BadValue | Final) or (isinstance(ended, HttpError) and ended.is_final)
    may_retry = not is_final and (policy.is_explicit or not has_own_retries)
    at_least = 0 if isinstance(work.call, TaskCall) else getattr(ended, "retry_after", 0)
    if not may_retry or (wait := policy.wait_after(work.attempt, error, chance)) is None:
        return Verdict("fail", error=error, holds_back=at_least or None)
    # A task with retries of its own gets them afresh.
    counts = {"attempt": work.attempt + 1, "retries": 0 if has_own_retries else work.retries + 1}
    delay = max(wait, at_least)
    return Verdict("retry", error=error, delay=delay, holds_back=at_least or None, changes=counts)


def _error_of(work: Work, ended: BaseException | NodeError) -> NodeError:
    if isinstance(ended, NodeError | Final):
        return ended.error if isinstance(ended, Final) else ended
    is_for_errbacks = isinstance(work.call, TaskCall) and work.call.canvas and isinstance(ended, Exception)
    exception = errbacks.preserve(ended) if is_for_errbacks else None
    return replace(describe(ended, work.call), exception=exception)


def _own_retry(work: Work, call: TaskCall, retry: Any) -> Verdict:
    """What the task is about to send is kept, in case that message is lost."""
    again, when = retry.sig, retry.when or 0
    call = replace(call, retries_itself=True)
    changes: dict[str, Any] = {"attempt": work.attempt, "retries": work.retries + 1}
    if again is not None and not call.failure:
        with contextlib.suppress(BadValue):
            given = [list(again.args), again.kwargs]
            arguments = Value.from_python(models.with_standins(given) if call.is_exact else given, exact=True)
            call = replace(call, arguments=arguments, is_abridged=False)
    return Verdict(
        "retry",
        error=replace(describe(retry.exc or retry, call), attempts=work.attempt),
        delay=max(when.timestamp() - time.time() if isinstance(when, datetime) else float(when), 0),
        is_followed=again is not None,
        changes=changes | {"payload": call},
    )
