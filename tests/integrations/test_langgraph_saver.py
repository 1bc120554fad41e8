"""What the saver stores, and how that gets on with the rest of the repository."""

import base64
import io
import operator
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import count
from typing import Annotated, TypedDict

import numpy as np
import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from chatledger import ChatMessage, ConflictError, FormatError, InvalidInputError, Repository
from chatledger.formats.checkpoints import fold, unfold
from chatledger.integrations.langchain import ChatLedgerMiddleware
from chatledger.integrations.langgraph import ChatLedgerSaver
from tests.databases import new_database
from tests.integrations.graphs import CHANNELS, Verdict, every_graph, play, portable
from tests.integrations.scripts import asks_weather, chat_model, weather
from tests.storage.statements import recorded

THREAD = {"configurable": {"thread_id": "s"}}
USAGE = {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}


def texts(messages):
    return [message.text for message in messages]


def agent(saver, channel="add_messages", **options):
    class State(AgentState):
        messages: Annotated[list, CHANNELS[channel]()]

    replies = (AIMessage(f"reply {n}", usage_metadata=USAGE) for n in count())
    model = chat_model()
    model.messages = replies
    return create_agent(model, checkpointer=saver, state_schema=State, **options)


def one_node(saver, node, state=MessagesState):
    graph = StateGraph(state).add_node("node", node).add_edge(START, "node")
    return graph.compile(checkpointer=saver)


def say(graph, *messages, **config):
    return graph.invoke({"messages": list(messages)}, THREAD | config)["messages"]


def everything(graph):
    return repr(list(graph.checkpointer.list(THREAD)))


def tokens(chats):
    return sum(row.total_tokens for row in chats.usage())


def state_size(chats):
    return sum(len(name) + len(repr(value)) for name, value in chats.get_state("s").items())


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_message_is_stored_once_however_it_is_spelled(chats, channel):
    photo = base64.b64encode(random.Random(0).randbytes(300_000)).decode()
    graph = agent(ChatLedgerSaver(chats), channel)
    say(
        graph, {"role": "user", "content": [{"type": "image", "base64": photo, "mime_type": "a/b"}]}
    )
    say(graph, "needle one")
    state = say(graph, ("user", "needle two"), HumanMessage("needle three"))
    assert state[0].content[0]["base64"] == photo
    assert texts(chats.list_messages("s")) == texts(state)
    assert len(chats.search("needle").items) == 3
    assert "needle" not in repr(chats.get_state("s"))
    assert state_size(chats) < 30_000
    assert tokens(chats) == 12


def test_a_turn_costs_the_same_after_ten_times_the_messages(chats):
    costs = []
    for size in (30, 300):
        graph = agent(ChatLedgerSaver(chats))
        say(graph, *map(str, range(size)))
        before = state_size(chats)
        with recorded() as statements:
            graph.invoke({"messages": ["Hi"]}, THREAD, durability="sync")
        assert not [sql for sql, _ in statements if sql.startswith("SELECT") and "parts" in sql]
        costs.append(state_size(chats) - before)
        chats.purge_session("s")
    assert costs[1] < costs[0] * 1.1


def test_a_list_of_scattered_ids_grows_by_what_is_new():
    ids, chunks, written = list(range(0, 3000, 3)), {}, 0
    for length in range(0, len(ids), 3):
        folded = fold(ids[:length], chunks)
        assert list(unfold(folded, chunks)) == ids[:length]
        written = max(written, len(folded))
    assert (written <= 32, len(chunks) < len(ids) / 6) == (True, True)


def test_a_thread_with_scattered_messages_loads_from_nothing(chats):
    graph = one_node(ChatLedgerSaver(chats), lambda state: {})
    messages = say(graph, *map(str, range(200)))
    kept = say(graph, *(RemoveMessage(message.id) for message in messages[::2]))
    assert texts(chats.list_messages("s")) == texts(messages[1::2])
    assert say(one_node(ChatLedgerSaver(chats), lambda state: {})) == kept


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_redaction_or_deletion_shows_in_every_checkpoint(chats, channel):
    graph = agent(ChatLedgerSaver(chats), channel)
    say(graph, {"role": "user", "content": "my secret"})
    say(graph, "my password")
    assert "secret" in everything(graph)
    first, _, second, _ = chats.list_messages("s")
    chats.update_message("s", first.message_id, content="redacted")
    chats.delete_message("s", second.message_id)
    said = ["redacted", "reply 0", "reply 1", "more", "reply 2"]
    assert texts(say(graph, "more")) == texts(chats.list_messages("s")) == said
    assert "secret" not in everything(graph)
    assert "password" not in everything(graph)


