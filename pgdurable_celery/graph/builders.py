"""The functions that make nodes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal

import celery
from celery.canvas import Signature

from pgdurable_celery import internals
from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs, streams
from pgdurable_celery.graph.nodes import DurationLike, Node, NodeLike, as_node, duration, signature_node
from pgdurable_celery.graph.refs import NAME, Ref
from pgdurable_celery.graph.templates import Template


def _node(kind: str, *children: NodeLike, test: NodeLike | Ref | None = None, **config: object) -> Node:
    if isinstance(test, Ref):
        config["condition"] = test.expression
    return Node(
        kind=kind,
        config=configs.BY_KIND[kind].checked(config),
        children=tuple(map(as_node, children)),
        condition=None if test is None or isinstance(test, Ref) else as_node(test),
    )


def sql(text: str) -> Node:
    """One statement, which takes effect exactly once. `$name.column` in it becomes a value."""
    if not isinstance(text, str) or not text.strip():
        raise GraphError(f"sql() needs the text of one statement, not {text!r}")
    return as_node(text)


def task(target: celery.Task[Any, Any] | Signature[Any] | str, /, *args: object, **kwargs: object) -> Node:
    """A Celery task, given as itself, by name or as a signature. Arguments may hold refs."""
    if isinstance(target, Signature):
        if args or kwargs:
            raise GraphError("give the arguments to the signature or to task(), not to both")
        return signature_node(target)
    if not (isinstance(target, celery.Task) or (isinstance(target, str) and len(target.split()) == 1)):
        raise GraphError(
            f"task() needs a Celery task, its name or a signature, not {target!r:.80}; "
            "pass the task instead of calling it: task(add, 1, 2)"
        )
    name = target if isinstance(target, str) else target.name
    if getattr(target, "typing", False):  # As Celery checks when a task is sent.
        try:
            internals.signature_of(target)(*args, **kwargs)
        except TypeError as error:
            cure = "; to also pass the result of the step before, use .s()" if "missing" in str(error) else ""
            raise GraphError(f"{error}{cure}") from None
    for given in (*args, *kwargs.values()):
        if isinstance(given, str) and re.fullmatch(rf"\${NAME}(\.\w+)+", given):
            warnings.warn(
                f"{name} will get the text {given!r}; for its value, pass ref({given[1:]!r})", stacklevel=2
            )
    node = _node("TASK", task=name, arguments=Template.of_arguments(name, args, kwargs))
    return node if isinstance(target, str) else node.model_copy(update={"target": target})


def http(
    url: str | Ref,
    method: str | None = None,
    *,
    body: str | Ref | None = None,
    json: object = None,
    headers: Mapping[str, str | Ref] | None = None,
    timeout: float | timedelta = 30,
    raise_for_status: bool = False,
) -> Node:
    """An HTTP request: by default a GET, or a POST if it has a body.

    A 5xx, 408 or 429 fails the attempt, and so does any other status outside 2xx with `raise_for_status`.
    Without that, such a status completes the node only if something can read its result.
    """
    if body is not None and json is not None:
        raise GraphError("give http() a body or json, not both")
    if written := re.search(rf"\$({NAME}(\.\w+)+)", repr(json)):
        warnings.warn(
            f"json= will send the text {written[0]!r}; for its value, use ref({written[1]!r}) or body=",
            stacklevel=2,
        )
    url = _as_text(url)
    if not url.strip().lower().startswith(("http://", "https://", "$", "{")):
        raise GraphError(f"unsupported URL scheme in {url!r:.80}; begin with http:// or https://")
    return _node(
        "HTTP",
        url=url,
        method=(method or ("GET" if body is None and json is None else "POST")).upper(),
        body=None if body is None else _as_text(body),
        json_body=None if json is None else Template.of(json, "json"),
        headers=headers and {name: _as_text(header) for name, header in headers.items()},
        timeout_seconds=duration(timeout),
        raise_for_status=raise_for_status,
    )


def _as_text(given: str | Ref) -> str:
    if isinstance(given, str):
        return given
    if isinstance(given, Ref) and given.expression.op == "ref" and given.expression.value is None:
        return f"${given.expression.path}"
    raise GraphError(
        f"a URL, header or body is a string or a ref without a default, not {given!r:.80}; for data use json="
    )


def sleep(seconds: DurationLike | None = None, *, until: datetime | Ref | None = None) -> Node:
    """Wait, holding no worker slot."""
    if (seconds is None) == (until is None):
        raise GraphError("give sleep() either seconds or until=")
    if isinstance(until, datetime) and until.tzinfo is None:
        raise GraphError("sleep(until=) needs a datetime with a time zone")
    if until is None:
        return _node("SLEEP", seconds=duration(seconds))
    return _node("SLEEP", until=Template.of(until, "until"))


def wait_for_schedule(cron: str, tz: str | None = None) -> Node:
    """Wait for the next tick of a cron expression, in UTC unless `tz` names a zone."""
    return _node("WAIT_SCHEDULE", cron_expr=cron, tz=tz and str(tz))


def wait_for_signal(name: str, timeout: DurationLike | None = None, *, match: object = None) -> Node:
    """Wait for `Run.signal(name)`. The result has `data`, and `timed_out` if none came in time.

    With `match`, a value or a ref, only a signal that is sent with the same `match` will do.
    """
    address = None if match is None else Template.of(match, "match")
    return _node("SIGNAL", signal_name=name, timeout_seconds=duration(timeout), match=address)


def break_(value: object = None) -> Node:
    """End the nearest loop, with this result."""
    return _node("BREAK", value=None if value is None else Template.of(value, "the break value"))


def fail(reason: str) -> Node:
    """Fail, with no retry. `$name` in the reason is filled in."""
    return _node("FAIL", reason=reason)


def value(given: object) -> Node:
    """A result that the engine works out itself, with no slot. It may hold refs."""
    return _node("VALUE", value=Template.of(given, "the value"))


def emit(data: object, *, name: str | Ref = streams.DEFAULT) -> Node:
    """Add an event to one of the run's streams, exactly once. It may hold refs, and is the node's result too."""
    stream = name if isinstance(name, Ref) else streams.checked_name(name)
    return _node("EMIT", value=Template.of(data, "the event"), stream=Template.of(stream, "the name"))


def reply(event: Ref, data: object = None) -> Node:
    """Answer the `Run.ask` that sent a signal. `event` is the result of its `wait_for_signal`."""
    if not isinstance(event, Ref):
        raise GraphError(
            f'reply() takes the result of a wait_for_signal, such as ref("message"), not {event!r:.60}'
        )
    return _node("REPLY", event=Template.of(event, "the event"), value=Template.of(data, "the answer"))


def seq(*nodes: NodeLike) -> Node:
    """One after another; the result is the last one's."""
    if not nodes:
        raise GraphError("seq() needs at least one node")
    return _node("THEN", *nodes) if nodes[1:] else as_node(nodes[0])


