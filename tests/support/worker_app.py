"""The app that the tests' workers run. `TEST_SETUP` is Python that a test adds to it."""

import json
import os

from pgdurable_celery import Durable
from tests.support import hearing  # noqa: F401
from tests.support.tasks import app

app.conf.update(json.loads(os.environ["TEST_CELERY"]))
if app.conf.result_backend == "django-db":
    from tests.support import django_results

    django_results.set_up(os.environ["TEST_FOLDER"])
app.set_current()
app.set_default()
durable = Durable(app)
exec(os.environ.get("TEST_SETUP", ""))
