"""A thread keeps its users apart, and what was deleted or redacted stays so."""

import operator
import subprocess
import sys
import uuid
from collections import deque
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from chatledger import ConflictError, FormatError, InvalidInputError, NotFoundError, Repository
from chatledger.integrations.langchain import ChatLedgerCallback, ChatLedgerMiddleware
from chatledger.integrations.langgraph import ChatLedgerSaver
from tests.integrations.graphs import Case, Stamp, hoarding_graph, run_hoarding_graph
from tests.integrations.scripts import ScriptedChat, asks_weather, chat_model, weather
from tests.integrations.test_langgraph_saver import THREAD, agent, one_node, say, texts

HOARDED = Path(__file__).with_name("hoarded-0.2.0.jsonl")
DURABILITIES = ["sync", "async", "exit"]


def stored(chats, session="s"):
    """A thread's state and all its rows, as text."""
    state = [value for value in chats.get_state(session).values() if isinstance(value, bytes)]
    ids = chats.get_state(session)["langgraph/line"][0]
    rows = chats.get_messages(session, range(ids - 50, ids), include_deleted=True)
    return repr(state) + repr([row.to_model() for row in rows])


def the_row(chats, key, session="s"):
    [row] = chats.get_messages(session, [key])
    return row.message_id


@pytest.fixture
def whole(url):
    with Repository(url) as repository:
        yield repository


def test_a_saver_for_everybody_is_refused_beside_a_middleware_with_owners(whole):
    key, (ann, bob) = uuid.uuid4().hex, (uuid.uuid4().hex for _ in range(2))
    config = {"configurable": {"thread_id": key}}
    middleware = ChatLedgerMiddleware(whole, owner=lambda runtime: runtime.context["user"])
    graph = agent(ChatLedgerSaver(whole), middleware=[middleware])
    with pytest.raises(InvalidInputError, match="for_owner"):
        graph.invoke({"messages": ["I am Ann"]}, config, context={"user": ann})
    with pytest.raises(NotFoundError):
        whole.get_session(key)
    for user in ann, bob:
        theirs = graph.copy({"checkpointer": graph.checkpointer.for_owner(user)})
        said = theirs.invoke({"messages": [user]}, config, context={"user": user})["messages"]
        assert texts(said) == texts(whole.for_owner(user).list_messages(key))
        assert (len(said), said[0].text) == (2, user)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("kind", ["a view", "another repository"])
def test_a_saver_of_another_owner_is_refused_before_it_stores_a_prompt(
    whole, chats, url, run, kind, mode
):
    key, saver = uuid.uuid4().hex, ChatLedgerSaver(whole)
    config = {"configurable": {"thread_id": key}}
    with Repository(url) as other:
        owners = ChatLedgerMiddleware(other, owner=lambda runtime: chats.owner)
        graph = agent(
            saver, middleware=[ChatLedgerMiddleware(chats) if kind == "a view" else owners]
        )
        ask = graph.invoke if mode == "sync" else lambda *args: run(graph.ainvoke(*args))
        with pytest.raises(InvalidInputError, match="for_owner"):
            ask({"messages": ["I am Ann"]}, config)
        with pytest.raises(InvalidInputError, match="for_owner"):
            graph.update_state(config, {"messages": ["I am Ann"]})
    assert (whole.list_messages(key), whole.get_state(key)) == ([], {})
    assert texts(say(agent(saver), "unrelated", **config)) == ["unrelated", "reply 0"]
    saver.delete_thread(key)


