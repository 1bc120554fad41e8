"""What the servers that copy OpenAI's two APIs really send, streamed and whole."""

import json
import random

import pytest

from chatledger import ChatMessage, FilePart, Source, formats
from chatledger.formats import gemini, openai_chat, openai_responses
from chatledger.store.streams import ASSEMBLERS
from tests.formats.events import chunk, events_of, pieces, response, sdk_events
from tests.formats.samples import PNG, item_call, item_message, item_reasoning
from tests.formats.samples import reply as provider_reply

pytestmark = pytest.mark.filterwarnings("error::chatledger.errors.ChatLedgerWarning")
each_api = pytest.mark.parametrize("name", ["openai_chat", "openai_responses"])
HULL, OBAN = '{"port":"Hull"}', '{"port":"Oban"}'
URL, OTHER_URL = "https://harbour.example/tides", "https://harbour.example/wind"
QUESTION = ChatMessage(role="user", content="High tide?")


def call(arguments=None, name=None, **keys):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": 0, "function": function} | keys])


def calls_in(*chunks, ending="tool_calls"):
    [reply] = openai_chat.decode_stream([*chunks, chunk(ending)], partial=True)
    ids = [call.id for call in reply.tool_calls]
    assert len(set(ids) - {""}) == len(ids)
    return [(call.name, call.arguments) for call in reply.tool_calls]


def completion(**message):
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


def saying(name, words, annotations=()):
    if name == "openai_chat":
        body = response(name, words, call_ids=())
        body["choices"][0]["message"] |= {"reasoning_content": None, "annotations": annotations}
        return body
    item = item_message("msg_1", words)
    item["content"][0]["annotations"] = list(annotations)
    return response(name) | {"output": [item]}


def sent(name, messages):
    [history] = getattr(formats, name).encode(messages).values()
    return history


