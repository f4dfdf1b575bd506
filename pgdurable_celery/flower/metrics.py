"""Prometheus figures for the whole fleet, read from PostgreSQL at each scrape."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator

import psycopg
from flower.views import monitor
from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pgdurable_celery.errors import DurableError
from pgdurable_celery.flower.handlers import in_thread
from pgdurable_celery.store import operations
from pgdurable_celery.store.gateway import Gateway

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
        yield GaugeMetricFamily("pgdurable_up", "Whether the database could be read", bool(self._figures))
        yield from self._figures

    def _read(self) -> Iterator[Metric]:
        health = self._gateway.ask(operations.health())
        runs = GaugeMetricFamily("pgdurable_runs", "Runs that are kept, by status", labels=["status"])
        for status, count in self._gateway.ask(operations.counts()).items():
            runs.add_metric([status], count)
        recoveries = CounterMetricFamily(
            "pgdurable_recoveries", "Work done or sent again, by what was lost", labels=["lost"]
        )
        recoveries.add_metric(["worker"], health.lost_claims)
        recoveries.add_metric(["message"], health.lost_messages)
        in_use = GaugeMetricFamily(
            "pgdurable_limit_in_use", "Places that are held, for all keys", labels=["limit"]
        )
        waiting = GaugeMetricFamily(
            "pgdurable_limit_waiting", "Nodes that wait, for all keys", labels=["limit"]
        )
        for name, (places, nodes) in health.limits.items():
            in_use.add_metric([name], places)
            waiting.add_metric([name], nodes)
        yield from (
            runs,
            in_use,
            waiting,
            recoveries,
            CounterMetricFamily("pgdurable_retries", "Failed attempts that another follows", health.retries),
            CounterMetricFamily(
                "pgdurable_absorbed_loop_failures",
                "Failed iterations that a loop outlived",
                health.loop_failures,
            ),
            GaugeMetricFamily(
                "pgdurable_oldest_ready_node_seconds",
                "How long it has waited for a slot",
                health.oldest_ready,
            ),
            GaugeMetricFamily(
                "pgdurable_timer_lag_seconds", "How late the most overdue timer is", health.timer_lag
            ),
            GaugeMetricFamily("pgdurable_workers", "Workers with a live lease", len(health.workers)),
        )


class Metrics(monitor.Metrics):  # type: ignore[misc]
    def initialize(self, collector: Collector) -> None:
        self._collector = collector

    async def get(self) -> None:
        await self._collector.refresh()
        await super().get()
