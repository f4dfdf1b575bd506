"""Awaiting `async def` tasks. Each slot keeps one event loop, so a client that one task opens serves the next."""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
from typing import Any

_slot = threading.local()


def in_event_loop() -> bool:
    """Whether the caller is a coroutine, which awaits for itself."""
    return getattr(_slot, "pid", None) == os.getpid() and bool(_slot.loop.is_running())


def awaited(result: Any) -> Any:
    """What a task's function has returned or, if that is a coroutine, its result."""
    if not inspect.iscoroutine(result):
        return result
    if getattr(_slot, "pid", None) != os.getpid():
        _slot.pid, _slot.loop = os.getpid(), asyncio.new_event_loop()
    task = _slot.loop.create_task(result)
    try:
        return _slot.loop.run_until_complete(task)
    except asyncio.CancelledError as error:  # It is no Exception, so Celery would let it end the process.
        raise RuntimeError("the task's coroutine was cancelled") from error
    finally:
        # A soft time limit is raised in the event loop. Cancel the coroutine, or it would go on during the next task.
        if task.cancel():
            _slot.loop.run_until_complete(asyncio.wait([task]))
