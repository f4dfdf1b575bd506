"""What adoption is for."""

import pytest
from celery import chord
from celery.exceptions import ChordError, WorkerLostError
from kombu.exceptions import OperationalError

from pgdurable_celery import DatabaseUnavailable
from pgdurable_celery.local.processes import free_port
from tests.support.waiting import PATIENCE, until


def test_a_task_whose_process_dies_is_run_again_only_with_acks_late(fleet, t, tag):
    late, early = (
        t.dies_late.delay(tag=f"{tag} late"),
        t.dies.apply_async((), {"tag": tag}, link_error=t.on_error.s(tag=f"{tag} e")),
    )
    assert (late.get(PATIENCE), fleet.marks(f"{tag} late")) == (1, ["began", "began"])
    with pytest.raises(WorkerLostError):
        early.get(PATIENCE)
    run = fleet.run_of(early)
    assert (run.wait(PATIENCE), run.refresh().error.type) == ("failed", "WorkerLost")
    assert (fleet.marks(tag), fleet.marks(f"{tag} e")) == (["began"], ["WorkerLostError"])
    run.resume()
    assert (run.result(PATIENCE), fleet.app.AsyncResult(early.id).result) == (1, 1)


def test_a_task_that_always_dies_fails_in_the_backend_too(own_fleet):
    fleet = own_fleet(max_deaths=2)
    fleet.worker()
    with pytest.raises(WorkerLostError, match="died 2 times"):
        fleet.t.always_dies.delay().get(PATIENCE)


def test_a_member_that_always_dies_fails_its_chord(own_fleet):
    fleet = own_fleet(max_deaths=2)
    fleet.worker()
    with pytest.raises(ChordError):
        chord([fleet.t.always_dies.s(), fleet.t.add.s(1, 1)], fleet.t.total.s()).delay().get(
            PATIENCE, follow_parents=False
        )


def test_a_death_after_the_result_is_stored_loses_neither_chain_nor_link(fleet, t, tag):
    head = t.dies_after.s(tag)
    head.link(t.marked.s(tag=f"{tag} link"))
    result = chord([head | t.add.s(10), t.dies_after.s(f"{tag} member")], t.total.s()).delay()
    assert (result.get(PATIENCE), fleet.end_of(result), fleet.marks(tag)) == (12, "completed", ["began"])
    until(lambda: fleet.marks(f"{tag} link"))


def test_a_death_is_not_hidden_by_an_older_result_with_its_id(fleet, t, tag):
    assert t.add.apply_async((1, 1), task_id=tag).get(PATIENCE) == 2
    assert fleet.end_of(t.dies.apply_async((), {"tag": tag}, task_id=tag)) == "failed"


def test_a_killed_worker(own_fleet):
    fleet = own_fleet(lease=2)
    worker, t = fleet.worker(), fleet.t
    result = chord([t.gated.s(tag="gate"), t.add.s(1, 1)], t.total.s()).delay()
    until(lambda: fleet.marks("gate") and result.parent[1].ready())
    fleet.restart(worker)
    assert (fleet.end_of(result), result.parent[0].state, result.state) == ("failed", "FAILURE", "FAILURE")
    fleet.open_gate("gate")
    fleet.run_of(result).resume()
    assert fleet.run_of(result).result(PATIENCE) == 3


def test_calls_and_chords_outlive_redis(own_redis, own_fleet, run_ahead):
    fleet = own_fleet(redis_url=own_redis.url, run_ahead=run_ahead)
    worker, t = fleet.worker(), fleet.t
    nested = t.add.s(0, 1) | chord([t.add.s(1), t.add.s(2)], t.total.s())
    result = chord([t.gated.s(tag="gate"), t.add.s(1, 1), nested], t.total.s()).delay()
    until(lambda: fleet.marks("gate") and result.parent[1].ready() and result.parent[2].ready())
    own_redis.process.kill()
    meanwhile = t.add.delay(2, 3).id
    fleet.open_gate("gate")
    until(lambda: "the result backend has not taken" in fleet.log())
    own_redis.process.start()

    def has_ended(task_id):
        if not worker.is_running:  # kombu may end a worker when Redis dies.
            fleet.restart(worker)
        return fleet.durable.get(task_id=task_id).status() == "completed"

    until(lambda: has_ended(result.id) and has_ended(meanwhile))
    fresh = fleet.client().app
    assert [
        fresh.AsyncResult(each).get(PATIENCE) for each in (result.id, result.parent[0].id, meanwhile)
    ] == [8, 1, 5]


def test_a_call_raises_while_the_database_is_away(own_fleet):
    fleet = own_fleet()
    t = fleet.client(database_url=f"postgresql://127.0.0.1:{free_port()}/none")
    with pytest.raises(OperationalError, match="the call was not stored") as raised:
        t.add.delay(1, 2)
    assert isinstance(raised.value, DatabaseUnavailable)
    with fleet.app.connection_for_write() as connection:
        assert not connection.default_channel.queue_declare("celery").message_count


def test_turning_it_on_and_off_needs_no_drain(own_fleet):
    fleet = own_fleet()
    on, off = fleet.t, fleet.client(adopt=())

    def send(t):
        return (t.add.s(1, 1) | chord([t.add.s(1), t.add.s(2)], t.total.s()) | t.add.s(1)).delay()

    results = [send(on), send(off)]
    worker = fleet.worker(adopt="")
    assert [each.get(PATIENCE) for each in results] == [8, 8]
    assert fleet.run_of(results[0]).result(PATIENCE) == 8
    worker.stop()
    queued = send(off)
    fleet.worker()
    assert (queued.get(PATIENCE), fleet.end_of(queued)) == (8, "completed")


def test_completed_runs_are_kept_for_result_expires_and_failed_ones_for_the_retention(own_fleet):
    fleet = own_fleet(celery={"result_expires": 1})
    failed = fleet.run_of(fleet.t.fails.delay(tag="f"))
    fleet.worker()
    failed.wait(PATIENCE)
    fleet.t.marked.delay(tag="done")
    until(lambda: fleet.marks("done") and [run.id for run in fleet.durable.list()] == [failed.id])
    assert fleet.rows("SELECT DISTINCT instance_id FROM df._tasks") == [(failed.id,)]
