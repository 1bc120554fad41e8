"""Searching messages: through the index in the sessions that it holds, by a scan in the others.

No statement here joins tables, so no planner can turn a search into a scan per session.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from sqlalchemy import Select, and_, bindparam, case, false, or_, select

from chatledger.db.schema import messages, search_terms, sessions
from chatledger.db.scope import (
    PLAIN_INDEX,
    Scope,
    change_keys,
    in_session,
    owned,
    refuse_without_keys,
    sealer_of,
)
from chatledger.errors import InvalidInputError
from chatledger.models import Message, Page, SearchHit
from chatledger.models.messages import MAX_INT64, Owner, Role, Text
from chatledger.store import words
from chatledger.store.citus import follow_sessions
from chatledger.store.conditions import (
    VISIBLE,
    Condition,
    cursor_codec,
    is_message,
    of_session,
    precedes,
)
from chatledger.store.media import with_media
from chatledger.store.methods import BaseRepository, PageSize, SessionRef, operation
from chatledger.store.rows import (
    INLINE_BYTES,
    SELECT_MESSAGES,
    SELECT_TEXT,
    fetch,
    pages,
    to_text,
)
from chatledger.store.sessions import (
    ZERO,
    SessionRow,
    find_session,
    opened,
    session_ids,
    to_session,
)
from chatledger.store.sidebar import owners_with

_Rank = tuple[int, ...]  # Hits are sorted by these three, highest first.
_RANK = "created_at", "session_id", "message_id"
_Roles = Annotated[Sequence[Role], Field(min_length=1)]

_BATCH_SIZE = 200
_LONGEST_IN_A_BATCH = 256 * 1024
# Up to here, a session's own entries are read: the index would give those of all its owner's.
_SHORT_SESSION = 2000


class SearchMethods(BaseRepository):
    @operation
    def search(
        self,
        query: Annotated[Text, Field(max_length=1000)],
        *,
        session: SessionRef | None = None,
        roles: _Roles = ("user", "assistant"),
        limit: PageSize = 20,
        cursor: str | None = None,
        load_media: bool = True,
        owner_prefix: Owner | None = None,
    ) -> Page[SearchHit]:
        """Messages whose visible text has every word and "quoted phrase" of `query`, newest first.

        Case is ignored and nothing else is syntax. Compacted messages are found, deleted ones
        never. `roles` says whose messages to search; a summary counts as the system's, whatever
        its role. `load_media` is as in `list_messages`. `owner_prefix` covers every owner whose
        name starts with that text; an owner's view refuses it.
        """
        if owner_prefix is not None:
            self._store.refuse_if_owner_view()
            if session:
                raise InvalidInputError("a session belongs to one owner; leave out `owner_prefix`")
        read, write = cursor_codec(across_owners=owner_prefix is not None)
        below, phrases = read(cursor, len(_RANK)) if cursor else (), words.phrases_of(query)

        def find(scope: Scope) -> Page[SearchHit]:
            within = find_session(scope, session) if session else None
            if not phrases:
                return Page([], None)
            keys = refuse_without_keys(scope) if scope.has_table(search_terms.name) else None
            search = _Search(scope, phrases, tuple(roles), within, below, limit + 1, keys)
            hits = search.hits() if owner_prefix is None else search.across(owner_prefix)
            if load_media:
                _load_media(scope, hits[:limit])
            more = write(*_key_of(hits[limit - 1])) if len(hits) > limit else None
            return Page(hits[:limit], more)

        return self._store.scan(find)

    @operation
    def enable_search_index(self) -> int:
        """Switch on the database's full-text index for all owners, and fill it.

        Runs beside live traffic, a session at a time, and can be run again. Returns how many
        sessions it indexed. `search` finds the same with or without the index.
        """
        store = self._store
        store.refuse_if_owner_view()
        is_encrypted = store.write(refuse_without_keys)
        if not store.read(Scope.has_table, search_terms.name):
            store.alter(_create_table)
            if is_encrypted:
                store.write(change_keys, drop=[PLAIN_INDEX])
        return sum(
            owner.write(_backfill, session_id)
            for owner in store.each_owner(all_owners=True)
            for session_id in session_ids(owner, ~sessions.c.indexed)
        )


def _create_table(scope: Scope) -> None:
    with scope.dialect.migration_lock(scope):
        if not scope.has_table(search_terms.name):
            scope.dialect.create_search_table(scope)
            follow_sessions(scope)


def _backfill(scope: Scope, session_id: int) -> bool:
    unindexed = in_session(sessions, session_id), ~sessions.c.indexed
    if not scope.execute(sessions.update().where(*unindexed).values(indexed=True)).rowcount:
        return False
    refuse_without_keys(scope)
    # An upgrade by a SQL script takes sessions out of the index, but cannot delete their entries.
    scope.execute(search_terms.delete().where(in_session(search_terms, session_id)))
    for page in pages(scope, of_session(session_id), locked=True, load_media=False):
        words.index_messages(scope, [message for message, _ in page])
    return True


# Built once: building a statement takes longer than running it.
_UNINDEXED = select(sessions.c.session_id).where(
    owned(sessions), sessions.c.indexed == false(), sessions.c.deleted_at + ZERO == ZERO
)
_HAS_ROLE = case((messages.c.is_summary, "system"), else_=messages.c.role).in_(bindparam("roles"))
_TEXTS = (
    SELECT_TEXT.add_columns(messages.c.status, *messages.c[_RANK])
    .where(owned(messages), VISIBLE, _HAS_ROLE, messages.c.session_id.in_(bindparam("ids")))
    .execution_options(yield_per=500)
)
_HOMES = select(sessions).where(owned(sessions), sessions.c.session_id.in_(bindparam("ids")))


@lru_cache(maxsize=32)
def _short_messages(count: int) -> Select[Any]:
    named = (is_message(bindparam(f"session{n}"), bindparam(f"message{n}")) for n in range(count))
    return SELECT_MESSAGES.where(or_(*named), INLINE_BYTES <= _LONGEST_IN_A_BATCH)


class _Search(NamedTuple):
    scope: Scope
    phrases: Sequence[words.Phrase]
    roles: tuple[Role, ...]
    within: SessionRow | None
    below: tuple[Any, ...]  # Only what ranks lower, unless this is empty.
    wanted: int
    keys: set[str] | None  # The database's list of them, if it has an index.

    def hits(self) -> list[SearchHit]:
        """The highest hits of the scope's owner, without their media."""
        # The scan goes first, so that a session indexed meanwhile is seen twice and not missed.
        unread: list[_Rank] = []
        scanned = heapq.nlargest(self.wanted, self._read_through(unread))
        merged = heapq.merge(scanned, sorted(unread, reverse=True), self._look_up(), reverse=True)
        candidates = (rank for rank, _ in groupby(merged))
        hits: list[SearchHit] = []
        size = min(self.wanted, _BATCH_SIZE)
        while len(hits) < self.wanted and (batch := list(islice(candidates, size))):
            hits += islice(self._confirmed(batch), self.wanted - len(hits))
            size = min(size * 2, _BATCH_SIZE)
        return hits

    def across(self, prefix: str) -> list[SearchHit]:
        """`hits` by `_key_of`, for each owner in turn: the index hashes a word with its owner."""

        def of(owner: str) -> list[SearchHit]:
            rank = self.below[:-1]
            bound = _just_above(rank) if rank and owner < self.below[-1] else rank
            return self._replace(scope=replace(self.scope, owner=owner), below=bound).hits()

        found = chain.from_iterable(map(of, owners_with(self.scope, prefix)))
        return heapq.nlargest(self.wanted, found, key=_key_of)

    def _read_through(self, unread: list[_Rank]) -> Iterator[_Rank]:
        """Yields what matches, and adds to `unread` the long rows and the replies in progress."""
        scope, unindexed = self.scope, _UNINDEXED
        if self.within:
            unindexed = unindexed.where(sessions.c.session_id == self.within.session_id)
        ids, sealer = sorted(scope.scalars(unindexed)), sealer_of(scope)
        for start in range(0, len(ids), _BATCH_SIZE):
            batch = ids[start : start + _BATCH_SIZE]
            with scope.execute(_TEXTS, ids=batch, roles=self.roles) as rows:
                for content, parts, status, *rank in rows:
                    if self.below and tuple(rank) >= self.below:
                        continue
                    if status == "streaming" or (text := to_text(sealer, content, parts)) is None:
                        unread.append(tuple(rank))
                    elif words.matches(text, self.phrases):
                        yield tuple(rank)

    def _look_up(self) -> Iterator[_Rank]:
        """One statement asks under all keys, so that `reencrypt` can move no entry out of sight."""
        if self.keys is None:
            return
        found = self._has_terms(words.terms_to_look_up(self.scope, self.phrases, self.keys))
        rank = tuple(search_terms.c[_RANK])
        query = select(*rank).where(found).order_by(*(column.desc() for column in rank))
        below, size = self.below, _BATCH_SIZE
        while True:
            page = query.where(precedes(rank, below)) if below else query
            ranks = [tuple(row) for row in self.scope.execute(page.limit(size))]
            yield from ranks
            if len(ranks) < size:
                return
            below, size = ranks[-1], size * 4

    def _has_terms(self, any_of: list[list[str]]) -> Condition:
        within, c = self.within, search_terms.c
        if within and within.last_position <= _SHORT_SESSION:
            has_all = (and_(*map(c.terms.contains, terms)) for terms in any_of)
            return in_session(search_terms, within.session_id) & or_(*has_all)
        found = self.scope.dialect.has_terms(self.scope, any_of)
        return found & (c.session_id + ZERO == within.session_id) if within else found

    def _confirmed(self, ranks: Sequence[_Rank]) -> Iterator[SearchHit]:
        """The candidates that are wanted and really match: the index knows only hashes of words."""
        scope = self.scope
        rows = scope.execute(_HOMES, ids=list({session_id for _, session_id, _ in ranks}))
        homes = {
            r.session_id: to_session(opened(scope, r)._mapping) for r in rows if not r.deleted_at
        }
        ids: dict[str, Any] = {}
        for n, (_, session_id, message_id) in enumerate(ranks):
            ids[f"session{n}"], ids[f"message{n}"] = session_id, message_id
        short = fetch(scope, _short_messages(len(ranks)), load_media=False, **ids)
        known = {(m.session_id, m.message_id): m for m in short}
        for _, session_id, message_id in ranks:
            if session_id not in homes:
                continue
            m = known.get((session_id, message_id)) or self._long_message(session_id, message_id)
            if m and self._is_wanted(m) and words.matches(m.text, self.phrases):
                line = words.snippet(m.text, self.phrases[0])
                yield SearchHit(session=homes[session_id], message=m, snippet=line, aside=m.aside)

    def _is_wanted(self, message: Message) -> bool:
        role = "system" if message.is_summary else message.role
        return role in self.roles and not message.deleted_at

    def _long_message(self, session_id: int, message_id: int) -> Message | None:
        """These are read one at a time, and only until the page is full."""
        query = SELECT_MESSAGES.where(is_message(session_id, message_id), _HAS_ROLE)
        return next(iter(fetch(self.scope, query, load_media=False, roles=self.roles)), None)


def _key_of(hit: SearchHit) -> tuple[Any, ...]:
    """A hit's rank, and then its owner."""
    return *(getattr(hit.message, name) for name in _RANK), hit.session.owner


def _just_above(rank: _Rank) -> _Rank:
    """The lowest bound that a rank is below; empty if there is none."""
    if rank and rank[-1] == MAX_INT64:
        higher = _just_above(rank[:-1])
        return higher and (*higher, 0)
    return rank and (*rank[:-1], rank[-1] + 1)


def _load_media(scope: Scope, hits: list[SearchHit]) -> None:
    for owner in {hit.session.owner for hit in hits}:
        own = [hit for hit in hits if hit.session.owner == owner]
        loaded = with_media(replace(scope, owner=owner), (hit.message for hit in own))
        for hit, message in zip(own, loaded, strict=True):
            vars(hit)["message"] = message
