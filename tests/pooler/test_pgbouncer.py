"""Workers behind PgBouncer in transaction mode."""

import contextlib

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgdurable_celery import map_, race, ref, task, wait_for_signal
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


@pytest.mark.parametrize("in_a_race", [False, True])
def test_slots_can_share_one_server_connection(own_postgres, own_fleet, in_a_race):
    """So none waits for a second connection while it holds one, which would stop a fleet whose pool is full."""
    with alternatives.pgbouncer(own_postgres.url, size=1) as port:
        fleet = own_fleet(make_conninfo(own_postgres.url, host="127.0.0.1", port=port))
        fleet.worker(concurrency=4)
        items = map_(range(40), task("echo", 0) >> task("echo", ref("item")))
        assert fleet.result(race(items, wait_for_signal("never")) if in_a_race else items) == list(range(40))
