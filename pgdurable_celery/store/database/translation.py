"""From what PostgreSQL raised, through any driver and framework, to this package's errors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from pgdurable_celery.errors import BadValue, ConfigurationError, DurableError, GraphError, SchemaError

#: A schema, function, table or column is missing.
_NO_SCHEMA = {"3F000", "42883", "42P01", "42703"}
_OURS: dict[str, type[DurableError]] = {
    "DF001": GraphError,
    "P0001": DurableError,
    "22023": ConfigurationError,
    "22": BadValue,
}


class Diagnosis(NamedTuple):
    sqlstate: str
    message: str
    hint: str | None
    context: str | None


def diagnose(error: BaseException) -> Diagnosis | None:
    """What PostgreSQL said, if this is a driver's error, bare or as a framework wraps it."""
    asyncpg = sys.modules.get("asyncpg")
    # SQLAlchemy wraps asyncpg's errors twice.
    innermost = getattr(getattr(error, "orig", None), "__cause__", None)
    each: Any
    for each in (error, error.__cause__, innermost):
        diag: Any = getattr(each, "diag", None)  # psycopg and psycopg2
        if isinstance(getattr(diag, "sqlstate", None), str):
            message, hint, context = (
                getattr(diag, name, None) for name in ("message_primary", "message_hint", "context")
            )
            return Diagnosis(diag.sqlstate, message or "", hint, context)
        if asyncpg and isinstance(each, asyncpg.PostgresError) and each.sqlstate:
            return Diagnosis(each.sqlstate, each.message or str(each), each.hint, each.context)
    return None


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Turn what our SQL raises into our errors."""
    try:
        yield
    except Exception as error:
        if (said := diagnose(error)) is None:
            raise
        if said.sqlstate in _NO_SCHEMA and "_evaluate" not in (said.context or ""):  # That runs a user's SQL.
            raise SchemaError.unmigrated() from error
        if said.sqlstate == "42501":
            cure = (
                said.hint
                if "grant_tasks" in (said.hint or "")
                else "have the schema's owner run df.grant_usage() for this role"
            )
            raise DurableError(f"{said.message}: {cure}") from error
        if kind := _OURS.get(said.sqlstate) or _OURS.get(said.sqlstate[:2]):
            raise kind(". ".join(filter(None, (said.message, said.hint)))) from error
        raise
