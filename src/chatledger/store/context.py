"""Reading as much of a session as its context needs.

Sizes come first. A large message is read only once it is to be sent, and only what will be. The
rows of a long session are remembered, so that the next turn reads, builds and counts only the new.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import groupby, takewhile
from operator import add
from sys import getsizeof
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Integer,
    Select,
    Text,
    and_,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    or_,
    select,
    text,
    true,
    type_coerce,
)
from sqlalchemy.types import NullType

from chatledger.cache import bytes_of
from chatledger.context import Context, estimate_tokens
from chatledger.context.blocks import has_thinking
from chatledger.context.tokens import least_tokens
from chatledger.context.trimming import KEPT_PER_TOKEN, Horizon, Trimming, split_head
from chatledger.context.values import CountTokens, Entry, Thinking, Unanswered
from chatledger.context.window import Measures, Window
from chatledger.db.schema import AsText, ByteLength, forcing_index, messages, sessions
from chatledger.db.scope import Scope, in_chunks
from chatledger.db.threads import off_the_loop
from chatledger.errors import LimitError
from chatledger.formats.shared.notes import unpin
from chatledger.models import ChatMessage, Message, Usage
from chatledger.models.messages import MAX_INT64, Int64, copied, has_references, has_usage, trusted
from chatledger.models.messages import Text as Prose
from chatledger.store.conditions import (
    UNARCHIVED,
    VISIBLE,
    Unplanned,
    among,
    in_live_session,
    of_session,
)
from chatledger.store.methods import BaseRepository, SessionRef, reads
from chatledger.store.rows import fetch, select_messages, select_page, to_fields
from chatledger.store.sessions import find_session, is_session

_GROWTH = 3
_MARGIN = 1.3  # How much more is read than the rows so far suggest.
_USUAL_TOKENS = 160  # Of a message. Only the size of the first read depends on this.
_LARGEST_FIRST_READ = 2000
# A read takes a message's fields unasked if they are within its share of these bytes.
_UNASKED_BYTES = 256 * 1024
_LEAST_SHARE, _LARGEST_SHARE = 1024, 16 * 1024
REMEMBERED_ROWS = 16  # Fewer are read about as soon as they are checked and copied.


class Sized(NamedTuple):
    """A message, the bytes of its `content`, its `parts` with their media, and the rest of it.

    Unless it `is_whole`, its larger fields are empty.
    """

    entry: Entry
    session_id: int
    created_at: int
    is_whole: bool
    content: int = 0
    parts: int = 0
    rest: int = 0
    summary_at: int | None = None  # With the oldest rows: where the latest server's summary is.
    edition: int | None = None  # With the newest: the session's.
    held: int = 0  # Once it is remembered: the bytes of memory that it takes.


class Ends(NamedTuple):
    """The `size` newest rows of a session, or all if fewer, and what `_oldest` found.

    Those that are remembered are never changed, and no caller gets their messages.
    """

    size: int
    newest: list[Sized]
    oldest: list[Sized]
    measures: Measures


class ContextMethods(BaseRepository):
    @reads
    def get_context(
        self,
        session: SessionRef,
        *,
        instructions: Prose = "",
        max_tokens: Int64 | None = None,
        max_messages: Int64 | None = None,
        max_bytes: Int64 | None = None,
        keep_media: Int64 | None = None,
        max_result_tokens: Annotated[Int64, Field(ge=32)] | None = None,
        count_tokens: CountTokens = estimate_tokens,
        unanswered: Unanswered = "close",
        thinking: Thinking = "auto",
        step: Annotated[Int64, Field(ge=1)] = 1,
    ) -> Context:
        """The instructions, the summary and the latest whole turns that fit, as a valid request.

        `instructions` are for this request alone: a system message after the stored ones, which
        counts towards the limits. They may differ from turn to turn, so `thinking="auto"` then
        keeps only the latest turn's thinking.

        Media becomes a short note outside the latest `keep_media` turns, and where it would exceed
        `max_bytes`. A tool result beyond `max_result_tokens` keeps only its start and end. With any
        of these three, only a prompt that does not fit is a `LimitError`; without, its latest round
        too.

        Calls without a result are closed or dropped, as `unanswered` says. The cut moves `step`
        messages at a time, which spares prompt caches. `thinking="auto"` removes Anthropic thinking
        whose prefix has changed.
        """
        scope, remembered = self._scope, self._store.database.cache
        size = _first_read(max_tokens, max_messages, max_bytes)
        is_estimate = count_tokens is estimate_tokens
        count = count_tokens if is_estimate else lambda message: count_tokens(_own(message))
        trimming = Trimming(max_bytes, keep_media, max_result_tokens, count, step)
        limits = max_tokens, max_messages, count, unanswered, thinking, step, max_bytes
        window = Window(*limits, gives_way=trimming.is_asked, instructions=instructions)
        reader = Reader(scope, window, trimming)
        sends_all = size == MAX_INT64 and not trimming.is_asked
        # What the host's transaction sees may yet be rolled back.
        remembers = not (sends_all or self._store.joined)
        name = Ends, scope.owner, session, size, is_estimate, max_bytes is None
        known: Ends | None = remembered.get(name) if remembers else None

        def of_whole(entries: list[Entry], _: int) -> Context:
            edited = 0
            if not entries or has_thinking(entry.message for entry in entries):
                edited = max(
                    find_session(scope, session).edited_through, trimming.edited_through(entries)
                )
            return off_the_loop(len(entries), window.of_whole, entries, edited)

        def of_ends(entries: list[Entry], split: int) -> Context | None:
            return off_the_loop(len(entries), window.of_ends, entries[:split], entries[split:])

        # Each pass starts afresh and reads the newest rows first. So a write between two statements
        # shows in the later one: as a summary that overlaps those rows, or as an edit mark.
        while True:
            size = known.size if known else size
            light = max(_LEAST_SHARE, min(_UNASKED_BYTES // size, _LARGEST_SHARE))
            ends = _newest(scope, session, size, None if sends_all else light, known)
            window.measures.update(ends.measures if is_estimate else ())
            if len(rows := ends.newest) < size:
                context = reader.settle([], rows, of_whole)
            else:
                first = ends.oldest or _oldest(scope, session, rows, light)
                ends = ends._replace(oldest=first)
                context = reader.settle(first, rows, of_ends) if first else None
            if context:
                break
            growth = min(_GROWTH, _MARGIN / window.filled) if window.filled else _GROWTH
            size, known = min(int(size * growth) + 8, MAX_INT64), None
        if not remembers:
            return context
        if len(rows) < REMEMBERED_ROWS:
            remembered.pop(name)
            return context
        remembered.put(name, *off_the_loop(len(rows), _to_remember, ends, window.measures))
        return replace(context, messages=off_the_loop(len(rows), list, map(_own, context.messages)))


def _first_read(max_tokens: int | None, max_messages: int | None, max_bytes: int | None) -> int:
    sizes = [MAX_INT64]
    for tokens in (max_tokens, max_bytes and max_bytes // 4):
        if tokens is not None:
            sizes.append(min(tokens // _USUAL_TOKENS, _LARGEST_FIRST_READ) + 16)
    if max_messages is not None:
        sizes.append(max_messages + 8)
    return min(sizes)


def _newest(
    scope: Scope, session: int | str, size: int, light: int | None, known: Ends | None
) -> Ends:
    """One statement, which skips the `known` rows if the session has had only appends since."""
    query = newest(isinstance(session, str), light is not None)
    last = known.newest[-1] if known else None
    since = {"edition": last.edition, "start": last.entry.position} if last else _NOTHING_KNOWN
    rows = fetch_sized(scope, query, light, session=session, size=size, **since)[::-1]
    if not (known and last) or (rows and rows[0].edition != last.edition):
        return Ends(size, rows, [], {})
    # A failover or a snapshot may have undone appends, so the last known row is read again.
    is_continued = rows and (rows[0].entry, rows[0].created_at) == (last.entry, last.created_at)
    rows = known.newest + rows[1:]
    if not is_continued or (known.oldest and len(rows) < size):
        return _newest(scope, session, size, light, None)
    passed, rows = [row.entry.message for row in rows[:-size]], rows[-size:]
    lacks_prompt = _lacks_prompt(rows)
    has_new_landmark = lacks_prompt != _lacks_prompt(known.newest) or any(
        message.holds_summary or (lacks_prompt and message.role == "user") for message in passed
    )
    return Ends(size, rows, [] if has_new_landmark else known.oldest, known.measures)


_NOTHING_KNOWN = {"edition": -1, "start": 0}


def _to_remember(ends: Ends, measures: Measures) -> tuple[Ends | None, int]:
    """The rows ahead of any reply in progress, whose end is no new edition, and their bytes."""
    ended = takewhile(lambda row: row.entry.status != "streaming", ends.newest)
    rows, first = list(map(_weighed, ended)), list(map(_weighed, ends.oldest))
    ids = (id(row.entry.message) for row in first + rows)
    kept = {name: measures[name] for name in ids if name in measures}
    size = sum(row.held for row in first + rows)
    return Ends(ends.size, rows, first, kept) if rows else None, size + _ROW_BYTES


_ROW_BYTES = 2200  # Of a remembered row whose message is empty.


def _weighed(row: Sized) -> Sized:
    if row.held:
        return row
    message = row.entry.message
    held = _ROW_BYTES + getsizeof(message.content) + getsizeof(message.reasoning_content)
    if message.parts or message.tool_calls or message.extras or message.usage:
        held += bytes_of([message.parts, message.tool_calls, message.extras, message.usage])
    return Sized._make((*row[:-1], held))


def _own(message: ChatMessage) -> ChatMessage:
    """A copy that shares nothing with a remembered message."""
    if message.parts or message.tool_calls or message.extras or message.usage:
        return trusted(ChatMessage, copied(message.__dict__))
    return trusted(ChatMessage, {**message.__dict__, "parts": [], "tool_calls": [], "extras": {}})


def _lacks_prompt(rows: list[Sized]) -> bool:
    asked = (row for row in rows if row.entry.message.role == "user")
    return not any(row.entry.message.text.strip() or not row.is_whole for row in asked)


def _oldest(scope: Scope, session: int | str, rows: list[Sized], light: int) -> list[Sized]:
    """What `Window.of_ends` needs from before the newest `rows`; nothing if the two ends meet."""
    by_key, end = isinstance(session, str), rows[0].entry.position
    later = []
    if _lacks_prompt(rows):
        later = fetch_sized(
            scope, latest_before(by_key, "user"), light, session=session, end=end, size=1
        )
    size = 3
    while True:
        found = fetch_sized(
            scope, oldest(by_key), _LARGEST_SHARE, session=session, end=end, size=size
        )
        head, rest = split_head([row.entry for row in found])
        if rest or len(found) < size:
            break
        size *= _GROWTH
    if not rest or rest[0].position >= end:
        return []
    if (summary_at := found[0].summary_at) and summary_at > rest[0].position:
        query = latest_before(by_key)
        later += fetch_sized(scope, query, light, session=session, end=summary_at + 1, size=1)
    landmarks = {row.entry.position: row for row in later}
    return found[: len(head) + 1] + [
        landmarks[p] for p in sorted(landmarks) if p > rest[0].position
    ]


_FIRST_BATCH = 256 * 1024  # The bytes that may be read before it is sure that they will be sent.

Choose = Callable[[list[Entry], int], Context | None]


@dataclass
class Reader:
    """Chooses a window with stand-ins for what is unread, reads those in it, and chooses again.

    A stand-in costs the least that its message can, so whatever is left out for it had to be.
    """

    scope: Scope
    window: Window
    trimming: Trimming
    _read: dict[tuple[int, bool], Entry] = field(default_factory=dict)
    allowance: int = _FIRST_BATCH

    def settle(self, oldest: list[Sized], newest: list[Sized], choose: Choose) -> Context | None:
        """What `choose` makes of the rows. None if that needs more, or if one has since gone."""
        rows = oldest + newest
        entries, horizon, unread = off_the_loop(len(rows), self._first_sight, rows)
        while True:
            context, wanted = None, list(unread)
            if (
                not unread
                or sum(self._cost(rows[i], entries[i], horizon) for i in unread) > self.allowance
            ):
                try:
                    context = choose(entries, len(oldest))
                    newer = [index for index in unread if index >= len(oldest)]
                    wanted = _sent(entries, unread, context) if context else newer
                except LimitError:
                    if not (wanted := _indispensable(entries, unread)):
                        raise
            if not wanted:
                return context
            batch = self._batch(wanted, rows, entries, horizon)
            if not self._load(batch, rows, entries, horizon):
                return None
            unread = sorted(set(unread) - set(batch))

    def _first_sight(self, rows: list[Sized]) -> tuple[list[Entry], Horizon, list[int]]:
        entries = [row.entry for row in rows]
        is_asked = self.trimming.is_asked and entries
        horizon = self.trimming.horizon(entries) if is_asked else Horizon()
        unread = []
        for index, row in enumerate(rows):
            if row.is_whole:
                if is_asked:
                    entries[index] = self.trimming.trimmed(entries[index], horizon)
            elif known := self._read.get((row.entry.message_id, horizon.hides(entries[index]))):
                entries[index] = known
            else:
                unread.append(index)
                entries[index] = self._stand_in(row, entries[index], horizon)
        return entries, horizon, unread

    def _stand_in(self, row: Sized, entry: Entry, horizon: Horizon) -> Entry:
        message = entry.message
        stand_in = message.model_copy(update={"content": HOLE})
        if message.holds_summary or (message.role == "tool" and self.trimming.max_result_tokens):
            text = media = 0
        elif row.parts:  # A reply's parts may be thinking, which is not always sent.
            text, media = 0, row.parts * (message.role != "assistant" and not horizon.hides(entry))
        else:
            text, media = row.content, 0
        is_known = self.window.count_tokens is estimate_tokens
        # Encryption makes a stored value a third larger.
        self.window.assume(stand_in, is_known * least_tokens(text, media), (text + media) * 2 // 3)
        return entry._replace(message=stand_in)

    def _ends(self, entry: Entry) -> int | None:
        """How many characters of each end of a result are enough to shorten it."""
        limit = self.trimming.max_result_tokens
        # Half as many again, since the database counts an escaped character as two.
        return (
            min(limit * KEPT_PER_TOKEN * 3 // 2, 2**30)
            if limit and entry.message.role == "tool"
            else None
        )

    def _cost(self, row: Sized, entry: Entry, horizon: Horizon) -> int:
        """About how many bytes it will take to read a message."""
        content = min(row.content, 3 * ends) if (ends := self._ends(entry)) else row.content
        return content + row.rest + (min(row.parts, 1024) if horizon.hides(entry) else row.parts)

    def _batch(
        self, wanted: list[int], rows: list[Sized], entries: list[Entry], horizon: Horizon
    ) -> list[int]:
        """The newest of them, up to as many bytes again as have been read, and at least one."""
        batch: list[int] = []
        total = 0
        for index in reversed(wanted):
            cost = self._cost(rows[index], entries[index], horizon)
            if batch and total + cost > self.allowance:
                break
            batch.append(index)
            total += cost
        self.allowance += total // 2
        return batch

    def _load(
        self, batch: list[int], rows: list[Sized], entries: list[Entry], horizon: Horizon
    ) -> bool:
        def way(index: int) -> tuple[bool, int]:
            return horizon.hides(entries[index]), self._ends(entries[index]) or 0

        for (hidden, ends), group in groupby(sorted(batch, key=way), way):
            places = {entries[index].message_id: index for index in group}
            found = self._bodies(rows[0].session_id, list(places), hidden, ends, horizon)
            if len(found) < len(places):
                return False
            for entry in found:
                index = places[entry.message_id]
                entries[index] = entry._replace(size=entries[index].size)
                self._read[entry.message_id, hidden] = entries[index]
        return True

    def _bodies(
        self, session_id: int, ids: list[int], hidden: bool, ends: int, horizon: Horizon
    ) -> list[Entry]:
        """The messages, trimmed. One with a hole that trimming does not remove is read again."""
        found = fetch_bodies(self.scope, session_id, ids, media=not hidden, ends=ends or None)
        entries = []
        if hidden or ends:
            tried = [(message, self._usable(message, horizon)) for message in found]
            entries = [entry for _, entry in tried if entry]
            again = [message.message_id for message, entry in tried if not entry]
            found = fetch_bodies(self.scope, session_id, again) if again else []
        return entries + [self.trimming.trimmed(entry, horizon) for entry in to_entries(found)]

    def _usable(self, message: Message, horizon: Horizon) -> Entry | None:
        first, hole, last = message.content.partition(HOLE)
        kept = (self.trimming.max_result_tokens or 0) * KEPT_PER_TOKEN
        if hole and min(len(first), len(last)) <= kept:
            return None
        if any(part.type == "opaque" and not isinstance(part.data, dict) for part in message.parts):
            return None
        entry = self.trimming.trimmed(to_entries([message])[0], horizon)
        is_partial = has_references(entry.message) or HOLE in entry.message.model_dump_json()
        return None if is_partial else entry


def _sent(entries: list[Entry], unread: list[int], context: Context) -> list[int]:
    """Those of the `unread` that lie in no gap of the context, or hold a server's summary."""
    if not unread:
        return unread
    places = {entry.message_id: index for index, entry in enumerate(entries)}
    gaps = [
        range(places.get(gap.after or 0, -1) + 1, places.get(gap.before or 0, len(entries)))
        for gap in context.left_out
    ]
    return [
        index
        for index in unread
        if not any(index in gap for gap in gaps) or entries[index].message.holds_summary
    ]


