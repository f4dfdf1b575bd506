"""Publishing with none of Celery's signals, whose handlers would take the message for a new call."""

from __future__ import annotations

from typing import Any

from kombu.utils import json as kombu_json

from pgdurable_celery import context


def publish(app: Any, producer: Any, message: Any, queue: str, **options: Any) -> None:
    """`message` is as `as_task_v2` makes it."""
    headers, properties, body, _ = message
    conf = app.conf
    usual = {
        "exchange": "",
        "routing_key": queue,
        "declare": [app.amqp.queues[queue]],
        "serializer": conf.task_serializer,
        "retry": conf.task_publish_retry,
        "retry_policy": conf.task_publish_retry_policy,
    }
    producer.publish(body, **usual | properties | options | {"headers": headers})


def send_start(app: Any, producer: Any, task_id: str, headers: str) -> None:
    """Send the message that a start has shown to the publish handlers."""
    message = app.amqp.as_task_v2(task_id, context.START, ignore_result=not app.backend.persistent)
    message.headers.update(context.only_context(kombu_json.loads(headers)))
    publish(app, producer, message, app.tasks[context.START].engine_queue())
