"""A run as a coloured tree, or as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import click

from pgdurable_celery.graph.placeholders import as_text
from pgdurable_celery.reporting.explain import SYMBOLS
from pgdurable_celery.store.clients.queries import RunState
from pgdurable_celery.views import RunView, StepView

_NOT_TAKEN_UP = "No worker has taken it up yet. `pgdurable doctor` says whether one is running."
_STREAM_LINES = 20
_COLOURS = {"completed": "green", "failed": "red", "running": "blue", "cancelled": "yellow"}
_FILLS = {
    "completed": "#d3f0d8",
    "failed": "#fbd5d1",
    "running": "#d6e4ff",
    "pending": "#ffffff",
    "skipped": "#eeeeee",
}


def printable(text: str) -> str:
    """Users' text must not move the cursor, or start a line of its own."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def coloured(text: str, status: str) -> str:
    return click.style(printable(text), fg=_COLOURS.get(status), dim=status == "skipped")


def status_of(run: RunState) -> str:
    return f"{run.status} (paused)" if run.paused else run.status


def tags_of(run: RunState) -> str:
    return " ".join(f"{name}={as_text(tag)}" for name, tag in run.tags.items())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    texts = ([printable("-" if cell in {None, ""} else str(cell)) for cell in row] for row in rows)
    lines = [headings, *texts]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = map(str.ljust, line, widths)
        shown = (
            coloured(cell, cell.strip()) if name == "STATUS" else cell
            for name, cell in zip(headings, cells, strict=True)
        )
        click.echo("  ".join(shown).rstrip())


def tree(run: RunView) -> str:
    about, info = run.overview, run.info
    facts = {"workflow": about.workflow, "key": about.key, "label": run.label, "parent": about.parent_id}
    facts |= {"forked from": info.forked_from, "forks": ",".join(info.forks), "tags": tags_of(info)}
    lines = [
        f"{click.style(run.id, bold=True)}  {coloured(status_of(run.info).replace(run.status, run.state), run.status)}  "
        + printable("  ".join(f"{name}={fact}" for name, fact in facts.items() if fact)),
        *([printable(run.output)[:300]] if run.output else []),
        *([_NOT_TAKEN_UP] * (run.status == "pending")),
        *(["An undo step failed."] * bool(about.undo_failed)),
        *map(printable, run.notices),
        "",
    ]
    lines += _lines(run.steps, "")
    for stream in run.streams:
        lines += ["", click.style(f"Stream {printable(stream.name)}, {stream.count:,} event(s):", bold=True)]
        lines += [f"  {printable(line)}" for line in stream.text.split("\n")[-_STREAM_LINES:]]
    return "\n".join(lines)


def _lines(steps: list[StepView], indent: str) -> Iterator[str]:
    for step in steps:
        name = f" as {step.name}" if step.name else ""
        note = click.style(f"  {printable(step.note)}", dim=step.status != "failed") if step.note else ""
        number = click.style(f"  #{int(step.id, 16)}", dim=True) if step.branches else ""
        yield indent + coloured(f"{SYMBOLS[step.status]} {step.text}{name}", step.status) + number + note
        for branch in step.branches:
            is_last = branch is step.branches[-1]
            yield f"{indent}{'└─' if is_last else '├─'} {branch.title}"
            yield from _lines(branch.steps, indent + ("   " if is_last else "│  "))


def mermaid(run: RunView) -> str:
    lines = ["flowchart TD"]
    for step in run.walk():
        # Everything but letters and digits as an entity, so that text stays text.
        text = re.sub(r"[^\w ]", lambda found: f"#{ord(found[0])};", printable(step.text))
        opening, closing = ("{{", "}}") if step.branches else ("[", "]")
        lines.append(f'  n{step.id}{opening}"{text}"{closing}:::{step.status}')
    _link(run.steps, [], "", lines)
    lines += [f"  classDef {status} fill:{fill},color:#000" for status, fill in _FILLS.items()]
    return "\n".join(lines)


def _link(steps: list[StepView], ends: list[str], title: str, lines: list[str]) -> list[str]:
    """Adds the arrows of a sequence that follows `ends`, and returns where it ends."""
    for step in steps:
        lines += [f"  n{end} -->{f'|{title}|' if title else ''} n{step.id}" for end in ends]
        ends, title = [], ""
        for branch in step.branches:
            last = _link(branch.steps, [step.id], branch.title, lines)
            if step.type == "LOOP" or branch.title == "condition":
                lines += [f"  n{end} -.-> n{step.id}" for end in last]
            elif branch.title != "undo":
                ends += last
        ends = ends or [step.id]
    return ends
