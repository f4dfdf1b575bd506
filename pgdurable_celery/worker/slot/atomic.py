"""Running a task in a transaction of the app's own connection, which also records its outcome."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psycopg

from pgdurable_celery.activities.failures import GivenBack, has_timed_out
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.store.database.gateway import fetch, is_async, is_scoped, is_sqlalchemy
from pgdurable_celery.store.database.translation import diagnose
from pgdurable_celery.store.workers import offers
from pgdurable_celery.store.workers import work as store
from pgdurable_celery.store.workers.work import Verdict
from pgdurable_celery.worker.runtime import RETRY_WAIT, TRANSIENT
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.coroutines import awaited
from pgdurable_celery.worker.slot.verdicts import AtomicError

logger = logging.getLogger(__name__)

_NO_ENGINE = {"3F000", "42883"}
#: The SQLSTATEs that show that the task has committed or rolled back by itself.
_ENDED_ITSELF = {"DF005", "34000"}
#: The timeouts of a lock, a statement and a transaction, and a deadlock.
_WAITS = {"55P03", "57014", "25P04", "40P01"}
_OWN_COMMIT = (
    "the task committed or rolled back by itself, so its writes could not go with its outcome; "
    "leave that to atomic(), and use savepoints inside it"
)


def run(attempt: Attempt, body: Callable[[], object]) -> object:
    connection = driver = _connection_of(attempt)
    verdict = None

    def committed() -> None:
        attempt.verdict = verdict

    try:
        with _transaction(connection, committed) as flush:
            # Django replaces a broken connection, so keep hold of this one.
            driver = getattr(connection, "connection", connection)
            _begin(attempt, connection)
            result = body()
            flush()
            verdict = _record(attempt, connection, result)
    except Exception as error:
        if attempt.verdict:
            logger.exception("%s has committed, but a hook failed", attempt)
        elif has_ended_itself(error):
            raise AtomicError(_OWN_COMMIT) from error
        elif _is_our_wait(error):
            raise GivenBack(
                f"the task's transaction was rolled back, since its outcome could not be recorded: {error}"
            ) from error
        elif has_timed_out(error):
            raise
        elif getattr(driver, "closed", False) or getattr(error, "connection_invalidated", False):
            raise GivenBack(f"lost the task's connection: {error}", died=True) from error
        else:
            raise
    if not attempt.is_followed:
        attempt.runtime.database.notify()
    return result


def _is_our_wait(error: Exception) -> bool:
    """Whether the app's own timeouts have ended a wait for a lock in one of the engine's functions."""
    said = diagnose(error)
    return bool(
        said
        and said.sqlstate in _WAITS
        and re.search(r'df\._(record|begin_atomic)\b|"_(record|begin_atomic)"', said.context or "")
    )


def can_await(attempt: Attempt) -> bool:
    """A coroutine's queries may run on other threads, where Django and a scoped session have connections of their own."""
    if not (isinstance(attempt.call, TaskCall) and attempt.call.is_atomic):
        return True
    connection = attempt.runtime.connection()
    return not (hasattr(connection, "run_on_commit") or is_scoped(connection))


def to_end(attempt: Attempt, returned: object) -> Any:
    """What a task's function has returned or, if that is a coroutine, its result."""
    if inspect.iscoroutine(returned) and not can_await(attempt):
        returned.close()
        raise AtomicError(
            "atomic() cannot run an async def task on Django's connection or a scoped session, since its queries "
            "may not be in the transaction; make it a plain def, with async_to_sync around what it awaits"
        )
    return awaited(returned, attempt.channel)


def has_ended_itself(error: Exception) -> bool:
    said = diagnose(error)
    # Django and psycopg refuse before the server hears of it.
    return (said and said.sqlstate in _ENDED_ITSELF) or any(
        words in str(error)
        for words in ("forbidden when an 'atomic' block", "forbidden within a Transaction context")
    )


