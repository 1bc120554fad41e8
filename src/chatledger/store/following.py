"""Following a reply: from its writer's memory where that is at hand, or else from the database.

The database has the last word. A follower looks at it every `poll_interval` either way, and all
followers of one repository share that look.
"""

import math
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import (
    CompoundSelect,
    Table,
    and_,
    bindparam,
    false,
    null,
    or_,
    select,
    union_all,
)

from chatledger.db.schema import deltas, messages, sessions
from chatledger.db.scope import Scope, in_chunks, now_ms
from chatledger.db.store import Database, Store, sleep, wait_for
from chatledger.errors import (
    ChatLedgerError,
    InvalidInputError,
    StorageError,
)
from chatledger.formats.shared.assembling import Deltas, sequel_key
from chatledger.models import Delta, Message
from chatledger.store.conditions import (
    VISIBLE,
    Condition,
    is_message,
    read_cursor,
    write_cursor,
)
from chatledger.store.methods import (
    BaseRepository,
    Id,
    SessionRef,
    awaited_as,
    awaited_items,
)
from chatledger.store.rows import (
    SILENCE_MS,
    by_id,
    fetch,
    fetch_by_name,
    from_stored_text,
    read_message,
    set_columns,
)
from chatledger.store.sessions import ZERO
from chatledger.store.streams import WRITERS, Progress, Seconds, read_progress

K = TypeVar("K")
V = TypeVar("V")

_IN_ONE_STATEMENT = 512  # Replies or runs. SQLite nests at most 1000 conditions.
_SHORTEST_PAUSE = 0.01  # Between deltas from memory, each of which checks all the text before it.
_LATE_PAUSE = 0.05  # Before a follower that no poll has taken tries again to make one.
_PATIENCE = 5.0  # Seconds for another's poll, whose connection or event loop may have stalled.

_c, _d, _s = messages.c, deltas.c, sessions.c


class FollowMethods(BaseRepository):
    @awaited_as(awaited_items)
    def follow_message(
        self,
        session: SessionRef,
        message_id: Id,
        *,
        cursor: str | None = None,
        poll_interval: Seconds = 0.1,
        abandoned_after: Seconds = 30,
    ) -> Iterator[Delta]:
        """Yield a reply's text and reasoning as they come. The last delta has an `end`.

        The first delta comes at once, with all that there is so far. No connection is held between
        polls. A reply that has ended gives one delta. If this repository writes the reply, its text
        comes at once, before it is saved.

        Args:
            session: The session's id or key.
            message_id: The reply.
            cursor: That of the last delta received, to go on after it. If the session is gone by
                then, that is a `NotFoundError`.
            poll_interval: Seconds between looks at the database.
            abandoned_after: Seconds without a sign of life, after which the writer counts as dead.
                Keep it well above five, the time between a writer's signs of life.
        """
        marks = read_cursor(cursor, 4) if cursor else (0, 0, 0, 0)
        follower = _Follower(session, message_id, abandoned_after, with_sequel=True)
        yield from _follow(self._store, follower, marks, poll_interval)


def follow_reply(
    store: Store, reply: Message, marks: Sequence[int], interval: float
) -> Iterator[Delta]:
    """The deltas of a run's reply, which has just been read."""
    if reply.status == "streaming":
        follower = _Follower(
            reply.session_id, reply.message_id, SILENCE_MS / 1000, with_sequel=False
        )
        yield from _follow(store, follower, marks, interval)
    else:
        yield _delta(reply, reply.text, reply.reasoning, marks, reply.status)


def _follow(
    store: Store, follower: "_Follower", marks: Sequence[int], interval: float
) -> Iterator[Delta]:
    end = store.poll(follower.look)
    looked_at, reply = time.monotonic(), follower.message
    name = store.owner, reply.session_id, reply.message_id
    writer = WRITERS.get((store.database, *name))
    if not (end or writer or store.joined):
        with suppress(StorageError):  # As on a read-only connection. The writer just saves later.
            named = is_message(reply.session_id, reply.message_id), ~_c.followed
            store.write(lambda scope: set_columns(scope, *named, followed=True))
    soon, waiter = _SHORTEST_PAUSE, None
    for poll in count():
        is_heard = writer and writer.heard.is_open and follower.is_growing and not end
        heard = writer.heard if writer and is_heard else None
        known = heard and len(heard.pieces)
        words = heard.words() if heard else (follower.text, follower.reasoning)
        delta = _delta(follower.message, words[0], words[1], marks, end)
        if end or delta.text or delta.reasoning or not poll:
            marks = read_cursor(delta.cursor, 4)
            yield delta
        if end:
            return
        # While words come from memory it keeps its place in the next poll, or each would ask alone.
        if not waiter or waiter.served_at < time.monotonic() - interval:
            waiter = Waiter[Any, Any]((*name, follower.last))
        due = looked_at + interval
        if heard:
            sleep(store, _SHORTEST_PAUSE)
            heard.listen(follower, waiter.ring, known or 0)
        elif writer and not writer.heard.is_open:  # It falls silent just before it commits its end.
            soon = min(2 * soon, interval)
            due = looked_at + soon
        seen = _REPLIES.wait(store, waiter, due - time.monotonic())
        if heard and heard.is_open and not waiter.news.done():
            continue
        if not (seen and follower.take(seen)):
            end = store.poll(follower.look)
        looked_at, waiter = time.monotonic(), None