def _indispensable(entries: list[Entry], unread: list[int]) -> list[int]:
    """Those of the `unread` that are in the head, or are the latest prompt or round."""
    roles = [entry.message.role for entry in entries]
    prompt = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    start = len(roles)
    for skipped in (("tool", "system", "developer"), ("assistant",)):
        while start and roles[start - 1] in skipped:
            start -= 1
    head = len(split_head(entries)[0])
    return [index for index in unread if index < head or index == prompt or index >= start]


# Stands for what a read has left in the database. A text that holds it by chance is read whole.
HOLE = "<chatledger: not read>"

_c = messages.c
_EMPTY: ColumnElement[str] = literal_column("''")
# PostgreSQL counts a bare parameter's cast for each row, and so plans long sessions' reads anew.
_LIGHT = Unplanned(bindparam("light", type_=BigInteger))
_COUNTS = tuple(Usage.model_fields)
_BODY = tuple(ChatMessage.model_fields)
_NO_SIZES = 0, 0, 0, None, None
_NULL: ColumnElement[Any] = literal_column("NULL")
_CHUNK = 100
_OTHERS = "reasoning_content", "tool_calls", "extras"
_FIRST_PARTS = 16  # How many of a message's parts can be read without their data.


def fetch_sized(
    scope: Scope, query: Select[Any], light: int | None, **parameters: Any
) -> list[Sized]:
    """Run one of this module's queries. Only fields of up to `light` bytes come, or all if None."""
    rows = scope.execute(query, light=light, **parameters).all()
    return off_the_loop(len(rows), _sized, rows, light, scope)


