"""Upgrading under load, with the release's workers beside today's."""

import contextlib
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgdurable_celery import WaitTimeout, for_each, join, race, seq, task
from pgdurable_celery.store import migrations
from tests.support import tasks
from tests.support.site import MARKS, ROOT, error_of, insert
from tests.support.waiting import PATIENCE, until

# Each leaves the marks that `EXPECTED` lists, under its own name.
IN_FLIGHT = """
import json

def insert(tag, note=""):
    return sql(f"INSERT INTO marks (tag, note) VALUES ('{tag}', '{note}')")

def is_open(gate):
    return f"EXISTS (SELECT FROM marks WHERE tag = 'open {gate}')"

go = wait_for_signal("go")
graphs = {
    "signal": insert("signal", "a").named("a") >> go >> insert("signal", "$a.rows_affected"),
    "sleep": sleep(3600) >> insert("sleep", "woke"),
    "cron": wait_for_schedule("0 0 1 1 *") >> insert("cron", "ticked"),
    "backoff": task(tasks.flaky, "flaky", 1).retry(2, delay=3600, max_delay=3600) >> insert("backoff", "done"),
    "claimed": task(tasks.gated, "gate") >> insert("claimed", "done"),
    "map": map_(range(3), go >> insert("map", "item")),
    "join": (insert("join", "a") & go) >> insert("join", "b"),
    "race": race(go >> insert("race", "won"), wait_for_signal("never") >> insert("race", "lost")),
    "late race": race(*[task(tasks.mark, "late race", "one").set(countdown=3600)] * 2),
    "timeout": (go >> insert("timeout", "in time")).timeout(86400),
    "loop": loop("SELECT 1", f"SELECT NOT {is_open('gate')}", min_interval=0.2) >> insert("loop", "left"),
    "child": child(go >> insert("child", "inner")) >> insert("child", "outer"),
    "undo": insert("undo", "do").compensate(go >> insert("undo", "undone")) >> fail("on purpose"),
    "resume": insert("resume", "a") >> f"SELECT 1 / {is_open('gate')}::int" >> insert("resume", "b"),
    "cancel": insert("cancel", "do").compensate(insert("cancel", "undone")) >> wait_for_signal("never"),
}
print(json.dumps({name: durable.start(graph, key=name).id for name, graph in graphs.items()}))
"""
EXPECTED = {
    "signal": ["a", "1"],
    "sleep": ["woke"],
    "cron": ["ticked"],
    "backoff": ["done"],
    "claimed": ["done"],
    "map": ["item"] * 3,
    "join": ["a", "b"],
    "race": ["won"],
    "timeout": ["in time"],
    "loop": ["left"],
    "child": ["inner", "outer"],
    "undo": ["do", "undone"],
    "resume": ["a", "b"],
    "cancel": ["do", "undone"],
}
TICKING = "durable.workflow('tick', 'SELECT 1', schedule='* * * * * *')"
TICKS = "SELECT count(*), count(DISTINCT input) FROM df.runs WHERE workflow = 'tick'"


def keep_starting(fleet, runs, is_over):
    while not is_over.is_set():
        mark = f"load {len(runs)}"
        graph = seq(insert(mark), join(*[task(tasks.mark, mark)] * 4), race(insert(mark), insert(mark)))
        runs.append(fleet.durable.start(graph, attempts=1))
        until(lambda: is_over.is_set() or sum(not is_done(run) for run in runs[-20:]) < 6, every=0.05)


def is_done(run):
    return run.status() not in {"pending", "running"}


