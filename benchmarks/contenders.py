"""chatledger and its peers behind one interface, each used as its documentation shows.

Peers are imported on use, so that any of them can be left uninstalled. Private attributes serve
only to read durability settings.
"""

import asyncio
import json
import os
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL, Engine, create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from benchmarks.databases import POSTGRES, SQLITE, with_driver
from benchmarks.timing import settled
from chatledger import AsyncRepository, ChatMessage, Repository

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
)

_DURABILITY = {
    SQLITE: ("PRAGMA journal_mode", "PRAGMA synchronous"),
    POSTGRES: ("SHOW fsync", "SHOW synchronous_commit"),
}


@dataclass
class Chat:
    """One session. `append` takes a list of what `build` makes; `read`, a count or None for all."""

    build: Callable[[list[ChatMessage]], Any]
    append: Callable[[Any], Any]
    read: Callable[[int | None], Any]
    fill: Callable[[Any], Any] | None = None  # An untimed short cut, where `append` is too slow.


class Contender:
    name: str
    backends = (SQLITE, POSTGRES)
    modes = ("sync", "async")
    note = ""
    engine: Engine

    def __init__(self, backend: str, url: URL, is_async: bool, cleanup: AsyncExitStack) -> None:
        self.backend, self.url, self.is_async, self.cleanup = backend, url, is_async, cleanup

    async def open(self) -> None:
        raise NotImplementedError

    async def chat(self) -> Chat:
        """A new session."""
        raise NotImplementedError

    @property
    def driver(self) -> str:
        return self.engine.driver.replace("pysqlite", "sqlite3")

    async def durability(self) -> str:
        """The settings of a connection that this contender writes through."""
        found = {sql.split()[1]: await self._scalar(sql) for sql in _DURABILITY[self.backend]}
        if "synchronous" in found:
            found["synchronous"] = ("off", "normal", "full", "extra")[found["synchronous"]]
        return ", ".join(f"{name}={value}" for name, value in found.items())

    async def _scalar(self, sql: str) -> Any:
        def ask() -> Any:
            with self.engine.connect() as connection:
                return connection.exec_driver_sql(sql).scalar()

        return await greenlet_spawn(ask)

    def _closing(self, close: Callable[[], Any]) -> None:
        self.cleanup.push_async_callback(lambda: settled(close()))

    def _new_engine(self) -> Any:
        create = create_async_engine if self.is_async else create_engine
        engine = create(with_driver(self.url, self.is_async))
        self._closing(engine.dispose)
        self.engine = engine.sync_engine if self.is_async else engine
        return engine

    def _plain_url(self) -> str:
        return self.url.render_as_string(hide_password=False)


class ChatLedger(Contender):
    name = "chatledger"

    async def open(self) -> None:
        self.repo = (AsyncRepository if self.is_async else Repository)(self.url)
        self._closing(self.repo.close)
        await settled(self.repo.upgrade())
        self.engine = self.repo._store.database.writer

    async def chat(self) -> Chat:
        repo, key = self.repo, str(uuid.uuid4())
        await settled(repo.create_session(key=key))
        return Chat(
            list,
            lambda messages: repo.append(key, *messages),
            lambda last: repo.list_messages(key, last=last),
        )


class ChatLedgerOnPsycopg(ChatLedger):
    name = "chatledger on psycopg"
    backends, modes = (POSTGRES,), ("async",)

    async def open(self) -> None:
        self.url = self.url.set(drivername="postgresql+psycopg")
        await super().open()


class ChatLedgerForAgents(ChatLedger):
    name = "ChatLedgerSession"
    modes = ("async",)
    note = "`ChatLedgerSession` loads a session that it has cached; `adapters` has the cold case."

    async def chat(self) -> Chat:
        from chatledger.integrations.openai_agents import ChatLedgerSession

        return _agents_chat(ChatLedgerSession(str(uuid.uuid4()), self.repo))


class AgentsSQLAlchemy(Contender):
    name = "Agents SQLAlchemySession"
    modes = ("async",)
    note = "The Agents SDK's sessions take and return plain dicts, unvalidated."

    async def open(self) -> None:
        self.async_engine = self._new_engine()

    async def chat(self) -> Chat:
        from agents.extensions.memory import SQLAlchemySession

        key = str(uuid.uuid4())
        return _agents_chat(SQLAlchemySession(key, engine=self.async_engine, create_tables=True))


class AgentsSQLite(Contender):
    name = "Agents SQLiteSession"
    backends, modes = (SQLITE,), ("async",)
    note = AgentsSQLAlchemy.note
    driver = "sqlite3 in threads"

    async def open(self) -> None:
        """Each session opens the file by itself."""

    async def chat(self) -> Chat:
        from agents import SQLiteSession

        self.session = SQLiteSession(str(uuid.uuid4()), self.url.database)
        self._closing(self.session.close)
        return _agents_chat(self.session)

    async def _scalar(self, sql: str) -> Any:
        connection = self.session._get_connection
        return await asyncio.to_thread(lambda: connection().execute(sql).fetchone()[0])


