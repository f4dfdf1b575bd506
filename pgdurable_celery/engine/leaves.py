"""How each kind of node without children behaves."""

from __future__ import annotations

import contextlib
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from pgdurable_celery.engine import asks, calls
from pgdurable_celery.engine.behaviour import Behaviour, seconds_of
from pgdurable_celery.engine.state import ChildRun, Emitted, Execution, Limits
from pgdurable_celery.errors import BadValue, GraphError, NodeError
from pgdurable_celery.graph import codec, configs, cron, flow, http_text, placeholders, secrets, streams
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.plan import MAX_RECURSION
from pgdurable_celery.graph.values import NULL, Input, SignalData, Value

_BUILDERS = {"HTTP": "df.http()", "HTTP_MULTIPART": "df.http_multipart()", "TASK": "df.task()"}

_MAX_MATCH = 250

#: The children whose success is their parent's, in the same branch.
_SUCCEEDS_WITH = {
    ("THEN", "right"), ("IF", "left"), ("IF", "right"), ("COMPENSATE", "left"), ("CATCH", "left"), ("CATCH", "right"),
    ("LIMIT", "left"), ("BLOCK", "left"),
}  # fmt: skip


class Work(Behaviour):
    """SQL, HTTP and task nodes: all that the engine does is fill in the call."""

    def enter(self) -> None:
        if self.workspace.is_replaying:
            return
        rights = self.workspace.run.rights
        if returned := self.execution.progress.returned:  # It is being resumed, and has run.
            self.enter_child(self.workspace.place(returned))
        elif rights and rights.role is None:
            self.refuse("the role that started this run no longer exists")
        elif rights and self.place.kind in rights.denied:
            grant = (
                "grant_tasks(role)"
                if self.place.kind == "TASK"
                else "grant_usage(role, include_http => true)"
            )
            self.refuse(
                f"Blocked: role '{rights.role}' does not have EXECUTE privilege on "
                f"{_BUILDERS[self.place.kind]}; an administrator can run df.{grant}"
            )
        else:
            self.workspace.vet(call := self.call())
            call = calls.abridged(call, self.workspace.run.max_call_bytes)
            waits_for = {"due_at": self._due_at(), "limits": self._limits()}
            self.workspace.wait(
                self.execution, call=call, deadline=self.deadline, race=self.race, **waits_for
            )

    def go_on_with(self, graph: Value) -> None:
        """The task has returned a graph, and ends as that does."""
        root = self.workspace.mount(self.execution, graph.data)
        for loop in self.workspace.loops_around(self.execution) if root.has_wait else ():
            self.workspace.remember(loop, has_wait=True)
        self.remember(returned=root.number, is_resumed=False, stops=graph.stops)
        self.enter_child(root)

    def child_ended(self, child: Execution) -> None:
        if child.value and (stops := self.execution.progress.stops):
            child = replace(child, value=replace(child.value, stops=stops))
        super().child_ended(child)

    def refuse(self, message: str) -> None:
        self.fail(NodeError("PermissionDenied", message, sqlstate="42501"))

    def call(self) -> calls.AnyCall:
        place, run, is_racing = self.place, self.workspace.run, self.race is not None
        common = {
            "run": run.facts.id,
            "node": place.id,
            "item": self.execution.item,
            "idempotency_key": "" if place.kind == "SQL" else self.workspace.idempotency_key(self.execution),
            "retry": calls.retry_for(place, run.facts.attempts),
            "options": {
                name: given for name, given in self._options().items() if name not in {"countdown", "eta"}
            },
            "edition": run.facts.edition,
            "trace": run.facts.trace,
            "context": run.facts.context,
            "role": run.rights and run.rights.role,
            "tenant": run.facts.tenant,
            "is_racing": is_racing,
            "is_last": self._is_last(),
            "may_wait": place.is_fanned_out and not (is_racing or self.deadline),
            "is_limited": any(up.limited_work is place for up in self.limits_around),
        }
        if isinstance(place.config, configs.Task):
            receives = place.config.takes_previous
            if place.config.is_errback and (failure := self.names.caught()):
                common |= {"failure": failure, "failed_call": self._call_that_failed(failure)}
                return calls.task_call(place, self.names, None, takes_failure=receives, **common)
            return calls.task_call(place, self.names, self.names.previous() if receives else None, **common)
        if place.kind == "SQL":
            return calls.sql_call(
                place, self.names, run.facts.database, search_path=run.facts.search_path, **common
            )
        return calls.http_call(place, self.names, secret_mark=secrets.mark(run.facts.handle), **common)

    def _call_that_failed(self, failure: NodeError) -> tuple[str, Value] | None:
        # The task may have failed because its arguments could not be filled in.
        with contextlib.suppress(BadValue):
            failed = self.workspace.execution(self.workspace.place(int(failure.node or "", 16)), failure.item)
            if isinstance(call := Work(self.workspace, failed).call(), calls.TaskCall):
                return call.name, call.arguments
        return None

    def _options(self) -> dict[str, Any]:
        options = self.place.options
        if not options.celery_refs:
            return options.celery
        filled = {name: given.resolve(self.names) for name, given in options.celery_refs.items()}
        return options.celery | {
            name: _option(name, value.first_cell() or value)
            for name, value in filled.items()
            if value.data is not None
        }

    def _due_at(self) -> float | None:
        """A delay is waited out in the database, not in a message."""
        options = self._options()
        if "eta" in options:
            return _timestamp(options["eta"])
        return self.workspace.run.now + seconds_of(options["countdown"]) if "countdown" in options else None

    def _limits(self) -> Limits | None:
        own = next((up for up in self.limits_around if up.limited_work is self.place), None)
        return self.limits_of(own) if own else Limits() if self.is_in_limit else None

    def _is_last(self) -> bool:
        ended = self.place
        while ended.parent and (ended.parent.kind, ended.slot) in _SUCCEEDS_WITH:
            ended = ended.parent
        return not ended.parent or ended.parent.kind not in {"THEN", "IF", "LOOP"}


