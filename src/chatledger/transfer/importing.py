"""Importing many conversations, each in a transaction of its own."""

from collections.abc import Generator, Iterator
from contextlib import suppress

from chatledger.db.keys import Keyring
from chatledger.db.store import Store
from chatledger.errors import (
    ConflictError,
    FormatError,
    InvalidInputError,
    LimitError,
    NotFoundError,
)
from chatledger.store.methods import BaseRepository, Progress, operation
from chatledger.transfer import backups as restoring
from chatledger.transfer import merging
from chatledger.transfer import merging as grafting
from chatledger.transfer.backups import Saved
from chatledger.transfer.conversations import (
    ImportEntry,
    ImportLimits,
    ImportReport,
    Refused,
    Unfolding,
    format_named,
    until_fault,
)
from chatledger.transfer.merging import Outcome
from chatledger.transfer.reading import FORMATS, Found, conversations, records
from chatledger.transfer.sources import Document, File, Source

_TITLE_LENGTH = 200  # A report may hold very many.

_Item = Found | Saved | Refused


class ImportMethods(BaseRepository):
    @operation
    def import_file(
        self,
        source: File,
        *,
        format: str | None = None,
        branches: bool = False,
        variants: bool = False,
        attachments: bool = True,
        all_owners: bool = False,
        progress: Progress | None = None,
        limits: ImportLimits | None = None,
    ) -> ImportReport:
        """Import the conversations in a file, a folder or a ZIP. Running it again adds what is new.

        A conversation that cannot be imported is in the report's `failed`, as is the place where a
        file breaks off. Only if the source holds no conversation at all is the first fault raised.

        `variants` keeps a chat's other branches in its session; `branches` makes forks of them.
        `attachments` stores the photos and files that an export holds. `all_owners` restores a
        backup to the owners that it names. `progress` gets the bytes read, and their total if it is
        known.
        """
        store = self._store
        name = format_named(format, (*FORMATS, "chatledger")) if format is not None else None
        if all_owners:
            store.refuse_if_owner_view()
        if branches and variants:
            raise InvalidInputError("give `branches` for forks or `variants`, not both")
        limits = limits or ImportLimits()
        unfolding = Unfolding(forks=branches, variants=variants, most_messages=limits.max_messages)
        files = store.blocking(Source, source, limits)

        keyring = store.database.settings.keyring
        items = _items(files, name, limits, unfolding, attachments, all_owners, keyring)
        run = _Run(store, all_owners)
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


def _items(
    source: Source,
    format_name: str | None,
    limits: ImportLimits,
    unfolding: Unfolding,
    attachments: bool,
    all_owners: bool,
    keyring: Keyring | None,
) -> Generator[_Item, None, None]:
    def read(document: Document) -> Iterator[_Item]:
        if document.is_all_in_head and not document.head.strip():
            raise FormatError("the file is empty")
        if format_name == "chatledger" or (not format_name and restoring.is_backup(document)):
            yield from restoring.saved_sessions(document, limits, all_owners, keyring)
        else:
            held = document.attachments if attachments else None
            found = conversations(records(document, limits), format_name, unfolding, held)
            nothing = Refused(document.name, FormatError("the file holds no conversations"))
            yield next(found, nothing)
            yield from found

    for document in source.documents():
        if isinstance(document, Refused):
            yield document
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
        if isinstance(item, Refused):
            self.first_fault = self.first_fault or item
            self.recognised |= item.recognised
            self._fail(item.place, item.key, item.title, item.fault)
            return
        self.recognised = True
        try:
            try:
                outcomes = self._put(item)
            except ConflictError:  # Another import may just have made the same session.
                outcomes = self._put(item)
        except (ConflictError, FormatError, LimitError, NotFoundError) as fault:
            session = item.session if isinstance(item, Saved) else item.conversation.session
            self._fail(item.place, session.key, session.title, fault)
            return
        for session_id, key, title, added, reason in outcomes:
            entry = ImportEntry(item.place, session_id, key, title[:_TITLE_LENGTH], added, reason)
            (self.report.skipped if reason else self.report.imported).append(entry)

    def _fail(self, place: str, key: str | None, title: str, fault: Exception) -> None:
        entry = ImportEntry(place, None, key, title[:_TITLE_LENGTH], reason=str(fault))
        self.report.failed.append(entry)

    def _put(self, item: Found | Saved) -> list[Outcome]:
        if isinstance(item, Saved):
            return restoring.restore(self._store, item, self._all_owners)
        conversation = item.conversation
        if item.format == "history":
            outcomes = self._store.write(merging.store_history, conversation, self._history_keys)
            self._history_keys.add(outcomes[0].key)
            return outcomes
        if not conversation.messages:
            return [Outcome(None, None, conversation.session.title, reason="it has no messages")]
        if conversation.tree:
            return self._store.write(grafting.store_tree, conversation)
        operation = merging.store_chat if conversation.branch else merging.store_example
        return self._store.write(operation, conversation)
