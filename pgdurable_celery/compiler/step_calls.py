"""The calls of `steps`."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import celery

from pgdurable_celery import steps
from pgdurable_celery.compiler import payloads
from pgdurable_celery.compiler.calls import Calls
from pgdurable_celery.compiler.frame import (
    NONE,
    apply,
    digest,
    if_node,
    node,
    read,
    sequence,
    value_node,
    walk,
    whole,
    with_source,
)
from pgdurable_celery.compiler.source import UNKNOWN, names_in
from pgdurable_celery.graph import builders, envelope, streams
from pgdurable_celery.graph.checks import check
from pgdurable_celery.graph.nodes import Node, as_node
from pgdurable_celery.graph.plan import Plan
from pgdurable_celery.graph.refs import NAME, Expression, Ref, literal

_NOW = apply("provided", names=["now"])
#: It leaves out the tag of a dollar-quoted string.
_REFERENCE = re.compile(rf"\$({NAME})\b(?!\$)")


class StepCalls(Calls):
    def step(self, function: FunctionType, call: ast.Call) -> Expression:
        if not (compile := getattr(self, f"_{function.__name__}", None)):
            raise self.refusal(
                call, f"`{ast.unparse(call.func)}` is not for calling here; a block is written after `with`"
            )
        compiled: Expression = compile(call)
        return compiled

    def given(self, function: Callable[..., Any], call: ast.Call, *of_the_run: str) -> dict[str, Any]:
        """A call's arguments, as its builder takes them. Those `of_the_run` are refs unless they are known at import."""
        written = self.bound(function, call)
        written = written.pop("options", {}) | written
        late = {
            name: each for name, each in written.items() if name in of_the_run and self.known(each) is UNKNOWN
        }
        refs = dict(zip(late, map(Ref, self.values([*late.values()], call)), strict=True))
        return {
            name: refs[name] if name in refs else self._early(each, is_data=name in of_the_run)
            for name, each in written.items()
        }

    def _early(self, written: Any, *, is_data: bool) -> Any:
        if isinstance(written, tuple):
            return tuple(map(self.static, written))
        return self.known(written) if is_data else self.static(written)

    def _without_result(self, made: Node, call: ast.Call) -> Expression:
        self.emit(with_source(made, ast.unparse(call)))
        return NONE

    def _now(self, call: ast.Call) -> Expression:
        self.bound(steps.now, call)
        return self.keep(_NOW, call)

    def _sleep(self, call: ast.Call) -> Expression:
        return self._without_result(builders.sleep(**self.given(steps.sleep, call, "seconds", "until")), call)

    def _wait_for_schedule(self, call: ast.Call) -> Expression:
        return self._without_result(
            builders.wait_for_schedule(**self.given(steps.wait_for_schedule, call)), call
        )

    def _emit(self, call: ast.Call) -> Expression:
        written = self.bound(steps.emit, call)
        data, name = map(
            Ref, self.values([written["data"], written.get("name", ast.Constant(streams.DEFAULT))], call)
        )
        return self._without_result(builders.emit(data, name=name), call)

    def _reply(self, call: ast.Call) -> Expression:
        written = self.bound(steps.reply, call)
        event, data = map(Ref, self.values([written["event"], written.get("data")], call))
        return self._without_result(builders.reply(event, data), call)

    def _wait_for_signal(self, call: ast.Call) -> Expression:
        given = self.given(steps.wait_for_signal, call, "timeout", "until", "match")
        names = [
            name
            for each in given.get("names", ())
            for name in (each if isinstance(each, list | tuple) else [each])
        ]
        if not names or not all(isinstance(each, str) for each in names):
            raise self.refusal(
                call, "wait_for_signal takes the names of signals; give a time as timeout= or until="
            )
        timeout, until = given.get("timeout"), given.get("until")
        if until is not None:
            if timeout is not None:
                raise self.refusal(call, "give wait_for_signal either timeout= or until=")
            left = apply("-", until.expression if isinstance(until, Ref) else literal(until), _NOW)
            timeout = Ref(apply("max", apply(".total_seconds", left), literal(0)))
        waits = (
            with_source(
                builders.wait_for_signal(name, None if index else timeout, match=given.get("match")),
                f"the signal {name!r}" if len(names) > 1 else ast.unparse(call),
            )
            for index, name in enumerate(dict.fromkeys(names))
        )
        event = self.result_of(builders.race(*waits), call)
        return self._validated(event, given["type"], call) if given.get("type") else event

    def _validated(self, event: Expression, kind: Any, call: ast.Call) -> Expression:
        """Only Python can apply a type, so a task does."""
        self.note_types([kind])
        arguments = apply(
            "list of", apply("list of", apply("item", event, literal("data"))), apply("dict of")
        )
        task = with_source(self.task(payloads.validator_of(kind), arguments).retry(1), "check its data")
        nodes, data = self.collect(lambda: self.result_of(task, call))
        checked = self.ending_in(nodes, apply("with item", event, literal("data"), data))
        has_come = apply("not", apply("item", event, literal("timed_out")))
        return self.result_of(
            if_node(has_come, checked, value_node(event), source="if a signal has come"), call
        )

    def _sql(self, call: ast.Call) -> Expression:
        written = self.bound(steps.sql, call)
        if not isinstance(text := self.known(written["text"]), str):
            raise self.refusal(
                call,
                "a statement's text must be known at import: write $name in it for a value, and not an f-string",
            )
        given = written.get("values", {})
        operands = zip(given.items(), self.values([*given.values()], call), strict=True)
        names = {name: self._placeholder(each, where) for (name, where), each in operands}

        def renamed(found: re.Match[str]) -> str:
            name = ast.copy_location(ast.Name(found[1], ast.Load()), call)
            if name.id not in names and (name.id in self.inner or name.id in self.source.variables):
                names[name.id] = self._placeholder(self.value(name), name)
            return names.get(name.id, found[0])

        return self.work(builders.sql(_REFERENCE.sub(renamed, text)), call)

    def _placeholder(self, given: Expression, of: ast.AST) -> str:
        if given.op == "ref":
            return f"${given.path}"
        self.emit(value_node(given, name := self.temporary(of)))
        return f"${name}"

    def _http(self, call: ast.Call) -> Expression:
        written = self.bound(steps.http, call)
        headers = written.pop("headers", None)
        if isinstance(headers, ast.Dict) and all(headers.keys):
            written |= {
                f"header {self.static(key)}": each
                for key, each in zip(headers.keys, headers.values, strict=True)
                if key
            }
        may_be_late = [
            name for name in written if name in {"url", "body", "json"} or name.startswith("header ")
        ]
        late = [name for name in may_be_late if self.known(written[name]) is UNKNOWN]
        given = {
            name: self._early(each, is_data=name in may_be_late)
            for name, each in written.items()
            if name not in late
        }
        for name, each in zip(late, self.values([written[name] for name in late], call), strict=True):
            given[name] = Ref(each) if name == "json" else self._placeholder(each, written[name])
        sent = {
            name.removeprefix("header "): given.pop(name)
            for name in may_be_late
            if name.startswith("header ")
        }
        return self.work(
            builders.http(**given, headers=sent or (self.static(headers) if headers else None)), call
        )

    def _branch(self, compile: Callable[[], Expression], where: ast.expr, **around: Any) -> Node:
        if any(isinstance(each, ast.NamedExpr) for each in ast.walk(where)):
            raise self.refusal(where, "what runs in parallel cannot assign with :=; assign its result")
        return self.ending_in(*self.collect(compile, undos=None, **around))

    def _branches(self, call: ast.Call, **around: Any) -> list[Node]:
        if len(call.args) < 2 or call.keywords or any(isinstance(each, ast.Starred) for each in call.args):
            cure = "write two or more calls in it, as in (a(), b())"
            raise self.refusal(
                call, f"{ast.unparse(call.func)}: {cure}; only parallel takes a generator, with concurrency="
            )
        return [self._branch(functools.partial(self.value, each), each, **around) for each in call.args]

    def _race(self, call: ast.Call) -> Expression:
        return self.result_of(builders.race(*self._branches(call, stopped_by="steps.race")), call)

    def _parallel(self, call: ast.Call) -> Expression:
        if len(call.args) != 1 or not isinstance(each := call.args[0], ast.GeneratorExp | ast.ListComp):
            return apply(
                "tuple", self.result_of(node("JOIN", *self._branches(call), source="in parallel"), call)
            )
        concurrency = self.bound(steps.parallel, call).get("concurrency")
        variables = list(
            dict.fromkeys(name for clause in each.generators for name in names_in(clause.target))
        )
        nodes, items = self.generated(
            each,
            self.expression(each.generators[0].iter),
            lambda: apply("list of", *(self.inner[name] for name in variables)),
        )
        if nodes:
            raise self.refusal(
                each, "only a generator's first part can make calls in parallel: choose its items before"
            )
        item = self.temporary(each)
        with self.knowing(
            {name: apply("item", read(item), literal(index)) for index, name in enumerate(variables)}
        ):
            body = self._branch(
                lambda: self.value(each.elt), each.elt, stopped_by="steps.parallel's generator"
            )
        settings: dict[str, Any] = {
            "items": whole(apply("list", items)),
            "item_name": item,
            "concurrency": self.static(concurrency) if concurrency else 100,
        }
        source = f"in parallel,{''.join(map(ast.unparse, each.generators))}"
        return apply("list", self.result_of(node("MAP", body, source=source, **settings), call))

    def _on_undo(self, call: ast.Call) -> Expression:
        if not (call.args and isinstance(task := self.resolve(call.args[0]), celery.Task)):
            raise self.refusal(
                call, "on_undo takes a task and then its arguments, as in on_undo(refund, receipt.id)"
            )
        arguments, around, source = (
            self.arguments(task, call, skipped=1),
            self.output.around,
            ast.unparse(call),
        )
        if not around.is_in_loop:
            noted = value_node(arguments, name := self.temporary(call))
            self.emit(node("COMPENSATE", noted, self._undo(task, read(name)), source=source))
        elif around.undos is None:
            raise self.refusal(
                call,
                "on_undo cannot be in a parallel branch inside a loop: make the branch a @durable.function",
            )
        else:  # A loop keeps only its last iteration, so it lists what there is to undo.
            undo, duties = (
                self._undo(task, apply("item", read(self.hidden_duty), literal(1))),
                self.output.duties,
            )
            around.undos[key := digest(envelope.write(undo))] = undo
            duty = apply("list of", literal(key), arguments)
            self.emit(value_node(apply("changed", read(duties), literal("append"), duty), duties, source))
        return NONE

    @property
    def hidden_duty(self) -> str:
        return f"{self.output.duties}_next"

    def _undo(self, task: Any, arguments: Expression) -> Node:
        return with_source(
            self.with_settings(self.task(task, arguments)), f"{task.name.rpartition('.')[2]}(...)"
        )

    def _run(self, call: ast.Call) -> Expression:
        if (given := self.resolve(self.bound(steps.run, call)["graph"])) is UNKNOWN:
            raise self.refusal(
                call, "steps.run takes a graph by its name: build it in the module, with ref() for a variable"
            )
        graph, own = as_node(given), {name for name in self.source.variables if self.name_of(name) == name}
        check(Plan(envelope.write(graph)), own)
        if shared := {each.name for each in walk([graph])} & self.output.variables:
            raise self.refusal(
                call,
                f"the graph names a step {min(map(str, shared))!r}, as the function does a variable: rename one",
            )
        # A block, so that the graph keeps its own name and options.
        return self.result_of(self.with_settings(node("BLOCK", sequence([graph]), label="graph")), call)
