"""Runs of ADK, Pydantic AI and the Agents SDK: one inbox, and each call counted once.

Each scripted call costs 12 tokens.
"""

import asyncio
import importlib.util
from contextlib import suppress
from types import SimpleNamespace

import agents
import pydantic_ai
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from google import adk
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.errors import StaleSessionError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.genai.types import UserContent
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from chatledger import ChatMessage, ConflictError, Repository
from chatledger.integrations.adk import ChatLedgerPlugin, ChatLedgerSessionService
from chatledger.integrations.openai_agents import ChatLedgerSession
from chatledger.integrations.pydantic_ai import ChatLedgerRuns, ChatLedgerStore, save
from tests.integrations.adk_scripts import ScriptedLlm
from tests.integrations.scripts import function_model, weather


def runs(chats):
    """Each run's name, parent's name, call and status, oldest first."""
    found = {run.run_id: run for run in chats.list_runs("s").items}
    return [
        (run.name, found[run.parent_id].name if run.parent_id else "", run.call_id, run.status)
        for _, run in sorted(found.items())
    ]


def spent(chats, by="name"):
    return {getattr(total, by): total.total_tokens for total in chats.usage(by=by)}


def inbox(chats):
    return {run.name: run.waiting_for for run in chats.list_runs(status="waiting").items}


def written(chats, name):
    [run] = [run for run in chats.list_runs("s").items if run.name == name]
    return [message.text for message in chats.list_messages("s", run=run.run_id)]


MEANWHILE = {
    "purge": lambda chats: chats.purge_session("s"),
    "write": lambda chats: chats.append("s", ChatMessage(role="user", content="Another tab.")),
}


# ADK


def adk_agent(name, *replies, **options):
    parts = [{"text": r} if isinstance(r, str) else {"function_call": r} for r in replies]
    return adk.Agent(name=name, model=ScriptedLlm(model=f"{name}-model", replies=parts), **options)


async def adk_says(repository, agent, message="Hi", **options):
    app = App(name="app", root_agent=agent, plugins=[ChatLedgerPlugin()], **options)
    service = ChatLedgerSessionService(repository)
    runner = adk.Runner(app=app, session_service=service, auto_create_session=True)
    events = runner.run_async(user_id="ann", session_id="s", new_message=UserContent(message))
    return [event async for event in events]


@pytest.mark.filterwarnings("ignore:The `plugins` argument")  # AgentTool's own.
def test_adk_counts_an_agent_that_runs_as_a_tool(chats, run):
    inner = adk_agent("inner", "Deep.")
    ask = {"id": "c2", "name": "inner", "args": {"request": "Dig."}}
    helper = adk_agent("helper", ask, "Found.", tools=[AgentTool(inner)])
    ask = {"id": "c1", "name": "helper", "args": {"request": "Look."}}
    run(adk_says(chats, adk_agent("boss", ask, "Done.", tools=[AgentTool(helper)])))
    assert runs(chats) == [
        ("boss", "", "", "complete"),
        ("helper", "boss", "c1", "complete"),
        ("inner", "helper", "c2", "complete"),
    ]
    assert spent(chats) == {"boss": 24, "helper": 24, "inner": 12}
    assert written(chats, "boss") == [m.text for m in chats.list_messages("s")]


def test_adk_waits_for_a_confirmation_after_a_transfer(async_chats, chats, run):
    call = {"id": "c2", "name": "weather", "args": {"city": "Oslo"}}
    tool = FunctionTool(weather, require_confirmation=True)
    transfer = {"id": "c1", "name": "transfer_to_agent", "args": {"agent_name": "expert"}}
    expert = adk_agent("expert", call, "Wet.", tools=[tool])
    boss = adk_agent("boss", transfer, sub_agents=[expert])
    events = run(adk_says(async_chats, boss))
    [asked] = [call_id for event in events for call_id in event.long_running_tool_ids or ()]
    assert inbox(chats) == {"boss": [], "expert": [asked]}

    answer = {"id": asked, "name": "adk_request_confirmation", "response": {"confirmed": True}}
    run(adk_says(async_chats, boss, [{"function_response": answer}]))
    assert runs(chats) == [("boss", "", "", "complete"), ("expert", "boss", "c1", "complete")]
    assert chats.list_messages("s")[-1].text == written(chats, "expert")[-1] == "Wet."
    assert spent(chats) == {"boss": 12, "expert": 24}


@pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")
def test_adk_counts_a_summary_once_and_no_event_of_its_own(chats, run):
    config = EventsCompactionConfig(compaction_interval=1, overlap_size=0)
    agent = adk_agent("boss", "Done.", "A summary.")
    agent.before_agent_callback = lambda callback_context: callback_context.state.update({"a": 1})
    run(adk_says(chats, agent, events_compaction_config=config))
    [total] = chats.usage()
    assert (total.messages, total.total_tokens) == (2, 24)


