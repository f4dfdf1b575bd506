"""A node as Python code builds it: immutable, reusable, and combined with `>>` and `&`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeAlias, TypedDict, Unpack

import celery
from celery.canvas import Signature
from kombu import Exchange, Queue
from pydantic import BaseModel, ConfigDict, Field

from pgdurable_celery import internals
from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.flow import Limit
from pgdurable_celery.graph.plan import MAX_NODES, WRAPPERS, too_many_nodes
from pgdurable_celery.graph.refs import NAME, Ref
from pgdurable_celery.graph.templates import Template

#: A string stands for SQL, and a signature for its task.
NodeLike: TypeAlias = "Node | str | Signature[Any]"
DurationLike: TypeAlias = float | timedelta | Ref
#: Exception classes or their names, and SQLSTATE codes or their two-character classes.
Errors: TypeAlias = type[BaseException] | str | Iterable[type[BaseException] | str]

#: Options that say how to send or find one message, where a node may need several or none.
_ABOUT_ONE_MESSAGE = frozenset(
    {"task_id", "root_id", "parent_id", "group_id", "group_index", "reply_to", "ignore_result", "add_to_parent",
     "producer", "route_name", "retry", "retry_policy", "chain", "chord", "immutable"}
)  # fmt: skip


class CeleryOptions(TypedDict, total=False):
    queue: str | Queue | Ref | None
    exchange: str | Exchange | Ref | None
    routing_key: str | Ref | None
    priority: int | Ref | None
    countdown: DurationLike | None
    eta: datetime | Ref | None
    expires: DurationLike | datetime | None
    time_limit: DurationLike | None
    soft_time_limit: DurationLike | None
    serializer: str | None
    compression: str | None
    shadow: str | Ref | None
    headers: Mapping[str, object] | Ref | None
    delivery_mode: int | str | None


class Node(BaseModel):
    """A step or a whole graph. Every method returns a new node, and their order does not matter."""

    model_config = ConfigDict(frozen=True)

    kind: str
    config: configs.Config = configs.Config()
    children: tuple[Node, ...] = ()
    condition: Node | None = None
    name: str | None = None
    options: configs.Options = configs.Options()
    #: Nodes of the kinds in `WRAPPERS`, each still without the node that it goes around.
    wrappers: tuple[Node, ...] = ()
    #: The Celery task itself, if it was given. Its annotation says which refs can read its result.
    target: Any = Field(default=None, exclude=True, repr=False)
    #: The number of the line that it was compiled from. The envelope lacks it, so that moving code changes no graph.
    line: int | None = Field(default=None, exclude=True, repr=False)

    def named(self, name: str) -> Node:
        """Bind this node's result, for `$name` and `ref("name")` in later steps."""
        if not isinstance(name, str) or not re.fullmatch(NAME, name):
            raise GraphError(
                f"the name {name!r} is not a valid identifier: use letters, digits and underscores"
            )
        return self.model_copy(update={"name": name})

    def retry(
        self,
        attempts: int | None = None,
        *,
        delay: float | timedelta = 0.1,
        max_delay: float | timedelta = 30,
        jitter: float = 0,
        never: Errors = (),
        statuses: Iterable[int] = (),
    ) -> Node:
        """Set the retry policy of this node, or of all the work below it that has none.

        `attempts` counts the first. The wait begins at `delay` and doubles up to `max_delay`, less
        a random share of up to `jitter`. `statuses` are HTTP statuses to retry beside 5xx, 408 and 429.
        """
        policy = {
            "attempts": attempts,
            "delay": duration(delay),
            "max_delay": duration(max_delay),
            "jitter": float(jitter),
            "never": _error_names(never),
            "statuses": statuses,
        }
        return self._with_options(retry=configs.RetryPolicy.checked(policy))

    def set(self, **options: Unpack[CeleryOptions]) -> Node:
        """Set Celery options, such as `queue` or `priority`, for this node or the work below it. They may hold refs."""
        plain, with_refs = dict(self.options.celery), dict(self.options.celery_refs)
        for name, given in options.items():
            if given is not None:
                option = Template.of(_plain_option(given), "the option")
                (plain if option.refs else with_refs).pop(name, None)
                (with_refs if option.refs else plain)[name] = option if option.refs else option.value
        return self._with_options(celery=plain, celery_refs=with_refs)

    def after(self, *names: str) -> Node:
        """In a join, wait for the branches with these names, and see their results."""
        if not names or not all(isinstance(name, str) for name in names):
            raise GraphError(
                f'after() takes the names of other branches, such as after("a", "b"), not {names!r:.80}'
            )
        return self._with_options(after=(*self.options.after, *names))

    def atomic(self) -> Node:
        """Run this task in a transaction of the `Durable`'s connection, which also records its outcome."""
        if not isinstance(self.config, configs.Task):
            raise GraphError("atomic() is for one task; a SQL node is atomic already")
        return self.model_copy(update={"config": self.config.model_copy(update={"is_atomic": True})})

    def timeout(self, seconds: DurationLike) -> Node:
        """Fail if this node has not ended so long after it became ready, retries included."""
        return self._wrapped(
            Node(kind="TIMEOUT", config=configs.Timeout.checked({"seconds": duration(seconds)}))
        )

    def limit(self, *limits: Limit, cost: float | Ref | None = None) -> Node:
        """Wait until all of these have room. Work holds them while an attempt runs, and a structure until it ends.

        It takes `cost` permits of each, or else one.
        """
        if not limits or not all(isinstance(each, Limit) for each in limits):
            raise GraphError(
                f'limit() takes one or more Limits, such as Limit("crm", rate="10/s"), not {limits!r:.80}'
            )
        earlier = [
            rule
            for each in self.wrappers
            if isinstance(each.config, configs.Limits)
            for rule in each.config.limits
        ]
        config = configs.Limits.checked({"limits": [*earlier, *(each.rule_at(cost) for each in limits)]})
        return self._wrapped(Node(kind="LIMIT", config=config))

    def catch(self, handler: NodeLike, *, on: Errors = (), reraise: bool = False) -> Node:
        """If this node fails, run `handler`, which sees `$error`, and go on with its result."""
        config = configs.Catch(on=_error_names(on), reraise=reraise)
        return self._wrapped(Node(kind="CATCH", config=config, children=(as_node(handler),)))

    def compensate(self, undo: NodeLike, *, if_started: bool = False) -> Node:
        """Run `undo` if this node has completed (or merely started) and the run then fails."""
        config = configs.Compensate(if_started=if_started)
        return self._wrapped(Node(kind="COMPENSATE", config=config, children=(as_node(undo),)))

    def __rshift__(self, other: NodeLike) -> Node:
        return _flat("THEN", self, as_node(other))

    def __rrshift__(self, other: NodeLike) -> Node:
        return _flat("THEN", as_node(other), self)

    def __and__(self, other: NodeLike) -> Node:
        return _flat("JOIN", self, as_node(other))

    def __rand__(self, other: NodeLike) -> Node:
        return _flat("JOIN", as_node(other), self)

    def __or__(self, other: object) -> NoReturn:
        raise GraphError(
            "| means chain in Celery and race in pg_durable, so it is not used here: "
            "write a >> b for a sequence, or race(a, b)"
        )

    __ror__ = __or__

    def _with_options(self, **changes: object) -> Node:
        return self.model_copy(update={"options": configs.Options.checked(dict(self.options) | changes)})

    def _wrapped(self, wrapper: Node) -> Node:
        """Handlers add up, and are tried in order. A timeout or an undo replaces the one before."""
        kept = [each for each in self.wrappers if each.kind != wrapper.kind or each.kind == "CATCH"]
        wrappers = sorted([*kept, wrapper], key=lambda each: WRAPPERS.index(each.kind))
        return self.model_copy(update={"wrappers": tuple(wrappers)})