class Child(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Child)
        key, facts = config.key.resolve(self.names).data, self.workspace.run.facts
        if facts.depth >= MAX_RECURSION:
            raise GraphError(
                f"child runs are nested over the limit of {MAX_RECURSION} deep; does the workflow ever stop?"
            )
        loops = (each.progress for each in self.workspace.loops_around(self.execution))
        given = config.input.resolve(self.names)
        child = ChildRun(
            graph=config.graph,
            workflow=config.workflow,
            settings=config.settings,
            input=Input.of(given, facts.context, is_limited=self.is_in_limit, depth=facts.depth + 1),
            key=self._made_up_key(config, given) if key is None else placeholders.as_text(key),
            is_retry=any(
                each.retries and each.metrics and each.metrics.consecutive_failures for each in loops
            ),
        )
        self.workspace.wait(self.execution, child=child, race=self.race, deadline=self.deadline)

    def _made_up_key(self, config: configs.Child, given: Value) -> str:
        """The key by which a resume, or an iteration that retries another, finds the child again."""
        retries_children = self.workspace.run.facts.retries_children
        key = f"child:{self.workspace.idempotency_key(self.execution, keeps_on_retry=retries_children)}"
        loops = (up.settings(configs.Loop) for up in self.place.ancestors() if up.kind == "LOOP")
        if not retries_children or all(each.is_strict for each in loops):
            return key
        # A retry runs the earlier steps again. They may give another input, or return a graph with another child here.
        started = (config.workflow or config.graph) if self.place.plan.mount else None
        return f"{key}:{codec.digest([started, given.data])}"


class Sleep(Behaviour):
    def enter(self) -> None:
        config, now = self.place.settings(configs.Sleep), self.workspace.run.now
        if kept := self.execution.progress.until:
            self.set_timer(kept)
            return
        if config.until:
            until = _timestamp(config.until.resolve(self.names).to_python())
            seconds = max(round(until - now, 3), 0)
        else:
            seconds = self.seconds(config.seconds)
            until = now + seconds
        if until > now:
            self.set_timer(until, seconds=seconds)
        else:
            self.remember(seconds=seconds)
            self.timer_fired()

    def timer_fired(self) -> None:
        self.complete(Value({"slept": True, "seconds": self.execution.progress.seconds}))


class Schedule(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Schedule)
        tick = next(cron.ticks(config.cron_expr, config.tz, self.workspace.run.now), None)
        if tick is None:
            raise BadValue(f"the cron expression '{config.cron_expr}' has no further tick")
        self.set_timer(self.execution.progress.until or tick.timestamp())

    def timer_fired(self) -> None:
        self.complete(Value({"scheduled": True}))


