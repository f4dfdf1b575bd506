"""This process's own connections, and the way the engine's functions are called on them."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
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
from pgdurable_celery.store.workers.functions import FunctionCall

T = TypeVar("T")
Statements = tuple[str, ...]
#: Reads the results of one statement.
Reader = Callable[[PGconn], PQGen[list[PGresult]]]

#: The engine's locks assume this level, whatever the role's default is.
_LEVEL = "ISOLATION LEVEL READ COMMITTED READ WRITE"
_START = f"BEGIN {_LEVEL}"
#: The engine's own, whatever the role's are. It never waits long, since what it waits for may be a
#: user's open transaction. A statement has time for the largest map.
_LIMITS = ("SET LOCAL lock_timeout = 750", "SET LOCAL statement_timeout = '5 min'")
COMMIT = ("COMMIT",)
#: A session that has those as its own settings needs only this, and for one statement nothing at all.
_BARE_BEGIN = ("BEGIN",)
#: A session is set up for the engine once that has had it so many times in a row. SQL nodes would undo it each time.
_USES_BEFORE_DEDICATING = 12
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


def check_driver() -> None:
    """psycopg does not document its `generators`, with which a step saves the cost of a cursor."""
    if missing := [
        name for name in ("execute", "send", "fetch", "fetch_many") if not hasattr(generators, name)
    ]:
        raise ConfigurationError(
            f"pgdurable supports psycopg 3.2 and 3.3, and psycopg {psycopg.__version__} lacks generators.{missing[0]}: "
            "install a supported version, or upgrade pgdurable-celery"
        )


def is_outage(error: BaseException) -> bool:
    """Whether the database is away, full, read-only, busy or not set up for us, which is to be waited out."""
    if isinstance(error, psycopg.Error):
        return (error.sqlstate or "08").startswith(_OUTAGES)
    return isinstance(error, DatabaseUnavailable | SchemaError)


class Caller(Protocol):
    """A connection, in a transaction that `before` may begin and `after` may end."""

    def call(self, call: FunctionCall[T], *, before: Statements = (), after: Statements = ()) -> T: ...

    def try_out(self, text: str) -> None:
        """Raise what PostgreSQL would if it had to store this JSON, and leave the transaction usable."""


def as_argument(argument: object) -> str | None:
    """Arguments travel as text of no type, which PostgreSQL reads as what the function takes."""
    if argument is None or isinstance(argument, str):
        return argument
    return str(argument) if isinstance(argument, UUID) else codec.dumps(argument)


def as_texts(arguments: Iterable[object]) -> list[bytes | None]:
    return [None if text is None else text.encode() for text in map(as_argument, arguments)]


class _Standby(psycopg.OperationalError):
    """The server is a standby, and has refused to begin a transaction that may write."""


class Session:
    """One connection. It skips psycopg's cursors, whose cost is a large share of a step's."""

    def __init__(self, connection: psycopg.Connection[Any], idle: float | None = None) -> None:
        self.connection, self._idle = connection, idle
        self.pgconn = connection.pgconn
        self.is_reusable = True
        self._server_pid: int | None = None
        self._engine_uses = 0
        #: The names of its prepared statements, by their text. None unless it is dedicated to the engine.
        self._prepared: dict[str, bytes] | None = None

    def use_for_engine(self) -> None:
        """Behind a pooler, settings and prepared statements would reach other clients."""
        self._engine_uses += 1
        if self._engine_uses == _USES_BEFORE_DEDICATING and self.is_direct:
            limits = (each.replace(" LOCAL", "") for each in self.limits())
            self.execute(f"SET SESSION CHARACTERISTICS AS TRANSACTION {_LEVEL}", *limits)
            self._prepared = {}

    def use_with_defaults(self) -> None:
        """Give it its role's own settings again."""
        self._engine_uses = 0
        if self._prepared is not None:
            self.execute("RESET ALL", "DEALLOCATE ALL")
            self._prepared = None

    def begin(self, idle: float | None = None) -> Statements:
        """The statements that begin a transaction. It may stand `idle` for another time than the `Database` allows."""
        if self._prepared is None:
            return _START, *self.limits(idle)
        return *_BARE_BEGIN, *_idle_limit(idle)

    def limits(self, idle: float | None = None) -> Statements:
        """The timeouts of `begin`, for a transaction that has already begun."""
        unbounded = ["SET LOCAL transaction_timeout = 0"] * (self.pgconn.server_version >= 170_000)
        return *_LIMITS, *unbounded, *_idle_limit(idle or self._idle)

    # Python 3.11's cached_property has one lock for all instances. A child that is forked during the query would hang on it.
    @property
    def is_direct(self) -> bool:
        """Whether it has a server process to itself. A pooler makes up the pid that it gives its clients."""
        if self._server_pid is None:
            self._server_pid = int(self.first_value("SELECT pg_catalog.pg_backend_pid()") or 0)
        return self._server_pid == self.pgconn.backend_pid

    def execute(self, *statements: str) -> list[PGresult]:
        """Run statements in one round trip."""
        self.pgconn.send_query("; ".join(statements).encode())
        return _checked(self.connection.wait(generators.execute(self.pgconn)))

    def first_value(self, query: str) -> bytes | None:
        return self.execute(query)[0].get_value(0, 0)

    def call(self, call: FunctionCall[T], *, before: Statements = (), after: Statements = ()) -> T:
        sql = call_of(call.function, len(call.args), tuple(call.named))
        arguments = (*call.args, *call.named.values())
        try:
            return cast(T, self.query(sql, *arguments, into=call.into, before=before, after=after))
        except psycopg.errors.UndefinedFunction as error:
            raise SchemaError.unmigrated() from error

    def query(
        self, sql: str, *args: object, into: Any = Any, before: Statements = (), after: Statements = ()
    ) -> Any:
        """Read one JSON value. Bound arguments stay out of pg_stat_activity and the server's error log."""
        always: Statements = ()
        if before == _BARE_BEGIN and after[:1] == COMMIT:  # One statement is a transaction by itself.
            before, after, always = (), (), after[1:]
        answer, *_ = self.pipeline(before, sql, as_texts(args), after, always=always)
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
        read: Reader | None = None,
        always: Statements = (),
    ) -> list[PGresult]:
        """Run one statement between others, in one round trip. Returns its result, then those after it.

        An error skips the rest, but not `always`.
        """
        pgconn = self.pgconn
        results: list[PGresult] = []
        name = self._prepare(sql)

        def exchange() -> PQGen[None]:
            yield from generators.send(pgconn)
            for _ in before:
                results.extend((yield from generators.fetch_many(pgconn)))
            has_begun = not results or results[-1].status == pq.ExecStatus.COMMAND_OK
            results.extend((yield from (read if read and has_begun else generators.fetch_many)(pgconn)))
            for _ in range(len(after) + 1):  # The last is the end of the batch.
                results.extend((yield from generators.fetch_many(pgconn)))
            for _ in range(len(always) + 1 if always else 0):
                yield from generators.fetch_many(pgconn)

        try:
            pgconn.enter_pipeline_mode()
            for statement in before:
                pgconn.send_query_params(statement.encode(), None)
            if name:
                pgconn.send_query_prepared(name, arguments)
            else:
                pgconn.send_query_params(sql.encode(), arguments)  # This protocol refuses a second statement.
            for statement in after:
                pgconn.send_query_params(statement.encode(), None)
            pgconn.pipeline_sync()
            if always:
                for statement in always:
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

    def _prepare(self, sql: str) -> bytes | None:
        if self._prepared is None:
            return None
        if sql not in self._prepared:
            self.pgconn.send_prepare(name := f"pgdurable{len(self._prepared)}".encode(), sql.encode())
            _checked(self.connection.wait(generators.execute(self.pgconn)))
            self._prepared[sql] = name
        return self._prepared[sql]

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == pq.TransactionStatus.IDLE and not self.pgconn.pipeline_status


