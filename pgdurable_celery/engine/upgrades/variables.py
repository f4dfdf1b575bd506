"""A function's variables in a fork or an upgrade. A graph binds a name once, but a variable may change many times."""

from __future__ import annotations

import dataclasses

from pgdurable_celery.engine.upgrades.past import Position, name_of
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph.checks import paths_read_by
from pgdurable_celery.graph.plan import COMPILED_NAME, Place, Plan


def unset_by_fork(position: Position) -> set[str | None]:
    """A name that is unset gets the value of the last step that binds it and is kept. Raises `Refused` if that may be wrong."""
    start, plan = position.start, position.past.plan
    if not start or "BLOCK" not in plan.by_kind:
        return {each.name for each in position.redone}
    begun = {node for node, _ in Position(dataclasses.replace(position.past, cut=None)).begun}
    if start.number not in begun and any(up.kind == "LOOP" for up in start.ancestors()):
        raise Refused(
            f"the loop has gone on since {name_of(start)}, and only its last iteration is kept; fork from before the loop"
        )

    def has_bound(place: Place) -> bool:
        """Since the step of the fork. An earlier iteration of a loop around that step came before it."""
        has_completed = any(each.status == "completed" for each in position.stored[place.number].values())
        loops = [up for up in place.ancestors() if up.kind == "LOOP" and up in position.redone]
        return any(up.number in begun for up in loops) or (has_completed and place.number in begun)

    changed = {each.name for each in position.redone if each.name and has_bound(each)}
    for name in changed:
        binders = plan.binders[name]
        is_in_loop = any(up.kind == "LOOP" for each in binders for up in each.ancestors())
        if is_in_loop and binders[0].number < start.number and _is_needed(name, position.redone, start):
            raise Refused(
                f"a loop has changed {'its position' if name.startswith(COMPILED_NAME) else name} since {name_of(start)}, and "
                "the earlier value is not kept; fork from the step that failed, or from before the loop's variables are set"
            )
    return {*changed}


def check_new(plan: Plan, known: set[str], behind: set[Place]) -> None:
    """Refuse a new variable that gets its first value behind the run, and is read on its way, perhaps in the next iteration."""
    unset = {
        name: first for name, (first, *_) in plan.binders.items() if name not in known and first in behind
    }
    for reader in plan.places if "BLOCK" in plan.by_kind else ():
        for name in unset.keys() & paths_read_by(reader):
            loops = (up for up in reader.ancestors() if up.kind == "LOOP" and up not in behind)
            if (reader not in behind and not reader.undo_of) or any(
                not up.contains(unset[name]) for up in loops
            ):
                raise Refused(
                    f"{name_of(reader)} is ahead and needs the name {name!r}, which this run never bound"
                )


def _is_needed(name: str, redone: set[Place], start: Place) -> bool:
    first = min(
        (each for each in redone if each.name == name or name in paths_read_by(each)),
        key=lambda each: each.number,
    )
    is_set_anew = start.contains(first) or name.startswith(COMPILED_NAME)
    return name in paths_read_by(first) or not is_set_anew
