"""Durable workflows on the Celery workers and the PostgreSQL that you already run."""

from pgdurable_celery import steps
from pgdurable_celery.client.durable import AsyncDurable, Durable
from pgdurable_celery.client.functions import Function
from pgdurable_celery.client.runs import AsyncRun, Run
from pgdurable_celery.client.starts import Signal, Workflow
from pgdurable_celery.client.streams import StreamEvent
from pgdurable_celery.engine.loop_metrics import LoopMetrics
from pgdurable_celery.errors import (
    AskFailed,
    BadValue,
    ConfigurationError,
    DatabaseUnavailable,
    DurableError,
    GraphError,
    NodeError,
    NonRetryable,
    Refused,
    RetryAfter,
    RunFailed,
    RunNotFound,
    SchemaError,
    WaitTimeout,
)
from pgdurable_celery.graph.builders import (
    break_,
    emit,
    fail,
    for_each,
    http,
    if_,
    if_rows,
    join,
    loop,
    map_,
    race,
    reply,
    seq,
    sleep,
    sql,
    task,
    value,
    wait_for_schedule,
    wait_for_signal,
)
from pgdurable_celery.graph.canvas import from_canvas
from pgdurable_celery.graph.envelope import child
from pgdurable_celery.graph.flow import Debounce, Limit
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.refs import Ref, ref
from pgdurable_celery.graph.schedule import Schedule
from pgdurable_celery.reporting.reports import AttemptReport, LoopReport, MapReport
from pgdurable_celery.worker.slot.attempts import current_step

__all__ = [
    "AskFailed",
    "AsyncDurable",
    "AsyncRun",
    "AttemptReport",
    "BadValue",
    "ConfigurationError",
    "DatabaseUnavailable",
    "Debounce",
    "Durable",
    "DurableError",
    "Function",
    "GraphError",
    "Limit",
    "LoopMetrics",
    "LoopReport",
    "MapReport",
    "Node",
    "NodeError",
    "NonRetryable",
    "Ref",
    "Refused",
    "RetryAfter",
    "Run",
    "RunFailed",
    "RunNotFound",
    "Schedule",
    "SchemaError",
    "Signal",
    "StreamEvent",
    "WaitTimeout",
    "Workflow",
    "break_",
    "child",
    "current_step",
    "emit",
    "fail",
    "for_each",
    "from_canvas",
    "http",
    "if_",
    "if_rows",
    "join",
    "loop",
    "map_",
    "race",
    "ref",
    "reply",
    "seq",
    "sleep",
    "sql",
    "steps",
    "task",
    "value",
    "wait_for_schedule",
    "wait_for_signal",
]
