"""`Durable`: the client, and what joins the engine to a Celery app."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from celery import Celery

from pgdurable_celery import context, tracing
from pgdurable_celery.errors import BadValue, ConfigurationError, GraphError, RunNotFound
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.graph.flow import Debounce, Flow, Limit, RateLike
from pgdurable_celery.graph.nodes import DurationLike, NodeLike, as_node
from pgdurable_celery.graph.refs import Ref
from pgdurable_celery.graph.values import Input, Value
from pgdurable_celery.runs import Run
from pgdurable_celery.settings import load_settings
from pgdurable_celery.store import limits, migrations, queries
from pgdurable_celery.store.connections import Database
from pgdurable_celery.store.gateway import Gateway
from pgdurable_celery.store.limits import LimitReport
from pgdurable_celery.store.queries import Query
from pgdurable_celery.worker import bootstep
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.schedules import Schedule

if TYPE_CHECKING:
    from pgdurable_celery.aio import AsyncDurable


@dataclass(frozen=True, eq=False)
class Workflow:
    """A named graph, checked once and started many times."""

    name: str
    envelope: str = field(repr=False)
    durable: Durable = field(repr=False)
    schedule: Schedule | None = None
    flow: Flow = field(default_factory=Flow, repr=False)

    def start(self, input: object = None, **options: Any) -> Run:
        """Takes what `Durable.start` does."""
        return self.durable.start(self, input, **options)

    def start_many(self, inputs: Iterable[object], **options: Any) -> list[Run]:
        """Takes what `Durable.start_many` does."""
        return self.durable.start_many(self, inputs, **options)


class Durable:
    """Durable workflows on a Celery app. Making one connects to nothing.

    Without `app`, it makes one from `broker_url` and `result_backend`; a program that only starts
    and watches runs needs neither. `connection` is used by every call that is not given one: a
    connection, or a function that returns the current one (or None).
    """

    def __init__(self, app: Celery | None = None, *, connection: object = None, **settings: Any) -> None:
        if not isinstance(app, Celery | None):
            raise ConfigurationError(
                "Durable takes a Celery app first; give a URL as Durable(app, database_url=...)"
            )
        self.settings = load_settings(**settings)
        self.app = app or self._make_app()
        self.workflows: dict[str, Workflow] = {}
        self._scheduled: dict[str, tuple[Schedule, str, Flow]] = {}
        self._gateway = Gateway(lambda: self._database, connection, self.settings.namespace, self.app)
        if getattr(self.app, "pgdurable", None):
            raise ConfigurationError(
                "this Celery app already has a Durable: make one, and import it where it is needed"
            )
        self.app.pgdurable = self  # type: ignore[attr-defined]
        bootstep.install(Runtime(self.app, self.settings, lambda: self._database), self._scheduled)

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
        return Database(self.settings.database_url)

    @functools.cached_property
    def aio(self) -> AsyncDurable:
        """The same client, for asyncio."""
        from pgdurable_celery.aio import AsyncDurable  # noqa: PLC0415 - it builds on this module

        return AsyncDurable(self._gateway)

    def migrate(self, to: int | None = None, *, operator_schema: str | None = None) -> migrations.Migrated:
        """Create or upgrade the schema. Safe to repeat, and to run while workers do."""
        return migrations.migrate(self._database, to, operator_schema)

    def workflow(
        self,
        name: str,
        graph: NodeLike,
        *,
        schedule: str | Schedule | None = None,
        timeout: DurationLike | None = None,
        priority: int = 0,
        fair_by: Ref | None = None,
        debounce: Debounce | None = None,
    ) -> Workflow:
        """Name a graph. With a `schedule`, workers start it at each tick, with `$input.tick`.

        Runs of a lower `priority` go first, and the values of `fair_by` take turns.
        """
        flow = Flow(priority, fair_by, debounce)
        if not isinstance(name, str) or not name or name in self.workflows:
            raise GraphError(f"a workflow needs a name of its own, and {name!r:.60} is not one")
        envelope = to_envelope(graph if timeout is None else as_node(graph).timeout(timeout))
        schedule = Schedule(schedule) if isinstance(schedule, str) else schedule
        if not isinstance(schedule, Schedule | None):
            raise GraphError(
                f'a schedule is a cron expression such as "30 2 * * *", or a Schedule, not {schedule!r:.60}'
            )
        if schedule:
            configs.Schedule.checked({"cron_expr": schedule.cron, "tz": schedule.tz})
            self._scheduled[name] = (schedule, envelope, flow)
        self.workflows[name] = Workflow(name, envelope, self, schedule, flow)
        return self.workflows[name]

    def start(
        self,
        graph: Workflow | NodeLike,
        input: object = None,
        *,
        label: str | None = None,
        key: str | None = None,
        attempts: int | None = None,
        timeout: DurationLike | None = None,
        reuse_key: bool = False,
        priority: int | None = None,
        connection: object = None,
    ) -> Run:
        """Start a run, which begins when the transaction commits.

        If a run already has the `key`, that one is returned and `created` is false; with
        `reuse_key`, only if it has not ended. `attempts` is for nodes without a retry policy.
        """
        options: dict[str, Any] = {
            "attempts": attempts,
            "timeout": timeout,
            "reuse_key": reuse_key,
            "priority": priority,
            "connection": connection,
        }
        return self.start_many(graph, [input], label=label, keys=[key], **options)[0]

    def start_many(
        self,
        graph: Workflow | NodeLike,
        inputs: Iterable[object],
        *,
        label: str | None = None,
        keys: Iterable[str | None] | None = None,
        attempts: int | None = None,
        timeout: DurationLike | None = None,
        reuse_key: bool = False,
        priority: int | None = None,
        connection: object = None,
    ) -> builtins.list[Run]:
        """Start one run for each input, in one round trip and one transaction."""
        query = start_query(
            self.app,
            graph,
            inputs,
            label=label,
            keys=keys,
            attempts=attempts,
            timeout=timeout,
            reuse_key=reuse_key,
            priority=priority,
        )
        return [
            Run(self._gateway, run_id, created=created)
            for run_id, created in self._gateway.ask(query, connection)
        ]

    def get(self, id: str | None = None, *, key: str | None = None, connection: object = None) -> Run:
        """The run with this id, or this role's run with this key. Raises `RunNotFound`."""
        return Run(self._gateway, found(self._gateway.ask(find_query(id, key), connection), id, key))

    def list(
        self,
        *,
        status: str | None = None,
        workflow: Workflow | str | None = None,
        label: str | None = None,
        parent: Run | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        undo_failed: bool | None = None,
        limit: int = 100,
        after: Run | None = None,
        connection: object = None,
    ) -> builtins.list[Run]:
        """Runs, newest first. For the next page, pass this one's last run as `after`."""
        only = queries.Filter(
            status,
            _name(workflow),
            label,
            parent.id if parent else None,
            since,
            until,
            undo_failed,
            after.id if after else None,
        )
        return [
            Run(self._gateway, each.id, known=each)
            for each in self._gateway.ask(queries.list_runs(only, limit), connection)
        ]

    def resume(
        self,
        *,
        workflow: Workflow | str | None = None,
        label: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        connection: object = None,
    ) -> builtins.list[Run]:
        """Resume the failed runs that match and can be, and return them."""
        only = queries.Filter(workflow=_name(workflow), label=label, since=since, until=until)
        return [
            Run(self._gateway, run_id) for run_id in self._gateway.ask(queries.resume_all(only), connection)
        ]

    def set_limit(
        self,
        name: Limit | str,
        concurrency: int | None = None,
        rate: RateLike | None = None,
        *,
        key: object = None,
        connection: object = None,
    ) -> None:
        """Change a limit's concurrency or rate, for all keys or for one. That wins over the code until it is reset."""
        self._gateway.ask(limits.set_(name, concurrency, rate, key), connection)

    def reset_limit(self, name: Limit | str, *, key: object = None, connection: object = None) -> bool:
        """Undo `set_limit` with that key. False if there was nothing to undo."""
        return self._gateway.ask(limits.reset(name, key), connection)

    def limits(
        self, name: Limit | str | None = None, *, connection: object = None
    ) -> builtins.list[LimitReport]:
        """For each limit and key, what is in use and what waits."""
        return self._gateway.ask(limits.report(name), connection)


