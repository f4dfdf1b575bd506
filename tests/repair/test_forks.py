"""A fork and its original share what was done before it."""

import pytest

from pgdurable_celery import child, fail, race, seq, wait_for_signal
from tests.support.site import insert, wait_until_running
from tests.support.waiting import PATIENCE, until


def undoable(tag, name):
    return insert(tag, name).named(name).compensate(insert(tag, f"undo {name}"))


def waiting(fleet, tag):
    ending = race(wait_for_signal("go").named("go"), wait_for_signal("fail") >> fail("on purpose"))
    run = fleet.durable.start(undoable(tag, "a") >> undoable(tag, "b") >> ending, tags={"test": tag})
    wait_until_running(run, "go")
    return run


def ends(run, how):
    run.cancel() if how == "cancel" else run.signal(how)
    assert run.wait(PATIENCE) == {"cancel": "cancelled", "fail": "failed", "go": "completed"}[how]


@pytest.mark.parametrize("how", ["cancel", "fail"])
@pytest.mark.parametrize("first", ["original", "fork"])
def test_a_shared_step_is_undone_once_by_the_last_run_to_give_it_up(fleet, tag, how, first):
    original = waiting(fleet, tag)
    one, other = (original, original.fork())[:: 1 if first == "original" else -1]
    ends(one, how)
    assert fleet.marks(tag) == ["a", "b"]
    ends(other, how)
    assert fleet.marks(tag) == ["a", "b", "undo b", "undo a"]


def test_a_cancel_in_the_forks_own_transaction_undoes_only_what_the_fork_does_again(fleet, tag):
    original = waiting(fleet, tag)
    with fleet.connect() as connection:
        fork = original.fork("b", connection=connection)
        original.cancel(connection=connection)
    assert original.wait(PATIENCE) == "cancelled"
    ends(fork, "go")
    assert sorted(fleet.marks(tag)) == ["a", "b", "b", "undo b"]


def test_a_step_stays_once_a_run_has_completed_with_it_even_after_that_is_erased(fleet, tag):
    original = waiting(fleet, tag)
    ends(fork := original.fork(), "go")
    fork.delete()
    ends(original, "cancel")
    assert fleet.marks(tag) == ["a", "b"]


def test_runs_that_are_cancelled_together_undo_it_once(fleet, tag):
    runs = [waiting(fleet, tag)]
    for _ in range(3):
        wait_until_running(fork := runs[-1].fork(), "go")
        runs.append(fork)
    fleet.durable.cancel(tags={"test": tag})
    assert {run.wait(PATIENCE) for run in runs} == {"cancelled"}
    assert fleet.marks(tag) == ["a", "b", "undo b", "undo a"]


def test_an_original_that_is_cancelled_without_its_undo_leaves_that_to_the_fork(fleet, tag):
    original = waiting(fleet, tag)
    fork = original.fork()
    original.cancel(undo=False)
    ends(fork, "fail")
    assert fleet.marks(tag) == ["a", "b", "undo b", "undo a"]


@pytest.mark.parametrize("second", ["fork", "fork at once", "another run"])
def test_a_keyed_child_goes_to_the_run_that_still_waits_for_it(fleet, tag, second):
    graph = child(undoable(tag, "a") >> wait_for_signal("go"), key=tag).named("child")
    original = fleet.durable.start(graph)
    until(lambda: fleet.marks(tag))
    with fleet.connect(autocommit=second != "fork at once") as connection:
        other = (
            fleet.durable.start(graph) if second == "another run" else original.fork(connection=connection)
        )
        if connection.autocommit:
            until(lambda: [each for each in other.waits() if each.waits_for == "child"])
        original.cancel(connection=connection)
    until(lambda: fleet.durable.list(parent=other))
    assert fleet.durable.get(key=tag).signal("go")
    assert (other.wait(PATIENCE), original.status(), fleet.marks(tag)) == ("completed", "cancelled", ["a"])


def test_a_fork_has_the_signals_and_their_keys(fleet):
    run = fleet.durable.start(
        seq(*(wait_for_signal(name).named(f"{name}{n}") for n, name in enumerate(["ok", "ok", "note"])))
    )
    run.signal("ok", 1, key="click")
    run.signal("note", "early", key="note")
    wait_until_running(run, "ok1")
    fork = run.fork()
    assert not fork.signal("ok", 1, key="click")
    assert fork.signal("ok", 2, key="another click")
    assert (fork.result(PATIENCE)["data"], fork.value("ok1")["data"]) == ("early", 2)
