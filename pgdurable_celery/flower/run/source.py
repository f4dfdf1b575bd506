"""The text of a workflow that is written as a function, with the lines at which its run is."""

from __future__ import annotations

from typing import NamedTuple

from pgdurable_celery.client.functions import Function
from pgdurable_celery.graph.plan import MAX_NODES, WAITS, WORK
from pgdurable_celery.reporting.inference import NodeReport, config_of
from pgdurable_celery.store.workers.coordination import plan_of
from pgdurable_celery.views import RunView


class Line(NamedTuple):
    number: int
    text: str
    #: `running` or `failed`, if the run is there.
    status: str
    #: Its first call or wait, or else its first node.
    node_id: str | None
    is_chosen: bool


def is_function(nodes: list[NodeReport]) -> bool:
    return any("source" in config_of(each) for each in nodes)


def lines_of(
    workflow: object, run: RunView, nodes: list[NodeReport], chosen: int | None
) -> list[Line] | None:
    """None unless the run is on the very version of the function that this process has imported."""
    own = [each for each in nodes if int(each.node_id, 16) <= MAX_NODES]
    if not isinstance(workflow, Function):
        return None
    places = plan_of(workflow.envelope).places
    if [(each.kind, each.config.source) for each in places] != [
        (each.node_type, config_of(each).get("source")) for each in own
    ]:
        return None
    texts, numbers = workflow._listing
    line_of = {each.node_id: number for each, number in zip(own, numbers, strict=True)}
    steps = [each for each, place in zip(own, places, strict=True) if not place.children]
    running = {each.node_id for each in steps if each.inferred_status == "running"}
    running |= {each.node_id for each in steps} & {each.node_id for each in run.waits}
    statuses = {line_of[each]: "running" for each in running}
    if run.status == "failed" and run.overview.error:
        statuses[line_of.get(run.overview.error.node or "")] = "failed"
    calls = [each for each in steps if each.node_type in {*WORK, *WAITS, "CHILD"}]
    first = {line_of[each.node_id]: each.node_id for each in (*reversed(steps), *reversed(calls))}
    marked = numbers[chosen - 1] if chosen and chosen <= len(numbers) else None
    indent = min(len(text) - len(text.lstrip()) for text in texts.values() if text.strip())
    return [
        Line(number, text[indent:].rstrip(), statuses.get(number, ""), first.get(number), number == marked)
        for number, text in texts.items()
    ]
