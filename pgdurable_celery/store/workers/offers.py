"""Offering a verdict to the database. If it cannot be written at once it is kept, since its work is done."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from uuid import UUID

import psycopg
from msgspec.structs import replace

from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.store.database.connections import Caller, Database, Statements, is_outage
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.work import Slot, Taken, Verdict, Work

logger = logging.getLogger(__name__)

#: How often a database that takes other writes may fail on this one.
_MAX_STRIKES = 5
REFUSED = "DF003"


def settle(
    caller: Caller, work: Work, token: UUID, verdict: Verdict, slot: Slot | None = None, **how: Statements
) -> Taken | None:
    """Record a verdict, and return None if it is refused. With a `slot`, also ask for what to do next."""
    try:
        if verdict.is_atomic and work.call.role:  # This is that role's connection.
            outcome, queue = {"value": verdict.value}, "" if verdict.is_followed else None
            call = functions.record(work.id, token, outcome, error=None, atomic=True, queue=queue, show=False)
            caller.call(call, **how)
            return Taken()
        bare = replace(verdict, value=None, changes=None, is_racing=work.call.is_racing)
        ending = functions.settle(work.id, token, bare, verdict.value, verdict.changes, slot)
        return caller.call(ending, **how)
    except psycopg.Error as error:
        if error.sqlstate != REFUSED:
            raise
        return None


@dataclass
class Offer:
    """An outcome that is kept until it can be written."""

    name: str
    write: Callable[[], bool]
    #: Fails the node with the reason why its outcome can never be written.
    write_failure: Callable[[Exception], bool]
    strikes: int = 0

    def make(self, database: Database) -> bool:
        """Offer the outcome once, and return whether it has been accepted or refused. Raises while the database is away."""
        # If the database answers this, a lost connection after it may be the outcome's own fault.
        database.call(functions.schema_version())
        try:
            accepted = self.write()
        except (DatabaseUnavailable, psycopg.Error) as error:
            self.strikes += isinstance(error, DatabaseUnavailable) or not is_outage(error)
            if self.strikes < _MAX_STRIKES:
                return False
            logger.error("%s: the outcome can never be written, so the node fails: %s", self.name, error)
            self.write_failure(error)
            return True
        verdict = "recorded" if accepted else "dropped, since the node is no longer this attempt's"
        logger.warning("%s: the outcome that was kept has been %s", self.name, verdict)
        return True
