import asyncio
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    FormatError,
    InvalidInputError,
    NotFoundError,
    ToolCall,
    Usage,
)
from chatledger.integrations.pydantic_ai import decode, encode, load, load_sync, save, save_sync
from tests.integrations.scripts import function_model, weather


class Forecast(BaseModel):
    day: date
    sky: str


# Each text and argument holds "SAID", so that a copy in `extras` can be found.
IMAGE = ai.BinaryImage(b"\xff\xfe\0", media_type="image/png", identifier="cat")
PROMPT = [
    "SAID",
    ai.TextContent("SAID", metadata={"on": date(2026, 1, 1)}),
    IMAGE,
    ai.BinaryContent(b"%PDF", media_type="application/pdf"),
    ai.ImageUrl("https://a.example/SAID", vendor_metadata={"detail": "low"}),
    ai.AudioUrl("https://a.example/SAID.mp3"),
    ai.VideoUrl("https://a.example/SAID.mp4"),
    ai.DocumentUrl("https://a.example/SAID.pdf"),
    ai.UploadedFile("SAID", "openai"),
    ai.CachePoint(),
]
REPLY = ai.ModelResponse(
    [
        ai.ThinkingPart("SAID", signature="SAID", provider_name="anthropic"),
        ai.ToolCallPart("weather", {"city": "SAID", "on": date(2026, 1, 1)}, "c1"),
        ai.TextPart("SAID", id="msg_1", provider_name="anthropic"),
        ai.ToolCallPart("weather", "{ SAID", "c2", provider_name="a", provider_details={"b": b"1"}),
        ai.ToolCallPart("weather", None, "c3"),
        ai.NativeToolCallPart("web_search", {"q": "x"}, "n1", provider_name="anthropic"),
        ai.NativeToolReturnPart("web_search", [{"url": "x"}], "n1", provider_name="anthropic"),
        ai.FilePart(IMAGE),
    ],
    usage=RequestUsage(
        input_tokens=9, output_tokens=4, cache_read_tokens=3, details={"a": 1}, cost=Decimal("0.1")
    ),
    model_name="claude",
    finish_reason="tool_call",
)
MESSAGES = [
    ai.ModelRequest(
        [ai.SystemPromptPart("SAID\0"), ai.UserPromptPart(PROMPT)],
        instructions="Be brief.",
        metadata={"span": (1, 2)},
    ),
    REPLY,
    ai.ModelRequest(
        [
            ai.ToolReturnPart("weather", Forecast(day=date(2026, 1, 1), sky="SAID"), "c1"),
            ai.ToolAvailabilityDeltaPart(tools_added=["tide"]),
            ai.ToolReturnPart("weather", "SAID", "c2", outcome="retried"),
            ai.ToolReturnPart("weather", ["SAID", IMAGE, {"n": 1}], "c3", metadata=b"\xff"),
        ]
    ),
    ai.ModelRequest([ai.ToolReturnPart("f", v, "c") for v in (None, "", "1", (1,), [], IMAGE)]),
    ai.ModelRequest([ai.ToolReturnPart("f", {"nested": IMAGE, "raw": b"\xff"}, "c")]),
    ai.ModelRequest([ai.UserPromptPart(""), ai.UserPromptPart([]), ai.UserPromptPart(["SAID"])]),
    ai.ModelRequest([]),
    ai.ModelRequest([]),
    ai.ModelResponse([]),
    ai.ModelResponse([ai.TextPart(""), ai.TextPart("SAID\n")]),
    ai.ModelResponse([ai.ThinkingPart("", id="rs_1", signature="SAID", provider_name="openai")]),
]


@pytest.mark.filterwarnings("error")
def test_messages_come_back_equal_from_the_store_and_from_a_file(chats, tmp_path):
    save_sync(chats, "s", MESSAGES)
    assert encode(chats.list_messages("s"), types=[Forecast]) == MESSAGES
    chats.export_history("s", tmp_path / "out.json")
    chats.import_history(tmp_path / "out.json", key="copy")
    assert encode(chats.list_messages("copy"), types=[Forecast]) == MESSAGES


