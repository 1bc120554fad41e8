"""Importing again: the same file, a later export, and after work in the session."""

import json
from datetime import timedelta
from functools import partial

import pytest

from chatledger import ChatMessage
from tests.transfer import upgraded
from tests.transfer.samples import array, chatgpt, counts, exported, history, jsonl, request, texts

KEY = "chatgpt:c1"


def test_the_same_file_changes_nothing(repo):
    records = chatgpt("ab", "ac"), request("Hi"), request("Hi"), history("x")
    assert counts(repo.import_file(jsonl(*records), branches=True)) == (5, 0, 0)
    before = exported(repo, "chatledger", encrypt=False)
    assert counts(repo.import_file(array(*records), branches=True)) == (0, 5, 0)
    assert exported(repo, "chatledger", encrypt=False) == before


def test_a_run_that_was_stopped_is_resumed(local):
    def stop(done, total):
        raise KeyboardInterrupt

    lines = [request("same")] * 3
    with pytest.raises(KeyboardInterrupt):
        local.import_file(jsonl(*lines), progress=stop)
    assert counts(local.import_file(jsonl(*lines))) == (2, 1, 0)


def test_a_later_export_adds_what_is_new_and_an_earlier_one_nothing(repo):
    repo.import_file(array(chatgpt("ab")))
    [entry] = repo.import_file(array(chatgpt("abcd"))).imported
    assert entry.messages == 2
    assert counts(repo.import_file(array(chatgpt("ab")))) == (0, 1, 0)
    assert texts(repo, KEY) == list("abcd")


def test_what_was_deleted_purged_compacted_or_added_stays_so(repo):
    repo.import_file(array(chatgpt("abcd")))
    _, _, c, d = repo.list_messages(KEY)
    repo.compact_messages(KEY, "summary", before=c.message_id)
    repo.delete_message(KEY, d.message_id)
    repo.purge(deleted_for=timedelta(0))
    repo.append(KEY, ChatMessage(role="assistant", content="mine"))
    assert counts(repo.import_file(array(chatgpt("abcd")))) == (0, 1, 0)
    repo.import_file(array(chatgpt("abcde")))
    assert texts(repo, KEY) == ["summary", "c", "mine"]
    place = repo.list_variants(KEY, repo.list_messages(KEY)[-1].message_id)
    assert [message.text for message in place] == ["mine", "e"]


def test_a_session_whose_last_message_was_deleted_still_grows(local):
    local.import_file(array(chatgpt("ab")))
    local.delete_message(KEY, local.list_messages(KEY)[1].message_id)
    local.import_file(array(chatgpt("abcd")))
    assert texts(local, KEY) == list("acd")


def test_a_deleted_session_stays_deleted(repo):
    repo.import_file(array(chatgpt("ab")))
    repo.delete_session(KEY)
    [entry] = repo.import_file(array(chatgpt("ax", "abc")), branches=True).skipped
    assert entry.reason == "its session was deleted"
    assert not repo.list_sessions().items


@pytest.mark.parametrize("variants", [None, False])
def test_a_session_follows_its_user_to_another_branch_and_back(repo, variants):
    take = partial(repo.import_file, variants=variants)
    first = chatgpt("abcd", updated=1_700_000_100)
    take(array(first))
    take(array(chatgpt("abcd", "abxy", updated=1_700_000_200)))
    assert texts(repo, KEY) == list("abxy")
    assert counts(take(array(first))) == (0, 1, 0)
    take(array(chatgpt("abxy", "abcde", updated=1_700_000_300)))
    assert texts(repo, KEY) == list("abcde")


def test_another_branch_becomes_a_variant_where_the_session_was_continued(repo):
    repo.import_file(array(chatgpt("abcd")))
    repo.delete_message(KEY, repo.list_messages(KEY)[0].message_id)
    repo.append(KEY, ChatMessage(role="user", content="mine"))
    for path in "abx", "abxy":
        assert repo.import_file(array(chatgpt("abcd", path))).imported[0].messages == 1
    assert texts(repo, KEY) == [*"bcd", "mine"]
    repo.switch_variant(KEY, repo.get_messages(KEY, ["y"])[0].message_id)
    assert texts(repo, KEY) == list("bxy")


def test_other_branches_are_forks_on_request_and_grow_too(repo):
    assert counts(repo.import_file(array(chatgpt("abcd", "abx", current="d")))) == (1, 0, 0)
    [entry] = repo.import_file(array(chatgpt("abcd", "abx", current="d")), branches=True).imported
    repo.import_file(array(chatgpt("abcd", "abxy", current="d")), branches=True)
    fork, b = repo.get_session(entry.session_id), repo.list_messages(KEY)[1]
    assert texts(repo, fork.session_id) == list("abxy")
    assert (fork.forked_from_session_id, fork.forked_from_message_id) == (
        b.session_id,
        b.message_id,
    )


