"""Two slots, a relay and a client in one process. Each move is one transaction, or one thing that goes wrong."""

import contextlib
import traceback
import uuid

import greenlet
from celery import Celery

from pgdurable_celery import Durable, engine
from pgdurable_celery.store.database.connections import Database
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.work import Slot
from pgdurable_celery.worker import tasks
from pgdurable_celery.worker.runtime import Profile, Runtime
from pgdurable_celery.worker.slot import guard
from pgdurable_celery.worker.slot.coordinator import Coordinator, advance
from pgdurable_celery.worker.slot.watchdog import Watchdog
from tests.support import random_graphs

SCHEMA = "CREATE TABLE effects (id serial, key text)"
PROFILE = Profile(queues=("celery",))
#: What a slot does: its next transaction. What can happen to it: it dies, it loses its lease and goes on, or its
#: watchdog finds its node slow.
TROUBLES = ("crash", "lose lease", "fold")
_ROWS = """SELECT state, kind, ready_at > now() + '1 min', worker,
                  (instance_id = %(run)s, node, item, generation, line, last_node, deaths, sends > 0, due_at IS NULL)::text
           FROM df._due ORDER BY kind, node, item, ready_at"""
_FACTS = """SELECT (
    ARRAY(SELECT (node, item, error ->> 'type', passed_at IS NULL) FROM df._attempts WHERE instance_id = id ORDER BY ended_at),
    ARRAY(SELECT (node, item, generation, status) FROM df._executions WHERE instance_id = id ORDER BY 1),
    ARRAY(SELECT key FROM effects ORDER BY effects.id), (SELECT count(*) FROM df._signals WHERE instance_id = %(run)s),
    cancel_reason, ended_at IS NULL
)::text FROM df._runs WHERE id = %(run)s"""


class _Paused(Database):
    """It hands control back before each transaction, so no two overlap."""

    is_dead = False
    _depth = 0

    @contextlib.contextmanager
    def session(self, *login, **options):
        if not (self._depth or self.is_dead) and greenlet.getcurrent().parent:
            greenlet.getcurrent().parent.switch()
        if self.is_dead:
            raise greenlet.GreenletExit
        self._depth += 1
        try:
            with super().session(*login, **options) as session:
                yield session
        finally:
            self._depth -= 1


class _Watchdog(Watchdog):
    def _start(self):
        """Its work is a move of its own."""


class _Slot(Runtime):
    def __init__(self, app, settings):
        self.connections = _Paused(settings.database_url, settings.idle_limit)
        super().__init__(app, settings, lambda: self.connections)
        self.worker_id, self.advance = uuid.uuid4(), lambda run: advance(self, run)
        self.loop = self.coordinator = None
        self.has_lost_lease = False

    watchdog = property(lambda self: _Watchdog(self.connections))

    def profile(self):
        return PROFILE

    def step(self):
        if not self.loop:
            self.coordinator, self.has_lost_lease = Coordinator(self), False
            self.loop = greenlet.greenlet(
                lambda: self.app.tasks["loop"].apply([self.coordinator], throw=True)
            )
            self.loop.switch()  # Up to its first transaction.
        self.loop.switch()

    def crash(self):
        self.connections.is_dead = True
        if self.loop:
            self.loop.throw()
        self.connections.is_dead, self.nodes_since_new = False, 0

    def position(self):
        if not self.loop:
            return ()
        frames = list(traceback.walk_stack(self.loop.gr_frame))
        work = next((frame.f_locals["work"] for frame, _ in frames if frame.f_code.co_name == "_do"), None)
        return (
            [line for _, line in frames],
            work and work.call.node,
            len(self.coordinator._unfolded),
            self.has_lost_lease,
        )


