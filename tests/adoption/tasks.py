"""An app that knows nothing of runs. The tests and their workers each make a copy."""

import os
import signal
import time
import types

import psycopg
from celery import Celery, Task, chord, group
from celery.exceptions import Ignore, Reject

from pgdurable_celery import current_step


def make(settings, url):  # noqa: C901
    app = Celery("adopting", set_as_current=False)
    app.conf.update(settings)

    def mark(tag, note=None):
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
            connection.execute("INSERT INTO marks (tag, note) VALUES (%s, %s)", [tag, note and str(note)])
            return connection.execute("SELECT count(*) FROM marks WHERE tag = %s", [tag]).fetchone()[0]

    def wait_at(gate):
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
            while not connection.execute("SELECT FROM marks WHERE tag = %s", [f"open {gate}"]).rowcount:
                time.sleep(0.02)

    def task(**options):
        return lambda function: app.task(name=function.__name__, shared=False, lazy=False, **options)(
            function
        )

    @task()
    def add(a, b):
        return a + b

    @task()
    def total(numbers):
        return sum(numbers)

    @task()
    def marked(*before, tag, note=None):
        mark(tag, note)
        return before[0] if before else note

    @task()
    def gated(*before, tag):
        mark(tag, "began")
        wait_at(tag)
        return before[0] if before else 1

    @task()
    def fails(*before, tag, times=100):
        if mark(tag, "tried") <= times:
            raise ValueError("no luck", 7)
        return before[0] if before else 1

    @task(bind=True, max_retries=5)
    def retries(self, tag, times, countdown=0.05):
        mark(tag, f"try {self.request.retries}")
        if self.request.retries < times:
            raise self.retry(countdown=countdown, exc=KeyError("again"))
        return self.request.retries

    @task(bind=True)
    def gated_retry(self, tag, countdown=0):
        gated(tag=tag)
        raise self.retry(countdown=countdown)

    def die_once(*_, tag):
        if mark(tag, "began") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1

    app.task(name="dies", shared=False, lazy=False)(die_once)
    app.task(name="dies_late", acks_late=True, shared=False, lazy=False)(die_once)

    class DiesAfter(Task):
        def on_success(self, *_):
            os.kill(os.getpid(), signal.SIGKILL)

    @task(base=DiesAfter)
    def dies_after(tag):
        return mark(tag, "began")

    @task()
    def recurses(is_inner=False):
        return is_inner or (recurses(True) and add.delay(1, 2).get(30, disable_sync_subtasks=False))

    @task(acks_late=True)
    def always_dies():
        os.kill(os.getpid(), signal.SIGKILL)

    @task(time_limit=0.5)
    def too_slow():
        time.sleep(60)

    @task(acks_late=True, bind=True)
    def rejects(self, tag, requeue):
        mark(tag, "tried")
        if not self.request.delivery_info["redelivered"]:
            raise Reject("not now", requeue=requeue)
        return "done"

    @task()
    def ignores(*_):
        raise Ignore

    @task(bind=True)
    def about(self, *_):
        request, step = self.request, current_step()
        return {
            "id": request.id,
            "run": step and step.run_id,
            "queue": request.delivery_info["routing_key"],
            "headers": request.headers,
        }

    @task(durable=False)
    def left_out(*before):
        return [*before, current_step() and "in a run"]

    @task(serializer="pickle")
    def pickled(given):
        return repr(given)

    @task(ignore_result=True)
    def makes(number):
        return range(number)

    @task()
    def calls(a, b):
        return add.delay(a, b).id

    @task(bind=True)
    def fans_out(self, count):
        return self.replace(chord((add.s(number, number) for number in range(count)), total.s()))

    @task(bind=True)
    def swaps(self, name):
        return self.replace(group(app.signature(name)))

    @task()
    def on_error(request, error, traceback, *, tag):
        mark(tag, type(error).__name__)

    class Stamping(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            mark(kwargs["tag"], f"sent {self.name}")
            return super().apply_async(args, kwargs, **options | {"queue": "other"})

    @task(base=Stamping, bind=True)
    def own_base(self, *_, tag):
        return self.request.delivery_info["routing_key"]

    return types.SimpleNamespace(
        **{name: each for name, each in app.tasks.items() if "." not in name}, app=app
    )
