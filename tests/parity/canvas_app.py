"""Tasks that note each call in Redis, under the key that their `log` argument names."""

import json
import os

import redis
from celery.exceptions import Ignore
from celery.result import AsyncResult

from pgdurable_celery import current_step
from tests.support.worker_app import app

store = redis.Redis.from_url(os.environ["TEST_REDIS"])


class Declined(Exception):
    def __init__(self, code, who):
        super().__init__(code, who)
        self.code = code


def note(log, *call):
    store.rpush(log, json.dumps(call, default=repr))


def seen(request):
    """A replacement is not shown the steps that follow it in a run."""
    info = request.delivery_info
    return [
        info["routing_key"],
        info["priority"],
        request.stamps,
        request.timelimit,
        request.kwargs["name"][0] != "r" and len(request.chain or ()),
    ]


@app.task(name="same", bind=True)
def same(self, *args, log, name):
    note(log, name, args, seen(self.request))
    return [name, *args] if args else name


@app.task(name="decline", bind=True)
def decline(self, *args, log, name):
    note(log, name, args, seen(self.request))
    raise Declined(402, "bank")


@app.task(name="swap", bind=True)
def swap(self, *args, log, name, canvas):
    note(log, name, args)
    return self.replace(app.signature(canvas))


@app.task(name="detailed")
def detailed(request, error, traceback, *, log, name):
    cause = error.__cause__ or error
    known = [request.task, request.args] if traceback else [request.task]
    note(log, name, type(error).__name__, type(cause).__name__, cause.args, vars(cause), known)


@app.task(name="by_id", bind=True)
def by_id(self, *args, log, name):
    note(log, name, [type(each).__name__ for each in args])


@app.task(name="reads_result")
def reads_result(task_id, *, log, name):
    result = AsyncResult(task_id)
    note(log, name, result.state, repr(result.result))


@app.task(name="stop", bind=True)
def stop(self, *args, log, name, code):
    note(log, name, args)
    exec(code, {"request": self.request})
    return name


@app.task(name="recruit", bind=True)
def recruit(self, *args, log, name, others):
    note(log, name, args)
    for other in others:
        self.add_to_chord(app.signature(other))
    return name


@app.task(name="ordered")
def ordered(results, *, log, name):
    note(log, name, sorted(results))
    return sorted(results)


@app.task(name="delegate")
def delegate(*, log, name):
    return same.apply_async((), {"log": log, "name": name}, task_id="delegated")


@app.task(name="pickled", serializer="pickle")
def pickled(*args, log, name):
    note(log, name, repr(args))
    return {8: (args, None)} if name == "maker" else repr(args)


@app.task(name="patient", bind=True)
def patient(self, task_id, *, log, name):
    note(log, name, self.request.retries)
    if not store.exists(f"{log} go on"):
        raise self.retry(countdown=0.05, max_retries=None)
    note(log, "done")


patient.max_retries = None


@app.task(name="step_key")
def step_key(*_):
    return current_step().idempotency_key


@app.task(name="once_more", bind=True)
def once_more(self, *args, log, name):
    note(log, name, self.request.retries, len(self.request.chain or ()), bool(self.request.chord))
    if not self.request.retries:
        raise self.retry(countdown=0)
    return name


@app.task(name="reports", bind=True)
def reports(self, *, log, name):
    self.update_state(state="PROGRESS", meta={"done": 1})
    note(log, name, self.AsyncResult(self.request.id).info)
    raise Ignore


@app.task(name="ping", durable=False)
def ping():
    pass
