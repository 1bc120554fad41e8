"""Variants: the lines that a session keeps when a reply is regenerated or a question edited.

A session is a tree, of which one line is current. Positions grow along every line, so an append
needs to know nothing of this: it continues the current line. A variant is a stretch of rows with
the same `line`, and an entry in `asides` that says where it parts from which other line. A deleted
message keeps its place in the tree, so that a restore puts it back on every line that had it.

Summaries form a tree as well. A variant remembers the one that was active when it was left. A
compaction that the current line does not have is undone, and its entry says how to redo it.

A message that `arrange_messages` sets aside is in no variant. It has its own id for `line`, and no
entry in `asides`.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from sqlalchemy import (
    BigInteger,
    Select,
    and_,
    case,
    exists,
    false,
    func,
    literal,
    select,
    union_all,
)

from chatledger.db.schema import asides, forcing_index, messages, runs
from chatledger.db.scope import Scope, in_chunks, in_session
from chatledger.errors import InvalidInputError
from chatledger.models import Message, Session
from chatledger.models.messages import INSTRUCTION_ROLES, MAX_INT64, Int64, Key
from chatledger.store import segments
from chatledger.store.compaction import (
    active_summary,
    archive,
    is_kept,
    leading_instructions,
    retire_summaries,
    settle,
    unarchive,
)
from chatledger.store.conditions import (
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
    new_id,
    record_write,
    to_session,
)
from chatledger.store.state import is_thread, put_state, state_bytes

CURRENT, COMPACTION = 0, -1  # Values of `within`.
_c = messages.c
_a = asides.c
_FLIPPED = -1 - _c.compacted_at  # Its own inverse, and negative while a row is aside.
_SPOKEN = VISIBLE & ~_c.is_summary
_AT_ONCE = 500
_FREE = and_(ON_LINE, UNARCHIVED)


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
        found = fetch_by_name(scope, session_id, ids, locked=False)
        return [found[name] for name in ids if name in found]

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
        scope.settings.check_bytes(state_bytes(state or {}), "this state")
        row = lock_session(scope, session, expected_version)
        _take_off_line(scope, row, aside)
        last_position = _move_to_end(scope, row, ids)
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
        that covered it are soft-deleted. Variants that go on from a deleted message are deleted
        with it, and so are the sub-agents of a deleted answer. Variants that directly follow the
        message stay, and the next append becomes one more alternative to them.
        """
        scope = self._scope
        row = lock_session(scope, session, expected_version)
        end = line_outline(scope, row.session_id, message_id)
        behind = of_session(row.session_id), ON_LINE, after(place_of(end))
        query = _first(_c.position, *behind).add_columns(_children(row).exists())
        following, has_sub_agents = scope.execute(current_read(scope, query)).first() or (0, False)
        doomed = [and_(*behind), *(_variants_from(scope, row, following) if following else ())]
        if has_sub_agents:
            doomed.append(_sub_agents_of(scope, row, doomed) & (_c.position > end.position))
        for which in doomed:
            soft_delete(scope, row, which)
        if end.compacted_at:
            retire_summaries(scope, row)
        stamp = reopen(scope, row, end)
        return to_session(
            record_write(scope, row, edited=bool(end.compacted_at), compacted_at=stamp)
        )


def branch(
    scope: Scope, session: int | str, message_id: int, version: int | None = None
) -> Session:
    row = lock_session(scope, session, version)
    first = _spoken(line_outline(scope, row.session_id, message_id))
    refuse_on_thread(scope, row)
    edited = _branch_at(scope, row, first)
    stamp = settle(scope, row) if edited else row.compacted_at
    return to_session(record_write(scope, row, edited=edited, compacted_at=stamp))


def switch_variant(
    scope: Scope, session: int | str, message_id: int, version: int | None = None
) -> Session:
    row = lock_session(scope, session, version)
    if not (line := _spoken(outline(scope, row.session_id, message_id, VISIBLE)).line):
        return to_session(row._mapping)
    refuse_on_thread(scope, row)
    edited = _switch_to(scope, row, line)
    stamp = settle(scope, row) if edited else row.compacted_at
    return to_session(record_write(scope, row, edited=edited, compacted_at=stamp))


def refuse_on_thread(scope: Scope, row: SessionRow) -> None:
    if is_thread(scope, row.session_id):
        raise InvalidInputError(
            "this session is a LangGraph thread, whose state would not follow:"
            " use the graph's time travel, the saver's `copy_thread`, or `rewind`"
        )


