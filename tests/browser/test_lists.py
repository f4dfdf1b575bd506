"""The lists, and the pages in an outage."""

import httpx
from playwright.sync_api import expect

from pgdurable_celery import Limit, child, ref, sql, task, wait_for_signal
from tests.browser.conftest import confirm, node, photograph, propose, serve
from tests.support.waiting import PATIENCE, until

CONTRASTS = """buttons => buttons.map(button => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(part => part / 255)
        .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
        .reduce((sum, c, index) => sum + c * [0.2126, 0.7152, 0.0722][index], 0.05);
    const {color, backgroundColor} = getComputedStyle(button);
    return Math.max(light(color) / light(backgroundColor), light(backgroundColor) / light(color));
})"""


def test_an_incident_from_the_search_to_the_bulk_resume(fleet, page, tag):
    durable, rows = fleet.durable, page.locator(".wf-runs tbody tr")
    flow = durable.workflow("charge", task("flaky", ref("input.tag"), 1), tags={"customer": ref("input.n")})
    keys = [f"ORD-2031-1048{n}-initech-{'long-' * 20}" for n in range(5)]
    failed = flow.start_many([{"tag": f"{tag}{n}", "n": n} for n in range(5)], keys=keys, attempts=1)
    other = durable.workflow("other", child(task("boom"))).start(attempts=1)
    for run in (*failed, other):
        run.wait(PATIENCE)
    page.goto(f"{fleet.address}/workflows/")
    expect(rows.filter(has_text=f"child of {other.id}")).to_contain_text("ValueError: boom")
    page.get_by_label("Workflow", exact=True).select_option("charge")
    expect(page.locator(".wf-count.failed")).to_have_text("5 failed")
    page.go_back()
    expect(page.get_by_label("Workflow", exact=True)).to_have_value("")
    page.get_by_label("Search by id").fill("ord-2031-10482")
    page.get_by_role("button", name="Search").click()
    expect(rows).to_have_count(1)
    expect(rows.get_by_title(keys[2])).to_be_visible()
    rows.get_by_role("link", name="customer=2").click()
    expect(page.get_by_label("Tags")).to_have_value("customer=2")
    rows.get_by_role("link", name=failed[2].id).click()
    confirm(page, "Resume")
    expect(page.locator("#status")).to_have_text("completed")
    page.go_back()
    expect(rows).to_contain_text("completed")

    page.goto(f"{fleet.address}/workflows?status=failed")
    photograph(page, "list")
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("html")).to_have_attribute("data-bs-theme", theme)
        assert min(page.locator(".wf-button").evaluate_all(CONTRASTS)) >= 4.5
    page.locator("#causes").get_by_role("link", name="ConnectionError").click()
    page.get_by_role("button", name="Resume all").click()
    expect(page.locator("#dialog-effect")).to_have_text("4 failed runs will go on.")
    late = flow.start({"tag": tag, "n": 9}, attempts=1)
    late.wait(PATIENCE)
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator("#message")).to_have_text("Resumed 4 runs.")
    expect(rows).to_contain_text([late.id])
    expect(rows).to_have_count(1)


def test_definitions_and_schedules(fleet, page):
    run = fleet.durable.start("dunning")
    run.signal("paid")
    run.wait(PATIENCE)
    fleet.durable.schedule("dunning", "@daily", key="nightly <b>")
    page.goto(f"{fleet.address}/workflows")
    page.get_by_role("link", name="Definitions").click()
    page.get_by_role("link", name="dunning", exact=True).click()
    expect(page.locator("tbody td")).to_contain_text(["dunning", "1 completed", "s"])
    expect(node(page, "SIGNAL 'paid'")).to_be_visible()
    photograph(page, "definition")
    page.get_by_role("link", name="Schedules").click()
    expect(page.locator("tr", has_text="nightly <b>")).to_contain_text("00:00:00")
    photograph(page, "schedules")
    confirm(page, "Pause")
    expect(page.locator("tbody")).to_contain_text("paused")
    confirm(page, "Run now")
    expect(page.locator("#title")).to_have_text("dunning")
    started = page.url.rpartition("/")[2]
    page.go_back()
    expect(page.locator("tbody")).to_contain_text(f"{started} running")
    page.get_by_role("link", name="All its runs").click()
    expect(page.locator(".wf-runs tbody tr")).to_have_id(f"run-{started}")
    page.go_back()
    confirm(page, "Delete")
    expect(page.locator("tbody")).to_contain_text("There are no schedules")


