"""Workers behind PgBouncer in transaction mode."""

import contextlib

import psycopg
from psycopg.conninfo import make_conninfo

from tests.support import alternatives


def test_a_poolers_other_clients_get_no_notifications(own_postgres, own_fleet):
    with alternatives.pgbouncer(own_postgres.url) as port:
        fleet = own_fleet(make_conninfo(own_postgres.url, host="127.0.0.1", port=port))
        fleet.worker(concurrency=1)
        assert fleet.result("SELECT 1 AS n") == [{"n": 1}]
        with contextlib.ExitStack() as held:  # Between them, these get every session of the pool.
            others = [held.enter_context(psycopg.connect(fleet.url)) for _ in range(10)]
            assert [other.execute("SELECT pg_listening_channels()").fetchall() for other in others] == [
                []
            ] * 10
