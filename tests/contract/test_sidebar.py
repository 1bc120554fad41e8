from datetime import UTC, datetime, timedelta

import pytest

from chatledger import ImagePart, InvalidInputError, Message, OpaquePart, ReasoningPart, TextPart
from tests.contract.helpers import assistant, calling, chat, result, system, user
from tests.storage.statements import recorded

PHOTO = ImagePart(data="A" * 3_000_000, mime_type="image/png")
AWKWARD = 'é😀\0\ufdd00 "q" \\u0000 \\ %\n'


def shown(repo, **options):
    return [(p.session.key, p.text, p.messages) for p in repo.list_previews(**options).items]


def keys(call, **options):
    """Of every page, one session at a time."""
    found, cursor = [], None
    while True:
        page = call(limit=1, cursor=cursor, **options)
        found += [getattr(item, "session", item) for item in page.items]
        if not (cursor := page.next_cursor):
            return [session.key for session in found]


def test_a_preview_has_the_start_of_the_latest_text(repo):
    nested = OpaquePart(provider="p", data={"content": [{"type": "text", "text": "nested"}]})
    noted = TextPart(text="two", extras={"p": {"type": "text", "text": "note"}})
    cases = {
        "empty": ([], ""),
        "long": ([user("q"), assistant("x" * 100_000)], "x" * 200),
        "tools": ([system("rules"), user("q"), calling("c"), result("c", "y" * 100_000)], "q"),
        "photo": ([user("", parts=[PHOTO, TextPart(text="z" * 1000)])], "z" * 200),
        "only a photo": ([user("q"), user("", parts=[PHOTO])], "q"),
        "content and a photo": ([user("look", parts=[PHOTO])], "look"),
        "parts": (
            [assistant("old", parts=[ReasoningPart(text="hm"), nested, TextPart(text="1"), noted])],
            "1\ntwo",
        ),
        "nested only": ([user("q"), assistant(parts=[nested])], "q"),
        "awkward": ([user(AWKWARD * 20)], (AWKWARD * 20)[:200]),
        "awkward part": ([user("", parts=[TextPart(text=AWKWARD * 20)])], (AWKWARD * 20)[:200]),
        "nuls": ([user("a" + "\0" * 300)], "a" + "\0" * 199),
    }
    for key, (messages, _) in cases.items():
        repo.create_session(key=key)
        if messages:
            repo.append(key, *messages)
    with recorded() as statements:
        found = shown(repo)
    assert found[::-1] == [(key, text, len(messages)) for key, (messages, text) in cases.items()]
    assert len(statements) == 2


def test_deeply_nested_parts_do_not_fail_the_sidebar(repo, backend):
    deep = {}
    for _ in range(50):
        deep = {"in": deep}
    chat(repo, "q", assistant(parts=[OpaquePart(provider="p", data=deep), TextPart(text="a")]))
    assert shown(repo)[0][1] in (("q", "a") if backend == "mysql" else ("a",))


def test_a_preview_follows_the_current_line(repo):
    _, first = chat(repo, "q", assistant("first"))
    repo.branch("chat", first.message_id)
    assert shown(repo) == [("chat", "q", 1)]
    _, more = repo.append("chat", assistant("second"), user("more"))
    assert shown(repo) == [("chat", "more", 3)]
    repo.delete_message("chat", more.message_id)
    assert shown(repo) == [("chat", "second", 2)]
    repo.switch_variant("chat", first.message_id)
    repo.compact_messages("chat", user("summary"))
    assert shown(repo) == [("chat", "first", 3)]
    repo.delete_session("chat")
    assert (shown(repo), shown(repo, deleted=True)) == ([], [("chat", "first", 3)])


@pytest.mark.parametrize("pieces", [["So ", "far"], [AWKWARD * 2000], ["\0" * 5000], "ab" * 110])
def test_a_preview_shows_a_reply_in_progress(repo, pieces):
    chat(repo, "q")
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_reasoning("hm" * 5000)
        assert shown(repo) == [("chat", "q", 2)]
        for piece in pieces:
            reply.add_text(piece)
        with recorded() as statements:
            assert shown(repo) == [("chat", "".join(pieces)[:200], 2)]
        assert len(statements) == 2
        repo.append("chat", user("later"))
        assert shown(repo) == [("chat", "later", 3)]


