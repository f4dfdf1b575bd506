"""Every node's status, inferred from the stored rows. Nothing inferred is ever written.

Walking down from the root, the first rule that fits a node wins:

1. Terminal in the current generation: its stored status.
2. Under an ancestor that is terminal in the current generation, on an IF's unchosen arm, in a child
   that its parent lists as skipped, or in a run that has ended: `skipped`.
3. Stamped by an earlier iteration: `pending`, since it will run again.
4. Its stored status.

A node with no stamp counts as current. An undo runs after its ancestors have ended, so they do not
decide it. `df._infer` is this function in SQL.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pgdurable_celery.engine.lineage import Generation, read_stamp

TERMINAL = {"completed", "failed"}
CONDITION, LEFT, RIGHT = 1, 2, 3


class NodeReport(Struct, frozen=True, gc=False):  # Collecting took half the time of a large run's report.
    """One node of a run, with the columns of `df.instance_nodes`."""

    node_id: str
    node_type: str
    query: str | None = None
    result_name: str | None = None
    left_node: str | None = None
    right_node: str | None = None
    status: str = "pending"
    result: Any = None
    status_details: dict[str, Any] | None = None
    inferred_status: str = "pending"
    inferred_status_from_ancestor_id: str | None = None
    updated_at: datetime | None = None


def config_of(node: NodeReport) -> dict[str, Any]:
    is_object = node.node_type != "SQL" and re.match(r"\s*\{", node.query or "")
    try:
        config: dict[str, Any] = json.loads(node.query or "") if is_object else {}
    except json.JSONDecodeError:
        return {}
    return config


def children(node: NodeReport) -> Iterator[tuple[int, str]]:
    """Each child's slot and id."""
    config = config_of(node) if node.node_type in {"IF", "LOOP", "JOIN"} else {}
    ids = [config.get("condition_node"), node.left_node, node.right_node, *config.get("extra_nodes", ())]
    return ((slot, child) for slot, child in enumerate(ids, CONDITION) if child)


class _Above(Struct, frozen=True):
    """What a node's ancestors say."""

    current: Generation = ()
    decider: str | None = None
    leader: str | None = None  # the one whose scope has gone furthest
    lead: int = 0


def infer(nodes: Sequence[NodeReport], root: str, *, has_ended: bool) -> list[NodeReport]:
    by_id = {node.node_id: node for node in nodes}
    judged: dict[str, NodeReport] = {}
    stack = [(root, _Above())]
    while stack:
        node_id, above = stack.pop()
        if (node := by_id.get(node_id)) and node_id not in judged:
            own = _generation(node)
            judged[node_id] = _judge(node, own, above, has_ended)
            stack += _descend(node, own, above, by_id)
    return [judged.get(node.node_id) or _judge(node, None, _Above(), has_ended) for node in nodes]


def _generation(node: NodeReport) -> Generation | None:
    return read_stamp(node.status_details and node.status_details.get("execution_id"))


def _is_stale(own: Generation | None, above: _Above) -> bool:
    return own is not None and own[: len(above.current)] < above.current


def _descend(
    node: NodeReport, own: Generation | None, above: _Above, by_id: Mapping[str, NodeReport]
) -> Iterator[tuple[str, _Above]]:
    if node.left_node is None:
        return
    chosen: list[str] = []
    skipped: set[str] = set()
    if not _is_stale(own, above):
        skipped.update((node.status_details or {}).get("skipped", ()))
        if own:
            above = replace(above, current=own)
            if own[-1] >= above.lead:
                above = replace(above, leader=node.node_id, lead=own[-1])
        if node.status in TERMINAL:
            above = replace(above, decider=node.node_id)
        elif node.node_type == "IF":
            arms = [by_id[arm] for arm in (node.left_node, node.right_node) if arm and arm in by_id]
            chosen = [
                arm.node_id
                for arm in arms
                if arm.status != "pending" and not _is_stale(_generation(arm), above)
            ]
    for slot, child in children(node):
        if node.node_type == "COMPENSATE" and slot == RIGHT:
            yield child, replace(above, decider=None)
        elif child in skipped or (len(chosen) == 1 and slot != CONDITION and child not in chosen):
            yield child, replace(above, decider=node.node_id)
        else:
            yield child, above


def _judge(node: NodeReport, own: Generation | None, above: _Above, has_ended: bool) -> NodeReport:
    is_stale = _is_stale(own, above)
    if node.status in TERMINAL and not is_stale:
        status, ancestor = node.status, None
    elif above.decider or has_ended:
        status, ancestor = "skipped", above.decider
    elif is_stale:
        status, ancestor = "pending", above.leader
    else:
        status, ancestor = node.status, None
    return replace(node, inferred_status=status, inferred_status_from_ancestor_id=ancestor)