def _spoken(found: Any) -> Any:
    if found.is_summary:
        raise InvalidInputError("a summary has no variants; name a message of the conversation")
    return found


def reopen(scope: Scope, row: SessionRow, end: Any) -> int:
    """Undo the compactions that passed the message with which the session now ends."""
    if end.compacted_at:
        unarchive(scope, row, end.compacted_at)
    elif end.role not in INSTRUCTION_ROLES:  # Only these stay active ahead of a summary.
        return int(row.compacted_at)
    return settle(scope, row)


def entries(scope: Scope, session_id: int, *which: Condition, locked: bool = True) -> list[Any]:
    query = select(asides).where(in_session(asides, session_id), *which)
    return list(scope.execute(current_read(scope, query, locked)))


def parting(within: Any, since: Any = ZERO) -> Condition:
    """The variants that part from a line at or behind a position."""
    # SQLite seeks by the first bound. The second lets PostgreSQL use its partial index.
    return and_(_a.within == within, _a.follows >= since, _a.follows >= ZERO)


def rows_of(entry: Any, positions: list[int] | None = None) -> Condition:
    """Of an entry or, given `asides.c`, of each entry in turn. Known `positions` spare a search."""
    reach = and_(_c.position >= entry.follows, _c.position <= entry.last)
    at = _c.position.in_(positions) if positions else reach
    return and_(of_session(entry.session_id), at, _c.line == entry.line)


def _branch_at(scope: Scope, row: SessionRow, first: Any) -> bool:
    """Set a message of the current line and all after it aside. True if that undid a compaction."""
    ahead = outlines(scope, of_session(row.session_id), ON_LINE, ahead_of(place_of(first)), last=1)
    follows = ahead[0].position if ahead else 0
    left_with = summary = active_summary(scope, row)
    while summary and summary.position > follows:
        summary = _undo(scope, row, summary)
    _set_aside(scope, row, follows, left_with.message_id if left_with else 0)
    return bool(summary != left_with)


def _switch_to(scope: Scope, row: SessionRow, line: int) -> bool:
    """Make a variant current, as it was left. True if the active summary may have changed."""
    path = _path(scope, row.session_id, line)
    redone = _compactions(scope, row.session_id, path[-1])
    shared = _shared_summary(scope, row.session_id, path, redone)
    left_with = summary = active_summary(scope, row)
    while summary and summary.message_id != shared:
        summary = _undo(scope, row, summary)
    # The line that is left may have had some of the same compactions undone just now.
    redone = _compactions(scope, row.session_id, path[-1])
    summary_id = left_with.message_id if left_with else 0
    has_summaries = False  # Among the variants' own rows are those that were deleted when it left.
    places = _places(scope, row.session_id, path)
    for outer, variant in zip([None, *path], path, strict=False):
        # Behind the place where the outer variant began, the line has only that variant's rows.
        among = places.get(outer.line) if outer and variant.follows >= outer.follows else None
        _set_aside(scope, row, variant.follows, summary_id, among)
        own = rows_of(variant, places.get(variant.line))
        if row.compacted_at:
            has_summaries |= bool(outlines(scope, own, VISIBLE, _c.is_summary, last=1))
        _bring(scope, row, variant, own)
        summary_id = variant.summary_id
    for compaction in redone:
        its_summary = is_message(row.session_id, compaction.line) & (_c.line == compaction.line)
        _bring(scope, row, compaction, its_summary)
        for found in outline_if_any(scope, row.session_id, compaction.line):
            archive(scope, row, ahead_of(place_of(found)), compaction.follows, compaction.stamp)
            active_summary(scope, row)  # Now it can be told what this one keeps.
    return bool(redone or has_summaries or summary != left_with)


def _places(scope: Scope, session_id: int, path: Sequence[Any]) -> dict[int, list[int]]:
    """The positions of each short variant's rows, so that one pass serves a path of any depth."""
    if len(path) == 1:
        return {}
    reach = _c.position.between(min(v.follows for v in path), max(v.last for v in path))
    query = select(_c.line, _c.position).where(of_session(session_id), reach, ~ON_LINE)
    found = defaultdict(list)
    for line, position in scope.execute(current_read(scope, query)):
        found[line].append(position)
    return {line: positions for line, positions in found.items() if len(positions) <= _AT_ONCE}


