"""The client for asyncio: `durable.aio`."""

from pgdurable_celery.client.durable import AsyncDurable
from pgdurable_celery.client.runs import AsyncRun

__all__ = ["AsyncDurable", "AsyncRun"]
