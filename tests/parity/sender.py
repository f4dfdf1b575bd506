"""Sends calls as an app would, and prints all that their result objects and their tasks show of them.

It is run once for a plain app and once for an adopted one, as a program, since one result backend needs Django.
"""

import json
import os
import re
import secrets
import sys
import types
import warnings
from datetime import UTC, datetime

import redis
from celery import chain, chord, group, signature
from celery.result import GroupResult, result_from_tuple

from tests.parity import canvas_app
from tests.parity.random_canvases import builder
from tests.parity.test_canvases import CANVASES
from tests.support.waiting import PATIENCE, until
from tests.support.worker_app import app, durable

warnings.simplefilter("ignore")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
store = redis.Redis.from_url(os.environ["TEST_REDIS"])
PREFIX = app.conf.broker_transport_options["global_keyprefix"]
NO_CHAIN = "request.chain = None"

CALLS = CANVASES | {
    "one task": lambda s: s("same", "a", 1),
    "one that fails": lambda s: s("decline", "a"),
    "its own id": lambda s: s("same", "a").set(task_id=f"mine {s.log}"),
    "an ignored result": lambda s: s("same", "a").set(ignore_result=True) | s("same", "b"),
    "an ignored failure": lambda s: s("decline", "a").set(ignore_result=True),
    "options": lambda s: s("same", "a").set(queue="other", priority=3, time_limit=60, shadow="other name"),
    "an expired task": lambda s: (
        s("same", "a").set(expires=datetime(2020, 1, 1, tzinfo=UTC)) | s("same", "b")
    ),
    "an expired member": lambda s: chord(
        [s("same", "a").set(expires=datetime(2020, 1, 1, tzinfo=UTC)), s("same", "b")], s("same", "c")
    ),
    "a stopped chain": lambda s: s("stop", "a", code=NO_CHAIN) | s("same", "b"),
    "a shortened chain": lambda s: (
        s("stop", "a", code="request.chain.pop()") | s("same", "b") | s("same", "c")
    ),
    "a stopped chain in a header": lambda s: chord(
        [s("stop", "a", code=NO_CHAIN) | s("same", "b")], s("same", "c")
    ),
    "a generator as a header": lambda s: chord(
        (s("same", f"a{number}") for number in range(3)), s("same", "b")
    ),
    "an empty header": lambda s: chord([], s("same", "b"), app=app),
    "a group as a body": lambda s: chord(
        [s("same", "a"), s("same", "b")], group(s("same", "c"), s("same", "d"))
    ),
    "a group as a failed body": lambda s: chord([s("decline", "a")], group(s("same", "c"), s("same", "d"))),
    "a replacement in a chain": lambda s: chain(
        s("swap", "a", canvas=group(s("same", "r1"), s("same", "r2"))), s("same", "b")
    ),
    "a retry in a chord": lambda s: chord([s("once_more", "a"), s("same", "b")], s("same", "c")),
    "states of its own": lambda s: s("reports", "a"),
}


class Side:
    fleet = types.SimpleNamespace(app=app)

    def __init__(self):
        self.log = f"{PREFIX}{secrets.token_hex(4)}"

    def __call__(self, task, name, *args, immutable=False, **kwargs):
        return signature(task, args, kwargs | {"log": self.log, "name": name}, immutable=immutable, app=app)

    def calls(self):
        return sorted((json.loads(each) for each in store.lrange(self.log, 0, -1)), key=repr)


def wait_for_runs():
    def live():
        return durable.list(status=["pending", "running"], limit=1)

    try:
        until(lambda: not live(), every=0.005)
    except AssertionError as error:
        for run in live():
            error.add_note(f"{run.explain()}\n{run.waits()}\n{run.attempts()}")
        raise


def settle(side):
    """With one slot that takes one message at a time, a ping that comes back has seen all before it out."""

    def is_quiet():
        before = side.calls()
        wait_for_runs()
        for queue in ("other", "celery"):
            canvas_app.ping.apply_async(queue=queue, priority=9).get(PATIENCE, interval=0.002)
        keys = store.keys(f"{PREFIX}celery[\x06]*") + store.keys(f"{PREFIX}other*")
        return not keys and not store.llen(f"{PREFIX}celery") and before == side.calls()

    until(lambda: is_quiet() and is_quiet())


def described(result):
    if result is None:
        return None
    shared = {"kind": type(result).__name__, "id": result.id, "parent": described(result.parent)}
    if isinstance(result, GroupResult):
        result.save()
        restored = [each.id for each in GroupResult.restore(result.id, app=app).results]
        return shared | {"members": list(map(described, result.results)), "restored": restored}
    again = result_from_tuple(result.as_tuple(), app)
    children = [type(each).__name__ for each in again.children or ()]
    return shared | {
        "state": again.state,
        "result": repr(again.result),
        "has_traceback": bool(again.traceback),
        "children": children,
    }


def outcome(build):
    try:
        result = build(side := Side()).apply_async()
    except (TypeError, AttributeError, IndexError) as error:
        return {"Celery cannot send it": type(error).__name__}
    settle(side)
    numbers = {}
    text = json.dumps({"result": described(result), "calls": side.calls()}).replace(side.log, "log")
    return json.loads(UUID.sub(lambda found: f"id {numbers.setdefault(found[0], len(numbers))}", text))


if __name__ == "__main__":
    builds = {name: CALLS.get(name) or builder(int(name)) for name in json.loads(sys.argv[1]) or CALLS}
    outcomes = {name: outcome(build) for name, build in builds.items()}
    print(json.dumps({"outcomes": outcomes, "runs": len(durable.list(limit=1000))}), flush=True)  # noqa: T201
    os._exit(0)  # Celery's results would each unsubscribe.
