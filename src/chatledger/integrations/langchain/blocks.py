"""Content blocks: LangChain's standard ones, and the providers' own that it passes through."""

import re
from typing import Any

from chatledger import (
    AudioPart,
    ContentPart,
    FilePart,
    ImagePart,
    ImageUrlPart,
    ReasoningPart,
    TextPart,
)
from chatledger.formats.shared.media import inline, translated
from chatledger.formats.shared.wire import Json
from chatledger.integrations.shared.notes import Notes, is_redacted, redacted_thinking
from chatledger.integrations.shared.tags import Slot

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "redacted_thinking", "reasoning_content")
_IMAGES = ("image", "image_url", "input_image")
_MEDIA = (*_IMAGES, "audio", "input_audio", "video", "file", "input_file", "document", "media")
_SIGNERS = {
    "anthropic": "anthropic",
    "openai": "openai_responses",
    "google_genai": "gemini",
    "google_vertexai": "gemini",
}
_DATA_URL = re.compile(r"data:([^,]+);base64,(.+)", re.DOTALL)


def read_block(block: Any, role: str, provider: str, notes: Notes) -> ContentPart:
    """A block of a message's `content`. `provider` is LangChain's name for who wrote it."""
    if isinstance(block, str):
        part: ContentPart = TextPart(text=block)
        notes.keep(part, "shape", Slot("text"))
        return part
    rest, kind = dict(block), block.get("type")
    if kind in _TEXT:
        part = TextPart(text=_take(rest, "text", "text", "refusal"))
    elif kind in _REASONING:
        part = _read_reasoning(rest, provider, notes)
    elif kind in (*_MEDIA, "text-plain") and (media := _read_media(rest)):
        part = media
    else:
        return notes.opaque(block)
    if block != _usual_block(part, role):
        notes.keep(part, "shape", rest)
    return part


def _take(rest: Json, slot: str, *paths: str) -> str:
    """The first string at one of these dotted paths, which a slot replaces."""
    for path in paths:
        key, _, deeper = path.partition(".")
        value = rest.get(key)
        if deeper and isinstance(value, dict):
            inner = dict(value)
            if found := _take(inner, slot, deeper):
                rest[key] = inner
                return found
        elif not deeper and isinstance(value, str):
            rest[key] = Slot(slot)
            return value
    return ""


def _read_reasoning(rest: Json, provider: str, notes: Notes) -> ReasoningPart:
    if rest["type"] == "redacted_thinking":
        return redacted_thinking(_take(rest, "signature", "data"))
    usual_signer = "" if rest["type"] == "reasoning" else "anthropic"
    part = ReasoningPart(
        text=_take(rest, "text", "reasoning", "thinking", "reasoning_content.text"),
        signature=_take(
            rest,
            "signature",
            *("signature", "extras.signature", "reasoning_content.signature"),
            *("encrypted_content", "extras.encrypted_content"),
        ),
        provider=_SIGNERS.get(provider, usual_signer),
    )
    if not part.text and isinstance(rest.get("summary"), list):
        summary = rest["summary"] = [dict(entry) for entry in rest["summary"]]
        texts = [_take(entry, f"line {index}", "text") for index, entry in enumerate(summary)]
        part.text = "\n".join(texts)
        notes.add(part, lengths=[len(text) for text in texts[:-1]])
    return part


def _read_media(rest: Json) -> ContentPart | None:
    if isinstance(source := rest.get("source"), dict) and source.get("type") == "text":
        return None
    if isinstance(rest.get("text"), str):
        return TextPart(text=_take(rest, "text", "text"))
    is_image = rest["type"] in _IMAGES
    mime_type = _take(rest, "mime_type", "mime_type", "source.media_type")
    data = _take(rest, "data", "base64", "data", "source.data", "input_audio.data")
    places = "url", "image_url", "image_url.url", "source.url", "file_data", "file.file_data"
    url = _take(dict(rest), "url", *places)
    if not data and (match := _DATA_URL.fullmatch(url)) and mime_type in ("", match[1]):
        _take(rest, "data_url", *places)
        mime_type, data = match.groups()
    if rest["type"] == "input_audio" and data:
        mime_type = f"audio/{rest['input_audio'].get('format')}"
    part: ContentPart
    if data:
        part = inline(data, mime_type)
    elif url and is_image:
        part = ImageUrlPart(url=_take(rest, "url", *places))
        if mime_type:  # It has no field here.
            rest["mime_type"] = mime_type
    elif url:
        kind = AudioPart if rest["type"] == "audio" else FilePart
        part = kind(url=_take(rest, "url", *places), mime_type=mime_type)
    elif file_id := _take(rest, "file_id", "file_id", "source.file_id", "file.file_id"):
        part = FilePart(file_id=file_id, mime_type=mime_type or "image/*" * is_image)
    else:
        return None
    return _with_details(part, rest)


def _with_details(part: ContentPart, rest: Json) -> ContentPart:
    if isinstance(part, FilePart):
        part.filename = _take(rest, "filename", "filename", "extras.filename", "file.filename")
    elif isinstance(part, ImagePart | ImageUrlPart):
        part.detail = _take(rest, "detail", "detail", "extras.detail", "image_url.detail")
    return part


def write_block(part: ContentPart, role: str, notes: Notes) -> Any:
    """A part's block, or None where it has none that a provider would take."""
    block = notes.block(part)
    if block is None and part.type == "opaque":
        part = translated(part, notes.name) or part
    if block is None and (block := _usual_block(part, role)) is None:
        notes.lose(part)
    return block


def _usual_block(part: ContentPart, role: str) -> Json | None:
    match part:
        case TextPart():
            return {"type": "text", "text": part.text}
        case ReasoningPart(provider="anthropic") if is_redacted(part):
            return {"type": "redacted_thinking", "data": part.signature}
        case ReasoningPart(provider="anthropic") if part.signature:
            return {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case ImagePart() | ImageUrlPart() | AudioPart() | FilePart() if role in ("user", "tool"):
            return _media_block(vars(part))
    return None


def _media_block(fields: Json) -> Json | None:
    names = {"data": "base64", "url": "url", "file_id": "file_id"}
    block = {key: fields[name] for name, key in names.items() if fields.get(name)}
    if not block:
        return None
    mime_type = fields.get("mime_type", "")
    kind = mime_type.partition("/")[0] or fields["type"].removesuffix("_url")
    block["type"] = kind if kind in ("image", "audio", "video") else "file"
    if mime_type and "*" not in mime_type:
        block["mime_type"] = mime_type
    if extras := {name: fields[name] for name in ("detail", "filename") if fields.get(name)}:
        block["extras"] = extras
    return block
