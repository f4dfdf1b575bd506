"""Workflows, and what a start is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypedDict, Unpack, overload

from celery import Celery
from typing_extensions import TypeVar

from pgdurable_celery import context, tracing
from pgdurable_celery.client.runs import Out, Run, as_key
from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.graph.flow import Flow, Tags
from pgdurable_celery.graph.nodes import DurationLike, NodeLike, as_node
from pgdurable_celery.graph.schedule import Schedule
from pgdurable_celery.graph.schemas import Model
from pgdurable_celery.graph.values import Input, Value
from pgdurable_celery.store import queries
from pgdurable_celery.store.queries import Query

In = TypeVar("In", default=Any, contravariant=True)  # noqa: PLC0105 - users read this name
NO_INPUT: Any = None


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
class Workflow(Generic[In, Out]):
    """A named graph, checked once and started many times."""

    name: str
    envelope: str = field(repr=False)
    durable: _Starter = field(repr=False)
    schedule: Schedule | None = None
    flow: Flow = field(default_factory=Flow, repr=False)
    input_model: Model | None = field(default=None, repr=False)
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

    def to_publish(self) -> dict[str, Any]:
        """The workflow in the form that `df._publish` takes."""
        return {
            "graph": self.envelope,
            "is_scheduled": bool(self.schedule),
            **self.flow.to_publish(),
            **(self.input_model.to_publish() if self.input_model else {}),
        }


@dataclass(frozen=True)
class Published:
    """A workflow that this app does not define, and that some worker may."""

    name: str


def start_query(
    app: Celery,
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
    name = graph.name if isinstance(graph, Workflow | Published) else None
    flow, model = (graph.flow, graph.input_model) if isinstance(graph, Workflow) else (Flow(), None)
    values = [Value.from_python(model.dump(given) if model else given, "input") for given in inputs]
    texts = [None] * len(values) if keys is None else [as_key(key, "the key") for key in keys]
    if len(texts) != len(values):
        raise BadValue(f"there are {len(values)} inputs but {len(texts)} keys")
    with tracing.span(f"start {name or 'run'}", runs=len(values)) as trace:
        starters, label = context.capture(app), as_key(label, "the label")
        starts = [
            queries.Start(Input.of(value, starters), label, key, flow.of_start(value, priority, tags))
            for value, key in zip(values, texts, strict=True)
        ]
    how = queries.How(attempts=attempts, reuse_key=reuse_key, trace=trace)
    if isinstance(graph, Published):
        return queries.start_workflow(graph.name, starts, **how)
    envelope = graph.envelope if isinstance(graph, Workflow) else envelope_of(graph, timeout)
    return queries.start(envelope, name or None, starts, **how)


def envelope_of(graph: NodeLike, timeout: DurationLike | None) -> str:
    return to_envelope(graph if timeout is None else as_node(graph).timeout(timeout))
