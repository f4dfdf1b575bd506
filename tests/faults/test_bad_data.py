"""Bad data fails the node that meets it, and every failure of a run passes through its undo steps."""

import psycopg
import pytest

from pgdurable_celery import break_, child, fail, http, loop, map_, ref, sql, task, wait_for_signal
from tests.support import tasks
from tests.support.site import error_of, insert, wait_until_running
from tests.support.waiting import PATIENCE

BAD_JSON = {"deep": "[" * 1000 + "]" * 1000, "long integer": "1" + "0" * 5000}
USES = {
    "a map": map_(ref("got.json.items"), "SELECT 1"),
    "an argument": task(tasks.echo, ref("got.json.items")),
    "a statement": sql("SELECT $got.json.items.0"),
    "a break": loop(break_(ref("got.json.items"))),
    "a child's input": child("SELECT 1", ref("got.json.items")),
    "a reason": fail("$got.json.items.0"),
}
REFUSE = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE data_exception USING MESSAGE = 'no'; END $$;
CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON df._due FOR EACH ROW WHEN (NEW.payload::text ~ '{}') EXECUTE FUNCTION refuse();
"""


def undoable(tag):
    return task(tasks.mark, tag, "charge").compensate(insert(tag, "refund"))


@pytest.mark.parametrize("bad", BAD_JSON)
def test_a_kept_signal_that_cannot_be_read_fails_its_wait(fleet, tag, bad):
    wait = wait_for_signal("go").named("wait")
    run = fleet.durable.start(undoable(tag) >> wait.catch(insert(tag, "$error.type"), reraise=True))
    wait_until_running(run, "wait")
    fleet.rows(
        """WITH sent AS (INSERT INTO df._signals (instance_id, name, data) VALUES (%s, 'go', %s) RETURNING *)
           SELECT df._wake(instance_id, 'wake', json_build_object('signal', name, 'serial', id), wake) FROM sent""",
        run.id,
        f'{{"data": {BAD_JSON[bad]}}}',
    )
    assert "the signal 'go'" in error_of(run).message
    assert fleet.marks(tag) == ["charge", "BadValue", "refund"]


@pytest.mark.parametrize("bad", BAD_JSON)
def test_what_no_worker_could_read_is_refused_when_sent_from_sql(site, bad):
    run = site.durable.start("SELECT 1")
    for statement in (f"df.signal('{run.id}', 'go', %s)", "df.start_with('SELECT 1', %s)"):
        site.rows(f"SELECT {statement}", "[" * 800 + "1" * 4300 + "]" * 800)
        with pytest.raises(psycopg.DataError, match="send it as text"):
            site.rows(f"SELECT {statement}", BAD_JSON[bad])


@pytest.mark.parametrize("use", USES)
def test_a_nul_in_a_response_fails_the_node_that_uses_it(fleet, web, tag, use):
    web.answer(body=rb'{"items": ["a\u0000b"]}')
    fetch = http(web.url).named("got").compensate(insert(tag, "forget"))
    _, error = fleet.failure(
        undoable(tag) >> fetch >> USES[use].catch(insert(tag, "caught"), reraise=True), attempts=1
    )
    assert (error.type, len(web.requests)) == ("BadValue", 1)
    assert fleet.marks(tag) == ["charge", "caught", "forget", "refund"]


def test_a_statement_is_not_blamed_for_the_data_of_the_node_after_it(fleet, web, tag):
    web.answer(body=rb'{"items": ["a\u0000b"]}')
    step = insert(tag, "done").compensate(insert(tag, "undone"))
    fleet.failure(http(web.url).named("got") >> step >> USES["a map"], attempts=1)
    assert fleet.marks(tag) == ["done", "undone"]


def nested(depth):
    deep = sql(f"SELECT (repeat('[', {depth}) || repeat(']', {depth}))::json AS j").named("deep")
    return (deep & "SELECT 1") >> sql("SELECT $deep.j")


def test_json_from_sql_may_nest_to_the_limit(fleet):
    assert fleet.durable.start(nested(800)).wait(PATIENCE) == "completed"
    for depth in (801, 3000):
        assert "nested over 800" in fleet.failure(nested(depth), attempts=1)[1].message


def test_arguments_too_deep_for_a_pool_fail_their_node_and_not_the_worker(fleet):
    def nested(depth):
        return sql(f"SELECT (repeat('[', {depth}) || repeat(']', {depth}))::json") >> tasks.boom.s(when=False)

    assert fleet.result(nested(390)) is None
    assert "nested over 400" in fleet.failure(nested(600))[1].message


@pytest.mark.parametrize(
    ("refused", "marks", "undo_failed"),
    [("next", ["charge", "refund"], False), ("next|refund", ["charge"], True)],
)
def test_a_run_that_cannot_be_saved_is_undone_or_says_that_it_was_not(
    own_fleet, run_ahead, tag, refused, marks, undo_failed
):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.rows(REFUSE.format(refused))
    fleet.worker(concurrency=1)
    run, error = fleet.failure(undoable(tag) >> insert(tag, "next"))
    assert (error.message, fleet.marks(tag)) == ("no", marks)
    assert fleet.durable.list(undo_failed=undo_failed) == [run]
