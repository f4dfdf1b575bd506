import os
import subprocess
import sys

import pytest

from pgdurable_celery import task
from tests.context import programs
from tests.support.site import ROOT
from tests.support.waiting import PATIENCE, until

PRELUDE = """
from tests.support.worker_app import *
from pgdurable_celery import child, fail, task
look = task("look", "looks")
everywhere = look.compensate(look) >> child(look & look) >> task("flaky", "retried", 1) >> look >> fail("on purpose")
"""
LOOKS = 5


def start(fleet, setup, code, **environment):
    """Run a starter's program, and return what it prints."""
    given = os.environ | fleet.environment(setup) | environment
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env=given,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not done.returncode, done.stderr
    return done.stdout.split()


def looks_of(fleet, run):
    fleet.durable.get(getattr(run, "id", run)).wait(PATIENCE)
    looks = fleet.marks("looks")
    fleet.rows("DELETE FROM marks")
    return looks


def test_every_task_has_its_starters_headers_and_no_other_runs(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead and 60)
    code = """
here.tenant, here.user = "acme", "ann"
print(durable.start(everywhere).id, durable.start(task("gated", "first") >> task("look", "acme")).id)
here.tenant, here.user = "globex", None
print(durable.start(task("look", "globex")).id)
"""
    ids = start(fleet, programs.TENANT, code)
    from_sql = fleet.start_sql("""df.task('look', '["sql"]')""")
    fleet.open_gate("first")
    fleet.worker(setup=programs.TENANT, concurrency=1)
    for run in (from_sql, *map(fleet.durable.get, ids)):
        run.wait(PATIENCE)
    seen = {tag: fleet.marks(tag) for tag in ("looks", "acme", "globex", "sql")}
    assert seen == {
        "looks": ["acme ann"] * LOOKS,
        "acme": ["acme ann"],
        "globex": ["globex None"],
        "sql": ["public None"],
    }


def test_django_structlogs_request_id(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=programs.STRUCTLOG, concurrency=1)
    code = (
        "structlog.contextvars.bind_contextvars(request_id='r-1'); print('\\n', durable.start(everywhere).id)"
    )
    assert looks_of(fleet, start(fleet, programs.STRUCTLOG, code)[-1]) == ["r-1"] * LOOKS
    assert looks_of(fleet, fleet.durable.start(task("look", "looks"))) == ["None"]


def test_tenant_schemas_celerys_schema(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=programs.SCHEMAS, concurrency=1)
    code = "connection.set_schema('acme'); print(durable.start(everywhere).id)"
    assert looks_of(fleet, *start(fleet, programs.SCHEMAS, code)) == ["acme"] * LOOKS
    assert looks_of(fleet, fleet.durable.start(task("look", "looks"))) == ["public"]


@pytest.mark.parametrize(
    "when",
    ["set_up()", "from celery import signals; signals.{}.connect(set_up)"],
    ids=["at import", "in the worker"],
)
@pytest.mark.parametrize(
    ("agent", "signal", "span", "trace_id"),
    [
        (programs.SENTRY, "celeryd_init", "sentry_sdk.start_span(name='request')", "span.trace_id"),
        (programs.OPEN_TELEMETRY, "worker_process_init", "trace.get_tracer('').start_as_current_span('request')",
         "f'{span.context.trace_id:032x}'"),
    ],
    ids=["sentry", "opentelemetry"],
)  # fmt: skip
def test_a_run_is_one_trace_with_its_id_on_each_event(
    own_fleet, run_ahead, agent, signal, span, trace_id, when
):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=agent + when.format(signal), concurrency=1)
    code = f"""
with {span} as span:
    print({trace_id}, durable.start(task("boom").catch("SELECT 1 / 0").catch(task("boom")), attempts=1).id)
"""
    started = " ".join(start(fleet, agent + "set_up()", code))
    until(lambda: len(fleet.marks("events")) >= 3)
    assert fleet.marks("events") == [started] * 3
    run = fleet.durable.start(task("boom").catch(task("boom")), attempts=1)
    first, second = until(lambda: fleet.marks("events")[4:] and fleet.marks("events")[3:])
    assert (first, first.split()[1]) == (second, run.id)
    assert first.split()[0] not in started


RECORDER = """
from celery import signals
from tests.support.tasks import write_mark

@signals.before_task_publish.connect
def record(sender, headers, **_):
    if sender != "pgdurable.coordinator":
        write_mark("published", headers["id"])

@signals.task_postrun.connect
def end(task_id, **_):
    write_mark("ended", task_id)
"""


def test_every_task_that_a_publish_handler_records_comes_to_an_end(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    code = """
runs = [durable.start(task("add", 1, 2) >> task("echo"), key="twice") for _ in range(2)]
runs[0].wait()
"""
    fleet.worker(setup=RECORDER)
    start(fleet, RECORDER, code)
    published = fleet.marks("published")
    assert len(published) == 4
    until(lambda: set(published) <= set(fleet.marks("ended")))
    until(lambda: {fleet.app.AsyncResult(each).state for each in published} == {"SUCCESS"})
