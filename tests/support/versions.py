import celery
import pytest

CELERY = tuple(celery.VERSION[:2])


def needs_celery(*version, because):
    return pytest.mark.skipif(version > CELERY, reason=because)
