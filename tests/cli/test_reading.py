from chatledger import ChatMessage, ImagePart, Message, Source, TextPart, ToolCall, Usage
from chatledger.models.messages import keep_error, keep_sources


def test_list_pages_with_the_cursor_that_it_prints(cli, db, trip):
    db.create_session(key="newer")
    first = cli("list", "-n", 1)
    assert ("newer" in first.out, "trip" in first.out) == (True, False)
    second = cli("list", "--cursor", first.err.split()[-1]).out
    assert second.splitlines()[1].endswith("trip  A weekend away")


def test_show_prints_every_kind_of_content(cli, db):
    db.create_session(key="a")
    picture = ImagePart(data="A" * 4000, mime_type="image/png")
    call = ToolCall(id="c1", name="weather", arguments='{"city": "Porto"}')
    usage = Usage(prompt_tokens=1200, cached_tokens=1000, completion_tokens=30)
    db.append(
        "a",
        ChatMessage(role="user", parts=[TextPart(text="Look\r\nhere"), picture]),
        ChatMessage(role="assistant", reasoning_content="Hm.", tool_calls=[call], usage=usage),
        ChatMessage(role="tool", tool_call_id="c1", content="timed out", is_error=True),
        Message(role="assistant", content="So", status="interrupted", created_at=2**63 - 1),
    )
    lines = [line.split("   ")[0] for line in cli("show", "a").out.splitlines()]
    assert [line for line in lines if line.startswith(("●", "│"))] == [
        "● user",
        "│ Look",
        "│ here",
        "│ [image · image/png · 3 kB]",
        "● assistant",
        "│ Thinking: Hm.",
        '│ → weather({"city": "Porto"})',
        "│ tokens: 1,200 in (1,000 cached), 30 out",
        "● tool weather  failed",
        "│ timed out",
        "● assistant  interrupted",
        "│ So",
    ]


def test_show_marks_compaction_and_unfolds_it_on_request(cli, db, trip):
    db.compact_messages("trip", "They want trams.")
    folded = cli("show", "trip").out
    assert "were compacted (--include-compacted" in folded
    assert ("● summary" in folded, "tram 28" in folded) == (True, False)
    assert "● assistant  compacted" in cli("show", "trip", "--include-compacted").out


def test_show_as_json_gives_the_stored_messages(cli, trip):
    shown = cli("show", "trip", "--last", 1, "--json").json["messages"]
    assert [Message.model_validate(message) for message in shown] == trip[1:]


def test_search_names_the_session_and_the_message(cli, db, trip):
    found = cli("search", "TRAM", "take").out
    assert all(part in found for part in ("trip", f"#{trip[1].message_id}", "Take tram 28."))
    db.create_session(key="other")
    assert cli("search", "tram", "--session", "other") == (0, "", "No messages match.\n")
    assert cli("search", "tram", "--owner-prefix", "").out.startswith("(none)  trip")
    assert cli("search", 'NEAR( "a:b %').status == 0


def test_search_finds_other_roles_on_request(cli, db, trip):
    db.append("trip", ChatMessage(role="tool", tool_call_id="c", content="tram times"))
    for options, roles in [([], ["assistant"]), (["--role", "tool", "--role", "user"], ["tool"])]:
        hits = cli("search", "tram", "--json", *options).json["items"]
        assert [hit["message"]["role"] for hit in hits] == roles


def test_show_gives_a_replys_sources_and_error_as_text(cli, db):
    reply = ChatMessage(role="assistant", content="At six.")
    keep_sources(reply, [Source(url="https://tides.example/\x1b[2J", title="Tides")] * 2)
    keep_error(reply, "Overloaded\n● user")
    db.create_session(key="a")
    db.append("a", reply)
    assert cli("show", "a").out.splitlines()[-4:] == [
        "│ At six.",
        "│ [source · Tides · https://tides.example/\\x1b[2J]",
        "│ Error: Overloaded",
        "│ ● user",
    ]


def test_usage_is_grouped_and_summed(cli, db, trip):
    ada = db.for_owner("ada")
    ada.create_session(key="a")
    ada.append("a", Message(role="assistant", prompt_tokens=5, created_at=86_400_000))
    assert [row.split() for row in cli("usage", "--all-owners").out.splitlines()] == [
        ["Owner", "Messages", "In", "Out", "Total"],
        ["(none)", "1", "1,200", "30", "1,230"],
        ["ada", "1", "5", "0", "5"],
        ["All", "2", "1,205", "30", "1,235"],
    ]
    assert cli("usage", "trip", "--json").json[0]["model"] == "small"
    early = cli("usage", "--all-owners", "--by", "day", "--until", "1970-01-03", "--json")
    assert [total["day"] for total in early.json] == ["1970-01-02"]


def test_list_previews_and_filters(cli, db, trip):
    db.for_owner("acme/ann").create_session(key="theirs", title="Weekend", metadata={"pin": True})
    header, row = cli("list", "-p", "--title", "WEEKEND", "--since", "2020-01-01").out.splitlines()
    assert header.split()[-2:] == ["Messages", "Latest"]
    assert row.endswith("2  Take tram 28.")
    assert cli("list", "-p", "--json").json["items"][0]["text"] == "Take tram 28."
    assert cli("list", "--until", "2020-01-01").err == "No sessions.\n"
    everyone = "list", "--owner-prefix", ""
    assert cli(*everyone, "--metadata", '{"pin": true}').out.split()[5] == "acme/ann"
    assert "theirs" not in cli(*everyone, "--without", '{"pin": true}').out
    assert "--owner or --owner-prefix" in cli(*everyone, "--owner", "a").error
    for bad in ("pin", "[1]"):
        assert "metadata" in cli("list", "--metadata", bad).error


def test_usage_gives_exact_costs_and_counts_the_unpriced(cli, db):
    for owner, costs in {
        "a/1": ["0.1", "0.000000000000000000000000002", None],
        "a/2": [None],
        "b": ["5"],
    }.items():
        chats = db.for_owner(owner)
        chats.create_session(key="k")
        chats.append("k", *(Message(role="assistant", total_tokens=1, cost=cost) for cost in costs))
    exact = "$0.100000000000000000000000002"
    assert [row.split() for row in cli("usage", "--owner-prefix", "a/").out.splitlines()] == [
        ["Owner", "Messages", "Total", "Cost", "Unpriced"],
        ["a/1", "3", "3", exact, "1"],
        ["a/2", "1", "1", "1"],
        ["All", "4", "4", exact, "2"],
    ]
    assert "tokens: 1 · $5.00" in cli("show", "k", "--owner", "b").out
    assert f"{exact} and 1 unpriced" in cli("show", "k", "--owner", "a/1").out


def test_variants_are_shown_listed_found_and_switched(cli, db, trip):
    old = trip[1].message_id
    db.branch("trip", old)
    db.append("trip", ChatMessage(role="assistant", content="Walk.", finish_reason="length"))
    assert "● assistant  2 of 2  cut off" in cli("show", "trip").out
    _, first, second = cli("variants", "trip", old).out.splitlines()
    assert (first.split()[0], second.split()[-2:]) == (str(old), ["current", "Walk."])
    assert "in a variant" in cli("search", "tram").out
    assert cli("switch", "trip", old).status == 0
    assert "● assistant  1 of 2" in cli("show", "trip").out
    assert "no message" in cli("switch", "trip", 1).error
