"""Taking the messages of adopted tasks where Celery would publish them.

Celery has no hook for that, so a few of its methods are wrapped. For any other task or app they do as before.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import celery
from celery.app.control import Control
from celery.backends.redis import RedisBackend
from celery.utils.functional import maybe_list
from kombu.exceptions import OperationalError

from pgdurable_celery import internals
from pgdurable_celery.adoption import chords, planning
from pgdurable_celery.adoption.calls import Adoption
from pgdurable_celery.adoption.messages import Message
from pgdurable_celery.adoption.outbox import OUTBOX
from pgdurable_celery.adoption.planning import Batch, Chord, Planned
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph import signatures

logger = logging.getLogger(__name__)


def install(app: Any, adoption: Adoption) -> None:
    app._pgdurable_adoption = adoption
    _wrap_celery()


@functools.cache
def _wrap_celery() -> None:
    internals.wrap_method(celery.Celery, "send_task", _send_task)
    internals.wrap_method(celery.group, "apply_async", _send_group)
    internals.wrap_method(celery.chord, "run", _send_chord)
    internals.wrap_method(Control, "revoke", _revoke)


@dataclass
class _OpenChord:
    """What Celery would have told the result backend of a chord."""

    group_id: str | None = None
    results: list[Any] = field(default_factory=list)
    body: Any = None
    size: int = 0
    how: dict[str, Any] = field(default_factory=dict)


class _Call:
    """One call of the app's, or of the tracer's, with all the messages that it sends."""

    def __init__(self, app: Any, adoption: Adoption, call: dict[str, Any]) -> None:
        self.app, self._adoption, self._outbox = app, adoption, OUTBOX.get()
        self.batch: Batch = []
        self.chords: list[_OpenChord] = []
        self._continued = self._outbox if self._outbox and self._outbox.is_continued_by(call) else None
        #: All its tasks are adopted. Otherwise only some messages are taken, and the result backend counts its chords.
        self.is_whole = bool(self._continued)
        for name in signatures.names_in(call):
            self.is_whole = self._takes(name)
            if not self.is_whole:  # Read no further, since a group's generator may be meant to be lazy.
                break
        if self.is_whole:
            watch(app.backend)

    def takes(self, name: str) -> bool:
        return self.is_whole if signatures.is_builtin(name) else self._takes(name)

    def _takes(self, name: str) -> bool:
        outbox = self._continued
        if self._adoption.takes(name) or (outbox and name in outbox.planned):
            return True
        if outbox and outbox.posting.chord is not None:  # It could not report to its chord from the broker.
            if name not in self.app.tasks:
                raise Refused(
                    f"{name} cannot join a chord of adopted tasks, since this app does not have it; adopt it by its name"
                )
            return True
        return False

    def finish(self, result: Any = None) -> None:
        batch, self.batch = self.batch, []
        if not batch:
            return
        if group_id := getattr(result, "id", None):
            first = next(planning.steps_of(batch))
            first.other_ids = [*first.other_ids, str(group_id)]
        if self._continued:
            self._continued.following += batch
            self._continued.is_whole &= self.is_whole
        elif self._outbox and self._outbox.has_returned:
            self._outbox.calls.append(self._adoption.call_of(batch, is_whole=self.is_whole))
        else:
            self._adoption.start(batch, is_whole=self.is_whole)


_CALL: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("pgdurable_call", default=None)
#: True while Celery prepares a message that is to be taken.
_IS_TAKEN = contextvars.ContextVar("pgdurable_is_taken", default=False)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    outer = variable.set(value)
    try:
        yield
    finally:
        variable.reset(outer)


def _current(app: Any) -> _Call | None:
    call = _CALL.get()
    return call if call and call.app is app else None


def _as_one_call(
    app: Any, parts: object, options: dict[str, Any], send: Callable[[_Call | None], Any]
) -> Any:
    """Send a group or a chord, or a part of one."""
    app = internals.itself(app)  # Signatures that name no app give their canvas `current_app`.
    if (call := _current(app)) or not (adoption := Adoption.of(app)):
        return send(call)
    call = _Call(
        app,
        adoption,
        {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": parts}, "options": options},
    )
    with _setting(_CALL, call):
        result = send(call)
    call.finish(result)
    return result


def _send_group(apply_async: Any, group: Any, /, *args: Any, **options: Any) -> Any:
    return _as_one_call(group.app, group, options, lambda _: apply_async(group, *args, **options))


def _send_chord(run: Any, chord: Any, /, header: Any, body: Any, *args: Any, **options: Any) -> Any:
    def send(call: _Call | None) -> Any:
        if not (call and call.is_whole):
            return run(chord, header, body, *args, **options)
        outer, call.batch = call.batch, []
        call.chords.append(opened := _OpenChord())
        try:
            return run(chord, header, body, *args, **options)
        finally:
            call.chords.pop()
            call.batch = outer + _closed(opened, call.batch)

    app = options.get("app") or internals.app_of_chord(chord, body)
    return _as_one_call(app, [header, body], chord.options | options, send)


def _closed(chord: _OpenChord, header: Batch) -> Batch:
    """With no members, Celery sends the body itself."""
    first = next((step.message for step in planning.steps_of(header)), None)
    if not (first and chord.group_id):
        return header
    message = first.beside(signatures.CLOSE_CHORD, chord.results, chord.body, chord.size, chord.how)
    closing = planning.closing_of(chord.body, [], message)
    closing.other_ids = [chord.group_id, *signatures.ids_in(chord.body, with_links=False)]
    return [Chord(header, closing)]


def _send_task(
    send_task: Any, app: Any, /, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    adoption, call = Adoption.of(app), _current(app)
    options |= zip(("countdown", "eta", "task_id", "producer", "connection"), more, strict=False)
    is_single = call is None
    if adoption and is_single and (adoption.takes(name) or signatures.is_builtin(name) or OUTBOX.get()):
        call = _Call(app, adoption, {"task": name, "args": args, "kwargs": kwargs, "options": options})
    is_taken = bool(call and call.takes(name) and not _is_a_nodes(options))
    # A publish handler's own calls are no part of this one.
    with _setting(_CALL, None), _setting(_IS_TAKEN, is_taken):
        if not (call and is_taken):
            return send_task(app, name, args, kwargs, **options)
        if app.conf.task_protocol != 2:
            raise Refused(
                f"{name} cannot be adopted with task_protocol {app.conf.task_protocol}: use protocol 2, Celery's default"
            )
        watch(app.backend)
        options.pop("connection", None)
        with app.producer_or_acquire(
            options.pop("producer", None) or options.pop("publisher", None)
        ) as producer:
            return send_task(
                app,
                name,
                args,
                kwargs,
                producer=_KeepingProducer(producer, call, is_single=is_single),
                **options,
            )


def _is_a_nodes(options: dict[str, Any]) -> bool:
    """A node's message already has a run behind it."""
    ticket = (options.get("headers") or {}).get("pgdurable")
    return isinstance(ticket, dict) and str(options.get("task_id")) == (
        ticket.get("task_id") or ticket.get("id")
    )


