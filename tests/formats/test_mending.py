"""What was stored from a provider's own format, however broken, still gives it a valid request."""

import json
import random

import pytest

from chatledger import Repository, formats
from chatledger.errors import ChatLedgerWarning, FormatError
from chatledger.formats import anthropic, gemini, openai_responses
from chatledger.models import AudioPart, ChatMessage, FilePart, ImagePart, Message
from tests.formats import samples as s
from tests.formats.rules import FORMATS, check
from tests.formats.samples import REQUESTS
from tests.formats.test_round_trip import ODD_VALUES, containers
from tests.formats.test_through_store import recorded

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")

USER = ChatMessage(role="user", content="Go on")
SERVER_CALL = s.use("srvtoolu_1", type="server_tool_use")
SERVER_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
BAD_NAME = "multi_tool_use parallel"
BROKEN = {
    "openai_chat": [
        [s.assistant([], tool_calls=[{"function": {"name": BAD_NAME}}]), {"role": "tool"}],
        [s.user(name="Ann Lee"), s.assistant(name="", tool_calls=[])],
        [s.assistant(tool_calls=[s.chat_call(7)]), s.chat_result(7, None)],
    ],
    "openai_responses": [
        [s.item_call(name=BAD_NAME), s.item_result(type="custom_tool_call_output")],
        [s.assistant([s.text("Hello", "input_text")])],
        [s.item_call(None), s.item_reasoning(), s.item_result(None)],
    ],
    "anthropic": [
        [s.user(), s.assistant([s.use(name=BAD_NAME, input="{")]), s.user([s.result()])],
        [s.user(), s.assistant([s.use()]), s.user([s.result(is_error=True, content="")])],
        [
            s.user([s.text(""), s.text("Hi")]),
            s.assistant([s.thinking() | {"signature": ""}, s.use()]),
        ],
    ],
    "gemini": [
        [
            s.turn("model", s.function_call(BAD_NAME, args="{")),
            s.turn("tool", s.function_response()),
        ],
        [
            s.turn("user", "Hi", ""),
            s.turn("model", "Wait"),
            s.turn("model", s.function_call(), s.function_call("other")),
            s.turn("user", s.function_response("other")),
            s.turn("user", s.function_response(response=None)),
        ],
    ],
}
NOT_IN_RULES = ("unknown", "client tools", "legacy functions", "reasoning")
KEYS = dict(zip(FORMATS, ("messages", "input", "messages", "contents"), strict=True))


@pytest.fixture(scope="module")
def store(upgraded_url):
    with Repository(upgraded_url("sqlite")) as repository:
        yield repository.for_owner("mending")


def context_of(store, messages, **options):
    session_id = store.create_session().session_id
    store.append(session_id, *messages)
    return store.get_context(session_id, **options)


