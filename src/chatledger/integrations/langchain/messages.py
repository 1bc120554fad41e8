"""LangChain's messages to chatledger's and back, one for one."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, cast

from langchain_core import messages as lc
from langchain_core.documents import Document

from chatledger import (
    AudioPart,
    ChatMessage,
    ContentPart,
    FilePart,
    FormatError,
    ImagePart,
    ImageUrlPart,
    ReasoningPart,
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
    child,
    count,
    dollars,
    finish_reason,
    inline,
    is_redacted,
    langchain_breakdown,
    parse_data_url,
    placed,
    redacted_thinking,
    responses_ending,
    stated_cost,
    to_data_url,
    translated,
)

_NAME = "langchain"
_CLASSES: dict[str, type[lc.BaseMessage]] = {
    "system": lc.SystemMessage,
    "human": lc.HumanMessage,
    "ai": lc.AIMessage,
    "tool": lc.ToolMessage,
    "function": lc.FunctionMessage,
    "chat": lc.ChatMessage,
}
_TYPES = {"system": "system", "developer": "system", "user": "human", "assistant": "ai"}
_ROLES = {
    "system": "system",
    "human": "user",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}
_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_DEVELOPER = {"__openai_role__": "developer"}
_LEGAL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


def decode(messages: Iterable[lc.MessageLikeRepresentation]) -> list[ChatMessage]:
    """LangChain's messages, or anything that it takes for one, as chatledger's."""
    if isinstance(messages, str | dict | lc.BaseMessage):
        raise FormatError("decode takes a list of messages")
    notes, decoded = Notes(_NAME), []
    for index, given in enumerate(messages):
        with placed(index):
            [message] = lc.convert_to_messages([given])
            decoded.append(_decode(lc.message_chunk_to_message(message), notes))
    return decoded


def encode(messages: Iterable[AnyMessage], *, types: Iterable[type] = ()) -> list[lc.AnyMessage]:
    """Messages from anywhere as LangChain's. Those from `decode` come back equal.

    `types` lists the pydantic models, dataclasses and enums to rebuild, as in artifacts.
    """
    notes = Notes(_NAME, [Document, *types])
    encoded: list[Any] = []
    for index, message in enumerate(messages):
        with placed(index):
            encoded.append(_encode(message, notes))
    notes.warn()
    return encoded


def outcome_of(reply: lc.BaseMessage) -> ChatMessage:
    """A reply's model and usage, whether or not what it says could be stored."""
    metadata = reply.response_metadata
    model = metadata.get("model") or metadata.get("model_name")
    outcome = ChatMessage(role="assistant", model=model if isinstance(model, str) else "")
    _read_outcome(outcome, reply)
    return outcome


def _role(fields: Json) -> Any:
    if fields["type"] not in _CLASSES:
        raise FormatError(f"a message of type {fields['type']!r} is not part of a conversation")
    if fields["type"] == "chat":
        return fields["role"] if fields["role"] in _TYPES else _ROLES.get(fields["role"], "user")
    is_developer = fields["additional_kwargs"].get("__openai_role__") == "developer"
    return "developer" if is_developer and fields["type"] == "system" else _ROLES[fields["type"]]


def _decode(source: lc.BaseMessage, notes: Notes) -> ChatMessage:
    fields = dict(source)
    kwargs = fields["additional_kwargs"] = dict(source.additional_kwargs)
    metadata = fields["response_metadata"] = dict(source.response_metadata)
    message = ChatMessage(role=_role(fields))
    calls = _read_calls(fields, notes) if isinstance(source, lc.AIMessage) else []

    pieces: list[Piece] = []
    if isinstance(content := fields.pop("content"), str):
        pieces += [TextPart(text=content)] if content else []
    else:
        notes.add(message, list=True)
        provider = str(metadata.get("model_provider"))
        for block in content:
            claimed = _claim_block(block, calls, notes)
            pieces += claimed or [_read_block(block, message.role, provider, notes)]
    notes.fill(message, pieces + list(calls))

    if source.name:
        message.name = fields.pop("name")
    if isinstance(source, lc.ToolMessage):
        message.tool_call_id = fields.pop("tool_call_id")
        message.is_error = fields.pop("status") == "error"
    for holder, key, name in (
        (kwargs, "reasoning_content", "reasoning_content"),
        (metadata, "model", "model"),
        (metadata, "model_name", "model"),
    ):
        if isinstance(value := holder.get(key), str) and not getattr(message, name):
            setattr(message, name, value)
            holder[key] = Slot(name)
    if isinstance(source, lc.AIMessage):
        _read_outcome(message, source)
        if source.usage_metadata and source.usage_metadata == _usage_metadata(message):
            del fields["usage_metadata"]
    defaults = _blank(type(source))
    rest = {
        key: value
        for key, value in fields.items()
        if key == "type" or not _is_default(value, getattr(defaults, key, ...))
    }
    notes.keep(message, "fields", rest)
    return ChatMessage.model_validate(message)


