"""The calls that `Durable` and `durable.aio` share."""

from __future__ import annotations

import builtins
import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from pgdurable_celery.client.calls import call
from pgdurable_celery.client.many import ManyRuns, R
from pgdurable_celery.client.origins import origin_of
from pgdurable_celery.client.runs import as_key
from pgdurable_celery.client.starts import Published, Signal, StartManyOptions, Workflow, start_query
from pgdurable_celery.errors import RunNotFound
from pgdurable_celery.graph.definitions import Definition
from pgdurable_celery.graph.envelope import is_name
from pgdurable_celery.graph.flow import Limit, RateLike, Tags, checked_tags
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.graph.schedule import Schedule, ScheduleLike
from pgdurable_celery.store import migrations
from pgdurable_celery.store.clients import filters, limits, queries, schedules
from pgdurable_celery.store.clients.limits import LimitReport
from pgdurable_celery.store.clients.schedules import ScheduleReport
from pgdurable_celery.store.workers import tasks


class BaseDurable(ManyRuns[R]):
    workflows: dict[str, Workflow]

    async def _start(
        self,
        graph: Workflow | Published | NodeLike,
        inputs: Iterable[object],
        connection: object = None,
        signal: Signal | None = None,
        **options: Any,
    ) -> builtins.list[R]:
        for name in options.keys() - StartManyOptions.__annotations__:
            raise TypeError(
                f"a start has no option {name!r}; pass the input as one value, as in start({{{name!r}: ...}})"
            )
        graph = self._resolve(graph)
        if not isinstance(signal, Signal | None):
            raise TypeError(f"signal= is a Signal, such as Signal('paid', data), not {signal!r:.60}")
        query = start_query(self._gateway, graph, inputs, **options)
        started = await self._ask(signal.after(query) if signal else query, connection)
        model = graph.result_model if isinstance(graph, Workflow) else None
        return [
            self._run_class(
                self._gateway, each.id, created=each.is_new, signalled=each.is_signalled, model=model
            )
            for each in started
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
        return await self._block(lambda: migrations.migrate(self._gateway.database(), to, operator_schema))

    @call
    async def start_workflow(
        self, /, name: str, input: object = None, *, key: object = None, **options: Any
    ) -> R:
        """Start a workflow by its name. Unlike `start`, this never takes the name for a SQL statement."""
        workflow = self.workflows.get(name) or Published(name)
        return (await self._start(workflow, [input], keys=[key], **options))[0]

    @call
    async def get(
        self, id: str | None = None, *, key: object = None, task_id: object = None, connection: object = None
    ) -> R:
        """The run with this id, or this role's run with this key or with a task of this Celery id. Raises `RunNotFound`."""
        if [id, key, task_id].count(None) != 2:
            raise TypeError("get() takes either an id, key= or task_id=")
        if task_id is not None and not (id := await self._ask(tasks.find(str(task_id).strip()), connection)):
            raise RunNotFound(f"this role has no run with the task {task_id!r}; is that task adopted?")
        text = as_key(key, "the key")
        found = await self._ask(queries.find(id and id.strip().lower(), text), connection)
        known = await self._ask(filters.state(found), connection) if found else None
        if known and known.keeps_to_tenant and id is None:
            found = await self._ask(queries.holder(text, origin_of(self._gateway)), connection)
            if found and found != known.id:
                known = await self._ask(filters.state(found), connection)
        if found:
            return self._run_class(self._gateway, found, known=known)
        wanted = f"key {key!r}" if id is None else f"id {id!r}; to find one by its key, use get(key=...)"
        raise RunNotFound(
            f"this role has no run with the {wanted}" + "; only another tenant has" * bool(known)
        )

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

    @call
    async def schedule(
        self,
        workflow: Workflow[Any, Any] | str,
        when: ScheduleLike,
        *,
        key: object = None,
        input: object = None,
        tags: Tags | None = None,
        connection: object = None,
    ) -> str:
        """Start the workflow's current definition at each tick. It replaces any schedule with this key, which is returned.

        The key is by default the workflow's name, and the input `{"tick": ...}`.
        """
        known = self.workflows.get(workflow) if isinstance(workflow, str) else workflow
        name, times = known.name if known else workflow, Schedule.of(when, self._gateway.app.conf.timezone)
        stored = None if input is None else (known or Definition(str(name), "")).for_later(input)
        fields = dataclasses.asdict(times) | {
            "workflow": name,
            "key": as_key(name if key is None else key, "the key"),
            "input": stored,
            "caller": origin_of(self._gateway),
            "tags": checked_tags(tags) or None,
            "next_tick": times.next_tick(time.time()),
        }
        return await self._ask(schedules.put(fields), connection)

    @call
    async def unschedule(self, key: object, *, connection: object = None) -> bool:
        """Delete a schedule. Returns False if there is none with this key."""
        return await self._ask(schedules.change(str(key), "delete", origin_of(self._gateway)), connection)

    @call
    async def pause_schedule(self, key: object, *, connection: object = None) -> bool:
        return await self._ask(schedules.change(str(key), "pause", origin_of(self._gateway)), connection)

    @call
    async def resume_schedule(self, key: object, *, connection: object = None) -> bool:
        """End a schedule's pause. The ticks that came during the pause start nothing."""
        return await self._ask(schedules.change(str(key), "resume", origin_of(self._gateway)), connection)

    @call
    async def run_schedule(self, key: object, *, connection: object = None) -> R:
        """Start a run now, as a tick would."""
        started = await self._ask(schedules.run_now(str(key), origin_of(self._gateway)), connection)
        return self._run_class(self._gateway, started, created=True)

    @call
    async def schedules(
        self,
        workflow: Workflow[Any, Any] | str | None = None,
        *,
        limit: int | None = None,
        after: str | None = None,
        connection: object = None,
    ) -> builtins.list[ScheduleReport]:
        """Schedules, in the order of their keys. For the next page, pass this one's last key as `after`."""
        name = workflow.name if isinstance(workflow, Workflow) else workflow
        return await self._ask(schedules.report(name, limit, after, origin_of(self._gateway)), connection)