def test_the_typed_fields_hold_what_was_said_and_extras_do_not():
    _, prompt, reply, forecast, retry, *_ = decoded = decode(MESSAGES)
    assert "SAID" not in str([p.extras for m in decoded for p in (m, *m.parts, *m.tool_calls)])
    assert " ".join(part.type for part in prompt.parts) == (
        "text text image file image_url audio file file file opaque"
    )
    assert reply.usage == Usage(
        prompt_tokens=9, completion_tokens=4, cached_tokens=3, cost=Decimal("0.1")
    )
    assert (reply.model, reply.parts[0].provider) == ("claude", "anthropic")
    assert forecast.content == '{"day":"2026-01-01","sky":"SAID"}'
    assert (retry.role, retry.name, retry.is_error) == ("tool", "weather", True)


def test_an_edit_shows():
    reply, forecast, *_ = decode(MESSAGES[1:3])
    for call in reply.tool_calls:
        call.arguments = '{"city":"Rome"}'
    forecast.content = "redacted"
    reply, request = encode([reply, forecast], types=[Forecast])
    assert [call.args_as_dict() for call in reply.tool_calls] == [{"city": "Rome"}] * 3
    assert request.parts[0].content == "redacted"


def test_a_run_with_thinking_and_every_kind_of_retry_loads_equal(async_chats, run):
    model, _ = function_model(
        [ai.ThinkingPart("Hm.", signature="s", provider_name="anthropic"), ai.ToolCallPart("tide")],
        [ai.ToolCallPart("weather", {"town": 1})],
        [],
        [ai.ThinkingPart("Only thought.")],
        [ai.TextPart("bad")],
        [ai.TextPart("good")],
    )
    agent = Agent(model, tools=[weather], retries=9, system_prompt="Hi.", instructions="Be brief.")

    @agent.output_validator
    def only_good(text: str) -> str:
        if text != "good":
            raise ModelRetry("Again.")
        return text

    assert run(load(async_chats, "s")) == []
    result = run(agent.run("Go"))
    for _ in range(2):
        run(save(async_chats, "s", result.new_messages()))
    assert run(load(async_chats, "s")) == result.all_messages()
    assert run(async_chats.usage())[0].total_tokens == result.usage.total_tokens == 72


@pytest.mark.parametrize("budget", [{}, {"max_messages": 3}])
def test_a_call_that_awaits_approval_stays_open(chats, run, budget):
    call = ai.ToolCallPart("weather", {"city": "Oslo"})
    model, _ = function_model([ai.TextPart("Hello.")], [call], [ai.TextPart("Wet.")])
    tools = [Tool(weather, requires_approval=True)]
    agent = Agent(model, tools=tools, output_type=[str, DeferredToolRequests])
    approved = DeferredToolResults(approvals={call.tool_call_id: True})
    for prompt, results in [("Hi", None), ("Oslo?", None), (None, approved)]:
        history = load_sync(chats, "s", **budget)
        result = run(agent.run(prompt, message_history=history, deferred_tool_results=results))
        save_sync(chats, "s", result.new_messages())
    said = [message.text for message in chats.list_messages("s")]
    assert said == ["Hi", "Hello.", "Oslo?", "", "Rain in Oslo", "Wet."]


def test_a_call_that_was_left_open_elsewhere_is_closed(chats):
    chats.create_session(key="s")
    asking = ChatMessage(role="assistant", tool_calls=[ToolCall(id="c", name="weather")])
    chats.append("s", ChatMessage(role="user", content="Hi"), asking)
    [result] = load_sync(chats, "s")[-1].parts
    assert (result.tool_name, result.outcome) == ("weather", "failed")


def test_thinking_that_an_edit_made_stale_is_not_loaded(chats):
    reply = ai.ModelResponse([REPLY.parts[0], ai.TextPart("Hello.")])
    save_sync(chats, "s", [ai.ModelRequest.user_text_prompt("Hi"), reply])
    assert load_sync(chats, "s")[1] == reply
    chats.update_message("s", chats.list_messages("s")[0].message_id, content="Ho")
    assert load_sync(chats, "s")[1].parts == [ai.TextPart("Hello.")]


