from datetime import timedelta

import pytest
from sqlalchemy import create_engine, event, text

from chatledger import InvalidInputError, NotFoundError, PurgeReport, Repository
from tests.contract.helpers import chat, texts, user
from tests.databases import execute, plain_engine
from tests.sealed import only_plain

DAY, DAY_MS = timedelta(days=1), 86_400_000


def keys(repo, **options):
    return sorted(session.key for session in repo.list_sessions(**options).items)


def test_purge_takes_what_was_deleted_long_enough_ago(repo, clock):
    old, recent, _ = chat(repo, "old", "recent", "kept")
    for key in ("old", "recent"):
        chat(repo, *"abcde", key=key)
    repo.delete_message("chat", old.message_id)
    repo.delete_session("old")
    clock.now += 2 * DAY_MS
    repo.delete_message("chat", recent.message_id)
    repo.delete_session("recent")
    expected = PurgeReport(sessions=1, messages=6)
    assert repo.purge(deleted_for=DAY, dry_run=True) == expected
    assert keys(repo, deleted=True) == ["old", "recent"]
    assert repo.purge(deleted_for=DAY, batch_size=2) == expected
    assert keys(repo, deleted=True) == ["recent"]
    assert texts(repo.list_messages("chat", include_deleted=True)) == ["recent", "kept"]


def on_write(url, repo, action):
    """The same owner's view, on an engine that calls `action` ahead of each write to a session."""

    @event.listens_for(engine := plain_engine(url), "before_cursor_execute")
    def watch(connection, cursor, statement, *_):
        if statement.startswith("UPDATE chatledger_sessions SET") and "deleted_at=" in statement:
            action()

    return Repository(engine).for_owner(repo.owner)


def test_a_session_that_wakes_during_the_purge_is_spared(repo, clock, url):
    for key in ("idle", "woken"):
        chat(repo, "hi", key=key)
    clock.now += 2 * DAY_MS
    wakings = [user("again")]
    purger = on_write(url, repo, lambda: wakings and repo.append("woken", wakings.pop()))
    assert purger.purge(idle_for=DAY) == PurgeReport(sessions=1, messages=1)
    assert (keys(repo), texts(repo.list_messages("woken"))) == (["woken"], ["hi", "again"])


def test_a_purge_that_was_cut_short_hides_the_session_and_is_finished_by_the_next(repo, url):
    session_id = chat(repo, *"abcde")[0].session_id
    batches = iter([True, False])
    with pytest.raises(ZeroDivisionError):
        on_write(url, repo, lambda: 1 / next(batches)).purge(idle_for=timedelta(0), batch_size=2)
    with pytest.raises(NotFoundError):
        repo.restore_session(session_id)
    repo.create_session(key="chat")
    assert repo.purge(deleted_for=DAY) == PurgeReport(sessions=1, messages=3)


def test_one_session_is_purged_whether_deleted_or_not(repo):
    chat(repo, *"ab")
    chat(repo, "kept", key="other")
    expected = PurgeReport(sessions=1, messages=2)
    assert repo.purge_session("chat", dry_run=True) == repo.purge_session("chat") == expected
    assert (keys(repo), keys(repo, deleted=True)) == (["other"], [])


@pytest.mark.parametrize("options", [{}, {"idle_for": 30}, {"deleted_for": -DAY}])
def test_purge_needs_a_real_age(repo, options):
    with pytest.raises(InvalidInputError):
        repo.purge(**options)


def test_purge_reaches_other_owners_only_when_told_to(root):
    for owner in ("", "a", "b"):
        chat(root.for_owner(owner), "hi")
    for untold in (lambda: root.purge(idle_for=timedelta(0)), root.erase_owner):
        with pytest.raises(InvalidInputError, match="other owners"):
            untold()
    assert root.for_owner("").purge(idle_for=timedelta(0)).sessions == 1
    assert root.purge(idle_for=timedelta(0), all_owners=True).sessions == 2


@only_plain
def test_erasing_leaves_no_row_of_the_owner(root, empty_url, backend):
    root.enable_search_index()
    alice, bob = root.for_owner("alice"), root.for_owner("bob")
    chat(bob, "word")
    chat(alice, "word", "secret")
    root.update_index(all_owners=True)
    terms = dict(execute(empty_url, "SELECT owner, max(terms) FROM chatledger_search GROUP BY 1"))
    alice.compact_messages("chat", "summary")
    alice.fork_session("chat", key="fork")
    alice.delete_session("chat")
    assert (
        alice.erase_owner(dry_run=True)
        == alice.erase_owner()
        == PurgeReport(sessions=2, messages=6)
    )
    with plain_engine(empty_url).connect() as connection:
        for table in ("sessions", "messages", "search"):
            assert connection.scalar(text(f"SELECT count(*) FROM chatledger_{table}")) == 1
        if backend == "sqlite":
            blocks = b"".join(
                connection.scalars(text("SELECT block FROM chatledger_search_fts_data"))
            )
            assert all(term.encode() in blocks for term in terms["bob"].split())
            assert not any(term[2:].encode() in blocks for term in terms["alice"].split())
    assert len(bob.search("word").items) == 1


@only_plain
@pytest.mark.parametrize("hosts", [False, True])
@pytest.mark.parametrize("call", ["erase_owner", "purge_session", "purge", "redact_message"])
def test_what_is_deleted_for_good_leaves_sqlites_files(tmp_path, hosts, call):
    url = f"sqlite:///{tmp_path}/chat.db"
    with create_engine(url).connect() as connection:
        for setting in ("journal_mode = WAL", "secure_delete = FAST", "busy_timeout = 1234"):
            connection.exec_driver_sql(f"PRAGMA {setting}").close()
    with Repository(connection.engine if hosts else url) as repo:
        repo.upgrade()
        [stored] = chat(repo, "passport ZX998 " * 2000)
        given = {"purge_session": ["chat"], "redact_message": ["chat", stored.message_id]}
        getattr(repo, call)(
            *given.get(call, []), **{"idle_for": DAY * 0} if call == "purge" else {}
        )
        assert [file.name for file in tmp_path.iterdir() if b"ZX998" in file.read_bytes()] == []
    with connection.engine.connect() as again:
        settings = [again.scalar(text(f"PRAGMA {n}")) for n in ("secure_delete", "busy_timeout")]
    connection.engine.dispose()
    assert settings == [2, 1234]


def test_an_erasure_takes_a_session_that_is_created_meanwhile(repo, url):
    repo.create_session(5)
    late = [1]  # Its id is one that the erasure has passed.
    eraser = on_write(url, repo, lambda: late and repo.create_session(late.pop()))
    assert (eraser.erase_owner().sessions, keys(repo)) == (2, [])
