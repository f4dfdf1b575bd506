"""What an app has declared on its `Durable`, for its workers to act on and to publish."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pgdurable_celery.worker.schedules import Scheduled


@dataclass
class Declared:
    scheduled: Scheduled = field(default_factory=dict)
    #: As `df._publish` takes them.
    workflows: dict[str, dict[str, Any]] = field(default_factory=dict)
    hooks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def count(self) -> int:
        """Declarations are only ever added, so a higher count means that there is something new to publish."""
        return len(self.workflows) + len(self.hooks)
