"""Limits by cost, and `RetryAfter`."""

from decimal import Decimal

import pytest

from pgdurable_celery import Durable, Limit, map_, ref, sleep, sql, steps, task, wait_for_signal
from pgdurable_celery.testing import Harness
from tests.support import tasks
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until

SEATS, TOKENS = Limit("seats", concurrency=10), Limit("tokens", rate="100/m")
COST = ref("input")


@pytest.fixture
def workflows(site):
    with Harness.around(site.durable) as harness:
        yield harness


def holding(runs):
    return [bool(run.waits() and run.waits()[0].waits_for == "signal") for run in runs]


def test_a_large_one_is_not_overtaken(workflows, site):
    runs = [
        workflows.run(wait_for_signal("go").limit(SEATS, cost=COST), cost)
        for cost in (4, Decimal("3.2"), 9, 1, 1)
    ]
    assert (holding(runs), site.durable.limits()[0].in_use) == ([True, True, False, False, False], 8)
    workflows.signal(runs[0], "go")
    assert holding(runs) == [False, True, False, False, False]
    workflows.signal(runs[1], "go")
    assert holding(runs) == [False, False, True, True, False]
    for run in runs:
        run.cancel()
    workflows.skip(1)
    assert site.durable.limits()[0].in_use == 0


def test_room_that_was_kept_for_a_cancelled_one_is_used(workflows):
    runs = [workflows.run(wait_for_signal("go").limit(SEATS, cost=COST), cost) for cost in (5, 9, 1)]
    runs[1].cancel()
    workflows.drain()
    assert holding(runs) == [True, False, True]


def test_a_rate_counts_costs(workflows):
    work = workflows.stub("work")
    workflows.run(map_([60, 30, 90, 10, 5], task("work", ref("item")).limit(TOKENS, cost=ref("item"))))
    for done in ([60, 30], [60, 30, 90, 10], [60, 30, 90, 10, 5]):
        assert [each.args[0] for each in work.mock_calls] == done
        workflows.skip(61)


def test_waiters_of_another_limit_do_not_starve_it(workflows):
    one = Limit("one", concurrency=1)
    small = sleep(2).limit(one).limit(TOKENS, cost=3)
    workflows.run(map_(range(200), small, concurrency=3))
    workflows.skip(70)
    large = workflows.run(sql("SELECT 1").limit(TOKENS, cost=95))
    workflows.skip(70)
    assert large.status() == "completed"


@pytest.mark.parametrize("node", [sql("SELECT 1"), sleep(1)])
def test_one_that_can_never_fit_fails_by_name(workflows, site, node):
    run = workflows.run(sql("SELECT 1") >> node.limit(SEATS, TOKENS, cost=COST), 11)
    assert str(error_of(run)).startswith(
        "CostOverLimit: its cost of 11 can never fit the limit 'seats', which is 10"
    )
    site.durable.set_limit(SEATS, 11)
    assert workflows.finish(run.resume())
    assert "a cost is a number" in error_of(workflows.run(node.limit(SEATS, cost=COST), "many")).message


def test_an_upgrade_gives_back_what_was_taken(workflows, site):
    run = workflows.run(wait_for_signal("go").limit(SEATS, cost=7))
    run.upgrade(wait_for_signal("go").limit(SEATS, cost=2))
    workflows.signal(run, "go")
    workflows.skip(1)
    assert (run.status(), site.durable.limits()[0].in_use) == ("completed", 0)


def test_from_a_function_and_from_sql(workflows, site):
    def books(seats: int):
        with steps.limit(SEATS, cost=seats + 1):
            steps.wait_for_signal("go")

    workflows.run(Durable().function(books), {"seats": 2})
    for cost in ("4", "$input"):
        site.durable._gateway.default.execute(
            "SELECT df.start_with(df.limit_with(df.sleep(9), 'seats', 10, cost => %s), '1')", [cost]
        )
    workflows.drain()
    assert site.durable.limits()[0].in_use == 8


def test_costs_are_never_exceeded_on_workers(fleet, tag):
    seats = Limit(tag, concurrency=10)
    noting = sql(
        f"INSERT INTO marks (tag, note) SELECT '{tag}', in_use FROM df.limits(), pg_sleep(0.01) WHERE name = '{tag}'"
    )
    fleet.result(
        map_(
            [1, 7, 2, 10, 3, 3, 0, 5] * 6,
            noting.limit(seats, cost=ref("item")).limit(Limit(f"{tag} 2", concurrency=3)),
        )
    )
    assert (
        max(map(int, fleet.marks(tag))),
        len(fleet.marks(tag)),
        fleet.durable.limits(seats)[0].in_use,
    ) == (10, 48, 0)


@pytest.mark.parametrize(
    "throttled", [tasks.throttled, tasks.throttled_with_retries], ids=["plain", "autoretry"]
)
def test_retry_after_spends_no_attempt(fleet, tag, throttled):
    assert fleet.result(task(throttled, tag, 4).retry(1)) == 0
    assert fleet.app.send_task(throttled.name, [f"{tag} sent", 3]).get(PATIENCE) == 0


def test_retry_after_holds_back_the_others_on_its_rate(fleet, tag):
    rate = Limit(tag, rate="100/s")
    first = fleet.durable.start(task(tasks.throttled, tag, 1, "600").limit(rate))
    until(first.attempts)
    second = fleet.durable.start(sql("SELECT 1").limit(rate))
    until(lambda: any("Retry-After" in str(each.detail) for each in second.waits()))
