"""Flower behind nginx under a prefix, and headless Chromium. With TEST_SCREENSHOTS=folder, tests leave pictures there."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pgdurable_celery.local import processes, servers
from tests.support.site import Fleet
from tests.support.waiting import PATIENCE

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

@app.task(name="shop.import_row")
def import_row(row):
    if row % 200 == 7:
        raise ValueError(f"row {row} has no price")
    return f"imported {row}"

@app.task(name="shop.think")
def think(turn, last, breaks_at=None, gate=None):
    if turn == breaks_at:
        raise ValueError(f"turn {turn} went wrong")
    if turn == last:
        return gated.run(gate) if gate else "the answer"
    return task("echo", f"tool {turn}") >> task("shop.think", turn + 1, last, breaks_at, gate).retry(1)

from pgdurable_celery import sql, task, wait_for_signal
from tests.browser.functions import define
from tests.support.tasks import gated
define(durable)
durable.workflow("dunning", wait_for_signal("paid").named("paid") >> sql("SELECT 'new' AS version"))
"""
NGINX = """
daemon off; pid pid; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:%d; location /ops/ { proxy_pass %s; proxy_set_header Host $http_host; proxy_buffering off; } }
}
"""
expect.set_options(timeout=PATIENCE * 1000)


def serve(fleet, **environment):
    """Start Flower and the proxy, and give the fleet their address."""
    port, folder = processes.free_port(), fleet.held.enter_context(servers.scratch_folder())
    flower = fleet.flower("--url-prefix", "ops", FLOWER_UNAUTHENTICATED_API="1", **environment)
    (folder / "nginx.conf").write_text(NGINX % (port, flower))
    command = [
        shutil.which("nginx") or "/usr/sbin/nginx",
        "-p",
        str(folder),
        "-c",
        "nginx.conf",
        "-e",
        "stderr",
    ]
    fleet.held.enter_context(
        processes.Process(
            command,
            folder / "log",
            is_ready=lambda: processes.is_listening(port),
            **servers.unprivileged_owner(folder),
        )
    )
    fleet.address = f"http://127.0.0.1:{port}/ops"
    return fleet


@pytest.fixture(scope="module")
def fleet(new_database, redis, route):
    with contextlib.ExitStack() as held:
        fleet = Fleet(held.enter_context(new_database()), redis.url, held, route)
        fleet.rows(f"ALTER DATABASE {fleet.parameters['dbname']} SET TimeZone = 'Asia/Tokyo'")
        serve(fleet, TEST_SETUP=SHOP).worker("--task-events", setup=SHOP)
        yield fleet


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1440, "height": 1000}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def photograph(page, name):
    """It also checks that nothing sticks out of a phone's screen."""
    for theme, width in (("dark", 1440), ("light", 390), ("light", 1440)):
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 1000})
        expect(page.locator("html")).to_have_attribute("data-bs-theme", theme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("TEST_SCREENSHOTS"):
            page.screenshot(
                path=f"{folder}/{name}-{theme}-{width}.png", full_page=True, animations="disabled"
            )


def node(page, text):
    return page.locator(".wf-node", has=page.locator(".wf-title", has_text=text))


def visit(page, fleet, run, query=""):
    page.goto(f"{fleet.address}/workflows/{run.id}{query}")
    return page.locator("#details")


def propose(page, button, within=None):
    (within or page).get_by_role("button", name=button, exact=True).click()
    expect(page.locator("#dialog-effect")).to_be_visible()
    return page.locator("#dialog")


def confirm(page, button=None, within=None, **fields):
    if button:
        propose(page, button, within)
    for name, text in fields.items():
        page.locator(f"#dialog [name={name.rstrip('_')}]").fill(text)
    page.get_by_role("button", name="Confirm").click()
