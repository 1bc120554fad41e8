"""Invocations and sub-agents are runs, and each call to a model is paid for once."""

import asyncio
import operator
import threading
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from chatledger.integrations.langchain import ChatLedgerCallback, ChatLedgerMiddleware
from chatledger.integrations.langgraph import ChatLedgerSaver
from tests.integrations.scripts import asks_weather, chat_model, weather
from tests.integrations.test_langgraph_saver import THREAD, agent, one_node, say, texts, tokens

DURABILITIES = ["sync", "async", "exit"]
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def used(count):
    return {"usage_metadata": {"input_tokens": count, "output_tokens": 0, "total_tokens": count}}


def runs(chats):
    return sorted(chats.list_runs("s").items, key=lambda run: run.run_id)


def statuses(chats):
    return [run.status for run in runs(chats)]


def by_name(chats):
    return {row.name: row.total_tokens for row in chats.usage(by="name") if row.total_tokens}


def watched(graph):
    return graph.with_config(callbacks=[ChatLedgerCallback()])


def asking(chats, kind, *replies):
    """An agent whose tool needs approval, on the saver or on the middleware alone."""
    middleware = [ChatLedgerMiddleware(chats)] * (kind != "saver")
    middleware.append(HumanInTheLoopMiddleware({"weather": True}))
    saver = InMemorySaver() if kind == "middleware" else ChatLedgerSaver(chats)
    options = {"middleware": middleware, "checkpointer": saver, "name": "forecaster"}
    return create_agent(chat_model(*replies), [weather], **options)


@pytest.mark.parametrize("durability", DURABILITIES)
def test_each_invocation_is_a_run_with_its_messages(chats, durability):
    graph = agent(ChatLedgerSaver(chats), name="helper")
    for given in {"messages": ["1"]}, {"messages": ["2"]}, None:
        graph.invoke(given, THREAD, durability=durability)
    graph.update_state(THREAD, {"messages": [AIMessage("PS")]})
    assert [
        (r.name, r.status, texts(chats.list_messages("s", run=r.run_id))) for r in runs(chats)
    ] == [
        ("helper", "complete", ["1", "reply 0"]),
        ("helper", "complete", ["2", "reply 1"]),
        ("update_state", "complete", ["PS"]),
    ]
    assert by_name(chats) == {"helper": 8}


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("kind", ["saver", "both"])
def test_an_approval_waits_and_its_run_goes_on_in_any_process(chats, kind, durability):
    reply = asks_weather("Oslo")
    reply.tool_calls.append({"id": "free", "name": "other", "args": {}})
    asking(chats, kind, reply).invoke({"messages": ["Hi"]}, THREAD, durability=durability)
    [waiting] = chats.list_runs(status="waiting").items
    assert (waiting.name, waiting.waiting_for) == ("forecaster", ["call_Oslo"])
    asking(chats, kind, "Wet.").invoke(APPROVE, THREAD, durability=durability)
    assert statuses(chats) == ["complete"]
    assert {message.run_id for message in chats.list_messages("s")} == {waiting.run_id}


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("kind", ["saver", "middleware"])
def test_a_new_question_ends_the_wait(chats, kind, durability):
    graph = asking(chats, kind, asks_weather("Oslo"), "Fine.")
    for text in "Hi", "Never mind":
        graph.invoke({"messages": [text]}, THREAD, durability=durability)
    assert statuses(chats) == ["stopped", "complete"]
    last = chats.list_messages("s", run=runs(chats)[1].run_id)
    assert texts(last)[-2:] == ["Never mind", "Fine."]


def test_so_does_an_update_that_leaves_nothing_to_do(chats):
    graph = one_node(ChatLedgerSaver(chats), lambda state: interrupt("Sure?"))
    say(graph, "Hi")
    graph.update_state(THREAD, {}, as_node="node")
    assert statuses(chats) == ["stopped"]


