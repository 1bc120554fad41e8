"""What a chat page needs: whole turns, a request's own instructions, and pins and ratings."""

import pytest

from chatledger import (
    ChatMessage,
    InvalidInputError,
    LimitError,
    NotFoundError,
    ReasoningPart,
    TextPart,
)
from tests.contract.helpers import assistant, at_once, calling, chat, result, system, texts, user
from tests.media.samples import photo


def said(turns):
    return [texts(turn.messages) for turn in turns]


def test_turns_are_what_the_user_sees_and_page_without_gaps(repo):
    chat(repo, system("rules"), assistant("hello"), "a", assistant("A"), "b")
    with repo.start_run("chat") as run:
        run.append(calling("c"))
        with run.start_run(name="helper", call_id="c") as child:
            child.append(user("task"), assistant("notes"))
        run.append(result("c"), system("reminder"), assistant("B"))
    gone, _, reply = repo.append("chat", user("oops"), user("c"), assistant("C"))
    repo.delete_message("chat", gone.message_id)
    repo.apply_compaction(repo.plan_compaction("chat"), user("summary"))

    every = [["hello"], ["a", "A"], ["b", "", "done", "B"], ["c", "C"]]
    assert said(repo.list_turns("chat")) == said(repo.list_turns("chat", last=9)) == every
    for size in (1, 2, 3):
        pages, before = [], None
        while page := repo.list_turns("chat", last=size, before=before):
            assert len(page) == min(size, len(every) - len(pages))
            pages, before = page + pages, page[0].message_id
        assert said(pages) == every
    for before in (reply, gone):
        assert said(repo.list_turns("chat", before=before.message_id)) == every[:3]
    assert repo.list_turns("chat", last=0) == []
    with pytest.raises(NotFoundError):
        repo.list_turns("chat", before=1)


def test_a_summary_in_the_users_role_cuts_no_turn_in_two(repo):
    *_, kept = chat(repo, "a", assistant("A"), "b", assistant("B"), "c")
    summary = repo.compact_messages("chat", user("summary"), before=kept.message_id)
    assert said(repo.list_turns("chat", before=summary.message_id)) == [["a", "A"]]


def test_turns_name_their_variants_and_page_on_in_one_that_was_left(repo):
    _, first, second, _, third = chat(repo, "a", assistant("A"), "b", assistant("B"), "c")
    repo.branch("chat", first.message_id)
    [again] = repo.append("chat", assistant("A2"))

    [turn] = repo.list_turns("chat", last=1, variants=True)
    assert [m.variants for m in turn.messages] == [(), (first.message_id, again.message_id)]
    assert said(repo.list_turns("chat", last=1, before=third.message_id)) == [["b", "B"]]
    assert said(repo.list_turns("chat", before=second.message_id)) == [["a", "A"]]


def test_turns_have_a_reply_in_progress_and_can_leave_media_unloaded(connect, url, repo):
    repo = connect(url, media="database").for_owner(repo.owner)
    chat(repo, photo())
    with repo.stream_message("chat"):
        [turn] = repo.list_turns("chat", load_media=False)
    assert [m.status for m in turn.messages] == ["complete", "streaming"]
    assert turn.messages[0].parts[1].media_id
    assert repo.list_turns("chat")[0].messages[0].parts == photo().parts


@pytest.mark.parametrize("length", [3, 60])
def test_a_requests_instructions_are_sent_and_counted_but_not_stored(repo, length):
    stored = chat(repo, system("rules"), "old", *map(str, range(length)))
    repo.compact_messages("chat", "summary", before=stored[2].message_id)
    options = {"instructions": "today", "count_tokens": lambda message: 10}

    context = repo.get_context("chat", max_tokens=40, **options)
    assert texts(context.messages) == ["rules", "today", "summary", str(length - 1)]
    assert (context.tokens, context.messages[1].role) == (40, "system")
    assert len(repo.get_context("chat", **options).messages) == length + 3
    assert "today" not in texts(repo.get_context("chat", instructions=" ").messages)
    with pytest.raises(LimitError, match="max_tokens=40"):
        repo.get_context("chat", max_tokens=39, **options)


def test_a_requests_instructions_are_in_no_gap_and_need_no_history(repo):
    chat(repo)
    assert texts(repo.get_context("chat", instructions="today").messages) == ["today"]
    _, last = repo.append("chat", user("a"), user("b"))
    [gap] = repo.get_context("chat", instructions="today", max_messages=2).left_out
    assert (gap.after, gap.before) == (None, last.message_id)


def test_instructions_that_may_have_changed_leave_only_the_latest_turns_thinking(repo):
    thought = ReasoningPart(text="hm", signature="s", provider="anthropic")
    reply = ChatMessage(role="assistant", parts=[thought, TextPart(text="yes")])
    chat(repo, "a", reply, "b", reply)
    for instructions, kept in ("", ["hm", "hm"]), ("today", ["", "hm"]):
        sent = repo.get_context("chat", instructions=instructions).messages
        assert [m.reasoning for m in sent if m.role == "assistant"] == kept


def test_merged_metadata_keeps_the_other_keys(repo):
    [message] = chat(repo, "a")
    for update in (
        lambda **given: repo.update_session("chat", **given),
        lambda **given: repo.update_message("chat", message.message_id, **given),
    ):
        update(metadata={"a": {"x": 1}, "b": 2, "null": None})
        changed = update(merge_metadata={"a": {"y": None}, "b": None, "c": False, "absent": None})
        assert changed.metadata == {"a": {"y": None}, "null": None, "c": False}
        with pytest.raises(InvalidInputError, match="not both"):
            update(metadata={}, merge_metadata={})


def test_pins_and_ratings_all_hold_beside_each_other_and_a_streaming_reply(repo):
    chat(repo, "a")

    def write(index):
        for step in range(5):
            flag = {"merge_metadata": {f"{index}.{step}": True}, "touch": False}
            if index:
                repo.update_session("chat", **flag)
                repo.update_message("chat", reply.message.message_id, **flag)
            else:
                reply.add_text("word ")

    with repo.stream_message("chat", save_interval=0, metadata={"own": 1}) as reply:
        assert at_once(3, write) == [None] * 3
        reply.metadata["own"] = 2
    flags = {f"{index}.{step}": True for index in (1, 2) for step in range(5)}
    assert repo.get_session("chat").metadata == flags
    stored = repo.get_message("chat", reply.message.message_id)
    assert (stored.text, stored.status) == ("word " * 5, "complete")
    assert stored.metadata == flags | {"own": 2}


@pytest.mark.parametrize("how", ["metadata", "merge_metadata"])
def test_a_pin_does_not_turn_an_adapters_storage_into_a_chat(repo, how):
    mark = {"chatledger_storage": True}
    repo.create_session(key="files", metadata=mark | {"adk_app": "shop"})
    repo.update_session("files", **{how: {"pinned": True}})
    assert repo.list_sessions().items == []
    assert len(repo.list_sessions(metadata=mark).items) == 1
