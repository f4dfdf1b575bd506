"""What a `@durable.function` can do besides calling tasks.

The compiler turns each of these calls into nodes, so they are here for their names, arguments and types.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, Unpack, overload

from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph.flow import Limit
from pgdurable_celery.graph.nodes import CeleryOptions, Errors, NodeLike
from pgdurable_celery.graph.values import Rows

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
P = ParamSpec("P")
Seconds = float | timedelta
Block = AbstractContextManager[None, None]


@dataclass(frozen=True)
class Event(Generic[A]):
    """A signal, or the end of the wait for one. Then its `data` is None."""

    signal_name: str
    timed_out: bool
    data: A


@dataclass(frozen=True)
class Response:
    status: int
    ok: bool
    headers: dict[str, str]
    body: str
    #: None unless the body is JSON.
    json: Any


def _only_compiled() -> NoReturn:
    raise DurableError(
        "steps work only in a run of a @durable.function: start it with .delay(), which in a test needs the workflows fixture"
    )


def inline(helper: Callable[P, A]) -> Callable[P, A]:
    """Have a helper compiled into each function that calls it."""
    vars(helper)["_pgdurable_inline"] = True
    return helper


def now() -> datetime:
    """The database's time, in UTC."""
    _only_compiled()


def sleep(seconds: Seconds | None = None, *, until: datetime | None = None) -> None:
    _only_compiled()


@overload
def wait_for_signal(
    *names: str | Sequence[str],
    type: type[A],
    timeout: Seconds | None = None,
    until: datetime | None = None,
    match: object = None,
) -> Event[A]: ...
@overload
def wait_for_signal(
    *names: str | Sequence[str],
    timeout: Seconds | None = None,
    until: datetime | None = None,
    match: object = None,
) -> Event[Any]: ...
def wait_for_signal(
    *names: str | Sequence[str],
    type: Any = None,
    timeout: Seconds | None = None,
    until: datetime | None = None,
    match: object = None,
) -> Event[Any]:
    """Wait for the first of some signals. Data that is not of `type` raises `BadValue`."""
    _only_compiled()


def reply(event: Event[Any], data: object = None) -> None:
    """Answer the `Run.ask` that sent this signal. For a plain signal it does nothing."""
    _only_compiled()


def emit(data: object, *, name: str = "default") -> None:
    """Add an event to one of the run's streams, exactly once."""
    _only_compiled()


def wait_for_schedule(cron: str, tz: str | None = None) -> None:
    _only_compiled()


def sql(text: str, /, **values: object) -> Rows:
    """One statement, which takes effect exactly once. `$name` is one of `values`, or a variable."""
    _only_compiled()


def http(
    url: str,
    method: str | None = None,
    *,
    body: str | None = None,
    json: object = None,
    headers: Mapping[str, str] | None = None,
    timeout: Seconds = 30,
    raise_for_status: bool = False,
) -> Response:
    _only_compiled()


@overload
def parallel(calls: Iterable[A], /, *, concurrency: int = 100) -> list[A]: ...
@overload
def parallel(a: A, b: B, /) -> tuple[A, B]: ...
@overload
def parallel(a: A, b: B, c: C, /) -> tuple[A, B, C]: ...
@overload
def parallel(a: A, b: B, c: C, d: D, /) -> tuple[A, B, C, D]: ...
@overload
def parallel(a: A, b: B, c: C, d: D, e: E, /) -> tuple[A, B, C, D, E]: ...
@overload
def parallel(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, /, *more: Any) -> tuple[Any, ...]: ...
def parallel(*calls: Any, concurrency: int = 100) -> Any:
    """Work out several calls at once, or those of a generator, `concurrency` at a time."""
    _only_compiled()


@overload
def race(a: A, b: B, /) -> A | B: ...
@overload
def race(a: A, b: B, c: C, /, *more: C) -> A | B | C: ...
def race(*calls: Any) -> Any:
    """The result of the call that ends first. The others are abandoned."""
    _only_compiled()


def on_undo(task: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call a task, with the arguments as they are now, if the run later fails or is cancelled."""
    _only_compiled()


def run(graph: NodeLike, /) -> Any:
    """Run a graph that a module has built. Its refs can read the function's variables."""
    _only_compiled()


def retry(
    attempts: int | None = None,
    *,
    delay: Seconds = 0.1,
    max_delay: Seconds = 30,
    jitter: float = 0,
    never: Errors = (),
    statuses: Iterable[int] = (),
) -> Block:
    """The retry policy of each call in the block."""
    _only_compiled()


def timeout(seconds: Seconds) -> Block:
    """Raise `TimeoutError` if the block takes longer."""
    _only_compiled()


def limit(*limits: Limit, cost: float | None = None) -> Block:
    """Take `cost` permits of each limit, or else one."""
    _only_compiled()


def atomic() -> Block:
    """Run the block's one task in a transaction that also records its outcome."""
    _only_compiled()


def options(**options: Unpack[CeleryOptions]) -> Block:
    """Celery's options, such as `queue`, for each call in the block."""
    _only_compiled()
