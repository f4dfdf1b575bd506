"""Retries, and the record of attempts."""

import itertools

import psycopg
import pytest

from pgdurable_celery import ConfigurationError, http, join, race, sql, task, wait_for_signal
from tests.support.site import error_of
from tests.support.tasks import boom, flaky, give_up
from tests.support.waiting import PATIENCE, until

BAD = "SELECT 1 / 0"


def gaps(run):
    return [
        (later.started_at - earlier.ended_at).total_seconds()
        for earlier, later in itertools.pairwise(run.attempts())
    ]


def test_sql_http_and_task_nodes_get_three_attempts_100_then_200_ms_apart(fleet, web):
    web.answer(503, b"busy")
    runs = [fleet.durable.start(node) for node in (BAD, http(web.url), task(boom))]
    errors = [error_of(run) for run in runs]
    assert [(error.type, error.attempts, error.sqlstate) for error in errors] == [
        ("DivisionByZero", 3, "22012"),
        ("HttpStatusError", 3, None),
        ("ValueError", 3, None),
    ]
    for run in runs:
        first, second = gaps(run)
        assert first >= 0.099
        assert second >= 0.199
    assert len(web.requests) == 3


def test_each_attempt_can_be_read_afterwards(fleet, tag):
    run = fleet.durable.start(task(flaky, tag, 2) >> sql(BAD).retry(1))
    error_of(run)
    *tries, statement = run.attempts()
    assert [(each.attempt, each.error and each.error.message) for each in tries] == [
        (1, "failure 1"),
        (2, "failure 2"),
        (3, None),
    ]
    assert "in flaky" in tries[0].error.traceback
    assert (statement.node_id, statement.error.sqlstate) == ("00000003", "22012")
    assert all(each.started_at <= each.ended_at and each.worker == "w0@test" for each in run.attempts())
    assert len(set(fleet.marks(tag))) == 1  # the idempotency key


def test_a_failed_attempt_at_sql_leaves_nothing(fleet, tag):
    fleet.rows(f"CREATE SEQUENCE s{tag}")
    fleet.result(
        f"WITH i AS (INSERT INTO marks (tag) VALUES ('{tag}') RETURNING 1) SELECT 1 / (nextval('s{tag}') / 3) FROM i"
    )
    assert len(fleet.marks(tag)) == 1


def test_the_setting_is_captured_at_start_and_holds_in_every_branch(fleet):
    graph = wait_for_signal("go") >> join(BAD, race(BAD, wait_for_signal("never")))
    runs = []
    with fleet.connect(autocommit=True) as connection:
        for setting in ("2", "1", ""):
            connection.execute("SELECT set_config('pg_durable.max_retries', %s, false)", [setting])
            runs.append(fleet.durable.start(graph, connection=connection))
    for run in runs:
        run.signal("go")
    assert [(run.wait(PATIENCE), len(run.attempts())) for run in runs] == [
        ("failed", 4),
        ("failed", 2),
        ("failed", 6),
    ]


def test_the_number_comes_from_the_node_then_the_start_then_the_setting_then_the_row(fleet):
    with fleet.connect() as connection:

        def start(node, **options):
            return fleet.durable.start(node, connection=connection, **options)

        connection.execute("UPDATE df.settings SET max_retries = 1")
        runs = [start(BAD)]
        connection.execute("SET pg_durable.max_retries = 2")
        runs += [start(BAD), start(BAD, attempts=4), start(sql(BAD).retry(5, delay=0), attempts=4)]
        connection.execute("UPDATE df.settings SET max_retries = 3")
    assert [error_of(run).attempts for run in runs] == [1, 2, 4, 5]


@pytest.mark.parametrize("setting", ["0", "101", "three", "1.5"])
def test_a_bad_setting_is_refused_by_name(site, setting):
    with (
        site.connect(options=f"-c pg_durable.max_retries={setting}") as connection,
        pytest.raises(ConfigurationError, match=r"pg_durable\.max_retries"),
    ):
        site.durable.start("SELECT 1", connection=connection)


def test_a_policy_sets_the_backoff_and_its_jitter(fleet):
    run, _ = fleet.failure(task(boom).retry(3, delay=0.4, max_delay=0.5, jitter=0.25))
    first, second = gaps(run)
    assert first >= 0.299
    assert second >= 0.374


def test_errors_that_are_not_retried(fleet):
    nodes = [
        task(give_up),
        task(boom).retry(never=ValueError),
        sql(BAD).retry(never="22"),
        sql(BAD).retry(never=psycopg.errors.DataError),
        task(boom).retry(never=KeyError),
    ]
    assert [error_of(run).attempts for run in [fleet.durable.start(node) for node in nodes]] == [
        1,
        1,
        1,
        1,
        3,
    ]


@pytest.mark.needs_control
def test_a_long_backoff_is_a_row_and_not_a_message(fleet, tag):
    run = fleet.durable.start(task(flaky, tag, 1).retry(delay=3600, max_delay=30))
    until(run.attempts)
    (wait,) = run.waits()
    assert (wait.waits_for, (wait.until - run.attempts()[0].ended_at).total_seconds()) == ("retry", 30)
    assert not fleet.app.control.inspect(limit=1, timeout=PATIENCE).scheduled()["w0@test"]
    fleet.hurry("instance_id = %s", run.id)
    assert run.result(PATIENCE) == 2


MARK_THE_END = """
from celery import signals
from tests.support.tasks import write_mark

signals.task_postrun.connect(lambda task, **_: task.name == "mark" and write_mark("slot is free"), weak=False)
"""


@pytest.mark.parametrize(("refusals", "is_kept"), [(3, False), (5, True)])
def test_a_status_write_is_tried_three_times_a_second_apart_and_then_kept(own_fleet, tag, refusals, is_kept):
    fleet = own_fleet()
    fleet.rows(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.tries') <= {refusals} THEN RAISE 'disk full' USING ERRCODE = '53100'; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON df._attempts FOR EACH ROW EXECUTE FUNCTION refuse();
    """)
    fleet.worker(setup=MARK_THE_END, concurrency=1)
    run = fleet.durable.start(task("mark", tag, "done"))
    assert (run.result(PATIENCE), fleet.marks(tag)) == ("done", ["done"])
    until(lambda: fleet.marks("slot is free"))
    (returned_at,), (freed_at,) = fleet.rows("SELECT at FROM marks ORDER BY id")
    (attempt,) = run.attempts()
    assert (freed_at - returned_at).total_seconds() >= 2
    assert (attempt.ended_at > freed_at) == is_kept
