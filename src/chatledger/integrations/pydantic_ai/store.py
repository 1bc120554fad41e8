"""A `ConversationStore`. Its base class works out what is new, and what a branch or fork keeps."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from pydantic_ai.conversation_store import (
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)

from chatledger import AsyncRepository, Repository
from chatledger.integrations.kit import awaited, check_repository
from chatledger.integrations.pydantic_ai.entries import linked
from chatledger.integrations.pydantic_ai.records import Records, Stored

R = TypeVar("R")


class ChatLedgerStore(ConversationStore):
    """Keeps each conversation in the session whose key is its `conversation_id`.

    `types` lists the pydantic models, dataclasses and enums to rebuild, as in tools' results.
    Making the object costs no I/O.
    """

    def __init__(
        self, repository: Repository | AsyncRepository, *, types: Iterable[type] = ()
    ) -> None:
        check_repository(repository)
        self._repository, self._types = repository, tuple(types)
        self._recent: deque[Stored] = deque(maxlen=1)

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """The conversation's record, also if another framework wrote its messages."""
        stored = await self._call(Records.read, conversation_id)
        return stored.record if stored else None

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        """The owner's conversations, or those of one `scope`, latest first."""
        return await self._call(Records.read_all, scope, limit)

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Store the record and its new entries, all or none. A line that it leaves is a variant."""
        await self._call(Records.write, record, new_entries, expected_revision)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Change the title, which is the session's, or the metadata."""
        arguments = conversation_id, details, expected_revision, expected or {}
        return await self._call(Records.write_details, *arguments)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Soft-delete the session. Its id may be used again at once; `purge` deletes for good."""
        await self._call(Records.delete, conversation_id, expected_revision)

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """One entry, looked for in each of the owner's conversations."""
        return (await self.read_history(entry_id, limit=1))[0]

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        """The history up to an entry, looked for in each of the owner's conversations."""
        return await self._history(None, head_id, limit)

    async def _history_of(
        self, record: ConversationRecord, *, limit: int | None = None, up_to: str | None = None
    ) -> list[ConversationEntry] | None:
        # A private hook, and the only one that names the conversation. If it goes, `read_history`
        # gives the same answers after a search.
        try:
            return await self._history(record.conversation_id, up_to or record.head_id, limit)
        except KeyError:
            current = await self.read_record(record.conversation_id)
            if current and current.revision == record.revision:
                return []  # A branch whose last message was deleted through the repository.
            return None

    async def _history(
        self, key: str | None, head_id: str | None, limit: int | None
    ) -> list[ConversationEntry]:
        if head_id is None or limit == 0:
            return []
        return linked(await self._call(Records.line_to, head_id, key, limit and limit + 1), limit)

    async def _call(self, method: Callable[..., R], *args: Any) -> R:
        def call(repository: Repository) -> R:
            return method(Records(repository, self._types, self._recent), *args)

        return await awaited(call, self._repository)
