"""The one codec between messages and rows, and the statements that read and write those rows.

Every value that is stored or read passes through the codec. That is the hot path, so it bypasses
the column types' processors, and spends no time on the fields that are empty.

A read that is `locked` sees all that was committed before the session's lock was won. Whatever
changes a message's text brings its media and the search index along.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, reduce
from operator import add, itemgetter
from typing import Any, TypeVar

from pydantic_core import from_json, to_json
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Integer,
    Select,
    and_,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    or_,
    select,
    tuple_,
    type_coerce,
)
from sqlalchemy.types import NullType, UserDefinedType

from chatledger.db.keys import SEALED, SEALED_SPEECH, Sealer
from chatledger.db.schema import (
    ESCAPE,
    AnyText,
    AsText,
    ByteLength,
    Columns,
    JsonObjectColumn,
    Packed,
    deltas,
    dump_cost,
    dump_json,
    escape,
    forcing_index,
    load_breakdown,
    load_cost,
    load_parts,
    load_tool_calls,
    messages,
    unescape,
)
from chatledger.db.scope import Scope, in_chunks, in_session, now_ms, sealer_of
from chatledger.db.threads import off_the_loop
from chatledger.errors import InvalidInputError, LimitError, NotFoundError
from chatledger.formats.shared.assembling import Deltas
from chatledger.models import Message
from chatledger.models.media import SHORTEST, detach, references
from chatledger.models.messages import (
    BLANK_MESSAGE,
    has_references,
    trusted,
    visible_text,
)
from chatledger.store import segments
from chatledger.store.conditions import (
    ACTIVE,
    ARCHIVED,
    NEWEST_FIRST,
    ON_LINE,
    ORDER,
    PAGE_SIZE,
    UNARCHIVED,
    VISIBLE,
    Condition,
    Place,
    after,
    ahead_of,
    among,
    in_live_session,
    is_message,
    of_session,
    precedes,
)
from chatledger.store.media import replace_media, store_media, with_media
from chatledger.store.sessions import SessionRow, current_read, find_session

_FIELDS = [column.name for column in messages.c if column.name in Message.model_fields]
_get_fields = itemgetter(*_FIELDS)
_ENCODERS: dict[str, Callable[[Any], Any]] = {
    column.name: escape if isinstance(column.type, AnyText) else dump_json
    for column in messages.c
    if isinstance(column.type, AnyText | JsonObjectColumn)
} | {"cost": dump_cost}
SEALED_TEXTS = "name", "content", "reasoning_content"
SEALED_JSON = "parts", "tool_calls", "extras"
_NO_DEFAULT = {
    column.name for column in messages.c if not column.nullable and not column.server_default
}


def to_columns(sealer: Sealer, stored: Sequence[Message], tiebreaks: Sequence[int] = ()) -> Columns:
    """The values for the driver, by column. A column that is empty throughout is left out."""
    transposed = zip(*[_get_fields(message.__dict__) for message in stored], strict=True)
    columns: Columns = {
        name: list(map(_ENCODERS[name], values)) if name in _ENCODERS else values
        for name, values in zip(_FIELDS, transposed, strict=True)
        if any(values) or name in _NO_DEFAULT or name in _OTHERS or (name == "cost" and 0 in values)
    }
    if sealer.keyring:
        columns |= _sealed(sealer, stored, columns.keys() | {"content"})
    if ("parts" in columns or "extras" in columns) and any(m.holds_summary for m in stored):
        columns["holds_summary"] = [m.holds_summary for m in stored]
    if "line" in columns:
        columns["compacted_at"] = [~m.compacted_at if m.line else m.compacted_at for m in stored]
    return {**columns, "tiebreak": tiebreaks} if tiebreaks else columns


def _sealed(sealer: Sealer, stored: Sequence[Message], names: Collection[str]) -> Columns:
    columns: Columns = {}
    for name in SEALED_TEXTS:
        if name in names:
            heads = (m.text if name == "content" else None for m in stored)
            columns[name] = list(map(sealer.write_text, (vars(m)[name] for m in stored), heads))
    for name in SEALED_JSON:
        if name in names:
            columns[name] = [sealer.write_json(dump_json(vars(m)[name])) for m in stored]
    return columns


def to_values(sealer: Sealer, message: Message, names: Iterable[str]) -> dict[str, Any]:
    """Some of a message's fields as `to_columns` gives them, for an UPDATE."""
    values = {name: _ENCODERS.get(name, lambda same: same)(vars(message)[name]) for name in names}
    if sealer.keyring:  # The head of the parts' text is kept in `content`.
        sealed = _sealed(sealer, [message], {*values, *["content"] * ("parts" in values)})
        values |= {name: value for name, [value] in sealed.items()}
    if "parts" in values or "extras" in values:
        values["holds_summary"] = message.holds_summary
    return values


