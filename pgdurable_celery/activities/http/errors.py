"""How an HTTP node's attempt can fail."""

import email.utils
import time
from collections.abc import Mapping
from datetime import UTC

from pgdurable_celery.errors import DurableError

MAX_RETRY_AFTER = 86_400


class HttpError(DurableError):
    """An HTTP node's attempt failed."""

    #: The least time that the server asked us to wait.
    retry_after: float = 0
    #: It is not to be retried.
    is_final: bool = False


class HttpBlocked(HttpError):
    """The address policy refused the URL."""


class HttpTimeout(HttpError):
    """The whole exchange took longer than the node's timeout."""


class HttpStatusError(HttpError):
    """The server answered with a status that the node takes for a failure."""


def retry_after(headers: Mapping[str, str]) -> float:
    header = headers.get("retry-after", "")
    try:
        if header.isdecimal():
            return min(int(header), MAX_RETRY_AFTER)
        date = email.utils.parsedate_to_datetime(header)
        # The asctime form names no zone, and is in UTC like every HTTP date.
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER)
