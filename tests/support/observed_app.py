"""The tests' app under Sentry and OpenTelemetry. All that they would send goes to `PGDURABLE_TELEMETRY`."""

import json
import logging
import os
import signal
import traceback
from pathlib import Path

import sentry_sdk
from celery import signals
from opentelemetry import trace
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider, export
from sentry_sdk.integrations.logging import LoggingIntegration

from tests.support.worker_app import app

__all__ = ["app"]


def write(kind, text):
    with Path(os.environ["PGDURABLE_TELEMETRY"]).open("ab", buffering=0) as file:
        file.write(json.dumps([kind, text]).encode() + b"\n")


class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            write(f"sentry {item.type}", item.get_bytes().decode())


class SpansToFile(export.SpanExporter):
    def export(self, spans):
        for span in spans:
            write("span", span.to_json(indent=None))
        return export.SpanExportResult.SUCCESS


@signals.task_failure.connect
@signals.task_retry.connect
def write_exceptions(exception=None, reason=None, **_):
    """Sentry trims locals, and skips a context that `from None` hides. Other trackers may not."""
    waiting = [exception or reason.exc]
    while waiting:
        error = waiting.pop()
        frames = [repr(frame.f_locals) for frame, _ in traceback.walk_tb(error.__traceback__)]
        write("exception", f"{error!r} {vars(error)} {frames}")
        waiting += {error.__cause__, error.__context__} - {None}


@signals.worker_process_init.connect
@signals.worker_init.connect
def report_on_a_signal(**_):
    """Sentry attaches the stack, and its locals, to a message."""

    def report(*_):
        sentry_sdk.capture_message("interrupted")
        write("handled", "")

    signal.signal(signal.SIGWINCH, report)  # Older billiard ends a child on SIGUSR2.


breadcrumbs = LoggingIntegration(level=logging.DEBUG)
sentry_sdk.init("http://key@127.0.0.1/1", transport=ToFile, traces_sample_rate=1, integrations=[breadcrumbs])
os.environ["OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_REQUEST"] = ".*"
os.environ["OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_RESPONSE"] = ".*"
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(SpansToFile()))
HTTPXClientInstrumentor().instrument()
