"""What people hold open: a lock on a table, or a transaction with each kind of client call in it."""

import contextlib
import time

import psycopg

from pgdurable_celery import Debounce, Durable, DurableError, child
from tests.chaos.stories import CUT_SHORT, GO, persistently

TABLES = [
    "nodes",
    "instances",
    "_runs",
    "_due",
    "_attempts",
    "_executions",
    "_workers",
    "_signals",
    "_buckets",
]
CALLS = [
    lambda run, **how: run.signal("unheard", key="key", **how),
    lambda run, **how: run.cancel(**how),
    lambda run, **how: run.pause(**how),
    lambda run, **how: run.resume(**how),
    lambda run, **how: run.upgrade(GO, **how),
    lambda run, **how: run.fork(**how),
    lambda run, **how: run.delete(cancel=True, **how),
]


@contextlib.contextmanager
def _left_open(site, seconds):
    """It is rolled back, unless another fault has ended it first."""

    def begun():
        connection = site.connect(autocommit=True)
        # The suite's usual timeout may be too short, since a longer lease makes the hold longer.
        connection.execute(f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{seconds + 10:.0f}s'")
        return connection

    with contextlib.closing(persistently(begun)) as connection, contextlib.suppress(*CUT_SHORT):
        yield connection
        time.sleep(seconds)


def lock_table(site, rng, seconds):
    with _left_open(site, seconds) as connection:
        connection.execute(
            f"LOCK TABLE df.{rng.choice(TABLES)} IN {rng.choice(['SHARE', 'ACCESS EXCLUSIVE'])} MODE"
        )


def leave_calls_open(site, rng, seconds, record):
    durable, key = Durable(database_url=site.url), f"held {rng.random()}"
    parent = persistently(durable.start, GO >> child("SELECT 1", key=key) >> GO, key=f"parent of {key}")
    record.expected[parent] = [("completed", {"signal_name": "go", "timed_out": False, "data": None})]
    runs = persistently(durable.list, status=["pending", "running", "failed"], limit=200)
    debounced = durable.workflow("held", "SELECT 1", debounce=Debounce(1))
    with _left_open(site, seconds) as connection:
        connection.execute("SET LOCAL lock_timeout = 500")
        durable.start("SELECT 1", key=key, connection=connection)
        debounced.start(connection=connection)
        durable.set_limit("work", concurrency=100, connection=connection)
        for call, run in zip(CALLS * 3, rng.sample(runs, len(runs)), strict=False):
            if run != parent and "idle" not in (run.info.tags or {}):
                with (
                    contextlib.suppress(DurableError, psycopg.errors.LockNotAvailable),
                    connection.transaction(),
                ):
                    call(run, connection=connection)
        parent.signal("go", key="first")
    for click in ("first", "second"):
        persistently(parent.signal, "go", key=click)
