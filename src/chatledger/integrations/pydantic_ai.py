"""Pydantic AI: a conversation store, or a run's message history loaded and saved by hand."""
# ruff: noqa: E402

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    Context,
    InvalidInputError,
    NotFoundError,
    Repository,
)
from chatledger.integrations.kit import (
    awaited,
    require,
)

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai.messages import ModelMessage, ModelResponse

from chatledger.integrations.pydantic_ai_messages import (
    NAME,
    decode,
    encode,
)
from chatledger.integrations.pydantic_ai_runs import ChatLedgerRuns, count_unsaved
from chatledger.integrations.pydantic_ai_saving import save_new
from chatledger.integrations.pydantic_ai_store import ChatLedgerStore

__all__ = [
    "ChatLedgerRuns",
    "ChatLedgerStore",
    "decode",
    "encode",
    "load",
    "load_sync",
    "save",
    "save_sync",
]

_LOADED = "_chatledger_session"  # An attribute of each part that `load` gives: where it is stored.
_Origin = tuple[str, int | str]  # An owner and a session.
# Where this task or thread last loaded a history from, and that history's `conversation_id`.
_last_load = ContextVar[tuple[_Origin, str | None] | None]("chatledger_load", default=None)


async def load(
    repository: Repository | AsyncRepository,
    session: int | str,
    *,
    types: Iterable[type] = (),
    **options: Any,
) -> list[ModelMessage]:
    """A run's `message_history`; empty for a new key. `options` go to `get_context`."""
    history = await awaited(_load, repository, session, types, options)
    return _noted(history, (repository.owner, session))


async def save(
    repository: Repository | AsyncRepository, session: int | str, messages: Iterable[ModelMessage]
) -> None:
    """Add those of a run's messages that the session does not have yet, all or none.

    It passes over what `load` gave from that session, and knows other messages by their times, so
    a retry adds nothing, even after an edit. If the session is gone by now, loaded messages raise
    `ConflictError`, and so do those of a run on the history that this task or thread loaded last.
    """
    await awaited(save_sync, repository, session, messages)


def load_sync(
    repository: Repository, session: int | str, *, types: Iterable[type] = (), **options: Any
) -> list[ModelMessage]:
    """`load`, for `run_sync`."""
    _refuse_async(repository)
    return _noted(_load(repository, session, types, options), (repository.owner, session))


def save_sync(repository: Repository, session: int | str, messages: Iterable[ModelMessage]) -> None:
    """`save`, for `run_sync`."""
    _refuse_async(repository)
    origin = repository.owner, session
    new, loaded = _apart(messages, origin)
    try:
        save_new(repository, session, new, loaded, goes_on=_goes_on(new, origin))
    except (ConflictError, NotFoundError):
        count_unsaved(repository, new)
        raise


def _load(
    repository: Repository, session: int | str, types: Iterable[type], options: dict[str, Any]
) -> list[ModelMessage]:
    try:
        context = repository.get_context(session, **options)
    except NotFoundError:
        if isinstance(session, int):
            raise
        return []
    rows = repository.list_messages(session) if _needs_no_mending(context) else _reopened(context)
    return encode(rows, types=types)


def _noted(history: list[ModelMessage], origin: _Origin) -> list[ModelMessage]:
    for part in (part for message in history for part in message.parts):
        vars(part)[_LOADED] = origin
    conversation = next(filter(None, (m.conversation_id for m in reversed(history))), None)
    _last_load.set((origin, conversation) if history else None)
    return history


def _goes_on(new: list[ModelMessage], origin: _Origin) -> bool:
    """Whether a run made these from the last load. It takes over a history's `conversation_id`."""
    place, conversation = _last_load.get() or (None, None)
    replies = (message for message in new if isinstance(message, ModelResponse) and message.run_id)
    return place == origin and any(conversation in (None, m.conversation_id) for m in replies)


def _refuse_async(repository: object) -> None:
    if isinstance(repository, AsyncRepository):
        raise InvalidInputError("an AsyncRepository needs `await load(...)` and `await save(...)`")


def _needs_no_mending(context: Context) -> bool:
    """Whether the context differs from the session only in what Pydantic AI sees to by itself."""
    kinds = {repair.kind for repair in context.repairs}
    harmless = {"dropped_empty", "dropped_reasoning", "closed_call", "wrapped_arguments"}
    is_ours = all(NAME in m.extras for m in context.messages if m.role == "assistant")
    return bool(kinds) and kinds <= harmless and is_ours and not context.left_out


def _reopened(context: Context) -> list[ChatMessage]:
    """The messages, less results made up for the last calls, which may be awaiting approval."""
    messages = list(context.messages)
    results: list[ChatMessage] = []
    while messages and messages[-1].role == "tool":
        results.insert(0, messages.pop())
    if messages and NAME in messages[-1].extras:
        closed = {repair.tool_call_id for repair in context.repairs if repair.kind == "closed_call"}
        results = [m for m in results if m.extras or m.tool_call_id not in closed]
    return messages + results


def _apart(
    messages: Iterable[Any], origin: _Origin
) -> tuple[list[ModelMessage], list[ModelMessage]]:
    """The messages less all parts that `load` gave from `origin`, and those that had any."""
    new, loaded = [], []
    for message in messages:
        given = getattr(message, "parts", ())  # What is no message is for `decode` to refuse.
        parts = [part for part in given if getattr(part, _LOADED, None) != origin]
        if len(parts) == len(given):
            new.append(message)
        else:
            loaded.append(message)
            new += [replace(message, parts=parts)] if parts else []
    return new, loaded