def test_adk_records_a_failure(chats, run):
    with pytest.raises(IndexError):
        run(adk_says(chats, adk_agent("boss")))
    [failed] = chats.list_runs("s").items
    assert (failed.status, failed.error) == ("failed", "IndexError: pop from empty list")


@pytest.mark.parametrize("meanwhile", MEANWHILE)
def test_adk_counts_a_reply_that_is_refused(chats, run, meanwhile):
    def interfere(callback_context, llm_response):
        MEANWHILE[meanwhile](chats)

    with pytest.raises((StaleSessionError, SessionNotFoundError)):
        run(adk_says(chats, adk_agent("boss", "Done.", after_model_callback=interfere)))
    assert spent(chats) == {"boss": 12}


# Pydantic AI


def pydantic_agent(name, *replies, **options):
    parts = [[ai.TextPart(r)] if isinstance(r, str) else r for r in replies]
    return pydantic_ai.Agent(function_model(*parts)[0], name=name, **options)


def pydantic_run(agent, repository, prompt="Hi", **options):
    options = options or {"conversation_id": "s"}
    return agent.run(prompt, capabilities=[ChatLedgerRuns(repository)], **options)


@pytest.mark.parametrize(("is_child", "shares"), [(True, True), (True, False), (False, True)])
def test_pydantic_ai_counts_parallel_delegates_once(async_chats, chats, run, is_child, shares):
    async def ask(ctx: pydantic_ai.RunContext) -> str:
        helper = pydantic_agent("helper", "Found.", capabilities=[ChatLedgerRuns()] * is_child)
        return (await helper.run("Look.", usage=ctx.usage if shares else None)).output

    store, calls = ChatLedgerStore(async_chats), [ai.ToolCallPart("ask", {}, c) for c in "ab"]
    boss = pydantic_agent("boss", calls, "Done.", "Again.", tools=[ask])
    run(store.save(run(pydantic_run(boss, async_chats))))
    children = [("helper", "boss", call, "complete") for call in "ab" if is_child]
    assert sorted(runs(chats)) == [("boss", "", "", "complete"), *children]
    assert spent(chats) == ({"boss": 24, "helper": 24} if is_child else {"boss": 48})
    assert written(chats, "boss") == ["Hi", "", "Found.", "Found.", "Done."]

    run(store.save(run(pydantic_run(boss, async_chats, conversation=run(store.load("s"))))))
    assert chats.usage()[0].total_tokens == 60


@pytest.mark.parametrize("prompt", [None, "Never mind."])
def test_pydantic_ai_waits_for_deferred_calls(chats, run, prompt):
    store, call = ChatLedgerStore(chats), ai.ToolCallPart("weather", {"city": "Oslo"}, "c1")
    tool = pydantic_ai.Tool(weather, requires_approval=True)
    output = [str, pydantic_ai.DeferredToolRequests]
    boss = pydantic_agent("boss", [call], "Wet.", tools=[tool], output_type=output)
    run(store.save(run(pydantic_run(boss, chats))))
    assert inbox(chats) == {"boss": ["c1"]}

    results = pydantic_ai.DeferredToolResults(approvals={"c1": not prompt})
    options = {"conversation": run(store.load("s")), "deferred_tool_results": results}
    run(store.save(run(pydantic_run(boss, chats, prompt, **options))))
    assert [each[-1] for each in runs(chats)] == ["stopped"] * bool(prompt) + ["complete"]
    assert spent(chats) == {"boss": 24}


@pytest.mark.parametrize("error", [RuntimeError, asyncio.CancelledError])
def test_pydantic_ai_counts_a_broken_run_once_even_if_it_is_saved(chats, run, error):
    async def breaks() -> str:
        raise error

    async def attempt():
        boss = pydantic_agent("boss", [ai.ToolCallPart("breaks", {}, "c1")], tools=[breaks])
        with pydantic_ai.capture_run_messages() as messages, suppress(error):
            await pydantic_run(boss, chats)
        return messages

    messages = run(attempt())
    assert runs(chats) == [("boss", "", "", "failed" if error is RuntimeError else "stopped")]
    assert spent(chats) == {"boss": 12}
    run(save(chats, "s", messages))
    assert (written(chats, "boss")[0], spent(chats)) == ("Hi", {"boss": 12})


def test_pydantic_ai_bills_no_other_owners_run_to_the_one_around_it(async_chats, chats, run, url):
    async def ask() -> str:
        result = await pydantic_run(pydantic_agent("other", "Found."), other)
        await ChatLedgerStore(other).save(result)
        return result.output

    boss = pydantic_agent("boss", [ai.ToolCallPart("ask", {}, "c1")], "Done.", tools=[ask])
    with Repository(url) as repository:
        other = repository.for_owner(f"{chats.owner}-other")
        run(ChatLedgerStore(chats).save(run(pydantic_run(boss, async_chats))))
        assert (spent(chats), spent(other)) == ({"boss": 24}, {"other": 12})


