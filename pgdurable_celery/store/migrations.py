"""Creating and upgrading the schema. sql/README.md says which files do what."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from pgdurable_celery.errors import SchemaError
from pgdurable_celery.store import advice
from pgdurable_celery.store.database.connections import Database

logger = logging.getLogger(__name__)

LATEST = 4
#: Users deploy first and migrate later, so workers also run on this version.
PREVIOUS = LATEST - 1

_LOCK = 0x7067_6475_7261_626C  # "pgdurabl"
_AHEAD_LOCK = _LOCK + 1
_PATIENCE = 600
_UNLOCK = "migrations/unlock.sql"
#: Version 2 draws with symbols that some encodings lack. This one replaces those functions, so it is never migrated to alone.
_PLAIN_TEXT = 3

#: Runs a script, or a query whose first value it returns.
Execute = Callable[[str], Any]


@dataclass(frozen=True)
class Migrated:
    before: int
    after: int
    #: What an administrator must run before the operators can be created, if they could not be.
    grant_needed: str | None = None
    #: What would go wrong with a backup, or has with a restore, and the remedy.
    advice: tuple[str, ...] = ()


def check_version(version: int) -> None:
    if version > LATEST:
        raise SchemaError(
            f"the database has schema version {version}, and this release knows only up to "
            f"{LATEST}: upgrade pgdurable-celery"
        )


def script(before: int, after: int) -> str:
    """The SQL that takes a schema from one version to another, to be run in one transaction."""
    # Functions with SQL bodies bind their names as they are created.
    parts = ["SET LOCAL search_path = pg_catalog, pg_temp;\nSET LOCAL statement_timeout = 0;\n"]
    versions = range(before + 1, after + 1)
    if (before, after) == (0, LATEST):
        parts += _read("tables.sql") + _functions() + _read("access.sql")
    elif versions:
        parts += _read("migrations/lock.sql") if before else []
        for version in versions:
            parts += _read(f"migrations/{version:04}_*/*.sql")
            parts += (
                _functions() if version == LATEST else _read(f"migrations/{version:04}_*/functions/*.sql")
            )
        parts = [part.replace("INDEX CONCURRENTLY", "INDEX") for part in parts]
        if after >= _PLAIN_TEXT:
            parts = [part.encode("ascii", "replace").decode() for part in parts]
    parts += [f"INSERT INTO df._migrations VALUES ({version});\n" for version in versions]
    return "\n".join(parts + (_read(_UNLOCK) if before and versions else []))


def operators_script(schema: str | None) -> str:
    return f"SELECT df._create_operators({sql.quote(schema)}) AS grant_needed;\n"


def _functions() -> list[str]:
    listed = "".join(_read("functions/order.txt")).splitlines()
    return [text for name in listed if name.endswith(".sql") for text in _read(f"functions/{name}")]


def _read(pattern: str) -> list[str]:
    package = Path(__file__).parents[1]
    # The wheel has sql/ inside the package; a checkout has it beside.
    root = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"
    assert (root / "tables.sql").exists(), "the schema's SQL is not installed"
    return [file.read_text("utf-8") for file in sorted(root.glob(pattern))]


def target_version(to: int | None) -> int:
    if to is not None and not 1 <= to <= LATEST:
        raise SchemaError(f"there is no schema version {to}; this release has 1 to {LATEST}")
    return to or LATEST


def current_version(execute: Execute) -> int:
    """0 if there is no schema yet."""
    tables = execute(
        "SELECT array_agg(tablename::text) FROM pg_catalog.pg_tables "
        "WHERE schemaname = 'df' AND tablename IN ('_migrations', 'instances')"
    )
    if tables == ["instances"]:
        raise SchemaError(
            "the schema df belongs to something else, such as the pg_durable extension: use another database"
        )
    return int(execute("SELECT df._schema_version()")) if tables else 0


def apply(execute: Execute, to: int | None = None, operator_schema: str | None = None) -> Migrated:
    """Migrate inside the caller's transaction."""
    after = target_version(to)
    execute(f"SELECT pg_advisory_xact_lock({_LOCK})")
    before = current_version(execute)
    check_version(before)
    if before > after:
        raise SchemaError(f"the schema is at version {before} already, and cannot go back to {after}")
    theirs = {name: execute(f"SHOW {name}") for name in ("search_path", "statement_timeout")}
    execute(script(before, after))
    grant_needed = execute(operators_script(operator_schema))
    for name, setting in theirs.items():
        execute(f"SELECT set_config('{name}', {sql.quote(setting)}, true)")
    found = (*advice.on_backups(execute), *advice.on_restores(execute))
    if 0 < before < after:  # Again, as near to the commit as can be.
        execute("".join(_read(_UNLOCK)))
    return Migrated(before, after, grant_needed, found)


def migrate(database: Database, to: int | None = None, operator_schema: str | None = None) -> Migrated:
    """Safe to repeat, to run twice at once, and to run beside working workers."""
    after = target_version(to)
    with database.open() as connection, _alone(database):
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        before = version = current_version(functools.partial(first_value, connection))
        while True:
            # One version at a time, since the work ahead of each needs the one before.
            following = min(max(version + 1, _PLAIN_TEXT), after) if version else after
            done = _migrate_to(connection, following, operator_schema)
            if (version := done.after) == after:
                return replace(done, before=before)


@contextlib.contextmanager
def _alone(database: Database) -> Iterator[None]:
    """The lock has a connection of its own, and is not waited for: an index build waits for every statement."""
    with database.open() as holder:
        while True:
            # A transaction for each try, since a build that sees a try's snapshot waits for the end of its transaction.
            with holder.transaction():
                holder.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                holder.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
                if first_value(holder, f"SELECT pg_try_advisory_xact_lock({_AHEAD_LOCK})"):
                    yield
                    return
            time.sleep(0.2)


def _migrate_to(connection: psycopg.Connection[Any], version: int, operator_schema: str | None) -> Migrated:
    execute, give_up_at = functools.partial(first_value, connection), time.monotonic() + _PATIENCE
    while True:
        try:
            if 0 < current_version(execute) < version:
                _work_ahead(execute, version)
            with connection.transaction():
                # While we wait for a lock, everyone else waits behind us.
                connection.execute("SET LOCAL lock_timeout = 500")
                return apply(execute, version, operator_schema)
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            if time.monotonic() > give_up_at:
                raise SchemaError(
                    "an open transaction keeps the df tables locked: end it, and migrate again"
                ) from None
            logger.warning("An open transaction is in the migration's way; trying again")
            time.sleep(0.5)
        except psycopg.errors.InsufficientPrivilege as error:
            info = connection.info
            raise SchemaError(
                f"{error.diag.message_primary}: migrate as the schema's owner, or have an administrator run "
                + sql.SQL("GRANT CREATE ON DATABASE {} TO {};")
                .format(*map(sql.Identifier, (info.dbname, info.user)))
                .as_string()
            ) from None
        except psycopg.errors.RaiseException as error:
            raise SchemaError(error.diag.message_primary) from None


def _work_ahead(execute: Execute, version: int) -> None:
    """Run a version's `ahead.sql`, which leaves its transaction little to do."""
    for statement in "".join(_read(f"migrations/{version:04}_*/ahead.sql")).split(";\n\n"):
        if "CONCURRENTLY" in statement:  # Nobody waits behind it, so it may take its time.
            execute("SET statement_timeout = 0; SET lock_timeout = 0")
            execute(statement)
            execute("RESET statement_timeout; RESET lock_timeout")
        else:
            execute(f"SET LOCAL lock_timeout = 500; {statement}")


def first_value(connection: Any, statement: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None
