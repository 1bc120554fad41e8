import asyncio

import pytest
from agents import Agent, RunConfig, Runner, Session, SQLiteSession, Usage, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chatledger import ChatMessage, FormatError, InvalidInputError, Message
from chatledger.formats import openai_responses
from chatledger.integrations.openai_agents import ChatLedgerSession
from tests.integrations.scripts import PNG, agents_turn, weather


def call(number):
    ids = {"id": f"fc_{number}", "call_id": f"c{number}"}
    return {"type": "function_call", "name": "weather", "arguments": '{ "a": 1', **ids}


def result(number):
    return {"type": "function_call_output", "call_id": f"c{number}", "output": f"r{number}"}


IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": "Look\0"}, IMAGE]},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    *map(call, range(7)),
    *map(result, reversed(range(7))),
    assistant_message("Done.").model_dump(exclude_unset=True),
    {"role": "assistant", "content": ""},
    {"type": "item_reference", "id": "msg_0"},
    {"role": "user", "content": "Thanks"},
]


@pytest.fixture
def session(async_chats):
    return ChatLedgerSession("s", async_chats)


def test_a_session_that_was_never_written_is_empty_and_stays_unmade(session, chats, run):
    assert isinstance(session, Session)
    run(session.add_items([]))
    run(session.clear_session())
    assert (run(session.get_items()), run(session.get_items(3))) == ([], [])
    assert run(session.pop_item()) is None
    assert chats.list_sessions().items == []


def test_every_limit_and_every_pop_counts_items(session, run):
    run(session.add_items(ITEMS))
    for limit in range(1, len(ITEMS) + 2):
        assert run(session.get_items(limit)) == ITEMS[-limit:]
    assert run(session.get_items(2**63 - 1)) == run(session.get_items(-1)) == ITEMS
    assert run(session.get_items(0)) == []
    for end in reversed(range(len(ITEMS))):
        assert run(session.pop_item()) == ITEMS[end]
        assert run(session.get_items()) == ITEMS[:end]
    assert run(session.pop_item()) is None


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(st.lists(st.lists(st.sampled_from(ITEMS[:6] + ITEMS[-6:]), max_size=8) | st.integers(0, 9)))
def test_it_answers_as_the_sdks_own_session_does(session, run, steps):
    theirs = SQLiteSession("s")
    run(session.clear_session())
    for step in steps:
        if isinstance(step, list):
            run(session.add_items(step))
            run(theirs.add_items(step))
        elif step:
            assert run(session.get_items(step)) == run(theirs.get_items(step))
        else:
            assert run(session.pop_item()) == run(theirs.pop_item())
    assert run(session.get_items()) == run(theirs.get_items())
    theirs.close()


def test_the_settings_give_the_default_limit(async_chats, run):
    session = ChatLedgerSession("s", async_chats, session_settings={"limit": 2})
    run(session.add_items(ITEMS))
    assert (run(session.get_items()), run(session.get_items(3))) == (ITEMS[-2:], ITEMS[-3:])


def test_first_writes_and_pops_at_once_lose_and_repeat_nothing(async_chats, run):
    batches = [[call(2 * n), call(2 * n + 1)] for n in range(4)]

    async def race():
        sessions = [ChatLedgerSession("s", async_chats) for _ in range(9)]
        await asyncio.gather(*map(ChatLedgerSession.add_items, sessions, batches))
        return await asyncio.gather(*(session.pop_item() for session in sessions))

    popped = run(race())
    popped.remove(None)
    assert sorted(popped, key=lambda item: item["id"]) == [call(n) for n in range(8)]


def test_a_turn_costs_one_append_and_one_read(traced, run):
    chats, calls = traced
    session = ChatLedgerSession("s", chats)
    run(session.add_items(ITEMS))
    calls()
    run(session.add_items([call(9), result(9), ITEMS[-1]]))
    assert run(session.get_items(2)) == [result(9), ITEMS[-1]]
    assert calls() == ["append", "list_messages"]


def test_cleared_and_popped_items_are_kept_and_their_usage_counts_once(session, chats, run):
    [reply] = openai_responses.decode({"input": [call(1), call(2)]})
    chats.create_session(key="s")
    chats.append("s", Message.from_model(reply, prompt_tokens=7, metadata={"a": 1}))
    run(session.pop_item())
    assert chats.list_messages("s")[0].metadata == {"a": 1}
    run(session.clear_session())
    assert run(session.get_items()) == []
    assert len(chats.list_messages("s", include_deleted=True)[0].tool_calls) == 2
    assert chats.usage()[0].total_tokens == 7


def test_edits_and_summaries_show(session, async_chats, chats, run):
    run(agents_turn(async_chats, "Oslo"))
    answer = chats.list_messages("s")[-1]
    chats.update_message("s", answer.message_id, content="Dry")
    chats.compact_messages("s", "So far.", before=answer.message_id)
    summary, edited = run(session.get_items())
    assert summary == {"role": "system", "content": "So far."}
    assert edited["content"][0]["text"] == "Dry"


def test_a_request_that_was_stored_whole_reads_as_items(session, chats, run):
    chats.create_session(key="s")
    chats.append("s", *openai_responses.decode({"instructions": "Be brief.", "input": "Hi"}))
    chats.append("s", ChatMessage(role="assistant"))
    assert run(session.pop_item()) == {"role": "user", "content": "Hi"}
    assert run(session.get_items()) == [{"role": "system", "content": "Be brief."}]


def test_a_streamed_run_bills_each_reply_and_stores_the_same_items(session, chats, run):
    async def stream(session, **options):
        steps = [
            ModelStep([function_call("weather", {"city": "Oslo"}, call_id="c")], Usage(1, 10)),
            ModelStep([assistant_message("Wet.")], Usage(1, 20)),
        ]
        agent = Agent("bot", model="gpt-x", tools=[function_tool(weather)])
        config = RunConfig(model=ScriptedModel(steps))
        streamed = Runner.run_streamed(agent, "Hi", session=session, run_config=config, **options)
        async for _ in streamed.stream_events():
            pass
        return await session.get_items()

    theirs = SQLiteSession("s")
    assert run(stream(session, hooks=session.usage_hooks())) == run(stream(theirs))
    theirs.close()
    billed = [(m.name, m.model, m.prompt_tokens) for m in chats.list_messages("s")[1::2]]
    assert billed == [("bot", "gpt-x", 10), ("bot", "gpt-x", 20)]


def test_a_run_resumes_after_an_approval(session, chats, run):
    steps = [
        ModelStep([function_call("weather", {"city": "Oslo"}, call_id="c")], Usage(1, 10)),
        ModelStep([assistant_message("Wet.")], Usage(1, 20)),
    ]
    tool = function_tool(weather, needs_approval=True)
    agent = Agent("bot", model=ScriptedModel(steps), tools=[tool])
    paused = run(Runner.run(agent, "Hi", session=session, hooks=session.usage_hooks()))
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    done = run(Runner.run(agent, state, session=session, hooks=session.usage_hooks()))
    assert run(session.get_items()) == done.to_input_list()
    assert chats.usage()[0].prompt_tokens == 30


def test_bad_input_is_refused_and_stores_nothing(session, chats, run):
    with pytest.raises(FormatError):
        run(session.add_items([ITEMS[0], {"role": "user", "content": object()}]))
    assert run(session.get_items()) == []
    with pytest.raises(InvalidInputError, match="AsyncRepository"):
        ChatLedgerSession("s", chats)
