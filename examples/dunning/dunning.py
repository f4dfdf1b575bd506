"""Chases an unpaid invoice for a month. `DUNNING_VERSION=2` stands for the next deploy, which adds a text message."""

import os
from datetime import timedelta

from celery import Celery

from pgdurable_celery import Durable, ref, steps

app = Celery("dunning")
durable = Durable(app)

DAY = timedelta(seconds=float(os.environ.get("DUNNING_DAY", "86400")))
SENDS_TEXT = os.environ.get("DUNNING_VERSION") == "2"


@steps.inline
def chase(invoice: int) -> None:
    steps.sql("INSERT INTO notices VALUES ($invoice, 'reminder')")
    steps.sleep(7 * DAY)
    if SENDS_TEXT:
        steps.sql("INSERT INTO notices VALUES ($invoice, 'text')")
    steps.sql("INSERT INTO notices VALUES ($invoice, 'warning')")
    steps.sleep(21 * DAY)
    steps.sql("INSERT INTO notices VALUES ($invoice, 'suspension')")


@durable.function(tags={"invoice": ref("input.invoice")})
def dunning(invoice: int) -> None:
    steps.race(chase(invoice), steps.wait_for_signal("paid"))
