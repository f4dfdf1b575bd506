import pytest

from pgdurable_celery import Limit, http, map_, sleep, task
from tests.flow.conftest import waits_for_limit
from tests.support.spans import shortest_window, spans
from tests.support.waiting import PATIENCE, until


def test_a_rate_holds_in_every_window_for_all_attempts(fleet, tag):
    limit = Limit(tag, rate=(5, 0.3))
    retried = task("timed", tag, 0, fails=True).retry(5, delay=0).limit(limit).catch("SELECT 1")
    fleet.result(map_(range(20), task("timed", tag, 0).limit(limit)) & retried)
    assert len(spans(fleet, tag)) == 25
    assert shortest_window(spans(fleet, tag), 5) >= 0.3


def test_a_rate_counts_from_when_tasks_start_on_a_fleet_that_was_busy(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    slow_hook = """
import time
from celery import signals
@signals.task_prerun.connect(weak=False)
def dawdle(args, **_):
    time.sleep(0.4 * (list(args[1:]) == [0.001]))
"""
    fleet.worker(setup=slow_hook, concurrency=2)
    for _ in range(2):
        fleet.app.send_task("timed", ["blocker", 1], ignore_result=True)
    limit = Limit(tag, rate=(2, 0.5))
    fleet.result(task("timed", tag, 0.001).limit(limit) & map_(range(6), task("timed", tag, 0).limit(limit)))
    assert len(spans(fleet, tag)) == 7
    assert shortest_window(spans(fleet, tag), 2) >= 0.5


def test_entering_a_structure_takes_one(fleet, tag):
    graph = (sleep(0) >> task("echo") >> task("echo")).limit(Limit(tag, rate="2/h"))
    assert [fleet.durable.start(graph).wait(PATIENCE) for _ in range(2)] == ["completed"] * 2
    third = fleet.durable.start(graph)
    assert waits_for_limit(third).detail == f"{tag}, by its rate"
    fleet.durable.set_limit(tag, rate="3/h")
    assert third.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("status", [429, 503])
def test_a_retry_after_holds_back_the_others_on_its_rate(fleet, web, tag, status):
    limit = Limit(tag, rate="1000/s")
    web.answer(status, retry_after="600")
    fleet.durable.start(http(web.url).retry(1).limit(limit)).wait(PATIENCE)
    other = fleet.durable.start(task("echo").limit(limit))
    until(lambda: waits_for_limit(other).detail == f"{tag}, held back by a Retry-After")
