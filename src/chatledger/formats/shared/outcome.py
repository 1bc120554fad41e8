"""How a reply ended, what it cost and what it cites, in the words of any provider or framework."""

import secrets
from collections.abc import Iterable, Iterator
from decimal import Decimal

from pydantic import TypeAdapter, ValidationError

from chatledger.formats.shared.wire import Json, child, count, string
from chatledger.models import ChatMessage, Source, ToolCall, Usage
from chatledger.models.facts import dig
from chatledger.models.messages import EXACT, Dollars, FinishReason, well_formed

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
_LONGEST_ERROR = 1000  # A proxy may send a whole page.
# The SDKs that raise in place of an error event, and where their `APIError` holds that event.
_SDK_ERRORS = dict.fromkeys(("openai", "anthropic", "groq", "cerebras"), "body") | {
    "google": "details"
}


def finish_reason(word: object, reply: ChatMessage) -> FinishReason:
    """A provider's word as ours. Some say that a reply stopped where it asks for a tool."""
    if not word or not isinstance(word, str):
        return ""
    reason = _REASONS.get(word.lower(), "other")
    return "tool_calls" if reason == "stop" and reply.tool_calls else reason


def responses_ending(response: Json) -> object:
    """The word for how a response of the Responses API ended."""
    return child(response, "incomplete_details").get("reason") or response.get("status")


def error_text(error: object) -> str:
    """A provider's error, or the event that holds it, as its code and its message."""
    if isinstance(error, dict):
        error = error.get("error") or error
    if isinstance(error, dict):
        codes = (string(error, key) for key in ("code", "status", "type"))
        code = next(filter(None, codes), error.get("code"))
        error = ": ".join(str(word) for word in (code, string(error, "message")) if word)
    return well_formed(error[:_LONGEST_ERROR]) if error and isinstance(error, str) else "error"


def raised_error(raised: BaseException) -> str:
    """The provider's error in an SDK's exception. Any other's text may hold the host's secrets."""
    if isinstance(raised, BaseExceptionGroup):
        return next(filter(None, map(raised_error, raised.exceptions)), "")
    for kind in type(raised).__mro__:
        holder = _SDK_ERRORS.get(kind.__module__.partition(".")[0])
        if holder and kind.__name__ == "APIError":
            return error_text(getattr(raised, holder, None) or type(raised).__name__)
    return ""


def annotated_sources(annotations: object, start: int, stop: int, hidden: int) -> Iterator[Source]:
    """The sources in OpenAI's `annotations` of the text at `start:stop` in a message's.

    Their indexes also count `hidden` characters, of reasoning in tags, ahead of that text.
    """
    for annotation in annotations if isinstance(annotations, list) else ():
        if not str(dig(annotation, "type")).endswith("citation"):
            continue
        cited = child(annotation, "url_citation") or annotation
        title = string(cited, "title") or string(cited, "filename")
        first, last = (start + count(cited, key) - hidden for key in ("start_index", "end_index"))
        span = (first, last) if start <= first < last <= stop else None
        yield Source(url=string(cited, "url"), title=title, span=span)


def give_ids(calls: Iterable[ToolCall]) -> None:
    """Give each call without an id a random one: a session may hold the same call twice."""
    for call in calls:
        call.id = call.id or f"call_{secrets.token_hex(12)}"


def dollars(amount: object) -> Decimal | None:
    """An amount with the digits that its JSON had, or None if it is not a cost."""
    try:
        return None if amount is None else _DOLLARS.validate_python(amount)
    except ValidationError:
        return None


def stated_cost(usage: Json) -> Decimal | None:
    """The cost that OpenRouter, Perplexity or xAI adds to `usage`."""
    if ticks := count(usage, "cost_in_usd_ticks"):
        return dollars(EXACT.scaleb(Decimal(ticks), -10))
    cost = dollars(child(usage, "cost").get("total_cost", usage.get("cost")))
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the host's own provider key, that was only the gateway's fee.
    upstream = dollars(child(usage, "cost_details").get("upstream_inference_cost"))
    return None if upstream is None else dollars(EXACT.add(cost, upstream))


def concluded(
    messages: list[ChatMessage], model: str, ending: object, usage: Usage
) -> list[ChatMessage]:
    """A response's messages with its model and ids, and its outcome on the model's last one."""
    written = [message for message in messages if message.role == "assistant"]
    if not written:
        written = [ChatMessage(role="assistant")]
        messages = [*messages, *written]
    for message in written:
        message.model = model
        give_ids(message.tool_calls)
    last = written[-1]
    last.usage = usage
    last.finish_reason = finish_reason(ending, last)
    return messages
