"""The advance that moves a run to another graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

from msgspec.structs import replace

from pgdurable_celery.engine import undo
from pgdurable_celery.engine.advance import Advance, stop_of
from pgdurable_celery.engine.state import (
    Changes,
    Event,
    Outcome,
    Resumed,
    Situation,
    State,
    Upgrade,
    Woken,
)
from pgdurable_celery.engine.upgrades.moves import Move
from pgdurable_celery.engine.upgrades.past import Past
from pgdurable_celery.engine.workspace import Workspace
from pgdurable_celery.errors import Refused


def upgrade(run: Situation, state: State, events: Sequence[Event], asked: Upgrade) -> Changes:
    """Move the run to another graph, and apply the events there. Raises `Refused`."""
    if stop_of(run) or run.progress.undo_begun:
        raise Refused("the run is being cancelled or undone")
    before, resumed = Workspace(run, state), [event for event in events if isinstance(event, Resumed)]
    Advance(before).replay(events)
    is_fork = asked.forked_at is not None
    resumes = run.resumes - bool(resumed) if asked.forked_at is None else asked.forked_at
    before.run = replace(run, resumes=resumes)
    bindings = list(({each.key: each for each in state.all_bindings()} | before.changes.bindings).values())
    past = Past(
        *(before.plan, before.executions_of(None), bindings, resumes, is_fork or bool(resumed)),
        *(asked.busy, state.returned_plan, asked.cut, asked.has_undone),
    )
    move = Move(
        past, asked.plan, run.facts.id, run.resumes, (lambda _: None) if is_fork else before.idempotency_key
    )
    numbers = {old.number: new.number for old, new in move.match.new_of.items() if not old.children}
    asks = tuple(
        replace(each, node=numbers[each.node]) for each in before.progress.asks if each.node in numbers
    )
    progress = replace(before.progress, upgrades=before.progress.upgrades + 1, asks=() if is_fork else asks)
    facts = replace(run.facts, plan=asked.plan, edition=asked.edition)
    has_undo = "COMPENSATE" in asked.plan.by_kind
    if asked.original and (shared := _mark_shared(move, before, asked.original)):
        state.share_steps(asked.original, shared)
        run = replace(run, has_shared_steps=True)
    workspace = Workspace(
        replace(run, facts=facts, progress=progress, has_undo=has_undo), cast(State, _Emptied(state))
    )
    workspace.changes.progress, workspace.carried = progress, move.carried
    workspace.changes.moved = numbers
    for returned in move.returned:
        workspace.add_returned(returned)
    for execution in move.executions.values():
        workspace.write(execution)
    for binding in move.bindings.values():
        workspace.write_binding(binding)
    changes = Advance(workspace).apply(moved := list(_as_moved(events, move)), reenters=True)
    # Work whose outcome was among the events was entered again and has ended, so it needs no command.
    ended = {(each.key, each.generation) for each in moved if isinstance(each, Outcome)}
    changes.commands = [
        each for each in changes.commands if (each.execution.key, each.execution.generation) not in ended
    ]
    return changes


def _mark_shared(move: Move, before: Workspace, original: str) -> list[str]:
    """Name the steps with an undo that a fork keeps, and return their names."""
    names = []
    for key, old in move.sources.items():
        kept = move.executions.get(key)
        if kept and kept.status == "completed" and before.place(old.node).kind == "COMPENSATE":
            names.append(undo.shared_name(original, old))
            move.executions[key] = replace(kept, progress=replace(kept.progress, shared_as=names[-1]))
    return names


class _Emptied:
    """The store as it is once a move has wiped the run's state. Its signals are still there."""

    def __init__(self, state: State) -> None:
        self.oldest_signals, self.take_signal, self.vet = state.oldest_signals, state.take_signal, state.vet
        self.leave_shared_steps = state.leave_shared_steps
        self.executions = self.bindings = lambda keys: [None] * len(keys)
        self.executions_of = self.waiters = self.returned_with_undo = self.returned_plan = lambda *_: ()


def _as_moved(events: Sequence[Event], move: Move) -> Iterator[Event]:
    """Translate an event to the new graph. Timers and put-off entries are dropped, since entering makes them anew."""
    moved = {(old.key, old.generation): move.executions.get(key) for key, old in move.sources.items()}
    for event in events:
        if isinstance(event, Woken):
            yield event
        elif (
            isinstance(event, Outcome)
            and not event.passed_at
            and (new := moved.get((event.key, event.generation)))
        ):
            yield replace(event, key=new.key, generation=new.generation)
        elif isinstance(event, Resumed) and event.supplied:
            key, value = event.supplied
            yield from (
                Resumed((new.key, value), carries=False)
                for (old, _), new in moved.items()
                if old == key and new
            )