def _children(row: SessionRow) -> Select[Any]:
    query = select(runs.c.run_id, runs.c.parent_id)
    return query.where(in_session(runs, row.session_id), runs.c.parent_id != 0)


def _sub_agents_of(scope: Scope, row: SessionRow, stretches: Sequence[Condition]) -> Condition:
    """The messages of all sub-agents below the runs that wrote these."""
    writers = (select(_c.run_id).where(which, VISIBLE) for which in stretches)
    above = {run_id for query in writers for run_id in scope.scalars(current_read(scope, query))}
    below = set()
    # A child's id is above its parent's, so one pass finds every depth.
    for run_id, parent_id in sorted(scope.execute(current_read(scope, _children(row)))):
        if parent_id in above or parent_id in below:
            below.add(run_id)
    return and_(~ON_LINE, _c.run_id.in_(below))


def _variants_from(scope: Scope, row: SessionRow, position: int) -> Iterator[Condition]:
    """The rows of the variants that go on from the current line's message there, or a later one."""
    doomed = entries(scope, row.session_id, parting(CURRENT, position))
    for variant in doomed:  # The list grows by the variants within each.
        doomed += entries(scope, row.session_id, parting(variant.line))
        own = _compactions(scope, row.session_id, variant)
        for entry in (variant, *(compaction for compaction in own if compaction.last >= position)):
            yield rows_of(entry)


def _path(scope: Scope, session_id: int, line: int, locked: bool = True) -> list[Any]:
    """The variants that lead from the current line to this one."""
    path = _chain(scope, session_id, line, "within", _a.within != COMPACTION, locked)
    if not path or path[0].within != CURRENT:
        raise InvalidInputError("that message is set aside, but in no variant")
    return path


def _compactions(scope: Scope, session_id: int, variant: Any, locked: bool = True) -> list[Any]:
    """Those that a variant has and the current line has not, oldest first."""
    is_compaction = _a.within == COMPACTION
    return _chain(scope, session_id, variant.summary_id, "summary_id", is_compaction, locked)


def _shared_summary(
    scope: Scope, session_id: int, path: Sequence[Any], own: Sequence[Any], locked: bool = True
) -> int:
    """The latest that a variant has from the current line. A deleted one leaves the one before."""
    named: int = (own or path[-1:])[0].summary_id
    if not named or outline_if_any(scope, session_id, named, VISIBLE, locked=locked):
        return named
    older = ON_LINE, VISIBLE, _c.is_summary, _c.message_id < named, _c.position <= path[0].follows
    found = outlines(scope, of_session(session_id), *older, last=1, locked=locked)
    return int(found[0].message_id) if found else 0


def _chain(
    scope: Scope, session_id: int, line: int, link: str, kind: Condition, locked: bool
) -> list[Any]:
    """An entry and those that its column `link` leads to, the furthest first."""
    links: dict[int, Any] = {}
    while line > 0 and line not in links:
        if not (found := entries(scope, session_id, _a.line == line, kind, locked=locked)):
            break
        links[line], line = found[0], found[0]._mapping[link]
    return list(links.values())[::-1]


def _set_aside(
    scope: Scope, row: SessionRow, follows: int, summary_id: int, among: list[int] | None = None
) -> None:
    behind = _c.position.in_([p for p in among if p > follows]) if among else _c.position > follows
    rest = of_session(row.session_id), ON_LINE, behind
    query = select(_c.message_id, _c.position).where(*rest).order_by(*ORDER).limit(1)
    line, start = scope.execute(current_read(scope, query)).first() or (0, MAX_INT64)
    # These followed a message that has been purged, and must not follow what comes in its place.
    _change(scope, row, parting(CURRENT, follows + 1) & (_a.follows < start), follows=follows)
    if not line:
        return
    if entries(scope, row.session_id, _a.line == line):  # A purged message had this id too.
        line = new_id()
    [last] = outlines(scope, *rest, last=1)
    set_columns(scope, *rest, line=line, compacted_at=_FLIPPED)
    _change(scope, row, parting(CURRENT, follows + 1), within=line)
    _add_entry(scope, row, line, CURRENT, follows, last.position, summary_id)


def _bring(scope: Scope, row: SessionRow, entry: Any, own: Condition) -> None:
    # A message that was deleted when its compaction was undone may still have that stamp.
    stamp = case((_c.is_summary, _FLIPPED), else_=0)
    set_columns(scope, own, line=CURRENT, compacted_at=stamp)
    _change(scope, row, parting(entry.line), within=CURRENT)
    scope.execute(asides.delete().where(in_session(asides, row.session_id), _a.line == entry.line))


