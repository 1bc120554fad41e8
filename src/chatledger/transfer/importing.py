"""Importing many conversations, each in a transaction of its own."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace

from chatledger.db.store import Store
from chatledger.errors import (
    ConflictError,
    FormatError,
    InvalidInputError,
    LimitError,
    NotFoundError,
)
from chatledger.store.methods import BaseRepository, Progress, operation
from chatledger.transfer import claude_code, merging
from chatledger.transfer.backups import Saved, is_backup, restore, saved_sessions
from chatledger.transfer.conversations import (
    ImportEntry,
    ImportLimits,
    ImportReport,
    Refused,
    Unfolding,
    format_named,
    until_fault,
)
from chatledger.transfer.reading import FORMATS, Found, conversations, records
from chatledger.transfer.sources import Document, File, Source

_TITLE_LENGTH = 200  # A report may hold very many.
# What a stored session may say to one conversation, while the others go on.
_REFUSALS = ConflictError, FormatError, InvalidInputError, LimitError, NotFoundError

_Item = Found | Saved | Refused


class ImportMethods(BaseRepository):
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
