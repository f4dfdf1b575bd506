"""Celery's other ways of running a worker."""

import os
import subprocess
import sys

import pytest

from pgdurable_celery import join, seq, sleep, task
from tests.support import tasks
from tests.support.site import insert
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize(
    "option",
    ["--max-tasks-per-child=3", "--pool=threads", "--pool=solo", "--pool=gevent", "spawn"],
)
def test_nothing_is_lost(own_fleet, tag, option):
    is_spawned = option == "spawn"
    fleet = own_fleet(celery={"worker_pool_start_method": "spawn"} if is_spawned else {})
    fleet.worker(*[option] * (not is_spawned), concurrency=3)
    graph = seq(
        insert(tag), join(*[task(tasks.add, 1, 2), insert(tag)] * 2), sleep(0.01), task(tasks.add, 2, 2)
    )
    runs = fleet.durable.start_many(graph, range(8), attempts=1)
    assert ([run.result(PATIENCE) for run in runs], len(fleet.marks(tag))) == ([4] * 8, 24)
    # A connection that was shared across a fork would break.
    assert fleet.heard("complaint", error="DatabaseUnavailable") == []


def test_a_warm_shutdown_finishes_its_step_and_leaves_the_rest(own_fleet, tag):
    fleet = own_fleet(lease=1)
    worker = fleet.worker(concurrency=1)
    run = fleet.durable.start(task(tasks.gated, tag) >> insert(tag, "next"))
    until(lambda: fleet.marks(tag))
    worker._child.terminate()
    until(lambda: fleet.heard("shutting down"))
    fleet.worker(concurrency=1)
    began = fleet.value("SELECT now()")
    until(lambda: fleet.value("SELECT min(expires_at) > %s + interval '3 s' FROM df._workers", began))
    fleet.open_gate(tag)
    assert (run.wait(PATIENCE), len(fleet.marks(tag)), worker.wait()) == ("completed", 2, 0)


@pytest.mark.parametrize("backend", [None, "rpc://"])
def test_without_chords_a_worker_says_what_to_set_and_still_works(own_fleet, backend):
    fleet = own_fleet(run_ahead=0, celery={"result_backend": backend})
    fleet.worker(concurrency=1)
    assert "Set result_backend" in fleet.log()
    assert fleet.result(task(tasks.add, 1, 2) & task(tasks.add, 3, 4)) == [3, 7]


def test_eventlet_is_refused_at_the_start(own_fleet):
    command = [sys.executable, "-m", "celery", "-A", "tests.support.worker_app", "worker", "--pool=eventlet"]
    environment = os.environ | own_fleet().environment()
    ran = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, timeout=PATIENCE
    )
    assert (ran.returncode, "--pool=gevent" in ran.stderr) == (1, True)


EMBEDDED = """
from celery.contrib.testing.worker import start_worker
from tests.support.tasks import add
from tests.support.worker_app import app

with start_worker(app, perform_ping_check=False):
    print(add.delay(1, 2).get(40), app.pgdurable.list()[0].wait(40), file=__import__("sys").__stdout__)
"""


def test_the_worker_of_celerys_own_fixtures_runs_adopted_calls(own_fleet):
    environment = os.environ | own_fleet(adopt="*").environment()
    ran = subprocess.run(
        [sys.executable, "-c", EMBEDDED],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=2 * PATIENCE,
    )
    assert ran.stdout.split() == ["3", "completed"], ran.stderr
