"""What is refused at the start, in Python and in SQL alike, and limits in the test harness."""

import asyncio
import json
import secrets
from datetime import timedelta

import psycopg
import pytest

from pgdurable_celery import Debounce, GraphError, Limit, SchemaError, child, ref, sleep, sql, wait_for_signal
from pgdurable_celery.graph import envelope
from pgdurable_celery.testing import Harness

A, B, RATE = Limit("a", concurrency=2), Limit("b", concurrency=1), Limit("a", rate="1/s")
BY_X, BY_Y = (Limit("k", concurrency=1, per=ref(f"input.{name}")) for name in "xy")
WORK = sql("SELECT 1")
NESTINGS = {
    "inside itself": ((WORK >> WORK.limit(A)).limit(A), "a"),
    "for one key": ((WORK >> WORK.limit(BY_X)).limit(BY_X), "k"),
    "through a child": (child(WORK.limit(A)).limit(A), "a"),
    "in two orders": ((WORK >> WORK.limit(B)).limit(A) & (WORK >> WORK.limit(A)).limit(B), "a"),
    "in an undo, under the root's": ((WORK.compensate(WORK.limit(A)) >> WORK).limit(A).timeout(5), "a"),
    "in an undo, under another's": ((WORK.compensate(WORK.limit(A)) >> WORK).limit(A) >> WORK, None),
    "in the undo of its own work": (WORK.compensate(WORK.limit(A)).limit(A), None),
    "in its handler": ((WORK >> WORK).limit(A).catch(WORK.limit(A)), None),
    "in one order": ((WORK.limit(B) & WORK.limit(B)).limit(A), None),
    "one after another": (sleep(1).limit(A) >> sleep(1).limit(A), None),
    "for another key": ((WORK >> WORK.limit(BY_Y)).limit(BY_X), None),
    "for a child's key": (child(WORK.limit(BY_X)).limit(BY_X), None),
    "as a rate": ((WORK >> WORK.limit(RATE)).limit(RATE), None),
}
RATES = {
    "10/s": (10, 1), " 100 / M ": (100, 60), "2/h": (2, 3600), "5/30s": (5, 30), "7": (7, 1), "0.5/s": (1, 2), "0/s": (0, 1),
    "fast": None, "10/week": None, "-1/s": None, "1/0s": None, "": None,
}  # fmt: skip


@pytest.mark.parametrize("name", NESTINGS)
def test_a_nesting_that_could_deadlock_is_refused(site, name):
    graph, culprit = NESTINGS[name]
    if not culprit:
        assert site.durable.start(graph)
        return
    mistake = f"the limit '{culprit}' is taken inside itself"
    with pytest.raises(GraphError, match=mistake):
        site.durable.start(graph)
    unchecked = json.dumps(envelope._Writer().write(graph, "root"))
    with Harness.around(site.durable) as workflows:
        by_sql = site.durable._gateway.default.execute("SELECT df.start(%s)", [unchecked]).fetchone()[0]
        workflows.drain()
        assert mistake in site.durable.get(by_sql).info.error.message


def test_a_rate_reads_the_same_in_python_and_in_sql(site):
    for text, wanted in RATES.items():
        if wanted:
            rule = Limit("x", rate=text).rule
            assert (
                (rule.rate_count, rule.rate_period)
                == wanted
                == site.rows("SELECT * FROM df._rate(%s)", text)[0]
            )
        else:
            with pytest.raises(GraphError, match="is not valid: write it as"):
                Limit("x", rate=text)
            with pytest.raises(psycopg.Error, match="is not valid: write it as"):
                site.rows("SELECT df.limit('SELECT 1', 'x', rate => %s)", text)
    assert Limit("x", rate=(3, timedelta(days=1))).rule.rate_period == 86_400


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda _: Limit("x"), "needs a concurrency or a rate"),
        (lambda _: Limit("x", concurrency=-1), "whole number"),
        (lambda _: Limit("x", concurrency=1, per="input.tenant"), "per is a ref"),
        (lambda _: WORK.limit("crm"), "takes one or more Limits"),
        (
            lambda durable: durable.start(WORK.limit(Limit("x", 1, per=ref("order.id")))),
            "nothing binds the name 'order'",
        ),
        (lambda durable: durable.start(WORK, priority="high"), "priority is a whole number"),
        (lambda durable: durable.workflow("w", WORK, fair_by=ref("order.id")), "can only be of the input"),
        (lambda durable: durable.workflow("w", WORK, debounce=5), "debounce is a Debounce"),
        (lambda durable: durable.set_limit("x"), "needs a concurrency or a rate"),
    ],
)
def test_a_mistake_is_named(site, mistake, says):
    with pytest.raises(GraphError, match=says):
        mistake(site.durable)


def test_sql_builds_what_python_does_and_both_explain_it(site):
    run = site.durable.start(WORK.limit(BY_X).limit(RATE))
    built = site.start_sql(
        "df.limit(df.limit('SELECT 1', 'k', concurrency => 1, per => '$input.x'), 'a', rate => '1/s')"
    )
    assert json.loads(built.nodes()[0].query) == json.loads(run.nodes()[0].query)
    assert "LIMIT k, a" in run.explain()
    assert site.value("SELECT df.explain(%s)", run.id) == run.explain()


def test_each_role_and_namespace_has_its_own(site):
    site.rows(f"CREATE ROLE {(role := 'r' + secrets.token_hex(4))} LOGIN; SELECT df.grant_usage('{role}')")
    asyncio.run(site.durable.aio.set_limit("x", concurrency=1))
    site.rows("SELECT df.set_limit('x', rate => '5/m', key => 'k')", user=role)
    site.rows("SET pg_durable.namespace = other; SELECT df.set_limit('x', 9)")
    assert [(each.concurrency, each.rate) for each in asyncio.run(site.durable.aio.limits())] == [(1, None)]
    assert site.rows("SELECT key, concurrency, rate FROM df.limits()", user=role) == [("k", None, "5/m")]


def test_before_the_migration_each_says_to_run_it(empty_site):
    durable = empty_site.durable
    durable.migrate(2)
    flow = durable.workflow("w", WORK, debounce=Debounce(1))
    for use in (
        lambda: durable.start(WORK.limit(A)),
        lambda: durable.start(WORK, priority=1),
        flow.start,
        durable.limits,
    ):
        with pytest.raises(SchemaError, match="pgdurable migrate"):
            use()


def test_in_the_harness(site):
    graph = (WORK.limit(Limit("hourly", rate="1/h")) >> wait_for_signal("go")).limit(B)
    flow = site.durable.workflow("w", graph, debounce=Debounce(60))
    with Harness.around(site.durable) as workflows:
        first = workflows.run(flow)
        workflows.skip(59)
        assert (workflows.run(flow), first.status()) == (first, "pending")
        workflows.skip(61)
        second = workflows.run(flow)
        workflows.skip(61)
        assert [each.detail for each in second.waits()] == [f"b, held by {first.id}"]
        workflows.signal(first, "go")
        workflows.signal(second, "go")
        assert (first.status(), [each.detail for each in second.waits()]) == (
            "completed",
            ["hourly, by its rate"],
        )
        workflows.skip(3600)
        assert second.status() == "completed"
