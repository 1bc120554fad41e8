"""Payloads and responses land in the typed fields, and edits to those fields are sent."""

import json

import pytest
from anthropic.types import Message as AnthropicMessage
from google.genai.types import GenerateContentResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from chatledger import formats
from chatledger.context.pairing import pair_calls
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from chatledger.models import ChatMessage, ImagePart, TextPart, ToolCall, Usage
from tests.formats import samples
from tests.formats.rules import FORMATS, check, check_types
from tests.formats.samples import ARGUMENTS, PNG, REQUESTS, reply

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")

USER = ChatMessage(role="user", content="Hi")
SDK_OBJECTS = {
    "openai_chat": lambda body: ChatCompletion.construct(**body),
    "openai_responses": lambda body: Response.construct(**body),
    "anthropic": lambda body: AnthropicMessage.construct(**body),
    "gemini": GenerateContentResponse.model_validate,
}


def decoded(name, shape):
    return getattr(formats, name).decode(REQUESTS[name][shape])


@pytest.mark.parametrize("name", FORMATS)
def test_plain_text_needs_no_extras(name):
    *_, asked, said = decoded(name, "plain")
    assert (asked.role, asked.content, asked.parts, asked.extras) == ("user", "Hi", [], {})
    pin = {name: {"keep_id": True}} if name == "openai_responses" else {}  # It has no `type`.
    assert said == ChatMessage(role="assistant", content="Hello", extras=pin)


@pytest.mark.parametrize("name", ["openai_chat", "anthropic"])
def test_a_plain_tool_round_needs_no_extras(name):
    pieces = [p for m in decoded(name, "round") for p in (m, *m.parts, *m.tool_calls)]
    assert [piece.extras for piece in pieces] == [{}] * len(pieces)


@pytest.mark.parametrize("name", FORMATS)
def test_a_round_has_a_call_and_its_own_tool_message(name):
    _, asking, answer, *_ = decoded(name, "round")
    assert (asking.role, asking.tool_calls[0].name) == ("assistant", "look")
    assert (answer.role, answer.content) == ("tool", "42")
    assert answer.tool_call_id == asking.tool_calls[0].id != ""


def test_text_blocks_land_in_content_once():
    [message] = decoded("openai_chat", "several blocks")
    assert (message.content, message.parts) == ("a\nb\n\nc", [])
    assert "a\\nb" not in json.dumps(message.extras)


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_is_typed_in_standard_base64_and_stands_once(name):
    messages = decoded(name, "media")
    images = [part for m in messages for part in m.parts if isinstance(part, ImagePart)]
    assert {(image.mime_type, image.data) for image in images} == {("image/png", PNG)}
    assert "".join(m.model_dump_json() for m in messages).count(PNG[:8]) == len(images)


def test_redacted_and_empty_thinking_are_reasoning_parts():
    empty, redacted, _ = decoded("anthropic", "thinking")[1].parts
    for part in (empty, redacted):
        assert (part.type, part.signature, part.provider) == ("reasoning", "SIGNED", "anthropic")


def test_reasoning_stands_once_in_each_chat_dialect():
    for message in decoded("openai_chat", "reasoning"):
        assert (message.reasoning, message.text) == ("Hmm", "Hello")
        assert message.model_dump_json().count("Hmm") == 1


def test_responses_reasoning_shares_a_message_with_what_follows_it():
    [message] = decoded("openai_responses", "hosted tools")
    assert [part.type for part in message.parts] == ["reasoning", "opaque", "opaque", "text"]


def test_each_responses_item_that_a_client_answers_is_a_call_with_a_result():
    asking, *results = decoded("openai_responses", "client tools")
    assert [call.id for call in asking.tool_calls] == [r.tool_call_id for r in results]
    shell = asking.tool_calls[2]
    assert (len(results), shell.name, shell.arguments) == (7, "shell", '{"commands":["ls"]}')


def test_gemini_calls_without_ids_pair_by_name_even_when_decoded_apart():
    _, asking, answering = REQUESTS["gemini"]["no ids"]["contents"]
    [message] = gemini.decode({"contents": [asking]})
    results = gemini.decode({"contents": [answering]})
    assert [pair.result for pair in pair_calls([message, *results])] == [2, 1, 3]


@pytest.mark.parametrize("name", ["anthropic", "gemini"])
def test_arguments_keep_their_key_order(name):
    arguments = decoded(name, "round")[1].tool_calls[0].arguments
    assert json.dumps(json.loads(arguments)) == json.dumps(ARGUMENTS)


