"""The CPU time of all that the benchmark has started, by the part that each process plays."""

import contextlib
import time
from collections import Counter

import psutil

PARTS = ("Client", "Worker", "Pool children", "PostgreSQL", "Redis")


def _part(process):
    name = process.name()
    if name == "postgres":
        return "PostgreSQL"
    if name == "pgbouncer":
        return "PgBouncer"
    if name in {"redis-server", "valkey-server"}:
        return "Redis"
    return "Worker" if process.parent() == psutil.Process() else "Pool children"


def _seconds():
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[_part(process), process.pid] = sum(process.cpu_times()[:2])
    return seconds | {("Client", 0): time.process_time()}


@contextlib.contextmanager
def spent():
    """Yields the seconds for each part, filled in at the end. A process that has ended by then is left out."""
    by_part, before = Counter(), _seconds()
    yield by_part
    for (part, pid), seconds in _seconds().items():
        by_part[part] += seconds - before.get((part, pid), 0)


def idle_share():
    """The share of one core that the servers and workers use while the benchmark does nothing."""
    time.sleep(2)
    with spent() as by_part:
        time.sleep(10)
    return (by_part.total() - by_part["Client"]) / 10
