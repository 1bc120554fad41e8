"""Redaction: removing for good what one message said, from its row and from what repeats it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import select

from chatledger.db.schema import messages, sessions
from chatledger.db.scope import Scope, now_ms, owned
from chatledger.errors import InvalidInputError, NotFoundError
from chatledger.formats.shared.edits import redacted_fields
from chatledger.models import Message
from chatledger.models.messages import INSTRUCTION_ROLES, STOPPED, Int64, Text
from chatledger.store.compaction import active_summary, settle
from chatledger.store.conditions import after, of_session
from chatledger.store.methods import BaseRepository, Id, SessionRef, writes
from chatledger.store.rows import locked_message, outline, outlines, place_of, rewrite
from chatledger.store.sessions import SessionRow, lock_session, record_write
from chatledger.store.variants import reach_of

REMOVED = "[removed]"

_c = messages.c


class RedactionMethods(BaseRepository):
    @writes
    def redact_message(
        self,
        session: SessionRef,
        message_id: Id,
        text: Text = REMOVED,
        *,
        expected_version: Int64 | None = None,
    ) -> Message:
        """Put `text` in the place of all that a message said, for good, and return the message.

        Its reasoning, media, calls' arguments and `extras` go, and so do its copies in forks and in
        a framework's state. A summary that stood for it is emptied and deleted, which undoes that
        compaction. Its place, its pairing with calls, its token counts and your `metadata` stay.

        The message or its session may be soft-deleted. A reply that is streaming is stopped.
        """
        scope = self._scope
        row = lock_session(scope, session, expected_version, include_deleted=True)
        message = locked_message(scope, row.session_id, message_id, load_media=False)
        _redact(scope, row, message, text)
        for fork, copy in _copies_in_forks(scope, message):
            _redact(scope, fork, copy, text)
        return locked_message(scope, row.session_id, message_id)


def _redact(scope: Scope, row: SessionRow, message: Message, text: str) -> None:
    active_summary(scope, row)  # What it keeps cannot be told once it is deleted.
    _empty(scope, row, message, text)
    for summary in _summaries_of(scope, row, message):
        if summary.is_summary:
            _empty(scope, row, summary, REMOVED, deleted_at=summary.deleted_at or now_ms())
        elif any(part.is_summary for part in summary.parts):  # A provider's, beside its reply.
            rewrite(scope, row, summary, {"parts": [p for p in summary.parts if not p.is_summary]})
        else:
            _empty(scope, row, summary, REMOVED)
    stamp = settle(scope, row) if row.compacted_at else 0
    record_write(scope, row, edited=True, quiet=True, compacted_at=stamp, written_at=now_ms())


def _empty(scope: Scope, row: SessionRow, message: Message, text: str, **changes: Any) -> None:
    if message.status == "streaming":
        changes |= {"status": "interrupted", "finish_reason": STOPPED}
    rewrite(scope, row, message, redacted_fields(message, text) | changes | {"usage_stale": True})


def _summaries_of(scope: Scope, row: SessionRow, message: Message) -> Iterator[Message]:
    """The summaries, ours and providers', that were written with this message in their history."""
    here, found = of_session(row.session_id), outline(scope, row.session_id, message.message_id)
    for later in outlines(scope, here, after(place_of(found)), _c.is_summary | _c.holds_summary):
        is_kept = found.role in INSTRUCTION_ROLES and found.position <= (later.kept_through or 0)
        if found.is_summary or (not is_kept and _leads_to(scope, row, found, later.position)):
            yield locked_message(scope, row.session_id, later.message_id, load_media=False)


def _leads_to(scope: Scope, row: SessionRow, found: Any, position: int) -> bool:
    """Whether a message is in the history of the one at `position`, or that cannot be told."""
    there = of_session(row.session_id), _c.position == position, ~_c.is_summary
    with suppress(InvalidInputError):  # One of them is aside in no variant.
        if found.line:
            reach_of(scope, row.session_id, found.line)
        for end in outlines(scope, *there):
            reach = reach_of(scope, row.session_id, end.line) if end.line else {0: position}
            return bool(found.position <= reach.get(found.line, -1))
    return True


def _copies_in_forks(scope: Scope, message: Message) -> Iterator[tuple[SessionRow, Message]]:
    """A fork's copy has another id, but the position and the time of the original."""
    is_copy = _c.position == message.position, _c.created_at == message.created_at, _c.inherited
    sources = [message.session_id]
    for source in sources:  # The list grows by the forks of each.
        made_from = owned(sessions), sessions.c.forked_from_session_id == source
        for fork_id in sorted({*scope.scalars(select(sessions.c.session_id).where(*made_from))}):
            try:
                fork = lock_session(scope, fork_id, include_deleted=True)
            except NotFoundError:  # Its purge has begun.
                continue
            sources += [fork_id] * (fork_id not in sources)
            for copy in outlines(scope, of_session(fork_id), *is_copy):
                if (copy.role, copy.is_summary) == (message.role, message.is_summary):
                    yield fork, locked_message(scope, fork_id, copy.message_id, load_media=False)
