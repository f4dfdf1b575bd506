"""Matching the signals that are kept with the nodes that wait for them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator

from pgdurable_celery.engine.state import Execution, SignalCursor, Waiter
from pgdurable_celery.engine.workspace import Workspace
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.values import Value


class Mailbox:
    """A match can arise only when a signal is sent or a node begins to wait, so no other name is looked up.

    A signal counts only once it has been announced, or a new waiter could take it ahead of an older
    one of another name.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._unchecked: set[str] = set()
        self._new_waiters: dict[str, list[Waiter]] = defaultdict(list)
        #: Names whose stored waiters have all been woken, or found dead.
        self._served: set[str] = set()
        self._cursors: dict[str, SignalCursor] = defaultdict(SignalCursor)

    def announce(self, name: str, serial: int) -> None:
        cursor = self._cursors[name]
        cursor.announced = max(cursor.announced, serial)
        self._unchecked.add(name)

    def discard(self, name: str, serial: int) -> None:
        """Drop a signal, unless it has been delivered."""
        if self._cursors[name].taken < serial:
            self._workspace.state.take_signal(name, serial)

    def deliveries(self) -> Iterator[tuple[Value | BadValue, list[Execution]]]:
        """Each signal that has waiters, the oldest first. What they lead to may wait for the next."""
        state = self._workspace.state
        kept: list[tuple[int, str]] = []
        queued: set[str] = set()
        while True:
            for name, waiter in self._workspace.new_waiters:
                self._new_waiters[name].append(Waiter(*waiter.key, waiter.generation))
                self._unchecked.add(name)
            self._workspace.new_waiters.clear()
            if cursors := {name: self._cursors[name] for name in self._unchecked - queued}:
                for name, serial in state.oldest_signals(cursors).items():
                    heapq.heappush(kept, (serial, name))
                    queued.add(name)
            self._unchecked.clear()
            if not kept:
                return
            serial, name = heapq.heappop(kept)
            queued.remove(name)
            if waiters := self._take_waiters(name):
                self._cursors[name].taken = serial
                yield state.take_signal(name, serial), waiters

    def _take_waiters(self, name: str) -> list[Execution]:
        workspace = self._workspace
        stored = () if name in self._served else workspace.state.waiters(name)
        self._served.add(name)
        waiters = sorted([*stored, *self._new_waiters.pop(name, ())])
        # Read the ancestors of all the waiters at once.
        workspace.executions(
            list({key: None for each in waiters for key in workspace.ancestry_keys(each.key)})
        )
        ancestries = (workspace.ancestry(each.key, each.generation) for each in waiters)
        return [ancestry[0] for ancestry in ancestries if workspace.is_live(ancestry)]
