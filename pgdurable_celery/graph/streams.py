"""What may be written to a run's streams."""

from __future__ import annotations

from pgdurable_celery.errors import BadValue

DEFAULT = "default"
MAX_EVENT = 2**20
_MAX_NAME = 250


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise BadValue(
            f"a stream's name is up to {_MAX_NAME} printable characters, and cannot be {name!r:.60}"
        )
    return name


def check_size(size: int) -> None:
    if size > MAX_EVENT:
        raise BadValue("an event is over the limit of 1 MiB; emit it in parts, or store it and emit its id")


def of_answer(ask: str) -> str:
    """The stream that has an ask's answer, as `df._answer_stream` names it."""
    return f"\x1f{ask}"
