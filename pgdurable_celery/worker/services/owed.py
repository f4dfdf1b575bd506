"""Telling Celery of the tasks that their runs have ended without, so that no caller waits for their results for ever."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from celery import exceptions, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from kombu.exceptions import KombuError

from pgdurable_celery import context, internals
from pgdurable_celery.adoption import intercepting
from pgdurable_celery.adoption.messages import Message
from pgdurable_celery.adoption.outbox import Outbox
from pgdurable_celery.graph import configs
from pgdurable_celery.store import migrations
from pgdurable_celery.store.database.connections import COMMIT
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.tasks import AdoptedCall, Owed
from pgdurable_celery.worker import unseen
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.services.service import Service
from pgdurable_celery.worker.slot import refusals

logger = logging.getLogger(__name__)

_KINDS: dict[str, type[Exception]] = {
    "WorkerLost": exceptions.WorkerLostError,
    "NotRegistered": exceptions.NotRegistered,
}


class Teller(Service):
    def __init__(self, runtime: Runtime, worker: Any) -> None:
        super().__init__(runtime)
        self._worker = worker

    def step(self) -> float:
        runtime = self.runtime
        if runtime.schema_version < migrations.LATEST:
            return 1
        with runtime.database.session() as session:
            taken = session.call(functions.take_owed(runtime.settings.namespace), before=session.begin(60))
            self._send_starts([each for each in taken if each.status == "announced"])
            for owed in taken:
                if owed.status in {"failed", "cancelled"} and (calls := self._tell(owed)):
                    session.call(functions.start_calls_of(owed.run, calls))
            session.execute(*COMMIT)
        return 0 if taken else 1

    def _send_starts(self, announced: list[Owed]) -> None:
        app: Any = self.runtime.app
        if announced:
            # Use a connection of its own, since a shared one's lock could be held when a child is forked.
            with app.connection_for_write() as connection:
                producer = app.amqp.Producer(connection.ensure_connection(max_retries=0), auto_declare=False)
                for each in announced:
                    with _unless_it_may_pass(each):
                        unseen.send_start(app, producer, each.task_id, each.message or "{}")

    def _tell(self, owed: Owed) -> list[AdoptedCall]:
        """Returns the calls that Celery makes in turn, such as errbacks."""
        app: Any = self.runtime.app
        with _unless_it_may_pass(owed):
            is_stored = not isinstance(app.backend, DisabledBackend) and app.backend.persistent
            if is_stored and app.backend.get_task_meta(owed.task_id, cache=False)["status"] == states.SUCCESS:
                return []
            known = self._request(owed)
            outbox = Outbox(known, configs.Posting(0), lambda write: write())
            outbox.has_returned = True
            intercepting.watch(app.backend)
            request = internals.request_of(
                app, known, self._worker.hostname, self._worker.consumer.event_dispatcher
            )
            with outbox.open():
                if owed.status == "cancelled":
                    internals.announce_revoked(request)
                elif owed.error:
                    error = _KINDS.get(owed.error.type, exceptions.InvalidTaskError)(
                        owed.error.original_message or owed.error.message
                    )
                    request.task.backend.mark_as_failure(
                        owed.task_id, error, request=Context(known), store_result=request.store_errors
                    )
            return outbox.calls
        return []

    def _request(self, owed: Owed) -> dict[str, Any]:
        """It keeps its chord only if the result backend counts that, since the run has ended."""
        bare = {
            "id": owed.task_id,
            "task": context.START,
            "args": (),
            "kwargs": {},
            "delivery_info": {},
            "ignore_result": False,
        }
        with contextlib.suppress(KombuError):  # It may have failed because it cannot be read.
            if owed.message:
                known = Message.load(owed.message).request(self.runtime.accepted, is_trusted=owed.is_trusted)
                return known | ({"chord": None} if owed.is_counted else {})
        return bare


@contextlib.contextmanager
def _unless_it_may_pass(owed: Owed) -> Iterator[None]:
    """One task must not hold up the others for ever."""
    try:
        yield
    except Exception as error:
        if isinstance(error, refusals.BROKER_ERRORS) and not refusals.lies_in_the_message(error):
            raise
        logger.exception("Run %s: Celery could not be told of task %s", owed.run, owed.task_id)