def as_node(given: object) -> Node:
    if isinstance(given, Node):
        return given
    if isinstance(given, str):
        return Node(kind="SQL", config=configs.Sql(text=Template.of(given, "the SQL").value))
    if isinstance(given, Signature):
        return signature_node(given)
    if isinstance(given, celery.Task):
        raise GraphError(f"the task {given.name} is not a node yet: write task({given.__name__}, *args)")
    if isinstance(given, Ref):
        raise GraphError(f"{given!r} is an argument or a condition, not a node")
    if isinstance(given, list | tuple) and any(isinstance(each, Node | Signature) for each in given):
        raise GraphError("expected a node, not a list of them; write join(*nodes) or seq(*nodes)")
    raise GraphError(
        f"expected a node, a SQL string or a signature, not {given!r:.80}; "
        "if that is a task's result, pass the task instead of calling it: task(add, 1, 2)"
    )


def signature_node(signature: Signature[Any], **config: object) -> Node:
    if signature.subtask_type or {"link", "link_error"} & signature.options.keys():
        raise GraphError("a chain, group, chord or linked signature becomes a node with from_canvas()")
    arguments = Template.of_arguments(str(signature.task), signature.args, signature.kwargs)
    fields = {"task": signature.task, "arguments": arguments, "takes_previous": not signature.immutable}
    fields |= {"task_id": str(signature.id)} if signature.id else {}
    node = Node(
        kind="TASK", config=configs.Task.checked(fields | config), target=internals.task_in(signature)
    )
    return node.set(**_options_of(signature))


def _options_of(signature: Signature[Any]) -> dict[str, Any]:
    given = {name: option for name, option in signature.options.items() if option is not None}
    options = {name: given.pop(name) for name in configs.Options.CELERY if name in given}
    # These travel as headers, in place of those that Celery would write.
    headers: dict[str, Any] = {name: given.pop(name) for name in ("argsrepr", "kwargsrepr") if name in given}
    if stamped := sorted(given.pop("stamped_headers", ())):
        headers |= {"stamped_headers": stamped, "stamps": {name: given.pop(name, None) for name in stamped}}
    for name in sorted(given.keys() - _ABOUT_ONE_MESSAGE):
        warnings.warn(f"a node cannot set {name!r}, so {signature.task} is sent without it", stacklevel=4)
    return options | {"headers": options.get("headers", {}) | headers} if headers else options


def duration(given: object) -> object:
    if isinstance(given, Ref):
        return given.expression
    if isinstance(given, str) and re.search(r"[a-zA-Z]$", given):
        raise GraphError(f"a duration is a number of seconds or a timedelta, not {given!r:.40}")
    return given.total_seconds() if isinstance(given, timedelta) else given


def _flat(kind: str, *operands: Node) -> Node:
    children: tuple[Node, ...] = ()
    for operand in operands:
        is_bare = not (
            operand.name or operand.wrappers or operand.config.to_query() or operand.options.model_fields_set
        )
        children += (
            operand.children if operand.kind == kind and is_bare and operand.children[1:] else (operand,)
        )
    if len(children) > MAX_NODES:  # Each operator can double them.
        raise too_many_nodes()
    # Copied in, not validated: a chain of n operators would otherwise check n * n children.
    return Node(kind=kind).model_copy(update={"children": children})


def _error_names(errors: Errors) -> tuple[str, ...]:
    listed = [errors] if isinstance(errors, type | str) else errors
    return tuple(error.__name__ if isinstance(error, type) else str(error) for error in listed)


def _plain_option(option: object) -> object:
    if isinstance(option, datetime):
        return option.isoformat()
    return option if isinstance(option, Ref | str) else getattr(option, "name", duration(option))
