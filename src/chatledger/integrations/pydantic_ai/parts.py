"""The parts of Pydantic AI's messages, read from and written as its own JSON."""

import base64
from typing import Any

from pydantic_ai import messages as ai

from chatledger import (
    AudioPart,
    ContentPart,
    FilePart,
    ImageUrlPart,
    OpaquePart,
    ReasoningPart,
    TextPart,
    ToolCall,
)
from chatledger.context.tokens import is_summary
from chatledger.formats.shared.media import inline, native_summary
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.wire import Json
from chatledger.integrations.kit import Notes, Slot, is_redacted, redacted_thinking

FILES = (
    *(ai.ImageUrl, ai.AudioUrl, ai.DocumentUrl, ai.VideoUrl),
    *(ai.BinaryContent, ai.BinaryImage, ai.BinaryAudio, ai.UploadedFile),
)
_FILE_CLASSES: dict[str, type] = {kind.__name__: kind for kind in FILES}
# Subclasses share their base's `kind`, which must give the base.
_FILE_KINDS: dict[str, type] = {kind.kind: kind for kind in reversed(FILES)}

# These hold anything, and Pydantic AI's JSON forgets their types.
_FREE_FIELDS = ("metadata", "provider_details", "vendor_metadata", "value", "args")
_FORMATS = {"anthropic": "anthropic", "openai": "openai_responses", "google": "gemini"}
_UPLOADS = {name: provider for provider, name in _FORMATS.items()} | {"openai_chat": "openai"}
_REDACTED = "redacted_thinking"


def remainder_of(source: Any, dumped: Json, **slots: str) -> Json:
    """An object's JSON without what is None by default, and with these keys made slots."""
    rest = {
        key: getattr(source, key, value) if key in _FREE_FIELDS else value
        for key, value in dumped.items()
        if value is not None or getattr(type(source), key, ...) is not None
    }
    rest.pop("content_file_digests", None)
    return rest | {key: Slot(slot) for key, slot in slots.items() if key in rest}


def _format(provider_name: str | None) -> str:
    return _FORMATS.get((provider_name or "").partition("-")[0], "")


def read_value(value: Any, notes: Notes) -> ContentPart:
    """A string, a file, or any other value, which is stored as the JSON that a model reads."""
    if isinstance(value, FILES):
        part, rest = _read_file(value, ai.tool_return_ta.dump_python(value, mode="json"))
        notes.keep(part, "shape", rest)
        notes.add(part, file=type(value).__name__)
        return part
    part = TextPart(text=value if isinstance(value, str) else "")
    if not isinstance(value, str):
        part.text = notes.as_text(part, value)
        notes.add(part, json=True)
    return part


def read_prompt_item(item: Any, dumped: Any, notes: Notes) -> ContentPart:
    if isinstance(item, (str, *FILES)):
        return read_value(item, notes)
    if not isinstance(item, ai.TextContent):
        return notes.opaque(dumped)
    part = TextPart(text=item.content)
    notes.keep(part, "shape", remainder_of(item, dumped, content="text"))
    return part


def _read_file(file: Any, dumped: Json) -> tuple[ContentPart, Json]:
    mime_type = dumped.get("media_type") or ""
    part: ContentPart
    if isinstance(file, ai.BinaryContent):
        part = inline(base64.b64encode(file.data).decode(), mime_type)
        return part, remainder_of(file, dumped, data="bytes", media_type="mime_type")
    if isinstance(file, ai.UploadedFile):
        provider = _format(file.provider_name)
        part = FilePart(file_id=file.file_id, provider=provider, mime_type=mime_type)
    elif isinstance(file, ai.ImageUrl):
        part = ImageUrlPart(url=file.url)
    else:
        kind = AudioPart if isinstance(file, ai.AudioUrl) else FilePart
        part = kind(url=file.url, mime_type=mime_type)
    return part, remainder_of(file, dumped, url="url", file_id="file_id")


def write_value(part: ContentPart, notes: Notes) -> Any:
    """The inverse of `read_value` and `read_prompt_item`, as a list: empty if the part is lost."""
    if rest := notes.block(part):
        if given := _FILE_CLASSES.get(notes.of(part).get("file", "")):
            return [given(**rest)]
        return [_file(rest) if "file" in notes.of(part) else rest]
    if isinstance(part, TextPart):
        return [notes.from_text(part, part.text) if notes.of(part).get("json") else part.text]
    if file := _usual_file(vars(part)):
        return [file]
    notes.lose(part)
    return []


