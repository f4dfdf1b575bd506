"""The commands that start, show and act on runs."""

from __future__ import annotations

import difflib
import re
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from pgdurable_celery.cli import drawing
from pgdurable_celery.cli.context import Json, json_option, load_durable, print_json
from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.runs import LIVE, NOT_GIVEN, Run
from pgdurable_celery.client.starts import Workflow
from pgdurable_celery.errors import DurableError, GraphError, RunFailed, RunNotFound, WaitTimeout
from pgdurable_celery.graph.envelope import is_name
from pgdurable_celery.store import operations
from pgdurable_celery.views import RunView, view
from pgdurable_celery.worker.retention import BATCH

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_EXPRESSION = re.compile(r"""\s*(['(@{]|\$\w*\$|[eE]'|df\.)""")


def _age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([smhdw])\s*", text.lower())):
        raise ValueError(f"{text!r} is not an age such as 90s, 15m, 12h or 30d")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except ValueError:
        return datetime.now(UTC) - _age(text)


def _filters(command: Any) -> Any:
    when = "A time such as 2030-01-31T09:00, or an age such as 2h."
    for option in (
        click.option("--until", type=_moment, metavar="TIME", help="Started before. " + when),
        click.option("--since", type=_moment, metavar="TIME", help="Started since. " + when),
        click.option("--label"),
        click.option("--workflow"),
    ):
        command = option(command)
    return command


def _find(durable: Durable, id_or_key: str) -> Run:
    for how in ("id", "key"):
        try:
            return durable.get(**{how: id_or_key})
        except RunNotFound:
            continue
    raise RunNotFound(
        f"this role has no run with the id or key {id_or_key!r}; `pgdurable list` shows its runs"
    )


def _graph(durable: Durable, target: str) -> Workflow | str:
    if _EXPRESSION.match(target):
        envelope = durable._gateway.ask(operations.envelope_of(target.strip().rstrip(";")))
        return Workflow("", envelope, durable)
    is_unknown = is_name(target) and target not in durable.workflows
    close = is_unknown and difflib.get_close_matches(target, durable.workflows, n=1)
    if close and target not in durable._gateway.ask(operations.published_names()):
        raise GraphError(f"there is no workflow {target!r}; did you mean {close[0]!r}?")
    return target


@click.command()
@click.argument("target")
@click.option(
    "-i", "--input", "given", type=Json(), help="The run's input: JSON, @FILE, or - for standard input."
)
@click.option("--key", help="Start nothing if a run has this key.")
@click.option("--label")
@click.option("--attempts", type=click.IntRange(1, 100), help="For nodes with no retry policy.")
@click.option("--priority", type=int, help="Lower goes first.")
@click.option("--wait", is_flag=True, help="Show progress until the run ends, then its result.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after so long.")
@json_option
def start(
    target: str, given: object, wait: bool, timeout: float | None, as_json: bool, **options: Any
) -> None:
    """Start TARGET: a workflow's name, a SQL statement, or an expression such as "'a' ~> 'b'"."""
    durable = load_durable()
    run = durable.start(_graph(durable, target), given, **options)
    report: dict[str, object] = {"id": run.id, "created": run.created}
    if not as_json:
        click.echo(run.id, err=wait)
    try:
        if wait:
            _show_progress(run, timeout)
            report |= {"status": "completed", "result": run.result()}
    except RunFailed as failure:
        report |= {"status": failure.status, "error": failure.error}
        raise
    finally:
        if as_json or "result" in report:
            print_json(report if as_json else report["result"])


def _show_progress(run: Run, timeout: float | None) -> None:
    began, shown = time.monotonic(), ""
    while (seen := view(run)).status in LIVE:
        if (line := _progress(seen)) != shown:
            click.echo(shown := line, err=True)
        try:
            run.wait(0.5)
        except WaitTimeout:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise WaitTimeout(
                    f"run {run.id} is still {seen.status} after {timeout:g} s: {line}"
                ) from None


def _progress(run: RunView) -> str:
    if run.status == "pending":
        return "waiting for a worker"
    counts = Counter(step.status for step in run.walk() if not step.branches)
    doing = [f"{step.text}: {step.note}" for step in run.walk() if step.status == "running" and step.note]
    done = counts.total() - counts["pending"] - counts["running"]
    return drawing.printable(f"{done}/{counts.total()} steps  {'; '.join(doing[:2])}")


