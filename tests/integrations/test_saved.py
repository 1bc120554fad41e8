"""What an adapter of any release stored must go on working in its framework."""

import shutil

import pytest

from chatledger import AsyncRepository
from chatledger.integrations import pydantic_ai
from chatledger.integrations.adk import ChatLedgerSessionService
from chatledger.integrations.langgraph import ChatLedgerSaver
from tests.integrations.test_across_frameworks import TURNS
from tests.integrations.test_adk import ANN
from tests.release.save_fixtures import FIXTURES


@pytest.fixture(params=sorted(FIXTURES.glob("*/frameworks.sqlite")), ids=lambda p: p.parent.name)
def saved(request, tmp_path, run):
    root = AsyncRepository(f"sqlite:///{shutil.copy(request.param, tmp_path)}")
    run(root.upgrade())
    yield root
    run(root.close())


@pytest.mark.parametrize("turn", TURNS)
def test_a_saved_conversation_continues(saved, run, turn):
    sent = run(turn(saved.for_owner(turn.__name__), "Rome"))
    expected = ["How is Oslo?", "call_Oslo", "Rain in Oslo", "Wet in Oslo", "How is Rome?"]
    assert all(text in item for text, item in zip(expected, sent[:-2], strict=True))


def test_a_saved_checkpoint_has_its_messages(saved, run):
    saver = ChatLedgerSaver(saved.for_owner("langgraph_turn"))
    latest = run(saver.aget_tuple({"configurable": {"thread_id": "s"}}))
    texts = [message.text for message in latest.checkpoint["channel_values"]["messages"]]
    assert texts == ["How is Oslo?", "", "Rain in Oslo", "Wet in Oslo"]


def test_saved_messages_are_recognised_after_a_redaction(saved, run):
    chats = saved.for_owner("pydantic_ai_turn")
    rows = run(chats.list_messages("s"))
    run(chats.redact_message("s", rows[0].message_id))
    run(pydantic_ai.save(chats, "s", pydantic_ai.encode(rows)))
    assert len(run(chats.list_messages("s"))) == len(rows) == 4


def test_saved_events_are_recognised_after_a_redaction(saved, run):
    chats = saved.for_owner("adk_turn")
    service, where = ChatLedgerSessionService(chats), {**ANN, "session_id": "s"}
    events = run(service.get_session(**where)).events
    run(chats.redact_message("s", run(chats.list_messages("s"))[0].message_id))
    run(service.append_events(run(service.get_session(**where)), events))
    assert len(run(chats.list_messages("s"))) == len(events) == 4
