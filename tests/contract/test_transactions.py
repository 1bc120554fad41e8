import uuid

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from chatledger import ConflictError, InvalidInputError, Message, NotFoundError, Repository
from chatledger.db.engines import driver_url
from tests.blocking import Blocking
from tests.contract.helpers import chat, texts, user
from tests.databases import plain_engine

ADD_ORDER = text("INSERT INTO orders VALUES (1)")


class Host:
    """A service with an engine and a table of its own, and a repository on that engine."""

    def __init__(self, url, connect, run):
        self.observer = plain_engine(url)
        self.run = run if connect.is_async else None
        self.engine = create_async_engine(driver_url(url, is_async=True)) if self.run else None
        self.engine = self.engine or plain_engine(url, poolclass=None)
        self.repo = connect(self.engine).for_owner(uuid.uuid4().hex)
        self.repo.create_session(key="chat")

    def open(self, kind):
        if self.run:
            opened = self.engine.connect() if kind == "connection" else AsyncSession(self.engine)
            return Blocking(opened, self.run)
        return self.engine.connect() if kind == "connection" else Session(self.engine)

    def stored(self):
        with self.observer.connect() as connection:
            orders = connection.scalar(text("SELECT count(*) FROM orders"))
        return orders, texts(self.repo.list_messages("chat"))


@pytest.fixture
def host(url, connect, run):
    host = Host(url, connect, run)
    with host.observer.begin() as connection:
        connection.execute(text("CREATE TABLE IF NOT EXISTS orders (id INTEGER)"))
        connection.execute(text("DELETE FROM orders"))
    yield host
    disposed = host.engine.dispose()
    if connect.is_async:
        run(disposed)


@pytest.mark.parametrize("kind", ["connection", "session"])
@pytest.mark.parametrize(("end", "expected"), [("rollback", (0, [])), ("commit", (1, ["hi"]))])
def test_the_hosts_transaction_decides(host, kind, end, expected):
    with host.open(kind) as connection:
        view = host.repo.using(connection)
        view.append("chat", user("hi"))
        connection.execute(ADD_ORDER)
        assert texts(view.list_messages("chat")) == ["hi"]
        getattr(connection, end)()
    assert host.stored() == expected


def test_a_caught_error_leaves_the_hosts_transaction_usable(host):
    with host.open("connection") as connection:
        connection.execute(ADD_ORDER)
        view = host.repo.using(connection)
        view.append("chat", Message(role="user", key="k", content="kept"))
        with pytest.raises(ConflictError):
            view.append("chat", user("lost"), Message(role="user", key="k"))
        with pytest.raises(ConflictError):
            view.compact_messages("chat", Message(role="user", key="k"))
        with pytest.raises(ConflictError):
            view.create_session(key="chat")
        with pytest.raises(NotFoundError):
            view.append("nowhere", user("lost"))
        view.append("chat", user("also kept"))
        connection.commit()
    assert host.stored() == (1, ["kept", "also kept"])


def test_a_retry_is_recognised_from_an_older_snapshot(host):
    message = Message(role="user", key="k")
    with host.open("connection") as connection:
        view = host.repo.using(connection)
        assert view.list_messages("chat") == []
        stored = host.repo.append("chat", message)
        made = host.repo.create_session(key="new")
        assert view.append("chat", message) == stored
        assert view.get_or_create_session("new") == made


def test_scoped_orm_sessions_are_joined(host, connect):
    if connect.is_async:
        scoped = async_scoped_session(async_sessionmaker(host.engine), scopefunc=lambda: 1)
    else:
        scoped = scoped_session(sessionmaker(host.engine))
    host.repo.using(scoped).append("chat", user("lost"))
    (Blocking(scoped, host.run) if host.run else scoped).remove()
    assert host.stored() == (0, [])


def test_close_leaves_the_hosts_engine_open(url):
    engine = plain_engine(url, poolclass=None)
    pool = engine.pool
    with Repository(engine) as repo:
        repo.list_sessions()
    assert (engine.pool, pool.checkedin()) == (pool, 1)
    engine.dispose()


def test_writes_are_atomic_on_an_autocommit_engine_which_stays_so(url):
    engine = plain_engine(url, poolclass=None, isolation_level="AUTOCOMMIT")
    repo = Repository(engine).for_owner(uuid.uuid4().hex)
    stored = chat(repo, Message(role="user", key="k"))
    with pytest.raises(ConflictError):
        repo.compact_messages("chat", Message(role="user", key="k"))
    assert repo.list_messages("chat") == stored
    with engine.connect() as connection, pytest.raises(InvalidInputError, match="autocommits"):
        repo.using(connection).append("chat", user("hi"))
    engine.dispose()


def test_a_sqlite_host_that_emits_its_own_begin(upgraded_url):
    engine = plain_engine(upgraded_url("sqlite"), connect_args={"isolation_level": None})
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    repo = Repository(engine).for_owner(uuid.uuid4().hex)
    chat(repo, "kept")
    with engine.connect() as connection:
        repo.using(connection).append("chat", user("lost"))
    assert texts(repo.list_messages("chat")) == ["kept"]


def test_a_transaction_commits_together(repo):
    with repo.transaction() as view:
        chat(view, "hi")
        assert repo.list_sessions().items == []
    assert texts(repo.list_messages("chat")) == ["hi"]


def test_an_error_undoes_a_transaction_or_only_the_inner_one(repo):
    def fail(within):
        with within.transaction() as view:
            chat(view, "lost", key="lost")
            raise KeyError

    with pytest.raises(KeyError):
        fail(repo)
    with repo.transaction() as outer:
        chat(outer, "kept")
        with pytest.raises(KeyError):
            fail(outer)
    assert [session.key for session in repo.list_sessions().items] == ["chat"]
