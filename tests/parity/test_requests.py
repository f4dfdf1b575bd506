"""What a task sees when it is sent by `.delay()`, as a node through the broker, and in a slot's loop."""

import contextlib
import secrets

import pytest

from pgdurable_celery import task
from tests.support.site import Fleet
from tests.support.waiting import PATIENCE, until

#: These differ between any two messages.
OWN = {"id", "correlation_id", "origin", "args", "argsrepr"}
#: The manual lists these.
OF_A_NODE = {
    "root_id",
    "parent_id",
    "kwargsrepr",
    "pgdurable",
    "headers",
    "ignore_result",
    "reply_to",
    "properties",
}
OF_A_CHORD = {"chord", "group", "group_index"}
OPTIONS = {
    "queue": "other",
    "priority": 3,
    "shadow": "alias",
    "soft_time_limit": 50,
    "headers": {"tenant": "north"},
}


@pytest.fixture(scope="module", params=[0.25, 0], ids=["ahead", "chords"])
def watched(new_database, redis, request):
    with contextlib.ExitStack() as held:
        fleet = Fleet(held.enter_context(new_database()), redis.url, held, run_ahead=request.param)
        fleet.worker("--queues=celery,other", app="tests.parity.watching_app", concurrency=1)
        yield fleet


def both_ways(fleet, name, how="returns", **options):
    """For each way: the task's id, what it returned, and what its hooks and handlers heard."""
    tags = secrets.token_hex(4), secrets.token_hex(4)
    sent = fleet.app.send_task(name, [tags[0], how], time_limit=60, **options)
    run = fleet.durable.start(task(name, tags[1], how).set(**options), attempts=1)
    results = sent.get(PATIENCE, propagate=False), run.wait(PATIENCE) == "completed" and run.result()
    endings = 1 + (how == "retries")
    until(lambda: all(sum("postrun" in each for each in fleet.marks(tag)) == endings for tag in tags))
    return zip((sent.id, str(run.attempts()[-1].task_id)), results, map(fleet.marks, tags), strict=True)


@pytest.mark.parametrize(("how", "options"), [("returns", {}), ("returns", OPTIONS), ("retries", OPTIONS)])
def test_its_request(watched, how, options):
    theirs, ours = (result["request"] for _, result, _ in both_ways(watched, "watch", how, **options))
    is_in_slot = watched.settings["run_ahead"] and how == "returns"
    differing = {name for name in theirs.keys() | ours.keys() if theirs.get(name, ...) != ours.get(name, ...)}
    assert differing - OWN - OF_A_NODE - (set() if is_in_slot else OF_A_CHORD) - {"eta"} == set()
    assert {name: each for name, each in ours["headers"].items() if name != "pgdurable"} == (
        theirs["headers"] or {}
    )


@pytest.mark.parametrize("how", ["returns", "fails", "retries"])
def test_its_hooks_and_signals_come_in_the_same_order_and_know_the_step(watched, how):
    theirs, ours = (heard for _, _, heard in both_ways(watched, "watch", how))
    assert ours == [f"{each}, in a step" for each in theirs]


@pytest.mark.parametrize(
    ("name", "how", "during", "after"),
    [
        ("tracked", "returns", "STARTED", "SUCCESS"),
        ("tracked", "fails", None, "FAILURE"),
        ("watch", "reports", "PROGRESS", "SUCCESS"),
        ("sent", "returns", "PENDING", "SUCCESS"),
    ],
)
def test_the_state_of_a_task_that_is_watched_in_the_backend(watched, name, how, during, after):
    for task_id, result, _ in both_ways(watched, name, how):
        assert result["state"] == during if during else not isinstance(result, dict)
        assert watched.app.backend.get_state(task_id) == after


def test_one_task_opts_out_of_run_ahead(watched, tag):
    assert watched.result(task("sent", tag))["request"]["chord"]["task"] == "pgdurable.coordinator"


def test_the_tasks_of_a_run_share_a_root_that_no_other_run_has(watched, tag):
    first, second = (
        {each["request"]["root_id"] for each in watched.result(task("watch", tag) & task("watch", tag))}
        for _ in range(2)
    )
    assert (len(first), len(first | second)) == (1, 2)