def sent_text(name, messages):
    content = sent(name, messages)[-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def context(repo, *messages, **options):
    session = repo.create_session().session_id
    repo.append(session, QUESTION, *messages)
    return repo.get_context(session, **options).messages


CALLS = {
    "whole": ([call(HULL, "tide"), call(OBAN, "wind"), call(OBAN, "tide")], "tide wind tide"),
    "whole, to one tool": ([call(HULL, "tide"), call(OBAN, "tide")], "tide tide"),
    "the same one twice": ([call(HULL, "tide"), call(HULL, "tide")], "tide tide"),
    "with no index": ([call(HULL, "tide", index=None)] * 2, "tide tide"),
    "with one id": ([call(HULL, "tide", id="a"), call(HULL, "tide", id="a")], "tide"),
    "in pieces": ([call("", "tide"), *map(call, pieces(HULL))] * 2, "tide tide"),
    "named in each piece": ([call(p, "tide") for p in (*pieces(HULL), "")], "tide"),
    "named again at the end": (
        [call("", "tide"), *map(call, pieces(HULL)), call(HULL, "tide")],
        "tide",
    ),
    "all again at the end": (
        [call(HULL, "tide", id="a"), call(OBAN, "wind", id="b")] * 2,
        "tide wind",
    ),
    "a name in pieces": ([call(None, "ti", id="a"), call(None, "de"), call(HULL)], "tide"),
    "a new id in each piece": (
        [call("", "tide", id="a"), *(call(piece, id=piece) for piece in pieces(HULL))],
        "tide",
    ),
    "arguments as an object": ([call({"port": "Hull"}, "tide")], "tide"),
}


@pytest.mark.parametrize(("chunks", "names"), CALLS.values(), ids=CALLS)
def test_calls_that_share_an_index(chunks, names):
    found = calls_in(*chunks)
    assert [name for name, _ in found] == names.split()
    assert found[0][1] == HULL
    assert {arguments for _, arguments in found} <= {HULL, OBAN}


def test_calls_without_arguments_or_ids_stay_apart():
    assert calls_in(call("", "tide"), call("", "wind")) == [("tide", ""), ("wind", "")]


@pytest.mark.parametrize(
    "fragments",
    [
        ['{"port"', '{"port":"Hu', HULL],
        ['{"port"', HULL, HULL],
        [*pieces(HULL), HULL],
        [*pieces(HULL), HULL, HULL],
        ['{"port": ', '"Hull"}', HULL],
        ["{", HULL],
        ["{}", *pieces(HULL)],
        [HULL, "{}"],
    ],
)
def test_arguments_that_are_sent_again(fragments):
    assert calls_in(call("", "tide", id="a"), *map(call, fragments)) == [("tide", HULL)]


def test_true_pieces_are_never_taken_for_repeats():
    dice = random.Random(0)
    for whole in ('{"a":{"a":{"a":{}}}}', '{"a":"{}{}","b":{},"c":1000000}', '{"a":[{},{}]}'):
        for _ in range(150):
            cuts = sorted(dice.sample(range(len(whole)), dice.randrange(6)))
            parts = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            for name in (None, "f"):
                assert calls_in(call("", "f"), *(call(p, name) for p in parts)) == [("f", whole)]
            assert calls_in(call("", "f"), *map(call, [*parts, whole])) == [("f", whole)]


@pytest.mark.parametrize(
    ("fragments", "ending"),
    [(['{"a":', '{"a":1}'], "length"), (['{"a":', '{"a":1}'], None), ([HULL, OBAN], "stop")],
)
def test_arguments_that_may_be_no_repeat_are_kept_whole(fragments, ending):
    found = calls_in(call("", "f", id="a"), *map(call, fragments), ending=ending)
    assert found == [("f", "".join(fragments))]


def test_a_character_split_between_pieces_of_arguments_is_whole():
    assert calls_in(call('{"a":"\ud83d', "f"), call('\ude00"}')) == [("f", '{"a":"😀"}')]


def test_a_custom_tools_input_is_not_read_as_json():
    start = {"index": 0, "id": "a", "type": "custom", "custom": {"name": "echo"}}
    more = chunk(tool_calls=[{"index": 0, "custom": {"input": "{}"}}])
    assert calls_in(chunk(tool_calls=[start]), more, more) == [("echo", "{}{}")]


def test_responses_items_that_share_an_index_and_repeat_their_arguments():
    events = []
    for number, whole in enumerate((HULL, OBAN)):
        item = item_call(f"c{number}", id=f"fc_{number}") | {"arguments": ""}
        events.append({"type": "response.output_item.added", "item": item})
        delta = {"type": "response.function_call_arguments.delta", "item_id": item["id"]}
        events += [delta | {"delta": piece} for piece in (whole[:4], whole[:9], whole)]
    events.append({"type": "response.completed", "response": {"status": "completed"}})
    [reply] = openai_responses.decode_stream(events)
    assert [(c.id, c.arguments) for c in reply.tool_calls] == [("c0", HULL), ("c1", OBAN)]


def test_a_responses_item_may_have_a_new_id_in_each_event():
    body = response("openai_responses")
    *events, last = events_of("openai_responses", body)
    for number, event in enumerate(events):
        if event["type"] != "response.output_item.done":
            event["item_id"] = f"i{number}"
        else:
            del event["item_id"]
    events.append(last | {"response": body | {"output": []}})
    assert openai_responses.decode_stream(events) == openai_responses.decode_response(body)


@each_api
def test_results_of_calls_without_ids_are_not_swapped(repo, name):
    codec, history = getattr(formats, name), []
    for serial in range(2):
        [said] = codec.decode_response(provider_reply(name, "Wait", ("", ""), serial))
        results = (
            ChatMessage(role="tool", tool_call_id=c.id, content=c.id) for c in said.tool_calls
        )
        history += [said, *reversed(list(results))]
    ids = {call.id for message in history for call in message.tool_calls}
    wires = sent(name, context(repo, *history))
    said = [list(w.values())[-2:] for w in wires if "tool_call_id" in w or "output" in w]
    assert sorted(said) == sorted([call_id, call_id] for call_id in ids)
    assert len(ids) == 4


@pytest.mark.parametrize("name", ASSEMBLERS)
def test_a_null_keep_alive_adds_nothing(name):
    codec, body = getattr(formats, name), response(name)
    events = [each for event in events_of(name, body) for each in (None, event)]
    assert codec.decode_stream(events) == codec.decode_response(body)


def test_a_null_keep_alive_by_way_of_the_sdk():
    events = sdk_events("openai_chat", [chunk(content="At "), None, chunk("stop", content="six")])
    assert openai_chat.decode_stream(events)[0].text == "At six"


@pytest.mark.parametrize("repeat", ["", "Tides turn"])
def test_litellms_thinking_blocks_go_back_whole_and_signed(repeat):
    def thinking(words, signature=""):
        blocks = [{"type": "thinking", "thinking": words, "signature": signature}]
        keys = {"thinking_blocks": blocks, "provider_specific_fields": {"thinking_blocks": blocks}}
        return chunk(reasoning_content="" if signature else words, **keys)

    hidden = {"type": "redacted_thinking", "data": "HIDDEN"}
    events = [thinking("Tides "), thinking("turn"), thinking(repeat, "S1")]
    events += [chunk(thinking_blocks=[hidden]), thinking("", "S2"), thinking(", and")]
    [reply] = openai_chat.decode_stream([*events, chunk("stop", content="Six")])
    assert openai_chat.encode([reply], api="litellm")["messages"] == [
        {
            "role": "assistant",
            "content": "Six",
            "reasoning_content": "Tides turn, and",
            "thinking_blocks": [
                {"type": "thinking", "thinking": "Tides turn", "signature": "S1"},
                hidden,
                {"type": "thinking", "thinking": "", "signature": "S2"},
            ],
        }
    ]


THOUGHTS = {
    "<think>Ponder.</think>At six.": ("Ponder.", "At six."),
    "\n<think>\n\na < b </th\n</think>\n\n At six.\n": ("a < b </th", "At six.\n"),
    "<think>\n\n</think>\n\nAt six.": ("", "At six."),
    "<think>One</think>\n<think>Two</think> <b>Six</b>": ("One\nTwo", "<b>Six</b>"),
    "<think>Cut off\n": ("Cut off", ""),
    "<think>Only this</think>\n": ("Only this", ""),
    "<think>a</think>b</think>": ("a", "b</think>"),
    " <thinking>no</thinking>": ("", " <thinking>no</thinking>"),
    " Use <think>a</think>": ("", " Use <think>a</think>"),
}


@each_api
@pytest.mark.parametrize("words", THOUGHTS)
def test_leading_think_tags_are_reasoning_and_go_back_as_they_came(name, words):
    codec, body = getattr(formats, name), saying(name, words)
    [reply] = codec.decode_response(body)
    assert (reply.reasoning, reply.text) == THOUGHTS[words]
    assert sent_text(name, [reply]) == words
    assert codec.decode_stream(events_of(name, body)) == [reply]
    request = codec.encode([QUESTION, reply])
    assert codec.decode(request)[1].text == reply.text
    assert codec.encode(codec.decode(request)) == request


@each_api
@pytest.mark.parametrize("words", THOUGHTS)
def test_no_thought_is_told_as_text_wherever_the_tags_are_split(name, words):
    for size in range(1, 12):
        assembler = ASSEMBLERS[name]()
        told = [
            assembler.feed(
                chunk(content=piece)
                if name == "openai_chat"
                else {"type": "response.output_text.delta", "delta": piece}
            )
            for piece in pieces(words, size)
        ]
        text, reasoning = map("".join, zip(*told, strict=True))
        assert (reasoning, text) == THOUGHTS[words]


@each_api
def test_a_stored_thought_is_no_preview_and_outlasts_an_edit_of_the_text(repo, name):
    repo.create_session(key="s")
    reply = getattr(formats, name).decode_response(saying(name, "<think>Ponder</think>\nAt six."))
    _, stored = repo.append("s", QUESTION, *reply)
    assert repo.list_previews().items[0].text == "At six."
    assert not repo.search("ponder").items
    repo.update_message("s", stored.message_id, content="At ten.")
    assert sent_text(name, repo.get_context("s").messages) == "<think>Ponder</think>\nAt ten."


def test_a_thought_before_calls_goes_back_with_them(repo):
    words = "<think>Look it up</think>\n"
    [reply] = openai_chat.decode_stream([chunk(content=words), call(HULL, "f"), chunk("stop")])
    result = ChatMessage(role="tool", tool_call_id=reply.tool_calls[0].id, content="6")
    assert sent("openai_chat", context(repo, reply, result))[1]["content"] == words


def test_xais_own_searches_are_no_calls_to_answer(repo):
    search = {"type": "custom_tool_call", "name": "x_keyword_search", "input": "{}"}
    output = [
        search | {"id": "ctc_1", "call_id": "xs_call-1", "status": "completed"},
        {"type": "web_search_call", "id": "ws_1", "call_id": "c1", "name": "web_search"},
        item_message("msg_1", "At six."),
    ]
    body = response("openai_responses") | {"output": output}
    [reply] = openai_responses.decode_stream(events_of("openai_responses", body))
    assert (reply.tool_calls, reply.finish_reason) == ([], "stop")
    assert sent("openai_responses", context(repo, reply, QUESTION))[1:-1] == output
    [own] = openai_responses.decode_response({"output": [search | {"call_id": "call_1"}]})
    assert len(own.tool_calls) == 1


def test_an_assistants_item_has_its_type_unless_a_request_is_given_back(repo):
    bare = {"role": "assistant", "content": "Hi"}
    decoded = openai_responses.decode({"input": [bare]})
    assert sent("openai_responses", decoded) == [bare]
    for history in ([ChatMessage(**bare)], context(repo, *decoded)):
        assert sent("openai_responses", history)[-1] == bare | {"type": "message"}


@each_api
@pytest.mark.parametrize("thought", ["", "<think>Hmm</think>\n"])
def test_annotations_are_sources_with_spans_in_the_text(repo, name, thought):
    at = len(thought)
    cited = {"url": URL, "title": "Tides", "start_index": at + 3, "end_index": at + 6}
    annotation = {"type": "url_citation"} | ({"url_citation": cited} if "chat" in name else cited)
    body = saying(name, thought + "At six.", [annotation])
    [_, reply] = context(repo, *getattr(formats, name).decode_response(body))
    assert reply.sources == [Source(url=URL, title="Tides", span=(3, 6))]
    assert (URL in json.dumps(sent(name, [reply]))) == (name == "openai_responses")


def test_sources_of_a_later_block_of_a_file_and_of_a_reply_that_was_cut_off():
    item = item_message("msg_1", "First", "At six.")
    cited = {"type": "url_citation", "url": URL, "start_index": 3, "end_index": 6}
    file = {"type": "file_citation", "file_id": "f", "filename": "tides.pdf", "index": 2}
    item["content"][1]["annotations"] = [
        cited,
        file,
        {"type": "file_path"},
        cited | {"end_index": 99},
    ]
    [reply] = openai_responses.decode_response({"output": [item]})
    assert reply.sources == [
        Source(url=URL, span=(9, 12)),
        Source(title="tides.pdf"),
        Source(url=URL),
    ]
    events = [
        {"type": "response.output_text.delta", "delta": "At six."},
        {"type": "response.output_text.annotation.added", "annotation": cited},
    ]
    [reply] = openai_responses.decode_stream(events, partial=True)
    assert reply.sources == [Source(url=URL, span=(3, 6))]


def test_perplexitys_citations_keep_the_order_of_their_marks():
    results = [{"url": OTHER_URL, "title": "Wind"}, {"url": URL, "title": "Tides"}]
    listed = {"citations": [URL, OTHER_URL], "search_results": results}
    [whole] = openai_chat.decode_response(completion(content="Six[1]") | listed)
    events = [chunk(content="Six") | listed, chunk("stop", content="[1]") | listed]
    assert whole.sources == [Source(url=URL, title="Tides"), Source(url=OTHER_URL, title="Wind")]
    assert openai_chat.decode_stream(events)[0].sources == whole.sources
    assert sent("openai_chat", [whole]) == [{"role": "assistant", "content": "Six[1]"}]


IMAGES = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}, "index": 0}]
DRAWN = [
    item_reasoning("rs_1", "Draw"),
    {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": PNG},
    item_message("msg_1", "Here."),
]


@each_api
def test_a_picture_is_an_image_part_and_goes_back_as_it_came(repo, name):
    if name == "openai_chat":
        came = [{"role": "assistant", "content": "Here.", "images": IMAGES}]
        [reply] = openai_chat.decode_stream([chunk(content="Here."), chunk("stop", images=IMAGES)])
    else:
        came = DRAWN
        [reply] = openai_responses.decode_response({"output": DRAWN})
    [picture] = [part for part in reply.parts if part.type == "image"]
    assert (picture.data, picture.mime_type, reply.text) == (PNG, "image/png", "Here.")
    assert reply.model_dump_json().count(PNG) == 1
    assert sent(name, context(repo, reply))[1:] == came
    bare = reply.model_copy(update={"parts": [picture]})
    assert gemini.encode([bare])["contents"][0]["parts"][0]["inlineData"]["data"] == PNG
    [shown] = sent(name, [ChatMessage(role="user", parts=[picture])])
    assert shown["content"][0]["type"] in ("image_url", "input_image")


def test_a_picture_that_is_left_out_still_follows_its_reasoning(repo):
    reply = openai_responses.decode_response({"output": DRAWN})
    items = sent("openai_responses", context(repo, *reply, QUESTION, keep_media=0))
    assert items[1:-1] == [DRAWN[0], DRAWN[1] | {"result": None}, DRAWN[2]]


def test_kimis_cached_tokens():
    usage = {"prompt_tokens": 900, "cached_tokens": 800}
    [reply] = openai_chat.decode_response(completion(content="Hi") | {"usage": usage})
    assert reply.usage.cached_tokens == 800


@pytest.mark.parametrize(
    "deltas",
    [
        [call('{"port"', "tide", id="a"), call(':"Hull"}', "tide", id="b")],
        [call("", "tide", id="a"), call('{"port"', index=1), call(':"Hull"}', index=2)],
        [call(HULL, "tide", id="a", type=""), call("", "", index=1, id="", type="function")],
    ],
    ids=["an id for each delta", "an index for each delta", "an empty call as filling"],
)
def test_one_call_is_not_taken_for_several(deltas):
    assert calls_in(*deltas) == [("tide", HULL)]
    [wire] = sent("openai_chat", openai_chat.decode_stream([*deltas, chunk("tool_calls")]))
    assert wire["tool_calls"][0]["type"] == "function"


def test_a_call_that_breaks_off_does_not_swallow_the_next():
    deltas = call('{"port"', "tide", id="a"), call(OBAN, "tide", id="b")
    assert calls_in(*deltas) == [("tide", '{"port"'), ("tide", OBAN)]


def test_a_whole_completion_among_keep_alives_is_the_reply():
    [reply] = openai_chat.decode_stream([{"type": "ping"}, {}, completion(content="At six.")])
    assert (reply.text, reply.finish_reason) == ("At six.", "stop")


def test_an_older_vllms_error_is_kept():
    error = {"object": "error", "message": "Too long", "type": "BadRequestError", "code": 400}
    [reply] = openai_chat.decode_stream([chunk(content="At"), error], partial=True)
    assert reply.error == "BadRequestError: Too long"


@pytest.mark.parametrize("name", ["openai_chat", "anthropic", "gemini"])
@pytest.mark.parametrize("mime_type", ["application/yaml", "Application/PDF"])
def test_a_file_that_can_be_read_is_not_left_out(name, mime_type):
    file = FilePart(data="YTogMQ==", mime_type=mime_type)
    request = json.dumps(sent(name, [ChatMessage(role="user", parts=[file])]))
    assert ("a: 1" if "yaml" in mime_type else "application/pdf") in request
