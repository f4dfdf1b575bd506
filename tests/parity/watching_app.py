"""Tasks that note all that they and their hooks can see."""

from celery import Task, signals
from celery.result import AsyncResult

from pgdurable_celery import current_step
from tests.support.tasks import write_mark
from tests.support.worker_app import app

SIGNALS = ("task_prerun", "task_success", "task_failure", "task_retry", "task_postrun")  # fmt: skip


def note(request, what):
    write_mark(request.args[0], f"{what}, in a step" if current_step() else what)


class Hooked(Task):
    def before_start(self, *_):
        note(self.request, "before_start")

    def on_success(self, *_):
        note(self.request, "on_success")

    def on_failure(self, *_):
        note(self.request, "on_failure")

    def on_retry(self, *_):
        note(self.request, "on_retry")

    def after_return(self, *_):
        note(self.request, "after_return")


def watch(self, tag, how="returns"):
    if how == "reports":
        self.update_state(state="PROGRESS")
    if how == "fails":
        raise ValueError("no")
    if how == "retries" and not self.request.retries:
        raise self.retry(countdown=0)
    request = {name: self.request.get(name) for name in {*vars(self.request), *vars(type(self.request))}}
    plain = {name: each for name, each in request.items() if name[0] != "_" and not callable(each)}
    return {"request": plain, "state": AsyncResult(self.request.id).state}


for name, options in {"watch": {}, "tracked": {"track_started": True}, "sent": {"run_ahead": False}}.items():
    app.task(name=name, base=Hooked, bind=True, time_limit=60, **options)(watch)


def heard(signal, sender, **_):
    if isinstance(sender, Hooked):
        note(sender.request, signal.name)


for name in SIGNALS:
    getattr(signals, name).connect(heard)
