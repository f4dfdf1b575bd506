from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgdurable_celery import Debounce, Limit, ref, sql, task, wait_for_signal
from tests.flow.conftest import waits_for_limit
from tests.support.spans import most_at_once, spans
from tests.support.waiting import PATIENCE, until

TENANT = ref("input.tenant")


def test_starts_become_one_run_with_the_latest_input_once_they_are_quiet(fleet, tag):
    flow = fleet.durable.workflow(tag, task("echo", ref("input.n")), debounce=Debounce(1, per=TENANT))
    *runs, other = flow.start_many([{"tenant": 1, "n": 1}, {"tenant": 1, "n": 2}, {"tenant": 2, "n": 9}])
    before = fleet.value("SELECT clock_timestamp()")
    runs.append(flow.start({"tenant": 1, "n": 3}))
    assert ([run.created for run in runs], len(set(runs)), other.created) == ([True, False, False], 1, True)
    assert (runs[0].result(PATIENCE), other.result(PATIENCE)) == (3, 9)
    assert (runs[0].attempts()[0].started_at - before).total_seconds() >= 1
    assert flow.start({"tenant": 1, "n": 4}).created


def test_max_wait_ends_a_stream_of_starts(fleet, tag):
    flow = fleet.durable.workflow(tag, task("echo", ref("input")), debounce=Debounce(600, max_wait=0.5))
    first, inputs = flow.start(0), [0]

    def starts_another():
        inputs.append(len(inputs))
        return flow.start(inputs[-1]).created

    until(starts_another)
    assert first.result(PATIENCE) == inputs[-2]


def test_a_signal_waits_for_it_and_a_cancel_does_not(fleet, tag):
    flow = fleet.durable.workflow(tag, wait_for_signal("go"), debounce=Debounce(600))
    run = flow.start()
    run.signal("go", 5)
    assert fleet.result("SELECT 1")
    assert (run.status(), [each.waits_for for each in run.waits()], flow.start()) == (
        "pending",
        ["debounce"],
        run,
    )
    run.cancel()
    assert flow.start().created
    quick = fleet.durable.workflow(f"{tag} quick", wait_for_signal("go"), debounce=Debounce(0.5))
    with fleet.connect() as connection:
        (run := quick.start(connection=connection)).signal("go", 6, connection=connection)
        quick.start(connection=connection)
    assert run.result(PATIENCE)["data"] == 6


@pytest.mark.parametrize(
    "around", [lambda step: step, lambda step: sql("SELECT 1") >> step], ids=["work", "structure"]
)
def test_it_takes_in_starts_until_it_has_passed_its_roots_limit(fleet, one, tag, around):
    graph = around(task("gated", tag, ref("input"))).limit(one)
    flow = fleet.durable.workflow(tag, graph, debounce=Debounce(0.05), timeout=600)
    running = flow.start(1)
    until(lambda: fleet.marks(tag))
    waiting = flow.start(2)
    for given in (3, 4):
        waits_for_limit(waiting)
        assert ((again := flow.start(given)), again.created) == (waiting, False)
    fleet.open_gate(tag)
    assert (waiting.created, running.result(PATIENCE), waiting.result(PATIENCE)) == (True, 1, 4)


def test_a_start_that_has_not_committed_holds_the_run_back(fleet, tag):
    flow = fleet.durable.workflow(tag, task("echo", ref("input")), debounce=Debounce(600, max_wait=1))
    run = flow.start("first")
    with fleet.connect() as connection:
        assert flow.start("held", connection=connection) == run
        assert fleet.result("SELECT pg_sleep(1.5)")
        assert run.status() == "pending"
    assert run.result(PATIENCE) == "held"


def test_a_start_under_an_old_snapshot_fails_rather_than_be_lost(fleet, tag):
    flow = fleet.durable.workflow(tag, task("echo", ref("input")), debounce=Debounce(0.5))
    run = flow.start(1)
    with fleet.connect() as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        run.wait(PATIENCE)
        with pytest.raises(psycopg.errors.SerializationFailure):
            flow.start(2, connection=connection)


def test_no_webhook_of_concurrent_transactions_is_lost(fleet, tag):
    """Each start comes with a row, and the last run to read the table must see them all."""
    read = sql(
        f"INSERT INTO marks (tag, note) SELECT '{tag} read', count(*) FROM marks WHERE tag = '{tag} hook'"
    )
    graph = (read >> task("timed", tag, 0.05)).limit(Limit(tag, concurrency=1, per=TENANT))
    flow = fleet.durable.workflow(
        tag, graph, fair_by=TENANT, debounce=Debounce(0.01, per=TENANT, max_wait=0.05)
    )

    def hook(number):
        with fleet.connect() as connection:
            connection.execute(
                "INSERT INTO marks (tag) SELECT %s FROM pg_sleep(%s)", [f"{tag} hook", number % 7 * 0.02]
            )
            return flow.start({"tenant": 7}, connection=connection)

    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(hook, range(120)))
    assert {run.wait(PATIENCE) for run in set(runs)} == {"completed"}
    assert (sum(run.created for run in runs), fleet.marks(f"{tag} read")[-1]) == (len(set(runs)), "120")
    assert most_at_once(spans(fleet, tag)) == 1


def test_batches_in_opposite_orders_do_not_deadlock_and_no_signal_is_lost(site):
    flow = site.durable.workflow("w", wait_for_signal("go"), debounce=Debounce(600, per=ref("input")))
    run = flow.start(0)
    with ThreadPoolExecutor(3) as threads:
        batches = threads.map(flow.start_many, [range(30), range(29, -1, -1)] * 10)
        assert all(run.signal("go") for _ in range(200))
    assert len({each for batch in batches for each in batch}) == 30


def test_from_sql(fleet, tag):
    start = """SELECT df.start_with(
        'SELECT $input AS n', %s::text::jsonb, workflow => %s, debounce => 600, debounce_per => 'a', max_wait => 1)"""
    with fleet.connect() as connection:
        (run_id,) = {connection.execute(start, [str(number), tag]).fetchone()[0] for number in (1, 2)}
    assert fleet.durable.get(run_id).result(PATIENCE) == [{"n": 2}]
