"""What a task can know of the node that it is running as, and do there."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph import codec, models, streams
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients.operations import TaskProgress
from pgdurable_celery.worker.slot.channel import Channel


class _Connected:
    """The channel is in a slot, so that a step stays plain data for `vars` and pickle."""

    __slots__ = ("_channel",)

    def connected_to(self, channel: Channel) -> Self:
        object.__setattr__(self, "_channel", channel)
        return self

    @property
    def channel(self) -> Channel | None:
        return getattr(self, "_channel", None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class Step(_Connected):
    run_id: str
    node_id: str
    #: One index for each map that the node is in.
    item: tuple[int, ...]
    attempt: int
    #: The same across attempts and resumes, and different for each run, iteration and item.
    idempotency_key: str

    def now(self) -> datetime:
        """The time, in UTC. In a test it moves with the fixture's `skip`."""
        return datetime.fromtimestamp(self.channel.now() if self.channel else time.time(), UTC)

    def progress(
        self, done: float | None = None, total: float | None = None, note: str | None = None
    ) -> None:
        """Say how far the task has come. It may be called for every row: the latest is written a few times a second."""
        if channel := self.channel:
            channel.report(TaskProgress(_number(done), _number(total), None if note is None else str(note)))

    def emit(self, data: object, *, name: str = streams.DEFAULT) -> None:
        """Add an event to one of the run's streams. It may be called for every token, since events are written in batches."""
        if not (channel := self.channel):
            raise DurableError("only the body of a node's own task can emit, and not a hook or a replacement")
        value = Value.from_python(
            data if type(data) is str else models.with_standins(data), "an event", limit=streams.MAX_EVENT
        )
        streams.check_size(len(event := codec.dumps(value).encode()))
        channel.emit(streams.checked_name(name), event)

    @property
    def is_cancelled(self) -> bool:
        """Whether its result would be dropped: after a cancel, a timeout or a lost race. It is read from memory."""
        return bool(self.channel and self.channel.is_cancelled())


def _number(given: float | None) -> float | None:
    return given if given is None or isinstance(given, int) else float(given)
