"""Traces and log lines."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from pgdurable_celery import task
from tests.support import tasks
from tests.support.waiting import PATIENCE, until

TRACING = """
import os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export

line = lambda span: span.to_json(indent=None) + "\\n"
trace.set_tracer_provider(provider := TracerProvider())
exporter = export.ConsoleSpanExporter(out=open(os.environ["PGDURABLE_SPANS"], "a"), formatter=line)
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
"""
CLIENT = """
from pgdurable_celery import Durable, child, sleep, task
with trace.get_tracer("web").start_as_current_span("request"):
    run = Durable().start("SELECT 1" >> (task("add", 1, 2) & child(task("echo"))) >> sleep(0.01) >> "SELECT 2")
run.result(45)
"""


def test_a_run_is_one_trace(own_fleet, run_ahead, tmp_path):
    fleet = own_fleet(run_ahead=run_ahead, spans=(file := tmp_path / "spans"))
    fleet.worker(setup=TRACING, concurrency=2)
    subprocess.run([sys.executable, "-c", TRACING + CLIENT], env=os.environ | fleet.environment(), check=True)
    fleet.start_sql("'SELECT 1' ~> 'SELECT 2'").result(PATIENCE)
    until(lambda: len(file.read_text().splitlines()) == 8)
    traces = {}
    for span in map(json.loads, file.read_text().splitlines()):
        traces.setdefault(span["context"]["trace_id"], []).append(span["name"])
    assert sorted(map(sorted, traces.values())) == [
        ["add", "echo", "pgdurable.sql", "pgdurable.sql", "request", "start run"],
        ["pgdurable.sql", "pgdurable.sql"],
    ]


def test_a_tasks_log_lines_carry_the_run_and_node(fleet):
    run = fleet.durable.start(task(tasks.chatty))
    until(lambda: f"[run {run.id} node 00000001] 100% of it" in fleet.log())
    until(lambda: f"[run {run.id} node 00000001] Task chatty[" in fleet.log())


@pytest.mark.parametrize(("ratio", "fewest", "most"), [(0, 0, 0), (0.3, 5, 60)])
def test_the_sampler_decides_on_a_run_that_no_span_started(own_fleet, tmp_path, ratio, fewest, most):
    fleet = own_fleet(spans=(file := tmp_path / "spans"))
    sampler = f"import os; os.environ.update(OTEL_TRACES_SAMPLER='parentbased_traceidratio', OTEL_TRACES_SAMPLER_ARG='{ratio}')"
    fleet.worker(setup=sampler + TRACING, concurrency=1)
    fleet.rows("SELECT df.start('SELECT 1' ~> 'SELECT 2') FROM generate_series(1, 100)")
    until(lambda: fleet.count("completed") == 100 and fleet.is_idle())
    spans = Counter(json.loads(line)["context"]["trace_id"] for line in file.read_text().splitlines())
    assert fewest <= len(spans) <= most
    assert set(spans.values()) <= {2}
