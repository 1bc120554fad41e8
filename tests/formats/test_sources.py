"""What Claude and Gemini cite, and what google-genai does between a stream's two ends."""

import json
import random

import httpx2
import pytest
from google import genai

from chatledger import ChatMessage, FilePart, Message, Source, TextPart, formats
from chatledger.errors import ChatLedgerWarning
from chatledger.formats import anthropic, gemini
from tests.formats import samples as s
from tests.formats.events import gemini_chunk
from tests.formats.rules import FORMATS
from tests.formats.test_round_trip import ODD_VALUES, mutated

USER = ChatMessage(role="user", content="High tide?")
URL = "https://harbour.example/tides"
CITATION = {"type": "search_result_location", "source": URL, "title": "Tides"}
SENTENCE = "High tide is at six."
BLOCKS = [s.text("High tide is "), s.text("at six", citations=[CITATION]), s.text(".")]
CITED = [Source(url=URL, title="Tides", span=(13, 19))]
NOTED = {"keys": {"citations": [CITATION]}}
STORED_BY_0_2_0 = {
    "folded": ChatMessage(
        role="assistant",
        content="High tide is \nat six\n.",
        extras={"anthropic": {"lengths": [13, 6], "blocks": [{}, NOTED, {}], "keep_links": True}},
    ),
    "parts": ChatMessage(
        role="assistant",
        parts=[
            TextPart(text="High tide is "),
            TextPart(text="at six", extras={"anthropic": NOTED}),
            TextPart(text="."),
        ],
    ),
}
REPLIES = STORED_BY_0_2_0 | {"new": anthropic.decode_response({"content": BLOCKS})[0]}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_a_cited_sentence_is_one_sentence_for_all_but_claude(reply):
    assert (reply.text, reply.sources) == (SENTENCE, CITED)
    assert anthropic.encode([USER, reply], strict=True)["messages"][1] == s.assistant(BLOCKS)
    for name in set(FORMATS) - {"anthropic"}:
        sent = json.dumps(getattr(formats, name).encode([USER, reply], strict=True))
        assert SENTENCE in sent
        assert URL not in sent


@pytest.mark.parametrize("before", [[], [s.thinking()]], ids=["content", "parts"])
def test_a_cited_sentence_is_streamed_previewed_and_found_whole(repo, before):
    events = [{"type": "message_start", "message": {"content": before}}]
    for index, block in enumerate(BLOCKS, len(before)):
        start = s.text("", **({"citations": []} if "citations" in block else {}))
        deltas = [{"type": "text_delta", "text": block["text"]}]
        deltas += [{"type": "citations_delta", "citation": c} for c in block.get("citations", [])]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_stop"})
    repo.create_session(key="s")
    with repo.stream_message("s", format="anthropic") as stream:
        for event in events:
            stream.feed(event)
    assembler = anthropic.EventAssembler()
    told = [assembler.feed(event).text for event in events]
    [reply] = repo.list_messages("s")
    assert ("".join(told), reply.text, reply.sources) == (SENTENCE, SENTENCE, CITED)
    assert repo.list_previews().items[0].text == SENTENCE
    assert [hit.snippet for hit in repo.search('"is at six"').items] == [SENTENCE]


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_an_edit_takes_the_citations_with_the_words(repo, reply):
    repo.create_session(key="s")
    [stored] = repo.append("s", reply)
    edited = repo.update_message("s", stored.message_id, content="Low tide is at nine.")
    assert (edited.text, edited.sources) == ("Low tide is at nine.", [])
    assert URL not in edited.model_dump_json()


def test_a_blank_between_two_citations_is_read_but_not_sent():
    blocks = [BLOCKS[1], s.text(" "), BLOCKS[1]]
    [reply] = anthropic.decode_response({"content": blocks})
    assert [reply.text[slice(*source.span)] for source in reply.sources] == ["at six"] * 2
    assert reply.text == "at six at six"
    assert anthropic.encode([USER, reply])["messages"][1] == s.assistant([BLOCKS[1]] * 2)
    payload = {"messages": [s.user(), s.assistant(blocks)]}
    assert anthropic.encode(anthropic.decode(payload)) == payload


