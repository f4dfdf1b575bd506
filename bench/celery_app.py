"""One Celery app for canvas and for this package, which is imported only for its own turns."""

import os

from celery import Celery

from bench import step

app = Celery("bench", broker=os.environ["BENCH_REDIS_URL"], backend=os.environ["BENCH_REDIS_URL"])
insert = app.task(name="insert")(step.insert)

if os.environ.get("PGDURABLE_DATABASE_URL"):
    from pgdurable_celery import Durable

    durable = Durable(app)
