"""JSONL, Markdown and folders of History Files."""

import io
import json
import tracemalloc

import pytest
from markdown_it import MarkdownIt

from chatledger import (
    ChatMessage,
    ImagePart,
    InvalidInputError,
    Message,
    NotFoundError,
    OpaquePart,
    TextPart,
    ToolCall,
)
from chatledger.transfer.data_sets import PROVIDERS
from tests.transfer.samples import counts, exported, jsonl, request, texts

REPLY = ChatMessage(role="assistant", content="ok")


def chat(repo, key, *messages, **fields):
    repo.create_session(key=key, **fields)
    said = [ChatMessage(role="user", content=m) if isinstance(m, str) else m for m in messages]
    return repo.append(key, *said)


def test_an_empty_backup_replaces_only_an_empty_one(root, tmp_path):
    path, mistyped = tmp_path / "backup.jsonl", root.for_owner("aad")
    assert [mistyped.export_file(path, format="chatledger") for _ in range(2)] == [0, 0]
    chat(root.for_owner("ada"), "trip", "Hello")
    root.for_owner("ada").export_file(path, format="chatledger")
    good = path.read_bytes()
    with pytest.raises(InvalidInputError, match="was not replaced"):
        mistyped.export_file(path, format="chatledger")
    assert path.read_bytes() == good


def test_lines_keep_their_order_and_their_other_keys(repo):
    tools = [{"type": "function", "function": {"name": "f"}}]
    lines = [request(str(n), "ok", tools=tools, parallel_tool_calls=False) for n in range(5)]
    repo.import_file(jsonl(*lines))
    assert list(map(json.loads, exported(repo, "openai-chat").splitlines())) == lines
    with pytest.warns(match="tool definitions"):
        exported(repo, "gemini")


def test_empty_and_deleted_sessions_are_not_written(local):
    chat(local, "empty")
    chat(local, "deleted", "a")
    chat(local, "kept", "b", REPLY)
    local.delete_session("deleted")
    file, seen = io.BytesIO(), []
    assert local.export_file(file, format="anthropic", progress=lambda *s: seen.append(s)) == 1
    assert json.loads(file.getvalue()) == request("b", "ok")
    assert seen == [(1, 2), (2, 2)]


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses", "anthropic", "gemini"])
def test_no_line_is_written_without_a_reply(local, format):
    chat(local, "unanswered", "a")
    chat(local, "cut off", "a", Message(role="assistant", content="b", status="interrupted"))
    with pytest.warns(match="no reply"):
        assert exported(local, format) == b""


def test_truncated_replies_are_left_out_on_request(local):
    cut = ChatMessage(role="assistant", content="Once upon", finish_reason="length")
    chat(local, "retried", "a", cut, REPLY)
    chat(local, "given up", "b", cut)
    assert exported(local, "openai_chat").count(b"Once upon") == 2
    with pytest.warns(match="no reply"):
        assert json.loads(exported(local, "openai_chat", skip_truncated=True)) == request("a", "ok")
    with pytest.raises(InvalidInputError, match="skip_truncated"):
        exported(local, "markdown", skip_truncated=True)


def test_what_a_line_had_beside_its_turns_is_named_when_it_is_left_behind(local):
    line = {"conversations": [{"from": "human", "value": "a"}], "chosen": "b", "rejected": "c"}
    with pytest.warns(match="chosen, rejected: kept in session.extras"):
        local.import_file(jsonl(line))
    with pytest.warns(match="no reply"), pytest.warns(match="'chosen', 'rejected'"):
        assert exported(local, "openai_chat") == b""


def test_half_streamed_replies_and_half_answered_rounds_are_left_out(local):
    half = Message(role="assistant", status="interrupted", tool_calls=[ToolCall(arguments='{"')])
    calls = ChatMessage(role="assistant", tool_calls=[ToolCall(id=n, name="f") for n in "xy"])
    chat(local, "s", "a", half, "b", calls, ChatMessage(role="tool", tool_call_id="x"))
    turns = json.loads(exported(local, "openai_chat"))["messages"]
    assert [turn["role"] for turn in turns] == ["user", "user", "assistant"]


