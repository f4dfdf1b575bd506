"""Every error that this package raises, and the one shape of a node's failure."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec


class NodeError(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a node failed."""

    type: str
    message: str
    node: str | None = None
    attempts: int = 0
    sqlstate: str | None = None
    traceback: str | None = None
    task_id: str | None = None
    #: One index for each map that the node is in.
    item: tuple[int, ...] = ()
    #: The names of the exception's base classes, for `never=` and `on=` to match.
    bases: tuple[str, ...] = ()
    #: Not to be retried, nor absorbed by a loop.
    is_fatal: bool = False
    #: The name of the step that failed, or else of its task.
    step: str | None = None
    #: Its message, without what a join, a map or a parent run has put in front.
    original_message: str | None = None
    #: For a canvas's errbacks: the exception's class, arguments and attributes.
    exception: dict[str, Any] | None = None
    #: In a canvas, Celery would not give it to the errbacks of any further chord.
    is_spent: bool = False
    #: A run that it fails ends as cancelled.
    is_cancel: bool = False
    #: Its class and that one's bases, as `classes_of` names them. The engine's own errors have none.
    classes: tuple[str, ...] = ()
    #: In a workflow that is a function, the line that failed.
    line: str | None = None

    @classmethod
    def of_classes(cls, classes: tuple[str, ...], message: str) -> NodeError:
        kind, *bases = (re.split("[:.]", each)[-1] for each in classes)
        return cls(kind, message or kind, bases=tuple(bases), classes=classes)

    @property
    def all_classes(self) -> tuple[str, ...]:
        return self.classes or tuple(f":{name}" for name in (self.type, *self.bases))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def classes_of(kind: type) -> tuple[str, ...]:
    """An exception class and its bases below `Exception`, as `module:name`.

    A script's module is left out, since a worker has another name for it.
    """
    own = [kind, *(each for each in kind.__mro__[1:] if each not in {Exception, BaseException, object})]
    return tuple(f"{each.__module__.removeprefix('__main__')}:{each.__qualname__}" for each in own)


def is_instance(classes: Iterable[str], wanted: Iterable[str]) -> bool:
    """Whether an error of some classes is of a wanted one. A name with no module stands for that name in any."""
    own = {each for name in classes for each in (name, f"*{name[name.find(':') :]}")}
    return any(name in own or name[name.find(":") :] in own or f"*{name}" in own for name in wanted)


class DurableError(Exception):
    """The root of this package's errors."""


class GraphError(DurableError, ValueError):
    """A graph is not valid. Nothing was stored."""


class BadValue(DurableError, ValueError):
    """A value cannot be stored, or cannot go where a reference puts it."""


class ConfigurationError(DurableError):
    """A setting is missing or wrong."""


class SchemaError(DurableError):
    """The database's schema is missing, or is not one that this release can use."""

    @classmethod
    def unmigrated(cls) -> SchemaError:
        return cls(
            "this database has too old a version or no pgdurable schema: run `pgdurable migrate`, or call Durable.migrate()"
        )


class DatabaseUnavailable(DurableError):
    """PostgreSQL could not be reached, or went away."""


class RunNotFound(DurableError, LookupError):
    """There is no such run, or it belongs to another role."""


class WaitTimeout(DurableError, TimeoutError):
    """A run had not ended when the caller stopped waiting. The run goes on."""


class Refused(DurableError):
    """A run cannot be upgraded or forked as asked, or a Celery call cannot be adopted. Nothing has been changed."""


class NonRetryable(DurableError):
    """Raise this from a task to fail its node at once, and any loop around it."""


class RetryAfter(DurableError):
    """Raise this from a task to have it run again after so long. That spends no attempt, and holds back all work on its rates."""

    def __init__(self, seconds: float | timedelta | str) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not abs(self.seconds) < 1e9:
            raise BadValue(f"RetryAfter takes the seconds to wait, not {seconds!r}")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"it is to be tried again in {self.seconds:g} s"


class AskFailed(DurableError):
    """No answer will come: the work before the reply has failed, or the run has ended."""

    def __init__(self, run_id: str, error: NodeError) -> None:
        super().__init__(run_id, error)
        self.run_id = run_id
        self.error = error

    def __str__(self) -> str:
        return f"run {self.run_id} did not answer: {self.error}"


class RunFailed(DurableError):
    """A run failed or was cancelled."""

    def __init__(self, run_id: str, status: str, error: NodeError) -> None:
        super().__init__(run_id, status, error)
        self.run_id = run_id
        self.status = status
        self.error = error

    def __str__(self) -> str:
        if self.status == "cancelled":
            return f"run {self.run_id} was cancelled: {self.error.message}"
        where = f" at node {self.error.node}" if self.error.node else ""
        where = f" at `{self.error.line}`" if self.error.line else where
        return f"run {self.run_id} failed{where}: {self.error}"
