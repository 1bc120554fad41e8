"""Compaction: archive the start of the active history, and put a summary in its place.

Each compaction has a later stamp than the one before, and gives it to the rows that it archives as
their `compacted_at`. So undoing compactions is a comparison of stamps. A summary records which
instructions it left active, so that it leaves the same ones whenever it is done again.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, cast

from sqlalchemy import and_, or_, select

from chatledger.context import CompactionPlan, estimate_tokens
from chatledger.context.pairing import parts_a_round
from chatledger.context.plans import fingerprint, to_summarise
from chatledger.context.values import CountTokens, Entry
from chatledger.db.schema import asides, forcing_index, messages
from chatledger.db.scope import Scope, in_session, now_ms
from chatledger.db.threads import off_the_loop
from chatledger.errors import ConflictError, InvalidInputError, NotFoundError
from chatledger.models import Message
from chatledger.models.messages import INSTRUCTION_ROLES, MAX_INT64, Int64, trusted
from chatledger.store.appending import free_ids, stamped
from chatledger.store.conditions import (
    ACTIVE,
    ARCHIVED,
    DELETED,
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
from chatledger.store.context import to_entries
from chatledger.store.ledger import charge
from chatledger.store.methods import BaseRepository, SessionRef, SummaryDraft, reads, writes
from chatledger.store.rows import (
    Placed,
    fetch_rounds,
    inline_bytes,
    insert,
    outline,
    outlines,
    pages,
    place_of,
    set_columns,
)
from chatledger.store.sessions import (
    ZERO,
    SessionRow,
    current_read,
    find_session,
    lock_session,
    record_write,
)


class CompactionMethods(BaseRepository):
    @writes
    def compact_messages(
        self,
        session: SessionRef,
        summary: SummaryDraft,
        *,
        before: Int64 | None = None,
        keep_instructions: bool = True,
        expected_version: Int64 | None = None,
    ) -> Message:
        """Archive the messages ahead of `before`, or all, and store `summary` in their place.

        The leading instructions stay active and first, unless `keep_instructions` is false. A
        summary given as a string becomes a system message.
        """
        scope = self._scope
        row = lock_session(scope, session, expected_version)
        active = fetch_rounds(scope, row.session_id)
        ids = [message.message_id for message in active]
        if before and before not in ids:
            raise NotFoundError(
                f"`before` must be an active message of the session; {before} is not"
            )
        cut = ids.index(before) if before else len(active)
        return compact(scope, row, active, cut, cast("Message", summary), keep_instructions)

    @reads
    def plan_compaction(
        self,
        session: SessionRef,
        *,
        keep_turns: Int64 | None = None,
        keep_tokens: Int64 | None = None,
        max_tokens: Int64 | None = None,
        count_tokens: CountTokens = estimate_tokens,
    ) -> CompactionPlan | None:
        """The messages to summarise so that the rest meets both limits, or None if there are none.

        With neither limit, the latest turn is kept. With `max_tokens`, the plan has only as many of
        the oldest as the summariser can read: apply it and plan again. Nothing is written or
        locked.

        A limit of 0 keeps only the instructions. If the last turn exceeds `keep_tokens`, only its
        latest rounds stay, so have the summary restate its prompt. A reply that is streaming, or
        whose tools are still running, always stays. A plan within `max_tokens` is also under 20 MB,
        and has only the start and end of a message that is too large by itself.
        """
        scope = self._scope
        if keep_turns is None and keep_tokens is None:
            keep_turns = 1
        session_id = find_session(scope, session).session_id
        entries: list[Entry] = []
        plan = partial(to_summarise, entries, keep_turns, keep_tokens, count_tokens, max_tokens)
        tried = 0
        for page in pages(scope, of_session(session_id), ACTIVE, locked=False):
            entries += _entries(page)
            if max_tokens is not None and len(entries) >= 2 * tried:
                tried = len(entries)
                if planned := off_the_loop(tried, partial(plan, is_whole=False)):
                    break
        else:
            planned = off_the_loop(len(entries), plan)
        if planned is None:
            return None
        messages, through = planned
        return trusted(
            CompactionPlan,
            {
                "owner": scope.owner,
                "session_id": session_id,
                "messages": messages,
                "through_position": through,
                "fingerprint": fingerprint(entries, through),
            },
        )

    @writes
    def apply_compaction(self, plan: CompactionPlan, summary: SummaryDraft) -> Message:
        """Store `summary` in place of the planned messages. Those appended since then stay.

        Raises `ConflictError` if any of them was edited, deleted or compacted in the meantime.
        """
        scope = self._scope
        if plan.owner != scope.owner:
            raise NotFoundError(
                "the plan is for another owner's session; use for_owner(plan.owner)"
            )
        row = lock_session(scope, plan.session_id)
        which = (
            of_session(row.session_id),
            ACTIVE,
            ahead_of((min(plan.through_position + 1, MAX_INT64), 0)),
        )
        planned = chain.from_iterable(map(_entries, pages(scope, *which, locked=True)))
        active = fetch_rounds(scope, row.session_id)
        # A later summary has taken the planned messages' place.
        is_later = any(m.is_summary and m.position > plan.through_position for m in active)
        if is_later or fingerprint(planned, plan.through_position) != plan.fingerprint:
            raise ConflictError("the planned messages have changed; plan the compaction again")
        cut = sum(message.position <= plan.through_position for message in active)
        try:
            return compact(
                scope, row, active, cut, cast("Message", summary), keep_instructions=True
            )
        except InvalidInputError:  # The cut was sound when it was planned.
            raise ConflictError(
                "a planned tool call has since been answered; plan the compaction again"
            ) from None


def compact(
    scope: Scope,
    row: SessionRow,
    active: Sequence[Message],
    cut: int,
    draft: Message,
    keep_instructions: bool,
) -> Message:
    """Compact a locked session whose active history is `active`, keeping `active[cut:]`."""
    scope.settings.check_bytes(inline_bytes(draft), "this summary")
    instructions = leading_instructions(active) if keep_instructions else []
    if cut < len(instructions) or any(message.is_summary for message in active[cut:]):
        raise InvalidInputError("`before` must come after the instructions and the last summary")
    if parts_a_round(active[:cut], active[cut:]):
        raise InvalidInputError("`before` would part a tool call from its results")

    active_summary(scope, row)  # What it kept cannot be told once it is archived.
    ahead = of_session(row.session_id)
    if cut < len(active):
        ahead &= ahead_of(place_of(outline(scope, row.session_id, active[cut].message_id)))
    position, _ = next(map(place_of, outlines(scope, ahead, ON_LINE, last=1)), (0, 0))
    # The summary of another line may stand there too.
    taken = outlines(scope, of_session(row.session_id), ahead_of((position + 1, 0)), last=1)
    through = _last_instruction(scope, row, active) if keep_instructions else 0
    stamp = archive(scope, row, ahead, through)

    [summary] = stamped(scope, [draft], now_ms())
    last_id = free_ids(scope, row, [summary]) + 1
    if summary.message_id and _names_a_line(scope, row, summary.message_id):
        raise ConflictError("a variant began with that id; give the summary another")
    vars(summary).update(
        session_id=row.session_id,
        message_id=summary.message_id or last_id,
        position=position,
        is_summary=True,
        compacted_at=0,
        deleted_at=0,
    )
    insert(scope, row, [summary], [taken[0].tiebreak + 1 if taken else 1])
    charge(scope, [summary], "summary")
    _record_kept(scope, row, summary.message_id, through)
    record_write(scope, row, edited=True, compacted_at=stamp, last_message_id=last_id)
    return summary


def _names_a_line(scope: Scope, row: SessionRow, message_id: int) -> bool:
    """A compaction that is set aside goes by its summary's id, which a purge may have freed."""
    named = in_session(asides, row.session_id), asides.c.line == message_id
    return bool(scope.scalars(current_read(scope, select(asides.c.line).where(*named))))


