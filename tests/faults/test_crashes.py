"""Processes and servers that die."""

import signal
import sys
import time
import uuid

import psycopg
import pytest

from pgdurable_celery import join, seq, sleep, task
from pgdurable_celery.worker.slot.watchdog import Watchdog
from tests.support import tasks
from tests.support.site import error_of, insert, sized, wait_until_running
from tests.support.waiting import PATIENCE, until

CRASH_AT_NTH_PUBLISH = """
import os, signal
from celery import signals
from tests.support.tasks import database, write_mark

@signals.before_task_publish.connect
def crash(body, headers, **_):
    if run := headers.get("pgdurable", body[1]).get("run"):
        with database() as connection:
            (nth, _) = connection.execute("SELECT input, pg_advisory_lock(1) FROM df.runs WHERE id = %s", [run]).fetchone()
            count = write_mark(f"published {run}")
        if count == nth:
            write_mark("crashed", nth)
            os.kill(os.getpid(), signal.SIGKILL)
"""

FREEZE_BEFORE_READING_ANSWER = """
import os, signal, time
from pgdurable_celery.store.database.connections import Session
from tests.support.tasks import write_mark

call, awaited = Session.call, os.environ["PGDURABLE_FREEZE_AT"]

def call_and_freeze(self, made, **options):
    answer, function = call(self, made, **options), made.function
    if function == awaited and not getattr(answer, "run", None) and write_mark("frozen") == 1:
        os.killpg(0, signal.SIGSTOP)
    elif function == "_claim_sent":
        time.sleep(0.1)  # So slow that it is checked again.
    return answer

Session.call = call_and_freeze
"""

FREEZE_AFTER_A_MARK = """
import os, signal
from pgdurable_celery.store.workers.advancing import AdvanceTransaction
from tests.support.tasks import database, write_mark

def freeze_and_make(self, session, make=AdvanceTransaction.make_within):
    with database() as connection:
        if connection.execute("SELECT count(*) FROM marks").fetchone() == (1,):
            write_mark("frozen")
            os.killpg(0, signal.SIGSTOP)
    return make(self, session)

AdvanceTransaction.make_within = freeze_and_make
"""


def test_a_step_that_kills_its_process_every_time_fails_and_others_go_on(own_fleet, tag):
    fleet = own_fleet(max_deaths=3)
    fleet.worker()
    doomed, lucky = (fleet.durable.start(task(tasks.die, f"{tag} {times}", times)) for times in (99, 1))
    error = error_of(doomed)
    assert (error.type, len(fleet.marks(f"{tag} 99"))) == ("WorkerLost", 3)
    assert error.message.startswith("worker lost")
    assert lucky.result(PATIENCE) == "survived"
    assert [(each.attempt, each.error and each.error.type) for each in lucky.attempts()] == [
        (1, "WorkerLost"),
        (1, None),
    ]


def test_a_frozen_workers_open_transaction_times_out(own_fleet, tag):
    fleet = own_fleet(lease=1)
    frozen = fleet.worker(concurrency=1)
    with fleet.connect() as gate:
        gate.execute("SELECT pg_advisory_xact_lock(7)")
        run = fleet.durable.start(f"INSERT INTO marks (tag) SELECT '{tag}' FROM pg_advisory_xact_lock(7)")
        waiting = (
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
        )
        until(lambda: fleet.rows(waiting))
        frozen.send(signal.SIGSTOP)
    fleet.worker(concurrency=1)  # Its attempt waits for the lock, which the frozen one now holds.
    assert (run.wait(PATIENCE), len(fleet.marks(tag))) == ("completed", 1)
    frozen.send(signal.SIGCONT)


@pytest.mark.parametrize("warming", [0, 20], ids=["new session", "dedicated session"])
def test_so_does_one_that_records_a_slow_step_and_advances_its_run(own_fleet, tag, warming):
    fleet = own_fleet(lease=1, run_ahead=0.001)
    frozen = fleet.worker(setup=FREEZE_AFTER_A_MARK, concurrency=1)
    run = fleet.durable.start(seq(*[task(tasks.add, 1, 2)] * warming, task(tasks.mark, tag), "SELECT 7 AS n"))
    until(lambda: fleet.marks("frozen"))
    fleet.worker(concurrency=1)
    assert run.result(PATIENCE) == [{"n": 7}]
    frozen.send(signal.SIGCONT)


