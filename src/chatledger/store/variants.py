"""Variants: the lines that a session keeps when a reply is regenerated or a question edited.

Making the current line follow a framework that removes and reorders messages.

Setting the end of a locked session aside as a variant, and bringing a variant back.

A session is a tree, of which one line is current. Positions grow along every line, so an append
needs to know nothing of this: it continues the current line. A variant is a stretch of rows with
the same `line`, and an entry in `asides` that says where it parts from which other line.

Summaries form a tree as well. A variant remembers the one that was active when it was left. A
compaction that the current line does not have is undone, and its entry says how to redo it.

Which messages stand in the same place: the "2 of 3" of a reply that was regenerated.

Taking single messages of a locked session off the current line, and putting them at its end.

A message that is aside in no variant has its own id for `line`, and no entry in `asides`.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import BigInteger, and_, case, exists, func, literal, or_, select, union_all

from chatledger.db.schema import asides, forcing_index, messages
from chatledger.db.scope import Scope, in_session
from chatledger.errors import InvalidInputError
from chatledger.models import Message, Session
from chatledger.models.messages import INSTRUCTION_ROLES, Int64, Key
from chatledger.store.compaction import (
    archive,
    leading_instructions,
    retire_summaries,
    settle,
    unarchive,
)
from chatledger.store.conditions import (
    ACTIVE,
    NEWEST_FIRST,
    ON_LINE,
    ORDER,
    UNARCHIVED,
    VISIBLE,
    Condition,
    after,
    ahead_of,
    is_message,
    of_session,
)
from chatledger.store.methods import BaseRepository, Id, SessionRef, StateValue, reads, writes
from chatledger.store.rows import (
    fetch_by_name,
    line_outline,
    outline,
    outline_if_any,
    outlines,
    place_of,
    set_columns,
    soft_delete,
)
from chatledger.store.sessions import (
    ZERO,
    SessionRow,
    current_read,
    find_session,
    lock_session,
    record_write,
    to_session,
)
from chatledger.store.state import put_state


class VariantMethods(BaseRepository):
    @writes
    def branch(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Session:
        """Set a message and all after it aside as a variant. The next append takes its place.

        If the message is archived, the history ahead of it becomes active again, and the summaries
        that covered it go with the variant.
        """
        return branch(self._scope, session, message_id, expected_version)

    @reads
    def list_variants(self, session: SessionRef, message_id: Id) -> list[Message]:
        """The messages that stand in this one's place, itself among them, oldest first.

        The one that is not `aside`, if any, is on the current line.
        """
        scope = self._scope
        session_id = find_session(scope, session).session_id
        ids = same_place(
            scope, session_id, outline(scope, session_id, message_id, VISIBLE, locked=False)
        )
        found = fetch_by_name(scope, session_id, ids, locked=False).values()
        return sorted(found, key=lambda message: message.position)

    @writes
    def switch_variant(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Session:
        """Make a message's line current again, as it was left, with the compactions that it had.

        The line that was current becomes a variant. Naming a message of that line changes nothing.
        """
        return switch_variant(self._scope, session, message_id, expected_version)

    @writes
    def arrange_messages(
        self,
        session: SessionRef,
        ids: Sequence[Id] = (),
        *,
        aside: Sequence[Id] = (),
        state: Mapping[Key, StateValue] | None = None,
        expected_version: Int64 | None = None,
    ) -> Session:
        """Take the messages of `aside` off the current line, and put those of `ids` at its end.

        They keep their ids. One that is set aside here is nobody's variant, and comes back by being
        named in `ids`. Summaries, archived messages and variants stay as they are, and ids that
        name no message are passed over. `state` is set, as by `set_state`, in the same transaction.
        """
        scope = self._scope
        if len({*ids, *aside}) < len(ids) + len(aside):
            raise InvalidInputError("name each message once, in `ids` or in `aside`")
        row = lock_session(scope, session, expected_version)
        set_aside(scope, row, aside)
        last_position = move_to_end(scope, row, ids)
        put_state(scope, row.session_id, state or {})
        # The moved messages too may follow another history than the one that they were written for.
        return to_session(
            record_write(scope, row, last_position=last_position, edited_through=last_position)
        )

    @writes
    def rewind(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Session:
        """Soft-delete everything after a message, to edit or regenerate from there.

        If the message is archived, the history up to it becomes active again, and the summaries
        that covered it are retired. Variants that go on from a deleted message are deleted with it.
        """
        scope = self._scope
        row = lock_session(scope, session, expected_version)
        end = line_outline(scope, row.session_id, message_id)
        soft_delete(scope, row, ON_LINE, after(place_of(end)))
        delete_variants_after(scope, row, end.position)
        if end.compacted_at:
            retire_summaries(scope, row)
        stamp = _reopen(scope, row, end)
        return to_session(
            record_write(scope, row, edited=bool(end.compacted_at), compacted_at=stamp)
        )


def branch(
    scope: Scope, session: int | str, message_id: int, version: int | None = None
) -> Session:
    row = lock_session(scope, session, version)
    first = _spoken(line_outline(scope, row.session_id, message_id))
    return to_session(record_write(scope, row, edited=branch_at(scope, row, first)))


def switch_variant(
    scope: Scope, session: int | str, message_id: int, version: int | None = None
) -> Session:
    row = lock_session(scope, session, version)
    if not (line := _spoken(outline(scope, row.session_id, message_id, VISIBLE)).line):
        return to_session(row._mapping)
    edited = switch_to(scope, row, line)
    stamp = settle(scope, row) if edited else row.compacted_at  # A summary may be deleted by now.
    return to_session(record_write(scope, row, edited=edited, compacted_at=stamp))


def _spoken(found: Any) -> Any:
    if found.is_summary:
        raise InvalidInputError("a summary has no variants; name a message of the conversation")
    return found


def _reopen(scope: Scope, row: SessionRow, end: Any) -> int:
    """Undo the compactions that passed the message with which the session now ends."""
    if end.compacted_at:
        unarchive(scope, row, end.compacted_at)
    elif end.role not in INSTRUCTION_ROLES:  # Only these stay active ahead of a summary.
        return int(row.compacted_at)
    return settle(scope, row)


CURRENT, COMPACTION = 0, -1  # Values of `within`.

_c = messages.c
_a = asides.c
_FLIPPED = -1 - _c.compacted_at  # Its own inverse, and negative while a row is aside.


def entries(scope: Scope, session_id: int, *which: Condition, locked: bool = True) -> list[Any]:
    query = select(asides).where(in_session(asides, session_id), *which)
    return list(scope.execute(current_read(scope, query, locked)))


def parting(within: Any, since: Any = ZERO) -> Condition:
    """The variants that part from a line at or behind a position."""
    return and_(_a.within == within, _a.follows >= ZERO, _a.follows >= since)


def rows_of(entry: Any) -> Condition:
    """Of an entry or, given `asides.c`, of each entry in turn."""
    reach = _c.position >= entry.follows, _c.position <= entry.last
    return and_(of_session(entry.session_id), *reach, _c.line == entry.line)


def branch_at(scope: Scope, row: SessionRow, first: Any) -> bool:
    """Set a message of the current line and all after it aside. True if that undid a compaction."""
    ahead = of_session(row.session_id), ON_LINE, VISIBLE, ahead_of(place_of(first))
    before = spoken = outlines(scope, *ahead, last=1)
    if before and before[0].is_summary:
        spoken = outlines(scope, *ahead, ~_c.is_summary, last=1)
    since = spoken[0].position if spoken else 0
    # It joins the variants that already stand in its place.
    siblings = entries(scope, row.session_id, parting(CURRENT, since), _a.follows < first.position)
    follows = max((e.follows for e in siblings), default=before[0].position if before else 0)
    left_with = summary = _active_summary(scope, row)
    while summary and summary.position > follows:
        summary = _undo(scope, row, summary)
    _set_aside(scope, row, follows, left_with.message_id if left_with else 0)
    return bool(summary != left_with)


def switch_to(scope: Scope, row: SessionRow, line: int) -> bool:
    """Make a variant current, as it was left. True if that undid or redid a compaction."""
    path = _chain(scope, row, line, "within")
    if not path or path[0].within != CURRENT:
        raise InvalidInputError("that message is in no variant that can be made current")
    redone = _chain(scope, row, path[-1].summary_id, "summary_id", _a.within == COMPACTION)
    shared = (redone or path[-1:])[0].summary_id
    left_with = summary = _active_summary(scope, row)
    while summary and summary.message_id != shared:
        summary = _undo(scope, row, summary)
    # The line that is left may have had some of the same compactions undone just now.
    redone = _chain(scope, row, path[-1].summary_id, "summary_id", _a.within == COMPACTION)
    summary_id = left_with.message_id if left_with else 0
    for variant in path:
        _set_aside(scope, row, variant.follows, summary_id)
        _bring(scope, row, variant)
        summary_id = variant.summary_id
    for compaction in redone:
        _bring(scope, row, compaction)
        for found in outline_if_any(scope, row.session_id, compaction.line):
            covered = and_(after((compaction.follows, 0)), ahead_of(place_of(found)))
            archive(scope, row, covered, [], compaction.stamp)
    return bool(redone or summary != left_with)


def delete_variants_after(scope: Scope, row: SessionRow, position: int) -> None:
    """Soft-delete the variants that continue the current line from behind a position."""
    doomed = entries(scope, row.session_id, parting(CURRENT, position + 1))
    for variant in doomed:  # The list grows by the variants within each.
        doomed += entries(scope, row.session_id, parting(variant.line))
        own = _chain(scope, row, variant.summary_id, "summary_id", _a.within == COMPACTION)
        for entry in (variant, *(compaction for compaction in own if compaction.last > position)):
            soft_delete(scope, row, rows_of(entry))


def _chain(scope: Scope, row: SessionRow, line: int, link: str, *which: Condition) -> list[Any]:
    """An entry and those that its column `link` leads to, the furthest first."""
    chain: dict[int, Any] = {}
    while line > 0 and line not in chain:
        if not (found := entries(scope, row.session_id, _a.line == line, *which)):
            break
        chain[line], line = found[0], found[0]._mapping[link]
    return list(chain.values())[::-1]


def _set_aside(scope: Scope, row: SessionRow, follows: int, summary_id: int) -> None:
    rest = of_session(row.session_id), ON_LINE, _c.position > follows
    first = select(_c.message_id).where(*rest).order_by(*ORDER).limit(1)
    if line := scope.execute(current_read(scope, first)).scalar():
        [last] = outlines(scope, *rest, last=1)
        set_columns(scope, *rest, line=line, compacted_at=_FLIPPED)
        _repoint(scope, row, parting(CURRENT, follows + 1), line)
        _add_entry(scope, row, line, CURRENT, follows, last.position, summary_id)


def _bring(scope: Scope, row: SessionRow, entry: Any) -> None:
    set_columns(scope, rows_of(entry), line=CURRENT, compacted_at=_FLIPPED)
    _repoint(scope, row, parting(entry.line), CURRENT)
    scope.execute(asides.delete().where(in_session(asides, row.session_id), _a.line == entry.line))


def _repoint(scope: Scope, row: SessionRow, which: Condition, line: int) -> None:
    statement = asides.update().where(in_session(asides, row.session_id), which)
    scope.execute(statement.values(within=line))


def _add_entry(scope: Scope, row: SessionRow, *numbers: int, stamp: int = 0) -> None:
    values = dict(zip(("line", "within", "follows", "last", "summary_id"), numbers, strict=True))
    scope.execute(
        asides.insert(), owner=scope.owner, session_id=row.session_id, stamp=stamp, **values
    )


def _active_summary(scope: Scope, row: SessionRow) -> Any:
    """Only instructions can be active ahead of it, so the search ends at once."""
    if not row.compacted_at:
        return None
    candidate = or_(_c.is_summary, _c.role.not_in(INSTRUCTION_ROLES))
    query = select(*ORDER, _c.message_id, _c.is_summary).order_by(*ORDER).limit(1)
    query = query.where(of_session(row.session_id), ACTIVE, candidate)
    found = scope.execute(
        current_read(scope, forcing_index(query, messages, "messages_state"))
    ).first()
    return found if found and found.is_summary else None


def _undo(scope: Scope, row: SessionRow, summary: Any) -> Any:
    """Set the active summary aside, and return the one that is active then."""
    here, ahead = of_session(row.session_id), ahead_of(place_of(summary))
    kept = outlines(scope, here, ACTIVE, ahead, last=1)
    archived = here, _c.deleted_at == ZERO, _c.compacted_at > ZERO, ahead
    latest = select(_c.compacted_at).where(*archived).order_by(_c.compacted_at.desc()).limit(1)
    latest = forcing_index(latest, messages, "messages_state")
    stamp = scope.execute(current_read(scope, latest)).scalar()
    named = is_message(row.session_id, summary.message_id)
    set_columns(scope, named, line=summary.message_id, compacted_at=_FLIPPED)
    if stamp:
        unarchive(scope, row, stamp, ahead)
        settle(scope, row)
    earlier = _active_summary(scope, row)
    numbers = (
        kept[0].position if kept else 0,
        summary.position,
        earlier.message_id if earlier else 0,
    )
    _add_entry(
        scope, row, summary.message_id, COMPACTION, *numbers, stamp=stamp or row.compacted_at
    )
    return earlier


_SPOKEN = VISIBLE & ~_c.is_summary


def same_place(scope: Scope, session_id: int, found: Any) -> list[int]:
    """The ids that stand in the place of an outlined message, in no order."""
    for entry in entries(scope, session_id, _a.line == found.line, locked=False):
        if (
            scope.execute(select(_first(_c.message_id, rows_of(entry)))).scalar()
            == found.message_id
        ):
            onward = of_session(session_id), _c.line == entry.within, _c.position > entry.follows
            own = scope.execute(select(_first(_c.message_id, *onward))).scalar()
            here = and_(parting(entry.within), _a.follows == entry.follows)
            others = _parting(scope, session_id, here)[entry.follows]
            return [*filter(None, [own]), *others.values()]
    places = _parting(scope, session_id, _ahead_of(session_id, found.line, [found]))
    return [found.message_id, *places[max(places, default=0)].values()]


def add_variants(scope: Scope, page: Sequence[Message]) -> None:
    """Fill `variants` in a page of the current line, with one statement."""
    session_id, count = page[0].session_id, len(leading_instructions(page))
    spoken = [m for m in page[count:] if not (m.deleted_at or m.is_summary)]
    # Only between the leading instructions and the rest does a page leave messages out.
    runs = [run for run in ([m for m in page[:count] if not m.deleted_at], spoken) if run]
    if not runs:
        return
    places = _parting(scope, session_id, *(_ahead_of(session_id, CURRENT, run) for run in runs))
    listed = [message for run in runs for message in run]
    for follows in sorted(places):  # Behind deleted messages, the latest place counts.
        message = listed[bisect(listed, follows, key=lambda m: m.position)]
        ids = places[follows] | {message.position: message.message_id}
        vars(message)["variants"] = tuple(ids[position] for position in sorted(ids))


def _ahead_of(session_id: int, line: int, run: Sequence[Any]) -> Condition:
    """The variants that part from a line just ahead of any of its consecutive messages."""
    ahead = of_session(session_id), _c.line == line, _c.position < run[0].position, _SPOKEN
    since = select(_c.position).where(*ahead).order_by(*NEWEST_FIRST).limit(1).scalar_subquery()
    return and_(parting(line, func.coalesce(since, 0)), _a.follows < run[-1].position)


def _parting(scope: Scope, session_id: int, *ranges: Condition) -> dict[int, dict[int, int]]:
    """Under the position that they follow: the position and id of each variant's first message."""
    query = select(_a.follows, _of_variant(_c.position), _of_variant(_c.message_id))
    found = union_all(*(query.where(in_session(asides, session_id), which) for which in ranges))
    places: dict[int, dict[int, int]] = defaultdict(dict)
    for follows, position, message_id in scope.execute(found):
        if message_id:
            places[follows][position] = message_id
    return places


