import os

from celery import Celery
from django.db import connection

from pgdurable_celery import Durable

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")

app = Celery("shop", include=["shop.checkout"])
# Starts and signals go through Django's connection, and so join its transactions.
durable = Durable(app, connection=connection)
