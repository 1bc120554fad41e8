"""Searching messages: through the index as far as it reaches, and by a scan behind that.

No statement here joins tables, so no planner can turn a search into a scan per session.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, groupby, islice
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field
from sqlalchemy import Select, and_, bindparam, or_, select

from chatledger.db.schema import messages, search_terms, sessions
from chatledger.db.scope import Scope, in_chunks, in_session, owned, refuse_without_keys, sealer_of
from chatledger.errors import InvalidInputError
from chatledger.models import Message, Page, SearchHit, Session
from chatledger.models.messages import MAX_INT64, JsonObject, Owner, Role, Text
from chatledger.store import words
from chatledger.store.conditions import (
    HAS_ROLE,
    VISIBLE,
    Condition,
    cursor_codec,
    is_message,
    precedes,
)
from chatledger.store.index import LIVE, catch_up, is_behind
from chatledger.store.media import with_media
from chatledger.store.methods import BaseRepository, Moment, PageSize, SessionRef, operation
from chatledger.store.rows import INLINE_BYTES, SELECT_MESSAGES, SELECT_TEXT, fetch, to_text
from chatledger.store.runs import find_run, to_run
from chatledger.store.sessions import ZERO, SessionRow, find_session, opened, to_session
from chatledger.store.sidebar import owners_with, sessions_with
from chatledger.store.storage import is_chat

Query = Annotated[Text, Field(max_length=1000)]
Roles = Annotated[Sequence[Role], Field(min_length=1)]
_Rank = tuple[int, ...]  # Hits are sorted by these three, highest first.
_RANK = "created_at", "session_id", "message_id"

_BATCH_SIZE = 200
_LONGEST_IN_A_BATCH = 256 * 1024
# Up to here, a session's own entries are read: the index would give those of all its owner's.
_SHORT_SESSION = 2000
_c, _s = messages.c, sessions.c


class SearchMethods(BaseRepository):
    @operation
    def search(
        self,
        query: Query,
        *,
        session: SessionRef | None = None,
        prefix: bool = False,
        roles: Roles = ("user", "assistant"),
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: JsonObject | None = None,
        tool_calls: bool = False,
        limit: PageSize = 20,
        cursor: str | None = None,
        load_media: bool = True,
        owner_prefix: Owner | None = None,
    ) -> Page[SearchHit]:
        """Messages whose visible text has every word and "quoted phrase" of `query`, newest first.

        Archived messages, variants and sub-agents' messages are found; deleted ones never.

        Args:
            query: At most 1,000 characters. Case and accents are ignored. Only double quotes are
                syntax; other signs separate words.
            session: Only in this session.
            prefix: The word that `query` ends with may be unfinished.
            roles: Whose messages to search. A summary counts as the system's, whatever its role.
            since: Only messages written at or after this aware datetime or Unix millisecond.
            until: Only those written before this.
            metadata: Only sessions whose own has each of these keys, with an equal value.
            tool_calls: Also look in the names and arguments of a message's calls.
            limit: The most hits on a page.
            cursor: The `next_cursor` of the page before.
            load_media: As in `list_messages`.
            owner_prefix: Cover every owner whose name starts with this. An owner's view refuses it.
        """
        if owner_prefix is not None:
            self._store.refuse_if_owner_view()
            if session:
                raise InvalidInputError("a session belongs to one owner; leave out `owner_prefix`")
        read, write = cursor_codec(across_owners=owner_prefix is not None)
        below, phrases = read(cursor, len(_RANK)) if cursor else (), words.phrases_of(query, prefix)
        filters, behind = Filters.of(roles, since, until, metadata), dict[int, int]()

        def find(scope: Scope) -> Page[SearchHit]:
            within = find_session(scope, session) if session else None
            if not phrases:
                return Page([], None)
            keys = refuse_without_keys(scope) if scope.has_table(search_terms.name) else None
            search = _Search(scope, phrases, tool_calls, filters, within, below, limit + 1, keys)
            hits = search.hits(behind) if owner_prefix is None else search.across(owner_prefix)
            if load_media:
                _load_media(scope, hits[:limit])
            more = write(*_key_of(hits[limit - 1])) if len(hits) > limit else None
            return Page(hits[:limit], more)

        page = self._store.scan(find)
        catch_up(self._store, behind)
        return page


class Filters(NamedTuple):
    roles: tuple[str, ...]
    since: int
    until: int  # Inclusive.
    metadata: dict[str, Any] | None

    @classmethod
    def of(cls, roles: Sequence[str], since: Any, until: Any, metadata: Any) -> Self:
        return cls(tuple(roles), since or 0, MAX_INT64 if until is None else until - 1, metadata)


# Built once: building a statement takes longer than running it.
_TEXTS = (
    SELECT_TEXT.add_columns(_c.status, _c.tool_calls.is_not(None), *_c[_RANK])
    .where(owned(messages), VISIBLE, HAS_ROLE, _c.session_id.in_(bindparam("ids")))
    .where(_c.position >= bindparam("first"))
    .execution_options(yield_per=500)
)
_HOMES = select(sessions).where(LIVE, _s.session_id.in_(bindparam("ids")))


@cache
def _uncovered(has_entries: bool) -> Select[Any]:
    query = select(_s.session_id, _s.indexed, _s.indexed_through, _s.last_position).where(LIVE)
    return query.where(is_behind(True)) if has_entries else query


@lru_cache(maxsize=32)
def _short_messages(count: int) -> Select[Any]:
    named = (is_message(bindparam(f"session{n}"), bindparam(f"message{n}")) for n in range(count))
    return SELECT_MESSAGES.where(or_(*named), INLINE_BYTES <= _LONGEST_IN_A_BATCH)


def read_candidates(
    scope: Scope, names: Sequence[tuple[int, int]], filters: Filters
) -> Iterator[tuple[Session, Message]]:
    """Of these sessions' and messages' ids, those that are visible and have a wanted role.

    Long messages are read one at a time, and only as far as the caller goes.
    """
    rows = scope.execute(_HOMES, ids=list({session_id for session_id, _ in names}))
    homes = {row.session_id: to_session(opened(scope, row)._mapping) for row in rows}
    ids: dict[str, Any] = {}
    for n, name in enumerate(names):
        ids[f"session{n}"], ids[f"message{n}"] = name
    short = fetch(scope, _short_messages(len(names)), load_media=False, **ids)
    known = {(m.session_id, m.message_id): [m] for m in short}
    for name in (name for name in names if name[0] in homes):
        found = known.get(name) or fetch(
            scope,
            SELECT_MESSAGES.where(is_message(*name), HAS_ROLE),
            load_media=False,
            roles=filters.roles,
        )
        for m in found:
            if ("system" if m.is_summary else m.role) in filters.roles and not m.deleted_at:
                yield homes[m.session_id], m


class _Search(NamedTuple):
    scope: Scope
    phrases: Sequence[words.Phrase]
    in_calls: bool
    filters: Filters
    within: SessionRow | None
    below: tuple[Any, ...]  # Only what ranks lower, unless this is empty.
    wanted: int
    keys: set[str] | None  # The database's list of them, if it has an index.

    def hits(self, behind: dict[int, int]) -> list[SearchHit]:
        """The highest hits of the scope's owner, without their media.

        `behind` gets how many messages of each session an index lacks.
        """
        metadata = self.filters.metadata
        chosen = sessions_with(self.scope, metadata) if metadata else None
        # The scan goes first, so that a session indexed meanwhile is seen twice and not missed.
        unread: list[_Rank] = []
        scanned = heapq.nlargest(self.wanted, self._read_through(chosen, unread, behind))
        merged = heapq.merge(scanned, sorted(unread, reverse=True), self._look_up(), reverse=True)
        candidates = (rank for rank, _ in groupby(merged) if chosen is None or rank[1] in chosen)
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
            return self._replace(scope=replace(self.scope, owner=owner), below=bound).hits({})

        found = chain.from_iterable(map(of, owners_with(self.scope, prefix)))
        return heapq.nlargest(self.wanted, found, key=_key_of)

    def _tails(self, chosen: set[int] | None, behind: dict[int, int]) -> dict[int, list[int]]:
        """The sessions to scan, by the position to start at."""
        has_entries, tails = self.keys is not None, defaultdict(list)
        query = _uncovered(has_entries)
        if self.within:
            query = query.where(_s.session_id == self.within.session_id)
        for session_id, is_indexed, mark, last in self.scope.execute(query).all():
            first = mark + 1 if has_entries and is_indexed and mark else 0
            if chosen is None or session_id in chosen:
                tails[first].append(session_id)
                if has_entries and mark < last:
                    behind[session_id] = last - mark
        return tails

    def _read_through(
        self, chosen: set[int] | None, unread: list[_Rank], behind: dict[int, int]
    ) -> Iterator[_Rank]:
        """Yields what matches, and adds to `unread` the rows that have to be read whole."""
        scope, sealer = self.scope, sealer_of(self.scope)
        query = _TEXTS.where(*self._in_time(_c.created_at))
        for first, ids in self._tails(chosen, behind).items():
            for batch in in_chunks(ids, _BATCH_SIZE):
                with scope.execute(query, ids=batch, first=first, roles=self.filters.roles) as rows:
                    for content, parts, status, has_calls, *rank in rows:
                        if self.below and tuple(rank) >= self.below:
                            continue
                        is_partial = status == "streaming" or (has_calls and self.in_calls)
                        if is_partial or (text := to_text(sealer, content, parts)) is None:
                            unread.append(tuple(rank))
                        elif words.matches(text, self.phrases):
                            yield tuple(rank)

    def _in_time(self, created_at: Any) -> list[Condition]:
        since, until = self.filters.since, self.filters.until
        # Adding 0 keeps the planner from the index of usage.
        return [(created_at + ZERO).between(since, until)] if since or until < MAX_INT64 else []

    def _look_up(self) -> Iterator[_Rank]:
        """One statement asks under all keys, so that `reencrypt` can move no entry out of sight."""
        if self.keys is None:
            return
        found = self._has_terms(words.terms_to_look_up(self.scope, self.phrases, self.keys))
        rank = tuple(search_terms.c[_RANK])
        query = select(*rank).where(found, *self._in_time(search_terms.c.created_at))
        query = query.order_by(*(column.desc() for column in rank))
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
        if not any_of:  # The query is the first letter or two of a word.
            return in_session(search_terms, within.session_id) if within else owned(search_terms)
        if within and within.last_position <= _SHORT_SESSION:
            has_all = (and_(*map(c.terms.contains, terms)) for terms in any_of)
            return in_session(search_terms, within.session_id) & or_(*has_all)
        found = self.scope.dialect.has_terms(self.scope, any_of)
        return found & (c.session_id + ZERO == within.session_id) if within else found

    def _confirmed(self, ranks: Sequence[_Rank]) -> Iterator[SearchHit]:
        """The candidates that really match: the index knows only hashes of words."""
        names = [(session_id, message_id) for _, session_id, message_id in ranks]
        for session, m in read_candidates(self.scope, names, self.filters):
            if not (is_chat(session.metadata) or self.within or self.filters.metadata):
                continue
            if words.matches(text := words.searched_text(m, self.in_calls), self.phrases):
                line = words.snippet(text, self.phrases[0])
                hit = SearchHit(session=session, message=m, snippet=line, aside=m.aside)
                if m.line and m.line == m.run_id:
                    run = find_run(self.scope, m.session_id, m.run_id, locked=False)
                    vars(hit).update(aside=False, run=to_run(self.scope, run))
                yield hit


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