def test_a_tool_that_interrupts_is_what_the_run_waits_for(chats):
    def weather(city: str):
        """Asks about one city."""
        return interrupt("Sure?") if city == "Oslo" else "Dry"

    reply = asks_weather("Oslo")
    reply.tool_calls += asks_weather("Rome").tool_calls
    say(create_agent(chat_model(reply), [weather], checkpointer=ChatLedgerSaver(chats)), "Hi")
    assert [run.waiting_for for run in runs(chats)] == [["call_Oslo"]]


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_paused_sub_agent_is_a_child_whose_brief_is_not_the_users(chats, durability):
    class Own(TypedDict):
        messages: Annotated[list, operator.add]

    worker = one_node(None, lambda state: {"messages": [AIMessage(interrupt("ok?"))]}, Own)

    def delegate(state):
        worker.invoke({"messages": [HumanMessage("brief", id="b")]})
        return {"messages": [AIMessage("answer")]}

    graph = one_node(ChatLedgerSaver(chats), delegate)
    graph.invoke({"messages": ["question"]}, THREAD, durability=durability)
    assert texts(chats.list_messages("s")) == ["question"]
    root, child = runs(chats)
    assert (child.name, child.parent_id) == ("node", root.run_id)
    assert statuses(chats) == ["waiting"] * 2
    assert texts(chats.list_messages("s", run=child.run_id)) == ["brief"]
    graph.invoke(Command(resume="notes"), THREAD, durability=durability)
    assert texts(chats.list_messages("s")) == ["question", "answer"]
    assert statuses(chats) == ["complete"] * 2


@pytest.mark.parametrize("kind", ["saver", "middleware"])
def test_a_failure_is_recorded_and_the_next_try_is_another_run(chats, kind):
    def replies():
        raise RuntimeError("overloaded")
        yield

    saver = InMemorySaver() if kind == "middleware" else ChatLedgerSaver(chats)
    model = chat_model()
    model.messages = replies()
    middleware = [ChatLedgerMiddleware(chats)] * (kind == "middleware")
    with pytest.raises(RuntimeError):
        say(create_agent(model, middleware=middleware, checkpointer=saver), "Hi")
    say(asking(chats, kind, "Hello"), "Again")
    assert [(run.status, run.error.partition("\n")[0]) for run in runs(chats)] == [
        ("failed", "RuntimeError: overloaded"),
        ("complete", ""),
    ]


def test_with_the_callback_a_cancelled_run_is_stopped(async_chats, run):
    async def cancel():
        started = asyncio.Event()

        async def wait(state):
            await chat_model(AIMessage("Hm", **used(7))).ainvoke("Think")
            started.set()
            await asyncio.Event().wait()

        graph = watched(one_node(ChatLedgerSaver(async_chats), wait))
        task = asyncio.create_task(graph.ainvoke({"messages": ["Hi"]}, THREAD, durability="sync"))
        await started.wait()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    run(cancel())
    assert [
        (one.status, one.usage.total_tokens) for one in run(async_chats.list_runs("s")).items
    ] == [("stopped", 7)]


def test_the_callback_tells_the_ends_that_leave_no_checkpoint(chats):
    model = chat_model(asks_weather("Oslo"), asks_weather("Rome"))
    options = {"checkpointer": ChatLedgerSaver(chats), "interrupt_before": ["tools"]}
    graph = watched(create_agent(model, [weather], **options))
    say(graph, "Hi")
    assert statuses(chats) == ["waiting"]
    with pytest.raises(GraphRecursionError):
        graph.invoke(None, THREAD | {"recursion_limit": 1}, interrupt_before=["__start__"])
    assert statuses(chats) == ["failed"]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("kind", ["saver", "middleware", "both"])
