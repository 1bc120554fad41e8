"""A long history is read in part, and always gives what a fresh reader would get."""

from types import SimpleNamespace

import pytest
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation

from chatledger import ChatMessage, Message, Repository, ToolCall
from chatledger.integrations import kit
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerStore

REPLY = {"role": "assistant", "content": "Hm."}


def sdk(repository):
    async def turn(*texts):
        items = await read()
        pairs = [({"role": "user", "content": text}, REPLY) for text in texts]
        await ChatLedgerSession("s", repository).add_items([i for pair in pairs for i in pair])
        return items

    async def read():
        return await ChatLedgerSession("s", repository).get_items()

    return SimpleNamespace(turn=turn, read=read)


def pydantic(repository):
    async def turn(*texts):
        store = ChatLedgerStore(repository)
        conversation = await store.load("s") or Conversation(conversation_id="s")
        for text in texts:
            question = ai.ModelRequest([ai.UserPromptPart(text)])
            conversation.messages += [question, ai.ModelResponse([ai.TextPart("Hm.")])]
        await store.save(conversation)

    async def read():
        conversation = await ChatLedgerStore(repository).load("s")
        return conversation.messages if conversation else []

    return SimpleNamespace(turn=turn, read=read)


@pytest.fixture(params=[sdk, pydantic])
def adapter(request, async_chats, run):
    adapter = request.param(async_chats)
    run(adapter.turn(*(f"secret {n}" for n in range(30))))
    for text in "abc":
        run(adapter.turn(text))

    async def fresh():
        async with async_chats.transaction() as uncached:
            return await request.param(uncached).read()

    adapter.fresh = fresh
    return adapter


@pytest.fixture
def rows_read(monkeypatch):
    counts, original = [], Repository.list_messages

    def counted(*args, **options):
        rows = original(*args, **options)
        counts.append(len(rows))
        return rows

    monkeypatch.setattr(Repository, "list_messages", counted)
    return counts


def test_a_turn_reads_only_the_last_turns_and_shares_nothing(adapter, run, rows_read):
    run(adapter.turn("d"))
    first = run(adapter.read())
    assert 0 < max(rows_read) <= 6
    (first[0] if isinstance(first[0], dict) else first[0].parts).clear()
    assert run(adapter.read()) == run(adapter.fresh())


def first(chats):
    return chats.list_messages("s")[0].message_id


WRITES = {
    "edit": lambda chats: chats.update_message("s", first(chats), content="other"),
    "redact": lambda chats: chats.redact_message("s", first(chats)),
    "delete": lambda chats: chats.delete_message("s", first(chats)),
    "branch": lambda chats: chats.branch("s", first(chats)),
    "compact": lambda chats: chats.compact_messages("s", "A summary."),
    "erase": lambda chats: chats.erase_owner(),
}


@pytest.mark.parametrize("write", WRITES)
def test_another_repositorys_write_shows_at_once(adapter, async_chats, chats, run, write):
    WRITES[write](chats)
    late = [ChatMessage(role="user", content="Late.")]
    run(kit.awaited(kit.append, async_chats, "s", late))  # An own append must not hide it.
    history = run(adapter.read())
    assert history == run(adapter.fresh())
    assert "'secret 0'" not in repr(history[0])


def test_repeats_of_another_writers_messages_hide_no_redaction(adapter, async_chats, chats, run):
    ahead = chats.get_session("s").updated_at + 600_000  # By that writer's clock.
    said = [Message(role="user", content=key, key=key, created_at=ahead) for key in "ab"]
    chats.append("s", *said)
    WRITES["redact"](chats)
    for message in said:
        run(kit.awaited(kit.append, async_chats, "s", [message]))
    assert "'secret 0'" not in repr(run(adapter.read()))


@pytest.mark.filterwarnings("ignore:.*a tool call without a result")
def test_a_late_result_finds_its_call(adapter, async_chats, run):
    said = [ChatMessage(role=role, content="Hm.") for role in ("user", "assistant", "user")]
    call = ChatMessage(role="assistant", tool_calls=[ToolCall(id="c1", name="weather")])
    for new in ([call, *said], [ChatMessage(role="tool", tool_call_id="c1", content="Rain")]):
        run(kit.awaited(kit.append, async_chats, "s", new))
        assert run(adapter.read()) == run(adapter.fresh())


def test_a_history_beyond_the_bound_is_not_kept(adapter, run, rows_read, monkeypatch):
    monkeypatch.setattr(kit, "_CACHE_BYTES", 1100)
    for _ in range(3):
        run(adapter.read())
    assert rows_read[-1] == 66
