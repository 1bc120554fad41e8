"""A session for the OpenAI Agents SDK. Its items are those of the Responses API.

One message may hold several items. The SDK's wrappers are safe only on a session that has its
private hooks. `EncryptedSession` calls its hook only on a `SQLiteSession` that has the same
`pop_item`, hence the base class. Nothing else of that class is used, and no file is opened for it.
"""
# ruff: noqa: E402

from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar, cast

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Usage,
)
from chatledger.formats import openai_responses
from chatledger.integrations.kit import answered_calls, append, awaited, require

require("agents", extra="openai-agents")

from agents import Agent, ModelResponse, RunContextWrapper, RunHooks, SQLiteSession
from agents import TResponseInputItem as Item
from agents.memory import (
    SessionSettings,
    await_session_mutation,
    coerce_session_settings,
    resolve_session_limit,
)
from agents.memory.session import _CompactionSnapshot

__all__ = ["ChatLedgerSession"]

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
        self._spent: list[_Spent] = []
        # A message that this object has met. Once that is deleted or erased, what the SDK's
        # wrappers and OpenAI's server remember of the conversation must not be written back.
        self._witness: Message | None = None

    async def get_items(self, limit: int | None = None) -> list[Item]:
        """The latest `limit` items, oldest first; all of them for None or a negative number."""
        limit = resolve_session_limit(limit, self.session_settings)
        if window := self._take_history_window():
            window.limit = limit  # So that the runner drops a result whose call is cut off.
        with suppress(NotFoundError):
            if limit is None or limit < 0:
                return _to_items(self._meet(await self._repository.list_messages(self.session_id)))
            if limit:
                tail = await awaited(_read_tail, self._repository, self.session_id, limit)
                self._meet(tail.rows)
                return tail.items[-limit:]
        return []

    _windowed_get_items = get_items

    async def add_items(self, items: list[Item]) -> None:
        """Add items to the end, all or none."""
        messages = _to_messages(items)
        if self._spent:
            _bill(messages, self._spent)
        self._meet(await self._write(append, messages))

    pop_item = SQLiteSession.pop_item  # Soft-deletes the latest item, by the hook below.

    async def clear_session(self) -> None:
        """Soft-delete every item."""
        self._witness = None
        with suppress(NotFoundError):
            await await_session_mutation(self._repository.clear_messages(self.session_id))

    def close(self) -> None:
        """Does nothing: the repository is yours to close."""

    def usage_hooks(self, model: str = "") -> RunHooks[Any]:
        """Hooks for `Runner.run` that store each reply's usage, model and agent with its items.

        `model` is for runs whose agents do not name their own.
        """
        return _UsageHooks(self._spent, model)

    def _meet(self, rows: list[Message]) -> list[Message]:
        if rows and not self._witness:
            self._witness = rows[-1]
        return rows

    def _write(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        return await_session_mutation(awaited(function, self._repository, self.session_id, *args))

    async def _pop_item_with_validation(
        self, validate: Callable[[Item], None] | None = None
    ) -> Item | None:
        """What `pop_item` does. `EncryptedSession` passes a check that its key is the item's."""
        with suppress(NotFoundError):
            self._witness = None
            return await self._write(_pop, validate)
        return None

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Item], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """For an automatic compaction: the latest items, and a way to replace their end."""
        try:
            tail = await awaited(_read_tail, self._repository, self.session_id, limit)
            is_intact = await awaited(_has, self._repository, self.session_id, self._witness)
        except NotFoundError:
            return None
        skipped = max(0, len(tail.items) - limit)

        async def replace_suffix(start: int, items: list[Item]) -> bool:
            if skipped + start >= len(tail.items):
                return False
            if is_intact and prune_prefix:
                self._witness = None  # It may be among the expired.
            with suppress(NotFoundError):
                return await self._write(_replace_end, tail, skipped + start, items, prune_prefix)
            return False

        # Unless it is complete, the SDK sums up these items, and not what the server remembers.
        is_complete = is_intact and tail.is_all and not skipped
        return _CompactionSnapshot(tail.items[skipped:], is_complete, replace_suffix)

    async def _atomic_replace_items(self, items: list[Item]) -> bool:
        """For `run_compaction`, which would otherwise clear the session and then add to it."""
        await self._write(_replace_all, items, self._witness)
        return True


# Items


class _Tail(NamedTuple):
    """A session's last messages, their items, and whether there are no others."""

    rows: list[Message]
    items: list[Item]
    is_all: bool

    def cut(self, start: int) -> tuple[list[Message], list[Message]]:
        """The rows that hold `items[start:]`, and new ones for the earlier items in those rows."""
        ends = range(len(self.rows) + 1)
        kept = bisect_right(ends, start, key=lambda end: len(_to_items(self.rows[:end]))) - 1
        row, parted = self.rows[kept], self.items[len(_to_items(self.rows[:kept])) : start]
        # The old row keeps its usage, which still counts, so the rest goes back without.
        fields = row.model_dump(include={"name", "model", "metadata", "created_at"})
        return self.rows[kept:], [Message.from_model(m, **fields) for m in _to_messages(parted)]


def _to_messages(items: Sequence[Item]) -> list[ChatMessage]:
    return openai_responses.decode({"input": items})


