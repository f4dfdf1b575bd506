"""An envelope laid out for running: every node numbered, with all that follows from its position."""

from __future__ import annotations

import graphlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs

MAX_DEPTH = 256
MAX_NODES = 10_000
#: Of graphs that tasks return inside one another, and of runs that are children of one another.
MAX_RECURSION = 10_000
#: Innermost first.
WRAPPERS = ("COMPENSATE", "LIMIT", "TIMEOUT", "CATCH")
WORK = frozenset({"SQL", "HTTP", "HTTP_MULTIPART", "TASK"})
WAITS = frozenset({"SLEEP", "WAIT_SCHEDULE", "SIGNAL"})
#: What the names that `from_canvas` makes up begin with.
CANVAS_NAME = "_canvas_"
#: The same, for the compiler of functions.
COMPILED_NAME = "_fn_"

#: The slot of a returned graph's root.
RETURNED = "returned"
#: The ancestors that matter to a running node: they can end or go on meanwhile, or they hold a limit for it.
_BEARING = frozenset({"JOIN", "RACE", "MAP", "LOOP", "TIMEOUT", "LIMIT"})

C = TypeVar("C", bound=configs.Config)
T = TypeVar("T")


def invalid(path: str, problem: object) -> GraphError:
    return GraphError(f"Invalid durable function graph: {path}: {problem}")


def too_many_nodes() -> GraphError:
    return invalid("root", f"the graph exceeds the maximum node count of {MAX_NODES}; use map_()")


def node_id(number: int) -> str:
    return f"{number:08x}"