def page(name):
    return {"web": {"uri": f"https://{name}.example", "title": name}}


def support(start, stop, *indexes, **segment):
    segment |= {"startIndex": start, "endIndex": stop}
    return {"segment": segment, "groundingChunkIndices": list(indexes)}


def test_geminis_sources_point_at_characters_whole_and_streamed():
    words = ["Zürich: sí. ", "Bern: sí."]
    first = {"groundingChunks": [page("a")], "groundingSupports": [support(9, 13, 0)]}
    second = {
        "groundingChunks": [page("b"), page("unused")],
        "groundingSupports": [support(20, 24, 0, 1, 9, text="sí.")],
    }
    recited = {"citationSources": [{"endIndex": 7, "uri": "https://book.example"}]}
    end = {"citationMetadata": recited, "finishReason": "STOP"}
    both = {key: first[key] + second[key] for key in first}
    whole = gemini_chunk({"text": "".join(words)}, groundingMetadata=both, **end)
    start = gemini_chunk({"text": words[0]}, groundingMetadata=first)
    replies = [
        gemini.decode_response(whole),
        gemini.decode_response(
            genai.types.GenerateContentResponse.model_validate(
                gemini_chunk(
                    {"text": "".join(words)},
                    groundingMetadata=both,
                    finishReason="STOP",
                    citationMetadata={"citations": recited["citationSources"]},
                )
            )
        ),
        *(
            gemini.decode_stream(
                [start, gemini_chunk({"text": words[1]}, groundingMetadata=g, **end)]
            )
            for g in (second, both)
        ),
    ]
    for [reply] in replies:
        assert [(source.url, source.span) for source in Message.from_model(reply).sources] == [
            ("https://a.example", (8, 11)),
            ("https://a.example", (18, 21)),
            ("https://b.example", (18, 21)),
            ("https://unused.example", None),
            ("https://book.example", (0, 6)),
        ]
        assert "example" not in json.dumps(gemini.encode([USER, reply], strict=True))


def test_the_ids_that_geminis_calls_are_given_are_unique():
    asks = s.turn("model", s.function_call(), s.function_call())
    answers = s.turn("user", s.function_response(), s.function_response())
    history = gemini.decode({"contents": [s.turn("user", "Hi"), asks, answers, asks, answers]})
    assert [m.tool_call_id for m in history if m.role == "tool"] == [
        call.id for message in history for call in message.tool_calls
    ]
    for keys in ({}, {}, {"responseId": "a"}, {"responseId": "b"}):
        history += gemini.decode_response({"candidates": [{"content": asks}], **keys})
    assert len({call.id for message in history for call in message.tool_calls}) == 12


def tide(port: str) -> str:
    """The time of high tide."""
    return "06:00"


@pytest.mark.parametrize("by_chat", [False, True])
@pytest.mark.parametrize(("most_requests", "open_calls"), [(3, []), (2, ["Oban"])])
def test_a_call_that_the_sdk_has_run_is_not_left_to_answer(by_chat, most_requests, open_calls):
    parts = [{"functionCall": {"name": "tide", "args": {"port": p}}} for p in ("Hull", "Oban")]
    usage = {"usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 5}}
    chunks = (
        gemini_chunk(part, finishReason="STOP") | usage | {"responseId": f"r{number}"}
        for number, part in enumerate([*parts, {"text": "At six."}])
    )
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=f"data: {json.dumps(next(chunks))}\n\n")
    )
    options = {"httpx_client": httpx2.Client(transport=transport, trust_env=False)}
    client = genai.Client(
        api_key="dummy", http_options=options | {"base_url": "http://127.0.0.1:9"}
    )
    config = {
        "tools": [tide],
        "automatic_function_calling": {"maximum_remote_calls": most_requests},
    }
    if by_chat:
        events = client.chats.create(model="m", config=config).send_message_stream("High tide?")
    else:
        events = client.models.generate_content_stream(model="m", contents="Tide?", config=config)
    [reply] = gemini.decode_stream(events)
    assert [json.loads(call.arguments)["port"] for call in reply.tool_calls] == open_calls
    assert reply.finish_reason == ("tool_calls" if open_calls else "stop")
    assert reply.usage.total_tokens == 105 * most_requests
    assert "Hull" in reply.model_dump_json()
    assert "Hull" not in json.dumps(gemini.encode([USER, reply], strict=True))


