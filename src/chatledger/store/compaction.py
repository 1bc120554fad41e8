"""Compaction: archive the start of the active history, and put a summary in its place.

Compaction in two steps, so that no transaction is open while a model writes the summary.

Which messages of a locked session are archived behind a summary.

Each compaction has a later stamp than the one before, and gives it to the rows that it archives as
their `compacted_at`. So undoing compactions is a comparison of stamps.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, cast

from sqlalchemy import and_

from chatledger.context import CompactionPlan, estimate_tokens
from chatledger.context.pairing import parts_a_round
from chatledger.context.plans import fingerprint, to_summarise
from chatledger.context.values import CountTokens, Entry
from chatledger.db.schema import messages
from chatledger.db.scope import Scope, now_ms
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
    UNARCHIVED,
    VISIBLE,
    Condition,
    after,
    ahead_of,
    of_session,
)
from chatledger.store.context import to_entries
from chatledger.store.methods import BaseRepository, SessionRef, SummaryDraft, reads, writes
from chatledger.store.rows import (
    Placed,
    fetch_rounds,
    insert,
    outline,
    outlines,
    pages,
    place_of,
    set_columns,
)
from chatledger.store.sessions import ZERO, SessionRow, find_session, lock_session, record_write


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
    instructions = leading_instructions(active) if keep_instructions else []
    if cut < len(instructions) or any(message.is_summary for message in active[cut:]):
        raise InvalidInputError("`before` must come after the instructions and the last summary")
    if parts_a_round(active[:cut], active[cut:]):
        raise InvalidInputError("`before` would part a tool call from its results")

    ahead = of_session(row.session_id)
    if cut < len(active):
        ahead &= ahead_of(place_of(outline(scope, row.session_id, active[cut].message_id)))
    position, _ = next(map(place_of, outlines(scope, ahead, ON_LINE, last=1)), (0, 0))
    # The summary of another line may stand there too.
    taken = outlines(scope, of_session(row.session_id), ahead_of((position + 1, 0)), last=1)
    stamp = archive(scope, row, ahead, instructions)

    [summary] = stamped(scope, [draft], now_ms())
    last_id = free_ids(scope, row, [summary]) + 1
    vars(summary).update(
        session_id=row.session_id,
        message_id=summary.message_id or last_id,
        position=position,
        is_summary=True,
        compacted_at=0,
        deleted_at=0,
    )
    insert(scope, row, [summary], [taken[0].tiebreak + 1 if taken else 1])
    record_write(scope, row, edited=True, compacted_at=stamp, last_message_id=last_id)
    return summary


def _entries(page: list[Placed]) -> list[Entry]:
    return to_entries([message for message, _ in page])


_c = messages.c
_DELETED_SUMMARY = and_(DELETED, _c.is_summary)


def leading_instructions(active: Any) -> list[int]:
    """The ids of the instructions with which these messages, or their outlines, start."""
    leading = takewhile(lambda m: m.role in INSTRUCTION_ROLES and not m.is_summary, active)
    return [message.message_id for message in leading]


def archive(
    scope: Scope, row: SessionRow, which: Condition, kept: list[int], stamp: int = 0
) -> int:
    """Archive all of `which` but the `kept` ids under `stamp` or a new one, and return that."""
    stamp = stamp or min(max(now_ms(), row.compacted_at + 1), MAX_INT64)
    # Deleted messages too, so that restoring one cannot put it ahead of the summary.
    for state in (ACTIVE, and_(DELETED, UNARCHIVED)):
        others = _c.message_id.not_in(kept)
        set_columns(scope, of_session(row.session_id), state, which, others, compacted_at=stamp)
    return stamp


def unarchive(scope: Scope, row: SessionRow, since: int, *which: Condition) -> None:
    """Undo the compactions from the stamp `since` on. Deleted summaries stay archived."""
    # SQLite seeks by the first of these bounds; PostgreSQL's index needs the second.
    undone = of_session(row.session_id), _c.compacted_at >= since, _c.compacted_at > ZERO, *which
    for state in (_c.deleted_at == ZERO, and_(DELETED, ~_c.is_summary)):  # Each has an index.
        set_columns(scope, *undone, state, compacted_at=0)


def retire_summaries(scope: Scope, row: SessionRow) -> None:
    """Archive the deleted summaries, so that restoring one does not replace the active one."""
    retired = of_session(row.session_id), _DELETED_SUMMARY, UNARCHIVED
    set_columns(scope, *retired, compacted_at=row.compacted_at)


def settle(scope: Scope, row: SessionRow) -> int:
    """Leave at most one summary active, with all archived messages ahead of it.

    To be called when a summary or an archived message has come or gone. Returns the session's
    latest stamp.
    """
    here = of_session(row.session_id)
    while True:
        active = outlines(scope, here, ACTIVE)[::-1]
        summary = next((found for found in active[::-1] if found.is_summary), None)
        uncovered = [after(place_of(summary)), ~_c.is_summary] if summary else []
        if not (stray := outlines(scope, here, VISIBLE, ARCHIVED, *uncovered, last=1)):
            break
        unarchive(scope, row, stray[0].compacted_at)
    kept = leading_instructions(active)
    if summary and active[len(kept)] != summary:
        return archive(scope, row, ahead_of(place_of(summary)), kept)
    return int(row.compacted_at)
