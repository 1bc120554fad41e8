"""Backups: complete, consistent, and readable for good."""

import io
import json
import random
import threading
from collections import ChainMap
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import select

from chatledger import (
    ChatMessage,
    FormatError,
    ImagePart,
    ImportLimits,
    InvalidInputError,
    Message,
    OpaquePart,
    Repository,
    TextPart,
    ToolCall,
    Usage,
)
from chatledger.db import schema as tables
from chatledger.models.messages import PART_TYPES, Breakdown
from chatledger.transfer import backups as backup
from tests.databases import BACKENDS, new_database, plain_engine
from tests.transfer.samples import counts, exported, jsonl, restored, texts, zipped

# As each version wrote them. Never edit these: add samples for each new version.
EVERY_FIELD = [
    Path(__file__).with_name(f"backup_version_{n}.jsonl").read_bytes() for n in (1, 2, 3)
]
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


def kept(table):
    """A restore counts as a write."""
    return [column for column in table.c if column.name not in ("written_at", "edition")]


def rows(url):
    with plain_engine(url).connect() as connection:
        return [
            connection.execute(select(*kept(table)).order_by(*table.primary_key)).all()
            for table in (
                tables.sessions,
                tables.messages,
                tables.asides,
                tables.state,
                tables.spend,
            )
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
            assert counts(repo.import_file(io.BytesIO(data), all_owners=True)) == (16, 0, 0)
            assert counts(repo.import_file(io.BytesIO(data), all_owners=True)) == (0, 16, 0)
            assert rows(url) == rows(source)
            data = exported(repo, "chatledger", all_owners=True)
            assert data == first


def test_a_restored_session_can_be_searched_continued_and_rewound(root, local):
    fill(local)
    root.enable_search_index()
    repo = root.for_owner("new")
    repo.import_file(io.BytesIO(exported(local, "chatledger")), format="chatledger")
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


@pytest.mark.parametrize("sample", EVERY_FIELD, ids=["version 1", "version 2", "version 3"])
def test_every_field_is_read_and_written(root, sample):
    repo = root.for_owner("ada")
    repo.import_file(io.BytesIO(sample), format="chatledger")
    written = exported(repo, "chatledger").splitlines()
    assert list(map(json.loads, written[1:])) == list(map(json.loads, sample.splitlines()[1:]))


def test_what_an_old_backup_counted_stays_counted_once(root):
    repo = root.for_owner("new")
    counted = EVERY_FIELD[1].replace(b'"inherited":true,', b"")
    for _ in range(2):
        repo.import_file(io.BytesIO(counted), format="chatledger")
        repo.purge_session(7)
    assert [(t.messages, t.total_tokens, t.cost) for t in repo.usage()] == [(1, 50, 0.25)]


def test_a_new_column_field_or_part_needs_a_new_version_and_sample():
    lines = ChainMap(*map(json.loads, EVERY_FIELD[-1].splitlines()))
    session, message = lines["session"], lines["message"]
    assert lines["chatledger_backup"] == backup.VERSION
    assert {*lines["aside"], "owner", "session_id"} == set(tables.asides.c.keys())
    local = "indexed", "indexed_through", "written_at", "edition"
    assert {*session, *local} == set(tables.sessions.c.keys())
    assert {*lines["run"], "owner", "session_id"} == set(tables.runs.c.keys())
    assert {*lines["spend"], "owner", "day", "fold"} == {*tables.spend.c.keys(), "receipts"}
    stored = {*Message.model_fields, "tiebreak", "kept_through", "uploads"} - {"variants"}
    assert {*message, "owner", "session_id"} == stored
    assert set(message["breakdown"]) == set(Breakdown.model_fields)
    pieces = [*message["parts"], *message["tool_calls"]]
    by_reference = {"media_id", "size"}  # A backup holds the bytes.
    fields = [kind.model_fields.keys() - by_reference for kind in (*PART_TYPES, ToolCall)]
    assert list(map(set, pieces)) == fields


def test_an_owner_with_only_state_is_saved_and_a_restore_keeps_newer_values(local, root):
    local.for_owner("ann").set_state(None, {f"n{n}": n for n in range(120)})
    root.for_owner("ann").set_state(None, {"n0": "newer"})
    report = restored(root, exported(local, "chatledger", all_owners=True), all_owners=True)
    assert "1 of its values are stored, and differ" in report.failed[0].reason
    assert root.for_owner("ann").get_state(None) == {f"n{n}": n or "newer" for n in range(120)}


def test_a_later_version_is_refused(local):
    with pytest.raises(FormatError, match="version 4 needs a later chatledger"):
        local.import_file(jsonl({"chatledger_backup": 4}), format="chatledger")


def test_several_owners_need_all_owners(local):
    for owner in "ab":
        local.for_owner(owner).create_session()
    data = exported(local, "chatledger", all_owners=True)
    with pytest.raises(FormatError, match="all_owners"):
        local.import_file(io.BytesIO(data), format="chatledger")
    assert not local.list_sessions().items


def test_a_backup_cut_anywhere_is_noticed_and_gives_no_half_session(local):
    for size in range(40, len(VERSION_1) - 1, 13):
        owner = local.for_owner(str(size))
        try:
            reasons = [
                entry.reason
                for entry in owner.import_file(
                    io.BytesIO(VERSION_1[:size]), format="chatledger"
                ).failed
            ]
        except FormatError as error:
            reasons = [str(error)]
        assert "truncated" in reasons[-1]
        assert not owner.list_sessions().items or texts(owner, "k") == ["gist", "new"]


def test_a_lost_line_spoils_only_its_session(local):
    for key in "ab":
        local.append(local.create_session(key=key).session_id, user("1"), user("2"))
    lines = exported(local, "chatledger").splitlines()
    report = local.for_owner("new").import_file(jsonl(*lines[:2], *lines[3:]), format="chatledger")
    assert [entry.key for entry in report.imported] == ["b"]
    assert [(entry.key, entry.reason) for entry in report.failed] == [
        ("a", "some of the session's messages are missing")
    ]


def test_damage_that_takes_the_start_of_the_last_session_is_reported_too(local):
    for key in "ab":
        local.append(local.create_session(key=key).session_id, user("1"))
    lines = exported(local, "chatledger").splitlines()
    report = local.for_owner("new").import_file(
        jsonl(*lines[:2], b"{", *lines[5:]), format="chatledger"
    )
    assert report.failed[-1].reason == "some sessions are missing"


def test_a_later_backup_neither_deletes_a_session_nor_passes_for_imported(local):
    def restore(owner, data):
        report = local.for_owner(owner).import_file(io.BytesIO(data), format="chatledger")
        return counts(report), [entry.reason for entry in report.skipped]

    local.create_session(key="s")
    first = exported(local, "chatledger")
    local.delete_session("s")
    deleted = exported(local, "chatledger")
    local.restore_session("s")
    local.append("s", user("new"))
    third = exported(local, "chatledger")
    restore("a", first)
    restore("b", deleted)
    assert restore("a", deleted) == restore("b", third) == ((0, 0, 1), [])
    assert restore("b", first) == ((0, 1, 0), ["a later version of it is stored"])


def test_a_session_of_any_size_is_restored(repo, local):
    local.append(local.create_session(key="s").session_id, *[user("x" * 5000)] * 450)
    data = exported(local, "chatledger")
    repo.import_file(
        io.BytesIO(data), format="chatledger", limits=ImportLimits(conversation_bytes=1000)
    )
    assert exported(repo, "chatledger").splitlines()[2:] == data.splitlines()[2:]


def test_a_later_backup_adds_to_a_session_but_never_overwrites_it(repo, local):
    local.create_session(key="s")
    for text in "ab":
        [last] = local.append("s", user(text))
        [entry] = repo.import_file(
            io.BytesIO(exported(local, "chatledger")), format="chatledger"
        ).imported
        assert entry.messages == 1
    local.update_message("s", last.message_id, content="c")
    [failure] = repo.import_file(
        io.BytesIO(exported(local, "chatledger")), format="chatledger"
    ).failed
    assert "differs" in failure.reason
    assert texts(repo, "s") == ["a", "b"]


def test_a_session_that_is_written_meanwhile_is_saved_as_of_one_moment(meanwhile, local):
    repo, reader = meanwhile
    repo.append(repo.create_session(key="s").session_id, user("first"))
    restored(local, exported(reader(lambda: repo.append("s", user("late"))), "chatledger"))
    local.append("s", user("next"))
    assert texts(local, "s") == ["first", "late", "next"]


def test_a_session_whose_purge_has_begun_is_left_out(tmp_path):
    with Repository(url := f"sqlite:///{tmp_path}/db") as repo:
        repo.upgrade()
        repo.create_session()
        with plain_engine(url).begin() as connection:
            connection.execute(tables.sessions.update().values(deleted_at=-1))
        data = exported(repo, "chatledger")
        assert counts(repo.import_file(io.BytesIO(data), format="chatledger")) == (0, 0, 0)


def test_an_upload_that_is_a_backup_is_restored_only_on_request(local, tmp_path):
    theirs, ann = local.for_owner("theirs"), local.for_owner("ann")
    theirs.set_state(None, {"plan": "enterprise"})
    theirs.create_session(key="s")
    (tmp_path / "b.jsonl").write_bytes(data := exported(theirs, "chatledger"))
    for upload in io.BytesIO(data), tmp_path, zipped({"conversations.json": io.BytesIO(data)}):
        with pytest.raises(FormatError, match='only with format="chatledger"'):
            ann.import_file(upload)
    assert (ann.get_state(None), ann.list_sessions().items) == ({}, [])
    assert counts(ann.import_file(tmp_path, backups=True)) == (2, 0, 0)
    assert counts(ann.import_file(tmp_path, backups=True)) == (0, 2, 0)


def test_a_second_restore_adds_new_state_and_reports_state_that_differs(repo, local):
    def save(**state):
        local.set_state("s", state)
        return exported(local, "chatledger")

    local.create_session(key="s")
    first, second = save(a=1), save(b=b"\0")
    outcomes = [counts(restored(repo, data)) for data in (first, second, second, first)]
    assert outcomes == [(1, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 0)]
    for changed in save(a=2, c=3), save(a=None):
        assert "its state differs" in restored(repo, changed).failed[0].reason
        assert repo.get_state("s") == {"a": 1, "b": b"\0"}


def test_a_restore_that_adds_anything_ends_idleness(local, clock):
    source, target = local.for_owner("a"), local.for_owner("b")
    source.create_session(key="s")
    for write in (
        lambda: 0,
        lambda: source.append("s", user("a")),
        lambda: source.set_state("s", {"a": 1}),
    ):
        write()
        clock.now += 10_000
        assert restored(target, exported(source, "chatledger")).imported
        assert target.purge(idle_for=timedelta(seconds=5)).sessions == 0


def test_a_restore_does_not_bring_back_what_was_redacted(local):
    source, target = local.for_owner("a"), local.for_owner("b")
    [message] = source.append(source.create_session(key="s").session_id, user("4111 1111"))
    restored(target, exported(source, "chatledger"))
    target.redact_message("s", message.message_id)
    for _ in range(3):  # The backup's version is lower, the same, and higher.
        assert not restored(target, exported(source, "chatledger")).imported
        source.append("s", user("more"), state={"copy": "4111 1111"})
    assert b"4111 1111" not in exported(target, "chatledger")


def test_damaged_bytes_in_state_are_refused(local):
    local.for_owner("a").set_state(None, {"n": b"secret"})
    data = exported(local.for_owner("a"), "chatledger").replace(b"c2VjcmV0", b"c2Vj!!!!")
    assert "damaged" in restored(local.for_owner("b"), data).failed[0].reason


def test_the_limit_on_messages_does_not_hold_for_a_backup(local):
    for key, count in ("long", 3), ("short", 2):
        local.append(local.create_session(key=key).session_id, *[user("a")] * count)
    data, target = exported(local, "chatledger"), local.for_owner("new")
    report = restored(target, data, limits=ImportLimits(max_messages=2))
    assert (counts(report), texts(target, "long")) == ((2, 0, 0), ["a"] * 3)


def test_a_second_restore_gives_a_run_its_end_and_never_takes_it_back(repo, local):
    local.create_session(key="s")
    with local.start_run("s") as run:
        run.append(user("q"))
        during = exported(local, "chatledger")
    after = exported(local, "chatledger")
    restored(repo, during)
    assert counts(restored(repo, after)) == (1, 0, 0)
    assert counts(restored(repo, during)) == counts(restored(repo, after)) == (0, 1, 0)
    assert [run.status for run in repo.list_runs("s").items] == ["complete"]


@pytest.mark.parametrize("added", [1, 3])
def test_a_session_that_went_on_in_both_databases_is_not_taken_for_restored(repo, local, added):
    local.create_session(key="s")
    restored(repo, exported(local, "chatledger"))
    local.append("s", *[Message(role="user", content="there", created_at=5)] * added)
    for text in "ab":
        repo.append("s", user(text))
    assert "differs" in restored(repo, exported(local, "chatledger")).failed[0].reason
    assert texts(repo, "s") == ["a", "b"]


def test_a_backup_does_not_pass_over_owners_who_have_only_spend(empty_url):
    with Repository(empty_url) as whole:
        whole.upgrade()
        whole.for_owner("ann").record_usage(Usage(prompt_tokens=3), model="m")
        with pytest.raises(InvalidInputError, match="other owners"):
            exported(whole, "chatledger")


def everyones(repo):
    found = repo.list_sessions(owner_prefix="").items
    return sorted((texts(repo.for_owner(s.owner), s.session_id)[0], s.owner, s.key) for s in found)


def test_sessions_that_swap_owners_during_a_backup_are_each_restored_once(root, empty_url, local):
    for owner in "ann", "visitor":
        root.for_owner(owner).create_session(key="k")
        root.for_owner(owner).append("k", user(f"by {owner}"))

    def sign_in(done, total):
        if done == 1:
            with Repository(empty_url) as other:
                other.move_session("k", from_owner="ann", to_owner="zoe")
                other.move_session("k", from_owner="visitor", to_owner="ann")

    with pytest.warns(match="took another's key"):
        data = exported(root, "chatledger", all_owners=True, progress=sign_in)
    assert counts(restored(local, data, all_owners=True)) == (2, 0, 0)
    assert everyones(local) == [("by ann", "ann", "k"), ("by visitor", "ann", None)]


def test_a_backup_under_random_moves_holds_each_session_once(empty_url):
    with Repository(empty_url, media="database") as root:
        root.upgrade()
        photo = ImagePart(data="QUJD" * 5000, mime_type="image/png")
        places = {f"{number:02}": "abc"[number % 3] for number in range(12)}
        for key, owner in places.items():
            root.for_owner(owner).create_session(key=key)
            root.for_owner(owner).append(key, user(key), ChatMessage(role="user", parts=[photo]))
        chance, over, moved = random.Random(1), threading.Event(), threading.Semaphore(0)

        def traffic():
            while not over.is_set():
                key, owner = chance.choice([*places]), chance.choice("abcd")
                root.move_session(key, from_owner=places[key], to_owner=owner)
                places[key] = owner
                root.for_owner(owner).append(key, user("more"))
                moved.release()

        def await_a_move(done, total):
            assert moved.acquire(timeout=60)

        (thread := threading.Thread(target=traffic)).start()
        try:
            saved = [
                exported(root, "chatledger", all_owners=True, progress=await_a_move)
                for _ in range(3)
            ]
        finally:
            over.set()
            thread.join()
    for data in saved:
        with Repository("sqlite://") as target:
            target.upgrade()
            assert counts(restored(target, data, all_owners=True)) == (12, 0, 0)
            assert [(text, key) for text, _, key in everyones(target)] == [(k, k) for k in places]


def test_a_later_backup_replaces_state_that_only_restores_have_written(repo, local):
    local.create_session(key="s")
    for number, state in enumerate([{"a": 1, "b": 1}, {"a": 2, "b": None}, {"a": None, "c": 3}]):
        local.append("s", user(str(number)), state=state)
        assert counts(restored(repo, exported(local, "chatledger"))) == (1, 0, 0)
        assert repo.get_state("s") == local.get_state("s")


@pytest.mark.parametrize("change", [{"a": "mine"}, {"mine": 1}])
@pytest.mark.parametrize("how", ["set_state", "append"])
def test_a_later_backup_spares_state_that_was_set_in_the_target(repo, local, clock, change, how):
    local.append(local.create_session(key="s").session_id, user("1"), state={"a": 1})
    restored(repo, exported(local, "chatledger"))
    repo.set_state("s", change) if how == "set_state" else repo.append("s", state=change)
    for text in "23":
        local.append("s", user(text), state={"a": 1, "b": 2})
    [failure] = restored(repo, exported(local, "chatledger")).failed
    assert "its state differs" in failure.reason
    assert (repo.get_state("s"), texts(repo, "s")) == ({"a": 1} | change, ["1"])


@pytest.mark.parametrize("key", ["shared", "mine"])
def test_a_later_backup_spares_the_runs_of_the_target(repo, local, key):
    local.record_run(local.create_session(key="s").session_id, "shared")
    restored(repo, exported(local, "chatledger"))
    repo.record_run("s", key, status="failed", error="here")
    local.append("s", user("1"), run=local.record_run("s", "theirs"))
    assert len(restored(repo, exported(local, "chatledger")).failed) == (key == "mine")
    assert {run.key: run.error for run in repo.list_runs("s").items}[key] == "here"


def test_an_owners_state_that_a_backup_lacks_is_kept_and_reported(repo, local):
    local.set_state(None, {"a": 1})
    restored(repo, exported(local, "chatledger"))
    local.set_state(None, {"a": None, "b": 2})
    report = restored(repo, exported(local, "chatledger"))
    assert (counts(report), repo.get_state(None)) == ((1, 1, 0), {"a": 1, "b": 2})
    assert "lacks 1 of the stored values" in report.skipped[0].reason
