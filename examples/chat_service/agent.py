"""One whole answer: the model, its tool, and a summary once the chat has grown long."""

import asyncio
from contextlib import aclosing, suppress

from chatledger import AsyncLiveRun, AsyncRepository, ChatMessage, ConflictError, ToolCall, Usage
from chatledger.formats import openai_chat

from .model import Model

INSTRUCTIONS = "You help people plan train trips. Be brief."
CONTEXT_TOKENS = 16_000
COMPACT_ABOVE_TOKENS = 12_000
KEEP_TOKENS = 4000

BOOK_TRAIN = {
    "name": "book_train",
    "description": "Buy a train ticket. The user is asked to approve it first.",
    "parameters": {"type": "object", "properties": {"wish": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": BOOK_TRAIN}]


async def execute(call: ToolCall) -> ChatMessage:
    is_known = call.name == BOOK_TRAIN["name"]
    result = "Booked: coach 4, seat 21." if is_known else "There is no such tool."
    return ChatMessage(role="tool", tool_call_id=call.id, content=result, is_error=not is_known)


async def answer(model: Model, chats: AsyncRepository, chat: str, run: AsyncLiveRun) -> None:
    for call in run.approved:  # Each is handed out once, however many clicks raced.
        await run.append(await execute(call))
    # Only the end of the summary says what it cost, so a stop must not cut it off.
    await asyncio.shield(compact_if_long(model, chats, chat, run))
    context = await chats.get_context(chat, max_tokens=CONTEXT_TOKENS, instructions=INSTRUCTIONS)
    request = openai_chat.encode(context.messages)
    async with (
        run.stream_message(format="openai_chat", model=model.name, save_interval=0.1) as reply,
        aclosing(model.stream(**request, tools=TOOLS)) as chunks,
    ):
        async for chunk in chunks:
            await reply.feed(chunk)
    if calls := reply.message.calls_to_run:
        await run.request_approval(*(call.id for call in calls))


async def compact_if_long(
    model: Model, chats: AsyncRepository, chat: str, run: AsyncLiveRun
) -> None:
    if (await chats.get_context(chat)).tokens <= COMPACT_ABOVE_TOKENS:
        return
    plan = await chats.plan_compaction(chat, keep_tokens=KEEP_TOKENS, max_tokens=CONTEXT_TOKENS)
    if not plan:
        return
    order = ChatMessage(role="user", content="Summarise our conversation. Keep every decision.")
    chunks = [chunk async for chunk in model.stream(**openai_chat.encode([*plan.messages, order]))]
    [summary] = openai_chat.decode_stream(chunks)
    await run.record_usage(summary.usage or Usage(), model=model.name, name="summary")
    with suppress(ConflictError):  # Those messages have changed meanwhile.
        await chats.apply_compaction(plan, ChatMessage(role="user", content=summary.text))
