"""Where a run's time went: a lane for each node, with a bar for each of its attempts, backoffs and waits."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from pgdurable_celery.store.clients.operations import Span
from pgdurable_celery.views import RunView, StepView

_MAX_LANES = 60
#: What a node may be waiting for that no stored span shows yet.
_OPEN_KINDS = {"worker": "attempt", "retry": "backoff", "limit": "wait", "slot": "wait", "resume": "wait"}


class Bar(NamedTuple):
    kind: str
    #: In hundredths of the run's time.
    left: float
    width: float
    took: timedelta


@dataclass
class Lane:
    step: StepView
    among: int
    bars: list[Bar] = field(default_factory=list)

    @property
    def longest(self) -> timedelta:
        return max(bar.took for bar in self.bars)


class Timeline(NamedTuple):
    took: timedelta
    lanes: list[Lane]
    is_cut: bool


def lanes_of(run: RunView, steps: dict[str, StepView]) -> Timeline:
    start, end = run.overview.created_at, run.overview.ended_at or run.overview.now
    whole = max(end - start, timedelta(milliseconds=1))
    going = [
        Span(each.node_id, each.since, None, False, _OPEN_KINDS[each.waits_for])
        for each in run.waits[:200]
        if each.waits_for in _OPEN_KINDS
    ]
    lanes: dict[str, Lane] = {}
    for span in (*run.overview.spans, *going):
        if step := steps.get(span.node_id):
            began: datetime = max(span.started_at, start)
            # A wait that was abandoned has no end to show.
            took = max((span.ended_at or (end if step.status == "running" else began)) - began, timedelta(0))
            kind = (
                span.kind
                if span.kind != "attempt"
                else "failed"
                if span.failed
                else "completed"
                if span.ended_at
                else "running"
            )
            lanes.setdefault(step.id, Lane(step, span.among)).bars.append(
                Bar(kind, 100 * ((began - start) / whole), 100 * (took / whole), took)
            )
    slowest = sorted(lanes.values(), key=lambda lane: lane.longest, reverse=True)[:_MAX_LANES]
    return Timeline(
        whole, sorted(slowest, key=lambda lane: min(bar.left for bar in lane.bars)), len(lanes) > _MAX_LANES
    )