def _read_outcome(message: ChatMessage, reply: lc.BaseMessage) -> None:
    """Fill the usage and the finish reason, which each provider's package spells its own way."""
    usage, metadata = child(vars(reply), "usage_metadata"), reply.response_metadata
    read, wrote = child(usage, "input_token_details"), child(usage, "output_token_details")
    by_lifetime = sum(count(read, f"ephemeral_{ttl}_input_tokens") for ttl in ("5m", "1h"))
    # A reply from LangChain's cache has a `total_cost` of 0, whatever it cost the first time.
    costs = (
        dollars(usage.get("total_cost")),
        *map(stated_cost, (metadata, child(metadata, "token_usage"))),
    )
    message.usage = Usage(
        prompt_tokens=usage.get("input_tokens", 0),
        completion_tokens=usage.get("output_tokens", 0),
        total_tokens=usage.get("total_tokens", 0),
        cached_tokens=_share(read, "cache_read"),
        reasoning_tokens=_share(wrote, "reasoning"),
        cache_write_tokens=_share(read, "cache_creation") or by_lifetime,
        breakdown=langchain_breakdown(usage, metadata, reply.content),
        cost=next((cost for cost in costs if cost is not None), None),
    )
    ending = next(filter(None, map(metadata.get, _ENDING_KEYS)), responses_ending(metadata))
    message.finish_reason = finish_reason(ending, message)


def _share(details: Json, name: str) -> int:
    """OpenAI's package puts the service tier before a detail's name, as in `flex_cache_read`."""
    return sum(count(details, key) for key in details if str(key).endswith(name))


@lru_cache(256)  # Building it takes as long as the rest of a decode.
def _blank(kind: type[lc.BaseMessage]) -> lc.BaseMessage:
    return kind.model_construct(content="", id=None)


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and not value


