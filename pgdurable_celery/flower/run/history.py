"""What has run, in order, as a tree. It is open only along the way to the chosen execution, so that is all its state."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pgdurable_celery.engine.loop_metrics import HISTORY, RECENT
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.run.entries import Address, Entry, Scope
from pgdurable_celery.flower.run.outline import REPEATING, Outline
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import MAX_NODES, WAITS, WORK
from pgdurable_celery.reporting.inference import TERMINAL, NodeReport, config_of
from pgdurable_celery.store.clients import history
from pgdurable_celery.store.clients.history import Facts, Returned
from pgdurable_celery.store.clients.queries import LIVE, Query
from pgdurable_celery.views import MAX_ROWS, RunView

_PAGE = 20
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


class History:
    def __init__(
        self, ask: Callable[[Query[Any]], Any], run: RunView, nodes: list[NodeReport], wanted: Address | None
    ) -> None:
        self._ask, self._run = ask, run
        self._shown = {int(each.node_id, 16): each for each in nodes}
        self._waiting = {(int(each.node_id, 16), each.item) for each in run.waits if each.waits_for != "lock"}
        self._graphs: dict[int, Outline] = {}
        self.rows: list[Row] = []
        self.chosen: Entry | None = None
        #: Why what was asked for cannot be shown.
        self.problem: str | None = None
        self._aim(wanted)
        graph = Outline([each for number, each in self._shown.items() if number <= MAX_NODES])
        self._level(graph, [1], Scope(is_running=run.status in LIVE), 0)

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

    # Steps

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
            if index != wanted or entry.number == closed:
                continue
            if entry.node.node_type in REPEATING:
                self._repeats(entry, depth + 1)
            elif entry.facts.has_returned:
                self.rows[-1].is_chosen = False
                self._turns(entry, depth + 1)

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
        page = _page_of(numbers, wanted)
        if before := page.start - numbers.start:
            self.rows.append(Row(depth, texts.counted(before, f"earlier {noun}"), link(page.start - 1)))
        yield from page
        if after := numbers.stop - page.stop:
            self.rows.append(Row(depth, texts.counted(after, f"later {noun}"), link(page.stop)))

    # Items and iterations

    def _repeats(self, owner: Entry, depth: int) -> None:
        noun, numbers = (
            ("item", _items_of(owner))
            if owner.node.node_type == "MAP"
            else ("iteration", _iterations_of(owner))
        )
        wanted = self._wanted_of(owner, numbers)
        self._add_form(owner, noun, numbers, wanted, depth)
        if noun == "iteration" and numbers.start > 1:
            self.rows.append(Row(depth, f"Nothing is kept from before iteration {numbers.start:,}."))
        body = owner.graph.body(owner.number)
        scopes = {number: _inside(owner, number, numbers) for number in _page_of(numbers, wanted)}
        found = self._ask(
            history.facts(self._run.id, [scope.part(owner.graph, body[0]) for scope in scopes.values()])
        )
        facts_of = dict(zip(scopes, found, strict=True))
        for number in self._page(
            numbers, wanted, depth, noun, lambda number: replace(owner.address, at=number)
        ):
            scope, facts = scopes[number], facts_of[number]
            status = self._status_of_repeat(owner, number, scope, facts)
            entry = Entry(owner.graph, owner.number, scope, facts, status, replace(owner.address, at=number))
            self._add(entry, depth)
            if number == wanted:
                self._level(owner.graph, body, replace(scope, is_running=status == "running"), depth + 1)
                self.chosen = entry if self._wanted.node == owner.number else self.chosen

    def _status_of_repeat(self, owner: Entry, number: int, scope: Scope, facts: Facts) -> str:
        status = self._status(owner.graph, owner.graph.body(owner.number)[0], scope, facts) or "pending"
        loops = (
            each
            for each in self._run.loops
            if (each.node_id, each.item) == (owner.node.node_id, owner.scope.item)
        )
        outcomes = [outcome for each in loops if owner.scope.is_latest for outcome in each.recent_outcomes]
        # A resume counts an iteration again, so the outcomes' numbers no longer fit.
        is_resumed = owner.number > 1 and (owner.facts.generation or (1,))[0] > 1
        if not is_resumed and any(each.iteration == number and not each.succeeded for each in outcomes):
            return "failed"
        if status == "pending" and not scope.is_latest:  # It has done no work.
            return "completed"
        return status

    def _wanted_of(self, owner: Entry, numbers: range) -> int | None:
        wanted, scope = self._wanted, owner.scope
        if wanted.node == owner.number:
            return wanted.at
        if owner.node.node_type == "MAP":
            given = wanted.item[len(scope.item) :]
        else:
            given = wanted.iteration[len(scope.counts) :]
            given = given or tuple(
                each
                for each in self._generation[owner.graph.depth[owner.number] - 1 :][:1]
                if each in numbers
            )
        return next(iter(given or numbers[-1:]), None)

    def _add_form(self, owner: Entry, noun: str, numbers: range, wanted: int | None, depth: int) -> None:
        if wanted is not None and wanted not in numbers:
            there = f"those from {numbers[0]:,} to {numbers[-1]:,}" if numbers else "none"
            self.problem = (
                f"The {noun} {wanted:,} has not begun, or is no longer kept. The history has {there}."
            )
        if len(numbers) > _PAGE:
            self.rows.append(Row(depth, f"Go to {noun}", owner.address, is_form=True))

    # Turns

    def _turns(self, origin: Entry, depth: int) -> None:
        """A turn is a task that has returned a graph, with the steps of that graph. The first task's last call is one too."""
        scope = origin.scope
        returned: list[Returned] = self._ask(history.returned_under(self._run.id, origin.number, scope.item))
        by_task, firsts = {each.task: each for each in returned}, [each.first for each in returned]
        (last,) = self._load(returned[-1:])
        calls = [
            (last, each)
            for each in last.members([last.root])
            if _task_of(last.nodes[each]) == _task_of(origin.node)
        ]
        tasks = [*by_task, *(each.number for each in self._entries(calls, scope) if each.status)]
        if len(tasks) == 1:
            self.rows[-1].is_chosen = self._wanted.node == origin.number
            self._level(last, [last.root], scope, depth)
            return
        numbers, turn_of = range(1, len(tasks) + 1), {task: number for number, task in enumerate(tasks, 1)}
        wanted = next(turn_of[each] for each in reversed(self._way) if each in turn_of)
        if self._wanted.node == origin.number and self._wanted.at is not None:
            wanted = self._wanted.at
            self._way = [tasks[wanted - 1]] if wanted in numbers else self._way
            self._wanted = replace(self._wanted, node=self._way[-1], at=None)
        self._add_form(origin, "turn", numbers, wanted, depth)
        page = [tasks[number - 1] for number in _page_of(numbers, wanted)]
        around = {
            task: returned[bisect.bisect_right(firsts, task) - 1] for task in page if task != origin.number
        }
        self._load([*around.values(), *(by_task[task] for task in page if task in by_task)])
        for number in self._page(
            numbers, wanted, depth, "turn", lambda number: replace(origin.address, node=tasks[number - 1])
        ):
            task, inside = tasks[number - 1], scope.named(f"turn {number}")
            graph = self._graphs[by_task[task].first] if task in by_task else None
            own = self._graphs[around[task].first] if task in around else origin.graph
            steps = (
                [(graph, each) for each in graph.members([graph.root]) if each not in turn_of]
                if graph
                else []
            )
            call, *entries = self._entries([(own, task), *steps], inside)
            entries.insert(0, call := replace(call, status="completed") if graph else call)
            self.rows.append(_row_of_turn(number, entries, depth, is_last=number == len(tasks)))
            if number == wanted:
                if graph:
                    self._choose_among(graph, [graph.root], inside)
                self.chosen = call if task == self._wanted.node else self.chosen
                self._way = [each for each in self._way if each != task or task == self._wanted.node]
                self._list(entries, depth + 1, closed=task)

    def _load(self, wanted: list[Returned]) -> list[Outline]:
        missing = list({each for each in wanted if each.first not in self._graphs})
        for each, nodes in zip(
            missing, self._ask(history.nodes_of(self._run.id, missing, NodeReport)), strict=True
        ):
            self._graphs[each.first] = Outline(nodes, each.depth)
        return [self._graphs[each.first] for each in wanted]


