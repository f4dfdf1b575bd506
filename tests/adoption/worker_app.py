import json
import os

from pgdurable_celery import Durable
from tests.adoption import tasks
from tests.support import hearing  # noqa: F401

app = tasks.make(json.loads(os.environ["TEST_CELERY"]), os.environ["PGDURABLE_DATABASE_URL"]).app
app.set_current()
app.set_default()
durable = Durable(app)
exec(os.environ.get("TEST_SETUP", ""))
