"""One storm: a fleet on the previous schema version is migrated under faults, and then meets each fault alone or at random."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from pgdurable_celery.local import servers
from pgdurable_celery.store import migrations
from tests.chaos import checks, workload
from tests.chaos.cast import Cast
from tests.chaos.faults import Faults, sabotage
from tests.chaos.stories import persistently
from tests.support import states, web
from tests.support.network import Proxy
from tests.support.site import Fleet, rows_about

# Work with a message out or an attempt running.
AT_RISK = "SELECT array_agg(id) FROM df._due WHERE state IN ('claimed', 'sent', 'sending', 'handed over')"


class Storm:
    def __init__(self, seed, runs, lease, gap, patience):
        """Faults strike `gap` seconds apart on average, until so many runs have started."""
        self.seed, self.runs, self.lease, self.gap, self.patience = seed, runs, lease, gap, patience
        self.injected, self.recovery = Counter(), {}
        self.rng, self.is_calm = random.Random(seed), threading.Event()
        self._names, self._going = [], []

    def run(self, *, one_by_one=False, turn_off=None):
        """Returns the violations of each check."""
        # The threads end first, while the servers that they wait for are still there.
        with (
            contextlib.ExitStack() as held,
            ThreadPoolExecutor(5) as self.threads,
            contextlib.ExitStack() as last,
        ):
            self._set_up(held)
            is_over = threading.Event()
            last.callback(is_over.set)
            self.threads.submit(self._supervise, is_over)
            self.playing = self.threads.submit(self._play)
            try:
                self._upgrade()
                if turn_off:
                    persistently(sabotage, self.fleet, turn_off)
                for name in Faults.NAMES if one_by_one else ():
                    self._time(name)
                self._at_random()
            finally:
                self.is_calm.set()
            self.playing.result()
            self._wait_until(lambda: not any(each.in_use for each in self.fleet.durable.limits()))
            self._wait_until(lambda: not rows_about(self.fleet, list(self.record.erased)))
            self.log, self.duplicates = self.fleet.log(), len(self.faults.old_messages)
            # Even now a connection can time out, if it reuses the port of one whose packets are dropped.
            return persistently(self._check)

    def _check(self):
        live = self.fleet.durable.list(status=["pending", "running"], limit=3)
        self.waiting = [run.explain() for run in live]
        return checks.violations(self.fleet, self.record, self.journal)

    def _set_up(self, held):
        proxy = held.enter_context(Proxy(held.enter_context(servers.postgres(fsync="off"))))
        broker = held.enter_context(servers.redis_server())
        settings = {"database_url": proxy.url, "lease": self.lease, "max_deaths": 20}
        self.fleet = fleet = Fleet(proxy.url + workload.IMPATIENT, broker.url, held, **settings)
        self.journal = fleet.settings["chaos_journal"] = fleet.folder / "journal"
        fleet.durable.migrate(migrations.PREVIOUS)
        fleet.rows(workload.SCHEMA)
        fleet.worker(app="tests.chaos.app", concurrency=6)
        fleet.worker(app="tests.chaos.app", concurrency=2, run_ahead=0)
        self.cast = Cast(fleet, self.seed, held.enter_context(web.serving()).url)
        self.record = self.cast.record
        self.faults = Faults(fleet, proxy, broker, self.lease, self.record)

    def _supervise(self, is_over):
        while not is_over.wait(0.2):
            self.faults.supervise()

    def _play(self):
        while not self.is_calm.is_set():
            self.cast.play()
        if self.cast.is_migrated:
            persistently(self.fleet.durable.unschedule, "tick")
        self._wait_until(lambda: not self.cast.play(with_new=False) and not self.cast.play(with_new=False))

    def _upgrade(self):
        """Migrate with runs in flight and faults under way."""
        self._names = self.rng.sample(Faults.CRASHES, 2)
        self._strike()
        self._wait_until(lambda: self.record.runs >= self.runs // 50 or self.playing.done())
        self._strike()
        persistently(self.fleet.durable.migrate)
        persistently(self.fleet.rows, states.TRIGGER)
        self._let_faults_end()
        self._wait_until(lambda: self.fleet.value("SELECT count(*) > 0 FROM df._workflows"))
        persistently(self.fleet.durable.schedule, "tick", "* * * * * *", key="tick")
        self.cast.is_migrated = True

    def _time(self, name):
        """Recovery is over when all that was in flight as the fault struck, or just after, is done."""
        self._wait_for(self._at_risk())  # Or what is left of the fault before would count too.
        self._wait_until(lambda: self.fleet.value("SELECT count(token) > 4 FROM df._due"))
        began, before = time.monotonic(), self._at_risk()
        getattr(self.faults, name)(self.rng)
        self._wait_for(before + self._at_risk())
        self.injected[name] += 1
        self.recovery[name] = time.monotonic() - began

    def _at_risk(self):
        return persistently(self.fleet.value, AT_RISK) or []

    def _wait_for(self, work):
        self._wait_until(lambda: not self.fleet.rows("SELECT FROM df._due WHERE id = ANY (%s)", work))

    def _strike(self):
        self._let_faults_end(but=2)  # Faults of one part wait for each other, and must not pile up.
        self._names = self._names or self.rng.sample(Faults.NAMES, len(Faults.NAMES))
        self.injected[name := self._names.pop()] += 1
        print(f"{time.strftime('%X')}  {self.record.runs:6,} runs  {name}", flush=True)
        self._going.append(self.threads.submit(getattr(self.faults, name), random.Random(self.rng.random())))
        time.sleep(self.rng.uniform(0, 2 * self.gap))

    def _let_faults_end(self, but=0):
        while len(self._going) > but:
            self._going.pop(0).result()

    def _at_random(self):
        self._names = []
        self._strike()
        while (self._names or self.cast.untold or self.record.runs < self.runs) and not self.playing.done():
            self._strike()
        self._let_faults_end()
        if not self.faults.old_messages:  # Other faults may have stopped all messages while it listened.
            self.injected["deliver_twice"] += 1
            self.faults.deliver_twice(self.rng)

    def _wait_until(self, condition):
        give_up_at = time.monotonic() + self.patience
        while not persistently(condition) and time.monotonic() < give_up_at:
            time.sleep(0.1)