def _idle_limit(seconds: float | None) -> Statements:
    return (f"SET LOCAL idle_in_transaction_session_timeout = {int(seconds * 1000)}",) if seconds else ()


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

    def __init__(self, url: str, idle: float | None = None) -> None:
        """The server ends a transaction that is `idle` for so long, or a frozen or vanished process would keep its locks."""
        check_driver()
        self._idle = idle
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # libpq's message quotes the URL, password and all.
            raise ConfigurationError(
                "database_url is not a PostgreSQL URL; write postgresql://user:password@host:5432/name"
            ) from None
        if "," in f"{self._parameters.get('host')}{self._parameters.get('hostaddr')}":
            self._parameters.setdefault("target_session_attrs", "primary")
        self._name = ""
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

    @property
    def name(self) -> str:
        if not self._name:
            with self.session() as session:
                self._name = session.connection.info.dbname
        return self._name

    @contextlib.contextmanager
    def session(self, login: Login = OWN, *, is_for_engine: bool = True) -> Iterator[Session]:
        """One that is not for the engine has its role's own settings, as a user's statement or a client's call must."""
        session = self._take(login) or Session(self.open(login), self._idle)
        outer = _HELD.set((self, login, session))
        try:
            session.use_for_engine() if is_for_engine else session.use_with_defaults()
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

    def call(self, call: FunctionCall[T], *, notify: bool = False) -> T:
        """Call a function in a transaction of its own."""
        after = (*COMMIT, NOTIFY) if notify else COMMIT
        with self.session() as session:
            return session.call(call, before=session.begin(), after=after)

    def read(self, call: FunctionCall[T]) -> T:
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
