"""What the engine reads and what it returns."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Protocol
from uuid import UUID

from msgspec import Struct

from pgdurable_celery.engine.calls import AnyCall
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.loop_metrics import LoopMetrics
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph.plan import MAX_NODES, Plan
from pgdurable_celery.graph.values import Input, Value

#: One index for each enclosing map.
Item = tuple[int, ...]
Key = tuple[int, Item]
#: The root of a name's scope, and the name.
NameKey = tuple[int, Item, str]
Status = Literal["pending", "running", "completed", "failed"]


class MapProgress(Struct, frozen=True):
    total: int
    started: int = 0
    completed: int = 0
    failed: int = 0
    size: int = 0  # of the results to gather, in bytes


class Progress(Struct, frozen=True, omit_defaults=True):
    """What a node must remember while it runs."""

    key: str | None = None  # the idempotency key that it had before an upgrade
    broke: bool | str = False  # completed by a break passing through, or by one with this label
    is_resumed: bool = False  # its children may have work to keep
    unfinished: int = 0  # JOIN: branches
    met: dict[int, int] = {}  # JOIN: for a branch that waits for several, how many of those have completed
    skipped: tuple[
        int, ...
    ] = ()  # JOIN: the branches that wait for one that did not complete. THEN: what an upgrade put behind
    returned: int | None = None  # TASK: the root of the graph that it returned
    stops: tuple[str, ...] = ()  # TASK: what it called off as it returned that
    arm: int | None = None  # IF, CATCH: the child that was chosen
    started_at: float = 0  # LOOP: this iteration
    failure: NodeError | None = None  # LOOP: this iteration's
    has_wait: bool = False  # LOOP: a graph that was returned in this iteration has one
    retries: int = 0  # LOOP: how many of its iterations were retries of the one before
    is_skipping: bool = False  # it is in a failed iteration, and only serves its waits
    has_failed: bool = False  # it had failed before that
    waiting_since: float | None = None  # a sleep, schedule, signal or child, for timelines
    waited_until: float | None = None
    until: float | None = None  # when its timer is due
    seconds: int | float | None = None  # how long that timer is
    metrics: LoopMetrics | None = None
    items: MapProgress | None = None
    order: int = 0  # COMPENSATE: when it completed, or else began
    shared_as: str | None = None  # COMPENSATE: its name among the runs that keep it
    next_undo: Key | None = None  # the root of an undo


class Execution(Struct, frozen=True, omit_defaults=True):
    node: int
    item: Item
    generation: Generation
    stamp: str
    status: Status
    value: Value | None = None
    error: NodeError | None = None
    progress: Progress = Progress()

    @property
    def key(self) -> Key:
        return self.node, self.item


class Binding(Struct, frozen=True):
    node: int
    item: Item
    name: str
    generation: Generation
    value: Value

    @property
    def key(self) -> NameKey:
        return self.node, self.item, self.name


class Waiter(Struct, frozen=True, order=True):
    """An execution that waits for a signal."""

    node: int
    item: Item
    generation: Generation

    @property
    def key(self) -> Key:
        return self.node, self.item


class SignalCursor(Struct):
    """How far an advance has come through the signals of one name, by their serial numbers."""

    taken: int = 0  # Saves a search from the start, which would pass over every taken signal.
    announced: int = 0


class Ending(Struct, frozen=True, omit_defaults=True):
    status: Literal["completed", "failed", "cancelled"]
    value: Value | None = None
    error: NodeError | None = None
    undo_failed: bool = False


class OpenAsk(Struct, frozen=True, omit_defaults=True):
    """An ask that this node has taken, and that has no answer yet."""

    id: str
    node: int
    item: Item
    #: The last failure since then, which a handler may yet answer for.
    error: NodeError | None = None


class RunProgress(Struct, frozen=True, omit_defaults=True):
    clock: int = 0  # orders the steps that can be undone
    undo_begun: Ending | None = None  # how the run will end once they are
    upgrades: int = 0
    last_node: int = MAX_NODES  # the last number that a returned graph has been given
    asks: tuple[OpenAsk, ...] = ()


class Facts(Struct, frozen=True):
    """What does not change once a run has begun its work."""

    id: str
    handle: UUID
    plan: Plan
    input: Value
    attempts: int
    vars: Mapping[str, str] = {}
    label: str | None = None
    database: str | None = None
    trace: str | None = None
    context: Value | None = None
    #: Its parent holds a limit for it.
    is_limited: bool = False
    edition: UUID | None = None
    depth: int = 0
    tenant: str | None = None
    search_path: str | None = None
    #: The input as it is stored, while its workflow's type has yet to be applied.
    unchecked: Input | None = None
    #: An iteration that retries another finds its children again. Runs from before schema version 4 keep the keys that they had.
    retries_children: bool = True


class Rights(Struct, frozen=True):
    """For a run started by a role that is not the workers' own."""

    role: str | None  # None once it has been dropped
    denied: frozenset[str] = frozenset()


