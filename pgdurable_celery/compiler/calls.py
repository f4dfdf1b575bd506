"""Calls: of a task, of another durable function, of an inline helper, and of what `graph/library.py` lists."""

from __future__ import annotations

import abc
import ast
import difflib
import enum
import functools
import inspect
import sys
from collections.abc import Callable
from datetime import date, datetime
from types import FunctionType
from typing import Any

import celery

from pgdurable_celery import internals
from pgdurable_celery.compiler import constants
from pgdurable_celery.compiler.expressions import Expressions
from pgdurable_celery.compiler.frame import apply, local, node, whole, with_source
from pgdurable_celery.compiler.source import UNKNOWN, Callee, Source, is_inline, is_sent, is_step
from pgdurable_celery.compiler.variables import CHANGES, Variables
from pgdurable_celery.errors import classes_of
from pgdurable_celery.graph import library
from pgdurable_celery.graph.envelope import child
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.refs import Expression, Ref, literal
from pgdurable_celery.graph.schemas import annotations_of

_METHODS = {name for names in library.METHODS.values() for name in names}
_IO = {
    "requests", "httpx", "urllib", "urllib3", "aiohttp", "socket", "subprocess", "smtplib", "io", "_io", "os", "posix", "shutil",
    "pathlib", "psycopg", "sqlalchemy", "django", "redis", "boto3", "logging",
}  # fmt: skip
_BY_MODULE = {
    **dict.fromkeys(_IO, "does I/O: move it into a task"),
    **dict.fromkeys(("random", "_random", "secrets", "uuid"), "is random: move it into a task"),
    "time": "uses the worker's clock: write steps.now() or steps.sleep()",
}
_CURES: list[tuple[object, str]] = [
    *(
        (each, "uses the worker's clock: write steps.now()")
        for each in (datetime.now, datetime.utcnow, date.today)
    ),
    *((each, "does I/O: move it into a task") for each in (print, open, input)),
    *((each, "does not compile: write a comprehension") for each in (map, filter)),
    (frozenset, "does not compile: write set()"),
]


