"""The handlers of the Workflows tab."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
from flower.views import BaseHandler
from tornado import web

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.errors import DatabaseUnavailable, DurableError, RunNotFound
from pgdurable_celery.reporting.reports import AttemptReport
from pgdurable_celery.store import filters, operations, queries
from pgdurable_celery.views import view

T = TypeVar("T")

PAGE = 50
#: Counting further would make the list slow, and tell nobody anything.
MAX_COUNT = 100_000
_MAX_RESULT = 20_000


class _Page(BaseHandler):  # type: ignore[misc]
    def initialize(self, durable: Durable) -> None:
        self.durable = durable
        self.gateway = durable._gateway

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.clear_header("Access-Control-Allow-Origin")

    def argument(self, name: str) -> str | None:
        given: str | None = self.get_argument(name, None, escape=False)  # The templates escape.
        return given or None

    async def read(self, query: Callable[[], T]) -> T:
        """Off the event loop, which also takes in Celery's events."""
        try:
            return await asyncio.to_thread(query)
        except DurableError as error:
            status = {RunNotFound: 404, DatabaseUnavailable: 503}.get(type(error), 409)
            raise web.HTTPError(status, "%s", error) from None

    def write_json(self, data: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(msgspec.json.encode(data))

    @property
    def refusal(self) -> str | None:
        """Why the buttons are off, by the rules that Flower has for its own."""
        options = self.application.options
        if options.read_only:
            return "Flower is in read-only mode."
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            return "To act on runs, give Flower a login, or set FLOWER_UNAUTHENTICATED_API=1."
        return None


class Runs(_Page):
    @web.authenticated
    async def get(self) -> None:
        only = {name: self.argument(name) for name in ("status", "workflow", "search")}
        page = filters.list_runs(filters.conditions(only), PAGE + 1, self.argument("after"))
        asked: list[queries.Query[Any]] = [page, operations.counts(MAX_COUNT), operations.workflow_names()]
        runs, counts, workflows = await self.read(lambda: [self.gateway.ask(query) for query in asked])

        def link(**changes: str | None) -> str:
            return "?" + urlencode({name: given for name, given in (only | changes).items() if given})

        self.render(
            "workflows.html",
            runs=runs[:PAGE],
            older=link(after=runs[PAGE - 1].cursor) if runs[PAGE:] else None,
            is_first_page=not self.argument("after"),
            counts={status: f"{count:,}{'+' * (count == MAX_COUNT)}" for status, count in counts.items()},
            workflows=workflows,
            only=only,
            link=link,
            took=_took,
            utc=UTC,
        )


def _took(run: queries.RunState) -> str:
    seconds = ((run.ended_at or datetime.now(UTC)) - run.created_at).total_seconds()
    size, unit = next(
        each for each in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(seconds, 1) >= each[0]
    )
    return f"{seconds / size:.1f} {unit}" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


class OneRun(_Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        await self.read(lambda: self.durable.get(run_id))
        self.render("workflow.html", run_id=run_id, refusal=self.refusal)


class State(_Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.write_json(await self.read(lambda: view(self.durable.get(run_id))))


class OneNode(_Page):
    @web.authenticated
    async def get(self, run_id: str, node_id: str) -> None:
        nodes, attempts = await self.read(
            lambda: (
                self.durable.get(run_id).nodes(),
                self.gateway.ask(operations.last_attempts(run_id, node_id, AttemptReport)),
            )
        )
        node = next((each for each in nodes if each.node_id == node_id), None)
        if node is None:
            raise web.HTTPError(404, "the run has no such node")
        result = (
            json.dumps(node.result, indent=2, ensure_ascii=False)
            if node.inferred_status == "completed"
            else None
        )
        self.write_json(
            {
                "sql": node.query
                if node.node_type == "SQL"
                else None,  # Other settings may hold credentials.
                "result": result and result[:_MAX_RESULT],
                "error": node.result if node.inferred_status == "failed" else None,
                "stamp": node.status_details and node.status_details.get("execution_id"),
                "attempts": attempts,
            }
        )


class Action(_Page):
    def check_xsrf_cookie(self) -> None:
        """Always with the token, which Flower asks for only under OAuth."""
        super().check_xsrf_cookie()
        web.RequestHandler.check_xsrf_cookie(self)

    @web.authenticated
    async def post(self, run_id: str, action: str) -> None:
        if self.refusal:
            raise web.HTTPError(403, self.refusal)
        try:
            data = [json.loads(text)] if (text := self.argument("data")) else []
        except ValueError as error:
            raise web.HTTPError(400, "That is not valid JSON: %s", error) from None
        run = await self.read(lambda: self.durable.get(run_id))
        act = {
            "signal": lambda: run.signal(self.argument("name") or "", *data),
            "cancel": lambda: run.cancel(self.argument("reason") or "Cancelled in Flower"),
            "resume": lambda: run.resume(result=data[0]) if data else run.resume(),
        }[action]
        if not await self.read(act):
            raise web.HTTPError(409, "The run has ended already.")
        self.write_json({})
