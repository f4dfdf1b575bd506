"""The commands that show and change schedules."""

from __future__ import annotations

from typing import Any
from zoneinfo import ZoneInfo

import click

from pgdurable_celery.cli.context import Json, json_option, load_durable, print_json
from pgdurable_celery.cli.drawing import print_table
from pgdurable_celery.cli.options import read_tags
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.schedule import Schedule


@click.command()
@click.option("--workflow")
@json_option
def schedules(workflow: str | None, as_json: bool) -> None:
    """List schedules, with their next ticks."""
    found = load_durable().schedules(workflow)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            *(each.key, each.workflow, each.cron, each.tz or "UTC"),
            "paused"
            if each.paused
            else each.next_tick
            and f"{each.next_tick.astimezone(ZoneInfo(each.tz or 'UTC')):%Y-%m-%d %H:%M:%S %Z}",
            *(each.last_run, each.problem),
        )
        for each in found
    ]
    print_table(("KEY", "WORKFLOW", "CRON", "ZONE", "NEXT", "LAST RUN", "PROBLEM"), rows)


@click.command()
@click.argument("workflow")
@click.argument("cron")
@click.option("--key", help="It replaces any schedule with this key.  [default: the workflow's name]")
@click.option("-i", "--input", type=Json())
@click.option("--tag", "tags", multiple=True, callback=read_tags, metavar="NAME=VALUE")
@click.option("--tz", metavar="ZONE")
@click.option("--missed", type=click.Choice(["latest", "all", "skip"]), default="latest", show_default=True)
@click.option("--overlap", type=click.Choice(["allow", "skip", "wait"]), default="allow", show_default=True)
def schedule(workflow: str, cron: str, tz: str | None, missed: Any, overlap: Any, **more: Any) -> None:
    """Start WORKFLOW at each tick of CRON."""
    click.echo(f"Scheduled {load_durable().schedule(workflow, Schedule(cron, tz, missed, overlap), **more)}")


def _changed(was_there: bool, key: str, done: str) -> None:
    if not was_there:
        raise DurableError(f"there is no schedule with the key {key!r}; `pgdurable schedules` lists them")
    click.echo(f"{done} {key}")


@click.command()
@click.argument("key")
def unschedule(key: str) -> None:
    """Delete a schedule."""
    _changed(load_durable().unschedule(key), key, "Unscheduled")


@click.command()
@click.argument("key")
def pause_schedule(key: str) -> None:
    """Have a schedule's ticks start nothing."""
    _changed(load_durable().pause_schedule(key), key, "Paused")


@click.command()
@click.argument("key")
def resume_schedule(key: str) -> None:
    """End a schedule's pause."""
    _changed(load_durable().resume_schedule(key), key, "Resumed")


@click.command()
@click.argument("key")
def run_schedule(key: str) -> None:
    """Start a run now, as a tick would."""
    click.echo(load_durable().run_schedule(key).id)
