"""Working out an expression with Python's meaning. It walks the stored tree, and calls nothing outside `library`."""

from __future__ import annotations

import decimal
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pgdurable_celery.errors import BadValue, NodeError, classes_of
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.graph.meter import Meter
from pgdurable_celery.graph.values import Value

if TYPE_CHECKING:
    from pgdurable_celery.graph.refs import Expression, Scope

#: What a step through the tree costs, in the units of `meter.BUDGET`.
_STEP = 10
#: The precision and the rounding that Python begins with.
DECIMALS = (28, decimal.ROUND_HALF_EVEN)
#: The variables of the comprehensions and lambdas around an expression.
_Locals = Mapping[str, Any]


class Raised(BadValue):
    """An expression has raised what it would in Python."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}"[:4000])
        classes = classes_of(type(cause))
        self.error = NodeError.of_classes(classes, storable_text(str(cause)[:4000]))


def evaluate(expression: Expression, scope: Scope) -> Value:
    evaluation = _Evaluation(scope)
    try:
        with decimal.localcontext(_context_of(scope)):
            result = evaluation.of(expression, {})
        evaluation.meter.weigh(result)
    except BadValue:
        raise
    except Exception as error:
        if evaluation.is_reading:  # The store's own errors are not the expression's.
            raise
        raise Raised(error) from None
    finally:
        scope.spend(evaluation.meter.spent)
    return replace(Value.from_python(result, exact=True), is_exact=True)


def _context_of(scope: Scope) -> decimal.Context:
    """The function's own, since a task in this thread may have changed the thread's."""
    digits, rounding = given.data if (given := scope.lookup("@decimals")) else DECIMALS
    traps: list[Any] = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
    return decimal.Context(digits, rounding, -999_999, 999_999, 1, 0, [], traps)


class _Evaluation:
    def __init__(self, scope: Scope) -> None:
        self._scope, self.meter = scope, Meter()
        self._values: dict[object, Any] = {}
        self.is_reading = False

    def of(self, expression: Expression, names: _Locals) -> Any:
        self.meter.spend(_STEP)
        if expression.op != "apply":
            key = expression.path if expression.op == "ref" and expression.value is None else id(expression)
            if key not in self._values:
                self._values[key] = self._read(lambda: expression.evaluate(self._scope)).to_operand()
            return self._values[key]
        if form := _FORMS.get(expression.path):
            return form(self, expression, names)
        if (quick := self._of_stored_list(expression, names)) is not None:
            return quick.to_operand()
        args = [self.of(each, names) for each in expression.operands]
        count = len(args) - len(expression.names)
        return self.meter.call(
            expression.path, args[:count], dict(zip(expression.names, args[count:], strict=True))
        )

    def _read(self, read: Callable[[], Value | None]) -> Value:
        self.is_reading = True
        value = read()
        self.is_reading = False
        if value is None:
            raise BadValue("the expression reads what only a running function has")
        return value

    def _of_stored_list(self, expression: Expression, names: _Locals) -> Value | None:
        """A loop over a list must not convert the whole of it for each member."""
        if expression.path not in {"len", "item"} or [each.op for each in expression.operands] not in (
            ["ref"],
            ["ref", "ref"],
        ):
            return None
        whole, *index = expression.operands
        stored = self._read(lambda: whole.evaluate(self._scope))
        if not isinstance(stored.data, list) or stored.shape.is_set:
            return None
        if not index:
            return Value(len(stored.data))
        return stored.member(str(at)) if type(at := self.of(index[0], names)) is int else None

    def _either(self, expression: Expression, names: _Locals) -> Any:
        for operand in expression.operands[:-1]:
            if bool(value := self.of(operand, names)) == (expression.path == "or"):
                return value
        return self.of(expression.operands[-1], names)

    def _if(self, expression: Expression, names: _Locals) -> Any:
        test, then, otherwise = expression.operands
        return self.of(then if self.of(test, names) else otherwise, names)

    def _compare(self, expression: Expression, names: _Locals) -> bool:
        left = self.of(expression.operands[0], names)
        for symbol, operand in zip(expression.names, expression.operands[1:], strict=True):
            if not self.meter.compare(symbol, left, left := self.of(operand, names)):
                return False
        return True

    def _for(self, expression: Expression, names: _Locals) -> Iterator[Any]:
        """Its body gives any number of members for each of the source's."""
        (source, body), (name,) = expression.operands, expression.names
        return (inner for each in self.of(source, names) for inner in self.of(body, {**names, name: each}))

    def _lambda(self, expression: Expression, names: _Locals) -> Callable[[Any], Any]:
        (body,), (name,) = expression.operands, expression.names

        def key(given: Any) -> Any:
            self.meter.weigh(result := self.of(body, {**names, name: given}))
            return result

        return key

    def _local(self, expression: Expression, names: _Locals) -> Any:
        return names[expression.names[0]]

    def _provided(self, expression: Expression, _: _Locals) -> Any:
        return self._read(lambda: self._scope.lookup(f"@{expression.names[0]}")).to_python()


#: These decide for themselves which operands are worked out.
_FORMS: dict[str, Callable[[_Evaluation, Expression, _Locals], Any]] = {
    "and": _Evaluation._either,
    "or": _Evaluation._either,
    "if": _Evaluation._if,
    "compare": _Evaluation._compare,
    "for": _Evaluation._for,
    "lambda": _Evaluation._lambda,
    "local": _Evaluation._local,
    "provided": _Evaluation._provided,
}
