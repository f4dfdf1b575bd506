"""A task's writes commit together with its outcome."""

import contextlib

import pytest
from celery import Celery

from pgdurable_celery import Durable, race, steps, task, wait_for_signal
from pgdurable_celery.testing import Harness
from tests.support.site import Fleet, error_of
from tests.support.waiting import PATIENCE, until

APP = "tests.dynamic.atomic_app"


@pytest.fixture(scope="module", params=["django", "sqlalchemy", "psycopg", "psycopg2"])
def fleet(request, new_database, redis):
    with contextlib.ExitStack() as held:
        run_ahead = 0 if request.param == "psycopg2" else 0.25
        fleet = Fleet(held.enter_context(new_database()), redis.url, held, run_ahead=run_ahead)
        fleet.worker(app=APP, setup=request.param, concurrency=2)
        fleet.driver = request.param
        yield fleet


def upsert(tag, then=None):
    return task("upsert", tag, then).atomic()


@pytest.mark.parametrize("trouble", ["raise", "die"])
def test_its_writes_take_effect_once(fleet, tag, trouble):
    run = fleet.durable.start(upsert(tag, trouble) >> upsert(tag + "2", "start"))

    assert run.result(PATIENCE) == tag + "2"
    assert (fleet.marks(tag), len(fleet.marks(f"{tag} tries"))) == (["written"], 2)
    assert [each.at_least_once for each in run.attempts()] == [False] * 3
    assert len(fleet.marks(f"{tag} hook")) == (fleet.driver == "django")
    until(lambda: fleet.marks(f"{tag}2 started"))


@Celery(set_as_current=False).task(name="upsert", shared=False)
def the_workers_upsert(tag, then):
    """Only its name is sent."""


def test_in_a_function(fleet, tag):
    def writes(tag):
        with steps.atomic():
            return the_workers_upsert(tag, "raise")

    assert (fleet.result(Durable().function(writes), {"tag": tag}), fleet.marks(tag)) == (tag, ["written"])


def test_a_lost_connection_does_not_use_up_an_attempt(fleet, tag):
    assert fleet.result(upsert(tag, "cut off").retry(1)) == tag
    assert (fleet.marks(tag), len(fleet.marks(f"{tag} tries"))) == (["written"], 2)


def test_a_transaction_that_only_the_task_made_read_only_fails_it(fleet, tag):
    assert fleet.failure(upsert(tag, "read only").retry(1))[1].sqlstate == "25006"


@pytest.mark.parametrize("stop", ["cancel", "race"])
def test_they_never_take_effect_once_it_is_unwanted(fleet, tag, stop):
    run = fleet.durable.start(race(upsert(tag, "wait"), wait_for_signal("stop")))
    until(lambda: fleet.marks(f"{tag} tries"))
    run.cancel() if stop == "cancel" else run.signal("stop")
    run.wait(PATIENCE)
    fleet.open_gate(tag)

    fleet.rows("BEGIN; LOCK marks IN SHARE MODE; COMMIT")  # Its transaction has ended.
    assert fleet.marks(tag) == fleet.marks(f"{tag} hook") == []


@pytest.mark.parametrize("how", ["commit", "COMMIT", "ROLLBACK"])
def test_ending_the_transaction_by_itself_is_an_error(fleet, tag, how):
    _, error = fleet.failure(upsert(tag, how))

    assert "committed or rolled back by itself" in error.message
    assert (fleet.marks(tag), error.attempts) == ([], 1)
    assert fleet.result(upsert(tag)) == tag


def test_it_waits_while_the_server_is_read_only(own_postgres, own_fleet, tag):
    fleet = own_fleet(own_postgres.url, max_deaths=2)
    run = fleet.durable.start(upsert(tag).retry(1))
    with fleet.connect(autocommit=True, options="-c default_transaction_read_only=off") as admin:
        admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        admin.execute("SELECT pg_reload_conf()")
        fleet.worker(app=APP, setup="psycopg", concurrency=2)
        until(lambda: len(fleet.heard("ended", run=run.id, state="IGNORED")) > 2)
        admin.execute("ALTER SYSTEM RESET default_transaction_read_only")
        admin.execute("SELECT pg_reload_conf()")

    assert (run.result(PATIENCE), fleet.marks(tag), len(fleet.marks(f"{tag} tries"))) == (tag, ["written"], 1)


def test_a_hook_that_fails_repeats_nothing(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(app=APP, setup="django", concurrency=1)

    assert fleet.result(upsert(tag, "bad hook") >> task("echo", 1)) == 1
    assert fleet.marks(tag) == ["written"]


def test_a_connection_that_is_missing_or_leads_elsewhere_is_an_error(own_fleet, site, empty_site, tag):
    for setup, cause in (
        (f"psycopg {site.url}", "another database"),
        (f"django {empty_site.url}", "another database"),
        ("", "connection="),
    ):
        fleet = own_fleet()
        worker = fleet.worker(concurrency=1, **{"app": APP, "setup": setup} if setup else {})
        assert cause in fleet.failure(task("mark", tag).atomic())[1].message
        assert fleet.marks(tag) == []
        worker.kill()


def test_the_harness_rolls_back_a_failed_attempt(site):
    app, tries = Celery(set_as_current=False), []
    with site.connect() as connection:

        @app.task(name="write", shared=False)
        def write():
            connection.execute("INSERT INTO marks (tag) VALUES ('x')")
            tries.append(1)
            assert tries[1:]

        with Harness.around(Durable(app, connection=connection, database_url=site.url)) as harness:
            assert harness.run(task(write).atomic() >> "SELECT count(*) FROM marks").result() == [
                {"count": 1}
            ]


def test_an_async_task_is_atomic_or_is_refused_before_it_writes(fleet, tag):
    run = fleet.durable.start(task("upsert_async", tag).atomic())
    if fleet.driver in {"django", "sqlalchemy"}:
        error = error_of(run)
        assert (error.type, "async def" in error.message, fleet.marks(tag)) == ("AtomicError", True, [])
    else:
        assert (run.wait(PATIENCE), run.attempts()[0].at_least_once, fleet.marks(tag)) == (
            "completed",
            False,
            ["written"],
        )


def test_an_async_django_task_connects_again(own_fleet):
    fleet = own_fleet()
    fleet.worker(app=APP, setup="django", concurrency=1)
    for _ in range(2):
        fleet.result(task("upsert_async", "async"), attempts=1)
        fleet.rows("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                      WHERE datname = current_database() AND application_name = '' AND pid <> pg_backend_pid()""")
    assert fleet.marks("async") == ["written"] * 2
