"""A worker's limits hold for the nodes that run in a slot's loop."""

from collections import Counter

import pytest
from billiard.pool import EX_RECYCLE

from pgdurable_celery import join, seq, task
from tests.support.site import error_of, statuses
from tests.support.tasks import gated, inspect
from tests.support.versions import CELERY
from tests.support.waiting import PATIENCE, until

TASKS = """
import os, re, time, celery
from tests.support.tasks import write_mark

held = []

@app.task(name="pid")
def pid(megabytes=0):
    held.append(b"x" * megabytes * 2**20)
    return write_mark("pid", os.getpid())

class Noting(celery.Task):
    def on_failure(self, error, task_id, args, kwargs, info):
        write_mark("on_failure", f"{type(error).__name__} {args[0]}")

@app.task(name="nap", base=Noting)
def nap(seconds):
    time.sleep(seconds)

@app.task(name="hog", base=Noting)
def hog(length):
    re.match("(a+)+$", "a" * length + "b")  # It keeps the GIL, and no signal handler runs.
"""


@pytest.mark.parametrize("most", [1, 10])
def test_a_child_runs_no_more_tasks_than_its_limit(own_fleet, most):
    fleet = own_fleet()
    fleet.worker(f"--max-tasks-per-child={most}", setup=TASKS, concurrency=2)
    count = most + 2  # Few, since Celery takes up to 5 s to replace a child.
    run = fleet.durable.start(seq(*[task("pid")] * count, join(*[task("pid")] * count)))
    for _ in range(count):
        fleet.app.send_task("pid", ignore_result=True)
    run.result(PATIENCE)
    until(lambda: len(fleet.marks("pid")) == 3 * count)
    assert most // 2 <= max(Counter(fleet.marks("pid")).values()) <= most
    assert {each["code"] for each in until(lambda: fleet.heard("exiting"))} == {EX_RECYCLE}


def test_a_child_that_is_over_its_memory_takes_no_further_node(own_fleet):
    fleet = own_fleet(run_ahead=60)
    fleet.worker("--max-memory-per-child=250000", setup=TASKS, concurrency=1)
    fleet.result(seq(task("pid"), task("pid", 300), task("pid")))
    first, second, third = fleet.marks("pid")
    assert first == second != third


@pytest.mark.parametrize(
    ("option", "slow", "kind"),
    [
        ("--soft-time-limit=1", task("nap", 600), "SoftTimeLimitExceeded"),
        ("--time-limit=1", task("hog", 600), "TimeLimitExceeded"),
        ("--time-limit=600", task("nap", 600).set(time_limit=1), "TimeLimitExceeded"),
    ],
)
def test_a_time_limit_fails_the_node_that_runs_past_it_and_no_other(own_fleet, option, slow, kind):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(option, setup=TASKS, concurrency=1)
    run = fleet.durable.start(seq(*[task("nap", 0.4)] * 4, slow), attempts=1)
    *earlier, last = error_of(run) and run.attempts()
    assert ([each.error for each in earlier], last.error.type) == ([None] * 4, kind)
    assert (last.ended_at - last.started_at).total_seconds() >= 1
    if CELERY >= (5, 7) or kind.startswith("Soft"):  # Earlier, Celery calls no hook at a hard limit.
        assert until(lambda: fleet.marks("on_failure")) == [f"{kind} 600"]
    assert fleet.result(task(inspect))["is_ahead"]


def test_statuses_catch_up_while_a_slow_node_holds_the_only_slot(own_fleet, tag):
    fleet = own_fleet(run_ahead=60)
    fleet.worker(concurrency=1)
    graph = seq(task(inspect).named("first"), task(gated, tag).named("slow"), task(inspect).named("last"))
    for _ in range(2):  # The second start of a graph saves no advance before its first node.
        run = fleet.durable.start(graph)
        until(lambda run=run: statuses(run) == {"first": "completed", "slow": "running", "last": "pending"})
        fleet.open_gate(tag)
        run.result(PATIENCE)
        fleet.rows("DELETE FROM marks")
        assert set(statuses(run).values()) == {"completed"}
