"""A thread in each process that runs nodes, for what cannot wait until a node returns."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from uuid import UUID

import psycopg
from msgspec.structs import replace

from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.store.clients.operations import TaskProgress
from pgdurable_celery.store.database.connections import Database, Session
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.offers import Offer

logger = logging.getLogger(__name__)

#: The seconds between rounds of chores. Statuses lag by at most two rounds and an advance.
INTERVAL = 0.2
_MAX_NOTE = 500
_LONGEST_COMMIT = 3600  # A commit can wait for a synchronous replica.


@dataclass
class _Watched:
    work: UUID
    interrupt: Callable[[], None]
    began: float = field(default_factory=time.monotonic)
    was_interrupted: bool = False


@dataclass
class _Disowned:
    wait: float = INTERVAL
    next_look: float = 0


class Watchdog:
    """Interrupts unwanted work, offers kept outcomes, gives back claims, writes progress and closes idle connections."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._watched: dict[UUID, _Watched] = {}
        self._disowned: dict[UUID, _Disowned] = {}
        self._callbacks: list[Callable[[], None]] = []
        self._offers: list[Offer] = []
        self._next_offers = 0.0
        self._progress: dict[UUID, tuple[UUID, TaskProgress]] = {}
        self._thread = threading.Thread(target=self._run, name="pgdurable-watchdog", daemon=True)

    def watch(self, work: UUID, token: UUID, interrupt: Callable[[], None]) -> None:
        """Call `interrupt` in each round in which the claim is unwanted."""
        with self._lock:
            self._start()
            self._watched[token] = _Watched(work, interrupt)

    def unwatch(self, token: UUID) -> bool:
        """Returns whether it has been interrupted."""
        with self._lock:  # The lock waits for an interrupt that is being sent.
            watched = self._watched.pop(token, None)
        return bool(watched and watched.was_interrupted)

    @contextlib.contextmanager
    def watching(self, work: UUID, token: UUID, session: Session) -> Iterator[None]:
        self.watch(work, token, lambda: session.connection.cancel_safe(timeout=5))
        try:
            yield
        finally:
            if self.unwatch(token):
                session.is_reusable = False  # The interrupt could still land on the next statement.
                raise GivenBack("the statement was interrupted, since its node is no longer wanted")

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._start()
            self._callbacks.append(callback)
        try:
            yield
        finally:
            self._callbacks.remove(callback)

    @contextlib.contextmanager
    def claiming(self, token: UUID | None) -> Iterator[None]:
        """Give the claim back if the block raises, since it may have been granted although its answer was lost."""
        try:
            yield
        except BaseException:
            if token:
                self.disown(token)
            raise

    def disown(self, token: UUID) -> None:
        """Give back a claim, if it is held, as soon as the database can be reached.

        Its lease would never run out, since the worker is alive.
        """
        with self._lock:
            self._start()
            self._disowned[token] = _Disowned()

    def keep(self, offer: Offer) -> None:
        with self._lock:
            self._start()
            self._offers.append(offer)

    def report(self, work: UUID, token: UUID, progress: TaskProgress) -> None:
        with self._lock:
            self._start()
            self._progress[token] = work, progress

    def wait_for_offers(self) -> None:
        """Block until the kept outcomes are written, since the process's exit would lose them."""
        if self._offers:
            logger.warning("Waiting for PostgreSQL to take %d outcome(s) before exiting", len(self._offers))
        while self._offers:
            time.sleep(INTERVAL)

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(INTERVAL)
            self._do_chores()

    def _do_chores(self) -> None:
        self._database.close(only_idle_guests=True)
        own = (self._interrupt_unwanted, self._offer, self._give_back, self._write_progress)
        for chore in (*own, *self._callbacks):
            try:
                chore()
            except (DurableError, psycopg.Error) as error:
                logger.debug("The watchdog will try again: %s", error)

    def _write_progress(self) -> None:
        with self._lock:
            latest, self._progress = self._progress, {}
        rows = []
        for token, (work, said) in latest.items():
            note = said.note and storable_text(said.note[:_MAX_NOTE])
            rows.append({"id": work, "token": token, "progress": replace(said, note=note)})
        if rows:
            self._database.call(functions.report_progress(rows))

    def _offer(self) -> None:
        if self._next_offers <= time.monotonic():
            self._next_offers = time.monotonic() + 5 * INTERVAL
            for offer in list(self._offers):
                if offer.make(self._database):
                    self._offers.remove(offer)

    def _give_back(self) -> None:
        """Release the disowned claims. One that is not found may still be committing, so look again, ever more rarely."""
        now = time.monotonic()
        for token, claim in list(self._disowned.items()):
            if claim.next_look <= now:
                was_held = self._database.call(functions.release(token), notify=True)
                claim.wait *= 2
                claim.next_look = now + claim.wait
                if was_held or claim.wait > _LONGEST_COMMIT:
                    del self._disowned[token]

    def _interrupt_unwanted(self) -> None:
        running, before = list(self._watched.items()), time.monotonic() - INTERVAL
        slow = {str(each.work): token for token, each in running if each.began < before}
        for token in self._database.call(functions.unwanted(slow)) if slow else ():
            with self._lock:
                if watched := self._watched.get(token):
                    watched.was_interrupted = True
                    watched.interrupt()
