"""The Claude Agent SDK's session store, and Claude Code's files. The SDK's CLI is never started."""

import asyncio
import io
import itertools

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

from chatledger import (
    AsyncRepository,
    ConflictError,
    FormatError,
    ImportLimits,
    LimitError,
    Repository,
)
from chatledger.formats import anthropic
from chatledger.integrations.claude_agent import ChatLedgerSessionStore
from tests.dumps import raw_dump
from tests.integrations import transcripts as t
from tests.integrations.transcripts import KEY, PROJECT, SESSION, SUB_KEY

pytestmark = pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
CHAT = ChatLedgerSessionStore.session_key(None, PROJECT, SESSION)
ABOUT = {"type": "agent_metadata", "agentType": "scout", "toolUseId": "c1"}


@pytest.fixture
def store(chats):
    return ChatLedgerSessionStore(chats)


@pytest.fixture
def filled(store, run):
    run(store.append(KEY, t.main()))
    run(store.append(SUB_KEY, [ABOUT, *t.subagent()]))
    return store


@pytest.fixture
def alone(empty_url, run):
    """A database of its own with a transcript, and a function that dumps it."""
    with Repository(empty_url) as chats:
        chats.upgrade()
        store = ChatLedgerSessionStore(chats)
        for entry in t.main():
            run(store.append(KEY, [entry]))
        yield chats, store, lambda: raw_dump(empty_url)


def saying(chats, words):
    return next(m for m in chats.list_messages(CHAT) if words in m.text)


def runs_of(chats):
    found = sorted(chats.list_runs(CHAT).items, key=lambda run: run.run_id)
    place = {run.run_id: number for number, run in enumerate(found)}
    return [(run.name, run.status, run.call_id, place.get(run.parent_id)) for run in found]


RUNS = [("", "complete", "", None), ("", "complete", "", None), ("scout", "complete", "c1", 0)]


@pytest.mark.parametrize("kind", [Repository, AsyncRepository])
def test_the_sdks_conformance_suite(kind, url, chats, run):
    repository, numbers = kind(url), itertools.count()
    owners = (repository.for_owner(f"{chats.owner}/{number}") for number in numbers)
    run(run_session_store_conformance(lambda: ChatLedgerSessionStore(next(owners))))
    assert next(numbers) > 10
    if closing := repository.close():
        run(closing)


@pytest.mark.parametrize("size", [1, 4, 100])
def test_entries_come_back_and_usage_counts_once_however_they_are_batched(store, chats, run, size):
    for key, entries in (KEY, t.main()), (SUB_KEY, t.subagent()):
        for start in range(0, len(entries), size):
            run(store.append(key, entries[start : start + size]))
        run(store.append(key, [entry for entry in entries if "uuid" in entry]))  # A retry.
        assert run(store.load(key)) == entries
    [total] = chats.usage()
    assert total.messages == 4 + (size < 100)  # What a later batch adds to a reply is a call.
    assert (total.prompt_tokens, total.cached_tokens, total.completion_tokens) == (400, 360, 72)
    assert runs_of(chats) == RUNS
    [summary] = run(store.list_session_summaries(PROJECT))
    assert summary["data"] == sdk.fold_session_summary(None, KEY, t.main())["data"]


def test_what_was_said_is_an_ordinary_chat(filled, chats):
    turns = anthropic.encode(chats.get_context(CHAT, max_tokens=10_000).messages)["messages"]
    kinds = [[b["type"] for b in turn["content"]] for turn in turns[1:3]]
    assert kinds == [["thinking", "text", "tool_use", "tool_use"], ["tool_result"] * 2]
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * 3
    assert chats.get_session(CHAT).title == "Porto"
    [child] = [run for run in chats.list_runs(CHAT).items if run.parent_id]
    assert [m.text for m in chats.list_messages(CHAT, run=child.run_id)] == [t.BRIEF, t.FINDING]


@pytest.mark.parametrize("about", [[], [ABOUT]])
def test_a_subagent_finds_its_call_before_the_result_has_come(store, chats, run, about):
    run(store.append(KEY, t.main()[:7]))
    run(store.append(SUB_KEY, [*about, *t.subagent()[:1]]))
    assert runs_of(chats) == [("", "running", "", None), ("scout", "running", "c1", 0)]


