"""What an adopted task sends while it runs. It is held until the task's outcome is recorded, and stored with that."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pgdurable_celery.adoption.planning import Batch
from pgdurable_celery.graph import configs, signatures
from pgdurable_celery.store.workers.tasks import AdoptedCall


@dataclass
class Outbox:
    #: The request that the task has been given.
    request: Mapping[str, Any]
    posting: configs.Posting
    #: Tries a write to the result backend until that takes it.
    persist: Callable[[Callable[[], Any]], Any]
    #: For the step that closes a chord, what its members have reported.
    parts_given: list[str] | None = None

    #: The messages that go on with the task's run: its retry, its replacement, the rest of its chain, additions to its chord.
    following: Batch = field(default_factory=list)
    #: False if a task that is not adopted may come after those.
    is_whole: bool = True
    #: What it has reported to its chord.
    parts: list[Any] = field(default_factory=list)
    #: Why the backend has failed the body of the chord that it closes.
    chord_error: BaseException | None = None
    #: The calls that Celery has made for it, such as its links and errbacks.
    calls: list[AdoptedCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        request = self.request
        #: Until its body has returned, a call is the task's own, and starts its run at once.
        self.has_returned = signatures.is_builtin(request["task"])
        self._depth = 0
        # Read now, since the tracer takes steps off the chain.
        own = {
            "task": request["task"],
            "args": request["args"],
            "kwargs": request["kwargs"],
            "options": {"chain": request.get("chain")},
        }
        self._ids = {str(request["id"]), *signatures.ids_in(own, with_links=False)}
        #: The tasks that its run has nodes for. They stay in it even if adoption has been turned off since.
        is_planned = self.posting.follows or self.parts_given is not None
        self.planned = {request["task"], *(signatures.names_in(own) if is_planned else ())}

    def is_continued_by(self, call: Mapping[str, Any]) -> bool:
        options = call["options"]
        is_addition = options.get("chord") and options.get("group_id") == self.request.get("group")
        return bool(is_addition) or not self._ids.isdisjoint(signatures.ids_in(call, with_links=False))

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """A task that calls itself directly comes here again, with the same request."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.has_returned |= not self._depth

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        outer = OUTBOX.set(self)
        try:
            yield
        finally:
            OUTBOX.reset(outer)


OUTBOX: contextvars.ContextVar[Outbox | None] = contextvars.ContextVar("pgdurable_outbox", default=None)
