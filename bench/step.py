"""The step that every contender runs, and the shapes of work."""

import functools
import os
import time

import psycopg

SCHEMA = "CREATE TABLE steps (run int, at timestamptz NOT NULL DEFAULT clock_timestamp())"
SLOTS = 4
#: How many steps run in parallel at each stage of a run.
SHAPES = {"single": [1], "sequence": [1] * 10, "wide": [1000, 1], "fan": [1, 5, 1]}


@functools.cache
def _connection(_pid, _thread):
    return psycopg.connect(os.environ["BENCH_DATABASE_URL"], autocommit=True)


def insert(run, thread=None):
    if seconds := float(os.environ.get("BENCH_STEP_SECONDS", "0")):
        time.sleep(seconds)
    _connection(os.getpid(), thread).execute("INSERT INTO steps VALUES (%s)", [run])
