"""Storing a conversation of which an earlier import may have stored some or all.

A session's `extras["import"]` is a bookmark: it names the `last` message that an import gave it,
and in `leaves` the ends of its other branches. Only what follows these is new, so whatever was
deleted or purged ahead of them stays away. Where a message has to be stored a second time, as in a
fork, it goes in as it was edited or redacted since.
"""

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import accumulate, chain, count
from typing import Any

from sqlalchemy import select

from chatledger.db.schema import sessions
from chatledger.db.scope import Scope, now_ms, owned
from chatledger.errors import ConflictError, NotFoundError
from chatledger.models import Message, Session
from chatledger.store.appending import add_messages, stamped
from chatledger.store.conditions import ON_LINE, VISIBLE, ahead_of, of_session, starts_with
from chatledger.store.rows import fetch_by_name, outlines, pages
from chatledger.store.sessions import (
    SessionRow,
    check_size,
    insert_session,
    lock_session,
    put_columns,
    record_write,
)
from chatledger.store.variants import branch, switch_variant
from chatledger.transfer.conversations import Conversation, ImportEntry, digest

BOOKMARK = "import"
ALREADY = "already imported"

_Key = str | None


def store_conversation(scope: Scope, chat: Conversation) -> list[ImportEntry]:
    """Store an example, whose key is a digest of all of it, or a chat and its forks."""
    row = _lock(scope, chat.session.key)
    if not row and (former := _lock(scope, chat.former_key)):
        return [_entry(former, reason=ALREADY)]
    if row and (row.deleted_at or not chat.branch):
        return [_entry(row, reason=ALREADY)]
    if not chat.branch:
        return [_create(scope, chat.session, chat.messages)]
    edits = _edits(scope, row.key) if row else {}
    entries = [_store_tree(scope, row, chat, edits)]
    if chat.forks:
        origin = lock_session(scope, entries[0].key or "")
        stored = {found.key: found for found in outlines(scope, of_session(origin.session_id))}
        entries += [_store_fork(scope, origin, stored, fork, edits) for fork in chat.forks]
    return entries


def _edits(scope: Scope, key: str) -> dict[_Key, Message]:
    """The messages that were edited or redacted in a chat's session or in its forks."""
    c = sessions.c
    edits: dict[_Key, Message] = {}
    query = select(c.session_id, c.key).where(owned(sessions), starts_with(c.key, key))
    for session_id, name in scope.execute(query).all():
        if name == key or name.startswith(f"{key}/"):
            ids = [m.message_id for m in outlines(scope, of_session(session_id)) if m.usage_stale]
            edited = fetch_by_name(scope, session_id, ids, locked=True)
            edits |= {m.key: _draft(m) for m in edited.values()}
    return edits


def _draft(edited: Message, compacted_at: int = 0) -> Message:
    fields = {"key": edited.key, "created_at": edited.created_at, "compacted_at": compacted_at}
    return Message.from_model(edited.to_model(), status=edited.status, usage_stale=True, **fields)


def _store_fork(
    scope: Scope,
    origin: SessionRow,
    stored: dict[_Key, Any],
    fork: Conversation,
    edits: dict[_Key, Message],
) -> ImportEntry:
    kept = [m for m in fork.messages if m.key not in stored or not stored[m.key].deleted_at]
    shared = {m.key: stored[m.key] for m in kept if m.key in stored and not stored[m.key].line}
    if len(shared) == len(kept):
        return _entry(origin, reason="the branch has nothing of its own")
    session = fork.session.model_copy(
        update={
            "key": f"{origin.key}/{fork.branch}",
            "forked_from_session_id": origin.session_id,
            "forked_from_message_id": [*shared.values()][-1].message_id if shared else 0,
        }
    )
    if (row := _lock(scope, session.key)) and row.deleted_at:
        return _entry(row, reason=ALREADY)
    line = [edits.get(m.key, m).model_copy(update={"inherited": m.key in stored}) for m in kept]
    return _store_tree(scope, row, replace(fork, session=session, messages=line), {})


