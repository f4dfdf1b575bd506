"""Running the client's queries, on a connection of ours or inside the caller's transaction."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar, cast

import psycopg
from psycopg.rows import tuple_row

from pgdurable_celery.errors import SchemaError
from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import DEFAULT_NAMESPACE
from pgdurable_celery.store import migrations
from pgdurable_celery.store.clients import queries
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.store.clients.watching import Watcher
from pgdurable_celery.store.database.connections import COMMIT, NOTIFY, Database, as_argument, as_texts
from pgdurable_celery.store.database.translation import translated

T = TypeVar("T")

#: As a `connection`, it stands for one of our own, even where there is a default.
OWN = object()

_HAS_TENANTS = 4
#: The functions' locks assume this level, whatever the role's default is.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_WROTE = "SELECT pg_catalog.pg_current_xact_id_if_assigned()"


class Gateway:
    def __init__(
        self,
        database: Callable[[], Database],
        default: object = None,
        namespace: str = DEFAULT_NAMESPACE,
        app: Any = None,
        tenant: Callable[[], object] | None = None,
    ) -> None:
        #: The Celery app, whose handlers and serializers bear on a start and on a result.
        self.app = app
        self.database = database
        self.default, self.tenant = default, tenant
        #: The app's workflows, by name.
        self.workflows: dict[str, Any] = {}
        self._namespace = namespace
        self._version = 0
        #: What `OWN` stands for. In the test harness it is the test's connection.
        self.own: object = None
        self.watcher = Watcher(functools.partial(self.ask, connection=OWN))

    def ask(self, query: Query[T], connection: object = None) -> T:
        connection = self.choose(connection)
        if connection is None:
            if self._version < migrations.LATEST:
                self._accept(self.ask_any_version(queries.schema_version()))
            return self.ask_any_version(query)
        if is_async(connection):
            raise TypeError("this connection is asynchronous: pass it to `await durable.aio...` instead")
        with translated():
            if self._version < migrations.LATEST:
                self._accept(fetch(connection, queries.schema_version()))
            return query.read(fetch(connection, self._fitted(query)))

    def ask_any_version(self, query: Query[T]) -> T:
        """On a connection of our own, in a transaction of its own, and without first reading the schema's version."""
        query = self._fitted(query)
        sql, arguments = _render(query, lambda _, number: f"${number}")
        with translated(), self.database().session(is_for_engine=False) as session:
            answer, wrote, _ = session.pipeline(
                (_BEGIN,), sql, as_texts(arguments.values()), (_WROTE, *COMMIT)
            )
            if wrote.get_value(0, 0):
                with contextlib.suppress(psycopg.Error):  # It has committed, and the workers poll as well.
                    session.execute(NOTIFY)
        return query.read(answer.get_value(0, 0))

    async def ask_async(self, query: Query[T], connection: object = None) -> T:
        if not is_async(chosen := self.choose(connection)):
            # The other thread would get a session of its own, which nobody commits.
            if is_sqlalchemy(chosen):
                connection = cast(Any, chosen)() if is_scoped(chosen) else chosen
            return await asyncio.to_thread(self.ask, query, connection)
        connection = chosen
        with translated():
            if self._version < migrations.LATEST:
                self._accept(await _fetch_async(connection, queries.schema_version()))
            return query.read(await _fetch_async(connection, self._fitted(query)))

    def choose(self, connection: object) -> object:
        if connection is OWN:
            return self.own
        chosen = self.default if connection is None else connection
        return chosen() if inspect.isroutine(chosen) else chosen

    def _accept(self, version: str | int) -> None:
        migrations.check_version(int(version))
        if self.tenant and int(version) < _HAS_TENANTS:  # It would ignore the tenant, and mix their keys.
            raise SchemaError.unmigrated()
        self._version = int(version)

    def _fitted(self, query: Query[T]) -> Query[T]:
        if query.before_migration and self._version < migrations.LATEST:
            return query.before_migration
        if "{namespace}" not in query.sql:
            return query
        return Query(query.sql, query.into, Decimal, **query.arguments, namespace=self._namespace)


def is_sqlalchemy(connection: object) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(connection).__mro__)


def is_scoped(connection: object) -> bool:
    return is_sqlalchemy(connection) and hasattr(connection, "session_factory")


def is_async(connection: object) -> bool:
    return inspect.iscoroutinefunction(getattr(connection, "commit", None))


def _render(query: Query[Any], slot: Callable[[str, int], str]) -> tuple[str, dict[str, str | None]]:
    arguments = {
        name: as_argument(given) for name, given in query.arguments.items() if f"{{{name}}}" in query.sql
    }
    for name, text in arguments.items():
        Value.from_python(text, f"the {name}")
    slots = {name: f"CAST({slot(name, number)} AS text)" for number, name in enumerate(arguments, 1)}
    return f"SELECT CAST(to_json(({query.sql.format_map(slots)})) AS text)", arguments


def _for_sqlalchemy(query: Query[Any]) -> tuple[Any, dict[str, str | None]]:
    import sqlalchemy  # noqa: PLC0415 - optional, and installed if we have one of its connections

    sql, arguments = _render(query, lambda name, _: f":{name}")
    return sqlalchemy.text(sql), arguments


def _for_psycopg(query: Query[Any]) -> tuple[str, dict[str, str | None]]:
    return _render(query, lambda name, _: f"%({name})s")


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
        cursor.execute(*_for_psycopg(query))
        row = cursor.fetchone()
    return next(iter(row.values() if isinstance(row, dict) else row))


async def _fetch_async(connection: Any, query: Query[Any]) -> Any:
    if is_sqlalchemy(connection):
        return (await connection.execute(*_for_sqlalchemy(query))).scalar()
    async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
        await cursor.execute(*_for_psycopg(query))
        return (await cursor.fetchall())[0][0]
