"""The dialog of an action on one run, or on all that match a filter."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from msgspec import Struct

from pgdurable_celery.client.runs import Run
from pgdurable_celery.errors import BadValue, DurableError, RunNotFound
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.dialogs.actions import ACTIONS, Action, Signal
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
    #: Those that are acted on, and the descendants that go along with them.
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
        runs, along, left_out = self._survey(action, found, None)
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
            Shown(only, {each.id: action.marks(each) for each in runs}, action.pinned) if runs else None,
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
        done, along = list[Run](), set[str]()
        for first in range(0, len(ids), _BATCH):
            batch = ids[first : first + _BATCH]
            with self.transaction() as connection:
                self.gateway.ask(sightings.lock(batch), connection)
                found = self._matching(action, shown.only | {"ids": batch}, connection)
                survey = self._survey(
                    action,
                    [each for each in found if action.is_as_shown(each, shown.runs[each.id])],
                    connection,
                )
                done += action.apply(survey.runs, connection) if survey.runs else []
                along |= survey.along
        if not done:
            raise DurableError(
                f"Nothing was done, because {'the run has' if action.is_for_one else 'the runs have'} changed since this dialog "
                "was opened. It may have been confirmed already, here or by someone else."
            )
        message = action.outcome(done, texts.counted(len(done)) + _with_children(len(done), along))
        if rest := len(ids) - len(done):
            others = "changed since the dialog was opened" + ", or waited for another signal" * isinstance(
                action, Signal
            )
            message += f" {texts.counted(rest, 'other')} had {others}, and {'was' if rest == 1 else 'were'} left alone."
        return Done(
            message, self.reverse_url("workflows") if action.is_for_one and name == "delete" else None
        )

    def _matching(self, action: Action, only: Conditions, connection: object) -> list[Seen]:
        return self.gateway.ask(
            sightings.matching(only, _MOST, with_signals=isinstance(action, Signal)), connection
        )

    def _survey(self, action: Action, found: list[Seen], connection: object) -> Survey:
        refused = {each.id: why for each in found if (why := action.refusal(each))}
        runs = [each for each in found if each.id not in refused]
        descendants = self.gateway.ask(
            sightings.descendants([each.id for each in runs], 10 * MAX_COUNT), connection
        )
        refused = action.further_refusals(runs, descendants, connection) | refused
        reached = defaultdict(list)
        for each in filter(action.reaches, descendants):
            reached[each.parent_id].append(each.id)
        along, parents = set[str](), [each.id for each in runs if each.id not in refused]
        while parents:
            along.update(children := reached.pop(parents.pop(), []))
            parents += children
        rest = [each for each in found if each.id not in along]
        left_out = Counter(refused[each.id] for each in rest if each.id in refused)
        return Survey([each for each in rest if each.id not in refused], along, left_out)
