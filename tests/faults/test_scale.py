"""Backlogs, sleepers and history. The figures go to stderr, which `make soak` shows."""

import sys
import time

import psutil
import pytest
import redis

from pgdurable_celery import loop, ref, sleep, sql, task
from tests.support import tasks
from tests.support.site import insert, sized
from tests.support.waiting import PATIENCE, until

LONG = sized(1500, PATIENCE)
MANY = sized(100_000, 500)


def start_many(fleet, graph, inputs):
    for at in range(0, len(inputs), 5000):
        fleet.durable.start_many(graph, inputs[at : at + 5000])


def calls(url, command):
    with redis.Redis.from_url(url) as client:
        return client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


@pytest.mark.parametrize("waiting_for", ["a busy worker", "a consumer"])
def test_a_backlog_needs_no_messages(own_redis, own_fleet, tag, waiting_for):
    fleet = own_fleet(redis_url=own_redis.url)
    fleet.worker(*["--queues=other"] * (waiting_for == "a consumer"), concurrency=2)
    blockers = fleet.durable.start_many(task(tasks.gated, tag), range(2))
    if waiting_for == "a busy worker":
        until(lambda: len(fleet.marks(tag)) == 2)
    start_many(fleet, "SELECT 1", range(MANY))
    began = fleet.value("SELECT now()")
    until(lambda: fleet.value("SELECT min(beat_at) > %s + interval '4 s' FROM df._workers", began))
    fleet.open_gate(tag)
    if waiting_for == "a consumer":
        fleet.worker(concurrency=2)
    until(lambda: fleet.count("completed") == MANY + len(blockers), LONG, every=0.5)
    assert calls(own_redis.url, "lpush") < 10  # Workers answer each other's control commands.


def test_sleepers_cost_nothing_and_none_wakes_early(own_redis, own_fleet, tag):
    fleet = own_fleet(redis_url=own_redis.url)
    worker = fleet.worker(concurrency=2)
    start_many(fleet, sleep(86_400), range(MANY))
    until(lambda: fleet.count("running") == MANY, LONG, every=0.5)
    family = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]
    backends = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgdurable'"
    family += [psutil.Process(pid) for (pid,) in fleet.rows(backends)] if sized(True, False) else []
    sent, used, quiet = (
        calls(own_redis.url, "lpush"),
        sum(sum(each.cpu_times()[:2]) for each in family),
        sized(20, 1),
    )
    time.sleep(quiet)  # The time over which nothing must happen.
    used = sum(sum(each.cpu_times()[:2]) for each in family) - used
    assert calls(own_redis.url, "lpush") - sent <= 1  # A marker may be on its way.

    count = sized(1000, 20)
    times = [time.time() + sized(5, 1) + number / 50 for number in range(count)]
    fleet.durable.start_many(sleep(until=ref("input")) >> insert(tag, "$input"), times)
    until(lambda: len(fleet.marks(tag)) == count, LONG, every=0.5)
    least, most = fleet.rows(
        "SELECT min(late), max(late) FROM marks, LATERAL (SELECT extract(epoch FROM at) - note::numeric) l(late)"
    )[0]
    sys.stderr.write(
        f"{MANY} asleep: {used / quiet:.1%} of a core; others woke {least:.3f} to {most:.3f} s late\n"
    )
    assert least >= 0


def test_a_long_loop_keeps_a_fixed_number_of_rows(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    kept = []
    for iterations in (110, sized(100_000, 300)):
        run = fleet.durable.start(
            loop(sql("SELECT 1").named("n"), ref("loop.index") < iterations, min_interval=0)
        )
        run.result(LONG)
        tables = ("_executions", "_bindings", "_attempts", "_due", "nodes")
        kept.append(
            [
                fleet.value(f"SELECT count(*) FROM df.{table} WHERE instance_id = %s", run.id)
                for table in tables
            ]
        )
    size = fleet.value(
        "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relnamespace = 'df'::regnamespace AND relkind = 'r'"
    )
    sys.stderr.write(f"The df tables take {size / 2**20:.1f} MiB after {iterations} iterations\n")
    assert kept[0] == kept[1]


def test_retention_deletes_only_ended_runs_and_all_their_rows(own_fleet):
    fleet = own_fleet(retention=0.5)
    live = fleet.durable.start(sleep(600))
    fleet.durable.start_many(sql("SELECT 1").named("n"), range(250))
    fleet.worker(concurrency=2)
    until(lambda: fleet.durable.list() == [live])
    for table in ("_executions", "_bindings", "_attempts", "_due", "nodes"):
        assert not fleet.rows(f"SELECT FROM df.{table} WHERE instance_id <> %s", live.id)
