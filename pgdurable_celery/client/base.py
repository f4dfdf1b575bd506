"""The calls that `Durable` and `durable.aio` share."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Generic, TypeVar

from pgdurable_celery.client.calls import Client, call
from pgdurable_celery.client.runs import BaseRun, as_key
from pgdurable_celery.client.starts import Published, Workflow, start_query
from pgdurable_celery.errors import RunNotFound
from pgdurable_celery.graph.envelope import is_name
from pgdurable_celery.graph.flow import Limit, RateLike
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.store import limits, migrations, queries
from pgdurable_celery.store.limits import LimitReport

R = TypeVar("R", bound=BaseRun[Any])


class BaseDurable(Client, Generic[R]):
    workflows: dict[str, Workflow]
    _run_class: type[R]

    async def _start(
        self,
        graph: Workflow | Published | NodeLike,
        inputs: Iterable[object],
        connection: object = None,
        **options: Any,
    ) -> builtins.list[R]:
        graph = self._resolve(graph)
        started = await self._ask(start_query(self._gateway.app, graph, inputs, **options), connection)
        model = graph.result_model if isinstance(graph, Workflow) else None
        return [
            self._run_class(self._gateway, run_id, created=created, model=model)
            for run_id, created in started
        ]

    def _resolve(self, graph: Workflow | Published | NodeLike) -> Workflow | Published | NodeLike:
        if isinstance(graph, str) and graph in self.workflows:
            return self.workflows[graph]
        return Published(graph.strip()) if is_name(graph) else graph

    @call
    async def migrate(
        self, to: int | None = None, *, operator_schema: str | None = None
    ) -> migrations.Migrated:
        """Create or upgrade the schema. Safe to repeat, and to run while workers do."""
        return await self._block(
            functools.partial(migrations.migrate, self._gateway.database(), to, operator_schema)
        )

    @call
    async def start_workflow(
        self, /, name: str, input: object = None, *, key: object = None, **options: Any
    ) -> R:
        """`start`, for a workflow's name even if that reads as SQL."""
        return (
            await self._start(self.workflows.get(name) or Published(name), [input], keys=[key], **options)
        )[0]

    @call
    async def get(self, id: str | None = None, *, key: object = None, connection: object = None) -> R:
        """The run with this id, or this role's run with this key. Raises `RunNotFound`."""
        if (id is None) == (key is None):
            raise TypeError("get() takes either an id or key=")
        if found := await self._ask(
            queries.find(id and id.strip().lower(), as_key(key, "the key")), connection
        ):
            return self._run_class(self._gateway, found)
        wanted = f"key {key!r}" if id is None else f"id {id!r}; to find one by its key, use get(key=...)"
        raise RunNotFound(f"this role has no run with the {wanted}")

    @call
    async def list(
        self,
        *,
        status: queries.Status | None = None,
        workflow: Workflow | str | None = None,
        label: str | None = None,
        parent: BaseRun | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        undo_failed: bool | None = None,
        limit: int = 100,
        after: BaseRun | None = None,
        connection: object = None,
    ) -> builtins.list[R]:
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
            self._run_class(self._gateway, each.id, known=each)
            for each in await self._ask(queries.list_runs(only, limit), connection)
        ]

    @call
    async def resume(
        self,
        *,
        workflow: Workflow | str | None = None,
        label: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        connection: object = None,
    ) -> builtins.list[R]:
        """Resume the failed runs that match and can be, and return them."""
        only = queries.Filter(workflow=_name(workflow), label=label, since=since, until=until)
        return [
            self._run_class(self._gateway, run_id)
            for run_id in await self._ask(queries.resume_all(only), connection)
        ]

    @call
    async def set_limit(
        self,
        name: Limit | str,
        concurrency: int | None = None,
        rate: RateLike | None = None,
        *,
        key: object = None,
        connection: object = None,
    ) -> None:
        """Change a limit's concurrency or rate, for all keys or for one. That wins over the code until it is reset."""
        await self._ask(limits.set_(name, concurrency, rate, key), connection)

    @call
    async def reset_limit(self, name: Limit | str, *, key: object = None, connection: object = None) -> bool:
        """Undo `set_limit` with that key. False if there was nothing to undo."""
        return await self._ask(limits.reset(name, key), connection)

    @call
    async def limits(
        self, name: Limit | str | None = None, *, connection: object = None
    ) -> builtins.list[LimitReport]:
        """For each limit and key, what is in use and what waits."""
        return await self._ask(limits.report(name), connection)


def _name(workflow: Workflow | str | None) -> str | None:
    return workflow.name if isinstance(workflow, Workflow) else workflow
