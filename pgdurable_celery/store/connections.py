"""This process's own connections, and the way the engine's functions are called on them."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from uuid import UUID

import psycopg
from psycopg import generators, pq
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ReadOnlySqlTransaction, error_from_result
from psycopg.pq.abc import PGconn, PGresult

from pgdurable_celery.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from pgdurable_celery.graph import codec
from pgdurable_celery.store import released
from pgdurable_celery.store.functions import Call

T = TypeVar("T")
Statements = tuple[str, ...]
#: Reads the results of one statement.
Reader = Callable[[PGconn], PQGen[list[PGresult]]]

#: The engine's locks assume this level, whatever the role's default is.
_START = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE"
#: The engine's own, whatever the role's are. It never waits long, since what it waits for may be a
#: user's open transaction. A statement has time for the largest map.
_LIMITS = ("SET LOCAL lock_timeout = 750", "SET LOCAL statement_timeout = '5 min'")
BEGIN = (_START, *_LIMITS)
COMMIT = ("COMMIT",)
#: After the commit, in a transaction of its own: notifying commits are serialised.
NOTIFY = "NOTIFY pgdurable"

MAX_IDLE = 4
#: DROP DATABASE waits five seconds for other sessions to leave.
GUEST_IDLE_SECONDS = 2

_DEFAULTS = {
    "connect_timeout": "5",
    "fallback_application_name": "pgdurable",
    # A server that has gone silent is given up after 12 s: by keepalives if the connection is idle, and
    # by tcp_user_timeout if it has data to send, when there are no keepalives. The two can add up.
    "keepalives_idle": "6",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "12000",
}


#: Classes and codes of errors that say nothing about the data or the run that met them.
_OUTAGES = ("08", "25006", "40", "42", "53100", "53300", "55P03", "57P", "58")


def is_outage(error: BaseException) -> bool:
    """Whether the database is away, full, read-only, busy or not set up for us, which is to be waited out."""
    if isinstance(error, psycopg.Error):
        return (error.sqlstate or "08").startswith(_OUTAGES)
    return isinstance(error, DatabaseUnavailable | SchemaError)


class Caller(Protocol):
    """A connection, in a transaction that `before` may begin and `after` may end."""

    def call(self, call: Call[T], *, before: Statements = (), after: Statements = ()) -> T: ...

    def try_out(self, text: str) -> None:
        """Raise what PostgreSQL would if it had to store this JSON, and leave the transaction usable."""


def as_argument(argument: object) -> str | None:
    """Arguments travel as text of no type, which PostgreSQL reads as what the function takes."""
    if argument is None or isinstance(argument, str):
        return argument
    return str(argument) if isinstance(argument, UUID) else codec.dumps(argument)


class _Standby(psycopg.OperationalError):
    """The server is a standby, and has refused to begin a transaction that may write."""


class _Upgraded(psycopg.errors.SerializationFailure):
    """The schema was migrated during a call, which can be made again."""


@dataclass
class Schema:
    """The schema's version, as last seen. While that is an old one, it is read again with each call that depends on it."""

    version: int = 0


