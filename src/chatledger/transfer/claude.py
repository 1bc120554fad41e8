"""A conversation of Claude's data export: `chat_messages`, which may name their parents."""

from collections.abc import Iterable, Iterator
from typing import Any

from chatledger.errors import FormatError
from chatledger.formats.shared.media import ANY_IMAGE
from chatledger.formats.shared.outcome import finish_reason
from chatledger.formats.shared.wire import (
    Json,
    as_text,
    child,
    count,
    dicts,
    filled,
    objects,
    string,
    without,
)
from chatledger.models import (
    ContentPart,
    FilePart,
    Message,
    ReasoningPart,
    Source,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import tells
from chatledger.models.messages import AnyMessage, keep_sources
from chatledger.transfer.conversations import (
    Conversation,
    Node,
    Unfolding,
    check_messages,
    digest,
    is_blank,
    link_results,
    message_of,
    milliseconds,
    session_of,
    short_id,
    text_file,
    unfold,
)
from chatledger.transfer.unread import arguments_of, check_turn, opaque, result_of

NAME = "claude"

_KEYS = "name", "model", "created_at", "updated_at", "chat_messages", "current_leaf_message_uuid"
_ROLES = {"human": "user", "user": "user", "assistant": "assistant", "system": "system"}
_NO_PARENT = "00000000-0000-4000-8000-000000000000"


def decode(record: Json, unfolding: Unfolding) -> Conversation:
    wires = objects(record.get("chat_messages"), "chat_messages")
    check_messages(len(wires), unfolding.most_messages)
    session = session_of(NAME, record, record.get("uuid"), _KEYS)
    if all(isinstance(wire.get("index"), int) for wire in wires):
        wires = sorted(wires, key=lambda wire: wire["index"])
    named = {string(wire, "uuid") or f"message-{index}": wire for index, wire in enumerate(wires)}
    if len(named) < len(wires):
        raise FormatError("two of its messages have the same uuid")

    # Messages that name no parent follow one another. Their times are often tied or out of order.
    nodes: dict[str, Node] = {}
    previous = _NO_PARENT
    for name, wire in named.items():
        parent = string(wire, "parent_message_uuid")
        nodes[name] = Node(parent or previous, milliseconds(wire.get("created_at")))
        previous = previous if parent else name
    has_parents = any(wire.get("parent_message_uuid") for wire in wires)
    current = string(record, "current_leaf_message_uuid") if has_parents else ""

    def read(name: str, before: list[Message]) -> list[Message]:
        check_turn(named[name], NAME, f"message {short_id(name)}")
        check_messages(len(dicts(named[name].get("content"))), unfolding.most_messages)
        messages = _linked([*_messages(named[name], name, session.model)])
        replies = [m for m in messages if m.role == "assistant" and not is_blank(m)]
        if replies and (ending := named[name].get("stop_reason")):
            replies[-1].finish_reason = finish_reason(ending, replies[-1].to_model())
        return messages

    return unfold(session, nodes, current, read, unfolding)


def _messages(wire: Json, name: str, model: str) -> Iterator[Message]:
    """One reply holds its tool calls and their results, which we keep as separate messages."""
    if (role := _ROLES.get(string(wire, "sender"))) is None:
        raise FormatError(f"message {short_id(name)}: sender should be human or assistant")
    fields = {"role": role, "model": (string(wire, "model") or model) * (role == "assistant")}
    blocks = _blocks(wire.get("content"), f"message {short_id(name)}: content")
    text = string(wire, "text")  # As a rule it repeats the blocks, and may include their thinking.
    thought = next(filter(None, (string(block, "thinking").strip() for block in blocks)), "")
    if not any(string(block, "text") for block in blocks) and not (thought and thought in text):
        blocks = [*blocks, {"type": "text", "text": text}]
    calls: list[ToolCall] = []
    said: list[Json] = []
    for index, block in enumerate(blocks):
        if block.get("type") == "tool_use":
            call = ToolCall(
                id=string(block, "id") or f"call_{digest([name, index])[:24]}",
                name=string(block, "name"),
                arguments=as_text(arguments_of({"input": {}} | block, "input")),
            )
            calls.append(call)
        elif block.get("type") == "tool_result":
            yield _message(said, [], tool_calls=calls, **fields)
            yield _result(block)
            said, calls = [], []
        elif block.get("type") != "token_budget":  # A checkpoint, with nothing said in it.
            said.append(block)
    yield _message(said, _files(wire), tool_calls=calls, **fields)


def _message(blocks: list[Json], files: Iterable[FilePart], **fields: Any) -> Message:
    parts = list(map(_part, blocks))
    citations, sources, offset = [], [], 0
    for block, part in zip(blocks, parts, strict=True):
        text = part.text if isinstance(part, TextPart) else ""
        for citation in dicts(block.get("citations")):  # Each counts from the start of its block.
            start, stop = count(citation, "start_index"), count(citation, "end_index")
            span = (offset + start, offset + stop) if start < stop <= len(text) else None
            citations.append(citation)
            sources += _cited(citation, span)
        offset += len(text) + bool(text)
    extras = {NAME: {"citations": citations}} if citations else {}
    message = message_of([*parts, *files], extras=extras, **fields)
    if any(source.span for source in sources):
        keep_sources(message, sources)
    return message


def _cited(citation: Json, span: tuple[int, int] | None = None) -> list[Source]:
    page = citation | without(child(citation, "details"))
    url, title = string(page, "url"), string(page, "title")
    return [Source(url=url, title=title, span=span)] if url or title else []


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    citations = dicts(child(message.extras, NAME).get("citations"))
    return [source for citation in citations for source in _cited(citation)]


def _blocks(content: object, place: str) -> list[Json]:
    if isinstance(content, str | None):
        return [{"type": "text", "text": content or ""}]
    return objects([content] if isinstance(content, dict) else content, place)


def _linked(reply: list[Message]) -> list[Message]:
    """A result may answer any call of its reply, and its id may be one that no call has."""
    calls = [call for message in reply for call in message.tool_calls]
    if results := [message for message in reply if message.role == "tool"]:
        ids = {call.id for call in calls}
        for result in results[: len(calls)]:
            if result.tool_call_id not in ids:
                result.tool_call_id = ""
        link_results([Message(role="assistant", tool_calls=calls), *results])
    return reply


def _result(block: Json) -> Message:
    return message_of(
        map(_part, _blocks(result_of(block, "content"), "a tool result's content")),
        role="tool",
        name=string(block, "name"),
        tool_call_id=string(block, "tool_use_id"),
        is_error=block.get("is_error") is True,
    )


def _part(block: Json) -> ContentPart:
    match block:
        case {"type": "text" | "voice_note", "text": str() | None as text}:
            return TextPart(text=text or "")
        case {"type": "thinking", "thinking": str(text)}:
            return ReasoningPart(text=text)
        case {"type": "knowledge", "text": str(text)}:
            lines = string(block, "title"), string(block, "url"), text
            return TextPart(text="\n".join(filter(None, lines)))
    return opaque(block, NAME)


def _files(wire: Json) -> Iterator[FilePart]:
    uploads = dicts(wire.get("files") or wire.get("files_v2"))
    for file in dicts(wire.get("attachments")) + uploads:
        yield text_file(
            string(file, "extracted_content"),
            ANY_IMAGE * (file.get("file_kind") == "image"),
            filename=string(file, "file_name"),
            file_id=string(file, "file_uuid"),
            provider=NAME,
            extras={NAME: filled(**without(file, "file_name", "file_uuid", "extracted_content"))},
        )
