"""From the messages that Celery has sent together to a graph, with nodes for those that are expected to follow.

What is expected is only a guess, for people to see and for ids to be found by. A wrong one changes no result.
"""

from __future__ import annotations

import hashlib
import itertools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery.utils.functional import maybe_list

from pgdurable_celery.adoption.messages import Message
from pgdurable_celery.graph import configs, envelope, signatures
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.values import Input, Value
from pgdurable_celery.store.clients.queries import Start
from pgdurable_celery.store.workers.tasks import AdoptedCall, TaskRow

#: The engine's task that returns a part of a canvas which is too large for one graph.
UNFOLD = "pgdurable.unfold"
_MAX_NODES = 1000
#: How far a chain is looked into, and how deep.
_MAX_STEPS, _MAX_DEPTH = 200, 12
_MAX_LABEL = 200


@dataclass
class Planned:
    task: str
    task_id: str | None
    #: The signatures that are to follow it. As in a message, the next is the last.
    chain: list[Any]
    #: None if it is only expected.
    message: Message | None = None
    priority: int | None = None
    #: The ids of the groups and tasks that follow it, by which its run is found too.
    other_ids: Sequence[str] = ()


@dataclass
class Chord:
    header: Batch
    #: The step that sends its body.
    closing: Planned


#: What is sent at one time.
Batch = list[Planned | Chord]


def steps_of(batch: Batch) -> Iterator[Planned]:
    for each in batch:
        yield from [each] if isinstance(each, Planned) else [*steps_of(each.header), each.closing]


def outline(batch: Batch) -> str:
    """Two batches with the same outline need the same nodes."""

    def names(members: Batch) -> list[object]:
        return [each.task if isinstance(each, Planned) else names(each.header) for each in members]

    return hashlib.sha256(repr(names(batch)).encode()).hexdigest()[:12]


def rows_of(batch: Batch, first_key: int) -> list[TaskRow]:
    steps = enumerate(steps_of(batch), first_key)
    return [TaskRow(key, step.task_id, step.message.dump() if step.message else None) for key, step in steps]


def closing_of(body: Any, chain: list[Any], message: Message | None = None) -> Planned:
    return Planned(signatures.CLOSE_CHORD, None, [*(body["options"].get("chain") or chain), body], message)


def _expected(chain: list[Any]) -> Batch:
    """What Celery will send for the last signature of a chain. It is empty if that is hard to tell."""
    if not chain:
        return []
    *rest, first = chain
    kind, parts, options = first.get("subtask_type"), first["kwargs"], first["options"]
    if kind == "chain":
        return _expected([*rest, *reversed(list(parts["tasks"]))])
    if kind == "chord":
        header = parts["header"]
        members = _members(header["kwargs"]["tasks"] if isinstance(header, dict) else header)
        return [Chord(members, closing_of(parts["body"], rest))] if members else []
    if kind == "group":
        members = _members(parts["tasks"])
        return (
            [Chord(members, closing_of(rest[-1], rest[:-1]))]
            if rest and members[1:]
            else []
            if rest
            else members
        )
    task_id = options.get("task_id")
    return (
        []
        if kind == "chunks"
        else [Planned(first["task"], task_id and str(task_id), rest, priority=options.get("priority"))]
    )


def _members(given: Any) -> Batch:
    return [each for member in maybe_list(given) or () for each in _expected([member])]


def unfold(graph: str) -> Value:
    return Value(graph, is_graph=True)


class _Part(NamedTuple):
    node: Node
    size: int


