"""The starter's context: the headers that the app would put on a task that was sent from here and now.

Tenants, request ids and traces all travel that way. A run's tasks are sent later and elsewhere, so its start
holds back one message, and keeps what was added to that. A handler may have recorded that message as a task that is
on its way, so a worker then sends it.
"""

from __future__ import annotations

import contextlib
import logging
import types
from typing import Any, NamedTuple

from celery import signals
from celery.app.routes import Router
from kombu.utils import json as kombu_json

from pgdurable_celery import internals
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.values import Value

logger = logging.getLogger(__name__)

#: The task that publish handlers are shown.
START = "pgdurable.start"
#: Where tracing agents put their headers a second time.
NESTED = "headers"

#: Celery's own, and what is true of one message only.
_NOT_CONTEXT = frozenset(
    {"lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries", "timelimit", "argsrepr",
     "kwargsrepr", "origin", "ignore_result", "replaced_task_nesting", "stamped_headers", "stamps", "root_id",
     "parent_id", "callbacks", "errbacks", "chain", "chord", "args", "kwargs", "called_directly", "is_eager",
     "pgdurable", "sentry-task-enqueued-time"}
)  # fmt: skip


class _Nowhere:
    """A producer that keeps the first message's headers."""

    connection = types.SimpleNamespace(_reraise_as_library_errors=contextlib.nullcontext)
    headers: dict[str, Any] | None = None

    def publish(self, _: object, headers: dict[str, Any], **__: object) -> None:
        self.headers = headers if self.headers is None else self.headers


class Captured(NamedTuple):
    headers: Value | None = None
    #: The id and the headers of the message, if handlers have seen it.
    announced: dict[str, str] | None = None


def capture(app: Any) -> Captured:
    is_heard = bool(signals.before_task_publish.receivers)
    # A library may wrap the method, as Sentry does, or override it.
    if not (is_heard or internals.is_customised(app.send_task)) or app.conf.task_always_eager:
        return Captured()
    producer = _Nowhere()
    sent = app.send_task(
        START,
        producer=producer,
        router=Router((), app.amqp.queues, app=app),
        event_dispatcher=types.SimpleNamespace(publish=lambda *_, **__: None),
        result_cls=lambda task_id: types.SimpleNamespace(id=task_id),
        ignore_result=True,
        add_to_parent=False,
    )
    kept = {}
    for name, header in only_context(producer.headers or {}).items():
        try:
            kept[name] = Value.from_python(header, f"the header {name}")
        except BadValue as error:
            logger.warning("The run's tasks will lack a header: %s", error)
    headers = Value.from_dict(kept)
    announced = {"id": sent.id, "headers": kombu_json.dumps(headers.to_python())} if is_heard else None
    return Captured(headers if kept else None, announced)


def only_context(headers: dict[str, Any]) -> dict[str, Any]:
    return {
        name: only_context(header) if name == NESTED and isinstance(header, dict) else header
        for name, header in headers.items()
        if name not in _NOT_CONTEXT
    }
