"""What a function takes from its module. It is fixed at import, and stored in the graph."""

from __future__ import annotations

from datetime import datetime, time, timezone
from typing import Any
from zoneinfo import ZoneInfo

from pgdurable_celery.compiler.frame import apply
from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import models
from pgdurable_celery.graph.refs import Expression, literal


def expression_of(given: object) -> Expression:
    """Raises `GraphError` for what a run would not read back as it is."""
    if isinstance(given, timezone):
        return apply("timezone", literal(given.utcoffset(None)))
    return literal(_plain(given), exact=True)


def check_storable(expression: Expression) -> None:
    """Raise `GraphError` now for a value such as `float("inf")`, which a variable could not be given."""
    try:
        if not any(expression.paths()):
            expression.evaluate(NoScope())
    except BadValue as error:  # Any other depends on the run, or is raised there as it would be in Python.
        if "cannot be stored" in str(error):
            raise GraphError(str(error)) from None


def _plain(given: Any) -> Any:
    if isinstance(given, datetime | time) and not isinstance(given.tzinfo, timezone | ZoneInfo | None):
        raise GraphError(
            f"a run cannot keep a time whose zone is a {type(given.tzinfo).__name__}: use ZoneInfo"
        )
    if not isinstance(given, list | tuple | dict):
        return models.with_standins(given)
    if type(given) not in {list, tuple, dict}:
        raise GraphError(
            f"a run cannot keep a {type(given).__name__}: make a plain list, tuple or dict of it"
        )
    if isinstance(given, dict):
        return {_plain(key): _plain(each) for key, each in given.items()}
    return type(given)(map(_plain, given))


class NoScope:
    """For working out an expression that reads nothing."""

    def lookup(self, name: str) -> None:
        return None

    variable = lookup

    def binds(self, name: str) -> bool:
        return False

    def spend(self, units: int) -> None:
        pass
