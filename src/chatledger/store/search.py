"""Searching messages.

Switching the full-text index on.

Finding messages: through the index in the sessions that it holds, by a scan in the others.

No statement here joins tables, so no planner can turn a search into a scan per session.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import Annotated, Any

from pydantic import Field
from sqlalchemy import Select, and_, bindparam, false, or_, select

from chatledger.db.schema import messages, search_terms, sessions
from chatledger.db.scope import Scope, in_session, owned, refuse_without_keys, sealer_of
from chatledger.errors import InvalidInputError
from chatledger.models import Message, Page, SearchHit
from chatledger.models.messages import MAX_INT64, Owner, Text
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
    fetch_by_name,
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
from chatledger.store.words import index_messages, word_hashes


class SearchMethods(BaseRepository):
    @operation
    def search(
        self,
        query: Annotated[Text, Field(max_length=1000)],
        *,
        session: SessionRef | None = None,
        limit: PageSize = 20,
        cursor: str | None = None,
        load_media: bool = True,
        owner_prefix: Owner | None = None,
    ) -> Page[SearchHit]:
        """Messages whose visible text has every word and "quoted phrase" of `query`, newest first.

        Case is ignored and nothing else is syntax. Compacted messages are found, deleted ones
        never. `load_media` is as in `list_messages`. `owner_prefix` covers every owner whose name
        starts with that text; an owner's view refuses it.
        """
        if owner_prefix is not None:
            self._store.refuse_if_owner_view()
            if session:
                raise InvalidInputError("a session belongs to one owner; leave out `owner_prefix`")
        read, write = cursor_codec(across_owners=owner_prefix is not None)
        below, phrases = read(cursor, len(RANK)) if cursor else None, words.phrases_of(query)

        def find(scope: Scope) -> Page[SearchHit]:
            row = find_session(scope, session) if session else None
            if not phrases:
                hits = []
            elif owner_prefix is None:
                hits = find_hits(scope, row, phrases, below, limit)
            else:
                hits = find_across(scope, owner_prefix, phrases, below, limit)
            if load_media:
                _load_media(scope, hits[:limit])
            return Page(
                hits[:limit], write(*key_of(hits[limit - 1])) if len(hits) > limit else None
            )

        return self._store.scan(find)

    @operation
    def enable_search_index(self) -> int:
        """Switch on the database's full-text index for all owners, and fill it.

        Runs beside live traffic, a session at a time, and can be run again. Returns how many
        sessions it indexed. `search` finds the same with or without the index.
        """
        store = self._store
        store.refuse_if_owner_view()
        if not store.read(Scope.has_table, search_terms.name):
            store.alter(_create_table)
        return sum(
            owner.write(_backfill, session_id)
            for owner in store.each_owner(all_owners=True)
            for session_id in session_ids(owner, ~sessions.c.indexed)
        )


def _load_media(scope: Scope, hits: list[SearchHit]) -> None:
    for owner in {hit.session.owner for hit in hits}:
        own = [hit for hit in hits if hit.session.owner == owner]
        loaded = with_media(replace(scope, owner=owner), (hit.message for hit in own))
        for hit, message in zip(own, loaded, strict=True):
            vars(hit)["message"] = message


def _create_table(scope: Scope) -> None:
    with scope.dialect.migration_lock(scope):
        if not scope.has_table(search_terms.name):
            scope.dialect.create_search_table(scope)
            follow_sessions(scope)


def _backfill(scope: Scope, session_id: int) -> bool:
    unindexed = in_session(sessions, session_id), ~sessions.c.indexed
    claimed = scope.execute(sessions.update().where(*unindexed).values(indexed=True)).rowcount
    if claimed:
        index_session(scope, session_id)
    return bool(claimed)


_Rank = tuple[int, ...]  # Hits are sorted by these three, highest first.
RANK = "created_at", "session_id", "message_id"
_Phrases = Sequence[words.Phrase]

_BATCH_SIZE = 200
_LONGEST_IN_A_BATCH = 256 * 1024
# Up to here, a session's own entries are read: the index would give those of all its owner's.
_SHORT_SESSION = 2000
_MOST_QUERY_TERMS = 16  # Enough to narrow any search; MariaDB refuses very many.

# Built once: building a statement takes longer than running it.
_UNINDEXED = select(sessions.c.session_id).where(
    owned(sessions), sessions.c.indexed == false(), sessions.c.deleted_at + ZERO == ZERO
)
_TEXTS = (
    SELECT_TEXT.add_columns(messages.c.status, *messages.c[RANK])
    .where(owned(messages), VISIBLE)
    .where(messages.c.session_id.in_(bindparam("ids")))
    .execution_options(yield_per=500)
)
_HOMES = select(sessions).where(owned(sessions), sessions.c.session_id.in_(bindparam("ids")))


def find_hits(
    scope: Scope, within: SessionRow | None, phrases: _Phrases, below: _Rank | None, limit: int
) -> list[SearchHit]:
    """The hits that rank `below` that one, highest first: more than `limit`, if there are.

    Their media is not loaded.
    """
    session_id = within.session_id if within else None
    # The scan goes first, so that a session indexed meanwhile is seen twice and not missed.
    unread: list[_Rank] = []
    scanned = heapq.nlargest(limit + 1, _read_through(scope, session_id, phrases, below, unread))
    sources: list[Iterable[_Rank]] = [scanned, sorted(unread, reverse=True)]
    if scope.has_table(search_terms.name):
        if scope.settings.lacks_keys:  # Or what they have hashed would silently not be found.
            refuse_without_keys(scope)
        sources += [_look_up(scope, within, phrases, below, keyed) for keyed in word_hashes(scope)]
    candidates = (rank for rank, _ in groupby(heapq.merge(*sources, reverse=True)))
    hits: list[SearchHit] = []
    size = min(limit + 1, _BATCH_SIZE)
    while len(hits) <= limit and (batch := list(islice(candidates, size))):
        hits += islice(_confirmed(scope, batch, phrases), limit + 1 - len(hits))
        size = min(size * 2, _BATCH_SIZE)
    return hits


def key_of(hit: SearchHit) -> tuple[Any, ...]:
    """A hit's rank, and then its owner."""
    return *(getattr(hit.message, name) for name in RANK), hit.session.owner


