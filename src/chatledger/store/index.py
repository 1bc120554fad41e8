"""Bringing the derived index up to date: words and vectors, outside any append.

Readers never depend on it: they read from the rows whatever it lacks. One that had to read much
does some of this work afterwards, if it can do so without waiting for anyone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Select, and_, bindparam, or_, select, true

from chatledger.db.schema import messages, search_terms, segments, sessions
from chatledger.db.scope import (
    PLAIN_INDEX,
    Scope,
    change_keys,
    in_chunks,
    in_session,
    owned,
    refuse_without_keys,
    sealer_of,
)
from chatledger.db.store import Store
from chatledger.db.threads import off_the_loop
from chatledger.errors import InvalidInputError, NotFoundError
from chatledger.store import vectors, words
from chatledger.store.citus import follow_sessions
from chatledger.store.conditions import (
    HAS_ROLE,
    ON_LINE,
    ORDER,
    ROLE,
    VISIBLE,
    Condition,
    of_session,
)
from chatledger.store.methods import BaseRepository, operation
from chatledger.store.retention import overwriting
from chatledger.store.rows import SELECT_TEXT, batches, fetch_by_name, pages, raw, to_text
from chatledger.store.segments import (
    SPAN,
    TALK,
    Place,
    Said,
    from_stored,
    is_segment,
    pack_vectors,
    pack_words,
    put_segment,
    records_in,
    to_stored,
)
from chatledger.store.sessions import (
    ZERO,
    SessionRow,
    current_read,
    lock_session,
    put_columns,
    require_whose,
    session_ids,
)

BACKLOG = 100  # A reader catches up once it has read so many messages from their rows.
_STEP = 16 * SPAN  # The positions that one statement reads, and one transaction indexes.
_SESSION_COST = 10  # A session's statements take as long as so many messages.
_SEGMENTS_AT_ONCE = 16
_LARGEST = 3 * 1024 * 1024  # Of a segment's words or vectors, which MariaDB gets in one packet.

_c, _s, _g = messages.c, sessions.c, segments.c
LIVE = and_(owned(sessions), _s.deleted_at + ZERO == ZERO)
Span = tuple[int, int, int]  # A session's id, and a first and last position.


class IndexMethods(BaseRepository):
    @operation
    def enable_search_index(self) -> int:
        """Switch on the index of words for all owners, and fill it.

        Runs beside live traffic, in small steps, and can be run again. Returns how many sessions
        it indexed. `search` and `recall` find the same with or without the index.
        """
        store = self._store
        store.refuse_if_owner_view()
        is_encrypted = store.write(refuse_without_keys)
        if not store.read(Scope.has_table, search_terms.name):
            store.alter(_create_table)
            if is_encrypted:
                store.write(change_keys, drop=[PLAIN_INDEX])
        return sum(len(_update_words(owner, True)) for owner in store.each_owner(all_owners=True))

    @operation
    def update_index(self, *, all_owners: bool = False) -> int:
        """Index the words, and embed the messages, that are new or changed.

        With an embedder of a new name, it embeds all again. It runs beside live traffic and goes on
        where an earlier run stopped; the embedder's errors pass through. Returns how many sessions
        it brought up to date: none without an index or an embedder. Where there are other owners,
        the repository itself needs `all_owners`.
        """
        store, done = self._store, 0
        require_whose(store, all_owners)
        embedder = store.database.settings.embedder
        if embedder and store.joined:
            raise InvalidInputError("an embedder would hold the transaction up; call this outside")
        store.read(refuse_without_keys)
        has_entries = store.read(Scope.has_table, search_terms.name)
        for owner in store.each_owner(all_owners) if has_entries or embedder else ():
            updated, last = _update_words(owner, has_entries), (0, 0)
            while embedder and (places := owner.read(_unembedded, last, embedder.name)):
                _embed(owner, owner.read(_missing, places), owner.write, wait=True)
                updated.update(session_id for session_id, _ in places)
                last = places[-1]
            done += len(updated)
        return done


def _create_table(scope: Scope) -> None:
    with scope.dialect.migration_lock(scope):
        if not scope.has_table(search_terms.name):
            scope.dialect.create_search_table(scope)
            follow_sessions(scope)


# What was said, from the rows.

_SAID = SELECT_TEXT.add_columns(
    raw(_c.name), _c.session_id, _c.position, _c.tiebreak, ROLE, _c.created_at, _c.message_id
).where(
    owned(messages),
    _c.session_id.in_(bindparam("ids")),
    _c.position.between(bindparam("low"), bindparam("high")),
    VISIBLE,
    HAS_ROLE,
    _c.status != "streaming",
    ON_LINE | (_c.line != _c.run_id),  # A sub-agent's messages are no part of the conversation.
)
_Known = dict[tuple[int, int], str]  # Texts, by the ids of their session and message.


def read_said(
    scope: Scope,
    spans: Iterable[Span],
    roles: Sequence[str] = TALK,
    *,
    locked: bool = False,
    known: _Known | None = None,
) -> Iterator[tuple[Place, list[Said]]]:
    """The messages with text in each segment that these spans touch, if it has any.

    A long row, as with inline media, is not fetched if its text is `known`.
    """
    windows = defaultdict(list)  # Short sessions share a window, and so a statement.
    for session_id, first, last in spans:
        while first <= last:
            low = first - first % SPAN
            windows[low, min(low + _STEP, last - last % SPAN + SPAN) - 1].append(session_id)
            first = _first_taken(scope, (session_id, low + _STEP, last), locked)
    query = current_read(scope, _SAID, locked)
    for (low, high), ids in windows.items():
        for some in in_chunks(ids, _STEP // (high + 1 - low) * 4):
            rows = scope.execute(query, ids=some, low=low, high=high, roles=roles).all()
            ordered = sorted(rows, key=itemgetter(3, 4, 5))
            for place, its in groupby(ordered, lambda row: (row[3], row[4] // SPAN)):
                if said := [one for row in its if (one := _to_said(scope, row, locked, known))]:
                    yield place, said


def _first_taken(scope: Scope, span: Span, locked: bool) -> int:
    """The first position that has a row, or one beyond the span. A backup may leave any gap."""
    session_id, first, last = span
    if last - first < _STEP:  # Too short to be worth a statement.
        return first
    query = select(_c.position).where(of_session(session_id), _c.position.between(first, last))
    query = current_read(scope, query.order_by(*ORDER).limit(1), locked)
    return next(iter(scope.scalars(query)), last + 1)


def _to_said(scope: Scope, row: Any, locked: bool, known: _Known | None) -> Said | None:
    content, parts, name, session_id, position, _, role, created_at, message_id = row
    sealer = sealer_of(scope)
    text = known.get((session_id, message_id)) if known else None
    if text is None and (text := to_text(sealer, content, parts)) is None:
        long = fetch_by_name(scope, session_id, [message_id], locked=locked, load_media=False)
        text = "".join(message.text for message in long.values())
    if not text.strip():
        return None
    text = f"{sealer.read_text(name)}: {text}" if name else text
    return Said(position, role, created_at, message_id, text)


def span_of(place: Place) -> Span:
    return place[0], place[1] * SPAN, place[1] * SPAN


# Words.


def is_behind(has_entries: bool) -> Condition:
    has_rows = or_(_s.last_position > ZERO, _s.compacted_at > ZERO)  # A summary takes no position.
    lacks_entries = [and_(~_s.indexed, has_rows)] * has_entries
    return or_(_s.indexed_through < _s.last_position, *lacks_entries)


def _with_stale_segments(scope: Scope) -> list[int]:
    return scope.scalars(select(_g.session_id).distinct().where(owned(segments), _g.stale))


def _update_words(store: Store, has_entries: bool) -> set[int]:
    def step(scope: Scope, session_id: int) -> bool:
        refuse_without_keys(scope)
        row = lock_session(scope, session_id, include_deleted=True)
        return _advance(scope, row, has_entries) >= _STEP

    behind = session_ids(store, and_(_s.deleted_at >= ZERO, is_behind(has_entries)))
    updated = set(chain(behind, store.read(_with_stale_segments)))
    for session_id in sorted(updated):
        with suppress(NotFoundError):  # It has been purged meanwhile.
            while store.write(step, session_id):
                pass
    return updated


def _advance(scope: Scope, row: SessionRow, has_entries: bool) -> int:
    """One step on a locked session. Returns how many positions it did: under `_STEP` at the end."""
    session_id, here = row.session_id, in_session(segments, row.session_id)
    has_entries, start = has_entries or row.indexed, row.indexed_through
    first = _first_taken(scope, (session_id, start + 1, row.last_position), locked=True)
    end = min(first - 1 + _STEP, row.last_position)
    voided = select(_g.segment).where(here, _g.stale).limit(_STEP // SPAN)
    stale = {(session_id, number) for number in scope.scalars(current_read(scope, voided))}
    spans = [*map(span_of, stale), *[(session_id, start + 1, end)] * (start < end)]
    with overwriting(scope):  # Or a later redaction would leave the words in a free page.
        if has_entries and not row.indexed:  # An upgrade by a SQL script cannot delete old ones.
            scope.execute(search_terms.delete().where(in_session(search_terms, session_id)))
        known = None
        if has_entries:  # An embedder may have moved the mark before there was such a table.
            known = _add_entries(scope, session_id, start if row.indexed else 0, end)
        # What lies beyond `end` is left out, since no change to it would void the segment.
        fresh = dict(read_said(scope, spans, locked=True, known=known))
        covered = {place: [m for m in said if m.position <= end] for place, said in fresh.items()}
        for place in stale.union(covered):
            if said := covered.get(place):
                packed = off_the_loop(len(said), pack_words, said)
                stored = to_stored(scope, packed if len(packed) <= _LARGEST else b"")
                put_segment(scope, place, "stale", "embedded", "words", stale=False, words=stored)
            else:
                scope.execute(segments.delete().where(is_segment(*place)))
    put_columns(scope, row, {"indexed": has_entries, "indexed_through": end})
    return int(end - start) + len(stale) * SPAN


def _add_entries(scope: Scope, session_id: int, start: int, end: int) -> _Known:
    """Returns the texts of the last step, so that its segments need not fetch them again."""
    known: _Known = {}
    after = start or -1  # A summary ahead of every message has the position 0.
    new = of_session(session_id), _c.position > after, _c.position <= end
    for page in pages(scope, *new, locked=True, load_media=False):
        # Release 0.2.0 has made entries of another kind, and a message that was moved has one.
        words.unindex_messages(scope, session_id, [message.message_id for message, _ in page])
        words.index_messages(scope, [message for message, _ in page])
        known |= {(session_id, m.message_id): m.text for m, _ in page if m.position > end - _STEP}
    return known


def _lock_if_free(scope: Scope, session_id: int) -> SessionRow | None:
    query = select(sessions).where(LIVE, _s.session_id == session_id)
    return scope.execute(query.with_for_update(key_share=True, skip_locked=True)).first()


def catch_up(store: Store, unread: Mapping[int, int], least: int | None = None) -> None:
    """Index some of what a reader had to read from the rows: so many messages of these sessions."""

    def some(scope: Scope) -> None:
        left, has_entries = _STEP, scope.has_table(search_terms.name)
        for session_id in unread:
            if left > 0 and (row := _lock_if_free(scope, session_id)):
                left -= _advance(scope, row, has_entries and not row.indexed_through)
                left -= _SESSION_COST

    if sum(unread.values()) + len(unread) * _SESSION_COST >= (least or BACKLOG):
        store.write_if_free(some)


# Vectors.

_Texts = dict[Place, dict[int, str]]  # Of some segments' messages, by their offset in the span.


def embed_some(store: Store, *which: Condition) -> None:
    """Embed a few new messages of these sessions, for a reader. It changes no model."""

    def pending(scope: Scope) -> tuple[list[int], list[Place]]:
        behind = select(_s.session_id).where(LIVE, is_behind(False), *which).limit(_STEP)
        return scope.scalars(behind), _unembedded(scope, (0, 0), None, *which)

    def missing(scope: Scope) -> _Texts:
        # Taking the locks shows that the vectors can be stored, before they are paid for.
        places = _unembedded(scope, (0, 0), None, *which)
        texts = _missing(scope, [place for place in places if _lock_if_free(scope, place[0])])
        left = vectors.TEXTS_AT_ONCE
        for its in texts.values():
            for offset in list(its):
                if left > 0:
                    left -= len(vectors.pieces_of(its[offset]))
                else:
                    del its[offset]
        return texts

    behind, places = store.read(pending)
    catch_up(store, dict.fromkeys([*behind, *(session_id for session_id, _ in places)], 0), least=1)
    if (behind or places) and (texts := store.write_if_free(missing)):
        _embed(store, texts, store.write_if_free, wait=False)


def _unembedded(scope: Scope, after: Place, model: str | None, *which: Condition) -> list[Place]:
    """The next segments that lack vectors or, if a `model` is named, have another's."""
    lacking = ~_g.embedded | (_g.model != model) if model else ~_g.embedded
    later = or_(_g.session_id > after[0], and_(_g.session_id == after[0], _g.segment > after[1]))
    live = _g.session_id.in_(select(_s.session_id).where(LIVE, *which))
    query: Select[Any] = select(_g.session_id, _g.segment).where(owned(segments), lacking, live)
    query = query.where(later if after[0] else true()).order_by(_g.session_id, _g.segment)
    return [(row[0], row[1]) for row in scope.execute(query.limit(_SEGMENTS_AT_ONCE))]


