"""Running an HTTP node.

Error trackers and tracers read this thread's frames, exceptions and httpx requests, so no secret is
revealed in it. The exchange has a thread of its own, from which only masked text comes back.
"""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future

import httpcore
import httpx

from pgdurable_celery.activities.http.connection import Line
from pgdurable_celery.activities.http.errors import (
    HttpBlocked,
    HttpError,
    HttpStatusError,
    HttpTimeout,
    retry_after,
)
from pgdurable_celery.activities.http.exchange import Reply, exchange
from pgdurable_celery.activities.http.secrets import MASK, shown_url
from pgdurable_celery.engine.calls import HttpCall
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.values import Value
from pgdurable_celery.settings import Settings

__all__ = ["HttpBlocked", "HttpError", "HttpStatusError", "HttpTimeout", "envelope", "run"]


def run(call: HttpCall, settings: Settings) -> Value:
    began, transport = time.monotonic(), _Transport(call, settings)
    try:
        url = httpx.URL(shown_url(call))
    except httpx.InvalidURL:
        url = httpx.URL(MASK)
    reply: Reply = transport.handle_request(httpx.Request(call.method, url)).extensions["reply"]
    if reply.complaint is not None:
        failure = HttpStatusError(
            f"HTTP {call.method} {shown_url(call)} returned {reply.status}: {reply.complaint}"
        )
        failure.retry_after, failure.is_final = retry_after(reply.headers), reply.is_final
        raise failure
    return envelope(reply.status, reply.body, reply.encoding, reply.headers, time.monotonic() - began)


def envelope(status: int, body: str, encoding: str, headers: dict[str, str], seconds: float) -> Value:
    fields = {
        "status": status,
        "body": body,
        "encoding": encoding,
        "headers": headers,
        "ok": httpx.codes.is_success(status),
        "duration_ms": round(seconds * 1000),
    }
    return Value(fields, Shape(is_response=True))


class _Transport(httpx.HTTPTransport):
    """Instrumentation wraps httpx's `handle_request`, so it traces the masked request that this is given."""

    def __init__(self, call: HttpCall, settings: Settings) -> None:
        self._pool = _Sender(call, settings)  # type: ignore[assignment]


class _Sender:
    """Takes the place of httpx's connection pool, and has the real request sent."""

    def __init__(self, call: HttpCall, settings: Settings) -> None:
        self._call = call
        self._settings = settings

    def handle_request(self, masked: httpcore.Request) -> httpcore.Response:
        call, line = self._call, Line(self._call.timeout)
        outcome: Future[Reply] = Future()
        trace_headers = httpx.Headers(masked.headers)  # Instrumentation has added them.
        threading.Thread(
            target=self._exchange, args=(trace_headers, line, outcome), name="pgdurable-http", daemon=True
        ).start()
        try:
            reply = outcome.result(call.timeout)
        except TimeoutError:
            route = ", through http_proxy" if self._settings.http_proxy else ""
            raise HttpTimeout(
                f"HTTP timeout after {call.timeout:g}s: {call.method} {shown_url(call)}{route}"
            ) from None
        finally:
            line.cut()
        return httpcore.Response(
            reply.status,
            headers=[(name.encode(), text.encode()) for name, text in reply.headers.items()],
            extensions={"reply": reply},
        )

    def _exchange(self, trace_headers: httpx.Headers, line: Line, outcome: Future[Reply]) -> None:
        """Errors are made anew, since the tracebacks and causes of those raised here hold secrets."""
        try:
            outcome.set_result(exchange(self._call, self._settings, trace_headers, line))
        except DurableError as error:
            outcome.set_exception(type(error)(str(error)))
        except (httpcore.TimeoutException, TimeoutError):
            outcome.set_exception(TimeoutError())
        except Exception as error:  # noqa: BLE001 - its text has not been masked
            shown = f"{self._call.method} {shown_url(self._call)}"
            outcome.set_exception(HttpError(f"HTTP request failed: {shown}: {type(error).__name__}"))