class Calls(Expressions):
    @abc.abstractmethod
    def step(self, function: FunctionType, call: ast.Call) -> Expression: ...

    @abc.abstractmethod
    def inlined(self, helper: FunctionType, arguments: dict[str, Expression], call: ast.Call) -> Node: ...

    def call(self, node: ast.Call) -> Expression:
        called = self.resolve(node.func)
        with self.at(node):
            if is_step(called):
                return self.step(called, node)
            if is_sent(called):
                self.note_types(
                    [
                        annotations_of(
                            called.run if isinstance(called, celery.Task) else called.function
                        ).get("return")
                    ]
                )
            if isinstance(called, celery.Task):
                return self.work(self.task(called, self.arguments(called, node)), node)
            if is_sent(called):
                return self.result_of(with_source(self._child(called, node), ast.unparse(node)), node)
            if is_inline(called):
                return self._helper(called, node)
        return self._pure(called, node)

    def work(self, made: Node, call: ast.Call) -> Expression:
        return self.result_of(with_source(self.with_settings(made), ast.unparse(call)), call)

    def with_settings(self, made: Node) -> Node:
        return functools.reduce(lambda each, setting: setting(each), self.output.around.settings, made)

    def task(self, task: Any, arguments: Expression) -> Node:
        return node("TASK", task=task.name, arguments=whole(arguments))

    def arguments(self, task: Any, call: ast.Call, skipped: int = 0) -> Expression:
        """A task's `[args, kwargs]`."""
        args, keywords = call.args[skipped:], call.keywords
        if (
            task.typing
            and all(each.arg for each in keywords)
            and not any(isinstance(each, ast.Starred) for each in args)
        ):
            try:
                internals.signature_of(task)(*args, **{str(each.arg): each for each in keywords})
            except TypeError as error:
                raise self.refusal(call, str(error)) from None
        given = self.in_order(
            [functools.partial(self.member, each) for each in (*args, *(each.value for each in keywords))],
            call,
        )
        named = zip(keywords, given[len(args) :], strict=True)
        parts = (
            apply("dict of", literal(keyword.arg), each) if keyword.arg else each for keyword, each in named
        )
        return apply("list of", self.joined(args, given[: len(args)]), apply("keywords", *parts))

    def bound(
        self, function: Callable[..., Any], call: ast.Call, given: list[Any] | None = None
    ) -> dict[str, Any]:
        """A call's arguments by their parameters: as they are written, or else those `given` in their place."""
        self._refuse_stars(call)
        given, count = given or _written(call), len(call.args)
        named = {str(keyword.arg): each for keyword, each in zip(call.keywords, given[count:], strict=True)}
        try:
            return dict(inspect.signature(function).bind(*given[:count], **named).arguments)
        except TypeError as error:
            raise self.refusal(call, f"{ast.unparse(call.func)}(): {error}") from None

    def _refuse_stars(self, call: ast.Call) -> None:
        if any(isinstance(each, ast.Starred) for each in call.args) or not all(
            each.arg for each in call.keywords
        ):
            raise self.refusal(
                call,
                f"* and ** cannot be used in a call of `{ast.unparse(call.func)}`: write its arguments out",
            )

    def _values_for(self, function: FunctionType, call: ast.Call) -> dict[str, Expression]:
        self.bound(function, call)
        return self.bound(function, call, self.values(_written(call), call))

    def _child(self, callee: Callee, call: ast.Call) -> Node:
        given = self._values_for(callee.function, call)
        changed = Variables(Source(callee.function), owns_arguments=True).changed_arguments
        for name, each in self.bound(callee.function, call).items():
            if name in changed and isinstance(each, ast.Name | ast.Attribute | ast.Subscript):
                cure = f"pass {ast.unparse(each)}.copy(), and have it return the new value"
                raise self.refusal(
                    each, f"`{callee.name}` changes `{name}`, and a child run has only a copy: {cure}"
                )
        # Functions that call each other have no graph to put inside the other's, so one is found by its name.
        is_known = not (callee.is_deferred or self.output.is_deferred)
        pairs = (part for name, each in given.items() for part in (literal(name), each))
        return child(callee if is_known else callee.name, Ref(apply("dict of", *pairs)))  # type: ignore[arg-type]

    def _helper(self, helper: FunctionType, call: ast.Call) -> Expression:
        if helper in self.output.around.helpers:
            raise self.refusal(
                call, f"the helper `{helper.__name__}` calls itself: make it a @durable.function"
            )
        given = self._values_for(helper, call)
        for name, parameter in inspect.signature(helper).parameters.items():
            if name not in given and parameter.default is not parameter.empty:
                given[name] = constants.expression_of(parameter.default)
        return self.result_of(self.inlined(helper, given, call), call)

    def _pure(self, called: Any, call: ast.Call) -> Expression:
        if special := self._about_errors_and_types(called, call):
            return special
        if name := next((name for name, each in library.FUNCTIONS.items() if _is_same(called, each)), None):
            return self.applied(name, [], call)
        if isinstance(called, enum.EnumType) and len(call.args) == 1 and not call.keywords:
            return apply(
                "member",
                self.constant([*called], call),
                self.value(call.args[0]),
                literal(called.__qualname__),
            )
        function = call.func
        if not isinstance(function, ast.Attribute):
            raise self._refused(called, call)
        owner = self.resolve(function.value)
        if owner is not UNKNOWN and type(owner) not in library.METHODS:
            raise self._refused(called, call)
        if function.attr not in _METHODS:
            raise self.refusal(call, _about_method(function))

        def having() -> Expression:  # Python looks for the method before it works out the arguments.
            return apply("with method", self.value(function.value), literal(function.attr))

        return self.applied(f".{function.attr}", [having], call)

    def applied(self, name: str, first: list[Callable[[], Expression]], call: ast.Call) -> Expression:
        self._refuse_stars(call)
        parts: list[Callable[[], Expression]] = [
            *first,
            *(functools.partial(self.expression, each) for each in call.args),
            *(
                functools.partial(self._key if each.arg == "key" else self.expression, each.value)
                for each in call.keywords
            ),
        ]
        return apply(name, *self.in_order(parts, call), names=[str(each.arg) for each in call.keywords])

    def _key(self, given: ast.expr) -> Expression:
        name, variable = str(len(self.inner)), "<key>"
        argument, owner = (
            ast.Name(variable, ast.Load()),
            self.resolve(given.value) if isinstance(given, ast.Attribute) else None,
        )
        if isinstance(given, ast.Lambda) and len(given.args.args) == 1 and not given.args.defaults:
            variable, body = given.args.args[0].arg, given.body
        elif isinstance(given, ast.Attribute) and isinstance(owner, type):  # As in str.lower.
            body = ast.Call(ast.Attribute(argument, given.attr, ast.Load()), [], [])
        elif isinstance(given, ast.Attribute) or callable(self.resolve(given)):
            body = ast.Call(given, [argument], [])
        else:
            return self.expression(given)
        with self.knowing({variable: local(name), name: local(name)}):
            nodes, key = self.collect(
                lambda: self.value(ast.fix_missing_locations(ast.copy_location(body, given)))
            )
        if nodes:
            raise self.refusal(
                given, "a key cannot make calls: work the keys out first, in a list comprehension"
            )
        return apply("lambda", key, names=[name])

    def _about_errors_and_types(self, called: Any, call: ast.Call) -> Expression | None:
        if called is str and len(call.args) == 1:
            return self.caught(call.args[0], "message")
        if called is not isinstance or len(call.args) != 2:
            return None
        given, wanted = call.args
        if classes := self.caught(given, "classes"):
            names = self.classes_named(wanted)
            return apply("is of class", classes, literal(names)) if names else literal(True)
        kinds = self._alternatives(wanted)
        if not all(each in library.TYPES.values() for each in kinds):
            raise self.refusal(
                wanted,
                f"a run stores only {', '.join(sorted(library.TYPES))}, and a model's fields: test a field",
            )
        return apply("is of type", self.value(given), literal([each.__name__ for each in kinds]))

    def _alternatives(self, given: ast.expr) -> list[Any]:
        if isinstance(given, ast.BinOp) and isinstance(given.op, ast.BitOr):
            return [*self._alternatives(given.left), *self._alternatives(given.right)]
        found = self.static(given)
        return list(found) if isinstance(found, tuple) else [found]

    def classes_named(self, given: ast.expr | None) -> list[str]:
        """The names of some exception classes, or none if they cover every error."""
        kinds = self._alternatives(given) if given else [Exception]
        if not (kinds and all(isinstance(each, type) and issubclass(each, BaseException) for each in kinds)):
            assert given
            raise self.refusal(given, f"`{ast.unparse(given)}` is not an exception class")
        return [] if {Exception, BaseException} & {*kinds} else [classes_of(each)[0] for each in kinds]

    def _refused(self, called: Any, call: ast.Call) -> Exception:
        name = ast.unparse(call.func)
        owner = self.resolve(call.func.value) if isinstance(call.func, ast.Attribute) else None
        module = getattr(called, "__module__", None) or type(getattr(called, "__self__", None)).__module__
        if is_sent(owner):
            cure = f"does not wait for the result: call {name.rpartition('.')[0]}(...) itself, with steps.options for its options"
        elif called is UNKNOWN:
            cure = "is not known at import: choose what to call with if"
        elif isinstance(called, type) and issubclass(called, BaseException):
            cure = "is an exception, and can only be raised"
        else:
            cure = next((cure for each, cure in _CURES if _is_same(called, each)), None) or _BY_MODULE.get(
                module.partition(".")[0], ""
            )
        if not cure and isinstance(called, type):
            cure = "makes an object, and a run keeps only values: write a dict, or make it in a task"
        is_ours = isinstance(called, FunctionType) and module.partition(".")[0] not in sys.stdlib_module_names
        cure = (
            cure
            or f"is not a task: {'make it one, or mark it @steps.inline' if is_ours else 'move it into one'}"
        )
        return self.refusal(call, f"`{name}` {cure}")


