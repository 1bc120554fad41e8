"""Reads the notes of the frameworks' adapters, and what gateways add in any format.

A stored row must mean the same in a process that imports no adapter, so its readers are here.
"""

from copy import deepcopy
from typing import Any

from chatledger.formats.gemini import sources_of
from chatledger.formats.shared.notes import text_spans
from chatledger.formats.shared.wire import Json, child, count, string
from chatledger.models import ContentPart, Source, TextPart
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import AnyMessage, sums_up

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
        for citation in _objects(dig(noted, "shape", 0, "citations")):
            anchor = child(citation, "anchor")
            first = min(stop, start + count(anchor, "start"))
            last = min(stop, start + count(anchor, "end")) if anchor else stop
            sources += (
                Source(url=string(one, "url"), title=string(one, "title"), span=(first, last))
                for one in _objects(citation.get("sources"))
            )
    return sources


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


@tells("sources")
def _langchain_citations(message: AnyMessage) -> list[Source]:
    """A text block's: in LangChain's standard form, or in OpenAI's or Anthropic's."""
    sources: list[Source] = []
    for start, stop, noted in text_spans(message, "langchain"):
        cited = dig(noted, "shape", 0, "annotations") or dig(noted, "shape", 0, "citations")
        for one in _objects(cited):
            if one.get("type") != "non_standard_annotation":
                first, last, span = one.get("start_index"), one.get("end_index"), (start, stop)
                if isinstance(first, int) and isinstance(last, int) and 0 <= first <= last:
                    span = min(start + first, stop), min(start + last, stop)
                names = (string(one, key) for key in ("title", "document_title", "filename"))
                title = next(filter(None, names), "")
                sources.append(Source(url=string(one, "url"), title=title, span=span))
    return sources