def join(*nodes: NodeLike, fail_fast: bool = False) -> Node:
    """All at once; the result is a list. It waits for every branch, unless told to `fail_fast`."""
    return _node("JOIN", *nodes, fail_fast=fail_fast) if nodes else value([])


def race(*nodes: NodeLike) -> Node:
    """All at once; the first to end decides, and the others are abandoned."""
    if not nodes:
        raise GraphError("race() needs at least one node")
    return _node("RACE", *nodes) if nodes[1:] else as_node(nodes[0])


def if_(condition: NodeLike | Ref, then: NodeLike, otherwise: NodeLike | None = None) -> Node:
    """Run one arm, by a ref, a comparison of refs, or the result of any graph."""
    if condition is None or isinstance(condition, bool):
        raise GraphError(f"the condition is already {condition}; give a ref, a comparison of refs or a node")
    return _node("IF", then, *([] if otherwise is None else [otherwise]), test=condition)


def if_rows(name: str, then: NodeLike, otherwise: NodeLike | None = None) -> Node:
    """Run one arm, by whether the named SQL result has rows."""
    arms = [then] if otherwise is None else [then, otherwise]
    return _node("IF", *arms, condition_type="result_has_rows", result_name=name)


def loop(
    body: NodeLike,
    while_: NodeLike | Ref | None = None,
    *,
    min_interval: DurationLike = 1,
    max_failures: int = 10,
) -> Node:
    """Run the body, then test `while_`, until that is false or `break_()` is reached.

    A failed iteration is absorbed, up to `max_failures` in a row.
    """
    return _node("LOOP", body, test=while_, min_interval=duration(min_interval), max_failures=max_failures)


def map_(
    items: Ref | Iterable[object],
    body: NodeLike,
    *,
    concurrency: int = 100,
    as_: str = "item",
    on_error: Literal["stop", "collect"] = "stop",
) -> Node:
    """Run the body for each of a list or of a SQL result's rows, `concurrency` at a time.

    The results come in order. With `on_error="collect"` each is `{"ok", "value", "error"}`.
    """
    return _node("MAP", body, items=_listed(items), concurrency=concurrency, item_name=as_, on_error=on_error)


def for_each(
    items: Ref | Iterable[object],
    body: NodeLike,
    *,
    concurrency: int = 100,
    as_: str = "item",
    on_error: Literal["stop", "collect"] = "stop",
) -> Node:
    """A `map_` that does not gather its items' results. Its own is `{"total", "completed", "failed"}`."""
    listed = _listed(items)
    return _node(
        "MAP", body, items=listed, concurrency=concurrency, item_name=as_, on_error=on_error, gather=False
    )


def _listed(items: Ref | Iterable[object]) -> Template:
    if isinstance(items, str | Node | Mapping):
        raise GraphError(
            'map_() takes a list or a ref: name the step that makes the items, and pass ref("name")'
        )
    return Template.of(items if isinstance(items, Ref) else list(items), "the items")
