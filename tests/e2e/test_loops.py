"""Loops that outlive their failures."""

import functools

from pgdurable_celery import break_, child, fail, if_, loop, ref, sql, task, wait_for_signal
from tests.support.site import statuses, wait_until_running
from tests.support.tasks import add, boom, give_up, mark
from tests.support.waiting import PATIENCE, until


def counts(run):
    (metrics,) = run.loop_metrics()
    return (
        metrics.total_iterations,
        metrics.total_successes,
        metrics.total_failures,
        metrics.consecutive_failures,
    )


def test_a_failed_iteration_is_absorbed_keeps_its_names_and_tests_its_condition(fleet, tag):
    body = (
        task(add, ref("page", default=0), 1).named("page")
        >> task(mark, tag, ref("page"))
        >> task(boom, when=ref("loop.index") == 1)
    )
    run = fleet.durable.start(
        loop(body, task(mark, f"test {tag}", ref("page") < 3), min_interval=0), attempts=1
    )
    run.result(PATIENCE)
    assert fleet.marks(tag) == ["1", "2", "3"]
    assert len(fleet.marks(f"test {tag}")) == 3
    assert counts(run) == (3, 2, 1, 0)


def test_ten_failures_in_a_row_stop_it_and_a_success_resets_the_count(fleet, celery_setup):
    run, error = fleet.failure(loop("SELECT 1 / ($loop.index = 9)::int", min_interval=0), attempts=1)
    assert error.message.startswith(
        "Loop terminated: 10 consecutive failures exceeded limit of 10. Last error: SQL execution failed"
    )
    assert (error.sqlstate, counts(run)) == ("22012", (20, 1, 19, 10))
    celery_setup.worker.assert_log_exists(f"Run {run.id} loop 00000001: 20 iterations")
    lines = [line for line in fleet.log().splitlines() if f"Run {run.id} loop" in line]
    assert len(lines) == 20
    assert any(
        line.endswith(
            "10 iterations, 1 successes, 9 failures (consecutive: 0). Recent: [FAIL, FAIL, FAIL, FAIL, ok]"
        )
        for line in lines
    )


def test_a_failed_condition_fail_and_non_retryable_stop_it_at_once(fleet):
    for graph in (loop("SELECT 1", "SELECT 1 / 0"), loop(fail("stop")), loop(task(give_up))):
        run, _ = fleet.failure(graph, attempts=1)
        assert counts(run)[0] == 1


def test_iterations_start_a_second_apart_by_default(fleet, tag):
    run = fleet.durable.start(loop(sql("SELECT 1"), ref("loop.index") < 1))
    run.result(PATIENCE)
    assert (
        run.attempts()[1].started_at - fleet.durable.list(limit=1)[0].info.created_at
    ).total_seconds() >= 1


def test_attempts_are_kept_for_a_hundred_iterations_and_large_results_for_five(fleet):
    large = "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n"
    run = fleet.durable.start(loop(large, ref("loop.index") < 110, min_interval=0))
    run.result(PATIENCE)
    assert [each.execution_id for each in run.attempts()] == [
        f"{run.id}::{count}" for count in range(12, 112)
    ]
    assert fleet.value("SELECT count(value) FROM df._attempts WHERE instance_id = %s", run.id) == 5
    assert [each.iteration for each in run.loop_metrics()[0].recent_outcomes] == [107, 108, 109, 110, 111]


def test_metrics_outlive_the_worker(own_fleet):
    fleet = own_fleet(lease=1)
    worker = fleet.worker(concurrency=1)
    body = wait_for_signal("go").named("go") >> if_(ref("go.data") == "stop", break_(), "SELECT 1 / $go.data")
    run = fleet.durable.start(loop(body, min_interval=0), attempts=1)
    wait_until_running(run, "go")
    for number in (1, 0, 0):
        run.signal("go", number)
    until(lambda: counts(run) == (3, 1, 2, 2))
    worker.kill()
    run.signal("go", 0)
    worker.start()
    until(lambda: counts(run) == (4, 1, 3, 3))
    run.signal("go", "stop")
    assert (run.wait(PATIENCE), counts(run)) == ("completed", (5, 2, 3, 0))


def test_an_optional_reference_is_null_until_its_step_has_run(fleet):
    count = sql("SELECT coalesce($count.n?, 0) + 1 AS n").named("count")
    assert fleet.result(loop(count, ref("count.n") < 3, min_interval=0)) == [{"n": 3}]
    _, error = fleet.failure(loop(sql("SELECT $count.n").named("count"), max_failures=1), attempts=1)
    assert error.message.endswith("no earlier step has bound that $name")


def test_an_iteration_whose_call_cannot_be_filled_in_is_absorbed_in_the_middle_of_a_slice(fleet):
    body = if_(ref("loop.index") == 0, task("echo", {}), task("echo", {"id": 1})).named("x") >> task(
        "echo", ref("x.id")
    )
    run = fleet.durable.start(loop(body, ref("loop.index") < 1, min_interval=0))
    assert (run.result(PATIENCE), counts(run)) == (1, (2, 1, 1, 0))


def test_a_failed_iteration_serves_its_signal_and_keeps_what_it_binds(fleet, tag):
    charge = (task(mark, tag).named("charged") >> task(boom)) & task(add, 1, 2).named("sum")
    body = charge >> wait_for_signal("next").named("next") >> task(mark, tag, "skipped")
    run = fleet.durable.start(
        loop(body, ref("next.data"), min_interval=0) >> task(add, ref("sum"), 1), attempts=1
    )

    def has_failed_and_waits(times):
        return "signal" in [each.waits_for for each in run.waits()] and counts(run)[2] == times

    for count, goes_on in enumerate([True, False], 1):
        until(functools.partial(has_failed_and_waits, count))
        assert fleet.marks(tag) == [None] * count
        run.signal("next", goes_on)
    assert (run.result(PATIENCE), run.value("next")["data"]) == (4, False)


def test_it_serves_the_wait_of_a_branch_whose_failure_was_saved_before(fleet, tag):
    body = (task(boom).named("boom") >> wait_for_signal("go").named("go")) & wait_for_signal("other")
    run = fleet.durable.start(loop(body, ~ref("go.data")), attempts=1)
    until(lambda: statuses(run)["boom"] == "failed")
    run.signal("other")
    until(lambda: statuses(run)["go"] == "running")
    run.signal("go", True)
    assert (run.wait(PATIENCE), counts(run)) == ("completed", (1, 0, 1, 1))


def test_a_retry_resumes_its_failed_child(fleet, tag):
    steps = task(mark, tag, "charge") >> task("flaky", f"ship {tag}", 2)
    run = fleet.durable.start(loop(child(steps) >> break_(), min_interval=0), attempts=1)
    assert (run.wait(PATIENCE), counts(run), fleet.marks(tag)) == ("completed", (3, 1, 2, 0), ["charge"])


def test_a_retry_starts_another_child_for_another_input(fleet, tag):
    invoice = child(task(mark, tag, ref("input.customer")), {"customer": ref("next.customer")}).named("done")
    take = sql("SELECT (ARRAY['ada', 'ada', 'bo'])[$loop.index + 1] AS customer").named("next")
    body = take >> invoice >> task("flaky", f"mail {tag}", 2) >> break_(ref("done"))
    run = fleet.durable.start(loop(body, min_interval=0), attempts=1)
    assert (run.result(PATIENCE), fleet.marks(tag)) == ("bo", ["ada", "bo"])
