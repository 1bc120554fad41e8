"""After `redact_message` a framework goes on, and the words are in none of its copies."""

from pathlib import Path

import pytest
from google.adk.events import Event
from pydantic import TypeAdapter
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation

from chatledger.integrations.adk import ChatLedgerSessionService
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerStore, load_sync, save_sync
from tests.integrations import scripts
from tests.integrations.adk_scripts import adk_runner, adk_turn, says
from tests.integrations.scripts import function_model, weather
from tests.integrations.test_adk import ANN, EVENTS, get
from tests.integrations.test_openai_agents import ITEMS, call
from tests.integrations.test_openai_agents_wrappers import compacting
from tests.integrations.test_pydantic_ai import MESSAGES


@pytest.fixture
def everything(chats, tmp_path):
    """Gives all that the owner has stored, as text."""

    def everything():
        chats.export_file(path := tmp_path / "backup.jsonl", format="chatledger")
        sessions = [None, *(session.session_id for session in chats.list_sessions().items)]
        return Path(path).read_text() + str([chats.get_state(session) for session in sessions])

    return everything


def redact(chats, *places):
    rows = chats.list_messages("s", include_compacted=True)
    for row in [rows[place] for place in places] or rows:
        chats.redact_message("s", row.message_id)


@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
@pytest.mark.parametrize(
    "turn",
    [scripts.agents_turn, scripts.pydantic_ai_turn, scripts.conversation_store_turn, adk_turn],
)
def test_a_redacted_conversation_goes_on(chats, async_chats, run, everything, turn):
    run(turn(async_chats, "Oslo"))
    assert "is Oslo" in everything()
    redact(chats)
    sent = str(run(turn(async_chats, "Rome")))
    assert ("[removed]" in sent, "call_Oslo" in sent) == (True, True)
    assert "Oslo" not in (sent + everything()).replace("call_Oslo", "")


@pytest.mark.filterwarnings("ignore::chatledger.ChatLedgerWarning")
def test_every_kind_of_message_loads_after_a_redaction(chats, async_chats, run, everything):
    save_sync(chats, "s", MESSAGES)
    redact(chats)
    assert len(run(ChatLedgerStore(chats).load("s")).messages) == len(MESSAGES)
    assert load_sync(chats, "s")
    assert "SAID" not in everything()
    chats.erase_owner()

    service = ChatLedgerSessionService(chats)
    session = run(service.create_session(**ANN, session_id="s"))
    run(service.append_events(session, [Event(**fields) for fields in EVENTS]))
    redact(chats)
    assert [e.id for e in run(get(service)).events] == [e.id for e in session.events]
    chats.erase_owner()

    session = ChatLedgerSession("s", async_chats)
    run(session.add_items(ITEMS))
    redact(chats)
    assert run(session.get_items())[-1] == {"role": "user", "content": "[removed]"}


@pytest.mark.parametrize("key", ["last", "user:last"])
def test_adks_state_rewinds_and_summaries_keep_no_copy(chats, run, everything, key):
    service = ChatLedgerSessionService(chats)
    runner, _ = adk_runner(service, "Oslo", "Rome", output_key=key)
    run(says(runner, "How is it?"))
    [rome, *_] = run(says(runner, "And there?"))
    where = {"user_id": "ann", "session_id": "s"}
    run(runner.rewind_async(**where, rewind_before_invocation_id=rome.invocation_id))
    summary = {"role": "model", "parts": [{"text": "It was Wet in Oslo."}]}
    compaction = {"start_timestamp": 0, "end_timestamp": 2e9, "compacted_content": summary}
    delta = {key: "Wet in Oslo", "topic": "Wet"}
    actions = {"compaction": compaction, "state_delta": delta}
    run(service.append_event(run(get(service)), Event(author="user", actions=actions)))
    redact(chats, 3)
    assert "Wet in Oslo" not in everything()
    assert run(get(service)).state == {key: "[removed]", "topic": "Wet"}


def test_a_call_that_awaits_approval_keeps_no_arguments(chats, run, everything):
    model, _ = function_model([ai.ToolCallPart("weather", {"city": "Oslo"}, "c")])
    tools, store = [Tool(weather, requires_approval=True)], ChatLedgerStore(chats)
    agent = Agent(model, tools=tools, output_type=[str, DeferredToolRequests])
    run(store.save(run(agent.run("Hi", conversation=Conversation(conversation_id="s")))))
    redact(chats, 1)
    assert "Oslo" not in everything()
    [waiting] = run(store.load("s")).deferred_tool_requests.approvals
    assert (waiting.tool_call_id, waiting.args_as_dict()) == ("c", {})


@pytest.mark.parametrize("kept", [0, 1])
def test_a_rewritten_history_and_a_fork_of_a_branch_keep_no_copy(
    chats, async_chats, run, everything, kept
):
    run(scripts.conversation_store_turn(async_chats, "Oslo"))
    store = ChatLedgerStore(chats)
    old, tip = run(store.load("s")), run(store.read_record("s")).head_id
    messages = [*old.messages[:kept], ai.ModelRequest.user_text_prompt("So far."), old.messages[-1]]
    run(store.save(Conversation(conversation_id="s", messages=messages, revision=old.revision)))
    fork = run(store.fork("s", from_entry=tip, new_conversation_id="f"))
    assert run(store.load("f")).messages == fork.messages == old.messages
    redact(chats, -1)
    assert ("Wet in Oslo" in everything(), "Rain in Oslo" in everything()) == (False, True)


def test_a_copy_from_before_a_redaction_does_not_undo_it(chats, async_chats, run, everything):
    run(scripts.conversation_store_turn(async_chats, "Oslo"))
    store, adapter = ChatLedgerStore(chats), TypeAdapter(Conversation)
    older = adapter.validate_json(adapter.dump_json(run(store.load("s"))))
    redact(chats, 0)
    older.messages.append(ai.ModelRequest.user_text_prompt("More"))
    run(store.save(older))
    assert "How is Oslo?" not in everything()
    said = [message.text for message in chats.list_messages("s")]
    assert said == ["[removed]", "", "Rain in Oslo", "Wet in Oslo", "More"]


@pytest.mark.parametrize("place", [0, -2])
def test_openais_compaction_keeps_no_copy(chats, async_chats, run, everything, place):
    session = ChatLedgerSession("s", async_chats)
    run(session.add_items([{"role": "user", "content": words} for words in ("Kept.", "Other.")]))
    run(compacting(session).run_compaction({"force": True}))
    redact(chats, place)
    assert [word in everything() for word in ("Kept.", "sealed", "Other.")] == [False, False, True]
    assert run(session.get_items())


def test_a_popped_reply_keeps_no_copy(chats, async_chats, run, everything):
    session = ChatLedgerSession("s", async_chats)
    run(session.add_items([call(1) | {"arguments": '"Oslo"'}, call(2)]))
    run(session.pop_item())
    redact(chats)
    assert "Oslo" not in everything()