class Session:
    """One connection. It skips psycopg's cursors, whose cost is a large share of a step's."""

    def __init__(self, connection: psycopg.Connection[Any], schema: Schema) -> None:
        self.connection = connection
        self._schema = schema
        self.pgconn = connection.pgconn
        self.is_reusable = True

    def begin(self, idle: float | None = None) -> Statements:
        """The statements that begin a transaction. The server ends it once it is `idle`, as when a worker is frozen."""
        return *BEGIN, *self._further_limits(idle)

    def limits(self, idle: float) -> Statements:
        """The timeouts of `begin`, for a transaction that has already begun."""
        return *_LIMITS, *self._further_limits(idle)

    def _further_limits(self, idle: float | None) -> Iterator[str]:
        if self.pgconn.server_version >= 170_000:
            yield "SET LOCAL transaction_timeout = 0"
        if idle:
            yield f"SET LOCAL idle_in_transaction_session_timeout = {int(idle * 1000)}"

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether it has a server process to itself. A pooler makes up the pid that it gives its clients."""
        return int(self.first_value("SELECT pg_catalog.pg_backend_pid()") or 0) == self.pgconn.backend_pid

    def execute(self, *statements: str) -> list[PGresult]:
        """Run statements in one round trip."""
        self.pgconn.send_query("; ".join(statements).encode())
        return _checked(self.connection.wait(generators.execute(self.pgconn)))

    def first_value(self, query: str) -> bytes | None:
        return self.execute(query)[0].get_value(0, 0)

    def call(self, call: Call[T], *, before: Statements = (), after: Statements = ()) -> T:
        function, args, named = call.function, call.args, call.named
        how = {"into": call.into, "before": before, "after": after}
        if (named or function in released.STAND_INS) and self.has_released_schema():
            return cast(T, self._call_released(call, **how))
        return cast(T, self.query(call_of(function, len(args), tuple(named)), *args, *named.values(), **how))

    def _call_released(self, call: Call[Any], **how: Any) -> Any:
        released.refuse_new_features(call.named)
        stand_in, args = released.stand_in(call.function, call.args)
        try:
            return self.query(stand_in or call_of(call.function, len(args), ()), *args, **how)
        except psycopg.Error as error:
            if isinstance(error, psycopg.ProgrammingError | psycopg.InternalError | psycopg.IntegrityError):
                self.execute("ROLLBACK")
                if not self.has_released_schema():
                    raise _Upgraded("the schema was upgraded during the call") from error
            raise

    def has_released_schema(self) -> bool:
        if self._schema.version <= released.LAST_VERSION:
            self._schema.version = self.query("SELECT df._schema_version()")
        return self._schema.version <= released.LAST_VERSION

    def query(
        self, sql: str, *args: object, into: Any = Any, before: Statements = (), after: Statements = ()
    ) -> Any:
        """Read one JSON value. Bound arguments stay out of pg_stat_activity and the server's error log."""
        texts = [None if text is None else text.encode() for text in map(as_argument, args)]
        answer, *_ = self.pipeline(before, sql, texts, after)
        return codec.load_as(into, (answer.ntuples and answer.get_value(0, 0)) or b"null")

    def try_out(self, text: str) -> None:
        try:
            self.query("SELECT to_json($1::jsonb IS NULL)", text, before=("SAVEPOINT try_out",))
        except psycopg.Error:
            self.execute("ROLLBACK TO try_out")
            raise
        finally:
            self.execute("RELEASE try_out")

    def pipeline(
        self,
        before: Statements,
        sql: str,
        arguments: list[bytes | None],  # psycopg 3.2 takes no other sequence
        after: Statements,
        read: Reader = generators.fetch_many,
    ) -> list[PGresult]:
        """Run one statement between others, in one round trip. Returns its result, then those after it."""
        pgconn = self.pgconn
        results: list[PGresult] = []

        def exchange() -> PQGen[None]:
            yield from generators.send(pgconn)
            for _ in before:
                results.extend((yield from generators.fetch_many(pgconn)))
            has_begun = not results or results[-1].status == pq.ExecStatus.COMMAND_OK
            results.extend((yield from (read if has_begun else generators.fetch_many)(pgconn)))
            for _ in range(len(after) + 1):  # The last is the end of the pipeline.
                results.extend((yield from generators.fetch_many(pgconn)))

        try:
            pgconn.enter_pipeline_mode()
            for statement in before:
                pgconn.send_query_params(statement.encode(), None)
            pgconn.send_query_params(sql.encode(), arguments)  # This protocol refuses a second statement.
            for statement in after:
                pgconn.send_query_params(statement.encode(), None)
            pgconn.pipeline_sync()
            self.connection.wait(exchange())
            pgconn.exit_pipeline_mode()
        except psycopg.OperationalError:
            _checked(results)  # The server may have said why it hung up.
            raise
        if before[:1] == (_START,) and results[0].error_field(pq.DiagnosticField.SQLSTATE) == b"0A000":
            raise _Standby
        return _checked(results)[len(before) : -1]

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == pq.TransactionStatus.IDLE and not self.pgconn.pipeline_status


@functools.cache
def call_of(function: str, positional: int, named: tuple[str, ...], slot: str = "${}") -> str:
    names = [""] * positional + [f"p_{name} => " for name in named]
    slots = ", ".join(name + slot.format(number) for number, name in enumerate(names, 1))
    return f"SELECT to_json(df.{function}({slots}))"


