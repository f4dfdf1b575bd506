"""The lists of runs, workflows, schedules and limits."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

import msgspec
from tornado import web

from pgdurable_celery import views
from pgdurable_celery.errors import BadValue
from pgdurable_celery.flower.filtering import MAX_COUNT, Filtered
from pgdurable_celery.flower.handlers import Page
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store.clients import definitions, filters, limits, operations, schedules
from pgdurable_celery.store.clients.filters import STATUSES, Conditions

PAGE = 50
_SAMPLE = 2000


class _Counting(Filtered):
    def counts(self, only: Conditions) -> dict[str, str]:
        """Count by status. A filter with few matches is the slowest to scan, so those are counted in a single pass."""
        found = self.gateway.ask(filters.sample(only, _SAMPLE))
        if sum(found.values()) == _SAMPLE:
            found = {
                status: self.gateway.ask(filters.count(only | {"status": [status]}, MAX_COUNT))
                for status in STATUSES
            }
        return {
            status: f"{found.get(status, 0):,}{'+' * (found.get(status) == MAX_COUNT)}" for status in STATUSES
        }

    def workflow_names(self) -> list[str]:
        return sorted(
            {*self.gateway.ask(operations.workflow_names()), *self.gateway.ask(filters.published_names())}
        )


class Runs(_Counting):
    @web.authenticated
    async def get(self) -> None:
        page = await self.read(self._page)
        self.render("workflows.html", given=self.given, link=self.link, now=datetime.now(UTC), **page)

    def _page(self) -> dict[str, Any]:
        workflows = sorted({*self.workflow_names(), *filter(None, [self.argument("workflow")])})
        try:
            only, after = self.conditions(), self.argument("after")
        except BadValue as mistake:
            return {"workflows": workflows, "mistake": str(mistake)}
        runs = self.gateway.ask(filters.list_runs(only, PAGE + 1, after))
        counts = self.counts({name: each for name, each in only.items() if name != "status"})
        has_failures = counts["failed"] != "0" and "failed" in only.get("status", STATUSES)
        return {
            "workflows": workflows,
            "mistake": None,
            "runs": runs[:PAGE],
            "older": self.link(after=runs[PAGE - 1].cursor) if runs[PAGE:] else None,
            "is_first_page": not after,
            "counts": counts,
            "causes": self.gateway.ask(filters.causes(only, _SAMPLE)) if has_failures else [],
        }


class Definitions(_Counting):
    @web.authenticated
    async def get(self) -> None:
        self.render("workflows_definitions.html", link=self.link, **await self.read(self._page))

    def _page(self) -> dict[str, Any]:
        chosen, text, after = self.argument("name"), self.argument("find") or "", self.argument("after") or ""
        found = [
            name
            for name in self.workflow_names()
            if chosen in {None, name} and text.casefold() in name.casefold()
        ]
        names = [name for name in found if name > after]
        rows = [
            (name, self.counts({"workflow": name}), self.gateway.ask(definitions.times(name)))
            for name in names[:PAGE]
        ]
        steps = views.steps_of(self.gateway.ask(definitions.graph(chosen, NodeReport))) if chosen else []
        drawn = msgspec.json.encode(steps).decode() if steps else None
        following = names[PAGE - 1] if names[PAGE:] else None
        return {"rows": rows, "chosen": chosen, "steps": drawn, "count": len(found), "following": following}


class Schedules(Page):
    @web.authenticated
    async def get(self) -> None:
        query = schedules.search(self.argument("find") or "", PAGE + 1, self.exact_argument("after", str))
        found = await self.read(lambda: self.gateway.ask(query))
        following = (
            msgspec.json.encode(found.schedules[PAGE - 1].key).decode() if found.schedules[PAGE:] else None
        )
        self.render(
            "workflows_schedules.html",
            schedules=found.schedules[:PAGE],
            count=found.count,
            following=following,
        )


class Limits(Page):
    @web.authenticated
    async def get(self) -> None:
        start = self.exact_argument("after", tuple[str, str | None])
        query = limits.search(
            self.argument("find") or "", PAGE + 1, start, only_waiting=bool(self.argument("waiting"))
        )
        found = await self.read(lambda: self.gateway.ask(query))
        following = next(
            (msgspec.json.encode([each.name, each.key]).decode() for each in found.limits[PAGE:]), None
        )
        self.render(
            "workflows_limits.html", limits=found.limits[:PAGE], count=found.count, following=following
        )
