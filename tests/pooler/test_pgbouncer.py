"""Workers behind PgBouncer in transaction mode."""

import contextlib

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgdurable_celery import map_, race, ref, task, wait_for_signal
from tests.support import alternatives
from tests.support.waiting import PATIENCE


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


STATE = """SELECT current_setting('search_path'), current_setting('app.region', true), current_setting('work_mem'), current_user,
    concat(current_setting('app.leak', true), current_setting('df.in_workflow', true)), current_setting('statement_timeout'),
    current_setting('extra_float_digits'), (SELECT count(*) FROM pooled), (SELECT count(*) FROM pg_prepared_statements)"""


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1",
        "SELECT 1 / 0",
        "SET work_mem = '9MB'",
        "SET ROLE pg_monitor",
        "RESET search_path",
        "SELECT set_config('app.leak', 'x', false), set_config('statement_timeout', '1h', false)",
        "VACUUM marks",
        "VACUUM missing",
        "DO $$ BEGIN SET work_mem = '9MB'; COMMIT; END $$",
    ],
)
def test_a_sql_node_leaves_a_pooled_connection_as_it_found_it(own_postgres, own_fleet, statement):
    connect_query = "SET search_path = app, public; SET app.region = eu; CREATE TEMP TABLE pooled (); PREPARE one AS SELECT 1"
    with alternatives.pgbouncer(
        own_postgres.url, size=1, idle_timeout=600, connect_query=connect_query
    ) as port:
        fleet = own_fleet(make_conninfo(own_postgres.url, host="127.0.0.1", port=port))
        before = fleet.rows(STATE)
        fleet.worker(concurrency=1)
        fails = "/ 0" in statement or "missing" in statement
        assert fleet.durable.start(statement, attempts=1).wait(PATIENCE) == (
            "failed" if fails else "completed"
        )
        assert fleet.rows(STATE) == before
        assert before[0][:2] == ("app, public", "eu")
