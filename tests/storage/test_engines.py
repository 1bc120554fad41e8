import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, create_async_engine
from sqlalchemy.orm import Session, scoped_session

from chatledger import AsyncRepository, InvalidInputError, Repository, SchemaError, StorageError
from tests.contract.helpers import at_once, chat, texts, user


def test_sqlite_is_durable_and_shared(tmp_path):
    with Repository(f"sqlite:///{tmp_path}/chat.db") as repo:
        ask = lambda scope, name: scope.connection.exec_driver_sql(f"PRAGMA {name}").scalar()  # noqa: E731
        names = ["journal_mode", "synchronous", "foreign_keys", "busy_timeout"]
        assert [repo._store.alter(lambda s, n=n: ask(s, n)) for n in names] == ["wal", 2, 1, 30_000]


def test_the_words_of_a_hosts_sqlite_trigger_are_not_repeated(tmp_path):
    with Repository(f"sqlite:///{tmp_path}/chat.db") as repo:
        repo.upgrade()
        with closing(sqlite3.connect(tmp_path / "chat.db")) as host:
            host.execute(  # Since SQLite 3.47, this text may be made of the row.
                "CREATE TRIGGER host_check BEFORE INSERT ON chatledger_messages"
                " BEGIN SELECT RAISE(ABORT, 'refused: my secret'); END"
            )
        with pytest.raises(StorageError, match="SQLITE_CONSTRAINT_TRIGGER") as raised:
            chat(repo, "my secret")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("name", ["chat.db", "file:chat.db?uri=true", "file:{}/chat.db?uri=true"])
def test_only_upgrade_creates_a_sqlite_file_and_keeps_it_private(
    connect, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    repo = connect(f"sqlite:///{name.format(tmp_path)}")
    for call in (repo.list_sessions, repo.create_session, repo.enable_search_index):
        with pytest.raises(SchemaError, match=r"chat\.db does not exist"):
            call()
    assert list(tmp_path.iterdir()) == []
    repo.upgrade()
    chat(repo, "hi")
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys(("chat.db", "chat.db-wal", "chat.db-shm"), 0o600)
    (tmp_path / "chat.db").chmod(0o660)
    repo.upgrade()
    assert (tmp_path / "chat.db").stat().st_mode & 0o777 == 0o660


def test_a_sqlite_file_that_cannot_be_created_is_a_storage_error(tmp_path):
    with pytest.raises(StorageError, match="cannot create"):
        Repository(f"sqlite:///{tmp_path}/no/chat.db").upgrade()


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:"])
def test_each_database_in_memory_is_its_own_and_takes_threads(connect, url):
    first, second = connect(url), connect(url)
    first.upgrade()
    second.upgrade()
    chat(first, "hi")
    at_once(8, lambda _: first.append("chat", user("hi")))
    assert texts(first.list_messages("chat")) == ["hi"] * 9
    assert second.list_sessions().items == []


@pytest.mark.parametrize(
    "url",
    [
        "secret",
        "oracle://u:secret@h/d",
        "postgresql://u:a@secret@h/d",
        "mysql://u:secret/d",
        "sqlite://?timeout=secret",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidInputError) as caught:
        Repository(url)
    assert "secret" not in str(caught.value)


def test_an_engine_of_the_wrong_kind_is_refused():
    with pytest.raises(InvalidInputError, match="AsyncEngine"):
        AsyncRepository(create_engine("sqlite://"))


def test_a_connection_or_session_of_the_wrong_kind_is_refused():
    unstarted = create_async_engine("sqlite+aiosqlite://").connect()
    for host in (AsyncSession(), async_scoped_session(AsyncSession, int), unstarted, None):
        with pytest.raises(InvalidInputError, match="AsyncRepository"):
            Repository("sqlite://").using(host)
    with create_engine("sqlite://").connect() as connection:
        for host in (Session(), scoped_session(Session), connection, None):
            with pytest.raises(InvalidInputError, match="AsyncSession"):
                AsyncRepository("sqlite://").using(host)


@pytest.mark.parametrize(
    ("kind", "session"), [(Repository, Session), (AsyncRepository, AsyncSession)]
)
def test_a_subclass_keeps_its_attributes_in_views(kind, session):
    class Audited(kind):
        __slots__ = ("level",)

        def __init__(self, log):
            super().__init__("sqlite://")
            self.log, self.level = log, 3

    root = Audited([])
    view = root.for_owner("ann").using(session())
    assert (type(view), view.level, view.owner, root.owner) == (Audited, 3, "ann", "")
    assert view.log is root.log


def test_importing_the_package_loads_no_tools_or_frameworks():
    script = "import sys, chatledger; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"alembic", "typer", "rich", "click", "ijson", "agents", "langchain", "pydantic_ai"}
    assert {*heavy, "opentelemetry"}.isdisjoint(loaded)


def test_an_interrupted_sqlite_connection_keeps_no_lock_for_its_cursors(tmp_path):
    file = tmp_path / "chat.db"
    file.touch()
    connection = Repository(f"sqlite:///{file}")._store.database.writer.raw_connection()
    connection.cursor().execute("CREATE TABLE numbers (number UNIQUE)")
    writing, reading = connection.cursor(), connection.cursor()
    with pytest.raises(sqlite3.IntegrityError):
        writing.executemany("INSERT INTO numbers VALUES (?)", [(1,), (2,), (2,)])
    reading.execute("SELECT * FROM numbers")
    connection.invalidate()  # As SQLAlchemy does on Ctrl-C.
    with closing(sqlite3.connect(file, timeout=0)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert other.execute("SELECT * FROM numbers").fetchall() == []
