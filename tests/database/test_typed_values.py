"""Adding a type never changes what a task receives, other than by validation."""

import dataclasses
import enum
import ipaddress
import random
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from celery import Celery
from pydantic import BaseModel, Field, PlainSerializer, SecretBytes, SecretStr, create_model
from typing_extensions import TypedDict

from pgdurable_celery import BadValue, Durable, RunFailed, child, if_, ref, task, wait_for_signal
from pgdurable_celery.testing import Harness
from tests.support.site import sized


class Colour(enum.StrEnum):
    RED = "red"


class Rate(enum.Enum):
    LOW = Decimal("0.05")


class Line(BaseModel):
    price: Decimal


def decimal(rng):
    return Decimal(rng.randint(-(10**25), 10**25)).scaleb(-rng.randint(0, 6))


def moment(rng):
    return datetime(2026, 1, 1) + timedelta(microseconds=rng.randrange(10**14))


LEAVES = [
    (int, lambda rng: rng.randint(-(10**30), 10**30)),
    (float, lambda rng: rng.choice([1.0, 1e22, rng.uniform(-1, 1)])),
    (bool, lambda rng: rng.random() < 0.5),
    (str, lambda rng: rng.choice(["", "9.95", "Müller", "2026-01-01"])),
    (bytes, lambda rng: b"\xff" + rng.randbytes(3)),
    (Decimal, decimal),
    (pydantic.condecimal(allow_inf_nan=False), decimal),
    (Annotated[Decimal, PlainSerializer(float)], decimal),
    (Any, decimal),
    (UUID, lambda rng: UUID(int=rng.getrandbits(128))),
    (datetime, moment),
    (
        pydantic.AwareDatetime,
        lambda rng: moment(rng).replace(tzinfo=timezone(timedelta(hours=rng.randint(-9, 9)))),
    ),
    (date, lambda rng: moment(rng).date()),
    (time, lambda rng: moment(rng).time()),
    (timedelta, lambda rng: timedelta(microseconds=rng.randint(-(10**14), 10**14))),
    (Literal["a", 1], lambda rng: rng.choice(["a", 1])),
    (Colour, lambda rng: Colour.RED),
    (pydantic.ByteSize, lambda rng: rng.randrange(10**9)),
]


def random_field(rng, depth):
    """A type, and a value that is valid for it as it stands."""
    if not depth:
        kind, make = rng.choice(LEAVES)
        return kind, make(rng)
    kind, value = random_field(rng, depth - 1)
    return rng.choice(
        [
            lambda: (list[kind], [value, value]),
            lambda: (tuple[kind, int], (value, 1)),
            lambda: (deque[kind], [value]),
            lambda: (dict[str, kind], {"b": value, "a": value}),
            lambda: (dict[int, kind], {7: value}),
            lambda: (kind | None, rng.choice([value, None])),
            lambda: (create_model("Inner", it=(kind, ...)), {"it": value}),
            lambda: (create_model("Aliased", it=(kind, Field(alias="It"))), {"It": value}),
            lambda: (pydantic.RootModel[kind], value),
            lambda: (dataclasses.make_dataclass("Data", [("it", kind)]), {"it": value}),
            lambda: (TypedDict("Typed", {"it": kind}), {"it": value}),
            lambda: (NamedTuple("Pair", [("it", kind)]), (value,)),
        ]
    )()


@pytest.fixture
def durable(site):
    return Durable(Celery(set_as_current=False), database_url=site.url)


@pytest.fixture
def harness(durable):
    with Harness.around(durable) as harness:
        yield harness


def received(harness, graph, given=None):
    """As text, so that 1, 1.0 and Decimal(1) differ."""
    stub = harness.stub("take")
    harness.run(graph, given).result()
    return repr(stub.call_args.args[0])