@pytest.mark.parametrize(("name", "shape"), [(n, s) for n in FORMATS for s in REQUESTS[n]])
def test_an_edit_of_any_text_or_arguments_shows(name, shape):
    codec = getattr(formats, name)
    messages = decoded(name, shape)
    places = [(m, "content") for m in messages if not any(p.type == "text" for p in m.parts)]
    places += [(m, "reasoning_content") for m in messages if m.reasoning_content]
    places += [(p, "text") for m in messages for p in m.parts if isinstance(p, TextPart)]
    places += [(call, "arguments") for m in messages for call in m.tool_calls]
    for piece, field in places:
        before = getattr(piece, field)
        setattr(piece, field, "EDITED")
        assert json.dumps(codec.encode(messages)).count("EDITED") == 1
        setattr(piece, field, before)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("field", ["parts", "tool_calls"])
@pytest.mark.parametrize("kept", [slice(0), slice(1), slice(1, None)])
def test_removing_parts_or_calls_leaves_a_valid_request(name, field, kept):
    messages = decoded(name, "round")
    setattr(messages[1], field, getattr(messages[1], field)[kept])
    payload = getattr(formats, name).encode([*messages, USER])
    check(name, payload)
    sent = [call for m in getattr(formats, name).decode(payload) for call in m.tool_calls]
    assert [call.id for call in sent] == [call.id for call in messages[1].tool_calls]


def test_an_edit_keeps_the_cache_mark():
    [message] = decoded("openai_chat", "several blocks")
    message.content = "New"
    assert openai_chat.encode([message])["messages"][0]["content"] == [
        samples.text("New", **samples.CACHE)
    ]


def test_responses_items_lose_their_ids_with_their_reasoning():
    [message] = openai_responses.decode_response(reply("openai_responses", call_ids=["c1"]))
    del message.parts[0]
    items = [samples.assistant(type="message"), samples.item_call()]
    assert openai_responses.encode([message]) == {"input": items}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("form", ["json", "object", "dump"])
def test_a_response_has_its_usage_and_model_and_can_be_replayed(name, form):
    body = reply(name, call_ids=["c1"])
    response = body if form == "json" else SDK_OBJECTS[name](body)
    codec = getattr(formats, name)
    [message] = codec.decode_response(response.model_dump() if form == "dump" else response)
    assert (message.model, message.text, message.tool_calls[0].id) == ("m-1", "Hello", "c1")
    assert message.usage == Usage(
        prompt_tokens=100,
        completion_tokens=5,
        cached_tokens=90,
        reasoning_tokens=3,
        cache_write_tokens=4 if name == "anthropic" else 0,
    )
    assert message.usage.total_tokens == 105
    history = [USER, message, ChatMessage(role="tool", tool_call_id="c1", content="42")]
    payload = codec.encode(history, strict=True)
    check(name, payload)
    check_types(name, payload)
    assert ("SIGNED" in json.dumps(payload)) == (name != "openai_chat")


def test_keys_that_only_a_response_may_have_are_not_replayed():
    citation = {"type": "char_location", "document_title": None}
    block = samples.text("Hello", citations=[citation | {"file_id": "f"}], parsed_output={})
    [sent] = anthropic.encode(anthropic.decode_response({"content": [block]}))["messages"]
    assert sent["content"] == [samples.text("Hello", citations=[citation])]
    item = samples.item_call(status=None, created_by="x", parsed_arguments={})
    messages = openai_responses.decode_response({"output": [item]})
    assert openai_responses.encode(messages)["input"] == [samples.item_call()]


@pytest.mark.parametrize("keys", [{"refusal": "No"}, {"audio": {"id": "a", "transcript": "No"}}])
def test_a_refusal_or_a_spoken_reply_is_kept_as_text(keys):
    body = {"choices": [{"message": samples.assistant(None, **keys)}]}
    assert openai_chat.decode_response(body) == [ChatMessage(role="assistant", content="No")]


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("openai_responses", {"output": [], "usage": {"input_tokens": 7}}),
        ("anthropic", {"content": [], "usage": {"input_tokens": 7}}),
        ("gemini", {"promptFeedback": {}, "usageMetadata": {"promptTokenCount": 7}}),
    ],
)
def test_an_empty_response_keeps_its_usage_and_is_not_replayed(name, body):
    codec = getattr(formats, name)
    [message] = codec.decode_response(body)
    assert message.usage.total_tokens == 7
    assert codec.encode([USER, message, USER]) == codec.encode([USER, USER])


def test_a_request_may_hold_the_sdks_own_objects():
    body = reply("openai_chat", "", ["c1"])
    wire = ChatCompletion.construct(**body).choices[0].message
    [message] = openai_chat.decode({"messages": [wire]})
    assert message.tool_calls == [ToolCall(id="c1", name="look", arguments='{"b": 1,  "a": 2}')]
