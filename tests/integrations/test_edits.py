"""An edit drops what was derived from the old text, and a redaction all that was said."""

import asyncio

import pytest
from google.adk.events import Event
from langchain_core import messages as lc
from langchain_core.documents import Document
from pydantic_ai import messages as ai

from chatledger import ChatMessage, Message, TextPart, formats
from chatledger.formats.shared.edits import edited_fields, redacted_fields
from chatledger.integrations import langchain, pydantic_ai
from chatledger.integrations.adk import ChatLedgerSessionService
from chatledger.transfer import history_format as history
from tests.formats import rules
from tests.formats import samples as s

OLD = "my PIN is 49217305"
ARGS, SPELLED = {"pin": 49217305}, '{ "pin": 49217305 }'
IMAGE = {"type": "image", "source": {"type": "url", "url": s.IMAGE_URL}}
LOGPROBS = [{"token": "49217305", "logprob": -0.1}]


def chat(wire):
    return formats.openai_chat, {"messages": [wire]}


def responses(*items):
    return formats.openai_responses, {"input": list(items)}


def anthropic(wire):
    return formats.anthropic, {"messages": [wire]}


def gemini(*parts):
    return formats.gemini, {"contents": [s.turn("model", *parts)]}


def lc_reply(content="", **fields):
    return langchain, [lc.AIMessage(content, **fields)]


def ai_reply(*parts, **fields):
    return pydantic_ai, [ai.ModelResponse(list(parts), **fields)]


TEXTS = [
    chat(s.assistant(OLD, refusal=OLD, audio={"id": "a", "transcript": OLD})),
    chat(s.assistant('{"pin":49217305}', parsed=ARGS)),
    responses(s.item_message() | {"content": [s.text(OLD, "output_text", logprobs=LOGPROBS)]}),
    anthropic(s.assistant([s.text(OLD, citations=[{"cited_text": "49217305"}])])),
    anthropic(s.user([IMAGE, s.text(OLD, citations=[{"cited_text": "49217305"}])])),
    lc_reply(OLD, response_metadata={"logprobs": LOGPROBS}, additional_kwargs={"refusal": OLD}),
    lc_reply([s.text(OLD, annotations=[{"cited_text": OLD}])], additional_kwargs={"parsed": ARGS}),
    ai_reply(ai.TextPart(OLD, provider_name="a", provider_details={"logprobs": LOGPROBS})),
]
# No format knows what these copies are, so only a redaction removes them.
UNKNOWN = [
    chat(s.user([s.text("Hi"), s.text(OLD, original=OLD)], **{OLD: 1})),
    responses(s.item_call(provider_data={"raw": f"<r>{OLD}</r>"})),
    anthropic(s.user([IMAGE, s.text(OLD, original=OLD)])),
    gemini({"text": OLD, "partMetadata": {"draft": OLD}}),
    (langchain, [lc.ToolMessage("Found", tool_call_id="c", artifact={OLD: (Document(OLD),)})]),
    (pydantic_ai, [ai.ModelRequest([ai.ToolReturnPart("f", ARGS, "c", metadata=ARGS)])]),
    (pydantic_ai, [ai.ModelRequest([ai.UserPromptPart("Hi")], metadata={"first": OLD})]),
]
REASONINGS = [
    chat(s.assistant(reasoning=OLD, reasoning_content=OLD)),
    chat(s.assistant(reasoning=f"{OLD}\n", reasoning_details=[s.text(OLD, "reasoning.text")])),
    chat(s.assistant(reasoning_content=OLD, thinking_blocks=[s.thinking(OLD)])),
    responses(s.item_reasoning("rs_1", OLD, "so"), s.item_message()),
    anthropic(s.assistant([s.thinking(OLD), s.text("Hi")])),
    gemini({"text": OLD, "thought": True}, {"text": "Hi", "thoughtSignature": "49217305"}),
    lc_reply("Hi", additional_kwargs={"reasoning_content": OLD, "reasoning": OLD}),
    ai_reply(
        ai.ThinkingPart(OLD, provider_name="a", provider_details={"raw_content": [OLD]}),
        ai.TextPart("Hi"),
    ),
]
CALLS = [
    chat(s.assistant(None, tool_calls=[s.chat_call(arguments=ARGS)])),
    responses(s.item_call(arguments=SPELLED, parsed_arguments=ARGS)),
    anthropic(s.assistant([s.use(input=ARGS, partial_json=SPELLED)])),
    gemini(s.function_call(args=ARGS)),
    lc_reply(
        tool_calls=[{"id": "c", "name": "f", "args": ARGS}],
        additional_kwargs={"function_call": {"name": "f", "arguments": SPELLED}},
    ),
    ai_reply(ai.ToolCallPart("f", ARGS, "c")),
]


