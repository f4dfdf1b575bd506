"""What a process remembers of runs: plans by their graph's digest, and facts by their run's id."""

from __future__ import annotations

import os
import threading
from typing import Any

import cachetools

#: The cache's size, counted in bytes of JSON. In memory, plans and inputs take several times as much.
_MAX_BYTES = 8 * 2**20

_cache: cachetools.LRUCache[str, tuple[Any, int]] = cachetools.LRUCache(_MAX_BYTES, lambda entry: entry[1])
_lock = threading.Lock()
# A thread of the main process may have the lock as a pool child is forked.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def recall(key: str) -> tuple[Any, int]:
    """The thing and its size, or None and 0."""
    with _lock:
        return _cache.get(key, (None, 0))


def remember(key: str, thing: object, size: int) -> None:
    with _lock:
        if size <= _MAX_BYTES:
            _cache[key] = thing, size


def forget(key: str) -> None:
    with _lock:
        _cache.pop(key, None)