class Stage:
    def __init__(self, site, run_ahead=3600):
        self.app = app = Celery("proof", broker="memory://", set_as_current=False)
        self.client = Durable(database_url=site.url, run_ahead=run_ahead, max_deaths=100)
        self.database = site.connect(autocommit=True)
        self.database.execute(SCHEMA)
        self.slots = [_Slot(app, self.client.settings) for _ in range(2)]
        #: The tasks that have run, by their idempotency keys.
        self.calls = []

        @app.task(name="loop", shared=False)
        def loop(coordinator):
            coordinator.coordinate()

        @app.task(name="work", shared=False)
        def work(*seen):
            attempt = guard.IN_SLOT.get()  # A loop that tries again repeats the key.
            self.calls.append((attempt.step.idempotency_key, attempt.work.generation))
            if (value := random_graphs.work(*seen)) is None:
                raise ValueError("no luck")
            return value

        tasks.register(self.slots[0], lazy=False)
        self.slots[0].advance = lambda run: advance(self.slots[0], run)
        for name in ("work", "pgdurable.sql"):
            guard.install(self.slots[0], app.tasks[name])
        for slot in self.slots:
            self._call(functions.beat(slot.worker_id, "slot", [], PROFILE, 10**6, namespace="default"))

    def close(self):
        for database in (self.database, self.client._database, *(slot.connections for slot in self.slots)):
            database.close()

    def start(self, workflow, act=None, troubles=0):
        """`act` is the one thing that the client does with the run, at any moment."""
        for slot in self.slots:
            slot.crash()
        self.database.execute("DELETE FROM effects; DELETE FROM df._due")
        self.run, self.act, self.troubles = workflow.start(attempts=1), act, troubles
        self.calls, self.reruns_allowed, self.effects_at_cancel = [], 0, None

    def moves(self):
        """All that may happen next. None once the run has ended and nothing is left to do."""
        self._rows = rows = self.database.execute(_ROWS, {"run": self.run.id}).fetchall()
        is_ready, busy = (
            any(row[0] == "ready" for row in rows),
            [n for n, slot in enumerate(self.slots) if slot.loop],
        )
        idle = [n for n in range(2) if n not in busy][:1]  # Two idle slots are alike.
        moves = [("step", n) for n in busy + idle * is_ready]
        waiting = [
            row for row in rows if row[0] not in {"ready", "claimed"} and row[1] not in {"signal", "child"}
        ]
        is_quiet = not moves
        if any(not row[2] for row in waiting) and (is_quiet or self.troubles):
            moves.append(("relay", is_quiet))
        elif waiting and is_quiet and not self.act:
            moves.append(("time passes", True))
        if self.act:
            moves.append(("act", True))
        return moves + [
            (trouble, n) for trouble in TROUBLES for n in busy if self.troubles and self._can(trouble, n)
        ]

    def _can(self, trouble, number):
        slot = self.slots[number]
        holds = any(row[3] == slot.worker_id for row in self._rows)
        return {"crash": True, "lose lease": holds, "fold": bool(slot.coordinator._unfolded)}[trouble]

    def fingerprint(self):
        """States that agree in this are explored once. It must follow `moves`."""
        held = {
            slot.worker_id: [row[4] for row in self._rows if row[3] == slot.worker_id] for slot in self.slots
        }
        slots = sorted(repr((slot.position(), held[slot.worker_id])) for slot in self.slots)
        facts = self.database.execute(_FACTS, {"run": self.run.id}).fetchone()
        return hash(
            repr(([(*row[:2], row[4]) for row in self._rows], facts, slots, self.troubles, bool(self.act)))
        )

    def make(self, move):
        kind, detail = move
        self.troubles -= kind in TROUBLES or move == ("relay", False)
        if kind == "act":
            act, self.act = self.act, None
            act(self)
        elif kind in {"relay", "time passes"}:
            self._relay(far=kind == "time passes")
        else:
            self._to_slot(kind, self.slots[detail])

    def _to_slot(self, kind, slot):
        if kind == "step":
            slot.step()
        elif kind == "fold":
            slot.coordinator._fold(float("inf"))
        else:
            slot.crash() if kind == "crash" else setattr(slot, "has_lost_lease", True)
            pids = [pid for (pid,) in self.database.execute("SELECT DISTINCT pid FROM df._due WHERE pid > 0")]
            self.reruns_allowed += self._call(
                functions.reap(slot.worker_id, pids, expired=False, lease=1, max_deaths=100)
            )

    def _relay(self, *, far):
        """What is due within a minute comes due. With `far`, the next timer does."""
        which = (
            "ready_at = (SELECT min(ready_at) FROM df._due WHERE due_at IS NOT NULL)"
            if far
            else "ready_at < now() + '1 min'"
        )
        self.database.execute(
            f"UPDATE df._due SET due_at = now(), ready_at = least(ready_at, now()) WHERE due_at IS NOT NULL AND {which}"
        )
        self._call(functions.look(Slot(uuid.uuid4(), 0, "default", engine.LEVEL), most=1, seen=None))

    def _call(self, call):
        return self.client._database.call(call)

    def effects(self):
        return [key for (key,) in self.database.execute("SELECT key FROM effects ORDER BY id")]
