import asyncio
import itertools
import json
import threading
from decimal import Decimal

import psycopg
import pytest

from pgdurable_celery import (
    BadValue,
    Durable,
    RunNotFound,
    WaitTimeout,
    emit,
    loop,
    map_,
    ref,
    sleep,
    task,
    wait_for_signal,
)
from pgdurable_celery.testing import Harness
from tests.support import tasks
from tests.support.site import Site, cli, rows_about
from tests.support.waiting import PATIENCE, until


def said(run, name="default", **options):
    return [each.superseded or each.data for each in run.stream(name, timeout=PATIENCE, **options)]


def test_events_keep_their_order_and_types_and_end_with_the_run(fleet, tag):
    words = ["a", {"n": Decimal("1.10")}, None, *range(2500)]
    run = fleet.durable.start(
        emit("first") >> task(tasks.speak, tag, *words) >> emit(ref("input"), name="end"), 7
    )
    assert (said(run), said(run, "end"), said(run, "other"), run.status()) == (
        ["first", *words],
        [7],
        [],
        "completed",
    )
    assert [each.offset for each in run.stream(after="2499")] == [*range(2500, 2505)]
    assert fleet.rows("""SELECT data FROM df.stream(%s, 1) LIMIT 2""", run.id) == [("a",), ({"n": "1.10"},)]


def test_a_reader_that_keeps_reconnecting_misses_nothing_of_parallel_steps(fleet, tag):
    run, seen = fleet.durable.start(map_(range(12), task(tasks.speak, tag, *range(40)))), []
    while events := list(itertools.islice(run.stream(after=len(seen), timeout=PATIENCE), 7)):
        seen += events
    assert [each.offset for each in seen] == [*range(1, 481)]
    assert all([each.data for each in seen if each.item == (item,)] == [*range(40)] for item in range(12))
    assert len({each.attempt for each in seen}) == 12


@pytest.mark.parametrize("trouble", ["fails", "dies"])
def test_an_attempt_that_is_given_up_is_superseded(fleet, tag, trouble):
    run = fleet.durable.start(task(tasks.speak, tag, "a", "b", **{trouble: 1}))
    list(itertools.islice(run.stream(timeout=PATIENCE), 2))
    fleet.open_gate(tag)
    events = [(each.attempt, each.superseded or each.data) for each in run.stream(timeout=PATIENCE)]
    assert events == [(1, "a"), (1, "b"), (1, "retried"), (4, "a"), (4, "b")]
    assert "Stream default, 5 event(s):\n  ab\n" in cli(fleet.url, "show", run.id).output


def test_a_resumed_run_goes_on_with_its_stream_and_a_fork_has_its_own(fleet, tag):
    run = fleet.durable.start(emit("once") >> task(tasks.speak, tag, "a", fails=1).retry(1))
    assert said(run) == ["once", "a", "failed"]
    assert (said(run.fork()), said(run.resume(), after=3)) == (["a"], ["a"])


def test_a_steps_events_are_there_before_its_outcome(fleet, tag):
    count = "SELECT count(*) FROM df.stream('{sys_instance_id}')"
    assert fleet.result(task(tasks.speak, tag, *range(300)) >> count) == [{"count": 300}]


def test_a_worker_that_has_lost_its_claim_adds_none(fleet, tag):
    run = fleet.durable.start(task(tasks.babble, tag))
    next(run.stream(timeout=PATIENCE))
    fleet.rows("SELECT df._release(token, 5) FROM df._due WHERE instance_id = %s", run.id)
    until(lambda: sorted(fleet.marks(tag)) == ["began", "began", "stopped"])
    run.cancel()
    events = list(run.stream(timeout=PATIENCE))
    (end,) = [each for each in events if each.superseded == "retried"]
    assert not [each for each in events if each.attempt == 1 and each.offset > end.offset]
    assert "too late" not in {each.data for each in events}


def test_a_batch_that_is_sent_twice_counts_once(fleet, tag):
    run = fleet.durable.start(task(tasks.gated, tag))
    until(lambda: fleet.marks(tag))
    for _ in range(2):
        fleet.rows(
            """SELECT df._emit(id, token, 1, '{"default": [{"data": 1}]}') FROM df._due WHERE instance_id = %s""",
            run.id,
        )
    fleet.open_gate(tag)
    assert said(run) == [1]


