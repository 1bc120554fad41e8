"""Seeded damage to every kind of file: only our errors come out, and a refusal changes no row."""

import copy
import json
from collections import Counter
from contextlib import suppress
from functools import cache

import pytest
from sqlalchemy import inspect, select, text

from chatledger import FormatError, LimitError, Repository, metadata
from chatledger.db.schema import search_terms, spend
from chatledger.transfer.exporting import FORMATS
from tests.contract.helpers import user
from tests.databases import SERVERS, execute, plain_engine
from tests.faults.clients import SCALE, seeded
from tests.faults.damage import damaged, garbled
from tests.formats.samples import REQUESTS
from tests.release.save_fixtures import fill
from tests.transfer.samples import (
    array,
    chatgpt,
    claude,
    counts,
    exported,
    history,
    jsonl,
    node,
    request,
    said,
    zipped,
)

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
on_mariadb = pytest.mark.parametrize("backend", sorted({"mysql"} & set(SERVERS)))


@cache
def own_files():
    """The lines of a backup and a History File, with every field and state in them."""
    with Repository("sqlite://") as repo:
        repo.upgrade()
        fill(repo)
        backup = exported(repo, "chatledger", sessions=["chat"], encrypt=False).splitlines()
        histories = [
            repo.export_history(key, include_compacted=True).model_dump()
            for key in ("chat", "imported")
        ]
    return [json.loads(line) for line in backup], histories


def data_exports():
    picture = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://f1"}
    asked = {"content_type": "multimodal_text", "parts": [picture, "Plot it"]}
    thought = {"content_type": "thoughts", "thoughts": [{"summary": "Plan", "content": "Use it"}]}
    tree = chatgpt("abcde", "abx")
    tree["mapping"] |= {
        "a": node("root", "user", asked, 1.5, metadata={"attachments": [{"id": "f1"}]}),
        "b": node("a", "assistant", thought, metadata={"model_slug": "m"}) | {"children": ["c"]},
        "c": node("b", "assistant", {"content_type": "code", "text": "1"}, recipient="python"),
        "d": node("c", "tool", "2"),
    }
    blocks = [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "tool_use", "id": "t", "name": "n", "input": {"a": 1}},
        {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "no"}]},
        {"type": "text", "text": "So", "citations": [{"url": "u"}]},
    ]
    chat = claude(
        said("1", "human", "a", attachments=[{"file_name": "a", "extracted_content": "b"}]),
        said("2", "assistant", "", "1", content=blocks, created_at="2024-01-01T00:00:00Z"),
        said("3", "assistant", "again", "1"),
        current_leaf_message_uuid="2",
        updated_at="2024-01-01T00:00:00Z",
    )
    turns = {"human": "a", "function_call": '{"name": "n"}', "observation": "1", "gpt": "b"}
    shared = [{"from": speaker, "value": value} for speaker, value in turns.items()]
    return {
        "chatgpt": [tree],
        "claude": [chat],
        "sharegpt": [{"conversations": shared, "system": "s", "tools": '[{"name": "n"}]'}],
    }


def samples(name):
    backup, histories = own_files()
    requests = {name: list(bodies.values()) for name, bodies in REQUESTS.items()}
    return {"chatledger": [backup], "history": histories, **data_exports(), **requests}[name]


def as_file(value, name, random):
    file = jsonl(*value) if name == "chatledger" else random.choice([array, jsonl])(value)
    if name in ("chatgpt", "claude") and random.random() < 0.3:
        file = zipped({"conversations.json": file})
    return file


@pytest.fixture
def url(backend, upgraded_url):
    return upgraded_url(backend, "bad files")


@pytest.fixture
def rows_of(url):
    """Gives all of an owner's rows, read past the library."""
    with plain_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        tables = [*metadata.sorted_tables, search_terms]
        assert inspect(connection).has_table(search_terms.name)
        stored = select(text("*"))  # The columns' types cannot read what is encrypted.
        yield lambda repo, but=None: [
            sorted(map(repr, connection.execute(stored.where(table.c.owner == repo.owner))))
            for table in tables
            if table is not but
        ]


@pytest.fixture
def root(url):
    with Repository(url) as root:
        root.enable_search_index()
        yield root


def rounds(outcomes):
    """Numbers, until enough files have been stored and enough refused."""
    for number in range(500 * SCALE):
        if min(outcomes[True], outcomes[False]) >= 8 * SCALE:
            return
        yield number
    pytest.fail(f"nearly all files met the same fate: {outcomes}")


def use(repo, folder, random):
    """What was let in must not break the calls that meet it later."""
    name = random.choice(FORMATS)
    repo.export_file(folder / name, format=name, include_compacted=True)
    repo.search("a")
    repo.usage(by=["day", "model"])
    for session in repo.list_sessions().items:
        with suppress(LimitError):
            repo.get_context(session.session_id, max_tokens=10**6)
        repo.append(session.session_id, user("more"))
        repo.compact_messages(repo.fork_session(session.session_id).session_id, "summary")


