"""The asynchronous repository: the synchronous one's code, run in a greenlet on an async driver."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Concatenate, Self

from sqlalchemy import URL
from sqlalchemy.util.concurrency import await_only

from chatledger.db.scope import MAX_APPEND_BYTES, MAX_APPEND_MESSAGES, Price, Settings
from chatledger.db.threads import exit_stack, interruptible
from chatledger.errors import InvalidInputError
from chatledger.models import Embedder
from chatledger.repository import Methods, Repository
from chatledger.store.methods import Awaited, P, R

if TYPE_CHECKING:
    from obstore.store import ObjectStore
    from opentelemetry.trace import TracerProvider
    from sqlalchemy.ext.asyncio import (
        AsyncConnection,
        AsyncEngine,
        AsyncSession,
        async_scoped_session,
    )


class AsyncRepository(Methods, Awaited):
    """`Repository` with every call awaited, given a URL or the host's own `AsyncEngine`."""

    def __init__(
        self,
        database: "str | URL | AsyncEngine",
        *,
        schema: str | None = None,
        pgbouncer: bool = False,
        price: Price | None = None,
        media: "str | ObjectStore | None" = None,
        keys: Sequence[bytes] | None = None,
        embedder: Embedder | None = None,
        max_append_messages: int = MAX_APPEND_MESSAGES,
        max_append_bytes: int = MAX_APPEND_BYTES,
        tracing: "bool | TracerProvider" = False,
    ) -> None:
        settings = Settings.of(price, media, keys, max_append_messages, max_append_bytes, embedder)
        source = getattr(database, "sync_engine", database)
        self._open(source, schema, pgbouncer, tracing, settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def using(
        self, connection: "AsyncConnection | AsyncSession | async_scoped_session[Any]"
    ) -> Self:
        """A view that works in the host's transaction and never commits it."""
        host: Any = connection() if callable(connection) else connection
        for inner in ("sync_connection", "sync_session"):
            if synchronous := getattr(host, inner, None):
                return self._joining(synchronous)
        raise InvalidInputError("using() takes a started AsyncConnection or an AsyncSession")

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Self]:
        """A view whose calls are committed together when the block ends without an error."""
        async with exit_stack() as stack:
            yield await interruptible(lambda: stack.enter_context(self._transaction()))

    async def close(self) -> None:
        """Close the connections that this repository opened. A host's engine is left alone.

        A later call, or a follower that is still running, opens new ones.
        """
        await interruptible(self._close)

    async def run_sync(
        self,
        function: Callable[Concatenate[Repository, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Call `function` with a `Repository` that has this one's owner and connections.

        Its calls leave the event loop free while they wait, so code that was written for a
        `Repository` serves here too. That repository works only until `function` returns.
        """
        view = object.__new__(_Synchronous)
        vars(view).update(vars(self), _is_view=True)
        return await interruptible(lambda: function(view, *args, **kwargs))


class _Synchronous(Repository):
    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Its end is awaited, so that no cancellation can break off a commit or a rollback."""
        ending = AsyncExitStack()
        try:
            yield await_only(ending.enter_async_context(exit_stack())).enter_context(
                self._transaction()
            )
        except BaseException as error:
            await_only(ending.__aexit__(type(error), error, error.__traceback__))
            raise
        await_only(ending.aclose())
