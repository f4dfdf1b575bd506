"""Lineage stamps, the fence, and the statuses inferred from them."""

import json
import signal

from pgdurable_celery import if_, join, loop, race, ref, sleep, sql, task, wait_for_signal
from tests.support.site import by_name, statuses, wait_until_running
from tests.support.tasks import echo, gated
from tests.support.waiting import PATIENCE, until


def step(name, text="SELECT 1"):
    return sql(text).named(name)


def stamps(run):
    return {
        name: node.status_details and node.status_details["execution_id"]
        for name, node in by_name(run).items()
    }


def test_every_transition_is_stamped_through_nested_loops_and_branches(fleet):
    inner = loop(step("work"), ref("loop.index") < 2, min_interval=0).named("inner")
    branch = (step("first") >> inner).named("branch")
    run = fleet.durable.start(
        loop(
            join(branch, wait_for_signal("go").named("wait")).named("join") >> step("last"), min_interval=0
        ).named("outer")
    )
    run.signal("go")
    ids = {name: node.node_id for name, node in by_name(run).items()}
    in_branch = f"{run.id}::2::{ids['branch']}::1"
    expected = {
        "outer": f"{run.id}::2",
        "join": f"{run.id}::2",
        "wait": f"{run.id}::2::{ids['wait']}::1",
        "branch": in_branch,
        "first": in_branch,
        "inner": f"{in_branch}::{ids['inner']}::3",
        "work": f"{in_branch}::{ids['inner']}::3",
        "last": f"{run.id}::1",
    }
    until(lambda: stamps(run) == expected and statuses(run)["branch"] == "completed")
    stored = "SELECT status, status_details FROM df.nodes WHERE instance_id = %s AND id = %s"
    assert fleet.rows(stored, run.id, ids["wait"]) == [("running", {"execution_id": expected["wait"]})]


def test_the_fence_drops_an_older_generation_and_never_reopens_a_terminal_status(fleet):
    run = fleet.durable.start(loop(step("work") >> wait_for_signal("go"), min_interval=0))
    run.signal("go")
    until(lambda: stamps(run)["work"] == f"{run.id}::2" and statuses(run)["work"] == "completed")

    def write(generation, status):
        row = {
            "node": 3,
            "item": [],
            "generation": [generation],
            "stamp": f"{run.id}::{generation}",
            "status": status,
        }
        passed = fleet.value("SELECT df._write_executions(%s, %s)", run.id, json.dumps([row]))
        return passed, by_name(run)["work"].status, stamps(run)["work"]

    assert write(1, "failed") == (0, "completed", f"{run.id}::2")
    assert write(2, "running") == (0, "completed", f"{run.id}::2")
    assert write(10, "running") == (1, "running", f"{run.id}::10")


def test_a_task_that_returns_in_a_later_iteration_changes_nothing(fleet, tag):
    slow = if_(
        ref("loop.index") == 0,
        task(gated, tag, "stale").named("slow"),
        wait_for_signal("never").named("other"),
    )
    run = fleet.durable.start(loop(race(slow, wait_for_signal("go")), min_interval=0))
    until(lambda: fleet.marks(tag))
    run.signal("go")
    wait_until_running(run, "other")
    before = run.nodes()
    fleet.open_gate(tag)
    until(lambda: fleet.heard("ended", run=run.id, task="gated"))
    assert run.nodes() == before


def test_a_frozen_worker_that_lost_its_lease_is_fenced(own_fleet, tag):
    fleet = own_fleet(lease=1)
    frozen = fleet.worker(concurrency=1)
    run = fleet.durable.start(task(gated, tag) >> f"INSERT INTO marks (tag) VALUES ('after {tag}')")
    until(lambda: fleet.marks(tag))
    frozen.send(signal.SIGSTOP)
    fleet.open_gate(tag)
    fleet.worker(concurrency=1)
    run.result(PATIENCE)
    frozen.send(signal.SIGCONT)
    until(lambda: fleet.heard("ended", task="gated", worker="w0@test"))
    assert [each.worker for each in run.attempts() if not each.error] == ["w1@test", "w1@test"]
    assert len(fleet.marks(f"after {tag}")) == 1


def test_an_untaken_arm_reads_skipped_while_the_other_runs(fleet):
    run = fleet.durable.start(
        if_("SELECT true", wait_for_signal("go").named("taken"), step("a") >> step("b")).named("if")
    )
    wait_until_running(run, "taken")
    nodes = by_name(run)
    for name in "ab":
        found = nodes[name]
        assert (found.status, found.status_details, found.inferred_status) == ("pending", None, "skipped")
        assert found.inferred_status_from_ancestor_id == nodes["if"].node_id


def test_the_right_side_of_a_failed_sequence_reads_skipped(fleet):
    run, _ = fleet.failure((step("bad", "SELECT 1 / 0") >> step("after")).named("all"), attempts=1)
    assert statuses(run) == {"all": "failed", "bad": "failed", "after": "skipped"}
    assert by_name(run)["after"].inferred_status_from_ancestor_id == "00000001"
    assert "division by zero" in by_name(run)["bad"].result


def test_race_losers_read_skipped_loop_or_not(fleet):
    losers = race(
        sleep(600).named("sleep"), loop(wait_for_signal("never").named("body")).named("loop"), step("winner")
    )
    run = fleet.durable.start(losers >> wait_for_signal("go").named("after"))
    wait_until_running(run, "after")
    assert statuses(run) == {
        "sleep": "skipped",
        "loop": "skipped",
        "body": "skipped",
        "winner": "completed",
        "after": "running",
    }
    assert by_name(run)["loop"].status == "running"


def test_nodes_of_an_earlier_iteration_read_pending(fleet):
    run = fleet.durable.start(loop(wait_for_signal("go").named("wait") >> step("work"), min_interval=0))
    run.signal("go")
    until(lambda: stamps(run)["wait"] == f"{run.id}::2")
    work = by_name(run)["work"]
    assert (work.status, work.inferred_status, work.inferred_status_from_ancestor_id) == (
        "completed",
        "pending",
        "00000002",
    )


def test_a_node_reports_a_fraction_as_its_run_does(fleet):
    run = fleet.durable.start(task(echo, {"share": 0.1}))
    assert run.result(PATIENCE) == run.nodes()[0].result == {"share": 0.1}


def test_explain_draws_the_inferred_statuses(fleet):
    run = fleet.durable.start(
        step("n", "SELECT 7")
        >> if_("SELECT $n > 3", sleep(0), wait_for_signal("wake", 9))
        >> join("SELECT 1", "SELECT 2"),
        label="seven",
    )
    run.wait(PATIENCE)
    assert [line.rstrip() for line in run.explain().splitlines()] == [
        f"Instance: {run.id} (seven)",
        "Status:   ✓ Completed",
        'Output:   [{"rows":[{"?column?":1}],"row_count":1},{"rows":[{"?colu...',
        "",
        "SQL: SELECT 7 |=> 'n' ✓",
        "→ IF ✓",
        "    ? condition:",
        "      └─SQL: SELECT $n > 3 ✓",
        "    ✓ then:",
        "      └─SLEEP 0s ✓",
        "    ✗ else:",
        "      └─SIGNAL 'wake' (9s) ⊘",
        "→ JOIN (2) ✓",
        "    ║ branch 1:",
        "      ├─SQL: SELECT 1 ✓",
        "    ║ branch 2:",
        "      └─SQL: SELECT 2 ✓",
    ]
    assert fleet.value("SELECT df.explain(%s)", run.id) == run.explain()