def _checked(results: list[PGresult]) -> list[PGresult]:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
    return results


class Login(NamedTuple):
    """A role and a database to connect to. None stands for the one in `database_url`."""

    role: str | None = None
    database: str | None = None


OWN = Login()
#: The innermost session that this thread or greenlet has taken.
_HELD: ContextVar[tuple[Database | None, Login, Session | None]] = ContextVar(
    "pgdurable_session", default=(None, OWN, None)
)


class _Kept:
    """The idle connections of one process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[tuple[Login, Session, float]] = []


class Database:
    """Connects on first use, separately in each process.

    psycopg_pool does not survive a fork. It would also keep connections for each role and database,
    with no bound on them all.
    """

    def __init__(self, url: str) -> None:
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # libpq's message quotes the URL, password and all.
            raise ConfigurationError(
                "database_url is not a PostgreSQL URL; write postgresql://user:password@host:5432/name"
            ) from None
        if "," in f"{self._parameters.get('host')}{self._parameters.get('hostaddr')}":
            self._parameters.setdefault("target_session_attrs", "primary")
        self.schema = Schema()
        # A child leaves its parent's connections alone: closing one would end the parent's session.
        self._by_process: dict[int, _Kept] = {}

    def __del__(self) -> None:
        if hasattr(self, "_by_process"):
            self.close()

    @property
    def _kept(self) -> _Kept:
        return self._by_process.get(os.getpid()) or self._by_process.setdefault(os.getpid(), _Kept())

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
        session = self._take(login) or Session(self.open(login), self.schema)
        outer = _HELD.set((self, login, session))
        try:
            yield session
        except psycopg.Error as error:
            if session.connection.broken or isinstance(error, _Standby | ReadOnlySqlTransaction):
                self.forget(session)
            if session.connection.broken:
                raise DatabaseUnavailable(
                    f"lost the connection to PostgreSQL: {_first_line(error)}"
                ) from error
            if isinstance(error, _Standby):
                raise DatabaseUnavailable(
                    "database_url leads to a standby, which cannot be written to: promote it, or name the primary"
                ) from error
            raise
        finally:
            _HELD.reset(outer)
            self._give_back(login, session)

    def forget(self, session: Session) -> None:
        """Drop a session and all idle connections. They lead to one server, and the address may now lead to another."""
        session.is_reusable = False
        self.close()

    def call(self, call: Call[T], *, notify: bool = False) -> T:
        """Call a function in a transaction of its own."""
        after = (*COMMIT, NOTIFY) if notify else COMMIT
        with self.session() as session:
            return session.call(call, before=session.begin(), after=after)

    def read(self, call: Call[T]) -> T:
        """Like `call`, but in the caller's transaction if it is in one.

        Behind a pooler, slots that each hold one connection and wait for another can wait for ever.
        """
        database, login, session = _HELD.get()
        if session and (database, login) == (self, OWN) and not session.is_idle:
            return session.call(call)
        return self.call(call)

    def is_read_only(self) -> bool:
        """Ask on a new connection, since a changed setting of the database or the role does not reach older ones."""
        with self.open() as connection:
            return connection.execute("SHOW transaction_read_only").fetchall() == [("on",)]

    def notify(self) -> None:
        with self.session() as session:
            session.execute(NOTIFY)

    def close(self, *, only_idle_guests: bool = False) -> None:
        """Close all idle connections, or only those to other roles and databases that have been idle for a while."""
        kept, oldest = self._kept, time.monotonic() - GUEST_IDLE_SECONDS
        with kept.lock:
            closing = [
                each for each in kept.idle if not only_idle_guests or (each[0] != OWN and each[2] < oldest)
            ]
            kept.idle = [each for each in kept.idle if each not in closing]
        for _, session, _ in closing:
            session.connection.close()

    def _take(self, login: Login) -> Session | None:
        kept = self._kept
        while True:
            with kept.lock:
                found = next((each for each in reversed(kept.idle) if each[0] == login), None)
                if found is None:
                    return None
                kept.idle.remove(found)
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
            kept = self._kept
            with kept.lock:
                kept.idle.append((login, session, time.monotonic()))
                surplus = kept.idle.pop(0)[1] if len(kept.idle) > MAX_IDLE else None
        if surplus:
            surplus.connection.close()


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())