@dataclass
class Planner:
    """Lays out one batch."""

    batch: Batch
    #: False if a task that is not adopted may follow.
    looks_ahead: bool
    #: Those of the node that returns the graph, if any does.
    around: configs.Posting | None = None
    rows: list[TaskRow] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first = next(step.message for step in steps_of(self.batch) if step.message)
        # A returned graph's keys must differ from all others in its run.
        self._base = secrets.randbelow(2**30 - 1) + 1 << 22 if self.around else 0

    def graph(self) -> str:
        around = self.around or configs.Posting(0)
        graph = envelope.write(
            self._together(self.batch, self._add(self.batch), around.chord, around.share, 0).node
        )
        known = {row.task_id for row in self.rows}
        others = dict.fromkeys(
            each for step in steps_of(self.batch) for each in step.other_ids if each not in known
        )
        if self.looks_ahead:
            self.rows += [TaskRow(-self._base - number, each) for number, each in enumerate(others, 1)]
        return graph

    def call(self, keep_for: float | None, **start: Any) -> AdoptedCall:
        first, graph = self._first, self.graph()
        names = [step.task for step in steps_of(self.batch) if step.task_id]
        is_single = len(self.rows) == 1 and not signatures.is_builtin(first.task)
        given = Value.from_python(
            {"task_id": first.id, **first.shown} | ({} if len(names) == 1 else {"tasks": len(names)})
        )
        label = (
            None if is_single else f"a canvas that begins with {', '.join(dict.fromkeys(names))}"[:_MAX_LABEL]
        )
        return AdoptedCall(
            graph,
            first.task,
            self.rows,
            (Start(Input.of(given, None), label, None, {"keep_for": keep_for}, **start),),
        )

    def _add(self, batch: Batch) -> Iterator[int]:
        """Give a batch its rows. Returns their keys."""
        first = self._base + len(self.rows)
        self.rows += rows_of(batch, first)
        return itertools.count(first)

    def _together(
        self, batch: Batch, keys: Iterator[int], chord: int | None, share: int, depth: int
    ) -> _Part:
        parts = [self._branch(each, keys, chord, share * len(batch), depth) for each in batch]
        return parts[0] if len(parts) == 1 else self._joined(parts)

    def _branch(
        self, sent: Planned | Chord, keys: Iterator[int], chord: int | None, share: int, depth: int
    ) -> _Part:
        if isinstance(sent, Planned):
            return self._chain(sent, next(keys), chord, share, depth)
        *own, key = itertools.islice(keys, len(list(steps_of([sent]))))
        members = iter(own)
        header = self._joined(
            [self._branch(each, members, key, share * len(sent.header), depth + 1) for each in sent.header]
        )
        failing = _task(sent.closing, configs.Posting(key, chord), signatures.FAIL_CHORD)
        watched = _Part(header.node.catch(failing, reraise=True), header.size + 2)
        return _in_sequence([watched, self._fitted(self._chain(sent.closing, key, chord, share, depth))])

    def _chain(self, step: Planned, key: int, chord: int | None, share: int, depth: int) -> _Part:
        parts: list[_Part] = []
        while True:
            looks_ahead = self.looks_ahead and len(parts) < _MAX_STEPS and depth < _MAX_DEPTH
            following = _expected(step.chain) if looks_ahead else []
            follows = (self._base + len(self.rows), outline(following)) if following else None
            parts.append(_Part(_task(step, configs.Posting(key, chord, follows, share)), 1))
            keys = self._add(following)
            match following:
                case []:
                    return _in_sequence(parts)
                case [Planned() as step]:
                    key = next(keys)
                case _:
                    return _in_sequence(
                        [*parts, self._fitted(self._together(following, keys, chord, share, depth + 1))]
                    )

    def _joined(self, parts: list[_Part]) -> _Part:
        if sum(part.size for part in parts) > _MAX_NODES and len(parts) > 1:
            step = max(_MAX_NODES // max(part.size for part in parts), 1)
            return self._joined(
                [self._folded(self._joined(parts[at : at + step])) for at in range(0, len(parts), step)]
            )
        return _Part(
            Node(kind="JOIN", config=configs.Join(), children=tuple(part.node for part in parts)),
            1 + sum(part.size for part in parts),
        )

    def _fitted(self, part: _Part) -> _Part:
        return self._folded(part) if part.size > 2 * _MAX_NODES else part

    def _folded(self, part: _Part) -> _Part:
        step = Planned(UNFOLD, None, [], self._first.beside(UNFOLD, envelope.write(part.node)))
        return _Part(_task(step, configs.Posting(next(self._add([step])))), 1)


def _task(step: Planned, posting: configs.Posting, name: str | None = None) -> Node:
    """A message that is not known yet, or is for later, has no queue. Any slot may take its node, and file it anew."""
    message = step.message
    queue = message.queue if message and not message.headers.get("eta") else None
    priority = message.properties.get("priority") if message else step.priority
    options = {name: given for name, given in (("queue", queue), ("priority", priority)) if given is not None}
    config = configs.Task(task=name or step.task, message=posting, attempts=1)
    return Node(kind="TASK", config=config, options=configs.Options(celery=options))


def _in_sequence(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    node = Node(
        kind="THEN", children=tuple(part.node for part in parts), options=configs.Options(sequel="chain")
    )
    return _Part(node, sum(part.size + 1 for part in parts))
