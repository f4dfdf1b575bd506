import os

from celery import Celery
from django.db import connection

from pgdurable_celery import Durable

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "library.settings")

app = Celery("library")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()

# Apart from its migration, this is all that the app has of pgdurable. PGDURABLE_ADOPT="*" turns it on.
durable = Durable(app, connection=connection)
