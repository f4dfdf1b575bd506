"""The app's own tests. They need its worker and beat running, and pass with adoption off and on."""

import time

import django
import library
import pytest

django.setup()

from celery.result import AsyncResult
from celery_progress.backend import Progress
from django.db import transaction
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from django_celery_results.models import TaskResult
from library import tasks
from library.models import Document, Job

WAIT = {"timeout": 45, "interval": 0.05}


def until(condition):
    give_up_at = time.monotonic() + WAIT["timeout"]
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(WAIT["interval"])


def state_of(document):
    document.refresh_from_db()
    return document.state


@pytest.fixture
def document():
    Document.objects.all().delete()
    return Document.objects.create(text="three small words")


def test_an_upload_is_consumed_and_counted():
    result = (tasks.consume.s(tasks.Upload("two words")) | tasks.count_words.s()).delay()
    assert result.get(**WAIT) == Document.objects.get(id=result.parent.get(**WAIT)).words == 2
    until(lambda: Job.objects.filter(task_id__in=[result.id, result.parent.id], state="SUCCESS").count() == 2)
    assert TaskResult.objects.get(task_id=result.id).task_name == "library.tasks.count_words"


def test_a_task_is_sent_when_its_document_commits():
    with transaction.atomic():
        document = Document.objects.create(text="one")
        tasks.archive.delay_on_commit(document.id)
    until(lambda: state_of(document) == "archived")


def test_an_empty_document_is_marked():
    document = Document.objects.create(text="")
    with pytest.raises(ValueError, match="is empty"):
        tasks.count_words.apply_async([document.id], link_error=tasks.mark_failed.s()).get(**WAIT)
    until(lambda: state_of(document) == f"failed: document {document.id} is empty")


def test_the_whole_library_is_counted(document):
    Document.objects.create(text="two more")
    assert library.celery_app.send_task("library.tasks.count_library").get(**WAIT) == 5


def test_an_export_shows_its_progress(document):
    task_id = tasks.export.apply_async([document.id], task_id=f"export-{document.id}").id
    until(lambda: Progress(AsyncResult(task_id)).get_info()["progress"]["percent"] == 50)
    Document.objects.update(state="approved")
    until(lambda: Progress(AsyncResult(task_id)).get_info().get("result") == "exported")


def test_an_archiving_can_be_called_off(document):
    # Before 5.6, Celery may report a revoke only at the task's time.
    result = tasks.archive.apply_async([document.id], countdown=15)
    result.revoke()
    until(lambda: result.state == "REVOKED")


def test_a_periodic_task(document):
    every_second = IntervalSchedule.objects.create(every=1, period="seconds")
    periodic = PeriodicTask.objects.create(
        name="tidy", task="library.tasks.archive", args=f"[{document.id}]", interval=every_second
    )
    until(lambda: state_of(document) == "archived")
    until(lambda: TaskResult.objects.filter(periodic_task_name="tidy", status="SUCCESS").exists())
    periodic.delete()