def test_calls_in_several_chunks_of_one_response_are_all_open():
    chunks = [gemini_chunk(s.function_call(name), finishReason="STOP") for name in "ab"]
    for keys in ({}, {"responseId": "r"}):
        [reply] = gemini.decode_stream([chunk | keys for chunk in chunks])
        assert [call.name for call in reply.tool_calls] == ["a", "b"]


@pytest.mark.parametrize("name", FORMATS)
def test_the_model_is_told_of_a_file_that_it_cannot_be_sent(name):
    lease = FilePart(file_id="f1", provider="elsewhere", filename="lease.docx")
    asks = ChatMessage(role="user", parts=[lease, TextPart(text="Is this safe to sign?")])
    codec = getattr(formats, name)
    with pytest.warns(ChatLedgerWarning, match="cannot carry a file"):
        [sent] = codec.decode(codec.encode([asks]))
    assert sent.text == "[The file lease.docx was left out.]\nIs this safe to sign?"


@pytest.mark.parametrize(
    ("name", "start", "error"),
    [
        ("anthropic", {"type": "message_start", "message": {}}, {"type": "error"}),
        ("gemini", gemini_chunk({"text": "At"}), {}),
    ],
)
def test_an_error_event_is_the_reason_for_the_interruption(name, start, error):
    codec = getattr(formats, name)
    events = [start, error | {"error": {"message": "Overloaded"}}]
    [reply] = codec.decode_stream(events, partial=True)
    assert "Overloaded" in reply.error
    assert "Overloaded" not in json.dumps(codec.encode([USER, reply]))


@pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
def test_damaged_notes_cost_no_words_and_give_no_span_outside_the_text():
    grounding = {"groundingChunks": [page("a")], "groundingSupports": [support(0, 4, 0)]}
    event = {"adk": {"fields": [{"grounding_metadata": grounding}]}}
    replies = [*REPLIES.values(), ChatMessage(role="assistant", content=SENTENCE, extras=event)]
    assert replies[-1].sources == [Source(url="https://a.example", title="a", span=(0, 4))]
    rng = random.Random(1)
    for reply in replies * 150:
        damaged = reply.model_copy(deep=True)
        noted = damaged.parts[1] if damaged.parts else damaged
        noted.extras = mutated(noted.extras, rng, ODD_VALUES)
        assert damaged.text.replace("\n", "") == SENTENCE
        assert all(source.span[1] <= len(damaged.text) for source in damaged.sources if source.span)
        assert "at six" in json.dumps(anthropic.encode([USER, damaged]))


def test_what_a_frameworks_reply_cites_is_read_from_its_notes():
    ai = pytest.importorskip("pydantic_ai.messages")
    lc = pytest.importorskip("langchain_core.messages")
    from chatledger.integrations import langchain, pydantic_ai

    anchor = ai.ContentCitationAnchor(start=13, end=19)
    citation = ai.Citation([ai.WebCitationSource(URL, title="Tides")], anchor=anchor)
    blocks = [BLOCKS[0], s.text("at six", citations=[CITATION | {"url": URL}]), BLOCKS[2]]
    for [reply] in (
        pydantic_ai.decode([ai.ModelResponse([ai.TextPart(SENTENCE, citations=[citation])])]),
        langchain.decode([lc.AIMessage(blocks)]),
    ):
        assert (reply.text, reply.sources) == (SENTENCE, CITED)


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_a_preview_joins_a_cited_sentence_however_it_was_stored(repo, reply):
    repo.create_session(key="s")
    repo.append("s", reply)
    assert repo.list_previews().items[0].text == SENTENCE
