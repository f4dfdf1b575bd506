"""The engine's entry points."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from pgdurable_celery.engine import leaves, resume, structures, undo
from pgdurable_celery.engine.behaviour import Behaviour
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.mailbox import Mailbox
from pgdurable_celery.engine.state import (
    Begun,
    Changes,
    Ending,
    Entry,
    Event,
    Execution,
    Key,
    Outcome,
    Progress,
    Resumed,
    Situation,
    State,
    TimerFired,
    Woken,
)
from pgdurable_celery.engine.turn import Turn, encloses
from pgdurable_celery.errors import GraphError, NodeError
from pgdurable_celery.graph.plan import RETURNED, WORK
from pgdurable_celery.graph.values import NULL, Value, ascii_text, storable_text

BEHAVIOURS: dict[str, type[Behaviour]] = {
    "SQL": leaves.Work,
    "HTTP": leaves.Work,
    "HTTP_MULTIPART": leaves.Work,
    "TASK": leaves.Work,
    "CHILD": leaves.Child,
    "SLEEP": leaves.Sleep,
    "WAIT_SCHEDULE": leaves.Schedule,
    "SIGNAL": leaves.Signal,
    "BREAK": leaves.Break,
    "FAIL": leaves.Fail,
    "VALUE": leaves.Constant,
    "THEN": structures.Then,
    "IF": structures.If,
    "JOIN": structures.Join,
    "RACE": structures.Race,
    "LOOP": structures.Loop,
    "MAP": structures.Map,
    "TIMEOUT": structures.Timeout,
    "CATCH": structures.Catch,
    "LIMIT": structures.Limit,
    "COMPENSATE": structures.Compensate,
}
_WAITS = {"SLEEP", "WAIT_SCHEDULE", "SIGNAL", "CHILD"}
#: A claim may pass through these kinds of node, since they neither read nor change anything outside their own branch.
_LOCAL = {*WORK, "THEN", "IF", "LOOP", "CATCH", "COMPENSATE"}
ROOT: Key = (1, ())


def advance(run: Situation, state: State, events: Sequence[Event]) -> Changes:
    """Apply events, given in the order they were recorded, and let the graph settle."""
    return Advance(Turn(run, state)).apply(events)


def follow(run: Situation, state: State, event: Outcome | Woken) -> Changes | None:
    """What follows from a success or a start, if that is just one more piece of work in the same branch.

    A slot can then go straight on to it, with no lock and nothing saved. Whatever else happens to the run,
    a later advance that is given the event with `passed_at`, or `Begun`, comes to the same work.
    """
    if stop_of(run) or run.progress.undo_begun or run.rights:  # Rights are checked at each advance.
        return None
    try:
        changes = Advance(Turn(run, state), is_local=True).follow(event)
    except _NotLocal:
        return None
    match changes.commands:
        case [command] if command.call and not (command.call.is_abridged or command.due_at):
            return changes
    return None


def whole_call(run: Situation, state: State, key: Key, generation: Generation) -> AnyCall | None:
    """The call of running work, filled in again. What a node can see does not change while it runs."""
    turn = Turn(run, state)
    line = turn.line(key, generation)
    return leaves.Work(turn, line[0]).call() if line else None


class _NotLocal(Exception):
    pass


class Advance:
    def __init__(self, turn: Turn, *, is_local: bool = False) -> None:
        self.turn = turn
        self.is_local = is_local
        self.supplied: dict[Key, Value] = {}
        self.mailbox = Mailbox(turn)
        self.ending: Ending | None = None  # unless it completes
        self.stop = stop_of(turn.run)

    def apply(self, events: Sequence[Event], *, reenters: bool = False) -> Changes:
        turn = self.turn
        self._open(events, reenters=reenters)
        for event in events:
            if isinstance(event, Outcome):
                self._take_outcome(event)
            elif isinstance(event, Entry):
                self._take_up(event)
            elif isinstance(event, Woken) and event.signal:
                self.mailbox.announce(event.signal, event.serial)
                self._deliver_signals()
                if event.is_fleeting:
                    self.mailbox.discard(event.signal, event.serial)
        if self.stop:
            turn.abandon(turn.plan.root, ())
            self.ending = self.stop
        else:
            self._deliver_signals()
            for event in events:  # Timers go last: whatever has been recorded, or committed, beats them.
                if isinstance(event, TimerFired):
                    self._fire(event)
        # This comes after all the events, since any of them may complete a step that must be undone.
        if self.ending:
            self.stop = None
            undo.begin(turn, self.ending)
            self._settle()
            self._deliver_signals()
        return turn.finish()

    def replay(self, events: Sequence[Event]) -> None:
        """Apply only those outcomes after which a slot has already begun the next node."""
        passed = [
            each
            for each in events
            if isinstance(each, Begun) or (isinstance(each, Outcome) and each.passed_at)
        ]
        if passed:
            self._open(passed)
        for event in passed:
            if isinstance(event, Outcome):
                self._take_outcome(event)

    def follow(self, event: Outcome | Woken) -> Changes:
        turn = self.turn
        if not isinstance(event, Outcome):
            self._open([event])
        elif turn.is_live(line := turn.line(event.key, event.generation)):
            self._succeed(line[0], event.value or NULL)
            self._settle()
        return turn.finish()

    def _open(self, events: Sequence[Event], *, reenters: bool = False) -> None:
        """Enter the root, if the run is new or has been resumed."""
        turn = self.turn
        for event in events:
            if isinstance(event, Resumed):
                self.supplied.update([event.supplied] if event.supplied else [])
                if event.carries:
                    resume.carry_over(turn)
        addressed = [event for event in events if isinstance(event, Outcome | TimerFired)]
        root, *_ = turn.executions(
            [ROOT, *{key: None for event in addressed for key in turn.keys_of_line(event.key)}]
        )
        begun_at = next((event.at for event in events if isinstance(event, Begun)), None)
        is_wanted = bool(begun_at) or not (self.stop or turn.progress.undo_begun)
        is_wanted = is_wanted and bool(begun_at or root or not turn.run.is_paused)
        if is_wanted and (root is None or root.status == "pending" or reenters):
            with self._as_of(begun_at):
                turn.schedule(Entry(*ROOT, (1 + turn.run.resumes,), is_resumed=root is not None))
                self._settle()

    @contextlib.contextmanager
    def _as_of(self, passed_at: float | None) -> Iterator[None]:
        """Replay a step that a slot has passed on from, with the time that the slot used."""
        turn, run = self.turn, self.turn.run
        if passed_at:
            turn.run, turn.is_replaying = replace(run, now=passed_at, rights=None, is_careful=False), True
        yield
        turn.run, turn.is_replaying = run, False

    def _take_outcome(self, outcome: Outcome) -> None:
        turn = self.turn
        line = turn.line(outcome.key, outcome.generation)
        if not line or line[0].status != "running" or any(map(turn.has_timed_out, line)):
            return
        # Work that got its outcome in before it was abandoned has taken effect, so it counts as
        # done (and can be undone), though nothing follows from it.
        turn.is_halted = not outcome.passed_at and (bool(self.stop) or not turn.is_live(line))
        with self._as_of(outcome.passed_at):
            if outcome.error:
                turn.fail(line[0], outcome.error)
            else:
                self._succeed(line[0], outcome.value or NULL)
            self._settle()
        turn.is_halted = False

    def _succeed(self, work: Execution, value: Value) -> None:
        if not (value.is_graph and self.turn.place(work.node).kind == "TASK"):
            self.turn.complete(work, value)
        elif self.is_local:  # Its nodes are numbered under the run's lock.
            raise _NotLocal
        elif not self.turn.is_halted:
            self._react(work, operator.methodcaller("go_on_with", value.data))

    def _take_up(self, entry: Entry) -> None:
        """Enter what a pause put off, unless the run has since gone another way."""
        turn, place = self.turn, self.turn.find(entry.node)
        if self.stop or not place or turn.changes.ending:
            return
        (earlier,) = turn.executions([(entry.node, entry.item)])
        if earlier and earlier.generation >= entry.generation and earlier.status != "pending":
            return
        above = place.parent if place.parent is not place.undo_of else None
        if not above or turn.is_live(turn.line((above.number, entry.item[: above.maps]), entry.generation)):
            turn.schedule(entry)
            self._settle()

    def _fire(self, timer: TimerFired) -> None:
        if self.turn.is_live(line := self.turn.line(timer.key, timer.generation)):
            self._react(line[0], lambda behaviour: behaviour.timer_fired())
            self._settle()
            self._deliver_signals()

    def _deliver_signals(self) -> None:
        """Each kept signal wakes every node that now waits on its name."""
        if self.stop:
            return
        for data, waiters in self.mailbox.deliveries():
            for waiter in waiters:
                self._react(waiter, operator.methodcaller("receive", data))
            self._settle()

    def _settle(self) -> None:
        for step in self.turn.steps():
            if isinstance(step, Entry):
                self._enter(step)
            else:
                self._report(step)

    def _enter(self, entry: Entry) -> None:
        turn, place = self.turn, self.turn.place(entry.node)
        execution = turn.new_execution(place, entry.item, entry.generation, "running")
        (earlier,) = turn.executions([execution.key]) if entry.is_resumed else [None]
        fixed = len(entry.generation) - (place.kind == "LOOP")  # A loop goes on in its last iteration.
        earlier = earlier if earlier and earlier.generation[:fixed] == entry.generation[:fixed] else None
        if earlier and earlier.status in {"completed", "failed"}:
            turn.schedule(earlier)
            return
        if not (earlier and earlier.status == "running"):
            turn.carried.pop(execution.key, None)
        is_carried = execution.key in turn.carried
        has_begun = (
            turn.is_replaying or is_carried or (earlier and place.children) or execution.key in self.supplied
        )
        if turn.run.is_paused and not has_begun:
            turn.wait(replace(execution, progress=Progress(is_resumed=entry.is_resumed)), is_put_off=True)
            return
        if earlier:
            progress = replace(
                earlier.progress, is_resumed=True, until=earlier.progress.until if is_carried else None
            )
            execution = replace(earlier, status="running", value=None, error=None, progress=progress)
        if place.kind in _WAITS and not is_carried:
            execution = turn.remember(execution, waiting_since=turn.run.now, waited_until=None)
        turn.write(execution)
        if execution.key in self.supplied:
            turn.complete(execution, self.supplied.pop(execution.key))
        else:
            self._react(execution, lambda behaviour: behaviour.enter())

    def _report(self, ended: Execution) -> None:
        turn, place = self.turn, self.turn.place(ended.node)
        if place.parent is None:
            if turn.is_halted:
                return
            if ended.error:
                self.ending = Ending("failed", error=ended.error)
            else:
                turn.changes.ending = Ending("completed", ended.value)
        elif place.parent is place.undo_of:
            if not turn.is_halted:
                undo.step_ended(turn, ended)
        elif self.is_local and place.slot == RETURNED:  # A claim stays in the graph that it was made for.
            raise _NotLocal
        else:
            parent = turn.execution(place.parent, ended.item)
            if parent.status == "running" and encloses(parent, ended.generation):
                self._react(parent, lambda behaviour: behaviour.child_ended(ended))

    def _react(self, execution: Execution, hook: Callable[[Behaviour], None]) -> None:
        kind = (place := self.turn.place(execution.node)).kind
        if self.is_local and kind not in _LOCAL and not (kind == "LIMIT" and place.limited_work):
            raise _NotLocal
        behaviour = BEHAVIOURS[kind](self.turn, execution)
        try:
            hook(behaviour)
        except (ValueError, ArithmeticError, RecursionError) as error:
            if self.is_local:  # A replay fills in no call, and so would not meet this.
                raise _NotLocal from None
            if behaviour.place.children:
                behaviour.abandon()
            text = ascii_text if self.turn.run.is_careful else storable_text
            behaviour.fail(
                NodeError("GraphError" if isinstance(error, GraphError) else "BadValue", text(str(error)))
            )


def stop_of(run: Situation) -> Ending | None:
    """How the run is to end, if it must stop where it is."""
    # A cancel does not stop undo steps, unless it is one that wants none.
    if run.cancel_reason is not None and not (run.progress.undo_begun and run.has_undo):
        return Ending("cancelled", error=NodeError("Cancelled", run.cancel_reason))
    return Ending("failed", error=run.fault) if run.fault else None