def test_pydantic_ai_saves_two_runs_at_once_under_a_deleted_id(chats, run):
    chats.delete_session(chats.create_session(key="s").session_id)
    store, first = ChatLedgerStore(chats), run(pydantic_run(pydantic_agent("a", "One."), chats))
    second = pydantic_run(pydantic_agent("b", "Two."), chats, conversation=first.conversation)
    run(store.save(result := run(second)))
    assert (written(chats, "a"), written(chats, "b")) == (["Hi", "One."], ["Hi", "Two."])
    assert run(store.load("s")).messages == result.all_messages()


@pytest.mark.parametrize("by_hand", [False, True])
def test_pydantic_ai_brings_no_purged_chat_back_and_counts_its_run(chats, run, by_hand):
    result = run(pydantic_run(pydantic_agent("boss", "Done."), chats))
    chats.purge_session("s")
    store = ChatLedgerStore(chats)
    for _ in range(2):
        with pytest.raises(ConflictError if by_hand else ConversationConflict):
            run(save(chats, "s", result.new_messages()) if by_hand else store.save(result))
    assert (chats.list_sessions().items, chats.usage()[0].total_tokens) == ([], 12)


def test_pydantic_ai_counts_a_refused_save_once(chats, run):
    store, result = ChatLedgerStore(chats), run(pydantic_run(pydantic_agent("boss", "A."), chats))
    MEANWHILE["write"](chats)
    with pytest.raises(ConversationConflict):
        run(store.save(result))
    assert spent(chats) == {"boss": 12}
    merged = run(store.load("s"))
    merged.messages += result.new_messages()
    run(store.save(merged))
    assert (chats.list_messages("s")[-1].text, spent(chats)) == ("A.", {"boss": 12})


def test_pydantic_ai_saves_a_runs_messages_anew_after_a_delete(chats, run):
    store, result = ChatLedgerStore(chats), run(pydantic_run(pydantic_agent("boss", "A."), chats))
    run(store.save(result))
    run(store.delete("s"))
    run(store.save(Conversation(conversation_id="s", messages=result.all_messages())))
    assert [message.text for message in chats.list_messages("s")] == ["Hi", "A."]


# The Agents SDK


def sdk_agent(name, *replies, **options):
    usage = agents.Usage(requests=1, input_tokens=10, output_tokens=2, total_tokens=12)
    outputs = [
        [assistant_message(r, item_id=f"msg_{name}{n}")] if isinstance(r, str) else r
        for n, r in enumerate(replies)
    ]
    model = ScriptedModel([ModelStep(output, usage, response_id="resp_1") for output in outputs])
    model.model = f"{name}-model"
    return agents.Agent(name, model=model, **options)


def asks(tool, call_id, **arguments):
    return function_call(tool, arguments, call_id=call_id)


@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_sdk_counts_an_agent_as_a_tool(async_chats, chats, run, has_hooks, is_recorded):
    session = ChatLedgerSession("s", async_chats)
    hooks = session.usage_hooks()
    tool = sdk_agent("helper", "Found.").as_tool("ask", "Asks.", hooks=hooks if has_hooks else None)
    boss = sdk_agent("boss", [asks("ask", "c1", input="Look.")], "Done.", tools=[tool])
    if is_recorded:
        run(session.run(boss, "Hi"))
        assert runs(chats) == [("boss", "", "", "complete"), ("helper", "boss", "c1", "complete")]
        assert spent(chats) == {"boss": 24, "helper": 12}
    else:
        run(agents.Runner.run(boss, "Hi", session=session, hooks=hooks))
        assert runs(chats) == []
    assert spent(chats, "model") == {"boss-model": 24, "helper-model": 12}


@pytest.mark.parametrize("has_hooks", [False, True])
def test_the_sdk_counts_parallel_agents_once(async_chats, chats, run, has_hooks):
    session = ChatLedgerSession("s", async_chats)
    hooks = session.usage_hooks() if has_hooks else None
    tools = [sdk_agent(name, "Found.").as_tool(name, "Asks.", hooks=hooks) for name in "ab"]
    calls = [asks(name, f"c{name}", input="Look.") for name in "ab"]
    run(session.run(sdk_agent("boss", calls, "Done.", tools=tools), "Hi"))
    assert spent(chats) == ({"boss": 24, "a": 12, "b": 12} if has_hooks else {"boss": 48})