def _in_order(entries: list[Entry]) -> list[Entry]:
    """By their starts. One that has no time stays behind the one that is written before it."""
    timed, last = [], 0.0
    for each in entries:
        last = each.facts.started_at.timestamp() if each.facts.started_at else last
        timed.append(((each.status == "running" and not each.facts.started_at, last), each))
    return [each for _, each in sorted(timed, key=lambda pair: pair[0])]


def _page_of(numbers: range, wanted: int | None) -> range:
    middle = wanted if wanted is not None and wanted in numbers else numbers.start
    start = max(min(middle - _PAGE // 2, numbers.stop - _PAGE), numbers.start)
    return range(start, min(start + _PAGE, numbers.stop))


def _items_of(owner: Entry) -> range:
    facts = owner.facts
    return range(max(facts.items_started or 0, 0 if facts.last_item is None else facts.last_item + 1))


def _iterations_of(owner: Entry) -> range:
    facts = owner.facts
    last = max(
        facts.last_count or 1,
        facts.generation[owner.graph.depth[owner.number] - 1] if facts.generation else 1,
    )
    # A `while` tests its condition in an iteration of its own.
    last -= (
        owner.status in {"completed", "troubled"}
        and facts.last_count == last - 1
        and "source" in config_of(owner.node)
    )
    is_whole = last <= RECENT or (last <= HISTORY and facts.first_count is None)
    return range(1 if is_whole else facts.first_count or last - HISTORY + 1, last + 1)


def _inside(owner: Entry, number: int, numbers: range) -> Scope:
    scope = replace(owner.scope, is_running=owner.status == "running")
    if owner.node.node_type == "MAP":
        scope = replace(scope.named(f"item {number}"), item=(*scope.item, number))
        name = configs.Map.from_query(owner.node.query).item_name
        return replace(scope, item_source=(scope.part(owner.graph, owner.number + 1), name))
    counted = owner.facts.generation[owner.graph.depth[owner.number] - 1] if owner.facts.generation else 0
    is_latest = number == max(numbers[-1], counted)
    return replace(
        scope.named(f"iteration {number}"),
        places=(*scope.places, owner.graph.depth[owner.number]),
        counts=(*scope.counts, number),
        is_latest=scope.is_latest and is_latest,
        is_running=scope.is_running and is_latest,
    )


def _task_of(node: NodeReport) -> object:
    return config_of(node).get("task")


def _row_of_turn(number: int, entries: list[Entry], depth: int, *, is_last: bool) -> Row:
    statuses = {each.status for each in entries}
    status = next(
        (each for each in ("running", "failed", "stopped", "troubled") if each in statuses), "completed"
    )
    starts, ends = (
        [at for each in entries if (at := getattr(each.facts, name))] for name in ("started_at", "ended_at")
    )
    return Row(
        depth,
        f"Turn {number}",
        entries[0].address,
        "troubled" if status == "failed" and not is_last else status,
        started_at=min(starts, default=None),
        ended_at=None if status == "running" else max(ends, default=None),
    )