def test_limits_are_named(fleet, tag):
    assert "stream's name" in fleet.failure(task(tasks.speak, tag, "a", name="\x1fforged"))[1].message
    assert "limit of 1 MiB" in fleet.failure(task(tasks.speak, tag, ref("input")), "x" * 2**20)[1].message
    assert "limit of 1 MiB" in fleet.failure(emit(ref("input")), "x" * 2**20)[1].message
    run = fleet.durable.start(wait_for_signal("never"))
    for after, problem in (
        ("abc", "offset of the last event"),
        (-1, "offset of the last event"),
        (9, "has no offset 9"),
    ):
        with pytest.raises(BadValue, match=problem):
            said(run, after=after)
    with pytest.raises(WaitTimeout, match="has emitted nothing"):
        next(run.stream(timeout=0.05))


def test_a_thousand_readers_share_one_connection(fleet):
    runs = fleet.durable.start_many(wait_for_signal("go") >> emit(ref("input")), range(20))
    durable = Durable(database_url=psycopg.conninfo.make_conninfo(fleet.url, application_name="readers"))
    connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'readers' AND datname = current_database()"

    async def read(run):
        return [each.data async for each in run.stream(timeout=PATIENCE)]

    async def test():
        handles = [await durable.aio.get(run.id) for run in runs]
        readers = asyncio.gather(*map(read, handles * 50))
        await asyncio.to_thread(
            until, lambda: sum(map(len, list(durable._gateway.watcher._waiting.values()))) == 1000
        )
        idle = fleet.value(connections)
        for run in runs:
            run.signal("go")
        return await readers, idle, fleet.value(connections)

    assert asyncio.run(test()) == ([[number] for number in range(20)] * 50, 1, 1)
    until(lambda: "pgdurable-watcher" not in {each.name for each in threading.enumerate()})


def test_a_reader_and_a_task_outlive_an_outage(own_postgres, own_fleet, tag):
    fleet = own_fleet(own_postgres.url)
    fleet.worker(concurrency=1, setup=COUNTING)
    run = fleet.durable.start(task("counting", str(fleet.folder / "enough")))
    events = run.stream(timeout=PATIENCE)
    seen = [next(events).data]
    reader = threading.Thread(target=lambda: seen.extend(each.data for each in events))
    reader.start()
    own_postgres.process.stop()
    own_postgres.process.start()
    (fleet.folder / "enough").touch()
    reader.join(PATIENCE)
    assert seen == [*range(run.result(PATIENCE))]


COUNTING = """
import time
from pgdurable_celery import current_step

@app.task(name="counting")
def counting(file):
    count = 0
    while not os.path.exists(file):
        current_step().emit(count)
        count += 1
        time.sleep(0.005)
    return count
"""


def test_an_endless_runs_stream_follows_the_retention(site):
    with Harness.around(site.durable) as workflows:
        run, execute = (
            workflows.run(loop(emit(ref("loop.index")) >> sleep(60))),
            site.durable._gateway.default.execute,
        )
        workflows.skip(250)
        execute("""UPDATE df._stream_events SET emitted_at = now() - interval '2 days' WHERE "offset" <= 3""")
        execute("UPDATE df._streams SET oldest_at = now() - interval '2 days'")
        assert [execute("SELECT df._forget_events(86400, 2, 'default')").fetchone()[0] for _ in range(3)] == [
            2,
            1,
            0,
        ]
        assert said(run, follow=False) == said(run, follow=False, after=3) == [3, 4]
        with pytest.raises(BadValue, match="past the retention: read on with after=3"):
            said(run, after=2)


def test_it_is_erased_with_its_run_and_hidden_from_other_roles(fleet, tag):
    run = fleet.start_sql("""df.emit('"hello"') ~> df.wait_for_signal('never')""")
    events = run.stream(timeout=PATIENCE)
    assert (
        next(events).data
        == json.loads(cli(fleet.url, "stream", run.id, "--no-follow").output)["data"]
        == "hello"
    )
    fleet.rows(f"CREATE ROLE r{tag} LOGIN; SELECT df.grant_usage('r{tag}')")
    stranger = Site(psycopg.conninfo.make_conninfo(fleet.url, user=f"r{tag}"))
    assert stranger.rows("SELECT 1 FROM df.stream(%s) UNION SELECT 1 FROM df._streams", run.id) == []
    run.delete(cancel=True)
    with pytest.raises(RunNotFound):
        next(events)
    until(lambda: not rows_about(fleet, [run.id]))


def test_a_failed_iteration_skips_its_events(site):
    with Harness.around(site.durable) as workflows:
        workflows.stub("work", side_effect=ValueError)
        run = workflows.run(
            loop(emit("before") >> task("work").retry(1) >> (emit("after") >> sleep(60)).timeout(99))
        )
        assert said(run, follow=False) == ["before"]