def _change(scope: Scope, row: SessionRow, which: Condition, **values: int) -> None:
    scope.execute(asides.update().where(in_session(asides, row.session_id), which).values(values))


def _add_entry(scope: Scope, row: SessionRow, *numbers: int, stamp: int = 0) -> None:
    values = dict(zip(("line", "within", "follows", "last", "summary_id"), numbers, strict=True))
    scope.execute(
        asides.insert(), owner=scope.owner, session_id=row.session_id, stamp=stamp, **values
    )


def _undo(scope: Scope, row: SessionRow, summary: Any) -> Any:
    """Set the active summary aside, and return the one that is active then."""
    here, ahead = of_session(row.session_id), ahead_of(place_of(summary))
    archived = here, _c.deleted_at == ZERO, _c.compacted_at > ZERO, ahead
    latest = select(_c.compacted_at).where(*archived).order_by(_c.compacted_at.desc()).limit(1)
    latest = forcing_index(latest, messages, "messages_state")
    stamp = scope.execute(current_read(scope, latest)).scalar()
    named = is_message(row.session_id, summary.message_id)
    set_columns(scope, named, line=summary.message_id, compacted_at=_FLIPPED)
    if stamp:
        unarchive(scope, row, stamp, ahead)
        settle(scope, row, ahead)
    earlier = active_summary(scope, row)
    numbers = summary.kept_through, summary.position, earlier.message_id if earlier else 0
    _add_entry(
        scope, row, summary.message_id, COMPACTION, *numbers, stamp=stamp or row.compacted_at
    )
    return earlier


def reach_of(scope: Scope, session_id: int, line: int, locked: bool = True) -> dict[int, int]:
    """The lines that lead to the end of a variant, each with the last position that it gives."""
    path = _path(scope, session_id, line, locked)
    return {variant.within: variant.follows for variant in path} | {line: path[-1].last}


def history_of(scope: Scope, session_id: int, line: int, compacted: bool | None) -> Condition:
    """The rows that a switch to a variant would leave active, or `compacted`, or either if None."""
    reach = reach_of(scope, session_id, line, locked=False)
    ends = ((_c.line == name, literal(end, BigInteger)) for name, end in reach.items())
    spoken = and_(~_c.is_summary, _c.position <= case(*ends))
    path = _path(scope, session_id, line, locked=False)
    own = _compactions(scope, session_id, path[-1], locked=False)
    shared_id = _shared_summary(scope, session_id, path, own, locked=False)
    latest_first = [*(compaction.line for compaction in reversed(own)), shared_id]
    visible = (outline_if_any(scope, session_id, id, VISIBLE, locked=False) for id in latest_first)
    if not (summary := next(chain.from_iterable(visible), None)):
        return false() if compacted else spoken
    if (through := summary.kept_through) is None:
        opening = of_session(session_id), spoken, _c.role.not_in(INSTRUCTION_ROLES)
        through = scope.execute(_first(_c.position, *opening)).scalar() or 0
    latest = _c.message_id == summary.message_id
    active: Condition = latest | and_(spoken, after(place_of(summary)) | is_kept(through))
    if compacted is False:
        return active
    every: Condition = spoken | _c.message_id.in_([compaction.line for compaction in own])
    for shared in outline_if_any(scope, session_id, shared_id, locked=False):
        every |= and_(_c.is_summary, ON_LINE, ~after(place_of(shared)))
    return every & ~active if compacted else every


def same_place(scope: Scope, session_id: int, found: Any) -> list[int]:
    """The ids of the visible messages that follow the same one as this, oldest first."""
    if found.is_summary:
        return [found.message_id]
    line, end = found.line, found.position
    while True:  # Up the tree, past deleted messages.
        variant = line and entries(scope, session_id, _a.line == line, locked=False)
        if line and not variant:
            return [found.message_id]
        here = rows_of(variant[0]) if variant else and_(of_session(session_id), ON_LINE)
        parent = outlines(scope, here, _SPOKEN, _c.position < end, last=1, locked=False)
        if parent or not variant:
            break
        line, end = variant[0].within, variant[0].follows + 1
    since = parent[0].position if parent else 0
    own = _first(_c.position, here, _c.position > since).add_columns(_c.message_id)
    heads: dict[int, int] = {found[0]: found[1] for found in scope.execute(own)}
    ahead = and_(parting(line, since), _a.follows < min(heads, default=MAX_INT64))
    heads |= {position: head for _, position, head in _heads(scope, session_id, ahead)}
    return [heads[position] for position in sorted(heads)]