def _sized(rows: Sequence[Sequence[Any]], light: int | None, scope: Scope) -> list[Sized]:
    sized = []
    # A few at a time, so that the other fields are soon freed: the garbage collector's pauses,
    # which stop every thread, grow with the objects that are alive.
    for chunk in in_chunks(rows, _CHUNK):
        found = to_fields(scope, chunk if light is None else [row[:-5] for row in chunk])
        for fields, row in zip(found, chunk, strict=True):
            content, parts, rest, _, _ = measured = _NO_SIZES if light is None else row[-5:]
            entry = _to_entry(fields, content + parts + rest)
            is_whole = (
                (light is None or (content <= light and parts <= light and rest <= light))
                and fields["status"] != "streaming"
                and not ((parts or rest or light is None) and has_references(entry.message))
            )
            names = fields["session_id"], fields["created_at"]
            sized.append(Sized._make((entry, *names, is_whole, *measured, 0)))
    return sized


def to_entries(stored: Sequence[Message]) -> list[Entry]:
    """The messages without their pins. This changes `stored`, which has just been read."""
    return [_to_entry(vars(message).copy(), 0) for message in stored]


def _to_entry(row: dict[str, Any], size: int) -> Entry:
    counted = row["total_tokens"] or (row["role"] == "assistant" and has_usage(row))
    row["usage"] = trusted(Usage, {name: row[name] for name in _COUNTS}) if counted else None
    body = {name: row[name] for name in _BODY}
    chat = trusted(ChatMessage, body)
    if body["extras"] or body["parts"] or body["tool_calls"]:
        unpin(chat)
    return Entry(row["message_id"], row["position"], row["status"], row["is_summary"], chat, size)


