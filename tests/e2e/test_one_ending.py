"""A node ends alike in a slot's loop, through the broker, and in the test harness."""

import os
import uuid
from datetime import timedelta

import pytest

from pgdurable_celery import Durable, RunFailed, sql, task
from pgdurable_celery.testing import Harness
from tests.support import tasks
from tests.support.waiting import PATIENCE

TABLES = """
CREATE TABLE IF NOT EXISTS parents (id int PRIMARY KEY);
CREATE TABLE IF NOT EXISTS orphans (parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED);
"""
#: The node, and the type of its error and its attempts, or else its result.
CASES = {
    "a result": (task(tasks.add, 1, 2), 3),
    "a semicolon at the end": (sql("SELECT ';' AS s; -- done;"), [{"s": ";"}]),
    "a deferred foreign key": (sql("INSERT INTO orphans VALUES (1)"), ("ForeignKeyViolation", 2)),
    "two statements": (sql("select 1; select 2"), ("SyntaxError", 2)),
    "a function's body": (
        sql(
            "CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 2; END"
        ),
        [],
    ),
    "an error": (task(tasks.boom), ("ValueError", 2)),
    "NonRetryable": (task(tasks.give_up), ("NonRetryable", 1)),
    "Ignore": (task(tasks.ignoring), ("Ignore", 1)),
    "Reject": (task(tasks.rejecting), ("Reject", 1)),
    "a result that cannot be stored": (task(tasks.unstorable, "object"), ("BadValue", 1)),
    "a result that is too large": (task(tasks.unstorable, "huge"), ("BadValue", 1)),
    "too few arguments": (task("add", 1), ("TypeError", 1)),
    "an argument that cannot be serialised": (
        task(tasks.echo, uuid.UUID(int=1)).set(serializer="raw-text"),
        ("SerializerNotInstalled", 1),
    ),
    "an interval as an argument": (
        sql("SELECT interval '1 day' AS i") >> tasks.echo.s(),
        [{"i": timedelta(days=1)}],
    ),
    "a serializer that is not accepted": (
        task(tasks.echo).set(serializer="pickle"),
        ("ContentDisallowed", 1),
    ),
    "its own retries": (task(tasks.auto_retrying, "tag"), ("KeyError", 1)),
}


def end_of(run):
    try:
        return run.result(PATIENCE)
    except RunFailed as failed:
        return failed.error.type, failed.error.attempts


@pytest.mark.parametrize("case", CASES)
def test_on_a_worker(fleet, case):
    fleet.rows(TABLES)
    graph, expected = CASES[case]
    assert end_of(fleet.durable.start(graph, attempts=2)) == expected


def test_in_the_harness(site, monkeypatch):
    site.rows(TABLES)
    monkeypatch.setitem(os.environ, "PGDURABLE_DATABASE_URL", site.url)
    with Harness.around(Durable(tasks.app, max_result_bytes=2**20)) as workflows:
        found = {case: end_of(workflows.run(graph, attempts=2)) for case, (graph, _) in CASES.items()}
    assert found == {case: expected for case, (_, expected) in CASES.items()}
