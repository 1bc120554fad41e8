"""A long history is read in part, and always gives what a fresh reader would get."""

import io
import tracemalloc
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation

from chatledger import AsyncRepository, ChatMessage, ToolCall
from chatledger.formats import openai_responses
from chatledger.integrations import kit
from chatledger.integrations.langgraph import ChatLedgerSaver
from chatledger.integrations.langgraph.threads import Memory
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerStore
from tests.databases import plain_engine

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


def graph(repository):
    built = StateGraph(MessagesState).add_node("rest", lambda state: {}).add_edge(START, "rest")
    app = built.compile(checkpointer=ChatLedgerSaver(repository))
    config = {"configurable": {"thread_id": "s"}}

    async def turn(*texts):
        said = [m for text in texts for m in (HumanMessage(text), AIMessage("Hm."))]
        await app.aupdate_state(config, {"messages": said}, as_node="rest")

    async def read():
        return (await app.aget_state(config)).values.get("messages", [])

    return SimpleNamespace(turn=turn, read=read)


# The saver gives only the messages that its checkpoints hold.
any_writers = pytest.mark.parametrize("adapter", [sdk, pydantic], indirect=True)


@pytest.fixture(params=[sdk, pydantic, graph])
def adapter(request, url, async_chats, run):
    """A session of 66 messages that is cached. `other` is the adapter in another process."""
    adapter = request.param(async_chats)
    run(adapter.turn(*(f"secret {n}" for n in range(30))))
    for said in "abc":
        run(adapter.turn(said))
    run(adapter.read())

    async def fresh():
        async with AsyncRepository(url) as uncached:
            return await request.param(uncached.for_owner(async_chats.owner)).read()

    other = AsyncRepository(url)
    adapter.fresh, adapter.other = fresh, request.param(other.for_owner(async_chats.owner))
    adapter.on = request.param
    yield adapter
    run(other.close())


def behind_its_back(url, chats, statement):
    with plain_engine(url).begin() as connection:
        session = chats.get_session("s").session_id
        connection.execute(sa.text(statement), {"session": session})


OVERWRITE = (
    "UPDATE chatledger_messages SET content = 'read again'"
    " WHERE session_id = :session AND position = 1"
)


def test_turns_of_any_process_leave_the_start_unread(adapter, url, chats, run):
    behind_its_back(url, chats, OVERWRITE)
    run(adapter.turn("d"))
    run(adapter.other.turn("e"))
    history, fresh = run(adapter.read()), run(adapter.fresh())
    assert "'secret 0'" in repr(history[0])
    assert "'read again'" in repr(fresh[0])
    assert (len(history), history[1:]) == (70, fresh[1:])


def test_two_readers_share_nothing(adapter, run):
    for message in run(adapter.read()):
        (message if isinstance(message, dict) else vars(message)).clear()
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


@any_writers
@pytest.mark.parametrize("write", WRITES)
def test_another_repositorys_write_shows_at_once(adapter, async_chats, chats, run, write):
    WRITES[write](chats)
    late = [ChatMessage(role="user", content="Late.")]
    run(kit.awaited(kit.append, async_chats, "s", late))  # An own append must not hide it.
    history = run(adapter.read())
    assert history == run(adapter.fresh())
    assert "'secret 0'" not in repr(history[0])


def backup_of(chats):
    chats.export_file(file := io.BytesIO(), format="chatledger")
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("remove", ["erase", "purge"])
def test_a_version_that_comes_round_again_hides_no_redaction(adapter, chats, run, clock, remove):
    backup = backup_of(chats)
    cached = chats.update_session("s", touch=False)
    assert "'secret 0'" in repr(run(adapter.read()))
    chats.erase_owner() if remove == "erase" else chats.purge_session("s")
    chats.import_file(backup, format="chatledger")
    WRITES["redact"](chats)
    assert chats.get_session("s") == cached
    history = run(adapter.read())
    assert history == run(adapter.fresh())
    assert "'secret 0'" not in repr(history)


@pytest.mark.parametrize("adapter", [pydantic, graph], indirect=True)
def test_nor_does_one_that_was_rolled_back(adapter, url, chats, run):
    with plain_engine(url).connect() as connection:
        joined = chats.using(connection)
        read = adapter.on(joined).read
        for said in "rolled back", "kept":
            joined.update_message("s", first(joined), content=said, touch=False)
            assert said in repr(run(read())[0])
            connection.rollback()
    assert "'secret 0'" in repr(run(adapter.read())[0])


