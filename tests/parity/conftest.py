import contextlib
import gc
import json
import secrets

import pytest
import redis as redis_client
from celery import signature

from pgdurable_celery import Durable, RunFailed, from_canvas, internals
from tests.support.site import Fleet
from tests.support.waiting import PATIENCE, until

HANGS = ("hangs",)


class Side:
    """One of the two runs of a canvas."""

    def __init__(self, fleet):
        self.fleet, self.log = fleet, f"{fleet.prefix}{secrets.token_hex(4)}"

    def __call__(self, task, name, *args, immutable=False, **kwargs):
        kwargs |= {"log": self.log, "name": name}
        return signature(task, args, kwargs, immutable=immutable, app=self.fleet.app)

    def calls(self):
        return sorted((json.loads(each) for each in self.fleet.store.lrange(self.log, 0, -1)), key=repr)


class Twins(Fleet):
    def start(self, **celery):
        self.celery |= celery
        self.app.conf.update(celery)
        self.store = redis_client.Redis.from_url(self.redis_url)
        self.durable = Durable(self.app, database_url=self.url)
        # With one slot, and messages taken one at a time, a ping that comes back has seen all before it out.
        self.worker(
            "--queues=celery,other", "--prefetch-multiplier=1", app="tests.parity.canvas_app", concurrency=1
        )
        return self

    def settle(self, side):
        """Until no message is left, and no task has run since the last look."""

        def is_quiet():
            before = side.calls()
            for queue in ("other", "celery"):
                self.app.send_task("echo", queue=queue, priority=9).get(PATIENCE, interval=0.002)
            keys = self.store.keys(f"{self.prefix}celery[\x06]*") + self.store.keys(f"{self.prefix}other*")
            return not keys and not self.store.llen(f"{self.prefix}celery") and before == side.calls()

        until(lambda: is_quiet() and is_quiet())

    def by_celery(self, build):
        """How it ends, and every call that it makes."""
        with internals.as_current_app(self.app):  # Celery sends an empty part by that.
            result = build(side := Side(self)).apply_async()
        self.settle(side)
        return _end_of(result), side.calls()

    def by_run(self, build):
        with internals.as_current_app(self.app):
            run = self.durable.start(from_canvas(build(side := Side(self))))
        try:
            end = ("result", run.result(PATIENCE))
        except RunFailed as failed:
            end = ("error", failed.error.type, failed.error.original_message)
        self.settle(side)
        return end, side.calls()

    def compare(self, build):
        theirs = self.by_celery(build)
        assert self.by_run(build) == theirs
        return theirs


def _end_of(result):
    if result is None:
        return "result", None
    failed = [each.result for each in _with_parents(result) if each.state == "FAILURE"]
    if not failed:
        return ("result", _value(result)) if all(each.ready() for each in _leaves(result)) else HANGS
    error = next((each for each in failed if type(each).__name__ != "ChordError"), failed[0])
    # Celery's ChordError quotes the error that a run keeps.
    return (
        ("error", "Declined", "(402, 'bank')")
        if "raised Declined" in str(error)
        else ("error", type(error).__name__, str(error))
    )


def _value(result):
    return [_value(each) for each in result.results] if hasattr(result, "results") else result.result


def _leaves(result):
    return (
        [leaf for each in result.results for leaf in _leaves(each)]
        if hasattr(result, "results")
        else [result]
    )


def _with_parents(result):
    if result is None:
        return []
    members = [found for each in getattr(result, "results", ()) for found in _with_parents(each)]
    return ([] if hasattr(result, "results") else [result]) + members + _with_parents(result.parent)


@pytest.fixture(scope="module")
def make_twins(new_database, redis):
    made = {}
    with contextlib.ExitStack() as held:

        def get(run_ahead, **celery):
            if (key := repr((run_ahead, celery))) not in made:
                fleet = Twins(held.enter_context(new_database()), redis.url, held, run_ahead=run_ahead)
                made[key] = fleet.start(accept_content=["json", "pickle"], **celery)
            return made[key]

        yield get
        for fleet in made.values():
            # Celery's results unsubscribe as they go, which needs Redis to be up. It keeps those never read.
            fleet.app.backend._pending_results.concrete.clear()
        gc.collect()


@pytest.fixture
def twins(make_twins, run_ahead):
    return make_twins(run_ahead)
