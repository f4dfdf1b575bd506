"""The commands that act on one run, or on all that a filter matches."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import click

from pgdurable_celery.cli.context import Json, json_option, load_durable, print_json
from pgdurable_celery.cli.drawing import printable
from pgdurable_celery.cli.options import explaining, filter_options, find, graph_of
from pgdurable_celery.client import typed
from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.runs import NOT_GIVEN, Run
from pgdurable_celery.client.upgrades import UpgradeReport
from pgdurable_celery.errors import DurableError
from pgdurable_celery.store.clients import moves, operations
from pgdurable_celery.store.clients.queries import LIVE
from pgdurable_celery.worker.services.retention import BATCH

_PASSED_OVER = {
    "signal": "each has ended, has had this key, or is not waiting",
    "cancel": "all have ended",
    "pause": "each has ended or is paused already",
    "resume": "none is paused or can be resumed. A child resumes with its parent, and an undone run can only be forked",
    "delete": "none has ended. With --cancel, live runs are deleted too",
    "upgrade": "each has completed or been cancelled",
}


def _for_one_or_many(command: Callable[..., None]) -> click.Command:
    dry_run = click.option("--dry-run", is_flag=True, help="Change nothing, and say what would be acted on.")
    return click.command()(filter_options(dry_run(json_option(command))))


def _filter_in(only: dict[str, Any]) -> dict[str, Any]:
    return {name: given for name, given in only.items() if given and name != "dry_run"}


def _is_filtered(run: str | None, only: dict[str, Any]) -> bool:
    if bool(run) == bool(_filter_in(only)):
        raise click.UsageError("give either a run, or a filter such as --workflow, --label, --tag or --since")
    return not run


def _note(text: str) -> None:
    click.echo(f"Note: {printable(text)}", err=True)


def _show_progress(seen: int, total: int) -> None:
    if total > BATCH:
        click.echo(f"{seen:,} of {total:,}", err=True)


def _act(
    action: str, done: str, run: str | None, as_json: bool, only: dict[str, Any], *args: object, **how: Any
) -> None:
    durable = load_durable()
    if _is_filtered(run, only):
        ids = [each.id for each in getattr(durable, action)(*args, **how, **only, progress=_show_progress)]
    elif only["dry_run"]:
        ids = [find(durable, str(run)).id]
    else:
        found = find(durable, str(run))
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            accepted = getattr(found, action)(*args, **how)
        for note in notes:
            _note(str(note.message))
        if action not in {"resume", "delete"}:
            _report_on_one(found, bool(accepted), done, as_json)
            return
        ids = [found.id]
        if not accepted:
            click.echo("It will be deleted once its undo steps have run.", err=True)
    if as_json:
        print_json({done.lower(): ids})
    else:
        said = f"Would {action}" if only["dry_run"] else done
        click.echo("\n".join(f"{said} {each}" for each in ids) or _why_none(durable, action, only))


def _why_none(durable: Durable, action: str, only: dict[str, Any]) -> str:
    """Why a bulk action has acted on no run."""
    if count := durable.count(**_filter_in(only)):
        return f"{count:,} run(s) match, but {_PASSED_OVER[action]}."
    known = durable._gateway.ask(operations.workflow_names())
    if only["workflow"] and only["workflow"] not in known:
        return printable(
            f"No run is of a workflow {only['workflow']!r}. There are: {', '.join(known[:20]) or 'none'}."
        )
    return "No run matches."


def _report_on_one(run: Run, accepted: bool, done: str, as_json: bool) -> None:
    if as_json:
        print_json({"id": run.id, "accepted": accepted, "status": run.status()})
    if not accepted and run.status() in LIVE:
        raise DurableError("nothing was sent: the key has been used, or no node is waiting")
    if not accepted:
        raise DurableError(f"run {run.id} has ended already ({run.status()})")
    if not as_json:
        click.echo(f"{done} {run.id}")


@_for_one_or_many
@click.argument("words", nargs=-1, required=True, metavar="[RUN] NAME [DATA]")
@click.option("--match", help="Only for a node that waits with this match.")
@click.option("--key", help="Send nothing if this signal has been sent with this key.")
@click.option("--keep/--no-keep", default=True, help="Keep it until a node waits for it.  [default: keep]")
def signal(
    words: tuple[str, ...], match: str | None, key: str | None, keep: bool, as_json: bool, **only: Any
) -> None:
    """Send RUN, or every live run that matches, the signal NAME, with JSON as its DATA."""
    run, *rest = (None, *words) if _filter_in(only) else words
    if len(rest) not in {1, 2}:
        raise click.UsageError(
            "give a run or a filter, then the signal's name, and then its data if it has any"
        )
    data = Json().convert(rest[1], None, None) if rest[1:] else None
    waits = find(load_durable(), run).waits() if run and not only["dry_run"] else []
    _act("signal", "Signalled", run, as_json, only, rest[0], data, match=match, key=key, keep=keep)
    awaited = sorted({str(each.detail) for each in waits if each.waits_for == "signal"})
    if awaited and rest[0] not in awaited:
        _note(
            f"the run is waiting for {', '.join(map(repr, awaited))}, so {rest[0]!r} is kept for a later wait"
        )


@_for_one_or_many
@click.argument("run", required=False)
@click.option("--reason", default="Cancelled by user")
@click.option("--undo/--no-undo", default=True, help="Run its undo steps.  [default: undo]")
def cancel(run: str | None, reason: str, undo: bool, as_json: bool, **only: Any) -> None:
    """Cancel RUN, or every live run that matches."""
    _act("cancel", "Cancelled", run, as_json, only, reason, undo=undo)


@_for_one_or_many
@click.argument("run", required=False)
def pause(run: str | None, as_json: bool, **only: Any) -> None:
    """Start no further node of RUN, or of any live run that matches, until it is resumed."""
    _act("pause", "Paused", run, as_json, only)


@_for_one_or_many
@click.argument("run", required=False)
@click.option(
    "--result", type=Json(), default=NOT_GIVEN, help="The failed step's result, instead of running it again."
)
def resume(run: str | None, result: object, as_json: bool, **only: Any) -> None:
    """Resume the failed or paused RUN, or every such run that matches."""
    if result is not NOT_GIVEN and not run:
        raise click.UsageError("--result needs a run")
    _act("resume", "Resumed", run, as_json, only, **{"result": result} if run else {})


@_for_one_or_many
@click.argument("run", required=False)
@click.option("--cancel", "cancels", is_flag=True, help="Live runs too.")
def delete(run: str | None, cancels: bool, as_json: bool, **only: Any) -> None:
    """Erase the ended RUN, or every ended run that matches, with its descendants."""
    _act("delete", "Deleted", run, as_json, only, cancel=cancels)


@_for_one_or_many
@click.argument("run", required=False)
@click.option(
    "--to", metavar="TARGET", help="As for start.  [default: the current definition of its workflow]"
)
def upgrade(run: str | None, to: str | None, as_json: bool, **only: Any) -> None:
    """Move the live or failed RUN, or every such run that matches, to another graph. Exits with 1 if any is refused."""
    durable = load_durable()
    target = graph_of(durable, to) if to else None
    if _is_filtered(run, only):
        workflow, report = only["workflow"], durable.upgrade(target, **only, progress=_show_progress)
    else:
        found = find(durable, str(run))
        workflow, report = found.refresh().workflow, found.upgrade(target, dry_run=only["dry_run"])
    if not to and report != UpgradeReport() and _is_undeployed(durable, workflow):
        _note(
            f"the target was the workers' definition of {workflow}, and your app has another. "
            f"Restart the workers first, or pass --to {workflow}"
        )
    if as_json:
        print_json(report)
    elif report == UpgradeReport():
        click.echo(_why_none(durable, "upgrade", only))
    else:
        for line in ["Nothing has been changed. It would be:"] * only["dry_run"] + str(report).split("\n"):
            click.echo(printable(line))
    sys.exit(bool(report.refused))


def _is_undeployed(durable: Durable, workflow: str | None) -> bool:
    """Whether the app's graph of a workflow differs from the one that workers have published."""
    if workflow not in durable.workflows:
        return False
    published = durable._gateway.ask(moves.definition(workflow))
    return bool(json.loads(published) != json.loads(durable.workflows[workflow].envelope))


@click.command()
@click.argument("run")
@click.option(
    "--from",
    "step",
    metavar="STEP",
    help="The name of the first step to do again.  [default: where it stopped]",
)
@click.option("-i", "--input", "given", type=Json(), default=NOT_GIVEN, help="Another input.")
@click.option("--graph", metavar="TARGET", help="Another graph, as for start.")
@click.option("--key", help="Start nothing if a run has this key.")
@json_option
def fork(
    run: str, step: str | None, given: object, graph: str | None, key: str | None, as_json: bool
) -> None:
    """Start a run that keeps what RUN had finished before a step, and does the rest again."""
    durable = load_durable()
    target = graph_of(durable, graph) if graph else None
    new = find(durable, run).fork(step, input=given, graph=target, key=key)
    if as_json:
        print_json({"id": new.id, "created": new.created})
    else:
        click.echo(new.id)


@click.command()
@click.option(
    "--older-than", type=explaining(typed.age), required=True, metavar="AGE", help="Such as 12h or 30d."
)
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
