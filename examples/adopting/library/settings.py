import os

from psycopg.conninfo import conninfo_to_dict

SECRET_KEY = "only for this example"
INSTALLED_APPS = ["django_celery_beat", "django_celery_results", "celery_progress", "library"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

options = conninfo_to_dict(os.environ["PGDURABLE_DATABASE_URL"])
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
}

CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True
CELERY_TASK_TRACK_STARTED = True
CELERY_ACCEPT_CONTENT = ["json", "pickle"]
CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
CELERY_BEAT_MAX_LOOP_INTERVAL = 1