@pytest.mark.parametrize("how", ["handoff", "tool"])
def test_the_sdk_waits_for_an_approval_of_another_agent(async_chats, chats, run, how):
    tool = agents.function_tool(weather, needs_approval=True)
    expert = sdk_agent("expert", [asks("weather", "c2", city="Oslo")], "Wet.", tools=[tool])
    if how == "handoff":
        boss = sdk_agent("boss", [asks("transfer_to_expert", "c1")], handoffs=[expert])
    else:
        tools = [expert.as_tool("ask", "Asks.")]
        boss = sdk_agent("boss", [asks("ask", "c1", input="Look.")], "Wet.", tools=tools)
    paused = run(ChatLedgerSession("s", async_chats).run(boss, "Hi"))
    assert inbox(chats) == {"boss": [], "expert": ["c2"]}

    state = run(agents.RunState.from_string(boss, paused.to_state().to_string()))
    state.approve(state.get_interruptions()[0])
    run(ChatLedgerSession("s", async_chats).run(boss, state))
    assert [(each[0], each[-1]) for each in runs(chats)] == [
        ("boss", "complete"),
        ("expert", "complete"),
    ]
    assert chats.list_messages("s")[-1].text == "Wet."
    assert spent(chats) == {"boss": 12 if how == "handoff" else 24, "expert": 24}


def test_the_sdk_counts_a_compaction_and_keeps_the_hosts_hooks(async_chats, chats, run):
    async def compact(**request):
        details = {"input_tokens_details": None, "output_tokens_details": None}
        usage = SimpleNamespace(input_tokens=90, output_tokens=10, total_tokens=100, **details)
        return SimpleNamespace(output=[{"role": "user", "content": "Kept."}], usage=usage)

    class Own(agents.RunHooks):
        async def on_agent_end(self, context, agent, output):
            seen.append(output)

    session, seen = ChatLedgerSession("s", async_chats), []
    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    wrapper = agents.OpenAIResponsesCompactionSession(
        "s", session, client=client, should_trigger_compaction=lambda context: True
    )
    run(session.run(sdk_agent("boss", "Done."), "Hi", session=wrapper, hooks=Own()))
    assert (seen, spent(chats)) == (["Done."], {"boss": 112})
    assert run(session.get_items()) == [{"role": "user", "content": "Kept."}]


@pytest.mark.parametrize("status", ["complete", "stopped"])
def test_the_sdk_records_a_streamed_run(async_chats, chats, run, status):
    async def stream():
        session = ChatLedgerSession("s", async_chats)
        async with session.run_streamed(sdk_agent("boss", "Done."), "Hi") as result:
            if status == "complete":
                [event async for event in result.stream_events()]

    run(stream())
    assert runs(chats) == [("boss", "", "", status)]
    assert spent(chats) == ({"boss": 12} if status == "complete" else {})


@pytest.mark.parametrize("removal", ["delete_session", "purge_session"])
def test_the_sdk_counts_a_run_whose_session_goes_meanwhile(async_chats, chats, run, removal):
    async def guard(context, agent, output):
        await getattr(async_chats, removal)("s")
        raise RuntimeError

    boss = sdk_agent("boss", "Done.", output_guardrails=[agents.OutputGuardrail(guard)])
    with pytest.raises((RuntimeError, ConflictError)):
        run(ChatLedgerSession("s", async_chats).run(boss, "Hi"))
    assert chats.usage()[0].total_tokens == 12


def test_the_sdk_brings_no_purged_chat_back(async_chats, chats, run):
    @agents.function_tool
    async def forget() -> str:
        await async_chats.purge_session("s")
        return "Ann's address"

    boss = sdk_agent("boss", [asks("forget", "c1")], "Done.", tools=[forget])
    with pytest.raises(ConflictError, match="deleted after"):
        run(ChatLedgerSession("s", async_chats).run(boss, "Hi"))
    assert (chats.list_sessions().items, chats.usage()[0].total_tokens) == ([], 12)


@pytest.mark.parametrize(
    ("adapter", "holder", "name"),
    [
        ("openai_agents", agents.memory.session, "_CompactionSnapshot"),
        ("openai_agents", agents.SQLiteSession, "_validatable_pop"),
        ("openai_agents", agents.OpenAIResponsesCompactionSession, "_compaction_scope"),
        ("adk", adk.sessions.Session.__private_attributes__, "_storage_update_marker"),
    ],
    ids=range(4),
)
def test_a_release_without_a_private_name_is_refused_on_import(monkeypatch, adapter, holder, name):
    (monkeypatch.delitem if isinstance(holder, dict) else monkeypatch.delattr)(holder, name)
    spec = importlib.util.find_spec(f"chatledger.integrations.{adapter}")
    with pytest.raises(ImportError, match=f"lacks {name}.*extra"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