def edit(message, content=None, parts=None, reasoning=None, calls=None):
    if isinstance(message, ChatMessage):
        message = Message.from_model(message)
    return message.model_copy(update=edited_fields(message, content, parts, reasoning, calls, None))


def redact(message):
    if isinstance(message, ChatMessage):
        message = Message.from_model(message)
    return Message.model_validate(vars(message) | redacted_fields(message, "removed"))


def assert_replaced(codec, edited, shown):
    assert "49217305" not in edited.model_dump_json()
    assert shown in str(codec.encode([edited]))


@pytest.mark.parametrize(("codec", "source"), TEXTS)
def test_old_text_is_gone(codec, source):
    [message] = codec.decode(source)
    assert_replaced(codec, edit(message, "removed"), "removed")
    parts = [p.model_copy(update={"text": "removed"}) for p in message.parts if p.type == "text"]
    assert_replaced(codec, edit(message, parts=parts or [TextPart(text="removed")]), "removed")


@pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
@pytest.mark.parametrize(("codec", "source"), REASONINGS)
def test_old_reasoning_is_gone(codec, source):
    [message] = codec.decode(source)
    assert_replaced(codec, edit(message, reasoning="removed"), message.text)


@pytest.mark.parametrize(("codec", "source"), CALLS)
def test_old_arguments_are_gone(codec, source):
    [message] = codec.decode(source)
    calls = [message.tool_calls[0].model_copy(update={"arguments": '{"pin":"removed"}'})]
    assert_replaced(codec, edit(message, calls=calls), "removed")


def test_an_edit_leaves_other_values_alone_whatever_words_they_share():
    kept = {"topic": "shipping", "citations": 2, "first": "What does shipping cost?"}
    wire = {"id": "k", "role": "user", "metadata": kept, "parts": [s.text(kept["first"])]}
    [message] = formats.ai_sdk.decode([wire])
    assert formats.ai_sdk.encode([edit(message, "Fee?")])["messages"][0]["metadata"] == kept
    [message] = langchain.decode([lc.ToolMessage(OLD, tool_call_id="c", artifact=kept)])
    assert langchain.encode([edit(message, "removed")])[0].artifact == kept


def test_citations_stay_while_their_text_does():
    cited = s.text("Hi", citations=[{"cited_text": "Hello"}])
    [message] = formats.anthropic.decode({"messages": [s.assistant([s.thinking(), cited])]})
    assert edit(message, "Hi").parts == message.parts
    assert edit(message, reasoning="So").parts == message.parts[1:]
    [other] = formats.anthropic.decode({"messages": [s.assistant("Bye")]})
    assert edit(other, parts=message.parts).parts == message.parts


def test_edited_reasoning_loses_its_signature():
    [message] = formats.anthropic.decode({"messages": [s.assistant([s.thinking(), s.text("Hi")])]})
    thought, text = message.parts
    edited = edit(message, parts=[thought.model_copy(update={"text": "So"}), text])
    assert (edited.reasoning, edited.parts[0].signature) == ("So", "")


@pytest.mark.parametrize("others", [[], [s.text("Hi")], [IMAGE, s.text("Hi")]])
def test_cache_control_stays_under_anthropic_and_langchain(others):
    blocks = [*others, s.text(OLD, **s.CACHE)]
    expected = [*(block for block in others if block is IMAGE), s.text("removed", **s.CACHE)]
    [message] = formats.anthropic.decode({"messages": [s.user(blocks)]})
    assert formats.anthropic.encode([edit(message, "removed")]) == {"messages": [s.user(expected)]}
    [message] = langchain.decode([lc.HumanMessage(blocks)])
    assert langchain.encode([edit(message, "removed")])[0].content == expected


