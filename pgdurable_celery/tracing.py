"""One OpenTelemetry trace for each run, where the program has set OpenTelemetry up."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def span(name: str, parent: str | None = None, **attributes: str | int) -> Iterator[str | None]:
    """Yields the span's `traceparent`, as `parent` is one. Without that, its parent is the current span."""
    trace = sys.modules.get("opentelemetry.trace")
    # Other libraries import the API, and a span that goes nowhere still costs a tenth of a step.
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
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
