"""Redaction: removing for good what one message said, from its row and from what repeats it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import and_, select

from chatledger.db.schema import messages, sessions
from chatledger.db.scope import Scope, now_ms, owned
from chatledger.errors import InvalidInputError, NotFoundError
from chatledger.formats import claude_code, frameworks
from chatledger.formats.checkpoints import (
    CHECKPOINTS,
    CHUNKS,
    IMPORTED,
    REDACTED,
    SHELLS,
    VALUES,
    Packed,
    Redaction,
    graph_id,
    is_graph_summary,
    unfold,
)
from chatledger.formats.shared.edits import redacted_fields
from chatledger.models import Message
from chatledger.models.messages import INSTRUCTION_ROLES, OWN, STOPPED, Int64, Text
from chatledger.store.compaction import active_summary, settle
from chatledger.store.conditions import Condition, after, of_session, session_has
from chatledger.store.methods import BaseRepository, Id, SessionRef, operation
from chatledger.store.retention import write_for_good
from chatledger.store.rows import (
    each_message,
    locked_message,
    outline,
    outlines,
    place_of,
    rewrite,
)
from chatledger.store.runs import forget_errors, stop_if_asking
from chatledger.store.sessions import SessionRow, lock_session, record_write
from chatledger.store.state import OF_OWNER, is_thread, put_state, read_state
from chatledger.store.variants import reach_of

REMOVED = "[removed]"
_VALUES_AT_ONCE = 100

_c = messages.c


class RedactionMethods(BaseRepository):
    @operation
    def redact_message(
        self,
        session: SessionRef,
        message_id: Id,
        text: Text = REMOVED,
        *,
        expected_version: Int64 | None = None,
    ) -> Message:
        """Put `text` in the place of all that a message said, for good, and return the message.

        Its reasoning, media, calls' arguments and `extras` go, and so do its copies in forks, and
        its other versions and copies in a LangGraph thread. A summary that stood for it is emptied
        and deleted, which undoes that compaction. Its place, its pairing with calls, its token
        counts and your `metadata` stay.

        The message or its session may be soft-deleted. A reply that is streaming is stopped, and so
        is a run that waits for the approval of one of its calls.
        """

        def redact(scope: Scope) -> Message:
            row = lock_session(scope, session, expected_version, include_deleted=True)
            message = locked_message(scope, row.session_id, message_id, load_media=False)
            for each_id in (message_id, *_repeats_of(scope, message)):
                row = lock_session(scope, row.session_id, include_deleted=True)
                each = locked_message(scope, row.session_id, each_id, load_media=False)
                versions = _redact(scope, row, each, text)
                first = min(versions, key=lambda version: version.message_id)
                is_original = is_thread(scope, row.session_id) and _is_original(scope, first)
                is_original |= claude_code.is_original(first)
                for version in versions:
                    for other, copy in _copies(scope, version, in_threads=is_original):
                        _redact(scope, other, copy, text)
            stop_if_asking(scope, message)
            return locked_message(scope, row.session_id, message_id)

        return write_for_good(self._store, redact)


def _redact(scope: Scope, row: SessionRow, message: Message, text: str) -> list[Message]:
    """Redact a message in one locked session, and return its versions as they were."""
    active_summary(scope, row)  # What it keeps cannot be told once it is deleted.
    versions = [message]
    if is_thread(scope, row.session_id):
        versions = _redact_thread(scope, row, message, text)
    else:
        _empty(scope, row, message, text)
    for summary in (found for version in versions for found in _summaries_of(scope, row, version)):
        if summary.is_summary:
            _empty(scope, row, summary, REMOVED, deleted_at=summary.deleted_at or now_ms())
        elif any(part.is_summary for part in summary.parts):  # A provider's, beside its reply.
            rewrite(scope, row, summary, {"parts": [p for p in summary.parts if not p.is_summary]})
        else:
            _empty(scope, row, summary, REMOVED)
    _redact_in_adapters(scope, row, message, text)
    if message.role == "tool" and message.is_error:
        _forget_reason(scope, row, message)
    forget_errors(scope, row.session_id, message.position)
    stamp = settle(scope, row) if row.compacted_at else 0
    record_write(scope, row, edited=True, quiet=True, compacted_at=stamp, written_at=now_ms())
    return versions


def _is_original(scope: Scope, message: Message) -> bool:
    """Whether a thread's message is no copy. An imported reply is `inherited` too."""
    if not message.inherited:
        return True
    return bool(read_state(scope, message.session_id, [IMPORTED], always=True, locked=True))


