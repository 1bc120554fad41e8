"""Loading a history before a run, and saving what the run added."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai.messages import ModelMessage

from chatledger import (
    AsyncRepository,
    ChatMessage,
    Context,
    InvalidInputError,
    NotFoundError,
    Repository,
)
from chatledger.integrations.kit import awaited
from chatledger.integrations.pydantic_ai.keys import append_once
from chatledger.integrations.pydantic_ai.messages import NAME, encode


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
    """Add a run's `new_messages()`, all or none. Saving them again adds nothing."""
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
    if _needs_no_mending(context):
        return encode(repository.list_messages(session), types=types)
    return encode(_reopened(context), types=types)


def save_sync(repository: Repository, session: int | str, messages: Iterable[ModelMessage]) -> None:
    """`save`, for `run_sync`."""
    _refuse_async(repository)
    append_once(repository, session, messages)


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
