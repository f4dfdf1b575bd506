"""What a task can do to the canvas around it: stop its chain, add to its chord, or be replaced."""

from __future__ import annotations

import contextlib
import copy
import functools
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from celery.canvas import Signature, StampingVisitor  # type: ignore[attr-defined]

from pgdurable_celery import internals
from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.graph.configs import Membership
from pgdurable_celery.store.workers.work import Verdict
from pgdurable_celery.worker.runtime import TRANSIENT, write_status
from pgdurable_celery.worker.slot import messages
from pgdurable_celery.worker.slot.attempts import Attempt
from pgdurable_celery.worker.slot.verdicts import AtomicError, Final
from pgdurable_celery.worker.tickets import REPLACES, Ticket

#: The parts of a request that tell Celery's tracer what to send next.
_WIRING = ("chain", "callbacks", "errbacks", "chord", "group", "group_index")
#: What a task sees for each step that follows it. The run has the real ones.
_LATER = Signature("pgdurable.later")


class Wiring:
    """While its body runs, a canvas's task sees the request that Celery would have given it."""

    def __init__(self, attempt: Attempt, request: Any) -> None:
        # The request holds this object. In a cycle, its arguments would stay in memory until a full collection.
        self._attempt, self._find_request = attempt, weakref.ref(request)
        call = attempt.call if isinstance(attempt.call, TaskCall) else None
        self.membership = (call and call.canvas) or Membership()
        self._real = {name: getattr(request, name) for name in _WIRING}
        self._has_added = False
        self.is_atomic = bool(call and call.is_atomic)

    @property
    def _request(self) -> Any:
        return self._find_request()

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        member, request = self.membership, self._request
        if member.steps_after:
            request.chain = [_LATER] * member.steps_after
        if member.links:
            request.callbacks = [_LATER] * member.links
        if member.group is not None:
            call = self._attempt.call
            request.group = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{call.run} {call.item} {member.group}"))
            request.group_index, request.chord = (
                member.index,
                Signature(member.chord) if member.chord else None,
            )
        try:
            yield
        finally:
            vars(request).update(self._real)

    def real_request(self) -> Any:
        """The request with its real wiring, for making a retry's message from."""
        real = copy.copy(self._request)
        vars(real).update(self._real)
        return real

    def succeed(self, result: object) -> None:
        """Record the task's success. Call this inside `shown`."""
        member, request = self.membership, self._request
        counts = {"chain": member.steps_after, "callbacks": member.links}
        stops = tuple(name for name, count in counts.items() if self._is_called_off(name, count))
        if "chain" in stops and member.is_awaited:
            raise Final(
                "ChainStopped",
                "the task stopped its chain, so the body of the chord around it could never run",
            )
        if self._has_added:  # The tracer now counts its result, and the chord's body reports them all.
            self._hand_over()
            self._real = {name: getattr(request, name) for name in _WIRING}
            self._real.update(chain=None, callbacks=None)
        else:
            self._attempt.succeed(result, **{"stops": stops} if stops else {})

    def add_to_chord(self) -> None:
        """Make the task the first member of a real Celery chord, which the added tasks then join."""
        runtime, member = self._attempt.runtime, self.membership
        if not member.chord:
            raise ValueError("Current task is not member of any chord")
        if member.links or not runtime.has_chords:
            raise Final(
                "CanvasError", "add_to_chord needs Redis as the result backend, and a task without links"
            )
        if not self._has_added:
            body, errback = messages.links(runtime, self._attempt.work, is_spread=True)
            body["options"] |= {"task_id": str(uuid.uuid4()), "link_error": [errback]}
            chord = internals.open_chord(runtime.app, body)
            self._request.update(chord=chord["chord"], group=chord["group_id"], group_index=0)
            self._has_added = True

    def replace(self) -> None:
        """The replacement is no node's message, so it leaves the chord and reports by links."""
        self._hand_over()
        callback, errback = messages.links(self._attempt.runtime, self._attempt.work)
        self._real = dict.fromkeys(_WIRING)
        vars(self._request).update(self._real, callbacks=[callback], errbacks=[errback])

    def _is_called_off(self, name: str, count: int) -> bool:
        given = getattr(self._request, name)
        if given and given != ([_LATER] * count or self._real[name]):
            raise Final("CanvasError", f"the task changed request.{name}; in a run it can only be emptied")
        return bool(count) and not given

    def _hand_over(self) -> None:
        attempt = self._attempt
        if self.is_atomic:
            raise AtomicError("an atomic task cannot be replaced; return the graph that is to follow it")
        handed_over = Verdict("hand_over", delay=attempt.settings.opaque_deadline)
        # Wait out an outage, since the replacement must not report before the hand-over is recorded.
        while not attempt.verdict:
            with contextlib.suppress(*TRANSIENT):
                if not write_status(functools.partial(attempt.record, handed_over)):
                    raise GivenBack("the node is no longer this attempt's")
                attempt.verdict = handed_over


class _Stamper(StampingVisitor):  # type: ignore[misc]
    def __init__(self, headers: dict[str, Any]) -> None:
        self._headers = headers

    def on_signature(self, sig: Any, **_: object) -> dict[str, Any]:
        sig.set(headers=self._headers | (sig.options.get("headers") or {}))
        return {}


def replace(wiring: Wiring | None, task: Any, replace_with: Callable[[Any], Any], signature: Any) -> Any:
    request = task.request
    if ticket := Ticket.of(request) if wiring else Ticket.replaced_by(request):
        signature.stamp(_Stamper({REPLACES: ticket.to_header()}))
    if wiring:
        wiring.replace()
    return replace_with(signature)