def raw(column: ColumnElement[Any]) -> ColumnElement[Any]:
    if isinstance(column.type, JsonObjectColumn):
        return AsText(column)
    return type_coerce(column, NullType()) if isinstance(column.type, AnyText) else column


# The columns that `to_fields` takes one by one, in its order.
_UNPACKED = (
    *("session_id", "position", "message_id", "key", "role", "status"),
    *("name", "content", "reasoning_content", "tool_call_id", "model"),
    *("parts", "tool_calls", "metadata", "extras", "created_at", "updated_at"),
)
# A driver's time goes by the column, even an empty one. So these travel as one, NULL if all are 0.
_NUMBERS = (
    *("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens", "reasoning_tokens"),
    *("cache_write_tokens", "compacted_at", "deleted_at", "line", "run_id"),
)
_TEXTS = "finish_reason", "cost"
_FLAGS = "is_error", "is_summary", "usage_stale", "inherited"
# A column that is named in none of these is read through its own type, so a new one needs no code.
_NAMED = "owner", "breakdown", *_UNPACKED, *_NUMBERS, *_TEXTS, *_FLAGS
_OTHERS = [name for name in _FIELDS if name not in _NAMED]
_PACKED = [*messages.c[_NUMBERS], *(cast(flag, Integer) for flag in messages.c[_FLAGS])]
_HAS_ANY = or_(
    *(number != literal_column("0") for number in _PACKED),
    messages.c.finish_reason != literal_column("''"),
    messages.c.cost.is_not(None),
    messages.c.breakdown.is_not(None),
)
# It travels with the numbers: on SQLite as a string of JSON, elsewhere as JSON itself.
_BREAKDOWN = func.coalesce(AsText(messages.c.breakdown), literal_column("'0'"))
_EMPTY: ColumnElement[str] = literal_column("''")


def select_messages(**instead: ColumnElement[Any]) -> Select[Any]:
    """The columns that `to_messages` takes, with other expressions `instead` of some."""
    return select(
        *(
            instead[name].label(name) if name in instead else raw(messages.c[name])
            for name in _UNPACKED
        ),
        case((_HAS_ANY, Packed(*_PACKED, _BREAKDOWN, *messages.c[_TEXTS]))),
        *(messages.c[name] for name in _OTHERS),
    )


def _is_long(column: ColumnElement[Any]) -> ColumnElement[bool]:
    return ByteLength(column) > literal_column(str(LONG_BYTES))


LONG_BYTES = 64 * 1024
SELECT_MESSAGES = select_messages()
# The same rows, without what plays no part in pairing calls with their results.
SELECT_ROUNDS = select_messages(
    **dict.fromkeys(("content", "reasoning_content", "parts", "metadata"), _EMPTY),
    extras=case((messages.c.role == "tool", raw(messages.c.extras))),
)
# A long `content` comes as NULL, and long `parts` as "".
SELECT_TEXT = select(
    case((~_is_long(messages.c.content), raw(messages.c.content))),
    case((_is_long(messages.c.parts), _EMPTY), else_=raw(messages.c.parts)),
)


def to_text(sealer: Sealer, content: str | None, parts: str | None) -> str | None:
    """The visible text in a row of `SELECT_TEXT`, or None if the row was too long to come along."""
    if content is None or parts == "":
        return None
    text = sealer.read_text(content)
    return visible_text(text, load_parts(sealer.read_json(parts))) if parts else text