def _store_tree(
    scope: Scope, row: SessionRow | None, chat: Conversation, edits: dict[_Key, Message]
) -> ImportEntry:
    """Add what is new. The export's current line becomes the session's, unless a user chose one.

    Each new stretch is written as a user would have: go to the message that it follows, set aside
    what comes after that, and append.
    """
    keys = [message.key for message in chat.messages]
    tree = chat.tree or list(zip([None, *keys], chat.messages, strict=False))
    latest = {"last": keys[-1], "as_of": chat.session.updated_at}
    if not row and len(tree) == len(keys):
        return _create(scope, chat.session, chat.messages, latest)
    bookmark = _bookmark_of(row) if row else {}
    row = row or insert_session(scope, chat.session)
    parents = {message.key: parent for parent, message in tree}
    stored = outlines(scope, of_session(row.session_id))
    visible = {found.key: found for found in stored if found.key and not found.deleted_at}
    end = next((m for m in stored if not (m.line or m.deleted_at or m.is_summary)), None)
    last, ahead = bookmark.get("last"), chat.session.updated_at - bookmark.get("as_of", 0)
    leaves = {last, *bookmark.get("leaves", ())}
    stretches = list(_stretches(tree, _with_ancestors(parents, leaves | {m.key for m in stored})))
    # Of two exports with the same time, or none, the one that only lacks something is the earlier.
    is_later = ahead > 0 if ahead else bool(stretches) or last in parents
    follows_export = is_later and end in (None, _nearest(parents, visible, last))
    if not stretches and not (follows_export and keys[-1] != last):
        return _entry(row, reason=ALREADY)
    for parent, new in stretches:
        anchor = _nearest(parents, visible, parent)
        _end_on(scope, row.session_id, anchor)
        now, edited = lock_session(scope, row.session_id), (anchor and anchor.key) != parent
        _extend(scope, now, chat.session, [edits.get(m.key, m) for m in new], None, edited)
        added = outlines(scope, of_session(row.session_id), last=len(new))
        visible |= {found.key: found for found in added}
    _end_on(scope, row.session_id, _nearest(parents, visible, keys[-1]) if follows_export else end)
    bookmark |= latest if is_later else {}
    bookmark["leaves"] = sorted(filter(None, {*leaves, *parents} - {*parents.values()}))
    put_columns(scope, row, _imported_columns(scope, row, chat.session, bookmark))
    return _entry(row, sum(len(new) for _, new in stretches))


def _with_ancestors(parents: dict[_Key, _Key], keys: set[_Key]) -> set[_Key]:
    found: set[_Key] = set()
    for key in keys:
        while key in parents and key not in found:
            found.add(key)
            key = parents[key]
    return found


def _stretches(
    tree: list[tuple[_Key, Message]], seen: set[_Key]
) -> Iterator[tuple[_Key, list[Message]]]:
    """The new messages, in runs that each follow one message."""
    follows: _Key = None
    run: list[Message] = []
    for parent, message in tree:
        if message.key in seen:
            continue
        if run and run[-1].key != parent:
            yield follows, run
            run = []
        follows = follows if run else parent
        run.append(message)
    if run:
        yield follows, run


def _nearest(parents: dict[_Key, _Key], visible: dict[_Key, Any], key: _Key) -> Any:
    """The outline of this message or, if it was deleted, of the nearest ahead of it."""
    while key and key not in visible:
        key = parents.get(key)
    return visible.get(key)


def _end_on(scope: Scope, session_id: int, last: Any) -> None:
    """Make the current line end on a message, or be empty."""
    if last:
        switch_variant(scope, session_id, last.message_id)
    behind = ~ahead_of((last.position + 1 if last else 0, 0))
    rest = outlines(scope, of_session(session_id), ON_LINE, VISIBLE, behind)
    if first := next((found for found in reversed(rest) if not found.is_summary), None):
        branch(scope, session_id, first.message_id)


def store_history(scope: Scope, file: Conversation, taken: Container[_Key]) -> ImportEntry:
    """Store a History File. It has no id, so it continues a session that starts as it does.

    `taken` has the keys that other files of this run stand for.
    """
    session, line = file.session, [*file.messages]
    digests = list(accumulate(map(_said, line), lambda before, this: digest([before, this])))
    digests = digests or [digest([session.provider, session.model])]
    bookmark = {"last": digests[-1]}
    numbered = (f"history:{digests[0]}:{number}" for number in count(1))
    for key in chain(() if line else _empty_histories(scope, session), numbered):
        if key in taken:
            continue
        if (row := _lock(scope, key)) is None:
            break
        if (last := _bookmark_of(row).get("last")) in digests:
            new = line[digests.index(last) + 1 :]
            if row.deleted_at or not new:
                return _entry(row, reason=ALREADY)
            return _extend(scope, row, session, new, bookmark, edited=True)
        shared = _shared_start(scope, row, file.messages)
        if len(shared) == sum(not message.is_summary for message in line):
            return _entry(row, reason=ALREADY)
        for index, edit in shared:
            line[index] = edit or line[index]
    return _create(scope, session.model_copy(update={"key": key}), line, bookmark)


