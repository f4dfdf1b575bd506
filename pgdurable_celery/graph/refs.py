"""`ref("a.b")` and the expressions made from it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NoReturn, Protocol

import msgspec
from pydantic import BaseModel, ConfigDict

from pgdurable_celery.errors import BadValue, GraphError
from pgdurable_celery.graph import evaluation
from pgdurable_celery.graph.library import ARITHMETIC, COMPARISONS
from pgdurable_celery.graph.values import Value

NAME = r"[A-Za-z_][A-Za-z0-9_]*"

Operator = Literal["ref", "constant", "==", "!=", "<", "<=", ">", ">=", "and", "or", "not", "apply"]

_MAX_TERMS = 10_000


class Scope(Protocol):
    """What a node can see."""

    def lookup(self, name: str) -> Value | None:
        """A named result, or one of the names that are provided."""

    def binds(self, name: str) -> bool:
        """Whether some node of the graph has this name, though it may not have run."""

    def variable(self, name: str) -> str | None:
        """A variable captured at start, or a system variable."""

    def spend(self, units: int) -> None:
        """Note what an expression has cost."""


class Expression(BaseModel):
    """A ref or an expression, as it is stored. With `apply`, the path is the name of what `evaluation` is to apply."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: Operator
    path: str = ""
    value: dict[str, Any] | None = None  # a stored `Value`: the constant, or the ref's default
    operands: tuple[Expression, ...] = ()
    #: For `apply`: the keywords of the last operands, the symbols of a comparison, or a variable's name.
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.op in {"ref", "constant"}:
            return self.path or json.dumps((self.value or {}).get("data"), ensure_ascii=False)
        parts = [f"({each})" if each.operands else str(each) for each in self.operands]
        if self.op == "apply":
            return (
                f" {self.path} ".join(parts)
                if self.path in ARITHMETIC
                else f"{self.path}({', '.join(parts)})"
            )
        return f"not {parts[0]}" if self.op == "not" else f" {self.op} ".join(parts)

    def paths(self) -> Iterator[str]:
        if self.op == "ref":
            yield self.path if self.value is None else f"{name_in(self.path)}?"
        for operand in self.operands:
            yield from operand.paths()

    def evaluate(self, scope: Scope) -> Value:
        if self.op == "constant":
            return msgspec.convert(self.value, Value)
        if self.op == "ref":
            return self._read(scope)
        if self.op == "apply":
            return evaluation.evaluate(self, scope)
        operands = (operand.evaluate(scope).to_python() for operand in self.operands)
        if self.op in COMPARISONS:
            try:
                return Value(bool(COMPARISONS[self.op](*operands)))
            except (TypeError, ArithmeticError) as error:
                raise BadValue(f"cannot compare {self.operands[0].path}: {error}") from None
        return Value(all(operands) if self.op == "and" else any(operands) != (self.op == "not"))

    def decide(self, scope: Scope, unknown: Collection[str]) -> bool | None:
        """Whether it holds, or None if that depends on one of the `unknown` names."""
        if not any(name_in(path) in unknown for path in self.paths()):
            return bool(self.evaluate(scope).to_python())
        if self.op not in {"and", "or", "not"}:
            return None
        is_open = False
        for operand in self.operands:
            if (holds := operand.decide(scope, unknown)) is None:
                is_open = True
            elif self.op == "not":
                return not holds
            elif holds == (self.op == "or"):
                return holds
        return None if is_open else self.op == "and"

    def _read(self, scope: Scope) -> Value:
        name, *keys = self.path.split(".")
        value = scope.lookup(name)
        problem = f"result '{name}' not found; the node that binds it has not completed"
        for key in keys:
            if value is None:
                break
            parent, value = value, value.member(key)
            if value is None:
                problem = describe_missing(parent, key, name)
        if value is None and self.value is None:
            raise BadValue(f"ref({self.path!r}): {problem}")
        return value or msgspec.convert(self.value, Value)


def name_in(path: str) -> str:
    return path.partition(".")[0].removesuffix("?")