@pytest.mark.parametrize("cache_size", [0, 10**6])
def test_a_run_in_progress_does_not_undo_a_redaction(chats, cache_size):
    def redact(state):
        if len(state["messages"]) > 1:
            chats.update_message("s", chats.list_messages("s")[0].message_id, content="redacted")
            graph.get_state(THREAD)
            return {"messages": [*state["messages"], AIMessage("done")]}
        return {}

    graph = one_node(ChatLedgerSaver(chats, cache_size=cache_size), redact)
    say(graph, "my secret")
    say(graph, "forget it")
    assert texts(chats.list_messages("s")) == ["redacted", "forget it", "done"]
    assert "secret" not in everything(graph)
    assert not chats.search("secret").items


def test_a_message_changed_in_place_is_a_new_version_that_costs_nothing(chats):
    graph = agent(ChatLedgerSaver(chats))
    say(graph, "1")
    before = graph.get_state(THREAD)
    reply = say(graph, "2")[1]
    reply.content, reply.additional_kwargs["by"] = "better", "Ann"
    assert graph.get_state(THREAD).values["messages"][1].additional_kwargs == {}
    graph.update_state(THREAD, {"messages": [reply]})
    assert texts(chats.list_messages("s")) == ["1", "better", "2", "reply 1"]
    assert texts(graph.get_state(before.config).values["messages"]) == ["1", "reply 0"]
    assert tokens(chats) == 8


def test_unusual_messages_come_back_and_can_be_redacted(chats):
    odd = [Verdict("my secret", score=3), AIMessage("array", artifact=np.arange(3))]
    graph = one_node(ChatLedgerSaver(chats), lambda state: {"messages": odd})
    say(graph, "Hi")
    chats.update_message("s", chats.list_messages("s")[1].message_id, content="redacted")
    _, verdict, array = say(one_node(ChatLedgerSaver(chats), lambda state: {"messages": []}))
    assert (type(verdict), verdict.text, verdict.score) == (Verdict, "redacted", 3)
    assert list(array.artifact) == [0, 1, 2]
    assert texts(chats.list_messages("s")) == ["Hi", "redacted", "array"]
    assert len(chats.search("array").items) == 1


@pytest.mark.parametrize(
    "make", [AIMessage, AIMessageChunk, lambda text: {"role": "assistant", "content": text}]
)
def test_a_plain_list_under_another_key_keeps_messages_that_are_alike(chats, make):
    class State(TypedDict):
        history: Annotated[list, operator.add]

    for _ in range(3):
        saver = ChatLedgerSaver(chats, messages_key="history")
        graph = one_node(saver, lambda state: {"history": [make("ok")]}, State)
        graph.invoke({"history": [make("ok"), 7]}, THREAD)
    assert graph.get_state(THREAD).values["history"] == [make("ok"), 7, make("ok")] * 3
    assert len(chats.search("ok").items) == len(chats.list_messages("s")) == 6


@pytest.mark.parametrize("message_id", ["long" * 100, "a\0", ""], ids=["long", "NUL", "empty"])
def test_any_id_will_do(chats, message_id):
    for _ in range(2):
        graph = one_node(ChatLedgerSaver(chats), lambda state: {})
        [message] = say(graph, HumanMessage("Hi", id=message_id))
    assert (message.id, len(chats.search("Hi").items)) == (message_id, 1)


class ModelState(BaseModel):
    messages: Annotated[list, add_messages]
    topic: str


def test_input_that_is_a_model_holds_no_message(chats):
    graph = one_node(ChatLedgerSaver(chats), lambda state: {}, ModelState)
    given = ModelState(messages=[HumanMessage("needle", id="1")], topic="a")
    graph.invoke(given, THREAD)
    *_, first = graph.checkpointer.list(THREAD)
    assert first.checkpoint["channel_values"][START] == given
    assert "needle" not in repr(chats.get_state("s"))


