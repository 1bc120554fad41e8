"""Backups: complete, consistent, and readable for good."""

import io
import json
from collections import ChainMap
from pathlib import Path

import pytest
from sqlalchemy import select

from chatledger import (
    ChatMessage,
    FormatError,
    ImagePart,
    ImportLimits,
    Message,
    OpaquePart,
    Repository,
    TextPart,
    ToolCall,
)
from chatledger.db import schema as tables
from chatledger.models.messages import PART_TYPES
from chatledger.transfer import backups as backup
from tests.databases import BACKENDS, new_database, plain_engine
from tests.transfer.samples import counts, exported, jsonl, texts

# As each version wrote them. Never edit these: add samples for each new version.
EVERY_FIELD = [Path(__file__).with_name(f"backup_version_{n}.jsonl").read_bytes() for n in (1, 2)]
VERSION_1 = b"""{"chatledger_backup":1,"owners":1}
{"session":{"session_id":7,"owner":"ada","key":"k","title":"T","metadata":{"a":1},"version":3,\
"created_at":5,"updated_at":9,"activity":9001,"last_position":2,"last_message_id":12,\
"compacted_at":8,"edited_through":2}}
{"message":{"role":"user","content":"old","message_id":10,"position":1,"created_at":5,\
"updated_at":5,"compacted_at":8}}
{"message":{"role":"system","content":"gist","message_id":12,"position":1,"is_summary":true,\
"created_at":8,"updated_at":8,"tiebreak":1}}
{"message":{"role":"assistant","parts":[{"text":"new","type":"text"}],"tool_calls":[{"id":"c",\
"name":"f","arguments":"{"}],"message_id":11,"position":2,"created_at":6,"updated_at":6}}
{"messages":3}
{"sessions":1}
"""


def user(text):
    return ChatMessage(role="user", content=text)


def fill(repo):
    deep = json.loads("[" * 99 + "]" * 99)
    repo.create_session(
        2**63 - 1, key="k ", title="T\0", provider=3, metadata={"z": 0.1, "a": deep}
    )
    parts = [TextPart(), ImagePart(data="", mime_type=""), OpaquePart(provider="p", data={})]
    _, second, third, fourth = repo.append(
        "k ",
        Message(
            role="user", content="needle\0\ufdd0", key="m", message_id=5, metadata={"n": 10**30}
        ),
        Message(role="assistant", parts=parts, prompt_tokens=3, extras={"x": {"y": None}}),
        Message(role="user", content="third"),
        Message(role="assistant", status="streaming", tool_calls=[ToolCall(arguments="{")]),
    )
    repo.update_message("k ", third.message_id, content="edited")
    repo.compact_messages("k ", "one", before=third.message_id)
    repo.compact_messages("k ", "two", before=third.message_id)
    repo.delete_message("k ", fourth.message_id)
    repo.branch("k ", second.message_id)
    repo.append("k ", Message(role="assistant", cost="0.5"), state={"a": b"\0", "b": {"c": 1}})
    repo.switch_variant("k ", second.message_id)
    repo.delete_session(repo.fork_session("k ", at=second.message_id).session_id)
    repo.create_session()


def rows(url):
    with plain_engine(url).connect() as connection:
        return [
            connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in (tables.sessions, tables.messages, tables.asides, tables.state)
        ]


def test_a_backup_passes_through_every_database_unchanged(tmp_path):
    source = f"sqlite:///{tmp_path}/source.db"
    with Repository(source) as repo:
        repo.upgrade()
        for owner in "", "a", "A", "é":
            fill(repo.for_owner(owner))
        first = data = exported(repo, "chatledger", all_owners=True)
    for backend in BACKENDS:
        with new_database(backend, tmp_path) as url, Repository(url) as repo:
            repo.upgrade()
            assert counts(repo.import_file(io.BytesIO(data), all_owners=True)) == (12, 0, 0)
            assert counts(repo.import_file(io.BytesIO(data), all_owners=True)) == (0, 12, 0)
            assert rows(url) == rows(source)
            data = exported(repo, "chatledger", all_owners=True)
            assert data == first


def test_a_restored_session_can_be_searched_continued_and_rewound(root, local):
    fill(local)
    root.enable_search_index()
    repo = root.for_owner("new")
    repo.import_file(io.BytesIO(exported(local, "chatledger")))
    assert [hit.message.text for hit in repo.search("edited").items] == ["edited"]
    repo.append("k ", user("more"))
    assert texts(repo, "k ") == ["two", "edited", "more"]
    repo.rewind("k ", 5)
    assert texts(repo, "k ") == ["needle\0\ufdd0"]


def test_version_1_is_read(local):
    local.import_file(io.BytesIO(VERSION_1), all_owners=True)
    assert texts(local.for_owner("ada"), "k") == ["gist", "new"]
    assert (
        exported(local, "chatledger", all_owners=True).splitlines()[1:]
        == VERSION_1.splitlines()[1:]
    )


@pytest.mark.parametrize("sample", EVERY_FIELD, ids=["version 1", "version 2"])
def test_every_field_is_read_and_written(repo, sample):
    repo.import_file(io.BytesIO(sample))
    expected = sample.replace(b'"ada"', json.dumps(repo.owner).encode())
    written = exported(repo, "chatledger").splitlines()
    assert list(map(json.loads, written[1:])) == list(map(json.loads, expected.splitlines()[1:]))


