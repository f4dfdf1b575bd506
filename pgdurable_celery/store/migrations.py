"""Creating and upgrading the schema. Each folder of sql/ is one version, applied file by file."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from pgdurable_celery.errors import SchemaError
from pgdurable_celery.store.connections import Database

logger = logging.getLogger(__name__)

LATEST = 2
MISSING = "this database has no pgdurable schema: run `pgdurable migrate`, or call Durable.migrate()"

_LOCK = 0x7067_6475_7261_626C  # "pgdurabl"
_PATIENCE = 600

#: Runs a script, or a query whose first value it returns.
Execute = Callable[[str], Any]


@dataclass(frozen=True)
class Migrated:
    before: int
    after: int
    #: What an administrator must run before the operators can be created, if they could not be.
    grant_needed: str | None = None


def check_version(version: int) -> None:
    if version > LATEST:
        raise SchemaError(
            f"the database has schema version {version}, and this release knows only up to "
            f"{LATEST}: upgrade pgdurable-celery"
        )


def script(before: int, after: int) -> str:
    """The SQL that takes a schema from one version to another, to be run in one transaction."""
    # Functions with SQL bodies bind their names as they are created.
    return "".join(
        [
            "SET LOCAL search_path = pg_catalog, pg_temp;\n\n",
            *map(_version_script, range(before + 1, after + 1)),
        ]
    )


def operators_script(schema: str | None) -> str:
    return f"SELECT df._create_operators({sql.quote(schema)}) AS grant_needed;\n"


@functools.cache
def _version_script(version: int) -> str:
    package = Path(__file__).parents[1]
    # The wheel has sql/ inside the package; a checkout has it beside.
    root = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"
    files = sorted(root.glob(f"{version:04}_*/*.sql"))
    assert files, f"the SQL of version {version} is not installed"
    return "\n".join(
        [*(file.read_text("utf-8") for file in files), f"INSERT INTO df._migrations VALUES ({version});\n\n"]
    )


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
    search_path = execute("SHOW search_path")
    execute(script(before, after))
    execute(f"SELECT set_config('search_path', {sql.quote(search_path)}, true)")
    return Migrated(before, after, execute(operators_script(operator_schema)))


def migrate(database: Database, to: int | None = None, operator_schema: str | None = None) -> Migrated:
    """Safe to repeat, to run twice at once, and to run beside working workers."""
    give_up_at = time.monotonic() + _PATIENCE
    with database.open() as connection:
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        while True:
            try:
                with connection.transaction():
                    # While we wait for a lock, everyone else waits behind us.
                    connection.execute("SET LOCAL lock_timeout = 500")
                    return apply(functools.partial(first_value, connection), to, operator_schema)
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


def first_value(connection: Any, statement: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None
