"""The rows that PostgreSQL reads for a step grow neither with the run nor with the history."""

import pytest

from pgdurable_celery import child, join, loop, map_, race, ref, seq, sleep, sql, task, wait_for_signal
from tests.support import tasks
from tests.support.history import add_ended_runs
from tests.support.site import cli, sized
from tests.support.waiting import PATIENCE, until

READS = """SELECT sum(seq_tup_read) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE schemaname = 'df')
           FROM pg_stat_user_tables WHERE schemaname = 'df'"""
STEP = sql("SELECT 1")
GO = sql("SELECT df.signal('{sys_instance_id}', 'go')") & wait_for_signal("go")
SHAPES = {
    "a sequence": lambda size: seq(*[STEP] * size),
    "a join": lambda size: join(*[STEP] * size),
    "a join of sequences": lambda size: join(*[STEP >> STEP] * (size // 2)),
    "a map of races": lambda size: map_(range(size), race(STEP, STEP)),
    "a join in a race": lambda size: race(join(*[STEP] * size), sleep(600)),
    "timeouts beside sleepers": lambda size: race(
        loop(STEP.timeout(600), ref("loop.index") < size, min_interval=0),
        map_(range(size), sleep(600), concurrency=size),
    ),
    "loops in a map": lambda size: map_(
        range(size // 10), loop(map_([1], STEP), ref("loop.index") < 9, min_interval=0)
    ),
    "a sequence of signals": lambda size: seq(*[GO] * size),
    "signals in a map": lambda size: map_(range(size), GO, concurrency=1),
    "signals sent ahead": lambda size: seq(
        f"SELECT df.signal('{{sys_instance_id}}', 'go') FROM generate_series(1, {size})",
        map_(range(size), wait_for_signal("go"), concurrency=1),
    ),
    "children": lambda size: map_(range(size), child(STEP)),
}


def run(fleet, connection, graph):
    """The wait has a connection and a plan of its own, or a slow machine would read more."""
    started = fleet.durable.start(graph, connection=connection)
    status = "SELECT status FROM df.instances WHERE id = %s"
    until(lambda: fleet.value(status, started.id, options="-c enable_seqscan=off") == "completed", every=0.1)


def reads_of(fleet, connection, graph, reads=READS):
    def count():
        # A backend reports its counts after a transaction, so the worker's has once its next begins.
        flush = "SELECT pg_stat_force_next_flush()"
        run(fleet, connection, seq(flush, flush))
        connection.execute(flush)
        return fleet.value(reads)

    before = count()
    run(fleet, connection, graph)
    return count() - before


@pytest.mark.parametrize("statistics", ["none", "of one run"])
def test_a_step_reads_few_rows_under_plans_made_for_small_tables(own_fleet, statistics):
    fleet, size = own_fleet(), 300
    for (table,) in fleet.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'df'"):
        fleet.rows(f"ALTER TABLE df.{table} SET (autovacuum_enabled = off)")  # It would renew the plans.
    fleet.worker(concurrency=1)
    if statistics != "none":
        fleet.result(STEP)
        fleet.rows("VACUUM ANALYZE")
    with fleet.connect(autocommit=True) as connection:
        for build in SHAPES.values():
            run(fleet, connection, build(10))
        reads = {name: reads_of(fleet, connection, build(size)) // size for name, build in SHAPES.items()}
    # A scan of a table that grows with the run would add half the size. A child is a whole run, and so begins higher.
    bounds = dict.fromkeys(reads, size / 2) | {"children": size / 2 + 70}
    assert {name: each for name, each in reads.items() if not 0 < each < bounds[name]} == {}


def test_an_idle_worker_reads_no_more_under_an_old_snapshot(own_fleet):
    fleet = own_fleet(lease=1)
    fleet.rows("ALTER TABLE df._due SET (autovacuum_enabled = off)")  # Its pages would be counted too.
    fleet.worker(concurrency=1)
    pages = """SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read, n_tup_upd
               FROM pg_statio_user_tables d, pg_stat_user_tables w WHERE (d.relname, w.relname) = ('_due', '_workers')"""

    def pages_for_a_heartbeat():
        (first, beats), (last, more_beats) = (after_beats(count) for count in (60, 15))
        return (last - first) / (more_beats - beats)

    def after_beats(count):
        least = fleet.rows(pages)[0][1] + count
        return until(lambda: next((each for each in fleet.rows(pages) if each[1] >= least), None), every=0.2)

    with fleet.connect() as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        fleet.durable.start_many(seq(*[STEP] * 5, sleep(0.01), STEP & STEP), range(600))
        until(lambda: fleet.count("completed") == 600, 100, every=0.2)
        assert pages_for_a_heartbeat() < 60
        assert f"the transaction of pid {report.info.backend_pid} " in cli(fleet.url, "doctor").output


def test_deleting_a_run_reads_few_rows_for_each_node(site):
    site.durable.start(seq(*[STEP] * 500))
    with site.connect(autocommit=True) as connection:
        connection.execute("DELETE FROM df.instances; SELECT pg_stat_force_next_flush()")
        assert 0 < connection.execute(READS).fetchone()[0] < 20 * 999


def test_hot_queries_do_not_read_the_history(own_fleet):
    fleet = own_fleet(retention=365 * 86_400)
    add_ended_runs(fleet.url, sized(1_000_000, 20_000))
    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    until(lambda: not fleet.rows(others))  # A backend reports its counts as it leaves.
    before, worker = fleet.value(READS), fleet.worker(concurrency=1)
    flow = fleet.durable.workflow(
        "new", loop(task(tasks.add, 1, 1) & "SELECT 1", ref("loop.index") < 9, min_interval=0)
    )
    run = flow.start(key="k", label="l")
    run.result(PATIENCE)
    assert fleet.durable.list(label="l") == fleet.durable.list(workflow=flow) == [fleet.durable.get(key="k")]
    assert len(fleet.durable.list(status="completed")) == len(fleet.rows("SELECT df.list_instances()")) == 100
    assert run.explain() == fleet.value("SELECT df.explain(%s)", run.id)
    worker.stop()
    fleet.durable._database.close()
    until(lambda: not fleet.rows(others))
    assert 0 < fleet.value(READS) - before < 10_000
