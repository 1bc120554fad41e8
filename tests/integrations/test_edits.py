"""After an edit the old text is nowhere in the message, whichever decoder made it."""

import pytest
from langchain_core import messages as lc
from langchain_core.documents import Document
from pydantic_ai import messages as ai

from chatledger import ChatMessage, Message, TextPart, formats
from chatledger.formats.shared.edits import edited_fields
from chatledger.integrations import langchain, pydantic_ai
from chatledger.transfer import history_format as history
from tests.formats import samples as s

OLD = "my PIN is 4921"
ARGS, SPELLED = {"pin": 4921}, '{ "pin": 4921 }'
IMAGE = {"type": "image", "source": {"type": "url", "url": s.IMAGE_URL}}
LOGPROBS = [{"token": "4921", "logprob": -0.1}]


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
    chat(s.assistant('{"pin":4921}', parsed=ARGS)),
    chat(s.user([s.text("Hi"), s.text(OLD, original=OLD)])),
    responses(s.item_message() | {"content": [s.text(OLD, "output_text", logprobs=LOGPROBS)]}),
    responses(s.item_result(output=OLD, provider_data={"raw": f"<r>{OLD}</r>"})),
    anthropic(s.assistant([s.text(OLD, citations=[{"cited_text": "4921"}])])),
    anthropic(s.user([IMAGE, s.text(OLD, original=OLD)])),
    gemini({"text": OLD, "partMetadata": {"draft": OLD}}),
    lc_reply(OLD, response_metadata={"logprobs": LOGPROBS}, additional_kwargs={"refusal": OLD}),
    (langchain, [lc.ToolMessage(f"Found: {OLD}", tool_call_id="c", artifact=[Document(OLD)])]),
    ai_reply(ai.TextPart(OLD, provider_name="a", provider_details={"logprobs": LOGPROBS})),
    (pydantic_ai, [ai.ModelRequest([ai.ToolReturnPart("f", ARGS, "c", metadata=ARGS)])]),
]
REASONINGS = [
    chat(s.assistant(reasoning=OLD, reasoning_content=OLD)),
    chat(s.assistant(reasoning=f"{OLD}\n", reasoning_details=[s.text(OLD, "reasoning.text")])),
    responses(s.item_reasoning("rs_1", OLD, "so"), s.item_message()),
    anthropic(s.assistant([s.thinking(OLD), s.text("Hi")])),
    gemini({"text": OLD, "thought": True}, {"text": "Hi"}),
    lc_reply("Hi", additional_kwargs={"reasoning_content": OLD, "reasoning": OLD}),
    ai_reply(ai.ThinkingPart(OLD), ai.TextPart("Hi"), provider_details={"raw": [OLD]}),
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
    ai_reply(ai.ToolCallPart("f", ARGS, "c", provider_name="a", provider_details={"b": SPELLED})),
]


def edit(message, content=None, parts=None, reasoning=None, calls=None):
    if isinstance(message, ChatMessage):
        message = Message.from_model(message)
    return message.model_copy(update=edited_fields(message, content, parts, reasoning, calls, None))


def assert_replaced(codec, edited, shown):
    assert "4921" not in edited.model_dump_json()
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


def test_a_history_file_keeps_its_other_fields_and_no_copy():
    prompt = {"content": OLD, "draft": OLD, "mood": "fine", "chatledger": {"later": OLD}}
    _, [message] = history.decode({"version": 1, "messages": [{"message": prompt}]}, "file")
    edited = edit(message, "removed")
    assert "4921" not in edited.model_dump_json()
    assert edited.extras["history"]["fields"] == {"mood": "fine"}


@pytest.mark.parametrize("others", [[], [s.text("Hi")], [IMAGE, s.text("Hi")]])
def test_cache_control_stays_under_anthropic_and_langchain(others):
    blocks = [*others, s.text(OLD, **s.CACHE)]
    expected = [*(block for block in others if block is IMAGE), s.text("removed", **s.CACHE)]
    [message] = formats.anthropic.decode({"messages": [s.user(blocks)]})
    assert formats.anthropic.encode([edit(message, "removed")]) == {"messages": [s.user(expected)]}
    [message] = langchain.decode([lc.HumanMessage(blocks)])
    assert langchain.encode([edit(message, "removed")])[0].content == expected


@pytest.mark.parametrize("word", ["success", "tool-return", "request", "ephemeral"])
def test_a_word_that_also_steers_the_framework_stays_there(word):
    part = ai.ToolReturnPart("f", word, "c", metadata=s.CACHE)
    [message] = pydantic_ai.decode([ai.ModelRequest([part])])
    part.content = "removed"
    assert pydantic_ai.encode([edit(message, "removed")])[0].parts == [part]


@pytest.mark.parametrize(("text", "stays"), [("Sum up the tide tables", True), ("Sum up", False)])
def test_words_that_the_text_quotes_stay_for_as_long_as_it_does(text, stays):
    source = {"type": "url", "url": "https://example.com/a.pdf"}
    document = {"type": "document", "source": source, "context": "the tide tables"}
    turn = s.user([document, s.text("Summ up the tide tables")])
    [message] = formats.anthropic.decode({"messages": [turn]})
    [sent] = formats.anthropic.encode([edit(message, text)])["messages"]
    assert ("context" in sent["content"][0]) == stays


def test_the_store_keeps_no_old_text(chats):
    chats.create_session(key="s")
    [stored] = chats.append("s", *formats.openai_chat.decode(REASONINGS[0][1]))
    chats.update_message("s", stored.message_id, reasoning_content="removed")
    assert "4921" not in str([(m.extras, m.reasoning) for m in chats.list_messages("s")])
