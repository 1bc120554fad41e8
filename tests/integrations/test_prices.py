import io
import itertools
import socket
import uuid
from decimal import Decimal

import pytest

from chatledger import Breakdown, ChatMessage, ImagePart, Message, Usage
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from chatledger.formats.shared.usage import langchain_breakdown, pydantic_ai_breakdown
from chatledger.integrations.prices import price

TOKENS = Usage(prompt_tokens=1000, completion_tokens=100)


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    if "url" not in request.fixturenames:
        monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a network call"))


def priced(model, usage=TOKENS, **options):
    return price(ChatMessage(role="assistant", model=model, usage=usage), **options)


def test_cache_reads_and_writes_have_their_own_prices():
    cache = {"cache_creation_input_tokens": 5000, "cache_read_input_tokens": 2000}
    usage = {"input_tokens": 100, "output_tokens": 10, **cache}
    body = {"model": "claude-sonnet-4-5-20250929", "content": [], "usage": usage}
    [reply] = anthropic.decode_response(body)
    per_million = 100 * 3 + 5000 * Decimal("3.75") + 2000 * Decimal("0.30") + 10 * 15
    assert price(reply) == price(Message.from_model(reply)) == per_million / 1_000_000


@pytest.mark.parametrize(
    "model", ["gpt-4o-2024-08-06", "models/gemini-2.5-flash", "anthropic/claude-sonnet-4.5"]
)
def test_models_are_found_under_the_names_that_responses_give(model):
    assert 0 < priced(model) < Decimal("0.01")


def test_an_open_models_price_depends_on_who_serves_it():
    assert priced("llama-3.3-70b-versatile") is None
    assert priced("llama-3.3-70b-versatile", provider="groq") > 0


@pytest.mark.parametrize(
    ("model", "usage"),
    [
        ("", TOKENS),
        ("our-own-model", TOKENS),
        ("gpt-4o", None),
        ("gpt-4o", Usage(total_tokens=9)),
        ("gpt-4o", Usage(prompt_tokens=1, cached_tokens=9)),
    ],
)
def test_what_is_unknown_has_no_price(model, usage):
    assert priced(model, usage) is None


DAY = 1_797_000_000_000  # In December 2026. Rates have dates.


def chat(model="gpt-5", usage=(), choice=(), **more):
    """A response's format, its JSON, and the same as a stream."""
    head = {"model": model, **more}
    spent = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100, **dict(usage)}}
    said, end = {"role": "assistant", "content": "Six."}, {"finish_reason": "stop", **dict(choice)}
    events = [head | {"choices": [{"delta": said, **end}]}, head | spent | {"choices": []}]
    return openai_chat, head | spent | {"choices": [{"message": said, **end}]}, events


def responses(*items, **more):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    body = {"model": "gpt-5", "status": "completed", "usage": usage, "output": list(items), **more}
    return openai_responses, body, [{"type": "response.completed", "response": body}]


def claude(model="claude-sonnet-4-5", content=(), stop="end_turn", **usage):
    usage = {"input_tokens": 1000, "output_tokens": 100} | usage
    late = {key: usage[key] for key in usage.keys() & {"iterations", "server_tool_use"}}
    early = {key: usage[key] for key in usage.keys() - late.keys()}
    body = {"model": model, "content": list(content)}
    events = [
        {"type": "message_start", "message": body | {"usage": early}},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": late},
        {"type": "message_stop"},
    ]
    return anthropic, body | {"usage": usage, "stop_reason": stop}, events


def google(model, candidate=(), **usage):
    said = {"content": {"parts": [{"text": "Six."}]}, "finishReason": "STOP", **dict(candidate)}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    body = {"modelVersion": model, "candidates": [said], "usageMetadata": usage}
    return gemini, body, [body]


def step(kind, model, read, wrote):
    return {"type": kind, "model": model, "input_tokens": read, "output_tokens": wrote}


def shares(**tokens):
    return [{"modality": kind, "tokenCount": count} for kind, count in tokens.items()]


def ran(name):
    return [
        {"type": "server_tool_use", "id": "s", "name": name, "input": {}},
        {"type": f"{name}_tool_result", "tool_use_id": "s", "content": {}},
    ]


