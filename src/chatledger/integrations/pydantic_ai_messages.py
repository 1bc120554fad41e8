"""Pydantic AI's messages to chatledger's and back, by way of its own JSON.

A response is one message. A request is one for each prompt, speech, summary, result or retry in
it; the first of those holds the request's own fields, and its other parts, such as a change of
tools.
"""

import base64
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, TypeVar, cast

from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage, RunUsage

from chatledger import (
    AudioPart,
    Breakdown,
    ChatMessage,
    ContentPart,
    FilePart,
    FormatError,
    ImageUrlPart,
    Message,
    OpaquePart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
    Usage,
)
from chatledger.integrations.kit import (
    AnyMessage,
    Json,
    Notes,
    Piece,
    Slot,
    answered_calls,
    dollars,
    finish_reason,
    inline,
    is_redacted,
    placed,
    pydantic_ai_breakdown,
    redacted_thinking,
    translated,
)

NAME = "pydantic_ai"
M = TypeVar("M", bound=AnyMessage)

_COUNTS = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cache_read_tokens": "cached_tokens",
    "cache_write_tokens": "cache_write_tokens",
    "output_reasoning_tokens": "reasoning_tokens",
}
_ROLES: Json = {
    "system-prompt": "system",
    "user-prompt": "user",
    "retry-feedback": "user",
    "speech": "user",
    "compaction": "user",
    "tool-return": "tool",
}
_ENDINGS = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_call",
    "filtered": "content_filter",
}
_FILES = (
    *(ai.ImageUrl, ai.AudioUrl, ai.DocumentUrl, ai.VideoUrl),
    *(ai.BinaryContent, ai.BinaryImage, ai.BinaryAudio, ai.UploadedFile),
)
_FILE_CLASSES: dict[str, type] = {kind.__name__: kind for kind in _FILES}
# Subclasses share their base's `kind`, which must give the base.
_FILE_KINDS: dict[str, type] = {kind.kind: kind for kind in reversed(_FILES)}

# These hold anything, and Pydantic AI's JSON forgets their types.
_FREE_FIELDS = ("metadata", "provider_details", "vendor_metadata", "value", "args")
_FORMATS = {"anthropic": "anthropic", "openai": "openai_responses", "google": "gemini"}
_UPLOADS = {name: provider for provider, name in _FORMATS.items()} | {"openai_chat": "openai"}
_REDACTED = "redacted_thinking"


def decode(messages: Iterable[ai.ModelMessage]) -> list[ChatMessage]:
    """Pydantic AI's messages as chatledger's."""
    return [row for rows in decode_groups(messages) for row in rows]


def decode_groups(messages: Iterable[ai.ModelMessage]) -> list[list[ChatMessage]]:
    """The messages that each of Pydantic AI's becomes."""
    notes, decoded = Notes(NAME), []
    for index, message in enumerate(messages):
        with placed(index):
            if not isinstance(message, ai.ModelRequest | ai.ModelResponse):
                raise FormatError("expected a ModelRequest or a ModelResponse")
            dumped = _dump(message)
            if isinstance(message, ai.ModelResponse):
                decoded.append([_decode_response(message, dumped, notes)])
            else:
                decoded.append(_decode_request(message, dumped, notes))
    return decoded


def _dump(message: ai.ModelMessage) -> Json:
    unknown: list[object] = []
    adapter = ai.ModelMessagesTypeAdapter
    dumped: Json = adapter.dump_python([message], mode="json", fallback=unknown.append)[0]
    if unknown:
        raise FormatError(f"a value of type {type(unknown[0]).__name__} cannot be stored")
    return dumped


def usage_of(spent: RequestUsage | RunUsage, breakdown: Breakdown | None) -> Usage:
    counts = {name: max(0, getattr(spent, key)) for key, name in _COUNTS.items()}
    # Pydantic AI's own price leaves an advisor out, and takes a local model for a hosted one.
    is_right = spent.cost is not None and not (
        breakdown and (breakdown.local or breakdown.other_models)
    )
    return Usage(**counts, cost=dollars(str(spent.cost)) if is_right else None, breakdown=breakdown)


def usage_of_reply(reply: ai.ModelResponse) -> Usage:
    """Also of a reply that holds a value which cannot be stored."""
    [dumped] = ai.ModelMessagesTypeAdapter.dump_python(
        [reply], mode="json", fallback=lambda _: None
    )
    return usage_of(reply.usage, pydantic_ai_breakdown(dumped))


