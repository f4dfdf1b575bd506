"""One table of graphs that are wrong, and of some that only look it, for the starts of Python and of SQL."""

import psycopg
import pytest

from pgdurable_celery import (
    GraphError,
    break_,
    http,
    if_,
    if_rows,
    join,
    loop,
    map_,
    ref,
    sql,
    task,
    wait_for_schedule,
)
from pgdurable_celery.graph import envelope
from pgdurable_celery.testing import Harness
from tests.support.site import Site

A, B = sql("SELECT 1 AS n").named("a"), sql("SELECT 2 AS n").named("b")
READ = sql("SELECT $a.n")
GRAPHS = {
    "unbound": (READ, "root: nothing binds the name 'a'"),
    "bound later": (READ >> A, "root.left: the name 'a' is bound at root.right"),
    "bound beside": (READ & A, "cannot be seen from here"),
    "bound in a map": (map_(ref("input"), A) >> READ, "cannot be seen from here"),
    "in the other arm": (if_("SELECT 1", A, READ), "cannot be seen from here"),
    "in a task": (task("echo", ref("a")), "nothing binds the name 'a'"),
    "a break": (A >> break_(), "root.right: a break is outside of a loop"),
    "a commit": (A >> "COMMIT", "root.right: a SQL node cannot control its transaction"),
    "in a URL": (http("https://example.test/$a.n"), "nothing binds the name 'a'"),
    "if_rows": (if_rows("a", B), "nothing binds the name 'a'"),
    "item outside": (sql("SELECT $item"), "nothing binds the name 'item'"),
    "error outside": (sql("SELECT $error.type").catch(B), "nothing binds the name 'error'"),
    "after a comment": (
        sql("SELECT /* ' /* */ $b */ 'it''s', E'\\'', x$y, $a -- '"),
        "nothing binds the name 'a'",
    ),
    "undo in a loop": (loop(A.compensate(B)), "root.left: compensate cannot be used inside a loop"),
    "undo in an undo": (A.compensate(B.compensate(A)), "compensate cannot be used inside a loop or an undo"),
    "cycle": (join(A.after("b"), B.after("a")), "root: its branches wait for each other in a cycle"),
    "after itself": (join(A.after("a"), B), "in a cycle"),
    "after nobody": (A >> join(B.after("a"), B), "after() waits for 'a', but no branch"),
    "after outside a join": (A >> B.after("a"), "root.right: after() is for a branch of a join"),
    "not upstream": (join(A, B, READ.after("b")), "cannot be seen from here"),
    "upstream": (join(A, B.after("a"), READ.after("b").timeout(5)), None),
    "after a join": ((A & B) >> READ, None),
    "by the condition": (if_(A, READ), None),
    "in a loop": (loop(sql("SELECT $a.n?, $loop.index") >> A), None),
    "in an undo": (B.compensate("SELECT $a.n, $error.type") >> A, None),
    "provided": (
        map_(ref("input"), "SELECT $row, $map.index, $input.x", as_="row").catch("SELECT $error.type"),
        None,
    ),
    "only text": (
        sql("SELECT '$a', \"$a\", $$ $a $$, $q$ $$ $a $q$, E'\\' $a', é$a, $1 /* /* */ $a */ -- $a"),
        None,
    ),
}


@pytest.fixture(scope="module")
def site(new_database):
    with new_database() as url:
        yield Site(url)


@pytest.mark.parametrize("name", GRAPHS)
def test_both_starts_judge_a_graph_alike(site, name):
    graph, problem = GRAPHS[name]
    with Harness.around(site.durable) as workflows:
        by_sql = site.durable._gateway.default.execute(
            "SELECT df.start(%s)", [envelope.write(graph)]
        ).fetchone()[0]
        workflows.drain()
        error = site.durable.get(by_sql).info.error
        if problem:
            with pytest.raises(GraphError) as refused:
                site.durable.start(graph)
            assert problem in str(refused.value)
            assert (error.type, error.message, site.durable.get(by_sql).attempts()) == (
                "GraphError",
                str(refused.value),
                [],
            )
        else:
            assert site.durable.start(graph)
            assert not error or error.type != "GraphError"


CRONS = {
    "0 0 30 2 *": False, "0 0 31 4,6 *": False, "0 0 31 2-12/7 *": False, "0 0 30 feb +1": False, "* * * *": False,
    "60 * * * * *": False, "* * * * * * *": False, "@sometimes": False, "": False,
    "0 0 29 2 *": True, "0 0 30 2 MON": True, "0 0 30,L 2 *": True, "0 0 31 2/3 *": True, "*/5 * * * * *": True,
    " @Daily ": True, "0 12 ? * MON": True, "0 12 $ * *": True, "0 0 13 * +FRI": True,
}  # fmt: skip


@pytest.mark.parametrize("cron", CRONS)
def test_both_judge_a_cron_expression_alike(site, cron):
    for build in (wait_for_schedule, lambda text: site.value("SELECT df.wait_for_schedule(%s)", text)):
        if CRONS[cron]:
            assert build(cron)
        else:
            with pytest.raises((GraphError, psycopg.Error), match="Invalid cron expression"):
                build(cron)


@pytest.mark.parametrize("method", ["HEAD", "options"])
def test_sql_has_every_method(site, method):
    assert method.upper() in site.value("SELECT df.http('https://example.test', %s)", method)