def _state(scope: Scope, place: Place, locked: bool) -> tuple[dict[int, str], list[bytes]] | None:
    """The texts of a segment that are up to the mark, and its vectors from the present model."""
    assert scope.settings.embedder
    query = select(_g.model, _g.vectors).where(is_segment(*place))
    if not (row := scope.execute(current_read(scope, query, locked)).first()):
        return None
    mark = select(_s.indexed_through).where(in_session(sessions, place[0]))
    through = scope.execute(current_read(scope, mark, locked)).scalar() or 0
    said = dict(read_said(scope, [span_of(place)], locked=locked)).get(place, [])
    packed = from_stored(scope, row.vectors) if row.model == scope.settings.embedder.name else b""
    texts = {one.position % SPAN: one.text for one in said if one.position <= through}
    return texts, list(records_in(packed))


def _missing(scope: Scope, places: Sequence[Place]) -> _Texts:
    found = {}
    for place in places:
        if state := _state(scope, place, locked=False):
            done = {record[0] for record in state[1]}
            found[place] = {offset: text for offset, text in state[0].items() if offset not in done}
    return found


def _embed(store: Store, texts: _Texts, write: Callable[..., object], wait: bool) -> None:
    """Each group of segments is stored before the next is embedded, so a failure wastes little."""
    for group in batches(texts, lambda place: 64 * sum(map(len, texts[place].values()))):
        pieces = [
            (place, offset, piece)
            for place in group
            for offset, text in texts[place].items()
            for piece in vectors.pieces_of(text)
        ]
        records = defaultdict(list)
        if pieces:
            places, offsets, strings = zip(*pieces, strict=True)
            made = vectors.to_records(offsets, vectors.embed(store, strings))
            for place, record in zip(places, made, strict=True):
                records[place].append(record)
        for place in group:
            with suppress(NotFoundError):
                write(_put_vectors, place, texts[place], records[place], wait)


