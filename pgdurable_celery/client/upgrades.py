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

    def __str__(self) -> str:
        refusals = [f"{len(ids):,} refused, such as {ids[0]}: {why}" for why, ids in self.refused.items()]
        return "\n".join([f"{len(self.upgraded):,} upgraded, {len(self.unchanged):,} unchanged", *refusals])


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
                run.try_upgrade(target.envelope)
                movable.append(run.id)
        except Refused as refusal:
            refusals[run.id] = str(refusal)
    if movable and not dry_run:
        asked = await client._ask(moves.upgrade(movable, *target), connection)
        refusals |= dict.fromkeys(set(movable).difference(asked), "the run has ended")
        refusals |= await _settled(client, asked, connection)
    report.upgraded += [run_id for run_id in movable if run_id not in refusals]
    for run_id, why in refusals.items():
        report.refused.setdefault(why, []).append(run_id)


async def _settled(client: Client, ids: list[str], connection: object) -> dict[str, str]:
    """Wait a little for workers to make the moves, and return their refusals. A run may have gone on since the client read it."""
    give_up_at = time.monotonic() + _PATIENCE
    while True:
        is_moving, refusals = await client._ask(moves.unsettled(ids), connection)
        if not is_moving or time.monotonic() >= give_up_at:
            return refusals
        await client._sleep(0.02)


async def at_rest(client: Client, run_id: str, connection: object) -> moves.Whole | None:
    """A run, once a worker has taken in the steps that it has finished, if that comes soon."""
    give_up_at = time.monotonic() + _PATIENCE
    while (found := await client._ask(moves.wholes([run_id], None), connection)) and found[0].has_unfolded:
        if time.monotonic() >= give_up_at:
            break
        await client._sleep(0.05)
    return next(iter(found), None)
