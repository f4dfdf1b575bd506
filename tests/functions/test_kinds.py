"""Enums, sets, models and time zones mean in a function what they do in Python."""

import decimal
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from pgdurable_celery import Durable, GraphError, RunFailed
from pgdurable_celery.compiler.statements import compile_function
from tests.functions import kinds
from tests.functions.test_oracle import simulated
from tests.functions.test_refusals import function_of
from tests.support.waiting import PATIENCE

ENUMS = {"status": kinds.Status.NEW, "tier": kinds.Tier.GOLD, "level": kinds.Level.HIGH}
MODELS = {"order": kinds.Order(userId=7, roles={"viewer"}), "needed": {"admin"}}
ZONES = {"begins": datetime(2030, 10, 15, 9, tzinfo=kinds.PARIS), "zone": ZoneInfo("America/New_York")}
CASES = {
    kinds.zones: ZONES,
    kinds.enums: ENUMS,
    kinds.arguments: ENUMS,
    kinds.sets: MODELS,
    kinds.models: MODELS,
}


def test_on_a_worker(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead, celery={"task_track_started": True})
    fleet.worker(setup="import tests.functions.kinds", concurrency=1)
    for function, given in CASES.items():
        assert repr(fleet.durable.function(function).start(given).result(PATIENCE)) == repr(function(**given))
    with pytest.raises(RunFailed, match="ValueError: 'NEW' is not a valid Tier"):
        fleet.durable.function(kinds.not_a_member).start(ENUMS).result(PATIENCE)
    assert "EncodeError" not in fleet.log()


def test_what_a_run_does_not_keep_is_refused():
    def reads(order: kinds.Order):
        return order.gross

    with pytest.raises(GraphError, match=r"does not keep `Order\.gross`"):
        Durable().function(reads)


def test_a_child_cannot_change_its_callers_list():
    durable = Durable()

    @durable.function
    def child(items: list[int]):
        items.append(1)

    def parent(items: list[int]):
        child(items)
        return items

    with pytest.raises(GraphError, match="`child` changes `items`"):
        durable.function(parent)


def test_the_modules_decimal_context_holds(tmp_path):
    function = function_of("return Decimal('0.125').quantize(Decimal('0.01'))", tmp_path)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        graph = compile_function(function)
    assert simulated(graph, {"a": 1})[0] == "Decimal('0.13')"
