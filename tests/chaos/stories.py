"""What people do to a run while faults strike.

A story starts a run of a random graph and says how that may end. It yields whenever it waits, and many go on at once.
"""

import contextlib
import time

import psycopg

from pgdurable_celery import (
    DatabaseUnavailable,
    Debounce,
    Refused,
    RunFailed,
    map_,
    ref,
    sql,
    wait_for_signal,
)
from pgdurable_celery.graph.builders import constant
from tests.chaos import workload

GO = wait_for_signal("go")
FAILED = ("failed", None)


def persistently(call, *args, **kwargs):
    while True:
        try:
            return call(*args, **kwargs)
        except (DatabaseUnavailable, psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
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

    def upgraded(self):
        kept = self.first >> self.graph.named("_result") >> GO
        run = self.start(kept >> constant("old"))
        yield

        def upgrade(connection):
            with contextlib.suppress(Refused):  # Right only if the run fails, which its result shows.
                run.upgrade(kept >> constant(ref("_result")), connection=connection)

        self.once("upgrade", upgrade)
        persistently(run.signal, "go")

    def forked(self):
        run = self.start(self.first >> workload.KEY.named("_again") >> self.graph)
        yield from self.until_ended(run)
        self.record.expected[persistently(run.fork, "_again", key=f"fork {self.number}")] = self.ends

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


#: With their weights. These are the ones that the first release could tell.
RELEASED = {Story.plain: 8, Story.signalled: 2, Story.rolled_back: 1, Story.cancelled: 1, Story.resumed: 1}
ALL = RELEASED | {
    Story.batch: 2,
    Story.ranked: 4,
    Story.limited: 1.5,
    Story.addressed: 1,
    Story.debounced: 0.5,
    Story.paused: 0.5,
    Story.paused_under_way: 0.5,
    Story.upgraded: 1,
    Story.forked: 1,
    Story.hooked: 1,
    Story.erased: 0.5,
}
