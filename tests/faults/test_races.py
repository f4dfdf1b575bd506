"""Cancels, signals and users' open transactions, at the worst moment."""

import pytest

from pgdurable_celery import (
    break_,
    child,
    fail,
    if_,
    join,
    loop,
    map_,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from tests.support import tasks
from tests.support.site import error_of, insert, sized, statuses, wait_until_running
from tests.support.waiting import PATIENCE, until

AT_A_GATE = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"


def test_a_cancel_stops_a_step_whose_message_is_on_its_way_and_one_whose_workers_are_down(own_fleet, tag):
    held_up = """
import celery
from tests.support.tasks import gated

@celery.signals.task_prerun.connect
def hold(task, **_):
    task.name == "mark" and gated.run("arrival")
"""
    fleet = own_fleet(run_ahead=0)
    early = fleet.durable.start(insert(tag))
    early.cancel()
    fleet.worker(setup=held_up, concurrency=1)  # With its one slot held, no advance will see the cancel.
    sent = fleet.durable.start(task(tasks.mark, tag))
    until(lambda: fleet.marks("arrival"))
    sent.cancel()
    fleet.open_gate("arrival")
    until(lambda: fleet.heard("ended", task="mark"))
    assert ([run.wait(PATIENCE) for run in (early, sent)], fleet.marks(tag)) == (["cancelled"] * 2, [])


def test_a_signal_racing_its_wait_or_its_timeout_has_one_outcome(fleet, tag):
    def graph(timeout):
        wait = wait_for_signal("go", timeout).named("first") >> insert(tag, "$input")
        return (
            wait
            >> wait_for_signal("go").named("second")
            >> task(tasks.echo, [ref("first.data"), ref("second.data")])
        )

    runs = [fleet.durable.start(graph(0.001 + number / 100), number) for number in range(20)]
    for run in runs:
        run.signal("go", "a")
    for run in runs:
        run.signal("go", "b")
    assert {tuple(run.result(PATIENCE)) for run in runs} <= {("a", "b"), (None, "a")}
    assert sorted(map(int, fleet.marks(tag))) == list(range(20))


def test_signals_that_commit_together_act_in_their_order(fleet):
    approval = wait_for_signal("manager").named("first") >> wait_for_signal("finance")
    run = fleet.durable.start(race(approval, wait_for_signal("reject")))
    wait_until_running(run, "first")
    with fleet.connect() as connection:
        for name in ("manager", "reject", "finance"):
            run.signal(name, connection=connection)
    assert run.result(PATIENCE)["signal_name"] == "reject"


def test_an_outcome_recorded_while_its_race_is_being_lost_is_kept(own_fleet, postgres, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    rivals = race(task(tasks.gated, tag).named("work"), wait_for_signal("go"))
    run = fleet.durable.start(rivals >> task(tasks.echo.s()).set(headers={"key": f"private {tag}"}))
    until(lambda: fleet.marks(tag))
    fleet.rows("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT EXISTS (SELECT FROM df._attempts) LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN NEW;
        END $$;
        CREATE TRIGGER hold BEFORE UPDATE ON df._runs FOR EACH ROW EXECUTE FUNCTION hold();
    """)
    run.signal("go", "first")
    until(lambda: fleet.is_executing("df._save("))
    fleet.open_gate(tag)
    assert (run.result(PATIENCE)["data"], statuses(run)) == ("first", {"work": "completed"})
    if postgres.process:  # The server logs the statement that was turned back, but not what it was given.
        assert "has overtaken" in postgres.process.output()
        assert f"private {tag}" not in postgres.process.output()


@pytest.mark.parametrize(
    "other_has",
    [
        "EXISTS (SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database "
        "WHERE datname = current_database() AND locktype = 'advisory' AND NOT granted)",
        "(SELECT last_value FROM public.tries) >= 3",
    ],
    ids=["begun to wait", "given up and tried again"],
)
def test_of_rival_statements_that_end_together_only_one_commits(own_fleet, other_has):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    fleet.rows(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT {other_has} LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN NEW;
        END $$;
        CREATE TRIGGER hold BEFORE INSERT ON df._attempts FOR EACH ROW EXECUTE FUNCTION hold();
    """)  # The first to be recorded is held there.
    rival = sql("INSERT INTO marks (tag, note) VALUES ('rival', nextval('tries'))")
    fleet.result(map_([0], race(race(rival, sleep(600)), rival)))
    assert len(fleet.marks("rival")) == 1


def test_an_app_can_cancel_a_run_and_update_the_rows_that_its_statement_holds(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    fleet.rows("INSERT INTO marks (tag, note) VALUES (%s, 'new')", tag)
    update = f"UPDATE marks SET note = 'node' WHERE tag = '{tag}' RETURNING pg_advisory_xact_lock(6)"
    with fleet.connect() as gate, fleet.connect() as app:
        gate.execute("SELECT pg_advisory_xact_lock(6)")
        run = fleet.durable.start(update)
        until(lambda: fleet.rows(AT_A_GATE))
        assert run.cancel(connection=app)
        gate.commit()
        app.execute("UPDATE marks SET note = note || ', app'")
        assert fleet.result("SELECT 1 AS free") == [{"free": 1}]
    assert (run.status(), fleet.marks(tag)) == ("cancelled", ["new, app"])


def test_an_uncommitted_signal_holds_up_nothing(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    ticking = sleep(sized(60, 0.3)) >> sql("SELECT 1") >> wait_for_signal("never").named("later")
    run = fleet.durable.start(race(wait_for_signal("go"), ticking))
    with fleet.connect() as app:
        run.signal("go", "late", connection=app)
        wait_until_running(run, "later", timeout=PATIENCE + 60)
    assert run.result(PATIENCE)["data"] == "late"


def test_a_cancel_between_a_claim_and_its_start_stops_the_node(own_fleet, tag):
    held_up = "from celery import signals; from tests.support.tasks import gated\n"
    held_up += (
        "signals.before_task_publish.connect(lambda **_: gated.run('broker'), sender='mark', weak=False)"
    )
    fleet = own_fleet()
    fleet.worker(setup=held_up, concurrency=1)
    run = fleet.durable.start(task(tasks.mark, tag))
    until(lambda: fleet.value("SELECT max(claimed_at) < now() - interval '0.1 s' FROM df._due"))
    run.cancel()
    fleet.open_gate("broker")
    until(lambda: fleet.heard("ended", task="mark"))
    assert fleet.marks(tag) == []


ENDINGS = {
    "catch": lambda step: step.catch("SELECT 1"),
    "join": join,
    "map": lambda step: map_([0], step),
    "loop": lambda step: loop(step >> break_()),
    "condition": lambda step: if_(step, sleep(0)),
    "no wait": lambda step: step >> sleep(0),
    "failure": lambda step: step >> fail("over"),
    "inner race": lambda step: race(step.timeout(600), sleep(600)).catch("SELECT 1"),
}


def test_a_loser_does_not_start_whatever_its_rival_ends_in(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(concurrency=1)
    for name, ending in ENDINGS.items():
        for step in (insert(name), task(tasks.mark, name)):
            fleet.durable.start(race(ending(step), ending(step))).wait(PATIENCE)
    assert {name: len(fleet.marks(name)) for name in ENDINGS} == dict.fromkeys(ENDINGS, 2)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_loser_does_not_commit_whatever_its_rival_ends_in(fleet, tag, ending):
    step = sql(f"INSERT INTO marks (tag) SELECT '{tag}' FROM pg_advisory_xact_lock_shared(8)")
    with fleet.connect() as gate:
        gate.execute("SELECT pg_advisory_xact_lock(8)")
        run = fleet.durable.start(race(ENDINGS[ending](step), ENDINGS[ending](step)))
        until(lambda: len(fleet.rows(AT_A_GATE)) == 2)
    run.wait(PATIENCE)
    until(lambda: not fleet.is_executing(tag))
    assert len(fleet.marks(tag)) == 1


def test_an_outcome_that_does_not_end_its_race_stops_no_rival(fleet, tag):
    never = wait_for_signal("never")
    fleet.result(race(insert(tag, "a") >> never, join(*[insert(tag, "b")] * 6)), attempts=1)
    assert fleet.marks(tag).count("b") == 6


def test_a_run_that_would_wait_for_itself_fails(fleet, tag):
    _, error = fleet.failure(child("SELECT 1", key=tag), key=tag)
    assert "is this one, or waits for it" in error.message
    _, error = fleet.failure(child(child("SELECT 1", key=f"outer {tag}")), key=f"outer {tag}")
    assert "is this one, or waits for it" in error.message
    pair = [
        fleet.durable.start(
            wait_for_signal("go") >> child("SELECT 1", key=f"{other} {tag}"), key=f"{own} {tag}"
        )
        for own, other in ("ab", "ba")
    ]
    for run in pair:
        run.signal("go")
    assert all("waits for it" in error_of(run).message for run in pair)


def test_a_loser_that_is_retried_while_its_race_is_being_lost_does_not_come_back(own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    fleet.rows("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock(9);
            WHILE NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted
                              AND pg_backend_pid() = ANY (pg_blocking_pids(pid))) LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN NEW;
        END $$;
        CREATE TRIGGER hold BEFORE INSERT ON df._attempts FOR EACH ROW WHEN (NEW.error IS NOT NULL) EXECUTE FUNCTION hold();
    """)  # The retry commits only once the advance waits for its row.
    failing = sql("SELECT 1 / (random() * 0)::int FROM pg_advisory_xact_lock_shared(8)")
    with fleet.connect() as gate:
        gate.execute("SELECT pg_advisory_xact_lock(8)")
        run = fleet.durable.start(
            race(insert(tag) >> failing.retry(delay=600).named("loser"), wait_for_signal("go"))
        )
        wait_until_running(run, "loser")
    until(lambda: fleet.rows("SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 9"))
    run.signal("go")
    assert (run.wait(PATIENCE), run.waits()) == ("completed", [])
