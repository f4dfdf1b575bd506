"""What has run, in order, as a tree. It is open only along the way to the chosen execution, so that is all its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pgdurable_celery.flower.run.entries import Address, Entry, Scope
from pgdurable_celery.flower.run.outline import REPEATING, Outline
from pgdurable_celery.flower.run.repeats import Repeats
from pgdurable_celery.flower.run.turns import Turns
from pgdurable_celery.graph.plan import MAX_NODES
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store.clients.queries import LIVE, Query
from pgdurable_celery.views import RunView


class History(Repeats, Turns):
    def __init__(
        self, ask: Callable[[Query[Any]], Any], run: RunView, nodes: list[NodeReport], wanted: Address | None
    ) -> None:
        super().__init__(ask, run, nodes, wanted)
        graph = Outline([each for number, each in self._shown.items() if number <= MAX_NODES])
        self._level(graph, [1], Scope(is_running=run.status in LIVE), 0)

    def _open(self, entry: Entry, depth: int) -> None:
        if entry.node.node_type in REPEATING:
            self._repeats(entry, depth)
        elif entry.facts.has_returned:
            self.rows[-1].is_chosen = False
            self._turns(entry, depth)
