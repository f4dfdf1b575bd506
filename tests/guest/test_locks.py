"""Whatever someone holds open, a run waits it out, and no other run waits with it."""

import json

import pytest

from pgdurable_celery import Debounce, child, race, task, wait_for_signal
from tests.support import tasks
from tests.support.site import cli, insert, wait_until_running
from tests.support.waiting import PATIENCE, until

#: More than it takes to end a run that keeps killing its process.
TRIES = 12


@pytest.fixture
def fleet(own_fleet):
    (fleet := own_fleet()).worker(concurrency=1)
    return fleet


def let_it_try(fleet, run):
    """A try writes the run's event once or twice."""
    seen = set()

    def has_tried():
        fleet.hurry("instance_id = %s AND due_at > now() + interval '1 s'", run.id)
        seen.update(fleet.rows("SELECT max(due_at) FROM df._due WHERE instance_id = %s", run.id))
        return len(seen) > 3 * TRIES or run.status() != "running"

    until(has_tried, 3 * PATIENCE)


def lock_wait(run):
    return next((each for each in run.waits() if each.waits_for == "lock"), None)


def doctor(fleet):
    return json.loads(cli(fleet.url, "doctor", "--json").stdout)["locks"]


HELD = {
    "an index build": lambda fleet, run, connection: connection.execute("CREATE INDEX ON df.nodes (status)"),
    "a start with its child's key": lambda fleet, run, connection: fleet.durable.start(
        "SELECT 1", key="key", connection=connection
    ),
    "a pause of its child": lambda fleet, run, connection: fleet.durable.list(parent=run)[0].pause(
        connection=connection
    ),
    "a fork": lambda fleet, run, connection: run.fork(connection=connection),
    "an update of its row": lambda fleet, run, connection: connection.execute(
        "UPDATE df.instances SET updated_at = now() WHERE id = %s", [run.id]
    ),
    "a lock on its nodes": lambda fleet, run, connection: connection.execute(
        "SELECT FROM df.nodes FOR UPDATE"
    ),
}


@pytest.mark.parametrize("held", HELD)
def test_a_run_waits_out_a_lock_and_says_whose_it_is(fleet, tag, held):
    waiting = race(wait_for_signal("go").named("go"), child(wait_for_signal("never").named("never")))
    run = fleet.durable.start(
        insert(tag).compensate(insert(tag, "undone")) >> waiting >> child("SELECT 1", key="key")
    )
    wait_until_running(until(lambda: fleet.durable.list(parent=run))[0], "never")
    assert doctor(fleet)["ok"]

    with fleet.connect(application_name="holder") as connection:
        HELD[held](fleet, run, connection)
        run.signal("go")
        let_it_try(fleet, run)
        holder = f"pid {connection.info.backend_pid} (role {connection.info.user}, application 'holder')"
        assert (run.status(), lock_wait(run).detail.startswith(holder)) == ("running", True)
        assert holder in until(lambda: not (found := doctor(fleet))["ok"] and found["detail"])
        assert "waiting for a lock" in cli(fleet.url, "show", run.id).stdout
        connection.rollback()

    assert (run.wait(PATIENCE), fleet.marks(tag), run.waits()) == ("completed", [""], [])


def test_an_upgrade_that_has_waited_for_a_lock_is_still_made(fleet):
    run = fleet.durable.start(waiting := wait_for_signal("go").named("go"))
    wait_until_running(run, "go")
    with fleet.connect() as holder, fleet.connect() as connection:
        holder.execute("SELECT FROM df.nodes FOR UPDATE")
        run.upgrade(waiting >> task(tasks.echo, "new"), connection=connection)
        connection.commit()
        until(lambda: lock_wait(run))
    run.signal("go")
    assert run.result(PATIENCE) == "new"


