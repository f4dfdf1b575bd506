"""Each kind of node, from Python, on real workers."""

import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from pgdurable_celery import (
    DurableError,
    GraphError,
    RunNotFound,
    WaitTimeout,
    break_,
    fail,
    http,
    if_,
    if_rows,
    join,
    loop,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_schedule,
    wait_for_signal,
)
from tests.support import random_graphs
from tests.support.site import error_of, statuses, wait_until_running
from tests.support.tasks import add, echo, gated, gather, hashed
from tests.support.waiting import PATIENCE, until


def test_results_flow_between_sql_http_and_tasks(fleet, web):
    web.answer(body=b'{"rates": [{"eur": 2}]}')
    graph = (
        sql("SELECT $input.total::numeric AS total, 'a b/c' AS sku").named("order")
        >> http(f"{web.url}/rates/$order.sku", json={"total": ref("order.total")}).named("quote")
        >> task(add, ref("order.total"), ref("quote.json.rates.0.eur")).named("sum")
        >> gather.s(nested=[{"rows": ref("order")}])
    )
    rows = [{"total": Decimal("1.50"), "sku": "a b/c"}]
    assert fleet.result(graph, {"total": Decimal("1.50")}) == [
        [Decimal("3.50")],
        {"nested": [{"rows": rows}]},
    ]
    assert (web.requests[0].path, json.loads(web.requests[0].body)) == ("/rates/a%20b%2Fc", {"total": "1.50"})


def test_a_numeric_stays_a_number_in_the_next_statement(fleet):
    graph = sql("SELECT 5::numeric AS n").named("q") >> "SELECT -$q.n AS minus, $q.n / 2 AS half"
    assert fleet.result(graph) == [{"minus": -5, "half": Decimal("2.5")}]


def test_only_a_mutable_signature_receives_the_previous_result(fleet):
    assert fleet.result(task(echo, 1) >> join(gather.s(2), gather.si(2), task(gather, 2))) == [
        [[1, 2], {}],
        [[2], {}],
        [[2], {}],
    ]


def test_a_join_runs_its_branches_at_once_and_keeps_their_order(fleet, tag):
    run = fleet.durable.start(join(*(task(gated, tag, number) for number in range(3)), "SELECT 3 AS n"))
    until(lambda: len(fleet.marks(tag)) == 3)
    fleet.open_gate(tag)
    assert run.result(PATIENCE) == [0, 1, 2, [{"n": 3}]]


def test_a_slow_branch_holds_up_neither_its_sibling_nor_its_siblings_status(fleet, tag):
    run = fleet.durable.start(
        join(
            task(gated, tag).named("slow"),
            sql("SELECT 1").named("quick"),
            sql("SELECT 1") >> sql("SELECT 2").named("second"),
        )
    )
    until(lambda: statuses(run) == {"slow": "running", "quick": "completed", "second": "completed"})
    fleet.open_gate(tag)
    assert run.wait(PATIENCE) == "completed"


def test_a_race_interrupts_the_losing_statement_which_never_commits(fleet, tag):
    run = fleet.durable.start(
        race(f"INSERT INTO marks (tag) SELECT '{tag}' FROM pg_sleep(600)", wait_for_signal("go"))
    )
    until(lambda: fleet.is_executing(tag))
    run.signal("go", 7)
    assert run.result(PATIENCE)["data"] == 7
    until(lambda: not fleet.is_executing(tag))
    assert fleet.marks(tag) == []


def test_conditions(fleet):
    conditions = [
        "SELECT true",
        "SELECT 'no'",
        "SELECT 0.0",
        "SELECT 1 WHERE false",
        task(echo, "no"),
        task(echo, []),
        ref("input.n") > 2,
        (ref("input.n") == 3) & ~ref("input.missing", default=False),
        ref("none"),
        "$input.n",
    ]
    arms = (task(echo, True), task(echo, False))
    graph = sql("SELECT 1 WHERE false").named("none") >> join(
        *(if_(each, *arms) for each in conditions), if_rows("none", *arms), if_("SELECT false", arms[0])
    )
    assert fleet.result(graph, {"n": 3}) == [
        True,
        False,
        False,
        False,
        True,
        False,
        True,
        True,
        False,
        True,
        False,
        None,
    ]


def test_a_loop_carries_names_on_until_its_condition_or_a_break(fleet):
    count = task(add, ref("n", default=0), 1).named("n")
    assert fleet.result(loop(count, ref("n") < 4, min_interval=0)) == 4
    assert fleet.result(
        loop(count >> if_(ref("loop.index") == 2, break_({"at": ref("n")})), min_interval=0)
    ) == {"at": 3}


def test_fail_and_a_ref_that_leads_nowhere_say_why(fleet):
    assert fleet.failure(fail("no stock of $input.sku"), {"sku": "X"})[1].message == "no stock of X"
    run, error = fleet.failure(sql("SELECT 1 AS id").named("q") >> task(echo, ref("q.idd")))
    assert (error.node, error.message) == (
        "00000003",
        "ref('q.idd'): result has no field 'idd' (available: id)",
    )
    assert len(run.attempts()) == 1


