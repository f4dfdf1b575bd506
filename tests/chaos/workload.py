"""The workflows, and the tasks that they run. Tasks write to a file, which no fault reaches."""

import json
import os
import time
from pathlib import Path

from pgdurable_celery import Limit, current_step, http, map_, race, ref, seq, sql, task, wait_for_schedule
from pgdurable_celery.graph.builders import _node
from tests.support import random_graphs
from tests.support.tasks import app

SCHEMA = "CREATE TABLE effects (key text)"
WIDE_BODY = task("chaos.key") >> race("SELECT 1", task("chaos.key"))
AT_ONCE, IN_A_SECOND, RUNS_AT_ONCE = 2, 30, 4
WORK_LIMITS = Limit("work", concurrency=AT_ONCE), Limit("starts", rate=IN_A_SECOND)
RUN_LIMIT = Limit("runs", concurrency=RUNS_AT_ONCE)


def note(request, effect, began=None):
    """With `began`, the task is ending."""
    line = json.dumps(
        {
            "task": request.id,
            "run": current_step().run_id,
            "at": time.time(),
            "effect": effect,
            "began": began,
        }
    )
    with Path(os.environ["PGDURABLE_CHAOS_JOURNAL"]).open("a") as journal:
        journal.write(line + "\n")


@app.task(name="chaos.key", bind=True)
def key(self):
    note(self.request, None)
    return current_step().idempotency_key


@app.task(name="chaos.work", bind=True, acks_late=True)
def work(self, effect, *seen):
    began = time.time()
    note(self.request, effect)
    time.sleep(0.02)
    note(self.request, effect, began)
    if (value := random_graphs.work(*seen)) is None:
        raise ValueError("no luck")
    return value


def random_workflow(rng, web_url):
    """A graph and the ways it may end. Each piece of work has a SQL effect under a key of its own."""

    def make_work(*seen):
        upload = _node("HTTP_MULTIPART", url=web_url, parts=[{"name": "file", "data_b64": "AA=="}])
        extra = rng.choices(
            [[], [http(web_url)], [upload], [wait_for_schedule("* * * * * *")]], [14, 3, 1, 1]
        )[0]
        effect = sql("INSERT INTO effects SELECT $_key FROM pg_sleep(0.02)")
        extra += [map_(range(12), WIDE_BODY)] * (rng.random() < 0.05)  # Wider than the fleet.
        return seq(
            task("chaos.key").named("_key"),
            effect,
            *extra,
            task("chaos.work", ref("_key"), *seen).limit(*WORK_LIMITS),
        )

    tree, ends = random_graphs.random_case(rng, rng.randint(1, 3))
    return random_graphs.to_graph(tree, make_work, lambda _: task("chaos.key"), pause=0.05), ends
