"""The asks that a run has taken and not answered. One fails once work after it has failed, and no reply is left to be reached."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from pgdurable_celery.engine.state import Emitted, Execution, OpenAsk
from pgdurable_celery.engine.workspace import Workspace
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import streams
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.values import Value

#: Older ones can still be answered, and fail when the run ends.
_MAX_OPEN = 1000
_SIDE_BY_SIDE = {"JOIN", "RACE"}
_LOST_RACE = NodeError("Abandoned", "the branch that was to reply has lost its race")


def take(workspace: Workspace, ask: str, wait: Execution) -> None:
    _keep(workspace, [*workspace.progress.asks, OpenAsk(ask, *wait.key)][-_MAX_OPEN:])


def answer(workspace: Workspace, ask: str, value: Value, reply: Execution) -> None:
    _keep(workspace, (each for each in workspace.progress.asks if each.id != ask))
    workspace.changes.emitted.append(Emitted(streams.of_answer(ask), value, *reply.key))


def note_end(workspace: Workspace, ended: Execution) -> None:
    place = workspace.place(ended.node)
    race = place.parent if place.parent and place.parent.kind == "RACE" else None
    if ended.error and ended.error.node == place.id:
        error = replace(ended.error, traceback=None, exception=None)
    elif race and any(race.contains(each) and not place.contains(each) for each in _replies(place)):
        error = ended.error or _LOST_RACE
    else:
        return
    asks = workspace.progress.asks
    _keep(
        workspace,
        (replace(each, error=error) if _leads_to(workspace, each, ended) else each for each in asks),
    )


def note_entry(workspace: Workspace, step: Execution) -> None:
    place = workspace.place(step.node)

    def is_over(ask: OpenAsk) -> bool:
        if (
            ask.node,
            ask.item,
        ) == step.key:  # It waits for the next. With no failure, it may answer several together.
            return True
        return (
            bool(ask.error)
            and _leads_to(workspace, ask, step)
            and not _may_reply(workspace.find(ask.node), place)
        )

    _close(workspace, is_over)


def fail_inside(workspace: Workspace, loop: Execution, error: NodeError) -> None:
    """A loop has absorbed a failure, and will skip the replies of this iteration."""
    place = workspace.place(loop.node)

    def is_inside(ask: OpenAsk) -> bool:
        wait = workspace.find(ask.node)
        is_in_item = ask.item[: len(loop.item)] == loop.item
        return bool(wait and is_in_item and any(up.number == place.number for up in wait.ancestors()))

    _close(workspace, is_inside, error)


def fail_all(workspace: Workspace, error: NodeError | None) -> None:
    _close(workspace, lambda _: True, error)


def _close(workspace: Workspace, is_over: Callable[[OpenAsk], bool], error: NodeError | None = None) -> None:
    if not (closed := [each for each in workspace.progress.asks if is_over(each)]):
        return
    _keep(workspace, (each for each in workspace.progress.asks if each not in closed))
    still_open = {each.id for each in workspace.progress.asks}  # One signal can wake several nodes.
    for each in closed:
        if (cause := error or each.error) and each.id not in still_open:
            value = Value(msgspec.to_builtins(cause))
            workspace.changes.emitted.append(
                Emitted(streams.of_answer(each.id), value, each.node, each.item, True)
            )


def _keep(workspace: Workspace, asks: Iterable[OpenAsk]) -> None:
    workspace.changes.progress = replace(workspace.progress, asks=tuple(asks))


def _replies(near: Place) -> list[Place]:
    return near.plan.by_kind.get("REPLY", [])


def _leads_to(workspace: Workspace, ask: OpenAsk, step: Execution) -> bool:
    wait, shared = workspace.find(ask.node), min(len(ask.item), len(step.item))
    return ask.item[:shared] == step.item[:shared] and not (
        wait and _is_beside(wait, workspace.place(step.node))
    )


def _is_beside(wait: Place, other: Place) -> bool:
    """Whether they are in branches that do not wait for each other."""
    common = next((up for up in wait.ancestors() if up.contains(other)), None)
    if not (common and common.kind in _SIDE_BY_SIDE):
        return False
    own, theirs = common.branch_to(wait), common.branch_to(other)
    return bool(own and theirs and not theirs.comes_after(own))


def _may_reply(wait: Place | None, step: Place) -> bool:
    """Whether a reply may yet be reached from a step. Nothing can be said of a graph that a task has yet to return."""
    if not (wait and wait.plan is step.plan and (replies := _replies(wait))):
        return True
    unordered = [
        up for up in step.ancestors() if up.kind in {*_SIDE_BY_SIDE, "MAP", "LOOP"} and not up.contains(wait)
    ]
    first = min(each.number for each in (step, *unordered))
    return any(each.number >= first and not _is_beside(wait, each) for each in replies)
