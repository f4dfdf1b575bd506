"""One trace for each run, where the program has set up OpenTelemetry or Sentry."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def span(name: str, parent: str | None = None, **attributes: str | int) -> Iterator[str | None]:
    """Yields the span's `traceparent`, as `parent` is one. Without that, its parent is the current span."""
    if not (trace := _open_telemetry()):
        yield None
        return
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator  # noqa: PLC0415

    propagator = TraceContextTextMapPropagator()
    context = propagator.extract({"traceparent": parent}) if parent else None
    named = {f"pgdurable.{key}": attribute for key, attribute in attributes.items()}
    with trace.get_tracer("pgdurable").start_as_current_span(name, context, attributes=named):
        carrier: dict[str, str] = {}
        propagator.inject(carrier)
        yield carrier.get("traceparent")


def headers(parent: str | None) -> dict[str, Any]:
    """What puts a task in its run's trace, when the starter's context has nothing for an agent that runs here."""
    found: dict[str, Any] = {"traceparent": parent} if parent and _open_telemetry() else {}
    if parent and _sentry():
        found |= {"sentry-trace": parent[3:-3], "baggage": "", "headers": {}}
    return found


def label(run: str, node: str) -> None:
    """Put these on all that the agents report of the current task."""
    if trace := _open_telemetry():
        trace.get_current_span().set_attributes({"pgdurable.run": run, "pgdurable.node": node})
    if sentry := _sentry():
        sentry.set_tags({"pgdurable.run": run, "pgdurable.node": node})
        if set_attribute := getattr(sentry, "set_attribute", None):  # From version 3, spans have no tags.
            set_attribute("pgdurable.run", run)


def _open_telemetry() -> Any:
    trace = sys.modules.get("opentelemetry.trace")
    # Other libraries import the API, and a span that goes nowhere still costs a tenth of a step.
    is_set_up = trace and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    return trace if is_set_up else None


def _sentry() -> Any:
    """Only with its Celery integration, which gives each task a scope of its own."""
    sentry = sys.modules.get("sentry_sdk")
    return sentry if hasattr(sentry, "get_client") and sentry.get_client().get_integration("celery") else None  # type: ignore[union-attr]
