"""The engine's own connections."""

import pytest

from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.store.connections import BEGIN, COMMIT, Database


def test_a_connection_that_the_server_ends_gives_its_reason_and_is_replaced(empty_site):
    database = Database(empty_site.url)
    with pytest.raises(DatabaseUnavailable, match="administrator command"), database.session() as session:
        session.pipeline(BEGIN, "SELECT pg_terminate_backend(pg_backend_pid())", [], COMMIT)
    with database.session() as session:
        assert session.first_value("SELECT 1") == b"1"
