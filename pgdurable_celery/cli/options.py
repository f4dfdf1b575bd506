"""Reading what names runs and graphs on the command line."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from pgdurable_celery.client import typed
from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.runs import Run
from pgdurable_celery.client.starts import Workflow
from pgdurable_celery.errors import BadValue, GraphError, RunNotFound
from pgdurable_celery.graph.envelope import is_name
from pgdurable_celery.store.clients import filters, operations

T = TypeVar("T")
_EXPRESSION = re.compile(r"""\s*(['(@{]|\$\w*\$|[eE]'|df\.)""")


def explaining(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Older versions of click would show only the text that was refused."""

    def convert(given: Any) -> T:
        try:
            return read(given)
        except BadValue as error:
            raise click.BadParameter(str(error)) from None

    return convert


def _read_tags(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, object] | None:
    return explaining(typed.tags)(given) or None


tag_option = click.option(
    "--tag", "tags", multiple=True, callback=_read_tags, metavar="NAME=VALUE", help="It can be repeated."
)


def filter_options(command: Any) -> Any:
    when: dict[str, Any] = {"type": explaining(typed.moment), "metavar": "TIME"}
    flag: dict[str, Any] = {"is_flag": True, "default": None}
    options = [
        click.option("--status", type=click.Choice(filters.STATUSES, case_sensitive=False)),
        click.option("--workflow"),
        click.option("--label"),
        tag_option,
        click.option("--search", help="Part of the key or label, or the id of the run or of a task in it."),
        click.option("--error-type"),
        click.option("--error-step", help="The name of the step that failed, or of its task."),
        click.option("--schedule", metavar="KEY"),
        click.option("--since", **when, help="Started since a time (2030-01-31T09:00) or an age (2h)."),
        click.option("--until", **when, help="Started before."),
        click.option("--ended-since", **when),
        click.option("--ended-until", **when),
        click.option("--parent", metavar="ID"),
        click.option("--top-level", **flag, help="No children of other runs."),
        click.option("--paused", **flag),
        click.option("--undo-failed", **flag, help="With an undo step that failed."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def find(durable: Durable, id_or_key: str) -> Run:
    with contextlib.suppress(RunNotFound):
        return durable.get(id_or_key)
    with contextlib.suppress(RunNotFound):
        return durable.get(key=id_or_key)
    raise RunNotFound(
        f"this role has no run with the id or key {id_or_key!r}; `pgdurable list` shows its runs"
    )


def graph_of(durable: Durable, target: str) -> Workflow | str:
    if target in durable.workflows:
        return durable.workflows[target]
    if _EXPRESSION.match(target):
        return Workflow("", durable._gateway.ask(operations.envelope_of(target.strip().rstrip(";"))), durable)
    close = is_name(target) and difflib.get_close_matches(target, durable.workflows, n=1)
    if close and target not in durable._gateway.ask(filters.published_names()):
        raise GraphError(f"there is no workflow {target!r}; did you mean {close[0]!r}?")
    return target
