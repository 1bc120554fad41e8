"""A reply that came as events equals the same reply that came whole."""

import copy
import json

import pytest

from chatledger import FormatError, formats
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from chatledger.store.streams import ASSEMBLERS
from tests.formats.events import (
    chunk,
    client,
    events_of,
    gemini_chunk,
    researched,
    response,
    sdk_events,
)
from tests.formats.samples import assistant, chat_call, item_message, item_reasoning, text, use

_TWO_MESSAGES = [item_message("msg_1", "One moment."), item_message("msg_2", "Six", "o'clock")]
REPLIES = {
    **{name: (name, response(name)) for name in ASSEMBLERS},
    **{f"{name} text": (name, response(name, call_ids=())) for name in ASSEMBLERS},
    "researched": ("anthropic", researched()),
    "two messages": ("openai_responses", response("openai_responses") | {"output": _TWO_MESSAGES}),
    "at a limit": (
        "openai_responses",
        response("openai_responses")
        | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        | {"output": [item_reasoning("rs_1", "First", "Second")]},
    ),
}
ERRORS = {
    "anthropic": {"type": "error", "error": {"type": "overloaded_error"}},
    "openai_chat": {"error": {"message": "overloaded"}},
    "openai_responses": {"type": "error", "code": "server_error"},
    "gemini": {"error": {"code": 503}},
}
each_reply = pytest.mark.parametrize(("name", "body"), REPLIES.values(), ids=REPLIES)
each_format = pytest.mark.parametrize("name", ASSEMBLERS)


@each_reply
def test_events_give_the_whole_response_and_are_left_unchanged(name, body):
    codec, events = getattr(formats, name), events_of(name, body)
    before = copy.deepcopy(events)
    assert codec.decode_stream(iter(events)) == codec.decode_response(body)
    assert events == before


@each_reply
def test_a_clients_objects_give_the_whole_response(name, body):
    codec, objects = getattr(formats, name), list(sdk_events(name, events_of(name, body)))
    assert codec.decode_stream(objects) == codec.decode_response(body)


@each_reply
def test_what_events_add_is_the_text_and_reasoning_at_every_moment(name, body):
    assembler, told = ASSEMBLERS[name](), []
    for event in events_of(name, body):
        told.append(assembler.feed(event))
        said = [message for message in assembler.messages() if message.role == "assistant"]
        for kind in ("text", "reasoning"):
            so_far = "\n".join(filter(None, (getattr(message, kind) for message in said)))
            assert "".join(getattr(added, kind) for added in told).rstrip() == so_far.rstrip()
    assert assembler.heading().usage == said[-1].usage


@pytest.mark.parametrize("reply", ["anthropic", "researched", "openai_chat", "openai_responses"])
def test_the_sdks_own_accumulators_agree(reply):
    name, body = REPLIES[reply]
    codec, sdk = getattr(formats, name), client(name, events_of(name, body))
    if name == "anthropic":
        manager = sdk.beta.messages.stream(model="m-1", messages=[], max_tokens=9)
    elif name == "openai_chat":
        manager = sdk.chat.completions.stream(model="m-1", messages=[])
    else:
        manager = sdk.responses.stream(model="m-1", input="Hi")
    with manager as stream:
        ours = codec.decode_stream(stream)
        [finish] = [
            getattr(stream, n)
            for n in dir(stream)
            if n.startswith("get_final_") and "text" not in n
        ]
        assert ours == codec.decode_response(finish())


@each_format
@pytest.mark.parametrize("fault", ["ended before", "reported an error"])
def test_a_broken_stream_raises_or_gives_what_arrived(name, fault):
    codec, assembler, events = getattr(formats, name), ASSEMBLERS[name](), []
    for event in events_of(name, response(name)):
        events.append(event)
        if assembler.feed(event).text == "h t":
            break
    events += [ERRORS[name]] * ("error" in fault)
    with pytest.raises(FormatError, match=fault):
        codec.decode_stream(events)
    [message] = codec.decode_stream(events, partial=True)
    assert (message.text, message.reasoning[:3], message.model) == ("High t", "Hmm", "m-1")
    if name in ("anthropic", "gemini"):  # The others report usage only at the end.
        assert message.usage.prompt_tokens == 100


@each_format
def test_an_error_after_the_last_event_still_fails_the_reply(name):
    with pytest.raises(FormatError, match="error"):
        getattr(formats, name).decode_stream([*events_of(name, response(name)), ERRORS[name]])


@each_format
def test_what_is_not_this_providers_stream_is_refused(name):
    others = [events_of(other, response(other)) for other in ASSEMBLERS if other != name]
    for events in [*others, ["data: {}"], "text", response(name), None]:
        with pytest.raises(FormatError):
            getattr(formats, name).decode_stream(events, partial=True)


def test_a_character_split_between_events_is_whole():
    events = [chunk(content="\ud83d"), chunk("stop", content="\ude00")]
    assert openai_chat.decode_stream(events)[0].text == "😀"


