"""The board on which each slot posts the node that its loop is running, since Celery's pool sees only the loop.

With it the main process keeps the node's time limits, and shows the node to `inspect` and `revoke`. It is in
shared memory, so a limit holds while the task has the GIL, and while the database is away.
"""

from __future__ import annotations

import contextlib
import logging
import math
import mmap
import os
import pickle
import signal
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pgdurable_celery import internals

logger = logging.getLogger(__name__)

_MAX_CHILDREN = 4096
_PLACE = 8192
#: A post begins with its length and checksum, so that a reader can skip one that is half written.
_HEAD = struct.Struct("II")
#: The last byte of a child's area says that the main process has signalled it for a node's soft limit.
_SIGNALLED = _PLACE - 1
_REPRS = ("argsrepr", "kwargsrepr")
_SHOWN = ("id", "task", "shadow", "root_id", "delivery_info", "ignore_result", "pgdurable")


class Posted(NamedTuple):
    #: The task id of the loop.
    loop: str
    pid: int
    #: Where it is on the board.
    offset: int
    began: float
    #: In seconds, or 0 for no limit.
    soft: float
    hard: float
    request: dict[str, Any]


class Board:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        #: The posts of slots that are threads or greenlets of the main process.
        self._local: dict[str, Posted] = {}
        #: In a pool child, when the soft limit of the node that it is running is up.
        self._soft_deadline = math.inf
        self._filters_signals = False

    def open(self) -> None:
        """Call this before the pool forks, so that the children share the memory."""
        self._memory = mmap.mmap(-1, _MAX_CHILDREN * _PLACE)

    @contextlib.contextmanager
    def posting(self, loop: str, request: dict[str, Any], soft: float, hard: float) -> Iterator[None]:
        shown: dict[str, Any] = {name: request.get(name) for name in _SHOWN}
        shown |= {name: request[name][:1024] for name in _REPRS}
        cut = {"args": shown["argsrepr"], "kwargs": shown["kwargsrepr"]}
        is_small = len(request["argsrepr"]) + len(request["kwargsrepr"]) < 1000
        whole = {name: request[name] for name in cut} if is_small else cut
        at = (internals.child_index() or 0) * _PLACE
        posted = Posted(loop, os.getpid(), at, time.monotonic(), soft, hard, shown | whole)
        if self._memory is None:
            self._local[loop] = posted
        else:
            if len(data := pickle.dumps(posted)) > _SIGNALLED - _HEAD.size:
                data = pickle.dumps(posted._replace(request=shown | dict.fromkeys([*cut, *_REPRS], "...")))
            self._memory[at : at + _HEAD.size + len(data)] = _HEAD.pack(len(data), zlib.crc32(data)) + data
        if soft and self._memory is not None and not self._filters_signals:
            self._filter_signals(self._memory, at + _SIGNALLED)
        try:
            self._soft_deadline = posted.began + soft if soft else math.inf
            yield
        finally:
            self._soft_deadline = math.inf
            if self._memory is None:
                del self._local[loop]
            else:
                _HEAD.pack_into(self._memory, at, 0, 0)

    def signal_soft_limit(self, posted: Posted) -> None:
        assert self._memory
        self._memory[posted.offset + _SIGNALLED] = 1
        with contextlib.suppress(ProcessLookupError):
            os.kill(posted.pid, signal.SIGUSR1)

    def _filter_signals(self, memory: mmap.mmap, at: int) -> None:
        """Have this child drop the signal for a node that has ended since it was sent, or that would fail the next."""
        raise_in_task: Any = signal.getsignal(signal.SIGUSR1)  # billiard sets it after `worker_process_init`.
        self._filters_signals, memory[at] = True, 0

        def received(*given: object) -> None:
            is_for_node, memory[at] = memory[at], 0
            if not is_for_node or self._soft_deadline <= time.monotonic():
                raise_in_task(*given)

        signal.signal(signal.SIGUSR1, received)

    def read(self, children: int) -> Iterator[Posted]:
        yield from list(self._local.values())
        for at in range(0, min(children, _MAX_CHILDREN) * _PLACE, _PLACE) if self._memory else ():
            assert self._memory
            size, checksum = _HEAD.unpack_from(self._memory, at)
            data = self._memory[at + _HEAD.size : at + _HEAD.size + size]
            if size and zlib.crc32(data) == checksum:
                yield pickle.loads(data)


class Overseer:
    """The main process's side of the board."""

    def __init__(self, board: Board, worker: Any, on_hard_limit: Callable[[Any, float], None]) -> None:
        self._board, self._worker, self._on_hard_limit = board, worker, on_hard_limit
        self._most_children = 0
        #: The running nodes as Celery's requests, by their loops' ids.
        self._requests: dict[str, Any] = {}
        self._signalled: set[tuple[str, float, bool]] = set()

    def request_in(self, loop: str) -> Any:
        self.look()
        return self._requests.get(loop)

    def look(self) -> list[Posted]:
        pids = internals.pool_pids(self._worker.pool)
        self._most_children = max(self._most_children, len(pids))
        running = [each for each in self._board.read(self._most_children) if each.pid in {*pids, os.getpid()}]
        known, before = internals.known_requests(), self._requests
        self._requests = {each.loop: self._request(each, before.get(each.loop)) for each in running}
        for request in before.values():
            if request is known.get(task_id := request.id):
                known.pop(task_id, None)
        for request in self._requests.values():
            known.setdefault(request.id, request)
        return running

    def _request(self, posted: Posted, last: Any) -> Any:
        if last and last.id == posted.request["id"]:
            return last
        worker = self._worker
        request = internals.request_of(
            worker.app, posted.request, worker.hostname, worker.consumer.event_dispatcher
        )
        request.worker_pid, request.time_start = posted.pid, time.time() - (time.monotonic() - posted.began)
        return request

    def keep_time_limits(self) -> None:
        past = {
            (posted.loop, posted.began, is_hard): posted
            for posted in self.look()
            for is_hard, limit in ((False, posted.soft), (True, posted.hard))
            if limit and posted.began + limit < time.monotonic() and posted.pid != os.getpid()
        }
        fresh, self._signalled = past.keys() - self._signalled, set(past)
        for key in fresh:
            posted = past[key]
            # Report before the kill, or the heartbeat would find a dead process and not know the cause.
            if key[2]:
                self._on_hard_limit(self._requests[posted.loop], posted.hard)
                self._worker.pool.terminate_job(posted.pid, signal.SIGKILL)
            else:
                logger.warning("Soft time limit (%gs) exceeded for %s", posted.soft, posted.request["id"])
                self._board.signal_soft_limit(posted)
