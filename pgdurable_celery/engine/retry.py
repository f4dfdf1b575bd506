"""Whether a failed attempt is followed by another, and when."""

from __future__ import annotations

from collections.abc import Collection

from msgspec import Struct

from pgdurable_celery.errors import NodeError, is_instance


class Retry(Struct, frozen=True, omit_defaults=True):
    """A node's policy, with the number of attempts settled."""

    attempts: int
    delay: float = 0.1
    max_delay: float = 30
    jitter: float = 0
    never: tuple[str, ...] = ()
    #: Set on the node, so it holds even for a task that retries itself.
    is_explicit: bool = False

    def wait_after(self, attempt: int, error: NodeError, chance: float) -> float | None:
        """Seconds until the next attempt, or None if there is none. `chance` is from 0 to 1."""
        if attempt >= self.attempts or error.is_fatal or matches(error, self.never):
            return None
        return min(self.delay * 2.0 ** (attempt - 1), self.max_delay) * (1 - self.jitter * chance)


def matches(error: NodeError, names: Collection[str]) -> bool:
    """Whether an error has one of these types, base types, SQLSTATEs or SQLSTATE classes. A type may have its module."""
    own = {error.type, *error.bases, "Exception"}
    if error.sqlstate:
        own |= {error.sqlstate, error.sqlstate[:2]}
    return not own.isdisjoint(names) or is_instance(
        error.all_classes, (name for name in names if ":" in name)
    )