def test_what_others_append_or_archive_stays_as_it_is(chats):
    graph = agent(ChatLedgerSaver(chats))
    first = say(graph, "1")
    [note] = chats.append("s", ChatMessage(role="user", content="by hand"))
    chats.compact_messages("s", "So far.", before=note.message_id)
    assert texts(say(graph, "2")) == ["1", "reply 0", "2", "reply 1"]
    graph.update_state(THREAD, {"messages": [HumanMessage("one", id=first[0].id)]})
    assert texts(chats.list_messages("s")) == ["So far.", "by hand", "one", "2", "reply 1"]
    assert texts(graph.get_state(THREAD).values["messages"]) == ["one", "reply 0", "2", "reply 1"]


def test_workers_that_share_a_thread_lose_nothing(chats):
    graphs = [one_node(ChatLedgerSaver(chats), lambda state: {}) for _ in range(3)]
    for number in range(6):
        say(graphs[number % 3], str(number))
    assert texts(chats.list_messages("s")) == list("012345")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(say, graphs, "abc"))
    history = [state.values["messages"] for state in graphs[0].get_state_history(THREAD)]
    assert all(result in history for result in results)
    assert texts(say(graphs[0], "end")) == texts(chats.list_messages("s"))


def test_a_worker_loads_only_what_another_added_unless_there_was_an_edit(chats):
    one, other = (one_node(ChatLedgerSaver(chats), lambda state: {}) for _ in range(2))
    first = say(one, "my secret")[0]
    [row] = chats.list_messages("s")
    say(other, "2")
    with recorded() as statements:
        assert say(one, "3")[0] == first
    loads = [str(given) for sql, given in statements if sql.startswith("SELECT") and "parts" in sql]
    assert len(loads) == 1
    assert str(row.message_id) not in loads[0]
    chats.update_message("s", row.message_id, content="redacted")
    say(other, "4")
    assert texts(say(one, "5")) == ["redacted", *"2345"]


def test_two_workers_that_write_the_same_message_both_keep_their_writes(chats):
    savers = [ChatLedgerSaver(chats), ChatLedgerSaver(chats)]
    graphs = [one_node(saver, lambda state: {}) for saver in savers]
    say(graphs[0], "1")
    config = graphs[1].update_state(THREAD, {"messages": []})
    for task, saver in zip("ab", savers, strict=True):
        saver.put_writes(config, [("messages", AIMessage("same", id="m"))], task)
    assert [task for task, _, _ in savers[0].get_tuple(config).pending_writes] == ["a", "b"]
    assert texts(chats.list_messages("s")) == ["1", "same"]


def test_a_backup_has_the_checkpoints_and_what_is_aside(chats):
    graph, file = agent(ChatLedgerSaver(chats)), io.BytesIO()
    say(graph, RemoveMessage(say(graph, "1")[0].id), "2")
    expected = list(graph.get_state_history(THREAD))
    chats.export_file(file, format="chatledger")
    chats.erase_owner()
    chats.import_file(io.BytesIO(file.getvalue()), format="chatledger")
    assert list(agent(ChatLedgerSaver(chats)).get_state_history(THREAD)) == expected
    assert texts(chats.list_messages("s")) == ["reply 0", "2", "reply 1"]


def test_owners_are_apart_and_erasing_takes_everything(root, run):
    saver = ChatLedgerSaver(getattr(root, "wrapped", root))
    for owner in ("ann", "bob", "ann"):
        graph = agent(saver.for_owner(owner))
        state = run(graph.ainvoke({"messages": [owner]}, THREAD))["messages"]
    assert texts(state[::2]) == ["ann", "ann"]
    root.for_owner("ann").erase_owner()
    found = [run(saver.for_owner(owner).aget_tuple(THREAD)) for owner in ("", "ann", "bob")]
    assert [bool(one) for one in found] == [False, False, True]
    assert len(run(graph.ainvoke({"messages": ["again"]}, THREAD))["messages"]) == 2


def test_a_deleted_session_hides_its_thread_until_it_is_restored(chats):
    graph = agent(ChatLedgerSaver(chats))
    said = say(graph, "1")
    chats.delete_session("s")
    assert graph.get_state(THREAD).values == {}
    with pytest.raises(ConflictError, match="restore"):
        say(graph, "2")
    chats.restore_session("s")
    assert graph.get_state(THREAD).values["messages"] == said