class Situation(Struct, frozen=True):
    """A run as it stands at the start of an advance."""

    facts: Facts
    now: float
    resumes: int = 0
    progress: RunProgress = RunProgress()
    cancel_reason: str | None = None
    has_undo: bool = True
    rights: Rights | None = None
    is_paused: bool = False
    #: Have the store vet each value, so that one which cannot be saved fails the node that made it.
    is_careful: bool = False
    #: The run cannot go on, and is to fail with this error once its steps are undone.
    fault: NodeError | None = None
    #: A call of more bytes is abridged. See `Call.is_abridged`.
    max_call_bytes: int | None = None
    #: For a run's first advance, when its start committed.
    started_at: float | None = None
    #: It has finished steps in common with a fork or with its original.
    has_shared_steps: bool = False
    #: It has started child runs. This is known only if it has undo steps.
    has_children: bool = False
    #: Schema version 3 would ignore them.
    takes_costs: bool = True


class State(Protocol):
    """The run's stored rows, read on demand because a run can have very many."""

    def executions(self, keys: Sequence[Key]) -> Sequence[Execution | None]: ...

    def executions_of(self, nodes: Sequence[int] | None) -> Sequence[Execution]:
        """The executions of these nodes or, with None, of all the run's nodes."""

    def returned_plan(self, node: int) -> Plan | None:
        """The returned graph that has this node, unless a later iteration's has replaced it."""

    def returned_with_undo(self) -> Sequence[int]:
        """The roots of the returned graphs that have steps with an undo."""

    def bindings(self, keys: Sequence[NameKey]) -> Sequence[Binding | None]: ...

    def all_bindings(self) -> Sequence[Binding]: ...

    def waiters(self, signal: str) -> Sequence[Waiter]: ...

    def oldest_signals(self, cursors: Mapping[str, SignalCursor]) -> Mapping[str, int]:
        """By name, the serial number of the oldest signal not yet taken, unless its `Woken` is still to come."""

    def take_signal(self, name: str, serial: int) -> Value | BadValue:
        """Remove a signal, and return its data or the reason why that cannot be read."""

    def share_steps(self, original: str, steps: Sequence[str]) -> None:
        """Record that this fork keeps these steps of its original."""

    def leave_shared_steps(self) -> Collection[str]:
        """Give up the steps that the run has in common with others, and return those that it must not undo."""

    def vet(self, data: object) -> None:
        """Raise `BadValue` if this could not be saved and read again."""


class Outcome(Struct, frozen=True):
    """Work, or a child run, has ended."""

    key: Key
    generation: Generation
    value: Value | None = None
    error: NodeError | None = None
    #: Its slot has entered what follows, as of this time, and has begun the work there.
    passed_at: float | None = None


class Begun(Struct, frozen=True):
    """A slot has entered the root, as of this time, and has begun the first work."""

    at: float


class TimerFired(Struct, frozen=True):
    key: Key
    generation: Generation


class Woken(Struct, frozen=True):
    """The run was started, cancelled, or sent a signal with this name and serial number."""

    signal: str | None = None
    serial: int = 0
    #: The signal is only for a node that is waiting.
    is_fleeting: bool = False


