"""What can be done to runs: whom each action leaves out and why, whom it reaches, and how it is done."""

from __future__ import annotations

import hashlib
import warnings
from collections import Counter, defaultdict
from typing import ClassVar

import msgspec

from pgdurable_celery.client import upgrades
from pgdurable_celery.client.calls import run_to_end
from pgdurable_celery.client.runs import NOT_GIVEN, Run
from pgdurable_celery.client.upgrades import Target, UpgradeReport
from pgdurable_celery.errors import DurableError
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.dialogs.base import Field, Proposal, dialog_key
from pgdurable_celery.flower.handlers import Page
from pgdurable_celery.store.clients import filters, moves, sightings
from pgdurable_celery.store.clients.queries import LIVE
from pgdurable_celery.store.clients.sightings import Seen

_ENDED = "ended already"
_UNDONE = "undone after failing. Fork from the first step that was undone"


class Action:
    """One use of an action, by one request."""

    #: The statuses in which it may apply.
    STATUSES: ClassVar[tuple[str, ...]] = (*LIVE,)
    WILL: ClassVar[str]
    DONE: ClassVar[str]
    NOTE: ClassVar[str] = ""
    IS_DESTRUCTIVE: ClassVar[bool] = False
    #: Why a confirmation may leave out a run that was shown.
    OTHERS_HAD: ClassVar[str] = "changed since the dialog was opened"
    #: What it needs to know of runs, besides their states.
    READS_DESCENDANTS: ClassVar[bool] = True
    READS_SIGNALS: ClassVar[bool] = False

    def __init__(self, page: Page, *, is_for_one: bool) -> None:
        self.page, self.durable, self.is_for_one = page, page.durable, is_for_one
        #: What a confirmation relies on, beside the runs. A proposal fills it in.
        self.pinned: dict[str, str] = {}

    def refusal(self, run: Seen) -> str | None:
        """Why a run is left out, and what to do about that, in words that fit one run or many."""
        return None if run.is_live else _ENDED

    def reaches(self, child: Seen, parent: Seen) -> bool:
        """Whether it passes from a run to a child."""
        return False

    def reached(self, children: set[str], connection: object) -> set[str]:
        """Of those that it should have passed to, the ones that it has."""
        return children

    def further_refusals(
        self, runs: list[Seen], descendants: list[Seen], connection: object
    ) -> dict[str, str]:
        return {}

    def marks(self, run: Seen) -> list[str]:
        """A confirmation acts on a run only if it still has one of the marks that it had in the proposal."""
        return [run.ending or ""]

    def is_as_shown(self, run: Seen, marks: list[str]) -> bool:
        return not set(marks).isdisjoint(self.marks(run))

    def finish(self, proposal: Proposal, runs: list[Seen]) -> None:
        """Add its own fields and notes."""

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        raise NotImplementedError

    def outcome(self, done: list[Run], whom: str) -> str:
        """This is called after the commit."""
        return f"{self.DONE} {whom}."


class Pause(Action):
    WILL, DONE = "will be paused", "Paused"
    NOTE = "What is running finishes. No other step starts until a resume."

    def refusal(self, run: Seen) -> str | None:
        return "paused already" if run.paused else super().refusal(run)

    def reaches(self, child: Seen, parent: Seen) -> bool:
        return child.is_live

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        return self.durable.pause(ids=runs, connection=connection)


class Resume(Action):
    STATUSES, WILL, DONE = (*LIVE, "failed"), "will go on", "Resumed"
    _warning = ""

    def refusal(self, run: Seen) -> str | None:
        if run.is_live:
            return None if run.paused else "neither paused nor failed"
        if run.status != "failed":
            return f"{run.status}. Fork to do a part again"
        if run.parent_id and not (run.is_detached or self.is_for_one or run.has_undone):
            return "started by a parent, which would not take the result. Resume the parent, and its children go on with it"
        return _UNDONE if run.has_undone else None

    def reaches(self, child: Seen, parent: Seen) -> bool:
        return child.paused and parent.paused

    def finish(self, proposal: Proposal, runs: list[Seen]) -> None:
        if any(each.status == "failed" for each in runs):
            proposal.notes.append("Finished steps are kept, and the step that failed is tried again.")
            proposal.fields += [
                Field("data", "To skip that step, give its result as JSON", "json")
            ] * self.is_for_one

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        if not self.is_for_one:
            return self.durable.resume(ids=runs, connection=connection)
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            result = self.page.json_argument("data") or NOT_GIVEN
            run = Run(self.page.gateway, runs[0].id).resume(result=result, connection=connection)
        self._warning = "".join(f" Note that {each.message}." for each in notes)
        return [run]

    def outcome(self, done: list[Run], whom: str) -> str:
        return super().outcome(done, whom) + self._warning