def _entries(page: list[Placed]) -> list[Entry]:
    return to_entries([message for message, _ in page])


_c = messages.c
_IS_INSTRUCTION = and_(_c.role.in_(INSTRUCTION_ROLES), ~_c.is_summary)
_DELETED_SUMMARY = and_(DELETED, _c.is_summary)


def leading_instructions(active: Any) -> list[int]:
    """The ids of the instructions with which these messages, or their outlines, start."""
    leading = takewhile(lambda m: m.role in INSTRUCTION_ROLES and not m.is_summary, active)
    return [message.message_id for message in leading]


def is_kept(through: Any) -> Condition:
    """The instructions that a summary with this `kept_through` leaves active."""
    return and_(_c.position <= through, _IS_INSTRUCTION)


def archive(scope: Scope, row: SessionRow, which: Condition, through: int, stamp: int = 0) -> int:
    """Archive `which`, but for the instructions up to the position `through`. Returns the stamp."""
    stamp = stamp or min(max(now_ms(), row.compacted_at + 1), MAX_INT64)
    # Deleted messages too, so that restoring one cannot put it ahead of the summary.
    for state in (ACTIVE, and_(DELETED, UNARCHIVED)):
        covered = of_session(row.session_id), state, which, ~is_kept(through)
        set_columns(scope, *covered, compacted_at=stamp)
    return stamp


