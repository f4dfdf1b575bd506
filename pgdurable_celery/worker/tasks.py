"""The engine's own Celery tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from uuid import UUID

import celery

from pgdurable_celery.activities import sql
from pgdurable_celery.engine.calls import HttpCall, SqlCall
from pgdurable_celery.errors import DurableError
from pgdurable_celery.worker import guard, reports
from pgdurable_celery.worker import runtime as names
from pgdurable_celery.worker.attempts import Attempt
from pgdurable_celery.worker.coordinator import Coordinator, advance_only, coordinate
from pgdurable_celery.worker.runtime import TRANSIENT, Runtime, write_status


def register(runtime: Runtime, *, lazy: bool = True) -> None:
    app: Any = runtime.app
    runtime.advance = functools.partial(advance_only, runtime)

    def engine_task(name: str, **options: object) -> Callable[[Callable[..., Any]], Any]:
        # Whatever is left unset is inherited from the app. Recovery is PostgreSQL's job, not the broker's.
        decorator: Callable[[Callable[..., Any]], Any] = app.task(
            name=name,
            shared=False,
            lazy=lazy,
            base=celery.Task,
            ignore_result=True,
            store_errors_even_if_ignored=False,
            acks_late=False,
            reject_on_worker_lost=False,
            retry_on_worker_lost=False,
            rate_limit=0,
            track_started=False,
            trail=False,
            **options,
        )
        return decorator

    @engine_task(names.SQL_TASK, bind=True)
    def sql_node(task: Any, *, run: str, node: str) -> str:
        attempt = _attempt(task, run, node)
        assert isinstance(attempt.call, SqlCall)
        value, attempt.is_settled = sql.run(attempt.call, attempt)
        if not attempt.is_settled:
            attempt.succeed(value)
        return f"{value.data.get('rows_affected', value.data['row_count'])} row(s)"

    @engine_task(names.HTTP_TASK, bind=True)
    def http_node(task: Any, *, run: str, node: str) -> str:
        attempt = _attempt(task, run, node)
        assert isinstance(attempt.call, HttpCall)
        from pgdurable_celery.activities import http  # noqa: PLC0415 - httpx is a tenth of the package's import time

        value = http.run(attempt.call, runtime.settings)
        attempt.succeed(value)
        return f"HTTP {value.data['status']}"

    @engine_task(names.COORDINATOR)
    def coordinator(*, run: str, is_behind: bool = False) -> None:
        coordinate(runtime, run, is_behind=is_behind)

    @engine_task(names.LANE)
    def lane(*, run: str, pooled_by: float | None) -> None:
        Coordinator(runtime, run).work_through_pool(pooled_by)

    # A report is the only copy of its outcome, so it waits out an outage of the database.
    patient = {"autoretry_for": TRANSIENT, "max_retries": None, "default_retry_delay": 2}

    @engine_task(names.REPORT, **patient)
    def report(result: object, *, run: str, work: str, attempt: int) -> None:
        reports.record_success(runtime, UUID(work), attempt, result)
        Coordinator(runtime, run).coordinate()

    # With one positional argument, Celery sends an errback as a message instead of calling it in place.
    @engine_task(names.REPORT_FAILURE, **patient)
    def report_failure(task_id: str, *, run: str, work: str, attempt: int) -> None:
        reports.record_failure(runtime, UUID(work), attempt, reports.failure_of(runtime, task_id))
        Coordinator(runtime, run).coordinate()

    @engine_task(names.MARKER, send_events=False)
    def marker(*, queue: str, sent_at: float) -> int:
        lost: int = write_status(
            lambda: runtime.database.call(
                "_marker_arrived", queue, sent_at, namespace=runtime.settings.namespace
            )
        )
        if lost:
            runtime.database.notify()
        return lost


def _attempt(task: Any, run: str, node: str) -> Attempt:
    """The arguments are for people to read in Flower. What to do comes from the claim."""
    attempt = guard.attempt_of(task.request)
    if attempt is None:
        raise DurableError(f"node {node} of run {run} can be sent only by its coordinator")
    return attempt
