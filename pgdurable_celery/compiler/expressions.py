"""From Python's expressions to stored ones. A call in one is emitted as a node, and the expression reads its result."""

from __future__ import annotations

import abc
import ast
import enum
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from pgdurable_celery.compiler import constants
from pgdurable_celery.compiler.frame import (
    NONE,
    Frame,
    apply,
    if_node,
    is_lazy,
    local,
    read,
    sequence,
    value_node,
)
from pgdurable_celery.compiler.source import UNKNOWN, Refusal, names_in
from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import models
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.refs import Expression, literal

SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.USub: "negative", ast.UAdd: "positive", ast.Invert: "inverse", ast.Not: "not",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
_CONVERSIONS = {ord("s"): "str", ord("r"): "repr", ord("a"): "ascii"}
_CURES: dict[type[ast.AST], str] = {
    ast.Lambda: "a lambda can only be the key= of sorted, min or max: for more, write a helper with @steps.inline",
    ast.Await: "a workflow does not await: call an async task as any other",
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "a workflow cannot yield: return a list"),
}
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Expressions(Frame, abc.ABC):
    @abc.abstractmethod
    def call(self, node: ast.Call) -> Expression: ...

    @abc.abstractmethod
    def comprehension_with_calls(self, node: ast.ListComp | ast.DictComp, /) -> Expression: ...

    def resolve(self, node: ast.expr) -> Any:
        root = next(each for each in ast.walk(node) if not isinstance(each, ast.Attribute))
        return UNKNOWN if getattr(root, "id", None) in self.inner else self.source.resolve(node)

    def value(self, node: ast.expr | None) -> Expression:
        """An expression whose value a run can store."""
        if is_lazy(expression := self.expression(node)):
            assert node
            raise self.refusal(node, f"`{ast.unparse(node)}` cannot be stored: put list() around it")
        return expression

    def values(self, nodes: Sequence[ast.expr | None], of: ast.AST) -> list[Expression]:
        return self.in_order([functools.partial(self.value, each) for each in nodes], of)

    def expression(self, node: ast.expr | None) -> Expression:  # noqa: C901 - one case for each kind
        match node:
            case None:
                return NONE
            case ast.Constant(given):
                return self.constant(given, node)
            case ast.Name() | ast.Attribute():
                return self._named(node)
            case ast.BinOp(left, op, right) if type(op) in SYMBOLS:
                return apply(SYMBOLS[type(op)], *self.values([left, right], node))
            case ast.UnaryOp(op, operand):
                return apply(SYMBOLS[type(op)], self.expression(operand))
            case ast.BoolOp(op, operands):
                return self._either("or" if isinstance(op, ast.Or) else "and", operands, node)
            case ast.IfExp():
                return self._if(node)
            case ast.Compare():
                return self._compare(node)
            case ast.Subscript(owner, ast.Slice(lower, upper, step)):
                return apply("slice", *self.values([owner, lower, upper, step], node))
            case ast.Subscript(owner, key):
                return apply("item", *self.values([owner, key], node))
            case ast.List(members):
                return self.listed(members, node)
            case ast.Tuple(members):
                return apply("tuple", self.listed(members, node))
            case ast.Set(members):
                return apply("set", self.listed(members, node))
            case ast.SetComp(member, generators):
                return apply(
                    "set", self._comprehension(ast.copy_location(ast.ListComp(member, generators), node))
                )
            case ast.Dict():
                return self._dict(node)
            case ast.JoinedStr(parts):
                return apply("text of", *self.values(parts, node))
            case ast.FormattedValue():
                return self._formatted(node)
            case ast.NamedExpr(target, given):
                if self.inner:
                    raise self.refusal(
                        node, ":= cannot be used in a comprehension or a lambda: write a for loop"
                    )
                self.emit(
                    value_node(self.value(given), name := self.name_of(target.id), ast.unparse(node)[1:-1])
                )
                return read(name)
            case ast.ListComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.Call():
                return self.call(node)
        raise self.refusal(
            node, _CURES.get(type(node), f"`{ast.unparse(node)}` does not compile: do this in a task")
        )

    def constant(self, given: object, node: ast.expr) -> Expression:
        try:
            if callable(given) or isinstance(given, types.ModuleType):
                raise GraphError("it is not a value")
            return constants.expression_of(given)
        except GraphError as error:
            why = str(error).removeprefix("a ref's constant").removeprefix(" cannot be stored: ")
            raise self.refusal(
                node, f"`{ast.unparse(node)}` cannot be stored in a run ({why}): use it in a task"
            ) from None

    def static(self, node: ast.expr) -> Any:
        """A value that must be known at import."""
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(self.static, node.elts))
        if (found := self.resolve(node)) is not UNKNOWN:
            return found
        if (known := self.known(node)) is UNKNOWN:
            raise self.refusal(
                node,
                f"`{ast.unparse(node)}` must be known at import: write it out, or make it a constant of the module",
            )
        return known

    def known(self, node: ast.expr) -> Any:
        """Its value, or `UNKNOWN` if that depends on the run."""
        try:
            nodes, expression = self.collect(lambda: self.expression(node))
            return UNKNOWN if nodes else expression.evaluate(constants.NoScope()).to_python(exact=True)
        except (BadValue, Refusal):
            return UNKNOWN

    def caught(self, node: ast.expr, part: str) -> Expression | None:
        """A part of the error that an `except ... as` has named."""
        if not isinstance(node, ast.Name) or node.id not in self.errors or node.id in self.inner:
            return None
        return self.part_of_error(self.output.around.handlers - self.errors[node.id] - 1, part)

    def part_of_error(self, further_out: int, part: str) -> Expression:
        return apply("item", apply("provided", names=[f"error {further_out}"]), literal(part))

    def _named(self, node: ast.Name | ast.Attribute) -> Expression:
        if (found := self.resolve(node)) is not UNKNOWN:
            return self.constant(found, node)
        match node:
            case ast.Name(name) if name in self.inner:
                return self.inner[name]
            case ast.Name(name) if name in self.errors:
                cure = f"use str({name}), type({name}).__name__ or isinstance(), or have the task return what you need"
                raise self.refusal(node, f"a run keeps only the class and the message of `{name}`: {cure}")
            case ast.Name(name):
                return read(self.name_of(name))
            case ast.Attribute(ast.Call(kind, [given]), "__name__") if self.resolve(kind) is type:
                if named := self.caught(given, "type"):
                    return named
        assert isinstance(node, ast.Attribute)
        if node.attr.startswith("__"):
            raise self.refusal(node, f"an expression cannot reach `{node.attr}`: do this in a task")
        owner = self.value(node.value)
        kept = {kind: models.is_stored(kind, node.attr) for kind in self.output.classes}
        if True not in kept.values() and (lacking := [kind.__name__ for kind in kept if kept[kind] is False]):
            cure = "make it a field or a computed_field, or read it in a task"
            raise self.refusal(node, f"a run does not keep `{min(lacking)}.{node.attr}`: {cure}")
        return apply("field", owner, literal(node.attr))

    def _either(self, word: str, operands: list[ast.expr], of: ast.expr) -> Expression:
        first = self.value(operands[0])
        if not operands[1:]:
            return first
        return self._unless_decided(word, first, lambda: self._either(word, operands[1:], of), of)

    def _unless_decided(
        self, word: str, first: Expression, rest: Callable[[], Expression], of: ast.expr
    ) -> Expression:
        nodes, second = self.collect(rest)
        if not nodes:
            return apply(word, first, second)
        self.emit(value_node(first, name := self.temporary(of)))
        test = read(name) if word == "and" else apply("not", read(name))
        self.emit(if_node(test, sequence([*nodes, value_node(second, name)]), source=ast.unparse(of)))
        return read(name)

    def _if(self, node: ast.IfExp) -> Expression:
        test = self.expression(node.test)
        arms = [self.collect(functools.partial(self.value, each)) for each in (node.body, node.orelse)]
        if not any(nodes for nodes, _ in arms):
            return apply("if", test, *(result for _, result in arms))
        graphs = (self.ending_in(*each) for each in arms)
        return self.result_of(if_node(test, *graphs, source=f"if {ast.unparse(node.test)}"), node)

    def _compare(self, node: ast.Compare) -> Expression:
        symbols, operands = [SYMBOLS[type(op)] for op in node.ops], [node.left, *node.comparators]
        parts = [functools.partial(self.expression, each) for each in operands]
        for index, symbol in enumerate(symbols):
            pair = operands[index : index + 2]
            is_singleton = any(
                (isinstance(each, ast.Constant) and isinstance(each.value, bool | None))
                or isinstance(self.resolve(each), enum.Enum)
                for each in pair
            )
            if symbol.startswith("is") and not is_singleton:
                raise self.refusal(
                    node,
                    "a run keeps values, not objects, so `is` needs None, True, False or an enum's member: write == or !=",
                )
        if not self.collect(lambda: [each() for each in parts[2:]])[0]:
            first_two = self.in_order(parts[:2], node)
            return apply("compare", *first_two, *(each() for each in parts[2:]), names=symbols)

        def chain(left: Callable[[], Expression], index: int) -> Expression:
            is_last = index == len(symbols) - 1
            right = (
                parts[index + 1] if is_last else lambda: self.keep(parts[index + 1](), operands[index + 1])
            )
            pair = self.in_order([left, right], node)
            test = apply("compare", *pair, names=symbols[index : index + 1])
            return (
                test
                if is_last
                else self._unless_decided("and", test, lambda: chain(lambda: pair[1], index + 1), node)
            )

        return chain(parts[0], 0)

    def member(self, node: ast.expr) -> Expression:
        """One of a list or of a call's arguments. A starred one gives a list."""
        return (
            apply("list", self.expression(node.value)) if isinstance(node, ast.Starred) else self.value(node)
        )

    def joined(self, nodes: Sequence[ast.expr], members: Sequence[Expression]) -> Expression:
        if not any(isinstance(each, ast.Starred) for each in nodes):
            return apply("list of", *members)
        lists = (
            each if isinstance(node, ast.Starred) else apply("list of", each)
            for node, each in zip(nodes, members, strict=True)
        )
        return functools.reduce(functools.partial(apply, "+"), lists)

    def listed(self, nodes: Sequence[ast.expr], of: ast.AST) -> Expression:
        return self.joined(nodes, self.in_order([functools.partial(self.member, each) for each in nodes], of))

    def _dict(self, node: ast.Dict) -> Expression:
        flat = self.values([part for pair in zip(node.keys, node.values, strict=True) for part in pair], node)
        if all(node.keys):
            return apply("dict of", *flat)
        pairs = zip(node.keys, flat[::2], flat[1::2], strict=True)
        return apply(
            "merged", *(apply("dict of", key, each) if written else each for written, key, each in pairs)
        )

    def _formatted(self, node: ast.FormattedValue) -> Expression:
        def given() -> Expression:
            is_plain = node.conversion in {-1, ord("s")} and not node.format_spec
            shown = (is_plain and self.caught(node.value, "message")) or self.value(node.value)
            return apply(_CONVERSIONS[node.conversion], shown) if node.conversion in _CONVERSIONS else shown

        return apply(
            "format",
            *self.in_order([given, lambda: self.value(node.format_spec or ast.Constant(""))], node.value),
        )

    def _comprehension(self, node: ast.ListComp | ast.DictComp | ast.GeneratorExp) -> Expression:
        made = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        nodes, source = self.collect(lambda: self.expression(node.generators[0].iter))
        inside, members = self.generated(node, source, lambda: self.value(made))
        if not inside:
            self.emit(*nodes)
            return (
                members
                if isinstance(node, ast.GeneratorExp)
                else apply("dict" if isinstance(node, ast.DictComp) else "list", members)
            )
        if isinstance(node, ast.GeneratorExp):
            raise self.refusal(
                node,
                "a generator cannot make calls: write a list comprehension, or give it to steps.parallel",
            )
        return self.comprehension_with_calls(node)

    def generated(
        self, node: _Comprehension, source: Expression, made: Callable[[], Expression]
    ) -> tuple[list[Node], Expression]:
        """An expression for the members, and the nodes that it would need for each. It is good only if there are none."""

        def clause(index: int, source: Expression) -> Expression:
            each, name = node.generators[index], str(len(self.inner))
            if each.is_async:
                raise self.refusal(node, _CURES[ast.Await])
            return apply(
                "for",
                source,
                self._binding(each.target, local(name), name, lambda: body(index)),
                names=[name],
            )

        def body(index: int) -> Expression:
            tests = [self.expression(each) for each in node.generators[index].ifs]
            later = node.generators[index + 1 :]
            members = clause(index + 1, self.expression(later[0].iter)) if later else apply("list of", made())
            return apply("if", apply("and", *tests), members, apply("list of")) if tests else members

        return self.collect(lambda: clause(0, source))

    def _binding(
        self, target: ast.expr, given: Expression, name: str, body: Callable[[], Expression]
    ) -> Expression:
        """`name` is not in use. Each level of unpacking is a `for` over one list, under a longer name."""
        if isinstance(target, ast.Name):
            with self.knowing({target.id: given, name: NONE}):
                return body()
        if not isinstance(target, ast.Tuple | ast.List) or not names_in(target):
            raise self.refusal(target, "a comprehension can bind only variables")
        parts = [each.value if isinstance(each, ast.Starred) else each for each in target.elts]

        def rest(index: int) -> Expression:
            part = apply("item", local(f"{name}."), literal(index))
            return (
                self._binding(parts[index], part, f"{name}.{index}", lambda: rest(index + 1))
                if parts[index:]
                else body()
            )

        return apply("for", apply("list of", unpacked(target, given)), rest(0), names=[f"{name}."])


def unpacked(target: ast.Tuple | ast.List, given: Expression) -> Expression:
    star = next((index for index, each in enumerate(target.elts) if isinstance(each, ast.Starred)), None)
    return apply("unpacked", given, literal(len(target.elts)), literal(star))
