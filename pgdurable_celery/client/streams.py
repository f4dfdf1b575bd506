"""Reading a run's streams, and waiting for an answer."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from pgdurable_celery.errors import AskFailed, BadValue, NodeError, WaitTimeout
from pgdurable_celery.graph import streams as names
from pgdurable_celery.graph.plan import node_id
from pgdurable_celery.store.clients import queries, streams
from pgdurable_celery.store.clients.streams import Page, Reason, StoredEvent, Wanted
from pgdurable_celery.store.database.gateway import OWN

if TYPE_CHECKING:
    from pgdurable_celery.client.runs import BaseRun


class StreamEvent(Struct, frozen=True):
    #: It counts from 1 in each stream, with no gaps.
    offset: int
    data: Any
    #: The same for all the events of one attempt.
    attempt: int
    #: If it is set, this event has no data, and says why its attempt was given up.
    superseded: Reason | None
    node_id: str
    item: tuple[int, ...]
    emitted_at: datetime

    @classmethod
    def of(cls, stored: StoredEvent) -> StreamEvent:
        about = (stored.attempt, stored.superseded, node_id(stored.node), stored.item, stored.emitted_at)
        return cls(stored.offset, stored.value.to_python(), *about)


class Cursor:
    def __init__(
        self, run: BaseRun, name: str, after: int | str | None, *, follows: bool, timeout: float | None
    ) -> None:
        if not (offset := str(after or 0).strip()).isdecimal() or len(offset) > 18:
            raise BadValue(f"after= is the offset of the last event that you have, not {after!r:.60}")
        self._run, self._name, self._after = run, names.checked_name(name), int(offset)
        self._follows, self._timeout = follows, timeout
        self._has_read = self._is_done = False

    async def read(self) -> list[StreamEvent] | None:
        """The next events, or None at the end."""
        if self._is_done:
            return None
        run, wanted = self._run, Wanted(self._run.id, self._name, self._after)
        if self._follows:
            page = await _next_page(
                run, wanted, self._timeout, "has emitted nothing", is_patient=self._has_read
            )
        else:
            page = run._found((await run._ask(streams.read([wanted])))[0])
        self._check(page)
        self._after, self._has_read = page.events[-1].offset if page.events else page.last, True
        self._is_done = self._after == page.last and (page.has_ended or not self._follows)
        return [StreamEvent.of(each) for each in page.events]

    def _check(self, page: Page) -> None:
        deleted = page.events[0].offset - 1 if page.events else page.last
        if self._after > page.last:
            raise BadValue(
                f"the stream {self._name!r} of run {self._run.id} has no offset {self._after}: it ends at {page.last}"
            )
        if deleted > self._after > 0:
            raise BadValue(
                f"the events up to offset {deleted} are past the retention: read on with after={deleted}"
            )


async def answer_to(run: BaseRun, ask: str, timeout: float | None) -> Any:
    page = await _next_page(
        run, Wanted(run.id, names.of_answer(ask)), timeout, "has not answered", is_patient=True
    )
    if page.events and not (last := page.events[-1]).superseded:
        return run._to_python(last.value)
    if page.events:
        raise AskFailed(run.id, msgspec.convert(last.value.data, NodeError))
    end = await run._read(queries.end(run.id), OWN)
    cancel = None if end.cancel_reason is None else NodeError("Cancelled", end.cancel_reason)
    raise AskFailed(run.id, end.error or cancel or NodeError("Unanswered", "the run has ended"))


async def _next_page(
    run: BaseRun, wanted: Wanted, timeout: float | None, silence: str, *, is_patient: bool
) -> Page:
    future = run._gateway.watcher.next_page(wanted, is_patient=is_patient)
    try:
        return run._found(await run._result_of(future, timeout))
    except TimeoutError:
        # A short timeout may pass before the watcher's first look, and must not hide what is there.
        page = run._found((await run._ask(streams.read([wanted]), OWN))[0])
        if page.events or page.has_ended:
            return page
        raise WaitTimeout(
            f"run {run.id} {silence} in {timeout:g} s: `pgdurable show {run.id}` says what it waits for"
        ) from None
    finally:
        future.cancel()
