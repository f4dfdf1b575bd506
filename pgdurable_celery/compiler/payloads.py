"""The task that applies the `type` of `steps.wait_for_signal` to a signal's data."""

from __future__ import annotations

from typing import Any

import celery

from pgdurable_celery.graph.schemas import Model


def validator_of(kind: Any) -> Any:
    """A worker has it because it imports the function that names the type."""
    model = Model(kind, "the signal's data")

    def validate(data: object) -> object:
        return model.validate(data)

    name = f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else repr(kind).replace(" ", "")
    return celery.shared_task(name=f"pgdurable_celery.validate.{name}")(validate)
