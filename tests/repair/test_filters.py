"""Tags, the one filter, and the actions that take it."""

import json
from datetime import timedelta

import psycopg
import pytest

from pgdurable_celery import BadValue, child, fail, ref, sleep, task, wait_for_signal
from pgdurable_celery.client import many
from tests.support.site import cli
from tests.support.waiting import PATIENCE, until


def test_each_condition_in_python_sql_and_the_command_line(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    durable = fleet.durable
    flow = durable.workflow(
        "order", child(wait_for_signal("paid")), tags={"customer": ref("input.id"), "shop": "main"}
    )
    parent = flow.start({"id": 7}, key="ORD-2031-10482-Initech", tags={"rush": True})
    until(parent.waits)
    (kid,) = durable.list(parent=parent)
    failed = durable.start(task("boom"), label="50%_off", tags={"customer": "7"}, attempts=1)
    failed.wait(PATIENCE)
    (attempt,) = failed.attempts()
    end, second = failed.refresh().ended_at, timedelta(seconds=1)

    assert kid.info.tags == {"customer": 7, "shop": "main", "rush": True}
    for only, expected in [
        ({"tags": {"customer": 7}}, [failed, kid, parent]),
        ({"tags": {"customer": "7", "rush": True}, "top_level": True}, [parent]),
        ({"tags": {"customer": 8}}, []),
        ({"search": " 10482-initech "}, [parent]),
        ({"search": "%_"}, [failed]),
        ({"search": str(attempt.task_id)}, [failed]),
        ({"status": "Failed", "error_type": "ValueError"}, [failed]),
        ({"error_type": "KeyError"}, []),
        ({"workflow": "order", "paused": False}, [parent]),
        ({"ended_since": end, "ended_until": end + second}, [failed]),
        ({"ended_until": end}, []),
    ]:
        in_sql = fleet.rows(
            "SELECT id FROM df.list(%s::jsonb)",
            json.dumps(only, default=str).replace(" 10482-initech ", "10482"),
        )
        assert durable.list(**only) == expected, only
        assert (durable.count(**only), [each for (each,) in in_sql]) == (
            len(expected),
            [each.id for each in expected],
        ), only
    assert fleet.value("SELECT df.count(df.filter(tags => '{\"customer\": 7}', status => 'failed'))") == 1
    assert cli(fleet.url, "count", "--tag", "customer=7", "--top-level").output == "2\n"
    assert "There are more than 2" in cli(fleet.url, "list", "--limit", "2").stderr


def test_a_wrong_or_empty_filter_is_an_error(site):
    with pytest.raises(BadValue, match="no status 'faild'"):
        site.durable.list(status="faild")
    with pytest.raises(TypeError, match="did you mean 'tags'"):
        site.durable.count(tag={"a": 1})
    with pytest.raises(BadValue, match="plain values"):
        site.durable.start(sleep(1), tags={"a": [1]})
    for action in (site.durable.cancel, site.durable.pause, site.durable.delete, site.durable.upgrade):
        with pytest.raises(BadValue, match="the filter is empty"):
            action(tags={}, search=" ", workflow=None, top_level=False)
    for wrong, said in (
        ("df.filter()", "is empty"),
        ("df.filter(status => 'faild')", "no status"),
        ("'{\"tag\": 1}'", "filtered by"),
    ):
        with pytest.raises(psycopg.Error, match=said):
            site.rows(f"SELECT df.cancel_all({wrong})")


@pytest.mark.parametrize("only", [{"label": "x"}, {"tags": {"a": 1}}], ids=["label", "tags"])
def test_pages_are_whole_though_their_last_runs_are_deleted(site, only):
    started, listed, after = site.durable.start_many(sleep(1), range(7), label="x", tags={"a": 1}), [], None
    while page := site.durable.list(**only, limit=3, after=after):
        listed, after = listed + page, page[-1]
        after.delete(cancel=True)
    assert sorted(each.id for each in listed) == sorted(each.id for each in started)


def test_bulk_actions_go_in_batches_and_can_be_tried_first(fleet, tag):
    durable, told = fleet.durable, []
    runs = durable.start_many(wait_for_signal("paid") >> fail("no"), range(230), tags={tag: 1})
    other = durable.start(wait_for_signal("paid"), tags={tag: 2})

    assert len(durable.cancel(tags={tag: 1}, dry_run=True)) == 230
    assert set(durable.signal("paid", tags={tag: 1}, progress=lambda *seen: told.append(seen))) == set(runs)
    assert told == [(200, 230), (230, 230)]
    until(lambda: durable.count(tags={tag: 1}, status="failed") == 230)
    assert len(durable.resume(tags={tag: 1})) == 230
    until(lambda: durable.count(tags={tag: 1}, status="failed") == 230)
    assert len(durable.delete(tags={tag: 1})) == 230
    assert cli(fleet.url, "signal", "--tag", f"{tag}=2", "paid", "5").output == f"Signalled {other.id}\n"
    assert other.result(PATIENCE)["data"] == 5


def test_a_resume_with_no_filter_is_refused(site):
    with pytest.raises(BadValue, match="the filter is empty, so this would resume every run"):
        site.durable.resume()


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_no_parent_fails_because_its_child_went_first(own_fleet, monkeypatch, action):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    parents = fleet.durable.start_many(child(wait_for_signal("go")), range(3), tags={"batch": 1})
    until(lambda: fleet.durable.count(status="running") == 6)
    monkeypatch.setattr(many, "_BATCH", 3)  # The children are newer, and so fill the first.

    def look(*_):
        assert fleet.durable.count(status="running") in {0, 6}  # No parent is left without its child.

    how = {"cancel": True} if action == "delete" else {}
    assert set(getattr(fleet.durable, action)(tags={"batch": 1}, progress=look, **how)) == set(parents)
    assert fleet.durable.count(status="cancelled") == fleet.durable.count() == (0 if how else 6)


def test_a_match_is_cancelled_though_another_run_waits_for_it(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=2)
    graph = child(wait_for_signal("go"), key="shared")
    parent = fleet.durable.start(graph, tags={"batch": 1})
    until(parent.waits)
    until(fleet.durable.start(graph).waits)
    assert set(fleet.durable.cancel(tags={"batch": 1})) == {parent, fleet.durable.get(key="shared")}
    assert fleet.durable.count(status="cancelled") == 2
