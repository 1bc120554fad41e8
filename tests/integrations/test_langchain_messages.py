import dataclasses
import enum
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages as lc
from langchain_core.documents import Document
from pydantic import BaseModel, HttpUrl

from chatledger import ChatLedgerWarning, FormatError, Usage
from chatledger.integrations.langchain import decode, encode
from tests.integrations.scripts import PNG

# Each text, image and argument holds "SAID", so that a copy in `extras` can be found.
ARGS, SPELLED = {"city": "SAID"}, '{ "city": "SAID" }'
CALL = {"id": "c1", "name": "weather", "args": ARGS}
DATA = "SAID" + PNG
USAGE = {"input_tokens": 9, "output_tokens": 4, "total_tokens": 13}
DETAILS = {
    "input_token_details": {"cache_read": 3, "audio": 0},
    "output_token_details": {"reasoning": 2},
}

MEDIA = lc.HumanMessage(
    [
        "SAID",
        {"type": "text", "text": "SAID", "cache_control": {"type": "ephemeral"}},
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "image", "source_type": "base64", "data": DATA, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": DATA, "media_type": "image/png"}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "image_url", "image_url": {"url": "https://a.example/SAID", "detail": "low"}},
        {"type": "image", "url": "https://a.example/SAID", "mime_type": "image/png"},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{DATA}"}},
        {"type": "file", "file_id": "SAID"},
        {"type": "video", "url": "https://a.example/SAID"},
        {"type": "text-plain", "text": "SAID", "mime_type": "text/plain"},
        {"type": "unheard_of", "raw": b"\xff"},
    ]
)
FROM_ANTHROPIC = lc.AIMessage(
    [
        {"type": "thinking", "thinking": "SAID", "signature": "sig", "index": 0},
        {"type": "redacted_thinking", "data": "SAID"},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {}, "partial_json": SPELLED},
        {"type": "text", "text": "SAID"},
        {"type": "tool_use", "id": "c2", "name": "weather", "input": ARGS},
    ],
    tool_calls=[CALL, CALL | {"id": "c2"}],
    usage_metadata=USAGE | DETAILS,
    response_metadata={"model": "claude", "model_name": "claude", "model_provider": "anthropic"},
)
SUMMARY = [{"type": "summary_text", "text": text} for text in ("SAID\nfirst", "SAID")]
FROM_RESPONSES = lc.AIMessage(
    [
        {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "SAID"},
        {"type": "function_call", "id": "fc", "call_id": "c1", "name": "x", "arguments": SPELLED},
    ],
    tool_calls=[CALL],
    response_metadata={"model_provider": "openai"},
)
RAW_CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": SPELLED}}
MESSAGES = [
    lc.SystemMessage("SAID", additional_kwargs={"__openai_role__": "developer"}),
    lc.HumanMessage("SAID\0", name="Ann Lee", id="h1", mood="fine"),
    lc.HumanMessage("", id=None, name=""),
    lc.HumanMessage([]),
    lc.HumanMessage([{"type": "text", "text": "SAID\n"}, {"type": "text", "text": ""}]),
    MEDIA,
    FROM_ANTHROPIC,
    FROM_RESPONSES,
    lc.AIMessage("", additional_kwargs={"tool_calls": [RAW_CALL], "reasoning_content": "SAID"}),
    lc.AIMessage("SAID", usage_metadata=USAGE, tool_calls=[CALL | {"id": None}]),
    lc.AIMessage("", usage_metadata=dict.fromkeys(USAGE, 0)),
    lc.AIMessage(content_blocks=[{"type": "reasoning"}, {"type": "tool_call", **CALL}]),
    lc.AIMessage("", invalid_tool_calls=[{"id": "c", "name": None, "args": "{SAID", "error": "x"}]),
    lc.ToolMessage("SAID", tool_call_id="c1", name="weather", status="error", artifact=0),
    lc.ToolMessage("SAID", tool_call_id="c2", artifact=[Document("x", metadata={"n": (1,)})]),
    lc.FunctionMessage("SAID", name="old"),
    lc.ChatMessage("SAID", role="critic"),
]


def artifact_after_a_round_trip(artifact, **options):
    sent = lc.ToolMessage("x", tool_call_id="c", artifact=artifact)
    return encode(decode([sent]), **options)[0].artifact


@pytest.mark.filterwarnings("error")
def test_messages_come_back_equal_from_the_store_and_from_a_file(chats, tmp_path):
    chats.create_session(key="s")
    chats.append("s", *decode(MESSAGES))
    assert encode(chats.list_messages("s")) == MESSAGES
    chats.export_history("s", tmp_path / "out.json")
    chats.import_history(tmp_path / "out.json", key="copy")
    assert encode(chats.list_messages("copy")) == MESSAGES


@pytest.mark.parametrize("message", MESSAGES)
def test_nothing_that_was_said_stands_in_extras_and_the_source_is_untouched(message):
    before = message.model_copy(deep=True)
    [decoded] = decode([message])
    assert "SAID" not in str([p.extras for p in (decoded, *decoded.parts, *decoded.tool_calls)])
    assert message == before


