"""From a Celery canvas to the graph that makes the same calls and gives the same result."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from celery.canvas import Signature
from celery.utils.functional import chunks

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.builders import join, map_, seq, sleep, value
from pgdurable_celery.graph.configs import Membership
from pgdurable_celery.graph.nodes import Node, signature_node
from pgdurable_celery.graph.plan import CANVAS_NAME
from pgdurable_celery.graph.refs import ref
from pgdurable_celery.graph.rehearsal import RESULT, Message, Rehearsal, Tree
from pgdurable_celery.graph.templates import Template


def from_canvas(signature: Signature[Any]) -> Node:
    """Turn any nesting of chain, group and chord into a graph.

    As in Celery, each task gets one attempt, unless `.retry()` is put on the graph.
    """
    if not isinstance(signature, Signature):
        raise GraphError(f"from_canvas() takes a signature, chain, group or chord, not {signature!r:.80}")
    try:
        return _Converter(Rehearsal(signature)).convert(signature)
    except GraphError:
        raise
    except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
        raise GraphError(f"Celery could not run this canvas: {type(error).__name__}: {error}") from error


@dataclass
class _Branch:
    """Some messages, and all that follows from them."""

    node: Node
    #: Its last messages, and where the node's result has theirs.
    ends: list[Message]
    gives: Tree


class _Converter:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._names = (f"{CANVAS_NAME}{number}" for number in itertools.count(1))
        self._groups: dict[str, int] = {}

    def convert(self, canvas: Signature[Any]) -> Node:
        sent, wanted = self._rehearsal.start(canvas)
        branch = _together(self._branches(sent))
        if stuck := next((end.chord for end in branch.ends if end.chord), None):
            raise GraphError(f"Celery would never run {stuck['task']}, the body of a chord in this canvas")
        return self._giving(branch, wanted)

    def _branches(self, sent: list[Message], errback: Membership | None = None) -> list[_Branch]:
        """For messages that are sent together. Those that make up a chord's header become one branch."""
        branches = [self._chain(message, errback) for message in sent]
        while sent and (header := _whole_header(branches, sent[0].opened)):
            chord, members = self._chord(header), set(map(id, header))
            branches = [chord if each is header[0] else each for each in branches]
            branches = [each for each in branches if id(each) not in members]
        return branches

    def _chain(self, first: Message, errback: Membership | None) -> _Branch:
        steps, after = [first], []
        while steps[-1].chain and len(after := self._rehearsal.next_in_chain(steps[-1])) == 1:
            if after[0].opened:
                break
            steps.append(after.pop())
        rest = _together(self._branches(after)) if steps[-1].chain else None
        ends, gives = (rest.ends, rest.gives) if rest else (steps[-1:], steps[-1].id)
        is_awaited = any(end.chord for end in ends)
        nodes = [
            self._step(step, errback if step is first else None, is_awaited=is_awaited) for step in steps
        ]
        if rest and is_awaited and isinstance(gives, list):
            nodes = [_on_chord_error(_sequence("chain", *nodes), [], tells=False)]
        return _Branch(_sequence("chain", *nodes, *[rest.node] if rest else []), ends, gives)

    def _chord(self, header: list[_Branch]) -> _Branch:
        joined = _joined(header)
        last = joined.ends[-1]
        body, wanted = last.chord, self._rehearsal.backend.headers.get(last.group or "", [])
        is_nested = any(isinstance(each, list) for each in wanted)
        if not is_nested:
            # Celery leaves the order of equal indexes to chance, and then it is the written one.
            is_ordered = len({end.index for end in joined.ends} - {None}) == len(joined.ends)
            wanted = [end.id for end in sorted(joined.ends, key=lambda end: (is_ordered and end.index) or 0)]
        node = self._giving(joined, wanted)
        notices, tells = self._rehearsal.fail_header(body, is_nested=is_nested)
        errbacks = [
            self._errback(each, told.body, gets_chord_error=told.is_chord_error, has_nested_header=is_nested)
            for told in notices
            for each in told.errbacks
        ]
        rest = _together(self._branches(self._rehearsal.call(body)))
        tells = (tells and not isinstance(rest.gives, list)) or not any(end.chord for end in rest.ends)
        if errbacks or not tells:
            node = _on_chord_error(node, errbacks, tells=tells)
        return replace(rest, node=_sequence("chain", node, rest.node))

    def _step(self, message: Message, errback: Membership | None, *, is_awaited: bool) -> Node:
        group = self._groups.setdefault(message.group, len(self._groups)) if message.group else None
        membership = replace(
            errback or Membership(),
            steps_after=len(message.chain),
            links=len(message.links),
            group=group,
            index=message.index,
            chord=message.chord and message.chord["task"],
            is_awaited=is_awaited,
        )
        node = _task(message, canvas=membership, is_errback=errback is not None)
        if message.errbacks:
            node = node.catch(join(*map(self._errback, message.errbacks)), reraise=True)
        if not message.links:
            return node
        # Callbacks get the result and leave it as it is, even if they fail.
        name, links = next(self._names), self._branches(self._rehearsal.links_of(message))
        called = join(*(link.node for link in links)).catch(value(None))
        return _sequence("callbacks", node.named(name), seq(called, value(ref(name))))

    def _errback(self, signature: Any, body: str | None = None, **told: Any) -> Node:
        if signature.get("subtask_type") == "chain":
            raise GraphError("Celery cannot call a chain as an errback; use .catch() on the graph")
        membership = Membership(body=body, gets_id=bool(signature.get("subtask_type")), **told)
        return _together(self._branches(self._rehearsal.call(signature), membership)).node

    def _giving(self, branch: _Branch, wanted: Tree) -> Node:
        """The branch's node, with its results arranged as Celery's would be."""
        if wanted == branch.gives:
            return branch.node
        if wanted == [branch.gives]:
            return join(branch.node)
        name = next(self._names)
        paths = dict(_paths(branch.gives, name))

        def arranged(tree: Tree) -> object:
            if isinstance(tree, list):
                return list(map(arranged, tree))
            if tree and tree not in paths:
                raise GraphError(
                    "Celery would never give a result for this canvas, since it never sends a last task"
                )
            return tree and ref(paths[tree])

        return seq(branch.node.named(name), value(arranged(wanted)))


