"""The statements that have others in them, apart from `if`: loops, `try` and `with`."""

from __future__ import annotations

import abc
import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from pgdurable_celery import steps
from pgdurable_celery.compiler.frame import apply, digest, if_node, node, read, sequence, value_node, walk
from pgdurable_celery.compiler.step_calls import StepCalls
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.nodes import Node
from pgdurable_celery.graph.plan import WAITS, WORK
from pgdurable_celery.graph.refs import Expression, Ref, literal

CONTINUE = "continue"
_BLOCKS = (steps.retry, steps.timeout, steps.limit, steps.atomic, steps.options)


def strict_loop(*body: Node, test: Expression | None, source: str) -> Node:
    """The body makes the test too, for the first iteration. Alone, that would add a last one whose steps read skipped."""
    return node("LOOP", sequence(body), is_strict=True, condition=test and apply("bool", test), source=source)


def unless(test: Expression) -> Node:
    """End the loop unless this holds."""
    return if_node(apply("not", test), node("BREAK", source=""), source="")


class Blocks(StepCalls):
    #: For each loop around, the label that its `break` leaves by. Only one with an `else` needs one.
    breaks: tuple[str | None, ...] = ()

    @abc.abstractmethod
    def statements(self, body: list[ast.stmt]) -> None: ...

    @abc.abstractmethod
    def assign(self, target: ast.expr, given: Expression, source: str) -> None: ...

    def graph(self, body: list[ast.stmt], **around: Any) -> Node:
        return sequence(self.collect(lambda: self.statements(body), **around)[0])

    # Loops

    def loop(self, statement: ast.While | ast.For) -> None:
        label = f"break {len(self.breaks)}" if statement.orelse else None

        def body() -> None:
            outer, self.breaks = self.breaks, (*self.breaks, label)
            graph, self.breaks = self.graph(statement.body), outer
            continues = any(isinstance(each, ast.Continue) for each in ast.walk(statement))
            self.emit(node("BLOCK", graph, label=CONTINUE) if continues else graph)

        def iteration() -> Expression | None:
            assert isinstance(statement, ast.While)
            if isinstance(statement.test, ast.Constant) and statement.test.value:
                body()
                return None
            nodes, test = self.collect(functools.partial(self.expression, statement.test))
            self.emit(*nodes, unless(test))
            body()
            return None if nodes else test

        if isinstance(statement, ast.While):
            loop = self._repeated(iteration, f"while {ast.unparse(statement.test)}")
        else:
            loop = self.each_of(statement, lambda each: self.assign(statement.target, each, ""), body)
        self.emit(
            node("BLOCK", sequence([loop, self.graph(statement.orelse)]), label=label) if label else loop
        )

    def each_of(
        self,
        clause: ast.For | ast.comprehension,
        bind: Callable[[Expression], None],
        body: Callable[[], None],
    ) -> Node:
        members, target = self.expression(clause.iter), ast.unparse(clause.target)
        # Named by its variable, so that a run in it can be upgraded whatever it now goes through.
        own = (
            f"{digest(target)}_{len(self.breaks)}"
            if isinstance(clause, ast.For)
            else self.temporary(clause.iter)
        )
        is_range = (members.op, members.path) == ("apply", "range") and not members.names
        listed, position = self.hidden(f"{'range' if is_range else 'list'}{own}"), self.hidden(f"next{own}")
        if is_range:  # Only its bounds are stored.
            self.emit(
                value_node(
                    apply(
                        "list of",
                        *(apply("field", members, literal(each)) for each in ("start", "stop", "step")),
                    ),
                    listed,
                )
            )
            members = apply("range", *(apply("item", read(listed), literal(index)) for index in range(3)))
        else:
            self.emit(value_node(apply("list", members), listed))
            members = read(listed)
        self.emit(value_node(literal(0), position))

        def iteration() -> Expression:
            self.emit(unless(test := apply("compare", read(position), apply("len", members), names=["<"])))
            bind(apply("item", members, read(position)))
            self.emit(value_node(apply("+", read(position), literal(1)), position))
            body()
            return test

        return self._repeated(iteration, f"for {target} in {ast.unparse(clause.iter)}")

    def _repeated(self, iteration: Callable[[], Expression | None], source: str) -> Node:
        """`iteration` returns its test, if that can be repeated with no effect."""
        output = self.output
        if output.around.is_in_loop:
            nodes, test = self.collect(iteration)
            return strict_loop(*nodes, test=test, source=source)
        # The list's name follows from the tasks in it, which a first pass finds.
        undos: dict[str, Node] = {}
        output.duties, counts = self.hidden("undo"), self.temporaries.copy()
        nodes, test = self.collect(iteration, is_in_loop=True, undos=undos)
        if not undos:
            return strict_loop(*nodes, test=test, source=source)
        output.duty_names[tasks := digest(" ".join(sorted(undos)))] += 1
        output.duties, self.temporaries, undos = (
            self.hidden(f"undo{tasks}_{output.duty_names[tasks]}"),
            counts,
            {},
        )
        nodes, test = self.collect(iteration, is_in_loop=True, undos=undos)
        self.emit(value_node(apply("list of"), output.duties))
        loop, undoing = strict_loop(*nodes, test=test, source=source), self._undoing(undos)
        return node(
            "COMPENSATE",
            loop,
            undoing,
            if_started=True,
            duties=output.duties,
            source="a loop with undo steps",
        )

    def _undoing(self, undos: dict[str, Node]) -> Node:
        """Call the listed tasks, the latest first. As with any undo, one that fails does not stop the others."""
        duties, duty = read(self.output.duties), self.hidden_duty
        left, failure = f"{duties.path}_left", f"{duties.path}_failure"
        chosen = node("FAIL", reason="the function no longer has the task that is to undo this", source="")
        for key, undo in sorted(undos.items()):
            is_it = apply("compare", apply("item", read(duty), literal(0)), literal(key), names=["=="])
            chosen = if_node(is_it, undo, chosen, source=f"if it is {undo.config.source}")
        noting = value_node(self.part_of_error(0, "message"), failure)
        loop = strict_loop(
            unless(read(left)),
            value_node(apply("-", read(left), literal(1)), left),
            value_node(apply("item", duties, read(left)), duty),
            node("CATCH", chosen, noting, source="try"),
            test=read(left),
            source="for each undo step, the latest first",
        )
        has_failed = apply("compare", read(failure), literal(None), names=["is not"])
        fail = if_node(
            has_failed, node("FAIL", reason=f"an undo step failed: ${failure}", source=""), source=""
        )
        return sequence(
            [value_node(apply("len", duties), left), value_node(literal(None), failure), loop, fail]
        )

    def comprehension_with_calls(self, comprehension: ast.ListComp | ast.DictComp, /) -> Expression:
        is_dict, result = isinstance(comprehension, ast.DictComp), self.temporary(comprehension)

        def add() -> None:
            parts = (
                [comprehension.key, comprehension.value]
                if isinstance(comprehension, ast.DictComp)
                else [comprehension.elt]
            )
            given = self.values(parts, comprehension)
            grown = (
                apply("with item", read(result), *given)
                if is_dict
                else apply("changed", read(result), literal("append"), *given)
            )
            self.emit(value_node(grown, result))

        def clauses(first: ast.comprehension, *rest: ast.comprehension) -> None:
            def body() -> None:
                with self.knowing(own):
                    tested(first.ifs, lambda: clauses(*rest) if rest else add())

            def bind(each: Expression) -> None:
                with self.knowing(own):
                    self.assign(first.target, each, "")

            own = {
                each.id: read(self.temporary(each))
                for each in ast.walk(first.target)
                if isinstance(each, ast.Name)
            }
            self.emit(self.each_of(first, bind, body))

        def tested(tests: list[ast.expr], then: Callable[[], None]) -> None:
            if not tests:
                then()
                return
            test, (nodes, _) = self.expression(tests[0]), self.collect(lambda: tested(tests[1:], then))
            self.emit(if_node(test, sequence(nodes), source=f"if {ast.unparse(tests[0])}"))

        self.emit(value_node(apply("dict of" if is_dict else "list of"), result))
        clauses(*comprehension.generators)
        return read(result)

    # try

    def attempt(self, statement: ast.Try) -> None:
        if not statement.finalbody:
            self._handled(statement)
            return
        if stopped_by := self.output.around.stopped_by:
            raise self.refusal(
                statement.finalbody[0],
                f"`finally` would not run if {stopped_by} stopped it: put the `try` around that",
            )
        body, _ = self.collect(lambda: self._handled(statement))
        last = self.graph(statement.finalbody, is_in_finally=True)
        self.emit(node("CATCH", sequence(body), last, always=True, reraise=True, source="try, and finally"))

    def _handled(self, statement: ast.Try) -> None:
        if not statement.handlers:
            self.statements(statement.body)
            return
        wanted = [self.classes_named(each.type) for each in statement.handlers]
        titles = [
            f"except {ast.unparse(each.type)}" if each.type else "except" for each in statement.handlers
        ]
        body, handlers = [self.graph(statement.body)], [self._handler(each) for each in statement.handlers]
        chosen = handlers.pop()
        for handler, classes, title in reversed([*zip(handlers, wanted, titles, strict=False)]):
            is_it = (
                apply("is of class", self.part_of_error(0, "classes"), literal(classes))
                if classes
                else literal(True)
            )
            chosen = if_node(is_it, handler, chosen, source=title)
        has_completed = self.hidden(f"else{digest(' '.join(titles))}")
        if statement.orelse:  # It is set last on either way, since a `try` inside may use the same name.
            body, chosen = (
                [*body, value_node(literal(True), has_completed)],
                sequence([chosen, value_node(literal(False), has_completed)]),
            )
        on = [name for each in wanted for name in each] if all(wanted) else []
        self.emit(node("CATCH", sequence(body), chosen, on=on, source=f"try, {', '.join(titles)}"))
        if statement.orelse:
            self.emit(
                if_node(read(has_completed), self.graph(statement.orelse), source="if nothing was raised")
            )

    def _handler(self, handler: ast.ExceptHandler) -> Node:
        outer, count = self.errors, self.output.around.handlers
        self.errors = {**outer, handler.name or "": count}
        graph, self.errors = self.graph(handler.body, handlers=count + 1, is_in_finally=False), outer
        return graph

    # with

    def within(self, items: list[ast.withitem], body: list[ast.stmt]) -> None:
        if not items:
            self.statements(body)
            return
        call = items[0].context_expr
        if not isinstance(call, ast.Call) or not any(
            (block := self.resolve(call.func)) is each for each in _BLOCKS
        ):
            cure = "`with` takes only steps.retry, timeout, limit, atomic and options: move this into a task"
            raise self.refusal(call, cure)
        if items[0].optional_vars:
            raise self.refusal(call, f"{ast.unparse(call.func)} gives nothing to name: leave out `as`")
        with self.at(call):
            self._block(block, call, functools.partial(self.collect, lambda: self.within(items[1:], body)))

    def _block(
        self, block: Callable[..., Any], call: ast.Call, inside: Callable[..., tuple[list[Node], None]]
    ) -> None:
        given, settings = (
            self.given(block, call, "seconds", "cost", *configs.Options.CELERY),
            self.output.around.settings,
        )
        sample, source = node("TASK", task="sample"), f"with {ast.unparse(call)}"
        if block is steps.timeout:
            (timeout,) = sample.timeout(**given).wrappers
            self.emit(_around(timeout, sequence(inside(stopped_by="steps.timeout")[0]), source))
        elif block is steps.limit:
            if isinstance(cost := given.get("cost"), Ref):
                cost = Ref(self.keep(cost.expression, f"cost {source}"))
            (limit,), (nodes, _) = sample.limit(*given.get("limits", ()), cost=cost).wrappers, inside()
            # One call takes its limits for each attempt, as a node does.
            is_one = (
                len(active := _active(nodes)) == 1
                and active[0].kind in WORK
                and any(each is active[0] for each in nodes)
            )
            limited = [
                _around(limit, each, source) if is_one and each is active[0] else each for each in nodes
            ]
            self.emit(*limited if is_one else [_around(limit, sequence(nodes), source)])
        elif block is steps.atomic:
            nodes, _ = inside(settings=(*settings, Node.atomic))
            if [each.kind for each in _active(nodes)] != ["TASK"]:
                raise self.refusal(
                    call,
                    "a transaction cannot span steps: call one task in steps.atomic(), and have that do it all",
                )
            self.emit(*nodes)
        else:
            # An option has the value that it had as the block began.
            where = f"{len(settings)} {ast.unparse(call)}"
            kept = {
                name: Ref(self.keep(each.expression, f"{name} {where}"))
                for name, each in given.items()
                if isinstance(each, Ref)
            }
            setting = operator.methodcaller("retry" if block is steps.retry else "set", **given | kept)
            setting(sample)
            self.emit(*inside(settings=(*settings, setting))[0])


def _active(nodes: list[Node]) -> list[Node]:
    return [each for each in walk(nodes) if each.kind in {*WORK, *WAITS, "CHILD", "LOOP", "MAP"}]


def _around(wrapper: Node, inner: Node, source: str) -> Node:
    return Node(
        kind=wrapper.kind, config=wrapper.config.model_copy(update={"source": source}), children=(inner,)
    )
