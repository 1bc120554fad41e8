"""Recall: an owner's messages, ranked for a question. `ranking.py` and `vectors.py` do the sums."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Annotated, Any

from pydantic import Field
from sqlalchemy import BigInteger, Select, bindparam, or_, select

from chatledger.db.schema import messages, search_terms, segments, sessions
from chatledger.db.scope import Scope, in_chunks, owned
from chatledger.db.store import Store
from chatledger.db.threads import off_the_loop
from chatledger.errors import ChatLedgerWarning, InvalidInputError
from chatledger.models import Message
from chatledger.models.messages import JsonObject, Text
from chatledger.models.results import RecallHit
from chatledger.store import vectors, words
from chatledger.store.conditions import HAS_ROLE, PAGE_SIZE, VISIBLE, Condition, of_session
from chatledger.store.index import LIVE, Span, catch_up, embed_some, read_said, span_of
from chatledger.store.media import with_media
from chatledger.store.methods import BaseRepository, Moment, PageSize, SessionRef, operation
from chatledger.store.ranking import Ranking, check_language
from chatledger.store.rows import SELECT_MESSAGES, fetch
from chatledger.store.search import Filters, Query, Roles, read_candidates
from chatledger.store.segments import ROLES, SPAN, TALK, Place, from_stored, pack_words
from chatledger.store.sidebar import sessions_with
from chatledger.store.storage import IS_CHAT

_AT_ONCE = 200
_APART = 2**58  # From this number on, a session's segments hold what is not talk.
_c, _s, _g = messages.c, sessions.c, segments.c


class RecallMethods(BaseRepository):
    @operation
    def recall(
        self,
        query: Query,
        *,
        limit: PageSize = 10,
        around: Annotated[int, Field(strict=True, ge=0, le=100)] = 0,
        roles: Roles = TALK,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: JsonObject | None = None,
        exclude: Sequence[SessionRef] | SessionRef | None = None,
        language: Text | None = None,
        load_media: bool = True,
    ) -> list[RecallHit]:
        """The messages that best answer a question, best first.

        It ranks by words and, with an embedder, by meaning. If the embedder fails, it warns and
        ranks by words. A message also gets credit from the two on each side of it. Archived
        messages and variants are found; a reply in progress and a sub-agent's messages are not.
        Of a message and its copies in forks, only the best is a hit.

        Args:
            query: Any text of up to 1,000 characters. No sign in it is syntax.
            limit: The most hits.
            around: How many messages of the conversation each hit brings from each side.
            roles: As in `search`. Only the user's and the assistant's are indexed and embedded.
            since: Only messages written at or after this aware datetime or Unix millisecond.
            until: Only those written before this.
            metadata: Only sessions whose own has each of these keys, with an equal value.
            exclude: The ids or keys of sessions to leave out, such as the current one.
            language: The name of a Snowball stemmer, such as "german". By default a word's script
                chooses, and Latin letters mean English.
            load_media: As in `list_messages`.
        """
        if language is not None:
            check_language(language)
        store, filters = self._store, Filters.of(roles, since, until, metadata)
        which = _without([exclude] if isinstance(exclude, int | str) else exclude or ())
        which += [] if metadata else [IS_CHAT]
        question = None
        if store.database.settings.embedder and query.strip():
            question = _embedded(store, query, which)

        def find(scope: Scope) -> tuple[list[RecallHit], dict[int, int]]:
            job = _Recall(scope, query, language, filters, question)
            job.read(which)
            hits = list(islice(job.hits(min(limit, _AT_ONCE)), limit))
            for hit in hits:
                said = [hit.message, *_neighbours(scope, hit.message, around)]
                message, *others = with_media(scope, said) if load_media else said
                vars(hit).update(message=message, around=others)
            is_indexed = job.unread and scope.has_table(search_terms.name)
            return hits, job.unread if is_indexed else {}

        hits, unread = store.scan(find)
        catch_up(store, unread)
        return hits

    def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        """For the adapter kit, so that an async embedder serves all its callers on one loop."""
        found: list[list[float]] = vectors.embed(self._store, texts).tolist()
        return found


def _without(names: Sequence[int | str]) -> list[Condition]:
    ids, keys = ([name for name in names if isinstance(name, kind)] for kind in (int, str))
    by_key = or_(_s.key.is_(None), _s.key.not_in(keys))
    return [*[_s.session_id.not_in(ids)] * bool(ids), *[by_key] * bool(keys)]


def _embedded(store: Store, query: str, which: Sequence[Condition]) -> Any:
    """The question's vector, once a few new messages have theirs. None if the embedder fails."""
    question = None
    try:
        [question] = vectors.embed(store, [query])
        embed_some(store, *which)
    except Exception as error:
        reason = error if isinstance(error, InvalidInputError) else type(error).__name__
        problem = f"embedding failed ({reason}); what has no vector is ranked by its words"
        warnings.warn(problem, ChatLedgerWarning, stacklevel=1)
    return question


_SESSIONS = select(_s.session_id, _s.last_position, _s.indexed_through).where(LIVE)


@cache
def _stored(with_vectors: bool, by_ids: bool) -> Select[Any]:
    query = select(_g.session_id, _g.segment, _g.stale, _g.words).where(owned(segments))
    query = query.add_columns(_g.model, _g.vectors) if with_vectors else query
    query = query.where(_g.session_id.in_(bindparam("ids"))) if by_ids else query
    return query.execution_options(yield_per=_AT_ONCE)


