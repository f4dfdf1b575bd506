"""A function's syntax tree, and what the names in it stand for at import."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import symtable
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Protocol, runtime_checkable

import celery

from pgdurable_celery import steps
from pgdurable_celery.errors import GraphError

#: What `Source.resolve` gives for anything but a name from outside the function.
UNKNOWN: Any = object()
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Refusal(GraphError):
    """It has its file and line already."""


class NotYetDefined(Refusal):
    """The module binds a name further down."""


@runtime_checkable
class Callee(Protocol):
    """Another durable function."""

    function: FunctionType
    #: It could not be compiled where it was defined.
    is_deferred: bool

    @property
    def name(self) -> str: ...


def is_inline(given: object) -> bool:
    return isinstance(given, FunctionType) and "_pgdurable_inline" in vars(given)


def is_step(given: object) -> bool:
    return isinstance(given, FunctionType) and given.__module__ == steps.__name__


def is_sent(given: object) -> bool:
    """Whether it is called in another process, with copies of its arguments."""
    return isinstance(given, celery.Task) or (not isinstance(given, type) and isinstance(given, Callee))


class Source:
    def __init__(self, function: FunctionType) -> None:
        self.function, code = function, function.__code__
        linecache.checkcache(code.co_filename)
        self._text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        definitions = _definitions_in(self._text)
        found = (
            each
            for each in definitions
            if min(part.lineno for part in (each, *each.decorator_list)) == code.co_firstlineno
        )
        if not (tree := next((each for each in found if each.name == code.co_name), None)):
            raise GraphError(
                f"the source of {function.__name__} cannot be read: define it with def, in a file"
            )
        if isinstance(tree, ast.AsyncFunctionDef):
            raise self.refusal(
                tree, "a workflow cannot be async: write def, and call async tasks with no await"
            )
        self.tree = tree
        self.signature = inspect.signature(function, follow_wrapped=False)
        if tree.args.vararg or tree.args.kwarg:
            raise self.refusal(
                tree,
                "*args and **kwargs cannot be a workflow's parameters: name each, or take a list or a dict",
            )
        self.variables = {
            *self.signature.parameters,
            *(name for each in tree.body for name in _bound_in(each)),
        }

    def refusal(self, node: ast.AST, problem: str, kind: type[Refusal] = Refusal) -> Refusal:
        where = f"{self.function.__code__.co_filename}:{getattr(node, 'lineno', '')}"
        return kind(f"{where}: in {self.function.__name__}: {problem}")

    def resolve(self, node: ast.expr) -> Any:
        """What a name such as `PRICES` or `steps.now` stands for."""
        if isinstance(node, ast.Name) and node.id not in self.variables:
            return self._outer(node)
        if not isinstance(node, ast.Attribute) or (owner := self.resolve(node.value)) is UNKNOWN:
            return UNKNOWN
        try:
            return getattr(owner, node.attr)
        except AttributeError as error:
            raise self.refusal(node, str(error)) from None

    def _outer(self, node: ast.Name) -> Any:
        function, name = self.function, node.id
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        missing = f"`{name}` is not defined"
        if name in cells:
            try:
                return cells[name].cell_contents
            except ValueError:
                raise self.refusal(node, missing, NotYetDefined) from None
        if name in function.__globals__:
            return function.__globals__[name]
        if name in _bound_by_module(self._text):
            raise self.refusal(node, missing, NotYetDefined)
        if not hasattr(builtins, name):
            raise self.refusal(node, missing)
        return getattr(builtins, name)


@functools.lru_cache(8)
def _definitions_in(text: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [
        each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
    ]


@functools.lru_cache(8)
def _bound_by_module(text: str) -> set[str]:
    symbols = symtable.symtable(text, "module", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}


def _bound_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.ExceptHandler) and node.name:
        yield node.name
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.comprehension) and child is node.target):
            yield from _bound_in(child)


def names_in(target: ast.expr) -> list[str]:
    """The variables that an assignment's target binds."""
    return [
        each.id for each in ast.walk(target) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    ]
