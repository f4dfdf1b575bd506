"""A dialog acts on what it showed, once."""

import http.server
import json
import threading
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from pgdurable_celery import Schedule, child, fail, sql, wait_for_signal
from pgdurable_celery.local import processes
from tests.browser.conftest import confirm, photograph, propose, serve, visit
from tests.support.site import statuses, wait_until_running
from tests.support.waiting import PATIENCE, until

GO = wait_for_signal("go").named("go")


def listed(page, fleet, **conditions):
    page.goto(f"{fleet.address}/workflows?{urlencode(conditions)}")


def ended(runs):
    for run in runs:
        run.wait(PATIENCE)
    return runs


def waiting(runs):
    for run in runs:
        wait_until_running(run, "go")
    return runs


def test_runs_that_come_to_match_later_are_left_alone(fleet, page, tag):
    first, *others = waiting(fleet.durable.start_many(GO >> fail("no"), range(10), tags={"of": tag}))
    first.signal("go")
    first.wait(PATIENCE)
    listed(page, fleet, tags=f"of={tag}")
    dialog = propose(page, "Delete all")
    for shown in (
        f"tags “of={tag}”",
        "1 failed run will be erased for good.",
        "9 runs: still live. Cancel first",
    ):
        expect(dialog).to_contain_text(shown)
    expect(page.locator("#dialog-confirm")).to_contain_class("danger")
    photograph(page, "delete")
    fleet.durable.signal("go", ids=others)
    ended(others)
    confirm(page)
    expect(page.locator("#message")).to_have_text("Erased 1 run.")
    assert set(fleet.durable.list(tags={"of": tag})) == set(others)


def test_a_condition_that_is_typed_counts_before_it_is_searched_for(fleet, page, tag):
    _, theirs = ended([fleet.durable.start("SELECT 1", label=tag, tags={"customer": n}) for n in (7, 8)])
    listed(page, fleet, label=tag)
    page.get_by_label("Tags").fill("customer=7")
    expect(propose(page, "Delete all")).to_contain_text("tags “customer=7”")
    confirm(page)
    expect(page.locator("#message")).to_have_text("Erased 1 run.")
    assert fleet.durable.list(label=tag) == [theirs]


def test_a_late_answer_does_not_land_in_another_dialog(fleet, page, tag):
    ended(fleet.durable.start_many("SELECT 1", range(3), tags={"of": tag}))
    listed(page, fleet, tags=f"of={tag}")
    held = []
    page.route("**/all/upgrade*", lambda route, _: held.append(route))
    page.get_by_role("button", name="Upgrade all").click()
    expect(page.locator("#dialog")).to_contain_text("Working out")
    page.get_by_role("button", name="Back").click()
    dialog = propose(page, "Delete all")
    with page.expect_response("**/all/upgrade*"):
        held[0].continue_()
    expect(dialog).to_contain_text("3 completed runs will be erased")
    confirm(page)
    expect(page.locator("#message")).to_have_text("Erased 3 runs.")


@pytest.mark.parametrize("button", ["Signal", "Signal all"])
def test_a_signal_is_for_the_wait_that_was_shown(fleet, page, button):
    (run,) = waiting([fleet.durable.start(GO >> wait_for_signal("go").named("next"))])
    visit(page, fleet, run) if button == "Signal" else listed(page, fleet, search=run.id)
    dialog = propose(page, button)
    run.signal("go")
    wait_until_running(run, "next")
    confirm(page)
    expect(dialog.locator("#dialog-error")).to_contain_text("Nothing was done")
    assert (statuses(run)["next"], fleet.rows("SELECT FROM df._signals WHERE instance_id = %s", run.id)) == (
        "running",
        [],
    )
    page.get_by_role("button", name="Back").click()
    confirm(page, button)
    assert run.wait(PATIENCE) == "completed"


def test_a_result_is_for_the_failure_that_was_shown(fleet, page):
    run, _ = fleet.failure(fail("first").named("a") >> fail("second").named("b"))
    visit(page, fleet, run)
    propose(page, "Resume")
    run.resume(result=1).wait(PATIENCE)
    confirm(page, data="2")
    expect(page.locator("#dialog-error")).to_contain_text("Nothing was done")
    assert statuses(run) == {"a": "completed", "b": "failed"}


def test_run_now_starts_one_run_though_its_answer_is_lost(fleet, page, tag):
    fleet.durable.schedule("dunning", Schedule("@yearly", overlap="skip"), key=tag)
    page.goto(f"{fleet.address}/workflows/schedules?find={tag}")
    propose(page, "Run now")
    page.route("**/schedules/run*", lambda route: route.fetch() and route.abort(), times=1)
    confirm(page)
    expect(page.locator("#dialog-error")).to_contain_text("It is safe to confirm again")
    confirm(page)
    expect(page.locator("#facts")).to_contain_text(f"by the schedule {tag}")
    assert fleet.durable.count(schedule=tag) == 1
    page.go_back()
    expect(propose(page, "Run now")).to_contain_text("must not overlap")
    expect(page.locator("#dialog-confirm")).to_have_count(0)
    fleet.durable.unschedule(tag)