@pytest.mark.parametrize("unanswered", ["close", "drop"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_broken_payload_is_kept_as_it_is_and_mended_in_the_context(store, name, unanswered):
    codec = getattr(formats, name)
    known = [payload for shape, payload in REQUESTS[name].items() if shape not in NOT_IN_RULES]
    for payload in known + [{KEYS[name]: wires} for wires in BROKEN[name]]:
        messages = codec.decode(payload)
        assert codec.encode(messages, strict=True) == payload
        context = context_of(store, [USER, *messages, USER], unanswered=unanswered)
        sent = codec.encode(context.messages)
        if name == "gemini":  # A turn without a role is the user's.
            sent["contents"] = [{"role": "user"} | turn for turn in sent["contents"]]
        check(name, sent)


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_round_decoded_on_each_turn_gets_ids_of_its_own(store, name):
    codec = getattr(formats, name)
    call = {"role": "assistant", "tool_calls": [s.chat_call("call_0")]}
    one_round = formats.openai_chat.decode({"messages": [s.user(), call, s.chat_result("call_0")]})
    history = [m for _ in range(3) for m in codec.decode(codec.encode(one_round))]
    sent = codec.encode(context_of(store, history).messages, strict=True)
    check(name, sent)
    assert json.dumps(sent).count('"call_0') == 6


@pytest.mark.parametrize("name", ["openai_responses", "anthropic"])
def test_a_context_changes_nothing_in_a_request_that_was_accepted(store, corpus, name):
    codec, compared = getattr(formats, name), 0
    for payload in recorded(corpus, name):
        context = context_of(store, codec.decode(payload))
        if not context.repairs and "previous_response_id" not in payload:
            for item in payload["input"] if isinstance(payload.get("input"), list) else ():
                if item.get("role") == "assistant":  # Only llama.cpp insists on it.
                    item.setdefault("type", "message")
            assert codec.encode(context.messages, strict=True) == payload
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("name", FORMATS)
def test_a_context_keeps_the_media_that_a_provider_has_accepted(store, corpus, name):
    codec = getattr(formats, name)
    for payload in recorded(corpus, name):
        codec.encode(context_of(store, codec.decode(payload)).messages, strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_gemini_result_that_names_only_its_tool_answers_a_call_decoded_apart(store, name):
    history = [USER, *gemini.decode_response(s.reply("gemini", call_ids=["fc-7"]))]
    history += gemini.decode({"contents": [s.turn("user", s.function_response())]})
    context = context_of(store, history)
    assert [repair.kind for repair in context.repairs] == ["matched_result"]
    for messages in (history, context.messages):
        codec = getattr(formats, name)
        check(name, codec.encode(messages))
        assert [m.text for m in codec.decode(codec.encode([*messages, USER]))][2:] == [
            "42",
            "Go on",
        ]


def test_a_responses_reply_that_was_stored_twice_is_sent_once_with_its_ids(store):
    reply = s.reply("openai_responses")
    for once in (
        openai_responses.decode_response(reply),
        openai_responses.decode({"input": reply["output"]}),
    ):
        sent = openai_responses.encode(context_of(store, [USER, *once] * 2).messages)["input"]
        assert sent[1:] == [*reply["output"], s.user("Go on"), s.assistant(type="message")]


def test_a_context_does_not_lean_on_a_response_that_the_server_may_have_forgotten(store):
    messages = openai_responses.decode({"previous_response_id": "r1", "input": [s.user()]})
    assert openai_responses.encode(context_of(store, messages).messages) == {"input": [s.user()]}


def test_only_the_instructions_and_the_latest_turns_keep_their_cache_marks():
    marked = [s.text("Hi", **s.CACHE)]
    history = anthropic.decode({"system": marked, "messages": []})
    for _ in range(5):
        history += anthropic.decode({"messages": [s.user(marked)]})
    sent = anthropic.encode(history, strict=True)
    assert sent == {
        "system": marked,
        "messages": [s.user([s.text("Hi")])] * 2 + [s.user(marked)] * 3,
    }


def test_too_many_cache_marks_in_one_payload_are_mended_only_in_a_context(store):
    payload = {"messages": [s.user([s.text("Hi", **s.CACHE)] * 5)]}
    messages = anthropic.decode(payload)
    assert anthropic.encode(messages) == payload
    sent = anthropic.encode(context_of(store, messages).messages)
    assert json.dumps(sent).count("cache_control") == 4


def test_a_cache_mark_does_not_expire_before_a_later_one():
    hour = s.text("Hi", cache_control={"type": "ephemeral", "ttl": "1h"})
    short = s.text("Hi", **s.CACHE)
    turn = anthropic.decode({"messages": [s.user([hour, short])]})
    sent = anthropic.encode(turn * 2, strict=True)["messages"]
    assert sent == [s.user([hour, s.text("Hi")]), s.user([hour, short])]


def replied(*blocks):
    return anthropic.decode_response({"content": list(blocks)})


def test_a_paused_server_call_stays_until_the_user_speaks():
    paused = [USER, *replied(s.text("Wait"), SERVER_CALL)]
    assert anthropic.encode(paused, strict=True)["messages"][1]["content"][1] == SERVER_CALL
    with pytest.warns(ChatLedgerWarning, match="server tool"):
        assert anthropic.encode([*paused, USER])["messages"][1] == s.assistant("Wait")


def test_a_cut_between_a_server_call_and_its_late_result_leaves_neither(store):
    history = [USER, *replied(SERVER_CALL, s.use()), ChatMessage(role="tool", tool_call_id="t1")]
    history += replied(SERVER_RESULT, s.text("Found"))
    assert json.dumps(anthropic.encode(history, strict=True)).count("srvtoolu_1") == 2
    cut = context_of(store, history, max_messages=2).messages
    assert anthropic.encode(cut)["messages"] == [s.user("Go on"), s.assistant("Found")]


def document(title):
    source = {"type": "text", "media_type": "text/plain", "data": "Words"}
    block = {"type": "document", "source": source, "title": title, "citations": {"enabled": True}}
    return s.user([block])


def search_result(source):
    return s.user([{"type": "search_result", "source": source, "content": [s.text("Words")]}])


def searched(url):
    found = SERVER_RESULT | {"content": [{"type": "web_search_result", "url": url}]}
    return s.assistant([SERVER_CALL, found])


@pytest.mark.parametrize(
    ("source", "citation"),
    [
        (document, {"type": "char_location", "document_index": 0, "document_title": "A"}),
        (
            search_result,
            {"type": "search_result_location", "search_result_index": 0, "source": "A"},
        ),
        (searched, {"type": "web_search_result_location", "url": "A"}),
    ],
)
def test_a_citation_is_sent_only_while_its_source_is(store, source, citation):
    cited = s.assistant([s.text("So", citations=[citation])])
    history = anthropic.decode(
        {"messages": [s.user(), source("A"), s.user(), source("B"), s.user()]}
    )
    history += replied(*cited["content"])
    assert anthropic.encode(history, strict=True)["messages"][-1] == cited
    whole = context_of(store, history).messages
    assert anthropic.encode(whole, strict=True)["messages"][-1] == cited
    for size in (2, 4):  # No source is left, or only one that has taken the index of the first.
        cut = context_of(store, history, max_messages=size).messages
        with pytest.warns(ChatLedgerWarning, match="without its source"):
            assert anthropic.encode(cut)["messages"][-1] == s.assistant([s.text("So")])


def test_a_call_names_the_server_tool_that_made_it_only_while_that_is_sent(store):
    caller = {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}
    history = [USER, *replied(SERVER_CALL, s.use("t1", caller=caller))]
    history += [ChatMessage(role="tool", tool_call_id="t1"), *replied(s.use("t2", caller=caller))]
    history += [ChatMessage(role="tool", tool_call_id="t2")]

    def callers(messages, **options):
        sent = anthropic.encode(context_of(store, messages, **options).messages)
        return json.dumps(sent).count('"caller"')

    assert callers(history) == 2
    assert callers(history, max_messages=3) == 0
    assert callers([*history, USER]) == 0


def test_anthropic_keeps_a_tool_name_that_is_too_long_only_for_others(store):
    call = s.use(name="mcp__" + "x" * 123)
    context = context_of(store, [USER, *replied(call)])
    assert anthropic.encode(context.messages)["messages"][1] == s.assistant([call])
    check("openai_chat", formats.openai_chat.encode(context.messages))


@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "anthropic"])
@pytest.mark.parametrize(
    "url", ["https://www.youtube.com/watch?v=x", "https://youtu.be/x", "https://example.com/a.mp4"]
)
def test_a_video_without_a_stated_type_is_not_sent_as_a_document(name, url):
    history = gemini.decode({"contents": [s.turn("user", {"fileData": {"fileUri": url}})]})
    with pytest.raises(FormatError, match="cannot carry a file"):
        getattr(formats, name).encode(history, strict=True)


def test_gemini_is_sent_only_files_of_a_type_that_it_reads():
    def sent(**fields):
        message = ChatMessage(role="user", parts=[FilePart(**fields)])
        return gemini.encode([message], strict=True)["contents"][0]["parts"]

    for place in ({"data": "UEsDBA=="}, {"url": "https://example.com/a"}):
        for mime_type in ("application/vnd.ms-excel", "application/zip"):
            with pytest.raises(FormatError, match="cannot carry a file"):
                sent(mime_type=mime_type, **place)
    assert sent(data=s.PDF, mime_type="application/octet-stream", filename="a.pdf") == [
        {"inlineData": {"mimeType": "application/pdf", "data": s.PDF}}
    ]
    assert sent(data="PGEvPg==", mime_type="application/xml") == [{"text": "<a/>"}]


def test_anthropic_is_told_the_type_that_an_image_really_has():
    mislabelled = ChatMessage(role="user", parts=[ImagePart(data=s.PNG, mime_type="image/jpeg")])
    [block] = anthropic.encode([mislabelled], strict=True)["messages"][0]["content"]
    assert block["source"]["media_type"] == "image/png"


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_without_data_is_not_sent(name):
    empty = ChatMessage(role="user", parts=[ImagePart(data="", mime_type="image/png")])
    with pytest.raises(FormatError, match="cannot carry an image"):
        getattr(formats, name).encode([empty], strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_extras_of_the_wrong_shape_are_reported_and_cost_no_text(store, name):
    codec = getattr(formats, name)
    for noted in ("x", {"lengths": 3}, {"blocks": [{"after_calls": "x"}]}):
        message = ChatMessage(role="user", content="Go on", extras={name: noted})
        with pytest.warns(ChatLedgerWarning, match="extras of the wrong shape"):
            assert codec.encode([message]) == codec.encode([USER])
        assert message.extras == {name: noted}
        assert context_of(store, [message]).messages == [USER]
    too_few = ChatMessage(
        role="user", content="a\nb", extras={name: {"lengths": [1], "blocks": []}}
    )
    assert codec.decode(codec.encode([too_few]))[0].text == "a\nb"


@pytest.mark.parametrize("name", ["anthropic", "openai_responses"])
def test_extras_cannot_force_a_part_that_a_format_has_no_block_for(name):
    sound = AudioPart(data="UklG", extras={name: {"verbatim": True}})
    with pytest.raises(FormatError, match="cannot carry audio"):
        getattr(formats, name).encode([ChatMessage(role="user", parts=[sound])])


@pytest.mark.parametrize("name", FORMATS)
def test_no_value_in_extras_makes_a_context_or_encode_fail(store, name):
    codec, rng = getattr(formats, name), random.Random(3)
    decoded = [codec.decode(payload) for payload in REQUESTS[name].values()]

    def all_notes(messages):
        pieces = [piece for m in messages for piece in (m, *m.parts, *m.tool_calls)]
        return [piece.extras.setdefault(name, {}) for piece in pieces]

    keys = sorted(
        {k for ms in decoded for c in containers(all_notes(ms)) for k in c if type(k) is str}
    )
    for turn in range(1500):
        messages = [Message.from_model(message) for message in rng.choice(decoded)]
        for target in rng.choices(list(containers(all_notes(messages))), k=4):
            if isinstance(target, dict):
                target[rng.choice([*target, rng.choice(keys)])] = json.loads(
                    json.dumps(rng.choice(ODD_VALUES))
                )
        assert json.dumps(codec.encode(messages))
        if turn % 10 == 0:
            assert json.dumps(codec.encode(context_of(store, messages).messages))
