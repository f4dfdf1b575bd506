"""Ending a run that failed or was cancelled: its undo steps run first, latest step first."""

from __future__ import annotations

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.state import Ending, Entry, Execution, Key, Progress
from pgdurable_celery.engine.turn import Turn
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import MAX_NODES


def begin(turn: Turn, ending: Ending) -> None:
    # Each undo is written now, pointing to the next, so that no later step reads the whole list.
    following: Key | None = None
    for step in sorted(_steps_to_undo(turn), key=lambda step: step.progress.order):
        place = turn.place(step.node).children[1]
        undo = turn.new_execution(place, step.item, lineage.descend(step.generation, place), "pending")
        following = turn.write(replace(undo, progress=Progress(next_undo=following))).key
    if following:
        turn.changes.progress = replace(turn.progress, undo_begun=ending)
    _go_on(turn, following, ending)


def step_ended(turn: Turn, undo: Execution) -> None:
    """A failed undo is noted, and the others still run."""
    ending = turn.progress.undo_begun
    assert ending
    if undo.error:
        ending = replace(ending, undo_failed=True)
        turn.changes.progress = replace(turn.progress, undo_begun=ending)
    _go_on(turn, undo.progress.next_undo, ending)


def _go_on(turn: Turn, following: Key | None, ending: Ending) -> None:
    if following is None:
        turn.changes.ending = ending
    else:
        undo = turn.execution(turn.place(following[0]), following[1])
        turn.schedule(Entry(undo.node, undo.item, undo.generation, is_resumed=True))


def _steps_to_undo(turn: Turn) -> list[Execution]:
    plans = [each.plan for each in turn.changes.returned]
    if turn.run.has_undo:
        stored = turn.state.returned_with_undo() if turn.progress.last_node > MAX_NODES else ()
        plans += [turn.plan, *(turn.place(root).plan for root in stored)]
    if not (places := [place for plan in plans for place in plan.by_kind.get("COMPENSATE", ())]):
        return []
    steps = turn.executions_of(places)
    works = turn.executions([(turn.place(step.node).children[0].number, step.item) for step in steps])
    return [
        step
        for step, work in zip(steps, works, strict=True)
        if work
        and (work.status == "completed" or turn.place(step.node).settings(configs.Compensate).if_started)
    ]
