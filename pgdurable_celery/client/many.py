"""The calls that take a filter of runs."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any, Generic, TypeVar, Unpack

from pgdurable_celery.client import resuming, upgrades
from pgdurable_celery.client.calls import Client, call
from pgdurable_celery.client.origins import origin_of
from pgdurable_celery.client.runs import BaseRun, as_key, as_match
from pgdurable_celery.client.upgrades import Target, UpgradeReport
from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph.envelope import Named
from pgdurable_celery.graph.nodes import NodeLike
from pgdurable_celery.graph.sizes import MAX_SIGNAL
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients import filters
from pgdurable_celery.store.clients.filters import Filter
from pgdurable_celery.store.clients.queries import LIVE

R = TypeVar("R", bound=BaseRun[Any])

#: The runs in one batch. Each batch is a transaction of its own, unless the call is given a connection.
_BATCH = 200


class Bulk(Filter, total=False):
    #: Change nothing, and return what would be acted on.
    dry_run: bool
    #: Called after each batch, with how many runs have been looked at and how many there are.
    progress: Callable[[int, int], object] | None
    connection: object


def _conditions(client: Client, given: Filter) -> filters.Conditions:
    return filters.conditions(given, origin_of(client._gateway) if given.get("schedule") else None)


class _Job:
    """One bulk action's filter, and how it is to be done."""

    def __init__(self, client: Client, action: str, given: Bulk, statuses: list[str] | None) -> None:
        self.action, self.seen = action, 0
        self.dry_run, self.progress = given.pop("dry_run", False), given.pop("progress", None)
        self.connection = given.pop("connection", None)
        self.only = _conditions(client, given)
        if not self.only:
            raise BadValue(
                f"the filter is empty, so this would {action} every run; give at least one condition, such as workflow="
            )
        if statuses:
            self.only["status"] = [each for each in statuses if each in self.only.get("status", statuses)]


class ManyRuns(Client, Generic[R]):
    """Each bulk action returns the runs that it has acted on."""

    _run_class: type[R]

    @call
    async def list(
        self,
        *,
        limit: int = 100,
        after: BaseRun | str | None = None,
        connection: object = None,
        **only: Unpack[Filter],
    ) -> builtins.list[R]:
        """Runs, newest first. For the next page, pass this one's last run, or its `info.cursor`, as `after`."""
        if isinstance(after, BaseRun):
            after = (after.info or after._found(await self._ask(filters.state(after.id), connection))).cursor
        found = await self._ask(filters.list_runs(_conditions(self, only), limit, after), connection)
        return [self._run_class(self._gateway, each.id, known=each) for each in found]

    @call
    async def count(self, *, connection: object = None, **only: Unpack[Filter]) -> int:
        return await self._ask(filters.count(_conditions(self, only)), connection)

    @call
    async def signal(
        self,
        /,
        name: str,
        data: object = None,
        *,
        match: object = None,
        key: object = None,
        keep: bool = True,
        **only: Unpack[Bulk],
    ) -> builtins.list[R]:
        how = {
            "name": name,
            "value": Value.from_python(data, "the signal's data", limit=MAX_SIGNAL),
            "match": as_match(match),
        }
        return await self._act(
            _Job(self, "signal", only, [*LIVE]), **how, key=as_key(key, "the key"), keep=keep
        )

    @call
    async def pause(self, **only: Unpack[Bulk]) -> builtins.list[R]:
        return await self._act(_Job(self, "pause", only, [*LIVE]))

    @call
    async def resume(self, **only: Unpack[Bulk]) -> builtins.list[R]:
        """Resume the matching runs that are paused, or that have failed and can go on."""
        job = _Job(self, "resume", only, [*LIVE, "failed"])
        if not job.dry_run:
            await resuming.forget_failures(self, job.only, job.connection)
        return await self._act(job)

    @call
    async def cancel(
        self, /, reason: str = "Cancelled by user", *, undo: bool = True, **only: Unpack[Bulk]
    ) -> builtins.list[R]:
        """A match that is cancelled along with its parent is not listed."""
        return await self._act(_Job(self, "cancel", only, [*LIVE]), reason=reason, undo=undo)

    @call
    async def delete(self, *, cancel: bool = False, **only: Unpack[Bulk]) -> builtins.list[R]:
        """Erase the matching runs that have ended, with their descendants. With `cancel`, erase the live ones too."""
        return await self._act(_Job(self, "delete", only, None), cancel=cancel)

    @call
    async def upgrade(self, /, to: Named | NodeLike | None = None, **only: Unpack[Bulk]) -> UpgradeReport:
        """Move the matching runs that are live or have failed to another graph, by default their workflow's current definition.

        That is the one that workers have published, unless `workflow=` is given the workflow itself.
        """
        if to is None and isinstance(workflow := only.get("workflow"), Named):
            to = workflow
        job, report, after = _Job(self, "upgrade", only, [*LIVE, "failed"]), UpgradeReport(), None
        fixed = None if to is None else await upgrades.target_of(self, to, job.connection)
        total = await self._total(job)
        while page := await self._ask(filters.list_runs(job.only, _BATCH, after), job.connection):
            for name in {None if fixed else each.workflow for each in page}:
                ids = [each.id for each in page if fixed or each.workflow == name]
                if target := fixed or await self._current(name, ids, report, job):
                    await upgrades.upgrade(
                        self, ids, target, report, dry_run=job.dry_run, connection=job.connection
                    )
            after = page[-1].cursor
            self._tell(job, len(page), total)
        return report

    async def _current(
        self, name: str | None, ids: builtins.list[str], report: UpgradeReport, job: _Job
    ) -> Target | None:
        if name in await self._ask(filters.published_names(), job.connection):
            return await upgrades.target_of(self, None, job.connection, name)
        if name and job.only.get("workflow") == name:
            raise GraphError(
                f"no worker has published a workflow named {name!r}; start one, or pass the workflow itself"
            )
        why = f"no worker has published the workflow {name!r}" if name else "the run has no workflow"
        report.refused.setdefault(why, []).extend(ids)
        return None

    async def _act(self, job: _Job, **how: object) -> builtins.list[R]:
        ids, total, after = [], await self._total(job), None
        while True:
            query = filters.act(job.action, job.only, how | {"dry_run": job.dry_run}, _BATCH, after)
            batch = await self._ask(query, job.connection)
            ids += batch.ids
            self._tell(job, batch.seen, total)
            if not (after := batch.cursor):
                return [self._run_class(self._gateway, each) for each in dict.fromkeys(ids)]

    async def _total(self, job: _Job) -> int:
        return await self._ask(filters.count(job.only), job.connection) if job.progress else 0

    def _tell(self, job: _Job, seen: int, total: int) -> None:
        job.seen += seen
        if job.progress and seen:
            job.progress(job.seen, max(total, job.seen))