def test_so_is_the_second_user_of_a_graph_that_only_contains_the_agent(whole, chats):
    config = {"configurable": {"thread_id": uuid.uuid4().hex}}
    model, saver = chat_model("a"), ChatLedgerSaver(whole)
    graph = one_node(saver, create_agent(model, middleware=[ChatLedgerMiddleware(chats)]))
    with pytest.raises(InvalidInputError, match="for_owner"):
        graph.invoke({"messages": ["I am Ann"]}, config)
    with pytest.raises(InvalidInputError, match="for_owner"):
        next(graph.stream({"messages": ["Hi"]}, config, stream_mode="values"))
    saver.for_owner("").delete_thread(config["configurable"]["thread_id"])
    assert model.seen == []


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("turns", [0, 1])
def test_a_run_in_progress_does_not_bring_an_erased_thread_back(chats, url, durability, turns):
    def erase(state):
        with Repository(url) as elsewhere:
            elsewhere.for_owner(chats.owner).erase_owner()
        return {"messages": [AIMessage("late")]}

    saver = ChatLedgerSaver(chats)
    for _ in range(turns):
        say(agent(saver), "earlier")
    with pytest.raises(ConflictError, match="deleted while"):
        one_node(saver, erase).invoke({"messages": ["Hi"]}, THREAD, durability=durability)
    assert chats.list_sessions().items == []
    assert texts(say(agent(saver), "anew")) == ["anew", "reply 0"]


@pytest.mark.parametrize("thread_id", ["s", uuid.uuid4()], ids=["text", "UUID"])
def test_nor_does_its_subgraph_write_to_a_new_thread_of_that_name(chats, run, thread_id):
    config = {"configurable": {"thread_id": thread_id}}
    saver, inner = ChatLedgerSaver(chats), one_node(None, lambda state: {})

    def start_again(state):
        saver.delete_thread(thread_id)
        agent(saver).invoke({"messages": ["anew"]}, config)
        return inner.invoke(state)

    with pytest.raises(ConflictError, match="deleted while"):
        run(one_node(saver, start_again).ainvoke({"messages": ["old"]}, config))
    assert texts(chats.list_messages(str(thread_id))) == ["anew", "reply 0"]
    assert not chats.search("old").items


@pytest.mark.parametrize("saver", [lambda chats: None, ChatLedgerSaver])
def test_nor_does_the_middleware(chats, saver):
    def weather(city: str):
        """Erases."""
        chats.erase_owner()
        return "Rain"

    model, middleware = chat_model(asks_weather("Oslo"), "Wet."), [ChatLedgerMiddleware(chats)]
    graph = create_agent(model, [weather], middleware=middleware, checkpointer=saver(chats))
    with pytest.raises((ConflictError, NotFoundError)):
        say(graph, "Hi")
    assert chats.list_sessions().items == []


def test_the_middleware_counts_calls_whose_session_goes_meanwhile(chats):
    def paid(tokens):
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        return AIMessage("Done.", usage_metadata=usage)

    def replies():
        chat_model(paid(100)).invoke("A call that leaves no message.")
        chats.purge_session("s")
        yield paid(10)

    model = ScriptedChat(messages=replies(), disable_streaming=True)
    graph = create_agent(model, middleware=[ChatLedgerMiddleware(chats)])
    with pytest.raises(NotFoundError):
        say(graph.with_config(callbacks=[ChatLedgerCallback()]), "Hi")
    assert chats.usage()[0].total_tokens == 110


def test_a_run_leaves_nothing_of_ours_in_configs(chats):
    config = {"configurable": {"thread_id": "s"}}
    graph = agent(ChatLedgerSaver(chats))
    events = list(graph.stream({"messages": ["Hi"]}, config, stream_mode="checkpoints"))
    assert "chatledger" not in repr([events, config, graph.get_state(config)])


def test_messages_in_containers_are_stored_once_and_come_back_whole(chats):
    savers = ChatLedgerSaver(chats), InMemorySaver()
    for saver in savers:
        run_hoarding_graph(saver)
    ours, theirs = (
        hoarding_graph(saver).get_state(THREAD).values
        for saver in (ChatLedgerSaver(chats), savers[1])
    )
    assert ours == theirs
    assert (type(ours["case"].stamp), type(ours["queue"])) == (Stamp, deque)
    [hit] = chats.search("Card").items  # Not by key: either version may be stored first.
    assert hit.message.text == "Card 4111"
    chats.update_message("s", hit.message.message_id, content="edited")
    now = hoarding_graph(savers[0]).get_state(THREAD).values
    case = now["case"]
    copies = case.reply, case.by_name["a"], case.pair[1], now["held"].message, now["queue"][0]
    assert texts(copies) == ["edited"] * 5


