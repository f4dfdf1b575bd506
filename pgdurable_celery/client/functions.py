"""A workflow that is written as a function."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import linecache
import typing
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, cast

from pgdurable_celery.client.runs import Out, Run
from pgdurable_celery.client.starts import Workflow
from pgdurable_celery.compiler.source import NotYetDefined, Source
from pgdurable_celery.compiler.statements import compile_function
from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import schemas
from pgdurable_celery.graph.envelope import lines_of, to_envelope
from pgdurable_celery.graph.flow import Debounce, Flow, Limit, Tags
from pgdurable_celery.graph.nodes import DurationLike, Node
from pgdurable_celery.graph.plan import Plan
from pgdurable_celery.graph.refs import Ref
from pgdurable_celery.graph.schedule import Schedule, ScheduleLike

if TYPE_CHECKING:
    from pgdurable_celery.client.durable import Durable

P = ParamSpec("P")


class FunctionOptions(TypedDict, total=False):
    """As for `Durable.workflow`."""

    #: By default, the function's own.
    name: str
    schedule: ScheduleLike | None
    timeout: DurationLike | None
    priority: int
    fair_by: Ref | None
    debounce: Debounce | None
    tags: Tags | None
    #: Held by the whole run, as on a graph's root.
    limit: Limit | Sequence[Limit]


class Function(Workflow[Any, Out], Generic[P, Out]):
    """It is compiled where it is defined or, if it names something further down its module, when it is first used."""

    function: Any
    is_deferred: bool

    def __init__(self, durable: Durable, function: Callable[P, Out], options: FunctionOptions) -> None:
        if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
            raise GraphError(
                f"@durable.function goes straight above a def, with options by keyword, and {function!r:.60} is not one"
            )
        functools.update_wrapper(self, function, updated=())
        schedule = options.get("schedule")
        vars(self).update(  # A workflow is frozen.
            name=options.get("name", function.__name__),
            durable=durable,
            function=function,
            is_deferred=False,
            schedule=None if schedule is None else Schedule.of(schedule, durable.app.conf.timezone),
            flow=Flow(
                options.get("priority", 0),
                options.get("fair_by"),
                options.get("debounce"),
                options.get("tags"),
            ),
            _timeout=options.get("timeout"),
            _limits=limit if isinstance(limit := options.get("limit", ()), Sequence) else [limit],
        )
        try:
            self.envelope  # noqa: B018
        except NotYetDefined:
            vars(self)["is_deferred"] = True

    @functools.cached_property
    def envelope(self) -> str:
        envelope = to_envelope(self._graph)
        schemas.check_refs(self._graph, Plan(envelope), self.input_model, self.flow.paths())
        self.result_model  # noqa: B018
        return envelope

    @functools.cached_property
    def _graph(self) -> Node:
        graph, timeout = compile_function(self.function, is_deferred=self.is_deferred), vars(self)["_timeout"]
        vars(self)["_file"] = linecache.getlines(
            self.function.__code__.co_filename
        )  # It may be edited later.
        graph = graph.limit(*limits) if (limits := vars(self)["_limits"]) else graph
        return graph if timeout is None else graph.timeout(timeout)

    @functools.cached_property
    def _listing(self) -> tuple[dict[int, str], list[int | None]]:
        """Its text by the lines' numbers, and the line of each node."""
        lines, first = lines_of(self._graph), self.function.__code__.co_firstlineno
        return dict(enumerate(inspect.getblock(vars(self)["_file"][first - 1 :]), first)), lines

    @functools.cached_property
    def input_model(self) -> schemas.Model:
        fields = [
            (name, self._types.get(name, Any), _field_with(each.default))
            for name, each in inspect.signature(self.function).parameters.items()
        ]
        kind = dataclasses.make_dataclass(self.function.__name__, fields, kw_only=True)
        kind.__pydantic_config__ = {"extra": "forbid"}  # type: ignore[attr-defined]
        return schemas.Model(kind, "the input", is_exact=True)

    @functools.cached_property
    def result_model(self) -> schemas.Model | None:
        return schemas.Model(self._types["return"], "the result") if "return" in self._types else None

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        try:
            return typing.get_type_hints(self.function, include_extras=True)
        except NameError as error:
            source = Source(self.function)
            raise source.refusal(
                source.tree, f"its annotations cannot be read: {error}", NotYetDefined
            ) from None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Out:
        """In another durable function, this is a child run. Anywhere else it is a plain call, as with a Celery task."""
        return cast(Out, self.function(*args, **kwargs))

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> Run[Out]:
        """Start a run with these arguments. `start` takes them as a dict, with options."""
        return self.start(dict(inspect.signature(self.function).bind(*args, **kwargs).arguments))


def _field_with(default: object) -> Any:
    if default is inspect.Parameter.empty:
        return dataclasses.field()
    is_mutable = type(default).__hash__ is None
    return (
        dataclasses.field(default_factory=lambda: default)
        if is_mutable
        else dataclasses.field(default=default)
    )
