"""Before an adopted run is resumed, its failures leave the result backend, so that `get()` waits for the new outcome."""

from __future__ import annotations

import logging
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend

from pgdurable_celery import internals
from pgdurable_celery.client.calls import Client
from pgdurable_celery.store.clients import filters

logger = logging.getLogger(__name__)


async def forget_failures(client: Client, only: filters.Conditions, connection: object) -> None:
    """This must come first: afterwards it could forget a result that a worker has just stored."""
    if task_ids := await client._ask(filters.tasks_to_resume(only), connection):
        await client._block(lambda: _forget(client._gateway.app, task_ids))


def _forget(app: Any, task_ids: list[str]) -> None:
    try:
        for task_id in () if app is None or isinstance(app.backend, DisabledBackend) else task_ids:
            if app.backend.get_task_meta(task_id, cache=False)["status"] == states.FAILURE:
                internals.forget_result(app.backend, task_id)
    except Exception as error:  # noqa: BLE001 - a resume needs only the database.
        logger.warning(
            "The result backend keeps the old failures of a resumed run until its tasks end again: %r", error
        )