@contextlib.contextmanager
def explained(run):
    try:
        yield
    except WaitTimeout as error:
        error.add_note(f"{run.refresh().key}\n{run.explain()}\n{run.waits()}")
        raise


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_every_kind_go_on_through_an_upgrade(release, empty_site, own_fleet, version):
    release.python(empty_site.url, f"durable.migrate({version})")
    fleet = own_fleet(empty_site.url, lease=5)
    fleet.rows(MARKS)
    old = fleet.worker(root=release.root, setup=TICKING, concurrency=2)
    runs = {
        name: fleet.durable.get(id) for name, id in json.loads(release.python(fleet.url, IN_FLIGHT)).items()
    }
    until(lambda: fleet.marks("gate") and fleet.marks("flaky") and runs["resume"].status() == "failed")
    until(lambda: fleet.marks("cancel") and not fleet.count("pending"))

    fleet.worker(setup=TICKING, concurrency=2)
    load, is_over = [], threading.Event()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(keep_starting, fleet, load, is_over)
        try:
            until(lambda: len(load) > 20)
            # From version 2 it takes so long that heartbeats fail, as with many runs in flight.
            with fleet.connect() as slowly:
                execute = functools.partial(migrations.first_value, slowly)
                execute(
                    (ROOT / "sql/migrations/lock.sql").read_text() + f"SELECT pg_sleep({1.5 * (version - 1)})"
                )
                assert migrations.apply(execute).before == version
            migrated_at, so_far = fleet.value("SELECT clock_timestamp()"), len(load)
            until(lambda: "upgrade pgdurable-celery" in old.output())
            late = fleet.durable.start(for_each(range(8), "SELECT 1"))
            until(lambda: len(load) > so_far + 10 or starting.done(), 30)
        finally:
            is_over.set()
        starting.result()

    # The old worker has kept its lease all this time, and still records the task that it had begun.
    until(lambda: fleet.value("SELECT now() > %s + interval '6 s'", migrated_at))
    fleet.open_gate("gate")
    fleet.hurry("due_at > now() + interval '1 min' AND node > 1")
    for run in [*runs.values(), *fleet.durable.list(parent=runs["child"])]:
        run.signal("go")
    runs["resume"].resume()
    runs["cancel"].cancel()

    assert [error_of(runs.pop(name)).type for name in ("undo", "cancel")] == ["Failed", "Cancelled"]
    for run in [*runs.values(), *load]:
        with explained(run):
            run.result(PATIENCE)
    assert late.result(PATIENCE) == {"total": 8, "completed": 8, "failed": 0}
    assert {name: fleet.marks(name) for name in EXPECTED} == EXPECTED
    assert {len(fleet.marks(f"load {number}")) for number in range(len(load))} == {6}
    assert (runs["claimed"].attempts()[0].worker, len(fleet.marks("gate"))) == ("w0@test", 1)
    attempts = "SELECT max(started_at) FROM df.instances i, df.node_attempts(i.id) WHERE worker = 'w0@test'"
    assert fleet.value(attempts) <= migrated_at
    ((ticks, distinct),) = fleet.rows(TICKS)
    assert ticks == distinct > 6


def test_a_claim_that_the_release_gives_back_as_the_migration_commits_is_not_lost(
    release, empty_site, own_fleet
):
    release.python(empty_site.url, "durable.migrate()")
    fleet = own_fleet(empty_site.url, lease=3)
    fleet.rows(MARKS)
    fleet.worker(root=release.root, concurrency=1)
    waiting = """SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = %s AND strpos(query, %s) > 0"""
    with fleet.connect() as gate, fleet.connect() as migrating:
        gate.execute("SELECT pg_advisory_xact_lock(7)")
        run = fleet.durable.start(
            "INSERT INTO marks (tag) SELECT 'once' FROM pg_advisory_xact_lock(7)", attempts=1
        )
        until(lambda: fleet.rows(waiting, "advisory", "marks"))
        migrations.apply(functools.partial(migrations.first_value, migrating))
        gate.commit()  # The outcome cannot be recorded, so the worker gives the claim back.
        until(lambda: fleet.rows(waiting, "relation", "df._release("))
    fleet.worker(concurrency=1)
    assert (run.wait(PATIENCE), len(fleet.marks("once"))) == ("completed", 1)


@pytest.mark.parametrize(("pool", "run_ahead"), [("prefork", 0), ("gevent", 0.25)])
def test_a_task_that_the_release_is_running_keeps_its_claim(release, empty_site, own_fleet, pool, run_ahead):
    release.python(empty_site.url, "durable.migrate()")
    fleet = own_fleet(empty_site.url, lease=5, run_ahead=run_ahead)
    fleet.rows(MARKS)
    fleet.worker(f"--pool={pool}", root=release.root, concurrency=2)
    run = fleet.durable.start(task(tasks.gated, "gate"))
    until(lambda: fleet.marks("gate"))
    fleet.worker(concurrency=1)
    fleet.durable.migrate()
    migrated_at = fleet.value("SELECT now()")
    until(lambda: fleet.value("SELECT now() > %s + interval '10 s'", migrated_at))  # Two leases.
    fleet.open_gate("gate")
    assert (run.wait(PATIENCE), len(fleet.marks("gate"))) == ("completed", 1)
