"""A canvas is one run."""

import celery
import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError
from celery.result import GroupResult, result_from_tuple

from pgdurable_celery import RunNotFound
from tests.support.waiting import PATIENCE, until


def steps(run):
    return [
        (node.query.split('"')[3], node.inferred_status) for node in run.nodes() if node.node_type == "TASK"
    ]


def test_every_id_of_a_canvas_finds_its_run_from_the_start(own_fleet):
    fleet = own_fleet()
    t = fleet.t
    result = (
        t.add.s(1, 2) | group(t.add.s(10), t.add.s(20) | t.add.s(1)) | t.total.s() | t.add.s(100)
    ).delay()
    (run,) = fleet.durable.list()
    header = result.parent.parent
    assert {
        fleet.run_of(each).id for each in (result, result.parent, header, *header.results, header.parent)
    } == {run.id}
    assert [name for name, _ in steps(run)] == ["add"] * 4 + [
        "pgdurable.chord_error",
        "pgdurable.chord",
        "total",
        "add",
    ]
    fleet.worker()
    assert (result.get(PATIENCE), run.result(PATIENCE), header.get(PATIENCE)) == (137, 137, [13, 24])
    assert [status for _, status in steps(run)] == ["completed"] * 4 + ["skipped"] + ["completed"] * 3
    assert fleet.value("SELECT count(*) FROM df.instances") == 1


def test_calls_of_one_shape_share_a_graph(fleet, t):
    ids = [fleet.run_of((t.add.s(number, 1) | t.add.s(number)).delay()).id for number in range(3)]
    assert fleet.value("SELECT count(DISTINCT graph_id) FROM df._runs WHERE id = ANY (%s)", ids) == 1


def test_a_group_can_be_saved_and_restored(fleet, t):
    result = group(t.add.s(number, number) for number in range(4)).delay()
    result.save()
    result.get(PATIENCE)
    assert GroupResult.restore(result.id, app=fleet.app).get(PATIENCE) == [0, 2, 4, 6]
    assert result_from_tuple(result.as_tuple(), fleet.app).get(PATIENCE) == fleet.run_of(result).result(
        PATIENCE
    )


@pytest.mark.parametrize("asks_late", [False, True])
def test_a_chain_is_resumed_where_it_stopped(fleet, t, tag, asks_late):
    result = chain(t.marked.s(tag=tag, note=5), t.fails.s(tag=f"{tag} f", times=1), t.add.s(1)).delay()
    run = fleet.run_of(result)
    if asks_late:  # It then reads the failure by its key, and leaves the published copy unread.
        run.wait(PATIENCE)
    with pytest.raises(ValueError, match="no luck"):
        result.get(PATIENCE)
    assert (run.wait(PATIENCE), steps(run)) == (
        "failed",
        [("marked", "completed"), ("fails", "failed"), ("add", "skipped")],
    )
    run.resume()
    assert (fleet.app.AsyncResult(result.id).get(PATIENCE), run.result(PATIENCE), fleet.marks(tag)) == (
        6,
        6,
        ["5"],
    )


@pytest.mark.parametrize("has_group_as_body", [False, True])
def test_a_chord_is_resumed_where_it_stopped(fleet, t, tag, has_group_as_body):
    body = (
        group(t.total.s(), t.total.s())
        if has_group_as_body
        else t.total.s().on_error(t.on_error.s(tag=f"{tag} e"))
    )
    result = chord([t.marked.s(tag=tag, note=5), t.fails.s(tag=f"{tag} f", times=1)], body).delay()
    run = fleet.run_of(result)
    assert (run.wait(PATIENCE), run.refresh().error.type) == ("failed", "ValueError")
    if not has_group_as_body:
        assert (type(result.result), fleet.marks(f"{tag} e")) == (ChordError, ["ChordError"])
    fleet.durable.resume(ids=[run])
    assert has_group_as_body or fleet.app.AsyncResult(result.id).get(PATIENCE) == 6
    assert (run.result(PATIENCE), fleet.marks(tag)) == ([6, 6] if has_group_as_body else 6, ["5"])


def test_a_member_that_is_killed_at_its_time_limit_fails_its_chord(fleet, t):
    result = chord([t.add.s(1, 1), t.too_slow.s()], t.total.s()).delay()
    assert (fleet.end_of(result), type(result.result), "TimeLimitExceeded" in str(result.result)) == (
        "failed",
        ChordError,
        True,
    )


def test_a_chord_that_celery_would_leave_waiting_fails(fleet, t):
    result = chord([t.add.s(1, 1), t.ignores.s()], t.total.s()).delay()
    assert (
        fleet.end_of(result),
        "only 1 of the chord's 2 members" in fleet.run_of(result).info.error.message,
    ) == ("failed", True)


def test_a_replacement_stays_in_the_run(fleet, t):
    result = chord([t.fans_out.s(3) | t.add.s(100), t.fans_out.s(2)], t.total.s()).delay()
    assert (result.get(PATIENCE), fleet.run_of(result).result(PATIENCE)) == (108, 108)


def test_a_later_step_goes_where_its_own_apply_async_sends_it_and_when(fleet, t, tag):
    result = (t.add.s(1, 1) | t.add.s(1).set(countdown=0.2) | t.own_base.s(tag=tag)).delay()
    assert (result.get(PATIENCE), fleet.marks(tag)) == ("other", ["sent own_base"])


