"""One run of the suite: each fault alone, to time its recovery, and then all of them at random."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg

from pgdurable_celery import DatabaseUnavailable, ref, wait_for_signal
from pgdurable_celery.local import servers
from tests.chaos import checks, workload
from tests.chaos.faults import Faults, sabotage
from tests.support import web
from tests.support.network import Proxy
from tests.support.site import Fleet

IN_FLIGHT = 25
LIVE = "SELECT count(*) FROM df.instances WHERE status IN ('pending', 'running')"
# Work with a message out or an attempt running.
AT_RISK = "SELECT array_agg(id) FROM df._due WHERE state IN ('claimed', 'sent')"
# For the suite's own connections. The workers' have the product's defaults.
_IMPATIENT = "?tcp_user_timeout=1000&keepalives_idle=1&keepalives_interval=1&connect_timeout=2"


def persistently(call, *args, **kwargs):
    while True:
        try:
            return call(*args, **kwargs)
        except (DatabaseUnavailable, psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
            time.sleep(0.1)


class Storm:
    def __init__(self, seed, runs, lease, patience):
        self.seed, self.runs, self.lease, self.patience = seed, runs, lease, patience
        self.expected, self.injected, self.recovery = {}, Counter(), {}
        self.is_calm = threading.Event()

    def run(self, *, one_by_one=True, turn_off=None):
        """Returns the violations of each check."""
        with contextlib.ExitStack() as held:
            proxy = held.enter_context(Proxy(held.enter_context(servers.postgres(fsync="off"))))
            broker = held.enter_context(servers.redis_server())
            self.fleet = fleet = Fleet(
                proxy.url + _IMPATIENT,
                broker.url,
                held,
                database_url=proxy.url,
                lease=self.lease,
                max_deaths=20,
            )
            fleet.durable.migrate()
            fleet.rows(workload.SCHEMA)
            if turn_off:
                sabotage(fleet, turn_off)
            journal = fleet.folder / "journal"
            for run_ahead in (0.25, 0):
                fleet.worker(
                    f"--include={workload.__name__}",
                    concurrency=3,
                    run_ahead=run_ahead,
                    chaos_journal=journal,
                )
            faults, rng = Faults(fleet, proxy, broker, self.lease), random.Random(self.seed)
            self.faults, is_over = faults, threading.Event()
            held.enter_context(ThreadPoolExecutor(1)).submit(self._supervise, is_over)
            held.callback(is_over.set)
            with ThreadPoolExecutor(4) as threads:
                starting = threads.submit(self._start_runs, held.enter_context(web.serving()).url)
                try:
                    for name in Faults.NAMES if one_by_one else ():
                        self._time(faults, name, rng)
                    self._at_random(faults, threads, rng)
                finally:
                    self.is_calm.set()
                starting.result()
            self._wait_until(lambda: not fleet.value(LIVE))
            self._wait_until(lambda: not any(each.in_use for each in fleet.durable.limits()))
            self.log = fleet.log()
            return checks.violations(fleet, self.expected, journal)

    def _supervise(self, is_over):
        while not is_over.wait(0.2):
            self.faults.supervise()

    def _start_runs(self, web_url):
        fleet, rng, last_start = self.fleet, random.Random(self.seed), time.monotonic()
        for number in itertools.count():
            # Stuck runs must not hold up the suite, nor may a long fault bring a flood.
            while persistently(fleet.value, LIVE) >= IN_FLIGHT and time.monotonic() < last_start + 0.25:
                time.sleep(0.05)
            if self.is_calm.is_set():
                return
            graph, ends = workload.random_workflow(rng, web_url)
            is_signalled = number % 5 == 0
            graph = wait_for_signal("go") >> graph if is_signalled else graph
            is_limited = number % 4 == 0
            graph = graph.limit(workload.RUN_LIMIT) if is_limited else graph
            options = {"label": "limited" if is_limited else None, "priority": number % 3}
            flow = fleet.durable.workflow(str(number), graph, fair_by=ref("input") if number % 2 else None)
            run = persistently(flow.start, number % 7, key=number, attempts=1, **options)
            self.expected[run], last_start = ends, time.monotonic()
            if is_signalled:
                persistently(run.signal, "go")
                persistently(self._start_and_roll_back, graph)

    def _start_and_roll_back(self, graph):
        with self.fleet.connect() as connection:
            self.fleet.durable.start(graph, label="rolled back", connection=connection)
            connection.rollback()

    def _time(self, faults, name, rng):
        """Recovery is over when all that was in flight as the fault struck, or just after, is done."""
        self._wait_until(
            lambda: self.fleet.value("SELECT count(token) > 4 FROM df._due")
        )  # Both workers are busy.
        began, before = time.monotonic(), persistently(self.fleet.value, AT_RISK) or []
        getattr(faults, name)(rng)
        at_risk = before + (persistently(self.fleet.value, AT_RISK) or [])
        self._wait_until(lambda: not self.fleet.rows("SELECT FROM df._due WHERE id = ANY (%s)", at_risk))
        self.injected[name] += 1
        self.recovery[name] = time.monotonic() - began

    def _at_random(self, faults, threads, rng):
        names, least, going = [], len(self.expected) + self.runs, []
        while names or len(self.expected) < least:
            if len(going) >= 3:  # Faults of one part wait for each other, and must not pile up.
                going.pop(0).result()
            names = names or rng.sample(Faults.NAMES, len(Faults.NAMES))
            self.injected[name := names.pop()] += 1
            going.append(threads.submit(getattr(faults, name), random.Random(rng.random())))
            time.sleep(rng.uniform(0.05, 0.4) * self.lease)
        for fault in going:
            fault.result()

    def _wait_until(self, condition):
        give_up_at = time.monotonic() + self.patience
        while not persistently(condition) and time.monotonic() < give_up_at:
            time.sleep(0.1)
