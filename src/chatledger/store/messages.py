"""Reading a session's messages, and editing, deleting and restoring them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import true

from chatledger.db.scope import Scope, now_ms
from chatledger.errors import InvalidInputError, NotFoundError
from chatledger.formats.shared.edits import edited_fields
from chatledger.models import ContentPart, Message, Session, Status, ToolCall
from chatledger.models.messages import MAX_INT64, Int64, JsonObject, Text
from chatledger.store.compaction import active_summary, settle
from chatledger.store.conditions import NEWEST_FIRST, ORDER, VISIBLE, ahead_of, of_session
from chatledger.store.conditions import after as behind
from chatledger.store.media import move_out_of_table, with_media, with_media_if_readable
from chatledger.store.methods import BaseRepository, Id, SessionRef, operation, reads, writes
from chatledger.store.rows import (
    SELECT_MESSAGES,
    fetch_by_name,
    fetch_listing,
    large_ids,
    locked_message,
    move_media_of,
    no_such_message,
    outline,
    place_of,
    read_message,
    rewrite,
    select_page,
    soft_delete,
)
from chatledger.store.runs import messages_of_run, refuse_to_change_approval
from chatledger.store.sessions import (
    SessionRow,
    find_session,
    lock_session,
    new_metadata,
    record_write,
    renew_edition,
    require_whose,
    session_ids,
    to_session,
)
from chatledger.store.variants import add_variants, history_of


class MessageMethods(BaseRepository):
    @reads
    def get_message(
        self,
        session: SessionRef,
        message_id: Id,
        *,
        include_deleted: bool = False,
        load_media: bool = True,
    ) -> Message:
        """One message, active or compacted. `load_media` is as in `list_messages`."""
        return read_message(self._scope, session, message_id, include_deleted, load_media)

    @reads
    def get_messages(
        self,
        session: SessionRef,
        ids: Sequence[SessionRef],
        *,
        include_deleted: bool = False,
        load_media: bool = True,
    ) -> list[Message]:
        """The messages with these ids or keys, in that order, whether active, archived or aside.

        Those that are not there are left out.
        """
        session_id = find_session(self._scope, session).session_id
        known = fetch_by_name(self._scope, session_id, ids, locked=False, load_media=load_media)
        return [
            known[n] for n in ids if n in known and (include_deleted or not known[n].deleted_at)
        ]

    @reads
    def list_messages(
        self,
        session: SessionRef,
        *,
        last: Int64 | None = None,
        limit: Int64 | None = None,
        offset: Int64 = 0,
        after: Int64 | None = None,
        before: Int64 | None = None,
        include_compacted: bool = False,
        include_deleted: bool = False,
        variants: bool = False,
        run: Id | None = None,
        load_media: bool = True,
    ) -> list[Message]:
        """The active messages, oldest first: the first `limit` of them, the `last` so many, or all.

        `after` and `before` are message ids, and exclusive; a page found by them costs the same at
        any depth. `offset` skips from the end that is counted from. `before` a variant's message
        gives that variant's history. With `variants`, each message that has any lists in its
        `variants` the ids that stand in its place, oldest first. `run` gives instead what that run
        wrote, whether it is active, archived or a sub-agent's.

        Without `load_media`, a part that is kept by reference has `media_id` and `size`, and no
        `data`.
        """
        scope = self._scope
        compacted = None if include_compacted else False
        page = read_page(
            scope, session, compacted, last, limit, offset, after, before, include_deleted, run
        )
        if variants and page:
            add_variants(scope, page)
        return with_media(scope, page) if load_media else page

    @reads
    def list_compacted_messages(
        self,
        session: SessionRef,
        *,
        last: Int64 | None = None,
        limit: Int64 | None = None,
        offset: Int64 = 0,
        after: Int64 | None = None,
        before: Int64 | None = None,
        include_deleted: bool = False,
        load_media: bool = True,
    ) -> list[Message]:
        """The messages that compaction archived, paged like `list_messages`."""
        page = read_page(
            self._scope, session, True, last, limit, offset, after, before, include_deleted
        )
        return with_media(self._scope, page) if load_media else page

    @writes
    def update_message(
        self,
        session: SessionRef,
        message_id: Id,
        *,
        content: Text | None = None,
        parts: Sequence[ContentPart] | None = None,
        reasoning_content: Text | None = None,
        tool_calls: Sequence[ToolCall] | None = None,
        name: Text | None = None,
        status: Status | None = None,
        metadata: JsonObject | None = None,
        merge_metadata: JsonObject | None = None,
        touch: bool = True,
        expected_version: Int64 | None = None,
    ) -> Message:
        """Change the fields that are given, and return the message as it now is.

        What a format derived from the old text, such as citations, goes with it. To remove all that
        a message said, use `redact_message`. Token counts stay, and `usage_stale` is set if the
        body changed.

        Args:
            session: The session's id or key.
            message_id: The message, which may be archived but not deleted.
            content: The new visible text. In a message with parts, it replaces the text parts.
            parts: The new parts, which replace `content` too.
            reasoning_content: The new reasoning. It replaces the reasoning parts.
            tool_calls: The new calls. Changing one that waits for approval, or is approved and
                not yet handed out, raises `ConflictError` until its run has ended.
            name: The new name of the speaker or tool.
            status: "complete", "streaming" or "interrupted".
            metadata: The host's own data, replaced whole.
            merge_metadata: Only these keys of the metadata, set atomically. None deletes one.
            touch: False leaves the session's `updated_at`, and so its place in the listing.
            expected_version: Raise `ConflictError` unless the session is at this version.
        """
        scope = self._scope
        row = lock_session(scope, session, expected_version)
        message = locked_message(scope, row.session_id, message_id)
        if message.deleted_at:
            raise no_such_message(message_id)
        changes = edited_fields(message, content, parts, reasoning_content, tool_calls, name)
        if "tool_calls" in changes and message.run_id:
            refuse_to_change_approval(scope, message, changes["tool_calls"])
        edited = bool(changes)
        if changes.keys() - {"name"}:
            changes["usage_stale"] = True
        if status not in (None, message.status):
            changes["status"], edited = status, True
        if (metadata := new_metadata(message.metadata, metadata, merge_metadata)) is not None:
            changes["metadata"] = metadata
        record_write(scope, row, edited=edited and not message.compacted_at, quiet=not touch)
        return rewrite(scope, row, message, changes)

    @writes
    def delete_message(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Message:
        """Hide a message until it is restored or purged. Deleting it again changes nothing.

        Deleting the active summary undoes its compaction.
        """
        return _set_deleted(
            self._scope, lock_session(self._scope, session, expected_version), message_id, now_ms()
        )

    @writes
    def restore_message(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Message:
        """Undo a delete, on every line that had the message.

        One that the active summary stands for comes back archived, unless it is a leading
        instruction. Restoring a deleted summary does its compaction again. One that `rewind`
        deleted comes back archived if an earlier summary is active.
        """
        return _set_deleted(
            self._scope, lock_session(self._scope, session, expected_version), message_id, 0
        )

    @writes
    def clear_messages(
        self, session: SessionRef, *, expected_version: Int64 | None = None
    ) -> Session:
        """Soft-delete all of a session's messages, archived ones too, and keep the session."""
        scope = self._scope
        row = lock_session(scope, session, expected_version)
        soft_delete(scope, row)
        return to_session(record_write(scope, row, edited=True))

    @operation
    def move_media(self, *, all_owners: bool = False) -> int:
        """Move large media out of the stored messages, to where `media=` says.

        Runs beside live traffic, a message at a time, and can be run again. Messages read as
        before, and no session's version changes. If `media=` names an object store, what is in the
        database's media table moves there too. Returns how many messages and files of that table it
        moved.
        """
        settings = self._store.database.settings
        if not settings.moves_media:
            raise InvalidInputError("say where media goes, with `media=` or CHATLEDGER_MEDIA")
        require_whose(self._store, all_owners)
        moved = 0
        for owner in self._store.each_owner(all_owners):
            for session_id in session_ids(owner, true()):
                for message_id in owner.read(large_ids, session_id):
                    moved += owner.write(_move, session_id, message_id)
            while settings.objects and owner.write(move_out_of_table):
                moved += 1
        return moved