def test_a_chunk_comes_back_as_a_chunk(chats):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    call = {"id": "c", "name": "f", "args": '{"a": 1}', "index": 2}
    chunk = AIMessageChunk("Hi", tool_call_chunks=[call], chunk_position="last")
    say(one_node(ChatLedgerSaver(chats), lambda state: {}, State), chunk)
    assert say(one_node(ChatLedgerSaver(chats), lambda state: {}, State)) == [chunk]


def assert_redacted(chats, session="s"):
    for secret in "Card 4111", "by 4111", "card", "PIN":
        assert secret not in stored(chats, session)
    config = {"configurable": {"thread_id": session}}
    graph = hoarding_graph(ChatLedgerSaver(chats))
    state = graph.get_state(config).values
    assert texts(state["messages"]) == ["[removed]", "[gone]", "Paid"]
    assert [m.id for m in state["messages"]] == ["asked", "reply", "result"]
    assert (type(state["case"]), state["case"].reply.text) == (Case, "[gone]")
    assert (state["held"].message.text, state["case"].stamp) == ("[gone]", Stamp(by="Ann"))
    assert len(list(graph.get_state_history(config))) == 5
    said = say(agent(graph.checkpointer), "more", **config)
    assert texts(said) == texts(chats.list_messages(session))
    assert texts(said) == ["[removed]", "[gone]", "Paid", "more", "reply 0"]


@pytest.mark.parametrize("release", ["this", "0.2.0"])
def test_a_redaction_takes_every_version_and_copy(chats, release):
    if release == "this":
        run_hoarding_graph(ChatLedgerSaver(chats))
    else:
        chats.import_file(HOARDED, format="chatledger")
    ChatLedgerSaver(chats).copy_thread("s", "copy")
    fork = chats.fork_session("s").session_id
    assert "Card 4111" in stored(chats)
    chats.redact_message("s", the_row(chats, "asked"))
    chats.redact_message("s", chats.list_messages("s")[1].message_id, "[gone]")
    assert texts(chats.list_messages(fork)) == ["[removed]", "[gone]", "Paid"]
    assert not chats.search("4111").items
    assert_redacted(chats)
    assert_redacted(chats, "copy")


def test_it_does_so_with_keys_and_without_langgraph(tmp_path):
    url, keys = f"sqlite:///{tmp_path}/chat.db", [bytes(32)]
    with Repository(url, keys=keys) as chats:
        chats.upgrade()
        chats.import_file(HOARDED, format="chatledger")
        program = f"""if True:
            import sys
            sys.modules["langgraph"] = sys.modules["langchain_core"] = None
            from chatledger import Repository
            with Repository({url!r}, keys={keys!r}) as chats:
                chats.redact_message("s", {the_row(chats, "asked")})
                chats.redact_message("s", {the_row(chats, "reply")}, "[gone]")
        """
        subprocess.run([sys.executable, "-c", program], check=True)
        assert_redacted(chats)


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("spelled", [HumanMessage, lambda text: {"role": "user", "content": text}])
def test_a_run_in_progress_does_not_bring_redacted_text_back(chats, durability, spelled):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    def redact(state):
        for row in chats.list_messages("s")[:2]:
            chats.redact_message("s", row.message_id)
        return {"messages": [AIMessage("done")]}

    def call_tool(state):
        return Send("tool", state["messages"][1].tool_calls)

    saver = ChatLedgerSaver(chats)
    say(one_node(saver, lambda state: {}, State), spelled("my secret"), asks_weather("Oslo"))
    graph = StateGraph(State).add_node(redact).add_node("tool", lambda calls: {})
    graph = graph.add_edge(START, "redact").add_conditional_edges("redact", call_tool)
    graph.compile(checkpointer=saver).invoke({"messages": []}, THREAD, durability=durability)
    assert texts(chats.list_messages("s")) == ["[removed]", "[removed]", "done"]
    assert "secret" not in stored(chats)
    assert "city" not in stored(chats)


