"""Fanning out over a list that is known only at run time."""

from pgdurable_celery import map_, ref, sql, task
from tests.support.tasks import add, boom, echo, gated, gather
from tests.support.waiting import PATIENCE, until


def test_items_come_from_rows_a_task_or_the_input_and_results_keep_their_order(fleet):
    rows = sql("SELECT n FROM generate_series(3, 1, -1) n").named("rows")
    slow_first = sql("SELECT $item.n AS n, $map.index AS at FROM pg_sleep($item.n / 20.0)")
    assert fleet.result(rows >> map_(ref("rows"), slow_first)) == [
        [{"n": 3 - at, "at": at}] for at in range(3)
    ]
    assert fleet.result(task(echo, [1, 2]).named("list") >> map_(ref("list"), add.s(10))) == [11, 12]
    assert fleet.result(map_(ref("input"), add.s(1)), []) == []


def test_maps_nest_and_their_names_stay_local(fleet):
    inner = map_(ref("row"), task(add, ref("cell"), ref("x")).named("x"), as_="cell")
    graph = task(echo, 100).named("x") >> map_(ref("input"), inner, as_="row").named("all")
    assert fleet.result(graph >> task(gather, ref("all"), ref("x")), [[1, 2], [3]])[0] == [
        [[101, 102], [103]],
        100,
    ]


def test_the_cap_is_a_sliding_window_and_progress_can_be_read(fleet, tag):
    gates = [f"{tag} {index}" for index in range(4)]
    run = fleet.durable.start(map_(gates, task(gated, ref("item")), concurrency=2))

    def begun():
        return [bool(fleet.marks(gate)) for gate in gates]

    until(lambda: begun() == [True, True, False, False])
    fleet.open_gate(gates[1])
    until(lambda: begun() == [True, True, True, False])
    (progress,) = run.map_progress()
    assert (progress.total, progress.started, progress.completed, progress.failed) == (4, 3, 1, 0)
    for gate in gates:
        fleet.open_gate(gate)
    assert run.result(PATIENCE) == [None] * 4


def test_it_stops_at_the_first_failure_or_collects(fleet):
    body = task(boom, when=ref("item") == 1) >> task(echo, ref("item"))
    run, error = fleet.failure(map_(range(9), body, concurrency=1), attempts=1)
    assert (error.message, error.item, run.map_progress()[0].started) == ("MAP item 1 failed: boom", (1,), 2)
    collected = fleet.result(map_(range(3), body, on_error="collect"), attempts=1)
    assert [(each["ok"], each["value"], each["error"] and each["error"]["type"]) for each in collected] == [
        (True, 0, None),
        (False, None, "ValueError"),
        (True, 2, None),
    ]


def test_a_long_map_puts_only_its_window_in_flight(fleet, tag):
    run = fleet.durable.start(
        sql("SELECT generate_series(1, 50000) AS n").named("all")
        >> map_(ref("all"), task(gated, tag).set(queue="other"), concurrency=2)
    )
    until(lambda: len(fleet.marks(tag)) == 2)
    assert sorted(wait.item for wait in run.waits()) == [(0,), (1,)]
    assert run.map_progress()[0].total == 50_000
    run.cancel()
    fleet.open_gate(tag)
