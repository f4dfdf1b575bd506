"""A function's run is like any other."""

import asyncio
import re
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

from pgdurable_celery import BadValue, Durable, Refused, RunFailed, ref, value, views
from pgdurable_celery.testing import Harness
from tests.functions import workflows as w
from tests.functions.programs import load
from tests.support.site import ROOT, sized


@pytest.fixture
def harness(site):
    w.CALLS.clear()
    w.BROKEN.clear()
    with site.connect() as connection, Harness.around(w.durable, connection) as harness:
        yield harness


def test_parallel_race_and_children(harness):
    run = w.fans_out.delay({0: "a", 3: "b", 1: "c"})
    assert harness.finish(run) == (["bbb", "c"], "quick", 3, (1, 2), {0: "a", 3: "b", 1: "c"})
    assert w.CALLS == ["c", "bbb", "quick"]


def test_the_parameters_are_the_typed_input(harness):
    assert harness.finish(w.counts.start({"n": "4"})) == 6
    for given in ({"n": "lots"}, {}, {"n": 1, "m": 2}):
        with pytest.raises(BadValue, match="the input is not valid"):
            w.counts.start(given)


def test_signals_with_several_names_and_a_type(harness):
    run, refused = w.approves.delay(), w.approves.delay()
    run.signal("no", {"amount": "1.10"})
    run.signal("yes", {"amount": 3, "by": "ada"})
    refused.signal("yes", {"amount": "lots"})
    assert harness.finish(run) == ["no 2.20 nobody", "yes 6 ada"]
    with pytest.raises(RunFailed, match="the signal's data is not valid: amount"):
        refused.result()


def test_sql_and_a_graph_read_its_variables(harness):
    assert harness.finish(w.uses_sql.delay(2, "it's $n")) == ("it's $n", 2, [5, 5], 5)


def test_a_request_is_made_of_its_variables(harness):
    shop = harness.stub("answer", {"state": "sent"})
    assert harness.finish(w.calls_out.delay(7)) == [200, "sent"]
    headers = {"X-Order": "7", "A": "b", "Content-Type": "application/json"}
    shop.assert_called_once_with(
        method="POST", url="https://shop.test/orders/7?a=1", headers=headers, body='{"n":8}'
    )


def test_a_timeout_keeps_what_the_block_has_assigned(harness):
    assert harness.finish(w.times_out.delay()) == 3


def test_undo_steps_in_a_loop_run_latest_first_and_outlast_a_failed_one(harness):
    w.BROKEN.update({"'pay'", "-2"})
    run = harness.run(w.books, {"n": 3})
    assert (w.CALLS, run.refresh().undo_failed) == ([0, 1, 2, "pay", "last", -3, -2, -1, "first"], True)


def test_a_loop_with_nothing_to_undo_yet_can_be_resumed(harness):
    w.BROKEN.update({"'a'", "'b'"})
    run = harness.run(w.undoes_only_in_a_loop)
    w.BROKEN.remove("'a'")
    run.resume()
    harness.drain()
    assert (run.status(), w.CALLS) == ("failed", ["a", "a", "b", "aa"])
    with pytest.raises(Refused, match="part of a loop that has undo steps"):
        run.fork()


def test_a_resume_goes_on_at_the_line_that_failed(harness):
    w.BROKEN.add("'work'")
    run = harness.run(w.cleans_up)
    with pytest.raises(RunFailed, match=re.escape("failed at `note('work')`: NonRetryable: work")):
        run.result()
    run.resume()
    harness.drain()
    w.BROKEN.clear()
    assert harness.finish(run.resume()) == 1
    assert [*["work", "saw work", "finally"] * 2, "work", "finally"] == w.CALLS


def test_a_fork_has_the_variables_as_they_were_at_its_call(harness):
    w.BROKEN.add("3")
    failed, done = harness.run(w.adds_up, {"items": [1, 2, 3, 4]}), harness.run(w.straight)
    w.BROKEN.clear()
    w.CALLS.clear()
    fork = failed.fork(from_="got")
    assert (harness.finish(fork), w.CALLS) == (111, [3, 4])
    assert harness.finish(done.fork(from_="note")) == 4
    w.CALLS.clear()
    again = harness.run(w.notes_some, {"items": [1, 2]}).fork(from_="note")
    assert (harness.finish(again), w.CALLS) == (2, [1, 2, 2])
    with pytest.raises(Refused, match="the loop has gone on since"):
        harness.run(w.notes_some, {"items": [1, 0]}).fork(from_="note")
    with pytest.raises(Refused, match="a loop has changed total"):
        harness.run(w.adds_up, {"items": [1, 100]}).fork(from_="got")