def test_a_key_of_the_hosts_own_is_left_alone_and_nothing_of_the_chat_is_stored(repo):
    repo.create_session(key=f"{KEY}/first")
    [failure] = repo.import_file(array(chatgpt("ab", "ax")), branches=True).failed
    assert "was not imported" in failure.reason
    assert len(repo.list_sessions().items) == 1


def test_a_later_history_file_continues_its_session_and_another_chat_does_not(repo):
    [entry] = repo.import_file(array(history("a"))).imported
    repo.import_file(array(history("a", "b")))
    assert counts(repo.import_file(array(history("a")))) == (0, 1, 0)
    [other] = repo.import_file(array(history("a", "z"))).imported
    assert texts(repo, entry.session_id) == list("aAbB")
    assert texts(repo, other.session_id) == list("aAzZ")


def test_history_files_of_one_folder_are_separate_even_if_they_start_alike(local, tmp_path):
    for name, prompts in {"1": "a", "2": "ab", "3": "ab"}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(history(*prompts)))
    assert counts(local.import_file(tmp_path)) == (3, 0, 0)
    assert counts(local.import_file(tmp_path)) == (0, 3, 0)


def test_what_the_first_release_imported_is_not_added_again(repo):
    assert counts(repo.import_file(upgraded.BACKUP, format="chatledger")) == (8, 0, 0)
    before = exported(repo, "chatledger", encrypt=False)
    reports = [repo.import_file(file, branches=True) for file in upgraded.files()]
    assert list(map(counts, reports)) == [(0, 2, 0), (0, 6, 0)]
    assert exported(repo, "chatledger", encrypt=False) == before


def test_what_the_second_release_imported_is_not_added_again(repo):
    assert counts(repo.import_file(upgraded.LATER_BACKUP, format="chatledger")) == (6, 0, 0)
    before = exported(repo, "chatledger", encrypt=False)
    assert counts(repo.import_file(upgraded.later_file(), variants=True)) == (0, 6, 0)
    assert exported(repo, "chatledger", encrypt=False) == before


@pytest.mark.parametrize(
    "versions",
    [(chatgpt("ab"), chatgpt("abc"), chatgpt("abc", "ax")), (history("a"), history("a", "b"))],
)
def test_an_import_that_adds_anything_ends_idleness(local, clock, versions):
    for record in versions:
        clock.now += 10_000
        assert local.import_file(array(record)).imported
        assert local.purge(idle_for=timedelta(seconds=5)).sessions == 0


def secretive(*paths):
    chat = chatgpt(*paths)
    chat["mapping"]["b"]["message"]["content"]["parts"] = ["card 4111 1111"]
    return array(chat)


@pytest.mark.parametrize("options", [{}, {"variants": False}, {"branches": True}])
def test_a_later_export_does_not_bring_back_what_was_redacted(repo, options):
    repo.import_file(secretive("abc"))
    repo.redact_message(KEY, repo.list_messages(KEY)[1].message_id)
    for paths in ["abc"], ["abc", "ax"], ["ax", "aby", "abcd"]:
        assert not repo.import_file(secretive(*paths), **options).failed
    assert b"4111 1111" not in exported(repo, "chatledger", encrypt=False)


def test_what_was_redacted_in_a_fork_does_not_come_back_as_a_variant(local):
    _, fork = local.import_file(secretive("ab", "ax"), branches=True).imported
    local.redact_message(fork.key, local.list_messages(fork.key)[1].message_id)
    assert local.import_file(secretive("ab", "ax")).imported
    assert b"4111 1111" not in exported(local, "chatledger")


@pytest.mark.parametrize("redacted", [0, 1])
def test_no_version_of_a_history_file_brings_back_what_was_redacted(repo, redacted):
    [entry] = repo.import_file(array(history("secret", "b"))).imported
    message = repo.list_messages(entry.key)[redacted]
    repo.redact_message(entry.key, message.message_id)
    later = [["secret"], ["secret", "b"], ["secret", "b", "c"], ["secret", "z"]]
    reports = [counts(repo.import_file(array(history(*prompts)))) for prompts in later]
    assert reports == [(0, 1, 0), (0, 1, 0), (1, 0, 0), (1, 0, 0)]
    assert message.text.encode() not in exported(repo, "chatledger", encrypt=False)


def test_an_edit_does_not_reach_another_chat_that_merely_starts_alike(local):
    def untimed(answer):
        turn = {"message": {"content": "Hi"}, "response": {"content": answer}}
        return array({"version": 1, "messages": [turn]})

    [entry] = local.import_file(untimed("one")).imported
    local.redact_message(entry.key, local.list_messages(entry.key)[1].message_id)
    [other] = local.import_file(untimed("two")).imported
    assert texts(local, other.key) == ["Hi", "two"]
