"""The graphs that tasks have returned, in a run's history."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import replace

from pgdurable_celery.flower.run.entries import Entry
from pgdurable_celery.flower.run.listing import Listing, Row, page_of
from pgdurable_celery.flower.run.outline import Outline
from pgdurable_celery.reporting.inference import NodeReport, config_of
from pgdurable_celery.store.clients import history
from pgdurable_celery.store.clients.history import Returned


class Turns(Listing):
    def _turns(self, origin: Entry, depth: int) -> None:
        """A turn is a task that has returned a graph, with the steps of that graph. The first task's last call is one too."""
        scope = origin.scope
        returned: list[Returned] = self._ask(history.returned_under(self._run.id, origin.number, scope.item))
        by_task, firsts = {each.task: each for each in returned}, [each.first for each in returned]
        (last,) = self._load(returned[-1:]).values()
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
        page = [tasks[number - 1] for number in page_of(numbers, wanted)]
        around = {
            task: returned[bisect.bisect_right(firsts, task) - 1] for task in page if task != origin.number
        }
        graphs = self._load([*around.values(), *(by_task[task] for task in page if task in by_task)])
        made = {task: graphs[by_task[task].first] for task in page if task in by_task}
        steps = {
            task: [(graphs[around[task].first] if task in around else origin.graph, task)] for task in page
        }
        for task, graph in made.items():
            steps[task] += [(graph, each) for each in graph.members([graph.root]) if each not in turn_of]
        found = iter(self._entries([each for task in page for each in steps[task]], scope))
        for number in self._page(
            numbers, wanted, depth, "turn", lambda number: replace(origin.address, node=tasks[number - 1])
        ):
            task, inside = tasks[number - 1], scope.named(f"turn {number}")
            call, *entries = (
                replace(each, scope=inside) for each in itertools.islice(found, len(steps[task]))
            )
            entries.insert(0, call := replace(call, status="completed") if task in made else call)
            self.rows.append(_row_of_turn(number, entries, depth, is_last=number == len(tasks)))
            if number == wanted:
                if task in made:
                    self._choose_among(made[task], [made[task].root], inside)
                self.chosen = call if task == self._wanted.node else self.chosen
                self._way = [each for each in self._way if each != task or task == self._wanted.node]
                self._list(entries, depth + 1, closed=task)

    def _load(self, wanted: list[Returned]) -> dict[int, Outline]:
        """By their first nodes."""
        distinct = list(set(wanted))
        found = self._ask(history.nodes_of(self._run.id, distinct, NodeReport))
        return {each.first: Outline(nodes, each.depth) for each, nodes in zip(distinct, found, strict=True)}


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