@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_pruning_keeps_the_state_and_the_messages(chats, channel):
    graph = agent(ChatLedgerSaver(chats), channel)
    for number in range(5):
        said = say(graph, str(number))
    before = state_size(chats)
    graph.checkpointer.prune(["s"])
    assert state_size(chats) < before / 2
    assert agent(ChatLedgerSaver(chats), channel).get_state(THREAD).values["messages"] == said
    assert texts(chats.list_messages("s")) == texts(said)


@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_deleting_a_run_takes_its_messages_off_the_line(chats, channel):
    saver = ChatLedgerSaver(chats)
    for run_id in "ab":
        say(agent(saver, channel), run_id, metadata={"run_id": run_id})
    assert len(list(saver.list(None, filter={"run_id": "b"}, limit=2))) == 2
    saver.delete_for_runs(["b"])
    assert texts(chats.list_messages("s")) == ["a", "reply 0"]
    saver.delete_for_runs(["a"])
    assert (chats.list_messages("s"), list(saver.list(None))) == ([], [])


def test_a_listing_across_threads_gives_the_newest_first(chats, run):
    async def listed(**options):
        return [one async for one in saver.alist(None, **options)]

    saver = ChatLedgerSaver(chats)
    for thread_id in "aba":
        say(agent(saver), "Hi", configurable={"thread_id": thread_id})
    found = list(saver.list(None))
    assert "".join(one.config["configurable"]["thread_id"] for one in found) == "aaabbbaaa"
    assert run(listed(before=found[1].config, limit=3)) == found[2:5]


def test_a_copy_costs_no_tokens_and_overwrites_nothing(chats):
    graph = agent(ChatLedgerSaver(chats))
    say(graph, "1")
    graph.checkpointer.copy_thread("s", "copy")
    assert tokens(chats) == 4
    say(graph, "2", configurable={"thread_id": "copy"})
    assert texts(chats.list_messages("copy")) == ["1", "reply 0", "2", "reply 1"]
    with pytest.raises(ConflictError, match="already"):
        graph.checkpointer.copy_thread("s", "copy")


@contextmanager
def old_saver(backend, folder):
    if backend != "postgres":
        with SqliteSaver.from_conn_string(":memory:") as saver:
            yield saver
        return
    kind = pytest.importorskip("langgraph.checkpoint.postgres").PostgresSaver
    with new_database(backend, folder) as url, kind.from_conn_string(url) as saver:
        saver.setup()
        yield saver


@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_a_thread_moves_in_with_its_history(chats, channel, backend, tmp_path):
    with old_saver(backend, tmp_path) as source:
        old, saver = every_graph(source, channel), ChatLedgerSaver(chats)
        *_, (thread, _, _) = play(old, channel, steps=12)
        thread_id = thread["configurable"]["thread_id"]
        assert saver.import_thread(source, thread_id) == len(list(source.list(thread))) > 20
        old.invoke({"messages": ["Hi"], "turn": "last", "plan": ["shared"], "pick": 0}, thread)
        assert 0 < saver.import_thread(source, thread_id) < 10
        assert saver.import_thread(source, thread_id) == 0
        new = every_graph(saver, channel)
        assert list(new.get_state_history(thread)) == list(old.get_state_history(thread))
        for answer in "ab":
            done, expected = (graph.invoke(Command(resume=answer), thread) for graph in (new, old))
    assert portable(done) == portable(expected)
    assert texts(chats.list_messages(thread_id)) == texts(done["messages"])


@pytest.mark.parametrize("artifact", [np.arange(3), {"mean": float("nan")}], ids=["array", "NaN"])
def test_moving_in_again_stores_nothing_twice_and_undoes_no_edit(chats, artifact):
    source = InMemorySaver()
    graph = one_node(source, lambda state: {"messages": [AIMessage("table", artifact=artifact)]})
    say(graph, "my secret")
    say(one_node(source, lambda state: interrupt(state["messages"][:1])), "my password")
    ChatLedgerSaver(chats).import_thread(source, "s")
    first, _, last = chats.list_messages("s")
    chats.update_message("s", first.message_id, content="redacted")
    chats.delete_message("s", last.message_id)
    before = chats.get_state("s")
    assert ChatLedgerSaver(chats).import_thread(source, "s") == 0
    assert texts(chats.list_messages("s")) == ["redacted", "table"]
    assert (len(chats.search("table").items), chats.get_state("s")) == (1, before)


