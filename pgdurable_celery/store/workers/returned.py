"""The graphs that tasks have returned, as `df._returned` holds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from pgdurable_celery.engine.state import Returned
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import Mount, Place, Plan


class _StoredMount(Struct, omit_defaults=True, rename={"ancestry": "line"}):
    """A `Mount`, with numbers for its places."""

    depth: int
    around: list[int]
    maps: int
    scopes: tuple[int, ...]
    ancestry: tuple[tuple[int, int], ...]
    is_fanned_out: bool
    undo_of: int | None
    options: str
    origin: int
    names: dict[str, int]
    is_read: bool = True
    key: str | None = None


class ReturnedRow(Struct):
    first: int
    task: int
    graph: str
    mount: _StoredMount

    def plan(self, place: Callable[[int], Place]) -> Plan:
        stored = self.mount
        # The outermost first, since each has those outside it in its own mount.
        around = [place(number) for number in reversed(stored.around)]
        mount = Mount(
            self.task,
            self.first,
            stored.depth,
            tuple(reversed(around)),
            stored.maps,
            stored.scopes,
            stored.ancestry,
            stored.is_fanned_out,
            place(stored.undo_of) if stored.undo_of else None,
            configs.Options.model_validate_json(stored.options),
            stored.origin,
            stored.names,
            stored.is_read,
            stored.key,
        )
        return Plan(self.graph, mount)


def row_of(returned: Returned) -> dict[str, Any]:
    """A returned graph in the form that `df._mount` takes."""
    plan, task = returned.plan, returned.task
    mount = plan.mount
    assert mount
    return {
        "first": plan.root.number,
        "last": plan.root.last,
        "task": task.node,
        "item": task.item,
        "generation": task.generation,
        "has_undo": "COMPENSATE" in plan.by_kind,
        "graph": plan.envelope,
        "mount": _StoredMount(
            mount.depth,
            [place.number for place in mount.around],
            mount.maps,
            mount.scopes,
            mount.ancestry,
            mount.is_fanned_out,
            mount.undo_of.number if mount.undo_of else None,
            mount.options.model_dump_json(exclude_defaults=True),
            mount.origin,
            dict(mount.names),
            mount.is_read,
            mount.key,
        ),
    }