@pytest.mark.parametrize("name", ["list_sessions", "list_previews"])
def test_filters_by_time_title_and_absent_metadata(repo, clock, name, limit):
    limit(sessions_first_read=2)
    call, start = getattr(repo, name), clock.now
    for key, title, metadata in [
        ("a", "A weekend in LISBON", {"archived": True, "tags": [{"x": 1, "y": "\\"}]}),
        ("b", "Lisbon trams, 100%", {"archived": False}),
        ("c", "Lisbonne", {"nested": {"archived": True}, "tags": ["vip"]}),
        ("d", "", {"archived": True, "pinned": True}),
    ]:
        repo.create_session(key=key, title=title, metadata=metadata)
        clock.now += 1
    assert keys(call, since=start + 1, until=start + 3) == ["c", "b"]
    assert keys(call, until=datetime.fromtimestamp(start / 1000, UTC)) == []
    assert (keys(call, since=2**63 - 1), len(keys(call, until=2**63 - 1))) == ([], 4)
    assert keys(call, title="lisbon") == ["b", "a"]
    assert keys(call, title="lisbon weekend") == keys(call, title='"in lisbon"') == ["a"]
    assert (keys(call, title="%"), len(keys(call, title=""))) == ([], 4)
    assert keys(call, without={"archived": True}) == ["c", "b"]
    assert keys(call, without={"archived": True, "pinned": True}) == ["c", "b", "a"]
    assert keys(call, without={"archived": True}, title="lisbon") == ["b"]
    assert keys(call, metadata={"tags": ["vip"]}) == ["c"]
    assert keys(call, metadata={"tags": [{"y": "\\", "x": 1}]}) == ["a"]


def test_a_rename_without_touch_keeps_the_place_and_ends_idleness(repo, clock):
    before = repo.create_session(key="old")
    clock.now += 86_400_000
    repo.create_session(key="new")
    after = repo.update_session("old", title="renamed", touch=False)
    assert after == repo.get_session("old")
    assert (after.title, after.updated_at, after.version) == ("renamed", before.updated_at, 1)
    assert keys(repo.list_sessions) == ["new", "old"]
    assert repo.purge(idle_for=timedelta(days=1)).sessions == 0


def test_a_quiet_edit_and_a_runs_report_end_idleness(repo, clock):
    [message] = repo.append(repo.create_session(key="s").session_id, user("a"))
    repo.record_run("s", "k")
    for write in (
        lambda: repo.update_message("s", message.message_id, content="b", touch=False),
        lambda: repo.record_run("s", "k", status="waiting"),
    ):
        clock.now += 86_400_000
        write()
        assert repo.purge(idle_for=timedelta(days=1)).sessions == 0


def test_a_prefix_is_text_and_pages_over_equal_ids(root, clock):
    owners = ["a%/", "a%/é", "a%/😀", "a%0", "ab/x", "A%/x", "a%", ""]
    for number, owner in enumerate(owners):
        view = root.for_owner(owner)
        view.create_session(7, key=f"of {owner}")
        view.append(7, *[Message(role="assistant", content=owner, prompt_tokens=1)] * (number + 1))
    inside = [f"of {owner}" for owner in owners[2::-1]]
    assert keys(root.list_sessions, owner_prefix="a%/") == inside
    assert keys(root.list_previews, owner_prefix="a%/") == inside
    assert len(keys(root.list_sessions, owner_prefix="")) == len(owners)
    assert shown(root, owner_prefix="a%/") == [(k, k[3:], 3 - n) for n, k in enumerate(inside)]
    totals = root.usage(owner_prefix="a%/")
    assert [(t.owner, t.prompt_tokens) for t in totals] == list(
        zip(owners, [1, 2, 3], strict=False)
    )
    with pytest.raises(InvalidInputError, match="owner_prefix"):
        root.usage(7, owner_prefix="a")


@pytest.mark.parametrize("cursor", ["1-2", "1-2.zz", "1-2.ff", "1-2.00", "1.61", "1-2.61.61"])
def test_a_foreign_cursor_is_refused_across_owners(connect, url, cursor):
    with pytest.raises(InvalidInputError, match="cursor"):
        connect(url).list_sessions(owner_prefix="", cursor=cursor)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_search_across_owners_pages_over_equal_ranks(root, clock, indexed):
    if indexed:
        root.enable_search_index()
    ids, owners = (2**63 - 1, 5), ["org/c", "org/b", "org/a"]
    for owner in [*owners, "org", "other/a"]:
        view = root.for_owner(owner)
        view.create_session(7)
        view.append(7, *(Message(role="user", content="word", message_id=n) for n in ids))
    found, cursor = [], None
    for _ in range(6):
        page = root.search("word", owner_prefix="org/", limit=1, cursor=cursor)
        found += [(hit.message.message_id, hit.session.owner) for hit in page.items]
        cursor = page.next_cursor
    assert (found, cursor) == ([(n, owner) for n in ids for owner in owners], None)
    with pytest.raises(InvalidInputError, match="owner_prefix"):
        root.search("word", session=7, owner_prefix="org/")