def _usage_metadata(message: AnyMessage, *, whole: bool = False) -> Json | None:
    """Unless `whole`, without cache writes and cost, which a message's remainder has if it had."""
    usage = message.usage if isinstance(message, ChatMessage) else message
    if not (usage and usage.total_tokens):
        return None
    metadata: Json = {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    if usage.cached_tokens:
        metadata["input_token_details"] = {"cache_read": usage.cached_tokens}
    if usage.reasoning_tokens:
        metadata["output_token_details"] = {"reasoning": usage.reasoning_tokens}
    if whole and usage.cache_write_tokens:
        metadata.setdefault("input_token_details", {})["cache_creation"] = usage.cache_write_tokens
    if whole and usage.cost is not None:
        metadata["total_cost"] = float(usage.cost)  # As LangChain's cache and LangSmith have it.
    return metadata


def _encode(message: AnyMessage, notes: Notes) -> lc.BaseMessage:
    own = notes.kept(message, "fields")
    fields: Json = {"id": None, **(own or _usual_fields(message))}
    if message.name and (own or _LEGAL_NAME.fullmatch(message.name)):
        fields["name"] = message.name
    if fields["type"] == "tool":
        fields["tool_call_id"] = message.tool_call_id
        fields["status"] = "error" if message.is_error else "success"
    elif fields["type"] == "ai":
        _write_calls(message.tool_calls, fields, notes)
        usage = fields.pop("usage_metadata", None) or _usage_metadata(message, whole=not own)
        reply = lc.AIMessage(content=_content(message, notes), **fields)
        reply.usage_metadata = cast("lc.UsageMetadata", usage)  # Validation drops a cost.
        return reply
    return _CLASSES[fields["type"]](content=_content(message, notes), **fields)


def _usual_fields(message: AnyMessage) -> Json:
    """The fields of a message that LangChain did not write."""
    kwargs = dict(_DEVELOPER) if message.role == "developer" else {}
    if message.reasoning_content:
        kwargs["reasoning_content"] = message.reasoning_content
    ending = "content_filter" if message.finish_reason == "filtered" else message.finish_reason
    known = {"model_name": message.model, "finish_reason": ending}
    metadata = {key: value for key, value in known.items() if value}
    if any(isinstance(p, ReasoningPart) and p.provider == "anthropic" for p in message.parts):
        metadata["model_provider"] = "anthropic"
    kind = _TYPES.get(message.role, "tool")
    return {"type": kind, "additional_kwargs": kwargs, "response_metadata": metadata}


def _content(message: AnyMessage, notes: Notes) -> str | list[Any]:
    written = (
        notes.kept(piece, "shape")
        if isinstance(piece, ToolCall)
        else _write_block(piece, message.role, notes)
        for piece in notes.pieces(message)
    )
    blocks = [block for block in written if block is not None]
    if notes.of(message).get("list"):
        return blocks
    is_text = blocks in ([], [{"type": "text", "text": message.text}])
    return message.text if is_text else blocks


# Content blocks: LangChain's standard ones, and the providers' own that it passes through.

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


def _read_block(block: Any, role: str, provider: str, notes: Notes) -> ContentPart:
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
    held = parse_data_url(url)
    if not data and held[1] and url == to_data_url(*held) and mime_type in ("", held[0]):
        _take(rest, "data_url", *places)
        mime_type, data = held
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


def _write_block(part: ContentPart, role: str, notes: Notes) -> Any:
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


# Tool calls. LangChain may hold one three times: parsed, as a block, and as OpenAI sent it.

_CALL_BLOCKS = ("tool_call", "invalid_tool_call", "tool_use", "function_call")
_ARGUMENT_KEYS = ("arguments", "partial_json", "args", "input")


def _read_calls(fields: Json, notes: Notes) -> list[ToolCall]:
    """Take the calls out of a message's fields, and their copies out of `additional_kwargs`."""
    calls = []
    for parsed in fields.pop("tool_calls", []):
        call = ToolCall(id=parsed["id"] or "", name=parsed["name"])
        call.arguments = notes.as_text(call, parsed["args"])
        if parsed["id"] is None:
            notes.add(call, no_id=True)
        calls.append(call)
    for invalid in fields.pop("invalid_tool_calls", []):
        texts = [invalid.get(key) or "" for key in ("id", "name", "args")]
        call = ToolCall(id=texts[0], name=texts[1], arguments=texts[2])
        notes.keep(call, "invalid", _remainder(invalid, call, notes))
        calls.append(call)

    kwargs = fields["additional_kwargs"]
    sent = kwargs.get("tool_calls")
    if calls and isinstance(sent, list) and [_id(raw) for raw in sent] == [c.id for c in calls]:
        for raw, call in zip(kwargs.pop("tool_calls"), calls, strict=True):
            _prefer_spelling(call, raw.get("function", raw), notes)
            notes.keep(call, "raw", _remainder(raw, call, notes))
    return calls


def _claim_block(block: Any, waiting: list[ToolCall], notes: Notes) -> list[ToolCall]:
    """If `block` repeats a call, take that and any before it from `waiting`, and return them."""
    ids = [call.id for call in waiting]
    if not (_id(block) in ids and block.get("type") in _CALL_BLOCKS):
        return []
    claimed = [waiting.pop(0) for _ in range(ids.index(_id(block)) + 1)]
    if "raw" not in notes.of(claimed[-1]):
        _prefer_spelling(claimed[-1], block, notes)
    notes.keep(claimed[-1], "shape", _remainder(block, claimed[-1], notes))
    return claimed


def _id(copy: Any) -> Any:
    return copy.get("call_id") or copy.get("id") if isinstance(copy, dict) else None


def _prefer_spelling(call: ToolCall, copy: Json, notes: Notes) -> None:
    """Keep the arguments byte for byte as the model wrote them, where a copy still has that."""
    text = copy.get("arguments") or copy.get("partial_json")
    parsed = "invalid" not in notes.of(call)
    if parsed and isinstance(text, str) and notes.from_text(call, text) == notes.arguments(call):
        call.arguments = text


def _remainder(copy: Json, call: ToolCall, notes: Notes) -> Json:
    rest = dict(copy)
    for key, value in copy.items():
        if key == "function" and isinstance(value, dict):
            rest[key] = _remainder(value, call, notes)
        elif (key, value) in (("name", call.name), ("id", call.id)):
            rest[key] = Slot(key)
        elif (key, value) == ("call_id", call.id):
            rest[key] = Slot("id")
        elif key in _ARGUMENT_KEYS and value == call.arguments:
            rest[key] = Slot("arguments")
        elif key in _ARGUMENT_KEYS and value == notes.arguments(call):
            rest[key] = Slot("args")
    return rest


def _write_calls(calls: list[ToolCall], fields: Json, notes: Notes) -> None:
    """The inverse of `_read_calls`."""
    for call in calls:
        if invalid := notes.kept(call, "invalid"):
            fields.setdefault("invalid_tool_calls", []).append(invalid)
        else:
            call_id = None if notes.of(call).get("no_id") else call.id
            parsed = {"id": call_id, "name": call.name, "args": notes.arguments(call)}
            fields.setdefault("tool_calls", []).append(parsed)
        if raw := notes.kept(call, "raw"):
            fields.setdefault("additional_kwargs", {}).setdefault("tool_calls", []).append(raw)
