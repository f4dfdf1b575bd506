import contextlib

import pytest

from tests.starts import billing
from tests.support.site import Fleet
from tests.support.waiting import until


@pytest.fixture(scope="module")
def fleet(new_database, redis):
    with contextlib.ExitStack() as held:
        fleet = Fleet(held.enter_context(new_database()), redis.url, held)
        fleet.worker(setup=billing.SETUP, concurrency=2)
        billing.declare(fleet.durable)
        until(lambda: fleet.rows("TABLE df._workflows"))
        yield fleet
