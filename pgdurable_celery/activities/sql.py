"""Running a SQL node.

In the engine's database the statement and its outcome commit together, which is what makes it
exactly-once. Anywhere else, and for a statement that refuses a transaction, the outcome is
recorded afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import time
import weakref
from collections.abc import Iterator
from typing import Protocol

import psycopg

from pgdurable_celery.activities import rows, statements, tidying
from pgdurable_celery.activities.failures import GivenBack, has_timed_out
from pgdurable_celery.engine.calls import SqlCall
from pgdurable_celery.errors import DatabaseUnavailable, DurableError, NonRetryable
from pgdurable_celery.graph import sql_text
from pgdurable_celery.graph.checks import TRANSACTION_CONTROL
from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import Settings
from pgdurable_celery.store.database.connections import NOTIFY, OWN, Database, Login, Session, Statements

logger = logging.getLogger(__name__)

# Substitution relies on standard strings, and reading results on the rest. The server keeps the
# client told of these, so those that are right are left alone.
_REPORTED = {
    "standard_conforming_strings": "on",
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
}
_UNREPORTED = {
    "df.in_workflow": "true",
    "df.woke": "false",
    "bytea_output": "hex",
    "extra_float_digits": "1",  # Any less rounds floats.
}
# So that a dead worker's statement stops. A server on Windows cannot do this, and refuses the setting.
_CHECK_CLIENT = "client_connection_check_interval = 1000"
_can_check_client: weakref.WeakKeyDictionary[Session, bool] = weakref.WeakKeyDictionary()
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Deferred triggers and held cursors are the user's code too, and must run before the engine's rows are locked.
_FINISH = ("SET CONSTRAINTS ALL IMMEDIATE", "SHOW df.woke", "CLOSE ALL")
_NEEDS_NO_TRANSACTION = (psycopg.errors.ActiveSqlTransaction, psycopg.errors.InvalidTransactionTermination)
_READ_ONLY = (b"default_transaction_read_only", b"in_hot_standby")
_OUR_OUTAGE = re.compile("too many|connection slots|starting up|shutting down|recovery|not yet accepting")


class LoginFailed(DurableError):
    """The run's role could not connect to the run's database."""


class Host(Protocol):
    """What a statement needs of the attempt that it is part of."""

    database: Database
    settings: Settings

    def watching(self, session: Session) -> contextlib.AbstractContextManager[None]:
        """Interrupt the session if the attempt stops being wanted, and raise `GivenBack`."""

    def commit(self, session: Session, value: Value, cleanup: Statements) -> None:
        """Record success in the open transaction, commit it and run `cleanup`, or raise `GivenBack`."""


def run(call: SqlCall, host: Host) -> Value:
    if sql_text.controls_transaction(call.sql):
        raise NonRetryable(TRANSACTION_CONTROL)
    with _logged_in(Login(call.role, call.database), host.database) as session:
        was_read_only = b"on" in map(session.pgconn.parameter_status, _READ_ONLY)
        settings, tidy = _set(session, "LOCAL", call, host.settings), tidying.RESET
        try:
            if session.is_direct:
                return _in_transaction(call, host, session, (_BEGIN, *settings), tidy)
            tidy = tidying.begin_as_guest(session, _BEGIN, call.sql)
            return _in_transaction(call, host, session, tuple(settings), tidy)
        except _NEEDS_NO_TRANSACTION:
            return _by_itself(call, host, session, tidy)
        except psycopg.Error:
            if not session.connection.broken and session.is_reusable:
                session.execute("ROLLBACK", *tidy.clean)
                _wait_if_read_only(call, host.database, session, was_read_only=was_read_only)
            raise
        except BaseException:
            session.is_reusable = False
            raise


def _by_itself(call: SqlCall, host: Host, session: Session, tidy: tidying.Tidying) -> Value:
    """All in one round trip, since a pooler may give each to another of its connections."""
    session.is_reusable = False
    session.execute("ROLLBACK")
    before = ("BEGIN", *_set(session, "SESSION", call, host.settings), "COMMIT")
    after = ("BEGIN", "SET CONSTRAINTS ALL IMMEDIATE", *tidy.restore, "COMMIT", *tidy.clean)
    with host.watching(session):
        fetched, _ = statements.fetch(
            session, call.sql, host.settings.max_result_bytes, before, after, always=after
        )
    return rows.to_value(fetched, session.first_value)


def _in_transaction(
    call: SqlCall, host: Host, session: Session, before: Statements, tidy: tidying.Tidying
) -> Value:
    # The session is first idle after these.
    after = (*_FINISH, *tidy.restore, *session.limits())
    with host.watching(session):
        fetched, handed_back = statements.fetch(
            session, call.sql, host.settings.max_result_bytes, before, after
        )
    woke = handed_back[1].get_value(0, 0)  # It started or signalled a run.
    value = rows.to_value(fetched, session.first_value)
    cleanup = (*tidy.clean, NOTIFY) if woke == b"true" else tidy.clean
    if call.database is None:
        host.commit(session, value, cleanup)
    else:
        session.execute("COMMIT", *cleanup)
    return value


def _wait_if_read_only(call: SqlCall, database: Database, session: Session, *, was_read_only: bool) -> None:
    """Give the work back if the whole server is read-only. If only the node's own role or database is, the node fails."""
    if not (was_read_only or session.first_value("SHOW transaction_read_only") == b"on"):
        return
    if Login(call.role, call.database) == OWN or database.is_read_only():
        database.forget(session)
        logger.warning("PostgreSQL is read-only, or a standby, so SQL nodes wait until it takes writes")
        time.sleep(1)  # Or the fleet would spin through every node that is ready.
        raise GivenBack("PostgreSQL is read-only")


