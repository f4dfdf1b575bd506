"""How the pages write times, counts and addresses."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from pgdurable_celery.graph.codec import dumps as as_json
from pgdurable_celery.graph.placeholders import as_text

__all__ = ["as_json", "as_text", "counted", "dotted", "duration", "moment", "number_of", "quoted"]


def moment(at: datetime | None) -> str:
    """In UTC, whatever zone the database gave it in."""
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}" if at else ""


def duration(span: timedelta | float | None) -> str:
    if span is None:
        return ""
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    size, unit = next(
        each for each in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(seconds, 1) >= each[0]
    )
    return f"{seconds / size:.1f} {unit}" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def number_of(node_id: str) -> str:
    return f"#{int(node_id, 16)}"


def counted(count: int, one: str = "run", many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def quoted(text: str) -> str:
    """So that an empty text, or a space at its end, can be seen."""
    return f"“{text}”"
