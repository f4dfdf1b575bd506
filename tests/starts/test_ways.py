"""One table of cases, for every way in which a run can begin."""

import json

import pytest
from psycopg.conninfo import make_conninfo

from pgdurable_celery import BadValue, Durable, RunFailed, child, ref, sql
from tests.starts import billing
from tests.support.waiting import PATIENCE, until

FIRST = {"customer": "first", "amount": 500}


def only_child(parent):
    parent.wait(PATIENCE)
    (found,) = parent._gateway.app.pgdurable.list(parent=parent)
    return found


def from_sql(durable, call, *arguments):
    with durable._database.open() as connection:
        return durable.get(connection.execute(f"SELECT {call}", arguments).fetchone()[0])


def stranger(durable):
    """A program that does not have the workflow's code."""
    return Durable(database_url=durable.settings.database_url)


def original(durable):
    (run := durable.start("bill", FIRST)).wait(PATIENCE)
    return run


def debounced(durable, given):
    with durable._database.open() as connection, connection.transaction():
        first = durable.start("debounced", FIRST, tags={"first": True}, priority=5, connection=connection)
        assert durable.start("debounced", given, connection=connection) == first
    return first


def by_stored_schedule(durable, given):
    key = durable.schedule("bill", "* * * * * *", key="each second", input=given)
    try:
        return durable.get(
            until(lambda: next(each.last_run for each in durable.schedules() if each.key == key))
        )
    finally:
        durable.unschedule(key)


WAYS = {
    "start": lambda durable, given: durable.workflows["bill"].start(given),
    "start_many": lambda durable, given: durable.workflows["bill"].start_many([FIRST, given])[1],
    "by name": lambda durable, given: stranger(durable).start("bill", given),
    "from SQL": lambda durable, given: from_sql(durable, "df.start_workflow('bill', %s)", json.dumps(given)),
    "child": lambda durable, given: only_child(durable.start(child(durable.workflows["bill"], given))),
    "child by name": lambda durable, given: only_child(durable.start(child("bill", ref("input")), given)),
    "stored schedule": by_stored_schedule,
    "stranger's schedule": lambda durable, given: by_stored_schedule(stranger(durable), given),
    "fork": lambda durable, given: original(durable).fork("described", input=given),
    "stranger's fork": lambda durable, given: (
        stranger(durable).get(original(durable).id).fork("described", input=given)
    ),
    "fork from SQL": lambda durable, given: from_sql(
        durable, "df.fork(%s, 'described', %s)", original(durable).id, json.dumps(given)
    ),
    "debounced": debounced,
    "debounced by name": lambda durable, given: debounced(stranger(durable), given),
}
CASES = {
    "defaults": ({}, "NOBODY", "1.50"),
    "validation": ({"customer": "ada", "amount": "9.95"}, "ADA!", "9.95"),
}


def check(fleet, run, customer, amount, tenant=None):
    described = {
        "customer": repr(customer),
        "amount": f"Decimal('{amount}')",
        "note": "None",
        "receipt": "UUID",
    }
    assert run.result(PATIENCE) == described
    assert run.refresh().tags == {"kind": "bill", "customer": customer, "is_large": False}
    assert run in fleet.durable.list(tags={"customer": customer})
    assert run not in fleet.durable.list(tags={"customer": "FIRST!"})
    assert run.info.tenant == tenant
    order = (
        "SELECT priority, turn = df._turn(json_build_object('fair_by', %s::text)) FROM df._runs WHERE id = %s"
    )
    assert fleet.rows(order, customer, run.id) == [(-3, True)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", WAYS)
def test_each_applies_the_type_defaults_tags_priority_and_fairness(fleet, way, case):
    given, *expected = CASES[case]
    check(fleet, WAYS[way](fleet.durable, given), *expected)


@pytest.mark.parametrize("way", WAYS)
def test_each_keeps_the_tenant(fleet, way):
    fleet.rows("CREATE SCHEMA IF NOT EXISTS acme")
    durable = Durable(database_url=make_conninfo(fleet.url, options="-c search_path=acme,public"))
    billing.declare(durable)
    run = WAYS[way](durable, {})
    check(fleet, run, "NOBODY", "1.50", "acme")
    assert fleet.value("SELECT search_path FROM df._runs WHERE id = %s", run.id) == "acme,public"


@pytest.mark.parametrize("way", WAYS)
def test_none_runs_a_step_on_an_input_that_is_not_valid(fleet, way):
    runs = []

    def begin():
        runs.append(WAYS[way](fleet.durable, {"amount": "lots"}))
        runs[0].result(PATIENCE)

    with pytest.raises((BadValue, RunFailed), match="the input is not valid: amount"):
        begin()
    assert not any(run.attempts() for run in runs)


def test_a_schedule_in_code_does_the_same(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=billing.SETUP.replace("(durable)", "(durable, '* * * * * *')"), concurrency=1)
    check(fleet, until(lambda: fleet.durable.list(workflow="bill"))[0], "NOBODY", "1.50")
    check(fleet, fleet.durable.run_schedule("bill"), "NOBODY", "1.50")


def test_a_child_has_its_parents_tags_too_and_is_paused_and_erased_by_its_own(fleet):
    step = sql("SELECT 'bo' AS customer").named("row") >> child(fleet.durable.workflows["bill"], ref("row"))
    run = only_child(fleet.durable.start(step, tags={"batch": 7}))
    assert run.info.tags == {"batch": 7, "kind": "bill", "customer": "BO!", "is_large": False}
    assert fleet.durable.delete(tags={"customer": "BO!"}) == [run]


def test_a_worker_without_the_type_leaves_the_check_to_one_that_has_it(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup="from tests.starts import billing", concurrency=3)
    fleet.worker("--queues=other", setup=billing.SETUP, concurrency=1)
    until(lambda: fleet.rows("TABLE df._workflows"))
    for _ in range(6):
        check(fleet, fleet.durable.start("bill", {"customer": "ada", "amount": 9.95}), "ADA!", "9.95")


def test_a_child_that_no_worker_has_the_type_of_gets_the_plain_defaults(own_fleet):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    local = fleet.durable.workflow("local", "SELECT $input.amount * 2 AS total", input=billing.Bill)
    assert repr(fleet.result(child(local, {}))) == "[{'total': Decimal('3.00')}]"
