"""What the releases stored goes on under today's workers, which also work through the last migration."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgdurable_celery import SchemaError, WaitTimeout, join, race, seq, task
from tests.support import tasks
from tests.support.site import MARKS, error_of, insert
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
    "child in a loop": loop(
        child(insert("child in a loop", "once") >> f"SELECT 1 / {is_open('gate')}::int") >> break_(), max_failures=1
    ),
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
    "child in a loop": ["once"],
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


def leave_in_flight(release, fleet):
    """Have a worker of the release bring a run of every kind to its wait, and then kill it."""
    fleet.rows(MARKS)
    old = fleet.worker(root=release.root, setup=TICKING, concurrency=2)
    ids = json.loads(release.python(fleet.url, IN_FLIGHT))
    until(lambda: fleet.marks("gate") and fleet.marks("flaky") and fleet.count("failed") == 3)
    until(lambda: fleet.marks("cancel") and fleet.value(TICKS) and not fleet.count("pending"))
    old.kill()
    return ids


def finish(fleet, ids):
    runs = {name: fleet.durable.get(key=name) for name in ids}
    assert {name: run.id for name, run in runs.items()} == ids
    fleet.open_gate("gate")
    fleet.hurry("due_at > now() + interval '1 min' AND node > 1")
    for run in [*runs.values(), *fleet.durable.list(parent=runs["child"])]:
        run.signal("go")
    runs["resume"].resume()
    runs["child in a loop"].resume()
    runs["cancel"].cancel()
    assert [error_of(runs.pop(name)).type for name in ("undo", "cancel")] == ["Failed", "Cancelled"]
    for run in runs.values():
        with explained(run):
            run.result(PATIENCE)
    assert {name: fleet.marks(name) for name in EXPECTED} == EXPECTED
    ((ticks, distinct),) = fleet.rows(TICKS)
    assert ticks == distinct


def test_stored_runs_of_every_kind_go_on_after_the_migration(release, empty_site, own_fleet):
    fleet = own_fleet(empty_site.url, lease=3)
    ids = leave_in_flight(release, fleet)
    assert fleet.durable.migrate().before == release.version
    fleet.worker(setup=TICKING, concurrency=2)
    finish(fleet, ids)


def test_todays_workers_and_clients_need_no_migration_to_finish_them(previous, empty_site, own_fleet):
    fleet = own_fleet(empty_site.url, lease=3)
    ids = leave_in_flight(previous, fleet)
    fleet.worker(setup=TICKING, concurrency=2)
    finish(fleet, ids)
    assert fleet.value("SELECT df._schema_version()") == previous.version


def test_todays_workers_go_on_through_the_migration_under_load(previous, empty_site, own_fleet, run_ahead):
    fleet = own_fleet(empty_site.url, lease=5, run_ahead=run_ahead)
    fleet.rows(MARKS)
    fleet.worker(setup=TICKING, concurrency=3)
    claimed = fleet.durable.start(task(tasks.gated, "gate"))
    load, is_over = [], threading.Event()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(keep_starting, fleet, load, is_over)
        try:
            until(lambda: len(load) > 20 and fleet.marks("gate"))
            assert fleet.durable.migrate().before == previous.version
            so_far, ticks = len(load), fleet.value(TICKS)
            until(lambda: (len(load) > so_far + 10 and fleet.value(TICKS) > ticks) or starting.done())
        finally:
            is_over.set()
        starting.result()
    fleet.open_gate("gate")
    for run in [claimed, *load]:
        with explained(run):
            run.result(PATIENCE)
    assert {len(fleet.marks(f"load {number}")) for number in range(len(load))} == {6}
    assert len(fleet.marks("gate")) == 1


def test_a_worker_that_is_older_than_the_schema_stands_aside(previous, empty_site, own_fleet):
    fleet = own_fleet(empty_site.url)
    old = fleet.worker(root=previous.root, concurrency=1)
    fleet.durable.migrate()
    until(lambda: "upgrade pgdurable-celery" in old.output())
    run = fleet.durable.start("SELECT 1")
    fleet.worker(concurrency=1)
    assert (run.wait(PATIENCE), run.attempts()[0].worker) == ("completed", "w1@test")


@pytest.mark.parametrize("version", [1, 2])
def test_on_an_older_schema_a_worker_waits_and_says_to_migrate(release_of, empty_site, own_fleet, version):
    release_of(version).migrate(empty_site.url)
    fleet = own_fleet(empty_site.url)
    run_id = fleet.value("SELECT df.start('SELECT 1 AS n')")
    fleet.worker(concurrency=1)
    until(lambda: "run `pgdurable migrate`" in fleet.log())
    with pytest.raises(SchemaError, match="run `pgdurable migrate`"):
        fleet.durable.start("SELECT 1")
    assert fleet.count("pending") == 1
    fleet.durable.migrate()
    assert fleet.durable.get(run_id).result(PATIENCE) == [{"n": 1}]