def _written(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _is_same(called: object, listed: object) -> bool:
    """A method of a class is a new object each time."""
    return called is listed or (inspect.isbuiltin(called) and called == listed)


def _about_method(function: ast.Attribute) -> str:
    owner, name = ast.unparse(function.value), function.attr
    if name in CHANGES and isinstance(function.value, ast.Name):
        how = f", or the whole of one such as x = {owner}.pop()" if name == "pop" else ""
        return f"`{owner}.{name}` changes `{owner}`, so it must be a statement{how}"
    if name in CHANGES and isinstance(function.value, ast.Call):
        return f"what `{owner}` gives cannot be changed in place: set it anew, as in d[key] = [*d.get(key, []), x]"
    if name in CHANGES:
        return f"`{owner}` is inside another value, and cannot be changed in place: write {owner} = [*{owner}, x]"
    if name in {"model_dump", "dict", "_asdict"}:
        return f"a run keeps only the fields of `{owner}`, so it needs no {name}(): pass it as it is"
    close = difflib.get_close_matches(name, _METHODS, n=1, cutoff=0.8)
    cure = (
        "write an f-string"
        if name == "format"
        else f"did you mean {close[0]}?"
        if close
        else "move it into a task"
    )
    return f"an expression cannot call the method `{name}`: {cure}"
