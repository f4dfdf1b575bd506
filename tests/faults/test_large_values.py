"""A large value is stored once, and is whole wherever it is read."""

import json
import secrets

import psutil

from pgdurable_celery import child, for_each, if_, loop, ref, seq, sql, task
from pgdurable_celery.graph.envelope import to_envelope
from tests.support import tasks
from tests.support.waiting import PATIENCE, until

MB = 10**6
STORED = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relnamespace = 'df'::regnamespace AND relkind = 'r'"
LENGTH = "@app.task(name='length')\ndef length(text, _): return len(text)"


def noise(size):
    """It does not compress."""
    return secrets.token_hex(size // 2)


def fleet_for_large_values(own_fleet, **settings):
    fleet = own_fleet(max_result_bytes=16 * MB, **settings)
    (process,) = psutil.Process(fleet.worker(setup=LENGTH, concurrency=1).pid).children()
    return fleet, process


def peak_of(process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return 1000 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def test_a_value_that_goes_through_several_steps_is_stored_once(own_fleet, run_ahead):
    fleet, _ = fleet_for_large_values(own_fleet, run_ahead=run_ahead)
    given, before = noise(4 * MB), fleet.value(STORED)
    run = fleet.durable.start(
        seq(task(tasks.echo, ref("input")).named("a"), tasks.echo.s(), task(tasks.echo, ref("a"))), given
    )
    assert run.result(PATIENCE) == given
    assert fleet.value(STORED) - before < 5 * MB
    assert {node.result for node in run.nodes()} == {given}
    readers = "df.result(id), output, (SELECT min(result) FROM df.instance_nodes(id))"
    assert set(fleet.rows(f"SELECT {readers} FROM df.runs")[0]) == {json.dumps(given)}


def test_a_large_result_outlasts_a_resume_and_reaches_a_parent(own_fleet):
    fleet, _ = fleet_for_large_values(own_fleet)
    large = sql("SELECT repeat('x', 2000000) AS text")
    gate = "SELECT 1 / count(*) FROM marks"
    run, _ = fleet.failure(
        seq(child(large).named("large"), gate, "SELECT length($large.text) AS n"), attempts=1
    )
    fleet.open_gate("any")
    assert run.resume().result(PATIENCE) == [{"n": 2 * MB}]
    fleet.rows("DELETE FROM df.instances")
    assert fleet.rows("SELECT FROM df._values UNION ALL SELECT FROM df._graphs") == []


def test_a_loop_keeps_only_the_large_values_of_its_last_iterations(own_fleet):
    fleet, _ = fleet_for_large_values(own_fleet)
    body = sql("SELECT repeat('x', 1100000) || $loop.index AS text")
    assert fleet.result(loop(body, ref("loop.index") < 20, min_interval=0))[0]["text"].endswith("x20")
    assert fleet.value("SELECT count(*) FROM df._values") <= 6


def test_items_that_share_a_large_input_do_not_each_copy_it(own_fleet):
    fleet, process = fleet_for_large_values(own_fleet)
    before = fleet.value(STORED)
    body = task("length", ref("input"), ref("item")) & if_(ref("item") < 2, "SELECT length($input), $item")
    run = fleet.durable.start(for_each(range(12), body, concurrency=12), noise(12 * MB))
    assert run.result(140)["completed"] == 12
    assert json.dumps(run.nodes()[2].result) == str(12 * MB)
    assert (peak_of(process) < 400 * MB, fleet.value(STORED) - before < 15 * MB) == (True, True)


def test_waiting_runs_do_not_fill_a_slots_memory(own_fleet):
    fleet, process = fleet_for_large_values(own_fleet)
    fleet.rows("""SELECT df.start_with(df.wait_for_signal('go'), rows) FROM generate_series(1, 32),
                  (SELECT jsonb_agg(jsonb_build_object('n', n)) FROM generate_series(1, 120000) n) given(rows)""")
    until(lambda: fleet.count("running") == 32)
    assert process.memory_info().rss < 300 * MB


def test_nested_children_grow_the_graph_in_proportion(fleet):
    graph, written = sql("SELECT '\"' AS quote"), "$$SELECT '\"' AS quote$$"
    for _ in range(12):
        graph, written = child(graph), f"df.child({written})"
    assert max(len(to_envelope(graph)), len(fleet.value(f"SELECT {written}"))) < 3000
    assert fleet.result(graph) == fleet.start_sql(written).result(PATIENCE) == [{"quote": '"'}]
