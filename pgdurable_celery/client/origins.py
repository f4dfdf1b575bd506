"""For whom a call is made: a tenant, and the step whose task is making it."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from pgdurable_celery.engine.calls import is_adopted
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec, models
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients.queries import CallingStep, Origin
from pgdurable_celery.store.database.gateway import Gateway
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT


def origin_of(gateway: Gateway) -> Origin:
    """Call this in the caller's own thread, where its tenant function finds its request."""
    tenant = None
    if gateway.tenant:
        given = gateway.tenant()
        tenant = "" if given is None else str(Value.from_python(str(given), "the tenant").data)
    if not (attempt := CURRENT_ATTEMPT.get()):
        return Origin(tenant)
    return Origin(tenant, CallingStep(attempt.call.run, int(attempt.call.node, 16), attempt.call.item))


def origin_of_call(gateway: Gateway) -> dict[str, Any]:
    """For an adopted call. From a workflow's step it starts a child, which is paused and erased with that run.

    From an adopted task it does not, or one that calls itself again would make a family that retention could never delete.
    """
    origin, attempt = origin_of(gateway), CURRENT_ATTEMPT.get()
    return {"caller": origin, "step": None if attempt and is_adopted(attempt.call) else origin.step}


def step_key(started: str, given: object, accepted: Value) -> str | None:
    """In a task, the key that makes a later attempt's start find this one's run.

    It follows what is started, and not the order of the starts, since another attempt may go through its rows in another order.
    """
    if not (attempt := CURRENT_ATTEMPT.get()):
        return None
    # Leave out the defaults, which a factory makes anew for each attempt.
    chosen = (
        {name: getattr(given, name) for name in given.model_fields_set}
        if isinstance(given, BaseModel)
        else given
    )
    try:
        data = Value.from_python(models.plain(chosen)).data
    except BadValue:
        data = accepted.data
    digest = codec.digest([started, data])
    attempt.starts[digest] += 1
    return f"step:{attempt.call.idempotency_key}:{digest}:{attempt.starts[digest]}"
