"""The commands that show and change schedules."""

from __future__ import annotations

from typing import Any
from zoneinfo import ZoneInfo

import click

from pgdurable_celery.cli.context import Json, json_option, load_durable, print_json
from pgdurable_celery.cli.drawing import print_table
from pgdurable_celery.cli.options import tag_option
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.schedule import Schedule
from pgdurable_celery.store.clients.schedules import ScheduleReport


@click.command()
@click.option("--workflow")
@json_option
def schedules(workflow: str | None, as_json: bool) -> None:
    """List schedules, with their next ticks."""
    found = load_durable().schedules(workflow)
    if as_json:
        print_json(found)
    else:
        headings = ("KEY", "WORKFLOW", "CRON", "ZONE", "NEXT", "LAST RUN", "PROBLEM")
        print_table(headings, list(map(_row, found)))


def _row(each: ScheduleReport) -> tuple[object, ...]:
    zone = each.tz or "UTC"
    tick = each.next_tick and f"{each.next_tick.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}"
    following = "paused" if each.paused else tick
    return each.key, each.workflow, each.cron, zone, following, each.last_run, each.problem


@click.command()
@click.argument("workflow")
@click.argument("cron")
@click.option("--key", help="It replaces any schedule with this key.  [default: the workflow's name]")
@click.option("-i", "--input", type=Json())
@tag_option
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
