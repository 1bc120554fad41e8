"""What is retried, how often, and what a transaction does when the database has undone it."""

import io
import sqlite3
import threading
from contextlib import ExitStack, closing, nullcontext, suppress

import pytest
from sqlalchemy import event

from chatledger import StorageError, TransientError
from chatledger.db.store import ATTEMPTS
from chatledger.integrations import kit
from tests.contract.helpers import at_once, chat, texts, user
from tests.faults.clients import engines, on_servers, opened

NO_WAITING = {
    "sqlite": "PRAGMA busy_timeout = 0",
    "postgres": "SET lock_timeout = 1",
    "mysql": "SET innodb_lock_wait_timeout = 0",
}


def stop_waiting(repo, backend):
    def set_up(connection, _):
        connection.cursor().execute(NO_WAITING[backend])
        connection.commit()

    for engine in engines(repo):
        event.listen(engine, "connect", set_up)


@pytest.fixture
def impatient(url, backend, kind, owner):
    """A repository that does not wait for locks, and the list of errors that it has met."""
    met = []
    with opened(url, kind) as root:
        stop_waiting(root, backend)
        for engine in engines(root):
            event.listen(engine, "handle_error", met.append)
        yield root.for_owner(owner), met


def test_retries_are_bounded(impatient, witness):
    repo, met = impatient
    with witness.transaction() as holder:
        holder.append("chat", user("holder"))
        with pytest.raises(TransientError, match="busy"):
            repo.append("chat", user("refused"))
        assert 1 < len(met) <= ATTEMPTS
    assert texts(witness.list_messages("chat")) == ["holder"]


@pytest.mark.parametrize("kind", ["sync-engine"])
def test_nothing_is_retried_in_the_hosts_transaction(impatient, witness):
    repo, met = impatient
    [engine] = engines(repo)
    with witness.transaction() as holder, engine.connect() as connection:
        holder.append("chat", user("holder"))
        with pytest.raises(TransientError, match="busy"):
            repo.using(connection).append("chat", user("refused"))
    assert len(met) == 1


@on_servers
def test_writers_to_different_sessions_do_not_wait_for_each_other(empty_url, backend, kind):
    with opened(empty_url, kind) as repo:
        stop_waiting(repo, backend)
        repo.upgrade()
        for key in ("chat", "other"):
            repo.create_session(key=key)
        with repo.transaction() as holder:
            holder.append("chat", user("holder"))
            assert texts(repo.append("other", user("beside"))) == ["beside"]


@on_servers
def test_a_deadlocked_transaction_never_commits_in_part(url, kind, owner, witness):
    ids = witness.get_session("chat").session_id, witness.create_session(key="other").session_id
    both_hold_a_lock = threading.Barrier(2)

    def cross(index):
        mine, theirs = ids[index], ids[1 - index]
        with root.for_owner(owner).transaction() as view:
            view.append(mine, user(f"first of {index}"))
            both_hold_a_lock.wait(30)
            with suppress(TransientError):  # MariaDB has by now undone the first append too.
                view.append(theirs, user(f"second of {index}"))

    with opened(url, kind) as root:
        errors = at_once(2, cross)
    stored = texts(witness.list_messages("chat") + witness.list_messages("other"))
    for index, error in enumerate(errors):
        assert isinstance(error, TransientError | None)
        assert (f"first of {index}" in stored) == (error is None)


def test_a_transaction_with_a_failed_read_commits_or_says_that_it_did_not(
    url, kind, owner, witness
):
    def spoil(connection, cursor, statement, parameters, *_):
        return statement.replace("reasoning_content", "no_such_column"), parameters

    def write_then_read():
        with root.for_owner(owner).transaction() as view:
            view.append("chat", user("hi"))
            for engine in engines(root):
                event.listen(engine, "before_cursor_execute", spoil, retval=True)
            with pytest.raises(StorageError):  # After which PostgreSQL turns COMMIT into ROLLBACK.
                view.list_messages("chat")
        return ["hi"]

    with opened(url, kind) as root:
        for engine in engines(root):  # A connection hears only of events that its engine had.
            event.listen(engine, "before_cursor_execute", lambda *_: None)
        acknowledged = []
        with suppress(TransientError):
            acknowledged = write_then_read()
    assert texts(witness.list_messages("chat")) == acknowledged


@pytest.mark.parametrize("kind", ["sync-engine", "async-engine"])
def test_a_commit_that_sqlite_refuses_leaves_nothing_behind(tmp_path, kind):
    """Without WAL, a reader makes COMMIT fail, and the transaction stays open."""

    def append_in_transaction():
        with repo.transaction() as view:
            view.append("chat", user("refused"))

    path = tmp_path / "chat.db"
    with opened(f"sqlite:///{path}?timeout=0", kind) as repo:
        repo.upgrade()
        repo.create_session(key="chat")
        for write in (lambda: repo.append("chat", user("refused")), append_in_transaction):
            with closing(sqlite3.connect(path)) as reader:
                reader.executescript("BEGIN; SELECT * FROM chatledger_sessions")
                with pytest.raises(TransientError, match="busy"):
                    write()
            assert repo.list_messages("chat") == []
        repo.append("chat", user("stored"))
        assert texts(repo.list_messages("chat")) == ["stored"]


@pytest.mark.parametrize("kind", ["sync-url", "async-url"])
@pytest.mark.parametrize("backend", ["sqlite"])
def test_an_error_in_the_callers_function_is_neither_retried_nor_renamed(url, kind, owner, witness):
    """A token counter that asks a provider fails with an `OSError`, as a lost database does."""
    calls = []

    def offline(*arguments):
        calls.append(arguments)
        raise ConnectionRefusedError

    witness.append("chat", user("first"), user("second"))
    with opened(url, kind) as root:
        repo = root.for_owner(owner)
        with pytest.raises(ConnectionRefusedError):
            repo.get_context("chat", max_tokens=100, count_tokens=offline)
        with pytest.raises(ConnectionRefusedError):
            repo.plan_compaction("chat", keep_tokens=100, count_tokens=offline)
        with pytest.raises(ConnectionRefusedError):
            repo.export_file(io.BytesIO(), format="markdown", progress=offline)
    assert len(calls) == 3


def test_searches_go_on_while_the_index_is_first_made(empty_url):
    done = threading.Event()

    def act(number):
        if number == 0:
            try:
                return repo.enable_search_index()
            finally:
                done.set()
        found = {len(repo.search("tide").items)}
        while not done.is_set():
            with repo.transaction() if number == 1 and on_server else nullcontext(repo) as view:
                found.add(len(view.search("tide").items))
        return found

    on_server = not empty_url.startswith("sqlite")
    with opened(empty_url) as repo:
        repo.upgrade()
        chat(repo, "high tide")
        assert at_once(4, act) == [1, {1}, {1}, {1}]


@pytest.mark.parametrize("kind", ["sync-engine"])
def test_an_adapter_tries_again_for_a_sessions_lock(impatient, witness):
    repo, met = impatient
    with ExitStack() as holding:
        holding.enter_context(witness.transaction()).append("chat", user("holder"))
        event.listen(*engines(repo), "handle_error", lambda _: holding.close())
        with kit.locked(repo, "chat") as transaction:
            transaction.append("chat", user("second"))
    assert met
    assert texts(witness.list_messages("chat")) == ["holder", "second"]
