"""What a reply cost, by the price list that comes with `genai-prices`. Nothing is fetched."""
# ruff: noqa: E402

from datetime import UTC, datetime
from decimal import Decimal

from chatledger.integrations.kit import require

require("genai_prices", extra="prices")

import genai_prices

from chatledger import ChatMessage, Message

__all__ = ["price"]


def price(message: ChatMessage | Message, *, provider: str | None = None) -> Decimal | None:
    """The list price of a reply in US dollars, or None if its model or its tokens are unknown.

    `provider` is the `genai-prices` id of whoever served it, such as "groq". By default that is
    the model's maker, or OpenRouter for a name such as "openai/gpt-5".
    """
    usage = message.usage if isinstance(message, ChatMessage) else message
    if usage is None:
        return None
    model = message.model.removeprefix("models/")
    tokens = genai_prices.Usage(
        input_tokens=usage.prompt_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.completion_tokens,
    )
    created_at = message.created_at if isinstance(message, Message) else 0
    try:
        calculation = genai_prices.calc_price(
            tokens,
            model,
            provider_id=provider or ("openrouter" if "/" in model else None),
            genai_request_timestamp=(
                datetime.fromtimestamp(created_at / 1000, UTC) if created_at else None
            ),
        )
    except (LookupError, ValueError):  # An unlisted model, or counts that contradict each other.
        return None
    return calculation.total_price or None  # A listed model may have no prices.
