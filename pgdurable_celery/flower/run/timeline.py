"""Where a run's time went: a lane for each step, map and loop, which tells work from waiting."""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple

from pgdurable_celery.flower import texts
from pgdurable_celery.flower.run.outline import REPEATING
from pgdurable_celery.store.clients.spans import NodeTime, Span
from pgdurable_celery.views import RunView, StepView, walk

_MAX_LANES = 60
_WAITING = {
    "wait": "waiting",
    "backoff": "waiting to retry",
    "queued": "waiting for a slot, a limit or a resume",
}


class Bar(NamedTuple):
    kind: str
    #: In hundredths of the run's time.
    left: float
    width: float
    title: str


class Lane(NamedTuple):
    #: None for the time between steps.
    step: StepView | None
    seconds: float
    total: str
    bars: list[Bar]


class Timeline(NamedTuple):
    took: timedelta
    lanes: list[Lane]
    is_cut: bool


def lanes_of(run: RunView, times: list[NodeTime]) -> Timeline:
    start = run.overview.created_at
    whole = max((run.overview.ended_at or run.overview.now) - start, timedelta(milliseconds=1))
    by_node = {each.node_id: each for each in times}

    def bar(span: Span) -> Bar:
        began = max(span.started_at, start)
        took = max(span.ended_at - began, timedelta(0))
        title = f"{_WAITING.get(span.kind, span.kind)}, {texts.duration(took)}"
        return Bar(span.kind, 100 * ((began - start) / whole), 100 * (took / whole), title)

    lanes = []
    for step in run.walk():
        if step.type in REPEATING and (
            inside := [by_node[each.id] for each in walk([step]) if each.id in by_node]
        ):
            span = Span(
                "whole", min(each.started_at for each in inside), max(each.ended_at for each in inside)
            )
            seconds, work = (
                (span.ended_at - span.started_at).total_seconds(),
                sum(each.work for each in inside),
            )
            lanes.append(
                Lane(
                    step,
                    seconds,
                    f"{texts.duration(seconds)} in all, {texts.duration(work)} of work",
                    [bar(span)],
                )
            )
        elif own := by_node.get(step.id):
            lanes.append(Lane(step, own.work + own.waited, _total(own), list(map(bar, own.spans))))
    slowest = sorted(lanes, key=lambda lane: lane.seconds, reverse=True)[:_MAX_LANES]
    slowest.sort(key=lambda lane: (min(each.left for each in lane.bars), lane.step and lane.step.id))
    if between := by_node.get(None):
        slowest.append(Lane(None, between.waited, _total(between), list(map(bar, between.spans))))
    return Timeline(whole, slowest, len(lanes) > _MAX_LANES)


def _total(time: NodeTime) -> str:
    work = f"{texts.duration(time.work)} of work" + f" in {time.attempts:,} attempts" * (time.attempts > 1)
    return ", ".join(
        [work] * bool(time.attempts)
        + [f"{texts.duration(time.waited)} waiting"] * bool(time.waited or not time.attempts)
    )