def test_waits_are_never_early(fleet):
    now = "SELECT clock_timestamp() AS at"
    graph = (
        sql(f"{now}, clock_timestamp() + '0.3 s' AS later").named("began")
        >> join(
            sleep(timedelta(seconds=0.3)) >> now,
            sleep(ref("input")) >> now,
            sleep(until=ref("began.later")) >> now,
            wait_for_signal("never", timeout=0.3) >> now,
            wait_for_schedule("* * * * * *") >> now,
        ).named("ends")
        >> task(gather, ref("began.at"), ref("ends"))
    )
    began, ends = fleet.result(graph, 0.3)[0]
    *waits, tick = (rows[0]["at"] for rows in ends)
    assert min(waits) - began >= timedelta(seconds=0.3)
    assert tick.replace(microsecond=0) > began


def test_a_signal_sent_early_is_kept_and_one_sent_late_says_so(fleet, tag):
    run = fleet.durable.start(task(gated, tag) >> wait_for_signal("go", timeout=600))
    assert run.signal("go", {"at": date(2030, 1, 2)})
    fleet.open_gate(tag)
    assert run.result(PATIENCE) == {"signal_name": "go", "timed_out": False, "data": {"at": date(2030, 1, 2)}}
    assert (run.signal("go"), run.cancel(), run.status()) == (False, False, "completed")


def test_a_cancel_interrupts_the_statement_and_starts_nothing_more(fleet, tag):
    insert = f"INSERT INTO marks (tag) SELECT '{tag}'"
    run = fleet.durable.start(sql(f"{insert} FROM pg_sleep(600)").named("slow") >> sql(insert).named("next"))
    until(lambda: fleet.is_executing(tag))
    assert run.cancel("changed my mind")
    assert (run.status(), error_of(run).message) == ("cancelled", "changed my mind")
    assert statuses(run) == {"slow": "skipped", "next": "skipped"}
    until(lambda: fleet.heard("ended", run=run.id) and not fleet.is_executing(tag))
    assert fleet.marks(tag) == []


def test_start_signal_and_cancel_commit_or_roll_back_with_the_caller(fleet):
    waiting = fleet.durable.start(wait_for_signal("go").named("wait"))
    wait_until_running(waiting, "wait")
    with fleet.connect() as connection:
        never = fleet.durable.start("SELECT 1", connection=connection)
        waiting.signal("go", "rolled back", connection=connection)
        waiting.cancel(connection=connection)
        connection.rollback()
        started = fleet.durable.start("SELECT 1 AS n", connection=connection)
        waiting.signal("go", "committed", connection=connection)
    assert started.result(PATIENCE) == [{"n": 1}]
    assert waiting.result(PATIENCE)["data"] == "committed"
    with pytest.raises(RunNotFound):
        never.status()


def test_a_key_makes_a_start_idempotent_and_finds_the_run(fleet, tag):
    workflow = fleet.durable.workflow(tag, wait_for_signal("go"))
    first, second = workflow.start(key=tag), workflow.start(key=tag, reuse_key=True)
    assert (first.created, second.created, second.id) == (True, False, first.id)
    with pytest.raises(WaitTimeout, match="still"):
        first.result(0)
    fleet.durable.get(key=tag).signal("go")
    first.wait(PATIENCE)
    assert workflow.start(key=tag) == first
    third = workflow.start(key=tag, reuse_key=True)
    assert third.created
    assert fleet.durable.list(workflow=workflow) == [third, first]
    assert fleet.durable.list(workflow=tag, after=third)[0].info.status == "completed"


def test_a_bad_graph_stores_nothing(site):
    with pytest.raises(GraphError, match=r"root\.right"):
        site.durable.start(sql("SELECT 1") >> "SELECT $nope")
    with pytest.raises(DurableError, match="attempts is 0"):
        site.durable.start("SELECT 1", attempts=0)
    assert (
        site.rows("SELECT FROM df.instances UNION ALL SELECT FROM df.nodes UNION ALL SELECT FROM df._due")
        == []
    )


TYPES = [
    ("true", True),
    ("9223372036854775807", 2**63 - 1),
    ("1.5::real", 1.5),
    ("'NaN'::float8", None),
    ("1.10", Decimal("1.10")),
    ("'a'::char(3)", "a  "),
    ("NULL::int", None),
    ("pg_sleep(0)", None),
    ("'\\x00ff'::bytea", b"\0\xff"),
    ("'2030-01-02 03:04:05.5+01'::timestamptz", datetime(2030, 1, 2, 2, 4, 5, 500_000, UTC)),
    ("'2030-01-02'::timestamp", datetime(2030, 1, 2)),
    ("'infinity'::date", "infinity"),
    ("'0044-03-15 BC'::date", "0044-03-15 BC"),
    ("'03:04'::time", time(3, 4)),
    ("'1 day 2 h'::interval", timedelta(1, 7200)),
    (f"'{UUID(int=1)}'::uuid", UUID(int=1)),
    (
        """'{"b": 1.5, "a": {"__type__": "x", "__value__": 1}}'::json""",
        {"b": 1.5, "a": {"__type__": "x", "__value__": 1}},
    ),
    ("ARRAY[[1.5, NULL], [2, 3]]", [[Decimal("1.5"), None], [2, 3]]),
    ("""ARRAY['a,"b', 'NULL']""", ['a,"b', "NULL"]),
    ("ARRAY['[1]'::jsonb]", [[1]]),
    ("'10.0.0.1/8'::inet", "10.0.0.1/8"),
    ("int4range(1, 5)", "[1,5)"),
    ("ROW(1, 'a b')", '(1,"a b")'),
    ("point(1, 2)", "(1,2)"),
    ("B'101'", "101"),
    ("'pg_class'::regclass", "pg_class"),
    ("'a'::tsvector", "'a'"),
    ("ARRAY['x'::information_schema.sql_identifier]", ["x"]),
]


