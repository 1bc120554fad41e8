"""One session to and from a History File."""

import re

from chatledger.db.scope import Scope, now_ms
from chatledger.errors import InvalidInputError, LimitError
from chatledger.models import Message, Session
from chatledger.models.messages import Int64, Key
from chatledger.store.appending import add_messages, stamped
from chatledger.store.methods import BaseRepository, SessionRef, operation
from chatledger.store.rows import soft_delete
from chatledger.store.sessions import (
    check_size,
    insert_session,
    lock_session,
    record_write,
    to_session,
)
from chatledger.transfer import history_format
from chatledger.transfer.conversations import MAX_MESSAGES
from chatledger.transfer.exporting import write_history
from chatledger.transfer.sources import File, chunks_of, name_of, parse, reading

MAX_BYTES = 256 * 2**20
# A single one makes Python keep a whole text in four bytes for each character.
_EMOJI = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


class HistoryMethods(BaseRepository):
    @operation
    def import_history(
        self,
        source: File,
        *,
        key: Key | None = None,
        into: SessionRef | None = None,
        replace: bool = False,
        max_bytes: Int64 = MAX_BYTES,
        max_messages: Int64 = MAX_MESSAGES,
    ) -> Session:
        """Import a History File, all or nothing, as a new session or at the end of `into`.

        `replace` first soft-deletes the messages of `into`. The file's provider, model and other
        root fields are taken only if `into` is empty or replaced.

        A file past a limit raises `LimitError`, and one within the defaults imports in 2 GB of
        memory. Above 128 MiB, a file with emoji counts twice towards `max_bytes`, since Python
        holds such text in four bytes a character. A file may have ten times `max_messages` JSON
        values, but at least a million.
        """
        if key and into:
            raise InvalidInputError(
                "`key` names a new session and `into` an existing one; give one"
            )
        if replace and not into:
            raise InvalidInputError("`replace` needs `into`, the session whose messages to replace")
        session, drafts = self._store.blocking(_read, source, max_bytes, max_messages)
        session.key = key
        return self._store.write(_store, session, drafts, into, replace)

    @operation
    def export_history(
        self,
        session: SessionRef,
        target: File | None = None,
        *,
        plain: bool = False,
        include_compacted: bool = True,
    ) -> history_format.HistoryFile:
        """The session's current line as a History File, also written to `target` if given.

        A file at a path gets mode 0600, and replaces the old one atomically.

        `plain` writes every documented field of version 1 and no other, with unique ids and a true
        `messageCount`. It has the visible text of each prompt and its final answer. A prompt
        without an answer is left out, since the format documents no turn without a `response`.

        Without `include_compacted`, the messages that a summary stands for are left out.
        """
        return write_history(self._store, session, target, plain, include_compacted)


def _read(source: File, max_bytes: int, max_messages: int) -> tuple[Session, list[Message]]:
    name, data = name_of(source), bytearray()
    with reading(source) as file:
        for chunk in chunks_of(file, 2**20):
            data += chunk
            if len(data) > max_bytes:
                raise LimitError(f"{name} is larger than {max_bytes} bytes; raise `max_bytes`")
    if 2 * len(data) > max(max_bytes, MAX_BYTES) and _EMOJI.search(data):
        raise LimitError(f"{name} has emoji, so its size counts twice; raise `max_bytes`")
    document = parse(data, name, max_messages)
    data.clear()
    return history_format.decode(document, name, max_messages)


def _store(
    scope: Scope, session: Session, drafts: list[Message], into: int | str | None, replace: bool
) -> Session:
    row = lock_session(scope, into) if into else insert_session(scope, session)
    if replace:
        soft_delete(scope, row)
    new = stamped(scope, drafts, now_ms())
    changes = add_messages(scope, row, new)
    if replace or not row.last_position:  # The file is now the whole session.
        changes["provider"] = session.provider or row.provider
        changes["model"] = session.model or row.model
        changes["extras"] = {k: v for k, v in row.extras.items() if k != "history"} | session.extras
    # A file does not say what its messages followed when they were written.
    if any(message.is_summary for message in new) or (row.last_position and not replace):
        changes["edited_through"] = changes["last_position"]
    check_size(scope, changes)
    return to_session(record_write(scope, row, **changes))