@pytest.mark.parametrize(
    "name", ["chatledger", "history", "chatgpt", "claude", "sharegpt", *REQUESTS]
)
def test_a_damaged_file_is_stored_or_changes_nothing(root, rows_of, backend, owner, tmp_path, name):
    random, outcomes = seeded(f"{backend} {name}"), Counter()
    ledger = spend if name == "chatledger" else None  # A block of its own, as the next test shows.
    for number in rounds(outcomes):
        repo, sample = root.for_owner(f"{owner}-{number}"), random.choice(samples(name))
        if random.random() < 0.3:  # The damaged file then meets an earlier import of itself.
            repo.import_file(as_file(sample, name, random), format=name)
        before, report = rows_of(repo, but=ledger), None
        file = garbled(as_file(damaged(sample, random), name, random), random)
        with suppress(FormatError, LimitError):
            report = repo.import_file(
                file,
                format=random.choice([name, None]),
                branches=random.random() < 0.5,
                backups=True,
            )
        added = [e for e in report.imported if "ledger" not in e.title] if report else []
        outcomes[stored := bool(added)] += 1
        assert (rows_of(repo, but=ledger) != before) == stored, number
        if stored:
            use(repo, tmp_path, random)


def test_the_spend_of_a_damaged_session_is_restored_and_only_once(root, owner):
    repo, backup = root.for_owner(owner), own_files.__wrapped__()[0]  # Calls that are new here.
    broken = [line | {"message": 1} if "message" in line else line for line in backup]
    report = repo.import_file(jsonl(*broken), format="chatledger")
    assert [entry.title for entry in report.imported] == ["(the owner's ledger)"]
    assert len(report.failed) == 1
    [total] = repo.usage()
    assert total.total_tokens > 0
    assert repo.import_file(jsonl(*backup), format="chatledger").imported
    assert repo.usage() == [total]


def test_a_damaged_history_file_replaces_a_session_or_changes_nothing(
    root, rows_of, backend, owner, tmp_path
):
    random, outcomes = seeded(backend), Counter()
    for number in rounds(outcomes):
        repo, sample = root.for_owner(f"{owner}-{number}"), random.choice(samples("history"))
        repo.import_history(jsonl(sample), key="chat")
        before, session = rows_of(repo), None
        file = garbled(jsonl(damaged(sample, random)), random)
        with suppress(FormatError, LimitError):
            session = repo.import_history(file, into="chat", replace=random.random() < 0.5)
        outcomes[stored := bool(session)] += 1
        assert (rows_of(repo) != before) == stored, number
        if stored:
            use(repo, tmp_path, random)


@pytest.mark.parametrize("counter", ["version", "last_position", "last_message_id"])
def test_a_backup_whose_counter_could_not_go_on_is_refused(root, owner, counter):
    lines = copy.deepcopy(own_files()[0])
    lines[1]["session"][counter] = 2**63 - 1
    [failure] = root.for_owner(owner).import_file(jsonl(*lines), format="chatledger").failed
    assert counter in failure.reason


@pytest.mark.parametrize("is_last_far", [False, True])
def test_a_gap_in_a_backups_positions_is_not_walked(root, owner, is_last_far):
    source, target = root.for_owner(owner), root.for_owner(f"{owner}-restored")
    source.append(source.create_session(key="chat").session_id, user("near"), user("far"))
    backup = exported(source, "chatledger", encrypt=False)
    lines = [json.loads(line) for line in backup.splitlines()]
    lines[1]["session"]["last_position"] = 2**50
    if is_last_far:
        lines[3]["message"]["position"] = 2**49
    assert target.import_file(jsonl(*lines), format="chatledger").imported
    target.append("chat", user("beyond"))
    for _ in ("from the rows", "from the index"):
        for word in "near", "far", "beyond":
            assert target.recall(word, roles=["user", "system"])[0].message.text == word
            assert [hit.message.text for hit in target.search(word).items] == [word]
        target.update_index()
    assert target.update_index() == 0


@pytest.mark.parametrize("mark", [{"last": []}, {"last": "b", "as_of": "then"}])
def test_a_damaged_note_of_an_earlier_import_fails_only_that_chat(root, owner, mark):
    source, target = root.for_owner(owner), root.for_owner(f"{owner}-restored")
    source.import_file(array(chatgpt("ab")))
    lines = [
        json.loads(line) for line in exported(source, "chatledger", encrypt=False).splitlines()
    ]
    lines[1]["session"]["extras"]["import"] = mark
    target.import_file(jsonl(*lines), format="chatledger")
    assert counts(target.import_file(array(chatgpt("ax"), chatgpt("ab", id="c2")))) == (1, 0, 1)


@on_mariadb
def test_a_session_too_large_for_mariadb_is_refused_alone(root, url, owner):
    [[limit]] = execute(url, "SELECT @@max_allowed_packet")
    repo, large = root.for_owner(owner), "x" * limit
    report = repo.import_file(jsonl(request("a", tools=[{"name": large}]), request("b")))
    assert counts(report) == (1, 0, 1)
    assert "max_allowed_packet" in report.failed[0].reason
    session = report.imported[0].session_id
    for write in (
        lambda: repo.get_or_create_session("new", metadata={"note": large}),
        lambda: repo.update_session(session, title=large),
        lambda: repo.fork_session(session, title=large),
        lambda: repo.import_history(jsonl(history("a") | {"x": large}), into=session, replace=True),
    ):
        with pytest.raises(LimitError, match="max_allowed_packet"):
            write()