def _file(rest: Json) -> Any:
    file = _FILE_KINDS[rest["kind"]](**rest)
    return ai.BinaryContent.narrow_type(file) if isinstance(file, ai.BinaryContent) else file


def _usual_file(fields: Json) -> Any:
    mime_type = fields.get("mime_type") or None
    if fields["type"] == "opaque":
        return None
    if fields.get("data") and mime_type:
        data = base64.b64decode(fields["data"])
        return _file({"kind": "binary", "data": data, "media_type": mime_type})
    if fields.get("url"):
        family = (mime_type or fields["type"].removesuffix("_url")).partition("/")[0]
        family = family if family in ("image", "audio", "video") else "document"
        return _file({"kind": f"{family}-url", "url": fields["url"], "media_type": mime_type})
    if fields.get("file_id") and (provider := _UPLOADS.get(fields["provider"])):
        upload = {"file_id": fields["file_id"], "provider_name": provider, "media_type": mime_type}
        return _file({"kind": "uploaded-file", **upload})
    return None


def read_output(source: ai.ModelResponsePart, dumped: Json, notes: Notes) -> Piece:
    """A part of a response."""
    piece: Piece
    match source:
        case ai.TextPart():
            piece, rest = (
                TextPart(text=source.content),
                remainder_of(source, dumped, content="text"),
            )
        case ai.SpeechPart(transcript=str(text)):
            piece, rest = TextPart(text=text), remainder_of(source, dumped, transcript="text")
        case ai.ThinkingPart():
            piece = _read_thinking(source)
            rest = remainder_of(source, dumped, content="text", signature="signature")
        case ai.FilePart():
            piece, content = _read_file(source.content, dumped["content"])
            rest = remainder_of(source, dumped) | {"content": content}
        case ai.ToolCallPart():
            piece = ToolCall(id=source.tool_call_id, name=source.tool_name)
            is_text = isinstance(source.args, str | None)
            piece.arguments = (
                str(source.args or "") if is_text else notes.as_text(piece, source.args)
            )
            if source.args is None:
                piece.arguments = "{}"
            slot = "arguments" if is_text else "args"
            rest = remainder_of(source, dumped, tool_name="name", tool_call_id="id", args=slot)
        case _:
            return notes.opaque(remainder_of(source, dumped))
    if rest != _usual_remainder(piece):
        notes.keep(piece, "shape", rest)
    return piece


def _read_thinking(source: ai.ThinkingPart) -> ReasoningPart:
    provider, signature = _format(source.provider_name), source.signature or ""
    if (provider, source.id, source.content) == ("anthropic", _REDACTED, ""):
        return redacted_thinking(signature)
    return ReasoningPart(text=source.content, signature=signature, provider=provider)


def _usual_remainder(piece: Piece) -> Json | None:
    match piece:
        case TextPart():
            return {"part_kind": "text", "content": Slot("text")}
        case ToolCall():
            names = {"tool_name": Slot("name"), "tool_call_id": Slot("id")}
            return {"part_kind": "tool-call", "args": Slot("arguments"), **names}
        case ReasoningPart(provider="anthropic") if piece.signature:
            rest = {"content": Slot("text"), "signature": Slot("signature")}
            redacted = {"id": _REDACTED} if is_redacted(piece) else {}
            return {"part_kind": "thinking", "provider_name": "anthropic", **rest, **redacted}
    return None


def write_output(piece: Piece, notes: Notes) -> list[Json]:
    """The inverse of `read_output`, as a list: empty if the part is lost."""
    if isinstance(piece, ToolCall):
        written = notes.kept(piece, "shape")
        if written and "args" not in written and piece.arguments != "{}":
            written["args"] = piece.arguments
    else:
        written = notes.block(piece)
    if written:
        return [written]
    if rest := _usual_remainder(piece):
        fields = vars(piece)
        return [{key: fields[v.name] if isinstance(v, Slot) else v for key, v in rest.items()}]
    assert not isinstance(piece, ToolCall)
    if isinstance(piece, OpaquePart) and is_summary(piece):
        return [_compaction(*native_summary(piece))]
    notes.lose(piece)
    return []


def _compaction(format_name: str, block: Json) -> Json:
    part = {key: block.get(key) for key in ("id", "content", "encrypted_content")}
    details = {"signature": block["signature"]} if "signature" in block else None
    provider = {"provider_name": _UPLOADS[format_name], "provider_details": details}
    return {"part_kind": "compaction", **part, **provider}
