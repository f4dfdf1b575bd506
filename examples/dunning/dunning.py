"""Chases an unpaid invoice for a month. `DUNNING_VERSION=2` stands for the next deploy, which adds a text message."""

import os
from datetime import timedelta

from celery import Celery

from pgdurable_celery import Durable, race, ref, seq, sleep, sql, wait_for_signal

app = Celery("dunning")
durable = Durable(app)

DAY = timedelta(seconds=float(os.environ.get("DUNNING_DAY", "86400")))


def notice(kind):
    return sql(f"INSERT INTO notices VALUES ($input.invoice, '{kind}')").named(kind)


text = [notice("text")] if os.environ.get("DUNNING_VERSION") == "2" else []
chase = seq(
    notice("reminder"),
    sleep(7 * DAY).named("first_week"),
    *text,
    notice("warning"),
    sleep(21 * DAY).named("grace"),
    notice("suspension"),
)

dunning = durable.workflow(
    "dunning", race(chase, wait_for_signal("paid")), tags={"invoice": ref("input.invoice")}
)
