"""Under a backlog, slots take work in one order, and only what is really lost is sent again."""

import os
import signal

import pytest

from pgdurable_celery import join, loop, ref, seq, sleep, task, wait_for_signal
from tests.support.site import wait_until_running
from tests.support.tasks import gated, mark
from tests.support.waiting import PATIENCE, until

IS_RABBITMQ = os.environ.get("TEST_BROKER") in {"rabbitmq", "quorum"}
URGENT, IDLE = (9, 1) if IS_RABBITMQ else (0, 9)
PRIORITIES = {"task_queue_max_priority": 10, "worker_prefetch_multiplier": 1}
NAPPING = """
import time
from tests.support.tasks import write_mark

@app.task(name="nap")
def nap(note, seconds=0.05):
    write_mark("order", note)
    time.sleep(seconds)
"""


def fill_the_slot(fleet):
    fleet.durable.start(task(gated, "slot"))
    until(lambda: fleet.marks("slot"))


def position(fleet, note):
    return until(lambda: note in (marks := fleet.marks("order")) and marks.index(note) + 1)


def test_a_signal_a_timer_and_an_undo_go_ahead_of_queued_runs(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=NAPPING, concurrency=1)
    wait = wait_for_signal("go").named("wait")
    signalled, timed, cancelled = runs = [
        fleet.durable.start(wait >> task("nap", "signal")),
        fleet.durable.start(sleep(600).named("wait") >> task("nap", "timer")),
        fleet.durable.start(task(mark, "done").compensate(task("nap", "undo")) >> wait),
    ]
    for run in runs:
        wait_until_running(run, "wait")
    fill_the_slot(fleet)
    fleet.durable.start_many(task("nap", "queued"), range(3000))
    signalled.signal("go")
    cancelled.cancel()
    fleet.hurry("instance_id = %s", timed.id)
    until(lambda: not fleet.rows("SELECT FROM df._due WHERE due_at < now()"))
    fleet.open_gate("slot")
    assert max(position(fleet, note) for note in ("signal", "timer", "undo")) <= 6
    position(fleet, "queued")


@pytest.mark.parametrize("seconds", [0.05, 0.26], ids=["quick steps", "each step a slice"])
def test_runs_under_way_do_not_starve_new_ones(own_fleet, run_ahead, seconds):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=NAPPING, concurrency=1)
    fleet.durable.start("SELECT 1" >> join(*[task("nap", "under way", seconds)] * 500))
    position(fleet, "under way")
    fleet.durable.start(task("nap", "new"))
    started_at = len(fleet.marks("order"))
    assert position(fleet, "new") - started_at < 25


@pytest.mark.parametrize("others", [IDLE, *[None] * IS_RABBITMQ])
@pytest.mark.parametrize("have_run_before", [False, True])
def test_the_best_priority_goes_near_the_front(own_fleet, run_ahead, others, have_run_before):
    fleet = own_fleet(run_ahead=run_ahead, celery=PRIORITIES)
    fleet.worker(setup=NAPPING, concurrency=1)
    plain, urgent = (task("nap", ref("input")).set(priority=priority) for priority in (others, URGENT))
    for graph in [plain, urgent] * have_run_before:
        fleet.result(graph, "before")
    fill_the_slot(fleet)
    fleet.durable.start_many(plain, ["plain"] * 100)
    fleet.durable.start(urgent, "urgent")
    fleet.open_gate("slot")
    assert position(fleet, "urgent") <= 5


def test_a_node_on_an_idle_workers_queue_does_not_wait_for_the_busy_one(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(concurrency=1)
    fill_the_slot(fleet)
    fleet.worker("--queues=other", concurrency=1)
    fleet.durable.start_many(task(mark, "queued"), range(100))
    assert (
        fleet.result(task(mark, "own", "done").set(queue="other") >> task(mark, "own").set(queue="other"))
        is None
    )
    assert fleet.marks("queued") == []


def test_a_loop_makes_way_for_more_urgent_messages(own_fleet):
    fleet = own_fleet(celery=PRIORITIES)
    fleet.worker(setup=NAPPING, concurrency=1)
    fleet.durable.start(loop(task("nap", "loop").set(priority=IDLE), min_interval=0))
    position(fleet, "loop")
    for _ in range(30):
        fleet.app.send_task("nap", ["urgent"], priority=URGENT, ignore_result=True)
    until(lambda: fleet.marks("order").count("urgent") == 30)
    among = "".join(note[0] for note in fleet.marks("order")).strip("l")
    # A loop may slip in while Celery fetches a message. Taking turns with the messages gives 45 or more.
    assert among.count("l") < 30


def test_messages_that_only_wait_are_not_counted_as_lost(own_fleet):
    fleet = own_fleet(run_ahead=0, celery={"task_queue_max_priority": 10})
    fleet.worker(concurrency=2)
    fleet.worker(concurrency=1, setup="app.tasks['mark'].rate_limit = '40/m'")
    slow = join(task(mark, "quick"), "SELECT pg_sleep(6)")
    limited = join(*(task(mark, "limited").set(priority=priority) for priority in range(10)))
    assert {fleet.durable.start(graph).wait(PATIENCE) for graph in [slow & limited]} == {"completed"}
    assert (fleet.health().lost_messages, len(fleet.marks("limited"))) == (0, 10)


@pytest.mark.parametrize("priority", [None, 7])
def test_a_message_that_is_lost_is_counted_and_sent_again(own_fleet, priority):
    losing = """
from tests.support.tasks import write_mark
send = app.tasks["mark"].apply_async
app.tasks["mark"].apply_async = lambda *args, **options: write_mark("sent") > 1 and send(*args, **options)
"""
    fleet = own_fleet(run_ahead=0)
    fleet.worker(setup=losing, concurrency=1)
    fleet.result(task(mark, "ran").set(priority=priority))
    assert (fleet.health().lost_messages, len(fleet.marks("sent")), len(fleet.marks("ran"))) == (1, 2, 1)


def test_a_start_follows_its_task_to_a_new_queue(own_fleet, tag):
    fleet = own_fleet()
    old = fleet.worker(
        "--queues=old", setup="app.conf.task_routes = {'mark': {'queue': 'old'}}", concurrency=1
    )
    fleet.result(task(mark, tag))
    old.send(signal.SIGSTOP)
    fleet.rows("UPDATE df._workers SET expires_at = now() + '1 min'")
    run = fleet.durable.start(task(mark, tag))
    old.kill()
    fleet.rows("UPDATE df._workers SET expires_at = now()")
    fleet.worker(concurrency=1)
    assert run.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("strategy", ["round_robin", "priority", "sorted"])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_workers_queues_are_served_as_the_broker_would(own_fleet, tag, strategy, steps):
    fleet = own_fleet(transport={"queue_order_strategy": strategy}, run_ahead=0.001)
    fleet.worker("--queues=urgent,celery,bulk", concurrency=1)
    graphs = {name: seq(*[task("mark", tag, name).set(queue=name)] * steps) for name in ("bulk", "urgent")}
    for graph in graphs.values():
        fleet.result(graph)
    fleet.durable.start(task("gated", tag + " busy"))
    until(lambda: fleet.marks(tag + " busy"))
    runs = [run for graph in graphs.values() for run in fleet.durable.start_many(graph, range(6))]
    fleet.open_gate(tag + " busy")
    assert {run.wait(PATIENCE) for run in runs} == {"completed"}

    first = fleet.marks(tag)[2 * steps :][: 6 * steps]
    expected = {"round_robin": range(2 * steps, 4 * steps + 1), "priority": [6 * steps], "sorted": [0]}
    assert first.count("urgent") in expected[strategy]
