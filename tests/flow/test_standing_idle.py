"""No limit stands idle, is exceeded or starves a waiter because of what other runs do."""

import pytest

from pgdurable_celery import Limit, child, fail, race, ref, task, wait_for_signal
from tests.flow.conftest import waits_for_limit
from tests.support import tasks
from tests.support.site import insert, rows_about, wait_until_running
from tests.support.waiting import PATIENCE, until

NEVER = wait_for_signal("never").named("never")


def holding(fleet, limit):
    run = fleet.durable.start(wait_for_signal("go").named("go").limit(limit))
    wait_until_running(run, "go")
    return run


@pytest.mark.parametrize("is_structure", [False, True])
@pytest.mark.parametrize("how", ["paused", "being paused", "cancelled"])
def test_waiters_that_may_not_start_hold_up_no_other(fleet, one, tag, how, is_structure):
    """One a second would take longer than the test's patience."""
    holder, step = (
        holding(fleet, one),
        (insert(tag) >> insert(tag) if is_structure else insert(tag)).limit(one),
    )
    fleet.durable.start_many(step, range(100), label=tag)
    until(lambda: fleet.durable.limits(tag)[0].waiting == 100)
    with fleet.connect(autocommit=how != "being paused") as connection:
        (fleet.durable.cancel if how == "cancelled" else fleet.durable.pause)(
            label=tag, connection=connection
        )
        other = fleet.durable.start(insert("other").limit(one))
        holder.signal("go")
        assert (other.wait(PATIENCE), fleet.marks(tag)) == ("completed", [])


def test_work_that_needs_two_busy_limits_gets_its_turn(fleet, tag):
    first, second = (Limit(f"{tag} {number}", concurrency=1) for number in (1, 2))
    for limit, seconds in ((first, 0.05), (second, 0.07)):
        fleet.durable.set_limit(
            limit.name, concurrency=0
        )  # Or a slow machine would serve them as fast as they came.
        fleet.durable.start_many(task("timed", f"{tag} others", seconds).limit(limit), range(150))
    until(lambda: len([each for each in fleet.durable.limits() if each.waiting == 150]) == 2)
    for limit in (first, second):
        fleet.durable.reset_limit(limit.name)
    both = fleet.durable.start(insert(f"{tag} others", "both").limit(first, second), priority=-10)
    began = len(fleet.marks(f"{tag} others"))
    assert both.wait(PATIENCE) == "completed"
    assert fleet.marks(f"{tag} others").index("both") - began < 30


def test_a_reservation_for_a_limit_that_stays_full_runs_out(fleet, tag):
    first, second = (Limit(f"{tag} {number}", concurrency=1) for number in (1, 2))
    holder = holding(fleet, first)
    both = fleet.durable.start(insert(tag).limit(first, second))
    for taken in (second, first):
        waits_for_limit(both)
        holder, last = holding(fleet, taken), holder
        last.signal("go")
        until(lambda taken=taken: waits_for_limit(both).detail.startswith(taken.rule.name))
    assert fleet.result(task(tasks.echo, 1).limit(second)) == 1
    holder.signal("go")
    assert both.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("depth", [1, 2])
def test_an_erased_run_keeps_its_place_while_its_childs_task_runs(fleet, one, tag, depth):
    graph = task(tasks.gated, tag)
    for _ in range(depth):
        graph = child(graph)
    run = fleet.durable.start((graph >> "SELECT 1").limit(one))
    until(lambda: fleet.marks(tag))
    assert run.delete(cancel=True)
    following = fleet.durable.start(insert(tag, "next").limit(one))
    assert is_kept_waiting(fleet, following)
    fleet.open_gate(tag)
    assert following.wait(PATIENCE) == "completed"
    until(lambda: not rows_about(fleet, [run.id]))


def is_kept_waiting(fleet, run):
    """Errands go first, so by the end of some later runs they have all had their turn."""
    for _ in range(3):
        fleet.hurry("kind = 'errand'")
        fleet.result("SELECT 1")
    return run.status() == "running" and waits_for_limit(run)


@pytest.mark.parametrize("parent_has_undo", [True, False])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("how", ["cancel", "fail"])
def test_a_child_is_undone_first_and_inside_its_parents_limit(fleet, one, tag, how, depth, parent_has_undo):
    undo = task(tasks.mark, f"{tag} undoing") >> wait_for_signal("undo") >> insert(tag, "undo child")
    graph = insert(tag, "child").compensate(undo) >> NEVER
    for _ in range(depth):
        graph = child(graph)
    first = (
        insert(tag, "parent").compensate(insert(tag, "undo parent"))
        if parent_has_undo
        else insert(tag, "parent")
    )
    run = fleet.durable.start(
        (first >> race(graph, wait_for_signal("fail") >> fail("no"))).limit(one), tags={"test": tag}
    )
    until(lambda: "child" in fleet.marks(tag))
    run.cancel() if how == "cancel" else run.signal("fail")
    until(lambda: fleet.marks(f"{tag} undoing"))
    # The parent's advance is put off for a moment if it meets the child's.
    until(lambda: [each.waits_for for each in run.waits()] == ["child"] * parent_has_undo)

    following = fleet.durable.start(insert(tag, "next").limit(one))
    assert is_kept_waiting(fleet, following)
    fleet.durable.signal("undo", tags={"test": tag})
    assert following.wait(PATIENCE) == "completed"
    assert fleet.marks(tag) == ["parent", "child", "undo child", *["undo parent"] * parent_has_undo, "next"]


def test_a_paused_run_that_ends_leaves_no_child_paused(fleet, tag):
    losing = child(
        insert(tag).compensate(wait_for_signal("undo").named("undo") >> insert(tag, "undone")) >> NEVER
    )
    run = fleet.durable.start(race(losing, wait_for_signal("win")) >> task(tasks.gated, f"{tag} last"))
    until(lambda: fleet.marks(tag))
    run.signal("win")
    until(lambda: fleet.marks(f"{tag} last"))
    (loser,) = fleet.durable.list(parent=run)
    run.pause()
    loser.signal("undo")
    fleet.open_gate(f"{tag} last")
    assert (run.wait(PATIENCE), loser.wait(PATIENCE), fleet.marks(tag)) == (
        "completed",
        "cancelled",
        ["", "undone"],
    )


def test_keys_that_are_in_use_are_not_read_again_and_again(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    per_run = Limit("each", concurrency=1, per=ref("input"))
    runs = fleet.durable.start_many(wait_for_signal("go").limit(per_run), range(20))
    until(lambda: sum(each.in_use for each in fleet.durable.limits()) == 20)
    look = "SELECT df._forget_buckets('default', 100)"
    fleet.value(look)
    assert fleet.value(look) == 0
    runs[0].signal("go")
    until(lambda: fleet.value(look) == 0 and len(fleet.durable.limits()) == 19)
