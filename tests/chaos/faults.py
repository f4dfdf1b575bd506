"""What goes wrong. Each fault returns once the part that it broke is back."""

import contextlib
import signal
import threading
import time

import psutil
import redis

SABOTAGE = {
    "tokens": {
        "_claim": (" AND token IS NULL", ""),
        "_record": ("PERFORM df._refuse_outcome()", "RETURN true"),
    },
    "recovery": {"_reap": ("token IS NOT NULL", "false"), "_marker_arrived": ("queue = p_queue", "false")},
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
    NAMES = (
        "kill_child", "kill_worker", "freeze_worker", "flush_redis", "restart_redis", "crash_postgres",
        "terminate_backends", "deliver_twice",
    )  # fmt: skip

    def __init__(self, fleet, postgres, broker, lease):
        self.fleet, self.postgres, self.broker, self.lease = fleet, postgres, broker, lease
        self.locks = {part: threading.Lock() for part in (postgres, broker, *fleet.workers)}
        self.old_messages = []
        self.restarts = 0

    @contextlib.contextmanager
    def _worker(self, rng):
        worker = rng.choice(self.fleet.workers)
        with self.locks[worker]:
            yield worker

    def supervise(self):
        """Restart a worker that Celery has ended, as it can when Redis dies under unacknowledged messages."""
        for worker in self.fleet.workers:
            if self.locks[worker].acquire(blocking=False):
                try:
                    if not worker.is_running and _KOMBU_FAULT in worker.output():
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

    def crash_postgres(self, rng):
        with self.locks[self.postgres]:
            self.postgres.process.stop(signal.SIGQUIT)
            time.sleep(rng.uniform(0, 2))
            self.postgres.process.start()

    def terminate_backends(self, _):
        with self.locks[self.postgres]:
            self.fleet.rows(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgdurable'"
            )

    def deliver_twice(self, rng):
        """Copies of what is queued now, each right beside its original, and of what once was."""
        queue = f"{self.fleet.prefix}celery"
        with self.locks[self.broker], redis.Redis.from_url(self.broker.url) as client:
            for old in rng.sample(self.old_messages, min(len(self.old_messages), 20)):
                client.lpush(queue, old)
            copied = set()
            for _ in range(100):
                for message in set(client.lrange(queue, 0, 50)) - copied:
                    client.linsert(queue, "before", message, message)
                    copied.add(message)
                time.sleep(0.01)
            self.old_messages += copied
