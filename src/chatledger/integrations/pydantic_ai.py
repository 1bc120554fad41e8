"""Pydantic AI: a conversation store, or a run's message history loaded and saved by hand."""
# ruff: noqa: E402

from collections.abc import Iterable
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

from pydantic_ai.messages import ModelMessage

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


async def load(
    repository: Repository | AsyncRepository,
    session: int | str,
    *,
    types: Iterable[type] = (),
    **options: Any,
) -> list[ModelMessage]:
    """A run's `message_history`; empty for a new key. `options` go to `get_context`."""
    return await awaited(load_sync, repository, session, types=types, **options)


async def save(
    repository: Repository | AsyncRepository, session: int | str, messages: Iterable[ModelMessage]
) -> None:
    """Add those of a run's messages that the session does not have yet, all or none.

    It passes over what `load` gave from that session, and knows other messages by their times, so
    a retry adds nothing, even after an edit. Loaded messages of a session that is gone by now
    raise `ConflictError`.
    """
    await awaited(save_sync, repository, session, messages)


def load_sync(
    repository: Repository, session: int | str, *, types: Iterable[type] = (), **options: Any
) -> list[ModelMessage]:
    """`load`, for `run_sync`."""
    _refuse_async(repository)
    try:
        context = repository.get_context(session, **options)
    except NotFoundError:
        if isinstance(session, int):
            raise
        return []
    rows = repository.list_messages(session) if _needs_no_mending(context) else _reopened(context)
    history = encode(rows, types=types)
    for part in (part for message in history for part in message.parts):
        vars(part)[_LOADED] = repository.owner, session
    return history


def save_sync(repository: Repository, session: int | str, messages: Iterable[ModelMessage]) -> None:
    """`save`, for `run_sync`."""
    _refuse_async(repository)
    new, loaded = _apart(messages, (repository.owner, session))
    try:
        save_new(repository, session, new, loaded)
    except (ConflictError, NotFoundError):
        count_unsaved(repository, new)
        raise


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
    messages: Iterable[Any], origin: tuple[str, int | str]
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
