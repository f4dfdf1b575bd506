"""A function's statements, and the whole function."""

from __future__ import annotations

import ast
import decimal
import functools
from types import FunctionType

from pgdurable_celery.compiler import constants
from pgdurable_celery.compiler.blocks import CONTINUE, Blocks
from pgdurable_celery.compiler.expressions import SYMBOLS, unpacked
from pgdurable_celery.compiler.frame import (
    NONE,
    Output,
    apply,
    digest,
    if_node,
    node,
    read,
    sequence,
    value_node,
    whole,
    with_source,
)
from pgdurable_celery.compiler.source import UNKNOWN, Source
from pgdurable_celery.compiler.variables import CHANGES, Variables, popped_from
from pgdurable_celery.errors import classes_of
from pgdurable_celery.graph.evaluation import DECIMALS
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.plan import WORK
from pgdurable_celery.graph.refs import Expression, literal
from pgdurable_celery.graph.schemas import annotations_of

_RETURN = "return"
_CURES: dict[type[ast.AST], str] = {
    **dict.fromkeys(
        (ast.FunctionDef, ast.AsyncFunctionDef), "define it in the module, as a task or with @steps.inline"
    ),
    **dict.fromkeys((ast.ClassDef, ast.Import, ast.ImportFrom), "move it to the top of the module"),
    **dict.fromkeys(
        (ast.Global, ast.Nonlocal),
        "a run has only its own variables, so return the value, or store it in a task",
    ),
    ast.Match: "write if and elif",
    ast.TryStar: "write except without the star",
    ast.Delete: "give the variable None",
}


def compile_function(function: FunctionType, *, is_deferred: bool = False) -> Node:
    """Raises `GraphError` with the file, the line and the cure."""
    source = Source(function)
    frame = Statements(source, Output(source.variables, is_deferred))
    # A parameter that is called `input` hides the run's, so it is bound last.
    names = sorted(source.signature.parameters, key=lambda name: name == "input")
    frame.note_types(annotations_of(function).values())
    whole = frame.body({name: apply("item", read("input"), literal(name)) for name in names})
    decimals = (context := decimal.getcontext()).prec, context.rounding
    return node("BLOCK", *whole.children, label=_RETURN, decimals=None if decimals == DECIMALS else decimals)


