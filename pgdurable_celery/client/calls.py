"""One definition for a call that blocks and for the same call under asyncio."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.store.database.gateway import Gateway

P = ParamSpec("P")
T = TypeVar("T")


class Client:
    """The only things that a call may await, directly or through other coroutines."""

    _gateway: Gateway

    async def _ask(self, query: Query[T], connection: object = None) -> T:
        raise NotImplementedError

    async def _sleep(self, seconds: float) -> None:
        raise NotImplementedError

    async def _block(self, work: Callable[[], T]) -> T:
        raise NotImplementedError

    async def _result_of(self, future: Future[T], timeout: float | None) -> T:
        """Raises `TimeoutError`."""
        raise NotImplementedError


class Blocking(Client):
    """A client whose methods never suspend, so that a call runs to its end with no event loop."""

    async def _ask(self, query: Query[T], connection: object = None) -> T:
        return self._gateway.ask(query, connection)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def _block(self, work: Callable[[], T]) -> T:
        return work()

    async def _result_of(self, future: Future[T], timeout: float | None) -> T:
        return future.result(timeout)


class Awaited(Client):
    async def _ask(self, query: Query[T], connection: object = None) -> T:
        return await self._gateway.ask_async(query, connection)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _block(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def _result_of(self, future: Future[T], timeout: float | None) -> T:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout)


def run_to_end(body: Coroutine[Any, Any, T]) -> T:
    try:
        body.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    raise AssertionError("a blocking call has awaited something else")


class call(Generic[P, T]):
    """Makes a method a plain one on a `Blocking` client, and a coroutine on an `Awaited` one."""

    def __init__(self, body: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self._awaited = body
        self._blocking = functools.wraps(body)(lambda *args, **kwargs: run_to_end(body(*args, **kwargs)))

    @overload
    def __get__(self, client: Awaited, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...

    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[P, T]: ...

    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...

    def __get__(self, client: Client | None, owner: type) -> Any:
        method: Any = self._awaited if issubclass(owner, Awaited) else self._blocking
        return method.__get__(client, owner)
