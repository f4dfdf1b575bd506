from pgdurable_celery import Limit, child, ref, task
from tests.support.site import sized
from tests.support.waiting import PATIENCE, until


def test_a_lower_priority_goes_first_and_children_inherit_it(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    mark = task("mark", tag, ref("input"))
    usual, late = (fleet.durable.workflow(str(priority), mark, priority=priority) for priority in (0, 9))
    runs = [late.start("late"), *usual.start_many(["usual"] * 20), late.start("early", priority=-1)]
    runs.append(fleet.durable.start(child(child(mark >> mark, "child")), priority=-2))
    runs.append(
        fleet.durable.get(
            fleet.value(
                "SELECT df.start_with(df.task('mark', jsonb_build_array(%s::text, 'sql')), priority => -3)",
                tag,
            )
        )
    )
    fleet.worker(concurrency=1)
    assert {run.wait(PATIENCE) for run in runs} == {"completed"}
    assert fleet.marks(tag) == ["sql", "child", "child", "early", *["usual"] * 20, "late"]


def test_a_tenant_with_one_run_does_not_wait_for_anothers_backlog(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    step = task("mark", tag, ref("input"))
    roomy = Limit("roomy", concurrency=100)
    flows = [
        fleet.durable.workflow(str(n), graph, fair_by=ref("input"))
        for n, graph in enumerate([step, (step >> "SELECT 1").limit(roomy)])
    ]
    for _ in range(sized(50, 1)):
        for flow in flows:
            flow.start_many(["large"] * 1000)
    runs = [flows[0].start("small"), flows[1].start("other"), fleet.durable.start(step, "none")]
    fleet.worker(concurrency=1)
    until(lambda: {run.status() for run in runs} == {"completed"})
    assert {"small", "other", "none"} <= set(fleet.marks(tag)[:12])


def test_values_take_turns(own_fleet, tag):
    fleet = own_fleet()
    flow = fleet.durable.workflow("fair", task("mark", tag, ref("input")), fair_by=ref("input"))
    runs = flow.start_many([*"a" * 10, *"b" * 10, *"c" * 10])
    fleet.worker(concurrency=1)
    assert {run.wait(PATIENCE) for run in runs} == {"completed"}
    marks = fleet.marks(tag)
    assert all(set(marks[at : at + 6]) == set("abc") for at in range(18))