def _put_vectors(
    scope: Scope, place: Place, embedded: dict[int, str], new: list[bytes], wait: bool
) -> None:
    """Store those whose message still says what was embedded."""
    assert scope.settings.embedder
    is_locked = (lock_session if wait else _lock_if_free)(scope, place[0])
    if not is_locked or not (state := _state(scope, place, locked=True)):
        return
    texts, records = state
    if records and new and len(records[0]) != len(new[0]):
        raise InvalidInputError(vectors.NEW_LENGTH)
    done = {record[0] for record in records}
    records += [r for r in new if r[0] not in done and texts.get(r[0]) == embedded[r[0]]]
    values = {
        "model": scope.settings.embedder.name,
        "embedded": texts.keys() <= {record[0] for record in records},
        "vectors": to_stored(scope, pack_vectors(_fitting(records))),
    }
    with overwriting(scope):
        scope.execute(segments.update().where(is_segment(*place)).values(values))


def _fitting(records: list[bytes]) -> list[bytes]:
    """If they are too many for one row, the longest messages lose their last pieces."""
    numbered = [
        (number, record)
        for _, its in groupby(records, itemgetter(0))
        for number, record in enumerate(its)
    ]
    most = _LARGEST // len(records[0]) if records else 0
    kept = [record for _, record in sorted(numbered, key=itemgetter(0))[:most]]
    return sorted(kept, key=itemgetter(0))