def read_page(
    scope: Scope,
    session: int | str,
    compacted: bool | None,
    last: int | None = None,
    limit: int | None = None,
    offset: int = 0,
    after: int | None = None,
    before: int | None = None,
    include_deleted: bool = False,
    run: int | None = None,
) -> list[Message]:
    if last is not None and limit is not None:
        raise InvalidInputError("give `last` or `limit`, not both")
    size = last if limit is None else limit
    by_key, newest_first = isinstance(session, str), last is not None
    shape = by_key, newest_first, bool(after), bool(before), compacted, include_deleted
    size = MAX_INT64 - offset if size is None else min(size, MAX_INT64 - offset)
    found = (
        []
        if run
        else fetch_listing(
            scope,
            select_page(*shape, scope.dialect.seeks_by_row, bool(offset)),
            session=session,
            size=size,
            skipped=offset,
            after=after,
            before=before,
        )
    )
    if not found:  # Is the page empty, or does it name something that is not there?
        session_id = find_session(scope, session).session_id
        start: Any
        end: Any
        start, end = (n and outline(scope, session_id, n, locked=False) for n in (after, before))
        if run or (end and end.line):
            which = [
                messages_of_run(scope, session, run)
                if run
                else history_of(scope, session_id, end.line, compacted)
            ]
            which += [ahead_of(place_of(end))] if end else []
            which += [behind(place_of(start))] if start else []
            query = SELECT_MESSAGES.where(of_session(session_id), *which)
            query = query if include_deleted else query.where(VISIBLE)
            query = query.order_by(*(NEWEST_FIRST if newest_first else ORDER))
            found = fetch_listing(scope, query.limit(size).offset(offset))
    return found[::-1] if newest_first else found


def _set_deleted(scope: Scope, row: SessionRow, message_id: int, deleted_at: int) -> Message:
    # Deleting is the way past a message whose media is lost, so it must not depend on that.
    message = locked_message(scope, row.session_id, message_id, load_media=False)
    if bool(message.deleted_at) == bool(deleted_at):
        return with_media_if_readable(scope, message)
    is_due = row.compacted_at and not message.aside and (message.is_summary or not deleted_at)
    if is_due:
        active_summary(scope, row)  # What it keeps cannot be told afterwards.
    message, stamp = rewrite(scope, row, message, {"deleted_at": deleted_at}), row.compacted_at
    if is_due:
        stamp = settle(scope, row)
        message = locked_message(scope, row.session_id, message_id, load_media=False)
    record_write(scope, row, edited=not message.compacted_at, compacted_at=stamp)
    return with_media_if_readable(scope, message)


def _move(scope: Scope, session_id: int, message_id: int) -> bool:
    try:
        row = lock_session(scope, session_id, include_deleted=True)
    except NotFoundError:
        return False
    if is_moved := move_media_of(scope, row, message_id):
        renew_edition(scope, row)
    return is_moved
