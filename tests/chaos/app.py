"""The app of the chaos suite's workers. Its tasks write to a file, which no fault reaches."""

import asyncio
import json
import logging
import os
import time
from pathlib import Path

import psycopg

from pgdurable_celery import Durable, current_step, ref, steps
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT
from tests.chaos import workload
from tests.chaos.stories import persistently
from tests.support import random_graphs
from tests.support.tasks import app

app.conf.update(json.loads(os.environ["TEST_CELERY"]))
for chatty in ("celery.app.trace", "celery.worker.strategy"):  # Two lines for every task.
    logging.getLogger(chatty).setLevel(logging.WARNING)
_opened = []


def connection():
    if not _opened or _opened[0].closed:
        url = os.environ["PGDURABLE_DATABASE_URL"] + workload.IMPATIENT
        _opened[:] = [persistently(psycopg.connect, url, autocommit=True)]
    return _opened[0]


def note(request, **facts):
    facts |= {"task": request.id, "run": current_step().run_id, "at": time.time()}
    with Path(os.environ["PGDURABLE_CHAOS_JOURNAL"]).open("a") as journal:
        journal.write(json.dumps(facts) + "\n")


def effect_key():
    """A loop that tries again repeats its idempotency keys, so this has the iteration too. The first count is of resumes."""
    return f"{current_step().idempotency_key} {CURRENT_ATTEMPT.get().work.generation[1:]}"


def result_of(seen):
    if (value := random_graphs.work(*seen)) is None:
        raise ValueError("no luck")
    return value


@app.task(name="chaos.key", bind=True)
def key(self):
    note(self.request)
    return effect_key()


@app.task(name="chaos.work", bind=True, acks_late=True)
def work(self, effect, *seen, is_limited=False):
    began = time.time()
    note(self.request, effect=effect)
    time.sleep(0.01)
    note(self.request, began=began, is_limited=is_limited)
    return result_of(seen)


@app.task(name="chaos.awaited", bind=True)
async def awaited(self, effect, *seen):
    note(self.request, effect=effect)
    await asyncio.sleep(0.005)
    current_step().progress(1, 1)
    return result_of(seen)


@app.task(name="chaos.write", bind=True)
def write(self):
    note(self.request)
    effect = effect_key()
    connection().execute("INSERT INTO effects SELECT %s FROM pg_sleep(0.01)", [effect])
    return effect


@app.task(name="chaos.plan", bind=True)
def plan(self, *seen):
    note(self.request)
    return workload.plain(*seen)


@app.task(name="chaos.hook", bind=True)
def hook(self, run):
    note(self.request, heard_of=run["id"])


@app.task(name="chaos.speak", bind=True)
def speak(self, words):
    note(self.request)
    for word in words:
        current_step().emit(word)
        time.sleep(0.01)
    return len(words)


@app.task(name="chaos.double", bind=True, acks_late=True, reject_on_worker_lost=True)
def double(self, number):
    note(self.request)
    return 2 * number


durable = Durable(app, connection=connection)


@durable.function(name="talker")
def talker(story: int) -> int:
    total = 0
    for turn in range(2):
        event = steps.wait_for_signal("say")
        count = speak(event.data)
        steps.sql("INSERT INTO effects VALUES ($effect)", effect=f"turn {turn} of {story}")
        total += sum(steps.parallel(double(each) for each in range(count)))
        steps.emit("over")
        steps.reply(event, count)
    return total


durable.workflow("by_name", workload.plain(*(ref(f"input.{index}") for index in range(5))))
durable.workflow("tick", workload.effect("'tick ' || $input.tick"))
durable.on_end(hook, status=["completed", "failed"], workflow="hooked")
