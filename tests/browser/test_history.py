"""A run's history: any turn, iteration or item, each with its own input and result."""

import json
import re

from playwright.sync_api import expect

from pgdurable_celery import fail, if_, loop, map_, ref, sleep, sql, task, wait_for_signal
from tests.browser.conftest import node, photograph, visit
from tests.support.waiting import PATIENCE, until


def row(page, text):
    return page.locator(".wf-row", has=page.get_by_text(text, exact=True))


def go_to(page, noun, number):
    page.get_by_label(f"Go to {noun}").fill(str(number))
    page.keyboard.press("Enter")


def test_an_agent_opens_at_its_working_turn_and_each_turn_is_its_own(fleet, page, tag):
    run = fleet.durable.start(wait_for_signal("go") >> task("shop.think", 1, 40, None, tag))
    details = visit(page, fleet, run)
    expect(details).to_contain_text("SIGNAL")
    run.signal("go")
    expect(details.locator("#whereabouts")).to_contain_text("Turn 40")
    expect(row(page, "Turn 40")).to_have_class("wf-row running")
    expect(row(page, "Turn 39")).to_have_class("wf-row completed")
    expect(page.locator("#history [aria-current]")).to_be_in_viewport()
    expect(page.locator(".wf-node.selected")).to_be_in_viewport()
    expect(page.locator(".wf-node.selected")).to_contain_text("turn 40; running on")
    expect(page.locator(".wf-node.leaf.running:not(.returned)")).to_have_count(1)
    photograph(page, "agent")
    fleet.open_gate(tag)
    run.wait(PATIENCE)
    visit(page, fleet, run)
    row(page, "TASK shop.think").click()
    go_to(page, "turn", 12)
    expect(details.locator("#value-input")).to_contain_text("[12,40,")
    expect(details).to_contain_text("It returned a graph")
    expect(details.locator("#value-result")).to_have_count(0)
    row(page, "TASK echo").click()
    expect(details.locator("#value-result")).to_have_text('"tool 12"')
    page.get_by_role("link", name="19 later turns").click()
    expect(details.locator("#whereabouts")).to_contain_text("Turn 22")


def test_only_the_turn_that_failed_is_red(fleet, page):
    run, _ = fleet.failure(task("shop.think", 1, 40, 30))
    details = visit(page, fleet, run)
    expect(details).to_contain_text("turn 30 went wrong")
    expect(page.locator(".wf-row.failed", has_text=re.compile(r"Turn \d"))).to_have_text(
        [re.compile("Turn 30")]
    )
    expect(page.locator(".wf-node.leaf.failed:not(.returned)")).to_have_count(1)


def test_each_iteration_has_its_own_signal_and_result_and_kept_signals_are_listed(fleet, page):
    body = wait_for_signal("say").named("said") >> task("echo", ref("said.data"))
    run = fleet.durable.start(loop(body, min_interval=0))
    for number in range(1, 31):
        run.signal("say", f"word {number}")
    run.signal("other", {"early": True}, match=7)
    details = visit(page, fleet, run)
    expect(details.locator("#whereabouts")).to_contain_text("Iteration 31")
    expect(page.locator("#kept")).to_have_text('other with the match 7 {"early":true}')
    go_to(page, "iteration", 3)
    expect(details.locator("h2")).to_contain_text("Iteration 3 completed")
    for step in ("SIGNAL 'say' as said", "TASK echo"):
        row(page, step).click()
        expect(details.locator("h2")).to_contain_text(step.split()[0])
        expect(details.locator("#value-result")).to_contain_text('"word 3"')
    expect(details.locator("#attempts li")).to_have_count(1)
    photograph(page, "loop")
    page.get_by_role("link", name="Follow").click()
    expect(details.locator("#whereabouts")).to_contain_text("Iteration 31")


def test_a_long_loop_says_what_is_no_longer_kept(fleet, page):
    run = fleet.durable.start(loop("SELECT 1", ref("loop.index") < 129, min_interval=0))
    run.wait(PATIENCE)
    visit(page, fleet, run, "?node=00000001&at=3")
    expect(page.locator("#mistake")).to_contain_text("The iteration 3 has not begun, or is no longer kept")
    expect(page.locator("#history")).to_contain_text("Nothing is kept from before iteration 27")
    expect(page.locator("#timeline h2")).to_contain_text("early iterations are no longer kept")


