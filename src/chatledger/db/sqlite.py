"""SQLite. The driver opens a transaction at the first write, so writers lock before they read."""

import os
import re
import sqlite3
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    QueuePool,
    event,
    literal_column,
    text,
)
from sqlalchemy.util import asbool

from chatledger.db.schema import search_terms
from chatledger.db.scope import OWNER, Dialect, Fault, Scope
from chatledger.errors import InvalidInputError, SchemaError, StorageError

BUSY_SECONDS = 30
LOWEST_VERSION = 3, 36  # It brought databases in memory that several connections can share.
LOWEST_AIOSQLITE = 0, 22, 1  # Before it, a cancelled call keeps the database locked.
_DRIVER_OPTIONS = {
    *("timeout", "isolation_level", "detect_types", "check_same_thread", "cached_statements")
}

_FAULTS: dict[str, Fault] = {
    "SQLITE_CONSTRAINT_UNIQUE": "duplicate",
    "SQLITE_CONSTRAINT_PRIMARYKEY": "duplicate",
    "SQLITE_CONSTRAINT_FOREIGNKEY": "referenced",
    "SQLITE_CONSTRAINT_TRIGGER": "other",  # The host has worded it, and may have quoted a row.
    "SQLITE_TOOBIG": "too large",
}
_FTS = "chatledger_search_fts"
# Closing a file drops all of the process's locks on it, so none may be taken while it is created.
_creating = threading.Lock()


