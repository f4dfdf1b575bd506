"""Awaiting `async def` tasks. Each slot keeps one event loop, so a client that one task opens serves the next."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import sys
import threading
import weakref
from typing import Any, cast

from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.worker.slot.channel import Channel

#: For how many seconds a cancelled coroutine may clean up.
_CLEAN_UP = 5

_slot = threading.local()
#: The asyncio tasks and timers that the present attempt's coroutine has made, and that those have made in turn.
_MADE: contextvars.ContextVar[weakref.WeakSet[Any]] = contextvars.ContextVar("pgdurable_made")


def in_event_loop() -> bool:
    """Whether the caller is a coroutine, which awaits for itself."""
    return getattr(_slot, "pid", None) == os.getpid() and bool(_slot.loop.is_running())


def awaited(result: Any, channel: Channel) -> Any:
    """What a task's function has returned or, if that is a coroutine, its result."""
    if not inspect.iscoroutine(result):
        return result
    if getattr(_slot, "pid", None) != os.getpid():
        _slot.pid, _slot.loop = os.getpid(), _new_loop()
    outer = _MADE.set(made := weakref.WeakSet[Any]())
    try:
        running = _slot.loop.create_task(result)
        with channel.interrupting(functools.partial(_slot.loop.call_soon_threadsafe, running.cancel)):
            return _slot.loop.run_until_complete(running)
    except BaseException as error:
        # Or they would go on during another run's task. That includes the coroutine itself, after a soft time limit.
        _cancel(made)
        if isinstance(error, asyncio.CancelledError) and channel.is_stopped:
            raise GivenBack("the task was cancelled, since its node is no longer wanted") from None
        # It is no Exception, so Celery would let it end the process.
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError("the task's coroutine was cancelled") from error
        raise
    finally:
        _MADE.reset(outer)
        _close_django_connections()


def _new_loop() -> asyncio.AbstractEventLoop:
    def noting(make: Any) -> Any:
        def make_and_note(*args: Any, **options: Any) -> Any:
            _MADE.get(weakref.WeakSet()).add(each := make(*args, **options))
            return each

        return make_and_note

    loop: Any = asyncio.new_event_loop()
    loop.set_task_factory(
        noting(lambda loop, coroutine, **options: asyncio.Task(coroutine, loop=loop, **options))
    )
    with contextlib.suppress(AttributeError):  # A loop written in C may not let its methods be replaced.
        loop.call_at = noting(loop.call_at)
    return cast(asyncio.AbstractEventLoop, loop)


def _cancel(made: weakref.WeakSet[Any]) -> None:
    give_up_at = _slot.loop.time() + _CLEAN_UP
    # One may start another as it cleans up.
    while (left := give_up_at - _slot.loop.time()) > 0 and (
        tasks := [each for each in made if isinstance(each, asyncio.Task) and each.cancel()]
    ):
        _slot.loop.run_until_complete(asyncio.wait(tasks, timeout=left))
    for each in list(made):
        each.cancel()


def _close_django_connections() -> None:
    """Django runs a coroutine's queries on another thread. Celery closes the connections of only the slot's own after a task."""
    database, asgiref = sys.modules.get("django.db"), sys.modules.get("asgiref.sync")
    if database and asgiref and sys.modules["django.conf"].settings.configured:
        _slot.loop.run_until_complete(asgiref.sync_to_async(database.connections.close_all)())
