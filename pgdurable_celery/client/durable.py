"""`Durable`: the client, and what joins the engine to a Celery app."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

import celery
from celery import Celery
from celery.canvas import Signature

from pgdurable_celery.adoption import intercepting
from pgdurable_celery.adoption.calls import Adoption
from pgdurable_celery.client.base import BaseDurable
from pgdurable_celery.client.calls import Awaited, Blocking, run_to_end
from pgdurable_celery.client.functions import Function, FunctionOptions, P
from pgdurable_celery.client.origins import origin_of_call
from pgdurable_celery.client.runs import AsyncRun, Out, Run
from pgdurable_celery.client.starts import NO_INPUT, In, StartManyOptions, StartOptions, Workflow, envelope_of
from pgdurable_celery.errors import BadValue, ConfigurationError, GraphError
from pgdurable_celery.graph import builders, configs, schemas
from pgdurable_celery.graph.flow import Debounce, Flow, Tags
from pgdurable_celery.graph.nodes import DurationLike, NodeLike, as_node
from pgdurable_celery.graph.plan import Plan
from pgdurable_celery.graph.refs import Ref, ref
from pgdurable_celery.graph.schedule import Schedule, ScheduleLike
from pgdurable_celery.settings import load_settings
from pgdurable_celery.store.clients import filters
from pgdurable_celery.store.clients.queries import LIVE, Status
from pgdurable_celery.store.database.connections import Database
from pgdurable_celery.store.database.gateway import Gateway
from pgdurable_celery.worker import bootstep
from pgdurable_celery.worker.declared import Declared
from pgdurable_celery.worker.runtime import Runtime


class Durable(BaseDurable[Run], Blocking):
    """Durable workflows on a Celery app. Making one connects to nothing.

    Without `app`, it makes one from `broker_url` and `result_backend`; a program that only starts
    and watches runs needs neither. `connection` is used by every call that is not given one: a
    connection, or a function that returns the current one (or None). `tenant` is a function that returns
    the current tenant (or None), to which keys and debounces keep. With `adopt="*"`, or patterns of task names, Celery's own
    calls of those tasks start runs.
    """

    _run_class = Run

    def __init__(
        self,
        app: Celery | None = None,
        *,
        connection: object = None,
        tenant: Callable[[], object] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(app, Celery | None):
            raise ConfigurationError(
                "Durable takes a Celery app first; give a URL as Durable(app, database_url=...)"
            )
        if not (tenant is None or callable(tenant)):
            raise ConfigurationError(
                f"tenant is a function that returns the current tenant, such as lambda: {tenant!r:.40}"
            )
        self.settings = load_settings(**settings)
        self.app = app or self._make_app()
        self._gateway = Gateway(lambda: self._database, connection, self.settings.namespace, self.app, tenant)
        self.workflows = self._gateway.workflows
        self._declared = Declared(self.workflows)
        if getattr(self.app, "pgdurable", None):
            raise ConfigurationError(
                "this Celery app already has a Durable: make one, and import it where it is needed"
            )
        self.app.pgdurable = self  # type: ignore[attr-defined]
        origin = functools.partial(origin_of_call, self._gateway)
        intercepting.install(self.app, Adoption(self._gateway, self.settings.adopt, origin))
        bootstep.install(Runtime(self.app, self.settings, lambda: self._database), self._declared)

    def _make_app(self) -> Celery:
        broker = self.settings.broker_url
        is_redis = broker and broker.startswith(("redis://", "rediss://"))
        return Celery(
            "pgdurable",
            broker=broker,
            backend=self.settings.result_backend or (broker if is_redis else None),
            set_as_current=False,
        )

    @functools.cached_property
    def _database(self) -> Database:
        if not self.settings.database_url:
            raise ConfigurationError(
                "no database is set: pass database_url= to Durable, or set PGDURABLE_DATABASE_URL"
            )
        return Database(self.settings.database_url, self.settings.idle_limit)

    @functools.cached_property
    def aio(self) -> AsyncDurable:
        """The same client, for asyncio."""
        return AsyncDurable(self._gateway)

    def workflow(
        self,
        name: str,
        graph: NodeLike,
        *,
        input: type[In] | None = None,
        result: type[Out] | None = None,
        schedule: ScheduleLike | None = None,
        timeout: DurationLike | None = None,
        priority: int = 0,
        fair_by: Ref | None = None,
        debounce: Debounce | None = None,
        tags: Tags | None = None,
    ) -> Workflow[In, Out]:
        """Name a graph. With a `schedule`, workers start it at each tick, with `$input.tick`.

        `input` and `result` are types that pydantic can validate. Runs of a lower `priority` go first, and the
        values of `fair_by` take turns. `tags` may hold refs of the input.
        """
        flow = Flow(priority, fair_by, debounce, tags)
        self._check_name(name)
        envelope = envelope_of(graph, timeout)
        takes = None if input is None else schemas.Model(input, "the input")
        gives = None if result is None else schemas.Model(result, "the result")
        schemas.check_refs(as_node(graph), Plan(envelope), takes, flow.paths())
        when = None if schedule is None else Schedule.of(schedule, self.app.conf.timezone)
        self.workflows[name] = Workflow(
            name, envelope, self, gives, schedule=when, flow=flow, input_model=takes
        )
        return self.workflows[name]

    @overload
    def function(
        self, function: Callable[P, Out], /, **options: Unpack[FunctionOptions]
    ) -> Function[P, Out]: ...

    @overload
    def function(
        self, /, **options: Unpack[FunctionOptions]
    ) -> Callable[[Callable[P, Out]], Function[P, Out]]: ...

    def function(self, function: Any = None, /, **options: Unpack[FunctionOptions]) -> Any:
        """Compile a function into a workflow, whose input is its parameters. It takes the options of `workflow`."""
        for name in options.keys() - FunctionOptions.__optional_keys__:
            raise GraphError(
                f"a function has no option {name!r}; it has {', '.join(sorted(FunctionOptions.__optional_keys__))}"
            )
        if function is None:
            return functools.partial(self.function, **options)
        made = Function(self, function, options)
        self._check_name(made.name)
        self.workflows[made.name] = made
        return made

    def _check_name(self, name: object) -> None:
        if isinstance(name, str) and name in self.workflows:
            raise GraphError(
                f"a workflow needs a name of its own, and another is called {name!r}: give this one another name="
            )
        if not isinstance(name, str) or not name:
            raise GraphError(f"a workflow needs a name of its own, and {name!r:.60} is not one")

    def on_end(
        self,
        task: celery.Task[Any, Any] | Signature[Any] | str,
        *,
        status: Status | Iterable[Status] = "failed",
        workflow: Workflow[Any, Any] | str | None = None,
    ) -> None:
        """Have workers send a task, at least once, for each run that ends with this status.

        It gets one dict, with `id`, `status`, `workflow`, `key`, `label`, `tags`, `error` and `undo_failed`.
        """
        only = filters.conditions({"status": status, "workflow": workflow})
        if live := LIVE.intersection(only["status"]):
            raise BadValue(f"a run does not end as {min(live)}; it ends as completed, failed or cancelled")
        node = builders.task(task) if isinstance(task, Signature) else builders.task(task, ref("input"))
        graph = builders.value(ref("input")) >> node if isinstance(task, Signature) else node
        assert isinstance(node.config, configs.Task)
        envelope = envelope_of(graph.retry(20, delay=1, max_delay=600), None)
        hook = {"task": node.config.task, "graph": envelope, "workflow": only.get("workflow")}
        self._declared.hooks.append(hook | {"statuses": only["status"]})

    def start(
        self, graph: Workflow[In, Out] | NodeLike, input: In = NO_INPUT, **options: Unpack[StartOptions]
    ) -> Run[Out]:
        """Start a graph, a workflow, or the workflow with this name. The run begins when the transaction commits."""
        return run_to_end(self._start(graph, [input], keys=[options.pop("key", None)], **options))[0]

    def start_many(
        self, graph: Workflow[In, Out] | NodeLike, inputs: Iterable[In], **options: Unpack[StartManyOptions]
    ) -> builtins.list[Run[Out]]:
        """Start one run for each input, in one round trip and one transaction."""
        return run_to_end(self._start(graph, inputs, **options))


class AsyncDurable(BaseDurable[AsyncRun], Awaited):
    """`connection=` takes psycopg's `AsyncConnection`, or SQLAlchemy's `AsyncSession` or `AsyncConnection`.

    Without one, each call runs in a thread.
    """

    _run_class = AsyncRun

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.workflows = gateway, gateway.workflows

    async def start(
        self, graph: Workflow[In, Out] | NodeLike, input: In = NO_INPUT, **options: Unpack[StartOptions]
    ) -> AsyncRun[Out]:
        return (await self._start(graph, [input], keys=[options.pop("key", None)], **options))[0]

    async def start_many(
        self, graph: Workflow[In, Out] | NodeLike, inputs: Iterable[In], **options: Unpack[StartManyOptions]
    ) -> builtins.list[AsyncRun[Out]]:
        return await self._start(graph, inputs, **options)