def _text(name: str) -> ColumnElement[Any]:
    is_json = name not in ("content", "reasoning_content")
    return AsText(_c[name]) if is_json else type_coerce(_c[name], NullType())


def _with_sizes(
    listing: Select[Any],
    summary_at: ColumnElement[Any] = _NULL,
    edition: ColumnElement[Any] = _NULL,
) -> Select[Any]:
    light = {
        name: case((ByteLength(_c[name]) <= _LIGHT, _text(name)), else_=_EMPTY)
        for name in ("content", "parts", *_OTHERS)
    }
    # The window must know a server's summary when it sees one, so that one always comes.
    for name in ("parts", "extras"):
        comes = or_(_c.holds_summary, ByteLength(_c[name]) <= _LIGHT)
        light[name] = case((comes, _text(name)), else_=_EMPTY)
    return listing.with_only_columns(
        *select_messages(**light, metadata=_EMPTY).selected_columns,
        ByteLength(_c.content),
        ByteLength(_c.parts) + _c.media_bytes,
        reduce(add, map(ByteLength, _c[_OTHERS])),
        summary_at.label("summary_at"),
        edition.label("edition"),
    )


@cache
def newest(by_key: bool, with_sizes: bool) -> Select[Any]:
    """Parameters: `session`, `size`, and the position to `start` at if this is its `edition`."""
    listing = select_page(by_key, True)
    if not with_sizes:
        return listing

    def of_its_row(value: ColumnElement[int]) -> ColumnElement[int]:
        return select(value).where(is_session(by_key)).scalar_subquery()

    is_known = sessions.c.edition == bindparam("edition")
    start = case((is_known, bindparam("start", type_=BigInteger)), else_=literal_column("0"))
    listing = listing.where(_c.position >= of_its_row(start))
    return _with_sizes(listing, edition=of_its_row(sessions.c.edition))


