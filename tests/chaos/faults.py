"""What goes wrong. Each fault returns once the part that it broke is back."""

import contextlib
import re
import signal
import threading
import time

import psutil
import redis

from tests.chaos import holding
from tests.support import network
from tests.support.site import Site

SABOTAGE = {
    "tokens": {
        "_claim_sent": (" AND state <> 'claimed'", ""),
        "_refuse": ("IF p_raises THEN", "RETURN '{}'; IF p_raises THEN"),
    },
    "recovery": {
        "_reap": ("FROM lost", "FROM lost WHERE false"),
        "_suspects": ("backend_pid IS NOT NULL", "false"),
        "_marker_arrived": ("queue = p_queue", "false"),
    },
}
# Raised by kombu's Redis channel as it closes, or as a read is refused. A worker that ends in any other way stays down.
_KOMBU_FAULT = re.compile(r"Unrecoverable error: (AttributeError.*'hostname'|.*ResponseError)")


def sabotage(site, what):
    """Turn a mechanism off, to show that the checks can fail."""
    for function, (old, new) in SABOTAGE[what].items():
        source = site.value("SELECT pg_get_functiondef(%s::regproc)", f"df.{function}")
        assert old in source
        site.rows(source.replace(old, new))


class Faults:
    #: The previous version of the schema outlives these too.
    CRASHES = (
        "kill_child", "kill_worker", "freeze_worker", "flush_redis", "restart_redis", "crash_postgres",
        "terminate_backends", "deliver_twice", "fail_over", "drop_packets", "read_only",
    )  # fmt: skip
    NAMES = (*CRASHES, "lock_table", "leave_calls_open", "refuse_writes")

    def __init__(self, fleet, proxy, broker, lease, record):
        """Everyone reaches PostgreSQL through `proxy`."""
        self.fleet, self.proxy, self.broker, self.lease = fleet, proxy, broker, lease
        self.locks = {part: threading.Lock() for part in (proxy, broker, *fleet.workers)}
        self.workers, self.old_messages = list(fleet.workers), []
        self.record, self.restarts = record, 0
        #: Longer than the engine waits for anything: two leases, and the tries that end a run which cannot be advanced.
        self.hold = max(2 * lease + 2, 25)

    @contextlib.contextmanager
    def _worker(self, rng):
        worker = rng.choice(self.workers)
        with self.locks[worker]:
            yield worker

    def supervise(self):
        """Restart a worker that Celery has ended, as it can when Redis dies under unacknowledged messages."""
        for worker in list(self.workers):
            if self.locks[worker].acquire(blocking=False):
                try:
                    if not worker.is_running and _KOMBU_FAULT.search(worker.output()):
                        with self.locks[self.broker]:
                            self.fleet.restart(worker)
                        self.restarts += 1
                finally:
                    self.locks[worker].release()

    def kill_child(self, rng):
        with self._worker(rng) as worker, contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice(psutil.Process(worker.pid).children()).kill()

    def kill_worker(self, rng):
        with self._worker(rng) as worker, self.locks[self.broker]:
            self.fleet.restart(worker)

    def freeze_worker(self, rng):
        with self._worker(rng) as worker:
            worker.send(signal.SIGSTOP)
            time.sleep(self.lease * 1.3 + 1)
            worker.send(signal.SIGCONT)

    def flush_redis(self, _):
        with self.locks[self.broker]:
            self.fleet.flush_broker()

    def restart_redis(self, rng):
        with self.locks[self.broker]:
            self.broker.process.kill()
            time.sleep(rng.uniform(0, 2))
            self.broker.process.start()

    def refuse_writes(self, rng):
        """First only new messages are refused, which workers live through."""
        refusals = {
            "ACL SETUSER default {}": ("-lpush", "+@all"),
            "CONFIG SET min-replicas-to-write {}": (1, 0),
        }
        with self.locks[self.broker], redis.Redis.from_url(self.broker.url) as client:
            for command, (refusing, taking) in refusals.items():
                client.execute_command(*command.format(refusing).split())
                time.sleep(rng.uniform(1, 3))
                client.execute_command(*command.format(taking).split())

    def lock_table(self, rng):
        holding.lock_table(self.fleet, rng, self.hold)

    def leave_calls_open(self, rng):
        holding.leave_calls_open(self.fleet, rng, self.hold, self.record)

    def crash_postgres(self, rng):
        with self.locks[self.proxy]:
            self.proxy.server.process.stop(signal.SIGQUIT)
            time.sleep(rng.uniform(0, 2))
            self.proxy.server.process.start()

    def fail_over(self, rng):
        """The address leads to the standby for a while before that is promoted."""
        with self.locks[self.proxy]:
            primary = self.proxy.server
            self.proxy.server = self.fleet.held.enter_context(network.standby_of(primary))
            primary.process.stop()  # It sends the standby all that has committed.
            time.sleep(rng.uniform(1, 4))
            network.promote(self.proxy.server)

    def drop_packets(self, rng):
        with self.locks[self.proxy], self.proxy.unreachable():
            time.sleep(rng.uniform(0, 3))

    def read_only(self, rng):
        with self.locks[self.proxy]:
            site = Site(self.proxy.server.url)
            for setting, seconds in (("on", rng.uniform(1, 4)), ("off", 0)):
                site.rows(f"ALTER SYSTEM SET default_transaction_read_only = {setting}")
                site.rows("SELECT pg_reload_conf()")
                time.sleep(seconds)

    def terminate_backends(self, _):
        with self.locks[self.proxy]:
            Site(self.proxy.server.url).rows(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgdurable'"
            )

    def deliver_twice(self, rng):
        """Deliver some old messages again. Then take new ones as a worker would, and put each back twice."""
        queue = f"{self.fleet.prefix}celery"
        with self.locks[self.broker], redis.Redis.from_url(self.broker.url) as client:
            for old in rng.sample(self.old_messages, min(len(self.old_messages), 20)):
                client.lpush(queue, old)
            copied, give_up_at = set(), time.monotonic() + 5
            # Reading the queue would find nothing, since the workers take each message as it arrives.
            # Few nodes cross the broker, so it waits longer for the storm's first.
            while len(copied) < 30 and time.monotonic() < give_up_at + 30 * (
                not (copied or self.old_messages)
            ):
                if taken := client.brpop(queue, 0.2):
                    client.rpush(queue, *[taken[1]] * (1 if taken[1] in copied else 2))
                    copied.add(taken[1])
                    time.sleep(0.01)
            self.old_messages += copied