class Cancel(Action):
    WILL, DONE, IS_DESTRUCTIVE = "will be cancelled", "Cancelled", True
    NOTE = "No further step starts, and undo steps are run. A cancel is final. A child goes on if another run waits for it."

    def refusal(self, run: Seen) -> str | None:
        return super().refusal(run) or ("being cancelled already" if run.is_cancelled else None)

    def reaches(self, child: Seen, parent: Seen) -> bool:
        return child.is_live and not child.is_detached

    def reached(self, children: set[str], connection: object) -> set[str]:
        """A child goes on if another run waits for it."""
        found = self.page.gateway.ask(sightings.matching({"ids": list(children)}, len(children)), connection)
        return {each.id for each in found if each.is_cancelled}

    def finish(self, proposal: Proposal, runs: list[Seen]) -> None:
        proposal.fields.append(Field("reason", "Reason"))

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        return self.durable.cancel(
            self.page.argument("reason") or "Cancelled in Flower", ids=runs, connection=connection
        )

    def outcome(self, done: list[Run], whom: str) -> str:
        undoing = self.durable.count(ids=done, status=LIVE)
        return (
            f"Cancelling {whom}. Undo steps come first for {undoing:,}."
            if undoing
            else super().outcome(done, whom)
        )


class Delete(Action):
    STATUSES, WILL, DONE, IS_DESTRUCTIVE = (
        ("completed", "failed", "cancelled"),
        "will be erased for good",
        "Erased",
        True,
    )

    def refusal(self, run: Seen) -> str | None:
        return "still live. Cancel first, or wait for the end" if run.is_live else None

    def reaches(self, child: Seen, parent: Seen) -> bool:
        return True

    def further_refusals(
        self, runs: list[Seen], descendants: list[Seen], connection: object
    ) -> dict[str, str]:
        parents, refused = {each.id: each.parent_id for each in descendants}, dict[str, str]()
        for live in (each for each in descendants if each.is_live):
            above = live.parent_id
            while above and above not in refused:
                refused[above], above = (
                    "with a descendant that is still live. Cancel that first, or wait",
                    parents.get(above),
                )
        return refused

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        return self.durable.delete(ids=runs, connection=connection)


class Signal(Action):
    WILL, DONE = "will be sent the signal", "Sent the signal to"
    OTHERS_HAD = f"{Action.OTHERS_HAD}, or waited for another signal"
    READS_DESCENDANTS, READS_SIGNALS = False, True
    _is_kept = False

    def refusal(self, run: Seen) -> str | None:
        if run.is_live and not (run.signals or self.is_for_one):
            return "waiting for no signal. To have one kept for later, send it from a run's own page"
        return super().refusal(run)

    def marks(self, run: Seen) -> list[str]:
        return [texts.as_json(each) for each in run.signals]

    def is_as_shown(self, run: Seen, marks: list[str]) -> bool:
        """The very wait that was shown must still be there, or the signal would pass a later one."""
        shown = [each for each in marks if tuple(msgspec.json.decode(each)[:2]) == self._address(run)]
        self._is_kept = self.is_for_one and not shown
        return self._is_kept or super().is_as_shown(run, shown)

    def _address(self, run: Seen) -> tuple[str, str | None]:
        chosen: tuple[str, str | None] | None = self.page.exact_argument("wait", tuple[str, str | None])
        typed = self.page.argument("name") or "", self.page.argument("match")
        alike = (
            (each.name, each.match)
            for each in run.signals
            if (each.name.strip(), each.match and each.match.strip()) == typed
        )
        return chosen or next(alike, typed)

    def finish(self, proposal: Proposal, runs: list[Seen]) -> None:
        waiting = Counter(
            address
            for run in runs
            for address in dict.fromkeys((each.name, each.match) for each in run.signals)
        )
        if self.is_for_one:
            wanted = self.page.exact_argument("of", tuple[str, str | None])
            name, match = wanted or next(iter(waiting), ("", None))
            proposal.awaited = [(name, match or "") for name, match in waiting]
            proposal.fields += [
                Field(
                    "name", "Name", value=name, options={name: "" for name, _ in waiting}, is_required=True
                ),
                Field("match", "Match, if the node waits for one", value=match or ""),
            ]
        else:
            options = {
                texts.as_json(
                    [name, match]
                ): f"{name}{f' with the match {match}' if match else ''}: {texts.counted(count)}"
                for (name, match), count in waiting.most_common(200)
            }
            proposal.effect = (
                f"Of {texts.counted(len(runs))}, those that wait for this signal now will be sent it."
            )
            proposal.fields.append(Field("wait", "Signal", "choice", options=options))
        proposal.fields.append(Field("data", "Data, as JSON", "json"))

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        (name, match), data = self._address(runs[0]), self.page.json_argument("data")
        return self.durable.signal(
            name,
            data,
            match=match,
            key=dialog_key(self.page),
            keep=self._is_kept,
            ids=runs,
            connection=connection,
        )

    def outcome(self, done: list[Run], whom: str) -> str:
        return super().outcome(done, whom) + " It is kept until a node waits for it." * self._is_kept