def test_the_store_keeps_no_old_text(chats):
    chats.create_session(key="s")
    [stored] = chats.append("s", *formats.openai_chat.decode(REASONINGS[0][1]))
    chats.update_message("s", stored.message_id, reasoning_content="removed")
    assert "49217305" not in str([(m.extras, m.reasoning) for m in chats.list_messages("s")])


@pytest.mark.parametrize(("codec", "source"), [*TEXTS, *UNKNOWN, *REASONINGS, *CALLS])
def test_a_redaction_leaves_nothing(codec, source):
    [message] = codec.decode(source)
    redacted = redact(message)
    assert_replaced(codec, redacted, "removed")
    assert [(c.id, c.name) for c in redacted.tool_calls] == [
        (c.id, c.name) for c in message.tool_calls
    ]
    assert redacted_fields(redacted, "removed") == {}


def test_a_redaction_leaves_nothing_in_a_hosts_extras_or_a_files():
    prompt = {"content": OLD, "draft": OLD, "id": 7, "chatledger": {"later": OLD}}
    _, [message] = history.decode({"version": 1, "messages": [{"message": prompt}]}, "file")
    message.extras |= {OLD: OLD, "gemini": OLD, "adk": {"fields": [OLD]}, "langchain": [OLD]}
    assert "49217305" not in redact(message).model_dump_json()
    assert redact(message).extras["history"]["fields"] == {"id": 7}


def test_frameworks_know_a_redacted_message_as_the_same():
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    reply = lc.AIMessage(OLD, id="a", response_metadata={"model_name": "m"}, usage_metadata=usage)
    [back] = langchain.encode(map(redact, langchain.decode([reply])))
    assert back == reply.model_copy(update={"content": "removed"})

    part = ai.RetryFeedbackPart(OLD, retry=ai.RetryInfo("model_retry"))
    request = ai.ModelRequest([part, ai.ToolReturnPart("f", OLD, "c")], run_id="r")
    [back] = pydantic_ai.encode(map(redact, pydantic_ai.decode([request])))
    request.parts[0].content = request.parts[1].content = "removed"
    assert back == request


def test_adk_reads_a_redacted_event_as_the_same(chats):
    def events(text, **fields):
        result = {"function_response": {"id": "c", "name": "f", "response": {"output": text}}}
        contents = s.turn("model", text), s.turn("user", result)
        return [
            Event(id=f"e{n}", timestamp=n + 1, author="bot", branch="b", content=content, **fields)
            for n, content in enumerate(contents)
        ]

    async def redacted():
        service, names = ChatLedgerSessionService(chats), {"app_name": "a", "user_id": "u"}
        session = await service.create_session(**names)
        for event in events(OLD, custom_metadata=ARGS, actions={"state_delta": {"answer": OLD}}):
            await service.append_event(session, event)
        [stored] = chats.list_sessions().items
        for message in chats.list_messages(stored.session_id):
            chats.redact_message(stored.session_id, message.message_id, "removed")
        return (await service.get_session(**names, session_id=session.id)).events

    assert asyncio.run(redacted()) == events("removed")


def is_valid(name, payload):
    try:
        rules.check(name, payload, may_end_open=True)
    except (AssertionError, AttributeError, LookupError, TypeError):
        return False
    return True


@pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
@pytest.mark.parametrize("source", rules.FORMATS)
def test_a_valid_history_stays_valid_whichever_message_is_redacted(source):
    for payload in s.REQUESTS[source].values():
        messages = getattr(formats, source).decode(payload)
        for name in rules.FORMATS:
            encode = getattr(formats, name).encode
            for index in range(len(messages) * is_valid(name, encode(messages))):
                history = [*messages[:index], redact(messages[index]), *messages[index + 1 :]]
                rules.check(name, encode(history), may_end_open=True)
