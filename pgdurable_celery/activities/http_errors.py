"""How an HTTP node's attempt can fail."""

from pgdurable_celery.errors import DurableError


class HttpError(DurableError):
    """An HTTP node's attempt failed."""

    #: The least time that the server asked us to wait.
    retry_after: float = 0


class HttpBlocked(HttpError):
    """The address policy refused the URL."""


class HttpTimeout(HttpError):
    """The whole exchange took longer than the node's timeout."""


class HttpStatusError(HttpError):
    """The server answered with a status that the node takes for a failure."""