def _to_items(rows: Sequence[Message]) -> list[Item]:
    payload = openai_responses.encode(rows)
    items = payload["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if "instructions" in payload:
        items.insert(0, {"role": "system", "content": payload["instructions"]})
    return cast("list[Item]", items)


def _read_tail(repository: Repository, key: str, count: int) -> _Tail:
    """At least `count` items, if there are so many."""
    size = min(count + 4, 2**31)
    while True:
        rows = repository.list_messages(key, last=size)
        is_all = len(rows) < size
        rows = rows if is_all else _with_their_calls(rows)
        items = _to_items(rows)
        if is_all or len(items) >= count:
            return _Tail(rows, items, is_all)
        size *= 4


def _pop(repository: Repository, key: str, check: Callable[[Item], None] | None) -> Item | None:
    """Soft-delete the last item and return it, unless `check` raises."""
    with repository.transaction() as locked:
        locked.update_session(key)  # Takes the session's lock.
        tail = _read_tail(locked, key, 1)
        if not tail.items:
            return None
        if check:
            check(tail.items[-1])
        gone, kept = tail.cut(len(tail.items) - 1)
        for row in gone:
            locked.delete_message(key, row.message_id)
        append(locked, key, kept)
        return tail.items[-1]


def _has(repository: Repository, key: str, witness: Message | None) -> bool:
    """Whether the session still has this message, if only archived or aside."""
    if not witness:
        return True
    with suppress(NotFoundError):
        for row in repository.get_messages(key, [witness.message_id], load_media=False):
            return (row.session_id, row.created_at) == (witness.session_id, witness.created_at)
    return False


def _replace_all(
    repository: Repository, key: str, items: list[Item], witness: Message | None
) -> None:
    """Archive the whole history, and go on with `items`."""
    with repository.transaction() as locked:
        with suppress(NotFoundError):
            _archive(locked, key, keep_instructions=False)
        if not _has(locked, key, witness):
            raise ConflictError("the history has been deleted, so its compaction is not stored")
        append(locked, key, _to_messages(items))


def _replace_end(
    repository: Repository,
    key: str,
    seen: _Tail,
    start: int,
    items: list[Item],
    is_expired: Callable[[Item], bool] | None,
) -> bool:
    """Put `items` in the place of `seen.items[start:]`, if the session still ends with those."""
    gone, kept = seen.cut(start)
    with repository.transaction() as locked:
        locked.update_session(key)  # Takes the session's lock.
        current = locked.list_messages(key, last=len(gone))
        if list(map(_identity, current)) != list(map(_identity, gone)):
            return False
        is_whole = seen.is_all and not start
        if is_whole or any(row.is_summary for row in gone):
            _archive(locked, key, keep_instructions=not is_whole)
        else:
            locked.branch(key, gone[0].message_id)  # Only the start of a history can be archived.
        append(locked, key, kept)
        if is_expired:
            _delete_leading(locked, key, is_expired)
        append(locked, key, _to_messages(items))
        return True


def _identity(row: Message) -> tuple[int, ChatMessage]:
    return row.message_id, row.to_model()


def _archive(repository: Repository, key: str, *, keep_instructions: bool) -> None:
    # OpenAI's summary is several items, which follow. An empty reply stands for no item.
    summary = ChatMessage(role="assistant")
    repository.compact_messages(key, summary, keep_instructions=keep_instructions)


def _delete_leading(repository: Repository, key: str, is_expired: Callable[[Item], bool]) -> None:
    after = None
    while rows := repository.list_messages(key, after=after, limit=100):
        expired = list(takewhile(lambda row: all(map(is_expired, _to_items([row]))), rows))
        for row in expired:
            if not row.is_summary:
                repository.delete_message(key, row.message_id)
        if len(expired) < len(rows):
            return
        after = rows[-1].message_id


def _with_their_calls(rows: list[Message]) -> list[Message]:
    """The longest end of `rows` in which each result has its call, which encoding needs."""
    answered = answered_calls(rows)
    start = earliest_call = len(rows)
    for index in reversed(range(len(rows))):
        if rows[index].role == "tool":
            earliest_call = min(earliest_call, answered[index].caller if index in answered else -1)
        if earliest_call >= index:
            start = index
    return rows[start:]


# Usage. The SDK's items have none, so hooks take it from the run.


class _Spent(NamedTuple):
    agent: str
    model: str
    counts: Counter[str]


class _UsageHooks(RunHooks[Any]):
    def __init__(self, spent: list[_Spent], model: str) -> None:
        self._spent, self._model = spent, model

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        usage = response.usage
        counts = Counter(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            total_tokens=usage.total_tokens,
            cached_tokens=usage.input_tokens_details.cached_tokens or 0,
            cache_write_tokens=usage.input_tokens_details.cache_write_tokens or 0,
            reasoning_tokens=usage.output_tokens_details.reasoning_tokens or 0,
        )
        model: object = self._model or getattr(agent.model, "model", None) or agent.model
        self._spent.append(_Spent(agent.name, model if isinstance(model, str) else "", counts))


def _bill(messages: list[ChatMessage], spent: list[_Spent]) -> None:
    """Pair the latest replies with the latest model calls. The first takes any left over."""
    replies = [
        message
        for message, following in zip(messages, [*messages[1:], None], strict=False)
        if message.role == "assistant" and not (following and following.role == "assistant")
    ]
    while replies and spent:
        reply = replies.pop()
        reply.name, reply.model, counts = spent.pop()
        while spent and not replies:
            counts += spent.pop().counts
        reply.usage = Usage.model_validate(counts)
