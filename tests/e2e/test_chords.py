"""How work reaches a slot: through a chord, or in the slot's own loop."""

import pytest

from pgdurable_celery import join, loop, map_, seq, task
from tests.support.tasks import echo, footprint, inspect
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize("run_ahead", [0])
@pytest.mark.redis_backend
def test_real_chords_carry_the_work(fleet, celery_setup):
    run = fleet.durable.start(join(task(inspect), task(inspect), task(echo) >> task(inspect)))
    first, second, later = run.result(PATIENCE)
    assert {each["chord"] for each in (first, second, later)} == {"pgdurable.coordinator"}
    assert len({each["group"] for each in (first, second, later)}) == 3
    celery_setup.worker.assert_log_exists(f"Task inspect[{first['id']}] received")


@pytest.mark.parametrize("run_ahead", [0.25])
def test_run_ahead_gives_a_task_an_ordinary_request(fleet):
    seen = fleet.result(join(*[task(inspect).set(queue="other", priority=3)] * 3))
    assert [each["is_ahead"] for each in seen] == [True] * 3
    assert {(each["queue"], each["priority"], each["is_eager"], each["worker"]) for each in seen} == {
        ("other", 3, False, "w0@test")
    }


@pytest.mark.parametrize("run_ahead", [0.25])
def test_a_task_that_can_expire_is_sent(fleet):
    assert not fleet.result(task(inspect).set(expires=60))["is_ahead"]


def test_run_ahead_keeps_to_its_queues_and_a_workers_time_limit_spares_statements(own_fleet):
    fleet = own_fleet()
    fleet.worker("--time-limit=1", concurrency=1)
    fleet.worker("--queues=other", concurrency=1)
    here, there, slow = fleet.result(
        join(task(inspect), task(inspect).set(queue="other"), "SELECT 1 AS n FROM pg_sleep(1.5)")
    )
    assert (here["is_ahead"], there["worker"], slow) == (True, "w1@test", [{"n": 1}])


@pytest.mark.redis_backend
@pytest.mark.timeout(600)
def test_thousands_of_chords_leave_no_subscriptions_or_objects_behind(own_fleet):
    fleet = own_fleet(run_ahead=0)
    fleet.worker(concurrency=1)

    def after(chords):
        return fleet.durable.start(
            seq(map_(range(chords), task(echo), concurrency=200), task(footprint))
        ).result(400)

    before, later = after(100), after(2000)
    assert (later["subscriptions"], later["results"]) == (0, before["results"])
    assert later["objects"] < before["objects"] + 1000


def test_run_ahead_lets_a_plain_task_past_endless_loops(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    runs = fleet.durable.start_many(loop(join(*["SELECT 1"] * 3), min_interval=0), range(2))
    until(lambda: all(run.loop_metrics() for run in runs))
    fleet.app.send_task("mark", [tag], ignore_result=True)
    until(lambda: fleet.marks(tag))
