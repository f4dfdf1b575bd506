"""All that a worker needs, set up for the demo or for `pgdurable dev`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pgdurable_celery.local import servers
from pgdurable_celery.settings import load_settings


@dataclass(frozen=True)
class Stack:
    postgres: servers.Server
    redis: servers.Server
    folder: Path


@contextlib.contextmanager
def stack() -> Iterator[Stack]:
    """The servers that PGDURABLE_DATABASE_URL and PGDURABLE_BROKER_URL name, or private ones."""
    settings = load_settings()
    with (
        servers.postgres(settings.database_url) as postgres,
        servers.redis_server(settings.broker_url) as redis,
        servers.scratch_folder() as folder,
    ):
        yield Stack(postgres, redis, folder)