def test_a_filter_is_read_as_it_is_typed_or_else_explained(fleet, page, tag):
    run = fleet.durable.start("SELECT 1", label=f"Müller {tag}", tags={"customer": 8})
    rows = page.locator(".wf-runs tbody tr")
    page.goto(f"{fleet.address}/workflows?search=MÜLLER {tag}&since=2h")
    expect(rows).to_have_id(f"run-{run.id}")
    for typed, cure in (("customer", "write it as customer=7"), ("customer=8, customer=70", "given twice")):
        page.get_by_label("Tags").fill(typed)
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#mistake")).to_contain_text(cure)
        expect(page.get_by_label("Tags")).to_have_value(typed)


def test_every_cause_is_listed_and_leads_to_its_own_runs(fleet, page, tag):
    graphs = [task("boom").named(f"step{n}") for n in (0, *range(12))] + [sql("SELECT 1 / 0")]
    for run in [fleet.durable.start(each, tags={"of": tag}, attempts=1) for each in graphs]:
        run.wait(PATIENCE)
    page.goto(f"{fleet.address}/workflows?status=failed&tags=of={tag}")
    expect(page.locator("#causes tbody tr")).to_have_count(13)
    for step, count in (("step0", 2), ("#1", 1)):
        page.locator("#causes tr", has_text=step).get_by_role("link").click()
        expect(page.locator(".wf-runs tbody tr")).to_have_count(count)
        page.go_back()


def test_schedules_are_searched_and_paged(fleet, page, tag):
    keys = [
        fleet.durable.schedule("dunning", "@yearly", key=f"{tag} Ü{n:02}", input={"n": n}) for n in range(55)
    ]
    page.goto(f"{fleet.address}/workflows/schedules")
    page.get_by_label("Key or workflow").fill(f"{tag} ü")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#count")).to_have_text("55 schedules")
    page.get_by_role("link", name="More").click()
    expect(page.locator("tbody tr")).to_contain_text([f'{{"n":{n}}}' for n in range(50, 55)])
    for key in keys:
        fleet.durable.unschedule(key)


def test_each_key_of_a_limit_can_be_found_changed_and_reset(fleet, page, tag):
    keys = ["", "Zed Ltd", "Zed Ltd ", *(f"key {n:03}" for n in range(210))]
    # Each run keeps its permit, since a worker may forget an idle key at any time.
    limited = (sql("SELECT 1") >> wait_for_signal("go")).limit(Limit(tag, concurrency=3, per=ref("input")))
    fleet.durable.start_many(limited, keys)
    until(lambda: sum(each.in_use for each in fleet.durable.limits(tag) if each.key is not None) == len(keys))

    def changed():
        return {each.key: each.concurrency for each in fleet.durable.limits(tag) if each.concurrency != 3}

    page.goto(f"{fleet.address}/workflows/limits?find={tag}")
    expect(page.locator("#count")).to_have_text("214 rows")
    every, empty, _, spaced = (page.locator("tbody tr").nth(n) for n in range(4))
    for row, number in ((empty, "5"), (spaced, "6")):
        confirm(page, "Change", row, concurrency=number)
        expect(row).to_contain_text(f"this key: {number} at once")
    assert changed() == {"": 5, "Zed Ltd ": 6}
    confirm(page, "Change", every, concurrency="4")
    expect(spaced.locator("td")).to_contain_text(["6 at once", "3 at once", "every key: 4 at once"])
    photograph(page, "limits")
    expect(propose(page, "Reset", spaced)).to_contain_text(
        "It will follow the override for every key: 4 at once."
    )
    confirm(page)
    expect(propose(page, "Reset", every)).to_contain_text("It will follow the code: 3 at once.")
    confirm(page)
    until(lambda: changed() == {"": 5})
    for _ in range(4):
        page.get_by_role("link", name="More").click()
    expect(page.locator("tbody tr").last).to_contain_text("key 209")


def test_a_database_that_hangs_or_stops(own_fleet, own_postgres, page):
    fleet = serve(own_fleet(own_postgres.url))
    page.goto(f"{fleet.address}/workflows")
    expect(page.locator("tbody")).to_contain_text("No run has been started yet")
    run = fleet.durable.start(wait_for_signal("go"))
    page.get_by_role("link", name=run.id).click()
    expect(page.locator("#status")).to_have_text("pending")
    with fleet.connect() as locker:
        locker.execute("LOCK df.instances")
        expect(page.locator("#stale")).to_contain_text("This page is not up to date")
        assert "pgdurable_up 0.0" in httpx.get(f"{fleet.address}/metrics", timeout=PATIENCE).text
        assert httpx.get(f"{fleet.address}/healthcheck").text == "OK"
    expect(page.locator("#stale")).to_be_hidden()
    until(lambda: "pgdurable_up 1.0" in httpx.get(f"{fleet.address}/metrics").text)

    own_postgres.process.kill()
    page.reload()
    expect(page.locator("#problem")).to_contain_text("The database cannot be reached")
    photograph(page, "outage")
    own_postgres.process.start()
    expect(page.locator("#status")).to_have_text("pending")
