import pytest

from chatledger import ChatMessage, InvalidInputError, ReasoningPart, TextPart, ToolCall
from tests.contract.helpers import assistant, chat, result, user


def found(repo, query, **options):
    return sorted(hit.message.text for hit in repo.search(query, **options).items)


def test_what_matches(searching_repo):
    repo = searching_repo
    fox, cafe = "The quick brown fox, it is a FOX.", "Café an der Straße: get_weather 100% a:b"
    tokyo, kyoto = "明日は東京の天気を教えて", "我想去京都旅行, using Python编程"
    hindi, odd = "नमस्ते दुनिया", "Acme™ in İstanbul¹, co\u00adoperate 东北。大学 xx x y"
    chat(repo, fox, cafe, tokyo, kyoto, hindi, "foxes near(by)", odd)
    repo.update_index()
    for query, expected in [
        ("fox QUICK", [fox]),
        ("fox absent", []),
        ("qui", []),
        ("it is the", [fox]),
        ('"brown fox"', [fox]),
        ("“fox brown”", []),
        ('"fox brown', [fox]),
        ("CAFE\u0301 strasse", [cafe]),
        ("cafe", [cafe]),
        ("fóx", [fox]),
        ("get_weather", [cafe]),
        ("東京", [tokyo]),
        ("京都", [kyoto]),
        ("京", [tokyo, kyoto]),
        ("天気 明日", [tokyo]),
        ("python 编程", [kyoto]),
        ("दुनिया", [hindi]),
        ("दु", []),
        ("acme istanbul cooperate 东北。大学", [odd]),
        ("北大", []),
        ('"x y" xx', [odd]),
        ('"qu ick"', []),
        ("-fox", [fox]),
        ("100%", [cafe]),
        ("a:b", [cafe]),
        ("NEAR(", ["foxes near(by)"]),
        ("fox OR cafe", []),
        *((syntax, []) for syntax in ['"', "%", "-", "*", "", "\0", "\\", "'; --", "_"]),
    ]:
        assert found(repo, query) == sorted(expected), query


def test_accents_are_ignored_but_not_marks_that_make_a_letter(repo):
    chat(repo, "Łódź Søren Ελλάδα Việt ёлка שָׁלוֹם", "мой ガス")
    assert len(found(repo, "lodz soren ελλαδα viet елка שלום")) == 1
    assert found(repo, "мои") == found(repo, "カス") == []


def test_the_last_word_may_be_unfinished(searching_repo):
    repo = searching_repo
    chat(repo, "my invoices", "my invitation", "reinvent", "東京タワー")
    repo.update_index()
    both = ["my invitation", "my invoices"]
    for query, expected in [
        *((start, both) for start in ("i", "inv", "my in", '"my inv')),
        ("invo", ["my invoices"]),
        ("invoices", ["my invoices"]),
        ("東京タ", ["東京タワー"]),
        *((finished, []) for finished in ("inv ", '"inv"', "inv my", "")),
    ]:
        for session in (None, "chat"):
            assert found(repo, query, prefix=True, session=session) == expected, query


def test_calls_are_searched_on_request(searching_repo):
    repo = searching_repo
    call = ToolCall(id="c", name="get_weather", arguments=r'{"city": "Z\u00fcrich\nNord"}')
    [message] = chat(repo, assistant(tool_calls=[call]))
    for _ in range(2):
        [hit] = repo.search("weather zurich nord", tool_calls=True).items
        assert ("Zürich" in hit.snippet, found(repo, "weather")) == (True, [])
        repo.update_index()
    broken = ToolCall(id="c", name="look", arguments='{"for": "Bern')
    repo.update_message("chat", message.message_id, tool_calls=[broken])
    assert [len(found(repo, city, tool_calls=True)) for city in ("bern", "zurich")] == [1, 0]


def test_only_visible_text_is_searched(searching_repo):
    repo = searching_repo
    parts = [ReasoningPart(text="hidden"), TextPart(text="shown")]
    chat(repo, assistant(parts=parts), assistant(reasoning_content="hidden"))
    assert (found(repo, "shown"), found(repo, "hidden")) == (["shown"], [])


