"""A task's message, as it is stored in place of being published."""

from __future__ import annotations

import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Queue, serialization
from kombu.exceptions import ContentDisallowed
from kombu.utils import json as kombu_json

from pgdurable_celery import context
from pgdurable_celery.errors import BadValue, Refused
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.graph.sizes import MAX_INPUT

#: What `Producer.publish` takes beside a message's properties.
_HOW_TO_PUBLISH = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "retry", "retry_policy", "declare", "headers", "timeout",
     "confirm_timeout", "mandatory", "immediate", "expiration"}
)  # fmt: skip
#: Reading these runs no code that the message names.
_PLAIN_DATA = frozenset({"application/json", "application/x-msgpack", "application/x-yaml"})
#: On quorum queues, Celery writes a delay in front of the routing key, with a word for each bit.
_DELAYED, _DELAY_BITS = "celery_delayed_", 28
NO_WIRING: dict[str, Any] = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))


@dataclass(frozen=True)
class Message:
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    #: None if only the broker knows where the exchange sends it.
    queue: str | None
    content_type: str
    content_encoding: str
    body: str | bytes
    is_requeued: bool = False

    @classmethod
    def published(cls, app: Any, body: Any, options: dict[str, Any]) -> Message:
        """From what `Producer.publish` is given. Raises what that would if the arguments cannot be serialized."""
        headers, exchange, key = options["headers"], options["exchange"], options["routing_key"]
        exchange, declared = (
            getattr(exchange, "name", exchange) or "",
            next(iter(options["declare"] or ()), None),
        )
        if exchange.startswith(_DELAYED):
            key = key.split(".", _DELAY_BITS)[-1]
            declared = next((each for each in app.amqp.queues.values() if each.routing_key == key), declared)
            exchange = declared.exchange.name if declared else ""
        if exchange and (declared is None or declared.exchange.type == "fanout"):
            raise Refused(
                f"{headers['task']} is broadcast to every worker, and a run has each task done once: give it durable=False"
            )
        properties = {
            name: given
            for name, given in options.items()
            if name not in _HOW_TO_PUBLISH and given is not None
        }
        encoded = serialization.dumps(body, options["serializer"])
        if len(encoded[2]) > MAX_INPUT:
            raise BadValue(
                f"the arguments of {headers['task']} are over the limit of 64 MiB; store them, and pass an id"
            )
        return cls(dict(headers), properties, exchange, key, _queue_of(exchange, key, declared), *encoded)

    @classmethod
    def load(cls, text: str) -> Message:
        return cls(**kombu_json.loads(text))

    def dump(self) -> str:
        text: str = kombu_json.dumps(vars(self))
        return text

    @property
    def id(self) -> str:
        return str(self.headers["id"])

    @property
    def task(self) -> str:
        return str(self.headers["task"])

    @property
    def serializer(self) -> str:
        registry: Any = serialization.registry  # type: ignore[attr-defined]
        return str(registry.type_to_name[self.content_type])

    @property
    def shown(self) -> dict[str, str]:
        """Its arguments as Celery's logs show them, which its caller may have masked."""
        return {name: storable_text(str(self.headers.get(f"{name}repr"))) for name in ("args", "kwargs")}

    def time_of(self, header: str, app: Any) -> float | None:
        moment = maybe_iso8601(self.headers.get(header))
        return maybe_make_aware(moment, app.timezone).timestamp() if moment else None

    def beside(self, task: str, *args: object) -> Message:
        """A message for one of the engine's tasks, which goes the same way as this one, and has the same context."""
        headers = context.only_context(self.headers) | {
            name: self.headers.get(name) for name in ("lang", "root_id", "parent_id")
        }
        headers |= {
            "task": task,
            "id": str(uuid.uuid4()),
            "ignore_result": True,
            "argsrepr": "()",
            "kwargsrepr": "{}",
            "retries": 0,
        }
        headers |= dict.fromkeys(("shadow", "eta", "expires"))
        return replace(
            self, headers=headers, body=serialization.dumps((args, {}, NO_WIRING), self.serializer)[2]
        )

    def request(self, accepted: Collection[str], *, is_trusted: bool) -> dict[str, Any]:
        """What a worker makes of it for the tracer. Raises if the body cannot be read."""
        if not is_trusted and self.content_type not in _PLAIN_DATA:
            raise ContentDisallowed(
                f"only runs of the workers' own role may carry {self.content_type}, since reading that can run code"
            )
        args, kwargs, wiring = serialization.loads(
            self.body, self.content_type, self.content_encoding, accept=accepted
        )
        properties = self.properties
        delivery = {
            "exchange": self.exchange,
            "routing_key": self.routing_key,
            "priority": properties.get("priority"),
            "redelivered": False,
        }
        sent = {name: properties.get(name) for name in ("reply_to", "correlation_id")}
        given = {
            "args": args,
            "kwargs": kwargs,
            "is_eager": False,
            "properties": properties,
            "delivery_info": delivery,
        }
        return {**self.headers, **wiring, **sent, **given}


def _queue_of(exchange: str, key: str, declared: Queue | None) -> str | None:
    if not exchange:
        return key
    is_bound = (
        declared and declared.exchange and (declared.exchange.name, declared.routing_key) == (exchange, key)
    )
    return declared.name if declared and is_bound else None