@pytest.mark.parametrize("cache_size", [0, 10**6])
def test_only_update_state_replaces_a_redacted_message(chats, cache_size):
    graph = agent(ChatLedgerSaver(chats, cache_size=cache_size))
    history = say(graph, HumanMessage("my secret", id="1"))
    chats.redact_message("s", the_row(chats, "1"))
    say(graph, *history, "2")
    assert "secret" not in stored(chats)
    graph.update_state(THREAD, {"messages": [HumanMessage("one", id="1")]})
    assert texts(say(graph, "3")) == ["one", "reply 0", "2", "reply 1", "3", "reply 2"]
    assert texts(chats.list_messages("s"))[0] == "one"


def test_the_graphs_own_summary_goes_with_what_it_stood_for(chats):
    keep = {"trigger": ("messages", 3), "keep": ("messages", 1)}
    summaries = SummarizationMiddleware(chat_model("They told a secret."), **keep)
    graph = agent(ChatLedgerSaver(chats), middleware=[summaries])
    say(graph, HumanMessage("my secret", id="1"))
    say(graph, HumanMessage("2", id="2"))
    chats.redact_message("s", the_row(chats, "2"))
    assert "told a secret" in stored(chats)
    chats.redact_message("s", the_row(chats, "1"))
    assert "secret" not in stored(chats)


def test_a_redaction_that_cannot_look_into_the_checkpoints_changes_nothing(chats):
    class Opaque(JsonPlusSerializer):
        def dumps_typed(self, value):
            return "reversed", super().dumps_typed([value])[1][::-1]

        def loads_typed(self, data):
            return super().loads_typed(("msgpack", data[1][::-1]))[0]

    say(agent(ChatLedgerSaver(chats, serde=Opaque())), HumanMessage("my secret", id="1"))
    with pytest.raises(FormatError, match="cannot be redacted"):
        chats.redact_message("s", the_row(chats, "1"))
    assert texts(chats.list_messages("s")) == ["my secret", "reply 0"]


def test_branching_is_refused_and_rewinding_reaches_the_state(chats):
    chats.import_file(HOARDED, format="chatledger")
    asked, reply, _ = chats.list_messages("s")
    with pytest.raises(InvalidInputError, match="time travel"):
        chats.branch("s", reply.message_id)
    with pytest.raises(InvalidInputError, match="time travel"):
        chats.switch_variant("s", the_row(chats, "reply"))
    with pytest.raises(InvalidInputError, match="copy_thread"):
        chats.fork_session("s", key="another thread")
    chats.rewind("s", asked.message_id)
    assert texts(say(agent(ChatLedgerSaver(chats)), "2")) == ["Pay", "2", "reply 0"]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_deleting_a_run_leaves_a_later_run_its_delta_channel(chats, durability):
    graph = agent(ChatLedgerSaver(chats), "delta")
    for run_id in "abc":
        config = THREAD | {"metadata": {"run_id": run_id}}
        said = graph.invoke({"messages": [run_id]}, config, durability=durability)["messages"]
    [*_, gone] = graph.checkpointer.list(THREAD, filter={"run_id": "b"})
    for run_id in "ba":
        graph.checkpointer.delete_for_runs([run_id])
        assert agent(ChatLedgerSaver(chats), "delta").get_state(THREAD).values["messages"] == said
    assert {found.metadata["run_id"] for found in graph.checkpointer.list(THREAD)} == {"c"}
    assert graph.checkpointer.get_tuple(gone.config) is None
    graph.checkpointer.delete_for_runs(["c"])
    assert chats.get_state("s", prefix="langgraph/c/") == {}


def test_pruning_finds_delta_channels_that_the_metadata_does_not_name(chats):
    class Unnamed(ChatLedgerSaver):
        def put(self, config, checkpoint, metadata, new_versions):
            known = {key: metadata[key] for key in ("source", "step", "parents")}
            return super().put(config, checkpoint, known, new_versions)

    graph = agent(Unnamed(chats), "delta")
    say(graph, "1")
    said = say(graph, "2")
    graph.checkpointer.prune(["s"])
    assert graph.get_state(THREAD).values["messages"] == said


def test_a_sync_node_may_run_a_subgraph_on_an_async_repository(async_chats, run):
    inner = one_node(None, lambda state: {"messages": [AIMessage("answer")]}, MessagesState)
    graph = one_node(ChatLedgerSaver(async_chats), lambda state: inner.invoke(state))
    assert texts(run(graph.ainvoke({"messages": ["Hi"]}, THREAD))["messages"]) == ["Hi", "answer"]


