"""Waiting on a condition."""

import time

PATIENCE = 45


def until(condition, timeout=PATIENCE, every=0.02):
    """Poll until `condition()` is true, and return it."""
    give_up_at = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < give_up_at, "the condition still does not hold"
        time.sleep(every)
    return found
