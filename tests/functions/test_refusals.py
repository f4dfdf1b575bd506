"""What does not compile, what an expression cannot do, and the page that lists the rest."""

# ruff: noqa: E501 - each case is a line

import re
import textwrap

import pytest

from pgdurable_celery import Durable, GraphError, steps
from pgdurable_celery.compiler.frame import apply, value_node
from pgdurable_celery.compiler.statements import compile_function
from pgdurable_celery.graph import library
from pgdurable_celery.graph.envelope import write
from pgdurable_celery.graph.refs import literal
from tests.functions import oracle
from tests.functions.programs import load
from tests.functions.test_oracle import simulated
from tests.support.simulator import Simulator
from tests.support.site import ROOT

HEAD = """import httpx, json, os, random, time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pgdurable_celery import steps
from tests.functions.oracle import echo
KNOWN = [1]
def plain(): pass
class Own(Exception):
    def __init__(self, code): super().__init__(f"code {code}")
def function(a):
"""


def function_of(body, folder, name="program"):
    return load(HEAD + textwrap.indent(body, "    "), folder, name).function


REFUSED = {
    "httpx.get(a)": "`httpx.get` does I/O: move it into a task",
    "print(a)": "`print` does I/O",
    "time.sleep(1)": "write steps.now() or steps.sleep()",
    "return datetime.now()": "write steps.now()",
    "return random.random()": "is random",
    "return os.environ['HOME']": "cannot be stored in a run",
    "plain()": "mark it @steps.inline",
    "echo.delay(1)": "call echo(...) itself",
    "echo()": "missing 1 required",
    "a()": "is not known at import",
    "return nothing": "`nothing` is not defined",
    "if a: b = 1\nreturn b": "`b` may be read before it is set",
    "for b in a: pass\nreturn b": "`b` may be read before",
    "try: b = echo(1)\nexcept KeyError: pass\nreturn b": "`b` may be read before",
    "a and (b := 1)\nreturn b": "`b` may be read before",
    "try: echo(1)\nexcept KeyError as a: pass\nreturn a": "`a` may be read before",
    "b = a\na.append(1)": "`a` may have another name",
    "b = []\nfor _ in a:\n    c = [b]\nb[0] = 1": "`b` may have another name",
    "b = a\nb += [1]": "write b = b + ...",
    "a[0].append(1)": "write a[0] = [*a[0], x]",
    "a[0][1] = 1": "is inside another value",
    "KNOWN.append(1)": "belongs to the module",
    "for b in a:\n    a.remove(b)": "go through list(a)",
    "a.setdefault(1, []).append(2)": "d[key] = [*d.get(key, []), x]",
    "b = float('inf')": "use None or a Decimal",
    "return a.pop()": "must be a statement",
    "b = a\nc = a.pop()": "`a` may have another name",
    "return a.model_dump()": "pass it as it is",
    "a.b = 1": "a field cannot be set",
    "b = range(3)": "put list() around it",
    "return a is KNOWN": "write == or !=",
    "return a.__class__": "cannot reach `__class__`",
    "return '{0.real}'.format(a)": "write an f-string",
    "return any(echo(b) for b in a)": "a generator cannot make calls",
    "import os": "move it to the top",
    "match a:\n    case _: pass  # 2 lines": "write if and elif",
    "yield a": "cannot yield",
    "with open(a): pass": "`with` takes only",
    "raise Own(a)": "makes its own message",
    "try: echo(1)\nexcept Own as e: return e.args": "only the class and the message",
    "steps.sql(f'SELECT {a}')": "write $name in it",
    "with steps.retry(a): pass": "must be known at import",
    "with steps.atomic(): echo(echo(1))": "cannot span steps",
    "with steps.timeout(1):\n    try: echo(1)\n    finally: echo(2)": "`finally` would not run",
}


@pytest.mark.parametrize("body", REFUSED)
def test_it_is_refused_with_its_line_and_the_cure(body, tmp_path):
    line = HEAD.count("\n") + 1 + body.count("\n") - body.endswith("2 lines")
    with pytest.raises(GraphError, match=f"program.py:{line}: in function: .*{re.escape(REFUSED[body])}"):
        Durable().function(function_of(body, tmp_path))


