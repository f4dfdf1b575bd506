"""From a Celery canvas to the graph that gives the same result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from celery.canvas import Signature, maybe_signature
from celery.utils.functional import chunks, maybe_list

from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.builders import constant, join, seq
from pgdurable_celery.graph.nodes import Node, signature_node
from pgdurable_celery.graph.refs import ref


def from_canvas(signature: Signature[Any]) -> Node:
    """Turn any nesting of chain, group and chord into a graph.

    As in Celery, each task gets one attempt, unless `.retry()` is put on the graph.
    """
    if not isinstance(signature, Signature):
        raise GraphError(f"from_canvas() takes a signature, chain, group or chord, not {signature!r:.80}")
    return _Converter().convert(signature, (), {})


class _Converter:
    def __init__(self) -> None:
        self.links = 0

    def convert(self, given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        """`args` and `kwargs` are partial arguments from an enclosing canvas."""
        signature: Any = maybe_signature(given)
        options = dict(signature.options)
        links, errbacks = (maybe_list(options.pop(key, None)) or [] for key in ("link", "link_error"))
        if signature.task.startswith("celery."):
            delay = {name: options.pop(name) for name in ("countdown", "eta") if name in options}
            node = self._compound(signature, (*args, *signature.args), kwargs, delay)
            node = node.set(
                **{k: v for k, v in options.items() if k in configs.Options.CELERY} | node.options.celery
            )
        else:
            if not signature.immutable:
                args, kwargs = (*args, *signature.args), signature.kwargs | kwargs
            else:
                args, kwargs = signature.args, signature.kwargs
            node = signature_node(
                Signature(signature.task, args, kwargs, options, immutable=signature.immutable), attempts=1
            )
        if errbacks:
            handlers = join(
                *(signature_node(_signature(each), is_errback=True, attempts=1) for each in errbacks)
            )
            node = node.catch(handlers, reraise=True)
        return self._linked(node, links) if links else node

    def _compound(
        self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any], delay: dict[str, Any]
    ) -> Node:
        def first(member: Any) -> Node:
            return self.convert(_signature(member).clone().set(**delay) if delay else member, args, kwargs)

        parts = signature.kwargs
        match signature.task.removeprefix("celery."):
            case "chain":
                steps = [_unrolled(_signature(step)) for step in parts["tasks"]]
                return (
                    seq(first(steps[0]), *(self.convert(step, (), {}) for step in steps[1:]))
                    if steps
                    else constant(None)
                )
            case "group":
                return join(*map(first, _members(parts["tasks"])))
            case "chord":
                kwargs = parts.get("kwargs", {}).get("kwargs", {}) | kwargs
                return seq(join(*map(first, _members(parts["header"]))), self.convert(parts["body"], (), {}))
            case "chunks":
                return join(*(_each(parts["task"], part) for part in chunks(iter(parts["it"]), parts["n"])))
            case "starmap":
                return _each(parts["task"], parts["it"])
            case "map":
                return _each(parts["task"], ((each,) for each in parts["it"]))
        raise GraphError(f"from_canvas() does not know the built-in task {signature.task}")

    def _linked(self, node: Node, links: list[Any]) -> Node:
        """Callbacks get the result and leave it as it is, even if they fail."""
        self.links += 1
        name = f"_linked_{self.links}"
        callbacks = join(*(self.convert(each, (), {}).catch(constant(None)) for each in links))
        return seq(node.named(name), callbacks, constant(ref(name)))


def _signature(given: Any) -> Any:
    return maybe_signature(given)


def _unrolled(step: Any) -> Any:
    """In a chain, Celery takes a group of one for its member."""
    members = list(step.tasks) if step.subtask_type == "group" else []
    return members[0] if len(members) == 1 else step


def _members(tasks: Any) -> list[Any]:
    """Celery flattens a group that stands directly in a group or in a chord's header."""
    if isinstance(tasks, Signature):
        if tasks.subtask_type != "group":
            return [tasks]
        shared = {
            name: option
            for name, option in tasks.options.items()
            if name in {*configs.Options.CELERY, "link_error"}
        }
        members = _members(tasks.kwargs["tasks"])
        return [member.clone().set(**shared | member.options) for member in members] if shared else members
    return [member for each in tasks for member in _members(_signature(each))]


def _each(target: Any, calls: Iterable[Iterable[Any]]) -> Node:
    name = _signature(target).task
    return join(*(signature_node(Signature(name, tuple(call), immutable=True), attempts=1) for call in calls))