def _said(message: Message) -> str:
    # Stored keys hold this, so it names only what stands in the file, field by field.
    media = [vars(part).get(name) for part in message.parts for name in ("data", "url", "file_id")]
    calls = [[call.name, call.arguments] for call in message.tool_calls]
    return digest([message.role, message.created_at, message.text, media, calls])


def _empty_histories(scope: Scope, session: Session) -> list[str]:
    """A file without messages has nothing to be known by but its provider and its model."""
    c = sessions.c
    alike = c.last_position == 0, c.provider == session.provider, c.model == session.model
    query = select(c.key).where(owned(sessions), starts_with(c.key, "history:"), *alike)
    return scope.scalars(query.order_by(c.key))


def _shared_start(
    scope: Scope, row: SessionRow, line: list[Message]
) -> list[tuple[int, Message | None]]:
    """The indexes of a file's first messages that a session has too, each with its edit if any."""
    placed = chain.from_iterable(pages(scope, of_session(row.session_id), ON_LINE, locked=True))
    stored = (message for message, _ in placed if not message.is_summary)
    spoken = ((index, given) for index, given in enumerate(line) if not given.is_summary)
    shared: list[tuple[int, Message | None]] = []
    sure = 0
    for (index, given), kept in zip(spoken, stored, strict=False):
        is_same = _said(given) == _said(kept)
        is_its_place = (given.role, given.created_at) == (kept.role, kept.created_at)
        if not (is_same or (is_its_place and kept.usage_stale and not given.usage_stale)):
            break
        shared.append((index, None if is_same else _draft(kept, given.compacted_at)))
        if is_same or given.created_at > 1 or not index:  # Else another chat may part right here.
            sure = len(shared)
    return shared[:sure]


def _lock(scope: Scope, key: str | None) -> SessionRow | None:
    try:
        return lock_session(scope, key, include_deleted=True) if key else None
    except NotFoundError:
        return None


def _bookmark_of(row: SessionRow) -> dict[str, Any]:
    bookmark = row.extras.get(BOOKMARK)  # A backup may have put anything there.
    if not (
        isinstance(bookmark, dict)
        and isinstance(bookmark.get("last"), str)
        and isinstance(bookmark.get("as_of", 0), int)
        and isinstance(leaves := bookmark.get("leaves", []), list)
        and all(isinstance(leaf, str) for leaf in leaves)
    ):
        raise ConflictError(f"the key {row.key!r} belongs to a session that was not imported")
    return dict(bookmark)


def _entry(row: SessionRow, added: int = 0, reason: str = "") -> ImportEntry:
    reason = "its session was deleted" if row.deleted_at else reason
    return ImportEntry("", row.session_id, row.key, row.title, added, reason)


def _create(
    scope: Scope, session: Session, line: list[Message], bookmark: dict[str, Any] | None = None
) -> ImportEntry:
    summarised = any(message.is_summary for message in line)
    return _extend(scope, insert_session(scope, session), session, line, bookmark, summarised)


def _extend(
    scope: Scope,
    row: SessionRow,
    session: Session,
    new: list[Message],
    bookmark: dict[str, Any] | None,
    edited: bool,
) -> ImportEntry:
    """`edited` says that `new` may have been written after another history than the stored one."""
    changes = add_messages(scope, row, stamped(scope, new, now_ms()))
    if edited:
        changes["edited_through"] = changes["last_position"]
    record_write(scope, row, **changes, **_imported_columns(scope, row, session, bookmark))
    return _entry(row, len(new))


def _imported_columns(
    scope: Scope, row: SessionRow, session: Session, bookmark: dict[str, Any] | None
) -> dict[str, Any]:
    """What an import changes of a session, beside its counters."""
    columns: dict[str, Any] = {"written_at": now_ms()}
    if bookmark:
        columns["extras"] = row.extras | session.extras | {BOOKMARK: bookmark}
        check_size(scope, columns)
    if session.updated_at:  # Imported chats list by when they were held.
        columns["updated_at"] = max(row.updated_at, session.updated_at)
        columns["activity"] = max(row.activity, session.updated_at * 1000)
    return columns
