"""Importing this has a worker write down Celery's signals and the engine's complaints, for `Fleet.heard`.

They go to a file, so a test can wait for them while the database or the broker is down.
"""

import json
import logging
import os
from pathlib import Path

from celery import signals

FILE = Path(os.environ["TEST_FOLDER"], "heard")


def note(event, **facts):
    with FILE.open("a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


def about(task_id, name):
    return {"task": name, "id": task_id, "run": task_id[:8]}  # A node's task id begins with its run's id.


@signals.task_received.connect
def received(request, **_):
    note("received", **about(request.id, request.name))


@signals.task_prerun.connect
def began(task_id, task, **_):
    note("began", **about(task_id, task.name), worker=task.request.hostname)


@signals.task_postrun.connect
def ended(task_id, task, state, **_):
    note("ended", **about(task_id, task.name), worker=task.request.hostname, state=state)


@signals.task_failure.connect
def failed(task_id, sender, exception, **_):
    note("failed", **about(task_id, sender.name), error=type(exception).__name__)


@signals.worker_shutting_down.connect
def shutting_down(**_):
    note("shutting down")


@signals.worker_process_shutdown.connect
def exiting(exitcode, **_):
    note("exiting", code=exitcode)


class _Complaints(logging.Handler):
    def emit(self, record):
        for each in record.args or ():
            if isinstance(each, Exception):
                note("complaint", error=type(each).__name__)


logging.getLogger("pgdurable_celery").addHandler(_Complaints(logging.WARNING))
