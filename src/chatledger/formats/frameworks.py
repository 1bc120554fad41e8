"""The notes of the frameworks' adapters, and what gateways add in any format.

First come the facts that they tell, and then where a framework says a message again, for a
redaction to follow. Both must hold in a process that imports no adapter, so their rules are here.
"""

from collections.abc import Container
from copy import deepcopy
from typing import Any

from chatledger.formats import claude_code
from chatledger.formats.gemini import sources_of
from chatledger.formats.shared.notes import text_spans
from chatledger.formats.shared.wire import Json, child, count, dicts, from_json, string, without
from chatledger.models import ContentPart, Message, Source, TextPart
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import AnyMessage, sums_up

_RECORD = "pydantic_ai/record"
STATE_PREFIXES = ("adk/", _RECORD, claude_code.PREFIX)

_Path = tuple[str | int, ...]

# Where the formats and the adapters keep what a gateway added to a part, and to a message.
_OPENROUTER: list[_Path] = [
    ("openai_chat", "keys"),
    ("openai_responses", "keys"),
    ("pydantic_ai", "shape", 0, "provider_details"),
    ("langchain", "shape", 0),
]
_LITELLM: list[_Path] = [
    ("openai_chat", "keys"),
    ("openai_chat", "keys", "provider_specific_fields"),
    ("langchain", "fields", 0, "additional_kwargs"),
]


@removes("thinking")
def _thoughtless(message: AnyMessage) -> AnyMessage:
    parts = [part for part in message.parts if not _is_thinking(part)]
    extras = message.extras if message.role == "assistant" else {}
    paths = [p for p in _LITELLM if p[0] in extras and dig(extras, *p, "thinking_blocks")]
    if len(parts) == len(message.parts) and not paths:
        return message
    extras = deepcopy(message.extras)
    for path in paths:
        del dig(extras, *path)["thinking_blocks"]
    return message.model_copy(update={"parts": parts, "reasoning_content": "", "extras": extras})


def _is_thinking(part: ContentPart) -> bool:
    """OpenRouter names the model's maker in `format`."""
    if part.type != "reasoning":
        return False
    makers = (dig(part.extras, *path, "format") for path in _OPENROUTER)
    return part.provider == "anthropic" or any(str(m).startswith("anthropic") for m in makers)


@tells("unread_parts")
def _unread_parts(message: AnyMessage) -> list[Any]:
    parts = dig(message.extras, "pydantic_ai", "fields", 0, "parts")
    return [dig(placed, 1) for placed in parts] if isinstance(parts, list) else []


@tells("holds_summary")
def _holds_summary(message: AnyMessage) -> bool:
    if "pydantic_ai" not in message.extras:
        return False
    kind = dig(message.extras, "pydantic_ai", "part", 0, "part_kind")
    return kind == "compaction" or any(map(sums_up, _unread_parts(message)))


@tells("is_cited")
def _is_cited(part: TextPart) -> object:
    """LangChain passes Anthropic's blocks through."""
    return dig(part.extras, "langchain", "shape", 0, "citations")


@tells("sources")
def _grounding(message: AnyMessage) -> list[Source]:
    """ADK and LangChain pass Gemini's grounding through."""
    event = dig(message.extras, "adk", "fields", 0)
    holder = event or dig(message.extras, "langchain", "fields", 0, "response_metadata")
    return sources_of(message.text, holder) if isinstance(holder, dict) else []


@tells("sources")
def _pydantic_ai_citations(message: AnyMessage) -> list[Source]:
    sources: list[Source] = []
    for start, stop, noted in text_spans(message, "pydantic_ai"):
        for citation in dicts(dig(noted, "shape", 0, "citations")):
            anchor = child(citation, "anchor")
            first = min(stop, start + count(anchor, "start"))
            last = min(stop, start + count(anchor, "end")) if anchor else stop
            sources += (
                Source(url=string(one, "url"), title=string(one, "title"), span=(first, last))
                for one in dicts(citation.get("sources"))
            )
    return sources


