"""Ordinary Celery tasks, as a user's app would have them."""

import asyncio
import base64
import gc
import os
import pickle
import signal
import time
from datetime import datetime

import psycopg
import pydantic
from celery import Celery, Task, signals
from celery.exceptions import Ignore, Reject
from celery.result import ResultBase
from celery.utils.log import get_task_logger

from pgdurable_celery import NonRetryable, RetryAfter, current_step, join, ref, sql, task
from tests.support import random_graphs

app = Celery("tests", set_as_current=False)


def database():
    return psycopg.connect(os.environ["PGDURABLE_DATABASE_URL"], autocommit=True, prepare_threshold=None)


def write_mark(tag, note=None):
    """Leave a trace, and return how many the tag now has."""
    with database() as connection:
        connection.execute("INSERT INTO marks (tag, note) VALUES (%s, %s)", [tag, note and str(note)])
        return connection.execute("SELECT count(*) FROM marks WHERE tag = %s", [tag]).fetchone()[0]


def wait_at(gate):
    with database() as connection:
        while not connection.execute("SELECT FROM marks WHERE tag = %s", [f"open {gate}"]).rowcount:
            time.sleep(0.02)


@app.task(name="add")
def add(a, b):
    return a + b


@app.task(name="echo")
def echo(value=None):
    return value


@app.task(name="gather")
def gather(*args, **kwargs):
    return [list(args), kwargs]


@app.task(name="mark")
def mark(tag, note=None):
    write_mark(tag, note)
    return note


@app.task(name="gated")
def gated(gate, value=None):
    """Marks its start, and returns once the test opens the gate."""
    write_mark(gate, os.getpid())
    wait_at(gate)
    return value


@app.task(name="flaky")
def flaky(tag, failures):
    if (count := write_mark(tag, current_step().idempotency_key)) <= failures:
        raise ConnectionError(f"failure {count}")
    return count


@app.task(name="boom")
def boom(*_, when=True):
    if when:
        raise ValueError("boom")


@app.task(name="give_up")
def give_up():
    raise NonRetryable("no point")


@app.task(name="die")
def die(tag, times):
    if write_mark(tag) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@app.task(name="hashed")
def hashed(*seen):
    if (value := random_graphs.work(*seen)) is None:
        raise ValueError("no luck")
    return value


@app.task(name="unstorable")
def unstorable(kind):
    return {
        "object": object(),
        "nul": "a\0b",
        "nan": float("nan"),
        "surrogate": "\ud800",
        "huge": "x" * 2**21,
    }[kind]


@app.task(name="nul_in_error")
def nul_in_error():
    raise ValueError("a\0b\ud800")


@app.task(name="inspect", bind=True)
def inspect(self, *_):
    request, step = self.request, current_step()
    return {
        "id": request.id,
        "parent": request.parent_id,
        "group": request.group,
        "chord": request.chord and request.chord["task"],
        "is_eager": request.is_eager,
        "is_ahead": request.reply_to is None,
        "queue": request.delivery_info["routing_key"],
        "priority": request.delivery_info["priority"],
        "headers": request.headers,
        "worker": request.hostname,
        "step": step and vars(step),
    }


@app.task(name="footprint", bind=True)
def footprint(self):
    gc.collect()
    pubsub = self.backend.result_consumer._pubsub
    objects = gc.get_objects()
    return {
        "subscriptions": len(pubsub.channels) if pubsub else 0,
        "results": sum(issubclass(type(each), ResultBase) for each in objects),
        "objects": len(objects),
    }


@app.task(name="self_retrying", bind=True, max_retries=2)
def self_retrying(self, tag, succeed_at, round_=0):
    write_mark(tag, f"{self.request.retries}/{round_}")
    if self.request.retries < succeed_at:
        raise self.retry(exc=KeyError("not yet"), countdown=0, args=(tag, succeed_at, round_ + 1))
    return self.request.retries


@app.task(name="auto_retrying", autoretry_for=(KeyError,), max_retries=1, default_retry_delay=0)
def auto_retrying(tag):
    write_mark(tag)
    raise KeyError("never")


@app.task(name="replacing", bind=True)
def replacing(self, signature):
    return self.replace(app.signature(signature))


@app.task(name="ignoring")
def ignoring():
    raise Ignore


@app.task(name="rejecting")
def rejecting():
    raise Reject("no", requeue=False)


@app.task(name="soft_limited", soft_time_limit=0.3)
def soft_limited():
    time.sleep(60)


@app.task(name="hard_limited", time_limit=0.5)
def hard_limited():
    time.sleep(60)


@app.task(name="exiting")
def exiting(tag):
    write_mark(tag)
    raise SystemExit


@app.task(name="rate_limited", bind=True, rate_limit="1000/s")
def rate_limited(self):
    return self.request.reply_to is not None


