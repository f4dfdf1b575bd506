"""Looking into Celery's signatures, whether they are objects or the plain dicts that a message carries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

#: The tasks that send a chord's body, which is their second argument.
CLOSE_CHORD, FAIL_CHORD = "pgdurable.chord", "pgdurable.chord_error"
_SEND_A_BODY = frozenset({"celery.chord_unlock", CLOSE_CHORD, FAIL_CHORD})
#: Those that call the task in their `task` keyword.
_CALL_A_TASK = frozenset({"celery.map", "celery.starmap", "celery.chunks"})


def is_builtin(name: str) -> bool:
    """Whether a task is part of how a canvas runs, and no one's own."""
    return name.startswith("celery.") or name in _SEND_A_BODY


def walk(given: Any, *, with_links: bool = False) -> Iterator[Mapping[str, Any]]:
    """Each signature in a canvas or a list of them, and in the chain and the chord's body that follow it."""
    if not isinstance(given, Mapping):
        for each in given or ():
            yield from walk(each, with_links=with_links)
        return
    yield given
    name, kwargs, options = given["task"], given.get("kwargs") or {}, given.get("options") or {}
    parts = [options.get(key) for key in ("chain", "chord", *("link", "link_error") * with_links)]
    if name in _SEND_A_BODY:
        parts.append(given["args"][1])
    elif name in _CALL_A_TASK:
        parts.append({"task": kwargs["task"]} if isinstance(kwargs["task"], str) else kwargs["task"])
    elif given.get("subtask_type"):
        parts += [kwargs.get(key) for key in ("tasks", "header", "body")]
    yield from walk(parts, with_links=with_links)


def names_in(given: Any) -> Iterator[str]:
    return (each["task"] for each in walk(given) if not is_builtin(each["task"]))


def ids_in(given: Any, *, with_links: bool = True) -> Iterator[str]:
    ids = ((each.get("options") or {}).get("task_id") for each in walk(given, with_links=with_links))
    return map(str, filter(None, ids))
