"""A document library's tasks, written for plain Celery."""

import time
from dataclasses import dataclass

from celery import chord, shared_task, signals
from celery_progress.backend import ProgressRecorder

from library.models import Document, Job


@signals.before_task_publish.connect
def record_job(sender, headers, **_):
    if sender.startswith("library."):
        Job.objects.get_or_create(task_id=headers["id"], name=sender)


@signals.task_postrun.connect
def end_job(task_id, state, **_):
    Job.objects.filter(task_id=task_id).update(state=state)


@dataclass
class Upload:
    text: str


@shared_task(serializer="pickle")
def consume(upload):
    return Document.objects.create(text=upload.text).id


@shared_task(autoretry_for=[ConnectionError], retry_backoff=True, acks_late=True)
def count_words(document_id):
    document = Document.objects.get(id=document_id)
    if not document.text:
        raise ValueError(f"document {document_id} is empty")
    document.words = len(document.text.split())
    document.save()
    return document.words


@shared_task
def add_up(counts):
    return sum(counts)


@shared_task
def mark_failed(request, error, traceback):
    Document.objects.filter(id=request.args[0]).update(state=f"failed: {error}")


@shared_task(bind=True)
def count_library(self):
    ids = Document.objects.exclude(text="").values_list("id", flat=True)
    return self.replace(chord([count_words.s(each) for each in ids], add_up.s()))


@shared_task(bind=True)
def export(self, document_id):
    """It waits halfway, until the document has been approved."""
    ProgressRecorder(self).set_progress(1, 2, "waiting for approval")
    while not Document.objects.filter(id=document_id, state="approved").exists():
        time.sleep(0.05)
    return "exported"


@shared_task
def archive(document_id):
    Document.objects.filter(id=document_id).update(state="archived")
