from django.db import models


class Document(models.Model):
    text = models.TextField()
    words = models.IntegerField(null=True)
    state = models.TextField(default="new")


class Job(models.Model):
    """A row for each task, for the app's own status page."""

    task_id = models.TextField(primary_key=True)
    name = models.TextField()
    state = models.TextField(default="PENDING")
