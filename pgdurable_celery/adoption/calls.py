"""Which tasks are adopted, and starting the runs of their calls."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import kombu.exceptions
from psycopg.pq import TransactionStatus

from pgdurable_celery.adoption.planning import Batch, Planner
from pgdurable_celery.errors import DatabaseUnavailable, Refused
from pgdurable_celery.store.database.gateway import OWN, Gateway, is_async, is_scoped, is_sqlalchemy
from pgdurable_celery.store.workers import tasks


class CallFailed(DatabaseUnavailable, kombu.exceptions.OperationalError):
    """It is also what Celery raises when its broker is away, which callers may be catching."""


class Adoption:
    def __init__(
        self, gateway: Gateway, patterns: Sequence[str], origin: Callable[[], dict[str, Any]] = dict
    ) -> None:
        """`origin` gives the fields of a `Start` that say for whom it is made."""
        self._app, self._gateway, self._patterns, self._origin = gateway.app, gateway, patterns, origin

    @staticmethod
    def of(app: Any) -> Adoption | None:
        adoption: Adoption | None = getattr(app, "_pgdurable_adoption", None)
        return None if adoption is None or app.conf.task_always_eager else adoption

    @property
    def _registered(self) -> Any:
        return self._app.tasks if self._app.autofinalize or self._app.finalized else {}

    def takes(self, name: str) -> bool:
        if name.startswith(("celery.", "pgdurable.")):
            return False
        task = self._registered.get(name)
        if (own := getattr(task, "durable", None)) is not None:
            return bool(own)
        return any(fnmatch.fnmatchcase(name, each) for each in self._patterns if task or each != "*")

    def takes_any(self) -> bool:
        return bool(self._patterns) or any(map(self.takes, list(self._registered)))

    def call_of(self, batch: Batch, *, is_whole: bool, **start: Any) -> tasks.AdoptedCall:
        expires = self._app.conf.result_expires
        keep_for = expires.total_seconds() if isinstance(expires, timedelta) else expires
        return Planner(batch, is_whole).call(float(keep_for) if keep_for else None, **start)

    def start(self, batch: Batch, *, is_whole: bool) -> None:
        call = self.call_of(batch, is_whole=is_whole, **self._origin())
        with _as_for_a_broker():
            self._gateway.ask(tasks.start(call), self._connection())

    def revoke(self, task_ids: Sequence[str]) -> None:
        with _as_for_a_broker():
            self._gateway.ask(tasks.revoke(task_ids), self._connection())

    def _connection(self) -> object:
        """The app's connection, unless nothing would commit a call there.

        Celery's callers do not commit after a call. So a transaction that the driver has opened by itself is joined
        only if it has written.
        """
        connection: Any = self._gateway.choose(None)
        if connection is None or hasattr(connection, "run_on_commit"):  # Django's
            return connection or OWN
        session = connection() if is_scoped(connection) else connection
        if not _is_in_transaction(session):
            return (
                connection if getattr(connection, "autocommit", False) and not is_async(connection) else OWN
            )
        if is_async(connection):
            raise Refused(
                "delay() cannot join the open transaction of an asynchronous connection: call it after the commit"
            )
        return connection if _is_meant(session) or self._gateway.ask(tasks.has_written(), connection) else OWN


def _is_in_transaction(connection: Any) -> bool:
    if is_sqlalchemy(connection):
        return bool(connection.in_transaction())
    return bool(connection.info.transaction_status != TransactionStatus.IDLE)


def _is_meant(connection: Any) -> bool:
    """Whether the app has asked for its transaction, or has changes waiting for it."""
    if not is_sqlalchemy(connection):
        return bool(connection.autocommit or getattr(connection, "_num_transactions", 0))
    origin = getattr(connection.get_transaction(), "origin", None)
    is_dirty = any(getattr(connection, name, None) for name in ("new", "dirty", "deleted"))
    return is_dirty or (origin is not None and origin.name != "AUTOBEGIN")


@contextlib.contextmanager
def _as_for_a_broker() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Each driver and framework has classes of these names.
        kinds = {each.__name__ for each in type(error).__mro__}
        if kinds.isdisjoint({"DatabaseUnavailable", "OperationalError", "InterfaceError"}):
            raise
        raise CallFailed(f"the call was not stored: {error}") from error