def _forget_reason(scope: Scope, row: SessionRow, result: Message) -> None:
    """A denial's reason is in its result, and beside its call."""
    earlier = _c.run_id == result.run_id, _c.position < result.position, _c.tool_calls.is_not(None)
    for other in list(each_message(scope, row.session_id, *earlier)):
        calls = [
            call.model_copy(update={"extras": call.extras | {OWN: {"approval": call.approval}}})
            if call.id == result.tool_call_id and call.approval_reason
            else call
            for call in other.tool_calls
        ]
        if calls != other.tool_calls:
            rewrite(scope, row, other, {"tool_calls": calls})


def _repeats_of(scope: Scope, message: Message) -> list[int]:
    """The ids of the rows in which a framework has stored this message again."""
    here = of_session(message.session_id)
    summed_up_at = set(scope.scalars(select(_c.created_at).where(here, _c.holds_summary)))
    others = _c.role == message.role, _c.message_id != message.message_id
    found = each_message(scope, message.session_id, *others)
    return [
        other.message_id for other in found if frameworks.is_repeat(other, message, summed_up_at)
    ]


def _redact_in_adapters(scope: Scope, row: SessionRow, message: Message, text: str) -> None:
    """From the later events of ADK, and from its state and Pydantic AI's."""
    for other in each_message(scope, row.session_id, _c.position > message.position):
        if (extras := frameworks.extras_without(other, message, text)) != other.extras:
            rewrite(scope, row, other, {"extras": extras})
    for holder in (row.session_id, OF_OWNER):
        for prefix in frameworks.STATE_PREFIXES:
            state = read_state(scope, holder, prefix=prefix, always=True, locked=True)
            put_state(scope, holder, frameworks.state_without(state, message, text))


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


def _copies(
    scope: Scope, message: Message, *, in_threads: bool
) -> Iterator[tuple[SessionRow, Message]]:
    """A message's copies in forks and, if `in_threads`, in what the saver's `copy_thread` made."""
    is_copy = and_(_c.created_at == message.created_at, _c.inherited)
    has_copy = session_has(and_(is_copy, _c.message_id == message.message_id))
    sources = [message.session_id, *_cut_off_forks(scope, message)]
    for session_id in sources[1:]:
        yield from _copies_in(scope, session_id, message, is_copy)
    for source in sources:  # The list grows by the copies of each.
        made_from = sessions.c.forked_from_session_id == source
        if in_threads and source == message.session_id:
            made_from |= has_copy & (sessions.c.session_id != source)
        made = scope.scalars(select(sessions.c.session_id).where(owned(sessions), made_from))
        for session_id in sorted(set(made).difference(sources)):
            sources.append(session_id)
            yield from _copies_in(scope, session_id, message, is_copy)


def _copies_in(
    scope: Scope, session_id: int, message: Message, is_copy: Condition
) -> list[tuple[SessionRow, Message]]:
    try:
        row = lock_session(scope, session_id, include_deleted=True)
    except NotFoundError:  # Its purge has begun.
        return []
    found = each_message(scope, session_id, is_copy)
    return [(row, copy) for copy in found if _is_copy(copy, message)]


