"""Prometheus figures for the whole fleet, read from PostgreSQL at each scrape."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator

import psycopg
from flower.views import monitor
from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from pgdurable_celery.errors import DurableError
from pgdurable_celery.flower.handlers import in_thread
from pgdurable_celery.store.clients import operations
from pgdurable_celery.store.database.gateway import Gateway

logger = logging.getLogger(__name__)

#: Well within the ten seconds that Prometheus waits by default.
_PATIENCE = 4


class Collector(registry.Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._figures: list[Metric] = []
        self._reading: asyncio.Future[list[Metric]] | None = None

    async def refresh(self) -> None:
        """Read the figures on a thread. If a read is stuck behind a lock, later scrapes wait for it and start no other."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.ensure_future(in_thread(lambda: list(self._read()), None))
        try:
            self._figures = await asyncio.wait_for(asyncio.shield(self._reading), _PATIENCE)
        except (DurableError, psycopg.Error, TimeoutError) as error:
            logger.warning(
                "The pgdurable metrics cannot be read: %s", str(error) or "PostgreSQL has not answered"
            )
            self._figures = []

    def describe(self) -> list[Metric]:
        """Describe no metric, or Prometheus would read the database when this is registered."""
        return []

    def collect(self) -> Iterator[Metric]:
        yield Gauge("pgdurable_up", "Whether the database could be read", bool(self._figures))
        yield from self._figures

    def _read(self) -> Iterator[Metric]:
        health = self._gateway.ask(operations.health())
        runs = self._gateway.ask(operations.counts())
        in_use, waiting = ({name: each[at] for name, each in health.limits.items()} for at in (0, 1))
        absorbed = health.loop_failures
        lost = {"worker": health.lost_claims, "message": health.lost_messages}
        for kind, name, meaning, label, figures in (
            (Gauge, "runs", "Runs that are kept, by status", "status", runs),
            (Gauge, "limit_in_use", "Permits that are held, for all keys", "limit", in_use),
            (Gauge, "limit_waiting", "Nodes that wait, for all keys", "limit", waiting),
            (Counter, "recoveries", "Work done or sent again, by what was lost", "lost", lost),
        ):
            family = kind(f"pgdurable_{name}", meaning, labels=[label])
            for labelled, figure in figures.items():
                family.add_metric([labelled], figure)
            yield family
        for kind, name, meaning, total in (
            (Counter, "retries", "Failed attempts that another follows", health.retries),
            (Counter, "absorbed_loop_failures", "Failed iterations that a loop outlived", absorbed),
            (Gauge, "oldest_ready_node_seconds", "How long it has waited for a slot", health.oldest_ready),
            (Gauge, "timer_lag_seconds", "How late the most overdue timer is", health.timer_lag),
            (Gauge, "workers", "Workers with a live lease", len(health.workers)),
        ):
            yield kind(f"pgdurable_{name}", meaning, total)


class Metrics(monitor.Metrics):  # type: ignore[misc]
    def initialize(self, collector: Collector) -> None:
        self._collector = collector

    async def get(self) -> None:
        await self._collector.refresh()
        await super().get()