def test_children_go_with_their_parents(fleet, page, tag):
    durable, of = fleet.durable, {"tags": {"of": tag}}
    parents = durable.start_many(child(GO >> fail("no")), range(4), attempts=1, **of)
    first, *_ = waiting(until(lambda: len(found := durable.list(**of)) == 8 and found[:4]))
    first.signal("go")
    durable.get(first.info.parent_id).wait(PATIENCE)
    listed(page, fleet, search=first.id)
    expect(propose(page, "Resume all")).to_contain_text("1 run: started by a parent")
    expect(page.locator("#dialog-confirm")).to_have_count(0)
    listed(page, fleet, tags=f"of={tag}")
    expect(propose(page, "Pause all")).to_contain_text("3 running runs and their 3 children will be paused.")
    confirm(page)
    expect(page.locator("#message")).to_have_text("Paused 3 runs and their 3 children.")
    expect(propose(page, "Resume all")).to_contain_text(
        "3 paused and 1 failed runs and their 3 children will go on."
    )
    page.get_by_role("button", name="Back").click()
    confirm(page, "Cancel all")
    expect(page.locator("#message")).to_have_text("Cancelled 3 runs and their 3 children.")
    assert sorted(each.status() for each in parents) == ["cancelled"] * 3 + ["failed"]


def test_an_upgrade_says_what_is_new_and_keeps_to_the_definition_that_it_showed(own_fleet, page):
    fleet = serve(own_fleet())
    old = fleet.durable.workflow("flow", GO >> "SELECT 'old'")
    deploy = """
from pgdurable_celery import sql, wait_for_signal
durable.workflow("flow", sql("SELECT 0").named("check") >> wait_for_signal("go").named("go") >> sql("SELECT %d").named("last"))"""
    worker = fleet.worker(setup=deploy % 1)
    runs = waiting(old.start_many(range(4)))
    until(lambda: fleet.rows("SELECT FROM df.workflows()"))
    listed(page, fleet, workflow="flow")
    dialog = propose(page, "Upgrade all")
    expect(dialog.locator("#dialog-notes li")).to_contain_text(
        ["New step: 'check', which 4 run(s) are past and will not run.", "New step: 'last'."]
    )
    worker.stop()
    worker = fleet.worker(setup=deploy % 2)
    until(
        lambda: fleet.rows(
            "SELECT FROM df._workflow('default', 'flow') WHERE graph::text LIKE '%%SELECT 2%%'"
        )
    )
    confirm(page)
    expect(dialog).to_contain_text("A deploy has changed flow")
    assert all("old" in each.explain() for each in runs)
    page.get_by_role("button", name="Back").click()
    worker.stop()
    confirm(page, "Upgrade all")
    expect(page.locator("#message")).to_contain_text("4 runs will move once a worker is free")
    expect(page.locator("#message")).not_to_contain_text("Upgraded")


def test_a_fork_begins_with_the_input_and_a_button_that_does_not_apply_says_why(fleet, page):
    (run,) = waiting([fleet.durable.start(sql("SELECT $input.n AS n").named("first") >> GO, {"n": 1})])
    visit(page, fleet, run)
    expect(propose(page, "Delete")).to_contain_text("This run: still live. Cancel first")
    page.get_by_role("button", name="Back").click()
    dialog = propose(page, "Fork")
    expect(dialog).to_contain_text("The original is live, and goes on too.")
    assert json.loads(dialog.locator("[name=data]").input_value()) == {"n": 1}
    confirm(page, from_="first", data='{"n": 2}')
    expect(page.locator("#facts")).to_contain_text(f"forked from {run.id}")
    fork = fleet.durable.get(run.refresh().forks[0])
    assert until(lambda: fork.value("first", None)) == [{"n": 2}]


class Provider(http.server.BaseHTTPRequestHandler):
    """As much of an OAuth provider as Flower's Okta login asks for. It signs everybody in."""

    def do_GET(self):
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        if "redirect_uri" not in query:
            return self._answer({"email": "ada@example.com", "email_verified": True})
        self.send_response(302)
        self.send_header(
            "Location", f"{query['redirect_uri']}?{urlencode({'code': 'code', 'state': query['state']})}"
        )
        return self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer({"access_token": "token"})

    def _answer(self, data):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())


def test_the_controls_work_under_oauth_and_say_when_the_login_has_ended(own_fleet, page):
    fleet, port = own_fleet(), processes.free_port()
    provider = fleet.held.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Provider))
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    fleet.held.callback(provider.shutdown)
    fleet.address = fleet.flower(
        "--auth=ada@example.com",
        "--auth-provider=flower.views.auth.OktaLoginHandler",
        "--oauth2-key=key",
        "--oauth2-secret=secret",
        f"--oauth2-redirect-uri=http://127.0.0.1:{port}/login",
        port=port,
        FLOWER_OAUTH2_OKTA_BASE_URL=f"http://127.0.0.1:{provider.server_port}",
    )
    run = fleet.durable.start(GO)
    page.goto(fleet.address)  # The login leads there, whatever was asked for.
    visit(page, fleet, run)
    confirm(page, "Pause")
    expect(page.locator("#status")).to_have_text("pending paused")
    propose(page, "Cancel run")
    page.context.clear_cookies(name="user")
    confirm(page)
    expect(page.locator("#dialog-error")).to_contain_text("Reload the page")
    expect(page.locator("#stale")).to_contain_text("You are no longer signed in")
    assert run.status() == "pending"
