"""DBOS, with its queues polled every 10 ms. Branches have a queue of their own, as their parents hold slots."""

import os
import threading

from dbos import DBOS

from bench import step

POLL = 0.01
DBOS(
    config={
        "name": "bench",
        "system_database_url": os.environ["BENCH_DATABASE_URL"],
        "run_admin_server": False,
    }
)


@DBOS.step()
def insert(run):
    step.insert(run, threading.get_ident())


@DBOS.workflow()
def branch(run):
    insert(run)


@DBOS.workflow(name="run")
def whole(run, shape):
    for width in step.SHAPES[shape]:
        if width == 1:
            insert(run)
        else:
            for handle in [branches.enqueue(branch, run) for _ in range(width)]:
                handle.get_result(polling_interval_sec=POLL)


DBOS.launch()
DBOS.register_queue("runs", worker_concurrency=step.SLOTS, polling_interval_sec=POLL)
branches = DBOS.register_queue("branches", worker_concurrency=step.SLOTS, polling_interval_sec=POLL)
print(" ready.", flush=True)
threading.Event().wait()
