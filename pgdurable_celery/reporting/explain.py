"""A run drawn as text. `df.explain` draws the same."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from pgdurable_celery.graph.plan import COMPILED_NAME, MAX_NODES
from pgdurable_celery.reporting.inference import CONDITION, LEFT, RIGHT, NodeReport, children, config_of

SYMBOLS = {"completed": "✓", "failed": "✗", "running": "⏳", "pending": "○", "skipped": "⊘", "cancelled": "⊘"}

#: Only their children are drawn.
UNDRAWN = {"THEN", "BLOCK"}

_LINE_BREAK = re.compile(r"[ \t]*[\r\n][ \t\r\n]*")
_HEADINGS = {
    ("IF", CONDITION): "? condition:",
    ("IF", LEFT): "✓ then:",
    ("IF", RIGHT): "✗ else:",
    ("LOOP", CONDITION): "? while:",
    ("LOOP", LEFT): "↻ body:",
    ("TASK", LEFT): "↳ returned:",
    ("MAP", LEFT): "↻ each:",
    ("TIMEOUT", LEFT): "▸ do:",
    ("LIMIT", LEFT): "▸ do:",
    ("CATCH", LEFT): "▸ do:",
    ("CATCH", RIGHT): "✗ on error:",
    ("COMPENSATE", LEFT): "▸ do:",
    ("COMPENSATE", RIGHT): "↩ undo:",
}


def explain(
    run_id: str, label: str | None, status: str, output: str | None, nodes: Sequence[NodeReport], root: str
) -> str:
    header = [
        f"Instance: {run_id}" + ("" if label is None else f" ({_one_line(label)})"),
        f"Status:   {SYMBOLS[status]} {status.capitalize()}",
    ]
    if output is not None:
        header.append(f"Output:   {_shorten(_one_line(output), 60)}")
    lines = _draw({node.node_id: node for node in nodes}, root)
    width = max(map(len, lines)) + 4
    return "\n".join([*header, "", *(line.ljust(width) for line in lines)])


def _draw(by_id: Mapping[str, NodeReport], root: str) -> list[str]:
    lines: list[str] = []
    pending: list[tuple[str, str | None, str, str, str]] = [(root, None, "", "", "    ")]
    while pending:
        node_id, title, indent, connector, below = pending.pop()
        node = by_id[node_id]
        slots = list(children(node)) if node.left_node else []
        lines += [title] if title else []
        if config_of(node).get("source") == "":
            continue
        if node.node_type in UNDRAWN:
            pending += [
                (child, None, indent, connector if slot == LEFT else "→ ", "    ")
                for slot, child in slots[::-1]
            ]
            continue
        lines.append(f"{indent}{connector}{describe(node)} {SYMBOLS[node.inferred_status]}")
        for slot, child in slots if node.node_type == "LOOP" else slots[::-1]:
            is_last = node.node_type not in {"JOIN", "RACE"} or slot == slots[-1][0]
            arms = ("└─", "    ") if is_last else ("├─", "│   ")
            if is_flat(node):
                pending.append((child, None, indent, "↳ ", "    "))
            else:
                pending.append(
                    (child, indent + below + heading(node.node_type, slot), f"{indent}{below}  ", *arms)
                )
    return lines


def is_flat(node: NodeReport) -> bool:
    """A task of a returned graph has its own drawn after it and not inside it, or a long recursion would run off the page."""
    return node.node_type == "TASK" and int(node.node_id, 16) > MAX_NODES


def heading(node_type: str, slot: int) -> str:
    return _HEADINGS.get((node_type, slot), f"║ branch {slot - 1}:")


def describe(node: NodeReport) -> str:
    name = name_of(node) if node.node_type != "RACE" else None
    return text_of(node) + (f" |=> '{name}'" if name else "")


def name_of(node: NodeReport) -> str | None:
    """A function's line has its variable in it already."""
    is_own = (
        node.result_name
        and not node.result_name.startswith(COMPILED_NAME)
        and "source" not in config_of(node)
    )
    return node.result_name if is_own else None


def text_of(node: NodeReport) -> str:  # noqa: C901 - one case for each kind
    kind = node.node_type
    match kind, config_of(node):
        case _, {"source": str(source)}:
            text = _shorten(source, 100)
        case "SQL", _:
            text = f"SQL: {_shorten(_one_line(node.query or ''), 50)}"
        case "SLEEP", config if not config:
            text = f"SLEEP {node.query}s"
        case "WAIT_SCHEDULE", {"cron_expr": cron}:
            text = f"WAIT '{cron}'"
        case "SIGNAL", {"signal_name": name, "timeout_seconds": int(seconds) | float(seconds)}:
            text = f"SIGNAL '{name}' ({seconds}s)"
        case "SIGNAL", {"signal_name": name}:
            text = f"SIGNAL '{name}'"
        case "HTTP" | "HTTP_MULTIPART", {"method": method, "url": url}:
            text = f"{kind} {method} {_shorten(re.sub('//[^/?#]*@', '//***@', url, count=1), 40)}"
        case "BREAK", {"break_value": str(value)}:
            text = f"BREAK '{_shorten(value, 20)}'"
        case "LOOP", config:
            text = "LOOP (while)" if config.keys() & {"condition", "condition_node"} else "LOOP (infinite)"
        case "JOIN", _:
            text = f"JOIN ({len(list(children(node)))})"
        case ("TASK", {"task": name}) | ("CHILD", {"workflow": str(name)}):
            text = f"{kind} {name}"
        case "FAIL", {"reason": reason}:
            text = f"FAIL '{_shorten(reason, 40)}'"
        case "LIMIT", {"limits": list(limits)}:
            text = f"LIMIT {', '.join(str(limit.get('name')) for limit in limits)}"
        case "TIMEOUT", {"seconds": int(seconds) | float(seconds)}:
            text = f"TIMEOUT {seconds}s"
        case _:
            text = kind
    return _one_line(text)


def _shorten(text: str, most: int) -> str:
    return f"{text[: most - 3]}..." if len(text) > most else text


def _one_line(text: str) -> str:
    return _LINE_BREAK.sub(" ", text).strip(" ")
