"""Following a function's variables along every path through it.

A variable must be set before it is read. And since a run stores values, not objects, a list or a dict may be changed in
place only while no other name can have it. Then changing a copy means the same.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from pgdurable_celery import steps
from pgdurable_celery.compiler.source import COMPREHENSIONS, Source, is_sent, is_step, names_in
from pgdurable_celery.graph import library

#: What holds on every path to a point: that a variable is "set", is the "only" name of its value, or has been "assigned".
#: It is None where no path leads.
Facts = frozenset[tuple[str, str]] | None

_Display = ast.List | ast.ListComp | ast.Dict | ast.DictComp | ast.Set | ast.SetComp
CHANGES = {name for names in library.CHANGES.values() for name in names}
#: These keep no hold of their positional arguments, and nor do these methods.
_READERS = (
    len,
    sorted,
    list,
    tuple,
    dict,
    set,
    sum,
    any,
    all,
    str,
    repr,
    bool,
    enumerate,
    zip,
    reversed,
    isinstance,
)
_READING_METHODS = {"extend", "update", "join", "index", "count", "remove"}


def popped_from(value: ast.expr) -> ast.Name | None:
    match value:
        case ast.Call(ast.Attribute(ast.Name() as owner, "pop")):
            return owner
    return None


def _meet(*paths: Facts) -> Facts:
    reached = [each for each in paths if each is not None]
    return frozenset.intersection(*reached) if reached else None


@dataclass
class _Loop:
    #: The variables whose values it goes through.
    iterates: set[str]
    breaks: list[Facts] = field(default_factory=list)
    continues: list[Facts] = field(default_factory=list)


class Variables:
    """Making one checks a function, and raises its refusal."""

    def __init__(self, source: Source, *, owns_arguments: bool) -> None:
        self._source = source
        #: The augmented assignments whose variable may not be its value's only name.
        self.shared: set[ast.AugAssign] = set()
        #: The parameters whose values it may change in place.
        self.changed_arguments: set[str] = set()
        self._loops: list[_Loop] = []
        #: For each `try` around, the facts at every point so far, since an exception may come at any.
        self._tries: list[list[Facts]] = []
        self._inner: list[str] = []
        kinds = ("set", "only") if owns_arguments else ("set",)
        self._facts: Facts = frozenset((kind, name) for kind in kinds for name in source.signature.parameters)
        self._block(source.tree.body)

    def _holds(self, kind: str, name: str) -> bool:
        return self._facts is None or (kind, name) in self._facts

    def _note(self, name: str, gained: tuple[str, ...], lost: tuple[str, ...]) -> None:
        if self._facts is not None:
            self._facts = self._facts - {(kind, name) for kind in lost} | {(kind, name) for kind in gained}
        for seen in self._tries:
            seen.append(self._facts)

    def _block(self, body: list[ast.stmt], facts: Facts | bool = True) -> Facts:
        self._facts = self._facts if isinstance(facts, bool) else facts
        for statement in body:
            self._statement(statement)
        return self._facts

    def _statement(self, node: ast.stmt) -> None:  # noqa: C901 - one case for each kind
        match node:
            case ast.Assign(targets, value):
                self._read(value)
                if owner := popped_from(value):
                    self._change(owner)
                for target in targets:
                    self._assign(target, value if len(targets) == 1 else None)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._read(value)
                self._assign(target, value)
            case ast.AugAssign():
                self._augment(node)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, None) if isinstance(target, ast.Subscript) else None
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as changed, name)) as call) if name in CHANGES:
                self._read(call)
                self._change(changed)
            case ast.If(test, body, orelse):
                holds, fails = self._test(test)
                self._facts = _meet(self._block(body, holds), self._block(orelse, fails))
            case ast.While() | ast.For():
                self._loop(node)
            case ast.Try():
                self._try(node)
            case ast.With(items, body):
                for item in items:
                    self._read(item.context_expr)
                self._block(body)
            case ast.Break() | ast.Continue():
                loop = self._loops[-1]
                (loop.breaks if isinstance(node, ast.Break) else loop.continues).append(self._facts)
                self._facts = None
            case ast.Assert(test, message):
                holds, self._facts = self._test(test)
                self._read(message)
                self._facts = holds
            case ast.Expr() | ast.Return() | ast.Raise():
                for part in ast.iter_child_nodes(node):
                    self._read(part)
                self._facts = self._facts if isinstance(node, ast.Expr) else None

    def _assign(self, target: ast.expr, value: ast.expr | None) -> None:
        match target, value:
            case ast.Name(name), _:
                self._note(
                    name, ("set", "assigned", *["only"] * bool(value and self._is_new(value))), ("only",)
                )
            case ast.Starred(inner), _:
                self._assign(inner, ast.List([]))
            case ast.Tuple(targets) | ast.List(targets), _:
                given = value.elts if isinstance(value, ast.Tuple) else []
                is_paired = len(given) == len(targets) and not any(
                    isinstance(each, ast.Starred) for each in (*given, *targets)
                )
                for index, each in enumerate(targets):
                    self._assign(each, given[index] if is_paired else None)
            case ast.Subscript(owner, key), _:
                self._read(owner, keeps=False)
                self._read(key)
                self._change(owner)

    def _augment(self, node: ast.AugAssign) -> None:
        if not isinstance(target := node.target, ast.Name):
            self._read(node.value, keeps=False)
            self._assign(target, None)
            self.shared.add(node)
        else:
            self._read(target, keeps=False)
            self._read(node.value, keeps=False)
            if not self._holds("only", target.id) or any(target.id in each.iterates for each in self._loops):
                self.shared.add(node)
        if not isinstance(node.value, _Display):
            return
        self._note_change(name := ast.unparse(target))
        if node in self.shared:
            raise self._source.refusal(
                node,
                f"`{name}` may have another name, which would not see the change: write {name} = {name} + ...",
            )

    def _change(self, owner: ast.expr) -> None:
        name = ast.unparse(owner)
        if not isinstance(owner, ast.Name):
            cure = f"`{name}` is inside another value, and cannot be changed in place: write {name} = [*{name}, x]"
        elif name not in self._source.variables:
            cure = f"`{name}` belongs to the module, and a run cannot change it: copy it to a variable first"
        elif any(name in each.iterates for each in self._loops):
            cure = f"`{name}` is changed while a loop goes through it: have the loop go through list({name})"
        elif not self._holds("only", name):
            cure = (
                f"`{name}` may have another name, which would not see the change: "
                f"write {name} = {name}.copy() first, and return or store `{name}` if the others need it"
            )
        else:
            self._note_change(name)
            return
        raise self._source.refusal(owner, cure)

    def _note_change(self, name: str) -> None:
        if name in self._source.signature.parameters and not self._holds("assigned", name):
            self.changed_arguments.add(name)

    def _is_new(self, value: ast.expr) -> bool:
        """Whether nothing else can have the object that it makes."""
        match value:
            case ast.IfExp(_, then, otherwise):
                return self._is_new(then) and self._is_new(otherwise)
            case ast.Call(ast.Attribute(_, "copy" | "split" | "rsplit" | "splitlines")):
                return True
            case ast.Call(function):
                called = self._source.resolve(function)
                return is_sent(called) or any(
                    called is each for each in (list, dict, set, sorted, steps.sql, steps.parallel)
                )
            case ast.Subscript(_, key):
                return isinstance(key, ast.Slice)
        return isinstance(
            value,
            _Display | ast.BinOp | ast.Constant | ast.JoinedStr,
        )

    def _loop(self, node: ast.While | ast.For) -> None:
        if isinstance(node, ast.For):
            self._read(node.iter, keeps=False)
        iterates, top = self._iterated(node.iter) if isinstance(node, ast.For) else set(), self._facts
        while True:  # Facts can only be lost, so this ends.
            self._facts = top
            self._loops.append(loop := _Loop(iterates))
            self._facts, done = self._test(node.test) if isinstance(node, ast.While) else (top, top)
            if isinstance(node, ast.For):
                self._assign(node.target, None)
            again = _meet(top, self._block(node.body), *loop.continues)
            self._loops.pop()
            if again == top:
                break
            top = again
        self._facts = _meet(self._block(node.orelse, done), *loop.breaks)

    def _iterated(self, node: ast.expr) -> set[str]:
        """A loop over a copy does not go through the variable itself."""
        is_copy = self._is_new(node) and not isinstance(node, ast.IfExp)
        is_own = is_copy or (
            isinstance(node, ast.Call)
            and any(self._source.resolve(node.func) is each for each in (range, tuple))
        )
        return set() if is_own else {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

    def _try(self, node: ast.Try) -> None:
        jumps = [each for loop in self._loops[-1:] for each in (loop.breaks, loop.continues)]
        counts = [len(each) for each in jumps]
        self._tries.append(seen := [self._facts])
        completed, raised = self._block(node.body), _meet(*seen)
        ends = [self._block(node.orelse, completed), *(self._handle(each, raised) for each in node.handlers)]
        self._tries.pop()
        self._block(node.finalbody, _meet(*seen))
        # A jump out of it unsets the names of its errors, and passes through its `finally`.
        unset = {("set", each.name) for each in node.handlers}
        for each, count in zip(jumps, counts, strict=True):
            taken, each[count:] = each[count:], []
            each.extend([self._block(node.finalbody, facts and facts - unset) for facts in taken])
        self._block(node.finalbody, _meet(*ends))

    def _handle(self, handler: ast.ExceptHandler, facts: Facts) -> Facts:
        self._facts = facts
        self._note(handler.name or "", ("set",), ("only",))
        self._block(handler.body)
        self._note(handler.name or "", (), ("set", "only"))
        return self._facts

    def _test(self, node: ast.expr, *, keeps: bool = False) -> tuple[Facts, Facts]:
        """The facts if it is true, and if it is false."""
        match node:
            case ast.Constant(value):
                return (self._facts, None) if value else (None, self._facts)
            case ast.UnaryOp(ast.Not(), operand):
                return self._test(operand)[::-1]
            case ast.BoolOp(op, operands):
                order, cut_short = -1 if isinstance(op, ast.Or) else 1, []
                for operand in operands:
                    self._facts, stopped = self._test(operand, keeps=keeps)[::order]
                    cut_short.append(stopped)
                return (self._facts, _meet(*cut_short)) if order == 1 else (_meet(*cut_short), self._facts)
        self._read(node, keeps=keeps)
        return self._facts, self._facts

    def _read(self, node: ast.AST | None, *, keeps: bool = True) -> None:  # noqa: C901 - one case for each kind
        """With `keeps`, the value itself may get another name."""
        match node:
            case ast.Name(name) if name in self._source.variables and name not in self._inner:
                if not self._holds("set", name):
                    raise self._source.refusal(
                        node, f"`{name}` may be read before it is set: give it a value on every path to here"
                    )
                self._note(name, (), ("only",) * keeps)
            case ast.NamedExpr(target, value):
                self._read(value)
                self._assign(target, None if keeps else value)
            case ast.BoolOp():
                self._facts = _meet(*self._test(node, keeps=keeps))
            case ast.IfExp(test, then, otherwise):
                self._facts, fails = self._test(test)
                self._read(then, keeps=keeps)
                first, self._facts = self._facts, fails
                self._read(otherwise, keeps=keeps)
                self._facts = _meet(first, self._facts)
            case ast.Compare(left, _, [first, *others]):
                self._read(left, keeps=False)
                self._read(first, keeps=False)
                self._perhaps(others, keeps=False)
            case ast.Call():
                self._call(node)
            case ast.Lambda(args, body):
                self._with_inner([each.arg for each in args.args], [body])
            case ast.Dict(keys, values):
                for key, each in zip(keys, values, strict=True):
                    self._read(key)
                    self._read(each, keeps=key is not None)
            case _ if isinstance(node, COMPREHENSIONS):
                self._comprehension(node)
            case ast.AST():
                for part in ast.iter_child_nodes(node):
                    self._read(part, keeps=isinstance(node, ast.List | ast.Tuple))

    def _perhaps(self, nodes: list[ast.expr], *, keeps: bool) -> None:
        """Each may or may not be worked out."""
        paths = [self._facts]
        for each in nodes:
            self._read(each, keeps=keeps)
            paths.append(self._facts)
        self._facts = _meet(*paths)

    def _with_inner(self, names: list[str], nodes: list[ast.expr]) -> None:
        outer, self._inner = self._inner, [*self._inner, *names]
        self._perhaps(nodes, keeps=True)
        self._inner = outer

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        first, *others = node.generators
        self._read(first.iter, keeps=False)
        # As a starred value, a part is only gone through or tested.
        clauses = [
            ast.Starred(part)
            for part in (*first.ifs, *(part for each in others for part in (each.iter, *each.ifs)))
        ]
        made = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._with_inner(
            [name for each in node.generators for name in names_in(each.target)], [*clauses, *made]
        )

    def _call(self, node: ast.Call) -> None:
        root = next(each for each in ast.walk(node.func) if not isinstance(each, ast.Attribute))
        called = None if getattr(root, "id", None) in self._inner else self._source.resolve(node.func)
        is_copied = is_sent(called) or (is_step(called) and called not in {steps.parallel, steps.race})
        is_read = (
            any(called is each for each in _READERS) or getattr(node.func, "attr", None) in _READING_METHODS
        )
        is_read |= len(node.args) == 1 and (called is min or called is max)
        self._read(node.func, keeps=False)
        for each in node.args:
            self._copy(each) if is_copied else self._read(each, keeps=not is_read)
        for keyword in node.keywords:
            self._copy(keyword.value) if is_copied else self._read(keyword.value)

    def _copy(self, node: ast.expr | None) -> None:
        """Read an argument that is copied with all that is in it."""
        match node:
            case ast.List(members) | ast.Tuple(members):
                for each in members:
                    self._copy(each)
            case ast.Dict(keys, values):
                for key, each in zip(keys, values, strict=True):
                    self._copy(key)
                    self._copy(each)
            case _:
                self._read(node, keeps=False)