def to_messages(scope: Scope, rows: Sequence[Sequence[Any]]) -> list[Message]:
    """The messages in rows of `SELECT_MESSAGES`."""
    return [trusted(Message, fields) for fields in to_fields(scope, rows)]


def to_fields(scope: Scope, rows: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    """The fields of each of those messages."""
    blank, sealer = {**BLANK_MESSAGE, "owner": scope.owner}.copy, sealer_of(scope)
    read_text, read_json = sealer.read_text, sealer.read_json
    found: list[dict[str, Any]] = []
    others = [row[-len(_OTHERS) :] for row in rows] if _OTHERS else ()
    for (
        session_id, position, message_id, key, role, status,
        name, content, reasoning, call_id, model, parts, calls, metadata, extras,
        created_at, updated_at, packed,
    ) in [row[: -len(_OTHERS)] for row in rows] if _OTHERS else rows:  # fmt: skip
        m = blank()
        m["session_id"], m["position"], m["message_id"] = session_id, position, message_id
        m["role"], m["created_at"], m["updated_at"] = role, created_at, updated_at
        m["content"] = read_text(content) if ESCAPE in content else content
        m["parts"] = load_parts(read_json(parts)) if parts else []
        m["tool_calls"] = load_tool_calls(read_json(calls)) if calls else []
        m["metadata"] = (from_json(metadata) or {}) if metadata else {}
        m["extras"] = (read_json(extras) or {}) if extras else {}
        if call_id:
            m["tool_call_id"] = unescape(call_id)
        if key or name or reasoning or model or status != "complete":
            m["key"], m["name"], m["model"] = key, name and read_text(name), unescape(model)
            m["reasoning_content"], m["status"] = reasoning and read_text(reasoning), status
        if packed:
            (
                m["prompt_tokens"], m["completion_tokens"], m["total_tokens"], m["cached_tokens"],
                m["reasoning_tokens"], m["cache_write_tokens"], stamp, m["deleted_at"], m["line"],
                m["run_id"], *flags, breakdown, m["finish_reason"], cost,
            ) = from_json(packed)  # fmt: skip
            m["compacted_at"] = ~stamp if stamp < 0 else stamp
            m["cost"] = load_cost(cost) if cost else None
            if breakdown not in (0, "0"):
                is_text = isinstance(breakdown, str)
                m["breakdown"] = load_breakdown(from_json(breakdown) if is_text else breakdown)
            if 1 in flags:
                m.update(zip(_FLAGS, map(bool, flags), strict=True))
        found.append(m)
    for m, values in zip(found, others, strict=False):
        m.update(zip(_OTHERS, values, strict=True))
    return found


def to_stored_text(scope: Scope, text: str) -> str:
    """A batch of deltas for its column."""
    start = SEALED_SPEECH if text.startswith('{"text"') else SEALED
    return sealer_of(scope).write_text(text, text, start)


def from_stored_text(scope: Scope, stored: str) -> str:
    return sealer_of(scope).read_text(stored)


T = TypeVar("T")

BATCH_BYTES = 8 * 1024 * 1024
_SIZED_TEXTS = "content", "reasoning_content", "name", "tool_call_id", "model"
_SIZED_JSON = "parts", "tool_calls", "metadata", "extras"

# The bytes in a row's text and JSON, and those with its media by reference, counted as base64.
INLINE_BYTES: ColumnElement[int] = reduce(
    add, map(ByteLength, messages.c[*_SIZED_TEXTS, *_SIZED_JSON])
)
ROW_BYTES = INLINE_BYTES + messages.c.media_bytes


def media_bytes(message: Message) -> int:
    """The length in base64 of the media that a message names but does not hold."""
    return sum(-(-found.size // 3) * 4 for found in references(message))


def inline_bytes(message: Message) -> int:
    """About what `INLINE_BYTES` will say of a message."""
    fields = message.__dict__
    size = 0
    for name in _SIZED_TEXTS:
        if text := fields[name]:
            size += len(text) if text.isascii() else len(text.encode())
    for name in _SIZED_JSON:
        if value := fields[name]:
            size += len(to_json(value))
    return size


def batches(items: Iterable[T], size_of: Callable[[T], Any]) -> Iterator[list[T]]:
    """Runs of at most `BATCH_BYTES`, or of one larger item."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item) + 200  # Even an empty row takes room.
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


BODY = "content", "reasoning_content", "parts", "tool_calls"
SESSION_ID = bindparam("session", type_=BigInteger)
MESSAGE_ID = bindparam("wanted", type_=BigInteger)
_OF_MESSAGE = and_(in_session(deltas, SESSION_ID), deltas.c.message_id == MESSAGE_ID)
_BATCHES = select(deltas.c.body).where(_OF_MESSAGE).order_by(deltas.c.seq)


def is_blank(message: Message) -> bool:
    """Whether this row's text may be in batches."""
    is_open = message.status == "streaming" and not message.usage_stale
    return is_open and not any(getattr(message, name) for name in BODY)


def read_batches(scope: Scope, message: Message, *, locked: bool) -> list[str]:
    query = current_read(scope, _BATCHES, locked)
    rows = scope.execute(query, session=message.session_id, wanted=message.message_id)
    return [from_stored_text(scope, body) for body in rows.scalars().all()]


def remove_batches(scope: Scope, session_id: int, message_ids: Sequence[int]) -> None:
    named = deltas.c.message_id.in_(message_ids)
    scope.execute(deltas.delete().where(in_session(deltas, session_id), named))


Placed = tuple[Message, int]  # A message and its tiebreak.

_c = messages.c
SILENCE_MS = 25_000  # How long a run's worker may give no sign of life.
_PAGE_SIZE = 500
_OUTLINE = select(
    *_c["position", "tiebreak", "message_id", "key", "role", "is_summary", "usage_stale"],
    *_c["compacted_at", "deleted_at", "line", "kept_through"],
)


def fetch(
    scope: Scope,
    query: Select[Any],
    *,
    locked: bool = False,
    load_media: bool = True,
    **parameters: Any,
) -> list[Message]:
    """Run a query that was built on `SELECT_MESSAGES`. `with_media` can load the media later."""
    rows = scope.execute(current_read(scope, query, locked), **parameters).all()
    found = _with_deltas(scope, rows, locked)
    return with_media(scope, found, locked=locked) if load_media else found


def fetch_listing(scope: Scope, query: Select[Any], **parameters: Any) -> list[Message]:
    """Run a `listing`, without loading its media."""
    return _with_deltas(scope, scope.execute(query, **parameters).all(), locked=False)


def _with_deltas(scope: Scope, rows: Sequence[Sequence[Any]], locked: bool) -> list[Message]:
    """The messages in these rows. Only a reply in progress costs a further statement."""
    found = off_the_loop(len(rows), to_messages, scope, rows)
    for index, message in enumerate(found):
        if message.status == "streaming" and is_blank(message):
            found[index] = message = _so_far(scope, message, locked)
        if message.run_id and message.status == "streaming" and not locked:
            is_silent = now_ms() - message.updated_at > SILENCE_MS  # So its run is abandoned.
            vars(message)["status"] = "interrupted" if is_silent else "streaming"
    return found


def _so_far(scope: Scope, message: Message, locked: bool) -> Message:
    if saved := read_batches(scope, message, locked=locked):
        return message.model_copy(update=Deltas(saved).fields())
    # Nothing has arrived yet, or the text has moved into the row since that was read.
    again = SELECT_MESSAGES.where(is_message(message.session_id, message.message_id))
    rows = scope.execute(current_read(scope, again, locked)).all()
    return to_messages(scope, rows)[0] if rows else message


def fetch_rounds(scope: Scope, session_id: int) -> list[Message]:
    """A locked session's active history, with only what it takes to pair calls and results."""
    which = of_session(session_id), ACTIVE
    every = pages(scope, *which, locked=True, load_media=False, columns=SELECT_ROUNDS)
    return [detach(message, lambda _: "") for page in every for message, _ in page]


def fetch_by_name(
    scope: Scope,
    session_id: int,
    names: Sequence[int | str],
    *,
    locked: bool,
    load_media: bool = True,
) -> dict[int | str, Message]:
    """The messages that have these ids and keys, under them."""
    known: dict[int | str, Message] = {}
    for field, kind, one_of in (("message_id", int, among), ("key", str, _c.key.in_)):
        wanted: list[Any] = sorted(name for name in names if isinstance(name, kind))
        for some in in_chunks(wanted):
            query = SELECT_MESSAGES.where(of_session(session_id), one_of(some))
            found = fetch(scope, query, locked=locked, load_media=load_media)
            known |= {getattr(message, field): message for message in found}
    return known


def locked_message(
    scope: Scope, session_id: int, message_id: int, *, load_media: bool = True
) -> Message:
    found = fetch_by_name(scope, session_id, [message_id], locked=True, load_media=load_media)
    for message in found.values():
        return message
    raise no_such_message(message_id)


def read_message(
    scope: Scope, session: int | str, message_id: int, include_deleted: bool, load_media: bool
) -> Message:
    found = fetch(
        scope,
        by_id(isinstance(session, str)),
        load_media=load_media,
        session=session,
        wanted=message_id,
    )
    if found and (include_deleted or not found[0].deleted_at):
        return found[0]
    find_session(scope, session)
    raise no_such_message(message_id)


def pages(
    scope: Scope,
    *which: Condition,
    locked: bool,
    load_media: bool = True,
    columns: Select[Any] = SELECT_MESSAGES,
) -> Iterator[list[Placed]]:
    """Any number of one session's messages, in order, in pages that are bounded by bytes."""
    query = columns.add_columns(_c.tiebreak).where(*which).order_by(*ORDER)
    for first, last in _spans(scope, which, ROW_BYTES if load_media else INLINE_BYTES, locked):
        span = query.where(_c.position.between(first[0], last[0]), ~ahead_of(first), ~after(last))
        rows = scope.execute(current_read(scope, span, locked)).all()
        found = _with_deltas(scope, [row[:-1] for row in rows], locked)
        if load_media:
            found = with_media(scope, found, locked=locked)
        if found:
            yield [(message, row[-1]) for message, row in zip(found, rows, strict=True)]


def each_message(scope: Scope, session_id: int, *which: Condition) -> Iterator[Message]:
    """Any number of a locked session's messages, in order and without their media."""
    found = pages(scope, of_session(session_id), *which, locked=True, load_media=False)
    return (message for page in found for message, _ in page)


def _spans(
    scope: Scope, which: Sequence[Condition], size: Any, locked: bool
) -> Iterator[tuple[Place, Place]]:
    """The first and last place of each page, learnt without reading a body."""
    query = select(*ORDER, size).where(*which).order_by(*ORDER).limit(_PAGE_SIZE)
    page = query = current_read(scope, query, locked)
    while rows := scope.execute(page).all():
        for batch in batches(rows, itemgetter(2)):
            yield place_of(batch[0]), place_of(batch[-1])
        if len(rows) < _PAGE_SIZE:
            return
        page = query.where(after(place_of(rows[-1])))


def outlines(
    scope: Scope, *which: Condition, last: int | None = None, locked: bool = True
) -> Sequence[Any]:
    """The place, names and state of rows, without their bodies, newest first."""
    query = _OUTLINE.where(*which).order_by(*NEWEST_FIRST).limit(last)
    return scope.execute(current_read(scope, query, locked)).all()


def outline(
    scope: Scope, session_id: int, message_id: int, *which: Condition, locked: bool = True
) -> Any:
    for found in outline_if_any(scope, session_id, message_id, *which, locked=locked):
        return found
    raise no_such_message(message_id)


def outline_if_any(
    scope: Scope, session_id: int, message_id: int, *which: Condition, locked: bool = True
) -> Sequence[Any]:
    # Given an order, as in `outlines`, PostgreSQL might walk the session in that order.
    query = _OUTLINE.where(is_message(session_id, message_id), *which)
    return scope.execute(current_read(scope, query, locked)).all()


def line_outline(scope: Scope, session_id: int, message_id: int) -> Any:
    """The outline of a message that must be visible and on the current line."""
    found = outline(scope, session_id, message_id, VISIBLE)
    if found.line:
        raise InvalidInputError(f"message {message_id} is in a variant; switch to it first")
    return found


def place_of(outlined: Any) -> Place:
    return outlined.position, outlined.tiebreak


def large_ids(scope: Scope, session_id: int) -> list[int]:
    """The messages that are large enough to hold media inline."""
    large = of_session(session_id), INLINE_BYTES >= SHORTEST
    return scope.scalars(select(_c.message_id).where(*large).order_by(*ORDER))


def count(scope: Scope, session_id: int, *which: Condition) -> int:
    query = select(func.count()).where(of_session(session_id), *which)
    return int(scope.execute(query).scalar_one())


def no_such_message(message_id: int) -> NotFoundError:
    return NotFoundError(f"the session has no message {message_id}")


@cache
def by_id(by_key: bool) -> Select[Any]:
    """Parameters: `session`, and the message id `wanted`."""
    return SELECT_MESSAGES.where(in_live_session(by_key), _c.message_id == bindparam("wanted"))


@cache
def select_page(
    by_key: bool,
    newest_first: bool,
    after: bool = False,
    before: bool = False,
    compacted: bool | None = False,
    include_deleted: bool = False,
    seeks_by_row: bool = False,
    skips: bool = False,
) -> Select[Any]:
    """A page of messages, active ones by default.

    Parameters: `session`, `size`, `skipped`, and the message ids `after` and `before`.
    """
    query: Select[Any] = SELECT_MESSAGES.where(in_live_session(by_key))
    if compacted is False and not include_deleted:
        query = forcing_index(query.where(ACTIVE), messages, "messages_state")
    else:
        query = query.where(ON_LINE if compacted is None else ARCHIVED if compacted else UNARCHIVED)
        if not include_deleted:
            query = query.where(VISIBLE)
    if after:
        query = query.where(_beside("after", by_key, seeks_by_row))
    if before:
        query = query.where(_beside("before", by_key, seeks_by_row))
    query = query.order_by(*(NEWEST_FIRST if newest_first else ORDER)).limit(PAGE_SIZE)
    # Given an OFFSET, even of 0, PostgreSQL plans each call anew once sessions are long.
    return query.offset(bindparam("skipped", type_=BigInteger)) if skips else query


def _beside(side: str, by_key: bool, seeks_by_row: bool) -> Condition:
    """The messages on one side of the message that the parameter of that name gives."""
    named = [in_live_session(by_key), _c.message_id == bindparam(side)]
    if side == "before":  # What is ahead of a variant's message is not a part of the current line.
        named.append(ON_LINE)

    def of_named(*columns: Any) -> Any:
        return select(*columns).where(*named).correlate(None).scalar_subquery()

    if seeks_by_row:  # One lookup of the message instead of three.
        order = tuple_(*ORDER)
        return order.bool_op(">" if side == "after" else "<")(of_named(*ORDER))
    place = [of_named(column) for column in ORDER]
    return precedes(place, ORDER) if side == "after" else precedes(ORDER, place)


_HOLDERS = {"content", "parts", "tool_calls", "extras"}  # The fields that may hold media.


class _Encoded(UserDefinedType[Any]):
    """Keeps a column's own type from encoding a value again."""

    cache_ok = True


def insert(
    scope: Scope, row: SessionRow, stored: Sequence[Message], tiebreaks: Sequence[int] = ()
) -> None:
    """Store messages that have their owner, numbers and times."""
    done = 0
    for rows in batches(store_media(scope, stored, move=scope.settings.moves_media), inline_bytes):
        columns = to_columns(sealer_of(scope), rows, tiebreaks[done : done + len(rows)])
        if any(map(has_references, rows)):
            columns["media_bytes"] = list(map(media_bytes, rows))
        scope.dialect.insert(scope, messages, columns)
        segments.changed(scope, row, (), rows)
        done += len(rows)


def rewrite(scope: Scope, row: SessionRow, message: Message, changes: dict[str, Any]) -> Message:
    """Store validated changes to a message."""
    changes = {**changes, "updated_at": now_ms()}
    if message.status == "streaming" and changes.keys() & {*BODY, "status", "usage_stale"}:
        changes = {name: getattr(message, name) for name in BODY} | changes
        remove_batches(scope, row.session_id, [message.message_id])
    changed = message.model_copy(update=changes)
    if (size := inline_bytes(changed)) > inline_bytes(message):  # One that is too large may shrink.
        scope.settings.check_bytes(size, "this message")
    if changes.keys() & _HOLDERS:
        _update_body(scope, changed, changes.keys())
    else:
        _update(scope, _bare(changed), changes)
    if _indexed_fields(changed) != _indexed_fields(message):
        segments.changed(scope, row, [message], [changed])
    return changed


def _indexed_fields(message: Message) -> tuple[object, ...]:
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return message.text, message.name, message.status, message.deleted_at, calls


def move_media_of(scope: Scope, row: SessionRow, message_id: int) -> bool:
    """Take the large media out of a message's row, which is no edit. False if it holds none."""
    found = fetch_by_name(scope, row.session_id, [message_id], locked=True, load_media=False)
    message = found.get(message_id)
    if message is None or message.status == "streaming" or _bare(message) is message:
        return False
    _update_by_reference(scope, message, ())
    return True


def write_again(scope: Scope, message: Message, *, with_body: bool) -> None:
    """Store a message, with its media, as it is. That is no edit, but it takes the first key."""
    names = {*SEALED_TEXTS, *SEALED_JSON}
    if with_body:
        _update_body(scope, message, names)
    else:
        _update(scope, message, names.difference(BODY))


def _bare(message: Message) -> Message:
    """The message without its large media, which is not kept anywhere."""
    return detach(message, lambda _: "")


def _update_body(scope: Scope, message: Message, names: Collection[str]) -> None:
    needs_media = has_references(message) or (
        scope.settings.moves_media and inline_bytes(message) >= SHORTEST
    )
    if needs_media or not _update_if_inline(scope, message, names):
        _update_by_reference(scope, message, names)


def _update_if_inline(scope: Scope, message: Message, names: Collection[str]) -> bool:
    """The usual edit finds out in its one statement that the row has no media to let go of."""
    is_inline = messages.c.media_bytes == 0
    try:
        return bool(_update(scope, message, names, is_inline))
    except LimitError:  # It may be too large only with the media that was loaded into it.
        if outline_if_any(scope, message.session_id, message.message_id, is_inline):
            raise
        return False


def _update_by_reference(scope: Scope, message: Message, names: Collection[str]) -> None:
    hollow = replace_media(scope, message)
    _update(scope, hollow, sorted({*names, *_HOLDERS}), media_bytes=media_bytes(hollow))


def _update(
    scope: Scope, message: Message, names: Collection[str], *only_if: Condition, **more: int
) -> int:
    if any(name in names for name in (*_SIZED_TEXTS, *_SIZED_JSON)):
        scope.dialect.check_size(scope, to_columns(sealer_of(scope), [message]))
    values = to_values(sealer_of(scope), message, names)
    ready = {name: bindparam(None, value, type_=_Encoded()) for name, value in values.items()}
    this = is_message(message.session_id, message.message_id)
    return set_columns(scope, this, *only_if, **ready, **more)


def set_columns(scope: Scope, *which: Condition, **values: Any) -> int:
    """Set columns to values that need no encoding, and return on how many rows."""
    return scope.execute(messages.update().where(*which).values(values)).rowcount


def soft_delete(scope: Scope, row: SessionRow, *which: Condition, **values: Any) -> None:
    now, visible = now_ms(), (of_session(row.session_id), VISIBLE)
    segments.forget(scope, row, VISIBLE, *which)
    set_columns(scope, *visible, *which, deleted_at=now, updated_at=now, **values)