def test_a_subagent_may_come_first_and_come_again_after_a_delete(store, chats, run):
    for _ in range(2):
        run(store.append(SUB_KEY, t.subagent()))
        assert run(store.load(SUB_KEY)) == t.subagent()
        assert (chats.list_messages(CHAT), run(store.load(KEY))) == ([], None)
        run(store.delete(SUB_KEY))


def test_a_title_that_is_said_again_does_not_undo_the_hosts(filled, chats, run):
    chats.update_session(CHAT, title="Mine", metadata={"pinned": True})
    run(filled.append(KEY, [{"type": "ai-title", "aiTitle": "Porto"}]))
    assert chats.get_session(CHAT).title == "Mine"
    run(sdk.rename_session_via_store(filled, SESSION, "Theirs", t.FOLDER))
    assert chats.get_session(CHAT).title == "Theirs"
    assert len(run(filled.list_sessions(PROJECT))) == 1


def test_a_deleted_id_may_be_used_again(filled, run):
    run(filled.delete(KEY))
    run(filled.append(KEY, t.main()[:2]))
    assert run(filled.load(KEY)) == t.main()[:2]


def test_writers_at_once_lose_nothing(store, run):
    async def write():
        await asyncio.gather(*(store.append(KEY, [{"type": "x", "n": n}]) for n in range(6)))

    run(write())
    assert sorted(entry["n"] for entry in run(store.load(KEY))) == list(range(6))


def test_odd_entries_come_back(store, run):
    odd = t.Transcript()
    for content in "", [], None, [{"type": "new"}], [3], " \n", [t.text("")], "a\0b":
        odd.user(content)
        odd.add("assistant", message={"role": "assistant", "content": content, "usage": 3})
    odd.user(
        [{"type": "tool_result", "tool_use_id": c, "content": c} for c in "ab"] + [t.text("!")]
    )
    odd.add("user", message="words", timestamp=3)
    run(store.append(KEY, odd))
    assert run(store.load(KEY)) == odd


@pytest.mark.parametrize("how", ["edit", "redact"])
def test_a_changed_prompt_or_result_leaves_no_copy(alone, run, how):
    chats, store, dump = alone
    for words in "SECRET", "Aliados":
        assert words.encode() in dump()
        message_id = saying(chats, words).message_id
        if how == "edit":
            chats.update_message(CHAT, message_id, content="[removed]")
        else:
            chats.redact_message(CHAT, message_id)
        assert words.encode() not in dump()
    loaded = run(store.load(KEY))
    assert [e.get("uuid") for e in loaded] == [e.get("uuid") for e in t.main()]
    assert loaded[0]["content"] == loaded[1]["message"]["content"] == "[removed]"
    [result] = loaded[8]["message"]["content"]
    assert (result["type"], result["tool_use_id"]) == ("tool_result", "c1")
    [listed] = run(sdk.list_sessions_from_store(store, t.FOLDER))
    assert listed.first_prompt == "[removed]"


def test_a_redaction_reaches_records_of_calls_summaries_and_the_sdks_forks(alone, run):
    chats, store, dump = alone
    more = t.Transcript(later=True)
    more.last = t.main().last
    more.add("attachment", attachment={"type": "queued_command", "prompt": f"Again: {t.PROMPT}"})
    more.user("So far: a passport, SECRET.", isCompactSummary=True)
    more.append({"type": "summary", "summary": "On SECRET papers"})
    run(store.append(KEY, more))
    fork = run(sdk.fork_session_via_store(store, SESSION, t.FOLDER))
    assert sum(m.total_tokens for m in chats.list_messages(CHAT)) == 365
    forked = chats.list_messages(store.session_key(PROJECT, fork.session_id))
    assert {m.inherited for m in forked} == {True}
    [writing] = [m for m in chats.list_messages(CHAT) if "quay" in str(m.tool_calls)]
    for message in saying(chats, "XK-4471"), writing:
        chats.redact_message(CHAT, message.message_id)
    assert b"SECRET" not in dump()
    assert b"quay" not in dump()
    assert run(store.load(KEY))[6]["message"]["content"][-1] == t.call("c2", "Write")