def find_across(
    scope: Scope, prefix: str, phrases: _Phrases, below: tuple[Any, ...] | None, limit: int
) -> list[SearchHit]:
    """`find_hits` by `key_of`, for each owner in turn: the index hashes a word with its owner."""

    def of(owner: str) -> list[SearchHit]:
        bound = below and (_just_above(below[:-1]) if owner < below[-1] else below[:-1])
        return find_hits(replace(scope, owner=owner), None, phrases, bound, limit)

    owners = owners_with(scope, prefix)
    return heapq.nlargest(limit + 1, chain.from_iterable(map(of, owners)), key=key_of)


def _just_above(rank: _Rank) -> _Rank:
    """The lowest bound that a rank is below; empty if there is none."""
    if rank and rank[-1] == MAX_INT64:
        higher = _just_above(rank[:-1])
        return higher and (*higher, 0)
    return rank and (*rank[:-1], rank[-1] + 1)


def _read_through(
    scope: Scope,
    session_id: int | None,
    phrases: _Phrases,
    below: _Rank | None,
    unread: list[_Rank],
) -> Iterator[_Rank]:
    """Yields what matches, and adds to `unread` the long rows and the replies in progress."""
    unindexed = _UNINDEXED.where(sessions.c.session_id == session_id) if session_id else _UNINDEXED
    ids, sealer = sorted(scope.scalars(unindexed)), sealer_of(scope)
    for start in range(0, len(ids), _BATCH_SIZE):
        with scope.execute(_TEXTS, ids=ids[start : start + _BATCH_SIZE]) as rows:
            for content, parts, status, *rank in rows:
                if below and tuple(rank) >= below:
                    continue
                if status == "streaming" or (text := to_text(sealer, content, parts)) is None:
                    unread.append(tuple(rank))
                elif words.matches(text, phrases):
                    yield tuple(rank)


def _look_up(
    scope: Scope,
    within: SessionRow | None,
    phrases: _Phrases,
    below: _Rank | None,
    keyed: words.Keyed,
) -> Iterator[_Rank]:
    terms = words.phrase_terms(scope.owner, (p.tokens for p in phrases), keyed)[:_MOST_QUERY_TERMS]
    rank = tuple(search_terms.c[RANK])
    query = select(*rank).order_by(*(column.desc() for column in rank))
    query = query.where(_has_terms(scope, within, terms))
    size = _BATCH_SIZE
    while True:
        page = query.where(precedes(rank, below)) if below else query
        ranks = [tuple(row) for row in scope.execute(page.limit(size))]
        yield from ranks
        if len(ranks) < size:
            return
        below, size = ranks[-1], size * 4


def _has_terms(scope: Scope, within: SessionRow | None, terms: list[str]) -> Condition:
    overflow, c = words.overflow_term(scope.owner), search_terms.c
    if within and within.last_position <= _SHORT_SESSION:
        has_all = and_(*map(c.terms.contains, terms))
        return in_session(search_terms, within.session_id) & (has_all | (c.terms == overflow))
    found = scope.dialect.has_terms(scope, terms, overflow)
    return found & (c.session_id + ZERO == within.session_id) if within else found


@lru_cache(maxsize=32)
def _messages_by_id(count: int) -> Select[Any]:
    named = (is_message(bindparam(f"session{n}"), bindparam(f"message{n}")) for n in range(count))
    return SELECT_MESSAGES.where(or_(*named), INLINE_BYTES <= _LONGEST_IN_A_BATCH)


def _confirmed(scope: Scope, ranks: Sequence[_Rank], phrases: _Phrases) -> Iterator[SearchHit]:
    """The candidates that are visible and really match: the index knows only hashes of words."""
    rows = scope.execute(_HOMES, ids=list({session_id for _, session_id, _ in ranks}))
    homes = {
        row.session_id: to_session(opened(scope, row)._mapping)
        for row in rows
        if not row.deleted_at
    }
    ids: dict[str, Any] = {}
    for n, (_, session_id, message_id) in enumerate(ranks):
        ids[f"session{n}"], ids[f"message{n}"] = session_id, message_id
    short = fetch(scope, _messages_by_id(len(ranks)), load_media=False, **ids)
    known = {(m.session_id, m.message_id): m for m in short}
    for _, session_id, message_id in ranks:
        if session_id not in homes:
            continue
        m = known.get((session_id, message_id)) or _long_message(scope, session_id, message_id)
        if m and not m.deleted_at and words.matches(m.text, phrases):
            line = words.snippet(m.text, phrases[0])
            yield SearchHit(session=homes[session_id], message=m, snippet=line, aside=m.aside)


def _long_message(scope: Scope, session_id: int, message_id: int) -> Message | None:
    """These are read one at a time, and only until the page is full."""
    found = fetch_by_name(scope, session_id, [message_id], locked=False, load_media=False)
    return found.get(message_id)


def index_session(scope: Scope, session_id: int) -> None:
    for page in pages(scope, of_session(session_id), locked=True, load_media=False):
        index_messages(scope, [message for message, _ in page])
