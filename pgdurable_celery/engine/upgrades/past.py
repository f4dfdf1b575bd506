"""What a run has done so far, as a move to another graph reads it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Binding, Execution, Item, Key
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import WRAPPERS, Place, Plan


@dataclass
class Past:
    plan: Plan
    executions: Iterable[Execution]
    bindings: Sequence[Binding]
    #: The count of resumes that its generations include.
    resumes: int
    #: It has ended, so what had not completed is to be done again.
    reopens: bool
    #: The work that has an attempt under way.
    busy: Collection[Key]
    returned_plan: Callable[[int], Plan | None]
    #: For a fork: the name of the step from which all is done again.
    cut: str | None = None
    has_undone: bool = False


def name_of(place: Place) -> str:
    """For a refusal."""
    if place.config.source:
        return f"`{place.config.source}`"
    return repr(place.label) if place.label else f"{place.title or place.kind} (node {place.id})"


def _names_called(place: Place) -> tuple[str, str]:
    called: str = getattr(place.config, "task", None) or getattr(place.config, "workflow", None) or ""
    return called, called.rpartition(".")[2]


class Position:
    """The executions of the run's own graph that count now, and those of them that are still to end."""

    def __init__(self, past: Past) -> None:
        self.past = past
        self.begun: dict[Key, Execution] = {}
        self.open: set[Key] = set()
        self.stored: dict[int, dict[Item, Execution]] = defaultdict(dict)
        for each in past.executions:
            self.stored[each.node][each.item] = each
        #: What a fork does again, and the nodes around that.
        self.redone: set[Place] = set()
        self.start: Place | None = None
        self._reopened: set[Place] = set()
        starts = self._cut(past.cut) if past.cut else []
        self._survey(past.plan.root, (), (), is_open=True, reopens=past.reopens)
        if starts and not any(self.stored[each.number] for each in starts):
            raise Refused(f"the run has not come to the step {past.cut!r}")

    def children(self, place: Place, execution: Execution) -> Iterator[tuple[Place, Item]]:
        """The children that a node could have entered, which leaves out its undo."""
        if place.kind == "MAP":
            started = execution.progress.items.started if execution.progress.items else 0
            yield from ((place.children[0], (*execution.item, index)) for index in range(started))
            return
        inner = place.children[:1] if place.kind == "COMPENSATE" else place.children
        yield from ((each, execution.item) for each in (place.condition, *inner) if each)

    def ancestry(self, place: Place, item: Item) -> Iterator[tuple[Place, Key]]:
        """A node and its ancestors."""
        return ((up, (up.number, item[: up.maps])) for up in (place, *place.ancestors()))

    def is_ahead(self, place: Place, item: Item) -> bool:
        """Whether a sequence that is under way has yet to come to it."""
        up, key = next(
            ((up, key) for up, key in self.ancestry(place, item) if key in self.begun), (place, None)
        )
        return key in self.open and up.kind == "THEN" and up.children[1].contains(place)

    def _survey(self, place: Place, item: Item, above: Generation, *, is_open: bool, reopens: bool) -> None:
        found = self.stored[place.number].get(item)
        if not found or found.generation[: len(above)] != above or place in self.redone:
            return
        if place in self._reopened:
            is_undecided = (
                place.kind in {"IF", "CATCH"}
                and place.children[-1] in self.redone
                and (place.kind == "CATCH" or place.condition in self.redone | self._reopened)
            )
            progress = replace(
                found.progress, broke=False, failure=None, arm=None if is_undecided else found.progress.arm
            )
            found = replace(found, status="pending", value=None, progress=progress)
        self.begun[found.key] = found
        is_open = is_open and found.status != "completed" and (reopens or found.status != "failed")
        reopens = reopens and not found.progress.failure  # A failure that a loop has absorbed stays so.
        if is_open:
            self.open.add(found.key)
        for child, child_item in self.children(place, found):
            is_handled = place.kind == "CATCH" and child.slot == "left" and found.progress.arm == 1
            is_handled = is_handled and not (reopens and place.settings(configs.Catch).reraise)
            was_passed_over = child.number in found.progress.skipped and not child.children
            stored = self.stored[child.number].get(item) if was_passed_over else None
            if not was_passed_over or (stored and stored.status != "pending"):
                self._survey(
                    child, child_item, found.generation, is_open=is_open and not is_handled, reopens=reopens
                )

    def _cut(self, name: str) -> list[Place]:
        plan = self.past.plan
        named = [each for each in plan.binders.get(name, ()) if not each.undo_of]
        # A function's call goes by its variable, or else by what it calls.
        calls = [
            each
            for each in plan.places
            if each.config.source and name in _names_called(each) and not each.undo_of
        ]
        starts = sorted(named, key=lambda each: each.is_statement) or calls
        if not starts:
            names = ", ".join(sorted(filter(None, {each.label for each in plan.places})))
            raise Refused(f"the run has no step named {name!r}; it has {names or 'no names'}")
        start = next((each for each in starts if self.stored[each.number]), starts[0])
        while (
            start.slot == "left"
            and start.parent
            and start.parent.kind in WRAPPERS
            and start.parent.name in {None, name}
        ):
            start = start.parent
        self.start, self._reopened = start, set(start.ancestors())
        roots = [start]
        for below, up in zip((start, *start.ancestors()), start.ancestors(), strict=False):
            if up.kind == "JOIN":
                roots += [each for each in up.children if each.comes_after(below)]
            elif up.kind == "IF":
                roots += up.children if below is up.condition else []
            elif up.kind in {"THEN", "CATCH", "LOOP"} and below.slot == "left":
                roots += [*up.children[1:], *filter(None, [up.condition])]
        self.redone = {each for root in roots for each in root.subtree()}
        return starts