def test_a_summary_is_paid_for_once(chats, async_chats, run, kind, mode):
    repository = chats if mode == "sync" else async_chats
    keep = {"trigger": ("messages", 3), "keep": ("messages", 1)}
    middleware = [ChatLedgerMiddleware(repository)] * (kind != "saver")
    middleware.append(SummarizationMiddleware(chat_model(AIMessage("So far", **used(100))), **keep))
    saver = InMemorySaver() if kind == "middleware" else ChatLedgerSaver(repository)
    model = chat_model(AIMessage("a", **used(1)), AIMessage("b", **used(100)))
    graph = watched(create_agent(model, middleware=middleware, checkpointer=saver, name="helper"))
    ask = graph.invoke if mode == "sync" else lambda *args: run(graph.ainvoke(*args))
    for text in "12":
        ask({"messages": [text]}, THREAD)
    assert by_name(chats) == {"helper": 201}
    assert [(one.status, one.usage.total_tokens) for one in runs(chats)] == [
        ("complete", 1),
        ("complete", 200),
    ]


def test_the_middleware_alone_waits_and_pays_once_across_an_approval(chats):
    replies = asks_weather("Oslo", **used(1)), AIMessage("Wet.", **used(10))
    graph = watched(asking(chats, "middleware", *replies))
    say(graph, "Hi")
    assert statuses(chats) == ["waiting"]
    graph.invoke(APPROVE, THREAD)
    [only] = runs(chats)
    assert (only.status, by_name(chats)) == ("complete", {"forecaster": 11})
    assert {message.run_id for message in chats.list_messages("s")} == {only.run_id}


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("checkpointer", [None, False])
def test_calls_count_once_whatever_a_node_makes_of_them(chats, durability, checkpointer):
    model = chat_model(*(AIMessage("text", **used(10**n)) for n in range(4)))
    helper = create_agent(model, name="helper", checkpointer=checkpointer)

    def node(state):
        model.invoke("Which way?")
        helper.invoke({"messages": ["brief"]})
        rewrapped = AIMessage("mine", usage_metadata=model.invoke("Draft").usage_metadata)
        return {"messages": [rewrapped, model.invoke("Answer")]}

    graph = watched(one_node(ChatLedgerSaver(chats), node))
    graph.invoke({"messages": ["Hi"]}, THREAD, durability=durability)
    assert by_name(chats) == ({"": 1111} if checkpointer is False else {"": 1101, "helper": 10})
    assert set(statuses(chats)) == {"complete"}


def test_spend_outlives_its_thread_and_neither_a_copy_nor_an_import_adds_any(chats):
    saver, old = ChatLedgerSaver(chats), InMemorySaver()
    say(agent(saver), "1")
    saver.copy_thread("s", "copy")
    for thread_id in "s", "copy":
        assert tokens(chats) == 4
        saver.delete_thread(thread_id)
    say(agent(old), "1")
    saver.import_thread(old, "s")
    assert (tokens(chats), chats.list_messages("s")[1].total_tokens) == (4, 4)


def test_a_subgraph_that_shares_the_state_joins_the_conversation_when_it_ends(chats):
    inner = create_agent(chat_model(AIMessage("Hello", **used(5))), name="greeter")
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    graph.compile(ChatLedgerSaver(chats)).invoke({"messages": ["Hi"]}, THREAD, durability="sync")
    root, child = runs(chats)
    said = [(message.text, message.run_id) for message in chats.list_messages("s")]
    assert said == [("Hi", root.run_id), ("Hello", child.run_id)]
    assert by_name(chats) == {"greeter": 5}


def test_a_sub_agents_messages_keep_their_order_when_its_writes_overtake_each_other(chats):
    overtaken = threading.Event()

    class Slow(ChatLedgerSaver):
        def put(self, config, *given):
            assert not config["configurable"]["checkpoint_ns"] or overtaken.wait(20)
            return super().put(config, *given)

        def put_writes(self, config, writes, *task):
            assert "Rain in" not in repr(writes) or overtaken.wait(20)
            super().put_writes(config, writes, *task)
            if "Wet." in repr(writes):
                overtaken.set()

    helper = create_agent(chat_model(asks_weather("Oslo"), "Wet."), [weather])
    graph = one_node(Slow(chats), lambda state: helper.invoke({"messages": ["brief"]}) and {})
    say(graph, "Hi", max_concurrency=20)
    said = texts(chats.list_messages("s", run=runs(chats)[1].run_id))
    assert said == ["brief", "", "Rain in Oslo", "Wet."]
