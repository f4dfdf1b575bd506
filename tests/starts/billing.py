"""Workflows that the tests and their workers both declare."""

from decimal import Decimal
from uuid import UUID, uuid4

from pydantic import BaseModel, Field, field_validator

from pgdurable_celery import Debounce, ref, task
from tests.support.tasks import app, write_mark

SETUP = "from tests.starts import billing; billing.declare(durable)"


class Bill(BaseModel, extra="forbid"):
    customer: str = "NOBODY"
    amount: Decimal = Decimal("1.50")
    note: str = None  # Pydantic does not validate a default.
    receipt: UUID = Field(default_factory=uuid4)

    @field_validator("customer")
    @classmethod
    def _once(cls, name):
        return name.upper() + "!"


@app.task(name="billing.describe")
def describe(bill):
    return {name: repr(each) for name, each in bill.items()} | {"receipt": type(bill["receipt"]).__name__}


@app.task(name="billing.spawn")
def spawn(tag, inputs, key=None):
    """Starts some runs, in another order each time, and fails the first two times."""
    tries = write_mark(tag)
    runs = [app.pgdurable.start("bill", each, key=key) for each in inputs[:: (-1) ** tries]]
    if tries < 3:
        raise ValueError("not yet")
    return [run.id for run in runs]


@app.task(name="billing.find")
def find(key):
    return app.pgdurable.get(key=key).id


def declare(durable, schedule=None):
    graph = task("billing.describe", ref("input")).named("described")
    tags = {"kind": "bill", "customer": ref("input.customer"), "is_large": ref("input.amount") > 100}
    settings = {"input": Bill, "tags": tags, "priority": -3, "fair_by": ref("input.customer")}
    durable.workflow("bill", graph, **settings, schedule=schedule)
    durable.workflow("debounced", graph, **settings, debounce=Debounce(0.5))


@app.task(name="billing.result_of")
def result_of(run_id):
    return app.pgdurable.get(run_id).result()