class Place:
    """One node of a plan.

    Nodes are numbered parent first, then condition, left, right and extras, as `df._flatten` does.
    So a subtree is the range from `number` to `last`.
    """

    __slots__ = (
        "ancestry",
        "children",
        "condition",
        "config",
        "followers",
        "is_fanned_out",
        "is_tail",
        "kind",
        "last",
        "maps",
        "name",
        "name_scope",
        "number",
        "options",
        "parent",
        "plan",
        "scopes",
        "slot",
        "undo_of",
        "upstream",
        "waits_for",
    )  # fmt: skip

    def __init__(
        self, plan: Plan, number: int, written: dict[str, Any], parent: Place | None, slot: str
    ) -> None:
        self.plan = plan
        self.number = self.last = number
        self.parent = parent
        self.slot = slot  # the last part of its path
        self.kind: str = written["node_type"]
        self.name: str | None = written.get("result_name")
        self.condition: Place | None = None
        self.children: list[Place] = []
        #: For a branch of a join: the branches that it waits for, those that wait for it, and a bit for each that
        #: it comes after, however far back.
        self.waits_for: tuple[Place, ...] = ()
        self.followers: tuple[Place, ...] = ()
        self.upstream = 0
        inner = self.kind == "CHILD" and (written.get("options") or {}).get("graph")
        more = {}
        if inner:
            more = {
                "graph": json.dumps(inner, ensure_ascii=False),
                "settings": written["options"].get("settings"),
            }
        try:
            self.config = configs.BY_KIND[self.kind].from_query(written.get("query"), **more)
            self.options: configs.Options = _inherit(parent, written.get("options"))
        except GraphError as error:
            raise invalid(self.path, error) from None
        above = parent.kind if parent else None
        is_branch = above in {None, "JOIN", "RACE"}
        #: How many maps it is in.
        self.maps: int = parent.maps + (above == "MAP") if parent else 0
        #: It is in a branch of a join, or the body of a map.
        self.is_fanned_out: bool = above in {"JOIN", "MAP"} or bool(parent and parent.is_fanned_out)
        #: The node that opens each lineage scope it is in. A map opens one for each item.
        self.scopes: tuple[int, ...] = parent.scopes if parent else ()
        if parent and above == "MAP":
            self.scopes += (parent.number,)
        if is_branch or self.kind == "LOOP":
            self.scopes += (number,)
        #: The root of the subtree that shares its names: a branch, an iteration or an item.
        is_body = (
            above in {"LOOP", "MAP"}
            and slot == "left"
            and not getattr(parent and parent.config, "is_strict", False)
        )
        opens_names = is_branch or is_body or slot == RETURNED
        self.name_scope: Place = parent.name_scope if parent and not opens_names else self
        #: The COMPENSATE node whose undo it is part of.
        self.undo_of: Place | None = (
            parent if above == "COMPENSATE" and slot == "right" else parent and parent.undo_of
        )
        #: The number and `maps` of itself and of each ancestor that it runs under. An undo runs under none outside itself.
        self.ancestry: tuple[tuple[int, int], ...] = ((number, self.maps),)
        if parent and parent is not self.undo_of:
            self.ancestry += parent.ancestry
        #: It is in a returned graph, whose result is its own.
        self.is_tail: bool = slot == RETURNED or bool(
            parent
            and parent.is_tail
            and (above, slot) in {("THEN", "right"), ("IF", "left"), ("IF", "right")}
        )

    @property
    def id(self) -> str:
        return node_id(self.number)

    @property
    def label(self) -> str | None:
        """The name that its author gave it, which may be on a wrapper."""
        place = self
        while not place.name and place.parent and place.slot == "left" and place.parent.kind in WRAPPERS:
            place = place.parent
        return place.name if place.name and not place.name.startswith((CANVAS_NAME, COMPILED_NAME)) else None

    @property
    def title(self) -> str | None:
        return self.label or getattr(self.config, "task", None)

    @property
    def is_statement(self) -> bool:
        """It was compiled from a function, and neither does work nor waits."""
        return self.config.source is not None and self.kind in {"VALUE", "BREAK", "FAIL"}

    @property
    def path(self) -> str:
        own = [place.slot for place in (self, *self.ancestors()) if self.plan.root_number <= place.number]
        return ".".join(reversed(own))

    @property
    def limited_work(self) -> Place | None:
        """The one piece of work that a LIMIT is around, unless it is around a structure."""
        inner = self.children[0]
        inner = inner.children[0] if inner.kind == "COMPENSATE" else inner
        return inner if inner.kind in WORK else None

    @property
    def limits_run(self) -> bool:
        """It is a LIMIT that is held until its run ends, undo steps included."""
        is_on_structure = self.kind == "LIMIT" and not self.limited_work
        return is_on_structure and all(up.kind == "TIMEOUT" for up in self.ancestors())

    @property
    def has_wait(self) -> bool:
        return any(each.kind in WAITS for each in self.subtree())

    @property
    def is_paced(self) -> bool:
        """Whether it has a wait that does more than cut short the work that it races."""
        inner = (each.is_paced for each in (self.condition, *self.children) if each)
        return self.kind in WAITS or (all(inner) if self.kind == "RACE" else any(inner))

    @property
    def is_read(self) -> bool:
        """Whether anything can read its result: a later step, a condition, or whoever asks the run."""
        place = self
        while not (place.name or place.slot == "condition_node") and (above := place.parent):
            if place.slot == RETURNED:
                return bool(place.plan.mount and place.plan.mount.is_read)
            is_first = place.slot == "left"
            if is_first and above.kind in {"THEN", "COMPENSATE"} and above.children[1].takes_previous:
                return True
            is_dropped = {
                "THEN": is_first,
                "LOOP": True,  # Only the last iteration's is kept.
                "COMPENSATE": not is_first,
                "MAP": not getattr(above.config, "gather", True),
                "CATCH": not is_first and getattr(above.config, "reraise", False),
            }
            if is_dropped.get(above.kind):
                return False
            place = above
        return True

    @property
    def takes_previous(self) -> bool:
        """Whether a task at its beginning is given the result of the step before it."""
        if isinstance(self.config, configs.Task):
            return self.config.takes_previous
        first = (
            self.children[:1]
            if self.kind in {"THEN", "CATCH", "COMPENSATE"}
            else [self.condition, *self.children]
        )
        return self.kind != "MAP" and any(each and each.takes_previous for each in first)

    def names_inside(self) -> set[str]:
        return {each.name for each in self.subtree() if each.name}

    def order_in_join(self) -> int:
        """A branch has more predecessors than any branch that it comes after."""
        return self.upstream.bit_count()

    def settings(self, kind: type[C]) -> C:
        assert isinstance(self.config, kind)
        return self.config

    def ancestors(self) -> Iterator[Place]:
        """From the parent up. Outside a returned graph, these are only its task and `Mount.around`."""
        place = self.parent
        while place:
            yield place
            place = place.parent
        yield from self.plan.mount.around if self.plan.mount else ()

    def comes_after(self, sibling: Place) -> bool:
        return bool(self.upstream >> (sibling.number - self.plan.root_number) & 1)

    def branch_to(self, inner: Place) -> Place | None:
        """The child that is, or is around, another node."""
        return next((up for up in (inner, *inner.ancestors()) if up.parent is self), None)

    def subtree(self) -> list[Place]:
        first = self.number - self.plan.root_number
        return self.plan.places[first : first + self.last - self.number + 1]

    def contains(self, other: Place) -> bool:
        return self.number <= other.number <= self.last


