"""No call reads what it does not need: each runs on one database, and on one ten times as full."""

from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import StaticPool, create_engine

from chatledger import Message, Repository, metadata
from chatledger.store import words
from tests.contract.helpers import assistant, chat, system, user
from tests.databases import BACKENDS, execute, new_database, plain_engine
from tests.media.samples import photo
from tests.sealed import only_plain
from tests.storage.reads import rows_read
from tests.storage.statements import recorded

SIZES = 300, 3000
DAY, NOW = timedelta(days=1), timedelta(0)
VIP = {"tags": ["vip"]}
# Any older transaction on the server keeps dead index entries alive, and they count as read.
DROP_DEAD_ENTRIES = {
    "mysql": ["ALTER TABLE chatledger_messages FORCE"],
    "postgres": [
        "VACUUM (INDEX_CLEANUP ON) chatledger_messages",
        # VACUUM also records sizes, which the runs with no statistics must not have.
        "UPDATE pg_class SET reltuples = -1, relpages = 0, relallvisible = 0"
        " WHERE starts_with(relname, 'chatledger_messages')",
    ],
}


def regenerate(key):
    def call(repo, at):
        repo.branch(key, at.last[key])
        repo.append(key, assistant("again"))

    return call


def switch(key):
    def call(repo, at):
        repo.switch_variant(key, at.other[key])
        repo.switch_variant(key, at.last[key])
        assert len(repo.list_variants(key, at.last[key])) == 2
        assert len(repo.list_messages(key, last=5, variants=True)[-1].variants) == 2

    return call


def finding(count, call):
    def checked(repo, at):
        assert len(call(repo, at)) == count

    return checked


CONSTANT = {
    "compact": lambda r, _: r.compact_messages("compacted", "again"),
    "rewind past a compaction": lambda r, at: r.rewind("compacted", at.archived),
    "branch past a compaction": lambda r, at: r.branch("compacted", at.archived),
    "regenerate": regenerate("long"),
    "regenerate after a compaction": regenerate("compacted"),
    "switch": switch("long"),
    "switch after a compaction": switch("compacted"),
    "list variants after a compaction": lambda r, _: r.list_messages("compacted", variants=True),
    "search a tiny session": finding(2, lambda r, _: r.search("common", session="tiny").items),
    "recent usage": finding(1, lambda r, at: r.usage(since=at.start)),
    "purge with nothing due": lambda r, _: r.purge(deleted_for=DAY, idle_for=DAY),
    "purge two messages": lambda r, _: r.purge(deleted_for=NOW),
    "a page of previews": finding(1, lambda r, _: r.list_previews(limit=1).items),
}
LINEAR = {
    "purge": lambda r, _: r.purge(idle_for=NOW, batch_size=100),
    "purge_session": lambda r, _: r.purge_session("long"),
    "erase_owner": lambda r, _: r.erase_owner(),
    "purge what was cleared": lambda r, _: (
        r.clear_messages("long"),
        r.purge(deleted_for=NOW, batch_size=10_000),
    ),
    "previews, which count": finding(3, lambda r, _: r.list_previews().items),
}