def _numbers_of(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", import_module(package).__version__)))


def _file(url: URL) -> Path | None:
    """None for a database that is in memory or temporary."""
    name = url.database or ""
    if name.startswith("file:"):
        from urllib.request import url2pathname  # Slow to import.

        name = url2pathname(urlsplit(name).path)
    in_memory = url.query.get("vfs") == "memdb" or url.query.get("mode") == "memory"
    return None if in_memory or name in ("", ":memory:") else Path(name)


class _ClosesCursors(sqlite3.Connection):
    """A closed connection keeps its locks while a cursor, perhaps in a traceback, is still open."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        self._cursors.add(cursor := super().cursor(*arguments, **options))
        return cursor

    def close(self) -> None:
        for cursor in list(self._cursors):
            cursor.close()
        self._cursors.clear()
        super().close()


class SQLite(Dialect):
    sync_driver = "pysqlite"
    async_driver = "aiosqlite"
    single_writer = True
    placeholder = "?"

    def engine_options(self, url: URL, pgbouncer: bool) -> tuple[URL, dict[str, Any]]:
        if url.database in (None, "", ":memory:"):
            # Unlike ":memory:", this kind of database is shared by all connections that name it.
            name = f"file:/chatledger-{uuid.uuid4().hex}"
            url = url.set(database=name).update_query_dict({"vfs": "memdb", "uri": "true"})
        elif not asbool(url.query.get("uri")):  # The process may change its folder.
            url = url.set(database=str(Path(url.database or "").absolute()))
        if "uri" not in url.query and (ignored := sorted(url.query.keys() - _DRIVER_OPTIONS)):
            raise InvalidInputError(
                f"the URL's {', '.join(ignored)} would be ignored; SQLite's own options need"
                " the form sqlite:///file:chat.db?mode=ro&uri=true"
            )
        arguments: dict[str, Any] = {
            "isolation_level": "IMMEDIATE",
            "check_same_thread": False,
            "factory": _ClosesCursors,
        }
        if "timeout" not in url.query:
            arguments["timeout"] = BUSY_SECONDS
        return url, {"connect_args": arguments, "poolclass": QueuePool}

    def check_library(self, engine: Engine) -> None:
        found = engine.dialect.loaded_dbapi.sqlite_version_info
        if found < LOWEST_VERSION:
            lowest, here = (".".join(map(str, parts)) for parts in (LOWEST_VERSION, found))
            raise StorageError(f"chatledger needs SQLite {lowest} or later; this Python has {here}")
        if engine.driver == "aiosqlite" and _numbers_of("aiosqlite") < LOWEST_AIOSQLITE:
            raise StorageError(
                "this engine needs aiosqlite 0.22.1 or later; upgrade that, or give a URL instead"
            )

    def configure(self, engine: Engine) -> None:
        in_memory = engine.url.query.get("vfs") == "memdb"
        # A database in memory lasts while any connection to it does; the listener holds this one.
        keeper = in_memory and sqlite3.connect(
            f"{engine.url.database}?vfs=memdb", uri=True, check_same_thread=False
        )

        @event.listens_for(engine, "do_connect")
        def refuse_to_create(*_: object) -> None:
            with _creating:
                if (file := _file(engine.url)) and not os.path.exists(file):  # noqa: PTH110
                    raise SchemaError(
                        f"the database {file} does not exist, so it has no chatledger schema;"
                        " mend its name, or create it with `chatledger upgrade` or `repo.upgrade()`"
                    )

        @event.listens_for(engine.pool, "connect")
        def set_up(connection: Any, _record: object) -> None:
            cursor = connection.cursor()
            cursor.execute("PRAGMA foreign_keys = ON")
            cursor.execute("PRAGMA synchronous = FULL")
            cursor.execute("PRAGMA secure_delete = ON")  # Or deleted text stays in free pages.
            if not keeper and engine.url.query.get("mode") != "ro":
                try:
                    cursor.execute("PRAGMA journal_mode = WAL")
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorname != "SQLITE_READONLY":  # Such a file can be read.
                        raise
            cursor.close()

    def create_database(self, engine: Engine) -> None:
        # SQLite would let everyone read it. It gives its -wal and -shm files this one's mode.
        if file := _file(engine.url):
            try:
                with _creating, suppress(FileExistsError):
                    file.resolve().touch(0o600, exist_ok=False)
            except OSError as error:
                raise StorageError(f"cannot create the database {file}: {error.strerror}") from None

    def autocommits(self, connection: Connection) -> bool:
        raw: Any = connection.connection.driver_connection
        manual = raw.isolation_level is None or getattr(raw, "autocommit", None) is True
        return manual and not raw.in_transaction

    def begin(self, connection: Connection) -> None:
        connection.begin()  # A host's "begin" listener may open the transaction itself.
        if self.autocommits(connection):
            self.join(connection)

    def join(self, connection: Connection) -> None:
        # Outside a transaction, releasing a savepoint would commit.
        raw: Any = connection.connection.driver_connection
        if not raw.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def diagnose(self, error: Any) -> tuple[Fault, str, str]:
        code, description = getattr(error, "sqlite_errorname", ""), str(error)
        if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
            return "contention", code, description
        # These two share their codes: ON DELETE RESTRICT with any trigger, the other with bad SQL.
        if (code, description) == ("SQLITE_CONSTRAINT_TRIGGER", "FOREIGN KEY constraint failed"):
            return "referenced", code, description
        if code == "SQLITE_ERROR" and description.startswith("no such table"):
            return "no table", code, description
        # SQLite's own descriptions name tables and columns, never values; the driver's may.
        return _FAULTS.get(code, "environment" if code else "other"), code, description

    def option_at_fault(self, error: Exception, url: URL) -> str | None:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_ERROR":  # No such mode or VFS.
            return "options"
        return super().option_at_fault(error, url)

    @contextmanager
    def migration_lock(self, scope: Scope) -> Iterator[None]:
        self.join(scope.connection)
        yield

    def create_search_table(self, scope: Scope) -> None:
        for statement in (
            f"""CREATE TABLE {scope.quoted("chatledger_search")} (
                entry INTEGER PRIMARY KEY, owner TEXT NOT NULL, session_id BIGINT NOT NULL,
                message_id BIGINT NOT NULL, created_at BIGINT NOT NULL, terms TEXT NOT NULL,
                UNIQUE (owner, session_id, message_id))""",
            f"""CREATE VIRTUAL TABLE {scope.quoted(_FTS)} USING fts5(
                terms, content=chatledger_search, content_rowid=entry,
                detail=none, columnsize=0, tokenize=ascii)""",
            f"""CREATE TRIGGER {scope.quoted("chatledger_search_added")}
                AFTER INSERT ON chatledger_search BEGIN
                INSERT INTO {_FTS} (rowid, terms) VALUES (new.entry, new.terms); END""",
            f"""CREATE TRIGGER {scope.quoted("chatledger_search_removed")}
                AFTER DELETE ON chatledger_search BEGIN
                INSERT INTO {_FTS} ({_FTS}, rowid, terms) VALUES ('delete', old.entry, old.terms);
                END""",
        ):
            scope.connection.exec_driver_sql(statement)

    def has_terms(self, scope: Scope, any_of: Sequence[Sequence[str]]) -> ColumnElement[bool]:
        entries = text(f"SELECT rowid FROM {scope.quoted(_FTS)} WHERE {_FTS} MATCH :terms")
        entries = entries.bindparams(terms=" OR ".join(f"({' '.join(terms)})" for terms in any_of))
        found = literal_column("entry").in_(entries.columns(rowid=Integer))
        # Appending '' keeps the planner from walking all of the owner's entries instead.
        return found & (search_terms.c.owner + "" == OWNER)

    def lock_at_once(self, scope: Scope) -> None:
        run = scope.connection.exec_driver_sql
        before = run("PRAGMA busy_timeout").scalar_one()
        run("PRAGMA busy_timeout = 0").close()
        try:
            self.join(scope.connection)
        finally:
            run(f"PRAGMA busy_timeout = {before}").close()

    def forget_deleted_terms(self, scope: Scope) -> None:
        scope.connection.exec_driver_sql(
            f"INSERT INTO {scope.quoted(_FTS)} ({_FTS}) VALUES ('optimize')"
        )
