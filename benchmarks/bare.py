"""The floor: the driver alone on chatledger's tables, doing the same durable work."""

import sqlite3
import time
from itertools import count
from typing import Any

import aiosqlite
from sqlalchemy import Dialect
from sqlalchemy.dialects import postgresql, sqlite

from benchmarks.contenders import Chat, Contender
from benchmarks.conversation import conversation
from benchmarks.databases import POSTGRES, SQLITE
from benchmarks.timing import settled
from chatledger import ChatMessage, Message, Repository
from chatledger.db.keys import Sealer
from chatledger.store.rows import SELECT_MESSAGES, to_columns

_PLAIN = Sealer(None, "")
_TABLE = "chatledger_messages"
# A driver's time goes by the column, so a floor must not carry more of them than chatledger does.
_COLUMNS = list(to_columns(_PLAIN, [Message.from_model(message) for message in conversation(10)]))
_INSERT = f"INSERT INTO {_TABLE} ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_COPY = f"COPY {_TABLE} ({', '.join(_COLUMNS)}) FROM STDIN"
_TOUCH = """UPDATE chatledger_sessions SET version = version + 1, updated_at = ?, activity = ?,
    last_position = last_position + ?, last_message_id = last_message_id + ?
    WHERE owner = '' AND session_id = ?"""
_TOUCH_AND_INSERT = f"WITH touched AS ({_TOUCH}) {_INSERT}"
_PRAGMAS = "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA journal_mode = WAL"

Row = tuple[Any, ...]
Batch = tuple[Row, list[Row]]  # The parameters of `_TOUCH`, and the rows to insert.


def _reads(dialect: Dialect) -> tuple[str, str]:
    """The queries for a whole session, and for its last so many messages."""
    active = f"""{SELECT_MESSAGES.compile(dialect=dialect)}
        WHERE owner = '' AND session_id = ? AND deleted_at = 0 AND compacted_at = 0 ORDER BY"""
    return f"{active} position, tiebreak", f"{active} position DESC, tiebreak DESC LIMIT ?"


_ALL, _LAST = _reads(sqlite.dialect())


class _Bare(Contender):
    name = "bare driver"
    note = (
        "The bare driver keeps one connection, takes finished rows and returns tuples. It updates"
        " the session and inserts in one commit: on PostgreSQL, one statement for one message and"
        " COPY for many."
    )
    connection: Any

    async def open(self) -> None:
        with Repository(self.url) as repo:
            repo.upgrade()
        await self._connect()
        self._closing(self.connection.close)

    async def chat(self) -> Chat:
        with Repository(self.url) as repo:
            session_id = repo.create_session().session_id
        positions = count(1)

        def build(messages: list[ChatMessage]) -> Batch:
            now = time.time_ns() // 1000
            rows = [_row(message, session_id, next(positions), now // 1000) for message in messages]
            return (now // 1000, now, len(rows), len(rows), session_id), rows

        return Chat(build, self._append, lambda last: self._read(session_id, last))

    async def _scalar(self, sql: str) -> Any:
        cursor = await settled(self.connection.execute(sql))
        return (await settled(cursor.fetchall()))[0][0]


def _row(message: ChatMessage, session_id: int, position: int, now: int) -> Row:
    place = {"session_id": session_id, "position": position, "message_id": position}
    stored = Message.from_model(message, **place, created_at=now, updated_at=now)
    columns = to_columns(_PLAIN, [stored])
    empty = {"tool_calls": [None], "tool_call_id": [""], "content": [""]}
    return tuple((empty | columns)[name][0] for name in _COLUMNS)


class Sqlite3(_Bare):
    backends, modes, driver = (SQLITE,), ("sync",), "sqlite3"

    async def _connect(self) -> None:
        self.connection = sqlite3.connect(self.url.database, isolation_level="IMMEDIATE")
        self.connection.executescript(_PRAGMAS)

    def _append(self, batch: Batch) -> None:
        self.connection.execute(_TOUCH, batch[0])
        self.connection.executemany(_INSERT, batch[1])
        self.connection.commit()

    def _read(self, session_id: int, last: int | None) -> list[Row]:
        if last:
            return self.connection.execute(_LAST, (session_id, last)).fetchall()[::-1]
        return self.connection.execute(_ALL, (session_id,)).fetchall()


class Aiosqlite(_Bare):
    backends, modes, driver = (SQLITE,), ("async",), "aiosqlite"

    async def _connect(self) -> None:
        self.connection = await aiosqlite.connect(self.url.database, isolation_level="IMMEDIATE")
        await self.connection.executescript(_PRAGMAS)

    async def _append(self, batch: Batch) -> None:
        await self.connection.execute(_TOUCH, batch[0])
        await self.connection.executemany(_INSERT, batch[1])
        await self.connection.commit()

    async def _read(self, session_id: int, last: int | None) -> list[Row]:
        if last:
            return (await self.connection.execute_fetchall(_LAST, (session_id, last)))[::-1]
        return await self.connection.execute_fetchall(_ALL, (session_id,))


def _numbered(sql: str) -> str:
    first, *rest = sql.split("?")
    return first + "".join(f"${number}{text}" for number, text in enumerate(rest, 1))


_PG_TOUCH, _PG_APPEND = map(_numbered, (_TOUCH, _TOUCH_AND_INSERT))
_PG_ALL, _PG_LAST = map(_numbered, _reads(postgresql.dialect()))


class Psycopg(_Bare):
    backends, modes, driver = (POSTGRES,), ("sync",), "psycopg"

    async def _connect(self) -> None:
        import psycopg

        self.connection = psycopg.connect(self._plain_url(), autocommit=True, prepare_threshold=0)
        self.cursor = psycopg.RawCursor(self.connection)

    def _append(self, batch: Batch) -> None:
        touch, rows = batch
        if len(rows) == 1:
            self.cursor.execute(_PG_APPEND, touch + rows[0])
            return
        with self.connection.transaction():
            self.cursor.execute(_PG_TOUCH, touch)
            with self.cursor.copy(_COPY) as copy:
                for row in rows:
                    copy.write_row(row)

    def _read(self, session_id: int, last: int | None) -> list[Row]:
        if last:
            return self.cursor.execute(_PG_LAST, (session_id, last)).fetchall()[::-1]
        return self.cursor.execute(_PG_ALL, (session_id,)).fetchall()


class Asyncpg(_Bare):
    backends, modes, driver = (POSTGRES,), ("async",), "asyncpg"

    async def _connect(self) -> None:
        import asyncpg

        self.connection = await asyncpg.connect(self._plain_url())

    async def _append(self, batch: Batch) -> None:
        touch, rows = batch
        if len(rows) == 1:
            await self.connection.execute(_PG_APPEND, *touch, *rows[0])
            return
        async with self.connection.transaction():
            await self.connection.execute(_PG_TOUCH, *touch)
            await self.connection.copy_records_to_table(_TABLE, records=rows, columns=_COLUMNS)

    async def _read(self, session_id: int, last: int | None) -> list[Row]:
        if last:
            return (await self.connection.fetch(_PG_LAST, session_id, last))[::-1]
        return await self.connection.fetch(_PG_ALL, session_id)

    async def _scalar(self, sql: str) -> Any:
        return await self.connection.fetchval(sql)