def agents_item(message: ChatMessage) -> dict[str, Any]:
    text = message.content
    if message.role == "user":
        return {"role": "user", "content": text}
    if message.role == "tool":
        return {"type": "function_call_output", "call_id": message.tool_call_id, "output": text}
    output = {"id": uuid.uuid4().hex, "status": "completed"}
    if message.tool_calls:
        [call] = message.tool_calls
        called = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        return {**output, "type": "function_call", **called}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**output, "type": "message", "role": "assistant", "content": content}


def _agents_chat(session: Any) -> Chat:
    return Chat(
        lambda messages: list(map(agents_item, messages)), session.add_items, session.get_items
    )


class LangChainSQL(Contender):
    name = "LangChain SQL"
    note = 'LangChain\'s histories have no "last N": they load the session, which is then sliced.'

    async def open(self) -> None:
        self.connection = self._new_engine()

    async def chat(self) -> Chat:
        from langchain_community.chat_message_histories import SQLChatMessageHistory

        history = SQLChatMessageHistory(str(uuid.uuid4()), connection=self.connection)
        return _langchain_chat(history, self.is_async)


class LangChainPostgres(Contender):
    name = "langchain-postgres"
    backends = (POSTGRES,)
    note = LangChainSQL.note
    driver = "psycopg"

    async def open(self) -> None:
        import psycopg
        from langchain_postgres import PostgresChatMessageHistory as History

        kind = psycopg.AsyncConnection if self.is_async else psycopg.Connection
        self.connection = await settled(kind.connect(self._plain_url()))
        self._closing(self.connection.close)
        create_tables = History.acreate_tables if self.is_async else History.create_tables
        await settled(create_tables(self.connection, "chat_history"))

    async def chat(self) -> Chat:
        from langchain_postgres import PostgresChatMessageHistory as History

        given = {"async_connection" if self.is_async else "sync_connection": self.connection}
        return _langchain_chat(History("chat_history", str(uuid.uuid4()), **given), self.is_async)

    async def _scalar(self, sql: str) -> Any:
        cursor = await settled(self.connection.execute(sql))
        return (await settled(cursor.fetchone()))[0]


def _langchain_chat(history: Any, is_async: bool) -> Chat:
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    def convert(message: ChatMessage) -> Any:
        if message.role == "user":
            return HumanMessage(message.content)
        if message.role == "tool":
            return ToolMessage(message.content, tool_call_id=message.tool_call_id)
        calls = [
            {"id": call.id, "name": call.name, "args": json.loads(call.arguments)}
            for call in message.tool_calls
        ]
        return AIMessage(message.content, tool_calls=calls)

    async def read(last: int | None) -> Any:
        messages = await history.aget_messages() if is_async else history.messages
        return messages[-last:] if last else messages

    append = history.aadd_messages if is_async else history.add_messages
    return Chat(lambda messages: list(map(convert, messages)), append, read)


class ADK(Contender):
    name = "Google ADK"
    modes = ("async",)
    note = "ADK has no batch write: its `append_events` commits each event by itself."

    async def open(self) -> None:
        from google.adk.sessions import DatabaseSessionService

        url = with_driver(self.url, is_async=True).render_as_string(hide_password=False)
        self.service = DatabaseSessionService(url)
        self._closing(self.service.close)
        self.engine = self.service.db_engine.sync_engine

    async def chat(self) -> Chat:
        from google.adk.events import Event
        from google.adk.sessions.base_session_service import GetSessionConfig
        from google.adk.sessions.schemas.v1 import StorageEvent

        service, user = self.service, {"app_name": "support", "user_id": "user"}
        session = await service.create_session(**user)

        def event(message: ChatMessage) -> Event:
            part: dict[str, Any] = {"text": message.content}
            if message.role == "tool":
                answer = {"name": "search_orders", "response": {"result": message.content}}
                part = {"function_response": {"id": message.tool_call_id, **answer}}
            elif message.tool_calls:
                [call] = message.tool_calls
                arguments = json.loads(call.arguments)
                part = {"function_call": {"id": call.id, "name": call.name, "args": arguments}}
            content = {"role": "model" if message.role == "assistant" else "user", "parts": [part]}
            author = "user" if message.role == "user" else "agent"
            return Event(invocation_id="turn", author=author, content=content)

        async def read(last: int | None) -> Any:
            config = GetSessionConfig(num_recent_events=last)
            return (await service.get_session(**user, session_id=session.id, config=config)).events

        async def fill(events: list[Event]) -> None:
            async with service.database_session_factory.begin() as orm:
                orm.add_all(StorageEvent.from_event(session, each) for each in events)

        return Chat(
            lambda messages: list(map(event, messages)),
            lambda events: service.append_events(session, events),
            read,
            fill,
        )
