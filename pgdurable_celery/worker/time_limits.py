"""Time limits for nodes that run in a slot's loop, of which Celery's pool sees only the loop.

Each child posts its node on a board in shared memory, and the main process keeps the time. So a limit
holds while the task has the GIL, and while the database is away.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple
from uuid import UUID

from pgdurable_celery import internals

MAX_CHILDREN = 4096
_LAYOUT = struct.Struct("i16sddd")


class Posted(NamedTuple):
    pid: int
    task_id: bytes
    began: float
    #: In seconds, or 0 for no limit.
    soft: float
    hard: float


class Board:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._signalled: set[tuple[Posted, bool]] = set()

    def open(self) -> None:
        """Before the pool forks."""
        self._memory = mmap.mmap(-1, MAX_CHILDREN * _LAYOUT.size)

    @contextlib.contextmanager
    def timing(self, task_id: UUID, soft: float, hard: float) -> Iterator[None]:
        if self._memory is None or not (soft or hard):
            yield
            return
        at = (internals.child_index() or 0) * _LAYOUT.size
        _LAYOUT.pack_into(self._memory, at, os.getpid(), task_id.bytes, time.monotonic(), soft, hard)
        try:
            yield
        finally:
            self._memory[at : at + _LAYOUT.size] = bytes(_LAYOUT.size)

    def overdue(self, pids: list[int], children: int) -> Iterator[tuple[Posted, bool]]:
        """Each node that has run past a limit, once for each, and whether that is the hard one."""
        assert self._memory
        now, size = time.monotonic(), min(children, MAX_CHILDREN) * _LAYOUT.size
        # Read twice, since a child may be halfway through writing.
        first, second = (set(_LAYOUT.iter_unpack(self._memory[:size])) for _ in range(2))
        past = {
            (posted, is_hard)
            for posted in map(Posted._make, first & second)
            for is_hard, limit in ((False, posted.soft), (True, posted.hard))
            if posted.pid in pids and limit and posted.began and posted.began + limit < now
        }
        fresh, self._signalled = past - self._signalled, past
        return iter(fresh)
