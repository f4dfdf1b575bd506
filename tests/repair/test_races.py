"""Upgrades, forks and pauses that come between two commits of a run. The harness makes those one at a time."""

import inspect
import secrets

import psycopg
import pytest
from celery import Celery, signature

from pgdurable_celery import (
    BadValue,
    Durable,
    Limit,
    Refused,
    child,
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
from pgdurable_celery.store.workers.work import Taken, Verdict
from pgdurable_celery.testing import Harness
from pgdurable_celery.worker.slot.attempts import Attempt
from tests.e2e.test_roles import Role
from tests.support import tasks
from tests.support.site import insert
from tests.support.tasks import returning
from tests.support.waiting import PATIENCE, until

WAIT = wait_for_signal("go")
ONE = Limit("one", concurrency=1)


class Stepper(Harness):
    def start(self, graph, *, steps):
        """Its last step's outcome is recorded, and not yet advanced."""
        run = self._durable.start(graph, attempts=1)
        for _ in range(steps):
            self.advance(run)
            self._perform(Attempt.by_message(self._runtime, self.work_of(run), 1, 0))
        return run

    def advance(self, run):
        self._act(Taken(run=run.id), self._runtime.new_slot())

    def work_of(self, run):
        return next(wait.task_id for wait in run.waits() if wait.task_id)

    def values(self, *query):
        return [value for (value,) in self._transaction.fetch(*query)]

    @property
    def marks(self):
        return self.values("SELECT note FROM marks ORDER BY id")


@pytest.fixture
def steps(site):
    app = Celery(set_as_current=False)
    for each in (tasks.returns, tasks.gather):
        app.task(name=each.name, shared=False)(inspect.unwrap(each.run))
    with Stepper.around(Durable(app, database_url=site.url)) as stepper:
        yield stepper


@pytest.mark.parametrize(
    ("graph", "count", "marks"),
    [
        (returning(insert("t", "inner") >> sleep(1)), 1, ["inner"]),
        (
            loop(map_([1, 2], insert("t", "$item"), concurrency=1), ref("loop.index") < 1, min_interval=0),
            2,
            ["1", "2"] * 2,
        ),
    ],
    ids=["a returned graph", "a map in a loop"],
)
def test_an_outcome_that_comes_with_the_upgrade_is_not_repeated(steps, graph, count, marks):
    run = steps.start(graph >> "SELECT 1 AS n", steps=count)
    run.upgrade(graph >> "SELECT 2 AS n")

    assert (steps.finish(run), steps.marks) == ([{"n": 2}], marks)
    assert len(run.attempts()) == len(marks) + 1 + (count == 1)


def test_a_limit_that_is_no_longer_the_whole_runs_is_given_back(steps):
    body = (insert("t") >> WAIT).limit(ONE)
    run = steps.run(body)
    run.upgrade(body >> "SELECT 2")
    steps.signal(run, "go")

    assert steps.run(sql("SELECT 1").limit(ONE)).status() == "completed"


def test_work_that_was_sent_gives_back_a_limit_that_it_no_longer_has(steps):
    run = steps.start(insert("t").limit(ONE) >> "SELECT 1", steps=0)
    steps.advance(run)
    Attempt.by_message(steps._runtime, steps.work_of(run), 1, 0).settle(Verdict("send"))
    run.upgrade(insert("t").limit(Limit("other", concurrency=1)) >> "SELECT 1")
    steps.finish(run)
    steps.skip(60)

    assert not any(each.in_use for each in steps._durable.limits())


def test_work_stops_waiting_for_a_limit_that_it_no_longer_has(steps):
    steps.run((WAIT >> "SELECT 1").limit(ONE))
    run = steps.run(insert("t").limit(ONE) >> "SELECT 1")
    run.upgrade(insert("t") >> "SELECT 1")
    steps.drain()

    assert run.status() == "completed"


def test_a_result_given_with_a_resume_outlasts_a_pause(steps):
    run = steps.run(sql("SELECT 1 / 0") >> tasks.gather.s(), attempts=1)
    run.resume(result=5).pause()
    steps.drain()

    assert steps.finish(run.resume()) == [[5], {}]


def test_a_paused_upgrade_leaves_a_returned_graph_under_way(steps):
    thinking = returning(child(insert("t", "child") >> WAIT) & sleep(100)).named("think")
    run = steps.run(thinking >> "SELECT 1")
    run.pause()
    run.upgrade(thinking.retry(5) >> "SELECT 1")
    steps.drain()
    run.resume()
    steps.drain()

    assert ([each.info.status for each in steps._durable.list()], steps.marks) == (["running"] * 2, ["child"])


def test_a_fork_keeps_no_step_that_is_about_to_be_undone(steps):
    run = steps.run(insert("t").named("charge").compensate(insert("t")) >> WAIT.named("wait"))
    run.cancel()
    with pytest.raises(Refused, match="'charge' has been undone"):
        run.fork("wait")


def test_a_fork_is_not_made_from_what_is_out_of_date(steps):
    run = steps.start(insert("t") >> WAIT, steps=1)
    with pytest.raises(psycopg.Error, match="has steps that a worker has yet to take in"):
        steps.values("SELECT df.fork(%s)", run.id)


def test_a_signal_that_is_not_to_be_kept_does_not_outlast_a_failure(steps):
    run = steps.start(join(WAIT, "SELECT 1 / 0", fail_fast=True), steps=1)
    run.pause()
    assert run.signal("go", keep=False)
    steps.drain()

    assert run.status() == "failed"
    run.resume(result=1)
    steps.drain()
    assert [wait.waits_for for wait in run.waits()] == ["signal"]


def test_a_resume_refuses_a_filter_that_comes_to_nothing(site):
    with pytest.raises(BadValue, match="the filter is empty"):
        site.durable.resume(tags={})


DAY, CUT = sql("SELECT date '2030-01-31' AS day"), task(signature("gather")).named("cut")
BEFORE_A_FORK = {
    "a handler": sql("SELECT 1 / 0").catch(CUT),
    "a caught error": sql("SELECT 1 / 0").catch(DAY) >> CUT,
    "returned graphs": returning(DAY >> returning(DAY & sleep(0))) >> CUT,
    "a large value": sql("SELECT repeat('x', 1200000) AS x").named("big")
    >> (DAY & DAY)
    >> CUT
    >> task("gather", ref("big")),
    "an item": map_([1, 2], DAY >> CUT),
    "a map": map_([1, 2], returning(DAY)) >> CUT,
    "an iteration": loop(DAY >> CUT, ref("loop.index") < 2, min_interval=0),
    "a race": race(DAY, WAIT) >> CUT,
    "no arm": if_("SELECT false", DAY) >> CUT,
    "a sibling": join(DAY.named("a"), CUT.after("a"), task("gather", ref("cut")).after("cut")),
    "a child": child(DAY) >> CUT,
}


@pytest.mark.parametrize("case", BEFORE_A_FORK)
def test_a_fork_and_its_fork_come_to_the_same_result(steps, case):
    result = steps.finish(run := steps.run(BEFORE_A_FORK[case], attempts=1))
    assert steps.finish(fork := run.fork("cut")) == result
    assert steps.finish(fork.fork("cut")) == result


def test_a_pause_ends_under_an_old_snapshot(fleet):
    run = fleet.durable.start(sleep(3600) >> "SELECT 1")
    until(run.waits)
    run.pause()
    with fleet.connect() as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        fleet.hurry("instance_id = %s", run.id)
        until(lambda: [each.waits_for for each in run.waits()] == ["resume"])
        run.resume(connection=old)

    assert run.wait(PATIENCE) == "completed"


def test_a_role_repairs_its_own_runs_and_no_others(fleet, tag):
    alice, bob = (Role(fleet, f"role_{secrets.token_hex(4)}") for _ in range(2))
    for role in (alice, bob):
        fleet.rows(f"CREATE ROLE {role.quoted} LOGIN; SELECT df.grant_usage('{role.name}')")
    graph = WAIT >> sql("SELECT current_user::text AS who").named("who")
    run = alice.durable.start(WAIT >> "SELECT 1", tags={tag: 1})
    for call in (
        "pause(%s)",
        "resume(%s)",
        "upgrade(%s, 'SELECT 1')",
        "fork(%s)",
        "delete(%s, true)",
        "signal_with(%s, 'go')",
    ):
        with pytest.raises(psycopg.Error, match="not found or access denied"):
            bob.rows(f"SELECT df.{call}", run.id)
    assert bob.durable.cancel(tags={tag: 1}) == []

    assert alice.durable.pause(tags={tag: 1}) == [run]
    run.upgrade(graph)
    run.resume().signal("go", key=1)
    assert (
        run.result(PATIENCE)
        == run.value("who")
        == fleet.durable.get(run.id).fork("who").result(PATIENCE)
        == [{"who": alice.name}]
    )
    alice.durable.schedule("w", "@daily", key=tag)
    assert bob.durable.schedules() == []
    with pytest.raises(psycopg.errors.CheckViolation):
        alice.rows("UPDATE df._schedules SET cron = NULL")
    assert len(alice.durable.delete(tags={tag: 1})) == 2
