"""A whole turn through an adapter, cold and warm, against the framework's own store."""

import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from sqlalchemy import URL
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.contenders import agents_item
from benchmarks.conversation import conversation
from benchmarks.databases import SQLITE, Lab, settle, with_driver
from benchmarks.timing import Case, Ratio, Table, compare, expect
from chatledger import AsyncRepository, ChatMessage

WARM_TARGET = 0.6
_METHOD = (
    "A turn reads the whole history, and adds a question and its answer. A warm one follows another"
    " in the same process. A cold one is the first that its process sees of that session."
)

Turn = Callable[[str, list[Any]], Awaitable[int]]  # Takes a key and new messages; gives how many.


class Framework(NamedTuple):
    title: str
    names: tuple[str, str]
    cold_target: float
    messages: Callable[[str, int], list[Any]]
    ours: Callable[[AsyncRepository], Turn]
    theirs: Callable[[str, URL, AsyncExitStack], Awaitable[Turn]]


async def run(lab: Lab) -> AsyncIterator[Table]:
    size, rounds = lab.pick((1000, 15), quick=(60, 2))
    for framework in AGENTS_SDK, PYDANTIC_AI:
        rows = []
        for backend in lab.backends:
            async with AsyncExitStack() as cleanup:
                cases = await _cases(lab, backend, framework, size, rounds + 1, cleanup)
                cold, warm, theirs = (await compare(cases, rounds=rounds, seconds=5)).values()
            ratios = (
                Ratio(cold.median / theirs.median, at_most=framework.cold_target),
                Ratio(warm.median / theirs.median, at_most=WARM_TARGET),
            )
            rows.append([backend, cold, warm, theirs, *ratios])
        ours, peer = framework.names
        header = ["database", f"{ours}, cold", "warm", peer, "cold ÷ theirs", "warm ÷ theirs"]
        title = f"{framework.title}: milliseconds per turn on {size:,} messages"
        yield Table(title, header, rows, _METHOD)


async def _cases(
    lab: Lab, backend: str, framework: Framework, size: int, count: int, cleanup: AsyncExitStack
) -> dict[str, Case]:
    """Each case takes one turn in each of `count` sessions, which are alike in both databases."""
    our_url, their_url = (cleanup.enter_context(lab.database(backend)) for _ in range(2))
    # Each repository has a memory of its own, so `cold` knows nothing of what `warm` has read.
    cold, warm = [await cleanup.enter_async_context(AsyncRepository(our_url)) for _ in range(2)]
    await warm.upgrade()
    theirs = await framework.theirs(backend, their_url, cleanup)
    turns = {"cold": framework.ours(cold), "warm": framework.ours(warm), "theirs": theirs}
    keys = [str(uuid.uuid4()) for _ in range(count)]
    for key in keys:
        for name in "warm", "theirs":
            await turns[name](key, framework.messages(key, size))
            await turns[name](key, framework.messages(key, 10)[-2:])
    settle(our_url)
    settle(their_url)

    def case(turn: Turn, waiting: list[str], lengths: set[int]) -> Case:
        return Case(
            turn,
            lambda found: expect(found in lengths, True, f"{found} messages after a turn"),
            lambda: [key := waiting.pop(), framework.messages(key, 10)[-2:]],
        )

    # Our two cases share their sessions, so either may find the other's turn there.
    lengths = {"cold": {size + 4, size + 6}, "warm": {size + 4, size + 6}, "theirs": {size + 4}}
    return {name: case(turn, list(keys), lengths[name]) for name, turn in turns.items()}


# The OpenAI Agents SDK


def _session_turn(session_for: Callable[[str], Any]) -> Turn:
    """The calls of `Runner.run`, which stores the question before it asks the model."""

    async def turn(key: str, new: list[Any]) -> int:
        session = session_for(key)
        history = await session.get_items()
        await session.add_items(new[:-1])
        await session.add_items(new[-1:])
        return len(history) + len(new)

    return turn


def _our_session(repository: AsyncRepository) -> Turn:
    from chatledger.integrations.openai_agents import ChatLedgerSession

    return _session_turn(lambda key: ChatLedgerSession(key, repository))


async def _their_session(backend: str, url: URL, cleanup: AsyncExitStack) -> Turn:
    from agents.extensions.memory import SQLAlchemySession

    engine = create_async_engine(with_driver(url, is_async=True))
    cleanup.push_async_callback(engine.dispose)
    await SQLAlchemySession("", engine=engine, create_tables=True).get_items()
    return _session_turn(lambda key: SQLAlchemySession(key, engine=engine))


AGENTS_SDK = Framework(
    "Agents SDK",
    ("ChatLedgerSession", "SQLAlchemySession"),
    2.4,
    lambda key, count: list(map(agents_item, conversation(count))),
    _our_session,
    _their_session,
)


# Pydantic AI, whose own stores are in pydantic-ai-harness


def _store_turn(store: Any) -> Turn:
    from pydantic_ai.conversation import Conversation

    async def turn(key: str, new: list[Any]) -> int:
        loaded = await store.load(key) or Conversation(conversation_id=key)
        loaded.messages += new
        await store.save(loaded)
        return len(loaded.messages)

    return turn


def _our_store(repository: AsyncRepository) -> Turn:
    from chatledger.integrations.pydantic_ai import ChatLedgerStore

    return _store_turn(ChatLedgerStore(repository))


async def _their_store(backend: str, url: URL, cleanup: AsyncExitStack) -> Turn:
    from pydantic_ai_harness import conversation_store as stores

    if backend == SQLITE:
        return _store_turn(stores.SqliteConversationStore(database=url.database))
    import asyncpg

    plain = url.set(drivername="postgresql").render_as_string(hide_password=False)
    pool = await cleanup.enter_async_context(asyncpg.create_pool(plain, min_size=1))
    return _store_turn(stores.PostgresConversationStore(pool))


def _messages(key: str, count: int) -> list[Any]:
    from pydantic_ai import messages as ai
    from pydantic_ai.usage import RequestUsage

    ids = {"conversation_id": key, "run_id": str(uuid.uuid4())}

    def convert(message: ChatMessage) -> Any:
        if message.role == "user":
            return ai.ModelRequest([ai.UserPromptPart(message.content)], **ids)
        if message.role == "tool":
            result = ai.ToolReturnPart("search_orders", message.content, message.tool_call_id)
            return ai.ModelRequest([result], **ids)
        calls = [ai.ToolCallPart(c.name, json.loads(c.arguments), c.id) for c in message.tool_calls]
        usage = RequestUsage(input_tokens=900, output_tokens=120)
        parts = calls or [ai.TextPart(message.content)]
        return ai.ModelResponse(parts, usage=usage, model_name="model", **ids)

    return list(map(convert, conversation(count)))


PYDANTIC_AI = Framework(
    "Pydantic AI", ("ChatLedgerStore", "its own store"), 1.2, _messages, _our_store, _their_store
)