def test_compacted_messages_take_the_place_of_their_summary(local):
    _, kept, _ = chat(local, "s", "old", "new", REPLY)
    local.compact_messages("s", "summary", before=kept.message_id)
    for include, first in (False, "summary"), (True, "old"):
        line = json.loads(exported(local, "openai_chat", include_compacted=include))
        assert [turn["content"] for turn in line["messages"]] == [first, "new", "ok"]


def test_a_failed_export_leaves_the_old_file(repo, tmp_path):
    def stop(done, total):
        raise RuntimeError

    chat(repo, "s", "a", REPLY)
    (folder := tmp_path / "out").mkdir()
    (target := folder / "out.jsonl").write_text("old")
    with pytest.raises(NotFoundError):
        repo.export_file(target, format="gemini", sessions=["s", "missing"])
    with pytest.raises(RuntimeError):
        repo.export_file(target, format="gemini", progress=stop)
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("format", "most"), [("markdown", 0.6), ("history", 1.6), ("openai_chat", 2.3)]
)
@pytest.mark.filterwarnings("ignore:openai_chat cannot carry")
def test_an_export_makes_few_copies_of_a_sessions_photos(local, tmp_path, format, most):
    photo = ImagePart(data="/9j/" + "A" * 2**20, mime_type="image/jpeg")
    chat(local, "s", "🙂", *[ChatMessage(role="user", parts=[photo])] * 64, REPLY)
    tracemalloc.start()
    try:
        assert local.export_file(tmp_path / "out", format=format) == 1
        assert tracemalloc.get_traced_memory()[1] < most * 64 * 2**20
    finally:
        tracemalloc.stop()


def test_a_session_that_changes_while_it_is_read_is_exported_as_of_one_moment(meanwhile):
    writer, reader = meanwhile
    first, _ = chat(writer, "s", "a", REPLY)
    repo = reader(lambda: writer.update_message("s", first.message_id, content="edited"))
    assert json.loads(exported(repo, "anthropic")) == request("edited", "ok")


def test_markdown_shows_markup_as_text(local):
    markup = "```\n# Assistant\n<script>x</script> ![a](http://example.com/a.png)"
    chat(local, "s", markup + "\x1b[2J", title="<b>*T*</b>\n# x")
    text = exported(local, "markdown").decode()
    tokens = MarkdownIt().parse(text)
    assert [token.tag for token in tokens if token.nesting >= 0 and token.tag] == [
        "h1",
        "h2",
        "code",
    ]
    assert [child.content for child in tokens[1].children] == ["<b>*T*</b> # x"]
    assert tokens[-1].content == markup + "\ufffd[2J\n"


def test_history_files_are_named_by_id_and_import_again(repo, tmp_path):
    [message] = chat(repo, "../key", "a", title="../../title")
    folder = tmp_path / "new" / "folder"
    assert repo.export_file(folder, format="history") == 1
    assert list((tmp_path / "new").rglob("*.json")) == [folder / f"{message.session_id}.json"]
    repo.purge_session("../key")
    assert texts(repo, repo.import_file(folder).imported[0].session_id) == ["a"]


def test_owners_who_share_an_id_get_a_folder_each(local, tmp_path):
    for owner in "../a", "b":
        local.for_owner(owner).create_session(1)
    assert local.export_file(tmp_path, format="history", all_owners=True) == 2
    assert counts(local.import_file(tmp_path)) == (2, 0, 0)
    assert counts(local.import_file(tmp_path)) == (0, 2, 0)


def test_an_owners_view_cannot_span_owners(repo):
    with pytest.raises(InvalidInputError, match="other owners"):
        exported(repo, "chatledger", all_owners=True)
    with pytest.raises(InvalidInputError, match="other owners"):
        repo.import_file(jsonl(request("a")), all_owners=True)