class Resumed(Struct, frozen=True):
    """The run was resumed. If an operator gave a result for the failed step, this has both."""

    supplied: tuple[Key, Value] | None = None
    #: A move carries the run into its new generation itself, as did a resume that schema version 1 or 2 stored.
    carries: bool = True


class Entry(Struct, frozen=True):
    """A node to enter. As an event, it was put off by a pause, or by an advance that had done enough."""

    node: int
    item: Item
    generation: Generation
    is_resumed: bool


Event = Outcome | Begun | TimerFired | Woken | Resumed | Entry


class Upgrade(Struct, frozen=True):
    """A run's move to another graph has been asked for."""

    plan: Plan
    #: The run's edition after the move.
    edition: UUID
    #: The work that has an attempt under way.
    busy: frozenset[Key] = frozenset()
    #: For a fork: its original's count of resumes, and the step from which it goes on.
    forked_at: int | None = None
    cut: str | None = None
    has_undone: bool = False
    original: str | None = None


class ChildRun(Struct, frozen=True):
    graph: str | None
    workflow: str | None
    input: Value
    key: str
    settings: dict[str, Any] | None = None
    #: A loop is trying its iteration again, so the key may be that of a child which has failed.
    is_retry: bool = False


class Need(Struct, frozen=True, omit_defaults=True):
    """A limit with its key filled in."""

    name: str
    key: str | None = None
    concurrency: int | None = None
    rate_count: int | None = None
    rate_period: float | None = None


class Limits(Struct, frozen=True, omit_defaults=True):
    """What the gate is to take for some work or a structure. Work inside a limited structure has one with no needs."""

    needs: tuple[Need, ...] = ()
    #: Nothing of the run is done before it.
    is_first: bool = False
    #: For a structure: its last node, and whether it is held until the run ends.
    last: int | None = None
    lasts: bool = False
    #: For each need, unless they are all one.
    costs: tuple[int, ...] | None = None


#: Where the store keeps the permits that are held until the run ends.
RUNS_PERMITS = 0


class Command(Struct, frozen=True):
    """Something for an execution to wait on: a call, a child run, limits, or else a timer, a signal or both."""

    execution: Execution
    call: AnyCall | None = None
    child: ChildRun | None = None
    signal: str | None = None
    due_at: float | None = None
    deadline: float | None = None
    is_undo: bool = False
    #: The outermost race that it is in, which it shares with all its rivals.
    race: Key | None = None
    limits: Limits | None = None
    #: It has not been entered, and waits for the run's pause to end, or for its time.
    is_put_off: bool = False
    #: It was waiting for this before an upgrade, under this key.
    carried_from: Key | None = None


class Subtree(Struct, frozen=True):
    first: int
    last: int
    item: Item


class Pruned(Subtree, frozen=True):
    """Attempts from `since` to `before` are deleted, and those from there to `recent` lose their large results."""

    since: Generation
    before: Generation
    recent: Generation


class Returned(Struct, frozen=True):
    """A graph that a task has returned."""

    task: Execution
    plan: Plan


class Emitted(Struct, frozen=True):
    """An event for one of the run's streams."""

    stream: str
    value: Value
    node: int
    item: Item
    #: It tells an ask why no answer will come.
    is_failure: bool = False


class Changes(Struct):
    """To be saved in one transaction, removals first."""

    #: For a move, which replaces all that the run has stored: the new number of each node that is kept.
    moved: dict[int, int] | None = None
    returned: list[Returned] = []
    abandoned: list[Subtree] = []  # void what is due there
    cleared: list[Subtree] = []  # delete its executions and bindings
    pruned: list[Pruned] = []  # delete its old attempts
    executions: dict[Key, Execution] = {}
    bindings: dict[NameKey, Binding] = {}
    commands: list[Command] = []
    emitted: list[Emitted] = []
    #: The waits that have ended in a loop, whose next iteration overwrites their executions.
    waited: list[Execution] = []
    progress: RunProgress | None = None
    ending: Ending | None = None
    iterations: list[tuple[str, LoopMetrics]] = []  # to log, by loop id
    absorbed: int = 0  # failed iterations
