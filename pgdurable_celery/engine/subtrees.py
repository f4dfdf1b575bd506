"""Parts of a run that an advance removes."""

from __future__ import annotations

from collections.abc import Iterable

from pgdurable_celery.engine.state import Item, Key, Subtree


class Subtrees:
    """A set of subtrees. One advance can remove thousands, as when a signal ends every race of a map, so they are indexed."""

    def __init__(self, subtrees: Iterable[Subtree] = ()) -> None:
        self.in_order: list[Subtree] = []
        self._latest: dict[Key, int] = {}
        for subtree in subtrees:
            self.add(subtree)

    def __len__(self) -> int:
        return len(self.in_order)

    def add(self, subtree: Subtree) -> None:
        for node in range(subtree.first, subtree.last + 1):
            self._latest[node, subtree.item] = len(self)
        self.in_order.append(subtree)

    def hold(self, node: int, item: Item, since: int = 0) -> bool:
        """Whether a node is in one of the subtrees that were added after the first `since` of them."""
        return since < len(self) and any(
            self._latest.get((node, item[:maps]), -1) >= since for maps in range(len(item) + 1)
        )
