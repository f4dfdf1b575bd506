"""Asking for upgrades, of one run or of a batch."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from pgdurable_celery.client.calls import Client
from pgdurable_celery.errors import GraphError, Refused
from pgdurable_celery.graph.envelope import Named, is_name, to_envelope
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.store.clients import moves

#: For how long a call waits for workers to make the moves that it has asked for.
_PATIENCE = 5


@dataclass
class UpgradeReport:
    """The ids of the runs, by what became of them, or would."""

    upgraded: list[str] = field(default_factory=list)
    #: They are on that graph already.
    unchanged: list[str] = field(default_factory=list)
    #: By the reason.
    refused: dict[str, list[str]] = field(default_factory=dict)
    #: Those of `upgraded` that no worker has moved yet. A failed run moves when it is resumed.
    pending: list[str] = field(default_factory=list, compare=False)
    #: Each new step, with how many runs are past it, and so will not run it.
    new_steps: dict[str, int] = field(default_factory=dict, compare=False)

    @property
    def notes(self) -> list[str]:
        return [
            f"New step: {name}" + f", which {past:,} run(s) are past and will not run" * bool(past)
            for name, past in self.new_steps.items()
        ]

    def __str__(self) -> str:
        refusals = [f"{len(ids):,} refused, such as {ids[0]}: {why}" for why, ids in self.refused.items()]
        pending = [f"{len(self.pending):,} of those have yet to be moved by a worker"] * bool(self.pending)
        counts = f"{len(self.upgraded):,} upgraded, {len(self.unchanged):,} unchanged"
        return "\n".join([counts, *pending, *refusals, *self.notes])


class Target(NamedTuple):
    envelope: str
    workflow: str | None


async def target_of(
    client: Client, given: Named | NodeLike | None, connection: object, workflow: str | None = None
) -> Target:
    """The graph that is given, or else the `workflow`. A name stands for the definition that workers have published."""
    if isinstance(given, Named):
        return Target(given.envelope, given.name or None)
    if is_name(given):
        workflow = given.strip()
    elif given is not None:
        return Target(to_envelope(given), None)
    if not workflow:
        raise GraphError("the run has no workflow whose current definition it could move to; give a graph")
    return Target(await client._ask(moves.definition(workflow), connection), workflow)


async def upgrade(
    client: Client,
    ids: list[str],
    target: Target,
    report: UpgradeReport,
    *,
    dry_run: bool,
    connection: object,
) -> None:
    movable, refusals = [], {}
    for run in await client._ask(moves.wholes(ids, target.envelope), connection):
        try:
            if run.is_on_target:
                report.unchanged.append(run.id)
            else:
                for name, is_behind in run.try_upgrade(target.envelope).items():
                    report.new_steps[name] = report.new_steps.get(name, 0) + is_behind
                movable.append(run.id)
        except Refused as refusal:
            refusals[run.id] = str(refusal)
    if movable and not dry_run:
        asked = await client._ask(moves.upgrade(movable, *target), connection)
        refusals |= dict.fromkeys(set(movable).difference(asked), "the run has ended")
        pending, refused = await settled(client, asked, connection)
        report.pending += pending
        refusals |= refused
    report.upgraded += [run_id for run_id in movable if run_id not in refusals]
    for run_id, why in refusals.items():
        report.refused.setdefault(why, []).append(run_id)


async def settled(client: Client, ids: list[str], connection: object) -> tuple[list[str], dict[str, str]]:
    """Wait a little for workers to make the moves. Returns the runs that have yet to move, and the workers' refusals."""
    give_up_at = time.monotonic() + _PATIENCE
    while True:
        pending, is_moving, refusals = await client._ask(moves.unsettled(ids), connection)
        if not is_moving or time.monotonic() >= give_up_at:
            return pending, refusals
        await client._sleep(0.02)


async def at_rest(client: Client, run_id: str, connection: object) -> moves.Whole | None:
    """A run, once a worker has taken in the steps that it has finished, if that comes soon."""
    give_up_at = time.monotonic() + _PATIENCE
    while (found := await client._ask(moves.wholes([run_id], None), connection)) and found[0].has_unfolded:
        if time.monotonic() >= give_up_at:
            break
        await client._sleep(0.05)
    return next(iter(found), None)
