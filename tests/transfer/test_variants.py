"""A chat's other branches as variants of one session."""

import random
from datetime import timedelta

import pytest

from chatledger import ChatMessage, ImportLimits, InvalidInputError
from tests.transfer.samples import (
    NO_PARENT,
    array,
    chatgpt,
    claude,
    counts,
    exported,
    open_webui,
    said,
    texts,
)

KEY = "chatgpt:c1"


def take(repo, *paths, **fields):
    return repo.import_file(array(chatgpt(*paths, **fields)))


def lines(repo, key=KEY):
    """Every line that switching can reach. The session is left on the line that it was on."""
    start, found, seen = repo.list_messages(key)[-1], set(), set()
    waiting = [start]
    while waiting:
        repo.switch_variant(key, waiting.pop().message_id)
        line = repo.list_messages(key)
        found.add("".join(message.text for message in line))
        for message in line:
            if message.message_id not in seen:
                others = repo.list_variants(key, message.message_id)
                waiting += [other for other in others if other.message_id not in seen]
                seen.add(message.message_id)
    repo.switch_variant(key, start.message_id)
    return found


def named(repo, text):
    [hit] = repo.search(text).items
    return hit.message.message_id


def test_branches_nest_and_stand_eldest_first_with_the_exports_line_current(repo):
    [entry] = take(repo, "z", "ay", "abx", "abcd", "abce", current="x").imported
    assert (entry.messages, texts(repo, KEY)) == (8, list("abx"))
    assert repo.get_session(KEY).updated_at == 1_700_000_100_000
    places = [repo.list_variants(KEY, m.message_id) for m in repo.list_messages(KEY)]
    assert ["".join(m.text for m in place) for place in places] == ["az", "by", "cx"]
    before = exported(repo, "chatledger", encrypt=False)
    assert counts(take(repo, "z", "ay", "abx", "abcd", "abce", current="x")) == (0, 1, 0)
    assert exported(repo, "chatledger", encrypt=False) == before
    assert lines(repo) == {"z", "ay", "abx", "abcd", "abce"}


def test_claude_and_open_webui_have_variants_too(local):
    chat = claude(
        said("1", "human", "a", NO_PARENT),
        said("2", "assistant", "b", "1"),
        said("3", "assistant", "x", "1"),
    )
    local.import_file(array(chat, open_webui("ab", "ax")))
    assert lines(local, "claude:k1") == lines(local, "open_webui:w1") == {"ab", "ax"}


def test_a_later_export_adds_to_any_line_and_an_earlier_one_moves_nothing(repo):
    repo.import_file(array(chatgpt("ab")))
    [entry] = take(repo, "abc", "axy", updated=1_700_000_200).imported
    assert (entry.messages, texts(repo, KEY)) == (3, list("axy"))
    take(repo, "axy", "abc", updated=1_700_000_300)
    assert counts(take(repo, "abc", "axy", updated=1_700_000_200)) == (0, 1, 0)
    assert (texts(repo, KEY), lines(repo)) == (list("abc"), {"abc", "axy"})


def test_the_line_that_a_user_chose_or_continued_stays_current(repo):
    take(repo, "ax", "abc")
    repo.compact_messages(KEY, "summary", before=named(repo, "c"))
    repo.append(KEY, ChatMessage(role="assistant", content="M"))
    take(repo, "axy", "abcd")
    assert texts(repo, KEY) == ["summary", "c", "M"]
    assert [m.text for m in repo.list_variants(KEY, named(repo, "d"))] == ["M", "d"]
    repo.switch_variant(KEY, named(repo, "y"))
    assert texts(repo, KEY) == list("axy")


def test_a_variant_that_was_purged_stays_away(local):
    take(local, "ax", "ab")
    local.delete_message(KEY, named(local, "x"))
    local.purge(deleted_for=timedelta(0))
    local.import_file(array(chatgpt("ax", "abc")))
    assert counts(take(local, "ax", "abc")) == (0, 1, 0)


@pytest.mark.parametrize(
    ("later", "all_lines"), [("abc", {"abc", "ax"}), ("ay", {"ab", "ax", "ay"})]
)
def test_an_import_without_variants_brings_one_line_and_deletes_no_other(local, later, all_lines):
    take(local, "ax", "ab")
    local.switch_variant(KEY, named(local, "x"))
    local.import_file(array(chatgpt("ab", "ax", "az", later)), variants=False)
    assert (lines(local), texts(local, KEY)) == (all_lines, list("ax"))


@pytest.mark.parametrize("seed", range(5))
def test_any_tree_comes_whole_in_any_two_steps(local, seed):
    chance, paths = random.Random(seed), [""]
    for letter in "abcdefghijklmn":
        paths.append(chance.choice(paths) + letter)
    for known in paths[1:8], paths[1:]:
        current = chance.choice(known)
        take(local, *known, current=current[-1])
        assert texts(local, KEY) == list(current)
    for path in paths[1:]:
        local.switch_variant(KEY, named(local, path[-1]))
        assert texts(local, KEY)[: len(path)] == list(path)


def test_variants_have_a_limit_and_exclude_forks(local):
    file, limits = array(chatgpt("ab", "ax", "ay")), ImportLimits(max_messages=50)
    assert "1 variants" in local.import_file(file, variants=True, limits=limits).failed[0].reason
    with pytest.raises(InvalidInputError, match="not both"):
        local.import_file(array(), variants=True, branches=True)
