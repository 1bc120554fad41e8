"""Pydantic AI's messages to chatledger's and back.

A response is one message. A request is one for each prompt, speech, summary, result or retry in
it; the first of those holds the request's own fields, and its other parts, such as a change of
tools.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, TypeVar, cast

from pydantic_ai import messages as ai

from chatledger import ChatMessage, FormatError, Message, Role, TextPart, ToolCall, Usage
from chatledger.context.pairing import AnyMessage, answered_calls
from chatledger.formats.shared.outcome import dollars, finish_reason
from chatledger.formats.shared.wire import Json
from chatledger.integrations.kit import Notes, flatten, placed
from chatledger.integrations.pydantic_ai.parts import (
    FILES,
    read_output,
    read_prompt_item,
    read_value,
    remainder_of,
    write_output,
    write_value,
)

NAME = "pydantic_ai"
M = TypeVar("M", bound=AnyMessage)

_COUNTS = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cache_read_tokens": "cached_tokens",
    "output_reasoning_tokens": "reasoning_tokens",
}
_ROLES: Json = {
    "system-prompt": "system",
    "user-prompt": "user",
    "retry-feedback": "user",
    "tool-return": "tool",
}
_ENDINGS = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_call",
    "filtered": "content_filter",
}
_LATER_ROLES: Json = {"speech": "user", "compaction": "user"}  # Release 0.1.0 read neither.


def decode(messages: Iterable[ai.ModelMessage]) -> list[ChatMessage]:
    """Pydantic AI's messages as chatledger's."""
    return [row for rows in decode_groups(messages) for row in rows]


def decode_groups(
    messages: Iterable[ai.ModelMessage], *, as_first_released: bool = False
) -> list[list[ChatMessage]]:
    """The messages that each of Pydantic AI's becomes or, on request, became in release 0.1.0."""
    roles = _ROLES if as_first_released else _ROLES | _LATER_ROLES
    notes, decoded = Notes(NAME), []
    for index, message in enumerate(messages):
        with placed(index):
            if not isinstance(message, ai.ModelRequest | ai.ModelResponse):
                raise FormatError("expected a ModelRequest or a ModelResponse")
            dumped = _dump(message)
            if isinstance(message, ai.ModelResponse):
                decoded.append([_decode_response(message, dumped, notes)])
            else:
                decoded.append(_decode_request(message, dumped, roles, notes))
    return decoded


def _dump(message: ai.ModelMessage) -> Json:
    unknown: list[object] = []
    adapter = ai.ModelMessagesTypeAdapter
    dumped: Json = adapter.dump_python([message], mode="json", fallback=unknown.append)[0]
    if unknown:
        flatten(unknown[0])  # Raises, and names the type.
    return dumped


def _decode_response(source: ai.ModelResponse, dumped: Json, notes: Notes) -> ChatMessage:
    counts = {key: value for key, value in dumped["usage"].items() if value}
    usage = Usage(
        **{name: counts.pop(key, 0) for key, name in _COUNTS.items()},
        # These two, and the finish reason, also stay in the remainder, which stored keys hash.
        cache_write_tokens=counts.get("cache_write_tokens", 0),
        cost=dollars(dumped["usage"].get("cost")),
    )
    message = ChatMessage(role="assistant", model=source.model_name or "", usage=usage)
    pairs = zip(source.parts, dumped.pop("parts"), strict=True)
    notes.fill(message, [read_output(part, wire, notes) for part, wire in pairs])
    message.finish_reason = finish_reason(source.finish_reason, message)
    notes.keep(
        message, "fields", remainder_of(source, dumped, model_name="model") | {"usage": counts}
    )
    return message


def _decode_request(
    source: ai.ModelRequest, dumped: Json, roles: Json, notes: Notes
) -> list[ChatMessage]:
    messages, silent = [], []
    for place, (part, wire) in enumerate(zip(source.parts, dumped.pop("parts"), strict=True)):
        role = roles.get(wire["part_kind"])
        if not role or (isinstance(part, ai.CompactionPart) and not part.content):
            silent.append([place, remainder_of(part, wire)])
        elif isinstance(part, ai.SpeechPart):
            messages.append(_decode_speech(part, wire, notes))
        else:
            messages.append(_decode_input(part, wire, role, notes))
    messages = messages or [ChatMessage(role="system")]
    notes.keep(messages[0], "fields", remainder_of(source, dumped) | {"parts": silent})
    return messages


def _decode_speech(source: ai.SpeechPart, dumped: Json, notes: Notes) -> ChatMessage:
    message = ChatMessage(role="user")
    said = (source.transcript, source.audio)
    notes.fill(message, [read_value(value, notes) for value in said if value is not None])
    del dumped["transcript"], dumped["audio"]
    notes.keep(message, "part", remainder_of(source, dumped))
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
        notes.fill(message, [read_prompt_item(item, wire, notes) for item, wire in pairs])
        notes.add(message, list=True)
    elif isinstance(content, list) and any(isinstance(item, FILES) for item in content):
        notes.fill(message, [read_value(item, notes) for item in content])
        notes.add(message, list=True)
    else:
        notes.fill(message, [read_value(content, notes)])
    notes.keep(message, "part", remainder_of(source, dumped))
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
    notes = Notes(NAME, [*FILES, *types])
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
        parts = [part for piece in notes.pieces(message) for part in write_output(piece, notes)]
    fields = notes.kept(message, "fields")
    usage = message.usage if isinstance(message, ChatMessage) else message
    if not fields:
        if not parts:
            return []
        fields = {"kind": "response", "model_name": message.model or None, **_timestamp(message)}
        fields["finish_reason"] = _ENDINGS.get(message.finish_reason)
        if usage:
            fields["usage"] = {"cache_write_tokens": usage.cache_write_tokens, "cost": usage.cost}
    counts = {key: getattr(usage, name) for key, name in _COUNTS.items() if usage}
    fields |= {"parts": parts, "usage": fields.get("usage", {}) | counts}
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
            part.content = [given if isinstance(given, FILES) else item for given, item in pairs]
    return encoded


def _encode_input(message: AnyMessage, notes: Notes) -> list[Json]:
    values, has_files = [message.content], False
    if not notes.is_plain(message):
        pieces = [piece for piece in notes.pieces(message) if not isinstance(piece, ToolCall)]
        values = [value for piece in pieces for value in write_value(piece, notes)]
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