class Signal(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Signal)
        if config.timeout_seconds is None:
            self.remember(until=None)
        elif not self.execution.progress.until:
            self.remember(until=self.workspace.run.now + self.seconds(config.timeout_seconds))
        address = config.signal_name
        if config.match:
            if len(match := flow.text_of(config.match.resolve(self.names))) > _MAX_MATCH:
                raise BadValue(f"match is over the limit of {_MAX_MATCH} characters")
            self.workspace.vet(address := f"{address}\x1f{match}")  # As `df._address` writes it.
        self.workspace.wait(
            self.execution, signal=address, due_at=self.execution.progress.until, race=self.race
        )

    def receive(self, data: Value | BadValue | None) -> None:
        self.abandon()  # Its own wait.
        if isinstance(data, BadValue):
            raise data
        name = Value(self.place.settings(configs.Signal).signal_name)
        event = {"signal_name": name, "timed_out": Value(data is None), "data": data or NULL}
        if isinstance(data, SignalData) and data.ask:
            event["ask"] = Value(data.ask)
            asks.take(self.workspace, data.ask, self.execution)
        self.complete(Value.from_dict(event))

    def timer_fired(self) -> None:
        self.receive(None)


class Break(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Break)
        if not (config.label or any(above.kind == "LOOP" for above in self.place.ancestors())):
            raise BadValue("df.break() was called outside of a loop; it can only end a df.loop() around it")
        value = config.value.resolve(self.names) if config.value else self._from_text(config.break_value)
        self.complete(value, broke=config.label or True)

    def _from_text(self, text: str | None) -> Value:
        if whole := text and placeholders.read_whole(text, self.names):
            return whole.value
        try:
            data = codec.loads(http_text.json_text(text, self.names)) if text is not None else None
        except msgspec.DecodeError:
            data = placeholders.fill(text or "", self.names)
        return Value(data, Shape(is_literal=True))


class Fail(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Fail)
        if config.handler is not None and (caught := self.names.caught(config.handler)):
            self.fail(caught)
        elif config.classes and config.message:
            self.workspace.vet(message := str(config.message.evaluate(self.names).data)[:4000])
            self.fail(NodeError.of_classes(config.classes, message))
        else:
            self.workspace.vet(reason := placeholders.fill(config.reason, self.names))
            self.fail(NodeError("Failed", reason, is_fatal=True))


class Constant(Behaviour):
    def enter(self) -> None:
        self.complete(self.place.settings(configs.Constant).value.resolve(self.names))


class Emit(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.Emit)
        name, value = (
            streams.checked_name(config.stream.resolve(self.names).data),
            config.value.resolve(self.names),
        )
        streams.check_size(codec.size(value))
        self.workspace.vet(name)
        self.complete(value)
        self.workspace.changes.emitted.append(Emitted(name, value, *self.execution.key))


class Reply(Behaviour):
    """Nobody waits for an answer to a plain signal, or to a wait that has timed out."""

    def enter(self) -> None:
        config = self.place.settings(configs.Reply)
        event, value = config.event.resolve(self.names).data, config.value.resolve(self.names)
        if not (isinstance(event, dict) and "signal_name" in event):
            raise BadValue(f"a reply needs the whole result of a wait_for_signal, not {event!r:.60}")
        self.complete(value)
        if isinstance(ask := event.get("ask"), str):
            asks.answer(self.workspace, ask, value, self.execution)


def _option(name: str, value: Value) -> object:
    given = value.to_python()
    if isinstance(given, timedelta | Decimal):
        return seconds_of(given)
    if name == "queue" and not (isinstance(given, str) and given):
        raise BadValue(f"a queue's name must be text, not {given!r:.60}")
    return value.data


def _timestamp(given: object) -> float:
    try:
        moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    except ValueError:
        moment = None
    if isinstance(moment, int | float | Decimal):
        return seconds_of(moment)
    if not isinstance(moment, datetime) or moment.tzinfo is None:
        raise BadValue(f"expected a time with a time zone, such as a timestamptz, not {given!r:.60}")
    return moment.timestamp()
