"""Flower over HTTP: its own API, our pages' guards, and the metrics. tests/browser has the pages themselves."""

import html
import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pgdurable_celery import http, loop, ref, sleep, task, wait_for_signal
from tests.support import tasks
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until

OPEN = {"FLOWER_UNAUTHENTICATED_API": "1"}


def test_every_node_is_a_task_that_a_search_for_the_run_finds(own_fleet, run_ahead, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    api = fleet.flower(**OPEN) + "/api"
    fleet.worker("--task-events", concurrency=2)
    until(lambda: httpx.get(f"{api}/workers?status=1").json())
    steps = task(tasks.flaky, tag, 1) >> task(tasks.self_retrying, f"own {tag}", 1)
    run = fleet.durable.start("SELECT 1" >> steps >> task(tasks.boom, when=True).retry(1))
    error_of(run)

    def found():
        listed = httpx.get(f"{api}/tasks", params={"search": run.id}).json().values()
        return {each["name"]: each for each in listed if each["name"] != "pgdurable.coordinator"}

    expected = {
        "pgdurable.sql": ("SUCCESS", 0),
        "flaky": ("SUCCESS", 1),
        "self_retrying": ("SUCCESS", 1),
        "boom": ("FAILURE", 0),
    }
    until(lambda: {name: (each["state"], each["retries"]) for name, each in found().items()} == expected)
    assert found()["flaky"]["retried"]
    assert "in boom" in found()["boom"]["traceback"]
    assert {each["uuid"] for each in found().values()} == {str(each.task_id) for each in run.attempts()}


def test_a_node_that_is_run_ahead_shows_as_started_while_it_runs(own_fleet, tag):
    fleet = own_fleet()
    api = fleet.flower(**OPEN) + "/api"
    fleet.worker("--task-events", concurrency=1)
    until(lambda: httpx.get(f"{api}/workers?status=1").json())
    fleet.durable.start("SELECT 1" >> task(tasks.gated, tag))

    def states():
        return {each["name"]: each["state"] for each in httpx.get(f"{api}/tasks").json().values()}

    until(lambda: states().items() >= {("pgdurable.sql", "SUCCESS"), ("gated", "STARTED")})
    fleet.open_gate(tag)
    until(lambda: states()["gated"] == "SUCCESS")


def post(client, path, **form):
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', client.get(path).text)
    return client.post(path, data={name: html.unescape(text) for name, text in hidden} | form)


def test_the_pages_keep_flowers_login_prefix_and_xsrf_protection(own_fleet):
    fleet = own_fleet()
    base = fleet.flower("--basic-auth=ada:pw", "--url-prefix=ops") + "/ops"
    secret = http("https://user:hunter2@example.com", headers={"Authorization": "Bearer hunter2"})
    run = fleet.durable.start(secret, label="<script>alert(1)</script>")
    page = f"/workflows/{run.id}"
    readable = ["/workflows", page, f"{page}/state", f"{page}?node=00000001", f"{page}/fork"]
    assert {httpx.get(base + path).status_code for path in readable} == {401}
    with httpx.Client(base_url=base, auth=("ada", "pw")) as client:
        texts = [client.get(path).raise_for_status().text for path in readable]
        assert "&lt;script&gt;alert" in texts[0]
        assert "hunter2" not in "".join(texts)
        assert 'href="/ops/workflows"' in client.get("/tasks").text
        assert client.get("/workflows/ffffffff").status_code == 404
        assert client.post(f"{page}/cancel").status_code == 403
        assert post(client, f"{page}/signal", name="go", data="{oops").status_code == 400
        assert (post(client, f"{page}/cancel").status_code, run.status()) == (200, "cancelled")
        assert "cancelled. Fork to do a part again" in client.get(f"{page}/resume").text


@pytest.mark.parametrize(("options", "environment"), [(["--read-only"], OPEN), ([], {})])
def test_read_only_and_unauthenticated_flowers_refuse_to_act(own_fleet, options, environment):
    fleet = own_fleet()
    run = fleet.durable.start("SELECT 1")
    with httpx.Client(base_url=fleet.flower(*options, **environment)) as client:
        assert "data-dialog" not in client.get(f"/workflows/{run.id}").text
        assert (post(client, f"/workflows/{run.id}/cancel").status_code, run.status()) == (403, "pending")


def test_the_list_filters_searches_and_pages(own_fleet):
    fleet = own_fleet()
    base = fleet.flower() + "/workflows"
    many = fleet.durable.workflow("a & b", "SELECT 1").start_many(range(60))
    odd = fleet.durable.start("SELECT 1", key="k'1", label="l%1")
    odd.cancel()

    def listed(query):
        return re.findall(r'href="/workflows/(\w{8})"', httpx.get(base, params=query).text)

    for query in (
        {"search": "k'1"},
        {"search": " l%1 "},
        {"search": odd.id.upper()},
        {"status": "cancelled"},
    ):
        assert listed(query) == [odd.id]
    first = listed({"workflow": "a & b"})
    cursor = fleet.durable.get(first[-1]).info.cursor
    assert first + listed({"workflow": "a & b", "after": cursor}) == sorted(run.id for run in many)
    assert "<strong>60</strong> pending" in httpx.get(base).text


def test_metrics(own_fleet, tag):
    fleet = own_fleet()
    url = fleet.flower() + "/metrics"

    def metrics():
        families = text_string_to_metric_families(httpx.get(url).text)
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    fleet.durable.start(wait_for_signal("never") & sleep(600))
    assert metrics()["pgdurable_oldest_ready_node_seconds",] > 0
    worker = fleet.worker(concurrency=2)
    absorbing = loop(
        task(tasks.boom, when=ref("loop.index") < 2).retry(1), ref("loop.index") < 2, min_interval=0
    )
    fleet.durable.start(task(tasks.flaky, tag, 1) >> absorbing >> task(tasks.die, f"die {tag}", 1)).result(
        PATIENCE
    )
    worker.kill()
    fleet.rows("UPDATE df._due SET due_at = now(), ready_at = now() - interval '1 min' WHERE kind = 'timer'")
    found = metrics()
    assert found["pgdurable_timer_lag_seconds",] >= 60
    assert (
        found.items()
        >= {
            ("pgdurable_runs", "completed"): 1,
            ("pgdurable_runs", "running"): 1,
            ("pgdurable_retries_total",): 1,
            ("pgdurable_recoveries_total", "worker"): 1,
            ("pgdurable_absorbed_loop_failures_total",): 2,
        }.items()
    )
