import pytest

from chatledger import (
    ConflictError,
    ImagePart,
    Message,
    NotFoundError,
    OpaquePart,
    ReasoningPart,
    TextPart,
    ToolCall,
    Usage,
    metadata,
)
from tests.contract.helpers import assistant, chat, result, system, texts, user
from tests.databases import execute
from tests.media.samples import photo
from tests.sealed import KEY

SECRET = "card 4111"


def dump(url):
    return repr([execute(url, f"SELECT * FROM {name}") for name in metadata.tables])


def test_all_that_a_message_said_goes_and_its_place_pairing_and_spend_stay(root, empty_url):
    root.enable_search_index()
    reply = Message(
        role="assistant",
        parts=[ReasoningPart(text=SECRET, signature="c2ln"), TextPart(text=SECRET)],
        reasoning_content=SECRET,
        tool_calls=[ToolCall(id="c", name="pay", arguments=f'{{"with": "{SECRET}"}}')],
        extras={"openai_chat": {"keys": {"echo": SECRET}}, "other": SECRET},
        metadata={"rating": 5},
        completion_tokens=7,
    )
    _, stored, _ = chat(root, "q", reply, result("c"))
    root.update_index()
    redacted = root.redact_message("chat", stored.message_id)
    assert (redacted.text, redacted.metadata) == ("[removed]", {"rating": 5})
    assert root.list_messages("chat")[1] == redacted
    assert root.get_context("chat").repairs == []
    assert root.usage()[0].completion_tokens == 7
    assert root.search("4111").items == []
    assert SECRET not in dump(empty_url)
    assert len(execute(empty_url, "SELECT * FROM chatledger_search")) == 3
    assert root.redact_message("chat", stored.message_id, "gone").text == "gone"


@pytest.mark.parametrize("keys", [None, [KEY]], ids=["plain", "sealed"])
def test_its_media_goes_once_nothing_else_uses_it(connect, empty_url, keys):
    repo = connect(empty_url, media="database", keys=keys)
    repo.upgrade()
    first, second = chat(repo, photo(), photo())
    repo.redact_message("chat", first.message_id)
    assert any(isinstance(p, ImagePart) and p.data for p in repo.list_messages("chat")[1].parts)
    repo.redact_message("chat", second.message_id)
    assert execute(empty_url, "SELECT * FROM chatledger_media_chunks") == []


def test_the_summaries_that_stood_for_it_go_and_their_other_messages_come_back(repo):
    _, _, secret, b, c = chat(repo, system("rules"), "a", SECRET, "b", "c")
    summaries = [
        repo.compact_messages("chat", text, before=kept.message_id).message_id
        for text, kept in [("S1", secret), (f"S2 {SECRET}", b), (f"S3 {SECRET}", c)]
    ]
    repo.redact_message("chat", secret.message_id)
    assert texts(repo.list_messages("chat")) == ["rules", "S1", "[removed]", "b", "c"]
    found = repo.get_messages("chat", summaries, include_deleted=True)
    assert texts(found) == ["S1", "[removed]", "[removed]"]


def test_a_summary_goes_on_every_line_that_has_the_message_and_on_no_other(repo):
    rules, shared, old = chat(repo, system("rules"), "shared", assistant("old"))
    repo.compact_messages("chat", "of old")
    repo.branch("chat", old.message_id)
    [new] = repo.append("chat", assistant("new"))
    repo.compact_messages("chat", "of new")
    for message in rules, old:
        repo.redact_message("chat", message.message_id, "-")
    assert texts(repo.list_messages("chat")) == ["-", "of new"]
    repo.switch_variant("chat", old.message_id)
    assert texts(repo.list_messages("chat")) == ["-", "shared", "-"]
    repo.redact_message("chat", shared.message_id, "-")
    repo.switch_variant("chat", new.message_id)
    assert texts(repo.list_messages("chat")) == ["-", "-", "new"]


def test_a_providers_summary_goes_and_the_reply_beside_it_stays(repo):
    block = OpaquePart(provider="anthropic", data={"type": "compaction", "content": SECRET})
    secret, _ = chat(repo, SECRET, assistant(parts=[block, TextPart(text="Noted.")]))
    repo.redact_message("chat", secret.message_id)
    assert repo.list_messages("chat")[1].parts == [TextPart(text="Noted.")]


def test_it_reaches_forks_but_not_the_session_that_a_fork_came_from(repo):
    secret, _ = chat(repo, SECRET, "b")
    repo.fork_session("chat", key="fork")
    repo.fork_session("fork", key="deeper")
    repo.compact_messages("deeper", SECRET)
    repo.redact_message("fork", repo.list_messages("fork")[1].message_id)
    assert texts(repo.list_messages("chat")) == [SECRET, "b"]
    repo.delete_session("fork")
    repo.redact_message("chat", secret.message_id)
    repo.restore_session("fork")
    for key in ("fork", "deeper"):
        assert texts(repo.list_messages(key)) == ["[removed]", "[removed]"]


def test_it_reaches_the_forks_of_a_purged_fork_but_not_their_kin(repo):
    secret, _ = chat(repo, SECRET, "b")
    for source, key in ("chat", "fork"), ("fork", "one"), ("fork", "two"), ("two", "deeper"):
        repo.fork_session(source, key=key)
    repo.purge_session("fork")
    repo.redact_message("one", repo.list_messages("one")[1].message_id)
    repo.redact_message("chat", secret.message_id)
    assert texts(repo.list_messages("one")) == ["[removed]", "[removed]"]
    for key in "two", "deeper":
        assert texts(repo.list_messages(key)) == ["[removed]", "b"]


def test_it_reaches_what_is_soft_deleted_and_checks_the_version(repo):
    [secret] = chat(repo, user(SECRET))
    repo.delete_message("chat", secret.message_id)
    repo.delete_session("chat")
    with pytest.raises(ConflictError):
        repo.redact_message("chat", secret.message_id, expected_version=0)
    with pytest.raises(NotFoundError):
        repo.redact_message("chat", 1)
    redacted = repo.redact_message("chat", secret.message_id)
    assert (redacted.text, bool(redacted.deleted_at)) == ("[removed]", True)


@pytest.mark.parametrize(("saved", "text"), [(SECRET, "[removed]"), ("", "")])
def test_a_streaming_reply_is_stopped_and_its_writer_adds_nothing(root, empty_url, saved, text):
    chat(root)
    with root.stream_message("chat", save_interval=0 if saved else 60) as reply:
        reply.usage = Usage(completion_tokens=3)
        reply.add_text(SECRET)
        root.redact_message("chat", reply.message.message_id, text)
        reply.add_reasoning(SECRET)
    [stored] = root.list_messages("chat")
    assert (stored.text, stored.status, stored.completion_tokens) == (text, "interrupted", 3)
    assert SECRET not in dump(empty_url)
