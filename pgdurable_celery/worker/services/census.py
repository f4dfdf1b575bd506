"""Comparing the workers that answer on the broker with those that the database knows.

That finds a killed worker long before its lease runs out, and fleets that are in each other's way.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pgdurable_celery import internals
from pgdurable_celery.store.clients import operations
from pgdurable_celery.store.clients.operations import Worker
from pgdurable_celery.store.database.gateway import Gateway
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.advancing import POLL
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.worker.runtime import Runtime
from pgdurable_celery.worker.services.service import Service

logger = logging.getLogger(__name__)

#: A worker's name, and the queues that it consumes.
Answer = tuple[str, set[str]]

_PATIENCE = 1.0


def broker_of(app: Any) -> str:
    """The broker's address, without the password."""
    prefix = app.conf.broker_transport_options.get("global_keyprefix")
    return str(app.connection_for_write().as_uri()) + (f" (keys {prefix})" if prefix else "")


def has_remote_control(app: Any) -> bool:
    return bool(
        app.conf.worker_enable_remote_control and app.connection_for_write().supports_exchange_type("fanout")
    )


def roll_call(app: Any, names: list[str] | None = None) -> list[Answer]:
    """Call workers on the broker, and return their answers. Two workers of one name give two answers."""
    if not has_remote_control(app):
        return []
    replies = internals.broadcast(app, "active_queues", names, _PATIENCE)
    return [
        (name, {queue["name"] for queue in queues})
        for reply in replies
        for name, queues in reply.items()
        if isinstance(queues, list)
    ]


def clashes(workers: Sequence[Worker], answers: Sequence[Answer], broker: str) -> list[str]:
    """What is wrong with how the live workers of one namespace share their database and their broker."""
    found, heard = [], {name for name, _ in answers}
    # One broker can have several addresses.
    fleets = {
        f"queue {each.engine_queue} on {broker if each.name in heard else each.broker}": each.name
        for each in workers
    }
    if len(fleets) > 1:
        listed = " and ".join(f"{name} ({fleet})" for fleet, name in sorted(fleets.items()))
        found.append(
            f"{listed} are unlike fleets on one database, and will run each other's workflows: "
            "give each app its own namespace setting"
        )
    for queue in sorted({each.engine_queue for each in workers}):
        consumers = Counter(name for name, queues in answers if queue in queues)
        if strangers := consumers - Counter(each.name for each in workers):
            found.append(
                f"the queue {queue} is also consumed by {', '.join(sorted(strangers))}, for another database or "
                "namespace or without pgdurable, which delays runs: give each fleet its own queue setting"
            )
    return found


class Census(Service):
    def __init__(self, runtime: Runtime, hostname: str, profile: Callable[[], Profile]) -> None:
        super().__init__(runtime)
        self._hostname = hostname
        self._profile = profile
        self._gateway = Gateway(lambda: runtime.database, namespace=runtime.settings.namespace)
        self._has_looked_around = False
        self._quiet_until = 0.0

    def step(self) -> float:
        runtime, profile = self.runtime, self._profile()
        ask = functions.suspects(namespace=runtime.settings.namespace, broker=profile.broker)
        may_judge = profile.answers and self._quiet_until <= time.monotonic()
        if may_judge and (suspects := runtime.database.call(ask)):
            self._end_leases(suspects, profile.broker)
        elif not self._has_looked_around:
            self._look_around(profile.broker)
        return POLL

    def reset(self) -> None:
        """Whatever has cut this worker off may have cut the others off too, and for longer."""
        self._quiet_until = time.monotonic() + self.runtime.settings.lease

    def _end_leases(self, suspects: dict[str, str], broker: str) -> None:
        runtime, settings = self.runtime, self.runtime.settings
        heard = Counter(name for name, _ in roll_call(runtime.app, [self._hostname, *suspects.values()]))
        # If this worker does not answer either, the others' silence proves nothing.
        if not heard[self._hostname]:
            return
        # A worker that has been restarted answers to the name of the one that died.
        heard -= Counter(each.name for each in self._workers() if each.id not in suspects)
        if gone := {worker: name for worker, name in suspects.items() if not heard[name]}:
            end = functions.end_leases(gone, settings.max_deaths, namespace=settings.namespace, broker=broker)
            if count := runtime.database.call(end, notify=True):
                logger.warning("Recovered %d node(s) of %s, which has gone", count, ", ".join(gone.values()))

    def _look_around(self, broker: str) -> None:
        answers = roll_call(self.runtime.app)
        # Read this after the roll call, since a worker is in the database before it answers.
        workers = self._workers()
        if any(each.id == str(self.runtime.worker_id) for each in workers):
            self._has_looked_around = True
            for clash in clashes(workers, answers, broker):
                logger.warning("pgdurable: %s", clash)

    def _workers(self) -> list[Worker]:
        return self._gateway.ask(operations.workers())
