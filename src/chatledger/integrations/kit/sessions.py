"""Reading and writing sessions, on either kind of repository."""

import asyncio
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    Embedder,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Run,
    Session,
    TransientError,
)
from chatledger.context.pairing import answered_calls
from chatledger.formats.shared.notes import PLACEHOLDER

R = TypeVar("R")
_LOCK_ATTEMPTS = 3


def check_repository(given: object) -> None:
    """Refuse anything but a `Repository` or an `AsyncRepository`."""
    if not isinstance(given, Repository | AsyncRepository):
        raise InvalidInputError("expected a Repository or an AsyncRepository")


def database_of(repository: Repository | AsyncRepository) -> object:
    """An object that all views of one repository share, to key a `WeakKeyDictionary` with."""
    return repository._store.database


def embedder_of(repository: Repository | AsyncRepository) -> Embedder | None:
    """The `embedder` that the repository was given."""
    return repository._store.database.settings.embedder


def embed(repository: Repository, texts: Sequence[str]) -> list[list[float]]:
    """Unit vectors from the repository's embedder, whether that is sync or async."""
    return repository._embed(texts)


def in_transaction(repository: Repository | AsyncRepository) -> bool:
    """Whether this is a view from `using` or `transaction`, which serves one caller at a time."""
    return repository._store.joined is not None


def append(
    repository: Repository,
    session: int | str,
    messages: Sequence[ChatMessage | Message],
    run: Run | None = None,
    **options: Any,
) -> list[Message]:
    """Append, all or none. Frameworks never create a session, so the first write to a key does.

    `options` go to `Repository.append`. With any, the session must exist, and is written to even
    if there are no messages. A `run` whose session is gone raises `ConflictError`, so that what
    was erased does not come back.
    """
    if not (messages or options):
        return []
    try:
        target = run.session_id if run and isinstance(session, str) else session
        return repository.append(target, *messages, run=run, **options)
    except NotFoundError:
        if isinstance(session, int) or options:
            raise
        if run:
            raise ConflictError(f"session {session!r} was deleted after this run began") from None
        return repository.append(repository.get_or_create_session(session).session_id, *messages)


def latest(
    repository: Repository,
    session: int | str,
    last: int | None,
    convert: Callable[[list[Message]], list[R]],
) -> list[R]:
    """The `last` values that `convert` makes of the active messages, or all of them."""
    if last is None:
        return convert(repository.list_messages(session))
    size = min(last + 4, 2**31)  # A few more, so that one read is usually enough.
    while last:
        rows = repository.list_messages(session, last=size)
        values = convert(rows)
        if len(rows) < size or len(values) > last:  # The first may lack some of its rows.
            return values[-last:]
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


@contextmanager
def locked(repository: Repository, session: int | str) -> Iterator[Repository]:
    """A transaction that holds a session's lock.

    If the database is busy, taking the lock is tried three times, or once inside a transaction.
    """
    for attempt in count(1):
        try:
            with ExitStack() as taking:
                transaction = taking.enter_context(repository.transaction())
                transaction.set_state(session, {})
                holding = taking.pop_all()
            break
        except TransientError:
            if attempt == _LOCK_ATTEMPTS or in_transaction(repository):
                raise
    with holding:
        yield transaction


def free_key(transaction: Repository, key: str) -> None:
    """Take a key from a soft-deleted session, since a framework may use a deleted id again."""
    with suppress(NotFoundError):
        holder = transaction.get_session(key, include_deleted=True)
        if holder.deleted_at:
            transaction.restore_session(holder.session_id)
            transaction.update_session(holder.session_id, key=f"deleted-{holder.session_id}")
            transaction.delete_session(holder.session_id)


def open_session(repository: Repository, key: str, **fields: Any) -> Session:
    """`get_or_create_session`, for a key that a soft-deleted session may still hold."""
    with suppress(ConflictError):
        return repository.get_or_create_session(key, **fields)
    with repository.transaction() as transaction:
        free_key(transaction, key)
    return repository.get_or_create_session(key, **fields)


async def awaited(
    function: Callable[..., R], repository: Repository | AsyncRepository, *args: Any, **options: Any
) -> R:
    """Call `function(repository, ...)` without blocking the event loop."""
    if isinstance(repository, AsyncRepository):
        return await repository.run_sync(function, *args, **options)
    return await asyncio.to_thread(function, repository, *args, **options)


# Long histories

LONG = 50  # A history of fewer messages is read sooner than it is checked.


def edition_of(repository: Repository, session: int | str) -> tuple[Session, int]:
    """A session and its edition, a number that changes with every write but one to its end.

    Check what you cache by that and the session's id. A version is not enough, since it can come
    round again after a restore or a rollback.
    """
    return repository._get_edition(session)


