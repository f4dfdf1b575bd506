"""What is shown of the chosen execution, or else of the run as a whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pgdurable_celery.flower.run.entries import Entry
from pgdurable_celery.graph.plan import WAITS, WORK
from pgdurable_celery.store.clients import history
from pgdurable_celery.store.clients.history import Attempt, Child, FailedStep, Text
from pgdurable_celery.store.clients.operations import Wait
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.views import RunView

Ask = Callable[[Query[Any]], Any]
MAX_ATTEMPTS = 20
_MAX_TEXT = 20_000


@dataclass
class Details:
    entry: Entry
    status: str
    #: A statement, or else only a title, since other settings may hold credentials.
    step: str
    error: str | None
    waits: list[Wait]
    attempts: list[Attempt]
    children: list[Child]
    failed_steps: list[FailedStep]
    notes: list[str] = field(default_factory=list)


def texts_of(ask: Ask, run: RunView, entry: Entry | None, most: int | None = _MAX_TEXT) -> dict[str, Text]:
    """By their titles. Without `most`, they are whole."""
    if entry is None:
        found = {"Input": ask(history.run_input(run.id, most))}
        found["Output"] = ask(history.run_output(run.id, most)) if run.status == "completed" else None
    else:
        source, given = (
            entry.scope.item_source,
            next((each.input for each in _waits(run, entry) if each.input), None),
        )
        has_result = entry.status in {"completed", "troubled"} and (entry.at or not entry.facts.has_returned)
        found = {
            "Item": source and ask(history.item_input(run.id, *source, most)),
            "Input": Text(given, len(given))
            if given
            else None
            if entry.at
            else ask(history.step_input(run.id, entry.part, most)),
            "Result": has_result
            and ask(
                history.result(
                    run.id,
                    entry.part if entry.scope.is_latest else entry.last_step,
                    most,
                    is_shown=entry.scope.is_shown,
                )
            ),
        }
    return {title: text for title, text in found.items() if text}


def details_of(ask: Ask, run: RunView, entry: Entry, shown_status: str | None) -> Details:
    """`shown_status` is the node's in the graph."""
    part, facts, kind = entry.part, entry.facts, entry.node.node_type
    attempts = [] if entry.at else ask(history.attempts(run.id, part, MAX_ATTEMPTS))
    error = facts.error or next((each.error for each in attempts[:1]), None)
    is_step = kind in {*WORK, *WAITS, "CHILD"}
    has_children = kind in {"CHILD", "MAP", "TASK"} and entry.status and not facts.has_returned
    until = None if entry.status == "running" else facts.ended_at
    details = Details(
        entry,
        entry.status or ("pending" if entry.scope.is_running and shown_status != "skipped" else "skipped"),
        entry.node.query or "" if kind == "SQL" else entry.title,
        str(error) if error and entry.status == "failed" else None,
        _waits(run, entry),
        attempts,
        ask(history.children(run.id, part, facts.started_at, until)) if has_children else [],
        ask(history.failed_steps(run.id, part)) if kind == "MAP" else [],
    )
    if facts.has_returned and not entry.at:
        details.notes.append("It returned a graph, whose steps are in the history.")
    if not (entry.scope.is_latest or entry.status or is_step):
        details.status = "not kept"
        details.notes.append("Of an earlier iteration, only work and waits are kept.")
    return details


def _waits(run: RunView, entry: Entry) -> list[Wait]:
    key = entry.node.node_id, entry.scope.item
    return [
        each
        for each in run.waits
        if (each.node_id, each.item) == key and entry.scope.is_latest and not entry.at
    ]