@tells("sources")
def _langchain_citations(message: AnyMessage) -> list[Source]:
    """A text block's: in LangChain's standard form, or in OpenAI's or Anthropic's."""
    sources: list[Source] = []
    for start, stop, noted in text_spans(message, "langchain"):
        cited = dig(noted, "shape", 0, "annotations") or dig(noted, "shape", 0, "citations")
        for one in dicts(cited):
            if one.get("type") != "non_standard_annotation":
                first, last, span = one.get("start_index"), one.get("end_index"), (start, stop)
                if isinstance(first, int) and isinstance(last, int) and 0 <= first <= last:
                    span = min(start + first, stop), min(start + last, stop)
                names = (string(one, key) for key in ("title", "document_title", "filename"))
                title = next(filter(None, names), "")
                sources.append(Source(url=string(one, "url"), title=title, span=span))
    return sources


def is_repeat(other: Message, message: Message, summed_up_at: Container[int]) -> bool:
    """Whether a framework has stored one of these two rows of a session as a copy of the other.

    `summed_up_at` has the times at which the session was given a provider's summary.
    """
    if (other.role, other.tool_call_id) != (message.role, message.tool_call_id):
        return False
    shares_words = not _words(other).isdisjoint(_words(message))
    if _made_at(message) and _made_at(message) == _made_at(other):  # A rewritten history.
        return shares_words or bool(message.tool_call_id)
    if other.created_at == message.created_at:  # What was left when an item was popped.
        return shares_words and bool(other.deleted_at or message.deleted_at)
    # OpenAI's compaction says the user's messages again, ahead of its summary.
    later = max(other, message, key=lambda row: row.position)
    return shares_words and later.role == "user" and later.created_at in summed_up_at


def _made_at(message: Message) -> object:
    note = "fields" if message.role == "assistant" else "part"
    return dig(message.extras, "pydantic_ai", note, 0, "timestamp")


def _words(message: Message) -> set[object]:
    media = (vars(part).get(name) for part in message.parts for name in ("media_id", "data", "url"))
    said = message.text, message.reasoning, *(call.id for call in message.tool_calls), *media
    return {words for words in said if words and isinstance(words, str)}


def extras_without(other: Message, message: Message, text: str) -> Json:
    """A later row's `extras`, less an ADK summary of `message` and less its copies in state."""
    if not isinstance(_actions(other), dict):
        return claude_code.extras_without(other, message)
    cleaned = other.model_copy(update={"extras": deepcopy(other.extras)})
    actions = _actions(cleaned)
    actions.pop("compaction", None)  # Whatever it spans: each is made from the one before.
    for key, value in _outputs(message).items():  # A rewind sets an earlier value again.
        if dig(actions, "state_delta", key) == value:
            actions["state_delta"][key] = text
    return cleaned.extras


def state_without(state: Json, message: Message, text: str) -> Json:
    """The changes that take a message out of the adapters' state, of a session or of its owner."""
    outputs = [[key, value] for key, value in _outputs(message).items()]
    changes = {name: [value[0], text] for name, value in state.items() if value in outputs}
    record = _without_arguments(state.get(_RECORD), [call.id for call in message.tool_calls])
    if record != state.get(_RECORD):
        changes[_RECORD] = record
    return changes | claude_code.state_without(state, message, text)


def _actions(message: Message) -> Any:
    return dig(message.extras, "adk", "fields", 0, "actions")


def _outputs(message: Message) -> Json:
    """What an ADK event has put in state that is its own text, as `output_key` does."""
    delta, said = dig(_actions(message), "state_delta"), message.text.replace("\n", "")
    if not (said and isinstance(delta, dict)):
        return {}
    kinds = (dict, list) if isinstance(from_json(message.text), dict | list) else ()
    was_edited = message.usage_stale and message.role == "assistant"  # Then any text may be it.
    return {
        key: value
        for key, value in delta.items()
        if isinstance(value, kinds)
        or (isinstance(value, str) and (was_edited or value.replace("\n", "") == said))
    }


def _without_arguments(value: Any, call_ids: list[str]) -> Any:
    """Pydantic AI's record repeats each call that waits for an approval or a result."""
    if isinstance(value, list):
        return [_without_arguments(item, call_ids) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("tool_call_id") in call_ids:
        return value | {"args": "{}", "provider_details": None}
    kept = {key: _without_arguments(item, call_ids) for key, item in value.items()}
    for name in ("validated_args", "metadata"):
        if isinstance(by_call := kept.get(name), dict):
            kept[name] = without(by_call, *call_ids)
    return kept
