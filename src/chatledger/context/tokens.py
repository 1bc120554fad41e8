"""Summaries that a provider or a framework wrote into the conversation: their "compactions".

A cautious guess at a message's tokens, without a tokenizer.
"""

import string
from typing import Any

from chatledger.context.pairing import dig, drawn_images, unread_parts
from chatledger.models import (
    AudioPart,
    ChatMessage,
    ContentPart,
    FilePart,
    Message,
    OpaquePart,
    ReasoningPart,
    TextPart,
)


def is_summary(part: ContentPart) -> bool:
    return part.type == "opaque" and _sums_up(part.data)


def holds_summary(message: ChatMessage | Message) -> bool:
    """Whether a message has a summary of what came before it."""
    if message.parts and any(map(is_summary, message.parts)):
        return True
    if "pydantic_ai" not in message.extras:
        return False
    kind = dig(message.extras, "pydantic_ai", "part", 0, "part_kind")
    return kind == "compaction" or any(map(_sums_up, unread_parts(message)))


def summary_alone(message: ChatMessage) -> ChatMessage:
    """What is sent of a message that holds a summary, once the rest of its turn has been cut."""
    parts = list(filter(is_summary, message.parts))
    if not parts:
        return message
    bare = {"content": "", "reasoning_content": "", "parts": parts[-1:], "tool_calls": []}
    return message.model_copy(update=bare)


def _sums_up(block: Any) -> bool:
    """A compaction that failed has no content, and stands for nothing."""
    kind = dig(block, "type") or dig(block, "part_kind")
    return kind == "compaction" and bool(block.get("content") or block.get("encrypted_content"))


_PER_MESSAGE = 4
_PER_CALL = 8
_IMAGE = 1600
_LEAST_FOR_MEDIA = 3000
_IMAGE_STARTS = ("data:image/", "iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")


def _eighths_of_a_token(byte: int) -> int:
    if byte >= 0xE0:  # The first of three or four bytes: CJK, Indic scripts, emoji.
        return 8
    if byte >= 0x80:
        return 4 if byte >= 0xC0 else 6
    if chr(byte) in string.ascii_lowercase:
        return 3
    return 1 if chr(byte) == " " else 8


# Each byte maps to one with as many bits set as it weighs, so a bit count sums a text in C.
_WEIGHTS = bytes((1 << _eighths_of_a_token(byte)) - 1 for byte in range(256))


def estimate_tokens(message: ChatMessage) -> int:
    """Guess high at what a message costs in a request. Media count as media, not as base64."""
    tokens = _PER_MESSAGE
    texts = [message.name, message.tool_call_id]
    has_text = has_reasoning = False
    for part in message.parts:
        tokens += _part(part)
        has_text = has_text or isinstance(part, TextPart)
        has_reasoning = has_reasoning or isinstance(part, ReasoningPart)
    if not has_text:
        texts.append(message.content)
    if not has_reasoning:
        texts.append(message.reasoning_content)
    for call in message.tool_calls:
        tokens += _PER_CALL
        texts += call.id, call.name, call.arguments
    if message.extras:
        tokens += _IMAGE * len(drawn_images(message))
        tokens += (
            _json(unread_parts(message)) if not message.parts and holds_summary(message) else 0
        )
    return tokens + _text("".join(texts))


def _text(text: str) -> int:
    weights = text.encode(errors="replace").translate(_WEIGHTS)
    return (int.from_bytes(weights).bit_count() + 7) // 8


def _part(part: ContentPart) -> int:
    if isinstance(part, TextPart):
        return _text(part.text)
    if isinstance(part, ReasoningPart):
        # The text may be a digest of longer reasoning that the signature holds, encrypted.
        return max(_text(part.text), len(part.signature) // 4)
    if isinstance(part, OpaquePart):
        return _json(part.data)
    if isinstance(part, FilePart) and _is_text(part.mime_type) and part.data:
        return len(part.data) // 2
    if isinstance(part, AudioPart | FilePart):
        return max(_LEAST_FOR_MEDIA, len(part.data) // 100)
    return _IMAGE


def _is_text(mime_type: str) -> bool:
    return mime_type.startswith("text/") or mime_type.endswith(("json", "xml"))


def _json(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(_text(name) + _json(item) for name, item in value.items())
    if isinstance(value, list):
        return 1 + sum(map(_json, value))
    text = str(value)
    if text.startswith("data:audio/"):
        return max(_LEAST_FOR_MEDIA, len(text) // 100)
    return _IMAGE if text.startswith(_IMAGE_STARTS) else 1 + _text(text)


def least_tokens(text_bytes: int, part_bytes: int) -> int:
    """The least that `estimate_tokens` gives a message with so large a `content` or `parts`."""
    return text_bytes // 12 + (min(_IMAGE, part_bytes // 100) if part_bytes > 16 * 1024 else 0)