def test_a_new_column_field_or_part_needs_a_new_version_and_sample():
    lines = ChainMap(*map(json.loads, EVERY_FIELD[-1].splitlines()))
    session, message = lines["session"], lines["message"]
    assert lines["chatledger_backup"] == backup.VERSION
    assert {*lines["aside"], "owner", "session_id"} == set(tables.asides.c.keys())
    assert {*session, "indexed"} == set(tables.sessions.c.keys())
    assert {*message, "owner", "session_id"} == {*Message.model_fields, "tiebreak"} - {"variants"}
    pieces = [*message["parts"], *message["tool_calls"]]
    by_reference = {"media_id", "size"}  # A backup holds the bytes.
    fields = [kind.model_fields.keys() - by_reference for kind in (*PART_TYPES, ToolCall)]
    assert list(map(set, pieces)) == fields


def test_an_owner_with_only_state_is_saved_and_a_restore_keeps_newer_values(local, root):
    local.for_owner("ann").set_state(None, {f"n{n}": n for n in range(120)})
    root.for_owner("ann").set_state(None, {"n0": "newer"})
    root.import_file(io.BytesIO(exported(local, "chatledger", all_owners=True)), all_owners=True)
    assert root.for_owner("ann").get_state(None) == {f"n{n}": n or "newer" for n in range(120)}


def test_a_later_version_is_refused(local):
    with pytest.raises(FormatError, match="version 3 needs a later chatledger"):
        local.import_file(jsonl({"chatledger_backup": 3}))


def test_several_owners_need_all_owners(local):
    for owner in "ab":
        local.for_owner(owner).create_session()
    data = exported(local, "chatledger", all_owners=True)
    with pytest.raises(FormatError, match="all_owners"):
        local.import_file(io.BytesIO(data))
    assert not local.list_sessions().items


def test_a_backup_cut_anywhere_is_noticed_and_gives_no_half_session(local):
    for size in range(40, len(VERSION_1) - 1, 13):
        owner = local.for_owner(str(size))
        try:
            reasons = [
                entry.reason for entry in owner.import_file(io.BytesIO(VERSION_1[:size])).failed
            ]
        except FormatError as error:
            reasons = [str(error)]
        assert "truncated" in reasons[-1]
        assert not owner.list_sessions().items or texts(owner, "k") == ["gist", "new"]


def test_a_lost_line_spoils_only_its_session(local):
    for key in "ab":
        local.append(local.create_session(key=key).session_id, user("1"), user("2"))
    lines = exported(local, "chatledger").splitlines()
    report = local.for_owner("new").import_file(jsonl(*lines[:2], *lines[3:]))
    assert [entry.key for entry in report.imported] == ["b"]
    assert [(entry.key, entry.reason) for entry in report.failed] == [
        ("a", "some of the session's messages are missing")
    ]


def test_damage_that_takes_the_start_of_the_last_session_is_reported_too(local):
    for key in "ab":
        local.append(local.create_session(key=key).session_id, user("1"))
    lines = exported(local, "chatledger").splitlines()
    report = local.for_owner("new").import_file(jsonl(*lines[:2], b"{", *lines[5:]))
    assert report.failed[-1].reason == "some sessions are missing"


def test_a_later_backup_neither_deletes_a_session_nor_passes_for_imported(local):
    def restore(owner, data):
        report = local.for_owner(owner).import_file(io.BytesIO(data))
        return counts(report), [entry.reason for entry in report.skipped]

    local.create_session(key="s")
    first = exported(local, "chatledger")
    local.delete_session("s")
    deleted = exported(local, "chatledger")
    local.restore_session("s")
    local.append("s", user("new"))
    restore("a", first)
    restore("b", deleted)
    assert restore("a", deleted) == restore("b", exported(local, "chatledger")) == ((0, 0, 1), [])
    assert restore("b", first) == ((0, 1, 0), ["a later version of it is stored"])


def test_a_session_of_any_size_is_restored(repo, local):
    local.append(local.create_session(key="s").session_id, *[user("x" * 5000)] * 450)
    data = exported(local, "chatledger")
    repo.import_file(io.BytesIO(data), limits=ImportLimits(conversation_bytes=1000))
    assert exported(repo, "chatledger").splitlines()[2:] == data.splitlines()[2:]


def test_a_later_backup_adds_to_a_session_but_never_overwrites_it(repo, local):
    local.create_session(key="s")
    for text in "ab":
        [last] = local.append("s", user(text))
        [entry] = repo.import_file(io.BytesIO(exported(local, "chatledger"))).imported
        assert entry.messages == 1
    local.update_message("s", last.message_id, content="c")
    [failure] = repo.import_file(io.BytesIO(exported(local, "chatledger"))).failed
    assert "differs" in failure.reason
    assert texts(repo, "s") == ["a", "b"]


def test_a_session_that_is_written_meanwhile_is_saved_as_of_one_moment(url, local, monkeypatch):
    pages = backup.pages

    def interrupted(scope, which, *, locked):
        if not locked:
            repo.append("s", user("late"))
        return pages(scope, which, locked=locked)

    monkeypatch.setattr(backup, "pages", interrupted)
    with Repository(url) as database:
        repo = database.for_owner("written meanwhile")
        repo.create_session(key="s")
        local.import_file(io.BytesIO(exported(repo, "chatledger")))
    local.append("s", user("next"))
    assert texts(local, "s") == ["late", "next"]


def test_a_session_whose_purge_has_begun_is_left_out(tmp_path):
    with Repository(url := f"sqlite:///{tmp_path}/db") as repo:
        repo.upgrade()
        repo.create_session()
        with plain_engine(url).begin() as connection:
            connection.execute(tables.sessions.update().values(deleted_at=-1))
        data = exported(repo, "chatledger")
        assert counts(repo.import_file(io.BytesIO(data))) == (0, 0, 0)
