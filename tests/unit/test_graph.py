"""Building graphs, and what is refused."""

import json
import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from operator import rshift
from uuid import uuid4

import pytest

from pgdurable_celery import (
    BadValue,
    ConfigurationError,
    Durable,
    GraphError,
    NodeError,
    RunFailed,
    break_,
    http,
    if_,
    if_rows,
    join,
    loop,
    map_,
    race,
    ref,
    seq,
    sleep,
    sql,
    task,
    wait_for_schedule,
    wait_for_signal,
)
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.graph.plan import Plan
from pgdurable_celery.graph.values import Value
from tests.support.tasks import add

A, B = sql("SELECT 1"), sql("SELECT 2")


@pytest.mark.parametrize(
    ("graph", "path", "problem"),
    [
        (A.named("order") >> "SELECT $ordr.id", "root.right", "did you mean 'order'"),
        (A >> if_(ref("x"), B), "root.right", "nothing binds the name 'x'"),
        (join(A, B, task(add, [{"n": ref("x", default=1)}], [])), "root.extra_nodes[0]", "nothing binds"),
        (A.named("x") & "SELECT $x", "root.right", "cannot be seen from here"),
        (sql("SELECT $x") >> A.named("x"), "root.left", "cannot be seen from here"),
        (map_([1], A.named("x")) >> "SELECT $x", "root.right", "cannot be seen from here"),
        (sql("SELECT $item"), "root", "nothing binds"),
        (if_rows("x", A), "root", "nothing binds"),
        (if_(A, break_()), "root.left", "outside of a loop"),
        (loop(A, "/* hm */ ; commit"), "root.condition_node", "cannot control its transaction"),
        (loop(A.compensate(B)), "root.left", "inside a loop"),
        (reduce(lambda inner, _: loop(inner), range(300), A), "root" + ".left" * 257, "depth of 256"),
        (reduce(lambda half, _: race(half, half), range(60), A), "root", "count of 10000"),
    ],
    ids=lambda given: given[:30] if isinstance(given, str) else "",
)
def test_a_bad_graph_is_refused_with_the_path_of_the_bad_node(graph, path, problem):
    with pytest.raises(GraphError) as refusal:
        to_envelope(graph)
    assert str(refusal.value).startswith(f"Invalid durable function graph: {path}: ")
    assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: A | B, r"a >> b.*race\("),
        (lambda: A >> add(1, 2), "instead of calling it"),
        (lambda: A >> add, r"write task\(add"),
        (lambda: task(add(1, 2)), "instead of calling it"),
        (lambda: task(add, 1, {"when": object()}), r"\['when'\] cannot be stored: object is not"),
        (lambda: task(add.s(1) | add.s(2)), "from_canvas"),
        (lambda: task("celery.backend_cleanup"), "own tasks"),
        (lambda: A.named("no way"), "not a valid identifier"),
        (lambda: A.retry(0), "attempts is not valid"),
        (lambda: A.set(link="x"), "cannot set 'link'"),
        (lambda: sleep(-1), "seconds is not valid"),
        (lambda: sleep(until=datetime(2030, 1, 1)), "time zone"),
        (lambda: wait_for_schedule("61 * * * *"), "Invalid cron expression"),
        (lambda: wait_for_schedule("* * * * *", tz="Mars/Olympus"), "unknown time zone"),
        (lambda: wait_for_signal(""), "signal_name"),
        (lambda: http("ftp://example.com"), "unsupported URL scheme"),
        (lambda: if_(True, A), "already True"),
    ],
)
def test_a_usual_mistake_names_its_cure(mistake, cure):
    with pytest.raises(GraphError, match=cure):
        mistake()


def test_a_ref_has_no_value_while_the_graph_is_built():
    with pytest.raises(TypeError, match="if_"):
        bool(ref("x") > 1)
    with pytest.raises(TypeError, match=r"write \$x\.y"):
        f"SELECT {ref('x.y')}"


def test_modifiers_commute_and_leave_their_node_as_it_was():
    one = A.named("x").retry(2).timeout(5).catch(B).compensate(B).set(queue="q")
    other = A.set(queue="q").compensate(B).catch(B).timeout(timedelta(seconds=5).seconds).retry(2).named("x")
    assert to_envelope(one) == to_envelope(other)
    assert to_envelope(A) == '{"node_type":"SQL","query":"SELECT 1"}'


def test_long_sequences_are_balanced_and_unnamed_joins_are_flat():
    plan = Plan(to_envelope(reduce(rshift, [A] * 4000)))
    assert max(len(list(place.ancestors())) for place in plan.places) == 12
    assert len(Plan(to_envelope(A & B & A & B)).root.children) == 4
    assert len(Plan(to_envelope((A & B).named("x") & A)).root.children) == 2
    assert to_envelope("SELECT 1" >> B) == to_envelope(seq(A, B))


def test_options_reach_the_work_below_unless_it_has_its_own():
    first, second = Plan(to_envelope((A >> B.retry(7).set(priority=1)).retry(2).set(queue="q"))).root.children
    assert (first.options.retry.attempts, first.options.celery) == (2, {"queue": "q"})
    assert (second.options.retry.attempts, second.options.celery) == (7, {"queue": "q", "priority": 1})


def stored_and_read(given):
    return codec.load_as(Value, codec.dumps(Value.from_python(given))).to_python()


@pytest.mark.parametrize(
    "given",
    [
        datetime(2030, 1, 2, 3, 4, 5, 6, UTC),
        datetime(2030, 1, 2),
        date(2030, 1, 2),
        time(3, 4),
        timedelta(-3, 5, 7),
        Decimal("1.10"),
        uuid4(),
        b"\0\xff",
        1.0,
        1e300,
        10**100,
        "",
        None,
        {"__type__": "decimal", "__value__": "1"},
        {"rows": [], "row_count": 0},
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_value_comes_back_as_it_went_in_at_any_depth(given):
    back = stored_and_read({"a": [1, given]})["a"][1]
    assert (back, type(back)) == (given, type(given))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("\0", "NUL"),
        ("\ud800", "surrogate"),
        (float("nan"), "no nan"),
        ({1}, "set is not"),
        (10**5000, "4000 digits"),
    ],
    ids=range(5),
)
def test_a_value_that_cannot_be_stored_says_where_and_why(given, reason):
    with pytest.raises(BadValue, match=rf"\['a'\]\[0\] cannot be stored: .*{reason}"):
        Value.from_python({"a": [given]})


def test_a_stored_value_is_plain_json_to_sql():
    assert json.loads(codec.dumps(Value.from_python({"total": Decimal("1.10")}).data)) == {"total": "1.10"}


def test_run_failed_survives_pickling():
    error = pickle.loads(pickle.dumps(RunFailed("0a1b2c3d", "failed", NodeError("E", "why", "00000002"))))
    assert str(error) == "run 0a1b2c3d failed at node 00000002: E: why"


def test_settings_are_checked_by_name(monkeypatch):
    with pytest.raises(ConfigurationError, match="did you mean run_ahead"):
        Durable(runahead=0)
    monkeypatch.setenv("PGDURABLE_LEASE", "soon")
    with pytest.raises(ConfigurationError, match="PGDURABLE_LEASE"):
        Durable()
