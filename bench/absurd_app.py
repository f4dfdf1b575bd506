"""One of Absurd's worker processes, polling every 10 ms."""

import functools
import os

from absurd_sdk import Absurd

from bench import step

absurd = Absurd(os.environ["BENCH_DATABASE_URL"])


@absurd.register_task("run")
def whole(run, context):
    for number in range(len(step.SHAPES["sequence"])):
        context.step(f"step {number}", functools.partial(step.insert, run))


print(" ready.", flush=True)
absurd.start_worker(poll_interval=0.01)
