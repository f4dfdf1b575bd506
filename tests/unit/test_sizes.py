"""What a few reused objects can stand for is refused without being written out."""

import functools
from typing import Any

import pytest
from pydantic import create_model

from pgdurable_celery import BadValue, Durable, GraphError, child, join, ref, seq, sql, task
from pgdurable_celery.graph.envelope import to_envelope


def doubled(start, double, times=60):
    return functools.reduce(lambda value, _: double(value), range(times), start)


@pytest.mark.parametrize(
    "double",
    [
        lambda g: g >> g,
        lambda g: g & g,
        lambda g: seq(g, g),
        lambda g: g.catch(g),
        lambda g: join(child(g), child(g)),
    ],
)
def test_a_graph(double):
    with pytest.raises(GraphError, match=r"maximum node count|nodes in all"):
        to_envelope(doubled(sql("SELECT 1"), double))


def test_a_graph_of_few_nodes_with_large_arguments():
    with pytest.raises(GraphError, match="64 MiB"):
        to_envelope(seq(*[task("any", "x" * 2**22)] * 9000))


def test_a_condition():
    with pytest.raises(GraphError, match="10,000 terms"):
        doubled(ref("input"), lambda each: each & each)


Box = create_model("Box", left=(Any, None), right=(Any, None))


@pytest.mark.parametrize(
    "double", [lambda x: [x, x], lambda x: {"a": x, "b": (x,)}, lambda x: Box(left=x, right=x)]
)
@pytest.mark.parametrize("times", [26, 40])
def test_a_value(double, times):
    durable, value = Durable(database_url="postgresql:///unused"), doubled(1, double, times)
    typed = durable.workflow("typed", "SELECT 1", input=Box)
    for refuse in (
        lambda: durable.start("SELECT 1", value),
        lambda: typed.start({"left": value}),
        lambda: durable.signal("go", value, label="any"),
        lambda: task("any", value),
        lambda: child("any", value),
    ):
        with pytest.raises((BadValue, GraphError), match=r"over the limit of \d+ MiB"):
            refuse()


def test_one_that_contains_itself_twice():
    value = []
    value += [value, value]
    with pytest.raises(GraphError, match="contains itself"):
        task("any", value)
