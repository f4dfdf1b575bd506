"""A Celery app for those with none of their own: `celery -A pgdurable_celery.app worker`.

It is set up by `PGDURABLE_*` variables, and by the module that `CELERY_CONFIG_MODULE` names.
"""

from pgdurable_celery import Durable

durable = Durable()
app = durable.app
app.set_current()