@cache
def oldest(by_key: bool) -> Select[Any]:
    """Parameters: `session`, `size`, and the position `end`, ahead of which a summary is sought."""
    # The bare name is what the partial index was made for; MariaDB needs the comparison.
    holds = text("holds_summary"), _c.holds_summary == true()
    summaries = select(_c.position).where(in_live_session(by_key), *holds, VISIBLE, UNARCHIVED)
    latest = summaries.where(_c.position < bindparam("end")).order_by(_c.position.desc())
    latest = forcing_index(latest.limit(literal_column("1")), messages, "messages_summaries")
    return _with_sizes(select_page(by_key, False), latest.correlate(None).scalar_subquery())


@cache
def latest_before(by_key: bool, role: str | None = None) -> Select[Any]:
    """The newest messages ahead of the position `end`. Also `session` and `size`."""
    query = _with_sizes(select_page(by_key, True)).where(_c.position < bindparam("end"))
    return query.where(_c.role == role) if role else query


def fetch_bodies(
    scope: Scope,
    session_id: int,
    ids: Sequence[int],
    *,
    media: bool = True,
    ends: int | None = None,
) -> list[Message]:
    """Those of one session's messages that are still active, whole or with a `HOLE`.

    That stands for the data of the parts if `media` is false, and for the middle of a `content`
    of more than three times `ends` characters.
    """
    is_plain = scope.settings.keyring is None  # SQL cannot look inside an encrypted value.
    query = _bodies(scope.connection.dialect.name, is_plain and not media, is_plain and bool(ends))
    given: dict[str, Any] = {"session": session_id, "ends": ends, "longest": 3 * (ends or 0)}
    queries = (query.where(among(some)) for some in in_chunks(ids))
    return [m for each in queries for m in fetch(scope, each, load_media=media, **given)]