def _name(workflow: Workflow | str | None) -> str | None:
    return workflow.name if isinstance(workflow, Workflow) else workflow


def start_query(
    app: Celery,
    graph: Workflow | NodeLike,
    inputs: Iterable[object],
    *,
    label: str | None = None,
    keys: Iterable[object] | None = None,
    attempts: int | None = None,
    timeout: DurationLike | None = None,
    reuse_key: bool = False,
    priority: int | None = None,
) -> Query[list[tuple[str, bool]]]:
    if isinstance(graph, Workflow) and timeout is not None:
        raise GraphError("a workflow's timeout is part of it: give timeout= to durable.workflow()")
    if (
        isinstance(graph, str)
        and len(graph.split()) == 1
        and graph.upper() not in {"VACUUM", "ANALYZE", "CHECKPOINT"}
    ):
        raise GraphError(f"a string is SQL; to start a workflow by name, pass durable.workflows[{graph!r}]")
    if isinstance(inputs, str | Mapping):
        raise BadValue("inputs must be a list, with one input for each run")
    name = graph.name if isinstance(graph, Workflow) else None
    envelope = (
        graph.envelope
        if isinstance(graph, Workflow)
        else to_envelope(graph if timeout is None else as_node(graph).timeout(timeout))
    )
    values = [Value.from_python(given, "input") for given in inputs]
    texts: Sequence[str | None] = (
        [None] * len(values) if keys is None else [_text(key, "the key") for key in keys]
    )
    if len(texts) != len(values):
        raise BadValue(f"there are {len(values)} inputs but {len(texts)} keys")
    with tracing.span(f"start {name or 'run'}", runs=len(values)) as trace:
        flow = graph.flow if isinstance(graph, Workflow) else Flow()
        starters, label = context.capture(app), _text(label, "the label")
        starts = [
            queries.Start(Input.of(value, starters), label, key, flow.of_start(value, priority))
            for value, key in zip(values, texts, strict=True)
        ]
        return queries.start(envelope, starts, name or None, attempts, reuse_key, trace)


def find_query(run_id: str | None, key: object) -> Query[str | None]:
    if (run_id is None) == (key is None):
        raise TypeError("get() takes either an id or key=")
    return queries.find(run_id and run_id.strip().lower(), _text(key, "the key"))


def found(answer: str | None, run_id: str | None, key: object) -> str:
    if answer is None:
        wanted = (
            f"key {key!r}" if run_id is None else f"id {run_id!r}; to find one by its key, use get(key=...)"
        )
        raise RunNotFound(f"this role has no run with the {wanted}")
    return answer


def _text(given: object, what: str) -> str | None:
    """A number or a UUID will do for a key."""
    return None if given is None else str(Value.from_python(str(given), what).data)
