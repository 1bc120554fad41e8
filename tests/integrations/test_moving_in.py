"""The recipes in docs/moving-in.md, run on tables that the frameworks wrote."""

import re
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from agents import SQLiteSession
from agents.extensions.memory import SQLAlchemySession
from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService
from langchain_community.chat_message_histories import SQLChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic_ai.conversation_store import InMemoryConversationStore
from sqlalchemy import make_url

from chatledger import ConflictError
from chatledger.integrations.adk import ChatLedgerSessionService
from chatledger.integrations.langchain import encode
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerStore
from tests.databases import plain_engine
from tests.integrations.adk_scripts import adk_runner, says
from tests.integrations.scripts import asks_weather
from tests.integrations.test_openai_agents import ITEMS
from tests.integrations.test_pydantic_ai_store import say

MESSAGES = [
    HumanMessage("Tromsø?"),
    asks_weather("Oslo", usage_metadata={"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}),
    ToolMessage("Rain", tool_call_id="call_Oslo", artifact={"mm": 4}),
    AIMessage("Wet."),
]


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).parents[2] / "docs" / "moving-in.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"(?<!-->\n)```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("kind", [SQLiteSession, SQLAlchemySession])
def test_the_sdks_sessions_are_copied_once(
    recipes, kind, backend, empty_url, chats, async_chats, run
):
    old = make_url(empty_url)
    if kind is SQLiteSession and backend == "sqlite":
        sessions = [SQLiteSession(key, old.database) for key in "ab"]
    elif kind is SQLAlchemySession and backend != "mysql":
        driver = "sqlite+aiosqlite" if backend == "sqlite" else "postgresql+asyncpg"
        old = old.set(drivername=driver).render_as_string(hide_password=False)
        sessions = [SQLAlchemySession.from_url(key, url=old, create_tables=True) for key in "ab"]
    else:
        pytest.skip("the SDK has no such session on this database")
    run(sessions[0].add_items(ITEMS[:11]))
    run(sessions[1].add_items(ITEMS[-1:]))
    recipes.copy_agents_sessions(plain_engine(empty_url), chats)
    run(sessions[0].add_items(ITEMS[11:]))
    for _ in range(2):
        recipes.copy_agents_sessions(plain_engine(empty_url), chats)
    for session in sessions:
        session.close() if kind is SQLiteSession else run(session.engine.dispose())
    assert run(ChatLedgerSession("a", async_chats).get_items()) == ITEMS
    [copied] = chats.list_messages("b")
    assert copied.content == "Thanks"
    assert copied.created_at == pytest.approx(time.time() * 1000, abs=86_400_000)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_session_that_was_rewritten_is_copied_again_after_a_purge(recipes, empty_url, chats, run):
    old, engine = SQLiteSession("a", make_url(empty_url).database), plain_engine(empty_url)
    run(old.add_items(ITEMS[:6]))
    recipes.copy_agents_sessions(engine, chats)
    run(old.pop_item())
    old.close()
    with pytest.raises(ConflictError) as caught:
        recipes.copy_agents_sessions(engine, chats)
    assert caught.value.__notes__ == ["while copying the session 'a'"]
    chats.purge_session("a")
    recipes.copy_agents_sessions(engine, chats)
    assert len(chats.list_messages("a")[-1].tool_calls) == 1


def check_copy(recipes, history, engine, chats):
    history.add_messages(MESSAGES[:2])
    recipes.copy_langchain_sessions(engine, chats)
    history.add_messages(MESSAGES[2:])
    for _ in range(2):
        recipes.copy_langchain_sessions(engine, chats)
    [session] = chats.list_sessions().items
    assert encode(chats.list_messages(session.key)) == MESSAGES
    assert (chats.list_messages(session.key)[1].total_tokens, chats.usage()) == (4, [])
    return session.key


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sql_chat_message_history_is_copied_once(recipes, empty_url, chats):
    engine = plain_engine(empty_url)
    assert check_copy(recipes, SQLChatMessageHistory("a", connection=engine), engine, chats) == "a"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_langchain_postgres_is_copied_once(recipes, backend, empty_url, chats):
    if backend != "postgres":
        pytest.skip("it runs on PostgreSQL only")
    kind = pytest.importorskip("langchain_postgres").PostgresChatMessageHistory
    engine, key = plain_engine(empty_url), str(uuid.uuid4())
    with engine.connect() as connection:
        driver = connection.connection.driver_connection
        kind.create_tables(driver, "message_store")
        history = kind("message_store", key, sync_connection=driver)
        assert check_copy(recipes, history, engine, chats) == key


def test_an_adk_database_is_copied_once(recipes, chats, run, tmp_path):
    old = DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/old.db")
    runner, _ = adk_runner(old, "Oslo", "Rome", output_key="user:last")
    user = {"app_name": "bot", "user_id": "ann"}
    other = run(old.create_session(**user, session_id="t", state={"a": 1, "app:b": 2}))
    run(old.append_event(other, Event(author="bot", state={"user:last": "outdated"})))
    run(says(runner, "How is Oslo?"))
    run(old.append_event(other, Event(author="bot")))
    run(recipes.copy_adk_sessions(old, chats, "bot"))
    new = ChatLedgerSessionService(chats)
    assert run(new.get_user_state(**user)) == {"last": "Wet in Oslo"}
    run(says(runner, "How is Rome?"))
    for _ in range(2):
        run(recipes.copy_adk_sessions(old, chats, "bot"))
    for key in "st":
        copy, source = (run(each.get_session(**user, session_id=key)) for each in (new, old))
        assert (copy.events, copy.state) == (source.events, source.state)
    assert (len(chats.list_sessions().items), chats.usage()) == (2, [])
    run(old.close())


def test_a_conversation_store_is_copied_once(recipes, chats, run):
    old, new = InMemoryConversationStore(), ChatLedgerStore(chats)
    run(say(old, "s", "q", "old"))
    run(old.fork("s", new_conversation_id="f"))
    run(recipes.copy_conversations(old, chats))
    run(old.branch("s", at=1, expected_revision=run(old.load("s")).revision))
    run(say(old, "s", "new"))
    run(old.update("s", title="Trip"))
    for _ in range(2):
        run(recipes.copy_conversations(old, chats))
    assert run(new.list_conversations()) == run(old.list_conversations())
    for key in "sf":
        assert run(new.load_entries(key)) == run(old.load_entries(key))
    assert chats.usage() == []