def describe_missing(parent: Value, key: str, name: str) -> str:
    """Why `parent`, which is the result `name` or a part of it, has no such key."""
    if parent.shape.rows is not None and not parent.data["rows"]:
        return "the result has no rows"
    if parent.shape.rows is not None:
        available = [name for name, _ in parent.shape.rows]
    elif isinstance(parent.data, dict):
        available = list(parent.data)
    elif isinstance(parent.data, list):
        return f"the list has {len(parent.data)} members and no '{key}'"
    elif parent.data is None and name == "input":
        return f"the input is null there, or the run was started without one, so it has no '{key}'"
    else:
        return f"cannot read '{key}' from what is neither a row set nor a JSON object"
    return f"{'the input' if name == 'input' else 'result'} has no field '{key}' (available: {', '.join(available[:20])})"


def _combined(op: Operator, path: str, *given: object) -> Ref:
    operands = tuple(each.expression if isinstance(each, Ref) else literal(each) for each in given)
    terms = sum(each._terms if isinstance(each, Ref) else 1 for each in given)
    return Ref(Expression(op=op, path=path, operands=operands), terms)


_Operator = Callable[["Ref", object], "Ref"]


def _arithmetic(symbol: str) -> tuple[_Operator, _Operator]:
    """The methods for an operator's left side and for its right."""
    return lambda own, other: _combined("apply", symbol, own, other), lambda own, other: _combined(
        "apply", symbol, other, own
    )


class Ref:
    """A value that is read when the workflow runs. It takes arithmetic. Combine conditions with `&`, `|` and `~`."""

    __slots__ = ("_terms", "expression")

    def __init__(self, expression: Expression, terms: int = 1) -> None:
        if terms > _MAX_TERMS:  # Each operator can double them.
            raise GraphError(f"a condition can have up to {_MAX_TERMS:,} terms; decide this one in a task")
        self.expression, self._terms = expression, terms

    def _apply(self, op: Operator, *others: object) -> Ref:
        return _combined(op, "", self, *others)

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __pow__, __rpow__ = _arithmetic("**")

    def __neg__(self) -> Ref:
        return _combined("apply", "negative", self)

    def __abs__(self) -> Ref:
        return _combined("apply", "abs", self)

    def __eq__(self, other: object) -> Ref:  # type: ignore[override]
        return self._apply("==", other)

    def __ne__(self, other: object) -> Ref:  # type: ignore[override]
        return self._apply("!=", other)

    def __lt__(self, other: object) -> Ref:
        return self._apply("<", other)

    def __le__(self, other: object) -> Ref:
        return self._apply("<=", other)

    def __gt__(self, other: object) -> Ref:
        return self._apply(">", other)

    def __ge__(self, other: object) -> Ref:
        return self._apply(">=", other)

    def __and__(self, other: object) -> Ref:
        return self._apply("and", other)

    def __or__(self, other: object) -> Ref:
        return self._apply("or", other)

    def __invert__(self) -> Ref:
        return self._apply("not")

    def __getitem__(self, key: str | int) -> Ref:
        if self.expression.op != "ref" or self.expression.value is not None:
            raise TypeError("only a ref with no default can be indexed; write the whole path in ref()")
        return ref(f"{self.expression.path}.{key}")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no value until the workflow runs: go through it with map_()")

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until the workflow runs: branch on it with if_(), "
            "and write &, | and ~ for and, or and not"
        )

    def __format__(self, _: str) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until the workflow runs: pass it as an argument of its own, "
            f"or in the text of SQL or HTTP write ${self.expression.path}"
        )

    def __repr__(self) -> str:
        return (
            f"ref({self.expression.path!r})"
            if self.expression.op == "ref"
            else "a condition on refs"
            if self.expression.op != "apply"
            else f"({self.expression})"
        )


_REQUIRED: Any = object()


def ref(path: str, *, default: object = _REQUIRED) -> Ref:
    """Read a named result at any depth, as in `ref("order.lines.0.sku")`.

    `default` stands in when the name is not bound yet, or the path leads nowhere.
    """
    if not isinstance(path, str) or not re.fullmatch(rf"\$?{NAME}(\.[^.]+)*", path):
        raise GraphError(f"ref({path!r}) must be a name and then keys, joined by dots: 'order.id'")
    value = None if default is _REQUIRED else _stored(default)
    return Ref(Expression(op="ref", path=path.removeprefix("$"), value=value))


def literal(constant: object, *, exact: bool = False) -> Expression:
    return Expression(op="constant", value=_stored(constant, exact=exact))


def _stored(constant: object, *, exact: bool = False) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = msgspec.to_builtins(
            Value.from_python(constant, "a ref's constant", exact=exact)
        )
    except BadValue as error:
        raise GraphError(str(error)) from None
    return stored
