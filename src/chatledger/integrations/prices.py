"""What a reply cost, by the price list that comes with `genai-prices`. Nothing is fetched."""
# ruff: noqa: E402

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from chatledger.integrations.kit import require

require("genai_prices", extra="prices")

import genai_prices
from genai_prices.types import PriceCalculation, TieredPrices

from chatledger import Breakdown, ChatMessage, Message, Usage

__all__ = ["price"]

_MEDIA = "audio", "image", "video"
_TOOL_UNITS = {
    "web_search": "web_searches",
    "file_search": "storage_searches",
    "code_execution": "code_executions",
}
# Names that do not tell who serves the model: open weights, a file, an Ollama tag, or a
# "maker/name" as on Hugging Face.
_ANYONES = re.compile(
    r"gpt-oss|gemma|\.gguf$|:(latest|[0-9.x]+b)|^(?!(anthropic|openai|google|x-ai)/).*/", re.I
)


def price(message: ChatMessage | Message, *, provider: str | None = None) -> Decimal | None:
    """The list price of a reply in US dollars, or None unless the list has a rate for all of it.

    `provider` is the `genai-prices` id of whoever served it, such as "groq". By default that is
    the model's maker, or OpenRouter for a name such as "openai/gpt-5". Without it, a local model
    has no price, nor has an open one under a name that many hosts use.
    """
    usage = message.usage if isinstance(message, ChatMessage) else message
    if usage is None:
        return None
    breakdown = usage.breakdown or Breakdown()
    if not provider and breakdown.local:
        return None
    for kind in {part.type for part in message.parts} & {"image", "audio"}:
        if message.role == "assistant" and not getattr(breakdown, f"output_{kind}_tokens"):
            return None  # Nothing says how many of the tokens have this far higher rate.
    # Whether Anthropic bills an attempt that was declined at once depends on why it was.
    is_declined = message.finish_reason == "filtered" and "claude" in message.model
    attempts = [*breakdown.other_models, *([usage] if is_declined else [])]
    if not all(attempt.completion_tokens for attempt in attempts):
        return None
    created_at = message.created_at if isinstance(message, Message) else 0
    try:
        at = datetime.fromtimestamp(created_at / 1000, UTC) if created_at else None
        total = _listed(message.model, usage, breakdown, provider, at)
        terms = breakdown.model_dump(include={"service_tier", "speed", "region"})
        for other in breakdown.other_models:
            own = Breakdown(**terms, cache_write_1h_tokens=other.cache_write_1h_tokens)
            counts = Usage(**other.model_dump(exclude={"model", "cache_write_1h_tokens"}))
            total += _listed(other.model, counts, own, provider, at)
    except (LookupError, ValueError):  # Something unlisted, or counts that contradict each other.
        return None
    return total


def _listed(
    model: str,
    usage: Usage | Message,
    breakdown: Breakdown,
    provider: str | None,
    at: datetime | None,
) -> Decimal:
    """One model's price. Where `genai-prices` would fall back on a standard rate, this raises."""
    model = model.removeprefix("models/")
    if not provider and _ANYONES.search(model):
        raise LookupError("who served the model")
    calculate = partial(
        genai_prices.calc_price,
        _units(usage, breakdown),
        model,
        provider_id=provider or ("openrouter" if "/" in model else None),
        genai_request_timestamp=at,
    )
    terms = {
        "processing" if breakdown.service_tier == "batch" else "service_tier": (
            breakdown.service_tier
        ),
        "speed": breakdown.speed,
        "inference_geo": breakdown.region,
    }
    terms = {name: word for name, word in terms.items() if word}
    found = calculate(price_context=terms)
    for name in terms:
        others = {other: word for other, word in terms.items() if other != name}
        if calculate(price_context=others).model_price == found.model_price:
            raise LookupError(name)
    if not found.total_price or _lacks_a_rate(found, usage, breakdown):
        raise LookupError("a rate")
    return found.total_price


def _units(usage: Usage | Message, breakdown: Breakdown) -> genai_prices.Usage:
    units = {unit: breakdown.tools.get(tool, 0) for tool, unit in _TOOL_UNITS.items()}
    for kind in _MEDIA:
        units[f"cache_{kind}_read_tokens"] = getattr(breakdown, f"cached_{kind}_tokens")
        for name in f"input_{kind}_tokens", f"output_{kind}_tokens":
            units[name] = getattr(breakdown, name)
    return genai_prices.Usage(
        input_tokens=usage.prompt_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=breakdown.cache_write_1h_tokens,
        output_tokens=usage.completion_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
        **units,
    )


def _lacks_a_rate(found: PriceCalculation, usage: Usage | Message, breakdown: Breakdown) -> bool:
    rates = {name: rate for name, rate in vars(found.model_price).items() if rate is not None}
    if breakdown.several_requests:  # A long prompt has a higher rate, but a long sum has not.
        tiers = (t for r in rates.values() if isinstance(r, TieredPrices) for t in r.tiers)
        if any(usage.prompt_tokens > tier.start for tier in tiers):
            return True
    apart = ["cache_write_1h", *(f"output_{kind}" for kind in _MEDIA)]
    if found.provider.id != "google":  # Most of Gemini's models hear at the rate for text.
        apart.append("input_audio")
    needed = {f"{share}_mtok" for share in apart if getattr(breakdown, f"{share}_tokens")}
    tools = {tool for tool, uses in breakdown.tools.items() if uses}
    if "claude" in found.model.id and tools & {"web_search", "web_fetch"}:
        tools -= {"web_fetch", "code_execution"}  # Free, and so is code that runs beside either.
    needed |= {f"{_TOOL_UNITS.get(tool, tool)}_kcount" for tool in tools}
    return not needed <= rates.keys()