def _delta(reply: Message, text: str, reasoning: str, marks: Sequence[int], end: Any) -> Delta:
    """What a reply's text and reasoning have gained since a cursor's `marks`."""
    text, text_mark = _rest(text, *marks[:2])
    reasoning, reasoning_mark = _rest(reasoning, *marks[2:])
    cursor, last = (
        write_cursor(*text_mark, *reasoning_mark),
        reply if end not in ("", "deleted") else None,
    )
    return Delta(reply.message_id, text, reasoning, cursor, end, last)


def _rest(whole: str, length: int, checksum: int) -> tuple[str, tuple[int, int]]:
    """What follows the text that a cursor stands for: nothing, if an edit has replaced that."""
    if len(whole) <= length or zlib.crc32(whole[:length].encode()) != checksum:
        return "", (length, checksum)
    return whole[length:], (len(whole), zlib.crc32(whole[length:].encode(), checksum))


class _Follower:
    """A reply's text so far. While that grows by batches, only the new ones are read."""

    message: Message

    def __init__(
        self, session: int | str, message_id: int, abandoned_after: float, *, with_sequel: bool
    ) -> None:
        self.text = self.reasoning = ""
        self._with_sequel = with_sequel
        self._named = session, message_id
        self._patience_ms = abandoned_after * 1000
        self._gathered, self.last = Deltas(), 0
        self._seen: object = None
        self.is_growing = False  # Whether all its text is in batches, as its writer gave it.

    def look(self, scope: Scope) -> Any:
        """Catch up, and return how the reply has ended, if it has."""
        if self._seen is None:
            self.message = read_message(scope, *self._named, include_deleted=True, load_media=True)
            self._seen = ()
        # The last known batch is read again: if it has gone, the text has moved into the row.
        progress = read_progress(scope, self.message, self.last)
        if not progress or progress.deleted_at:
            return self._deleted()
        is_silent = now_ms() - progress.updated_at > self._patience_ms
        is_live = progress.status == "streaming" and not is_silent
        self.is_growing = is_live and not progress.usage_stale
        if self.take(progress):
            return ""
        self._seen = progress
        return self._read_whole(scope, is_silent)

    def take(self, progress: Progress) -> bool:
        """Catch up from a reply's progress alone. False if that takes a look at its row."""
        if progress.status != "streaming" or now_ms() - progress.updated_at > self._patience_ms:
            return False
        if progress.batches and not progress.usage_stale:
            self._gather(progress.batches)
            return True
        return progress == self._seen or (progress.is_blank and not self.last)

    def _gather(self, batches: dict[int, str]) -> None:
        if new := [batch for seq, batch in batches.items() if seq > self.last]:
            for batch in new:
                self._gathered.add_batch(batch)
            fields, self.last = self._gathered.fields(), max(batches)
            self.text, self.reasoning = fields["content"], fields["reasoning_content"]

    def _read_whole(self, scope: Scope, is_silent: bool) -> str:
        session_id, message_id = self.message.session_id, self.message.message_id
        found = fetch(scope, by_id(False), session=session_id, wanted=message_id)
        if not found or found[0].deleted_at:
            return self._deleted()
        self.message = found[0]
        said = [m for m in (self.message, *self._sequel(scope)) if m.role == self.message.role]
        self.text = "\n".join(filter(None, (message.text for message in said)))
        self.reasoning = "\n".join(filter(None, (message.reasoning for message in said)))
        if self.message.status == "streaming":
            return "abandoned" if is_silent else ""
        return self.message.status

    def _sequel(self, scope: Scope) -> Iterator[Message]:
        for number in count(1) if self._with_sequel and self.message.status == "complete" else ():
            key = sequel_key(self.message.message_id, number)
            found = fetch_by_name(scope, self.message.session_id, [key], locked=False).values()
            if not found:
                return
            yield from (message for message in found if not message.deleted_at)

    def _deleted(self) -> str:
        self.text = self.reasoning = ""
        return "deleted"


@dataclass(eq=False)
class Waiter(Generic[K, V]):
    """A follower that waits for the news of `key`. Its bell also rings for news from elsewhere."""

    key: K
    news: Future[V | None] = field(default_factory=Future)
    bell: Future[None] = field(default_factory=Future)
    is_listed: bool = False
    served_at: float = math.inf

    def ring(self) -> None:
        with suppress(InvalidStateError):
            self.bell.set_result(None)

    def serve(self, news: V | None) -> None:
        with suppress(InvalidStateError):
            self.news.set_result(news)
            self.served_at = time.monotonic()
        self.ring()


