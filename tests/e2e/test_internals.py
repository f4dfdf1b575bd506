"""Each of Celery's internals that the package relies on, by itself."""

import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from celery import Celery, states

import pgdurable_celery
from pgdurable_celery import DurableError, internals
from tests.support import tasks
from tests.support.versions import CELERY
from tests.support.waiting import PATIENCE, until

# A remote control command runs in the main process, and a task in a child.
PROBES = """
import os
from celery.worker.control import inspect_command
from pgdurable_celery import internals
from tests.support.tasks import write_mark

@inspect_command()
def main(state, code):
    return {"value": eval(code, globals(), {"consumer": state.consumer})}

@app.task(name="child")
def in_child(code="write_mark('delivered')"):
    return eval(code)

app.tasks["echo"].rate_limit = "1/h"
"""


@pytest.fixture
def probed(own_fleet):
    fleet = own_fleet()
    fleet.worker("--max-tasks-per-child=3", setup=PROBES, concurrency=1)

    def main(code):
        (reply,) = fleet.app.control.broadcast("main", {"code": code}, reply=True, limit=1, timeout=PATIENCE)
        return reply["w0@test"]["value"]

    fleet.main, fleet.child = main, lambda code: fleet.app.send_task("child", [code]).get(PATIENCE)
    return fleet


def test_no_other_module_reaches_them():
    private = re.compile(
        r"from celery\.(app\.trace|worker)|billiard\.\w+ import|__trace__|__header__|(task|app|pool)\._(?!pgd)"
    )
    sources = Path(pgdurable_celery.__file__).parent.rglob("*.py")
    assert [
        file.name for file in sources if private.search(file.read_text().replace("pgdurable_celery", ""))
    ] == ["internals.py"]


def test_what_a_task_says_of_itself():
    assert [internals.has_custom_call(task) for task in (tasks.custom, tasks.add)] == [True, False]
    assert [internals.retries_by_itself(task) for task in (tasks.auto_retrying, tasks.add)] == [True, False]
    assert internals.options_of(tasks.hard_limited)["time_limit"] == 0.5
    with pytest.raises(TypeError, match="missing 1 required"):
        internals.signature_of(tasks.add)(1)
    assert [internals.takes_models(task) for task in (tasks.typed, tasks.add)] == [CELERY >= (5, 5), False]
    order = tasks.Order(id=1, at="2030-01-02T00:00:00Z")
    sent = order.model_dump(mode="json") if CELERY >= (5, 7) else order
    assert list(internals.dump_models(tasks.typed, [order], {})[0]) == [sent]


def test_the_tracer():
    app = Celery(set_as_current=False)

    @app.task(name="divide", shared=False)
    def task(by):
        return 6 // by

    internals.rebuild_tracers(app, "here")
    (result, info, *_), (_, failure, *_) = (
        internals.run_traced(task, {"id": "1", "args": [by], "kwargs": {}}) for by in (2, 0)
    )
    assert (result, info, failure.state) == (3, None, states.FAILURE)


@pytest.mark.redis_backend
def test_a_chord_of_one_header(probed):
    options = internals.open_chord(probed.app, probed.app.signature("mark", ["body"], immutable=True))
    probed.app.send_task("add", [1, 2], task_id="header", **options)
    until(lambda: probed.marks("body"))


def test_a_broadcast_and_a_delivery(probed):
    assert internals.broadcast(probed.app, "ping", None, 2) == [{"w0@test": {"ok": "pong"}}]
    probed.main("internals.deliver(consumer, 'child')")
    until(lambda: probed.marks("delivered"))


def test_the_requests_that_a_worker_holds(probed):
    probed.app.send_task("gated", ["slot"], task_id="running")
    probed.app.send_task("mark", ["x"], task_id="reserved")
    probed.app.send_task("mark", ["x"], task_id="timed", countdown=600)
    for name in ("first", "limited"):
        probed.app.send_task("echo", task_id=name)
    held = "sorted(each.id for each in internals.held_requests(consumer))"
    until(lambda: probed.main(held) == ["first", "limited", "reserved", "running", "timed"])
    assert set(probed.main("[each.id for each in internals.reserved_requests()]")) - {"first"} == {
        "reserved",
        "running",
    }


@pytest.mark.redis_backend
def test_a_child_and_its_limits(probed):
    facts = "os.getpid(), internals.child_index(), internals.is_being_terminated(), internals.the_current_app() is app"
    pid, *rest = probed.child(facts)
    assert ([pid], rest) == (probed.main("internals.pool_pids(consumer.pool)"), [0, False, True])
    limits = "next(iter(app.steps['worker'])).runtime.child_limits"
    assert probed.child(f"{limits}.allow_another(), {limits}.count_another(), {limits}.allow_another()") == [
        True,
        None,
        False,
    ]
    assert probed.child("os.getpid()") != pid


def test_a_request_for_a_task_that_the_pool_was_not_given(probed):
    task = {"id": "late", "task": "add", "args": [1, 2], "kwargs": {}, "delivery_info": {"priority": 3}}
    probed.main(f"internals.known_requests().update(late=internals.request_of(app, {task}, 'w0', None))")
    _, info = probed.app.control.inspect(limit=1, timeout=PATIENCE).query_task("late")["w0@test"]["late"]
    assert (info["args"], info["delivery_info"]["priority"]) == ([1, 2], 3)
    probed.main("internals.on_hard_limit(lambda request, seconds: write_mark(f'{request.id} {seconds}'))")
    probed.main("internals.known_requests()['late'].on_timeout(False, 3)")
    assert probed.marks("late 3")


def test_a_worker_names_what_its_celery_lacks(own_fleet):
    with pytest.raises(
        DurableError, match=r"supports Celery 5.4 to 5.7, and needs celery.worker.state.reserved_requests"
    ):
        own_fleet().worker(setup="from celery.worker import state; del state.reserved_requests")


def test_another_current_app_and_a_watched_backend():
    class Watched(internals.WatchedBackend):
        fail_from_current_stack = Mock()
        errbacks_called = Mock()

    app, before, error = Celery(set_as_current=False), internals.the_current_app(), ValueError()
    with internals.as_current_app(app):
        assert internals.the_current_app() is app
        Watched(app).chord_error_from_stack(app.signature("body", link_error=["errback"]), error)
    request, given = Watched.errbacks_called.call_args.args
    assert (internals.the_current_app(), request.errbacks, given) == (before, ["errback"], error)
