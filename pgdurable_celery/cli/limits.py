"""The commands that show and change limits."""

from __future__ import annotations

import click

from pgdurable_celery.cli.context import json_option, load_durable, print_json
from pgdurable_celery.cli.drawing import print_table
from pgdurable_celery.store.clients.limits import LimitReport

_key_option = click.option("--key", help="For this value of its `per` only.")


@click.command()
@click.argument("name", required=False)
@json_option
def limits(name: str | None, as_json: bool) -> None:
    """Show what is in use of each limit, and what waits."""
    found = load_durable().limits(name)
    if as_json:
        print_json(found)
    elif found:
        headings = ("LIMIT", "KEY", "CONCURRENCY", "RATE", "FROM", "IN USE", "WAITING", "HELD BY")
        print_table(headings, list(map(_row, found)))
    else:
        click.echo("No limit has been used or set.")


def _row(each: LimitReport) -> tuple[object, ...]:
    source, holders = "set-limit" if each.is_set else "code", " ".join(each.holders)
    return each.name, each.key, each.concurrency, each.rate, source, each.in_use, each.waiting, holders


@click.command()
@click.argument("name")
@click.option("--concurrency", type=click.IntRange(0), help="0 holds everything back.")
@click.option("--rate", help="Such as 10/s, 100/m or 5/30s.")
@_key_option
def set_limit(name: str, concurrency: int | None, rate: str | None, key: str | None) -> None:
    """Change a limit, until it is reset."""
    durable = load_durable()
    is_known = bool(durable.limits(name))
    durable.set_limit(name, concurrency, rate, key=key)
    click.echo("Set." if is_known else "Set, though no run is using a limit of that name.")


@click.command()
@click.argument("name")
@_key_option
def reset_limit(name: str, key: str | None) -> None:
    """Have a limit follow the code again."""
    click.echo("Reset." if load_durable().reset_limit(name, key=key) else "It had not been set.")
