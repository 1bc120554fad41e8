"""Storing a chat's whole tree in one session, with its other branches as variants.

Each new stretch of messages is written as a user would have: go to the message that it follows,
set aside what comes after that, and append. The bookmark's `leaves` name the ends of all that
imports have brought, so that a variant which was purged since stays away.

Storing a conversation of which an earlier import may have stored some or all.

A session's `extras["import"]` names the last message that an import gave it. Only what follows
that one is new, so whatever was deleted or purged ahead of it stays away.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

from chatledger.db.scope import Scope, now_ms
from chatledger.errors import ConflictError, NotFoundError
from chatledger.formats.shared.wire import child
from chatledger.models import Message, Session
from chatledger.store.appending import add_messages, stamped
from chatledger.store.conditions import ON_LINE, VISIBLE, ahead_of, of_session
from chatledger.store.rows import outlines, pages, soft_delete
from chatledger.store.sessions import (
    SessionRow,
    check_size,
    insert_session,
    lock_session,
    put_columns,
    record_write,
)
from chatledger.store.variants import branch, switch_variant
from chatledger.transfer.conversations import Conversation, digest

_Key = str | None


class Outcome(NamedTuple):
    """Skipped, if it has a `reason`."""

    session_id: int | None
    key: str | None
    title: str
    messages: int = 0
    reason: str = ""


def store_tree(scope: Scope, chat: Conversation) -> list[Outcome]:
    """Add what is new. The export's current line becomes the session's, unless a user chose one."""
    row = lock(scope, chat.session.key)
    if stays := left_alone(scope, row, chat):
        return [stays]
    bookmark = bookmark_of(row) if row else {}
    row = row or insert_session(scope, chat.session)
    stored = outlines(scope, of_session(row.session_id))
    visible = {found.key: found for found in stored if found.key and not found.deleted_at}
    end = next((m for m in stored if not (m.line or m.deleted_at or m.is_summary)), None)
    is_later = chat.session.updated_at >= bookmark.get("as_of", 0)
    follows_export = is_later and (end is None or end.key == bookmark.get("last"))

    parents = {message.key: parent for parent, message in chat.tree}
    seen = _with_ancestors(parents, {bookmark.get("last"), *bookmark.get("leaves", ())})
    seen |= _with_ancestors(parents, {found.key for found in stored})
    stretches = list(_stretches(chat, seen))
    current = chat.messages[-1].key
    if not stretches and not (follows_export and current != bookmark.get("last")):
        return [skipped(row)]

    leaves = {*bookmark.get("leaves", ()), bookmark.get("last"), *parents} - {*parents.values()}
    bookmark |= chat_bookmark(chat) if is_later else {}
    bookmark["leaves"] = sorted(filter(None, leaves))
    for parent, new in stretches:
        anchor = _nearest(parents, visible, parent)
        _end_on(scope, row.session_id, anchor)
        now = lock_session(scope, row.session_id)
        edited = (anchor and anchor.key) != parent
        extend(scope, now, chat.session, new, None, edited)
        added = outlines(scope, of_session(row.session_id), last=len(new))
        visible |= {found.key: found for found in added}
    _end_on(scope, row.session_id, _nearest(parents, visible, current) if follows_export else end)
    put_columns(scope, row, imported_columns(scope, row, chat.session, bookmark))
    return [Outcome(row.session_id, row.key, row.title, sum(len(new) for _, new in stretches))]


def _with_ancestors(parents: dict[_Key, _Key], keys: set[_Key]) -> set[_Key]:
    found: set[_Key] = set()
    for key in keys:
        while key in parents and key not in found:
            found.add(key)
            key = parents[key]
    return found


def _stretches(chat: Conversation, seen: set[_Key]) -> Iterator[tuple[_Key, list[Message]]]:
    """The new messages, in runs that each follow one message."""
    follows: _Key = None
    run: list[Message] = []
    for parent, message in chat.tree:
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


BOOKMARK = "import"
ALREADY = "already imported"
_DELETED = "its session was deleted"


def store_example(scope: Scope, conversation: Conversation) -> list[Outcome]:
    """Store a conversation whose key is a digest of all of it."""
    if row := lock(scope, conversation.session.key):
        return [skipped(row)]
    return [_create(scope, conversation.session, conversation.messages)]


def store_history(scope: Scope, conversation: Conversation, taken: Container[Any]) -> list[Outcome]:
    """Store a History File. It has no id, so it continues a session that starts as it does.

    `taken` has the keys that other files of this run stand for.
    """
    session, messages = conversation.session, conversation.messages
    digests = _running_digests(messages) or [digest(session.extras)]
    bookmark = {"last": digests[-1]}
    keys = (f"history:{digests[0]}:{number}" for number in count(1))
    for key in (key for key in keys if key not in taken):
        if (row := lock(scope, key)) is None:
            break
        if (last := bookmark_of(row).get("last")) in digests:
            new = messages[digests.index(last) + 1 :]
            if row.deleted_at or not new:
                return [skipped(row)]
            return [extend(scope, row, session, new, bookmark, edited=True)]
        stored = chain.from_iterable(pages(scope, of_session(row.session_id), ON_LINE, locked=True))
        if digests[-1] in _running_digests(message for message, tiebreak in stored if not tiebreak):
            return [skipped(row)]
    return [_create(scope, session.model_copy(update={"key": key}), messages, bookmark)]


def _running_digests(messages: Iterable[Message]) -> list[str]:
    return list(accumulate(map(_said, messages), lambda before, this: digest([before, this])))


def _said(message: Message) -> str:
    # Stored keys hold this, so it names fields one by one rather than follow the model's changes.
    media = [vars(part).get(name) for part in message.parts for name in ("data", "url", "file_id")]
    calls = [[call.name, call.arguments] for call in message.tool_calls]
    return digest([message.role, message.created_at, message.text, media, calls])


def store_chat(scope: Scope, conversation: Conversation) -> list[Outcome]:
    """Store a chat whose messages have keys, and its forks."""
    row = lock(scope, conversation.session.key)
    if stays := left_alone(scope, row, conversation):
        return [stays]
    outcome = _follow(scope, row, conversation) if row else _start(scope, conversation)
    outcomes = [outcome] if outcome else []
    if forks := conversation.forks if outcome else [conversation, *conversation.forks]:
        origin = row or lock_session(scope, outcomes[0].key or "")
        stored = {message.key: message for message in _stored(scope, origin)}
        outcomes += [_fork(scope, origin, stored, fork) for fork in forks]
    return outcomes


def left_alone(scope: Scope, row: SessionRow | None, chat: Conversation) -> Outcome | None:
    """A chat is skipped if its session was deleted, or is stored under its former key."""
    if row:
        return skipped(row) if row.deleted_at else None
    former = lock(scope, chat.former_key) if chat.former_key else None
    return skipped(former) if former else None


def _start(scope: Scope, chat: Conversation) -> Outcome:
    return _create(scope, chat.session, chat.messages, chat_bookmark(chat))


def chat_bookmark(chat: Conversation) -> dict[str, Any]:
    return {"last": chat.messages[-1].key, "as_of": chat.session.updated_at}


def _follow(scope: Scope, row: SessionRow, chat: Conversation) -> Outcome | None:
    """Bring a session up to a later export; None if that would undo work done in it since."""
    bookmark, keys = bookmark_of(row), [message.key for message in chat.messages]
    if bookmark.get("last") == keys[-1]:
        return skipped(row)
    stored = _stored(scope, row)
    positions = {message.key: message.position for message in stored}
    known = [
        index for index, key in enumerate(keys) if key in positions or key == bookmark.get("last")
    ]
    shared = known[-1] + 1 if known else 0
    if shared == len(keys):
        return skipped(row)
    parting = positions.get(keys[shared - 1], 0) if shared else 0
    if any(message.line and message.position == parting for message in stored):
        return None  # What it continues is in a variant by now.
    if bookmark.get("last") in keys:
        edited = not stored or stored[-1].key != bookmark["last"] or bool(stored[-1].deleted_at)
        return extend(scope, row, chat.session, chat.messages[shared:], chat_bookmark(chat), edited)
    if chat.session.updated_at < bookmark.get("as_of", 0):
        return skipped(row, "a later export of it was imported")

    # Its user has moved to another branch.
    left = [message for message in stored if message.position > parting and not message.deleted_at]
    end = positions.get(bookmark.get("last"), 0)
    if any(
        m.position > end or m.line or not m.key or m.compacted_at or m.usage_stale for m in left
    ):
        return None
    # They give up their keys, so a deleted message that has one is always the user's own doing.
    soft_delete(scope, row, ~ahead_of((parting + 1, 0)), key=None)
    return extend(scope, row, chat.session, chat.messages[shared:], chat_bookmark(chat), False)


def _fork(scope: Scope, origin: SessionRow, stored: dict[Any, Any], fork: Conversation) -> Outcome:
    key = f"{origin.key}/{fork.branch}"
    kept = [m for m in fork.messages if m.key not in stored or not stored[m.key].deleted_at]
    shared = [stored[message.key].message_id for message in kept if message.key in stored]
    if len(shared) == len(kept):
        return skipped(origin, "the branch has nothing of its own")
    session = fork.session.model_copy(
        update={
            "key": key,
            "forked_from_session_id": origin.session_id,
            "forked_from_message_id": shared[-1] if shared else 0,
        }
    )
    messages = [m.model_copy(update={"inherited": True}) if m.key in stored else m for m in kept]
    fork = replace(fork, session=session, messages=messages)
    if (row := lock(scope, key)) is None:
        return _start(scope, fork)
    if row.deleted_at:
        return skipped(row)
    if outcome := _follow(scope, row, fork):
        return outcome
    raise ConflictError(f"session {key!r} has been changed where this export differs from it")


def lock(scope: Scope, key: str | None) -> SessionRow | None:
    try:
        return lock_session(scope, key or "", include_deleted=True)
    except NotFoundError:
        return None


def bookmark_of(row: SessionRow) -> dict[str, Any]:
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


def _stored(scope: Scope, row: SessionRow) -> Sequence[Any]:
    return outlines(scope, of_session(row.session_id))[::-1]


def skipped(row: SessionRow, reason: str = ALREADY) -> Outcome:
    return Outcome(row.session_id, row.key, row.title, 0, _DELETED if row.deleted_at else reason)


def _create(
    scope: Scope, session: Session, messages: list[Message], bookmark: dict[str, Any] | None = None
) -> Outcome:
    summarised = any(message.is_summary for message in messages)
    return extend(scope, insert_session(scope, session), session, messages, bookmark, summarised)


def extend(
    scope: Scope,
    row: SessionRow,
    session: Session,
    new: list[Message],
    bookmark: dict[str, Any] | None,
    edited: bool,
) -> Outcome:
    """`edited` says that `new` may have been written after another history than the stored one."""
    changes = add_messages(scope, row, stamped(scope, new, now_ms()))
    if edited:
        changes["edited_through"] = changes["last_position"]
    record_write(scope, row, **changes, **imported_columns(scope, row, session, bookmark))
    return Outcome(row.session_id, row.key, row.title, len(new))


def imported_columns(
    scope: Scope, row: SessionRow, session: Session, bookmark: dict[str, Any] | None
) -> dict[str, Any]:
    """What an import changes of a session, beside its counters."""
    columns: dict[str, Any] = {}
    if bookmark:
        bookmark = child(row.extras, BOOKMARK) | bookmark
        columns["extras"] = row.extras | session.extras | {BOOKMARK: bookmark}
        check_size(scope, columns)
    if session.updated_at:  # Imported chats list by when they were held.
        columns["updated_at"] = max(row.updated_at, session.updated_at)
        columns["activity"] = max(row.activity, session.updated_at * 1000)
    return columns
