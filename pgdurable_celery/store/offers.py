"""An outcome that could not be written at once. Its work is done, so it is kept until it can be."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import psycopg

from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.store.connections import Database, is_outage

logger = logging.getLogger(__name__)

#: How often a database that takes other writes may fail on this one.
_MAX_STRIKES = 5


@dataclass
class Offer:
    name: str
    write: Callable[[], bool]
    #: Fails the node with the reason why its outcome can never be written.
    write_failure: Callable[[Exception], bool]
    strikes: int = 0

    def make(self, database: Database) -> bool:
        """Whether it has been accepted or refused. Raises while the database is away."""
        database.call("_schema_version")  # After this, a lost connection may be the outcome's own doing.
        try:
            accepted = self.write()
        except (DatabaseUnavailable, psycopg.Error) as error:
            self.strikes += isinstance(error, DatabaseUnavailable) or not is_outage(error)
            if self.strikes < _MAX_STRIKES:
                return False
            cause = error
            logger.error("%s: the outcome can never be written, so the node fails: %s", self.name, cause)
            self.write_failure(cause)
            return True
        verdict = "recorded" if accepted else "dropped, since the node is no longer this attempt's"
        logger.warning("%s: the outcome that was kept has been %s", self.name, verdict)
        return True