@pytest.mark.parametrize(
    ("function", "run_ahead"),
    [
        ("_claim_sent", 0),
        ("_unwanted", 0),
        ("_take", 60),
        ("_settle", 60),
    ],
)
def test_a_worker_frozen_as_it_claims_a_task_does_not_start_it_later(own_fleet, tag, function, run_ahead):
    fleet = own_fleet(lease=1, run_ahead=run_ahead)
    frozen = fleet.worker(setup=FREEZE_BEFORE_READING_ANSWER, concurrency=1, freeze_at=function)
    mark = task(tasks.mark, tag)
    run = fleet.durable.start(seq(mark, mark, join(mark, mark, mark)))
    until(lambda: fleet.marks("frozen"))
    fleet.worker(concurrency=1)
    run.result(PATIENCE)
    frozen.send(signal.SIGCONT)
    until(fleet.is_idle)
    assert len(fleet.marks(tag)) == 5


def test_a_crash_between_any_commit_and_its_publish_loses_nothing(own_fleet):
    fleet = own_fleet(lease=1, run_ahead=0, max_deaths=20)
    worker = fleet.worker(setup=CRASH_AT_NTH_PUBLISH, concurrency=6)
    # Each publishes three nodes and a retry, and the chord bodies of those that succeed.
    runs = [
        fleet.durable.start(
            seq(join(insert(nth), insert(nth)), task(tasks.flaky, f"flaky {nth}", 1), sleep(0.1)), nth
        )
        for nth in range(1, 8)
    ]
    until(
        lambda: fleet.count("completed") == len(runs) or (not worker.is_running and fleet.restart(worker)),
        120,
    )
    assert sorted(fleet.marks("crashed")) == list("1234567")
    assert {len(fleet.marks(nth)) for nth in "1234567"} == {2}


def test_a_start_needs_no_broker(own_redis, own_fleet, tag):
    fleet = own_fleet(redis_url=own_redis.url)
    fleet.worker(concurrency=1)
    own_redis.process.kill()
    run = fleet.durable.start(insert(tag))
    own_redis.process.start()
    assert (run.wait(PATIENCE), len(fleet.marks(tag))) == ("completed", 1)


def test_a_sleep_outlasts_a_restart_and_the_visibility_timeout(own_fleet, tag):
    fleet = own_fleet(transport={"visibility_timeout": 1})
    worker = fleet.worker(concurrency=1)
    run = fleet.durable.start(insert(tag) >> sleep(4).named("nap") >> insert(tag))
    wait_until_running(run, "nap")
    fleet.restart(worker)
    run.result(PATIENCE)
    count, slept = fleet.rows("SELECT count(*), extract(epoch FROM max(at) - min(at)) FROM marks")[0]
    assert count == 2
    assert slept >= 4


def test_a_long_healthy_task_runs_once_although_the_broker_delivers_it_again(own_fleet, tag):
    sweep = {"visibility_timeout": 1, "unacked_restore_interval": 1, "unacked_restore_throttle": 1}
    fleet = own_fleet(lease=1, run_ahead=0, transport=sweep, celery={"task_acks_late": True})
    fleet.worker(concurrency=2)
    run = fleet.durable.start(task(tasks.gated, tag, "done"))
    until(lambda: fleet.heard("ended", task="gated", state="IGNORED"))  # The second copy.
    until(lambda: fleet.value("SELECT now() > min(claimed_at) + interval '4 s' FROM df._due"))
    fleet.open_gate(tag)
    assert (run.result(PATIENCE), len(fleet.marks(tag))) == ("done", 1)


