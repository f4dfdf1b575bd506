"""What an app has declared on its `Durable`, for its workers to act on and to publish."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pgdurable_celery.graph.definitions import Definition


@dataclass
class Declared:
    workflows: Mapping[str, Definition]
    #: As `df._publish` takes them.
    hooks: list[dict[str, Any]] = field(default_factory=list)

    def to_publish(self) -> dict[str, dict[str, Any]]:
        return {name: each.to_publish() for name, each in list(self.workflows.items())}

    @property
    def count(self) -> int:
        """Declarations are only ever added, so a higher count means that there is something new to publish."""
        return len(self.workflows) + len(self.hooks)
