"""What the database says to a worker's main process about the fleet, its queues and its schedules."""

from __future__ import annotations

from msgspec import Struct

from pgdurable_celery.graph.schedule import Schedule


class Profile(Struct, frozen=True):
    """What only a worker's main process knows, and can change while it runs."""

    queues: tuple[str, ...] = ()
    rate_limited: frozenset[str] = frozenset()
    #: Soft and hard, or 0 for none.
    time_limits: tuple[float, float] = (0, 0)
    #: A node with a time limit may run in a slot's loop: the limit is enforced there, or the pool ignores it anyway.
    times_slots: bool = False
    sends_events: bool = False
    slots: int = 0
    #: Its broker's address and the engine's queue there, which the workers of one fleet share.
    broker: str = ""
    engine_queue: str = ""
    #: It would answer a control command within a second.
    answers: bool = False
    #: A warm shutdown has begun.
    is_closing: bool = False


class Beat(Struct):
    version: int
    #: The processes that hold claims, and are not known to be alive.
    pids: list[int]
    #: It is the one worker that watches for news, and notifies the others.
    announces: bool = False


class Look(Struct):
    """What a relay finds. See `df._look`."""

    ready: int
    has_sent: bool
    next_in: float | None
    priority: int | None = None
    seen: str | None = None


class Marker(Struct):
    """Its fields are the arguments of its message."""

    queue: str
    sent_at: float
    priority: int


class SchedulePosition(Struct):
    now: float
    last_tick: float
    is_running: bool
    is_paused: bool = False


class StoredSchedule(SchedulePosition, kw_only=True):
    key: str
    role: int
    schedule: Schedule


class Started(Struct):
    id: str | None
    #: Why no run was started.
    problem: str | None = None
    #: That is only a lock.
    is_held_up: bool | None = None
