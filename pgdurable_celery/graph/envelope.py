"""From nodes to the envelope, the JSON text that SQL's builders make too and that a run stores."""

from __future__ import annotations

import json
from typing import Any, Protocol, TypeGuard, runtime_checkable

from pgdurable_celery.graph import configs
from pgdurable_celery.graph.checks import check
from pgdurable_celery.graph.nodes import Node, NodeLike, as_node
from pgdurable_celery.graph.plan import MAX_DEPTH, MAX_NODES, Plan, invalid, too_many_nodes
from pgdurable_celery.graph.refs import Ref
from pgdurable_celery.graph.sizes import MAX_INPUT
from pgdurable_celery.graph.templates import Template

_MAX_INNER_NODES = 5 * MAX_NODES


def to_envelope(graph: NodeLike) -> str:
    """Check a graph and write it out. Raises `GraphError` with the path of a bad node."""
    check(Plan(envelope := write(as_node(graph))))
    return envelope


def write(node: Node) -> str:
    """Write a graph out, checking only its size."""
    return json.dumps(_Writer().write(node, "root"), separators=(",", ":"), ensure_ascii=False)


def lines_of(node: Node) -> list[int | None]:
    """For each node of a compiled function, in the order of their numbers, its line in the function's file."""
    (writer := _Writer()).write(node, "root")
    return writer.lines


def is_name(text: object) -> TypeGuard[str]:
    """Where a workflow or a graph is taken, one word is a workflow's name, unless it is a whole statement."""
    is_word = isinstance(text, str) and len(text.split()) == 1
    return is_word and str(text).strip().rstrip(";").upper() not in {"VACUUM", "ANALYZE", "CHECKPOINT"}


@runtime_checkable
class Named(Protocol):
    """A workflow."""

    @property
    def name(self) -> str: ...

    @property
    def envelope(self) -> str: ...

    @property
    def settings(self) -> dict[str, Any]: ...


def child(workflow: Named | NodeLike, input: object = None, *, key: str | Ref | None = None) -> Node:
    """Start a run of its own and wait for its result. It is cancelled with its parent.

    A workflow that is given by its name is looked up when the node is reached, so it can be the caller's own.
    """
    name: str | None
    graph: str | None
    settings = None
    if isinstance(workflow, Named):
        name, graph, settings = workflow.name, workflow.envelope, workflow.settings or None
    else:
        name, graph = (workflow.strip(), None) if is_name(workflow) else (None, to_envelope(workflow))
    config = configs.Child(
        workflow=name,
        graph=graph,
        settings=settings,
        input=Template.of(input, "the input"),
        key=Template.of(key, "the key"),
    )
    return Node(kind="CHILD", config=config)


class _Writer:
    def __init__(self) -> None:
        self.count = self.inner_count = self.size = 0
        self.lines: list[int | None] = []

    def write(self, node: Node, path: str, line: int | None = None) -> dict[str, Any]:
        # Counted here, since a few reused nodes can stand for an enormous tree.
        self.count += 1
        if self.count > MAX_NODES:
            raise too_many_nodes()
        if path.count(".") > MAX_DEPTH:
            raise invalid(path, f"the graph exceeds the maximum nesting depth of {MAX_DEPTH}")
        self.lines.append(line := node.line or line)
        node = _balanced(_unwrapped(node))
        written: dict[str, Any] = {"node_type": node.kind}
        for side, branch in zip(("left", "right"), node.children, strict=False):
            written[f"{side}_node"] = self.write(branch, f"{path}.{side}", line)
        if node.condition:
            written["condition_node"] = self.write(node.condition, f"{path}.condition_node", line)
        for index, extra in enumerate(node.children[2:]):
            written.setdefault("extra_nodes", []).append(
                self.write(extra, f"{path}.extra_nodes[{index}]", line)
            )
        is_lone_branch = node.kind == "JOIN" and not node.children[1:]
        options = node.options.model_dump(mode="json", exclude_defaults=True)
        if isinstance(node.config, configs.Child) and node.config.graph:
            self.inner_count += node.config.graph.count('"node_type":')
            self._grow(node.config.graph)
            options["graph"] = json.loads(node.config.graph)
            options |= {"settings": node.config.settings} if node.config.settings else {}
        optional: dict[str, Any] = {
            "query": node.config.to_query() or ("{}" if is_lone_branch else None),
            "result_name": node.name,
            "options": options or None,
        }
        self._grow(optional["query"] or "")
        return written | {key: field for key, field in optional.items() if field is not None}

    def _grow(self, text: str) -> None:
        self.size += len(text)
        if self.inner_count > _MAX_INNER_NODES:
            raise invalid(
                "root",
                f"its children's graphs have over {_MAX_INNER_NODES:,} nodes in all; start them by name",
            )
        if self.size > MAX_INPUT:
            raise invalid(
                "root", "the graph is over the limit of 64 MiB; put its data in the input, or in a table"
            )


def _unwrapped(node: Node) -> Node:
    """The node's outermost wrapper, as a node around the rest."""
    if not node.wrappers:
        return node
    *inner, outer = node.wrappers
    # A handler's result takes the name too. An undo must see it even if a handler ran later.
    takes_name = outer.kind == "CATCH"
    keeps_name = not takes_name or any(each.kind == "COMPENSATE" for each in inner)
    rest = node.model_copy(update={"wrappers": tuple(inner), "name": node.name if keeps_name else None})
    return outer.model_copy(
        update={"children": (rest, *outer.children), "name": node.name if takes_name else None}
    )


def _balanced(node: Node) -> Node:
    """Sequences and races are binary in the envelope. Halving keeps long ones shallow."""
    if node.kind not in {"THEN", "RACE"} or len(node.children) == 2:
        return node
    middle = len(node.children) // 2
    halves = (node.children[:middle], node.children[middle:])
    children = tuple(Node(kind=node.kind, children=half) if half[1:] else half[0] for half in halves)
    return node.model_copy(update={"children": children})