@click.command("list")
@click.option("--status", type=click.Choice(operations.STATUSES, case_sensitive=False))
@_filters
@click.option("--undo-failed", is_flag=True, help="Only runs with an undo step that failed.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@json_option
def list_runs(as_json: bool, undo_failed: bool, **only: Any) -> None:
    """List runs, newest first."""
    found = [run.info for run in load_durable().list(undo_failed=undo_failed or None, **only) if run.info]
    if as_json:
        print_json(found)
        return
    rows = [("ID", "STATUS", "STARTED", "WORKFLOW", "KEY", "LABEL")]
    for run in found:
        started = f"{run.created_at.astimezone():%Y-%m-%d %H:%M:%S}"
        rows.append((run.id, run.status, started, run.workflow or "-", run.key or "-", run.label or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo(
            f"{cells[0]}  {drawing.coloured(cells[1], row[1])}  {drawing.printable('  '.join(cells[2:])).rstrip()}"
        )


@click.command()
@click.argument("run")
@click.option("--watch", is_flag=True, help="Draw it again as it changes, until it ends.")
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@json_option
def show(run: str, watch: bool, mermaid: bool, as_json: bool) -> None:
    """Show where RUN, an id or a key, is and why."""
    found, drawn = _find(load_durable(), run), ""
    while True:
        seen = view(found)
        if as_json and not (watch and seen.status in LIVE):
            print_json({"id": seen.id, "status": seen.status, "label": seen.label, "output": seen.output}
                       | {"error": seen.overview.error, "nodes": found.nodes(), "waits": seen.waits})  # fmt: skip
        elif not as_json and (drawing_now := (drawing.mermaid if mermaid else drawing.tree)(seen)) != drawn:
            if watch:
                click.clear()
            click.echo(drawn := drawing_now)
        if not watch:
            return
        if seen.status not in LIVE:
            sys.exit(0 if seen.status == "completed" else 3)
        time.sleep(0.5)


def _acted(run: Run, accepted: bool, done: str, as_json: bool) -> None:
    if as_json:
        print_json({"id": run.id, "accepted": accepted, "status": run.status()})
    if not accepted and run.status() in LIVE:
        raise DurableError("nothing was sent: the key has been used, or no node is waiting")
    if not accepted:
        raise DurableError(f"run {run.id} has ended already ({run.status()})")
    if not as_json:
        click.echo(f"{done} {run.id}")


@click.command()
@click.argument("run")
@click.argument("name")
@click.argument("data", type=Json(), required=False)
@click.option("--match", help="Only for a node that waits with this match.")
@click.option("--key", help="Send nothing if this signal has been sent with this key.")
@click.option("--keep/--no-keep", default=True, help="Keep it until a node waits for it.  [default: keep]")
@json_option
def signal(run: str, name: str, data: object, as_json: bool, **how: Any) -> None:
    """Send RUN the signal NAME, with JSON as its DATA."""
    found = _find(load_durable(), run)
    _acted(found, found.signal(name, data, **how), "Signalled", as_json)


@click.command()
@click.argument("run")
@click.option("--reason", default="Cancelled by user")
@click.option("--undo/--no-undo", default=True, help="Run its undo steps.  [default: undo]")
@json_option
def cancel(run: str, reason: str, undo: bool, as_json: bool) -> None:
    """Cancel RUN."""
    found = _find(load_durable(), run)
    _acted(found, found.cancel(reason, undo=undo), "Cancelled", as_json)


@click.command()
@click.argument("run", required=False)
@click.option(
    "--result", type=Json(), default=NOT_GIVEN, help="The failed step's result, instead of running it again."
)
@_filters
@json_option
def resume(run: str | None, result: object, as_json: bool, **only: Any) -> None:
    """Resume the failed RUN, or every failed run that the options match."""
    if bool(run) == any(only.values()) or (result is not NOT_GIVEN and not run):
        raise click.UsageError(
            "give either a run, or --workflow, --label, --since or --until; --result needs a run"
        )
    durable = load_durable()
    ids = [
        each.id for each in ([_find(durable, run).resume(result=result)] if run else durable.resume(**only))
    ]
    if as_json:
        print_json({"resumed": ids})
    else:
        click.echo("\n".join(f"Resumed {each}" for each in ids) or "No failed run matches.")


@click.command()
@click.option("--older-than", type=_age, required=True, metavar="AGE", help="Such as 12h or 30d.")
@json_option
def purge(older_than: timedelta, as_json: bool) -> None:
    """Delete the runs that ended more than AGE ago."""
    gateway, total = load_durable()._gateway, 0
    while purged := gateway.ask(operations.purge(older_than.total_seconds(), BATCH)):
        total += purged
    if as_json:
        print_json({"purged": total})
    else:
        click.echo(f"Deleted {total} run(s).")
