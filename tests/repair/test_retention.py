"""A run is purged only with its whole family."""

import pytest

from pgdurable_celery import child, fail, loop, task, wait_for_signal
from tests.support import tasks
from tests.support.site import cli, insert
from tests.support.waiting import PATIENCE, until


def grow_old(fleet, *runs):
    """Returns the runs that outlast a purge."""
    ids = [run.id for run in runs]
    fleet.rows("UPDATE df._runs SET ended_at = ended_at - interval '2 days' WHERE id = ANY (%s)", ids)
    assert cli(fleet.url, "purge", "--older-than", "1d").exit_code == 0
    return [run for run in runs if fleet.value("SELECT df.status(%s)", run.id)]


def test_a_parent_that_has_waited_past_the_retention_resumes_its_child(fleet, tag):
    steps = insert(tag, "charge") >> task(tasks.flaky, f"ship {tag}", 1)
    parent = fleet.durable.start(child(child(steps)) & wait_for_signal("go"), attempts=1)
    (middle,) = until(lambda: fleet.durable.list(parent=parent, status="failed"))
    (inner,) = fleet.durable.list(parent=middle)
    assert grow_old(fleet, middle, inner) == [middle, inner]
    parent.signal("go")
    assert parent.wait(PATIENCE) == "failed"
    assert parent.resume().wait(PATIENCE) == "completed"
    assert fleet.marks(tag) == ["charge"]

    assert grow_old(fleet, inner, middle) == [inner, middle]
    assert grow_old(fleet, parent, middle, inner) == []


@pytest.mark.parametrize("is_child", [False, True])
def test_a_failed_undo_is_kept_until_it_is_deleted_by_hand(fleet, tag, is_child):
    graph = insert(tag).compensate(fail("no refund")) >> fail("on purpose")
    root = fleet.durable.start(child(graph) if is_child else graph)
    root.wait(PATIENCE)
    family = [root, *fleet.durable.list(parent=root)]
    assert grow_old(fleet, *family) == family
    assert family[-1].delete()
    assert grow_old(fleet, *family) == []


def test_an_endless_runs_signal_keys_follow_the_retention(own_fleet):
    fleet = own_fleet(retention=1)
    run = fleet.durable.start(loop(wait_for_signal("go"), min_interval=0))
    assert (run.signal("go", key="click"), run.signal("go", key="click")) == (True, False)
    fleet.worker(concurrency=1)
    until(lambda: not fleet.rows("TABLE df._signal_keys"))
    assert run.status() == "running"