def test_moving_in_again_follows_a_task_to_its_next_interrupt(chats):
    def ask(state):
        return {"messages": ["".join(interrupt(question) for question in "123")]}

    source, saver = InMemorySaver(), ChatLedgerSaver(chats)
    for given in ({"messages": ["Hi"]}, Command(resume="a"), Command(resume="b")):
        one_node(source, ask).invoke(given, THREAD)
        saver.import_thread(source, "s")
    graph = one_node(saver, ask)
    assert [one.value for one in graph.get_state(THREAD).interrupts] == ["3"]
    assert texts(graph.invoke(Command(resume="c"), THREAD)["messages"]) == ["Hi", "abc"]


def test_a_thread_with_counted_versions_moves_in_with_its_branches(chats):
    class Counting(SqliteSaver):
        get_next_version = BaseCheckpointSaver.get_next_version

    with Counting.from_conn_string(":memory:") as source:
        old, saver = agent(source), ChatLedgerSaver(chats)
        say(old, "1")
        fork = old.get_state(THREAD).config
        for text in "ab":
            old.invoke({"messages": [text]}, fork)
        saver.import_thread(source, "s")
        new = agent(saver)
        assert list(new.get_state_history(THREAD)) == list(old.get_state_history(THREAD))
    assert texts(say(new, "2")) == ["1", "reply 0", "b", "reply 2", "2", "reply 0"]