def test_a_graph_does_not_run_in_a_transaction(chats):
    with chats.transaction() as joined, pytest.raises(InvalidInputError, match="transaction"):
        say(agent(ChatLedgerSaver(joined)), "Hi")


def test_an_update_that_races_an_erase_does_not_bring_the_thread_back(chats):
    def erasing(state):
        if state["messages"][-1].text == "late":
            chats.erase_owner()
        return []

    graph = StateGraph(MessagesState).add_node("node", lambda state: {}).add_edge(START, "node")
    graph = graph.add_conditional_edges("node", erasing).compile(ChatLedgerSaver(chats))
    say(graph, "my secret")
    with pytest.raises(ConflictError, match="deleted while"):
        graph.update_state(THREAD, {"messages": ["late"]}, as_node="node")
    assert chats.list_sessions().items == []


def test_a_redaction_reaches_the_request_for_approval(chats):
    asks = [HumanInTheLoopMiddleware({"weather": True})]
    model = chat_model(asks_weather("Hideout", id="reply"), "Done")
    graph = create_agent(model, [weather], middleware=asks, checkpointer=ChatLedgerSaver(chats))
    say(graph, "Hi")
    chats.redact_message("s", the_row(chats, "reply"))
    [asked] = graph.get_state(THREAD).interrupts
    assert asked.value["action_requests"] == [
        {"name": "weather", "args": {}, "description": "[removed]"}
    ]
    assert "Hideout" not in stored(chats).replace("call_Hideout", "")
    done = graph.invoke(Command(resume={"decisions": [{"type": "reject"}]}), THREAD)
    assert done["messages"][-1].text == "Done"


@pytest.mark.parametrize("with_message", [False, True])
def test_and_any_question_that_quotes_the_message(chats, with_message):
    def ask(state):
        about = state["messages"][:with_message]
        interrupt({"ask": f"Send {state['messages'][0].text}? It is secretive.", "about": about})

    graph = one_node(ChatLedgerSaver(chats), ask)
    say(graph, HumanMessage("secret", id="1"))
    chats.redact_message("s", the_row(chats, "1"))
    [asked] = graph.get_state(THREAD).interrupts
    assert asked.value["ask"] == "Send [removed]? It is secretive."
    assert texts(asked.value["about"]) == ["[removed]"] * with_message


@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_deleting_a_revised_message_uncovers_no_earlier_version(chats, channel):
    graph = agent(ChatLedgerSaver(chats), channel)
    say(graph, HumanMessage("first draft", id="1"))
    graph.update_state(THREAD, {"messages": [HumanMessage("revised", id="1")]})
    chats.delete_message("s", chats.list_messages("s")[0].message_id)
    assert texts(graph.get_state(THREAD).values["messages"]) == ["reply 0"]
    assert texts(say(graph, "2")) == texts(chats.list_messages("s")) == ["reply 0", "2", "reply 1"]


def test_a_redaction_reaches_the_copies_of_a_thread_that_moved_in(chats):
    old, saver = InMemorySaver(), ChatLedgerSaver(chats)
    say(agent(old), "Hi")
    saver.import_thread(old, "s")
    saver.copy_thread("s", "copy")
    chats.redact_message("s", chats.list_messages("s")[1].message_id)
    assert texts(chats.list_messages("copy")) == ["Hi", "[removed]"]


@pytest.mark.parametrize(
    "name",
    [
        "langgraph._internal._constants.CONFIG_KEY_RUNTIME",
        "langgraph.checkpoint.serde.types._TranscriptWrite",
    ],
)
def test_a_langgraph_without_a_private_name_is_refused_and_nothing_is_lost(
    chats, monkeypatch, name
):
    said = say(agent(ChatLedgerSaver(chats), "transcript"), "Hi")
    with monkeypatch.context() as patch:
        patch.delattr(name)
        with pytest.raises(InvalidInputError, match=name.rpartition(".")[2]):
            ChatLedgerSaver(chats)
    assert agent(ChatLedgerSaver(chats), "transcript").get_state(THREAD).values["messages"] == said
