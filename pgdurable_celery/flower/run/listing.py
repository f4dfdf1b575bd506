"""The rows of a run's history, for one level of steps at a time."""

from __future__ import annotations

import abc
import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pgdurable_celery.flower import texts
from pgdurable_celery.flower.run.entries import Address, Entry, Scope
from pgdurable_celery.flower.run.outline import REPEATING, Outline
from pgdurable_celery.graph.plan import MAX_NODES, WAITS, WORK
from pgdurable_celery.reporting.inference import TERMINAL, NodeReport
from pgdurable_celery.store.clients import history
from pgdurable_celery.store.clients.history import Facts
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.views import MAX_ROWS, RunView

PAGE = 20
#: The nodes that are listed even if they did not fail.
_LISTED = {*WORK, *WAITS, *REPEATING, "CHILD"}
_STOPS = {"Abandoned", "GivenBack"}


@dataclass
class Row:
    depth: int
    text: str
    link: Address | None = None
    #: None for a link to another page of its level, and for a remark.
    status: str | None = None
    note: str = ""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    is_chosen: bool = False
    #: It is a form, which leads to any of its link's items, iterations or turns.
    is_form: bool = False


class Listing(abc.ABC):
    def __init__(
        self, ask: Callable[[Query[Any]], Any], run: RunView, nodes: list[NodeReport], wanted: Address | None
    ) -> None:
        self._ask, self._run = ask, run
        self._shown = {int(each.node_id, 16): each for each in nodes}
        self._waiting = {(int(each.node_id, 16), each.item) for each in run.waits if each.waits_for != "lock"}
        self.rows: list[Row] = []
        self.chosen: Entry | None = None
        #: Why what was asked for cannot be shown.
        self.problem: str | None = None
        self._aim(wanted)

    def _aim(self, wanted: Address | None) -> None:
        """Find the tasks that lead to the wanted node, and an item and iterations in which it has run."""
        self._wanted = wanted or Address(0)
        self._way: list[int] = []
        self._generation: tuple[int, ...] = ()
        if not wanted:
            return
        above = (
            self._ask(history.returned_above(self._run.id, wanted.node)) if wanted.node > MAX_NODES else []
        )
        self._way = [*(each.task for each in above), wanted.node]
        item = max(wanted.item, above[-1].item if above else (), key=len)
        latest = (
            None
            if (wanted.node, item) in self._waiting
            else self._ask(history.latest(self._run.id, wanted.node, item))
        )
        self._wanted, self._generation = (
            replace(wanted, item=latest.item if latest else item),
            latest.generation if latest else (),
        )

    def _on_way(self, graph: Outline, number: int) -> int | None:
        """The wanted node, or the task that leads to it, if that is in this subtree."""
        found = self._way[bisect.bisect_left(self._way, number) :][:1]
        return found[0] if found and found[0] <= graph.last[number] else None

    def _level(self, graph: Outline, roots: list[int], scope: Scope, depth: int) -> None:
        entries = self._entries([(graph, number) for number in graph.members(roots)], scope)
        self._choose_among(graph, roots, scope)
        self._list(entries, depth)

    def _choose_among(self, graph: Outline, roots: list[int], scope: Scope) -> None:
        """A node may be chosen that is not listed. If it is in a map or a loop, a deeper level chooses again."""
        if any(root <= self._wanted.node <= graph.last[root] for root in roots):
            (self.chosen,) = self._entries([(graph, self._wanted.node)], scope)

    def _entries(self, nodes: list[tuple[Outline, int]], scope: Scope) -> list[Entry]:
        found = self._ask(history.facts(self._run.id, [scope.part(*each) for each in nodes]))
        return [
            Entry(graph, number, scope, facts, self._status(graph, number, scope, facts))
            for (graph, number), facts in zip(nodes, found, strict=True)
        ]

    def _status(self, graph: Outline, number: int, scope: Scope, facts: Facts) -> str | None:
        stored, is_abandoned = facts.status, not scope.is_running
        if scope.is_shown and (shown := self._shown.get(number)):
            # A run that completes writes its last statuses only there.
            is_abandoned = is_abandoned or shown.inferred_status == "skipped"
            stored = shown.status if shown.inferred_status in {shown.status, "skipped"} else None
            stored = None if shown.inferred_status == "skipped" and stored in TERMINAL else stored
        if scope.is_latest and (number, scope.item) in self._waiting:
            return "running"
        if stored in TERMINAL:
            return (
                "troubled"
                if stored == "completed" and graph.last[number] > number and facts.failures
                else stored
            )
        if graph.last[number] > number or facts.has_returned:
            if stored == "running" or (facts.started_at and scope.is_running):
                return "stopped" if is_abandoned else "running"
            return "troubled" if facts.failures else "completed" if facts.started_at else None
        if facts.ended_at:
            return "stopped" if facts.last_error in _STOPS else "failed" if facts.last_error else "completed"
        if stored == "running":
            return "running" if len(self._run.waits) == MAX_ROWS and not is_abandoned else "stopped"
        return None

    def _list(self, entries: list[Entry], depth: int, *, closed: int = 0) -> None:
        """`closed` is a task that stands for its own call alone, and not for the graph that it has returned."""
        listed = [
            each
            for each in entries
            if each.status and (each.node.node_type in _LISTED or each.status == "failed")
        ]
        listed = _in_order(listed)
        wanted = next(
            (index for index, each in enumerate(listed) if self._on_way(each.graph, each.number)), None
        )
        for index in self._page(
            range(len(listed)), wanted, depth, "step", lambda index: listed[index].address
        ):
            entry = listed[index]
            self._add(entry, depth, closed)
            if index == wanted and entry.number != closed:
                self._open(entry, depth + 1)

    @abc.abstractmethod
    def _open(self, entry: Entry, depth: int) -> None:
        """List what is inside an entry."""

    def _add(self, entry: Entry, depth: int, closed: int = 0) -> None:
        facts, wanted = entry.facts, self._wanted
        notes = {
            f"{facts.attempts} attempts": facts.attempts > 1
            and entry.graph.last[entry.number] == entry.number,
            "returned a graph": facts.has_returned and not entry.at,
            f"{facts.failures:,} failed": facts.failures and entry.graph.last[entry.number] > entry.number,
        }
        note = ", ".join(text for text, holds in notes.items() if holds)
        is_chosen = (entry.number, entry.address.at) == (wanted.node, wanted.at)
        ended_at = (
            None
            if entry.status == "running" or (facts.has_returned and entry.number != closed)
            else facts.ended_at
        )
        self.rows.append(
            Row(depth, entry.title, entry.address, entry.status, note, facts.started_at, ended_at, is_chosen)
        )

    def _page(
        self, numbers: range, wanted: int | None, depth: int, noun: str, link: Callable[[int], Address]
    ) -> Iterator[int]:
        """The numbers around the wanted one. It adds the links to the others."""
        page = page_of(numbers, wanted)
        if before := page.start - numbers.start:
            self.rows.append(Row(depth, texts.counted(before, f"earlier {noun}"), link(page.start - 1)))
        yield from page
        if after := numbers.stop - page.stop:
            self.rows.append(Row(depth, texts.counted(after, f"later {noun}"), link(page.stop)))

    def _add_form(self, owner: Entry, noun: str, numbers: range, wanted: int | None, depth: int) -> None:
        if wanted is not None and wanted not in numbers:
            there = f"those from {numbers[0]:,} to {numbers[-1]:,}" if numbers else "none"
            self.problem = (
                f"The {noun} {wanted:,} has not begun, or is no longer kept. The history has {there}."
            )
        if len(numbers) > PAGE:
            self.rows.append(Row(depth, f"Go to {noun}", owner.address, is_form=True))


def _in_order(entries: list[Entry]) -> list[Entry]:
    """By their starts. One that has no time stays behind the one that is written before it."""
    timed, last = [], 0.0
    for each in entries:
        last = each.facts.started_at.timestamp() if each.facts.started_at else last
        timed.append(((each.status == "running" and not each.facts.started_at, last), each))
    return [each for _, each in sorted(timed, key=lambda pair: pair[0])]


def page_of(numbers: range, wanted: int | None) -> range:
    middle = wanted if wanted is not None and wanted in numbers else numbers.start
    start = max(min(middle - PAGE // 2, numbers.stop - PAGE), numbers.start)
    return range(start, min(start + PAGE, numbers.stop))
