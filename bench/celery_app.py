"""One Celery app for canvas and for this package, which is imported only for its own turns."""

import os
import time

from celery import Celery, chord

from bench import step

app = Celery("bench", broker=os.environ["BENCH_REDIS_URL"], backend=os.environ["BENCH_REDIS_URL"])
insert = app.task(name="insert")(step.insert)

if os.environ.get("BENCH_PRODUCTION"):
    import sentry_sdk

    app.conf.update(
        task_time_limit=300, task_soft_time_limit=240, task_acks_late=True, worker_send_task_events=True
    )
    sentry_sdk.init("http://key@127.0.0.1/1", transport=lambda event: None)
if os.environ.get("BENCH_OWN_QUEUE"):
    app.conf.task_routes = {"insert": {"queue": "own"}}


@app.task(name="nap")
def nap(seconds):
    time.sleep(seconds)


@app.task(name="next_chord", ignore_result=True)
def next_chord(run, widths):
    if widths:
        chord(
            [insert.si(run).set(ignore_result=True) for _ in range(widths[0])], next_chord.si(run, widths[1:])
        ).delay()


if os.environ.get("PGDURABLE_DATABASE_URL"):
    from pgdurable_celery import Durable, current_step

    durable = Durable(app)

    @app.task(name="emit_times")
    def emit_times(count, pause):
        for _ in range(count):
            current_step().emit(time.time())
            if pause:
                time.sleep(pause)
