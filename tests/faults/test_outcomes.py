"""A task that has finished does not run again because its outcome could not be written."""

import os
import signal

import pytest

from pgdurable_celery import race, task, wait_for_signal
from tests.support import tasks
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until

# It needs no database, so it can end during an outage.
OFFLINE = """
import pathlib, time

@app.task(name="offline")
def offline(folder, fails):
    with pathlib.Path(folder, "runs").open("a") as runs:
        runs.write("x")
    while not pathlib.Path(folder, "open").exists():
        time.sleep(0.02)
    if fails:
        raise ValueError("its own")
    return "done"
"""
TROUBLE = """
CREATE FUNCTION trouble() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NEW; END $$;
CREATE TRIGGER trouble BEFORE INSERT ON df._attempts FOR EACH ROW WHEN ({}) EXECUTE FUNCTION trouble();
"""
FULL_DISK = TROUBLE.format("RAISE disk_full", "true")


@pytest.mark.parametrize("fails", [False, True])
def test_an_outcome_outlasts_an_outage(own_postgres, own_fleet, run_ahead, tmp_path, fails):
    fleet = own_fleet(own_postgres.url, run_ahead=run_ahead)
    fleet.worker(setup=OFFLINE, concurrency=1)
    run = fleet.durable.start(
        task("offline", str(tmp_path), fails).retry(1).catch("SELECT $error.message AS m")
    )
    until((tmp_path / "runs").exists)
    own_postgres.process.stop(signal.SIGQUIT)
    (tmp_path / "open").touch()
    until(lambda: fleet.heard("ended", task="offline"))
    own_postgres.process.start()
    assert run.result(PATIENCE) == ([{"m": "its own"}] if fails else "done")
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize("leaving", ["staying", "recycled", "shut down"])
def test_an_outcome_outlasts_a_full_disk_and_holds_its_process_back(own_fleet, tag, leaving):
    fleet = own_fleet()
    fleet.rows(FULL_DISK)
    worker = fleet.worker(*["--max-tasks-per-child=1"] * (leaving == "recycled"), concurrency=2)
    run = fleet.durable.start(task(tasks.mark, tag, "done"))
    (ended,) = until(lambda: fleet.heard("ended", task="mark"))
    if leaving == "shut down":
        os.kill(worker.pid, signal.SIGTERM)
    if leaving != "staying":
        until(lambda: fleet.heard("exiting", pid=ended["pid"]))
    fleet.rows("DROP TRIGGER trouble ON df._attempts")
    if leaving == "shut down":
        assert worker.wait() == 0
        fleet.restart(worker)
    assert (run.result(PATIENCE), fleet.marks(tag), len(run.attempts())) == ("done", ["done"], 1)


def test_a_retry_that_could_not_be_written_is_made_once(own_fleet, tag):
    fleet = own_fleet()
    fleet.rows(FULL_DISK)
    fleet.worker(concurrency=1)
    run = fleet.durable.start(task(tasks.flaky, tag, 1))
    until(lambda: fleet.heard("ended", task="flaky"))
    fleet.rows("DROP TRIGGER trouble ON df._attempts")
    assert (run.result(PATIENCE), [each.attempt for each in run.attempts()]) == (2, [1, 2])


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("RAISE query_canceled USING MESSAGE = 'too slow'", "too slow"),
        ("PERFORM pg_terminate_backend(pg_backend_pid())", "lost the connection"),
    ],
)
def test_an_outcome_that_can_never_be_written_fails_its_node_with_the_cause(own_fleet, tag, trouble, cause):
    fleet = own_fleet()
    fleet.rows(TROUBLE.format(trouble, "NEW.error IS NULL"))
    fleet.worker(concurrency=1)
    run = fleet.durable.start(task(tasks.mark, tag))
    assert cause in error_of(run).message
    assert (len(fleet.marks(tag)), len(run.attempts())) == (1, 1)


def test_a_statement_whose_outcome_can_never_be_written_fails_too(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.rows(TROUBLE.format("RAISE out_of_memory", "NEW.error IS NULL"))
    fleet.worker(concurrency=1)
    assert fleet.failure("SELECT 1", attempts=2)[1].sqlstate == "53200"


def test_the_roles_statement_timeout_binds_its_statements_and_not_the_engine(own_fleet):
    fleet = own_fleet()
    fleet.rows(TROUBLE.format("PERFORM pg_sleep(0.4)", "true"))
    fleet.rows(f"ALTER DATABASE {fleet.parameters['dbname']} SET statement_timeout = 200")
    fleet.worker(concurrency=1)
    assert fleet.result(task(tasks.echo, 1) >> "SELECT 2 AS n", attempts=1) == [{"n": 2}]
    assert fleet.failure("SELECT pg_sleep(5)", attempts=1)[1].sqlstate == "57014"


def test_a_task_whose_result_is_dropped_shows_among_the_attempts(fleet, tag):
    run = fleet.durable.start(race(task(tasks.gated, tag), wait_for_signal("go")))
    until(lambda: fleet.marks(tag))
    run.signal("go")
    run.result(PATIENCE)
    fleet.open_gate(tag)
    assert [each.error.type for each in run.attempts()] == ["Abandoned"]
