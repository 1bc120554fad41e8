"""What a call used, read from each provider's response and from what frameworks keep of it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from chatledger.formats.shared.outcome import stated_cost
from chatledger.formats.shared.wire import Json, camel, child, children, count, string
from chatledger.models.facts import dig
from chatledger.models.messages import (
    MAX_INT64,
    MAX_KEY_LENGTH,
    TOKEN_COUNTS,
    WORD,
    Breakdown,
    ModelUsage,
    Usage,
)

_MEDIA = "audio", "image", "video"
_STANDARD = ("", "auto", "default", "standard", "on_demand", "global", "not_available")
_LOCAL_FINGERPRINT = re.compile(r"fp_ollama|vllm-|b[0-9]+-")  # The last is llama.cpp's build.
# The items of a Responses reply that have a fee of their own.
_PAID_ITEMS = {
    "web_search_call": "web_search",
    "file_search_call": "file_search",
    "code_interpreter_call": "code_execution",
    "image_generation_call": "image_generation",
}


def _word(said: object) -> str:
    """A provider's name for a tier, a speed or a region, or "" for the standard one."""
    word = re.sub("^(service_tier|traffic_type|on_demand)_", "", str(said or "").lower())
    if word in _STANDARD or word == "unspecified":
        return ""
    return word if WORD.fullmatch(word) else "other"


def _capped(counts: dict[str, int]) -> Json:
    return {name: min(number, MAX_INT64) for name, number in counts.items() if number}


def _usage(stated: Json, counts: dict[str, int], tools: dict[str, int], **facts: Any) -> Usage:
    """`counts` are those of `Usage` and of `Breakdown`, and `facts` the rest of the latter."""
    shares = _capped(counts)
    totals = {name: shares.pop(name, 0) for name in TOKEN_COUNTS}
    breakdown = Breakdown(**shares, **facts, tools=_capped(tools))
    return Usage(**totals, cost=stated_cost(stated), breakdown=breakdown)


def summed(usages: list[Usage]) -> Usage:
    """The usage of several requests to one model, on the terms of the last."""
    counts: Counter[str] = Counter()
    tools: Counter[str] = Counter()
    for usage in usages:
        fields = vars(usage) | vars(usage.breakdown or Breakdown())
        counts.update({name: n for name, n in fields.items() if name.endswith("_tokens")})
        tools.update(fields["tools"])
    terms = {name: fields[name] for name in ("service_tier", "speed", "region", "local")}
    return _usage({}, counts, tools, **terms, several_requests=len(usages) > 1)


def _is_local(response: Json) -> bool:
    """Whether a response bears the marks of a server that people run themselves."""
    if response.get("provider"):  # OpenRouter passes on those of the hosts behind it.
        return False
    # vLLM's choices had a `stop_reason` before it had a fingerprint. `timings` are llama.cpp's.
    return (
        bool(_LOCAL_FINGERPRINT.match(string(response, "system_fingerprint")))
        or any("stop_reason" in choice for choice in children(response, "choices"))
        or "timings" in response
    )


OPENAI_KEYS = "model", "usage", "service_tier", "system_fingerprint", "timings", "provider"


def chat_usage(response: Json) -> Usage:
    """The usage in the JSON of a chat completion."""
    usage = child(response, "usage")
    read, wrote = child(usage, "prompt_tokens_details"), child(usage, "completion_tokens_details")
    prompt = count(usage, "prompt_tokens")
    counts = {
        "prompt_tokens": prompt,
        # Some compatible providers count reasoning in the total alone.
        "completion_tokens": max(
            count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt
        ),
        "cached_tokens": count(read, "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")  # DeepSeek's name.
        or count(usage, "cached_tokens"),  # Kimi's.
        # LiteLLM passes on Anthropic's own names.
        "cache_write_tokens": count(read, "cache_write_tokens")
        or count(usage, "cache_creation_input_tokens"),
        "cache_write_1h_tokens": count(
            child(read, "cache_creation_token_details"), "ephemeral_1h_input_tokens"
        ),
    }
    # OpenAI's search models search on every request, and do not say so.
    searches = count(child(usage, "server_tool_use"), "web_search_requests") or int(
        bool(re.match("gpt-.*-search-", string(response, "model")))
    )
    return _openai_usage(response, counts, read, wrote, {"web_search": searches})