@dataclass
class _Recall:
    scope: Scope
    query: str
    language: str | None
    filters: Filters
    question: Any  # Its vector, if there is one.
    unread: dict[int, int] = field(default_factory=dict)  # What the index lacks, by session.

    def __post_init__(self) -> None:
        roles = {ROLES.index(role) for role in self.filters.roles}
        since, until = self.filters.since, self.filters.until
        self.ranking = Ranking(
            self.query, self.language, lambda role, at: role in roles and since <= at <= until
        )
        self.nearest = None if self.question is None else vectors.Nearest(self.question)

    def read(self, which: Sequence[Condition]) -> None:
        """The sessions go first: whatever their marks cover is in the segments by then."""
        scope, metadata = self.scope, self.filters.metadata
        rows = scope.execute(_SESSIONS.where(*which) if which else _SESSIONS).all()
        if metadata:
            chosen = sessions_with(scope, metadata)
            rows = [row for row in rows if row[0] in chosen]
        spans = [(session_id, mark + 1, last) for session_id, last, mark in rows if mark < last]
        self.unread = {session_id: last + 1 - first for session_id, first, last in spans}
        # The number of the first segment that is read from the rows.
        tails = {row[0]: _APART for row in rows if row[2]}
        tails |= {session_id: first // SPAN for session_id, first, _ in spans if first > 1}
        spans += self._read_segments(tails, few=bool(metadata))
        for place, said in read_said(scope, spans):
            self.ranking.add(place, off_the_loop(len(said), pack_words, said))
        if others := [role for role in self.filters.roles if role not in TALK]:
            self._read_others([(session_id, 0, last) for session_id, last, _ in rows], others)

    def _read_segments(self, tails: dict[int, int], few: bool) -> list[Span]:
        """Returns the spans whose words are not stored."""
        scope, ids, lacking = self.scope, sorted(tails), list[Span]()
        model = scope.settings.embedder and scope.settings.embedder.name

        def take(rows: Sequence[Any]) -> None:
            for session_id, number, is_stale, stored, *embedded in rows:
                if session_id not in tails:
                    continue
                place: Place = session_id, number
                if self.nearest and embedded[0] == model and embedded[1]:
                    self.nearest.add(place, from_stored(scope, embedded[1]))
                if number >= tails[session_id]:
                    continue
                if stored:
                    self.ranking.add(place, from_stored(scope, stored))
                else:
                    lacking.append(span_of(place))
                if is_stale:
                    self.unread[session_id] = self.unread.get(session_id, 0) + SPAN

        query, size = _stored(bool(self.nearest), few), _AT_ONCE if few else len(ids) or 1
        for some in in_chunks(ids, size):
            with scope.execute(query, **{"ids": some} if few else {}) as found:
                for rows in found.partitions():
                    off_the_loop(len(rows) * SPAN, take, rows)
        return lacking

    def _read_others(self, spans: Sequence[Span], roles: Sequence[str]) -> None:
        """Instructions, summaries and tools' results are each ranked alone, with no neighbours."""
        every = (
            (place, one) for place, said in read_said(self.scope, spans, roles) for one in said
        )
        for number, ((session_id, _), one) in enumerate(every):
            self.ranking.add((session_id, _APART + 2 * number), pack_words([one]))

    def hits(self, size: int) -> Iterator[RecallHit]:
        meaning = self.nearest.scores(self.ranking.index_of) if self.nearest else {}
        ranked, seen = self.ranking.best_first(meaning), dict[tuple[object, ...], bool]()
        phrases = words.phrases_of(" ".join(self.ranking.found_words()))
        while batch := off_the_loop(self.ranking.size, lambda: list(islice(ranked, size))):
            scores = {(one.session_id, one.message_id): one.score for one in batch}
            for session, m in read_candidates(self.scope, list(scores), self.filters):
                same = m.created_at, m.role, m.text
                if same in seen and (m.inherited or seen[same]):
                    continue
                seen[same] = m.inherited
                yield RecallHit(
                    session=session,
                    message=m,
                    score=scores[m.session_id, m.message_id],
                    snippet=words.snippet(m.text, *phrases),
                    aside=m.aside,
                )


@cache
def _beside(later: bool) -> Select[Any]:
    position, line = bindparam("place", type_=BigInteger), bindparam("its_line", type_=BigInteger)
    # A variant goes on by itself, and comes after what it parted from.
    side = (
        (_c.position > position, _c.line == line)
        if later
        else (_c.position < position, (_c.line == line) | (_c.line == 0))
    )
    query = SELECT_MESSAGES.where(of_session(bindparam("session")), VISIBLE, HAS_ROLE, *side)
    return query.order_by(_c.position if later else _c.position.desc()).limit(PAGE_SIZE)


def _neighbours(scope: Scope, hit: Message, count: int) -> list[Message]:
    def side(later: bool) -> Iterator[Message]:
        place, size = hit.position, count
        named: dict[str, Any] = {"session": hit.session_id, "its_line": hit.line, "roles": TALK}
        while page := fetch(
            scope, _beside(later), load_media=False, place=place, size=size, **named
        ):
            yield from (message for message in page if message.text.strip())
            if len(page) < size:
                return
            place, size = page[-1].position, min(size * 4, _AT_ONCE)

    return [*list(islice(side(False), count))[::-1], *islice(side(True), count)]
