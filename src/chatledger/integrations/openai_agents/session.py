"""The session itself, and the only module that uses the SDK's private names.

The SDK's wrappers are safe only on a session that has its private hooks. `EncryptedSession` calls
its hook only on a `SQLiteSession` that has the same `pop_item`, hence the base class. Nothing
else of that class is used, and no SQLite file is opened for it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from agents import RunHooks, SQLiteSession, TResponseInputItem
from agents.memory import (
    SessionSettings,
    await_session_mutation,
    coerce_session_settings,
    resolve_session_limit,
)
from agents.memory.session import _CompactionSnapshot

from chatledger import AsyncRepository, InvalidInputError, NotFoundError
from chatledger.integrations.kit import append, awaited
from chatledger.integrations.openai_agents.billing import Spent, UsageHooks, bill
from chatledger.integrations.openai_agents.items import (
    pop,
    read_tail,
    replace_all,
    replace_end,
    to_items,
    to_messages,
)

R = TypeVar("R")


class ChatLedgerSession(SQLiteSession):
    """The session whose key is `session_id`. It costs no I/O; the first write creates it."""

    def __init__(
        self,
        session_id: str,
        repository: AsyncRepository,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(session_id, str) or not isinstance(repository, AsyncRepository):
            raise InvalidInputError(
                "ChatLedgerSession takes a session's key and an AsyncRepository"
            )
        self.session_id = session_id
        self.session_settings: SessionSettings | None = (
            None if session_settings is None else coerce_session_settings(session_settings)
        )
        self._repository = repository
        self._spent: list[Spent] = []

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, or all of them, oldest first."""
        limit = resolve_session_limit(limit, self.session_settings)
        if window := self._take_history_window():
            window.limit = limit  # So that the runner drops a result whose call is cut off.
        with suppress(NotFoundError):
            if limit is None:
                return to_items(await self._repository.list_messages(self.session_id))
            if limit > 0:
                tail = await awaited(read_tail, self._repository, self.session_id, limit)
                return tail.items[-limit:]
        return []

    _windowed_get_items = get_items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Add items to the end, all or none."""
        messages = to_messages(items)
        if self._spent:
            bill(messages, self._spent)
        await self._write(append, messages)

    pop_item = SQLiteSession.pop_item  # Soft-deletes the latest item, by the hook below.

    async def clear_session(self) -> None:
        """Soft-delete every item."""
        with suppress(NotFoundError):
            await await_session_mutation(self._repository.clear_messages(self.session_id))

    def close(self) -> None:
        """Does nothing: the repository is yours to close."""

    def usage_hooks(self, model: str = "") -> RunHooks[Any]:
        """Hooks for `Runner.run` that store each reply's usage, model and agent with its items.

        `model` is for runs whose agents do not name their own.
        """
        return UsageHooks(self._spent, model)

    def _write(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        return await_session_mutation(awaited(function, self._repository, self.session_id, *args))

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None] | None = None
    ) -> TResponseInputItem | None:
        """What `pop_item` does. `EncryptedSession` passes a check that its key is the item's."""
        with suppress(NotFoundError):
            return await self._write(pop, validate)
        return None

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """For an automatic compaction: the latest items, and a way to replace their end."""
        try:
            tail = await awaited(read_tail, self._repository, self.session_id, limit)
        except NotFoundError:
            return None
        skipped = max(0, len(tail.items) - limit)

        async def replace_suffix(start: int, items: list[TResponseInputItem]) -> bool:
            if skipped + start < len(tail.items):
                with suppress(NotFoundError):
                    return await self._write(
                        replace_end, tail, skipped + start, items, prune_prefix
                    )
            return False

        is_complete = tail.is_all and not skipped
        return _CompactionSnapshot(tail.items[skipped:], is_complete, replace_suffix)

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """For `run_compaction`, which would otherwise clear the session and then add to it."""
        with suppress(NotFoundError):
            await self._write(replace_all, items)
            return True
        return False