def responses_usage(response: Json) -> Usage:
    """The usage in the JSON of a response of the Responses API, with the tools in its `output`."""
    usage = child(response, "usage")
    read, wrote = child(usage, "input_tokens_details"), child(usage, "output_tokens_details")
    counts = {
        "prompt_tokens": count(usage, "input_tokens"),
        "completion_tokens": count(usage, "output_tokens"),
        "cached_tokens": count(read, "cached_tokens"),
        "cache_write_tokens": count(read, "cache_write_tokens"),
    }
    tools = Counter(filter(None, map(_paid_tool, children(response, "output"))))
    if billed := child(child(response, "tool_usage"), "web_search"):
        tools["web_search"] = count(billed, "num_requests")
    return _openai_usage(response, counts, read, wrote, tools)


def _paid_tool(item: Json) -> str:
    if dig(item, "action", "type") in ("open_page", "find_in_page"):  # Only a search is billed.
        return ""
    if dig(item, "environment", "type") == "container_reference":  # A shell that OpenAI hosts.
        return "code_execution"
    return _PAID_ITEMS.get(string(item, "type"), "")


def _openai_usage(
    response: Json, counts: dict[str, int], read: Json, wrote: Json, tools: dict[str, int]
) -> Usage:
    usage = child(response, "usage")
    counts = counts | {"reasoning_tokens": count(wrote, "reasoning_tokens")}
    for side, details in ("input", read), ("output", wrote):
        counts |= {f"{side}_{kind}_tokens": count(details, f"{kind}_tokens") for kind in _MEDIA}
    tier = _word(response.get("service_tier") or usage.get("service_tier"))  # Mistral's place.
    return _usage(usage, counts, tools, service_tier=tier, local=_is_local(response))


def anthropic_usage(response: Json) -> Usage:
    """The usage in the JSON of a message. Its top level has only the answering model's turns."""
    usage = child(response, "usage")
    steps = children(usage, "iterations")
    answering = next((s.get("model") for s in steps if s.get("type") == "fallback_message"), None)
    counts = Counter(_anthropic_counts(usage))
    counts["reasoning_tokens"] = count(child(usage, "output_tokens_details"), "thinking_tokens")
    others: list[ModelUsage] = []
    for step in steps:
        has_declined = answering and step.get("model") not in (answering, None)
        if step.get("type") == "advisor_message" or has_declined:
            others.append(_other_model(string(step, "model"), step))
        elif step.get("type") == "compaction":
            counts.update(_anthropic_counts(step))
    used = child(usage, "server_tool_use")
    tools = {name: count(used, f"{name}_requests") for name in ("web_search", "web_fetch")}
    tools["code_execution"] = sum(
        block.get("type") == "server_tool_use" and string(block, "name").endswith("code_execution")
        for block in children(response, "content")
    )
    return _usage(
        usage,
        counts,
        tools,
        service_tier=_word(usage.get("service_tier")),
        speed=_word(usage.get("speed")),
        region=_word(usage.get("inference_geo")),
        several_requests=any(step.get("type") == "compaction" for step in steps),
        other_models=others,
    )


def _anthropic_counts(usage: Json) -> dict[str, int]:
    cached, written = (count(usage, f"cache_{how}_input_tokens") for how in ("read", "creation"))
    return {
        "prompt_tokens": count(usage, "input_tokens") + cached + written,
        "completion_tokens": count(usage, "output_tokens"),
        "cached_tokens": cached,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": count(child(usage, "cache_creation"), "ephemeral_1h_input_tokens"),
    }


def _other_model(model: str, usage: Json) -> ModelUsage:
    return ModelUsage(model=model[:MAX_KEY_LENGTH], **_capped(_anthropic_counts(usage)))


def gemini_usage(model: str, metadata: Json, candidate: Json) -> Usage:
    """The usage in a response's `usageMetadata`, with the searches behind its candidate."""
    usage, candidate = camel(metadata), camel(candidate)
    thoughts = count(usage, "thoughtsTokenCount")
    counts = Counter(
        prompt_tokens=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        completion_tokens=count(usage, "candidatesTokenCount") + thoughts,
        cached_tokens=count(usage, "cachedContentTokenCount"),
        reasoning_tokens=thoughts,
    )
    sides = {"prompt": "input", "toolUsePrompt": "input", "cache": "cached", "candidates": "output"}
    for key, side in sides.items():
        for share in map(camel, children(usage, f"{key}TokensDetails")):
            if (kind := string(share, "modality").lower()) in _MEDIA:
                counts[f"{side}_{kind}_tokens"] += count(share, "tokenCount")
    tier = _word(usage.get("serviceTier")) or _word(usage.get("trafficType"))  # Vertex AI's name.
    return _usage(usage, counts, _groundings(model, candidate), service_tier=tier)