def _set(session: Session, scope: str, call: SqlCall, settings: Settings) -> list[str]:
    if session not in _can_check_client:
        try:
            _can_check_client[session] = bool(
                session.execute("BEGIN", f"SET LOCAL {_CHECK_CLIENT}", "ROLLBACK")
            )
        except psycopg.errors.InvalidParameterValue:
            session.execute("ROLLBACK")
            _can_check_client[session] = False
    return [
        *_corrections(scope, *map(session.pgconn.parameter_status, map(str.encode, _REPORTED))),
        *as_starter(call, is_local=scope == "LOCAL"),
        f"SET {scope} pg_durable.namespace = '{settings.namespace}'",
        *([f"SET {scope} {_CHECK_CLIENT}"] if _can_check_client[session] else []),
    ]


def as_starter(call: SqlCall, *, is_local: bool) -> list[str]:
    """The statements that give a session the search path and the tenant of the run's starter."""
    given = {"search_path": call.search_path, "pg_durable.tenant": call.tenant}
    return [
        f"SELECT pg_catalog.set_config('{name}', {sql_text.literal(Value(text))}, {is_local})"
        for name, text in given.items()
        if text
    ]


@functools.lru_cache(16)
def _corrections(scope: str, *reported: bytes | None) -> list[str]:
    wrong = {
        name: wanted
        for (name, wanted), found in zip(_REPORTED.items(), reported, strict=True)
        if (found or b"").decode().partition(",")[0].removeprefix("Etc/") != wanted
    }
    return [f"SET {scope} {name} = '{setting}'" for name, setting in (wrong | _UNREPORTED).items()]


@contextlib.contextmanager
def _logged_in(login: Login, database: Database) -> Iterator[Session]:
    is_connected = False
    try:
        with database.session(login, is_for_engine=False) as session:
            is_connected = True
            yield session
    except DatabaseUnavailable as error:
        if is_connected and error.__cause__ and has_timed_out(error.__cause__):
            raise error.__cause__ from None
        was_refused = re.search("FATAL|password", str(error)) and not _OUR_OUTAGE.search(str(error))
        if is_connected or login == OWN or not was_refused:
            raise GivenBack(error, died=is_connected) from error
        raise LoginFailed(
            f"Failed to connect to database '{login.database or database.name}' as '{login.role or 'the workers'}': {error}. "
            "The role must be able to log in from the workers, by pg_hba.conf or their .pgpass"
        ) from None
