"""This process's own connections, and the way the engine's functions are called on them."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from uuid import UUID

import psycopg
from psycopg import generators, pq
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from pgdurable_celery.errors import ConfigurationError, DatabaseUnavailable
from pgdurable_celery.graph import codec

#: The engine's locks assume this level, whatever the role's default is. It never waits long, since
#: what it waits for may be a user's open transaction.
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET LOCAL lock_timeout = 750"
#: After the commit, in a transaction of its own: notifying commits are serialised.
NOTIFY = "NOTIFY pgdurable"

MAX_IDLE = 4
#: DROP DATABASE waits five seconds for other sessions to leave.
GUEST_IDLE_SECONDS = 2

_DEFAULTS = {
    "connect_timeout": "10",
    "fallback_application_name": "pgdurable",
    # So that a server that vanishes is noticed within about half a minute.
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


class Caller(Protocol):
    def call(self, function: str, *args: object, into: Any = Any) -> Any:
        """Call `df.<function>`, and read its result as the type `into`."""


def as_argument(argument: object) -> str | None:
    """Arguments travel as text of no type, which PostgreSQL reads as what the function takes."""
    if argument is None or isinstance(argument, str):
        return argument
    return str(argument) if isinstance(argument, UUID) else codec.dumps(argument)


def begin(idle_limit: float) -> str:
    """For a transaction that spans round trips, which a frozen worker must not keep open."""
    return f"{BEGIN}; SET LOCAL idle_in_transaction_session_timeout = {int(idle_limit * 1000)}"


class Session:
    """One connection. It skips psycopg's cursors, whose cost is a large share of a step's."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self.pgconn = connection.pgconn
        self.is_reusable = True

    def execute(self, *statements: str) -> list[PGresult]:
        """Run statements in one round trip."""
        self.pgconn.send_query("; ".join(filter(None, statements)).encode())
        return self.results()

    def results(self) -> list[PGresult]:
        results: list[PGresult] = self.connection.wait(generators.execute(self.pgconn))
        raise_for_error(results)
        return results

    def first_value(self, query: str) -> bytes | None:
        return self.execute(query)[0].get_value(0, 0)

    def call(self, function: str, *args: object, into: Any = Any, before: str = "", after: str = "") -> Any:
        escape = pq.Escaping(self.pgconn).escape_literal
        literals = [
            "NULL" if text is None else escape(text.encode()).decode() for text in map(as_argument, args)
        ]
        return _answer(
            self.execute(before, f"SELECT to_json(df.{function}({', '.join(literals)}))", after), into
        )

    def call_privately(self, function: str, *args: object, into: Any = Any) -> Any:
        """With bound arguments, which pg_stat_activity does not show to the role's other sessions."""
        slots = ", ".join(f"${number}" for number in range(1, len(args) + 1))
        texts = [None if text is None else text.encode() for text in map(as_argument, args)]
        self.pgconn.send_query_params(f"SELECT to_json(df.{function}({slots}))".encode(), texts)
        return _answer(self.results(), into)

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == pq.TransactionStatus.IDLE


def raise_for_error(results: Sequence[PGresult]) -> None:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise error_from_result(result)


def _answer(results: Sequence[PGresult], into: Any) -> Any:
    answer = next(result for result in results if result.status == pq.ExecStatus.TUPLES_OK)
    return codec.load_as(into, answer.get_value(0, 0) or b"null")


class Login(NamedTuple):
    """None is the role, or the database, of the URL."""

    role: str | None = None
    database: str | None = None


OWN = Login()


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[tuple[Login, Session, float]] = []


class Database:
    """Connects on first use, separately in each process.

    psycopg's pool does not survive a fork, and would need one pool for each role and database with
    no bound on them all.
    """

    def __init__(self, url: str) -> None:
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # libpq's message quotes the URL, password and all.
            raise ConfigurationError(
                "database_url is not a PostgreSQL URL; write postgresql://user:password@host:5432/name"
            ) from None
        # A child leaves its parent's pool alone: closing a connection would end the parent's session.
        self._pools: dict[int, _Pool] = {}

    def __del__(self) -> None:
        if hasattr(self, "_pools"):
            self.close()

    @property
    def _pool(self) -> _Pool:
        return self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), _Pool())

    def open(self, login: Login = OWN) -> psycopg.Connection[Any]:
        """A new connection, which the caller closes."""
        parameters: dict[str, Any] = self._parameters | {"client_encoding": "UTF8"}
        if login.role:
            parameters.pop("password", None)  # libpq finds the role's own, in .pgpass for one.
            parameters["user"] = login.role
            # Without this, libpq would take the role's name for the database's.
            parameters["dbname"] = self.name
        if login.database:
            parameters["dbname"] = login.database
        try:
            return psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        except psycopg.OperationalError as error:
            raise DatabaseUnavailable(f"cannot connect to PostgreSQL: {_first_line(error)}") from error

    @functools.cached_property
    def name(self) -> str:
        with self.session() as session:
            return session.connection.info.dbname

    @contextlib.contextmanager
    def session(self, login: Login = OWN) -> Iterator[Session]:
        session = self._take(login) or Session(self.open(login))
        try:
            yield session
        except psycopg.Error as error:
            if session.connection.broken:
                raise DatabaseUnavailable(
                    f"lost the connection to PostgreSQL: {_first_line(error)}"
                ) from error
            raise
        finally:
            self._give_back(login, session)

    def call(self, function: str, *args: object, into: Any = Any, notify: bool = False) -> Any:
        """Call a function in a transaction of its own."""
        with self.session() as session:
            return session.call(
                function, *args, into=into, before=BEGIN, after=f"COMMIT; {NOTIFY}" if notify else "COMMIT"
            )

    def notify(self) -> None:
        with self.session() as session:
            session.execute(NOTIFY)

    def close(self, *, only_idle_guests: bool = False) -> None:
        """Close idle connections, or those to other roles and databases that have been so a while."""
        pool, oldest = self._pool, time.monotonic() - GUEST_IDLE_SECONDS
        with pool.lock:
            closing = [
                each for each in pool.idle if not only_idle_guests or (each[0] != OWN and each[2] < oldest)
            ]
            pool.idle = [each for each in pool.idle if each not in closing]
        for _, session, _ in closing:
            session.connection.close()

    def _take(self, login: Login) -> Session | None:
        pool = self._pool
        while True:
            with pool.lock:
                found = next((each for each in reversed(pool.idle) if each[0] == login), None)
                if found is None:
                    return None
                pool.idle.remove(found)
            session = found[1]
            # An idle connection has something to read only if the server has hung up.
            poller = select.poll()
            poller.register(session.pgconn.socket, select.POLLIN)
            if not poller.poll(0):
                return session
            session.connection.close()

    def _give_back(self, login: Login, session: Session) -> None:
        in_transaction = {pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR}
        if session.is_reusable and session.pgconn.transaction_status in in_transaction:
            with contextlib.suppress(psycopg.Error):
                session.execute("ROLLBACK")
        surplus: Session | None = session
        if session.is_reusable and session.is_idle:
            pool = self._pool
            with pool.lock:
                pool.idle.append((login, session, time.monotonic()))
                surplus = pool.idle.pop(0)[1] if len(pool.idle) > MAX_IDLE else None
        if surplus:
            surplus.connection.close()


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())