def _decode_response(source: ai.ModelResponse, dumped: Json, notes: Notes) -> ChatMessage:
    spent = dumped["usage"]
    usage = usage_of(source.usage, pydantic_ai_breakdown(dumped))
    rest = {key: value for key, value in spent.items() if value and key not in _COUNTS}
    if usage.cost is not None and usage.cost == source.usage.cost:
        rest["cost"] = None  # It is the row's. Without this, that is the store's own price.
    message = ChatMessage(role="assistant", model=source.model_name or "", usage=usage)
    pairs = zip(source.parts, dumped.pop("parts"), strict=True)
    notes.fill(message, [_read_output(part, wire, notes) for part, wire in pairs])
    message.finish_reason = finish_reason(source.finish_reason, message)
    if source.finish_reason == _ENDINGS.get(message.finish_reason):
        del dumped["finish_reason"]
    fields = _remainder_of(source, dumped, model_name="model")
    notes.keep(message, "fields", fields | {"usage": rest})
    return message


def _decode_request(source: ai.ModelRequest, dumped: Json, notes: Notes) -> list[ChatMessage]:
    messages, silent = [], []
    for place, (part, wire) in enumerate(zip(source.parts, dumped.pop("parts"), strict=True)):
        role = _ROLES.get(wire["part_kind"])
        if not role or (isinstance(part, ai.CompactionPart) and not part.content):
            silent.append([place, _remainder_of(part, wire)])
        elif isinstance(part, ai.SpeechPart):
            messages.append(_decode_speech(part, wire, notes))
        else:
            messages.append(_decode_input(part, wire, role, notes))
    messages = messages or [ChatMessage(role="system")]
    notes.keep(messages[0], "fields", _remainder_of(source, dumped) | {"parts": silent})
    return messages


def _decode_speech(source: ai.SpeechPart, dumped: Json, notes: Notes) -> ChatMessage:
    message = ChatMessage(role="user")
    said = (source.transcript, source.audio)
    notes.fill(message, [_read_value(value, notes) for value in said if value is not None])
    del dumped["transcript"], dumped["audio"]
    notes.keep(message, "part", _remainder_of(source, dumped))
    return message


def _decode_input(source: Any, dumped: Json, role: Role, notes: Notes) -> ChatMessage:
    message = ChatMessage(role=role)
    content, dumped_content = source.content, dumped.pop("content")
    if message.role == "tool":
        message.name, message.tool_call_id = dumped.pop("tool_name"), dumped.pop("tool_call_id")
        message.is_error = dumped["outcome"] in ai.ERROR_OUTCOMES
    if isinstance(content, str):
        message.content = content
    elif isinstance(source, ai.UserPromptPart):
        pairs = zip(content, dumped_content, strict=True)
        notes.fill(message, [_read_prompt_item(item, wire, notes) for item, wire in pairs])
        notes.add(message, list=True)
    elif isinstance(content, list) and any(isinstance(item, _FILES) for item in content):
        notes.fill(message, [_read_value(item, notes) for item in content])
        notes.add(message, list=True)
    else:
        notes.fill(message, [_read_value(content, notes)])
    notes.keep(message, "part", _remainder_of(source, dumped))
    return message


def encode(messages: Iterable[AnyMessage], *, types: Iterable[type] = ()) -> list[ai.ModelMessage]:
    """Messages from anywhere as Pydantic AI's. Those from `decode` come back equal.

    `types` lists the pydantic models, dataclasses and enums to rebuild, as in tools' results.
    """
    return [encoded for _, encoded in encode_groups(messages, types=types)]


def encode_groups(
    messages: Iterable[M], *, types: Iterable[type] = ()
) -> list[tuple[list[M], ai.ModelMessage]]:
    """Each of the messages that `encode` gives, after those that it was made from."""
    notes = Notes(NAME, [*_FILES, *types])
    groups: list[tuple[int, list[M]]] = []
    for index, message in enumerate(_with_named_results(messages)):
        with placed(index):
            alone = message.role == "assistant" or "fields" in notes.of(message)
            if alone or not groups or groups[-1][1][0].role == "assistant":
                groups.append((index, []))
            groups[-1][1].append(message)
    encoded: list[tuple[list[M], ai.ModelMessage]] = []
    for index, group in groups:
        with placed(index):
            if group[0].role == "assistant":
                encoded += [(group, reply) for reply in _encode_response(group[0], notes)]
            else:
                encoded += [(group, request) for request in _encode_request(group, notes)]
    notes.warn()
    return encoded