HOUR = {
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 100_000},
}
ADVISED = claude(
    "claude-haiku-4-5", iterations=[step("advisor_message", "claude-opus-4-6", 2000, 400)]
)
ANSWERED = step("fallback_message", "claude-sonnet-4-5", 1000, 100)
SEARCH = {"type": "web_search_call", "id": "ws", "action": {"type": "search"}}
GROUNDED = {
    "groundingMetadata": {
        "webSearchQueries": ["tides", "Hull", "tides"],
        "groundingChunks": [{"web": {"uri": "https://tides.example"}}],
    }
}
AUDIO = {
    "prompt_tokens_details": {"audio_tokens": 500},
    "completion_tokens_details": {"audio_tokens": 50},
}
CASES = {
    "standard": (chat(service_tier="default"), "0.00225"),
    "flex": (chat(service_tier="flex"), "0.001125"),
    "priority": (responses(service_tier="priority"), "0.0045"),
    "a tier that the model lacks": (chat("gpt-4o", service_tier="flex"), None),
    "a tier that is no word": (chat(service_tier="Dear Ann, hello"), None),
    "batch": (claude(service_tier="batch"), "0.00225"),
    "unlisted speed": (claude(speed="fast"), None),
    "unlisted region": (claude(inference_geo="us"), None),
    "any region": (claude(inference_geo="global", service_tier="standard"), "0.0045"),
    "Vertex's standard": (google("gemini-2.5-flash", trafficType="ON_DEMAND"), "0.00055"),
    "Vertex's prepaid": (google("gemini-2.5-flash", trafficType="PROVISIONED_THROUGHPUT"), None),
    "one-hour cache": (claude(input_tokens=0, output_tokens=0, **HOUR), "0.60"),
    "advisor": (ADVISED, "0.0215"),
    "unlisted advisor": (claude(iterations=[step("advisor_message", "sage", 9, 9)]), None),
    "declined midway": (
        claude(iterations=[step("message", "claude-opus-4-6", 2000, 400), ANSWERED]),
        "0.0245",
    ),
    "declined at once": (
        claude(iterations=[step("message", "claude-opus-4-6", 2000, 0), ANSWERED]),
        None,
    ),
    "refused at once": (claude(stop="refusal", output_tokens=0), None),
    "own turns count once": (claude(iterations=[step("message", None, 1000, 100)]), "0.0045"),
    "short prompts with a long sum": (
        claude(input_tokens=60_000, iterations=[step("compaction", None, 150_000, 9)]),
        None,
    ),
    "image": (
        google(
            "gemini-2.5-flash-image",
            promptTokenCount=0,
            candidatesTokenCount=1290,
            candidatesTokensDetails=shares(IMAGE=1290),
        ),
        "0.0387",
    ),
    "cached audio": (
        google(
            "gemini-3-flash-preview",
            promptTokensDetails=shares(TEXT=400, AUDIO=600),
            cachedContentTokenCount=300,
            cacheTokensDetails=shares(TEXT=100, AUDIO=200),
        ),
        "0.000875",
    ),
    "speech": (chat("gpt-audio", AUDIO), "0.02095"),
    "unlisted speech": (chat("gpt-4o", AUDIO), None),
    "Claude searches": (claude(server_tool_use={"web_search_requests": 2}), "0.0245"),
    "Claude runs code": (claude(content=ran("bash_code_execution")), None),
    "code beside a fetch": (
        claude(content=ran("code_execution"), server_tool_use={"web_fetch_requests": 1}),
        "0.0045",
    ),
    "a search and a page": (
        responses(SEARCH, SEARCH | {"action": {"type": "open_page"}}),
        "0.01225",
    ),
    "a free search": (responses(SEARCH, tool_usage={"web_search": {"num_requests": 0}}), "0.00225"),
    "a container": (responses({"type": "code_interpreter_call", "id": "ci"}), None),
    "a search model": (chat("gpt-4o-search-preview"), None),
    "each query": (google("gemini-3-flash-preview", GROUNDED), "0.0288"),
    "each prompt": (google("gemini-2.5-flash", GROUNDED), "0.03555"),
    "DeepSeek's own": (chat("deepseek-chat"), ...),
    "Ollama": (chat("deepseek-chat", system_fingerprint="fp_ollama"), None),
    "llama.cpp": (chat("gpt-4o", system_fingerprint="b6100-1a2b3c4d"), None),
    "vLLM": (chat("deepseek-chat", system_fingerprint="vllm-0.26.0-1452ee51"), None),
    "an older vLLM": (chat("deepseek-chat", choice={"stop_reason": None}), None),
    "open weights": (chat("openai/gpt-oss-120b"), None),
    "a name from Hugging Face": (chat("meta-llama/Llama-3.3-70B-Instruct"), None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_price_is_right_or_unknown(case):
    (module, body, events), expected = CASES[case]
    [whole], [streamed] = module.decode_response(body), module.decode_stream(events)
    assert whole.usage == streamed.usage
    cost = price(Message.from_model(whole, created_at=DAY))
    assert cost > 0 if expected is ... else cost == (expected and Decimal(expected))


@pytest.mark.parametrize(
    "stated", [{"cost": {"total_cost": 0.00511}}, {"cost_in_usd_ticks": 51_100_000}]
)
def test_perplexity_and_xai_state_their_cost(stated):
    _, body, events = chat("any", stated)
    replies = [
        *openai_chat.decode_response(body),
        *openai_chat.decode_stream(events),
        *openai_responses.decode_response(responses(usage=stated)[1]),
    ]
    assert {reply.usage.cost for reply in replies} == {Decimal("0.00511")}


def test_a_named_provider_may_run_vllm():
    usage = TOKENS.model_copy(update={"breakdown": Breakdown(local=True)})
    assert priced("openai/gpt-oss-120b", usage, provider="groq") > 0


def test_a_picture_whose_tokens_are_not_told_apart_has_no_price():
    drawn = [ImagePart(data="AAAA", mime_type="image/png")]
    reply = ChatMessage(role="assistant", model="gemini-2.5-flash-image", parts=drawn, usage=TOKENS)
    assert price(reply) is None


def test_a_stream_knows_its_tier_before_its_counts():
    _, _, events = chat(service_tier="flex")
    [reply] = openai_chat.decode_stream(events[:1])
    assert Message.from_model(reply).to_model().usage.breakdown == Breakdown(service_tier="flex")


def test_the_requests_of_one_gemini_stream_add_up():
    call = {"content": {"parts": [{"functionCall": {"name": "tide", "args": {}}}]}}
    events = [
        google("gemini-2.5-flash", said | GROUNDED, promptTokensDetails=shares(AUDIO=600))[1]
        | {"responseId": str(number)}
        for number, said in enumerate([call, {}])
    ]
    [reply] = gemini.decode_stream(events)
    assert reply.usage.breakdown == Breakdown(
        several_requests=True, input_audio_tokens=1200, tools={"web_search": 2}
    )


def test_what_langchain_keeps_of_a_breakdown():
    _, body, _ = ADVISED
    [reply] = anthropic.decode_response(body)
    assert langchain_breakdown({}, body, "Six.") == reply.usage.breakdown
    metadata = {"service_tier": "flex", "token_usage": AUDIO}
    assert langchain_breakdown({}, metadata, [SEARCH]) == Breakdown(
        service_tier="flex", input_audio_tokens=500, output_audio_tokens=50, tools={"web_search": 1}
    )
    assert langchain_breakdown({}, {"model_provider": "ollama"}, "").local
    assert langchain_breakdown({}, {"service_tier": "default"}, "") is None


def test_what_pydantic_ai_keeps_of_a_breakdown():
    from pydantic_ai import RequestUsage, messages

    usage = RequestUsage(
        cache_write_1h_tokens=7,
        output_image_tokens=9,
        web_searches=2,
        details={"advisor_input_tokens": 5, "advisor_output_tokens": 3},
    )
    response = messages.ModelResponse([], usage=usage, provider_details={"speed": "fast"})
    [dumped] = messages.ModelMessagesTypeAdapter.dump_python([response], mode="json")
    assert pydantic_ai_breakdown(dumped) == Breakdown(
        speed="fast",
        cache_write_1h_tokens=7,
        output_image_tokens=9,
        tools={"web_search": 2},
        other_models=[{"model": "", "prompt_tokens": 5, "completion_tokens": 3}],
    )


def test_a_breakdown_stays_wherever_its_message_goes(connect, url):
    root = connect(url, price=price)
    chats, other = (root.for_owner(uuid.uuid4().hex) for _ in range(2))
    _, body, events = ADVISED
    [reply] = anthropic.decode_response(body)
    chats.create_session(key="s")
    chats.append("s", ChatMessage(role="user", content="Tide?"), reply)
    with chats.stream_message("s", format="anthropic") as stream:
        for event in events:
            stream.feed(event)
    _, first, second = chats.list_messages("s")
    chats.update_message("s", first.message_id, content="Seven.")
    chats.redact_message("s", second.message_id)
    chats.fork_session("s", key="fork")
    chats.import_history(io.BytesIO(chats.export_history("s").to_json().encode()), key="file")
    chats.export_file(backup := io.BytesIO(), format="chatledger")
    other.import_file(io.BytesIO(backup.getvalue()), format="chatledger")
    for view, key in itertools.product((chats, other), ("s", "fork", "file")):
        kept = [(message.breakdown, message.cost) for message in view.list_messages(key)[1:]]
        assert kept == [(reply.usage.breakdown, Decimal("0.0215"))] * 2


def test_a_recorded_call_is_priced_by_its_breakdown(connect, url):
    chats = connect(url, price=price).for_owner(uuid.uuid4().hex)
    [reply] = anthropic.decode_response(CASES["one-hour cache"][0][1])
    chats.record_usage(reply.usage, model=reply.model)
    assert [total.cost for total in chats.usage()] == [Decimal("0.60")]
