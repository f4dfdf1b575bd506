"""The client for asyncio: `durable.aio`.

`connection=` takes psycopg's `AsyncConnection`, or SQLAlchemy's `AsyncSession` or
`AsyncConnection`. Without one, each call runs in a thread.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from pgdurable_celery.durable import Workflow, find_query, found, start_query
from pgdurable_celery.graph.flow import Limit, RateLike
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.runs import LIVE, NOT_GIVEN, BaseRun, Run, Timeout
from pgdurable_celery.store import limits, queries
from pgdurable_celery.store.gateway import Gateway
from pgdurable_celery.store.limits import LimitReport
from pgdurable_celery.store.queries import Query, RunEnd


class AsyncRun(BaseRun):
    """A `Run` whose methods are awaited."""

    async def _ask(self, query: Query[Any], connection: object = None) -> Any:
        return self._found(await self._gateway.ask_async(query, connection))

    async def status(self, *, connection: object = None) -> str:
        return str(await self._ask(queries.status(self.id), connection))

    async def wait(self, timeout: Timeout = None) -> str:
        return (await self._wait(timeout)).status

    async def result(self, timeout: Timeout = None) -> Any:
        return self._result_of(await self._wait(timeout))

    async def _wait(self, timeout: Timeout) -> RunEnd:
        began = time.monotonic()
        end: RunEnd
        while (end := await self._ask(queries.end(self.id))).status in LIVE:
            await asyncio.sleep(self._pause(end, began, timeout))
        return end

    async def signal(self, name: str, data: object = None, *, connection: object = None) -> bool:
        return bool(await self._ask(self._signal(name, data), connection))

    async def cancel(
        self, reason: str = "Cancelled by user", *, undo: bool = True, connection: object = None
    ) -> bool:
        return bool(await self._ask(queries.cancel(self.id, reason, undo), connection))

    async def resume(self, *, result: object = NOT_GIVEN, connection: object = None) -> AsyncRun:
        await self._ask(self._resume(result), connection)
        return self

    async def nodes(self) -> Any:
        return await asyncio.to_thread(Run(self._gateway, self.id).nodes)

    async def explain(self) -> str:
        return await asyncio.to_thread(Run(self._gateway, self.id).explain)


class AsyncDurable:
    """Its methods take what those of `Durable` do."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def start(
        self, graph: Workflow | NodeLike, input: object = None, *, key: str | None = None, **options: Any
    ) -> AsyncRun:
        return (await self.start_many(graph, [input], keys=[key], **options))[0]

    async def start_many(
        self,
        graph: Workflow | NodeLike,
        inputs: Iterable[object],
        *,
        connection: object = None,
        **options: Any,
    ) -> list[AsyncRun]:
        started = await self._gateway.ask_async(
            start_query(self._gateway.app, graph, inputs, **options), connection
        )
        return [AsyncRun(self._gateway, run_id, created=created) for run_id, created in started]

    async def get(
        self, id: str | None = None, *, key: str | None = None, connection: object = None
    ) -> AsyncRun:
        return AsyncRun(
            self._gateway, found(await self._gateway.ask_async(find_query(id, key), connection), id, key)
        )

    async def set_limit(
        self,
        name: Limit | str,
        concurrency: int | None = None,
        rate: RateLike | None = None,
        *,
        key: object = None,
        connection: object = None,
    ) -> None:
        await self._gateway.ask_async(limits.set_(name, concurrency, rate, key), connection)

    async def reset_limit(self, name: Limit | str, *, key: object = None, connection: object = None) -> bool:
        return await self._gateway.ask_async(limits.reset(name, key), connection)

    async def limits(
        self, name: Limit | str | None = None, *, connection: object = None
    ) -> list[LimitReport]:
        return await self._gateway.ask_async(limits.report(name), connection)