def _whole_header(branches: list[_Branch], sizes: dict[str, int]) -> list[_Branch] | None:
    headers: dict[str, list[_Branch]] = defaultdict(list)
    for branch in branches:
        if branch.ends and branch.ends[0].chord:
            headers[branch.ends[0].group or ""].append(branch)
    whole = (
        header
        for group, header in headers.items()
        if sum(len(each.ends) for each in header) == sizes.get(group)
    )
    return next(whole, None)


def _on_chord_error(node: Node, errbacks: list[Node], *, tells: bool) -> Node:
    """Celery's chord hears of a failure in its header only from a chain that ends in one task."""
    config = configs.Catch(reraise=True, chord="tells" if tells else "silent")
    return Node(kind="CATCH", config=config, children=(node, join(*errbacks)))


def _joined(branches: list[_Branch]) -> _Branch:
    ends = [end for each in branches for end in each.ends]
    return _Branch(join(*(each.node for each in branches)), ends, [each.gives for each in branches])


def _together(branches: list[_Branch]) -> _Branch:
    return branches[0] if len(branches) == 1 else _joined(branches)


def _sequence(sequel: Any, *nodes: Node) -> Node:
    options = configs.Options(sequel=sequel)
    *first, last = nodes
    rest = last.children if last.kind == "THEN" and last.options == options and not last.name else (last,)
    return seq(*first, *rest).model_copy(update={"options": options}) if first else last


def _paths(tree: Tree, path: str) -> Iterator[tuple[Tree, str]]:
    if not isinstance(tree, list):
        yield tree, path
        return
    for index, each in enumerate(tree):
        yield from _paths(each, f"{path}.{index}")


def _task(message: Message, **config: object) -> Node:
    if message.task in {"celery.map", "celery.starmap"}:
        return _each(message)
    if message.task == "celery.chunks":
        parts = chunks(iter(message.kwargs["it"]), message.kwargs["n"])
        starmap = replace(message, task="celery.starmap")
        return join(*(_each(replace(starmap, kwargs=message.kwargs | {"it": part})) for part in parts))
    takes_result = bool(message.args) and message.args[0] is RESULT
    args = message.args[takes_result:]
    if any(each is RESULT for each in args):
        raise GraphError(f"Celery would pass {message.task} one result twice, or behind its own arguments")
    signature = Signature(message.task, args, message.kwargs, message.options, immutable=not takes_result)
    return signature_node(signature, attempts=1, **config)


def _each(message: Message) -> Node:
    """Celery's `map` and `starmap` make their calls one after another, and stop at the first that fails."""
    options, target, given = dict(message.options), message.kwargs["task"], message.kwargs["it"]
    if options.pop("task_id", None):
        raise GraphError(
            "a map, starmap or chunks cannot keep its task_id, since each of its calls becomes a task"
        )
    countdown, name = options.pop("countdown", None), target if isinstance(target, str) else target["task"]
    calls = [list(each) if message.task == "celery.starmap" else [each] for each in given]
    arguments = Template.of([ref(CANVAS_NAME), {}], "the arguments")
    body = signature_node(
        Signature(name, options=options, immutable=True), attempts=1, arguments=arguments, canvas=Membership()
    )
    node = map_(calls, body, concurrency=1, as_=CANVAS_NAME)
    node = node.model_copy(update={"options": configs.Options(sequel="chain")})
    return seq(sleep(countdown), node) if countdown else node
