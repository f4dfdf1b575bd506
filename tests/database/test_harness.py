"""pgdurable_celery.testing, through its own fixture."""

import contextlib
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg2
import pytest
from celery import Celery

from pgdurable_celery import (
    Durable,
    DurableError,
    Limit,
    RunFailed,
    child,
    http,
    loop,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from pgdurable_celery.testing import Harness, harness
from tests.support import random_graphs
from tests.support.site import statuses


@pytest.fixture
def durable(site):
    return Durable(Celery(set_as_current=False), database_url=site.url)


@pytest.fixture(params=["own", "psycopg2"])
def workflows_connection(request, site):
    with contextlib.closing(psycopg2.connect(site.url)) as connection:
        yield connection if request.param == "psycopg2" else None


def test_it_runs_until_blocked_and_skips_time(workflows, site):
    remind = workflows.stub("remind", "sent")
    graph = (
        sql(
            "INSERT INTO marks (note) VALUES ('100%') RETURNING note, 1.50 AS total, 'pg_class'::regclass"
        ).named("q")
        >> sleep(timedelta(weeks=1)).named("week")
        >> task("remind", ref("q.total"), note=ref("q.note"))
        >> wait_for_signal("go", timeout=60).named("go")
    )
    run = workflows.run(graph)
    workflows.skip(timedelta(days=6))
    assert (statuses(run)["week"], remind.called) == ("running", False)
    workflows.skip(timedelta(days=1, seconds=30))
    remind.assert_called_once_with(Decimal("1.50"), note="100%")
    with pytest.raises(DurableError, match="has not ended"):
        run.result()
    workflows.signal(run, "go", 7)
    assert run.result()["data"] == 7
    assert site.value("SELECT count(*) FROM marks") == 0


def test_timers_fire_in_order_and_until_follows_the_skipped_clock(workflows):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    run = workflows.run(sleep(86_000) >> race(sleep(until=tomorrow) >> "SELECT 'until' AS won", sleep(500)))
    assert workflows.finish(run) == [{"won": "until"}]
    with pytest.raises(RunFailed, match="timed out"):
        workflows.finish(workflows.run(sleep(100).timeout(50)))


def test_stubs_stand_in_for_any_step_and_failures_are_retried(workflows):
    rates = workflows.stub("rates", side_effect=[ConnectionError, {"eur": 2}])
    workflows.stub("orders", [{"total": Decimal(3)}])
    graph = (
        http("https://example.com/rates").named("rates").retry(delay=3600).catch("SELECT 1")
        >> sql("SELECT * FROM missing").named("orders")
        >> child("SELECT $input.a * $input.b AS n", {"a": ref("rates.json.eur"), "b": ref("orders.total")})
    )
    assert workflows.run(graph).result() == [{"n": 6}]
    assert [call.kwargs["url"] for call in rates.call_args_list] == ["https://example.com/rates"] * 2


def test_real_tasks_run_and_a_failed_statement_leaves_the_transaction_usable(workflows, durable):
    calls = []

    @durable.app.task(bind=True, max_retries=1, shared=False)
    def stubborn(self):
        calls.append(self.request.retries)
        raise self.retry(exc=KeyError("no"))

    run = workflows.run(sql("SELECT 1 / 0").catch(task(stubborn), on="22012"))
    with pytest.raises(RunFailed, match="KeyError"):
        run.result()
    assert calls == [0, 1]
    with pytest.raises(DurableError, match="import its module, or stub it"):
        workflows.run(task("elsewhere"))


def test_an_endless_loop_is_reported(workflows, monkeypatch):
    monkeypatch.setattr(harness, "MAX_ROUNDS", 20)
    with pytest.raises(DurableError, match="loop have no end"):
        workflows.finish(workflows.run(loop("SELECT 1")))


def test_it_migrates_for_the_test_alone_and_leaves_older_runs_alone(empty_site, site):
    with Harness.around(empty_site.durable) as workflows:
        assert workflows.run("SELECT 1 AS n").result() == [{"n": 1}]
    assert empty_site.value("SELECT to_regnamespace('df')") is None
    older = site.durable.start("SELECT 1")
    with Harness.around(site.durable) as workflows:
        workflows.drain()
        assert older.status() == "pending"


def test_random_graphs_end_as_the_reference_says(durable):
    def work(*seen):
        if (value := random_graphs.work(*seen)) is None:
            raise ValueError("no luck")
        return value

    for seed in range(25):
        tree, ends = random_graphs.random_case(random.Random(seed), 3)
        graph = random_graphs.to_graph(tree, make_undo=lambda _: "SELECT 1")
        with Harness.around(durable) as workflows:
            workflows.stub("work", side_effect=work)
            try:
                end = "completed", workflows.finish(workflows.run(graph, attempts=1))
            except RunFailed:
                end = "failed", None
        assert end in ends, seed


def test_a_stub_that_no_step_has_is_warned_of(durable):
    def misspell():
        with Harness.around(durable) as workflows:
            for name in ("notfy", "unreached", "elsewhere.task"):
                workflows.stub(name)
            workflows.run(
                sql("SELECT 1").named("notify") >> sleep(9) >> task("elsewhere.task").named("unreached")
            )

    with pytest.warns(UserWarning, match="the stub 'notfy' .* did you mean 'notify'") as warned:
        misspell()
    assert len(warned) == 1


@pytest.mark.parametrize("step", [task("echo", ref("input.tick")), "SELECT $input.tick"])
@pytest.mark.parametrize(
    ("given", "cause"), [(None, "started without one"), ({"tic": 1}, "the input has no field")]
)
def test_a_missing_part_of_the_input_is_blamed_on_the_input(workflows, step, given, cause):
    with pytest.raises(RunFailed, match=cause):
        workflows.run(step, given).result()


def test_a_child_is_undone_before_its_parent(workflows):
    undo = workflows.stub("undo")
    inner = sql("SELECT 1").compensate(sleep(60) >> task("undo", "child")) >> wait_for_signal("never")
    run = workflows.run(
        (sql("SELECT 1").compensate(task("undo", "parent")) >> child(inner)).limit(Limit("one", 1))
    )
    run.cancel()
    workflows.drain()
    assert (run.status(), undo.called) == ("running", False)
    workflows.skip(61)
    assert (run.status(), [each.args for each in undo.call_args_list]) == (
        "cancelled",
        [("child",), ("parent",)],
    )
