"""One trace for each run, where the program has set up OpenTelemetry or Sentry."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

#: Its span's id is a run's, twice over.
_MADE_UP = re.compile(r"00-([0-9a-f]{32})-(.{8})\2-01")


@contextlib.contextmanager
def span(name: str, parent: str | None = None, **attributes: str | int) -> Iterator[str | None]:
    """Yields the span's `traceparent`, as `parent` is one. Without that, its parent is the current span."""
    if not (trace := _open_telemetry()):
        yield None
        return
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator  # noqa: PLC0415

    propagator = TraceContextTextMapPropagator()
    context = propagator.extract({"traceparent": _as_sampled(trace, parent)}) if parent else None
    named = {f"pgdurable.{key}": attribute for key, attribute in attributes.items()}
    with trace.get_tracer("pgdurable").start_as_current_span(name, context, attributes=named):
        carrier: dict[str, str] = {}
        propagator.inject(carrier)
        yield carrier.get("traceparent")


def headers(parent: str | None) -> dict[str, Any]:
    """What puts a task in its run's trace, when the starter's context has nothing for an agent that runs here."""
    found: dict[str, Any] = {}
    if parent and (trace := _open_telemetry()):
        found["traceparent"] = _as_sampled(trace, parent)
    if parent and _sentry():
        found |= {"sentry-trace": parent[3:-3], "baggage": "", "headers": {}}
    return found


def _as_sampled(trace: Any, parent: str) -> str:
    """A run that no span started has a made-up parent. The sampler decides on that as it would on a root."""
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    if not (sampler and (made_up := _MADE_UP.fullmatch(parent))):
        return parent
    from opentelemetry.context import Context  # noqa: PLC0415

    decision = sampler.should_sample(Context(), int(made_up[1], 16), "pgdurable.run").decision
    return parent[:-2] + ("01" if decision.is_sampled() else "00")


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
