"""One run's page."""

import json
from datetime import UTC

from playwright.sync_api import expect

from pgdurable_celery import (
    Limit,
    child,
    fail,
    if_,
    join,
    loop,
    map_,
    ref,
    seq,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from tests.browser.conftest import confirm, node, photograph, visit
from tests.support import tasks
from tests.support.site import error_of, statuses, wait_until_running
from tests.support.waiting import PATIENCE, until

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_function_shows_its_source_its_variables_and_its_stream(fleet, page):
    run = fleet.durable.start("counts_votes", {"wanted": 2})
    run.signal("vote", 3)
    visit(page, fleet, run)
    expect(page.locator("#variables")).to_contain_text("votes [3]")
    expect(page.locator("#source")).to_contain_text("# Blank votes count too.")
    expect(page.locator("#source li.running")).to_have_text('event = steps.wait_for_signal("vote")')
    expect(node(page, "steps.wait_for_signal").last).to_be_visible()
    run.signal("vote", -3)
    expect(page.locator("#source li.failed")).to_have_text("return 1 / sum(votes)")
    expect(node(page, "return 1 / sum(votes)")).to_contain_text("division by zero")
    expect(page.locator(".wf-stream pre")).to_have_text("got 3. got -3.")
    expect(page.locator("body")).not_to_contain_text("_fn_")
    photograph(page, "function")


def test_a_waiting_run_is_explained_and_a_signal_moves_it_on_live(fleet, page):
    order = ref("order.id")
    checkout = fleet.durable.workflow(
        "checkout",
        sql("SELECT 1042 AS id").named("order")
        >> (task("shop.charge", order).retry(delay=0.3) & task("shop.reserve_stock", order))
        >> if_(
            ref("input.express"), map_(range(60), task("shop.print_label")), "INSERT INTO backlog VALUES (1)"
        )
        >> wait_for_signal("approval", 86_400).named("approval")
        >> task("shop.ship", order),
    )
    run = checkout.start({"express": True}, key="cart-17")
    wait_until_running(run, "approval")
    page.goto(f"{fleet.address}/tasks")
    page.get_by_role("link", name="Workflows").click()
    page.get_by_role("link", name=run.id).click()
    expect(node(page, "SIGNAL")).to_contain_text("waiting for the signal until")
    expect(node(page, "backlog")).to_contain_text("skipped: IF #")
    expect(node(page, "MAP")).to_contain_text("60 of 60 done")
    node(page, "shop.charge").click()
    for shown in ("R-1042", "[[1042],{}]", "attempt 2", "the payment provider is busy", f"{run.id}::1"):
        expect(page.locator("#details")).to_contain_text(shown)
    expect(
        page.locator(".wf-lane", has_text="shop.charge").locator("i:is(.failed, .backoff, .completed)")
    ).to_have_count(3)
    photograph(page, "run")

    page.get_by_role("button", name="Signal", exact=True).click()
    page.locator("[name=data]").fill("{oops")
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator("#dialog-error")).to_contain_text("not valid JSON")
    page.locator("[name=data]").fill('{"ok": true}')
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator("#status")).to_have_text("completed")
    drawn = dict(page.locator(".wf-node").evaluate_all("all => all.map(n => [n.dataset.id, n.classList[1]])"))
    assert drawn == {each.node_id: each.inferred_status for each in run.nodes() if each.node_type != "THEN"}
    page.get_by_role("link", name="Flower task").first.click()
    expect(page.locator("#task-page")).to_contain_text("shop.charge")
    page.get_by_role("link", name=run.id, exact=True).click()
    expect(page.locator("#facts")).to_contain_text(
        f"Started {run.refresh().created_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    )
    expect(node(page, "IF")).to_contain_text("if input.express")


def test_a_failed_run_shows_users_text_as_text_and_is_resumed_then_cancelled(fleet, page, tag):
    absorbing = loop(task(tasks.boom, when=ref("loop.index") == 1), ref("loop.index") < 2, min_interval=0)
    graph = (
        f"SELECT '{MARKUP}' AS x"
        >> absorbing
        >> task(tasks.flaky, tag, 1)
        >> wait_for_signal(MARKUP).named("wait")
    )
    run = fleet.durable.start(graph, MARKUP, label=MARKUP, attempts=1)
    error_of(run)
    page.goto(f"{fleet.address}/workflows/{run.id}")
    expect(page.locator("#details")).to_contain_text("ConnectionError: failure 1")
    expect(node(page, "LOOP")).to_contain_text("iteration 3: 2 ok, 1 failed")
    expect(node(page, "SIGNAL")).to_contain_text("skipped: TASK flaky failed")
    photograph(page, "failed")
    node(page, "LOOP").click(position={"x": 20, "y": 10})
    expect(page.locator("#details li", has_text="iteration 2")).to_contain_text("boom")
    node(page, "SQL").click()
    expect(page.locator("#details")).to_contain_text(f'"x": "{MARKUP}"')
    expect(page.locator("#run img")).to_have_count(0)
    for button, status in (("Resume", "running"), ("Cancel run", "cancelled")):
        page.get_by_role("button", name=button).click()
        page.get_by_role("button", name="Confirm").click()
        expect(page.locator("#status")).to_have_text(status)
    assert statuses(run) == {"wait": "skipped"}


def test_a_large_graph(fleet, page):
    stage = join(*[seq(f"SELECT {n}", task(tasks.echo), "SELECT 2") for n in range(4)])
    steps = [stage if n % 5 == 2 else sql(f"SELECT {n}") for n in range(40)]
    run = fleet.durable.start(
        seq(*steps[:30], wait_for_signal("go").named("go"), *steps[30:], join(*["SELECT 1"] * 70))
    )
    until(lambda: statuses(run)["go"] == "running")
    page.goto(f"{fleet.address}/workflows/{run.id}")
    expect(node(page, "JOIN (70)")).to_contain_text("0 of 70 done")
    expect(node(page, "SIGNAL")).to_be_in_viewport()
    photograph(page, "large")
    page.get_by_role("button", name="Fit").click()
    picture, frame = (page.locator(each).bounding_box() for each in ("#graph svg", "#graph"))
    assert picture["width"] <= frame["width"]
    assert picture["height"] <= frame["height"]


def test_a_signal_goes_once_to_the_chosen_wait_with_every_digit(fleet, page):
    gates = wait_for_signal("finance").named("first") >> wait_for_signal("finance").named("second")
    run = fleet.durable.start(wait_for_signal("legal") & gates)
    wait_until_running(run, "first")
    details = visit(page, fleet, run)
    page.get_by_role("button", name="SIGNAL 'finance' as first, running").click()
    expect(details).to_contain_text("as first")
    page.get_by_role("button", name="Signal", exact=True).click()
    expect(page.locator("[name=name]")).to_have_value("finance")
    page.locator("[name=name]").fill("finanse")
    expect(page.locator("#dialog-warning")).to_contain_text("No node is waiting for “finanse”")
    photograph(page, "dialog")
    page.locator("[name=name]").fill("finance")
    page.locator("[name=data]").fill("12345678901234567.89")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.get_by_role("button", name="Confirm").dblclick()
    expect(details).to_contain_text("12345678901234567.89")
    again = page.request.post(
        sent.value.url,
        data=sent.value.post_data,
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )

    assert (again.status, "confirmed already" in again.text()) == (409, True)
    assert statuses(run) == {"first": "completed", "second": "running"}


def test_a_maps_failures_and_any_of_its_items_can_be_opened(fleet, page):
    slow = sql("SELECT pg_sleep(1)").named("slow")
    run = fleet.durable.start(
        slow >> map_(range(1000, 1600), task("shop.import_row", ref("item")).retry(1), on_error="collect")
    )
    run.wait(PATIENCE)
    details = visit(page, fleet, run)
    expect(node(page, "import_row")).to_contain_text("failed for 3 item(s)")
    node(page, "MAP").click(position={"x": 20, "y": 10})
    expect(page.locator("#failed-items li")).to_contain_text(
        [f"Item {index} row {1000 + index} has no price" for index in (7, 207, 407)]
    )
    details.get_by_role("link", name="Item 207").click()
    expect(details.locator("h2")).to_contain_text("failed")
    photograph(page, "map")
    for typed, shown in (("abc", "is not the number of an item"), ("600", "those from 0 to 599")):
        page.get_by_label("Go to item").fill(typed)
        page.get_by_role("button", name="Open").click()
        expect(page.locator("#mistake")).to_contain_text(shown)
    page.get_by_label("Go to item").fill("42")
    page.get_by_role("button", name="Open").click()
    expect(details.locator("h2")).to_contain_text("Item 42")
    expect(details.locator("pre")).to_have_text(["1042", '"imported 1042"'])
    page.locator(".wf-lane", has_text="slow").click()
    expect(details).to_contain_text("pg_sleep")


def test_children_returned_graphs_and_large_results(fleet, page):
    big = sql("SELECT repeat('x', 30000) AS text").named("big")
    run = fleet.durable.start(
        map_([1, 2, 3], child("SELECT 1")) >> child("SELECT 2").named("last") >> task("count_down", 2) >> big
    )
    run.wait(PATIENCE)
    details, kids = visit(page, fleet, run), fleet.durable.list(parent=run)
    node(page, "MAP").click(position={"x": 20, "y": 10})
    expect(page.locator("#children a")).to_have_count(3)
    node(page, "CHILD").last.click()
    expect(page.locator("#children a")).to_have_text([kids[0].id])
    expect(node(page, "TASK count_down")).to_have_count(3)
    node(page, "repeat").click()
    expect(details).to_contain_text("The first 20,000 of 30,0")
    with page.expect_download() as download:
        details.get_by_role("link", name="Download the result").click()
    assert json.loads(download.value.path().read_text())["rows"] == [{"text": "x" * 30000}]
    photograph(page, "returned")


def test_every_failure_of_a_wide_join_is_drawn_and_a_long_error_leaves_room(fleet, page):
    run, _ = fleet.failure(join(*[fail("no " * 3000) if n % 16 == 0 else sleep(0) for n in range(200)]))
    details = visit(page, fleet, run)
    expect(page.locator(".wf-node.leaf.failed")).to_have_count(13)
    expect(page.locator("#graph")).to_be_in_viewport(ratio=0.5)
    node(page, "JOIN").click(position={"x": 20, "y": 10})
    details.get_by_role("link", name="Draw all 200 branches").click()
    expect(page.locator(".wf-node.leaf")).to_have_count(200)


def test_what_is_stopped_says_so_and_a_redraw_keeps_focus(fleet, page, tag):
    rounds = loop(
        if_(ref("loop.index") == 9, task("reporting", tag), task("flaky", tag + "f", 1)), min_interval=0
    )
    run = fleet.durable.start(sql("SELECT 1").compensate(task("gated", tag + "undo")) >> rounds)
    details = visit(page, fleet, run)
    expect(node(page, "reporting")).to_contain_text("100,000 of 200,000")
    node(page, "reporting").click()
    expect(details.locator("progress")).to_be_visible()
    confirm(page, "Cancel run", reason="wrong customer")
    expect(page.locator("#status")).to_have_text("cancelling")
    expect(page.locator("#run")).to_contain_text("Cancelling, once its undo steps have run: wrong customer")
    details.locator("summary").click()
    node(page, "LOOP").focus()
    for gate in (tag, tag + "undo"):
        fleet.open_gate(gate)
    expect(page.locator("#status")).to_have_text("cancelled")

    expect(node(page, "LOOP")).to_be_focused()
    expect(details.locator("details")).to_have_attribute("open", "")
    expect(node(page, "LOOP")).to_contain_text("ran, and was stopped")
    expect(node(page, "LOOP")).to_contain_text("9 ok")
    expect(details).to_contain_text("Iteration 10")
    expect(details.locator("h2 .wf-badge")).to_have_text("stopped")
    photograph(page, "stopped")


def test_pause_upgrade_fork_and_delete(fleet, page):
    run = fleet.durable.workflow(
        "dunning", wait_for_signal("paid").named("paid") >> "SELECT 'old' AS version"
    ).start()
    wait_until_running(run, "paid")
    visit(page, fleet, run)
    confirm(page, "Pause")
    expect(page.locator("#status")).to_have_text("running paused")
    confirm(page, "Upgrade")
    expect(node(page, "'new'")).to_be_visible()
    expect(page.locator("#message")).to_have_text("Upgraded 1 run.")
    confirm(page, "Resume")
    confirm(page, "Signal")
    expect(page.locator("#status")).to_have_text("completed")
    confirm(page, "Fork", from_="paid")
    expect(page.locator("#facts")).to_contain_text(f"forked from {run.id}")
    page.go_back()
    confirm(page, "Delete")
    expect(page.locator("#filter")).to_be_visible()
    visit(page, fleet, run)
    expect(page.locator("#problem h1")).to_have_text(
        "There is no such run. It may have been deleted, or belong to another role."
    )


def test_a_wait_for_a_limit_leads_to_its_controls(fleet, page, tag):
    holder, waiter = fleet.durable.start_many(
        seq(wait_for_signal("go"), "SELECT 1").limit(Limit(tag, concurrency=1)), [1, 2]
    )
    waiter = until(
        lambda: next(
            (run for run in (holder, waiter) if [each for each in run.waits() if each.waits_for == "limit"]),
            None,
        )
    )
    details = visit(page, fleet, waiter)
    node(page, "LIMIT").click(position={"x": 20, "y": 10})
    details.get_by_role("link", name="See the limits").click()
    expect(page.locator("tbody tr")).to_contain_text([tag])
    confirm(page, "Change", concurrency="2")
    until(lambda: [each.waits_for for each in waiter.waits()] == ["signal"])
