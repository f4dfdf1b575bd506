"""As much of Django as django-celery-results needs."""

import django
from django.conf import settings
from django.core.management import call_command


def set_up(folder):
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": f"{folder}/results",
        # A transaction that reads and then writes would otherwise fail at once if another process is writing.
        "OPTIONS": {"timeout": 30, "transaction_mode": "IMMEDIATE"},
    }
    settings.configure(
        INSTALLED_APPS=["django_celery_results"], DATABASES={"default": database}, SECRET_KEY="tests"
    )
    django.setup()
    call_command("migrate", verbosity=0)
    django.db.connections.close_all()  # Before the pool forks.
