"""From an exception to the error that is stored."""

from __future__ import annotations

import traceback

from pgdurable_celery.engine.calls import AnyCall, SqlCall, TaskCall
from pgdurable_celery.errors import NodeError, NonRetryable, classes_of
from pgdurable_celery.graph.encoding import storable_text
from pgdurable_celery.store.database.translation import diagnose

_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 16_000
_CURES = {
    'syntax error at or near "$"': "; no earlier step has bound that $name",
    "cannot insert multiple commands": "; a node is one statement, so join them with >> or ~>",
}


class GivenBack(Exception):
    """The attempt stops here and does not count: it is no longer wanted, or our database is away."""

    def __init__(self, reason: object, *, died: bool = False) -> None:
        super().__init__(str(reason))
        #: Count it as a death. The node may be the cause, and must not be tried for ever.
        self.died = died


def has_timed_out(error: BaseException) -> bool:
    """Whether the server has ended a session for its transaction's length or idleness, which is no death."""
    said = diagnose(error)
    return bool(said and said.sqlstate in {"25P03", "25P04"})


def describe(error: BaseException, call: AnyCall) -> NodeError:
    message, details = _text(error), None
    if isinstance(call, TaskCall):
        details = "".join(traceback.format_exception(error))
    said = diagnose(error)
    if isinstance(call, SqlCall) and said:
        message, details = f"SQL execution failed: error returned from database: {said.message}", message
        message += next((cure for phrase, cure in _CURES.items() if phrase in message), "")
    return NodeError(
        type=type(error).__name__,
        message=storable_text(message[:_MAX_MESSAGE]),
        sqlstate=said.sqlstate if said else None,
        traceback=details and storable_text(details[-_MAX_TRACEBACK:]),
        bases=tuple(
            base.__name__
            for base in type(error).__mro__[1:]
            if base not in {Exception, BaseException, object}
        ),
        classes=classes_of(type(error)),
        is_fatal=isinstance(error, NonRetryable),
    )


def _text(error: BaseException) -> str:
    try:
        return str(error) or type(error).__name__
    except Exception:  # noqa: BLE001 - a user's __str__ can raise anything
        return type(error).__name__
