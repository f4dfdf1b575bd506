"""The engine's own Celery tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from uuid import UUID

import celery

from pgdurable_celery import context
from pgdurable_celery.activities import sql
from pgdurable_celery.adoption import chords, planning
from pgdurable_celery.engine.calls import HttpCall, SqlCall
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph import signatures
from pgdurable_celery.store.workers import functions
from pgdurable_celery.worker import names
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime
from pgdurable_celery.worker.slot import guard, refusals, reports
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.coordinator import Coordinator, advance

#: Whatever is left unset is inherited from the app. Recovery is PostgreSQL's job, not the broker's.
_FIXED = {
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "acks_late": False,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
    "rate_limit": 0,
    "track_started": False,
    "trail": False,
}


class _EngineTask(celery.Task):  # type: ignore[type-arg]
    @classmethod
    def annotate(cls) -> None:
        """An annotation for every task is meant for the app's own. One that names this task holds."""
        ours = (*_FIXED, "time_limit", "soft_time_limit", "expires", "max_retries")
        kept = {name: getattr(cls, name) for name in ours}
        super().annotate()
        app: Any = cls.app
        by_name = (getattr(each, "annotate", lambda _: None)(cls) for each in app.annotations)
        named: dict[str, Any] = next(filter(None, by_name), {})
        for name, option in kept.items():
            setattr(cls, name, named.get(name, option))


def register(runtime: Runtime, *, lazy: bool = True) -> None:
    app: Any = runtime.app
    runtime.advance = functools.partial(advance, runtime)

    def engine_task(name: str, **options: object) -> Callable[[Callable[..., Any]], Any]:
        decorator: Callable[[Callable[..., Any]], Any] = app.task(
            name=name, shared=False, lazy=lazy, base=_EngineTask, **_FIXED | options
        )
        return decorator

    @engine_task(names.SQL_TASK, bind=True)
    def sql_node(task: Any, *, run: str, node: str) -> str:
        attempt = _attempt(task, run, node)
        assert isinstance(attempt.call, SqlCall)
        value = sql.run(attempt.call, attempt)
        attempt.succeed(value)  # Unless it has been recorded with the statement.
        return f"{value.data.get('rows_affected', value.data['row_count'])} row(s)"

    @engine_task(names.HTTP_TASK, bind=True)
    def http_node(task: Any, *, run: str, node: str) -> str:
        attempt = _attempt(task, run, node)
        assert isinstance(attempt.call, HttpCall)
        from pgdurable_celery.activities.http import activity as http  # noqa: PLC0415 - httpx is a tenth of the package's import time

        attempt.begin()  # Check the claim again, since the first import takes long.
        value = http.run(attempt.call, runtime.settings)
        attempt.succeed(value)
        return f"HTTP {value.data['status']}"

    def coordinator(*, run: str | None = None) -> None:
        Coordinator(runtime).coordinate(run)

    engine_task(names.COORDINATOR)(coordinator)

    # A report is the only copy of its outcome, so it waits out an outage of the database.
    patient = {"autoretry_for": TRANSIENT, "max_retries": None, "default_retry_delay": 2}

    def report(result: object, *, run: str, work: str, attempt: int, **marks: object) -> None:
        reports.record(runtime, UUID(work), attempt, result, is_followed=True, **marks)
        coordinator(run=run)

    engine_task(names.REPORT, **patient)(report)

    @engine_task(names.REPORT_FAILURE, **patient)
    def report_failure(
        failed: Any, error: Any = None, _: Any = None, *, run: str, work: str, attempt: int
    ) -> None:
        """A worker that knows this task calls it in place, with the error. Any other sends the failed task's id."""
        which: dict[str, Any] = {"run": run, "work": work, "attempt": attempt}
        if isinstance(failed, str):
            report(reports.failure_of(runtime, failed), **which)
            return
        try:
            reports.record(runtime, UUID(work), attempt, error)
        except TRANSIENT:
            report_failure.apply_async([failed.id], which, queue=runtime.queue)

    @engine_task(context.START, ignore_result=False, engine_queue=lambda _: runtime.queue)
    def start() -> None:
        """It only ends, for the sake of publish handlers that have recorded it: see `context`."""

    waits_for_backend = {
        "autoretry_for": refusals.BROKER_ERRORS,
        "max_retries": None,
        "default_retry_delay": 2,
    }
    for name in (signatures.CLOSE_CHORD, signatures.FAIL_CHORD):
        engine_task(name, bind=True, trail=True, **waits_for_backend)(chords.close)
    engine_task(planning.UNFOLD)(planning.unfold)

    @engine_task(names.MARKER, send_events=False)
    def marker(*, queue: str, sent_at: float, priority: int = 0) -> None:
        """The main process calls this as the message arrives, so it needs no slot."""
        namespace = runtime.settings.namespace
        arrived = functions.marker_arrived(queue, sent_at, namespace=namespace, priority=priority)
        runtime.database.call(arrived)


def _attempt(task: Any, run: str, node: str) -> Attempt:
    """The arguments are for people to read in Flower. What to do comes from the claim."""
    attempt = guard.attempt_of(task.request)
    if attempt is None:
        raise DurableError(f"node {node} of run {run} can be sent only by its coordinator")
    return attempt