def test_moving_in_adopts_what_the_middleware_stored(chats):
    source = InMemorySaver()
    graph = agent(source, middleware=[ChatLedgerMiddleware(chats)])
    say(graph, "1")
    say(graph, "2")
    stored = [message.message_id for message in chats.list_messages("s")]
    ChatLedgerSaver(chats).import_thread(source, "s")
    assert [message.message_id for message in chats.list_messages("s")] == stored
    assert tokens(chats) == 8


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_beside_the_middleware_nothing_is_stored_twice(chats, async_chats, run, kind):
    repository = chats if kind == "sync" else async_chats
    model = chat_model(asks_weather("Oslo", usage_metadata=USAGE), "Wet.", "Welcome.")
    middleware = [
        ChatLedgerMiddleware(repository),
        PIIMiddleware("email"),
        HumanInTheLoopMiddleware({"weather": True}),
    ]
    saver = ChatLedgerSaver(repository)
    graph = create_agent(model, [weather], middleware=middleware, checkpointer=saver)
    ask = graph.invoke if kind == "sync" else lambda *args: run(graph.ainvoke(*args))
    assert "__interrupt__" in ask({"messages": ["I am a@a.example"]}, THREAD)
    ask(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    said = ["I am [REDACTED_EMAIL]", "", "Rain in Oslo", "Wet."]
    stored = chats.list_messages("s")
    assert texts(stored) == said
    assert texts(model.seen[-1]) == said[:-1]
    chats.compact_messages("s", "So far.", before=stored[-1].message_id)
    ask({"messages": ["Thanks"]}, THREAD)
    assert texts(model.seen[-1]) == ["So far.", "Wet.", "Thanks"]
    assert (len(chats.search("Rain", roles=["tool"]).items), tokens(chats)) == (1, 4)


def test_the_middleware_still_saves_to_a_session_of_its_own(chats):
    other = chats.create_session().session_id
    graph = agent(ChatLedgerSaver(chats), middleware=[ChatLedgerMiddleware(chats, other)])
    say(graph, "1")
    assert texts(chats.list_messages(other)) == texts(chats.list_messages("s")) == ["1", "reply 0"]


def test_pickles_are_neither_stored_nor_loaded(chats):
    class State(TypedDict):
        value: object

    saver = ChatLedgerSaver(chats, serde=JsonPlusSerializer(pickle_fallback=True))
    graph = one_node(saver, lambda state: {}, State)
    graph.invoke({"value": 1}, THREAD)
    with pytest.raises(FormatError, match="pickle"):
        graph.invoke({"value": Fraction(1, 3)}, THREAD, durability="exit")
    names = chats.get_state("s", prefix="langgraph/v/")
    chats.set_state("s", dict.fromkeys(names, b'["pickle","",[]]\n' + pickle.dumps(2)))
    with pytest.raises(FormatError, match="pickle"):
        ChatLedgerSaver(chats, serde=saver.serde).get_tuple(THREAD)


def strict(*classes):
    """The serializer that a graph with these classes has under LANGGRAPH_STRICT_MSGPACK."""
    return JsonPlusSerializer(allowed_msgpack_modules=None).with_msgpack_allowlist(classes)


def test_a_read_that_may_not_rebuild_a_class_does_not_take_it_from_the_graph(chats):
    say(one_node(ChatLedgerSaver(chats), lambda state: {"messages": [Verdict("a")]}), "Hi")
    bare = ChatLedgerSaver(chats, serde=strict())
    of_graph = bare.with_allowlist([Verdict])
    for saver, kind in [(bare, AIMessage), (of_graph, Verdict), (bare, AIMessage)]:
        assert type(saver.get_tuple(THREAD).checkpoint["channel_values"]["messages"][1]) is kind


def test_a_thread_does_not_move_in_without_its_classes(chats):
    source, saver = InMemorySaver(serde=strict()), ChatLedgerSaver(chats)
    say(one_node(source, lambda state: {"messages": [Verdict("a")]}), "Hi")
    with pytest.raises(FormatError, match="may not load Verdict"):
        saver.import_thread(source, "s")
    assert not chats.list_sessions().items
    saver.import_thread(source.with_allowlist([Verdict]), "s")
    assert type(say(one_node(saver, lambda state: {}))[1]) is Verdict


def test_nor_if_a_class_is_gone(chats, monkeypatch):
    source = InMemorySaver()
    say(one_node(source, lambda state: {"messages": [Verdict("a")]}), "Hi")
    monkeypatch.delattr("tests.integrations.graphs.Verdict")
    with pytest.raises(FormatError, match="may not load Verdict"):
        ChatLedgerSaver(chats).import_thread(source, "s")


def test_moving_in_again_undoes_no_redaction(chats):
    source, saver = InMemorySaver(), ChatLedgerSaver(chats)
    say(agent(source), "my secret")
    saver.import_thread(source, "s")
    chats.redact_message("s", chats.list_messages("s")[0].message_id)
    say(agent(source), "2")
    saver.import_thread(source, "s")
    assert texts(chats.list_messages("s")) == ["[removed]", "reply 0", "2", "reply 0"]
    assert not chats.search("secret").items


def test_with_keys_neither_messages_nor_state_are_readable(tmp_path):
    with Repository(f"sqlite:///{tmp_path}/chat.db", keys=[bytes(range(32))]) as repository:
        repository.upgrade()
        given = {
            "messages": ["my secret"],
            "turn": "t",
            "note": "secret",
            "plan": ["shared"],
            "pick": 1,
        }
        every_graph(ChatLedgerSaver(repository)).invoke(given, THREAD)
        state = every_graph(ChatLedgerSaver(repository)).get_state(THREAD)
        assert (state.values["note"], texts(state.values["messages"])) == ("secret", ["my secret"])
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"langgraph/" in stored
    assert b"secret" not in stored


def test_a_wrong_setup_says_what_to_change(chats, async_chats):
    saver = ChatLedgerSaver(chats)
    for call, advice in [
        (lambda: ChatLedgerSaver("sqlite://"), "Repository"),
        (lambda: ChatLedgerSaver(chats, serde=EncryptedSerializer(None)), "keys"),
        (lambda: ChatLedgerSaver(chats, cache_size=-1), "cache_size"),
        (lambda: ChatLedgerSaver(async_chats).get_tuple(THREAD), "ainvoke"),
        (lambda: saver.get_tuple({"configurable": {}}), "thread_id"),
        (lambda: saver.prune("s"), "list"),
        (lambda: saver.delete_for_runs("run"), "list"),
        (lambda: saver.import_thread("old.db", "s"), "checkpointer"),
        (lambda: ChatLedgerSaver(async_chats).import_thread(saver, "s"), "import_thread"),
        (lambda: saver.prune(["s"], strategy="all"), "keep_latest"),
    ]:
        with pytest.raises(InvalidInputError, match=advice):
            call()