def fill(root, url, size):
    """Two long sessions and a tiny one; for another owner, many sessions of one message."""
    repo, at = root.for_owner("ann"), SimpleNamespace(last={}, other={})
    old = Message(role="assistant", content="common", total_tokens=1, created_at=1)
    turns = [system("rules"), *[user("common"), old] * (size // 2)]
    long = chat(repo, *turns, key="long")
    stored = chat(repo, *turns, key="compacted")
    for kept in stored[-20], stored[-10]:
        repo.compact_messages("compacted", "summary", before=kept.message_id)
    at.archived = stored[-14].message_id
    for key, reply in ("long", long[-1]), ("compacted", stored[-1]):
        repo.branch(key, reply.message_id)
        at.other[key], at.last[key] = reply.message_id, repo.append(key, old)[0].message_id
    for message in long[1], long[-3]:
        repo.delete_message("long", message.message_id)
    at.start = chat(repo, "common", old.model_copy(update={"created_at": 0}), key="tiny")[
        1
    ].created_at

    with plain_engine(url).begin() as connection:  # Much quicker than a call for each.
        sessions, messages = (metadata.tables[f"chatledger_{n}"] for n in ("sessions", "messages"))
        session = dict(connection.execute(sessions.select().limit(1)).one()._mapping, key=None)
        rows = [
            session
            | {"owner": "many", "session_id": n, "activity": n, "deleted_at": n % 2}
            | {"metadata": VIP if n <= 4 else {"tags": ["other"]}}
            for n in range(1, size + 1)
        ]
        connection.execute(sessions.insert(), rows)
        message = {"owner": "many", "role": "user", "position": 1, "message_id": 1}
        message |= {"created_at": 1, "updated_at": 1}
        connection.execute(messages.insert(), [message | {"session_id": n} for n in range(1, size)])
    return at


@pytest.fixture(scope="module", params=[name for name in BACKENDS if name != "citus"])
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=["no statistics", "analysed"])
def filled(request, backend, tmp_path_factory):
    with ExitStack() as stack:
        found = []
        for size in SIZES:
            url = stack.enter_context(new_database(backend, tmp_path_factory.mktemp("growth")))
            root = stack.enter_context(Repository(url))
            root.upgrade()
            root.enable_search_index()
            found.append((url, root, fill(root, url, size)))
            root.for_owner("ann").update_index()
            for statement in DROP_DEAD_ENTRIES.get(backend, ()):
                execute(url, statement)
            for table in ("sessions", "messages", "search", "segments", "asides"):
                if request.param == "analysed":
                    execute(url, f"ANALYZE {'TABLE' * (backend == 'mysql')} chatledger_{table}")
        yield found


@pytest.fixture
def measure(filled):
    """Gives the rows read and the statements sent by a call at each size, and undoes the call."""

    def once(call, owner, url, root, at):
        with plain_engine(url).connect() as connection, rows_read(connection) as read:
            with recorded() as statements:
                call((root.for_owner(owner) if owner else root).using(connection), at)
            return read(), len(statements)

    return lambda call, owner="ann": zip(*(once(call, owner, *db) for db in filled), strict=True)


def is_flat(rows):
    return rows[1] <= 1.5 * rows[0] + 50


@pytest.mark.parametrize("name", CONSTANT)
def test_a_small_job_costs_the_same_in_a_long_history(measure, name):
    rows, statements = measure(CONSTANT[name])
    assert is_flat(rows), rows
    assert statements[0] == statements[1]


@pytest.mark.parametrize("name", LINEAR)
def test_a_large_job_costs_in_proportion(measure, name, limit):
    limit(purge_batch_size=100)
    rows, _ = measure(LINEAR[name])
    assert rows[1] <= 15 * rows[0], rows


def test_an_organisations_recent_usage_leaves_its_history_unread(measure):
    rows, _ = measure(finding(1, lambda r, at: r.usage(since=at.start, owner_prefix="a")), None)
    assert is_flat(rows), rows


@pytest.mark.parametrize("deleted", [False, True])
def test_a_rare_tag_is_found_in_one_pass(measure, deleted):
    call = finding(2, lambda r, _: r.list_sessions(metadata=VIP, limit=10, deleted=deleted).items)
    rows, statements = measure(call, "many")
    assert statements == (1, 1)
    assert rows[1] <= 15 * rows[0], rows


def test_the_count_notices_a_call_that_reads_everything(measure):
    rows, _ = measure(lambda r, _: r.list_messages("long"))
    assert not is_flat(rows), rows


@pytest.mark.parametrize(
    ("query", "filler"), [("a", "A"), ("a", "aa "), ('"a b"', "ab "), ("ب", "بب ")]
)
def test_finds_within_words_are_not_each_checked_in_python(query, filler, watch):
    checked = []
    watch("word_check", checked.append)
    phrases, text = words.phrases_of(query), filler * 100_000
    assert not words.matches(text, phrases)
    assert words.snippet(f"ß {text} {query}!", phrases[0]).endswith(f"{query}!")
    assert len(checked) < 300


def behind_compactions(repo, count):
    [first] = chat(repo, "first")
    for _ in range(count):
        *_, kept = repo.append("chat", *[user("q")] * 50)
        repo.compact_messages("chat", "S", before=kept.message_id)
    return lambda: repo.branch("chat", first.message_id), kept


def branch_behind_compactions(repo, count):
    return behind_compactions(repo, count)[0]


def switch_back_through_compactions(repo, count):
    branch, last = behind_compactions(repo, count)
    branch()
    return lambda: repo.switch_variant("chat", last.message_id)


def switch_through_edits(repo, count):
    stored = chat(repo, *["q"] * 4 * count)
    for message in stored[::-2]:
        repo.branch("chat", message.message_id)
        repo.append("chat", user("edited"))
    return lambda: repo.switch_variant("chat", stored[-1].message_id)


@pytest.mark.parametrize(
    "prepare", [branch_behind_compactions, switch_back_through_compactions, switch_through_edits]
)
def test_a_change_of_line_ten_times_as_deep_does_ten_times_the_work(prepare):
    def steps(count):
        engine, counted = create_engine("sqlite://", poolclass=StaticPool), []
        with Repository(engine) as repo:
            repo.upgrade()
            call = prepare(repo, count)
            with engine.connect() as connection:
                connection.connection.set_progress_handler(lambda: counted.append(1), 100)
            call()
        return len(counted)

    assert steps(50) < 12 * steps(5)


@only_plain
def test_reencrypting_ten_times_the_inline_photos_reads_ten_times_the_bytes(limit):
    limit(batch_bytes=20_000)

    def bytes_sized(count):
        engine, sizes = create_engine("sqlite://", poolclass=StaticPool), []

        def length(value):
            sizes.append(len(value or ""))
            return sizes[-1]

        with Repository(engine, media=None) as repo:
            repo.upgrade()
            chat(repo, *(photo(number, 3000) for number in range(count)))
        with engine.connect() as connection:  # A row's size is known only by reading all of it.
            for name in "length", "octet_length":
                connection.connection.create_function(name, 1, length)
        with Repository(engine, media=None, keys=[bytes(32)]) as repo:
            assert repo.reencrypt() == count
        return sum(sizes)

    assert bytes_sized(300) < 11 * bytes_sized(30)
