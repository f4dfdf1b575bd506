"""Signals with an address, and what a run says of where it is."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pgdurable_celery import BadValue, if_, loop, map_, ref, sleep, sql, task, wait_for_signal
from tests.support.site import cli
from tests.support.waiting import PATIENCE, until

TWO_GATES = wait_for_signal("ok").named("first") >> wait_for_signal("ok").named("second")


def waiting(run, count=1):
    return until(
        lambda: len(waits := [each for each in run.waits() if each.waits_for == "signal"]) == count and waits
    )


def test_each_item_waits_for_its_own(fleet):
    run = fleet.durable.start(map_([1, 2, 3], wait_for_signal("ok", match=ref("item"))))
    assert [(each.detail, each.match) for each in waiting(run, 3)] == [("ok", "1"), ("ok", "2"), ("ok", "3")]
    run.signal("ok", "for nobody")
    run.signal("ok", "two", match=2)

    assert [each.match for each in waiting(run, 2)] == ["1", "3"]
    assert "with the match 1, 3" in cli(fleet.url, "show", run.id).output
    assert fleet.value("SELECT df.signal_with(%s, 'ok', '\"three\"', match => '3')", run.id)
    assert cli(fleet.url, "signal", run.id, "ok", '"one"', "--match", "1").exit_code == 0
    assert [(each["signal_name"], each["data"]) for each in run.result(PATIENCE)] == [
        ("ok", "one"),
        ("ok", "two"),
        ("ok", "three"),
    ]


def test_one_that_comes_early_is_kept_for_its_match(fleet):
    run = fleet.start_sql(
        "df.wait_for_signal('go') ~> ('SELECT 7 AS id' |=> 'o') ~> df.wait_for_signal_with('ok', match => '$o.id')"
    )
    for match in (8, "7"):
        run.signal("ok", match, match=match)
    run.signal("go")
    assert run.result(PATIENCE)["data"] == "7"


@pytest.mark.parametrize("how", [{"key": "click"}, {"keep": False}], ids=["key", "keep"])
def test_a_double_click_passes_one_gate(own_fleet, how):
    fleet = own_fleet()
    worker = fleet.worker(concurrency=1)
    run = fleet.durable.start(TWO_GATES)
    waiting(run)
    worker.kill()
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: run.signal("ok", "first", **how), range(6))) == [False] * 5 + [True]
    worker.start()
    until(lambda: run.value("first", None))
    run.signal("ok", "second", key="another")

    assert run.result(PATIENCE)["data"] == "second"


def test_one_that_is_not_to_be_kept_never_is(fleet, tag):
    run = fleet.durable.start(
        wait_for_signal("ok", timeout=3600) >> task("gated", tag) >> wait_for_signal("ok")
    )
    waiting(run)
    with fleet.connect() as late:  # It commits after the wait that it was for has timed out.
        assert run.signal("ok", "late", keep=False, connection=late)
        fleet.hurry("instance_id = %s", run.id)
        until(lambda: fleet.marks(tag))
    assert not run.signal("ok", "early", keep=False, key="k")
    until(lambda: not fleet.value("SELECT count(*) FROM df._signals WHERE instance_id = %s", run.id))
    fleet.open_gate(tag)
    waiting(run)

    assert run.signal("ok", "in time", keep=False, key="k")
    assert run.result(PATIENCE)["data"] == "in time"


def test_a_wait_says_since_when(fleet):
    before = fleet.value("SELECT now()")
    run = fleet.durable.start(
        sleep(3600) & wait_for_signal("go", timeout=3600) & task("boom").retry(2, delay=3600, max_delay=3600)
    )
    waits = until(lambda: [each.waits_for for each in run.waits()].count("retry") and run.waits())

    assert [each.waits_for for each in waits] == ["timer", "signal", "retry"]
    assert all(before <= each.since <= fleet.value("SELECT now()") < each.until for each in waits)


def test_progress_shows_while_a_task_runs(fleet, tag):
    run = fleet.durable.start(task("reporting", tag) >> task("gated", tag + "2"))
    until(lambda: [each for each in run.waits() if each.progress and each.progress.done == 100_000])

    assert "100,000 of 200,000, rows <b>" in cli(fleet.url, "show", run.id).output
    assert fleet.value("SELECT progress ->> 'note' FROM df.waits(%s)", run.id) == "rows <b>"
    fleet.open_gate(tag)
    until(lambda: fleet.marks(tag + "2"))
    assert [each.progress for each in run.waits()] == [None]
    fleet.open_gate(tag + "2")


def test_a_named_result_can_be_read_as_the_run_goes_on(fleet):
    body = sql("SELECT $loop.index AS n, 1.50 AS price").named("x") >> if_(
        ref("x.n") == 2, wait_for_signal("go")
    )
    run = fleet.durable.start(loop(body, min_interval=0) >> task("echo").named("later"))
    waiting(run)

    assert [(row["n"], str(row["price"])) for row in run.value("x")] == [(2, "1.50")]
    assert fleet.value("SELECT df.value(%s, 'x') #> '{rows,0,n}'", run.id) == 2
    assert run.value("later", default=0) == 0
    with pytest.raises(BadValue, match="no result named 'later'"):
        run.value("later")