def test_doctor_names_a_lock_that_stops_its_own_reads(site):
    with site.connect() as connection:
        connection.execute("LOCK TABLE df._migrations, df._due")
        assert f"pid {connection.info.backend_pid} " in until(
            lambda: not (found := doctor(site))["ok"] and found["detail"]
        )


def test_a_run_whose_events_cannot_be_taken_says_so(site):
    run = site.durable.start("SELECT 1")
    with site.connect() as connection:
        connection.execute("LOCK TABLE df._due IN SHARE MODE")
        assert "has locked df._due" in until(lambda: lock_wait(run)).detail


def test_no_slot_waits_for_open_forks(fleet):
    runs = fleet.durable.start_many(wait_for_signal("go"), range(20), label="forked")
    until(lambda: all(run.waits() for run in runs))
    with fleet.connect() as connection:
        for run in runs:
            run.fork(connection=connection)
        fleet.durable.signal("go", label="forked")
        other, is_waiting = (
            fleet.durable.start("SELECT 1"),
            "SELECT FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))",
        )
        while other.status() != "completed" or not all(map(lock_wait, runs)):
            assert not fleet.rows(is_waiting, connection.info.backend_pid)
    assert {run.wait(PATIENCE) for run in runs} == {"completed"}


SCHEDULED = """
from pgdurable_celery import Debounce
durable.workflow("synced", "SELECT 1", debounce=Debounce(3600), schedule={!r})
durable.workflow("ticking", "SELECT 1")
"""


@pytest.mark.parametrize("is_in_code", [False, True])
def test_an_open_debounced_start_stops_no_other_schedule(own_fleet, is_in_code):
    fleet = own_fleet()
    synced = fleet.durable.workflow("synced", "SELECT 1", debounce=Debounce(3600))
    with fleet.connect() as connection:
        synced.start(connection=connection)
        fleet.worker(setup=SCHEDULED.format("* * * * * *" if is_in_code else None), concurrency=1)
        for name in ["synced"] * (not is_in_code) + ["ticking"]:
            fleet.durable.schedule(name, "* * * * * *")
        until(lambda: fleet.durable.count(workflow="ticking") >= 3)
        if not is_in_code:
            assert "waits for a lock" in fleet.durable.schedules("synced")[0].problem
            assert f"pid {connection.info.backend_pid} " in doctor(fleet)["detail"]
    until(lambda: [each for each in fleet.durable.schedules("synced") if each.last_run and not each.problem])


def test_an_open_call_on_one_run_holds_up_no_other_erasure(fleet):
    undoing = "SELECT 1 AS n"
    graph = insert("erased").compensate(task(tasks.gated, "undo") >> undoing) >> wait_for_signal(
        "never"
    ).named("never")
    runs = fleet.durable.start_many(graph, range(2), label="erased")
    for run in runs:
        wait_until_running(run, "never")
    fleet.durable.delete(label="erased", cancel=True)
    with fleet.connect() as connection:
        connection.execute("SELECT FROM df._attempts WHERE instance_id = %s FOR UPDATE", [runs[0].id])
        fleet.open_gate("undo")
        until(lambda: fleet.durable.list(label="erased") == runs[:1])
    until(lambda: not fleet.durable.count(label="erased"))


def test_an_apps_own_lock_timeout_spends_no_attempt_of_an_atomic_task(own_fleet, tag):
    fleet = own_fleet()
    fleet.rows(f"ALTER DATABASE {fleet.parameters['dbname']} SET lock_timeout = 50")
    fleet.worker(app="tests.dynamic.atomic_app", setup="psycopg", concurrency=1)
    with fleet.connect() as connection:
        connection.execute("LOCK TABLE df._attempts IN SHARE MODE")
        run = fleet.durable.start(task("upsert", tag, None).atomic(), attempts=1)
        until(lambda: fleet.value("SELECT last_value FROM marks_id_seq") >= 3 or run.status() == "failed")
    assert (run.wait(PATIENCE), len(fleet.marks(tag))) == ("completed", 1)