def test_a_block_that_a_fallback_model_replaced_is_left_out():
    fallback = {"type": "fallback", "from": {"model": "m-1"}, "to": {"model": "m-2"}}
    body = response("anthropic") | assistant([fallback, text("Six")])
    start, *rest = events_of("anthropic", body)
    dropped = [
        {"type": "content_block_start", "index": 0, "content_block": use(input={})},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "input_json_delta", "partial_json": '{"a": 1'},
        },
        {"type": "content_block_stop", "index": 0, "incomplete": True},
    ]
    whole = anthropic.decode_response(body | {"model": "m-2"})
    assert anthropic.decode_stream([start, *dropped, *rest]) == whole


def _detail(kind, **keys):
    return {"type": f"reasoning.{kind}", "index": 0, "format": "f", **keys}


def _thought(words):
    return {"type": "thinking", "thinking": [text(words)]}


_SIGNED = {"extra_content": {"google": {"thought_signature": "SIGNED"}}}
COMPATIBLE = {
    "a repeated key": (
        [{"reasoning": words, "channel": "analysis", "role": "assistant"} for words in "ab"],
        assistant(None, reasoning="ab", channel="analysis"),
    ),
    "details": (
        [
            {"reasoning": "a", "reasoning_details": [_detail("text", text="a", signature="")]},
            {"reasoning": "b", "reasoning_details": [_detail("text", text="b")]},
            {"reasoning_details": [_detail("text", signature="S")]},
            {"reasoning_details": [_detail("encrypted", data=d) for d in "XY"], "content": "Hi"},
        ],
        assistant(
            "Hi",
            reasoning="ab",
            reasoning_details=[
                _detail("text", text="ab", signature="S"),
                *(_detail("encrypted", data=data) for data in "XY"),
            ],
        ),
    ),
    "blocks": (
        [{"content": c} for c in ("", [_thought("a")], [_thought("b"), text("H")], "i")],
        assistant([_thought("ab"), text("Hi")]),
    ),
    "calls with one index": (
        [{"tool_calls": [chat_call(call_id, index=0)]} for call_id in "ab"],
        assistant(None, tool_calls=[chat_call("a"), chat_call("b")]),
    ),
    "a call repeated in each chunk": (
        [{"tool_calls": [chat_call("a", piece, index=0)]} for piece in "{}"],
        assistant(None, tool_calls=[chat_call("a", "{}")]),
    ),
    "a refusal": ([{"refusal": "N"}, {"refusal": "o"}], assistant(None, refusal="No")),
    "speech": (
        [{"audio": {"id": "a", "transcript": words, "data": "AAAA"}} for words in "Hi"],
        assistant(None, audio={"id": "a", "transcript": "Hi"}),
    ),
}


@pytest.mark.parametrize(("deltas", "message"), COMPATIBLE.values(), ids=COMPATIBLE)
def test_compatible_servers(deltas, message):
    assembler = ASSEMBLERS["openai_chat"]()
    told = [assembler.feed(chunk(**delta)) for delta in deltas]
    [whole] = openai_chat.decode_response({"model": "m-1", "choices": [{"message": message}]})
    assert assembler.messages() == [whole]
    assert tuple(map("".join, zip(*told, strict=True))) == (whole.text, whole.reasoning)


def test_usage_wherever_a_server_puts_it_and_only_the_first_choice():
    usage, second = {"prompt_tokens": 7}, {"index": 1, "delta": {"content": "no"}}
    for last in (
        chunk("stop") | {"x_groq": {"usage": usage}},
        {"choices": [{"finish_reason": "stop", "usage": usage}]},
        {"choices": [], "usage": usage},
    ):
        [message] = openai_chat.decode_stream([chunk(content="Hi"), {"choices": [second]}, last])
        assert (message.text, message.usage.prompt_tokens) == ("Hi", 7)


def test_a_final_response_without_its_output_takes_the_finished_items():
    body = response("openai_responses")
    *events, last = events_of("openai_responses", body)
    events.append(last | {"response": body | {"output": []}})
    assert openai_responses.decode_stream(events) == openai_responses.decode_response(body)


def test_geminis_signature_after_the_text_belongs_to_that_text():
    signed = {"thoughtSignature": "SIGNED00"}
    events = [
        gemini_chunk({"text": "Hi"}),
        gemini_chunk({"text": ""} | signed, finishReason="STOP"),
    ]
    whole = gemini_chunk({"text": "Hi"} | signed, finishReason="STOP")
    assert gemini.decode_stream(events) == gemini.decode_response(whole)


def test_a_prompt_that_gemini_blocked_is_a_finished_reply():
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    assert gemini.decode_stream([blocked]) == gemini.decode_response(blocked)


def test_arguments_that_vertex_sends_by_path():
    def more(path, **value):
        return {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}

    calls = [
        {"name": "look", "willContinue": True},
        more("$.at.zone", stringValue="Zü", willContinue=True),
        more("$.at.zone", stringValue="rich"),
        more("$.days[0]", numberValue=1),
        more("$.days[1]['is dry']", boolValue=False),
        more("$.note", nullValue="NULL_VALUE"),
        {},
        {"name": "other", "args": {}},
    ]
    events = [gemini_chunk({"functionCall": call}, finishReason="STOP") for call in calls]
    for given in (events, sdk_events("gemini", events)):
        assert [json.loads(c.arguments) for c in gemini.decode_stream(given)[0].tool_calls] == [
            {"at": {"zone": "Zürich"}, "days": [1, {"is dry": False}], "note": None},
            {},
        ]
