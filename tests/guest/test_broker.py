"""A broker or a result backend that refuses writes for a while fails no run."""

import pytest
import redis

from pgdurable_celery import task
from tests.support import tasks
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until

SETUP = """
@app.task(name="tracked", track_started=True)
def tracked():
    return 3

@app.task(name="replaced", bind=True)
def replaced(self):
    return self.replace(app.signature("add", [1, 2]))

def decline(self, signature):
    raise RuntimeError("no")

@app.task(name="declining", bind=True, on_replace=decline)
def declining(self):
    return self.replace(app.signature("add", [1, 2]))
"""
#: The broker's client raises this the first time that a node is sent.
REFUSE_ONCE = """
import amqp.exceptions, kombu
publish, left = kombu.Producer.publish, [{}]

def refusing(self, body, **options):
    if "pgdurable" in (options.get("headers") or ()) and left:
        raise left.pop()
    return publish(self, body, **options)

kombu.Producer.publish = refusing
"""


def test_redis_without_its_replicas(own_redis, own_fleet):
    fleet = own_fleet(redis_url=own_redis.url, run_ahead=0)
    # Celery ends a worker whose next read of the queue is refused, so keep the present one waiting.
    worker = fleet.worker(setup="app.conf.broker_transport_options['polling_interval'] = 60", concurrency=1)
    fleet.result(task(tasks.add, 0, 0))
    with redis.Redis.from_url(own_redis.url) as client:
        until(lambda: client.info("clients")["blocked_clients"])
        client.config_set("min-replicas-to-write", 1)
        run = fleet.durable.start(task(tasks.add, 1, 2), attempts=1)
        until(lambda: "has not taken" in fleet.log() or run.status() == "failed")
        client.config_set("min-replicas-to-write", 0)
    fleet.restart(worker)
    assert run.result(PATIENCE) == 3


@pytest.mark.parametrize("name", ["tracked", "replaced"])
def test_nor_do_the_writes_that_celery_makes_for_a_task(own_redis, own_fleet, name):
    fleet = own_fleet(redis_url=own_redis.url, max_deaths=1)
    fleet.worker(setup=SETUP, concurrency=1)
    refused = ["lpush"] if name == "replaced" else ["set", "setex"]
    with redis.Redis.from_url(own_redis.url) as client:
        client.execute_command("ACL SETUSER default", *(f"-{each}" for each in refused))
        run = fleet.durable.start(task(name), attempts=1)
        until(lambda: len(fleet.heard("began", task=name)) > 1 or run.status() == "failed")
        client.execute_command("ACL SETUSER default +@all")
    assert run.result(PATIENCE) == 3


@pytest.mark.parametrize(
    "error", ["amqp.exceptions.MessageNacked()", "type('ClientError', (Exception,), {})('503')"]
)
def test_an_error_that_is_not_known_is_not_final(own_fleet, error):
    fleet = own_fleet(run_ahead=0)
    fleet.worker(setup=REFUSE_ONCE.format(error), concurrency=1)
    assert fleet.result(task(tasks.add, 1, 2), attempts=1) == 3


def test_one_that_lies_in_the_message_is(own_fleet):
    fleet = own_fleet(run_ahead=0)
    too_large = (
        "amqp.exceptions.PreconditionFailed('message size 200 is larger than configured max size 100')"
    )
    fleet.worker(setup=REFUSE_ONCE.format(too_large), concurrency=1)
    assert error_of(fleet.durable.start(task(tasks.add, 1, 2))).message.endswith("max size 100")
    assert error_of(fleet.durable.start(task("add", 1))).attempts == 1


def test_an_error_of_the_apps_own_spends_an_attempt(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=SETUP, concurrency=1)
    error = fleet.failure(task("declining"), attempts=2)[1]
    assert (error.type, error.attempts) == ("RuntimeError", 2)
