"""How a reply ended and what it cost, in the words of any provider or framework."""

from decimal import Decimal

from pydantic import TypeAdapter, ValidationError

from chatledger.formats.shared.wire import Json, child
from chatledger.models import ChatMessage, Usage
from chatledger.models.messages import EXACT, MAX_INT64, Dollars, FinishReason

_WORDS: dict[FinishReason, str] = {
    "": "finish_reason_unspecified in_progress queued",
    "stop": "stop end_turn stop_sequence completed eos",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "filtered": """content_filter content_filtered guardrail_intervened refusal safety recitation
        blocklist prohibited_content spii image_safety image_prohibited_content image_recitation""",
}
_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}
_DOLLARS: TypeAdapter[Decimal] = TypeAdapter(Dollars)


def finish_reason(word: object, reply: ChatMessage) -> FinishReason:
    """A provider's word as ours. Some say that a reply stopped where it asks for a tool."""
    if not word or not isinstance(word, str):
        return ""
    reason = _REASONS.get(word.lower(), "other")
    return "tool_calls" if reason == "stop" and reply.tool_calls else reason


def responses_ending(response: Json) -> object:
    """The word for how a response of the Responses API ended."""
    return child(response, "incomplete_details").get("reason") or response.get("status")


def dollars(amount: object) -> Decimal | None:
    """An amount with the digits that its JSON had, or None if it is not a cost."""
    try:
        return None if amount is None else _DOLLARS.validate_python(amount)
    except ValidationError:
        return None


def stated_cost(usage: Json) -> Decimal | None:
    """The cost that a gateway such as OpenRouter adds to `usage`."""
    cost = dollars(usage.get("cost"))
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the host's own provider key, that was only the gateway's fee.
    upstream = dollars(child(usage, "cost_details").get("upstream_inference_cost"))
    return None if upstream is None else dollars(EXACT.add(cost, upstream))


def concluded(
    messages: list[ChatMessage], model: str, ending: object, usage: Json, **counts: int
) -> list[ChatMessage]:
    """A response's messages with its model, and its outcome on the last that the model wrote."""
    written = [message for message in messages if message.role == "assistant"]
    if not written:
        written = [ChatMessage(role="assistant")]
        messages = [*messages, *written]
    for message in written:
        message.model = model
    last = written[-1]
    tokens = {name: min(value, MAX_INT64) for name, value in counts.items()}
    last.usage = Usage.model_validate({**tokens, "cost": stated_cost(usage)})
    last.finish_reason = finish_reason(ending, last)
    return messages
