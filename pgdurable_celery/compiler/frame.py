"""The base of the compiler: where its nodes go, and what it names the values that it must keep."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pgdurable_celery.compiler.source import Refusal, Source
from pgdurable_celery.errors import GraphError
from pgdurable_celery.graph import configs, models
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.plan import COMPILED_NAME
from pgdurable_celery.graph.refs import Expression, literal
from pgdurable_celery.graph.templates import Template

T = TypeVar("T")
NONE = literal(None)
#: What these give can be gone through, but not stored.
LAZY = {"for", "range", "enumerate", "zip", "reversed", ".keys", ".values", ".items"}


def apply(function: str, *operands: Expression, names: Sequence[str] = ()) -> Expression:
    return Expression(op="apply", path=function, operands=operands, names=tuple(names))


def read(name: str) -> Expression:
    return Expression(op="ref", path=name)


def local(name: str) -> Expression:
    return apply("local", names=[name])


def whole(expression: Expression) -> Template:
    return Template(refs=(((), expression),))


def is_lazy(expression: Expression) -> bool:
    return expression.op == "apply" and expression.path in LAZY


def node(kind: str, *children: Node, name: str | None = None, **config: object) -> Node:
    return Node(kind=kind, config=configs.BY_KIND[kind].checked(config), children=children, name=name)


def value_node(expression: Expression, name: str | None = None, source: str = "") -> Node:
    return node("VALUE", name=name, value=whole(expression), source=source)


def if_node(test: Expression, then: Node, otherwise: Node | None = None, *, source: str) -> Node:
    return node("IF", then, *filter(None, [otherwise]), condition=apply("bool", test), source=source)


def sequence(nodes: Sequence[Node]) -> Node:
    return Node(kind="THEN", children=tuple(nodes)) if nodes[1:] else nodes[0] if nodes else value_node(NONE)


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for each in nodes:
        yield each
        yield from walk([*each.children, *each.wrappers, *filter(None, [each.condition])])


def with_source(given: Node, source: str) -> Node:
    """A statement's SQL is its own description, and a sequence or a race has no settings to hold one."""
    if given.kind in {"SQL", "THEN", "RACE"}:
        return given
    return given.model_copy(update={"config": given.config.model_copy(update={"source": source})})


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Around:
    """What the code that is being compiled stands inside. It reaches into inline helpers."""

    #: What the `with` blocks do to each piece of work, the outermost first.
    settings: tuple[Callable[[Node], Node], ...] = ()
    #: How many `except` clauses.
    handlers: int = 0
    is_in_finally: bool = False
    #: The timeout, race or generator that could stop it.
    stopped_by: str | None = None
    #: The undo tasks that the outermost loop has met, by their keys.
    undos: dict[str, Node] | None = None
    is_in_loop: bool = False
    helpers: tuple[object, ...] = ()


@dataclass
class Output:
    #: The function's own.
    variables: set[str]
    #: The function names something that its module defines further down.
    is_deferred: bool = False
    nodes: list[Node] = field(default_factory=list)
    around: Around = Around()
    #: The line that is being compiled. In an inline helper it is that of the call.
    line: int | None = None
    #: The models and enums in its parameters, and in the results of what it has called so far.
    classes: set[type] = field(default_factory=set)
    #: The list of what the present outermost loop has to undo, and how often each such name has been given.
    duties: str = ""
    duty_names: Counter[str] = field(default_factory=Counter)


class Frame:
    """The function itself, or one use of an inline helper."""

    def __init__(self, source: Source, output: Output, prefix: str = "") -> None:
        self.source, self.output, self._prefix = source, output, prefix
        #: The variables of the comprehensions and lambdas around.
        self.inner: Mapping[str, Expression] = {}
        #: The names of caught errors, each with the count of handlers outside its own.
        self.errors: Mapping[str, int] = {}
        self.temporaries: Counter[str] = Counter()

    def emit(self, *nodes: Node) -> None:
        self.output.nodes += [
            each.model_copy(update={"line": each.line or self.output.line}) for each in nodes
        ]

    def collect(self, compile: Callable[[], T], **around: Any) -> tuple[list[Node], T]:
        """The nodes that something would emit, and what it returns."""
        output = self.output
        outer, output.nodes = (output.nodes, output.around), []
        output.around = dataclasses.replace(output.around, **around)
        try:
            result = compile()
            return output.nodes, result
        finally:
            output.nodes, output.around = outer

    @contextlib.contextmanager
    def knowing(self, inner: Mapping[str, Expression]) -> Iterator[None]:
        outer, self.inner = self.inner, {**self.inner, **inner}
        try:
            yield
        finally:
            self.inner = outer

    @contextlib.contextmanager
    def at(self, where: ast.AST) -> Iterator[None]:
        """Give its line to the nodes that are emitted, and to a builder's error."""
        outer = self.output.line
        self.output.line = outer if self._prefix else getattr(where, "lineno", outer)
        try:
            yield
        except Refusal:
            raise
        except GraphError as error:
            raise self.refusal(where, str(error)) from None
        finally:
            self.output.line = outer

    def note_types(self, annotations: Iterable[object]) -> None:
        for each in annotations:
            models.classes_in(each, self.output.classes)

    def refusal(self, where: ast.AST, problem: str) -> Refusal:
        return self.source.refusal(where, problem)

    def name_of(self, variable: str) -> str:
        is_plain = variable.isascii() and not (self._prefix or variable.startswith(COMPILED_NAME))
        return (
            variable
            if is_plain
            else self.hidden("v" + (variable if variable.isascii() else digest(variable)))
        )

    def hidden(self, name: str) -> str:
        return f"{COMPILED_NAME}{self._prefix}{name}"

    def temporary(self, of: ast.AST | str) -> str:
        """A name that follows from what it holds, so that a run's value cannot pass for another's after an edit."""
        name = digest(of if isinstance(of, str) else ast.unparse(of))
        self.temporaries[name] += 1
        return self.hidden(f"t{name}_{self.temporaries[name]}")

    def keep(self, expression: Expression, of: ast.AST | str) -> Expression:
        """Work it out now, and read it later."""
        if expression.op == "constant" or (expression.op == "apply" and expression.path == "lambda"):
            return expression
        self.emit(
            value_node(
                apply("list", expression) if is_lazy(expression) else expression, name := self.temporary(of)
            )
        )
        return read(name)

    def result_of(self, made: Node, of: ast.AST) -> Expression:
        self.emit(made.model_copy(update={"name": (name := self.temporary(of))}))
        return read(name)

    def in_order(self, parts: Sequence[Callable[[], Expression]], of: ast.AST) -> list[Expression]:
        """Compile operands. Python works out each before the calls in those after it, so such a one is kept."""
        compiled, operands = [self.collect(each) for each in parts], []
        for index, (nodes, operand) in enumerate(compiled):
            self.emit(*nodes)
            later = [each for nodes, _ in compiled[index + 1 :] for each in nodes]
            is_safe = not later or (
                operand.op == "ref" and all(each.name != operand.path for each in walk(later))
            )
            operands.append(operand if is_safe else self.keep(operand, f"{index} of {ast.unparse(of)}"))
        return operands

    def ending_in(self, nodes: list[Node], result: Expression) -> Node:
        """A graph whose result is that of an expression."""
        is_last = result.op == "ref" and nodes and nodes[-1].name == result.path
        return sequence(nodes if is_last else [*nodes, value_node(result)])