def _with_named_results(given: Iterable[M]) -> list[M]:
    """Results that were written elsewhere may lack their tool's name or their call's id."""
    messages = list(given)
    # Anything but a message is left for the caller to refuse by its place.
    sound = list(takewhile(lambda message: isinstance(message, AnyMessage), messages))
    unnamed = {
        n for n, m in enumerate(sound) if m.role == "tool" and not (m.name and NAME in m.extras)
    }
    for index, pair in answered_calls(sound if unnamed else []).items():
        if index in unnamed:
            result = messages[index]
            known = {"name": result.name or pair.call.name, "tool_call_id": pair.call.id}
            messages[index] = cast("M", result.model_copy(update=known))
    return messages


def _timestamp(message: AnyMessage) -> Json:
    stored = isinstance(message, Message) and message.created_at
    return {"timestamp": stored / 1000} if stored else {}


def _encode_response(message: AnyMessage, notes: Notes) -> list[ai.ModelMessage]:
    if notes.is_plain(message):
        parts = [{"part_kind": "text", "content": message.content}]
    else:
        parts = [part for piece in notes.pieces(message) for part in _write_output(piece, notes)]
    fields = notes.kept(message, "fields")
    if not fields:
        if not parts:
            return []
        fields = {"kind": "response", "model_name": message.model or None, **_timestamp(message)}
        fields["usage"] = {"cost": None}
    usage = (message.usage if isinstance(message, ChatMessage) else message) or Usage()
    # What the notes say comes first: release 0.1.0 had no columns for some of it.
    spent = {key: getattr(usage, name) for key, name in _COUNTS.items()} | fields.get("usage", {})
    if spent.get("cost", 0) is None:
        spent["cost"] = usage.cost
    fields.setdefault("finish_reason", _ENDINGS.get(message.finish_reason))
    fields |= {"parts": parts, "usage": spent}
    return ai.ModelMessagesTypeAdapter.validate_python([fields])


def _encode_request(group: Sequence[AnyMessage], notes: Notes) -> list[ai.ModelMessage]:
    fields = notes.kept(group[0], "fields") or {"kind": "request", "parts": []}
    parts = [part for message in group for part in _encode_input(message, notes)]
    for place, silent in fields["parts"]:
        parts.insert(place, silent)
    if not parts and "fields" not in notes.of(group[0]):
        return []
    encoded = ai.ModelMessagesTypeAdapter.validate_python([fields | {"parts": parts}])
    for part, written in zip(encoded[0].parts, parts, strict=True):
        # Validation makes lists of tuples, a BinaryImage of a BinaryContent, and the like.
        if isinstance(part, ai.ToolReturnPart):
            part.content = written["content"]
        elif isinstance(part, ai.UserPromptPart) and not isinstance(part.content, str):
            pairs = zip(written["content"], part.content, strict=True)
            part.content = [given if isinstance(given, _FILES) else item for given, item in pairs]
    return encoded


def _encode_input(message: AnyMessage, notes: Notes) -> list[Json]:
    values, has_files = [message.content], False
    if not notes.is_plain(message):
        pieces = [piece for piece in notes.pieces(message) if not isinstance(piece, ToolCall)]
        values = [value for piece in pieces for value in _write_value(piece, notes)]
        has_files = not all(isinstance(piece, TextPart) for piece in pieces)
    part = notes.kept(message, "part")
    if not part:
        if notes.of(message).get("voiced") or (not values and message.role != "tool"):
            return []
        kinds = {"user": "user-prompt", "tool": "tool-return"}
        part = {"part_kind": kinds.get(message.role, "system-prompt"), **_timestamp(message)}
    if part["part_kind"] == "speech":
        audio = next((value for value in values if isinstance(value, ai.BinaryContent)), None)
        has_text = any(isinstance(value, str) for value in values)
        return [part | {"transcript": message.text if has_text else None, "audio": audio}]
    if message.role == "tool":
        part["tool_name"] = message.name
        part["tool_call_id"] = message.tool_call_id
        part.setdefault("outcome", "failed" if message.is_error else "success")
    is_prompt_with_files = has_files and part["part_kind"] == "user-prompt"
    if part["part_kind"] in ("system-prompt", "compaction"):
        part["content"] = message.text
    elif notes.of(message).get("list") or len(values) > 1 or is_prompt_with_files:
        part["content"] = values
    else:
        part["content"] = values[0] if values else ""
    return [part]


