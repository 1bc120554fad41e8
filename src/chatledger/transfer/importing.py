"""Importing one History File, or many conversations, each in a transaction of its own."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace

from chatledger.db.scope import Scope, now_ms
from chatledger.db.store import Store
from chatledger.errors import (
    ConflictError,
    FormatError,
    InvalidInputError,
    LimitError,
    NotFoundError,
)
from chatledger.models import Message, Session
from chatledger.models.messages import Int64, Key
from chatledger.store.appending import add_messages, stamped
from chatledger.store.methods import BaseRepository, Progress, SessionRef, operation
from chatledger.store.rows import soft_delete
from chatledger.store.sessions import (
    check_size,
    insert_session,
    lock_session,
    record_write,
    to_session,
)
from chatledger.transfer import claude_code, history_format, merging
from chatledger.transfer.backups import Saved, is_backup, restore, saved_sessions
from chatledger.transfer.conversations import (
    MAX_MESSAGES,
    ImportEntry,
    ImportLimits,
    ImportReport,
    Refused,
    Unfolding,
    format_named,
    until_fault,
)
from chatledger.transfer.reading import FORMATS, Found, conversations, records
from chatledger.transfer.sources import Document, File, Source, chunks_of, name_of, parse, reading

MAX_BYTES = 256 * 2**20
# A single one makes Python keep a whole text in four bytes for each character.
_EMOJI = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TITLE_LENGTH = 200  # A report may hold very many.
# What a stored session may say to one conversation, while the others go on.
_REFUSALS = ConflictError, FormatError, InvalidInputError, LimitError, NotFoundError

_Item = Found | Saved | Refused


class ImportMethods(BaseRepository):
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
        session, drafts = self._store.blocking(_read_history, source, max_bytes, max_messages)
        session.key = key
        return self._store.write(_store_history, session, drafts, into, replace)

    @operation
    def import_file(
        self,
        source: File,
        *,
        format: str | None = None,
        branches: bool = False,
        variants: bool | None = None,
        attachments: bool = True,
        all_owners: bool = False,
        backups: bool = False,
        progress: Progress | None = None,
        limits: ImportLimits | None = None,
    ) -> ImportReport:
        """Import the conversations in a file, a folder or a ZIP. Running it again adds what is new.

        A conversation that cannot be imported is in the report's `failed`, as is the place where a
        file breaks off. Only if the source holds no conversation at all is the first fault raised.

        A chat's other branches become variants, unless `variants` is false or `branches` makes
        forks of them. `attachments` stores the photos and files that an export holds. `progress`
        gets the bytes read, and their total if it is known.

        A backup sets state and ids, so it is restored only on request: by `format="chatledger"`, by
        `all_owners`, which restores it to the owners that it names, or by `backups`, which allows
        one among files of any format.
        """
        store = self._store
        name = format_named(format, (*FORMATS, "chatledger")) if format is not None else None
        if all_owners:
            store.refuse_if_owner_view()
        if branches and variants:
            raise InvalidInputError("give `branches` for forks or `variants`, not both")
        limits = limits or ImportLimits()
        unfolding = Unfolding(branches, variants is not False and not branches, limits.max_messages)
        files = store.blocking(Source, source, limits)

        def read(document: Document) -> Iterator[_Item]:
            if name == "chatledger" or (not name and is_backup(document)):
                if not (name or all_owners or backups):
                    raise FormatError('a backup is restored only with format="chatledger"')
                keyring = store.database.settings.keyring
                yield from saved_sessions(document, limits, all_owners, keyring)
            else:
                held = document.attachments if attachments else None
                found = conversations(records(document, limits), name, unfolding, held)
                nothing = Refused(document.name, FormatError("the file holds no conversations"))
                yield next(found, nothing)
                yield from found

        items, run = _items(files, read), _Run(store, all_owners)
        try:
            while item := store.blocking(next, items, None):
                run.take(item)
                if progress:
                    progress(min(files.done, files.total or files.done), files.total)
        finally:
            with suppress(ValueError):  # Cancelled while a thread reads; it closes when collected.
                items.close()
        if run.first_fault and not run.recognised:
            place, fault, *_ = run.first_fault
            raise type(fault)(f"{place}: {fault}") from fault.__cause__
        reason = "not one of the export's conversation files"
        run.report.skipped.extend(
            ImportEntry(str(path), reason=reason) for path in files.passed_over
        )
        if progress:
            progress(files.total or files.done, files.total)
        return run.report


def _read_history(source: File, max_bytes: int, max_messages: int) -> tuple[Session, list[Message]]:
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


def _store_history(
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


def _items(source: Source, read: Callable[[Document], Iterator[_Item]]) -> Generator[_Item]:
    for document in source.documents():
        if isinstance(document, Refused):
            yield document
        elif document.is_all_in_head and not document.head.strip():
            yield Refused(document.name, FormatError("the file is empty"))
        else:
            yield from until_fault(document.name, read(document))


class _Run:
    def __init__(self, store: Store, all_owners: bool) -> None:
        self.report = ImportReport()
        self.first_fault: Refused | None = None
        self.recognised = False
        self._store, self._all_owners = store, all_owners
        self._history_keys: set[str | None] = set()

    def take(self, item: _Item) -> None:
        if not isinstance(item, Refused):
            try:
                self._put(item)
                self.recognised = True
                return
            except _REFUSALS as fault:
                session = item.session if isinstance(item, Saved) else item.conversation.session
                item = Refused(item.place, fault, True, session.title, session.key)
        self.first_fault = self.first_fault or item
        self.recognised |= item.recognised
        title = item.title[:_TITLE_LENGTH]
        self.report.failed.append(
            ImportEntry(item.place, None, item.key, title, 0, str(item.fault))
        )

    def _put(self, item: Found | Saved) -> None:
        try:
            entries = self._stored(item)
        except ConflictError:  # Another import may just have made the same session.
            entries = self._stored(item)
        for entry in entries:
            placed = replace(entry, place=item.place, title=entry.title[:_TITLE_LENGTH])
            (self.report.skipped if entry.reason else self.report.imported).append(placed)

    def _stored(self, item: Found | Saved) -> list[ImportEntry]:
        if isinstance(item, Saved):
            return restore(self._store, item, self._all_owners)
        conversation = item.conversation
        if item.format == "history":
            entry = self._store.write(merging.store_history, conversation, self._history_keys)
            self._history_keys.add(entry.key)
            return [entry]
        if isinstance(conversation, claude_code.Transcript):
            return [self._store.write(claude_code.store, conversation)]
        if not conversation.messages:
            return [ImportEntry("", title=conversation.session.title, reason="it has no messages")]
        return self._store.write(merging.store_conversation, conversation)
