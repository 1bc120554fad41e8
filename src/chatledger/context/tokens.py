"""A cautious guess at a message's tokens, without a tokenizer."""

import base64
import string
from typing import Any

from chatledger.context import pdf
from chatledger.models import (
    AudioPart,
    ChatMessage,
    ContentPart,
    FilePart,
    OpaquePart,
    ReasoningPart,
    TextPart,
)
from chatledger.models.encoded import PDF, bare_type, shown_type

_PER_MESSAGE = 4
_PER_CALL = 8
_IMAGE = 1600
_LEAST_FOR_MEDIA = 3000
_UNREAD_PAGE = 1400  # The text of a dense page.
_LARGEST_READ_PDF = 48 * 2**20  # As base64.

# Each turn counts a PDF again. The key is its hash, so that the file is not kept alive.
_PDF_TOKENS: dict[int, int] = {}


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
_CLASSES = bytes.maketrans((string.digits + string.ascii_lowercase).encode(), b"0" * 10 + b"a" * 26)


def estimate_tokens(message: ChatMessage) -> int:
    """Guess high at what a message costs in a request. Media count as media, not as base64.

    An image is 1,600 tokens, and a PDF that for each page, with its text. Other media, and a file
    whose size is not known, are at least 3,000. Against Mistral's Tekken tokenizer, the guess was
    1.75 times the count for English, 1.84 for Python, 1.11 for JSON of numbers, and 0.89 for hex
    digits with spaces.
    """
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
        tokens += _IMAGE * len(message.drawn_images)
        if not message.parts and message.holds_summary:
            tokens += _json(message.unread_parts)
    return tokens + _text("".join(texts))


def _text(text: str) -> int:
    encoded = text.encode(errors="replace")
    eighths = int.from_bytes(encoded.translate(_WEIGHTS)).bit_count()
    # A space ahead of a digit is a token of its own, and so is a letter that stands alone.
    classes = encoded.translate(_CLASSES)
    numbers = classes.count(b" 0") if b"0" in classes else 0
    return (eighths + 7 * numbers + 8 * classes.count(b" a ") + 7) // 8


def _part(part: ContentPart) -> int:
    if isinstance(part, TextPart):
        return _text(part.text)
    if isinstance(part, ReasoningPart):
        # The text may be a digest of longer reasoning that the signature holds, encrypted.
        return max(_text(part.text), len(part.signature) // 4)
    if isinstance(part, OpaquePart):
        return _json(part.data)
    return _media(part) if isinstance(part, AudioPart | FilePart) else _IMAGE


def _media(part: AudioPart | FilePart) -> int:
    mime_type, length = bare_type(part.mime_type), len(part.data) or part.size * 4 // 3
    if PDF in (mime_type, shown_type(part.data)):
        return _pdf(part.data, length)
    if length and (mime_type.startswith("text/") or mime_type.endswith(("json", "xml"))):
        return length // 2
    return max(_LEAST_FOR_MEDIA, length // 100)


def _pdf(data: str, length: int) -> int:
    """Providers charge for a picture of each page, and for its text."""
    if (tokens := _PDF_TOKENS.get(key := hash(data))) is None:
        if len(_PDF_TOKENS) >= 1024:
            _PDF_TOKENS.clear()
        tokens = _PDF_TOKENS[key] = _by_pages(data)
    # A small file is mostly text. What makes one large is pictures, which cost little more.
    return tokens or max(_LEAST_FOR_MEDIA, min(length // 4, 100_000) + length // 100)


def _by_pages(data: str) -> int:
    """0 if the pages cannot be counted."""
    try:
        file = base64.b64decode(data) if len(data) <= _LARGEST_READ_PDF else b""
    except ValueError:
        return 0
    pages, text_bytes, is_whole = pdf.extent(file)
    text = max(text_bytes // 2, 0 if is_whole else pages * _UNREAD_PAGE)
    return pages and pages * _IMAGE + text


def _json(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(_text(name) + _json(item) for name, item in value.items())
    if isinstance(value, list):
        return 1 + sum(map(_json, value))
    text = str(value)
    if text.startswith("data:audio/"):
        return max(_LEAST_FOR_MEDIA, len(text) // 100)
    if (shown := shown_type(text)) == PDF:
        return _pdf(text, len(text))
    return _IMAGE if shown or text.startswith("data:image/") else 1 + _text(text)


def least_tokens(text_bytes: int, part_bytes: int) -> int:
    """The least that `estimate_tokens` gives a message with so large a `content` or `parts`."""
    return text_bytes // 12 + (min(_IMAGE, part_bytes // 100) if part_bytes > 16 * 1024 else 0)