def test_only_what_was_said_is_found_unless_other_roles_are_asked_for(searching_repo):
    repo = searching_repo
    roles = ["system", "developer", "user", "assistant", "tool"]
    chat(repo, *(ChatMessage(role=role, content=f"refund {role}") for role in roles))
    repo.compact_messages("chat", user("refund summary"))
    assert found(repo, "refund", limit=2) == ["refund assistant", "refund user"]
    assert found(repo, "refund", roles=["system"]) == ["refund summary", "refund system"]
    assert found(repo, "refund", roles=["tool"], session="chat") == ["refund tool"]
    for bad in ([], "user", ["admin"]):
        with pytest.raises(InvalidInputError, match="roles"):
            repo.search("refund", roles=bad)


def test_search_follows_every_change(searching_repo):
    repo = searching_repo
    a, b, c, _ = chat(repo, "word a", "word b", "word c", "word d")
    repo.update_index()
    repo.compact_messages("chat", "word summary", before=b.message_id)
    repo.delete_message("chat", b.message_id)
    repo.update_message("chat", c.message_id, content="other")
    with repo.stream_message("chat", save_interval=0) as stream:
        stream.add_text("wo")
        stream.add_text("rd e")
    expected = ["word a", "word d", "word e"]
    assert (found(repo, "word"), found(repo, "other")) == (expected, ["other"])
    assert found(repo, "word", roles=["system"]) == ["word summary"]
    repo.fork_session("chat", at=a.message_id, key="fork")
    assert found(repo, "word", session="fork") == ["word a"]
    repo.delete_session("chat")
    assert found(repo, "word") == ["word a"]


def test_hits_page_newest_first(searching_repo, clock):
    repo = searching_repo
    repo.create_session(key="chat")
    for number in range(7):
        clock.now += number % 2
        repo.append("chat", user(f"red fox {number}"), *[user("fox red")] * 20)
        if number < 4:
            repo.update_index()
    pages = [repo.search('"red fox"', limit=3)]
    while pages[-1].next_cursor:
        pages.append(repo.search('"red fox"', limit=3, cursor=pages[-1].next_cursor))
    assert ["".join(hit.snippet[-1] for hit in page.items) for page in pages] == ["654", "321", "0"]
    assert pages[0].items[0].session == repo.get_session("chat")


def test_a_five_megabyte_message_is_stored_and_found(searching_repo):
    repo = searching_repo
    chat(repo, result("c", " ".join(f"w{number}" for number in range(700_000))), "w1 small")
    repo.update_index()
    [hit] = repo.search("w699000", roles=["tool"]).items
    assert hit.snippet.startswith("…")
    assert " w698999 w699000 w699001 " in hit.snippet
    assert len(hit.snippet) < 170
    assert found(repo, "w1") == ["w1 small"]


def test_a_snippet_finds_its_place_where_folding_changes_the_length(repo):
    chat(repo, "ﬃ " * 200 + "ｶﾞｽ" + " x" * 200)
    assert "ｶﾞｽ" in repo.search("ガス").items[0].snippet


def test_the_index_takes_in_what_was_stored_before(root):
    alice = root.for_owner("alice")
    chat(alice, "old word")
    with pytest.raises(InvalidInputError):
        alice.enable_search_index()
    assert (root.enable_search_index(), root.enable_search_index()) == (1, 0)
    alice.append("chat", user("new word"))
    assert found(alice, "word") == ["new word", "old word"]
    assert found(root, "word") == []


@pytest.mark.parametrize("later", [[], ["question"]])
def test_a_summary_ahead_of_every_message_is_found(searching_repo, later):
    repo = searching_repo
    repo.create_session(key="chat")
    repo.compact_messages("chat", "zebra")
    repo.append("chat", *map(user, later))
    assert found(repo, "zebra", roles=["system"]) == ["zebra"]
    repo.update_index()
    assert found(repo, "zebra", roles=["system"]) == ["zebra"]
