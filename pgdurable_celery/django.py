"""The schema as a Django migration: `operations = [MigrateDurable(to=4)]`."""

from __future__ import annotations

import functools
import logging
from typing import Any

from django.db import router, transaction
from django.db.migrations.operations.base import Operation

from pgdurable_celery.store import migrations

logger = logging.getLogger(__name__)


class MigrateDurable(Operation):  # type: ignore[misc]
    """Create the df schema, or upgrade it to version `to`. Reversing it leaves the schema and its runs."""

    reduces_to_sql = False

    def __init__(self, to: int | None = None, operator_schema: str | None = None) -> None:
        self.to = migrations.target_version(to)
        self.operator_schema = operator_schema

    def describe(self) -> str:
        return f"Migrate the pgdurable schema to version {self.to}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """No model changes."""

    def database_forwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        connection = schema_editor.connection
        if connection.vendor != "postgresql" or not router.allow_migrate(connection.alias, app_label):
            return
        execute = functools.partial(migrations.first_value, connection)
        with transaction.atomic(connection.alias):
            if migrations.current_version(execute) <= self.to:
                done = migrations.apply(execute, self.to, self.operator_schema)
                if done.grant_needed:
                    logger.warning("The SQL operators, such as ~>, need this first: %s", done.grant_needed)
                for advice in done.advice:
                    logger.warning("pgdurable: %s", advice)

    def database_backwards(self, *_: Any) -> None:
        """Runs in flight are users' data."""