def test_a_summary_whose_originals_are_not_stored_stays_in_a_request(local):
    summary = Message(role="system", content="gist", is_summary=True)
    document = {
        "version": 1,
        "messages": [{"message": {"content": "Hi"}, "response": {"content": "ok"}}],
    }
    document["chatledger"] = {"before": [summary.model_dump(exclude_defaults=True)]}
    local.import_history(jsonl(document))
    line = json.loads(exported(local, "openai_chat", include_compacted=True))
    assert [message["content"] for message in line["messages"]] == ["gist", "Hi", "ok"]


def test_an_export_holds_the_whole_transcript_after_compactions(local):
    stored = chat(local, "s", *(m for n in range(4) for m in (f"question {n}", REPLY)))
    for kept in stored[2], stored[6]:
        summary = ChatMessage(role="user", content="gist")
        local.compact_messages("s", summary, before=kept.message_id)
    full, plain = (local.export_history("s", plain=p).to_json().encode() for p in (False, True))
    for data in full, exported(local, "markdown"):
        assert (data.count(b"question"), data.count(b"gist")) == (4, 2)
    for data in plain, *(exported(local, name) for name in PROVIDERS):
        assert (data.count(b"question"), data.count(b"gist")) == (4, 0)


@pytest.mark.parametrize("format", ["chatledger", "markdown"])
def test_the_repository_must_be_told_whose_sessions_to_export(local, tmp_path, format):
    chat(local, "mine", "a")
    local.for_owner("ann").set_state(None, {"a": 1})
    (target := tmp_path / "out").write_text("good")
    with pytest.raises(InvalidInputError, match="other owners"):
        local.export_file(target, format=format)
    assert target.read_text() == "good"
    assert local.for_owner("").export_file(target, format=format) == 1
    assert local.export_file(target, format=format, sessions=["mine"]) == 1


def test_an_export_never_replaces_its_database(connect, tmp_path):
    (folder := tmp_path / "data").mkdir()
    repo = connect(f"sqlite:///file:{folder}/chat.db?uri=true")
    repo.upgrade()
    [message] = chat(repo, "s", "a")
    (tmp_path / "linked").symlink_to(folder)
    (tmp_path / "hard").hardlink_to(folder / "chat.db")
    (tmp_path / f"{message.session_id}.json").symlink_to(folder / "chat.db-wal")
    names = "chat.db", "chat.db-wal", "../data/chat.db-shm", "chat.db-journal"
    with (folder / "chat.db-wal").open("ab") as opened:
        for target in opened, tmp_path / "hard", *(tmp_path / "linked" / name for name in names):
            with pytest.raises(InvalidInputError, match="database itself"):
                repo.export_file(target, format="chatledger")
            with pytest.raises(InvalidInputError, match="database itself"):
                repo.export_history("s", target)
    with pytest.raises(InvalidInputError, match="database itself"):
        repo.export_file(tmp_path, format="history")
    assert texts(repo, "s") == ["a"]


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_providers_summary_does_not_stand_beside_its_messages(local, format):
    summary = OpaquePart(provider="anthropic", data={"type": "compaction", "content": "gist"})
    later = ChatMessage(role="assistant", parts=[summary, TextPart(text="answer")])
    chat(local, "s", "question", REPLY, "question", later)
    line = exported(local, format)
    assert [line.count(word) for word in (b"question", b"answer", b"gist")] == [2, 1, 0]


def test_an_approval_that_waited_has_lapsed_in_a_history_file_that_is_imported(local):
    chat(local, "s", "Book it.")
    with local.start_run("s") as run:
        run.append(ChatMessage(role="assistant", tool_calls=[ToolCall(id="c", name="book")]))
        run.request_approval("c")
    local.export_history("s", file := io.BytesIO())
    local.import_history(io.BytesIO(file.getvalue()), key="copy")
    assert local.list_messages("copy")[-1].tool_calls[0].approval == "lapsed"