def _of_variant(column: Any) -> Any:
    """A variant is named after its first row. That spares the search, which MariaDB would start at
    the start of the session, unless the row is deleted."""
    named = is_message(_a.session_id, _a.line), _c.line == _a.line, _SPOKEN
    return func.coalesce(
        select(column).where(*named).scalar_subquery(), _first(column, rows_of(_a))
    )


def _first(column: Any, *which: Condition) -> Any:
    return select(column).where(*which, _SPOKEN).order_by(*ORDER).limit(1).scalar_subquery()


_AT_ONCE = 500
_FREE = and_(ON_LINE, UNARCHIVED)


def set_aside(scope: Scope, row: SessionRow, ids: Sequence[int]) -> None:
    for start in range(0, len(ids), _AT_ONCE):
        named = of_session(row.session_id), _c.message_id.in_(ids[start : start + _AT_ONCE])
        set_columns(scope, *named, _FREE, ~_c.is_summary, line=_c.message_id, compacted_at=-1)


def move_to_end(scope: Scope, row: SessionRow, ids: Sequence[int]) -> int:
    """Returns the session's new last position."""
    in_variant = exists().where(in_session(asides, row.session_id), asides.c.line == _c.line)
    movable = _FREE | and_(_c.line == _c.message_id, ~in_variant)
    for start in range(0, len(ids), _AT_ONCE):
        numbered = enumerate(ids[start : start + _AT_ONCE], row.last_position + start + 1)
        positions = {message_id: literal(position, BigInteger) for position, message_id in numbered}
        named = of_session(row.session_id), _c.message_id.in_(positions), ~_c.is_summary
        position = case(*((_c.message_id == one, at) for one, at in positions.items()))
        set_columns(scope, *named, movable, position=position, line=0, compacted_at=0)
    return int(row.last_position) + len(ids)
