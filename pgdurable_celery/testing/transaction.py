"""The test's open transaction, which stands in for a worker's connections."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import psycopg

from pgdurable_celery.activities import rows
from pgdurable_celery.activities.sql import as_starter
from pgdurable_celery.engine.calls import SqlCall
from pgdurable_celery.errors import NonRetryable
from pgdurable_celery.graph import codec, sql_text
from pgdurable_celery.graph.checks import TRANSACTION_CONTROL
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.database.connections import Statements, as_argument, call_of
from pgdurable_celery.store.database.gateway import cursor_of, is_sqlalchemy
from pgdurable_celery.store.workers.functions import FunctionCall, T


class Transaction:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @classmethod
    @contextlib.contextmanager
    def rolled_back(cls, connection: object) -> Iterator[Transaction]:
        """A savepoint in the connection's transaction, or a transaction if it has none."""
        driver = _driver_connection(connection)
        transaction = cls(driver)
        is_outermost = (
            driver.autocommit and driver.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        )
        transaction.fetch("BEGIN" if is_outermost else "SAVEPOINT pgdurable_test")
        try:
            yield transaction
        finally:
            if driver.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                transaction.fetch("ROLLBACK" if is_outermost else "ROLLBACK TO pgdurable_test")

    def fetch(self, sql: str, *args: object) -> list[Any]:
        with cursor_of(self._connection) as cursor:
            cursor.execute(sql, args or None)
            return list(cursor.fetchall()) if cursor.description else []

    def first_value(self, sql: str) -> Any:
        return next((row[0] for row in self.fetch(sql)), None)

    @contextlib.contextmanager
    def session(self) -> Iterator[Transaction]:
        """A savepoint stands for each transaction of a worker's."""
        self.fetch("SAVEPOINT pgdurable_session")
        try:
            yield self
        except BaseException:
            self.fetch("ROLLBACK TO pgdurable_session; RELEASE pgdurable_session")
            raise
        self.fetch("RELEASE pgdurable_session")

    def execute(self, *_: str) -> None:
        """The engine uses this only to commit and to notify."""

    def begin(self, idle: float | None = None) -> Statements:
        return ()

    def call(self, call: FunctionCall[T], **_: object) -> T:
        """Nothing is begun, committed or notified."""
        sql = call_of(call.function, len(call.args), tuple(call.named), slot="%s")
        with self._in_workflow():
            ((answer,),) = self.fetch(f"{sql}::text", *map(as_argument, (*call.args, *call.named.values())))
        return cast(T, codec.load_as(call.into, answer or "null"))

    def try_out(self, text: str) -> None:
        with self._in_workflow():
            self.fetch("SELECT %s::jsonb IS NULL", text)

    def run(self, call: SqlCall) -> Value:
        """A SQL node's statement, held to what a worker's commit holds it to."""
        statement = call.sql
        if sql_text.controls_transaction(statement):
            raise NonRetryable(TRANSACTION_CONTROL)
        if sql_text.is_several(statement):  # psycopg2 has no protocol by which PostgreSQL would say so.
            self._raise("syntax_error", "cannot insert multiple commands into a prepared statement")
        with self._in_workflow(), self._as_starter(call), cursor_of(self._connection) as cursor:
            cells = _cells(cursor, statement)
            columns = [(column.name, column.type_code) for column in cursor.description or ()]
            affected = cursor.rowcount if not columns and cursor.rowcount >= 0 else None
            # Rolled back, since nothing else gives constraints their own modes again.
            self.fetch("SAVEPOINT checked; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO checked")
        return rows.to_value(rows.Fetched(columns, cells, affected), self.first_value)

    @contextlib.contextmanager
    def atomically(self) -> Iterator[None]:
        """What an atomic task writes is undone if it fails, and it cannot commit the test's transaction."""
        self.fetch("SAVEPOINT pgdurable_atomic; SELECT df._forbid_commit()")
        try:
            yield
            self.fetch("CLOSE pgdurable_atomic; RELEASE pgdurable_atomic")
        except BaseException:
            self.fetch("ROLLBACK TO pgdurable_atomic; RELEASE pgdurable_atomic")
            raise

    @contextlib.contextmanager
    def _as_starter(self, call: SqlCall) -> Iterator[None]:
        """Whatever the test has switched its connection to since. If the block raises, a rollback restores that."""
        (before,) = self.fetch(
            "SELECT current_setting('search_path'), current_setting('pg_durable.tenant', true)"
        )
        if switched := as_starter(call, is_local=True):
            self.fetch("; ".join(switched))
        if not call.search_path:
            self.fetch("SET LOCAL search_path TO DEFAULT")
        yield
        self.fetch(
            "SELECT set_config('search_path', %s, true), set_config('pg_durable.tenant', %s, true)", *before
        )

    def _raise(self, condition: str, message: str) -> None:
        with self._in_workflow():
            self.fetch(f"DO $$ BEGIN RAISE {condition} USING MESSAGE = '{message}'; END $$")

    @contextlib.contextmanager
    def _in_workflow(self) -> Iterator[None]:
        self.fetch("SAVEPOINT pgdurable; SET LOCAL df.in_workflow = true; SET LOCAL extra_float_digits = 1")
        try:
            yield
        except BaseException:
            self.fetch("ROLLBACK TO pgdurable; RELEASE pgdurable")
            raise
        self.fetch("SET LOCAL df.in_workflow = false; RELEASE pgdurable")


def _driver_connection(connection: Any) -> Any:
    if is_sqlalchemy(connection):
        core = connection.connection() if callable(connection.connection) else connection
        return core.connection.driver_connection
    if hasattr(connection, "ensure_connection"):  # Django's
        connection.ensure_connection()
        return connection.connection
    return connection


def _cells(cursor: Any, statement: str) -> list[list[bytes | None]]:
    """Rows as PostgreSQL prints them, which is how a worker reads them."""
    if isinstance(cursor, psycopg.Cursor):
        result = cursor.execute(statement, prepare=False).pgresult
        assert result
        return [[result.get_value(row, at) for at in range(result.nfields)] for row in range(result.ntuples)]
    from psycopg2 import extensions  # noqa: PLC0415 - installed, since this is its cursor

    as_text = extensions.new_type(tuple(extensions.string_types), "TEXT", lambda text, _: text)
    extensions.register_type(as_text, cursor)
    cursor.execute(statement)
    found = cursor.fetchall() if cursor.description else []
    return [[None if cell is None else cell.encode() for cell in row] for row in found]
