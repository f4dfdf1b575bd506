"""What all the pages share: reading off Flower's event loop, errors, and who may act."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import psycopg
from flower.views import BaseHandler
from tornado import web

from pgdurable_celery.client.durable import Durable
from pgdurable_celery.errors import BadValue, DatabaseUnavailable, DurableError, GraphError, RunNotFound
from pgdurable_celery.flower import texts
from pgdurable_celery.graph.values import Value, read_json
from pgdurable_celery.store.database.translation import translated

T = TypeVar("T")

#: For how long a page waits for the database.
PATIENCE = 8
# Not the loop's own threads, which Flower needs even when these are all stuck behind a lock.
_threads = ThreadPoolExecutor(8, "pgdurable-pages")


async def in_thread(work: Callable[[], T], patience: float | None) -> T:
    try:
        return await asyncio.wait_for(asyncio.get_running_loop().run_in_executor(_threads, work), patience)
    except TimeoutError:
        raise DatabaseUnavailable(f"PostgreSQL has not answered in {patience} s") from None


class Page(BaseHandler):  # type: ignore[misc]
    def initialize(self, durable: Durable) -> None:
        self.durable = durable
        self.gateway = durable._gateway

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.clear_header("Access-Control-Allow-Origin")
        self.set_header("Cache-Control", "no-store")  # Or Back would show a status that is out of date.

    def get_template_namespace(self) -> dict[str, Any]:
        space: dict[str, Any] = super().get_template_namespace()
        return space | {"texts": texts, "refusal": self.refusal}

    def argument(self, name: str) -> str | None:
        given: str | None = self.get_argument(name, None, escape=False)  # The templates escape.
        return given or None

    def json_argument(self, name: str) -> Value | None:
        """Read an argument as JSON, keeping every digit that was typed."""
        try:
            return Value(read_json(text)) if (text := self.argument(name)) else None
        except BadValue as error:
            raise web.HTTPError(
                400,
                "That is not valid JSON. Put text in double quotes. (%s)",
                error.args[0].partition(": ")[2] or error,
            ) from None

    def exact_argument(self, name: str, kind: Any) -> Any:
        """One that a page has written as JSON, so that an empty text or a space at its end is kept."""
        try:
            return msgspec.json.decode(self.argument(name) or "null", type=kind | None)
        except msgspec.DecodeError:
            raise web.HTTPError(400, "This address is damaged: go back, and reload the page.") from None

    async def read(self, query: Callable[[], T], patience: float | None = PATIENCE) -> T:
        try:
            return await in_thread(query, patience)
        except RunNotFound:
            raise web.HTTPError(
                404, "There is no such run. It may have been deleted, or belong to another role."
            ) from None
        except (DatabaseUnavailable, psycopg.OperationalError) as error:
            raise web.HTTPError(
                503, "The database cannot be reached: %s", str(error).partition("\n")[0]
            ) from None
        except DurableError as error:
            raise web.HTTPError(
                400 if isinstance(error, BadValue | GraphError) else 409, "%s", error
            ) from None

    @contextlib.contextmanager
    def transaction(self, mode: str = "READ COMMITTED") -> Iterator[psycopg.Connection[Any]]:
        with (
            translated(),
            self.gateway.database().session(is_for_engine=False) as session,
            session.connection.transaction(),
        ):
            # The planner overrates the history's queries, and would spend seconds on compiling them.
            session.execute(f"SET TRANSACTION ISOLATION LEVEL {mode}", "SET LOCAL jit = off")
            yield session.connection

    def write_json(self, data: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(msgspec.json.encode(data))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        """A browser gets a page that keeps retrying. A script gets the text."""
        error = kwargs.get("exc_info", [None, None])[1]
        if not (isinstance(error, web.HTTPError) and status_code in {400, 404, 409, 503}):
            super().write_error(status_code, **kwargs)
        elif "text/html" in self.request.headers.get("Accept", ""):
            self.render("workflows_problem.html", problem=error.get_message(), is_passing=status_code == 503)
        else:
            self.set_header("Content-Type", "text/plain; charset=UTF-8")
            self.finish(error.get_message())

    @property
    def refusal(self) -> str | None:
        """Why the buttons are off, by the rules that Flower has for its own."""
        options = self.application.options
        if options.read_only:
            return "Flower is in read-only mode."
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            return "To act on runs, give Flower a login, or set FLOWER_UNAUTHENTICATED_API=1."
        return None
