"""The pytest plugin."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from pgdurable_celery import Durable
from pgdurable_celery.testing import Harness


@pytest.fixture
def workflows_connection() -> object:
    """Override this to have `workflows` use the connection or Session that your tests do."""
    return None


@pytest.fixture
def workflows(
    request: pytest.FixtureRequest, durable: Durable, workflows_connection: object
) -> Iterator[Harness]:
    """Runs workflows in this process. It needs a fixture of yours, `durable`, that returns your Durable."""
    for transaction in {"db", "transactional_db"}.intersection(request.fixturenames):
        request.getfixturevalue(transaction)  # pytest-django's must be open first.
    with Harness.around(durable, workflows_connection) as harness:
        yield harness