def _inherit(parent: Place | None, written: dict[str, Any] | None) -> configs.Options:
    inherited = parent.options if parent else configs.Options()
    if not written:
        return inherited.model_copy(update={"after": ()}) if inherited.after else inherited
    if isinstance(written.get("retry"), dict):  # df.retry() writes null for what it was not given.
        written = written | {
            "retry": {key: given for key, given in written["retry"].items() if given is not None}
        }
    own = configs.Options.checked(written)
    return configs.Options(
        retry=own.retry or inherited.retry,
        celery=_without(inherited.celery, own.celery_refs) | own.celery,
        celery_refs=_without(inherited.celery_refs, own.celery) | own.celery_refs,
        after=own.after,
        sequel=own.sequel or inherited.sequel,
    )


def _without(options: Mapping[str, T], others: Mapping[str, object]) -> dict[str, T]:
    return {name: option for name, option in options.items() if name not in others}


@dataclass(frozen=True)
class Mount:
    """Where a returned graph stands in its run. It says all that the graph needs of those around it, so that a step
    a thousand graphs deep reads no more than one at the top."""

    #: The number of the task that returned it, and the first of its own.
    task: int
    first: int
    depth: int
    #: The ancestors that bear on what runs below them, innermost first.
    around: tuple[Place, ...]
    # As on the task's `Place`.
    maps: int
    scopes: tuple[int, ...]
    ancestry: tuple[tuple[int, int], ...]
    is_fanned_out: bool
    undo_of: Place | None
    options: configs.Options
    #: The task of the run's own graph under which it stands.
    origin: int
    #: For each name that an enclosing returned graph binds, the nearest task of such a graph.
    names: Mapping[str, int] = field(default_factory=dict)
    #: As on the task's `Place`.
    is_read: bool = True
    #: The task's idempotency key, from which those of its own nodes follow.
    key: str | None = None

    @classmethod
    def at(cls, task: Place, first: int, key: str | None = None) -> Mount:
        outer = task.plan.mount
        around = tuple(
            up
            for up in task.ancestors()
            if up.kind in _BEARING and not (up.kind == "LIMIT" and up.limited_work)
        )
        kept = {task.number, 1, *(up.number for up in around)}
        mount = cls(
            task.number,
            first,
            outer.depth + 1 if outer else 1,
            around,
            task.maps,
            task.scopes,
            tuple(each for each in task.ancestry if each[0] in kept),
            task.is_fanned_out,
            task.undo_of,
            task.parent.options if task.parent else configs.Options(),
            outer.origin if outer else task.number,
            {**outer.names, **dict.fromkeys(task.plan.names, task.number)} if outer else {},
            task.is_read,
            key,
        )
        if mount.depth > MAX_RECURSION:
            raise GraphError(
                f"returned graphs are nested over the limit of {MAX_RECURSION} deep; does the task ever stop?"
            )
        if len(around) > MAX_DEPTH:
            raise GraphError(
                f"a returned graph is inside over {MAX_DEPTH} joins, races, maps, loops, timeouts and limits; "
                "put those around single steps, and not around the task that returns the next graph"
            )
        return mount