class Upgrade(Action):
    STATUSES, WILL = (*LIVE, "failed"), "will move to the current definition"
    NOTE = "Finished steps are kept, and never run again."
    READS_DESCENDANTS = False

    def __init__(self, page: Page, *, is_for_one: bool) -> None:
        super().__init__(page, is_for_one=is_for_one)
        self._trial = UpgradeReport()
        self._targets: dict[str, Target] = {}

    def refusal(self, run: Seen) -> str | None:
        if run.status in {"completed", "cancelled"}:
            return f"{run.status}. Fork to go on with the current definition"
        if not run.workflow:
            return "of no workflow, so there is no definition to move to"
        return _UNDONE if run.has_undone else None

    def further_refusals(
        self, runs: list[Seen], descendants: list[Seen], connection: object
    ) -> dict[str, str]:
        published = self.page.gateway.ask(filters.published_names(), connection)
        known = [each for each in runs if each.workflow in published]
        report = self._trial = self._upgrade(known, connection, dry_run=True)
        return (
            {
                each.id: "of a workflow that no worker has published"
                for each in runs
                if each.workflow not in published
            }
            | dict.fromkeys(report.unchanged, "on the current definition already")
            | {run_id: f"refused, since {why}" for why, ids in report.refused.items() for run_id in ids}
        )

    def finish(self, proposal: Proposal, runs: list[Seen]) -> None:
        proposal.notes += [f"{each}." for each in self._trial.notes] or ["The definition has no new step."]

    def apply(self, runs: list[Seen], connection: object) -> list[Run]:
        return [
            Run(self.page.gateway, each) for each in self._upgrade(runs, connection, dry_run=False).upgraded
        ]

    def outcome(self, done: list[Run], whom: str) -> str:
        pending, refused = run_to_end(upgrades.settled(self.durable, [each.id for each in done], None))
        moved = len(done) - len(pending) - len(refused)
        said = {
            f"Upgraded {texts.counted(moved)}.": moved,
            f"{texts.counted(len(pending))} will move once a worker is free or, after a failure, at the resume.": pending,
            f"A worker refused {texts.counted(len(refused))}: {min(refused.values(), default='')}.": refused,
        }
        return " ".join(text for text, holds in said.items() if holds)

    def _upgrade(self, runs: list[Seen], connection: object, *, dry_run: bool) -> UpgradeReport:
        report, by_workflow = UpgradeReport(), defaultdict(list)
        for each in runs:
            by_workflow[each.workflow or ""].append(each.id)
        for name, ids in by_workflow.items():
            if name not in self._targets:
                self._targets[name] = Target(
                    pinned_definition(self.page, name, self.pinned, connection), name
                )
            for first in range(0, len(ids), 200):
                batch = ids[first : first + 200]
                run_to_end(
                    upgrades.upgrade(
                        self.durable,
                        batch,
                        self._targets[name],
                        report,
                        dry_run=dry_run,
                        connection=connection,
                    )
                )
        return report


def pinned_definition(page: Page, name: str, pinned: dict[str, str], connection: object = None) -> str:
    """A workflow's current graph. It is noted in `pinned`, or else must be the one that is noted there."""
    envelope = page.gateway.ask(moves.definition(name), connection)
    digest = hashlib.sha256(envelope.encode()).hexdigest()
    if pinned.setdefault(name, digest) != digest:
        raise DurableError(
            f"A deploy has changed {name} since this dialog was opened. Open it again to see what that means."
        )
    return envelope


ACTIONS: dict[str, type[Action]] = {
    "signal": Signal,
    "pause": Pause,
    "resume": Resume,
    "upgrade": Upgrade,
    "cancel": Cancel,
    "delete": Delete,
}
