import pytest

from pgdurable_celery import Limit
from tests.support.waiting import until


@pytest.fixture
def one(tag):
    return Limit(tag, concurrency=1)


@pytest.fixture
def fleet(fleet):
    """Whatever a test has done, no place is left in use."""
    yield fleet
    fleet.end_all_runs()
    until(lambda: not any(each.in_use or each.waiting for each in fleet.durable.limits()))


def waits_for_limit(run):
    return until(lambda: next((each for each in run.waits() if each.waits_for == "limit"), None))