class Plan:
    """Built from an envelope whose structure `df._flatten` or the builders have vouched for."""

    def __init__(self, envelope: str, mount: Mount | None = None) -> None:
        self.envelope, self.mount = envelope, mount
        self.root_number = mount.first if mount else 1
        self.places: list[Place] = []
        self.binders: dict[str, list[Place]] = defaultdict(list)
        self.by_kind: dict[str, list[Place]] = defaultdict(list)
        self.root = self._add(
            json.loads(envelope), self._stand_in(mount) if mount else None, RETURNED if mount else "root"
        )
        #: Of its nodes, and of those that it stands in.
        self.kinds = {*self.by_kind, *(up.kind for up in (mount.around if mount else ()))}
        self._order_branches()

    def __getitem__(self, number: int) -> Place:
        return self.places[number - self.root_number]

    @property
    def names(self) -> set[str]:
        """The names that its nodes and its maps bind."""
        return {
            *self.binders,
            *(each.settings(configs.Map).item_name for each in self.by_kind.get("MAP", ())),
        }

    def _stand_in(self, mount: Mount) -> Place:
        """A stand-in for the task that returned the graph, so that the task's own plan need not be read."""
        task = Place(self, mount.task, {"node_type": "TASK", "query": '{"task": "?"}'}, None, "root")
        for name in ("maps", "scopes", "ancestry", "is_fanned_out", "undo_of", "options"):
            setattr(task, name, getattr(mount, name))
        return task

    def _add(self, written: dict[str, Any], parent: Place | None, slot: str) -> Place:
        place = Place(self, self.root_number + len(self.places), written, parent, slot)
        self.places.append(place)
        self.by_kind[place.kind].append(place)
        if place.name:
            self.binders[place.name].append(place)
        if place.kind == "COMPENSATE" and (
            place.undo_of or any(up.kind == "LOOP" for up in place.ancestors())
        ):
            raise invalid(
                place.path,
                "compensate cannot be used inside a loop or an undo; put it on the loop, or use a map",
            )
        if written.get("condition_node"):
            place.condition = self._add(written["condition_node"], place, "condition_node")
        for side in ("left", "right"):
            if written.get(f"{side}_node"):
                place.children.append(self._add(written[f"{side}_node"], place, side))
        for index, extra in enumerate(written.get("extra_nodes") or ()):
            place.children.append(self._add(extra, place, f"extra_nodes[{index}]"))
        place.last = self.places[-1].number
        return place

    def _order_branches(self) -> None:
        graphs: dict[Place, dict[Place, set[Place]]] = defaultdict(lambda: defaultdict(set))
        for place in (each for each in self.places if each.options.after):
            branch = place
            while branch.slot == "left" and branch.parent and branch.parent.kind in {*WRAPPERS, "THEN"}:
                branch = branch.parent
            if not (branch.parent and branch.parent.kind == "JOIN"):
                raise invalid(place.path, "after() is for a branch of a join, and this is not one")
            for name in place.options.after:
                graphs[branch.parent][branch] |= self._branches_named(name, branch.parent, place)
        for join, graph in graphs.items():
            try:
                order = list(graphlib.TopologicalSorter(graph).static_order())
            except graphlib.CycleError:
                raise invalid(
                    join.path, "its branches wait for each other in a cycle, so none could begin"
                ) from None
            for branch in order:
                branch.waits_for = tuple(sorted(graph[branch], key=lambda each: each.number))
                for earlier in branch.waits_for:
                    earlier.followers += (branch,)
                    branch.upstream |= earlier.upstream | 1 << (earlier.number - self.root_number)

    def _branches_named(self, name: str, join: Place, asker: Place) -> set[Place]:
        binders = self.binders.get(name, ())
        if found := {up for each in binders for up in (each, *each.ancestors()) if up.parent is join}:
            return found
        raise invalid(asker.path, f"after() waits for {name!r}, but no branch of its join has that name")
