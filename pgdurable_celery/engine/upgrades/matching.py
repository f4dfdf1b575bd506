"""Which nodes of a new graph are those of an old one. It depends on the two graphs alone."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable

from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import WRAPPERS, Place, Plan

_STRUCTURES = ("IF", "LOOP", "MAP", "JOIN", "RACE", *WRAPPERS)


def content_of(place: Place) -> Hashable:
    """A child of one workflow is the same step whatever that workflow has become."""
    config = place.config
    graph = config.graph if isinstance(config, configs.Child) and not config.workflow else None
    in_order = graph and json.dumps(json.loads(graph), sort_keys=True)  # jsonb reorders keys.
    return place.kind, config.to_query(), in_order


class Match:
    """Steps are matched by name, or else by being the same step in the same order. Structures follow their steps."""

    def __init__(self, old: Plan, new: Plan) -> None:
        self.old, self.new = old, new
        self.new_of: dict[Place, Place] = {}
        self.old_of: dict[Place, Place] = {}
        self._shared = {each.label for each in old.places} & {each.label for each in new.places} - {None}
        self._steps = olds, news = self._steps_of(old), self._steps_of(new)
        for one, other in zip(olds, news, strict=False):
            if self._identity(one) != self._identity(other):
                break
            self._pair(one, other)
        self._pair_groups(lambda _: None)
        for backwards in (False, True):
            self._pair_groups(self._neighbours(backwards).get)
        left_over = {self._identity(each) for each in news if each not in self.old_of}
        #: Steps that could be any of several equal steps in the new graph.
        self.unsure = {
            each
            for each in olds
            if not (each in self.new_of or each.is_statement) and self._identity(each) in left_over
        }
        # Many statements of a function are alike, so its calls say best which structure is which.
        for one, other in sorted(self.new_of.items(), key=lambda pair: pair[0].is_statement):
            self._pair_ancestors(one, other)

    def _steps_of(self, plan: Plan) -> list[Place]:
        return [
            each
            for each in plan.places
            if each.kind not in WRAPPERS and (not each.children or each.label in self._shared)
        ]

    def _identity(self, step: Place) -> Hashable:
        if step.label not in self._shared or step.is_statement:
            return bool(step.undo_of), content_of(step)
        # A function assigns one variable from different calls.
        called = [getattr(step.config, name, None) for name in ("task", "workflow", "signal_name")]
        return bool(step.undo_of), step.label, step.config.source and (step.kind, *called)

    def _pair(self, one: Place, other: Place) -> None:
        if one not in self.new_of and other not in self.old_of:
            self.new_of[one], self.old_of[other] = other, one

    def _pair_groups(self, where: Callable[[Place], Hashable]) -> None:
        """Pair equal steps that stand in the same place, in order, if each graph has as many of them."""
        groups: dict[Hashable, tuple[list[Place], list[Place]]] = defaultdict(lambda: ([], []))
        for side, steps in enumerate(self._steps):
            for step in steps:
                if step not in self.new_of and step not in self.old_of:
                    groups[self._identity(step), where(step)][side].append(step)
        for olds, news in groups.values():
            for one, other in zip(olds, news, strict=True) if len(olds) == len(news) else ():
                self._pair(one, other)

    def _neighbours(self, backwards: bool) -> dict[Place, Place | None]:
        """For each step, the nearest matched step before it, given as a node of the old graph."""
        found: dict[Place, Place | None] = {}
        for steps in self._steps:
            nearest = None
            for step in reversed(steps) if backwards else steps:
                found[step] = nearest
                nearest = step if step in self.new_of else self.old_of.get(step, nearest)
        return found

    def _pair_ancestors(self, one: Place, other: Place) -> None:
        for kind in _STRUCTURES:
            olds, news = ([up for up in each.ancestors() if up.kind == kind] for each in (one, other))
            if len(olds) != len(news):
                shared = {*map(content_of, olds)} & {*map(content_of, news)}
                olds, news = ([up for up in each if content_of(up) in shared] for each in (olds, news))
            for pair in zip(olds, news, strict=False):
                self._pair(*pair)


#: Many runs are moved between the same two graphs.
match = functools.lru_cache(16)(Match)