@pytest.mark.parametrize("adapter", [sdk], indirect=True)
def test_appends_that_the_database_has_lost_are_forgotten(adapter, url, chats, run):
    behind_its_back(
        url, chats, "DELETE FROM chatledger_messages WHERE session_id = :session AND position > 60"
    )
    behind_its_back(
        url,
        chats,
        "UPDATE chatledger_sessions SET version = version - 3, last_position = last_position - 6,"
        " last_message_id = last_message_id - 6 WHERE session_id = :session",
    )
    for said in "xyz":
        run(adapter.other.turn(said))
    assert [item["content"] for item in run(adapter.read())[-6::2]] == ["x", "y", "z"]


@any_writers
@pytest.mark.filterwarnings("error:.*without its call", "ignore:.*a tool call without a result")
def test_a_late_result_finds_its_call(adapter, async_chats, run):
    said = [ChatMessage(role=role, content="Hm.") for role in ("user", "assistant", "user")]
    call = ChatMessage(role="assistant", tool_calls=[ToolCall(id="c1", name="weather")])
    for new in ([call, *said], [ChatMessage(role="tool", tool_call_id="c1", content="Rain")]):
        run(kit.awaited(kit.append, async_chats, "s", new))
        assert run(adapter.read()) == run(adapter.fresh())


def response(*items):
    return openai_responses.decode_response({"output": list(items)})


def answer(item_id):
    text = {"type": "output_text", "text": "Hm.", "annotations": []}
    return {"type": "message", "id": item_id, "role": "assistant", "content": [text]}


def round_of(call_id):
    return [
        ChatMessage(role="assistant", tool_calls=[ToolCall(id=call_id, name="weather")]),
        ChatMessage(role="tool", tool_call_id=call_id, content="Rain"),
    ]


MCP = {"name": "weather", "arguments": "{}", "server_label": "sky"}
APPROVAL = [
    {"type": "mcp_approval_request", "id": "ask", **MCP},
    {"type": "mcp_approval_response", "approval_request_id": "ask", "approve": True},
]
TIES = {
    "an item's id": (response(answer("msg_1")), response(answer("msg_1"))),
    "ids that are cut alike": (round_of("c" * 80 + "1"), round_of("c" * 80 + "2")),
    "an approval": (
        openai_responses.decode({"input": APPROVAL}),
        response({"type": "mcp_call", "id": "mcp_1", "approval_request_id": "ask", **MCP}),
    ),
}


@pytest.mark.parametrize("adapter", [sdk], indirect=True)
@pytest.mark.parametrize("tie", TIES)
@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
def test_an_item_is_written_with_the_earlier_ones_in_view(adapter, chats, run, tie):
    for said in TIES[tie]:
        chats.append("s", ChatMessage(role="user", content="And?"), *said, ChatMessage(**REPLY))
        for text in "de":
            assert run(adapter.read()) == run(adapter.fresh())
            run(adapter.turn(text))


@pytest.mark.parametrize("adapter", [sdk], indirect=True)
def test_items_of_a_chat_completions_model_leave_the_start_unread(adapter, url, chats, run):
    """The SDK gives them all the same id."""
    for number in range(4):
        call = {"type": "function_call", "name": "weather", "arguments": "{}", "id": "__fake_id__"}
        result = {"type": "function_call_output", "output": "Rain"}
        items = [item | {"call_id": f"c{number}"} for item in (call, result)]
        turn = [{"role": "user", "content": "And?"}, *items, answer("__fake_id__")]
        chats.append("s", *openai_responses.decode({"input": turn}))
        assert run(adapter.read()) == run(adapter.fresh())
    behind_its_back(url, chats, OVERWRITE)
    assert "'secret 0'" in repr(run(adapter.read())[0])


@pytest.mark.parametrize(
    "artifact",
    [
        lambda: "x" * 20_000 + chr(0x1F600),
        lambda: [Document(chr(120) * 20_000)],
        lambda: [{"score": n / 3} for n in range(200)],
    ],
)
def test_the_saver_counts_what_a_message_really_takes(artifact):
    memory = Memory()
    tracemalloc.start()
    try:
        for row in range(50):
            memory.add(row, ToolMessage("Found.", tool_call_id="c", artifact=artifact()))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.8 < memory.size / held < 1.5


@any_writers
def test_a_history_beyond_the_bound_is_not_kept(adapter, url, chats, run, limit):
    limit(memory_bytes=1100)
    run(adapter.read())
    behind_its_back(url, chats, OVERWRITE)
    assert "'read again'" in repr(run(adapter.read())[0])
