"""The Workflows tab in headless Chromium. With TEST_SCREENSHOTS=folder, it leaves pictures there."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pgdurable_celery import if_, join, loop, map_, ref, seq, sql, task, wait_for_signal
from tests.support import tasks
from tests.support.site import error_of, statuses, wait_until_running
from tests.support.waiting import PATIENCE, until

MARKUP = "<img src=x onerror=alert(1)>"
SHOP = """
import time
for name, seconds in {"reserve_stock": 0.5, "refund": 0, "print_label": 0.02, "ship": 0}.items():
    @app.task(name=f"shop.{name}")
    def step(*_, seconds=seconds):
        time.sleep(seconds)

@app.task(name="shop.charge", bind=True)
def charge(self, order):
    time.sleep(0.2)
    if not self.request.retries:
        raise ConnectionError("the payment provider is busy")
    return {"receipt": "R-1042"}
"""
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def fleet(own_fleet):
    fleet = own_fleet()
    fleet.address = fleet.flower("--url-prefix=ops", FLOWER_UNAUTHENTICATED_API="1") + "/ops"
    fleet.worker("--task-events", setup=SHOP)
    return fleet


@pytest.fixture
def page(fleet):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        page, faults = browser.new_page(viewport={"width": 1440, "height": 1000}), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(fleet.address) or faults.append(request.url)
        )
        yield page
        browser.close()
    assert faults == []


def photograph(page, name):
    for theme in ("dark", "light") if (folder := os.environ.get("TEST_SCREENSHOTS")) else ():
        page.emulate_media(color_scheme=theme)
        expect(page.locator("html")).to_have_attribute("data-bs-theme", theme)
        page.screenshot(path=f"{folder}/{name}-{theme}.png", full_page=True, animations="disabled")


def node(page, text):
    return page.locator(".wf-node", has=page.locator(".wf-title", has_text=text))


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
    photograph(page, "list")
    page.get_by_role("link", name=run.id).click()
    expect(node(page, "SIGNAL")).to_contain_text("waiting for the signal until")
    expect(node(page, "backlog")).to_contain_text("skipped: IF #")
    expect(node(page, "MAP")).to_contain_text("60 of 60 done")
    node(page, "shop.charge").click()
    for shown in ("R-1042", "[[1042],{}]", "attempt 2", "the payment provider is busy", f"{run.id}::1"):
        expect(page.locator("#details")).to_contain_text(shown)
    expect(page.locator(".wf-lane", has_text="shop.charge").locator("i")).to_have_count(2)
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
    photograph(page, "failed")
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