def active_summary(scope: Scope, row: SessionRow) -> Any:
    """The outline of the active summary, if there is one, with its `kept_through` filled in.

    A copy or an import of a summary lacks that, and it can be told only while it is active.
    """
    if not row.compacted_at:
        return None
    # Only instructions can be active ahead of it, so the search ends at once.
    active = of_session(row.session_id), ACTIVE
    query = select(*ORDER, *_c["message_id", "is_summary", "kept_through"]).where(*active)
    query = query.where(or_(_c.is_summary, _c.role.not_in(INSTRUCTION_ROLES)))
    query = forcing_index(query.order_by(*ORDER).limit(1), messages, "messages_state")
    found = scope.execute(current_read(scope, query)).first()
    if not (found and found.is_summary):
        return None
    if found.kept_through is not None:
        return found
    kept = outlines(scope, *active, ahead_of(place_of(found)), last=1)
    _record_kept(scope, row, found.message_id, kept[0].position if kept else 0)
    return active_summary(scope, row)


def _record_kept(scope: Scope, row: SessionRow, summary_id: int, through: int) -> None:
    set_columns(scope, is_message(row.session_id, summary_id), kept_through=through)


def _last_instruction(scope: Scope, row: SessionRow, active: Sequence[Any]) -> int:
    """The position at which the leading instructions end. A deleted one may yet be restored."""
    count = len(leading_instructions(active))
    end = active[count].position if count < len(active) else row.last_position
    # Adding 0 keeps the planner on the few deleted rows, and off the many archived ones.
    which = (
        of_session(row.session_id),
        DELETED,
        UNARCHIVED,
        _IS_INSTRUCTION,
        _c.position + ZERO <= end,
    )
    query = forcing_index(select(_c.position).where(*which), messages, "messages_state")
    deleted = scope.scalars(current_read(scope, query))
    return int(max([0, *deleted, *(found.position for found in active[:count])]))


def unarchive(scope: Scope, row: SessionRow, since: int, *which: Condition) -> None:
    """Undo the compactions from the stamp `since` on. Deleted summaries stay archived."""
    # PostgreSQL's partial index needs the looser bound too. SQLite might seek by that one.
    loose = [_c.compacted_at > ZERO] * (scope.connection.dialect.name == "postgresql")
    undone = of_session(row.session_id), _c.compacted_at >= max(since, 1), *loose, *which
    for state in (_c.deleted_at == ZERO, and_(DELETED, ~_c.is_summary)):  # Each has an index.
        set_columns(scope, *undone, state, compacted_at=0)


def retire_summaries(scope: Scope, row: SessionRow) -> None:
    """Archive the deleted summaries, so that restoring one does not replace the active one."""
    retired = of_session(row.session_id), _DELETED_SUMMARY, UNARCHIVED
    set_columns(scope, *retired, compacted_at=row.compacted_at)


def settle(scope: Scope, row: SessionRow, *within: Condition) -> int:
    """Leave at most one summary active, with all archived messages ahead of it.

    To be called when a summary has come or gone, or a message has come back. Returns the session's
    latest stamp. `within` is the start of the session, where only that can have changed.
    """
    here = and_(of_session(row.session_id), *within)
    while True:
        active = outlines(scope, here, ACTIVE)[::-1]
        summary = next((found for found in active[::-1] if found.is_summary), None)
        uncovered = [after(place_of(summary)), ~_c.is_summary] if summary else []
        if not (stray := outlines(scope, here, VISIBLE, ARCHIVED, *uncovered, last=1)):
            break
        unarchive(scope, row, stray[0].compacted_at)
    if not summary:
        return int(row.compacted_at)
    if (through := summary.kept_through) is None:
        through = _last_instruction(scope, row, active)
    set_columns(scope, of_session(row.session_id), is_kept(through), ARCHIVED, compacted_at=0)
    ahead = active[: active.index(summary)]
    if leading_instructions(m for m in ahead if m.position <= through) != [
        m.message_id for m in ahead
    ]:
        return archive(scope, row, ahead_of(place_of(summary)), through)
    return int(row.compacted_at)