# Parts


def _remainder_of(source: Any, dumped: Json, **slots: str) -> Json:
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


def _read_value(value: Any, notes: Notes) -> ContentPart:
    """A string, a file, or any other value, which is stored as the JSON that a model reads."""
    if isinstance(value, _FILES):
        part, rest = _read_file(value, ai.tool_return_ta.dump_python(value, mode="json"))
        notes.keep(part, "shape", rest)
        notes.add(part, file=type(value).__name__)
        return part
    part = TextPart(text=value if isinstance(value, str) else "")
    if not isinstance(value, str):
        part.text = notes.as_text(part, value)
        notes.add(part, json=True)
    return part


def _read_prompt_item(item: Any, dumped: Any, notes: Notes) -> ContentPart:
    if isinstance(item, (str, *_FILES)):
        return _read_value(item, notes)
    if not isinstance(item, ai.TextContent):
        return notes.opaque(dumped)
    part = TextPart(text=item.content)
    notes.keep(part, "shape", _remainder_of(item, dumped, content="text"))
    return part


def _read_file(file: Any, dumped: Json) -> tuple[ContentPart, Json]:
    mime_type = dumped.get("media_type") or ""
    part: ContentPart
    if isinstance(file, ai.BinaryContent):
        part = inline(base64.b64encode(file.data).decode(), mime_type)
        return part, _remainder_of(file, dumped, data="bytes", media_type="mime_type")
    if isinstance(file, ai.UploadedFile):
        provider = _format(file.provider_name)
        part = FilePart(file_id=file.file_id, provider=provider, mime_type=mime_type)
    elif isinstance(file, ai.ImageUrl):
        part = ImageUrlPart(url=file.url)
    else:
        kind = AudioPart if isinstance(file, ai.AudioUrl) else FilePart
        part = kind(url=file.url, mime_type=mime_type)
    return part, _remainder_of(file, dumped, url="url", file_id="file_id")


def _write_value(part: ContentPart, notes: Notes) -> Any:
    """The inverse of reading a value or a prompt item, as a list: empty if the part is lost."""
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


def _read_output(source: ai.ModelResponsePart, dumped: Json, notes: Notes) -> Piece:
    """A part of a response."""
    piece: Piece
    match source:
        case ai.TextPart():
            piece = TextPart(text=source.content)
            rest = _remainder_of(source, dumped, content="text")
        case ai.SpeechPart(transcript=str(text)):
            piece, rest = TextPart(text=text), _remainder_of(source, dumped, transcript="text")
        case ai.ThinkingPart():
            piece = _read_thinking(source)
            rest = _remainder_of(source, dumped, content="text", signature="signature")
        case ai.FilePart():
            piece, content = _read_file(source.content, dumped["content"])
            rest = _remainder_of(source, dumped) | {"content": content}
        case ai.ToolCallPart():
            piece = ToolCall(id=source.tool_call_id, name=source.tool_name)
            if isinstance(source.args, str | None):
                piece.arguments, slot = "{}" if source.args is None else source.args, "arguments"
            else:
                piece.arguments, slot = notes.as_text(piece, source.args), "args"
            rest = _remainder_of(source, dumped, tool_name="name", tool_call_id="id", args=slot)
        case _:
            return notes.opaque(_remainder_of(source, dumped))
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


def _write_output(piece: Piece, notes: Notes) -> list[Json]:
    """The inverse of `_read_output`, as a list: empty if the part is lost."""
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
    if isinstance(piece, OpaquePart) and piece.is_summary:
        for format_name in ("anthropic", "openai_responses"):
            if isinstance(native := translated(piece, format_name), OpaquePart):
                return [_compaction(format_name, native.data)]
    notes.lose(piece)
    return []


def _compaction(format_name: str, block: Json) -> Json:
    part = {key: block.get(key) for key in ("id", "content", "encrypted_content")}
    details = {"signature": block["signature"]} if "signature" in block else None
    provider = {"provider_name": _UPLOADS[format_name], "provider_details": details}
    return {"part_kind": "compaction", **part, **provider}
