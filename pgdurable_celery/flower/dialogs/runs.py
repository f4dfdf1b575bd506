"""The dialog of an action on one run, or on all that match a filter."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import psycopg
from msgspec import Struct

from pgdurable_celery.client.runs import Run
from pgdurable_celery.errors import BadValue, DurableError, RunNotFound
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.dialogs.actions import ACTIONS, Action
from pgdurable_celery.flower.dialogs.base import Dialog, Done, Proposal
from pgdurable_celery.flower.filtering import MAX_COUNT, Filtered
from pgdurable_celery.store.clients import filters, sightings
from pgdurable_celery.store.clients.filters import STATUSES, Conditions
from pgdurable_celery.store.clients.sightings import Seen

#: How many runs one dialog can carry, and how many of them one transaction acts on.
_MOST, _BATCH = 10_000, 200


class Shown(Struct):
    #: The filter, with its ages turned into times.
    only: dict[str, Any]
    #: The marks of each run, the oldest first.
    runs: dict[str, list[str]]
    pinned: dict[str, str]


class Survey(NamedTuple):
    #: The matches that are acted on, and the descendants that go along. Some may be both.
    runs: list[Seen]
    along: set[str]
    left_out: Counter[str]


def _with_children(count: int, along: set[str]) -> str:
    return f" and {'its' if count == 1 else 'their'} {texts.counted(len(along), 'child', 'children')}" * bool(
        along
    )


class OfRuns(Filtered, Dialog):
    """Its path has a run's id or `all`, and the action."""

    SHOWN = Shown

    def propose(self, *path: str) -> Proposal:
        which, name = path
        action = ACTIONS[name](self, is_for_one=which != "all")
        only = {"ids": [which]} if action.is_for_one else self.conditions()
        if not only:
            raise BadValue("Choose some runs first: this does not act on every run there is.")
        statuses: Any = only.get("status", STATUSES)
        found = self._matching(
            action, only | {"status": [each for each in statuses if each in action.STATUSES]}, None
        )
        accepted, along, left_out = self._survey(action, found, None)
        runs = [each for each in accepted if each.id not in along]
        for status in (each for each in statuses if each not in action.STATUSES):
            count = self.gateway.ask(filters.count(only | {"status": [status]}, MAX_COUNT))
            left_out += Counter({action.refusal(Seen("", status)) or "": count})
        if action.is_for_one and not (runs or left_out):
            raise RunNotFound(which)
        states = Counter("paused" if each.paused else each.status for each in runs)
        whom = (
            "It"
            if action.is_for_one
            else " and ".join(f"{count:,} {state}" for state, count in states.most_common())
        )
        whom += "" if action.is_for_one else " run" + "s" * (len(runs) > 1)
        proposal = Proposal(
            f"{name.title()} {'this run' if action.is_for_one else 'all that match'}",
            " ".join(filter(None, (*(each.workflow for each in found), which)))
            if action.is_for_one
            else f"Runs with {self.described()}",
            f"{whom}{_with_children(len(runs), along)} {action.WILL}." if runs else "Nothing can be done.",
            Shown(only, {each.id: action.marks(each) for each in accepted}, action.pinned) if runs else None,
            [action.NOTE] if runs and action.NOTE else [],
            [
                f"{'This run' if action.is_for_one else texts.counted(count)}: {why}."
                for why, count in left_out.most_common()
            ],
            [f"These are among the newest {_MOST:,} that match. Do it again for the rest."]
            * (len(found) == _MOST),
            is_destructive=action.IS_DESTRUCTIVE,
        )
        if runs:
            action.finish(proposal, runs)
        return proposal

    def confirm(self, shown: Shown, *path: str) -> Done:
        which, name = path
        action = ACTIONS[name](self, is_for_one=which != "all")
        action.pinned, ids = shown.pinned, list(shown.runs)
        acted, along, trouble = list[Run](), set[str](), ""
        for first in range(0, len(ids), _BATCH):
            try:
                more, reached = self._act(action, shown, ids[first : first + _BATCH])
            except (DurableError, psycopg.Error) as error:
                if not acted:
                    raise
                ids, trouble = (
                    ids[:first],
                    f" Then it stopped, with {texts.counted(len(ids) - first)} to go: {error}",
                )
                break
            acted, along = acted + more, along | reached
        done = [each for each in acted if each.id not in along]
        if not done:
            raise DurableError(
                f"Nothing was done, because {'the run has' if action.is_for_one else 'the runs have'} changed since this dialog "
                "was opened. It may have been confirmed already, here or by someone else."
            )
        message = action.outcome(done, texts.counted(len(done)) + _with_children(len(done), along))
        if rest := len(set(ids) - along - {each.id for each in done}):
            verb = "was" if rest == 1 else "were"
            message += f" {texts.counted(rest, 'other')} had {action.OTHERS_HAD}, and {verb} left alone."
        return Done(
            message + trouble,
            self.reverse_url("workflows") if action.is_for_one and name == "delete" else None,
        )

    def _act(self, action: Action, shown: Shown, ids: list[str]) -> tuple[list[Run], set[str]]:
        with self.transaction() as connection:
            self.gateway.ask(sightings.lock(ids), connection)
            found = self._matching(action, shown.only | {"ids": ids}, connection)
            unchanged = [each for each in found if action.is_as_shown(each, shown.runs[each.id])]
            runs, along, _ = self._survey(action, unchanged, connection)
            return (
                (action.apply(runs, connection), action.reached(along, connection)) if runs else ([], set())
            )

    def _matching(self, action: Action, only: Conditions, connection: object) -> list[Seen]:
        return self.gateway.ask(
            sightings.matching(only, _MOST, with_signals=action.READS_SIGNALS), connection
        )

    def _survey(self, action: Action, found: list[Seen], connection: object) -> Survey:
        refused = {each.id: why for each in found if (why := action.refusal(each))}
        runs = [each for each in found if each.id not in refused]
        family = sightings.descendants([each.id for each in runs], 10 * MAX_COUNT)
        descendants = self.gateway.ask(family, connection) if action.READS_DESCENDANTS else []
        refused = action.further_refusals(runs, descendants, connection) | refused
        children = defaultdict(list)
        for each in descendants:
            children[each.parent_id].append(each)
        runs = [each for each in runs if each.id not in refused]
        along, parents = set[str](), list(runs)
        while parents:
            parent = parents.pop()
            reached = [each for each in children.pop(parent.id, []) if action.reaches(each, parent)]
            along.update(each.id for each in reached)
            parents += reached
        return Survey(
            runs,
            along,
            Counter(refused[each.id] for each in found if each.id in refused and each.id not in along),
        )