class Statements(Blocks):
    def __init__(self, source: Source, output: Output, prefix: str = "") -> None:
        super().__init__(source, output, prefix)
        self._refuse_unknown_statements()
        self._variables = Variables(source, owns_arguments=not prefix)

    def _refuse_unknown_statements(self) -> None:
        """This comes first, or the variables that such a statement binds would be reported as unset."""
        for each in (inner for statement in self.source.tree.body for inner in ast.walk(statement)):
            is_of_item = isinstance(each, ast.Delete) and all(
                isinstance(target, ast.Subscript) for target in each.targets
            )
            if type(each) in _CURES and not is_of_item:
                raise self.refusal(
                    each,
                    f"`{ast.unparse(each).splitlines()[0].rstrip(':')}` does not compile: {_CURES[type(each)]}",
                )

    def body(self, arguments: dict[str, Expression]) -> Node:
        def compile() -> None:
            self.emit(*(value_node(each, self.name_of(name)) for name, each in arguments.items()))
            self.statements(self.source.tree.body)
            self.emit(value_node(NONE))

        helpers = (*self.output.around.helpers, self.source.function)
        return node("BLOCK", sequence(self.collect(compile, helpers=helpers)[0]), label=_RETURN)

    def inlined(self, helper: FunctionType, arguments: dict[str, Expression], call: ast.Call) -> Node:
        prefix = f"{digest(helper.__name__)}{len(self.output.around.helpers)}_"
        return Statements(Source(helper), self.output, prefix).body(arguments)

    def statements(self, body: list[ast.stmt]) -> None:
        for each in body:
            self.temporaries.clear()
            with self.at(each):
                self._statement(each)

    def _statement(self, statement: ast.stmt) -> None:  # noqa: C901 - one case for each kind
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as owner, name)) as call) if name in CHANGES:
                changed = self.applied("changed", [lambda: self.value(owner), lambda: literal(name)], call)
                self.assign(owner, changed, ast.unparse(statement))
            case ast.Expr(given):
                self._bind(None, self.value(given), ast.unparse(statement))
            case ast.Assign([target], ast.Call() as call) if variable := popped_from(call):
                self._pop(target, variable, call, ast.unparse(statement))
            case ast.Assign([target], given) | ast.AnnAssign(target, _, ast.expr() as given):
                compile = self.expression if isinstance(target, ast.Tuple | ast.List) else self.value
                self.assign(target, compile(given), f"{_text(target)} = {_text(given)}")
            case ast.Assign(targets, given):
                kept = self.keep(self.value(given), given)
                for target in targets:
                    self.assign(
                        target,
                        apply("if", literal(True), kept, NONE),
                        ast.unparse(statement) * (target is targets[0]),
                    )
            case ast.AugAssign():
                self._augment(statement)
            case ast.Delete(targets):
                for target in targets:
                    parts = self._item(target)
                    self.assign(
                        parts[0],
                        apply("without item", *self.values(parts, target)),
                        f"del {ast.unparse(target)}",
                    )
            case ast.If(test, body, orelse):
                holds = self.expression(test)
                self.emit(
                    if_node(
                        holds,
                        self.graph(body),
                        self.graph(orelse) if orelse else None,
                        source=f"if {ast.unparse(test)}",
                    )
                )
            case ast.While() | ast.For():
                self.loop(statement)
            case ast.Break():
                self.emit(node("BREAK", label=self.breaks[-1], source="break"))
            case ast.Continue():
                self.emit(node("BREAK", label=CONTINUE, source="continue"))
            case ast.Return(given):
                self.emit(
                    node(
                        "BREAK", label=_RETURN, value=whole(self.value(given)), source=ast.unparse(statement)
                    )
                )
            case ast.Try():
                self.attempt(statement)
            case ast.With(items, body):
                self.within(items, body)
            case ast.Raise():
                self.emit(self._raise(statement))
            case ast.Assert(test, message):
                fails = apply("not", self.expression(test))
                nodes, failure = self.collect(
                    lambda: self._new_error(AssertionError, [message] if message else [], statement)
                )
                self.emit(if_node(fails, sequence([*nodes, failure]), source=f"if not {ast.unparse(test)}"))
            case _:
                raise self.refusal(
                    statement,
                    f"`{ast.unparse(statement).splitlines()[0]}` does not compile: do this in a task",
                )

    # Assignment

    def _bind(self, name: str | None, given: Expression, source: str) -> None:
        last = self.output.nodes[-1] if self.output.nodes else None
        is_last = (
            last and given.op == "ref" and last.name == given.path and given.path.startswith(self.hidden("t"))
        )
        if (
            last and is_last and last.kind in {*WORK, "CHILD", "SIGNAL"}
        ):  # The call's own node takes the name.
            self.output.nodes[-1] = with_source(last, source).model_copy(update={"name": name})
        elif name or (given.op == "apply" and not _only_gathers(given, last)):
            self.emit(value_node(given, name, source))

    def assign(self, target: ast.expr, given: Expression, source: str) -> None:
        match target:
            case ast.Name(name) if name in self.inner:
                self._bind(self.inner[name].path, given, source)
            case ast.Name(name) if name in self.errors:
                raise self.refusal(target, f"`{name}` names the error here: use another variable")
            case ast.Name(name):
                constants.check_storable(given)
                self._bind(self.name_of(name), given, source)
            case ast.Tuple(targets) | ast.List(targets):
                self.emit(value_node(unpacked(target, given), members := self.temporary(target), source))
                for index, each in enumerate(targets):
                    self.assign(
                        each.value if isinstance(each, ast.Starred) else each,
                        apply("item", read(members), literal(index)),
                        "",
                    )
            case _:
                owner, key = self._item(target)
                given, whole, at = self.in_order(
                    [lambda: given, *(functools.partial(self.value, each) for each in (owner, key))], target
                )
                self.assign(owner, apply("with item", whole, at, given), source)

    def _pop(self, target: ast.expr, owner: ast.Name, call: ast.Call, source: str) -> None:
        whole, *args = self.applied("popped", [lambda: self.value(owner)], call).operands
        args = [self.keep(each, f"{index} of {source}") for index, each in enumerate(args)]
        popped = self.keep(apply("popped", whole, *args), call)
        self.assign(owner, apply("changed", whole, literal("pop"), *args), "")
        self.assign(target, popped, source)

    def _item(self, target: ast.expr) -> tuple[ast.expr, ast.expr]:
        name = ast.unparse(getattr(target, "value", target))
        if isinstance(target, ast.Attribute):
            raise self.refusal(
                target,
                f"a field cannot be set: keep the value in a variable, or write {name}[{target.attr!r}] = ...",
            )
        if not isinstance(target, ast.Subscript) or isinstance(target.slice, ast.Slice):
            raise self.refusal(
                target, f"a slice cannot be changed: build the new list, as in {name} = {name}[:1] + ..."
            )
        return target.value, target.slice

    def _augment(self, statement: ast.AugAssign) -> None:
        target, source = statement.target, ast.unparse(statement)
        if type(statement.op) not in SYMBOLS:
            raise self.refusal(statement, f"`{source}` does not compile: do this in a task")
        key = None if isinstance(target, ast.Name) else self.keep(self.value(self._item(target)[1]), target)

        def present() -> Expression:
            given = apply("item", self.value(self._item(target)[0]), key) if key else self.value(target)
            return apply("unshared", given) if statement in self._variables.shared else given

        result = apply(
            f"{SYMBOLS[type(statement.op)]}=",
            *self.in_order([present, lambda: self.expression(statement.value)], statement),
        )
        if key:
            owner = self._item(target)[0]
            self.assign(owner, apply("with item", self.value(owner), key, result), source)
        else:
            self.assign(target, result, source)

    # raise

    def _raise(self, statement: ast.Raise) -> Node:
        raised, around = statement.exc, self.output.around
        if statement.cause and not isinstance(statement.cause, ast.Name | ast.Constant):
            raise self.refusal(statement, "`from` can only name the caught error, or be None")
        if isinstance(raised, ast.Name) and raised.id in self.errors:
            return node(
                "FAIL", handler=around.handlers - self.errors[raised.id] - 1, source=ast.unparse(statement)
            )
        if raised is None:
            if not around.handlers or around.is_in_finally:
                raise self.refusal(statement, "a bare `raise` must be in an `except` clause")
            return node("FAIL", handler=0, source="raise")
        call = raised if isinstance(raised, ast.Call) else ast.Call(raised, [], [])
        kind = self.resolve(call.func)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise self.refusal(
                statement, "`raise` takes a subclass of Exception by its name, or the error that was caught"
            )
        is_plain = not any(
            isinstance(getattr(kind, name), FunctionType) for name in ("__init__", "__str__", "__new__")
        )
        if (
            is_plain
            and not call.keywords
            and not (call.args[1:] and issubclass(kind, OSError | UnicodeError | SyntaxError))
        ):
            return self._new_error(kind, call.args, statement)
        # Its own code makes its message, and no run can call that.
        args, kwargs = (
            [self.known(each) for each in call.args],
            {str(each.arg): self.known(each.value) for each in call.keywords},
        )
        if any(each is UNKNOWN for each in (*args, *kwargs.values())):
            cure = "give it constants, raise it in a task, or raise a class that takes only a message"
            raise self.refusal(
                statement, f"`{kind.__name__}` makes its own message, which a run cannot do: {cure}"
            )
        return node(
            "FAIL",
            classes=classes_of(kind),
            message=literal(str(kind(*args, **kwargs))),
            source=ast.unparse(statement),
        )

    def _new_error(self, kind: type[Exception], args: list[ast.expr], statement: ast.stmt) -> Node:
        caught = (
            self.caught(args[0], "message") if len(args) == 1 and not issubclass(kind, KeyError) else None
        )
        given = [caught] if caught else self.values(args, statement)
        if len(given) == 1:
            message = apply("repr" if issubclass(kind, KeyError) else "str", *given)
        else:
            message = apply("str", apply("tuple", apply("list of", *given))) if given else literal("")
        return node("FAIL", classes=classes_of(kind), message=message, source=ast.unparse(statement))


def _only_gathers(given: Expression, last: Node | None) -> bool:
    """It is the result of a `steps.parallel`, which cannot raise and so need not be worked out unless it is used."""
    gathered = read(last.name) if last and last.name and last.kind in {"JOIN", "MAP"} else None
    return gathered is not None and given in (apply("tuple", gathered), apply("list", gathered))


def _text(given: ast.expr) -> str:
    return ast.unparse(given)[1:-1] if isinstance(given, ast.Tuple) and given.elts else ast.unparse(given)