def test_the_typed_fields_are_filled():
    media, claude, gpt = decode([MEDIA, FROM_ANTHROPIC, FROM_RESPONSES])
    assert " ".join(part.type for part in media.parts) == (
        "text text image image image image image_url image_url audio file file file text opaque"
    )
    counts = {"cached_tokens": 3, "reasoning_tokens": 2}
    assert claude.usage == Usage(prompt_tokens=9, completion_tokens=4, **counts)
    assert (claude.model, claude.parts[0].provider) == ("claude", "anthropic")
    assert claude.tool_calls[0].arguments == gpt.tool_calls[0].arguments == SPELLED
    assert (gpt.reasoning, gpt.parts[0].provider) == ("SAID\nfirst\nSAID", "openai_responses")


def test_an_edit_shows_in_every_copy():
    texts, reply = decode([MESSAGES[4], FROM_RESPONSES])
    texts.content, reply.parts[0].text = "new", "thought"
    reply.tool_calls[0].arguments = '{"city":"Rome"}'
    texts, reply = encode([texts, reply])
    assert texts.content == [{"type": "text", "text": "new"}]
    assert reply.tool_calls[0]["args"] == {"city": "Rome"}
    assert reply.content[1]["arguments"] == '{"city":"Rome"}'
    assert [entry["text"] for entry in reply.content[0]["summary"]] == ["thought", ""]


def test_chunks_and_shorthands_become_messages():
    chunk = lc.AIMessageChunk("a", id="1") + lc.AIMessageChunk("b")
    assert encode(decode([chunk])) == [lc.AIMessage("ab", id="1")]
    assert [m.role for m in decode(["Hi", ("ai", "Ho")])] == ["user", "assistant"]


scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.uuids(), st.dates()),
    *(
        st.floats(allow_nan=False),
        st.datetimes(),
        st.times(),
        st.decimals(allow_nan=False, allow_infinity=False),
    ),
)


def containers(inner):
    keyed = st.dictionaries(st.text(), inner) | st.dictionaries(st.integers(), inner)
    return keyed | st.lists(inner) | st.tuples(inner, inner) | st.frozensets(scalars)


@settings(derandomize=True, deadline=None)
@given(st.recursive(scalars, containers, max_leaves=8))
def test_python_values_come_back_as_they_were(value):
    back = artifact_after_a_round_trip(value)
    assert (back, type(back)) == (value, type(value))


class Sky(enum.Enum):
    GREY = "grey"


@dataclasses.dataclass
class Station:
    id: UUID
    log: Path


class Forecast(BaseModel):
    sky: Sky
    station: Station
    source: HttpUrl
    made: datetime
    lasts: timedelta
    price: Decimal


def test_only_listed_classes_are_rebuilt():
    station = Station(UUID(int=1), Path("a/b"))
    forecast = Forecast(
        sky=Sky.GREY,
        station=station,
        source="https://a.example/",
        made=datetime(2026, 1, 1, tzinfo=UTC),
        lasts=timedelta(hours=3),
        price=Decimal("0.10"),
    )
    values = [forecast, station, Sky.GREY, {date(2026, 1, 1)}]
    assert artifact_after_a_round_trip(values, types=[Forecast, Station, Sky]) == values
    with pytest.warns(ChatLedgerWarning, match="Station"):
        assert artifact_after_a_round_trip(station) == vars(station)


def test_what_cannot_come_back_is_refused_by_place_and_type():
    endless = []
    endless.append(endless)
    for artifact, problem in [(object(), "type object"), ({(1,): 2}, "keys"), (endless, "itself")]:
        with pytest.raises(FormatError, match=rf"messages\[0\]: .*{problem}"):
            artifact_after_a_round_trip(artifact)
    for message in (lc.RemoveMessage(id="1"), {"content": "secret"}, 5):
        with pytest.raises(FormatError, match=r"messages\[1\]") as caught:
            decode(["Hi", message])
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("counts", [{}, {"input_tokens": 2, "output_tokens": 1, "total_tokens": 3}])
def test_the_cost_that_the_cache_adds_to_usage_comes_back(counts):
    cached = lc.AIMessage("Hi").model_copy(update={"usage_metadata": {**counts, "total_cost": 0}})
    assert encode(decode([cached])) == [cached]


def test_citations_are_sources():
    standard = {"type": "citation", "url": "https://a.example", "start_index": 0, "end_index": 4}
    claudes = {"type": "char_location", "document_title": "Tables", "cited_text": "at six"}
    blocks = [
        {"type": "text", "text": "Low tide is early.", "citations": [claudes]},
        {"type": "text", "text": "High tide is late.", "annotations": [standard]},
    ]
    [reply] = decode([lc.AIMessage(blocks)])
    cited = [(one.url, one.title, reply.text[slice(*one.span)]) for one in reply.sources]
    assert cited == [("", "Tables", "Low tide is early."), ("https://a.example", "", "High")]
