"""The servers that copy Chat Completions. Their rules are restated here, apart from the table."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.base import TokenizerVersion

from chatledger import ChatMessage, FilePart, FormatError, InvalidInputError
from chatledger.formats import gemini, openai_chat
from chatledger.formats.chat_servers import APIS
from tests.context.histories import calls, reply, result, system, user
from tests.formats.histories import histories
from tests.formats.rules import check
from tests.formats.samples import PDF

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")

STANDARD_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id"}
SIGNED_ID = "call_7f3a__thought__" + "Q2lRQmxh+/c2ln" * 20
KIMI_ID = "functions.look_up_the_tide_table_for_a_port:0"


def mistral_accepts(messages):
    # The hosted API takes documents, which mistral-common does not model.
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if isinstance(blocks := message.get("content"), list):
            blocks[:] = [
                {"type": "text", "text": "PDF"} if b["type"] == "document_url" else b
                for b in blocks
            ]
    request = ChatCompletionRequest.from_openai(messages, model="mistral-large-latest")
    for version in (TokenizerVersion.v11, TokenizerVersion.v13):
        get_validator(version, ValidationMode.serving).validate_request(request)


def valid(api, history):
    messages = openai_chat.encode(history, api=api)["messages"]
    check("openai_chat", {"messages": messages}, longest_id=40 if api == "openai" else 1000)
    roles = [message["role"] for message in messages]
    replies = [message for message in messages if message["role"] == "assistant"]
    if api not in ("openai", "litellm"):
        assert "developer" not in roles
        assert all(m.get("content") or m.get("tool_calls") or m.get("images") for m in replies)
    if api in ("vllm", "gemini", "mistral"):
        assert "system" not in roles[1:]
        assert next(role for role in roles if role != "system") == "user"
    if api == "deepseek":
        assert all("reasoning_content" in message for message in replies)
    if api == "kimi":
        assert all(message["reasoning_content"] for message in replies if "tool_calls" in message)
    if api in ("groq", "cerebras"):
        assert all(message.keys() <= STANDARD_KEYS | {"reasoning"} for message in messages)
    if api == "gemini":
        firsts = [message["tool_calls"][0] for message in replies if "tool_calls" in message]
        assert all(call["extra_content"]["google"]["thought_signature"] for call in firsts)
    if api == "mistral":
        assert all(message.keys() <= STANDARD_KEYS - {"name"} | {"prefix"} for message in messages)
        assert "tool user" not in " ".join(roles)
        mistral_accepts(messages)
    return messages


def answered(**message):
    return openai_chat.decode_response({"choices": [{"message": message}]})[0]


def call_ids(messages):
    return [call["id"] for message in messages for call in message.get("tool_calls", [])]


@settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck))
@given(histories())
def test_a_random_history_is_valid_for_each_server_and_stable(history):
    for api in APIS:
        messages = valid(api, history)
        assert valid(api, openai_chat.decode({"messages": messages})) == messages


def test_mistrals_validators_refuse_what_openai_takes():
    history = [user(), calls("call_0"), result("call_0")]
    with pytest.raises(MistralCommonException, match="length of 9"):
        mistral_accepts(openai_chat.encode(history)["messages"])


@pytest.mark.parametrize("api", APIS)
def test_a_request_begins_with_the_one_before_it(api):
    history = [system(), user(), *[calls("a"), result("a")] * 2, user(), calls("b"), result("b")]
    earlier = valid(api, history[:6])
    assert valid(api, history)[: len(earlier)] == earlier


@pytest.mark.parametrize(
    ("api", "call_id"),
    [
        ("litellm", SIGNED_ID),
        ("openrouter", "tool_look_up_the_tide_table_" + "x" * 20),
        ("mistral", "D681PevKs"),
        *((api, KIMI_ID) for api in ("kimi", "vllm", "groq", "openrouter", "litellm")),
    ],
)
def test_an_id_that_carries_meaning_comes_back_untouched(api, call_id):
    assert call_ids(valid(api, [user(), calls(call_id), result(call_id)])) == [call_id]


@pytest.mark.parametrize(
    ("api", "call_id", "form"),
    [
        ("litellm", SIGNED_ID, ".+" + re.escape(SIGNED_ID[9:])),
        ("kimi", KIMI_ID, KIMI_ID[:-1] + "1"),
    ],
)
def test_a_repeated_id_keeps_its_meaning(api, call_id, form):
    first, second = call_ids(valid(api, [user(), *[calls(call_id), result(call_id)] * 2]))
    assert first == call_id
    assert re.fullmatch(form, second)


def test_a_request_for_one_server_is_mended_for_another():
    logged = openai_chat.encode([user(), calls(SIGNED_ID), result(SIGNED_ID)], api="litellm")
    history = openai_chat.decode(logged)
    valid("mistral", history)
    assert openai_chat.encode(history) == logged


@pytest.mark.parametrize("stored_as", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("api", "key"),
    [("deepseek", "reasoning_content"), ("kimi", "reasoning_content"), ("cerebras", "reasoning")],
)
def test_reasoning_goes_under_the_key_that_the_server_reads(api, key, stored_as):
    history = [user(), answered(content="Six.", **{stored_as: "hm"}), user()]
    assert valid(api, history)[1] == {"role": "assistant", "content": "Six.", key: "hm"}


def test_mistrals_thinking_block_goes_back_to_mistral_and_is_text_to_others():
    words = [{"type": "text", "text": "Six."}]
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    history = [user(), answered(content=[thinking, *words]), user()]
    messages = openai_chat.encode(history, api="mistral", strict=True)["messages"]
    assert messages[1]["content"] == [thinking, *words]
    assert valid("groq", history)[1] == {"role": "assistant", "content": words, "reasoning": "hm"}


def test_reasoning_that_a_server_refuses_is_reported():
    with pytest.raises(FormatError, match=r"messages\[1\].*reasoning"):
        openai_chat.encode(
            [user(), answered(content="6", reasoning="hm")], api="mistral", strict=True
        )


@pytest.mark.parametrize("api", ["mistral", "groq", "cerebras"])
def test_a_strict_server_gets_no_other_servers_keys(api):
    call = {"id": "D681PevKs", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    signed = call | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    asking = answered(tool_calls=[signed], provider_specific_fields={"a": 1})
    sent = valid(api, [user(), asking, result("D681PevKs")])[1]
    assert sent == {"role": "assistant", "content": None, "tool_calls": [call]}


def test_gemini_gets_its_own_signature_back_whichever_way_it_came():
    part = {"functionCall": {"id": "c", "name": "look"}, "thoughtSignature": "c2ln"}
    [native] = gemini.decode_response({"candidates": [{"content": {"parts": [part]}}]})
    sent = valid("gemini", [user(), native, result("c")])
    assert sent[1]["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "c2ln"}}
    assert valid("gemini", openai_chat.decode({"messages": sent})) == sent


@pytest.mark.parametrize("api", ["vllm", "gemini", "mistral"])
def test_instructions_and_a_summary_make_one_system_message(api):
    history = [
        system("a"),
        ChatMessage(role="developer", content="b"),
        user(),
        reply(),
        system("c"),
    ]
    sent = valid(api, history)
    assert (sent[0]["content"], sent[-1]) == ("a\n\nb", {"role": "user", "content": "c"})
    assert [message["role"] for message in valid(api, history[:2])] == ["system", "user"]


@pytest.mark.parametrize("api", [a for a in APIS if a != "openai"])
def test_a_legacy_function_call_becomes_a_tool_call(api):
    asking = {"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}
    answer = {"role": "function", "name": "look", "content": "42"}
    sent = valid(api, [user(), *openai_chat.decode({"messages": [asking, answer]})])
    assert call_ids(sent) == [sent[2]["tool_call_id"]]


def test_mistral_gets_a_pdf_as_a_document():
    document = ChatMessage(role="user", parts=[FilePart(data=PDF, mime_type="application/pdf")])
    block = {"type": "document_url", "document_url": f"data:application/pdf;base64,{PDF}"}
    assert valid("mistral", [document])[0]["content"] == [block]


def test_an_unknown_server_is_refused_with_the_known_ones():
    with pytest.raises(InvalidInputError, match="openai, deepseek"):
        openai_chat.encode([], api="other")


@pytest.mark.parametrize("api", ["mistral", "groq", "cerebras"])
def test_a_strict_server_gets_no_other_servers_keys_on_a_block(api):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    blocks = [{"type": "text", "text": "Hi"}, image]
    marked = [block | {"cache_control": {"type": "ephemeral"}} for block in blocks]
    history = openai_chat.decode({"messages": [{"role": "user", "content": marked}]})
    assert valid(api, history)[0]["content"] == blocks
    assert openai_chat.encode(history)["messages"][0]["content"] == marked


@pytest.mark.parametrize("api", APIS)
def test_custom_calls_and_drawn_images_go_only_where_they_are_read(api):
    call = {"id": "D681PevKs", "type": "custom", "custom": {"name": "sh", "input": "ls"}}
    images = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    history = [user(), answered(tool_calls=[call], images=images), result("D681PevKs")]
    sent = valid(api, history)[1]
    if api in ("openai", "openrouter", "litellm"):
        assert (sent["tool_calls"], sent["images"]) == ([call], images)
    else:
        assert sent["tool_calls"][0]["function"] == {
            "name": "sh",
            "arguments": '{"arguments":"ls"}',
        }
        assert "images" not in sent
