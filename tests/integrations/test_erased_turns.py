"""A session that is erased while the model answers stays erased, with no runs recorded."""

import asyncio

import agents
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic_ai import Agent
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from chatledger import ChatMessage, ConflictError
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerStore
from tests.integrations.scripts import function_model


def texts(chats):
    sessions = chats.list_sessions().items
    return [m.text for session in sessions for m in chats.list_messages(session.session_id)]


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("before", ["nothing", "an empty session", "a turn"])
@pytest.mark.parametrize("meanwhile", ["nothing", "a read", "a new session"])
def test_a_plain_runner(chats, async_chats, run, before, meanwhile, limit):
    session = ChatLedgerSession("s", async_chats, session_settings={"limit": limit})
    if before != "nothing":
        chats.create_session(key="s")
    if before == "a turn":
        chats.append("s", ChatMessage(role="user", content="Earlier"))

    async def erase():
        await async_chats.erase_owner()
        if meanwhile == "a new session":
            await async_chats.create_session(key="s")
        if meanwhile != "nothing":
            await session.get_items(3)  # As the runner does in a resumed run.
        return "Secret"

    call, answer = function_call("erase", {}, call_id="c"), assistant_message("Hello")
    model = ScriptedModel([ModelStep([call]), ModelStep([answer])])
    agent = agents.Agent("Bot", model=model, tools=[agents.function_tool(erase)])
    with pytest.raises(ConflictError):
        run(agents.Runner.run(agent, "Secret", session=session))
    assert texts(chats) == []
    run(agents.Runner.run(agent, "I am back", session=session))
    assert texts(chats) == ["I am back", "Hello"]


def test_a_question_that_is_saved_only_with_its_answer(chats, async_chats, run):
    chats.create_session(key="s")
    session = ChatLedgerSession("s", async_chats)
    run(session.get_items())
    chats.erase_owner()
    with pytest.raises(ConflictError):
        run(session.add_items([{"role": "user", "content": "Secret"}]))
    assert chats.list_sessions().items == []


@pytest.mark.parametrize("is_made_again", [False, True])
def test_the_first_save_of_a_conversation(chats, async_chats, run, is_made_again):
    store = ChatLedgerStore(async_chats)

    async def turn(question, meanwhile):
        conversation = await store.load("s") or Conversation(conversation_id="s")
        model, _ = function_model([ai.TextPart("Hello")])
        result = await Agent(model).run(question, conversation=conversation)
        await asyncio.to_thread(meanwhile)
        await store.save(result)

    def erase():
        chats.erase_owner()
        if is_made_again:
            chats.create_session(key="s")

    chats.create_session(key="s", title="New chat")
    with pytest.raises(ConversationConflict):
        run(turn("Secret", erase))
    assert (len(chats.list_sessions().items), texts(chats)) == (is_made_again, [])
    run(turn("I am back", list))
    assert texts(chats) == ["I am back", "Hello"]
