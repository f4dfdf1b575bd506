"""What people do to a run while faults strike.

A story starts a run of a random graph and says how that may end. It yields whenever it waits, and many go on at once.
"""

import contextlib
import time
import uuid

import psycopg

from pgdurable_celery import (
    DatabaseUnavailable,
    Debounce,
    Limit,
    Refused,
    RunFailed,
    WaitTimeout,
    child,
    map_,
    race,
    ref,
    sleep,
    sql,
    task,
    wait_for_signal,
)
from pgdurable_celery.graph.builders import value
from tests.chaos import workload

GO = wait_for_signal("go")
FAILED = ("failed", None)
#: How a fault ends one of the suite's own transactions. The last comes when locks keep it waiting on another call.
CUT_SHORT = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)


def persistently(call, *args, **kwargs):
    while True:
        try:
            return call(*args, **kwargs)
        except (DatabaseUnavailable, *CUT_SHORT):
            time.sleep(0.1)


def end_of(run):
    try:
        return "completed", run.result(0)
    except RunFailed:
        return FAILED


class Story:
    def __init__(self, cast, number, graph, ends):
        """`cast` has the client, a connection, the ids of the live runs and the `Record`."""
        self.cast, self.durable, self.record = cast, cast.durable, cast.record
        self.number, self.graph, self.ends = number, graph, ends
        #: It fails a check if it is run twice.
        self.first = workload.effect(f"'first {number}'")

    def start(self, graph, workflow="any", fair_by=None, **options):
        flow = self.durable.workflow(workflow, graph, fair_by=fair_by)
        run = persistently(flow.start, self.number % 7, key=self.number, attempts=1, **options)
        self.record.expected[run] = self.ends
        return run

    def once(self, deed, action):
        """Do it in a transaction that notes it, since the answer to a commit may be lost."""

        def attempt():
            connection = self.cast.connection()
            with connection.transaction():
                noted = "INSERT INTO deeds VALUES (%s, %s) ON CONFLICT DO NOTHING"
                if connection.execute(noted, [self.number, deed]).rowcount:
                    action(connection)

        persistently(attempt)

    def until_ended(self, run):
        yield
        while run.id in self.cast.live:
            yield

    def plain(self):
        self.start(self.graph)
        yield

    def batch(self):
        keys = [f"{self.number}.{each}" for each in range(10)]
        for run in persistently(self.durable.start_many, self.graph, range(10), keys=keys, attempts=1):
            self.record.expected[run] = self.ends
        yield

    def signalled(self):
        run = self.start(GO >> self.graph)
        persistently(run.signal, "go")
        yield

    def rolled_back(self):
        def attempt():
            with (connection := self.cast.connection()).transaction(force_rollback=True):
                self.durable.start(self.graph, label="rolled back", connection=connection)

        persistently(attempt)
        yield from self.plain()

    def cancelled(self):
        loan = sql(f"INSERT INTO loans VALUES ({self.number})")
        loan = loan.compensate(sql(f"DELETE FROM loans WHERE story = {self.number}").retry(5))
        self.ends = [FAILED]
        run = self.start(loan >> self.graph >> GO)
        yield
        persistently(run.cancel)

    def resumed(self):
        gate = f"SELECT 1 / count(*) FROM deeds WHERE story = {self.number}"
        run = self.start(self.first >> gate >> self.graph)
        yield from self.until_ended(run)
        self.once("resume", lambda connection: run.resume(connection=connection))

    def ranked(self):
        self.start(self.graph, priority=self.number % 3 - 1, fair_by=ref("input"))
        yield

    def limited(self):
        graph = workload.limited(1) >> self.graph  # That work always succeeds.
        self.record.limited.add(self.start(graph.limit(workload.RUN_LIMIT)).id)
        yield

    def addressed(self):
        gates = map_([1, 2], wait_for_signal("go", match=ref("item")))
        self.start(gates >> self.graph, tags={"story": self.number})
        for match in (2, 2, 1):
            persistently(self.durable.signal, "go", match=match, key="click", tags={"story": self.number})
            yield

    def debounced(self):
        flow = self.durable.workflow(str(self.number), self.graph, debounce=Debounce(0.2))
        for _ in range(2):
            self.record.expected[persistently(flow.start, attempts=1)] = self.ends
            yield

    def paused(self):
        run = self.start(GO >> self.graph)
        persistently(run.pause)
        persistently(run.signal, "go")
        yield
        yield
        self.record.paused_until[run.id] = time.time()
        self.once("resume", lambda connection: run.resume(connection=connection))

    def paused_under_way(self):
        run = self.start(self.graph)
        yield
        persistently(run.pause)
        yield
        persistently(self.durable.resume, search=run.id, paused=True)

    def paused_in_line(self):
        one, tags = Limit("idle", concurrency=1, per=ref("input")), {"idle": self.number}
        keys = [f"{self.number}.{each}" for each in range(5)]

        def start(graph, keys):
            inputs = [self.number] * len(keys)
            runs = persistently(self.durable.start_many, graph.limit(one), inputs, keys=keys, tags=tags)
            self.record.expected |= {run: [("completed", 1)] for run in runs}
            for run in runs:
                while not {"signal", "limit"} & self._waits(run):
                    yield
            return runs

        (holder,) = yield from start(GO >> value(1), keys[:1])
        *paused, last = yield from start(task("echo", 1), keys[1:])
        for run in paused:
            persistently(run.pause)
        persistently(holder.signal, "go")
        yield from self.until_ended(last)
        persistently(self.durable.resume, tags=tags, paused=True)

    def paused_as_it_ends(self):
        """Its child has lost a race, and is still being undone."""
        loser = child(workload.KEY.compensate(sleep(3)) >> GO)
        self.ends = [("completed", [{"n": 1}])]
        run = self.start(race(loser, GO) >> "SELECT 1 AS n FROM pg_sleep(1)")
        while "signal" not in self._waits(*persistently(self.durable.list, parent=run)):
            yield
        persistently(run.signal, "go")
        while "signal" in self._waits(run):
            yield
        persistently(run.pause)
        while persistently(run.status) == "running" and "resume" not in self._waits(run):
            yield
        persistently(self.durable.resume, search=run.id, paused=True)

    def _waits(self, *runs):
        return {each.waits_for for run in runs for each in persistently(run.waits)}

    def upgraded(self):
        kept = self.first >> self.graph.named("_result") >> GO
        run = self.start(kept >> value("old"))
        yield

        def upgrade(connection):
            with contextlib.suppress(Refused):  # Right only if the run fails, which its result shows.
                run.upgrade(kept >> value(ref("_result")), connection=connection)

        self.once("upgrade", upgrade)
        persistently(run.signal, "go")

    def forked(self):
        run = self.start(self.first >> workload.KEY.named("_again") >> self.graph)
        yield from self.until_ended(run)
        self.record.expected[persistently(run.fork, "_again", key=f"fork {self.number}")] = self.ends

    def adopted(self):
        double, task_id = self.cast.adopting.signature("chaos.double"), str(uuid.uuid4())
        calls = double.clone([self.number]) | double.clone() | double.clone().set(task_id=task_id)
        self.once("call", lambda _: calls.apply_async())
        run = persistently(self.durable.get, task_id=task_id)
        self.record.expected[run] = [("completed", 8 * self.number)]
        yield

    def talked_to(self):
        """The workflow is a function, whose task emits each word that it is asked to say."""
        run = persistently(self.durable.start, "talker", {"story": self.number}, key=self.number)
        self.record.expected[run], words = [("completed", 24)], ["a", "b", "c", "d"]
        self.record.streams[run] = [*words, "over"] * 2
        for turn in range(2):
            while (answer := self._answer(run, words, str(turn))) is None:
                yield
            self.record.answers.append((answer, len(words)))

    def _answer(self, run, words, key):
        with contextlib.suppress(WaitTimeout):
            return persistently(run.ask, "say", words, key=key, timeout=0)

    def costly(self):
        costs = [self.number % 5 + 1, 1, 3]
        self.ends = [("completed", costs)]
        self.start(map_(costs, task("echo", ref("item")).limit(workload.TOKENS, cost=ref("item"))))
        yield

    def hooked(self):
        self.record.hooked.add(self.start(self.graph, "hooked").id)
        yield

    def erased(self):
        run = self.start(self.graph, tags={"story": self.number})
        yield from self.until_ended(run)
        if persistently(end_of, run) in self.ends:
            del self.record.expected[run]
            self.record.erased.add(run.id)
            persistently(self.durable.delete, tags={"story": self.number})

    def erased_under_a_signal(self):
        run = self.start(GO, tags={"story": self.number})
        del self.record.expected[run]
        self.record.erased.add(run.id)

        def signal_and_erase(connection):
            self.durable.signal("go", key="click", tags={"story": self.number}, connection=connection)
            self.durable.delete(tags={"story": self.number}, cancel=True)

        self.once("signal", signal_and_erase)
        yield


#: With their weights. These use only the calls that work before the migration.
BASIC = {Story.plain: 8, Story.signalled: 2, Story.rolled_back: 1, Story.cancelled: 1, Story.resumed: 1}
ALL = BASIC | {
    Story.batch: 2,
    Story.ranked: 4,
    Story.limited: 1.5,
    Story.addressed: 1,
    Story.debounced: 0.5,
    Story.paused: 0.5,
    Story.paused_under_way: 0.5,
    Story.paused_in_line: 0.2,
    Story.paused_as_it_ends: 0.2,
    Story.upgraded: 1,
    Story.forked: 1,
    Story.adopted: 2,
    Story.talked_to: 1,
    Story.costly: 0.5,
    Story.hooked: 1,
    Story.erased: 0.5,
    Story.erased_under_a_signal: 0.3,
}