@pytest.mark.parametrize(
    "body",
    [
        "b, batches = [], []\nfor n in range(5):\n    b.append(n)\n    if len(b) == 2:\n        batches.append(b)\n        b = []\nreturn batches, b",
        "b = [1]\necho({'b': [b]})\nb.append(2)\nreturn b",
        "if a and (b := echo(2)):\n    return b",
        "error = input = loop = größe = 2\ntry: raise Own(3)\nexcept Own as e: return f'{e}', isinstance(e, KeyError), error + input + loop + größe",
        "t = datetime(2030, 1, 31, tzinfo=UTC) + timedelta(days=a)\nreturn t, f'{t:%d %B}', t.date().isoformat(), t.timestamp(), t.month",
        "return (Decimal('1.005') * a).quantize(Decimal('0.01')), 0.1 + 0.2, 2.0, 1e22, 7 // -2, 2**70, {1: (), None: b'x'}, isinstance(a, int | str)",
        "d = {'b': 1, 'a': 2, **{'c': 0}}\ndel d['c']\nd.update(z=3)\nreturn d, sorted(d, key=d.get), max(['b', 'C'], key=str.lower), [*d.items()]",
        "return [[echo(x * y) for x in range(y)] for y in (1, 2)], [(x, [x for x in 'ab']) for x in (1, 2)]",
        "b, d = [1, 2, 3], {'k': 1}\nc = b.pop(0)\ne = d.pop('x', c)\nb[0] = b.pop()\nreturn b, c, d, e",
        "return sorted({1, 2} - {a}), {a} <= {1, 2}, next((n for n in (1, 2) if n > a), None), json.loads(json.dumps([a], indent=1))",
        "b = set()\nfor n in (3, 1, 3):\n    b.add(n)\nb |= {echo(n) for n in (2, 4)}\nb.discard(4)\nreturn b, [*b], b.issuperset([a]), f'{b}'",
        "try: raise Own(3)\nexcept Own as e: raise RuntimeError(e)",
        "try:\n    return echo(1)\nfinally:\n    return echo(2)",
    ],
)
def test_it_means_what_it_does_in_python(body, tmp_path):
    function = function_of(body, tmp_path)
    expected = oracle.in_python(function, {"a": 1})
    assert simulated(compile_function(function), {"a": 1}) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "9 ** 9 ** 9", "1 << 10 ** 12", "'ab' * 10 ** 12", "str([[[0] * 1000] * 1000] * 1000)", "sum(range(10 ** 15))", "f'{1:>{10 ** 11}}'",
        "'%099999999999d' % 1", "[0 for _ in range(10 ** 4) for _ in range(10 ** 4) if False]", "int(Decimal('1e999999'))",
        "round(1, -10 ** 9)", "'x'.zfill(10 ** 11)", "('x' * 10 ** 5).replace('x', 'y' * 10 ** 5)", "('x' * 10 ** 5).join('y' * 10 ** 5)",
        "0.5 in range(10 ** 15)", "str(zip())", "'a'.encode('punycode')", "json.dumps([[1]], indent=10 ** 10)", "datetime(2030, 1, 1).timestamp()",
    ],
)  # fmt: skip
def test_an_expression_is_bounded_and_the_same_on_every_worker(expression, tmp_path):
    assert simulated(compile_function(function_of(f"return {expression}", tmp_path)), {"a": 1})[0].startswith(
        "BadValue"
    )


@pytest.mark.parametrize(
    "expression",
    [
        apply("eval", literal("1")),
        apply(".format", literal("{0.__class__}"), literal(1)),
        apply("field", literal(1), literal("__class__")),
        apply("changed", literal([]), literal("__init__")),
        apply("item", literal([1]), literal(0), names=["a", "b", "c"]),
        apply("if"),
    ],
)
def test_a_graph_that_no_compiler_made_reaches_nothing_else(expression):
    assert Simulator(value_node(expression)).ending.status == "failed"


def test_an_endless_loop_with_no_work_ends_its_advance(tmp_path):
    simulator = Simulator(
        compile_function(function_of("while True:\n    while a < 10 ** 9: a += 1", tmp_path)), {"a": 0}
    )
    assert [(each.is_put_off, each.due_at <= simulator.run.now) for each in simulator.waiting] == [
        (True, True)
    ]


@pytest.mark.parametrize("calls", ["echo(1), echo(2)", "echo(b) for b in a"])
def test_calls_in_parallel_whose_results_are_not_used_are_one_line(calls, tmp_path):
    assert "steps.parallel" not in write(compile_function(function_of(f"steps.parallel({calls})", tmp_path)))


def test_moving_and_reformatting_change_no_graph(tmp_path):
    one = function_of("for b in a: echo({'k': b + echo(1)})", tmp_path, "one")
    other = function_of(
        '''"""Why."""\n\nfor b in (a):  # How.\n    echo({\n        "k": b + echo(1),\n    })''',
        tmp_path,
        "other",
    )
    assert write(compile_function(one)) == write(compile_function(other))


def test_the_page_lists_all_that_compiles():
    page = (ROOT / "docs/functions.md").read_text()
    methods = [
        name for table in (library.METHODS, library.CHANGES) for names in table.values() for name in names
    ]
    own = [
        name
        for name, each in vars(steps).items()
        if callable(each) and each.__module__ == steps.__name__ and name[0] != "_"
    ]
    assert [name for name in (*library.FUNCTIONS, *methods) if f"`{name}`" not in page] == []
    assert [name for name in own if len(name) > 1 and not re.search(rf"[`. ]{name}[(`]", page)] == []