class _Known(NamedTuple):
    """A session's converted messages up to the one `after`, pickled so that none is shared.

    `following` is the id and time of the next one. An append leaves the edition as it is, so only
    that tells of appends which the database has lost, as in a failover. `ids` are those of the
    calls, and of the values that are JSON items.
    """

    session_id: int
    edition: int
    after: int = 0
    following: tuple[int, int] = (0, 0)
    chunks: tuple[bytes, ...] = ()
    ids: frozenset[str] = frozenset()
    size: int = 1000

    def goes_on_with(self, rows: list[Message]) -> bool:
        """Whether these come next, and no call, result or item of theirs is tied to one before."""
        first = [(row.message_id, row.created_at) for row in rows[:1]]
        is_new = self.ids.isdisjoint(_named_in(rows, _ID_KEYS))
        return first == [self.following] and is_new and _stand_alone(rows)


_ID_KEYS, _REFERRING_KEYS = ("id", "call_id"), ("caller_id", "approval_request_id")


def _stand_alone(rows: list[Message]) -> bool:
    """Whether the calls and items that these messages refer to are all among them."""
    has_calls = sum(row.role == "tool" for row in rows) == len(answered_calls(rows))
    return has_calls and _named_in(rows, _REFERRING_KEYS) <= _named_in(rows, _ID_KEYS)


def _named_in(rows: list[Message], keys: Sequence[str]) -> set[str]:
    """The ids of these messages' calls, and those under such keys in a provider's items."""
    calls = [call for row in rows for call in row.tool_calls]
    blocks = [part.data for row in rows for part in row.parts if part.type == "opaque"]
    notes = [row.extras for row in rows] + [call.extras for call in calls]
    return {*(call.id for call in calls), *_ids_in([notes, blocks], keys)}


def _ids_in(value: object, keys: Sequence[str]) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _item_ids([value], keys)
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _ids_in(inner, keys)


def _item_ids(values: Sequence[object], keys: Sequence[str] = _ID_KEYS) -> list[str]:
    found = (item.get(key) for item in values if isinstance(item, dict) for key in keys)
    return [name for name in found if isinstance(name, str) and name != PLACEHOLDER]


def remembered(
    repository: Repository,
    session: int | str,
    kind: Hashable,
    convert: Callable[[list[Message]], list[R]],
) -> list[R]:
    """What `convert` makes of all active messages. `kind` tells one conversion from another.

    Of a long history, only the last turns are read, as long as it has only been appended to, by
    whichever process. The database is asked that each time. `convert` must give the same for a
    question and all after it, with or without the turns before, unless they share an id.
    """
    if in_transaction(repository):  # What it sees may yet be rolled back.
        return convert(repository.list_messages(session))
    cache, name = repository._store.database.cache, (remembered, kind, repository.owner, session)
    known: _Known | None = cache.get(name)
    rows: list[Message] = []
    try:
        if known:
            with suppress(NotFoundError):
                rows = repository.list_messages(session, after=known.after)
        elif len(rows := repository.list_messages(session, limit=LONG)) < LONG:
            return convert(rows)
        # After those rows, so that it vouches for them too; and before any that are to be kept.
        found, edition = edition_of(repository, session)
    except NotFoundError:
        cache.pop(name)
        raise
    goes_on = known and known[:2] == (found.session_id, edition) and known.goes_on_with(rows)
    values = convert(rows) if goes_on else []
    # An encoder keeps ids unique, which it can do only with all of them in view.
    if not (known and goes_on and known.ids.isdisjoint(_item_ids(values))):
        cache.pop(name)
        known, rows = _Known(found.session_id, edition), repository.list_messages(found.session_id)
        values = convert(rows)
    if (kept := _extended(known, rows, values, convert)).chunks:
        cache.put(name, kept, kept.size)
    return [value for chunk in known.chunks for value in pickle.loads(chunk)] + values


def _extended(
    known: _Known, rows: list[Message], values: list[R], convert: Callable[[list[Message]], list[R]]
) -> _Known:
    """`known`, with the `values` of all the rows before their last question."""
    starts = (
        n
        for n in reversed(range(1, len(rows)))
        if (rows[n - 1].role, rows[n].role) == ("assistant", "user") and not rows[n - 1].tool_calls
    )
    if not (start := next(starts, 0)) or any(row.status == "streaming" for row in rows[:start]):
        return known
    if not _stand_alone(rows[start:]):  # Converted by themselves, they would warn of a loss.
        return known
    try:
        chunk = pickle.dumps(earlier := values[: len(values) - len(convert(rows[start:]))])
    except (pickle.PicklingError, AttributeError, TypeError):  # As for a host's local class.
        return known
    ids = {*_item_ids(earlier), *(call.id for row in rows[:start] for call in row.tool_calls)}
    return known._replace(
        after=rows[start - 1].message_id,
        following=(rows[start].message_id, rows[start].created_at),
        chunks=(*known.chunks, chunk),
        ids=known.ids.union(ids),
        size=known.size + len(chunk) + sum(100 + len(name) for name in ids),
    )
