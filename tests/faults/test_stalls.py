"""A run that cannot be advanced backs off, is named by `doctor`, and fails with the cause."""

import json

import pytest

from pgdurable_celery import for_each, join, map_, ref, sql, task, wait_for_signal
from pgdurable_celery.graph.envelope import to_envelope
from tests.support import tasks
from tests.support.site import cli, error_of, insert
from tests.support.waiting import PATIENCE, until

TROUBLE = """
CREATE SEQUENCE tries;
CREATE FUNCTION trouble() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('public.tries'); {}; END $$;
CREATE TRIGGER trouble BEFORE INSERT ON df._due FOR EACH ROW WHEN (NEW.payload::text ~ '{}') EXECUTE FUNCTION trouble();
"""
NO_MEMORY = "RAISE out_of_memory USING MESSAGE = 'cannot allocate memory'"
MEGABYTE = sql("SELECT repeat('x', 1000000)")


def doomed(tag):
    return (
        insert(tag, "charge").compensate(insert(tag, "refund"))
        >> wait_for_signal("go")
        >> insert(tag, "next")
    )


def progress(fleet):
    return json.loads(cli(fleet.url, "doctor", "--json").stdout)["progress"]


def hurry(fleet, run):
    """Skip the waits between tries, until the run ends."""
    until(lambda: fleet.hurry() or run.status() == "failed", 100, every=0.3)


@pytest.mark.parametrize(
    ("refused", "marks", "undo_failed"),
    [("next", ["charge", "refund"], False), ("next|refund", ["charge"], True)],
)
def test_a_run_backs_off_and_then_fails_with_the_cause(own_fleet, tag, refused, marks, undo_failed):
    fleet = own_fleet()
    fleet.rows(TROUBLE.format(NO_MEMORY, refused))
    fleet.worker(concurrency=1)
    run = fleet.durable.start(doomed(tag))
    run.signal("go")
    until(lambda: not progress(fleet)["ok"], every=0.2)
    assert fleet.result("SELECT 1 AS n") == [{"n": 1}]
    assert progress(fleet) == {
        "ok": False,
        "detail": f"these runs are not advancing: {run.id} (cannot allocate memory)",
    }
    hurry(fleet, run)
    assert (error_of(run).message, fleet.marks(tag)) == ("cannot allocate memory", marks)
    assert fleet.value("SELECT last_value FROM tries") <= 9
    assert (fleet.durable.list(status="failed", undo_failed=undo_failed), progress(fleet)["ok"]) == (
        [run],
        True,
    )


def test_a_run_goes_on_when_its_trouble_passes(own_fleet, tag):
    fleet = own_fleet()
    fleet.rows(TROUBLE.format(NO_MEMORY, "next"))
    fleet.worker(concurrency=1)
    run = fleet.durable.start(doomed(tag))
    run.signal("go")
    until(lambda: not progress(fleet)["ok"], every=0.2)
    fleet.rows("DROP TRIGGER trouble ON df._due")
    assert (run.wait(PATIENCE), fleet.marks(tag)) == ("completed", ["charge", "next"])


def test_a_run_that_kills_whatever_advances_it_fails_too(own_fleet, tag):
    fleet = own_fleet()
    fleet.rows(TROUBLE.format("PERFORM pg_terminate_backend(pg_backend_pid())", "next"))
    fleet.worker(concurrency=2)
    run = fleet.durable.start(doomed(tag))
    until(lambda: fleet.marks(tag))
    run.signal("go")
    hurry(fleet, run)
    assert (error_of(run).type, fleet.marks(tag)) == ("WorkerLost", ["charge", "refund"])


def test_doctor_names_a_run_that_has_long_been_due(site):
    run = site.durable.start("SELECT 1")
    assert progress(site)["ok"]
    site.rows("UPDATE df._due SET ready_at = ready_at - interval '5 min'")
    assert f"{run.id} (due for 3" in progress(site)["detail"]


def test_what_is_gathered_has_a_limit_and_for_each_gathers_nothing(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    run, error = fleet.failure(
        insert(tag).compensate(insert(tag)) >> map_(range(300), MEGABYTE, concurrency=4)
    )
    assert "over the limit of 64 MiB; use for_each" in error.message
    assert (len(fleet.marks(tag)), len(run.attempts()) < 80) == (2, True)
    assert "over the limit of 64 MiB" in fleet.failure(join(*[MEGABYTE] * 68))[1].message
    assert fleet.result(for_each(range(70), MEGABYTE, concurrency=4)) == {
        "total": 70,
        "completed": 70,
        "failed": 0,
    }


def test_for_each_counts_its_failures_from_python_and_from_sql(fleet):
    counts = {"total": 3, "completed": 2, "failed": 1}
    body = task(tasks.boom, when=ref("item"))
    assert fleet.result(for_each([0, 1, 0], body, on_error="collect"), attempts=1) == counts
    written = """'SELECT * FROM generate_series(0, 2) n' |=> 'rows'
        ~> df.for_each('$rows', 'SELECT 1 / $row.n', item_name => 'row', on_error => 'collect')"""
    assert fleet.start_sql(written).result(PATIENCE) == counts
    assert fleet.result(for_each([], body)) == {"total": 0, "completed": 0, "failed": 0}


@pytest.mark.parametrize(("tries", "result"), [(0, "new"), (3, "old")])
def test_a_move_is_refused_only_after_several_suspicious_tries(own_fleet, tries, result):
    fleet, first = own_fleet(), task("echo", 1).named("first")
    run = fleet.durable.start(first >> task("echo", "old"))
    fleet.rows("SELECT df.upgrade(%s, %s)", run.id, to_envelope(first >> task("echo", "new")))
    for _ in range(tries):
        fleet.rows("""SELECT df._stall(%s, '{"type": "WorkerLost", "message": "it died"}', false)""", run.id)
    # As after a lock on df._runs, under which no slot can say that it lives.
    fleet.rows("UPDATE df._due SET sends = 3")
    fleet.worker()
    assert run.result(PATIENCE) == result