@cache
def _bodies(dialect: str, hollow: bool, clipped: bool) -> Select[Any]:
    instead: dict[str, ColumnElement[Any]] = {"metadata": _EMPTY}
    if hollow:
        instead["parts"] = func.coalesce(_without_data(dialect), _text("parts"))
    if clipped:
        instead["content"] = _ends_of_content(dialect)
    return select_messages(**instead).where(of_session(bindparam("session")), VISIBLE, UNARCHIVED)


def _without_data(dialect: str) -> ColumnElement[Any]:
    if dialect == "postgresql":  # Its JSON functions refuse a text that has a NUL.
        arguments = ['"data":"[A-Za-z0-9+/=_-]+"', f'"data":"{HOLE}"', "g"]
        return func.regexp_replace(_text("parts"), *map(_constant, arguments))
    arguments = [word for index in range(_FIRST_PARTS) for word in (f"$[{index}].data", HOLE)]
    return func.json_replace(_text("parts"), *map(_constant, arguments))


def _constant(word: str) -> ColumnElement[str]:
    return literal_column(f"'{word}'", Text())


def _ends_of_content(dialect: str) -> ColumnElement[Any]:
    content, ends = type_coerce(_c.content, Text()), bindparam("ends", type_=Integer)
    length = func.length(content) if dialect == "sqlite" else func.char_length(content)
    first = func.substr(content, 1, ends, type_=Text())
    last = func.substr(content, cast(length, Integer) - ends + 1, type_=Text())
    # Media by reference goes back at an offset, which holds only in the whole text.
    is_long = and_(length > bindparam("longest", type_=BigInteger), _c.media_bytes == 0)
    return case((is_long, first + _constant(HOLE) + last), else_=content)
