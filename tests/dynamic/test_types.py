"""Typed workflows, as pydantic, mypy and pyright see them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from celery import Celery
from pydantic import BaseModel, ConfigDict

from pgdurable_celery import BadValue, Durable, GraphError, Node, if_, map_, ref, sql, task
from tests.support.site import ROOT
from tests.support.waiting import PATIENCE

app = Celery(set_as_current=False)


class Line(BaseModel):
    sku: str


class Order(BaseModel):
    tenant: int
    lines: list[Line] = []
    gift: Line | None = None
    extra: dict = {}


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Report(BaseModel):
    rows: int


@app.task(name="fetch", shared=False)
def fetch() -> Order: ...


@app.task(name="decide", shared=False)
def decide() -> Order | Node: ...


@app.task(name="anything", shared=False)
def anything() -> Open: ...


def test_the_input_and_the_result_are_validated(fleet, tag):
    durable = Durable(database_url=fleet.url)
    flow = durable.workflow(tag, sql("SELECT $input.tenant AS rows"), input=Order, result=Report)

    assert flow.start(Order(tenant=3)).result(PATIENCE) == Report(rows=3)
    assert durable.start(tag, {"tenant": "4"}).result(PATIENCE) == Report(rows=4)
    with pytest.raises(BadValue, match=r"the input is not valid: lines\.0\.sku: Field required"):
        flow.start({"tenant": 1, "lines": [{}]})
    with pytest.raises(BadValue, match="the result is not valid: rows: Field required"):
        durable.workflow("other", sql("SELECT 1 AS n"), result=Report).start().result(PATIENCE)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            task("x", ref("input.tenat")),
            "input.tenat cannot be read: Order has no field 'tenat'; did you mean 'tenant'",
        ),
        (sql("SELECT $input.tenat"), "did you mean 'tenant'"),
        (if_(ref("input.gift.skus") == 1, "SELECT 1"), "Line has no field 'skus'; did you mean 'sku'"),
        (map_(ref("input.lines"), task("x", ref("item.price"))), "Line has no field 'price'; it has sku"),
        (
            task(fetch).named("order").timeout(5) >> task("x", ref("order.lines.0.skus")),
            "root.right: order.lines.0.skus",
        ),
        (
            fetch.si() >> task(fetch.si()).named("order") >> task("x").set(queue=ref("order.queue")),
            "no field 'queue'",
        ),
    ],
)
def test_a_ref_to_a_field_that_cannot_be_there_is_refused(graph, message):
    with pytest.raises(GraphError, match=re.escape(message)):
        Durable().workflow("w", graph, input=Order)


def test_what_the_types_leave_open_is_allowed():
    known = task("x", ref("input.extra.any.thing"), ref("input.nope", default=0), ref("input.gift.sku"))
    unknown = (
        task(decide).named("a") >> task(anything).named("b") >> task(fetch).catch("SELECT 1 AS z").named("c")
    )
    graph = known >> unknown >> "SELECT $a.z, $b.z, $c.z, $input.nope?"

    assert Durable().workflow("w", graph, input=Order).name == "w"
    with pytest.raises(GraphError, match="did you mean 'tenant'"):
        Durable().workflow("w", graph, input=Order, fair_by=ref("input.tenat"))


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--cache-dir=cache"], ["pyright", f"--pythonpath={sys.executable}"]],
    ids=["mypy", "pyright"],
)
def test_a_type_checker_finds_each_planted_mistake_and_no_other(checker, tmp_path, monkeypatch):
    source = Path(__file__).with_name("planted.py.txt").read_text()
    (tmp_path / "planted.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    said = subprocess.run(
        [sys.executable, "-m", *checker, "planted.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    ).stdout

    found = {int(line) for line in re.findall(r"planted\.py:(\d+)[\d: -]*error", said)}
    assert found == {
        number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")
    }, said