# In batches, since a transaction slows down as its dead rows pile up.
@pytest.mark.parametrize("first", range(0, sized(200, 50), 25))
def test_over_random_field_types_by_every_way_that_a_model_enters(durable, harness, first):
    take = task("take", ref("input"))
    for seed in range(first, first + 25):
        rng = random.Random(seed)
        kind, value = random_field(rng, seed % 4)
        model, given = create_model("Order", it=(kind, ...)), {"it": value}
        typed, expected = durable.workflow(f"typed{seed}", take, input=model), received(harness, take, given)
        harness.stub("make", model(**given))

        assert received(harness, typed, given) == expected, seed
        assert received(harness, typed, model(**given)) == expected, seed
        assert received(harness, child(typed, ref("input")), given) == expected, seed
        assert received(harness, task("make").named("made") >> task("take", ref("made"))) == expected, seed


def test_a_decimal_stays_one_in_tasks_conditions_signals_and_results(durable, harness):
    @durable.app.task(name="double", shared=False)
    def double(price) -> Line:
        return Line(price=price * 2)

    @durable.app.task(name="dumped", shared=False, pydantic=True)
    def dumped(line: Line) -> Line:
        return line

    graph = (
        if_(ref("input.price") < Decimal(100), task(double, ref("input.price")).named("a"))
        >> task(dumped, ref("a")).named("b")
        >> wait_for_signal("go").named("go")
        >> task(double, ref("b.price"))
    )
    run = harness.run(durable.workflow("pricing", graph, input=Line, result=Line), {"price": "9.95"})
    harness.signal(run, "go", Line(price="0.10"))
    assert repr(run.result()) == "Line(price=Decimal('39.80'))"
    assert run.value("go")["data"] == {"price": Decimal("0.10")}


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (Rate, Rate.LOW, Decimal("0.05")),
        (set[Decimal], {"1.5"}, [Decimal("1.5")]),
        (dict[date, Decimal], {"2026-01-02": 1}, {"2026-01-02": Decimal(1)}),
        (Path, "/a/b", "/a/b"),
        (pydantic.HttpUrl, "https://example.com/a", "https://example.com/a"),
        (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.1"),
        (datetime, 0, datetime(1970, 1, 1, tzinfo=UTC)),
        (Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)], "asked for", "asked for"),
    ],
)
def test_what_a_run_has_no_form_for_arrives_as_pydantic_reads_it_again(
    durable, harness, kind, given, expected
):
    typed = durable.workflow(
        "typed", task("take", ref("input.it")), input=create_model("Order", it=(kind, ...))
    )
    assert received(harness, typed, {"it": given}) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (SecretStr, "hunter2"),
        (list[SecretBytes], [b"hunter2"]),
        (pydantic.Secret[int], 7),
        (float, float("inf")),
        (Any, 1j),
        (Any, object()),
    ],
)
def test_what_cannot_be_kept_is_refused_by_its_fields_name(durable, harness, kind, given):
    model = create_model("Login", token=(kind, ...))
    with pytest.raises(BadValue, match=r"input\['token'\].* cannot be stored") as refused:
        durable.workflow("typed", "SELECT 1", input=model).start({"token": given})
    harness.stub("make", model(token=given))
    with pytest.raises(RunFailed, match=r"the result\['token'\].* cannot be stored"):
        harness.run(task("make")).result()
    assert "hunter2" not in str(refused.value)


def test_a_start_from_sql_loses_no_digit_and_suits_a_strict_type(durable, harness):
    class Strict(BaseModel, strict=True):
        pair: tuple[int, date]

    durable.workflow("line", task("take", ref("input")), input=Line)
    durable.workflow("strict", task("take", ref("input")), input=Strict)
    stub = harness.stub("take")
    harness.drain()
    for name, given in (
        ("line", '{"price": 0.12345678901234567890123}'),
        ("strict", '{"pair": [1, "2026-01-02"]}'),
    ):
        durable._gateway.default.execute("SELECT df.start_workflow(%s, %s)", [name, given])
        harness.drain()
    assert [each.args[0] for each in stub.call_args_list] == [
        {"price": Decimal("0.12345678901234567890123")},
        {"pair": [1, date(2026, 1, 2)]},
    ]


def test_a_secret_that_celery_has_masked_is_refused(durable, harness):
    class Login(BaseModel):
        token: SecretStr

    @durable.app.task(name="log_in", shared=False, pydantic=True)
    def log_in() -> Login:
        return Login(token="hunter2")

    with pytest.raises(RunFailed, match=r"the result\['token'\].* is a secret"):
        harness.run(task(log_in)).result()
