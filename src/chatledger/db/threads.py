"""Synchronous code on an event loop: in a greenlet over an async driver, or else in a thread.

The threads are our own. The loop's executor has only a few, and callers that wait for a lock could
leave none for its holder. A hop through any executor also takes twice as long as one through these.
"""

import asyncio
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from queue import SimpleQueue
from threading import Thread
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Engine, NullPool, Pool
from sqlalchemy.util.concurrency import await_only, greenlet_spawn, in_greenlet

from chatledger.errors import InvalidInputError

P = ParamSpec("P")
R = TypeVar("R")
_Jobs = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]
idle: list[_Jobs] = []  # Callers take turns for connections, so the threads are as few as those.


class _Unstoppable(asyncio.Future[Any]):
    """A task that is cancelled while it awaits this future learns of it once that is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def in_thread(work: Callable[..., R], *args: object) -> R:
    """Run `work` to its end, even under cancellation, so that it leaves no connection behind."""
    try:
        jobs = idle.pop()
    except IndexError:
        Thread(target=_serve, args=[jobs := _Jobs()], name="chatledger", daemon=True).start()
    jobs.put((partial(copy_context().run, work, *args), done := _Unstoppable()))
    result: R
    result, error = await done
    if error is not None:
        raise error
    return result


def _serve(jobs: _Jobs) -> None:
    while True:
        _run(jobs, *jobs.get())  # A function of its own, so that an idle thread keeps no result.


def _run(jobs: _Jobs, work: Callable[[], Any], done: asyncio.Future[Any]) -> None:
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = work(), None
    except BaseException as error:
        outcome = None, error
    idle.append(jobs)
    with suppress(RuntimeError):  # The loop has been closed.
        done.get_loop().call_soon_threadsafe(done.set_result, outcome)


_FEW_MESSAGES = 500  # Work on so many takes a few milliseconds.


def off_the_loop(messages: int, work: Callable[..., R], *args: object) -> R:
    """Do work on this many messages, in a thread if they are many and the caller is a loop."""
    if messages > _FEW_MESSAGES and in_greenlet():
        return await_only(in_thread(work, *args))
    return work(*args)


BOUND_DRIVERS = {"asyncpg", "aiomysql", "asyncmy"}  # Their connections serve only one loop.
SECOND_LOOP = (
    "this engine's connections belong to another event loop; give AsyncRepository a URL,"
    " an engine for each loop, or one with poolclass=NullPool"
)
_homes: WeakKeyDictionary[Pool, asyncio.AbstractEventLoop] = WeakKeyDictionary()


def refuse_second_loop(pool: Pool) -> None:
    loop = asyncio.get_running_loop()
    if _homes.setdefault(pool, loop) is not loop and not isinstance(pool, NullPool):
        raise InvalidInputError(SECOND_LOOP)


class EnginePerLoop:
    """Lends each event loop an engine, and closes its connections when that loop ends."""

    def __init__(self, first: Engine, create: Callable[[], Engine]) -> None:
        self._idle, self._create = [first], create
        self._lent: dict[asyncio.AbstractEventLoop, tuple[Engine, AsyncGenerator[None]]] = {}

    def current(self) -> Engine:
        loop = asyncio.get_running_loop()
        if loop not in self._lent:
            for ended in [other for other in list(self._lent) if other.is_closed()]:
                if loan := self._lent.pop(ended, None):  # It was closed without a shutdown.
                    loan[0].dispose(close=False)
            engine = self._idle.pop() if self._idle else self._create()
            self._lent[loop] = engine, self._loan(loop, engine)
            await_only(anext(self._lent[loop][1]))
        return self._lent[loop][0]

    async def _loan(self, loop: asyncio.AbstractEventLoop, engine: Engine) -> AsyncGenerator[None]:
        # A loop closes its open generators when it shuts down, or when they are dropped.
        try:
            yield
        finally:
            self._lent.pop(loop, None)
            await greenlet_spawn(engine.dispose)
            self._idle.append(engine)

    def close(self) -> None:
        if loan := self._lent.get(asyncio.get_running_loop()):
            await_only(loan[1].aclose())
        self._lent.clear()


async def interruptible(work: Callable[[], R]) -> R:
    """Run `work` until it ends or is cancelled."""
    try:
        return await greenlet_spawn(work)
    except asyncio.CancelledError as cancelled:
        # A closed SQLite connection keeps its lock while a traceback holds a half-read cursor.
        error: BaseException | None = cancelled
        while isinstance(error, asyncio.CancelledError):  # anyio cancels the clean-up too.
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        raise


def awaited(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await interruptible(lambda: method(self, *args, **kwargs))

    return call


async def uninterrupted(work: Callable[[], R]) -> R:
    """Run `work` to its end. A cancellation, which anyio repeats, is raised only afterwards."""
    future, cancelled = asyncio.ensure_future(greenlet_spawn(work)), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    try:
        return future.result()
    finally:
        if cancelled:
            raise cancelled


@asynccontextmanager
async def exit_stack() -> AsyncIterator[ExitStack]:
    """A stack of synchronous context managers, whose exits run even under cancellation."""
    stack = ExitStack()
    try:
        yield stack
    except BaseException as error:
        if not await uninterrupted(
            partial(stack.__exit__, type(error), error, error.__traceback__)
        ):
            raise
    else:
        await uninterrupted(stack.close)