def test_a_failure_in_a_map_leads_to_its_own_step_and_item(fleet, page):
    body = (
        task("echo", ref("item")) >> task("shop.import_row", ref("item")).retry(1) >> sql("SELECT 'stored'")
    )
    nested = fleet.durable.start(map_([[1, 2], [7, 8], [3]], map_(ref("item"), body, on_error="collect")))
    nested.wait(PATIENCE)
    details = visit(page, fleet, nested)
    expect(page.locator(".wf-node.troubled > .wf-title")).to_contain_text(["MAP", "MAP", "import_row"])
    expect(page.locator(".wf-node.troubled")).to_have_count(3)
    node(page, "MAP").first.click(position={"x": 20, "y": 10})
    expect(row(page, "Item 1")).to_have_class("wf-row troubled")
    details.get_by_role("link", name="Item 1.0").click()
    expect(details.locator("#whereabouts")).to_contain_text("Item 1, item 0")
    expect(details).to_contain_text("row 7 has no price")
    photograph(page, "nested")

    failed, _ = fleet.failure(map_(range(12), body))
    visit(page, fleet, failed)
    expect(details.locator("#whereabouts")).to_contain_text("Item 7")
    expect(details).to_contain_text("row 7 has no price")


def test_the_timeline_totals_a_map_and_tells_work_from_waiting(fleet, page):
    run = fleet.durable.start(map_(range(10), "SELECT pg_sleep(0.1)", concurrency=1) >> sleep(1))
    run.wait(PATIENCE)
    visit(page, fleet, run)
    expect(page.locator(".wf-lane > span:last-child")).to_have_text(
        [
            re.compile(r"^[\d.]+ s in all, [\d.]+ s of work$"),
            re.compile(r"^[\d.]+ s of work in 10 attempts$"),
            re.compile(r"^[\d.]+ s waiting$"),
            re.compile("waiting$"),
        ]
    )
    queued = fleet.durable.start(task("echo").set(queue="nobody's"))
    until(queued.waits)
    visit(page, fleet, queued)
    expect(page.locator(".wf-lane", has_text="echo")).not_to_contain_text("of work")


def test_what_is_cut_short_says_so_and_can_be_downloaded(fleet, page):
    long = "x" * 30_000
    run = fleet.durable.start(
        map_([long], task("echo", ref("input.short"))), {"short": long[:3000], "long": long}
    )
    run.wait(PATIENCE)
    details = visit(page, fleet, run)

    def downloaded(what):
        with page.expect_download() as download:
            details.get_by_role("link", name=f"Download the {what}").click()
        return json.loads(download.value.path().read_text())

    expect(details).to_contain_text("The first 20,000 of 33,0")
    assert downloaded("input")["long"] == long
    node(page, "echo").click()
    expect(details).to_contain_text("The first 20,000 of 30,002")
    assert (downloaded("item"), downloaded("input")) == (long, [[long[:3000]], {}])


def test_the_arm_that_was_not_taken_and_the_keyboard_and_a_phone(fleet, page):
    run, _ = fleet.failure(if_("SELECT true", fail("no"), "SELECT 'other'"))
    details = visit(page, fleet, run)
    expect(node(page, "other")).to_contain_text("chose the other arm")
    node(page, "FAIL").focus()
    page.keyboard.press("ArrowDown")
    expect(node(page, "other")).to_be_focused()
    page.set_viewport_size({"width": 390, "height": 600})
    page.keyboard.press("Enter")
    expect(details.locator("h2")).to_contain_text("skipped")
    expect(details.locator("h2")).to_be_in_viewport()


def test_a_task_that_flower_has_not_heard_of_is_no_link(own_fleet, page):
    fleet = own_fleet()
    fleet.worker()
    fleet.result(task("echo", 1))
    fleet.address = fleet.flower()
    details = visit(page, fleet, fleet.durable.list()[0], "?node=00000001")
    expect(details.locator("#attempts")).to_contain_text("task ")
    expect(details.get_by_role("link", name="Flower task")).to_have_count(0)