def test_what_cannot_come_back_is_refused_and_nothing_is_saved(chats):
    odd = ai.ModelRequest([ai.ToolReturnPart("f", "x", "c", metadata=object())])
    for message, problem in [(odd, "type object"), ("Hi", "ModelRequest")]:
        with pytest.raises(FormatError, match=rf"messages\[1\]: .*{problem}"):
            save_sync(chats, "s", [REPLY, message])
    assert load_sync(chats, "s") == []


@pytest.mark.parametrize(
    ("kind", "media_type"),
    [
        (ai.BinaryContent, "image/png"),
        (ai.BinaryImage, "image/png"),
        (ai.BinaryContent, "audio/wav"),
        (ai.BinaryAudio, "audio/wav"),
    ],
)
def test_a_file_comes_back_as_the_class_that_it_was_given_in(kind, media_type):
    file = kind(b"\xff", media_type=media_type)
    messages = [ai.ModelRequest([ai.UserPromptPart([file, IMAGE]), ai.ToolReturnPart("f", file)])]
    assert encode(decode(messages)) == messages


def test_a_prompt_left_unanswered_elsewhere_is_not_saved_again(chats, run):
    chats.create_session(key="s")
    chats.append("s", ChatMessage(role="user", content="1"))
    model, _ = function_model([ai.TextPart("a")])
    result = run(Agent(model).run("2", message_history=run(load(chats, "s"))))
    run(save(chats, "s", result.new_messages()))
    assert [message.text for message in chats.list_messages("s")] == ["1", "2", "a"]


def said(chats):
    rows = chats.list_messages("s", include_compacted=True, include_deleted=True)
    return [message.text for message in rows]


def answered(chats, run, prompt, **options):
    model, _ = function_model([ai.TextPart(prompt.upper())])
    return run(Agent(model).run(prompt, message_history=load_sync(chats, "s", **options)))


