"""An envelope laid out for running: every node numbered, with all that follows from its position."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs

MAX_DEPTH = 256
MAX_NODES = 10_000
#: Innermost first.
WRAPPERS = ("COMPENSATE", "LIMIT", "TIMEOUT", "CATCH")
WORK = frozenset({"SQL", "HTTP", "HTTP_MULTIPART", "TASK"})
#: What the names that `from_canvas` makes up begin with.
CANVAS_NAME = "_canvas_"

C = TypeVar("C", bound=configs.Config)


def invalid(path: str, problem: object) -> GraphError:
    return GraphError(f"Invalid durable function graph: {path}: {problem}")


def node_id(number: int) -> str:
    return f"{number:08x}"


class Place:
    """One node of a plan.

    Nodes are numbered parent first, then condition, left, right and extras, as `df._flatten` does.
    So a subtree is the range from `number` to `last`.
    """

    __slots__ = (
        "children", "condition", "config", "is_fanned_out", "kind", "last", "line", "maps", "name", "name_scope",
        "number", "options", "parent", "scopes", "slot", "undo_of",
    )  # fmt: skip

    def __init__(self, number: int, written: dict[str, Any], parent: Place | None, slot: str) -> None:
        self.number = self.last = number
        self.parent = parent
        self.slot = slot  # the last part of its path
        self.kind: str = written["node_type"]
        self.name: str | None = written.get("result_name")
        self.condition: Place | None = None
        self.children: list[Place] = []
        inner = self.kind == "CHILD" and (written.get("options") or {}).get("graph")
        more = {"graph": json.dumps(inner, ensure_ascii=False)} if inner else {}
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
        opens_names = is_branch or (above in {"LOOP", "MAP"} and slot == "left")
        self.name_scope: Place = parent.name_scope if parent and not opens_names else self
        #: The COMPENSATE node whose undo it is part of.
        self.undo_of: Place | None = (
            parent if above == "COMPENSATE" and slot == "right" else parent and parent.undo_of
        )
        #: The number and `maps` of itself and of each ancestor that it runs under. An undo runs under none outside itself.
        self.line: tuple[tuple[int, int], ...] = ((number, self.maps),)
        if parent and parent is not self.undo_of:
            self.line += parent.line

    @property
    def id(self) -> str:
        return node_id(self.number)

    @property
    def title(self) -> str | None:
        """Its name, which may be on a wrapper, or else its task's."""
        place = self
        while not place.name and place.parent and place.slot == "left" and place.parent.kind in WRAPPERS:
            place = place.parent
        is_given = place.name and not place.name.startswith(CANVAS_NAME)
        return place.name if is_given else getattr(self.config, "task", None)

    @property
    def path(self) -> str:
        return ".".join(reversed([place.slot for place in (self, *self.ancestors())]))

    @property
    def limited_work(self) -> Place | None:
        """The one piece of work that a LIMIT is around, unless it is around a structure."""
        inner = self.children[0]
        inner = inner.children[0] if inner.kind == "COMPENSATE" else inner
        return inner if inner.kind in WORK else None

    @property
    def limits_run(self) -> bool:
        """It is a LIMIT that is held until its run ends, undo steps included."""
        return (
            self.kind == "LIMIT"
            and not self.limited_work
            and all(up.kind == "TIMEOUT" for up in self.ancestors())
        )

    def settings(self, kind: type[C]) -> C:
        assert isinstance(self.config, kind)
        return self.config

    def ancestors(self) -> Iterator[Place]:
        """From the parent up."""
        place = self.parent
        while place:
            yield place
            place = place.parent

    def contains(self, other: Place) -> bool:
        return self.number <= other.number <= self.last


def _inherit(parent: Place | None, written: dict[str, Any] | None) -> configs.Options:
    inherited = parent.options if parent else configs.Options()
    if not written:
        return inherited
    if isinstance(written.get("retry"), dict):  # df.retry() writes null for what it was not given.
        written = written | {
            "retry": {key: given for key, given in written["retry"].items() if given is not None}
        }
    own = configs.Options.checked(written)
    return configs.Options(
        retry=own.retry or inherited.retry,
        celery=inherited.celery | own.celery,
        sequel=own.sequel or inherited.sequel,
    )


class Plan:
    """Built from an envelope whose structure `df._flatten` or the builders have vouched for."""

    def __init__(self, envelope: str) -> None:
        self.places: list[Place] = []
        self.binders: dict[str, list[Place]] = defaultdict(list)
        self.by_kind: dict[str, list[Place]] = defaultdict(list)
        self.root = self._add(json.loads(envelope), None, "root")

    def __getitem__(self, number: int) -> Place:
        return self.places[number - 1]

    def _add(self, written: dict[str, Any], parent: Place | None, slot: str) -> Place:
        place = Place(len(self.places) + 1, written, parent, slot)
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
        place.last = len(self.places)
        return place
