"""Whose fault it is that a message was not sent. Only an error that is known to lie in the message itself is final."""

from __future__ import annotations

import re
import struct
import time
import traceback

import redis
from amqp.exceptions import AMQPError, FrameSyntaxError, MessageNacked
from celery.exceptions import ImproperlyConfigured, SoftTimeLimitExceeded
from kombu.exceptions import ContentDisallowed, EncodeError, OperationalError, SerializerNotInstalled

from pgdurable_celery.activities.failures import GivenBack
from pgdurable_celery.worker.runtime import RETRY_WAIT
from pgdurable_celery.worker.slot.verdicts import Final

BROKER_ERRORS = (OperationalError, redis.RedisError, AMQPError, MessageNacked, OSError)
#: What a message or the code that makes it would raise again.
_IN_THE_MESSAGE = (
    Final, EncodeError, ContentDisallowed, SerializerNotInstalled, FrameSyntaxError, struct.error, ImproperlyConfigured,
    TypeError, ValueError, LookupError, AttributeError, NameError, ArithmeticError, AssertionError, ImportError,
    RecursionError, NotImplementedError,
)  # fmt: skip
#: How RabbitMQ, SQS and Redis refuse a message for its size.
_TOO_LARGE = re.compile("message size .* is larger|must be shorter than|invalid bulk length")


def lies_in_the_message(error: BaseException) -> bool:
    return isinstance(error, _IN_THE_MESSAGE) or bool(_TOO_LARGE.search(str(error)))


def is_refusal(error: BaseException) -> bool:
    """Whether an error that has come through the app's own code is the broker's or the result backend's, and may pass."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_theirs = any(name.startswith(("kombu.", "celery.backends.")) for name in modules)
    return is_theirs and not lies_in_the_message(error)


def unless_refused(error: BaseException) -> BaseException:
    """What ends an attempt for which Celery writes too, as for `track_started` or a replacement."""
    if not is_refusal(error):
        return error
    time.sleep(RETRY_WAIT)  # Or the fleet would spin through every node that is ready.
    return GivenBack(f"the broker or the result backend has refused a write: {error!r}")


def cannot_prepare(error: Exception) -> Exception:
    """What ends an attempt whose message cannot be made. An error that may pass, such as a router's, is retried."""
    # Celery's own, for a task that this process has just finished.
    if isinstance(error, SoftTimeLimitExceeded):
        return GivenBack("an earlier task's soft time limit came before this one had begun")
    if lies_in_the_message(error) and not isinstance(error, Final):
        return Final(type(error).__name__, f"the task cannot be sent: {error}")
    return error