def test_a_result_reaches_the_next_step_by_its_serializer(t):
    assert (t.makes.s(3) | t.pickled.s()).delay().get(PATIENCE) == "range(0, 3)"


def test_chunks_and_maps(fleet, t):
    chunked, mapped = (
        t.add.chunks(zip(range(5), range(5), strict=True), 2).apply_async(),
        t.total.map([[1], [2, 3]]).delay(),
    )
    assert (chunked.get(PATIENCE), mapped.get(PATIENCE)) == ([[0, 2], [4, 6], [8]], [1, 5])
    assert (fleet.end_of(chunked), fleet.end_of(mapped)) == ("completed", "completed")


def test_a_link_is_a_run_of_its_own(fleet, t, tag):
    link = t.marked.s(tag=tag, note="linked")
    linked = link.freeze()
    result = t.add.apply_async((1, 2), link=link)
    assert linked.get(PATIENCE) == 3
    assert fleet.run_of(linked).id != fleet.run_of(result).id


def test_only_the_adopted_tasks_of_a_mixed_canvas_are_runs(fleet, t):
    result = (t.add.s(1, 2) | t.left_out.s() | t.marked.s(tag="mixed")).delay()
    assert (result.get(PATIENCE), fleet.end_of(result), fleet.end_of(result.parent.parent)) == (
        [3, None],
        "completed",
        "completed",
    )
    with pytest.raises(RunNotFound):
        fleet.run_of(result.parent)
    mixed = chord([t.add.s(1, 2), t.left_out.s()], t.marked.s(tag="mixed")).delay()
    assert mixed.get(PATIENCE) == [3, [None]]


def test_what_joins_an_adopted_chord_is_adopted_or_refused(fleet, t):
    assert chord([t.swaps.s("left_out")], t.marked.s(tag="joins")).delay().get(PATIENCE) == [[["in a run"]]]
    refused = chord([t.swaps.s("foreign.add")], t.total.s()).delay()
    assert (fleet.end_of(refused), fleet.run_of(refused).info.error.type) == ("failed", "Refused")


def test_a_canvas_that_is_too_large_for_one_graph(fleets):
    fleet = fleets(0.25)
    t = fleet.t
    long = chain(t.add.s(0, 1), *[t.add.s(1) for _ in range(204)]).delay()
    wide = chord((t.add.s(number, 0) for number in range(1100)), t.total.s()).delay()
    assert (fleet.run_of(wide).result(140), fleet.run_of(long).result(PATIENCE)) == (sum(range(1100)), 205)


def test_a_pause_holds_the_rest_of_a_chain(fleet, t, tag):
    result = (t.gated.s(tag=tag) | t.add.s(1)).delay()
    run = fleet.run_of(result)
    until(lambda: fleet.marks(tag))
    run.pause()
    fleet.open_gate(tag)
    until(lambda: [each.waits_for for each in run.waits()] == ["resume"])
    run.resume()
    assert result.get(PATIENCE) == 2


def test_a_header_that_holds_groups(t):
    def ending_in_a_group(number):
        return t.add.s(number, 0) | group(t.add.s(1), t.add.s(2))

    result = chord(
        [t.add.s(1, 1), ending_in_a_group(10), t.add.s(2, 2), ending_in_a_group(20)], t.marked.s(tag="nested")
    ).delay()
    assert result.get(PATIENCE) == [2, [11, 12], 4, [21, 22]]


COLLECT_GARBAGE_ONLY_WHILE_SUBSCRIBING = """
import gc, redis
gc.disable()
send = redis.Connection.send_command
def collect_and_send(connection, *args, **options):
    if args[0] == "SUBSCRIBE":
        gc.collect()
    return send(connection, *args, **options)
redis.Connection.send_command = collect_and_send
"""


def test_a_chord_closes_while_the_results_of_an_earlier_one_are_collected(own_fleet):
    """A result unsubscribes when it is collected. That deadlocks the versions of redis-py that we exclude."""
    fleet = own_fleet()
    fleet.worker(concurrency=1, setup=COLLECT_GARBAGE_ONLY_WHILE_SUBSCRIBING)
    t = fleet.t
    for _ in range(2):
        header = [
            t.add.s(1, 1) | group(t.add.s(1), t.add.s(2)),
            t.add.s(0, 0) | group(t.add.s(5), t.add.s(6)),
        ]
        assert fleet.run_of(chord(header, t.add.si(1, 2)).delay()).result(PATIENCE) == 3


def test_a_chord_of_signatures_that_name_no_app(fleet):
    before = celery._state._tls.current_app
    fleet.app.set_current()
    try:
        result = chord(
            [celery.signature("add", (1, 1)), celery.signature("add", (2, 2))], celery.signature("total")
        )()
    finally:
        celery._state._tls.current_app = before
    assert (result.get(PATIENCE), fleet.run_of(result).result(PATIENCE)) == (6, 6)


def test_a_revoked_member_fails_a_chord_that_the_backend_counts(t):
    result = chord([t.add.s(1, 1), t.add.s(2, 2).set(countdown=3600)], t.left_out.s())()
    result.parent.results[1].revoke()
    assert (until(result.ready), type(result.result)) == (True, ChordError)
