"""LangChain's messages to chatledger's and back, one for one."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, cast

from langchain_core import messages as lc
from langchain_core.documents import Document

from chatledger import ChatMessage, FormatError, ReasoningPart, TextPart, ToolCall, Usage
from chatledger.context.pairing import AnyMessage
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.outcome import dollars, finish_reason, responses_ending, stated_cost
from chatledger.formats.shared.wire import Json, child, count, filled
from chatledger.integrations.langchain.blocks import read_block, write_block
from chatledger.integrations.langchain.calls import claim_block, read_calls, write_calls
from chatledger.integrations.shared.notes import Notes, placed
from chatledger.integrations.shared.tags import Slot, by_name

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
    notes = Notes(_NAME, by_name([Document, *types]))
    encoded: list[Any] = []
    for index, message in enumerate(messages):
        with placed(index):
            encoded.append(_encode(message, notes))
    notes.warn()
    return encoded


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
    calls = read_calls(fields, notes) if isinstance(source, lc.AIMessage) else []

    pieces: list[Piece] = []
    if isinstance(content := fields.pop("content"), str):
        pieces += [TextPart(text=content)] if content else []
    else:
        notes.add(message, list=True)
        provider = str(metadata.get("model_provider"))
        for block in content:
            claimed = claim_block(block, calls, notes)
            pieces += claimed or [read_block(block, message.role, provider, notes)]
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
        _read_outcome(message, dict(source.usage_metadata or {}), source.response_metadata)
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


def _read_outcome(message: ChatMessage, usage: Json, metadata: Json) -> None:
    """Fill the usage and the finish reason, which each provider's package spells its own way."""
    read = child(usage, "input_token_details")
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
        cached_tokens=read.get("cache_read") or 0,
        reasoning_tokens=child(usage, "output_token_details").get("reasoning") or 0,
        cache_write_tokens=count(read, "cache_creation") or by_lifetime,
        cost=next((cost for cost in costs if cost is not None), None),
    )
    ending = next(filter(None, map(metadata.get, _ENDING_KEYS)), responses_ending(metadata))
    message.finish_reason = finish_reason(ending, message)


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
        write_calls(message.tool_calls, fields, notes)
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
    metadata = filled(model_name=message.model, finish_reason=ending)
    if any(isinstance(p, ReasoningPart) and p.provider == "anthropic" for p in message.parts):
        metadata["model_provider"] = "anthropic"
    kind = _TYPES.get(message.role, "tool")
    return {"type": kind, "additional_kwargs": kwargs, "response_metadata": metadata}


def _content(message: AnyMessage, notes: Notes) -> str | list[Any]:
    written = (
        notes.kept(piece, "shape")
        if isinstance(piece, ToolCall)
        else write_block(piece, message.role, notes)
        for piece in notes.pieces(message)
    )
    blocks = [block for block in written if block is not None]
    if notes.of(message).get("list"):
        return blocks
    is_text = blocks in ([], [{"type": "text", "text": message.text}])
    return message.text if is_text else blocks