def add_variants(scope: Scope, page: Sequence[Message]) -> None:
    """Fill `variants` in a page. On the current line, that usually takes one statement."""
    session_id, count = page[0].session_id, len(leading_instructions(page))
    spoken = [m for m in page[count:] if not (m.deleted_at or m.is_summary)]
    # Only between the leading instructions and the rest does a page leave messages out.
    runs = [[m for m in page[:count] if not m.deleted_at], spoken]
    for message in (m for run in runs for m in run if m.aside):
        if len(ids := same_place(scope, session_id, message)) > 1:
            vars(message)["variants"] = tuple(ids)
    if not (runs := [own for run in runs if (own := [m for m in run if not m.aside])]):
        return
    listed = [message for run in runs for message in run]
    places: dict[int, dict[int, int]] = defaultdict(dict)
    for follows, position, head in _heads(scope, session_id, *map(_beside, runs)):
        places[bisect(listed, follows, key=lambda m: m.position)][position] = head
    for index, heads in places.items():
        heads[listed[index].position] = listed[index].message_id
        vars(listed[index])["variants"] = tuple(heads[position] for position in sorted(heads))


def _beside(run: Sequence[Message]) -> Condition:
    """The variants that part from the current line just ahead of any of these messages."""
    ahead = of_session(run[0].session_id), ON_LINE, _c.position < run[0].position, _SPOKEN
    since = select(_c.position).where(*ahead).order_by(*NEWEST_FIRST).limit(1).scalar_subquery()
    return and_(parting(CURRENT, func.coalesce(since, 0)), _a.follows < run[-1].position)


def _heads(scope: Scope, session_id: int, *ranges: Condition) -> list[tuple[int, int, int]]:
    """What each of these variants follows, and the position and id of its first visible message.

    Where it starts with deleted ones, the variants that part among those stand in the same place.
    """
    query = select(_a.follows, _a.line, _of_variant(_c.position), _of_variant(_c.message_id))
    found = union_all(*(query.where(in_session(asides, session_id), which) for which in ranges))
    pending: list[Any] = list(scope.execute(found))
    for follows, line, position, head in pending:  # The list grows by those within each.
        if head != line:
            within = in_session(asides, session_id), parting(line)
            inner = query.where(*within, _a.follows < (position or MAX_INT64))
            pending += [(follows, *row[1:]) for row in scope.execute(inner)]
    return [(follows, position, head) for follows, _, position, head in pending if head]


def _of_variant(column: Any) -> Any:
    """A variant is named after its first row. That spares the search, which MariaDB would start at
    the start of the session, unless the row is deleted."""
    named = select(column).where(is_message(_a.session_id, _a.line), _c.line == _a.line, _SPOKEN)
    return func.coalesce(named.scalar_subquery(), _first(column, rows_of(_a)).scalar_subquery())


def _first(column: Any, *which: Condition) -> Select[Any]:
    return select(column).where(*which, _SPOKEN).order_by(*ORDER).limit(1)


def _take_off_line(scope: Scope, row: SessionRow, ids: Sequence[int]) -> None:
    for some in in_chunks(ids, _AT_ONCE):
        named = of_session(row.session_id), _c.message_id.in_(some)
        set_columns(scope, *named, _FREE, ~_c.is_summary, line=_c.message_id, compacted_at=-1)


def _move_to_end(scope: Scope, row: SessionRow, ids: Sequence[int]) -> int:
    """Returns the session's new last position."""
    in_variant = exists().where(
        in_session(asides, row.session_id), _a.line == _c.line, _a.last >= _c.position
    )
    movable = _FREE | and_(
        (_c.line == _c.message_id) | (_c.line == _c.run_id), ~ON_LINE, ~in_variant
    )
    for numbered in in_chunks(list(enumerate(ids, row.last_position + 1)), _AT_ONCE):
        positions = {message_id: literal(position, BigInteger) for position, message_id in numbered}
        named = of_session(row.session_id), _c.message_id.in_(positions), ~_c.is_summary
        position = case(*((_c.message_id == one, at) for one, at in positions.items()))
        segments.forget(scope, row, *named, movable)
        set_columns(scope, *named, movable, position=position, line=0, compacted_at=0)
    return int(row.last_position) + len(ids)
