"""Base classes that take a lock as a task is sent: celery-singleton's and celery-once's."""

import pytest
import redis as redis_client

from pgdurable_celery import task
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until

SETUP = """
from celery_once import QueueOnce
from celery_singleton import Singleton
from tests.support import tasks
app.conf.singleton_backend_url = {url!r}
app.conf.ONCE = {{"backend": "celery_once.backends.Redis", "settings": {{"url": {url!r}}}}}
for each in (tasks.flaky, tasks.gated, tasks.die):
    app.task(name="locked." + each.name, base={base})(each.run)
"""


@pytest.fixture(params=["Singleton", "QueueOnce"])
def locking(own_fleet, own_redis, request):
    fleet = own_fleet()
    setup = SETUP.format(url=own_redis.url, base=request.param)
    fleet.worker(setup=setup, concurrency=2)
    fleet.locks = redis_client.Redis.from_url(own_redis.url).keys
    return fleet


def test_a_retry_and_a_recovery_get_past_the_nodes_own_lock(locking, tag):
    assert locking.result(task("locked.flaky", tag, 2)) == 3
    assert locking.result(task("locked.die", f"{tag} dies", 1)) == "survived"
    assert locking.failure(task("locked.flaky", f"{tag} fails", 9))[1].attempts == 3
    until(lambda: not locking.locks())


def test_a_second_copy_fails_by_name_and_a_cancel_frees_the_lock(locking, tag):
    first = locking.durable.start(task("locked.gated", tag))
    until(lambda: locking.marks(tag))
    assert error_of(locking.durable.start(task("locked.gated", tag))).type == "AlreadyQueued"
    first.cancel()
    assert locking.locks()
    locking.open_gate(tag)
    until(lambda: not locking.locks())


def test_a_cancel_frees_the_lock_of_a_task_that_waits_to_be_tried_again(locking, tag):
    run = locking.durable.start(task("locked.flaky", tag, 9).retry(2, delay=3))
    until(run.attempts)
    run.cancel()
    until(lambda: not locking.locks())
    assert (run.wait(PATIENCE), len(locking.marks(tag))) == ("cancelled", 1)
