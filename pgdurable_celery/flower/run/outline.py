"""The shape of one graph of a run, as far as the history needs it."""

from __future__ import annotations

from collections.abc import Iterator

from pgdurable_celery.reporting.inference import NodeReport, children

#: Their bodies run many times.
REPEATING = {"MAP", "LOOP"}


class Outline:
    """The run's own graph, or one that a task has returned. That is then a graph of its own here, and no child of the task."""

    def __init__(self, nodes: list[NodeReport], depth: int = 1) -> None:
        self.nodes = {int(each.node_id, 16): each for each in nodes}
        self.root = min(self.nodes)
        #: By node, the last of its subtree, and the length of its generation. A loop's own count is the last of that.
        self.last: dict[int, int] = {}
        self.depth = {self.root: depth + (self.root > 1 and self.nodes[self.root].node_type == "LOOP")}
        for number in sorted(self.nodes):
            kind = self.nodes[number].node_type
            for child in self._children(number):
                opens = kind in {"JOIN", "RACE"} or self.nodes[child].node_type == "LOOP"
                self.depth[child] = self.depth[number] + (kind == "MAP") + opens
        for number in sorted(self.nodes, reverse=True):
            self.last[number] = max((self.last[child] for child in self._children(number)), default=number)

    def members(self, roots: list[int]) -> Iterator[int]:
        """The steps, maps and loops in some subtrees, without what is inside those."""
        pending = roots[::-1]
        while pending:
            inner = self._children(number := pending.pop())
            if inner and self.nodes[number].node_type not in REPEATING:
                pending += inner[::-1]
            else:
                yield number

    def body(self, number: int) -> list[int]:
        """What a map or a loop repeats. A loop's condition comes last."""
        inner = self._children(number)
        return inner[-1:] + inner[:-1]

    def _children(self, number: int) -> list[int]:
        node = self.nodes[number]
        return (
            []
            if node.node_type == "TASK" or not node.left_node
            else [int(child, 16) for _, child in children(node)]
        )
