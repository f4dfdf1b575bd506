"""Workflows, and what a start is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Protocol, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from pgdurable_celery import context, tracing
from pgdurable_celery.client.origins import origin_of, step_key
from pgdurable_celery.client.runs import Out, Run, as_key, as_match
from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.graph.flow import Tags
from pgdurable_celery.graph.nodes import DurationLike, NodeLike, as_node
from pgdurable_celery.graph.schemas import Model
from pgdurable_celery.graph.sizes import MAX_SIGNAL
from pgdurable_celery.graph.values import Input, Value
from pgdurable_celery.store.clients import queries
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.store.database.gateway import Gateway

In = TypeVar("In", default=Any, contravariant=True)  # noqa: PLC0105 - users read this name
NO_INPUT: Any = None


@dataclass(frozen=True)
class Signal:
    """What a start is to send to its run, new or not, in the same commit. The fields are as for `Run.signal`."""

    name: str
    data: object = None
    _: KW_ONLY
    match: object = None
    key: object = None

    def after(self, start: Query[queries.Started]) -> Query[queries.Started]:
        value = Value.from_python(self.data, "the signal's data", limit=MAX_SIGNAL)
        return queries.with_signal(start, self.name, value, as_match(self.match), as_key(self.key, "the key"))


class _Options(TypedDict, total=False):
    label: str | None
    #: How often a step is tried, if it has no retry policy of its own.
    attempts: int | None
    timeout: DurationLike | None
    #: A run that has ended gives up its key.
    reuse_key: bool
    priority: int | None
    #: Tags to find the run by, in addition to its workflow's. Its children have them too.
    tags: Tags | None
    signal: Signal | None
    connection: object


class StartOptions(_Options, total=False):
    #: If a run already has this key, that run is returned, with `created` false.
    key: object


class StartManyOptions(_Options, total=False):
    keys: Iterable[object] | None


class _Starter(Protocol):
    def start(self, graph: Any, input: Any = None, **options: Unpack[StartOptions]) -> Run: ...

    def start_many(
        self, graph: Any, inputs: Iterable[Any], **options: Unpack[StartManyOptions]
    ) -> list[Run]: ...


@dataclass(frozen=True, eq=False)
class Workflow(Definition, Generic[In, Out]):
    """A named graph, checked once and started many times."""

    durable: _Starter = field(repr=False)
    result_model: Model | None = field(default=None, repr=False)

    @overload
    def start(self: Workflow[None, Out], **options: Unpack[StartOptions]) -> Run[Out]: ...

    @overload
    def start(self, input: In, **options: Unpack[StartOptions]) -> Run[Out]: ...

    def start(self, input: Any = None, **options: Unpack[StartOptions]) -> Run[Out]:
        """Start a run, which begins when the transaction commits."""
        return self.durable.start(self, input, **options)

    def start_many(self, inputs: Iterable[In], **options: Unpack[StartManyOptions]) -> list[Run[Out]]:
        """Start one run for each input, in one round trip and one transaction."""
        return self.durable.start_many(self, inputs, **options)


@dataclass(frozen=True)
class Published:
    """A workflow that this app does not define, and that some worker may."""

    name: str


def start_query(
    gateway: Gateway,
    graph: Workflow | Published | NodeLike,
    inputs: Iterable[object],
    *,
    label: str | None = None,
    keys: Iterable[object] | None = None,
    attempts: int | None = None,
    timeout: DurationLike | None = None,
    reuse_key: bool = False,
    priority: int | None = None,
    tags: Tags | None = None,
) -> Query[queries.Started]:
    if isinstance(graph, Workflow | Published) and timeout is not None:
        raise GraphError("a workflow's timeout is part of it: give timeout= to durable.workflow()")
    if isinstance(inputs, str | Mapping):
        raise BadValue("inputs must be a list, with one input for each run")
    if isinstance(graph, Published):
        known = Definition(graph.name, "")
    else:
        known = graph if isinstance(graph, Workflow) else Definition("", envelope_of(graph, timeout))
    inputs = list(inputs)
    texts = [None] * len(inputs) if keys is None else [as_key(key, "the key") for key in keys]
    if len(texts) != len(inputs):
        raise BadValue(f"there are {len(inputs)} inputs but {len(texts)} keys")
    origin, label, starts = origin_of(gateway), as_key(label, "the label"), list[queries.Start]()
    with tracing.span(f"start {known.name or 'run'}", runs=len(inputs)) as trace:
        starters, announced = context.capture(gateway.app)
    for given, key in zip(inputs, texts, strict=True):
        value, flow = known.prepare(given, priority, tags)
        made_up = step_key(known.name or known.envelope, given, value) if key is None else None
        step, for_all = origin.step if made_up else None, () if starts else (origin, announced)
        starts.append(queries.Start(Input.of(value, starters), label, made_up or key, flow, step, *for_all))
    how = queries.How(attempts=attempts, reuse_key=reuse_key, trace=trace)
    if isinstance(graph, Published):
        return queries.start_workflow(graph.name, starts, **how)
    return queries.start(known.envelope, known.name or None, starts, **how)


def envelope_of(graph: NodeLike, timeout: DurationLike | None) -> str:
    return to_envelope(graph if timeout is None else as_node(graph).timeout(timeout))
