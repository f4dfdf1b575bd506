"""A map's items and a loop's iterations, in a run's history."""

from __future__ import annotations

from dataclasses import replace

from pgdurable_celery.engine.loop_metrics import HISTORY, RECENT
from pgdurable_celery.flower.run.entries import Entry, Scope
from pgdurable_celery.flower.run.listing import Listing, Row, page_of
from pgdurable_celery.graph import configs
from pgdurable_celery.reporting.inference import config_of
from pgdurable_celery.store.clients import history
from pgdurable_celery.store.clients.history import Facts


class Repeats(Listing):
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
        scopes = {number: _inside(owner, number, numbers) for number in page_of(numbers, wanted)}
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


def _items_of(owner: Entry) -> range:
    facts = owner.facts
    return range(max(facts.items_started or 0, 0 if facts.last_item is None else facts.last_item + 1))


def _iterations_of(owner: Entry) -> range:
    facts = owner.facts
    last = max(
        facts.last_count or 1,
        facts.generation[owner.graph.depth[owner.number] - 1] if facts.generation else 1,
    )
    # A function's loop may end in an iteration that does no work, as at a `break`.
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