def _connection_of(attempt: Attempt) -> Any:
    connection = attempt.runtime.connection()
    if connection is None:
        raise AtomicError(
            "atomic() needs the connection that the task writes with: give it to Durable(connection=...)"
        )
    if is_async(connection):
        raise AtomicError("atomic() needs a synchronous connection, and Durable's is an asynchronous one")
    if connection is not attempt.runtime.connection():
        raise AtomicError(
            "Durable's connection= makes a new connection at each call, so the task cannot be using it"
        )
    return connection


@contextlib.contextmanager
def _transaction(connection: Any, committed: Callable[[], None]) -> Iterator[Callable[[], object]]:
    """Yields a function that sends pending writes. First rolls back what an earlier task left open."""
    if hasattr(connection, "run_on_commit"):
        from django.db import transaction  # noqa: PLC0415 - installed, since this is its connection

        with transaction.atomic(connection.alias, durable=True):
            connection.on_commit(committed)  # Before the task's own hooks, which may raise.
            yield connection.validate_no_broken_transaction
        return
    connection.rollback()
    if isinstance(connection, psycopg.Connection):
        with connection.transaction():
            yield lambda: None
    else:
        with _plain_transaction(connection):
            yield getattr(connection, "flush", lambda: None)
    committed()


@contextlib.contextmanager
def _plain_transaction(connection: Any) -> Iterator[None]:
    """SQLAlchemy and psycopg2 need no BEGIN: they send it with the first statement."""
    was_autocommit = not is_sqlalchemy(connection) and connection.autocommit
    try:
        if was_autocommit:
            connection.autocommit = False
        yield
        connection.commit()
    except BaseException:
        with contextlib.suppress(Exception):  # The connection may be lost; the first error says so.
            connection.rollback()
        raise
    finally:
        if was_autocommit and not connection.closed:
            connection.autocommit = True


def _begin(attempt: Attempt, connection: Any) -> None:
    asked_at = time.monotonic()
    try:
        problem = fetch(connection, store.begin_atomic(attempt.work, attempt.claim.token))
    except Exception as error:
        if not ((said := diagnose(error)) and said.sqlstate in _NO_ENGINE):
            raise
        problem = '"elsewhere"'
    if problem == '"isolation"':
        raise AtomicError("atomic() needs READ COMMITTED, since at any other level it would not see a cancel")
    if problem == '"read only"':
        _wait_for_writes(attempt)
    if problem and attempt.is_unwanted():
        raise GivenBack("the node is no longer wanted, and does not start")
    if problem:
        raise AtomicError(
            "Durable's connection leads to another database than database_url does, so the task's writes cannot "
            "commit with its outcome; drop atomic(), and use current_step().idempotency_key"
        )
    # The process may have been frozen, and have lost its lease, since the server checked its claim.
    if time.monotonic() - asked_at > attempt.settings.lease / 2:
        raise GivenBack("the task's transaction took too long to begin")


def _wait_for_writes(attempt: Attempt) -> NoReturn:
    """Give the work back.

    If the server itself takes writes, this counts as a death, so that a connection which stays read-only fails the node.
    """
    try:
        is_outage = attempt.database.is_read_only()
    except TRANSIENT:
        is_outage = True
    logger.warning("The connection of an atomic task is read-only, so the task waits until it takes writes")
    time.sleep(RETRY_WAIT)  # Or the fleet would spin through every node that is ready.
    raise GivenBack("the task's connection is read-only", died=not is_outage)


def _record(attempt: Attempt, connection: Any, result: object) -> Verdict:
    verdict = Verdict("succeed", attempt.value_of(result), is_atomic=True, is_followed=attempt.is_followed)
    unwanted = GivenBack("the task's transaction was rolled back, since its node is no longer wanted")
    try:
        if not attempt.end_channel(verdict) or attempt.has_lost_race():
            raise unwanted
    except (DatabaseUnavailable, psycopg.OperationalError) as error:
        raise GivenBack(error) from error
    end = store.end_atomic(attempt.work, attempt.claim.token, verdict, attempt.settings.idle_limit)
    try:
        fetch(connection, end)
    except Exception as error:
        if (said := diagnose(error)) and said.sqlstate == offers.REFUSED:
            raise unwanted from error
        raise
    return verdict
