"""Pydantic AI: a conversation store, or a run's message history loaded and saved by hand."""
# ruff: noqa: E402

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    Context,
    InvalidInputError,
    NotFoundError,
    Repository,
)
from chatledger.integrations.kit import Cache, awaited, database_of, require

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


class _Load(NamedTuple):
    """What loads have found since a time. `session_id` is 0 if that was no history."""

    since: float
    session_id: int
    conversation_id: str | None


# For each repository, by origin. A run's new messages do not say which history they answer.
_loads: WeakKeyDictionary[object, Cache] = WeakKeyDictionary()
_LOADS_KEPT, _BYTES_OF_LOADS = 4, 4000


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
    a retry adds nothing, even after an edit. If the session is gone by now, loaded messages raise
    `ConflictError`, and so do those of a run on a history that this repository loaded from it.
    """
    await awaited(save_sync, repository, session, messages)


def load_sync(
    repository: Repository, session: int | str, *, types: Iterable[type] = (), **options: Any
) -> list[ModelMessage]:
    """`load`, for `run_sync`."""
    _refuse_async(repository)
    session_id, history = _load(repository, session, types, options)
    origin = repository.owner, session
    for part in (part for message in history for part in message.parts):
        vars(part)[_LOADED] = origin
    conversation = next(filter(None, (m.conversation_id for m in reversed(history))), None)
    loads = _loads.setdefault(database_of(repository), Cache())
    known, found = loads.get(origin) or [], (session_id if history else 0, conversation)
    if not known or known[-1][1:] != found:
        known = [*known, _Load(time.time(), *found)][-_LOADS_KEPT:]
    loads.put(origin, known, _BYTES_OF_LOADS)
    return history


def save_sync(repository: Repository, session: int | str, messages: Iterable[ModelMessage]) -> None:
    """`save`, for `run_sync`."""
    _refuse_async(repository)
    new, loaded = _apart(messages, (repository.owner, session))
    try:
        save_new(repository, session, new, loaded, goes_on_in=_goes_on_in(repository, session, new))
    except (ConflictError, NotFoundError):
        count_unsaved(repository, new)
        raise


def _load(
    repository: Repository, session: int | str, types: Iterable[type], options: dict[str, Any]
) -> tuple[int, list[ModelMessage]]:
    try:
        found = session if isinstance(session, int) else repository.get_session(session).session_id
        context = repository.get_context(found, **options)
    except NotFoundError:
        if isinstance(session, int):
            raise
        return 0, []
    rows = repository.list_messages(found) if _needs_no_mending(context) else _reopened(context)
    return found, encode(rows, types=types)


def _goes_on_in(repository: Repository, session: int | str, new: list[ModelMessage]) -> int:
    """The id of the session whose history a run made these from, or 0.

    That is what was loaded last before the run began, if the run took over its `conversation_id`.
    """
    loads = _loads.get(database_of(repository))
    known: list[_Load] = (loads and loads.get((repository.owner, session))) or []
    reply = next((m for m in new if isinstance(m, ModelResponse) and m.run_id), None)
    if not reply:
        return 0
    first = next(m for m in new if getattr(m, "run_id", None) == reply.run_id)
    began = (first.timestamp or reply.timestamp).timestamp()
    last = next((load for load in reversed(known) if load.since <= began), None)
    return last.session_id if last and last.conversation_id in (None, reply.conversation_id) else 0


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
