"""Reading what names runs and graphs on the command line."""

from __future__ import annotations

import contextlib
import difflib
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.client.runs import Run
from pgdurable_celery.client.starts import Workflow
from pgdurable_celery.errors import GraphError, RunNotFound
from pgdurable_celery.graph.envelope import is_name
from pgdurable_celery.store.clients import filters, operations

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_EXPRESSION = re.compile(r"""\s*(['(@{]|\$\w*\$|[eE]'|df\.)""")


def age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([smhdw])\s*", text.lower())):
        raise click.BadParameter(f"{text!r} is not an age such as 90s, 15m, 12h or 30d")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except ValueError:
        return datetime.now(UTC) - age(text)


def _read_tags(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, object] | None:
    tags: dict[str, object] = {}
    for name, equals, text in (each.partition("=") for each in given):
        if not equals:
            raise click.BadParameter(f"{name!r} has no value; write it as customer=7")
        is_number = re.fullmatch(r"-?[1-9]\d{0,14}|0", text.strip())
        tags[name.strip()] = int(text) if is_number else text.strip()
    return tags or None


tag_option = click.option(
    "--tag", "tags", multiple=True, callback=_read_tags, metavar="NAME=VALUE", help="It can be repeated."
)


def filter_options(command: Any) -> Any:
    when: dict[str, Any] = {"type": _moment, "metavar": "TIME"}
    flag: dict[str, Any] = {"is_flag": True, "default": None}
    options = [
        click.option("--status", type=click.Choice(filters.STATUSES, case_sensitive=False)),
        click.option("--workflow"),
        click.option("--label"),
        tag_option,
        click.option("--search", help="Part of the key or label, or the id of the run or of a task in it."),
        click.option("--error-type"),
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