class Wrapping(Task):
    def __call__(self, *args, **kwargs):
        return {"wrapped": super().__call__(*args, **kwargs)}

    def before_start(self, task_id, args, kwargs):
        if args[0] == "refuse":
            raise PermissionError("not today")

    def on_success(self, result, task_id, args, kwargs):
        write_mark(args[0], "on_success")


@app.task(name="custom", base=Wrapping, bind=True)
def custom(self, tag):
    return self.request.id is not None


class Order(pydantic.BaseModel):
    id: int
    at: datetime


@app.task(name="typed", pydantic=True)
def typed(order: Order) -> Order:
    return Order(id=order.id + 1, at=order.at)


@app.task(name="signalled")
def signalled(tag):
    return tag


@signals.task_prerun.connect
@signals.task_postrun.connect
def _around(sender, signal, args, **_):
    if sender.name == "signalled":
        write_mark(args[0], signal.name)


@app.task(name="detailed_errback")
def detailed_errback(request, error, traceback, tag):
    write_mark(tag, f"{request.id} {error!r} {'in boom' in traceback}")


@app.task(name="chatty")
def chatty():
    get_task_logger(__name__).info("100%% of %s", "it")


@app.task(name="timed")
def timed(tag, seconds=0.03, fails=False):
    """Marks when it began and ended, by its own clock."""
    began = time.time()
    time.sleep(seconds)
    write_mark(tag, f"{began} {time.time()}")
    if fails:
        raise ValueError("timed")


@app.task(name="returns")
def returns(*given):
    """The graph that `returning` was given."""
    return pickle.loads(base64.b64decode(given[-1]))


def pickled(graph):
    return base64.b64encode(pickle.dumps(graph)).decode()


def returning(graph):
    return task("returns", pickled(graph))


@app.task(name="count_down")
def count_down(left, result="lift-off"):
    if not left:
        return result
    return sql(f"SELECT {left - 1} AS n").named("step") >> task("count_down", ref("step.n"), result)


@app.task(name="leaves")
def leaves(depth):
    return join(task("leaves", depth - 1), task("leaves", depth - 1)) >> total.s() if depth else 1


@app.task(name="total")
def total(numbers):
    return sum(numbers)


@app.task(name="reporting")
def reporting(gate):
    for done in range(100_001):
        current_step().progress(done, 200_000, "rows <b>")
    wait_at(gate)


@app.task(name="awaiting")
async def awaiting(value):
    await asyncio.sleep(0)
    return [value, current_step().node_id, os.getpid(), id(asyncio.get_running_loop())]


@app.task(name="awaiting_retries", autoretry_for=(KeyError,), max_retries=2, default_retry_delay=0)
async def awaiting_retries(tag):
    await asyncio.sleep(0)
    if write_mark(tag) < 3:
        raise KeyError(tag)
    return "third time"


@app.task(name="awaiting_too_long", soft_time_limit=0.3)
async def awaiting_too_long(tag):
    try:
        await asyncio.sleep(60)
    finally:
        write_mark(tag, "cleaned up")


@app.task(name="reporting_state", bind=True)
def reporting_state(self, value):
    self.update_state(state="HALFWAY")
    return {"id": self.request.id, "value": value}


@app.task(name="speak")
def speak(tag, *words, fails=0, dies=0, waits=False, name="default"):
    """Emits its words. Its first tries then raise or die, once a reader could have seen them."""
    step, tries = current_step(), write_mark(tag)
    for word in words:
        step.emit(word, name=name)
    if waits or tries <= dies:
        wait_at(tag)
    if tries <= dies:
        os.kill(os.getpid(), signal.SIGKILL)
    if tries <= fails:
        raise ValueError("lost the thread")
    return tries


@app.task(name="babble")
def babble(tag, emits=True):
    """Goes on until it is told to stop."""
    write_mark(tag, "began")
    while not (step := current_step()).is_cancelled:
        if emits:
            step.emit("la")
        time.sleep(0.01)
    step.emit("too late")
    write_mark(tag, "stopped")
    return "a part"


@app.task(name="babble_async", autoretry_for=[KeyError])
async def babble_async(tag):
    write_mark(tag, "began")
    try:
        await asyncio.sleep(3600)
    except asyncio.CancelledError:
        await asyncio.sleep(0.5)  # It is cancelled only once.
        write_mark(tag, "stopped")
        raise


def _throttled(self, tag, times, seconds=0):
    if write_mark(tag) <= times:
        raise RetryAfter(seconds)
    return self.request.retries


throttled = app.task(name="throttled", bind=True)(_throttled)
throttled_with_retries = app.task(
    name="throttled_with_retries", bind=True, autoretry_for=[Exception], max_retries=1
)(_throttled)