def test_the_chain_closes_over_a_deleted_message(filled, chats, run):
    def read():
        return run(sdk.get_session_messages_from_store(filled, SESSION, t.FOLDER))

    before = [message.uuid for message in read()]
    chats.delete_message(CHAT, saying(chats, "Stay in town").message_id)
    assert [message.uuid for message in read()] == [u for u in before if u != t.main()[9]["uuid"]]


@pytest.mark.parametrize("remove", ["erase_owner", "purge_session", "delete_session", "sdk"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_running_agent_does_not_bring_back_what_was_removed(
    filled, chats, run, remove, is_resumed
):
    store = ChatLedgerSessionStore(chats) if is_resumed else filled
    if is_resumed:
        run(store.load(KEY))
    if remove == "sdk":
        run(store.delete(KEY))
    else:
        getattr(chats, remove)(*[CHAT] * (remove != "erase_owner"))
    later, compacted = t.Transcript(later=True), t.Transcript(compacted=True)
    later.last = t.main().last
    later.user("And my passport?")
    compacted.add("system", subtype="compact_boundary", logicalParentUuid=later.last)
    title = [{"type": "ai-title", "aiTitle": "Porto"}]
    for key, entries in (KEY, later), (KEY, compacted), (KEY, title), (SUB_KEY, t.subagent()):
        assert run(store.load(key)) is None
        with pytest.raises(ConflictError, match="deleted"):
            run(store.append(key, entries))
    assert chats.list_sessions().items == []
    run(store.append(KEY, t.main()))  # A transcript from its start is a new one.
    run(store.append(KEY, later))
    assert run(store.load(KEY)) == [*t.main(), *later]


def test_a_backup_resumes_and_an_erasure_leaves_nothing(alone, run):
    chats, store, dump = alone
    chats.export_file(backup := io.BytesIO(), format="chatledger")
    chats.erase_owner()
    assert SESSION.encode() not in dump()
    chats.import_file(io.BytesIO(backup.getvalue()), format="chatledger")
    assert run(store.load(KEY)) == t.main()


@pytest.fixture
def file(tmp_path):
    folder = tmp_path / "projects" / PROJECT
    agent = t.write(folder / SESSION / "subagents/agent-a1.jsonl", t.subagent())
    agent.with_suffix(".meta.json").write_text('{"agentType": "scout", "toolUseId": "c1"}')
    return t.write(folder / f"{SESSION}.jsonl", t.main())


@pytest.mark.parametrize("as_folder", [False, True])
def test_files_import_as_the_store_would_keep_them(store, chats, run, file, as_folder):
    source = file.parents[1] if as_folder else file
    report = chats.import_file(source)
    assert ([entry.messages for entry in report.imported], report.failed) == ([10, 2, 0], [])
    assert run(store.load(KEY)) == t.main()
    assert run(store.load(SUB_KEY)) == [*t.subagent(), ABOUT]
    assert runs_of(chats) == RUNS
    assert sum(m.completion_tokens for m in chats.list_messages(CHAT)) == 65
    [listed] = run(sdk.list_sessions_from_store(store, t.FOLDER))
    assert (listed.summary, listed.last_modified) == ("Porto", 1772359214000)
    assert chats.import_file(source).imported == []


def test_a_file_that_was_being_written_is_continued(store, chats, run, file):
    whole = file.read_bytes()
    report = chats.import_file(io.BytesIO(whole[:-30]))
    assert [entry.place for entry in report.failed] == ["the file, line 15"]
    [entry] = chats.import_file(io.BytesIO(whole), format="claude-code").imported
    assert entry.messages == 1
    assert run(store.load(KEY)) == t.main()


def test_files_of_another_kind_or_size_are_refused(chats, file):
    whole = file.read_bytes()
    with pytest.raises(FormatError, match="but Claude Code's transcript"):
        chats.import_file(io.BytesIO(whole), format="anthropic")
    with pytest.raises(FormatError, match="not Claude Code's"):
        chats.import_file(io.BytesIO(b'{"type": "note"}'), format="claude_code")
    with pytest.raises(LimitError, match="conversation_bytes"):
        chats.import_file(io.BytesIO(whole), limits=ImportLimits(conversation_bytes=2000))