class _KeepingProducer:
    """It keeps a task's message, and passes all else on."""

    def __init__(self, producer: Any, call: _Call, *, is_single: bool) -> None:
        self._producer, self._call, self._is_single = producer, call, is_single

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> None:
        if "task" not in (options.get("headers") or ()):
            try:
                self._producer.publish(body, **options)
            except OperationalError as error:  # The call has been taken, so it must not seem to have failed.
                logger.warning("A task-sent event could not be sent: %s", error)
            return
        message, wiring = Message.published(self._call.app, body, options), body[2]
        is_closing = message.task in {signatures.CLOSE_CHORD, signatures.FAIL_CHORD}  # It is retrying.
        chain = list(wiring["chain"] or ())
        ids = list(signatures.ids_in(chain, with_links=False))
        self._call.batch.append(
            Planned(message.task, None if is_closing else message.id, chain, message, other_ids=ids)
        )
        if self._is_single:  # Before `after_task_publish`.
            self._call.finish()


def _revoke(revoke: Any, control: Any, /, task_id: Any, *args: Any, **options: Any) -> Any:
    # Celery revokes the members of a failed chord's body. They were never sent, and a resume may want them.
    if (outbox := OUTBOX.get()) and outbox.parts_given is not None:
        return None
    if (adoption := Adoption.of(control.app)) and adoption.takes_any():
        adoption.revoke([str(each) for each in maybe_list(task_id) or ()])
    return revoke(control, task_id, *args, **options)


# The result backend


def watch(backend: Any) -> None:
    """Celery makes a backend for each thread, so each is wrapped as it is met."""
    if "on_task_call" not in vars(backend):
        for around in (
            _on_task_call,
            _apply_chord,
            _set_chord_size,
            _add_to_chord,
            _on_chord_part_return,
            _chord_error_from_stack,
            _store_result,
        ):
            name = around.__name__.removeprefix("_")
            setattr(backend, name, functools.partial(around, backend, getattr(backend, name)))


def _on_task_call(backend: Any, call: Any, *args: Any) -> Any:
    """Redis would subscribe to the result now, so no call could be made while it is away. `get` subscribes too."""
    return None if _IS_TAKEN.get() and isinstance(backend, RedisBackend) else call(*args)


def _apply_chord(backend: Any, apply: Any, header: Any, body: Any, **options: Any) -> Any:
    if not ((call := _CALL.get()) and call.chords):
        return apply(header, body, **options)
    backend.ensure_chords_allowed()
    chord, (group_id, results) = call.chords[-1], header
    chord.group_id, chord.body, chord.results = group_id, body, [each.as_tuple() for each in results]
    chord.how = {name: options.get(name) for name in ("interval", "max_retries")} | {
        "is_lazy": internals.is_lazy(results)
    }
    return None


def _set_chord_size(_: Any, set_size: Any, group_id: str, size: int) -> None:
    call = _CALL.get()
    if chord := next((each for each in (call.chords if call else ()) if each.group_id == group_id), None):
        chord.size = size
    else:
        set_size(group_id, size)


def _is_awaited() -> bool:
    outbox = OUTBOX.get()
    return outbox is not None and outbox.posting.chord is not None


def _add_to_chord(backend: Any, add: Any, *args: Any) -> Any:
    """Other backends refuse."""
    return None if _is_awaited() and isinstance(backend, RedisBackend) else add(*args)


def _on_chord_part_return(
    backend: Any, report: Any, request: Any, state: str, result: object, **options: Any
) -> Any:
    if not ((outbox := OUTBOX.get()) and _is_awaited()):
        return report(request, state, result, **options)
    if request.id and request.group:
        outbox.parts.append(chords.part_of(backend, request, state, result))
    return None


def _chord_error_from_stack(_: Any, fail: Any, callback: Any, exc: BaseException | None = None) -> Any:
    if outbox := OUTBOX.get():
        outbox.chord_error = exc
    return fail(callback, exc)


def _store_result(_: Any, store: Any, /, *args: Any, **options: Any) -> Any:
    write = functools.partial(store, *args, **options)
    return outbox.persist(write) if (outbox := OUTBOX.get()) else write()