def test_results_keep_their_types_and_column_order(fleet):
    (row,) = fleet.result(
        "SELECT " + ", ".join(f"{text} AS c{99 - index}" for index, (text, _) in enumerate(TYPES))
    )
    assert list(row.values()) == [expected for _, expected in TYPES]


def test_a_column_of_every_type_that_postgresql_has_comes_back(fleet):
    types = fleet.rows(
        "SELECT format_type(oid, NULL) FROM pg_type WHERE typtype IN ('b', 'r', 'm', 'd', 'e')"
    )
    columns = [
        f"""{"'{}'" if name.endswith("[]") else "NULL"}::{name} AS c{index}"""
        for index, (name,) in enumerate(types)
    ]
    (row,) = fleet.result(f"SELECT {', '.join(columns)}")
    assert len(row) == len(types) > 300
    assert {str(cell) for cell in row.values()} <= {"None", "[]", "{}"}


def test_the_count_of_affected_rows_is_kept(fleet, tag):
    rows = fleet.result(f"INSERT INTO marks (tag) SELECT '{tag}' FROM generate_series(1, 3)")
    assert (rows, rows.affected) == ([], 3)


def test_statements_that_refuse_a_transaction_run_outside_one(fleet, tag):
    fleet.rows(
        f"CREATE PROCEDURE p{tag}() LANGUAGE plpgsql AS $$ BEGIN INSERT INTO marks (tag) VALUES ('{tag}'); COMMIT; END $$"
    )
    fleet.rows(f"CREATE TABLE t{tag} (n int)")
    run = fleet.durable.start(
        sql(f"VACUUM t{tag}")
        >> f"CREATE INDEX CONCURRENTLY i{tag} ON t{tag} (n)"
        >> f"CALL p{tag}()"
        >> "SELECT 1"
    )
    run.result(PATIENCE)
    assert [attempt.at_least_once for attempt in run.attempts()] == [True, True, True, False]
    assert fleet.value(f"SELECT indisvalid FROM pg_index WHERE indexrelid = 'i{tag}'::regclass")
    assert len(fleet.marks(tag)) == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELECT 1; COMMIT", "multiple commands"),
        ("COPY marks TO STDOUT", "COPY"),
        ("COPY marks FROM STDIN", "COPY"),
        ("SELECT g FROM (SELECT generate_series(1, 10000000) g) many", "over max_result_bytes"),
        ("""SELECT '"\\u0000"'::json""", "Unicode"),
    ],
)
def test_a_statement_that_cannot_be_a_node_fails_clearly(fleet, statement, message):
    assert message in fleet.failure(statement, attempts=1)[1].message


def test_no_session_state_passes_from_one_node_to_the_next(fleet):
    litter = [
        "SET search_path = nowhere",
        "SET ROLE pg_monitor",
        "CREATE TEMP TABLE litter ()",
        "PREPARE litter AS SELECT",
        "LISTEN litter",
        "SELECT pg_advisory_lock(1)",
    ]
    look = """SELECT current_setting('search_path') <> 'nowhere' AND current_user = session_user AND to_regclass('litter') IS NULL
        AND NOT EXISTS (SELECT FROM pg_prepared_statements UNION ALL SELECT FROM pg_listening_channels()
            UNION ALL SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
    graph = sql("SELECT 1")
    for statement in litter:
        graph >>= sql(statement) >> if_(look, "SELECT 1", fail(statement))
    assert fleet.durable.start(graph).wait(PATIENCE) == "completed"


def test_a_deferred_constraint_fails_the_node_that_broke_it(fleet, tag):
    fleet.rows(f"CREATE TABLE t{tag} (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    assert fleet.failure(f"INSERT INTO t{tag} VALUES (1), (1)", attempts=1)[1].sqlstate == "23505"


def test_random_graphs_end_as_the_reference_says(fleet):
    cases = [random_graphs.random_case(random.Random(seed), 3, timeouts=False) for seed in range(40)]
    graphs = [random_graphs.to_graph(tree, hashed.si, echo.si, pause=0.01) for tree, _ in cases]
    runs = [fleet.durable.start(graph, attempts=1) for graph in graphs]
    for run, (_, ends) in zip(runs, cases, strict=True):
        status = run.wait(PATIENCE)
        assert (status, run.result() if status == "completed" else None) in ends
        assert not {node.inferred_status for node in run.nodes()} & {"running", "pending"}
