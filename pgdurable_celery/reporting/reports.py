"""What a run reports of its attempts, maps and loops."""

from __future__ import annotations

from datetime import datetime
from uuid import UUID

from msgspec import Struct

from pgdurable_celery.engine.loop_metrics import LoopMetrics
from pgdurable_celery.errors import NodeError


class AttemptReport(Struct, frozen=True):
    """One attempt at a node that has ended."""

    node_id: str
    item: tuple[int, ...]
    execution_id: str
    attempt: int
    task_id: UUID
    worker: str | None
    started_at: datetime | None
    ended_at: datetime
    error: NodeError | None
    #: False for SQL that committed, or rolled back, together with this record.
    at_least_once: bool
    #: The start of its statement, arguments or URL, with references filled in.
    input: str | None


class MapReport(Struct, frozen=True):
    """How far a map has come."""

    node_id: str
    item: tuple[int, ...]
    total: int
    started: int
    completed: int
    failed: int


class LoopReport(LoopMetrics, frozen=True, kw_only=True):
    """A loop's `LoopMetrics`, and which loop it is."""

    node_id: str
    item: tuple[int, ...]
