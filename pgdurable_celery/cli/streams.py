"""The commands that talk with a live run."""

from __future__ import annotations

import click
import msgspec

from pgdurable_celery.cli.context import Json, load_durable, print_json
from pgdurable_celery.cli.options import find
from pgdurable_celery.graph.streams import DEFAULT

_timeout_option = click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after so long.")


@click.command()
@click.argument("run")
@click.argument("name", default=DEFAULT)
@click.option(
    "--after", type=click.IntRange(0), metavar="OFFSET", help="Leave out the events up to this one."
)
@click.option("--follow/--no-follow", default=True, help="Go on until the run ends.  [default: follow]")
@_timeout_option
def stream(run: str, name: str, after: int | None, follow: bool, timeout: float | None) -> None:
    """Print the events of RUN's stream NAME, each as a line of JSON."""
    for event in find(load_durable(), run).stream(name, after=after, follow=follow, timeout=timeout):
        click.echo(msgspec.json.encode(event, enc_hook=str).decode())


@click.command()
@click.argument("run")
@click.argument("name")
@click.argument("data", type=Json(), required=False)
@click.option("--match", help="Only for a node that waits with this match.")
@click.option("--key", help="A repeat with this key gets the same answer.")
@_timeout_option
def ask(run: str, name: str, data: object, match: str | None, key: str | None, timeout: float | None) -> None:
    """Send RUN the signal NAME, with JSON as its DATA, and print the reply."""
    print_json(find(load_durable(), run).ask(name, data, match=match, key=key, timeout=timeout))
