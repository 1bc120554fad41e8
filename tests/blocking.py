"""Lets one test, written as blocking code, drive `AsyncRepository` as well."""

import asyncio
import inspect
import threading
from contextlib import AbstractAsyncContextManager, contextmanager

from chatledger import AsyncLiveRun, AsyncMessageStream, AsyncRepository


@contextmanager
def background_loop():
    """A function that runs an awaitable on a loop in another thread, and waits for it."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def wait_for(awaitable):
        return await awaitable

    try:
        yield lambda awaitable: asyncio.run_coroutine_threadsafe(wait_for(awaitable), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Blocking:
    """Wraps an async object so that its calls, and those of the views that it returns, block."""

    def __init__(self, wrapped, run):
        vars(self).update(wrapped=wrapped, run=run)

    def __getattr__(self, name):
        attribute = getattr(self.wrapped, name)
        if not callable(attribute):
            return attribute
        return lambda *args, **kwargs: self._resolve(attribute(*_bare(args), **kwargs))

    def __setattr__(self, name, value):
        setattr(self.wrapped, name, value)

    def __enter__(self):
        return self._resolve(self.wrapped.__aenter__())

    def __exit__(self, *error):
        return self.run(self.wrapped.__aexit__(*error))

    def _resolve(self, result):
        if inspect.iscoroutine(result):
            result = self.run(result)
        if inspect.isasyncgen(result):
            return iter(lambda: self.run(anext(result, None)), None)
        if isinstance(
            result,
            AsyncRepository | AsyncMessageStream | AsyncLiveRun | AbstractAsyncContextManager,
        ):
            return Blocking(result, self.run)
        return result


def _bare(args):
    return [arg.wrapped if isinstance(arg, Blocking) else arg for arg in args]
