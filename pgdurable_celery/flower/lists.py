"""The lists of runs, workflows, schedules and limits, and their controls."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import msgspec
from tornado import web

from pgdurable_celery import views
from pgdurable_celery.errors import BadValue, DurableError
from pgdurable_celery.flower.handlers import Action, Page
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store.clients import details, filters, operations
from pgdurable_celery.store.clients.filters import STATUSES, Conditions, Filter

PAGE = 50
#: Counting further would make the list slow, and tell nobody anything.
MAX_COUNT = 100_000
_SAMPLE = 2000
_FLAGS = {"top_level", "paused", "undo_failed"}
_TIMES = {"since", "until", "ended_since", "ended_until"}


class _Filtered(Page):
    @property
    def given(self) -> dict[str, str]:
        """The filter as the URL has it."""
        return {name: text for name in Filter.__annotations__ if (text := self.argument(name))}

    def filter(self) -> dict[str, Any]:
        return {name: _condition(name, text) for name, text in self.given.items()}

    def link(self, **changes: str | None) -> str:
        query = urlencode({name: text for name, text in (self.given | changes).items() if text})
        return str(self.reverse_url("workflows")) + (f"?{query}" if query else "")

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


def _condition(name: str, text: str) -> object:
    if name == "tags":
        pairs = [each.partition("=") for each in re.split(r",\s*(?=[^,=]+=)", text)]
        if not all(equals for _, equals, _ in pairs):
            raise BadValue("write tags as customer=7, with commas between them")
        return {key.strip(): tag.strip() for key, _, tag in pairs}
    if name in _TIMES:
        try:
            at = datetime.fromisoformat(text)
        except ValueError:
            raise BadValue(f"{text!r} is not a time such as 2030-01-31T09:00") from None
        return at if at.tzinfo else at.replace(tzinfo=UTC)
    return text not in {"0", "false"} if name in _FLAGS else text


class Runs(_Filtered):
    @web.authenticated
    async def get(self) -> None:
        page = await self.read(self._page)
        self.render("workflows.html", given=self.given, link=self.link, now=datetime.now(UTC), **page)

    def _page(self) -> dict[str, Any]:
        only, after = filters.conditions(self.filter()), self.argument("after")
        runs = self.gateway.ask(filters.list_runs(only, PAGE + 1, after))
        counts = self.counts({name: each for name, each in only.items() if name != "status"})
        has_failures = counts["failed"] != "0" and "failed" in only.get("status", STATUSES)
        return {
            "runs": runs[:PAGE],
            "older": self.link(after=runs[PAGE - 1].cursor) if runs[PAGE:] else None,
            "is_first_page": not after,
            "counts": counts,
            "causes": self.gateway.ask(filters.causes(only, _SAMPLE)) if has_failures else [],
            "workflows": sorted({*self.workflow_names(), *filter(None, [self.argument("workflow")])}),
        }


class ActOnAll(_Filtered, Action):
    """A bulk action. The first request only counts. The second has that count's time in `as_of`, and leaves out newer runs."""

    def act(self, *path: str) -> dict[str, object]:
        (action,), only, as_of = path, self.filter(), self.argument("as_of")
        if not filters.conditions(only):
            raise BadValue("choose some runs first: this does not act on every run there is")
        at = self.gateway.ask(operations.now()) if as_of is None else datetime.fromisoformat(as_of)
        only["until"] = min(at, only.get("until", at))
        words: list[Any] = []
        if action == "signal":
            words = [self.argument("name") or "", self.json_argument("data")]
            only["key"] = self.argument("key")
        elif action == "cancel":
            words = [self.argument("reason") or "Cancelled in Flower"]
        done = getattr(self.durable, action)(*words, **only, dry_run=as_of is None)
        if action == "upgrade":
            return {"count": len(done.upgraded), "as_of": at, "message": str(done)}
        message = None if as_of is None else f"Done for {len(done):,} run(s)."
        return {"count": len(done), "as_of": at, "message": message}


class Definitions(_Filtered):
    @web.authenticated
    async def get(self) -> None:
        self.render("workflows_definitions.html", link=self.link, **await self.read(self._page))

    def _page(self) -> dict[str, Any]:
        chosen, names = self.argument("name"), self.workflow_names()
        rows = [
            (name, self.counts({"workflow": name}), self.gateway.ask(details.times(name)))
            for name in names
            if chosen in {None, name}
        ]
        steps = views.steps_of(self.gateway.ask(details.graph(chosen, NodeReport))) if chosen else []
        drawn = msgspec.json.encode(steps).decode() if steps else None
        return {"rows": rows, "chosen": chosen, "steps": drawn}


class Schedules(Page):
    @web.authenticated
    async def get(self) -> None:
        found = await self.read(lambda: self.durable.schedules(limit=PAGE + 1, after=self.argument("after")))
        self.render("workflows_schedules.html", schedules=found[:PAGE], has_more=bool(found[PAGE:]))


class ActOnSchedule(Action):
    def act(self, *path: str) -> dict[str, object] | None:
        (action,), key = path, self.argument("schedule") or ""
        if action == "run":
            return {"go": self.reverse_url("workflow", self.durable.run_schedule(key).id)}
        change = {
            "pause": self.durable.pause_schedule,
            "resume": self.durable.resume_schedule,
            "delete": self.durable.unschedule,
        }
        if not change[action](key):
            raise DurableError("There is no such schedule any more.")
        return None


class Limits(Page):
    @web.authenticated
    async def get(self) -> None:
        found = sorted(await self.read(self.durable.limits), key=lambda each: -each.waiting)
        self.render("workflows_limits.html", limits=found[: 4 * PAGE], more=len(found[4 * PAGE :]))


class ActOnLimit(Action):
    def act(self, *path: str) -> None:
        name, key = self.argument("limit") or "", self.argument("limit_key")
        concurrency, rate = self.argument("concurrency"), self.argument("rate")
        if path == ("reset",):
            if not self.durable.reset_limit(name, key=key):
                raise DurableError(
                    "It has not been set for this key. To reset it for all keys, leave the key empty."
                )
        elif concurrency and not concurrency.isdecimal():
            raise BadValue("concurrency must be a whole number from 0 up")
        else:
            self.durable.set_limit(name, int(concurrency) if concurrency else None, rate, key=key)
