"""Another team's app: it shares the broker, and has never heard of this package."""

import json
import os
import sys

from celery import Celery

app = Celery("foreign")
app.conf.update(json.loads(os.environ["TEST_CELERY"]), result_backend=None)


@app.task(name="foreign.double")
def double(number):
    return {"doubled": 2 * number, "has_package": "pgdurable_celery" in sys.modules}


@app.task(name="foreign.boom")
def boom():
    raise ValueError("boom")
