"""The engine's entry points."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from pgdurable_celery.engine import asks, leaves, loops, resume, skipping, structures, undo
from pgdurable_celery.engine.behaviour import Behaviour
from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.mailbox import Mailbox
from pgdurable_celery.engine.skipping import Treatment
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
from pgdurable_celery.engine.workspace import Workspace, encloses
from pgdurable_celery.errors import GraphError, NodeError
from pgdurable_celery.graph.encoding import ascii_text, storable_text
from pgdurable_celery.graph.evaluation import Raised
from pgdurable_celery.graph.meter import BUDGET
from pgdurable_celery.graph.plan import RETURNED, WAITS, WORK
from pgdurable_celery.graph.values import NULL, Value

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
    "EMIT": leaves.Emit,
    "REPLY": leaves.Reply,
    "THEN": structures.Then,
    "IF": structures.If,
    "JOIN": structures.Join,
    "RACE": structures.Race,
    "LOOP": loops.Loop,
    "MAP": structures.Map,
    "TIMEOUT": structures.Timeout,
    "CATCH": structures.Catch,
    "LIMIT": structures.Limit,
    "COMPENSATE": structures.Compensate,
    "BLOCK": structures.Block,
}
_WAITS = {*WAITS, "CHILD"}
#: A claim may pass through these kinds of node, since they neither read nor change anything outside their own branch.
_LOCAL = {*WORK, "THEN", "IF", "LOOP", "CATCH", "COMPENSATE", "VALUE", "BREAK", "BLOCK"}
ROOT: Key = (1, ())


def advance(run: Situation, state: State, events: Sequence[Event]) -> Changes:
    """Apply events, given in the order they were recorded, and let the graph settle."""
    return Advance(Workspace(run, state)).apply(events)


def follow(run: Situation, state: State, event: Outcome | Woken) -> Changes | None:
    """What follows from a success or a start, if that is just one more piece of work in the same branch.

    A slot can then go straight on to it, with no lock and nothing saved. Whatever else happens to the run,
    a later advance that is given the event with `passed_at`, or `Begun`, comes to the same work.
    """
    if stop_of(run) or run.progress.undo_begun or run.rights:  # Rights are checked at each advance.
        return None
    try:
        changes = Advance(Workspace(run, state), is_local=True).follow(event)
    except _NotLocal:
        return None
    match changes.commands:
        case [command] if command.call and not (
            command.call.is_abridged or command.due_at or changes.emitted
        ):
            return changes
    return None


def whole_call(run: Situation, state: State, key: Key, generation: Generation) -> AnyCall | None:
    """The call of running work, filled in again. What a node can see does not change while it runs."""
    workspace = Workspace(run, state)
    ancestry = workspace.ancestry(key, generation)
    return leaves.Work(workspace, ancestry[0]).call() if ancestry else None


class _NotLocal(Exception):
    pass


class Advance:
    def __init__(self, workspace: Workspace, *, is_local: bool = False) -> None:
        self.workspace = workspace
        self.is_local = is_local
        self.supplied: dict[Key, Value] = {}
        self.mailbox = Mailbox(workspace)
        self.ending: Ending | None = None  # unless it completes
        self.stop = stop_of(workspace.run)

    def apply(self, events: Sequence[Event], *, reenters: bool = False) -> Changes:
        workspace = self.workspace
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
            workspace.abandon(workspace.plan.root, ())
            self.ending = self.stop
        else:
            self._deliver_signals()
            for event in events:  # Timers go last: whatever has been recorded, or committed, beats them.
                if isinstance(event, TimerFired):
                    self._fire(event)
        # This comes after all the events, since any of them may complete a step that must be undone.
        if self.ending:
            self.stop = None
            asks.fail_all(workspace, self.ending.error)
            undo.begin(workspace, self.ending)
            self._settle()
            self._deliver_signals()
        return workspace.finish()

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
        workspace = self.workspace
        if not isinstance(event, Outcome):
            self._open([event])
        elif workspace.is_live(ancestry := workspace.ancestry(event.key, event.generation)):
            self._succeed(ancestry[0], event.value or NULL)
            self._settle()
        return workspace.finish()

    def _open(self, events: Sequence[Event], *, reenters: bool = False) -> None:
        """Enter the root, if the run is new or has been resumed."""
        workspace = self.workspace
        for event in events:
            if isinstance(event, Resumed):
                self.supplied.update([event.supplied] if event.supplied else [])
                if event.carries:
                    resume.carry_over(workspace)
        addressed = [event for event in events if isinstance(event, Outcome | TimerFired)]
        root, *_ = workspace.executions(
            [ROOT, *{key: None for event in addressed for key in workspace.ancestry_keys(event.key)}]
        )
        begun_at = next((event.at for event in events if isinstance(event, Begun)), None)
        is_wanted = bool(begun_at) or not (self.stop or workspace.progress.undo_begun)
        is_wanted = is_wanted and bool(begun_at or root or not workspace.run.is_paused)
        if is_wanted and (root is None or root.status == "pending" or reenters):
            workspace.started_at = None if root else workspace.run.started_at
            with self._as_of(begun_at):
                workspace.schedule(Entry(*ROOT, (1 + workspace.run.resumes,), is_resumed=root is not None))
                self._settle()
            workspace.started_at = None

    @contextlib.contextmanager
    def _as_of(self, passed_at: float | None) -> Iterator[None]:
        """Replay a step that a slot has passed on from, with the time that the slot used."""
        workspace, run = self.workspace, self.workspace.run
        if passed_at:
            workspace.run, workspace.is_replaying = (
                replace(run, now=passed_at, rights=None, is_careful=False),
                True,
            )
        yield
        workspace.run, workspace.is_replaying = run, False

    def _take_outcome(self, outcome: Outcome) -> None:
        workspace = self.workspace
        ancestry = workspace.ancestry(outcome.key, outcome.generation)
        if not ancestry or ancestry[0].status != "running" or any(map(workspace.has_timed_out, ancestry)):
            return
        # Work that got its outcome in before it was abandoned has taken effect, so it counts as
        # done (and can be undone), though nothing follows from it.
        workspace.is_halted = not outcome.passed_at and (bool(self.stop) or not workspace.is_live(ancestry))
        with self._as_of(outcome.passed_at):
            if outcome.error:
                workspace.fail(ancestry[0], outcome.error)
            else:
                self._succeed(ancestry[0], outcome.value or NULL)
            self._settle()
        workspace.is_halted = False

    def _succeed(self, work: Execution, value: Value) -> None:
        if not (value.is_graph and self.workspace.place(work.node).kind == "TASK"):
            self.workspace.complete(work, value)
        elif self.is_local:  # Its nodes are numbered under the run's lock.
            raise _NotLocal
        elif not self.workspace.is_halted:
            self._react(work, operator.methodcaller("go_on_with", value))

    def _take_up(self, entry: Entry) -> None:
        """Enter what was put off, unless the run has since gone another way."""
        workspace, place = self.workspace, self.workspace.find(entry.node)
        if self.stop or not place or workspace.changes.ending:
            return
        (earlier,) = workspace.executions([(entry.node, entry.item)])
        if earlier and earlier.generation >= entry.generation and earlier.status != "pending":
            return
        above = place.parent if place.parent is not place.undo_of else None
        if not above or workspace.is_live(
            workspace.ancestry((above.number, entry.item[: above.maps]), entry.generation)
        ):
            workspace.schedule(entry)
            self._settle()

    def _fire(self, timer: TimerFired) -> None:
        if self.workspace.is_live(ancestry := self.workspace.ancestry(timer.key, timer.generation)):
            self._react(ancestry[0], lambda behaviour: behaviour.timer_fired())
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
        for step in self.workspace.steps():
            if isinstance(step, Entry):
                self._enter(step)
            else:
                self._report(step)

    def _enter(self, entry: Entry) -> None:
        workspace, place = self.workspace, self.workspace.place(entry.node)
        execution = workspace.new_execution(place, entry.item, entry.generation, "running")
        (earlier,) = workspace.executions([execution.key]) if entry.is_resumed else [None]
        fixed = len(entry.generation) - (place.kind == "LOOP")  # A loop goes on in its last iteration.
        earlier = earlier if earlier and earlier.generation[:fixed] == entry.generation[:fixed] else None
        treatment = skipping.treat(workspace, execution, earlier)
        if treatment in {Treatment.PASS_OVER, Treatment.UNKNOWN}:
            self._leave_out(execution, earlier, treatment)
        elif treatment is Treatment.SKIP_WORK and earlier and earlier.status == "failed":
            earlier = replace(earlier, progress=replace(earlier.progress, has_failed=True))
            self._begin(entry, execution, workspace.reopen(earlier), is_skipping=True)
        elif earlier and earlier.status in {"completed", "failed"}:
            workspace.schedule(earlier)
        else:
            self._begin(entry, execution, earlier, is_skipping=treatment is Treatment.SKIP_WORK)

    def _leave_out(self, execution: Execution, earlier: Execution | None, treatment: Treatment) -> None:
        workspace = self.workspace
        # It was abandoned, and a late outcome must not count now.
        if earlier and earlier.status == "running":
            workspace.write(replace(earlier, status="pending"))
        if treatment is Treatment.PASS_OVER:
            workspace.schedule(skipping.passed_over(execution))
        else:
            error = (earlier and earlier.error) or skipping.cannot_be_worked_out(
                workspace.place(execution.node)
            )
            workspace.schedule(replace(execution, status="failed", error=error))

    def _begin(
        self, entry: Entry, execution: Execution, earlier: Execution | None, *, is_skipping: bool
    ) -> None:
        workspace, place = self.workspace, self.workspace.place(entry.node)
        if not (earlier and earlier.status == "running"):
            workspace.carried.pop(execution.key, None)
        is_carried = execution.key in workspace.carried
        has_begun = (
            workspace.is_replaying
            or is_carried
            or (earlier and place.children)
            or execution.key in self.supplied
        )
        # What has worked out enough for one advance goes on in the next, so that it cannot hold a slot.
        if (workspace.run.is_paused or workspace.spent > BUDGET) and not has_begun:
            if earlier:
                workspace.write(replace(earlier, status="pending"))
            put_off = replace(execution, progress=Progress(is_resumed=entry.is_resumed))
            workspace.wait(
                put_off, is_put_off=True, due_at=None if workspace.run.is_paused else workspace.run.now
            )
            return
        if earlier:
            progress = replace(
                earlier.progress, is_resumed=True, until=earlier.progress.until if is_carried else None
            )
            execution = replace(earlier, status="running", value=None, error=None, progress=progress)
        if is_skipping or execution.progress.is_skipping:
            has_failed = is_skipping and execution.progress.has_failed
            execution = workspace.remember(execution, is_skipping=is_skipping, has_failed=has_failed)
        if place.kind in _WAITS and not is_carried:
            execution = workspace.remember(execution, waiting_since=workspace.run.now, waited_until=None)
        if workspace.progress.asks and not (place.children or is_carried):
            asks.note_entry(workspace, execution)
        workspace.write(execution)
        if execution.key in self.supplied:
            workspace.complete(execution, self.supplied.pop(execution.key))
        else:
            self._react(execution, lambda behaviour: behaviour.enter())

    def _report(self, ended: Execution) -> None:
        workspace, place = self.workspace, self.workspace.place(ended.node)
        if workspace.progress.asks and not workspace.is_halted:
            asks.note_end(workspace, ended)
        if place.parent is None:
            if workspace.is_halted:
                return
            if ended.error:
                self.ending = Ending("cancelled" if ended.error.is_cancel else "failed", error=ended.error)
            else:
                workspace.changes.ending = Ending("completed", ended.value)
        elif place.parent is place.undo_of:
            if not workspace.is_halted:
                undo.step_ended(workspace, ended)
        elif self.is_local and place.slot == RETURNED:  # A claim stays in the graph that it was made for.
            raise _NotLocal
        else:
            parent = workspace.execution(place.parent, ended.item)
            if parent.status == "running" and encloses(parent, ended.generation):
                self._react(parent, lambda behaviour: behaviour.child_ended(ended))

    def _react(self, execution: Execution, hook: Callable[[Behaviour], None]) -> None:
        kind = (place := self.workspace.place(execution.node)).kind
        if self.is_local and kind not in _LOCAL and not (kind == "LIMIT" and place.limited_work):
            raise _NotLocal
        behaviour = (skipping.BEHAVIOURS if execution.progress.is_skipping else BEHAVIOURS)[kind](
            self.workspace, execution
        )
        try:
            hook(behaviour)
        except (ValueError, ArithmeticError, RecursionError) as error:
            if self.is_local:  # A replay fills in no call, and so would not meet this.
                raise _NotLocal from None
            if behaviour.place.children:
                behaviour.abandon()
            text = ascii_text if self.workspace.run.is_careful else storable_text
            own = NodeError("GraphError" if isinstance(error, GraphError) else "BadValue", str(error))
            failure = error.error if isinstance(error, Raised) else own
            behaviour.fail(replace(failure, message=text(failure.message)))


def stop_of(run: Situation) -> Ending | None:
    """How the run is to end, if it must stop where it is."""
    # A cancel does not stop undo steps, unless it is one that wants none.
    if run.cancel_reason is not None and not (run.progress.undo_begun and run.has_undo):
        return Ending("cancelled", error=NodeError("Cancelled", run.cancel_reason))
    return Ending("failed", error=run.fault) if run.fault else None
