"""The commands that start, list and show runs."""

from __future__ import annotations

import sys
import time
from collections import Counter
from typing import Any

import click

from pgdurable_celery.cli import drawing
from pgdurable_celery.cli.context import Json, json_option, load_durable, print_json
from pgdurable_celery.cli.options import filter_options, find, graph_of, tag_option
from pgdurable_celery.client.runs import Run
from pgdurable_celery.client.starts import Signal
from pgdurable_celery.errors import RunFailed, WaitTimeout
from pgdurable_celery.store.clients.queries import LIVE, RunState
from pgdurable_celery.views import RunView, view


@click.command()
@click.argument("target")
@click.option(
    "-i", "--input", "given", type=Json(), help="The run's input: JSON, @FILE, or - for standard input."
)
@click.option("--key", help="Start nothing if a run has this key.")
@click.option("--label")
@click.option("--attempts", type=click.IntRange(1, 100), help="For nodes with no retry policy.")
@click.option("--priority", type=int, help="Lower goes first.")
@tag_option
@click.option(
    "--signal", type=(str, Json()), metavar="NAME DATA", help="Send this to the run too, new or not."
)
@click.option("--wait", is_flag=True, help="Show progress until the run ends, then its result.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after so long.")
@json_option
def start(
    target: str, given: object, wait: bool, timeout: float | None, as_json: bool, **options: Any
) -> None:
    """Start TARGET: a workflow's name, a SQL statement, or an expression such as "'a' ~> 'b'"."""
    durable = load_durable()
    options["signal"] = options["signal"] and Signal(*options["signal"])
    run = durable.start(graph_of(durable, target), given, **options)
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
@filter_options
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@click.option("--after", metavar="CURSOR", help="For the next page.")
@json_option
def list_runs(as_json: bool, limit: int, **only: Any) -> None:
    """List runs, newest first."""
    found = [run.info for run in load_durable().list(limit=limit + 1, **only) if run.info]
    if as_json:
        print_json(found[:limit])
    else:
        headings = ("ID", "STATUS", "STARTED", "WORKFLOW", "KEY", "LABEL", "TAGS", "ERROR")
        drawing.print_table(headings, list(map(_row, found[:limit])))
    if found[limit:]:
        cursor = found[limit - 1].cursor
        click.echo(f"There are more than {limit}: raise --limit, or add --after '{cursor}'", err=True)


def _row(run: RunState) -> tuple[object, ...]:
    started = f"{run.created_at.astimezone():%Y-%m-%d %H:%M:%S}"
    error = run.error and " at ".join(filter(None, (run.error.type, run.error.step)))
    return (
        run.id,
        drawing.status_of(run),
        started,
        run.workflow,
        run.key,
        run.label,
        drawing.tags_of(run),
        error,
    )


@click.command()
@filter_options
def count(**only: Any) -> None:
    """Count runs."""
    click.echo(load_durable().count(**only))


@click.command()
@click.argument("run")
@click.option("--watch", is_flag=True, help="Draw it again as it changes, until it ends.")
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@json_option
def show(run: str, watch: bool, mermaid: bool, as_json: bool) -> None:
    """Show where RUN, an id or a key, is and why."""
    found, drawn = find(load_durable(), run), ""
    while True:
        seen = view(found)
        if as_json and not (watch and seen.status in LIVE):
            print_json({"id": seen.id, "status": seen.status, "label": seen.label, "output": seen.output}
                       | {"paused": seen.info.paused, "tags": seen.info.tags}
                       | {"error": seen.overview.error, "nodes": found.nodes(), "waits": seen.waits}
                       | {"streams": seen.streams})  # fmt: skip
        elif not as_json and (drawing_now := (drawing.mermaid if mermaid else drawing.tree)(seen)) != drawn:
            if watch:
                click.clear()
            click.echo(drawn := drawing_now)
        if not watch:
            return
        if seen.status not in LIVE:
            sys.exit(0 if seen.status == "completed" else 3)
        time.sleep(0.5)
