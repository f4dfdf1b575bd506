"""Running a SQL node.

In the engine's database the statement and its outcome commit together, which is what makes it
exactly-once. Anywhere else, and for a statement that refuses a transaction, the outcome is
recorded afterwards.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Protocol

import psycopg
from psycopg import generators
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from pgdurable_celery.activities import rows
from pgdurable_celery.activities.failures import Abandoned
from pgdurable_celery.engine.calls import SqlCall
from pgdurable_celery.errors import BadValue, DatabaseUnavailable, DurableError, NonRetryable
from pgdurable_celery.graph import sql_text
from pgdurable_celery.graph.checks import TRANSACTION_CONTROL
from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.connections import NOTIFY, OWN, Database, Login, Session

# Substitution relies on standard strings, and reading results on the rest.
_SETTINGS = {
    "df.in_workflow": "true",
    "df.woke": "false",
    "standard_conforming_strings": "on",
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "bytea_output": "hex",
    "client_connection_check_interval": "1000",  # so that a dead worker's statement stops
}
# Deferred triggers and held cursors are the user's code too, and must run before the engine's rows
# are locked. Then whatever role or setting the statement left behind is undone.
_HAND_BACK = (
    "SET CONSTRAINTS ALL IMMEDIATE; SHOW df.woke; "
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL"
)
# DISCARD ALL, less the cached plans of the engine's functions.
_CLEAN = (
    "UNLISTEN *; DEALLOCATE ALL; DISCARD TEMP; DISCARD SEQUENCES; SELECT pg_catalog.pg_advisory_unlock_all()"
)
_NEEDS_NO_TRANSACTION = (psycopg.errors.ActiveSqlTransaction, psycopg.errors.InvalidTransactionTermination)
_OUR_OUTAGE = re.compile("too many|connection slots|starting up|shutting down|recovery|not yet accepting")


class LoginFailed(DurableError):
    """The run's role could not connect to the run's database."""


class Host(Protocol):
    """What a statement needs of the attempt that it is part of."""

    database: Database
    settings: Settings

    def watching(self, session: Session) -> contextlib.AbstractContextManager[None]:
        """Interrupt the session if the attempt stops being wanted, and raise `Abandoned`."""

    def commit(self, session: Session, value: Value, cleanup: str) -> None:
        """Record success in the open transaction, commit it and run `cleanup`, or raise `Abandoned`."""


def run(call: SqlCall, host: Host) -> tuple[Value, bool]:
    """The result, and whether it has been recorded."""
    if sql_text.controls_transaction(call.sql):
        raise NonRetryable(TRANSACTION_CONTROL)
    with _logged_in(Login(call.role, call.database), host.database) as session:
        try:
            return _in_transaction(call, host, session), call.database is None
        except _NEEDS_NO_TRANSACTION:
            session.is_reusable = False  # Its settings will outlive the statement.
            session.execute("ROLLBACK", _set(session, "SESSION"))
            with host.watching(session):
                fetched = _fetch(session, call.sql, host.settings.max_result_bytes)
            return rows.to_value(fetched, session.first_value), False
        except psycopg.Error:
            if not session.connection.broken and session.is_reusable:
                session.execute("ROLLBACK", _CLEAN)
            raise
        except BaseException:
            session.is_reusable = False
            raise


def _in_transaction(call: SqlCall, host: Host, session: Session) -> Value:
    idle_limit = f"SET LOCAL idle_in_transaction_session_timeout = {int(host.settings.lease * 2000)}"
    session.execute("BEGIN ISOLATION LEVEL READ COMMITTED", idle_limit, _set(session, "LOCAL"))
    with host.watching(session):
        fetched = _fetch(session, call.sql, host.settings.max_result_bytes)
        woke = session.execute(_HAND_BACK, idle_limit, "SET LOCAL lock_timeout = 750")[1].get_value(
            0, 0
        )  # It started or signalled a run.
    value = rows.to_value(fetched, session.first_value)
    cleanup = f"{_CLEAN}; {NOTIFY}" if woke == b"true" else _CLEAN
    if call.database is None:
        host.commit(session, value, cleanup)
    else:
        session.execute("COMMIT", cleanup)
    return value


def _set(session: Session, scope: str) -> str:
    """The server keeps the client told of some settings, and those that are right are left alone."""
    reported = session.pgconn.parameter_status
    return "; ".join(
        f"SET {scope} {name} = '{setting}'"
        for name, setting in _SETTINGS.items()
        if (reported(name.encode()) or b"").decode().partition(",")[0].removeprefix("Etc/") != setting
    )


@contextlib.contextmanager
def _logged_in(login: Login, database: Database) -> Iterator[Session]:
    is_connected = False
    try:
        with database.session(login) as session:
            is_connected = True
            yield session
    except DatabaseUnavailable as error:
        was_refused = re.search("FATAL|password", str(error)) and not _OUR_OUTAGE.search(str(error))
        if is_connected or login == OWN or not was_refused:
            raise Abandoned(error, died=is_connected) from error
        raise LoginFailed(
            f"Failed to connect to database '{login.database or database.name}' as '{login.role or 'the workers'}': {error}. "
            "The role must be able to log in from the workers, by pg_hba.conf or their .pgpass"
        ) from None


def _fetch(session: Session, sql: str, max_bytes: int) -> rows.Fetched:
    """Read row by row, so that a huge result is refused before it is in memory."""
    pgconn = session.pgconn
    pgconn.send_query_params(sql.encode(), None)  # This protocol refuses a second statement.
    pgconn.set_single_row_mode()
    session.connection.wait(generators.send(pgconn))
    cells: list[list[bytes | None]] = []
    last: PGresult | None = None
    size = row_overhead = 0
    while result := session.connection.wait(generators.fetch(pgconn)):
        if result.status == ExecStatus.SINGLE_TUPLE:
            row = [result.get_value(0, column) for column in range(result.nfields)]
            row_overhead = row_overhead or 3 + sum(
                len(result.fname(column) or b"") + 4 for column in range(result.nfields)
            )
            size += row_overhead + sum(len(cell or b"") for cell in row)
            if size > max_bytes:
                raise BadValue(
                    f"the result is over max_result_bytes ({max_bytes}); keep the rows in a table, or use LIMIT"
                )
            cells.append(row)
        elif result.status in {ExecStatus.COPY_IN, ExecStatus.COPY_OUT}:
            raise NonRetryable("COPY from STDIN or to STDOUT cannot be a node; use INSERT or SELECT")
        else:
            last = result
    assert last
    if last.status == ExecStatus.FATAL_ERROR:
        raise error_from_result(last)
    columns = [((last.fname(column) or b"").decode(), last.ftype(column)) for column in range(last.nfields)]
    return rows.Fetched(columns, cells, last.command_tuples if last.status == ExecStatus.COMMAND_OK else None)
