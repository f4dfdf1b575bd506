"""One execution of a step, a map or a loop, or one item, iteration or turn: where it is, and how it went."""

from __future__ import annotations

from dataclasses import dataclass, replace
from urllib.parse import urlencode

from pgdurable_celery.engine.state import Item
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.run.outline import Outline
from pgdurable_celery.graph.plan import node_id
from pgdurable_celery.reporting import explain
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store.clients.history import Facts, Part
from pgdurable_celery.views import HIDDEN


@dataclass(frozen=True)
class Address:
    """What a URL chooses."""

    node: int
    #: One number for each map around the node, and one for each loop. Those that are left out are chosen for it.
    item: Item = ()
    iteration: tuple[int, ...] = ()
    #: One of the node's own items, iterations or turns.
    at: int | None = None

    @property
    def fields(self) -> dict[str, str]:
        given = {
            "node": node_id(self.node),
            "item": texts.dotted(self.item),
            "iteration": texts.dotted(self.iteration),
        }
        return {
            name: text
            for name, text in (given | {"at": "" if self.at is None else str(self.at)}).items()
            if text
        }

    def __str__(self) -> str:
        return urlencode(self.fields)


@dataclass(frozen=True)
class Scope:
    """One item of each map around some nodes, and one iteration of each loop."""

    item: Item = ()
    places: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    #: Each of those iterations is its loop's latest.
    is_latest: bool = True
    is_running: bool = True
    #: Such as "iteration 3" and "item 7".
    names: tuple[str, ...] = ()
    #: The nearest map's item: the execution of its body, and the name that it is bound to.
    item_source: tuple[Part, str] | None = None

    def part(self, graph: Outline, number: int) -> Part:
        return Part(number, graph.last[number], self.item, self.places, self.counts, graph.depth[number])

    def named(self, name: str) -> Scope:
        return replace(self, names=(*self.names, name))

    @property
    def is_shown(self) -> bool:
        """`df.nodes` has its executions."""
        return self.is_latest and not self.item


@dataclass(frozen=True)
class Entry:
    graph: Outline
    number: int
    scope: Scope
    facts: Facts
    #: As a node's, or `stopped`, or `troubled` if a step in it failed and it went on. None if it has not begun.
    status: str | None
    #: It stands for a whole item or iteration of the node, and `scope` is that of the inside.
    at: Address | None = None

    @property
    def node(self) -> NodeReport:
        return self.graph.nodes[self.number]

    @property
    def part(self) -> Part:
        return self.scope.part(self.graph, self.graph.body(self.number)[0] if self.at else self.number)

    @property
    def last_step(self) -> Part:
        """What gives it its result, if it is a sequence, and else itself."""
        number = self.part.first
        while (node := self.graph.nodes[number]).node_type == "THEN" and node.right_node:
            number = int(node.right_node, 16)
        return self.scope.part(self.graph, number)

    @property
    def address(self) -> Address:
        return self.at or Address(self.number, self.scope.item, self.scope.counts)

    @property
    def title(self) -> str:
        if self.at:
            return self.scope.names[-1].capitalize()
        name = explain.name_of(self.node)
        return (explain.text_of(self.node) or HIDDEN) + f" as {name}" * bool(name)
