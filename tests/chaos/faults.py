"""What goes wrong. Each fault returns once the part that it broke is back."""

import contextlib
import signal
import threading
import time

import psutil
import redis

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
# Raised by kombu's Redis channel as it closes. A worker that ends in any other way stays down.
_KOMBU_FAULT = "Unrecoverable error: AttributeError(\"'NoneType' object has no attribute 'hostname'\")"


def sabotage(site, what):
    """Turn a mechanism off, to show that the checks can fail."""
    for function, (old, new) in SABOTAGE[what].items():
        source = site.value("SELECT pg_get_functiondef(%s::regproc)", f"df.{function}")
        assert old in source
        site.rows(source.replace(old, new))


class Faults:
    #: Those that the first release's worker survives.
    RELEASED = (
        "kill_child", "kill_worker", "freeze_worker", "flush_redis", "restart_redis", "crash_postgres",
        "terminate_backends", "deliver_twice",
    )  # fmt: skip
    NAMES = (*RELEASED, "fail_over", "drop_packets", "read_only")

    def __init__(self, fleet, proxy, broker, lease):
        """Everyone reaches PostgreSQL through `proxy`."""
        self.fleet, self.proxy, self.broker, self.lease = fleet, proxy, broker, lease
        self.locks = {part: threading.Lock() for part in (proxy, broker, *fleet.workers)}
        self.workers, self.old_messages = list(fleet.workers), []
        self.restarts = 0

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
                    if not worker.is_running and _KOMBU_FAULT in worker.output():
                        with self.locks[self.broker]:
                            self.fleet.restart(worker)
                        self.restarts += 1
                finally:
                    self.locks[worker].release()

    def retire(self, worker):
        with self.locks[worker]:
            self.workers.remove(worker)
            worker.kill()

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
            while len(copied) < 30 and time.monotonic() < give_up_at:
                if taken := client.brpop(queue, 0.2):
                    client.rpush(queue, *[taken[1]] * (1 if taken[1] in copied else 2))
                    copied.add(taken[1])
                    time.sleep(0.01)
            self.old_messages += copied
