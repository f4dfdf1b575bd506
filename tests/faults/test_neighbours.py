"""What belongs to one run or node never lands on another."""

import functools

import pytest

from pgdurable_celery import Debounce, join, race, ref, sleep, task
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.coordination import StoredRun
from tests.support import tasks
from tests.support.site import error_of, insert, wait_until_running
from tests.support.waiting import PATIENCE, until

#: Has the main process signal a node that has ended, as it does when it is slow between reading the board and signalling.
LATE_SIGNAL = """
from pgdurable_celery.worker.imitation.board import Board
from tests.support import tasks
send = Board.signal_soft_limit

def late(board, posted):
    tasks.write_mark("open first")
    tasks.wait_at("signal")
    send(board, posted)
    tasks.write_mark("open second")

Board.signal_soft_limit = late

@app.task(name="next")
def following():
    tasks.write_mark("open signal")
    tasks.wait_at("second")
"""


def test_an_upgrade_between_a_slots_two_reads_does_not_poison_its_cache(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    ship, refund = (sleep(3600).named("wait") >> task(name, tag) for name in ("ship", "refund"))
    upgraded, other = fleet.durable.start(ship), fleet.durable.start(ship)
    wait_until_running(upgraded, "wait")

    with fleet.durable._database.session() as session:

        class Overtaken:
            @functools.wraps(session.call)
            def call(self, call, **how):
                if call == functions.read_graph(upgraded.id):
                    upgraded.upgrade(refund)
                return session.call(call, **how)

        plans = {}
        for run in (upgraded, other):
            stored = StoredRun(run.id)
            assert stored.take_up(Overtaken())
            plans[run] = stored.plan.by_kind["TASK"][0].config.task
    assert plans == {upgraded: "refund", other: "ship"}


def test_a_soft_time_limit_that_comes_late_spares_the_next_node(own_fleet):
    fleet = own_fleet(run_ahead=30)
    fleet.worker(setup=LATE_SIGNAL, concurrency=1)
    run = fleet.durable.start(task(tasks.gated, "first").set(soft_time_limit=0.2) >> task("next"), attempts=1)
    assert run.wait(PATIENCE) == "completed"
    assert [each.error for each in run.attempts()] == [None, None]


def test_fractions_in_a_nodes_options_reach_celery_as_floats(fleet):
    limited = task(tasks.inspect).set(time_limit=30.5, expires=600.5, headers={"share": 0.25})
    seen = fleet.result(join(limited, limited) >> join(limited, limited))
    assert [repr(each["headers"]["share"]) for each in seen] == ["0.25"] * 2


@pytest.mark.parametrize("flow", [{}, {"fair_by": ref("input")}, {"debounce": Debounce(0)}], ids=str)
@pytest.mark.parametrize("has_free_slot", [True, False])
def test_a_timeout_holds_for_every_run_while_its_queue_is_busy(own_fleet, flow, has_free_slot):
    fleet = own_fleet()
    fleet.worker("--queues=celery,slow", concurrency=1)
    if has_free_slot:
        fleet.worker(concurrency=1)
    timed = fleet.durable.workflow("timed", task(tasks.mark, "ran").set(queue="slow"), timeout=2, **flow)
    assert timed.start("a").wait(PATIENCE) == "completed"
    fleet.durable.start(task(tasks.gated, "busy").set(queue="slow"))
    until(lambda: fleet.marks("busy"))

    late = timed.start("a")
    if not has_free_slot:
        until(lambda: fleet.value("SELECT now() > %s + interval '2.1 s'", late.refresh().created_at))
        fleet.open_gate("busy")

    assert (error_of(late).type, len(fleet.marks("ran"))) == ("Timeout", 1)


def test_so_does_a_sleep_that_races_the_first_step(own_fleet):
    fleet = own_fleet()
    fleet.worker("--queues=slow", concurrency=1)
    fleet.worker(concurrency=1)
    graph = race(task(tasks.gated, "busy").set(queue="slow"), sleep(0.5))
    assert [fleet.result(graph)["slept"] for _ in range(3)] == [True] * 3


def test_a_timeout_counts_from_the_starts_commit(fleet, tag):
    with fleet.connect() as connection:
        run = fleet.durable.start(insert(tag), timeout=2, connection=connection)
        connection.execute("SELECT pg_sleep(2.1)")
    assert run.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("setting", ["enable_superuser_instances = off", "max_retries = 'lots'"])
def test_a_hook_runs_and_harms_no_run_whatever_the_workers_role_is_set_to(own_fleet, tag, setting):
    fleet = own_fleet()
    run = fleet.durable.start("SELECT 1")
    fleet.rows(f"ALTER DATABASE {fleet.parameters['dbname']} SET pg_durable.{setting}")
    fleet.worker(setup="durable.on_end(app.signature('mark', ['heard'], immutable=True), status='completed')")
    assert run.wait(PATIENCE) == "completed"
    until(lambda: fleet.marks("heard"))


def test_a_hook_that_cannot_start_is_tried_again(own_fleet):
    fleet = own_fleet()
    run = fleet.durable.start("SELECT 1")
    fleet.rows("""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE EXCEPTION ''no''; END';
                  CREATE TRIGGER refuse BEFORE INSERT ON df.instances EXECUTE FUNCTION refuse()""")
    fleet.worker(setup="durable.on_end(app.signature('mark', ['heard'], immutable=True), status='completed')")
    assert (run.wait(PATIENCE), fleet.durable.list(parent=run)) == ("completed", [])
    fleet.rows("DROP FUNCTION refuse CASCADE")
    fleet.hurry()
    until(lambda: fleet.marks("heard"))
