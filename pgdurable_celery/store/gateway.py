"""Running the client's queries, on a connection of ours or inside the caller's transaction."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.rows import tuple_row

from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import DEFAULT_NAMESPACE
from pgdurable_celery.store import migrations, queries, released
from pgdurable_celery.store.connections import Database, as_argument
from pgdurable_celery.store.queries import Query
from pgdurable_celery.store.translation import translated

T = TypeVar("T")


class Gateway:
    def __init__(
        self,
        database: Callable[[], Database],
        default: object = None,
        namespace: str = DEFAULT_NAMESPACE,
        app: Any = None,
    ) -> None:
        #: The Celery app, whose handlers and serializers bear on a start and on a result.
        self.app = app
        self.database = database
        self.default = default
        self._namespace = namespace
        self._version = 0

    def ask(self, query: Query[T], connection: object = None) -> T:
        connection = self.choose(connection)
        if connection is None:
            with self.database().session() as session:
                return self.ask(query, session.connection)
        if is_async(connection):
            raise TypeError("this connection is asynchronous: pass it to `await durable.aio...` instead")
        with translated():
            if self._version < migrations.LATEST:
                self._accept(fetch(connection, queries.schema_version()))
            return query.read(fetch(connection, self._fitted(query)))

    async def ask_async(self, query: Query[T], connection: object = None) -> T:
        if not is_async(chosen := self.choose(connection)):
            return await asyncio.to_thread(self.ask, query, connection)
        connection = chosen
        with translated():
            if self._version < migrations.LATEST:
                self._accept(await _fetch_async(connection, queries.schema_version()))
            return query.read(await _fetch_async(connection, self._fitted(query)))

    @property
    def has_released_schema(self) -> bool:
        """Whether the schema was at version 1 or 2 when it was last queried."""
        return self._version <= released.LAST_VERSION

    def choose(self, connection: object) -> object:
        chosen = self.default if connection is None else connection
        return chosen() if inspect.isroutine(chosen) else chosen

    def _accept(self, version: str) -> None:
        migrations.check_version(int(version))
        self._version = int(version)

    def _fitted(self, query: Query[T]) -> Query[T]:
        """The query with its namespace, in the form that this schema version takes."""
        query = query.released if self.has_released_schema and query.released else query
        sql, arguments = query.sql, dict[str, Any](query.arguments)
        if "{namespace}" in sql:
            arguments["namespace"] = self._namespace
        if self.has_released_schema:
            sql, arguments = released.fit_query(sql, arguments, query.feature)
        return Query(sql, query.into, **arguments)


def is_sqlalchemy(connection: object) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(connection).__mro__)


def is_async(connection: object) -> bool:
    return inspect.iscoroutinefunction(getattr(connection, "commit", None))


def _render(query: Query[Any], slot: str) -> tuple[str, dict[str, str | None]]:
    arguments = {name: as_argument(argument) for name, argument in query.arguments.items()}
    for name, text in arguments.items():
        Value.from_python(text, f"the {name}")
    slots = {name: f"CAST({slot.format(name)} AS text)" for name in arguments}
    return f"SELECT CAST(to_json(({query.sql.format_map(slots)})) AS text)", arguments


def _for_sqlalchemy(query: Query[Any]) -> tuple[Any, dict[str, str | None]]:
    import sqlalchemy  # noqa: PLC0415 - optional, and installed if we have one of its connections

    sql, arguments = _render(query, ":{}")
    return sqlalchemy.text(sql), arguments


def cursor_of(connection: Any) -> Any:
    """A cursor that returns tuples, whatever rows the connection is set to return."""
    if isinstance(connection, psycopg.Connection):
        return psycopg.Cursor(connection, row_factory=tuple_row)
    if not hasattr(connection, "cursor"):
        raise TypeError(
            "connection must be a connection of psycopg, psycopg2 or Django, or a SQLAlchemy "
            f"Session or Connection, not {type(connection).__name__}"
        )
    return connection.cursor()


def fetch(connection: Any, query: Query[Any]) -> Any:
    if is_sqlalchemy(connection):
        return connection.execute(*_for_sqlalchemy(query)).scalar()
    with cursor_of(connection) as cursor:
        cursor.execute(*_render(query, "%({})s"))
        row = cursor.fetchone()
    return next(iter(row.values() if isinstance(row, dict) else row))


async def _fetch_async(connection: Any, query: Query[Any]) -> Any:
    if is_sqlalchemy(connection):
        return (await connection.execute(*_for_sqlalchemy(query))).scalar()
    async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
        await cursor.execute(*_render(query, "%({})s"))
        return (await cursor.fetchall())[0][0]