def test_it_is_drawn_by_its_own_lines(harness):
    run = harness.run(w.adds_up, {"items": [1]})
    lines = [
        "total = note(100)",
        "total += 1",
        "for each in items",
        "body:",
        "got = note(each)",
        "total += got",
        "if got == 100",
        "then:",
        "break",
        "return total",
    ]
    assert [each.strip(" →↻└─✓⊘○") for each in run.explain().splitlines()[4:]] == lines
    assert [each.text for each in views.view(run).steps] == [*lines[:3], lines[-1]]


@pytest.mark.parametrize("function", [w.goes_through, w.counts_down], ids=["for", "while"])
def test_a_loop_that_has_ended_shows_its_last_iteration(harness, function):
    run = harness.run(function, {"count": 3})
    assert run.result() == 3
    assert {each.split()[-1] for each in run.explain().splitlines() if "note(" in each} == {"✓"}


def test_time_moves_with_the_fixture_also_in_an_async_test(harness):
    async def test():
        run = harness.run(w.waits_three_days)
        harness.skip(timedelta(days=12))
        await asyncio.sleep(0)
        return run.status(), harness.finish(run)

    assert asyncio.run(test()) == ("running", 13)


@pytest.mark.timeout(900)
def test_a_long_loop_leaves_few_rows(harness):
    count = sized(100_000, 1000)
    run = w.counts.delay(count)
    assert harness.finish(run) == sum(range(count))
    rows = "SELECT (SELECT count(*) FROM df._executions) + (SELECT count(*) FROM df._bindings)"
    assert harness._transaction.fetch(rows)[0][0] < 50


def test_refs_take_arithmetic(harness):
    graph = value(2 * ref("input.cents") - 1).named("n") >> value(
        [-ref("n") / 2, ref("input.cents") % 2 == 0]
    )
    assert harness.finish(harness.run(graph, {"cents": Decimal(4)})) == [Decimal("-3.5"), True]


SLEEPER = """
from pgdurable_celery import steps
from tests.functions.workflows import note

def sleeper(items):
    total = note(1)
    for each in items:
        total += each
        steps.sleep(60)
    return total
"""


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("    total = note(1)", "    note('new')\n    total = note(1) + 5", (6, [1])),
        ("    return total", "    total *= 2\n    return note(total)", (12, [1, 12])),
        (
            "        steps.sleep(60)",
            "        steps.sleep(60)\n        if note(each) > 2:\n            continue",
            (6, [1, 2, 3]),
        ),
        (
            "in items:\n        total += each",
            "in items:\n        total += each\n        total += each",
            (9, [1]),
        ),
        ("    for each in items:", "    n = 0\n    for each in items:\n        n += 1", "needs the name 'n'"),
        ("steps.sleep(60)", "note(2)", "the run is at `steps.sleep"),
    ],
)
def test_a_sleeping_run_upgrades_with_its_variables_and_its_place(harness, tmp_path, old, new, outcome):
    before, after = (
        Durable().function(load(text, tmp_path, name).sleeper)
        for name, text in {"a": SLEEPER, "b": SLEEPER.replace(old, new)}.items()
    )
    run = w.durable.start(before, {"items": [2, 3]})
    harness.drain()
    if isinstance(outcome, str):
        with pytest.raises(Refused, match=outcome):
            run.upgrade(after)
    else:
        run.upgrade(after)
        assert (harness.finish(run), w.CALLS) == outcome


def test_the_subscription_example_prorates(site, tmp_path, monkeypatch):
    example = load((ROOT / "examples/subscription/subscription.py").read_text(), tmp_path, "subscription")
    monkeypatch.setitem(sys.modules, "subscription", example)
    with site.connect() as connection, Harness.around(example.durable, connection) as harness:
        mail = harness.stub(example.mail, None)
        run, declined = example.subscription.delay(7, "basic"), example.subscription.delay(13, "pro")
        harness.skip(timedelta(days=14 + 20))
        harness.signal(run, "change", "pro")
        harness.skip(timedelta(days=45))
        assert run.value("plan") == "pro"
        harness.signal(run, "change", None)
        assert (run.result(), declined.result()) == ("cancelled", "unpaid")
    assert [each.args[1] for each in mail.mock_calls] == [
        "Paid 9.00 for basic",
        "Paid 37.00 for pro",
        "Paid 30.00 for pro",
    ]
