"""Ending a run that failed or was cancelled: its undo steps run first, latest step first."""

from __future__ import annotations

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.state import Ending, Entry, Execution, Key, Progress
from pgdurable_celery.engine.workspace import Workspace
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import MAX_NODES


def begin(workspace: Workspace, ending: Ending) -> None:
    # Each undo is written now, pointing to the next, so that no later step reads the whole list.
    following: Key | None = None
    steps = _steps_to_undo(workspace)
    kept = set(workspace.state.leave_shared_steps()) if workspace.run.has_shared_steps else set()
    for step in sorted(steps, key=lambda step: step.progress.order):
        if shared_name(workspace.run.facts.id, step) in kept:
            continue
        place = workspace.place(step.node).children[1]
        undo = workspace.new_execution(place, step.item, lineage.descend(step.generation, place), "pending")
        following = workspace.write(replace(undo, progress=Progress(next_undo=following))).key
    if steps:  # Even with nothing to undo: it has given those steps up, and so cannot be resumed.
        workspace.changes.progress = replace(workspace.progress, undo_begun=ending)
    if following and workspace.run.has_children:
        # The children that it has just abandoned are undone first. The store keeps this entry back until they have been.
        first = workspace.execution(workspace.place(following[0]), following[1])
        workspace.wait(
            replace(first, progress=Progress(is_resumed=True)), is_put_off=True, due_at=workspace.run.now
        )
    else:
        _go_on(workspace, following, ending)


def shared_name(run_id: str, step: Execution) -> str:
    """What a run and its forks call one of its steps, whatever graphs they are on."""
    return step.progress.shared_as or f"{run_id}:{step.progress.order}"


def step_ended(workspace: Workspace, undo: Execution) -> None:
    """A failed undo is noted, and the others still run."""
    ending = workspace.progress.undo_begun
    assert ending
    if undo.error:
        ending = replace(ending, undo_failed=True)
        workspace.changes.progress = replace(workspace.progress, undo_begun=ending)
    _go_on(workspace, undo.progress.next_undo, ending)


def _go_on(workspace: Workspace, following: Key | None, ending: Ending) -> None:
    if following is None:
        workspace.changes.ending = ending
    else:
        undo = workspace.execution(workspace.place(following[0]), following[1])
        workspace.schedule(Entry(undo.node, undo.item, undo.generation, is_resumed=True))


def _steps_to_undo(workspace: Workspace) -> list[Execution]:
    plans = [each.plan for each in workspace.changes.returned]
    if workspace.run.has_undo:
        stored = workspace.state.returned_with_undo() if workspace.progress.last_node > MAX_NODES else ()
        plans += [workspace.plan, *(workspace.place(root).plan for root in stored)]
    if not (places := [place for plan in plans for place in plan.by_kind.get("COMPENSATE", ())]):
        return []
    steps = workspace.executions_of(places)
    works = workspace.executions(
        [(workspace.place(step.node).children[0].number, step.item) for step in steps]
    )
    return [
        step for step, work in zip(steps, works, strict=True) if work and _is_needed(workspace, step, work)
    ]


def _is_needed(workspace: Workspace, step: Execution, work: Execution) -> bool:
    config = workspace.place(step.node).settings(configs.Compensate)
    if config.duties:
        return bool((duties := workspace.names(step).lookup(config.duties)) and duties.data)
    return work.status == "completed" or config.if_started