def _groundings(model: str, candidate: Json) -> dict[str, int]:
    """The searches that are billed: ai.google.dev/gemini-api/docs/google-search#pricing"""
    grounding = camel(child(candidate, "groundingMetadata"))
    parts = map(camel, children(child(candidate, "content"), "parts"))
    # A reply that searches and then calls a function has its queries only in these parts.
    calls = (camel(child(part, "toolCall")) for part in parts)
    asked = (dig(c, "args", "queries") for c in calls if c.get("toolType") == "GOOGLE_SEARCH_WEB")
    searches = _distinct([grounding.get("webSearchQueries")]) or _distinct(asked)
    found = {kind for chunk in children(grounding, "groundingChunks") for kind in camel(chunk)}
    if re.search(r"gemini-[12]\.", model):  # These bill the prompt, if it found something.
        searches = int("web" in found)
    return {"web_search": searches, "maps_search": int("maps" in found)}


def _distinct(lists: Iterable[object]) -> int:
    queries = (query for each in lists if isinstance(each, list) for query in each)
    return len({query for query in queries if isinstance(query, str) and query.strip()})


def langchain_breakdown(usage: Json, metadata: Json, content: object) -> Breakdown | None:
    """The breakdown in an `AIMessage`'s `usage_metadata`, `response_metadata` and `content`."""
    model = string(metadata, "model_name") or string(metadata, "model")
    read, wrote = child(usage, "input_token_details"), child(usage, "output_token_details")
    shares = {
        "cache_write_1h_tokens": count(read, "ephemeral_1h_input_tokens"),
        "input_audio_tokens": count(read, "audio"),
        "output_audio_tokens": count(wrote, "audio"),
    }
    is_local = metadata.get("model_provider") == "ollama" or "eval_count" in metadata
    # Each provider's package passes on some of the response, under the provider's own keys.
    return _merged(
        _usage({}, shares, {}, local=is_local),
        responses_usage(metadata | {"usage": None, "output": content}),
        chat_usage(metadata | {"model": model, "usage": metadata.get("token_usage")}),
        anthropic_usage(metadata | {"content": content}),
        gemini_usage(model, metadata, metadata),
    )


def _merged(*readings: Usage) -> Breakdown | None:
    facts: Json = {}
    for breakdown in filter(None, (reading.breakdown for reading in readings)):
        facts |= breakdown.model_dump(exclude_defaults=True)
    return Breakdown(**facts) if facts else None


def pydantic_ai_breakdown(response: Json) -> Breakdown | None:
    """The breakdown in the JSON of a `ModelResponse`."""
    usage, said = child(response, "usage"), child(response, "provider_details")
    details = child(usage, "details")
    shares = {"cache_write_1h_tokens": count(usage, "cache_write_1h_tokens")}
    for kind in _MEDIA:
        shares[f"cached_{kind}_tokens"] = count(usage, f"cache_{kind}_read_tokens")
        shares |= {
            key: count(usage, key) for key in (f"input_{kind}_tokens", f"output_{kind}_tokens")
        }
    parts = children(response, "parts")
    ran = (string(p, "tool_name") for p in parts if p.get("part_kind") == "builtin-tool-call")
    tools = Counter(name for name in ran if name in _PAID_ITEMS.values())
    if string(response, "provider_name").startswith("google"):
        del tools["code_execution"], tools["file_search"]  # Google bills only their tokens.
    tools["web_search"] = count(usage, "web_searches")
    advised = {k.removeprefix("advisor_"): n for k, n in details.items() if "advisor_" in k}
    return _usage(
        {},
        shares,
        tools,
        service_tier=_word(said.get("service_tier")) or _word(said.get("traffic_type")),
        speed=_word(said.get("speed")),
        local=response.get("provider_name") in ("ollama", "vllm"),
        other_models=[_other_model("", advised)] if advised else [],  # It keeps no name.
    ).breakdown