@pytest.mark.parametrize("successor", ["another", "itself"])
def test_a_dead_workers_claims_are_taken_over(own_fleet, tag, successor):
    fleet = own_fleet(**sized({}, {"lease": 1}))
    first = fleet.worker(concurrency=1)
    run = fleet.durable.start(task(tasks.gated, tag))
    until(lambda: fleet.marks(tag))
    if successor == "another":
        fleet.worker(concurrency=1)
    first.kill()
    died = time.monotonic()
    if successor == "itself":  # Under the same name.
        first.start()
    until(lambda: len(fleet.marks(tag)) == 2)
    sys.stderr.write(f"Work resumed {time.monotonic() - died:.1f} s after the worker's death\n")
    fleet.open_gate(tag)
    assert (run.wait(PATIENCE), [each.attempt for each in run.attempts()]) == ("completed", [1, 1])


def test_an_outage_of_postgresql_spends_no_attempts(own_postgres, own_fleet, tag):
    fleet = own_fleet(own_postgres.url, lease=2)
    fleet.worker(concurrency=2)
    runs = fleet.durable.start_many(seq(*[insert(tag) >> "SELECT pg_sleep(0.05)"] * 5), range(6), attempts=1)
    until(lambda: fleet.marks(tag))
    own_postgres.process.stop(signal.SIGQUIT)
    until(lambda: fleet.heard("complaint", error="DatabaseUnavailable"))
    time.sleep(sized(60, 3))  # The length of the outage.
    own_postgres.process.start()
    assert ({run.wait(PATIENCE) for run in runs}, len(fleet.marks(tag))) == ({"completed"}, 30)


def test_runs_wait_while_postgresql_is_out_of_connections(own_postgres, own_fleet, tag):
    fleet = own_fleet(own_postgres.url, lease=2)
    fleet.worker(concurrency=2)
    hogs = [fleet.connect(autocommit=True)]
    until(lambda: hogs[0].execute("SELECT FROM pg_stat_activity WHERE query LIKE 'LISTEN%'").rowcount)
    while True:
        try:
            hogs.append(fleet.connect())
        except psycopg.OperationalError:
            break
    runs = fleet.durable.start_many(insert(tag), range(4), attempts=1, connection=hogs[0])
    until(lambda: fleet.heard("complaint", error="DatabaseUnavailable"))
    for hog in hogs:
        hog.close()
    assert ({run.wait(PATIENCE) for run in runs}, len(fleet.marks(tag))) == ({"completed"}, 4)


def test_the_branches_that_wait_outlive_their_worker(own_fleet, tag):
    fleet = own_fleet(lease=1)
    worker = fleet.worker(concurrency=1)
    run = fleet.durable.start(join(*[task(tasks.gated, tag, number) for number in range(6)]))
    until(lambda: fleet.marks(tag))
    worker.kill()
    fleet.open_gate(tag)
    worker.start()
    assert (run.result(PATIENCE), len(fleet.marks(tag))) == (list(range(6)), 7)


def test_a_claim_that_commits_after_its_answer_was_given_up_on_is_released(site):
    site.durable.start("SELECT 1")
    token, watchdog = uuid.uuid4(), Watchdog(site.durable._database)
    with site.connect() as slow:
        claim = "state = 'claimed', kind = 'work', task_id = id, token = %(token)s, worker = %(token)s"
        slow.execute(f"UPDATE df._due SET {claim}", {"token": token})
        watchdog.disown(token)
        until(lambda: watchdog._disowned[token].next_look)
    until(lambda: site.value("SELECT token IS NULL FROM df._due"))


def test_an_opaque_task_whose_sender_dies_before_publishing_is_sent_at_once(own_fleet):
    dying = """
import os, celery
from tests.support.tasks import write_mark

@celery.signals.before_task_publish.connect(sender="foreign.double")
def die(**_):
    if write_mark("sending") == 1:
        os.kill(os.getpid(), 9)
"""
    fleet = own_fleet()
    fleet.worker(setup=dying, concurrency=1)
    fleet.worker("--queues=foreign", app="tests.support.foreign_app", concurrency=1)
    assert (fleet.result(task("foreign.double", 4), attempts=1)["doubled"], len(fleet.marks("sending"))) == (
        8,
        2,
    )