@pytest.mark.parametrize(
    "change",
    [
        lambda chats, row: chats.update_message("s", row, content="changed"),
        lambda chats, row: chats.redact_message("s", row),
        lambda chats, row: chats.delete_message("s", row),
        lambda chats, row: chats.compact_messages("s", "So far."),
        lambda chats, row: (chats.redact_message("s", row), chats.branch("s", row)),
    ],
    ids=["edit", "redact", "delete", "compact", "aside"],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_second_save_adds_nothing_whatever_became_of_the_first(chats, run, change, place):
    messages = answered(chats, run, "q").new_messages()
    save_sync(chats, "s", messages)
    change(chats, chats.list_messages("s")[place].message_id)
    chats.append("s", *[ChatMessage(role="user", content="later")] * 3)
    before = said(chats)
    save_sync(chats, "s", messages)
    assert said(chats) == before


def test_a_message_is_recognised_under_any_key_and_with_other_notes(chats, run):
    messages = answered(chats, run, "q").new_messages()
    rows = decode(messages)
    for row in rows:
        row.extras["pydantic_ai"]["later"] = True
    chats.create_session(key="s")
    chats.append("s", *rows, *[ChatMessage(role="user", content="later")] * 20)
    save_sync(chats, "s", messages)
    assert len(said(chats)) == 22


def test_messages_that_share_only_their_time_are_all_kept(chats):
    def ask(content, **fields):
        then = datetime(2099, 1, 1, tzinfo=UTC)
        return ai.ModelRequest([ai.UserPromptPart(content, timestamp=then)], **fields)

    other = replace(IMAGE, data=b"\xff")
    batches = [[ask("a")], [ask("b"), ask("b")], [ask([IMAGE])], [ask([other])]]
    batches += [[ask("c", run_id="1")], [ask("c", run_id="2")]]
    for batch in batches * 2:
        save_sync(chats, "s", batch)
    assert said(chats) == ["a", "b", "b", "", "", "c", "c"]


def test_saving_all_messages_adds_only_the_new_ones(chats, run):
    chats.create_session(key="s")
    asking = ChatMessage(role="assistant", tool_calls=[ToolCall(id="c", name="weather")])
    chats.append("s", ChatMessage(role="user", content="0"), asking)
    save_sync(chats, "s", answered(chats, run, "a").all_messages())
    chats.update_message("s", chats.list_messages("s")[-1].message_id, content="edited")
    chats.append("s", ChatMessage(role="user", content="1"))
    save_sync(chats, "s", answered(chats, run, "b").all_messages())
    result = answered(chats, run, "c", max_messages=2)
    save_sync(chats, "s", result.all_messages())
    assert said(chats) == ["0", "", "a", "edited", "1", "b", "B", "c", "C"]
    assert chats.owner.encode() not in result.all_messages_json()
    save_sync(chats, "copy", result.all_messages())
    assert [message.text for message in chats.list_messages("copy")] == ["b", "B", "c", "C"]


def test_a_run_in_progress_does_not_bring_back_what_was_erased(chats, run):
    save_sync(chats, "s", answered(chats, run, "secret").new_messages())
    running = answered(chats, run, "b")
    chats.erase_owner()
    with pytest.raises(ConflictError, match="deleted"):
        save_sync(chats, "s", running.new_messages())
    assert load_sync(chats, "s") == []  # So the next turn starts anew.
    for prompt in "cd":
        with pytest.raises(ConflictError, match="gone"):
            save_sync(chats, "s", running.all_messages())
        with pytest.raises(ConflictError, match="deleted"):
            save_sync(chats, "s", running.new_messages())
        save_sync(chats, "s", answered(chats, run, prompt).new_messages())
    assert said(chats) == ["c", "C", "d", "D"]


@pytest.mark.parametrize("conversation_id", [None, "s"])
def test_a_load_guards_its_run_from_any_task_but_only_in_its_database(
    async_chats, run, tmp_path, conversation_id
):
    async def answer(prompt, history):
        options = {"message_history": history, "conversation_id": conversation_id}
        return (await Agent("test").run(prompt, **options)).new_messages()

    async def turns():
        await save(async_chats, "s", await answer("a", []))
        [history] = await asyncio.gather(load(async_chats, "s"))
        await load(async_chats, "other")
        running = await answer("b", history)
        await async_chats.erase_owner()
        with pytest.raises(ConflictError, match="load it again"):
            await save(async_chats, "s", running)
        async with AsyncRepository(f"sqlite:///{tmp_path}/other.db") as other:
            await other.upgrade()
            await save(other.for_owner(async_chats.owner), "s", running)
        await save(async_chats, "s", await answer("afresh", await load(async_chats, "s")))
        return await async_chats.list_messages("s")

    assert [message.text for message in run(turns())][::2] == ["afresh"]


def test_an_awaited_turn_is_refused_after_an_erasure_whoever_else_has_loaded(async_chats, run):
    agent = Agent("test")

    async def turn():
        await save(async_chats, "s", (await agent.run("a")).new_messages())
        result = await agent.run("b", message_history=await load(async_chats, "s"))
        await async_chats.erase_owner()
        assert await asyncio.create_task(load(async_chats, "s")) == []
        with pytest.raises(ConflictError, match="deleted"):
            await save(async_chats, "s", result.new_messages())
        assert (await async_chats.list_sessions()).items == []
        await save(async_chats, "s", (await agent.run("afresh")).new_messages())
        return await async_chats.list_messages("s")

    assert run(turn())[0].text == "afresh"


def test_an_unknown_id_is_not_an_empty_history(chats):
    with pytest.raises(NotFoundError):
        load_sync(chats, 404)


def test_the_sync_functions_refuse_an_async_repository(async_chats):
    with pytest.raises(InvalidInputError, match="await"):
        save_sync(async_chats, "s", MESSAGES)
    with pytest.raises(InvalidInputError, match="await"):
        load_sync(async_chats, "s")
