"""Listing sessions by activity, bare or with the latest text and the count that a sidebar shows.

The databases disagree on JSON and on what a word is, and a title may be encrypted. So SQL only
narrows the sessions down, and Python decides. A statement for previews returns only heads.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import (
    BigInteger,
    CompoundSelect,
    Select,
    String,
    Table,
    and_,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal,
    literal_column,
    or_,
    select,
    union_all,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from chatledger.db.keys import SEALED_HEAD, SEALED_SPEECH
from chatledger.db.postgres import Citus
from chatledger.db.schema import ESCAPE, AsText, deltas, forcing_index, messages, sessions
from chatledger.db.scope import Scope, owned, sealer_of
from chatledger.db.store import Store
from chatledger.formats.shared.notes import TEXT_IN_PIECES
from chatledger.models import Page, Preview, Session
from chatledger.models.messages import MAX_INT64, JsonObject, Owner, Text
from chatledger.store import words
from chatledger.store.conditions import (
    NEWEST_FIRST,
    ON_LINE,
    PAGE_SIZE,
    VISIBLE,
    Condition,
    cursor_codec,
    precedes,
    starts_with,
)
from chatledger.store.methods import BaseRepository, Moment, PageSize, operation
from chatledger.store.rows import by_id, fetch
from chatledger.store.sessions import ZERO, opened, to_session
from chatledger.store.storage import IS_CHAT, MARK

_Key = tuple[Any, ...]  # Activity, id and owner.
_FIRST_READ, _LARGEST_READ = 1000, 50_000  # Rows in a statement, where SQL cannot narrow them.
_MOST_CLUES, _LONGEST_CLUE = 16, 1000
_TEXT_LENGTH = 200
_HEAD = 2 * _TEXT_LENGTH  # As stored, a character may take two.
_BATCH_HEAD = 20 * _TEXT_LENGTH  # Enough even if each character is a batch of its own.
_SESSIONS_AT_ONCE = 500
_c, _d, _s = messages.c, deltas.c, sessions.c


class SidebarMethods(BaseRepository):
    @operation
    def list_sessions(
        self,
        *,
        limit: PageSize = 50,
        cursor: str | None = None,
        metadata: JsonObject | None = None,
        without: JsonObject | None = None,
        title: Text | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        deleted: bool = False,
        owner_prefix: Owner | None = None,
    ) -> Page[Session]:
        """A page of sessions, latest activity first.

        Args:
            limit: At most so many.
            cursor: The `next_cursor` of the page before.
            metadata: Only sessions whose own has each of these keys, with an equal value.
                `{"chatledger_storage": True}` lists those that hold an adapter's files or
                memories, which are otherwise left out.
            without: Only sessions that this would not find as `metadata`.
            title: Only sessions whose title has all these words, as `search` matches them.
            since: Only sessions last written at or after this aware datetime or Unix millisecond.
            until: Only sessions last written before it.
            deleted: The soft-deleted sessions instead.
            owner_prefix: The sessions of every owner whose name starts with this text. An owner's
                view refuses it.
        """
        filters = _Filters(metadata, without, title, since, until, deleted, owner_prefix)
        return _listed(self._store, filters, limit, cursor)

    @operation
    def list_previews(
        self,
        *,
        limit: PageSize = 50,
        cursor: str | None = None,
        metadata: JsonObject | None = None,
        without: JsonObject | None = None,
        title: Text | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        deleted: bool = False,
        owner_prefix: Owner | None = None,
    ) -> Page[Preview]:
        """`list_sessions`, with the start of each session's latest text and its number of messages.

        That takes one more statement, which returns no media and no long bodies. MariaDB
        cannot look into `parts` that nest more than 32 levels deep, and gives an earlier text.
        """
        filters = _Filters(metadata, without, title, since, until, deleted, owner_prefix)
        page = _listed(self._store, filters, limit, cursor)
        return Page(self._store.read(_previews, page.items), page.next_cursor)


class _Filters(NamedTuple):
    metadata: dict[str, Any] | None
    without: dict[str, Any] | None
    title: str | None
    since: Any
    until: Any
    deleted: bool
    owner_prefix: str | None


def _listed(store: Store, filters: _Filters, limit: int, cursor: str | None) -> Page[Session]:
    if across := filters.owner_prefix is not None:
        store.refuse_if_owner_view()
    read, write = cursor_codec(across_owners=across)
    after, accepts = read(cursor, 2) if cursor else (), _judge(filters)
    size = max(limit + 1, _FIRST_READ if filters.title or filters.without else 0)

    def find(scope: Scope) -> list[tuple[_Key, Session]]:
        candidates = _candidates(scope, filters, after, size)
        return list(islice((pair for pair in candidates if accepts(pair[1])), limit + 1))

    found = store.read(find)
    more = write(*found[limit - 1][0]) if len(found) > limit else None
    return Page([session for _, session in found[:limit]], more)


def _candidates(
    scope: Scope, filters: _Filters, after: _Key, size: int
) -> Iterator[tuple[_Key, Session]]:
    across = filters.owner_prefix is not None
    while True:
        query = _narrowed(_listing(filters.deleted, across, bool(after)), filters)
        query = query if MARK in (filters.metadata or ()) else query.where(IS_CHAT)
        bounds = dict(zip(("last_activity", "last_session_id", "last_owner"), after, strict=False))
        rows = scope.execute(query, size=size, **bounds).all()
        for row in rows:
            after = (row.activity, row.session_id, row.owner)
            yield after, to_session(opened(scope, row)._mapping)
        if len(rows) < size:
            return
        size = min(max(size * 8, _FIRST_READ), _LARGEST_READ)


@cache
def _listing(deleted: bool, across: bool, resumed: bool) -> Select[Any]:
    order = [_s.activity, _s.session_id, *[_s.owner] * across]
    query = select(sessions).where(_s.deleted_at > ZERO if deleted else _s.deleted_at == ZERO)
    if not across:
        query = query.where(owned(sessions))
    if resumed:
        query = query.where(precedes(order, [bindparam(f"last_{c.name}") for c in order]))
    # Citus refuses the subquery in `PAGE_SIZE` where a statement visits several shards.
    size = bindparam("size", type_=BigInteger) if across else PAGE_SIZE
    return query.order_by(*(column.desc() for column in order)).limit(size)


def _narrowed(query: Select[Any], filters: _Filters) -> Select[Any]:
    if filters.owner_prefix is not None:
        query = query.where(starts_with(_s.owner, filters.owner_prefix))
    if filters.since is not None:
        query = query.where(_s.activity >= min(filters.since * 1000, MAX_INT64))
    if filters.until is not None:
        query = query.where(_s.activity < min(filters.until * 1000, MAX_INT64))
    if filters.metadata:
        clues = (clue for clue in _clues(filters.metadata) if len(clue) < _LONGEST_CLUE)
        for clue in islice(clues, _MOST_CLUES):
            query = query.where(AsText(_s.metadata).contains(clue, autoescape=True))
    return query


def _clues(value: Any, label: str = "") -> Iterator[str]:
    """Texts that the stored JSON of an equal value has, in whatever order its keys are."""
    text = to_json(value).decode()
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _clues(item, f"{to_json(name).decode()}:")
    elif isinstance(value, list) and "{" in text:
        for item in value:
            yield from _clues(item)
    else:
        yield label + text


def _judge(filters: _Filters) -> Callable[[Session], bool]:
    phrases = words.phrases_of(filters.title or "")

    def accepts(session: Session) -> bool:
        if filters.metadata and not _has_all(session.metadata, filters.metadata):
            return False
        if filters.without and _has_all(session.metadata, filters.without):
            return False
        return not filters.title or (bool(phrases) and words.matches(session.title, phrases))

    return accepts


def _has_all(metadata: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(
        name in metadata and _canonical(metadata[name]) == _canonical(value)
        for name, value in wanted.items()
    )


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)  # As text, true is not 1.


def sessions_with(scope: Scope, metadata: dict[str, Any]) -> set[int]:
    """The ids of the owner's sessions that a listing finds by this `metadata`."""
    query = select(_s.session_id, _s.metadata).where(owned(sessions))
    rows = scope.execute(_narrowed(query, _Filters(metadata, None, None, None, None, False, None)))
    return {session_id for session_id, its in rows if _has_all(its, metadata)}


