"""Having Celery send a canvas to nowhere, to learn what it would send, and when.

Celery's rules for nested canvases are many, and change between versions. Here its own code applies them.
"""

from __future__ import annotations

import contextlib
import functools
import types
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from celery.canvas import Signature, group, maybe_signature
from celery.exceptions import ChordError
from celery.result import AsyncResult, GroupResult
from celery.utils.functional import maybe_list

from pgdurable_celery import internals
from pgdurable_celery.graph import signatures

#: Stands for the result that a task is passed.
RESULT = object()
#: Task ids, nested as their results are.
Tree = str | list["Tree"] | None

_SETTINGS = ("task_allow_error_cb_on_chord_header", "task_inherit_parent_priority")
#: What freezing a canvas leaves on it, apart from its ids.
_FROZEN = frozenset({"group_id", "group_index", "chord", "root_id", "parent_id", "reply_to"})


@dataclass
class Message:
    id: str
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    links: list[Any]
    errbacks: list[Any]
    #: The next step is the last.
    chain: list[Any]
    chord: Any
    group: str | None
    index: int | None
    #: The chords that were set up as it was sent: by their groups' ids, how many results each waits for.
    opened: dict[str, int]


@dataclass
class Notice:
    """A chord's header has failed, and these errbacks of its body are called."""

    body: str
    errbacks: list[Any]
    is_chord_error: bool


class Rehearsal:
    """A stand-in for the Celery app that records what a canvas sends. It reaches no real task, broker or backend."""

    def __init__(self, canvas: Signature[Any]) -> None:
        settings = {name: canvas.app.conf[name] for name in _SETTINGS}
        self.conf = types.SimpleNamespace(task_always_eager=False, task_protocol=2, **settings)
        self.backend = _Backend(self)
        self.AsyncResult: Any = functools.partial(AsyncResult, app=cast(Any, self))
        self.GroupResult = functools.partial(GroupResult, app=self)
        self.control = types.SimpleNamespace(revoke=_nothing)
        self.thread_oid = self.current_worker_task = None
        self.tasks = self._tasks = {name: _Task(self, name) for name in ("celery.map", "celery.starmap")}
        self._sent: list[Message] = []
        self._given_ids: set[str] = set()

    def producer_or_acquire(self, *_: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        result = self.AsyncResult(options.pop("task_id", None) or str(uuid.uuid4()))
        links, errbacks, chain = (
            maybe_list(options.pop(key, None)) or [] for key in ("link", "link_error", "chain")
        )
        chord, group_id, index = (options.pop(key, None) for key in ("chord", "group_id", "group_index"))
        options |= {"task_id": result.id} if str(result.id) in self._given_ids else {}
        call = (result.id, name, tuple(args or ()), kwargs or {}, options)
        self._sent.append(Message(*call, links, errbacks, chain, chord, group_id, index, self.backend.sizes))
        return result

    def start(self, canvas: Any) -> tuple[list[Message], Tree]:
        """Send a canvas. Returns its first messages, and the ids of the tasks whose results make up its result."""
        # A group's generator runs the app's own code, so it must be read while the real app is the current one.
        plain = _plain(canvas, _FROZEN)
        self._given_ids = set(signatures.ids_in(plain))
        with self._sending() as sent:
            copy = self._received(plain)
            copy.update(args=canvas["args"], immutable=canvas["immutable"])
            return sent, _tree(copy.apply_async((RESULT,)))

    def next_in_chain(self, message: Message) -> list[Message]:
        with self._sending() as sent:
            self._received(message.chain[-1]).apply_async(
                (RESULT,), chain=message.chain[:-1], priority=self._priority_after(message)
            )
            return sent

    def links_of(self, message: Message) -> list[Message]:
        with self._sending() as sent:
            links, priority = list(map(self._received, message.links)), self._priority_after(message)
            if links[1:]:
                others = [each for each in links if not isinstance(each, group)]
                links = [each for each in links if isinstance(each, group)] + [
                    group(others, app=cast(Any, self))
                ]
            for link in links:
                link.apply_async((RESULT,), priority=priority)
            return sent

    def call(self, signature: Any) -> list[Message]:
        """An errback, or a chord's body."""
        with self._sending() as sent:
            self._received(signature).apply_async((RESULT,))
            return sent

    def fail_header(self, body: Any, *, is_nested: bool) -> tuple[list[Notice], bool]:
        """Whom Celery tells when a chord's header fails, and whether a chord around this one hears of it."""
        backend = self.backend
        backend.notices, backend.has_told_chord = [], False
        with self._sending():
            error = ChordError()
            error.__cause__ = None if is_nested else Exception()
            backend.chord_error_from_stack(self._received(body), error)
        return backend.notices, backend.has_told_chord

    def _priority_after(self, message: Message) -> int | None:
        return message.options.get("priority") if self.conf.task_inherit_parent_priority else None

    def _received(self, signature: Any) -> Any:
        return maybe_signature(_plain(signature, frozenset()), app=cast(Any, self))

    @contextlib.contextmanager
    def _sending(self) -> Iterator[list[Message]]:
        self._sent, self.backend.sizes = [], {}
        with internals.as_current_app(self), warnings.catch_warnings(action="ignore"):
            yield self._sent


def _nothing(*_: object, **__: object) -> None:
    pass


class _Task:
    def __init__(self, rehearsal: Rehearsal, name: str) -> None:
        self.apply_async = functools.partial(rehearsal.send_task, name)
        self.AsyncResult, self.backend = rehearsal.AsyncResult, rehearsal.backend


class _Backend(internals.WatchedBackend):
    """It counts chords as the Redis backend does."""

    is_async = False
    add_pending_result = remove_pending_result = ensure_chords_allowed = _nothing
    store_result = fail_from_current_stack = mark_as_failure = get_state = _nothing

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.app = rehearsal
        self.sizes: dict[str, int] = {}
        #: By their groups' ids, how the results of the chords' headers are nested.
        self.headers: dict[str, list[Tree]] = {}
        self.notices: list[Notice] = []
        self.has_told_chord = False

    def set_chord_size(self, group_id: str, size: int) -> None:
        self.sizes[group_id] = size

    def apply_chord(self, header: Any, *_: object, **__: object) -> None:
        self.headers[header[0]] = [_tree(each) for each in header[1]]

    def on_chord_part_return(self, *_: object) -> None:
        self.has_told_chord = True

    def errbacks_called(self, request: Any, error: Exception) -> None:
        self.notices.append(Notice(request.task, maybe_list(request.errbacks), isinstance(error, ChordError)))


def _tree(result: Any) -> Tree:
    if isinstance(result, GroupResult):
        return [_tree(each) for each in result.results or ()]
    task_id: str | None = result and result.id
    return task_id


def _plain(signature: Any, drops: frozenset[str]) -> Any:
    """A copy as a worker would read it from a message, tied to no app and no task. Its arguments are shared."""
    if not isinstance(signature, dict):
        return None if signature is None else [_plain(each, drops) for each in signature]
    options = {name: option for name, option in signature["options"].items() if name not in drops}
    options |= {
        name: _plain(options[name], drops) for name in ("link", "link_error", "chord") if name in options
    }
    kwargs = dict(signature["kwargs"])
    if signature.get("subtask_type") or signature["task"].startswith("celery."):
        parts = ("tasks", "header", "body", "task")
        kwargs |= {
            name: _plain(kwargs[name], drops) for name in parts if not isinstance(kwargs.get(name, ""), str)
        }
    return {**signature, "options": options, "kwargs": kwargs}
