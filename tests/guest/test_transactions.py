"""What a call does to its caller's transaction, and what the database's defaults do to a call."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgdurable_celery import Debounce, Limit, sql, task, wait_for_signal
from pgdurable_celery.local import servers
from tests.support.site import MARKS, Site, error_of, insert, rows_about, wait_until_running
from tests.support.waiting import PATIENCE, until

LEVELS = ["repeatable read", "serializable"]


def test_every_call_can_be_prepared_and_so_none_notifies(own_fleet):
    with servers.postgres(fsync="off", max_prepared_transactions=1) as server:
        fleet = own_fleet(server.url)
        fleet.durable.migrate()
        fleet.worker(concurrency=1)
        waiting = fleet.durable.start_many(wait_for_signal("go").named("go"), range(5))
        failed = fleet.failure("SELECT 1 / 0", attempts=1)[0]
        for run in waiting:
            wait_until_running(run, "go")
        waiting[2].pause()

        with fleet.connect() as connection:
            connection.tpc_begin("both")
            started = fleet.durable.start("SELECT 1", connection=connection)
            waiting[0].signal("go", connection=connection)
            waiting[1].cancel(connection=connection)
            waiting[2].resume(connection=connection)
            waiting[3].upgrade("SELECT 1" >> wait_for_signal("go").named("go"), connection=connection)
            waiting[4].delete(cancel=True, connection=connection)
            failed.resume(result=1, connection=connection)
            fleet.durable.set_limit("any", 1, connection=connection)
            connection.tpc_prepare()
            connection.tpc_commit()
        assert [run.wait(PATIENCE) for run in (started, waiting[0], failed)] == ["completed"] * 3


def test_no_function_but_one_notifies(site):
    notifying = """SELECT proname FROM pg_proc
        WHERE pronamespace = 'df'::regnamespace AND pg_get_functiondef(oid) ~ 'NOTIFY |pg_notify'"""
    assert site.rows(notifying) == [("_announce",)]


def test_one_worker_announces_what_users_commit_and_another_takes_over(own_fleet):
    fleet = own_fleet()
    for busy in (1, 2):  # With no slot free, nothing else notifies.
        fleet.worker("--prefetch-multiplier=1", concurrency=1, setup="app.conf.task_acks_late = True")
        fleet.app.send_task("gated", ["never"])
        until(lambda busy=busy: len(fleet.marks("never")) == busy)
    for worker in fleet.workers:
        with fleet.connect(autocommit=True) as listener:
            listener.execute("LISTEN pgdurable")
            for _ in range(3):
                fleet.start_sql("'SELECT 1'")
                assert list(listener.notifies(timeout=PATIENCE, stop_after=1))
        worker.kill()


@pytest.mark.parametrize("level", LEVELS)
def test_the_clients_own_connections_do_not_take_the_default_isolation(site, level):
    site.rows(f"ALTER DATABASE {site.parameters['dbname']} SET default_transaction_isolation = '{level}'")
    debounced = site.durable.workflow("debounced", "SELECT 1", debounce=Debounce(3600))

    def start(number):
        return site.durable.start("SELECT 2", key=number // 8), debounced.start(number)

    with ThreadPoolExecutor(8) as threads:
        runs = {run for pair in threads.map(start, range(80)) for run in pair}
    assert len(runs) == 11
    assert all(run.delete(cancel=True) for run in runs)
    assert site.rows("TABLE df._graphs") == []


@pytest.mark.parametrize("how", [*LEVELS, "beside another delete", "beside a start that rolls back"])
def test_a_delete_in_the_callers_transaction_leaves_no_graph(own_fleet, how):
    fleet = own_fleet()
    runs = fleet.durable.start_many("SELECT 'private'", range(2))
    with fleet.connect() as connection, fleet.connect() as other:
        if how in LEVELS:
            connection.execute(f"SET TRANSACTION ISOLATION LEVEL {how}")
        elif "start" in how:
            fleet.durable.start("SELECT 'private'", connection=other)
        runs[0].delete(cancel=True, connection=connection)
        runs[1].delete(cancel=True, connection=other if "another" in how else connection)
        if "start" in how:
            other.rollback()
    fleet.worker(concurrency=1)
    until(lambda: not fleet.rows("TABLE df._graphs"))


def test_a_signal_that_commits_after_an_erase_leaves_nothing(fleet):
    run = fleet.durable.start(wait_for_signal("go"))
    with fleet.connect() as connection:
        run.signal("go", "private", key="click", connection=connection)
        run.delete(cancel=True)
    until(lambda: not rows_about(fleet, [run.id]))


@pytest.mark.parametrize("has_undo", [False, True])
@pytest.mark.parametrize("is_limited", [False, True])
def test_a_step_can_erase_its_own_run(fleet, tag, has_undo, is_limited):
    erase = f"df.delete_all(df.filter(tags => '{json.dumps({'customer': tag})}'), cancel => true)"
    step = sql(f"INSERT INTO marks (tag) SELECT '{tag}' FROM {erase}")
    first = sql("SELECT 1").compensate("SELECT 2") if has_undo else sql("SELECT 1")
    graph = first >> (step.limit(Limit(tag, 1)) if is_limited else step) >> insert(tag, "after")
    run = fleet.durable.start(graph, tags={"customer": tag})
    until(lambda: not rows_about(fleet, [run.id]))
    assert fleet.marks(tag) == [None]
    until(lambda: not any(each.in_use for each in fleet.durable.limits(tag)))


def test_so_can_an_atomic_task(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(app="tests.dynamic.atomic_app", setup="psycopg", concurrency=1)
    run = fleet.durable.start(task("erase", tag).atomic())
    until(lambda: not rows_about(fleet, [run.id]))
    assert fleet.marks(tag) == ["erased"]


def test_a_signal_that_is_not_kept_goes_to_more_runs_than_there_are_locks(own_fleet):
    with servers.postgres(fsync="off", max_connections=15, max_locks_per_transaction=10) as server:
        site = Site(server.url)
        for connections in (64, 10):  # The migration needs more.
            site.rows(f"ALTER SYSTEM SET max_locks_per_transaction = {connections}")
            server.process.stop()
            server.process.start()
            site.durable.migrate()
        site.durable.start_many(wait_for_signal("go"), range(4000), label="all")
        assert site.rows("SELECT df.signal_all(df.filter(label => 'all'), 'go', keep => false)") == []


def test_a_transaction_timeout_is_the_nodes_failure_and_no_death(own_fleet):
    with servers.postgres(version=18, fsync="off") as server:
        fleet = own_fleet(server.url)
        fleet.durable.migrate()
        fleet.rows(MARKS)
        fleet.rows("ALTER ROLE CURRENT_USER SET transaction_timeout = '1 s'")
        fleet.worker(app="tests.dynamic.atomic_app", setup="psycopg", concurrency=2)
        slow = "SELECT nextval('marks_id_seq'), pg_sleep(30)"
        runs = [fleet.durable.start(step.retry(1)) for step in (sql(slow), task("execute", slow).atomic())]
        assert [(error.sqlstate, error.attempts) for error in map(error_of, runs)] == [("25P04", 1)] * 2
        assert fleet.value("SELECT last_value FROM marks_id_seq") == 2
