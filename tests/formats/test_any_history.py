"""Any history encodes to a request that any provider accepts."""

import json
import warnings

import pytest
from hypothesis import HealthCheck, given, settings

from chatledger import Repository, formats
from chatledger.context.mending import INTERRUPTED
from chatledger.errors import ChatLedgerWarning, FormatError, InvalidInputError
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from chatledger.models import AudioPart, ChatMessage, FilePart, ImagePart, ToolCall
from tests.formats import samples
from tests.formats.histories import histories
from tests.formats.rules import FORMATS, check, check_types
from tests.formats.samples import PDF, PNG, REQUESTS

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")

USER = ChatMessage(role="user", content="Hi")
IMAGE = ImagePart(data=PNG, mime_type="image/png")


def asks(*call_ids, arguments="{}"):
    calls = [ToolCall(id=call_id, name="look", arguments=arguments) for call_id in call_ids]
    return ChatMessage(role="assistant", tool_calls=calls)


def answers(call_id, content="42", **fields):
    return ChatMessage(role="tool", tool_call_id=call_id, content=content, **fields)


def valid(name, messages, **options):
    payload = getattr(formats, name).encode(messages, **options)
    check(name, payload)
    check_types(name, payload)
    return payload


@settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
@given(histories())
def test_a_random_history_is_valid_for_each_provider_and_stable(history):
    for name in FORMATS:
        payload = valid(name, history)
        codec = getattr(formats, name)
        assert codec.encode(codec.decode(payload), strict=True) == payload


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
def test_each_shape_is_valid_for_the_others_with_no_foreign_signature(source, target):
    for payload in REQUESTS[source].values() if source != target else [REQUESTS[source]["round"]]:
        encoded = valid(target, [*getattr(formats, source).decode(payload), USER])
        assert ("SIGNED" in json.dumps(encoded)) == (source == target != "openai_chat")


@pytest.mark.parametrize("name", FORMATS)
def test_results_stay_with_their_calls_when_ids_repeat_and_order_is_lost(name):
    history = [USER]
    for n in "123":
        history += [asks("call_0", "a b", arguments=f'{{"n":{n}}}'), answers("a b", f"second {n}")]
        history += [USER, answers("call_0", f"first {n}")]
    sent = getattr(formats, name).decode(valid(name, history, strict=True))
    results = {message.tool_call_id: message.text for message in sent if message.role == "tool"}
    paired = [(call.arguments, results[call.id]) for message in sent for call in message.tool_calls]
    assert paired == [(f'{{"n":{n}}}', f"{nth} {n}") for n in "123" for nth in ("first", "second")]


def test_new_ids_do_not_change_as_the_history_grows():
    history = [
        USER,
        *[asks("call_0"), answers("call_0")] * 2,
        asks("call_0_1"),
        answers("call_0_1"),
    ]
    assert valid("anthropic", history)["messages"][:5] == anthropic.encode(history[:5])["messages"]


@pytest.mark.parametrize("name", FORMATS)
def test_images_and_files_are_carried_over_even_from_a_tool(name):
    document = ChatMessage(role="user", parts=[FilePart(data=PDF, mime_type="application/pdf")])
    history = [document, asks("a", "b"), answers("a", parts=[IMAGE]), answers("b")]
    sent = getattr(formats, name).decode(valid(name, history, strict=True))
    media = [(p.mime_type, p.data) for message in sent for p in message.parts if p.type != "text"]
    assert media == [("application/pdf", PDF), ("image/png", PNG)]


def test_a_text_file_reaches_chat_completions_as_text():
    notes = ChatMessage(role="user", parts=[FilePart(data="aGk=", filename="a.txt")])
    assert openai_chat.encode([notes], strict=True) == {"messages": [samples.user("a.txt:\nhi")]}


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [("", {}), ("[1]", {"arguments": "[1]"}), ('{"a":1e999}', {"arguments": '{"a":1e999}'})],
)
def test_arguments_that_are_no_object_are_wrapped(arguments, sent):
    history = [USER, asks("a", arguments=arguments), answers("a")]
    assert valid("anthropic", history)["messages"][1]["content"][0]["input"] == sent
    assert valid("gemini", history)["contents"][1]["parts"][0]["functionCall"]["args"] == sent
    assert valid("openai_responses", history)["input"][1]["arguments"] == arguments


