"""Tasks written for plain Celery, as nodes."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from celery import chain

from pgdurable_celery import ref, task
from tests.support import tasks
from tests.support.site import error_of
from tests.support.versions import needs_celery
from tests.support.waiting import PATIENCE, until


def test_a_task_that_retries_itself_is_not_retried_on_top(fleet, tag):
    assert fleet.result(task(tasks.self_retrying, tag, 2)) == 2
    assert fleet.marks(tag) == ["0/0", "1/1", "2/2"]
    _, error = fleet.failure(task(tasks.self_retrying, f"never {tag}", 9))
    assert (error.type, len(fleet.marks(f"never {tag}"))) == ("KeyError", 3)
    _, error = fleet.failure(task(tasks.auto_retrying, f"auto {tag}"))
    assert (error.type, len(fleet.marks(f"auto {tag}"))) == ("KeyError", 2)


def test_a_policy_on_the_node_multiplies_a_tasks_own_retries(fleet, tag):
    fleet.failure(task(tasks.auto_retrying, tag).retry(2))
    assert len(fleet.marks(tag)) == 4


def test_a_task_can_replace_itself(fleet):
    replacement = chain(tasks.add.s(1, 2), tasks.add.s(10))
    assert fleet.result(task(tasks.replacing, dict(replacement)) >> tasks.add.s(100)) == 113
    _, error = fleet.failure(task(tasks.replacing, dict(tasks.boom.s())), attempts=1)
    assert (error.type, error.message) == ("ValueError", "boom")


@pytest.mark.parametrize(
    ("limited", "kind"),
    [(tasks.soft_limited, "SoftTimeLimitExceeded"), (tasks.hard_limited, "TimeLimitExceeded")],
)
def test_time_limits_fail_the_attempt(fleet, limited, kind):
    recoveries = fleet.health().lost_claims
    _, error = fleet.failure(task(limited), attempts=1)
    assert (error.type, error.attempts, fleet.health().lost_claims) == (kind, 1, recoveries)


def test_a_task_that_is_terminated_by_a_revoke_is_not_recovered(fleet, tag):
    recoveries, run = fleet.health().lost_claims, fleet.durable.start(task(tasks.gated, tag).set(expires=600))
    until(lambda: fleet.marks(tag))
    fleet.app.control.revoke(str(run.waits()[0].task_id), terminate=True)
    assert (error_of(run).type, fleet.health().lost_claims) == ("TaskRevokedError", recoveries)


def test_a_task_that_calls_exit_counts_as_a_death(own_fleet, tag):
    fleet = own_fleet(max_deaths=2)
    fleet.worker(concurrency=1)
    _, error = fleet.failure(task(tasks.exiting, tag))
    assert (error.type, len(fleet.marks(tag))) == ("WorkerLost", 2)


def test_a_rate_limited_task_goes_through_the_broker(fleet):
    assert fleet.result(task(tasks.rate_limited)) is True


def test_a_base_class_keeps_its_call_and_its_hooks(fleet, tag):
    assert fleet.result(task(tasks.custom, tag)) == {"wrapped": True}
    until(lambda: fleet.marks(tag) == ["on_success"])
    _, error = fleet.failure(task(tasks.custom, "refuse"), attempts=2)
    assert (error.type, error.attempts) == ("PermissionError", 2)


@needs_celery(5, 5, because="pydantic=True is new there")
def test_pydantic_arguments_and_results(fleet):
    order = tasks.Order(id=1, at=datetime(2030, 1, 2, tzinfo=UTC))
    assert fleet.result(task(tasks.typed, order) >> tasks.typed.s()) == {"id": 3, "at": order.at}


PUBLISH_HANDLER = """
from celery import signals
from tests.support.tasks import write_mark

@signals.before_task_publish.connect(sender="signalled")
def published(body, **_):
    write_mark(body[0][0], "publish")
"""


def test_celerys_signals_fire(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=PUBLISH_HANDLER)
    fleet.result(task(tasks.signalled, tag))
    until(lambda: fleet.marks(tag) == ["publish", "task_prerun", "task_postrun"])


def test_values_pass_between_steps_intact(fleet):
    given = [
        datetime(2030, 1, 2, 3, 4, 5, 6, UTC),
        Decimal("1.10"),
        uuid.uuid4(),
        b"\0\xff",
        {"n": [2**70, 0.1]},
    ]
    assert fleet.result(task(tasks.echo, ref("input")) >> tasks.echo.s(), given) == given


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("object", "object is not"),
        ("nul", "NUL"),
        ("nan", "nan"),
        ("surrogate", "surrogate"),
        ("huge", "max_result"),
    ],
)
def test_a_result_that_cannot_be_stored_fails_the_node_once(fleet, kind, reason):
    _, error = fleet.failure(task(tasks.unstorable, kind))
    assert (error.type, error.attempts) == ("BadValue", 1)
    assert reason in error.message


def test_an_error_that_cannot_be_stored_is_kept_as_far_as_it_can(fleet):
    assert fleet.failure(task(tasks.nul_in_error), attempts=1)[1].message == "a\ufffdb\ufffd"


def test_ignore_and_wrong_arguments_fail_clearly(fleet):
    assert "raised Ignore" in fleet.failure(task(tasks.ignoring))[1].message
    assert fleet.failure(task("add", 1), attempts=1)[1].type == "TypeError"


def test_a_task_knows_its_step(fleet, tag):
    run = fleet.durable.start(task(tasks.flaky, tag, 1) >> task(tasks.inspect))
    step = run.result(PATIENCE)["step"]
    first, second = fleet.marks(tag)
    assert (step["run_id"], step["node_id"], step["attempt"]) == (run.id, "00000003", 1)
    assert first == second != step["idempotency_key"]


def test_a_task_that_no_worker_knows_fails_after_a_bounded_wait(fleet):
    _, error = fleet.failure(task("no.such.task"))
    assert error.type == "NotRegistered"
    assert "no.such.task" in error.message


def test_a_revoked_task_fails_its_node(own_fleet, tag):
    fleet = own_fleet(run_ahead=0)
    fleet.worker("--queues=celery,other", concurrency=1)
    run = fleet.durable.start(task(tasks.mark, tag).set(queue="other", countdown=3600))
    (work,) = until(lambda: [str(wait.task_id) for wait in run.waits() if wait.task_id])
    assert fleet.app.control.revoke(work, reply=True, limit=1, timeout=PATIENCE)
    fleet.hurry()
    assert (error_of(run).type, fleet.marks(tag)) == ("TaskRevokedError", [])


def test_a_worker_without_this_package_and_a_rolling_deploy(own_fleet):
    fleet = own_fleet(opaque_deadline=600)
    fleet.worker(concurrency=1)
    fleet.worker("--queues=foreign", app="tests.support.foreign_app", concurrency=1)
    assert fleet.result(task("foreign.double", 4)) == {"doubled": 8, "has_package": False}
    _, error = fleet.failure(task("foreign.boom"), attempts=2)
    assert (error.type, error.attempts) == ("TaskFailed", 2)

    run = fleet.durable.start(task("new"))
    until(lambda: [wait.waits_for for wait in run.waits()] == ["deploy"])
    fleet.worker(setup="@app.task(name='new')\ndef new(): return 'deployed'", concurrency=1)
    assert run.result(PATIENCE) == "deployed"


def test_a_task_that_never_reports_is_found_lost_by_its_deadline(own_fleet):
    fleet = own_fleet(opaque_deadline=0.5)
    fleet.worker(concurrency=1)
    _, error = fleet.failure(task("foreign.double", 1), attempts=2)
    assert (error.type, error.attempts) == ("TaskLost", 2)