def owners_with(scope: Scope, prefix: str) -> list[str]:
    """The owners of sessions whose names have that prefix."""
    return scope.scalars(select(_s.owner).distinct().where(starts_with(_s.owner, prefix)))


def _previews(scope: Scope, listed: Sequence[Session]) -> list[Preview]:
    groups: dict[tuple[str, int], list[Session]] = defaultdict(list)
    by_owner = isinstance(scope.dialect, Citus)  # It runs such subqueries on one shard only.
    for index, session in enumerate(listed):
        groups[session.owner * by_owner, index // _SESSIONS_AT_ONCE].append(session)
    found: dict[tuple[str, int], tuple[str, int]] = {}
    for group in groups.values():
        found |= _read(scope, group)
    return [Preview(s, *found.get((s.owner, s.session_id), ("", 0))) for s in listed]


def _read(scope: Scope, listed: Sequence[Session]) -> dict[tuple[str, int], tuple[str, int]]:
    owners, ids = list({s.owner for s in listed}), [s.session_id for s in listed]
    query = _statement(across=len(owners) > 1, sealed=bool(scope.settings.keyring))
    rows = replace(scope, owner=owners[0]).execute(query, owners=owners, ids=ids).all()
    batches: dict[tuple[str, int], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for owner, session_id, position, seq, head in sorted(rows, key=lambda row: row[3]):
        if seq:
            batches[owner, session_id][position].append(head)
    found = {}
    for owner, session_id, count, seq, head in rows:
        if head and head.startswith(_WHOLE):
            place = {"session": session_id, "wanted": int(head.removeprefix(_WHOLE))}
            cited = fetch(replace(scope, owner=owner), by_id(False), load_media=False, **place)
            found[owner, session_id] = cited[0].text[:_TEXT_LENGTH] if cited else "", count
        elif not seq:
            replies = batches[owner, session_id]
            latest = replies[max(replies)] if replies else []
            found[owner, session_id] = _to_text(replace(scope, owner=owner), head, latest), count
    return found


def _to_text(scope: Scope, head: str | None, batches: Sequence[str]) -> str:
    """A preview's text, from the stored head of a message or else the heads of its batches."""
    read = sealer_of(scope).read_head
    cut = (from_json(read(batch), allow_partial="trailing-strings") for batch in batches)
    return (read(head) if head else "".join(batch.get("text", "") for batch in cut))[:_TEXT_LENGTH]


@cache
def _statement(across: bool, sealed: bool) -> CompoundSelect[Any]:
    """Rows of owner, session, count, 0 and head, and of owner, session, position, seq and head."""

    def whose(table: Table) -> Condition:
        return table.c.owner.in_(bindparam("owners")) if across else owned(table)

    def beside(table: Table, other: Table, *names: str) -> Condition:
        same = [table.c[name] == other.c[name] for name in ("session_id", *names)]
        return and_(table.c.owner == other.c.owner if across else owned(table), *same)

    empty = literal_column("''", String)
    is_text = or_(_d.body.like(literal_column("""'{"text"%'""")), _d.body.startswith(SEALED_SPEECH))
    here = beside(messages, sessions)
    spoken = and_(VISIBLE, ON_LINE, _c.role.in_(["user", "assistant"]), ~_c.is_summary)
    head = func.coalesce(
        _CITED_ID,
        _PARTS_HEAD,
        func.substr(_c.content, 1, SEALED_HEAD if sealed else _HEAD),
        type_=String,
    )
    in_batches = exists().where(beside(deltas, messages, "message_id"), is_text)
    latest = (
        select(head)
        .where(here, spoken, or_(head != empty, and_(_c.status == "streaming", in_batches)))
        .order_by(*NEWEST_FIRST)
        .limit(1)
    )
    latest = forcing_index(latest, messages)
    # Rows that are aside have a negative `compacted_at`. This way an index alone can answer.
    count = select(func.count()).where(here, _c.deleted_at == ZERO, _c.compacted_at >= ZERO)
    heads = select(
        _s.owner, _s.session_id, count.scalar_subquery(), ZERO, latest.scalar_subquery()
    ).where(whose(sessions), _s.session_id.in_(bindparam("ids")))

    start = func.substr(_d.body, 1, _BATCH_HEAD, type_=String)
    ahead = func.sum(func.char_length(start)).over(
        partition_by=_d["owner", "session_id", "message_id"], order_by=_d.seq, rows=(None, -1)
    )
    position = select(_c.position).where(beside(messages, deltas, "message_id"), spoken)
    batches = (
        select(_d.owner, _d.session_id, position.scalar_subquery().label("place"), _d.seq)
        .add_columns(start.label("head"), func.coalesce(ahead, 0).label("ahead"))
        .where(whose(deltas), _d.session_id.in_(bindparam("ids")), is_text)
        .subquery()
    )
    first = batches.c.place.is_not(None), batches.c.ahead < _BATCH_HEAD * (4 if sealed else 1)
    return union_all(heads, select(*list(batches.c)[:-1]).where(*first))


class _JoinedTexts(FunctionElement[str]):
    """The heads of the text parts in the text of `parts`, a line each."""

    type = String()
    inherit_cache = True


@compiles(_JoinedTexts)
def _joined_texts(element: _JoinedTexts, compiler: SQLCompiler, **options: Any) -> str:
    def parts() -> str:
        return compiler.process(element.clauses, **options)

    if compiler.dialect.name == "sqlite":
        return f"""(SELECT group_concat(substr(json_extract(value, '$.text'), 1, {_HEAD}), char(10))
            FROM json_each({parts()}) WHERE json_extract(value, '$.type') = 'text')"""
    if compiler.dialect.name == "postgresql":
        return f"""(SELECT string_agg(left(part.text, {_HEAD}), chr(10))
            FROM json_to_recordset(CAST({parts()} AS JSON)) AS part (type TEXT, text TEXT)
            WHERE part.type = 'text')"""
    # MariaDB's JSON functions fail on more than 32 levels.
    return f"""(SELECT GROUP_CONCAT(LEFT(part.text, {_HEAD}) ORDER BY part.n SEPARATOR '\n')
        FROM JSON_TABLE(IF(JSON_VALID({parts()}), {parts()}, '[]'), '$[*]' COLUMNS (
            n FOR ORDINALITY, type TEXT PATH '$.type',
            text LONGTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.text'
        )) AS part WHERE part.type = 'text')"""


def _escaped(parts: Any) -> Any:
    """JSON whose strings are escaped as text columns are, since JSON functions fail on NUL."""
    for old, new in ((ESCAPE, ESCAPE * 2), (r"\\", r"\u005c"), (r"\u0000", f"{ESCAPE}0")):
        parts = func.replace(parts, old, new, type_=String)
    return parts


_PARTS = AsText(_c.parts)
# Where only the whole message can give its text, its id stands in for its head, behind a mark that
# no stored text starts with.
_WHOLE = ESCAPE + "#"
_IN_PIECES = (
    column.contains(TEXT_IN_PIECES.has) & ~column.contains(TEXT_IN_PIECES.lacks)
    for column in (_PARTS, AsText(_c.extras))
)
_CITED_ID = case((or_(*_IN_PIECES), literal(_WHOLE).concat(cast(_c.message_id, String))))
_PARTS_HEAD = case(
    (_PARTS.contains('"type":"text"'), func.substr(_JoinedTexts(_escaped(_PARTS)), 1, _HEAD))
)