def test_leading_instructions_go_where_each_provider_wants_them():
    history = [ChatMessage(role="system", content="a"), ChatMessage(role="developer", content="b")]
    assert valid("anthropic", [*history, USER])["system"] == [samples.text("a"), samples.text("b")]
    instruction = valid("gemini", [*history, USER])["systemInstruction"]
    assert instruction == {"parts": [{"text": "a"}, {"text": "b"}]}


def test_only_the_first_call_that_gemini_did_not_sign_gets_the_stand_in_signature():
    step = valid("gemini", [USER, asks("a", "b"), answers("a"), answers("b")])["contents"][1]
    signatures = [part.get("thoughtSignature") for part in step["parts"]]
    assert signatures == ["skip_thought_signature_validator", None]


def test_a_call_is_closed_only_once_the_history_has_moved_on():
    assert len(openai_chat.encode([USER, asks("a")], strict=True)["messages"]) == 2
    with pytest.warns(ChatLedgerWarning, match="closed as interrupted"):
        closing = openai_chat.encode([USER, asks("a"), USER])["messages"][2]
    assert closing == samples.chat_result("a", INTERRUPTED)


def test_a_plain_result_takes_a_form_that_its_responses_call_accepts():
    calls = REQUESTS["openai_responses"]["client tools"]["input"][:3]
    history = [*openai_responses.decode({"input": calls}), *map(answers, "abc")]
    kinds = [item["type"] for item in valid("openai_responses", history)["input"]]
    assert kinds[:3] == ["custom_tool_call", "function_call", "function_call"]


def test_losses_give_one_warning_at_the_callers_line_or_a_strict_error():
    sound = ChatMessage(role="user", parts=[AudioPart(data="UklG", mime_type="audio/wav")])
    history = [USER, sound, answers("lost", "secret")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        anthropic.encode(history)
    [warning] = caught
    assert (warning.category, warning.filename) == (ChatLedgerWarning, __file__)
    assert str(warning.message) == (
        "anthropic cannot carry a tool result without its call; audio of this type or in this place"
    )
    with pytest.raises(FormatError, match=r"messages\[1\]: anthropic cannot carry audio"):
        anthropic.encode(history[:2], strict=True)


def test_encode_refuses_what_is_not_a_message():
    with pytest.raises(InvalidInputError, match="ChatMessage"):
        gemini.encode([{"role": "user"}])


@pytest.mark.parametrize(
    ("name", "shape", "rule"),
    [
        ("openai_chat", "broken pairs", "does not follow its call"),
        ("openai_chat", "open call", "ends on a call"),
        ("openai_chat", "image in result", "media outside"),
        ("openai_responses", "lone reasoning", "leads to nothing"),
        ("openai_responses", "repeated ids", "repeats"),
        ("anthropic", "open call", "illegal call id"),
        ("anthropic", "empty contents", "blank"),
        ("gemini", "no ids", "not signed"),
    ],
)
def test_the_checkers_refuse_bad_requests(name, shape, rule):
    with pytest.raises(AssertionError, match=rule):
        check(name, REQUESTS[name][shape])


@pytest.mark.parametrize("name", FORMATS)
def test_the_type_checks_refuse_unknown_keys(name):
    with pytest.raises((AssertionError, ValueError), match=r"SDK's types|Extra inputs"):
        check_types(name, REQUESTS[name]["unknown"])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "broken",
    [
        [asks("a", "b", "c"), answers("c"), answers("a")],
        [asks("a"), ChatMessage(role="assistant", content="That failed.")],
        [asks("a"), USER, answers("a"), answers("stray"), asks("b"), answers("")],
    ],
)
def test_encode_mends_a_history_as_its_context_does(name, broken):
    history, encode = [USER, *broken, USER], getattr(formats, name).encode
    with Repository("sqlite://") as repo:
        repo.upgrade()
        repo.create_session(key="chat")
        repo.append("chat", *history)
        context = repo.get_context("chat")
    assert context.repairs
    assert encode(history) == encode(context.messages, strict=True)
