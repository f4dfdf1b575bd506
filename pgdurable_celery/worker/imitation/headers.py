"""The headers of a node's task: its own, its starter's context, and its ticket."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

from pgdurable_celery import context, tracing
from pgdurable_celery.context import NESTED
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.store.workers.work import Work
from pgdurable_celery.worker import unseen
from pgdurable_celery.worker.slot.refusals import BROKER_ERRORS
from pgdurable_celery.worker.tickets import HEADER, Ticket


class Headers:
    """There is one for each process, since a task may leave its context behind for the next publish handler."""

    def __init__(self, app: Any) -> None:
        self._app = app
        #: The headers that some run's context has had, and what the handlers gave before any such run came.
        self._tainted: set[str] = set()
        self._clean: dict[str, Any] | None = None

    @staticmethod
    @functools.lru_cache(8)
    def of(app: Any) -> Headers:
        return Headers(app)

    def given(self, work: Work, queue: str) -> dict[str, Any]:
        """What the app's handlers are shown."""
        return self._decided(work.call) | {HEADER: Ticket.for_work(work, queue).to_header()}

    def restore(self, headers: dict[str, Any], call: AnyCall) -> None:
        """Put back the headers of the run's starter, where the handlers have set them from this process."""
        decided, nested = self._decided(call), headers.get(NESTED)
        stale = self._tainted - decided.keys()
        for each in (headers, nested) if isinstance(nested, dict) else (headers,):
            for name in stale & each.keys():
                each.pop(name)
            each.update({name: header for name, header in (self._clean or {}).items() if name in stale})
        headers.update(decided)
        if isinstance(nested := nested or decided.get(NESTED), dict):
            # Celery shows these as `request.headers`, in place of all the others.
            shown = {name: decided[name] for name in decided.keys() - {NESTED, "stamps", "stamped_headers"}}
            headers[NESTED] = nested | decided.get(NESTED, {}) | shown | {HEADER: headers.get(HEADER)}

    def _decided(self, call: AnyCall) -> dict[str, Any]:
        starters = context.only_context(call.context.to_python()) if call.context else {}
        if starters and self._clean is None:
            clean, announced = context.capture(self._app)
            self._clean = clean.to_python() if clean else {}
            if announced:
                with contextlib.suppress(*BROKER_ERRORS), self._app.producer_or_acquire() as producer:
                    unseen.send_start(self._app, producer, announced["id"], announced["headers"])
        self._tainted |= starters.keys() - {NESTED}
        return {**tracing.headers(call.trace), **starters, **copy.deepcopy(call.options.get("headers", {}))}
