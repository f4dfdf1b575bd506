"""A chore that a worker's main process does again and again, and the threads that do them."""

from __future__ import annotations

import abc
import logging
import threading
import time

import psycopg

from pgdurable_celery.errors import DurableError, SchemaError
from pgdurable_celery.store import migrations
from pgdurable_celery.store.workers import functions
from pgdurable_celery.worker.runtime import RETRY_WAIT, Runtime
from pgdurable_celery.worker.slot import refusals

logger = logging.getLogger(__name__)


class Service(abc.ABC):
    """A chore that is repeated on a thread. It goes on after any failure, and logs each cause once."""

    #: Whether it goes on when the schema is newer than this release knows.
    outlives_schema = False

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.stopping = threading.Event()
        self.name = type(self).__name__.lower()
        self._complaint: str | None = ""

    @abc.abstractmethod
    def step(self) -> float:
        """Do the chore once, and return how long to wait before the next time."""

    def reset(self) -> None:  # noqa: B027 - most have nothing to let go of
        """Let go of whatever a failure may have broken."""

    def stop(self) -> None:
        self.stopping.set()

    def run_once(self) -> float:
        try:
            if self._complaint is not None:
                self._check_schema()
            if not self.outlives_schema:
                migrations.check_version(self.runtime.schema_version)
            wait = self.step()
        except Exception as error:
            if str(error) != self._complaint:
                is_expected = isinstance(error, (DurableError, psycopg.Error, *refusals.BROKER_ERRORS))
                logger.error("The pgdurable %s is waiting: %s", self.name, error, exc_info=not is_expected)
            self._complaint = str(error)
            self.reset()
            return RETRY_WAIT
        if self._complaint:
            logger.warning("The pgdurable %s is working again", self.name)
        self._complaint = None
        return wait

    def _check_schema(self) -> None:
        with self.runtime.database.session() as session:
            owner, is_owner = session.connection.execute(
                "SELECT min(tableowner::text), bool_and(pg_has_role(tableowner, 'USAGE')) "
                "FROM pg_catalog.pg_tables WHERE schemaname = 'df' AND tablename = '_migrations'"
            ).fetchall()[0]
            if owner is None:
                raise SchemaError.unmigrated()
            if not is_owner:
                raise SchemaError(
                    f"workers must connect as {owner}, which owns the df schema, or as a member of that role"
                )
            self.runtime.schema_version = session.call(functions.schema_version())
            if self.runtime.schema_version < migrations.PREVIOUS:
                raise SchemaError.unmigrated()


def start(*services: Service) -> None:
    """Run some services on one thread, which ends when the first of them is stopped."""

    def run() -> None:
        due = dict.fromkeys(services, 0.0)
        while not services[0].stopping.wait(min(due.values()) - time.monotonic()):
            service = min(due, key=due.__getitem__)
            due[service] = service.run_once() + time.monotonic()
        for service in services:
            service.reset()

    threading.Thread(target=run, name=f"pgdurable-{services[0].name}", daemon=True).start()