def _cut_off_forks(scope: Scope, message: Message) -> Iterator[int]:
    """Forks whose source has been purged or moved, and that hold the same message at its place."""
    ids, origin = sessions.c.session_id, sessions.c.forked_from_session_id
    forks = select(ids).where(owned(sessions), origin > 0).order_by(ids)
    if message.inherited and scope.scalars(forks.where(ids == message.session_id)):
        return  # It is a copy itself, so they may be its kin.
    known = select(ids).where(owned(sessions)).correlate(None)
    there = _c.position == message.position, _c.created_at == message.created_at, _c.inherited
    for session_id in scope.scalars(forks.where(origin.not_in(known), ids != message.session_id)):
        found = each_message(scope, session_id, *there)
        if any((copy.role, copy.text) == (message.role, message.text) for copy in found):
            yield session_id


def _is_copy(copy: Message, message: Message) -> bool:
    """A fork keeps positions, and a thread's copy ids. A framework may move a message later."""
    if (copy.role, copy.is_summary) != (message.role, message.is_summary):
        return False
    if name := graph_id(message):
        return graph_id(copy) == name
    is_named_alike = copy.message_id == message.message_id or (copy.key and copy.key == message.key)
    return bool(is_named_alike or copy.position == message.position)


def _redact_thread(scope: Scope, row: SessionRow, message: Message, text: str) -> list[Message]:
    """Redact all versions of a graph's message, and the graph's summaries of it, state included."""
    versions, summaries, other_calls = [], [], set[str]()
    for other in each_message(scope, row.session_id):
        if _is_version(other, message):
            versions.append(other)
        else:
            other_calls.update(call.id for call in other.tool_calls)
            summaries += [other] * is_graph_summary(other)
    # A summary that shares the line with the message has kept it, and does not stand for it.
    first = min((version.created_at, version.message_id) for version in versions)
    is_aside = all(version.aside for version in versions)
    summaries = [
        s for s in summaries if (s.created_at, s.message_id) > first and (is_aside or s.aside)
    ]
    own_calls = {call.id for version in versions for call in version.tool_calls} - other_calls
    for said, instead in (versions, text), (summaries, REMOVED):
        for one in said:
            _empty(scope, row, one, instead)
        if said:
            _redact_state(scope, row.session_id, said, instead, own_calls)
    return versions


def _is_version(other: Message, message: Message) -> bool:
    if other.message_id == message.message_id:
        return True
    if not (name := graph_id(message)):
        return False
    # A graph may have stored it before a reducer gave it its id.
    is_earlier = other.aside and not graph_id(other) and other.role == message.role
    return graph_id(other) == name or bool(is_earlier and other.text and other.text == message.text)


def _redact_state(
    scope: Scope, session_id: int, said: list[Message], text: str, own_calls: set[str]
) -> None:
    def read(*names: str, **options: Any) -> dict[str, Any]:
        return read_state(scope, session_id, names, always=True, locked=True, **options)

    # The saver reads this, so that neither a run in progress nor a client stores the text again.
    redacted = {m.message_id: graph_id(m) for m in said} | dict(read(REDACTED).get(REDACTED, ()))
    shells = dict.fromkeys(f"{SHELLS}{message.message_id}" for message in said)
    put_state(scope, session_id, shells | {REDACTED: list(redacted.items())})
    chunks = {name.removeprefix(CHUNKS): chunk for name, chunk in read(prefix=CHUNKS).items()}
    redaction = Redaction([(message.message_id, message) for message in said], text, own_calls)
    for prefix in CHECKPOINTS, VALUES, SHELLS:
        before = None
        while page := read(prefix=prefix, before=before, last=_VALUES_AT_ONCE):
            before, changed = next(iter(page)), {}
            for name, stored in page.items():
                packed = Packed.parse(stored)
                if (clean := redaction.of(packed, list(unfold(packed.ids, chunks)))) != packed:
                    changed[name] = bytes(clean)
            put_state(scope, session_id, changed)
