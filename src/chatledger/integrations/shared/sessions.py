"""The integrations' calls on a repository. Each is written once, for a `Repository`."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from chatledger import (
    AsyncRepository,
    ChatMessage,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Session,
)

R = TypeVar("R")


def check_repository(given: object) -> None:
    if not isinstance(given, Repository | AsyncRepository):
        raise InvalidInputError("expected a Repository or an AsyncRepository")


def append(
    repository: Repository, session: int | str, messages: Sequence[ChatMessage | Message]
) -> list[Message]:
    """Frameworks never create a session, so the first write to a key does."""
    try:
        return repository.append(session, *messages) if messages else []
    except NotFoundError:
        if isinstance(session, int):
            raise
    return repository.append(repository.get_or_create_session(session).session_id, *messages)


def first_read(count: int) -> int:
    """The rows to ask for, for `count` values: a few more, so that one read is usually enough."""
    return min(count + 4, 2**31)


def latest(
    repository: Repository,
    session: int | str,
    count: int | None,
    convert: Callable[[list[Message]], list[R]],
) -> list[R]:
    """The last `count` values that `convert` makes of the active messages, or all of them."""
    if count is None:
        return convert(repository.list_messages(session))
    size = first_read(count)
    while count:
        rows = repository.list_messages(session, last=size)
        values = convert(rows)
        if len(rows) < size or len(values) > count:  # The first may lack some of its rows.
            return values[-count:]
        size *= 4
    return []


def each_session(repository: Repository, **filters: Any) -> Iterator[Session]:
    """All that `list_sessions` finds, page after page."""
    cursor = None
    while True:
        page = repository.list_sessions(cursor=cursor, **filters)
        yield from page.items
        if not (cursor := page.next_cursor):
            return


def free_key(transaction: Repository, key: str) -> None:
    """Take a key from a soft-deleted session, since a framework may use a deleted id again."""
    with suppress(NotFoundError):
        holder = transaction.get_session(key, include_deleted=True)
        if holder.deleted_at:
            transaction.restore_session(holder.session_id)
            transaction.update_session(holder.session_id, key=f"deleted-{holder.session_id}")
            transaction.delete_session(holder.session_id)


async def awaited(
    function: Callable[..., R], repository: Repository | AsyncRepository, *args: Any, **options: Any
) -> R:
    """Call `function(repository, ...)` without blocking the event loop."""
    if isinstance(repository, AsyncRepository):
        return await repository.run_sync(function, *args, **options)
    return await asyncio.to_thread(function, repository, *args, **options)
