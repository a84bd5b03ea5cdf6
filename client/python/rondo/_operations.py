"""Lets one method serve both the blocking client and the asyncio one.

The method is a generator that yields what it waits for, and is sent the result or thrown the error.
`operation` makes it a plain method of a `Blocking` object, and a coroutine of an `Awaiting` one.
"""

import asyncio
import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class Wait(Protocol):
    def block(self) -> object: ...
    async def wait(self) -> object: ...


Plan: TypeAlias = Generator[Wait, Any, T]


@dataclass
class Pause:
    seconds: float

    @staticmethod
    def after(failures: int) -> "Pause":
        """From no pause at all to about half a second."""
        return Pause(0.004 * (2 ** min(failures - 1, 7) - 1))

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass
class Outcome:
    future: Future[Any]

    def block(self) -> object:
        return self.future.result()

    async def wait(self) -> object:
        return await asyncio.wrap_future(self.future)


def running_future() -> Future[Any]:
    """One that a waiter who gives up cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Background:
    """Work on a thread of its own. It gives None after `seconds`, though the work then goes on."""

    def __init__(self, work: Callable[[], object], seconds: float) -> None:
        self._future, self._seconds = running_future(), max(seconds, 0)
        try:
            threading.Thread(target=self._run, args=[work], name="rondo link", daemon=True).start()
        except RuntimeError:  # There are no more threads, as at exit.
            self._future.set_result(None)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            self._future.set_result(work())
        except Exception as error:
            self._future.set_exception(error)

    def _result(self) -> Any:  # noqa: ANN401
        return self._future.result() if self._future.done() else None

    def block(self) -> Any:  # noqa: ANN401
        concurrent.futures.wait([self._future], self._seconds)
        return self._result()

    async def wait(self) -> object:
        await asyncio.wait([asyncio.wrap_future(self._future)], timeout=self._seconds)
        return self._result()


class Blocking:
    @staticmethod
    def _run(plan: Plan[T]) -> T:
        try:
            waiting = next(plan)
            while True:
                try:
                    result = waiting.block()
                except BaseException as error:
                    waiting = plan.throw(error)
                else:
                    waiting = plan.send(result)
        except StopIteration as stop:
            value: T = stop.value
            return value


class Awaiting:
    @staticmethod
    async def _run(plan: Plan[T]) -> T:
        try:
            waiting = next(plan)
            while True:
                try:
                    result = await waiting.wait()
                except BaseException as error:
                    waiting = plan.throw(error)
                else:
                    waiting = plan.send(result)
        except StopIteration as stop:
            value: T = stop.value
            return value


class operation(Generic[P, T]):
    def __init__(self, plan: Callable[Concatenate[Any, P], Plan[T]]) -> None:
        @functools.wraps(plan)
        def blocking(owner: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return owner._run(plan(owner, *args, **kwargs))

        @functools.wraps(plan)
        async def awaiting(owner: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await owner._run(plan(owner, *args, **kwargs))

        self._blocking, self._awaiting = blocking, awaiting

    @overload
    def __get__(self, owner: Blocking, kind: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Awaiting, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, owner: None, kind: type) -> Callable[..., Any]: ...
    def __get__(self, owner: object, kind: type) -> object:
        method: Any = self._awaiting if issubclass(kind, Awaiting) else self._blocking
        return method.__get__(owner, kind)