class SharedPoll(Generic[K, V]):
    """The first follower whose time is up asks the database for all who wait with it.

    One poll runs at a time, for all who are listed once it has a connection. So in a busy process
    each serves more followers, and polls do not pile up.
    """

    def __init__(self, read: Callable[[Scope, list[K]], dict[K, V]]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._waiting: WeakKeyDictionary[Database, WeakSet[Waiter[K, V]]] = WeakKeyDictionary()
        self._began_at: WeakKeyDictionary[Database, float] = WeakKeyDictionary()

    def wait(self, store: Store, waiter: Waiter[K, V], seconds: float) -> V | None:
        """What the database says within about so many seconds. None if the caller must look.

        It is also None if the bell rang early. Then the waiter has no news, and may wait again.
        """
        if store.joined:  # It would hold its connection, and might never see the writer's commits.
            raise InvalidInputError("what is in progress cannot be followed in a transaction")
        with self._lock:
            waiting = self._waiting.setdefault(store.database, WeakSet())
            if not waiter.is_listed:
                waiting.add(waiter)
                waiter.is_listed = True
        if not waiter.news.done():
            wait_for(waiter.bell, max(seconds, 0), store.database.is_async)
            if seconds > 0 and waiter.bell.done() and not waiter.news.done():
                waiter.bell = Future()
                return None
        while waiter in waiting:
            if self._may_poll(store.database):
                self._poll(store, waiting)
            else:
                wait_for(waiter.news, _LATE_PAUSE, store.database.is_async)
        wait_for(waiter.news, _PATIENCE, store.database.is_async)
        waiter.serve(None)
        return waiter.news.result()

    def _may_poll(self, database: Database) -> bool:
        """One at a time, but for a poll that has stalled."""
        with self._lock:
            now = time.monotonic()
            if is_free := now - self._began_at.get(database, -math.inf) > _PATIENCE:
                self._began_at[database] = now
            return is_free

    def _poll(self, store: Store, waiting: WeakSet[Waiter[K, V]]) -> None:
        found: dict[K, V] = {}

        @cache  # They are taken once, as late as can be, and also if no connection is had.
        def served() -> list[Waiter[K, V]]:
            with self._lock:
                waiting.difference_update(taken := list(waiting))
            return taken

        def read(scope: Scope) -> None:
            for some in in_chunks(list({waiter.key for waiter in served()}), _IN_ONE_STATEMENT):
                found.update(self._read(scope, list(some)))

        try:
            # Each then looks for itself, so that a fault reaches only those it concerns.
            with suppress(ChatLedgerError):
                store.poll(read)
        finally:
            self._began_at.pop(store.database, None)
            for waiter in served():
                waiter.serve(found.get(waiter.key))


def any_of(table: Table, count: int, *names: str, more: str = "") -> Condition:
    """The rows with one of so many keys, as `numbered` gives them. `more` is a lower bound."""

    def one(number: int) -> Condition:
        same = [table.c[name] == bindparam(f"k{i}_{number}") for i, name in enumerate(names)]
        return and_(*same, *[table.c[more] >= bindparam(f"k{len(names)}_{number}")] if more else [])

    return or_(*map(one, range(count)))


def numbered(keys: Sequence[tuple[Any, ...]]) -> tuple[int, dict[str, Any]]:
    """A count for `any_of`, and its parameters. Counts are powers of two, so statements are few."""
    count = 1 << (len(keys) - 1).bit_length()
    padded = enumerate([*keys, *[keys[0]] * (count - len(keys))])
    return count, {f"k{i}_{number}": value for number, key in padded for i, value in enumerate(key)}


@cache
def _news_of(count: int) -> CompoundSelect[Any]:
    """Rows of owner, session, message and number. A batch's number is above 0, and has its body.

    The reply's own row has its `updated_at`, and whether it is blank.
    """
    reply, none = ("owner", "session_id", "message_id"), ZERO
    is_growing = _c.status == "streaming", ~_c.usage_stale, _c.finish_reason == "", VISIBLE
    is_blank = and_(_c.content == "", _c.reasoning_content == "", _c.parts.is_(None))
    return union_all(
        select(*_d[reply], _d.seq, none, false(), _d.body).where(
            any_of(deltas, count, *reply, more="seq")
        ),
        select(*_c[reply], none, _c.updated_at, is_blank, null()).where(
            any_of(messages, count, *reply), *is_growing
        ),
        select(*_s[reply[:2]], none, none, none, false(), null()).where(
            any_of(sessions, count, *reply[:2]), _s.deleted_at + ZERO == ZERO
        ),
    )


def _read_replies(scope: Scope, keys: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], Progress]:
    """The progress of those replies that nobody has ended, edited or deleted."""
    count, parameters = numbered(keys)
    rows: dict[tuple[Any, ...], dict[int, Any]] = defaultdict(dict)
    for *reply, seq, updated_at, is_blank, body in scope.execute(_news_of(count), **parameters):
        text = body and from_stored_text(replace(scope, owner=reply[0]), body)
        rows[tuple(reply)][seq] = text if seq else (updated_at, bool(is_blank))
    found = {}
    for key in keys:
        if 0 in (own := rows[key[:3]]) and rows[*key[:2], 0]:
            batches = {seq: own[seq] for seq in sorted(own) if seq >= max(key[3], 1)}
            found[key] = Progress("streaming", False, 0, own[0][0], batches, own[0][1])
    return found


_REPLIES = SharedPoll(_read_replies)
