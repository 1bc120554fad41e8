"""A conversation of ChatGPT's data export: a `mapping` of nodes that name their parents."""

from collections.abc import Iterator
from typing import get_args

from chatledger.errors import FormatError
from chatledger.formats.shared.media import ANY_IMAGE
from chatledger.formats.shared.outcome import finish_reason
from chatledger.formats.shared.wire import Json, child, filled, string, without
from chatledger.models import (
    ContentPart,
    FilePart,
    Message,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.transfer.conversations import (
    Conversation,
    Node,
    Unfolding,
    as_text,
    check_turn,
    dicts,
    digest,
    message_of,
    milliseconds,
    opaque,
    session_of,
    short_id,
    unfold,
)

NAME = "chatgpt"

_KEYS = "title", "default_model_slug", "create_time", "update_time", "mapping", "current_node"
_REASONING = "thoughts", "reasoning_recap"
_CONTEXT = "user_editable_context", "model_editable_context"
# Where the kinds of content that have no `parts` keep their words.
_TEXT_KEYS = (
    *("title", "url", "text", "result", "summary", "content"),
    *("user_profile", "user_instructions", "model_set_context"),
)


def decode(record: Json, unfolding: Unfolding) -> Conversation:
    mapping = record.get("mapping")
    if not isinstance(mapping, dict) or not all(isinstance(n, dict) for n in mapping.values()):
        raise FormatError("mapping should be an object of nodes")
    chat_id = record.get("conversation_id") or record.get("id")
    session = session_of(NAME, record, chat_id, (*_KEYS, "safe_urls"))
    listed_by = {
        name: parent
        for parent, node in mapping.items()
        if isinstance(children := node.get("children"), list)
        for name in children
        if isinstance(name, str)
    }
    nodes = {
        name: Node(
            as_text(node.get("parent")) or listed_by.get(name),
            milliseconds(child(node, "message").get("create_time")),
        )
        for name, node in mapping.items()
    }

    def read(name: str, before: list[Message]) -> list[Message]:
        wire = mapping[name].get("message")
        if not isinstance(wire, dict | None):
            raise FormatError(f"node {short_id(name)}: message should be an object or null")
        return [_message(wire, name, before, session.model)] if wire else []

    return unfold(session, nodes, string(record, "current_node"), read, unfolding)


def _message(wire: Json, name: str, before: list[Message], usual_model: str) -> Message:
    check_turn(wire, NAME, f"node {short_id(name)}")
    author, details, content = child(wire, "author"), child(wire, "metadata"), wire.get("content")
    if not isinstance(content, dict):
        content = {"parts": content if isinstance(content, list) else [content]}
    kind = string(content, "content_type")
    role = "system" if kind in _CONTEXT else author.get("role")
    if role not in get_args(Role):
        roles = ", ".join(get_args(Role))
        raise FormatError(f"node {short_id(name)}: author.role should be one of {roles}")
    parts = [*_parts(content, kind)]
    calls = []
    if role == "assistant" and (tool := string(wire, "recipient")) not in ("", "all"):
        arguments = "\n".join(part.text for part in parts if isinstance(part, TextPart))
        calls = [ToolCall(id=f"call_{digest(name)[:24]}", name=tool, arguments=arguments)]
        parts = [part for part in parts if not isinstance(part, TextPart)]
    notes = filled(
        content_type=kind != "text" and kind,
        language=content.get("language"),
        citations=details.get("citations"),
        content_references=details.get("content_references"),
    )
    message = message_of(
        _with_attachments(parts, details),
        role=role,
        name=string(author, "name"),
        model=(string(details, "model_slug") or usual_model) if role == "assistant" else "",
        tool_calls=calls,
        tool_call_id=_open_call(before) if role == "tool" else "",
        is_error=role == "tool" and kind == "system_error",
        extras={NAME: notes} if notes or role == "tool" else {},
    )
    ending = string(child(details, "finish_details"), "type")
    if role == "assistant" and ending not in ("", "unknown"):
        message.finish_reason = finish_reason(ending, message.to_model())
    return message


def _open_call(before: list[Message]) -> str:
    """Results name no call: they answer the one that they follow, at times several in a row."""
    if not before:
        return ""
    return before[-1].tool_calls[0].id if before[-1].tool_calls else before[-1].tool_call_id


def _parts(content: Json, kind: str) -> Iterator[ContentPart]:
    words: type[ReasoningPart | TextPart] = ReasoningPart if kind in _REASONING else TextPart
    if content.get("parts") in ("", [], [""]):  # They must not hide a key that has the words.
        content = without(content, "parts")
    if isinstance(items := content.get("parts"), list):
        for item in items:
            yield _part(item) if isinstance(item, dict) else words(text=as_text(item))
    elif isinstance(thoughts := content.get("thoughts"), list):
        for given in thoughts:
            thought = given if isinstance(given, dict) else {"content": given}
            lines = string(thought, "summary"), string(thought, "content")
            yield ReasoningPart(text="\n".join(filter(None, lines)))
    elif items is None and any(isinstance(content.get(key), str) for key in _TEXT_KEYS):
        yield from (words(text=text) for key in _TEXT_KEYS if (text := string(content, key)))
    elif isinstance(items, str):
        yield words(text=items)
    elif any(without(content, "content_type").values()):
        yield opaque(content, NAME)


def _part(item: Json) -> ContentPart:
    if not (item.get("frames_asset_pointers") or item.get("video_container_asset_pointer")):
        item = child(item, "audio_asset_pointer") or item  # Speech, in a frame made for video.
    if pointer := string(item, "asset_pointer"):
        is_image = item.get("content_type") == "image_asset_pointer"
        return FilePart(
            file_id=pointer,
            provider=NAME,
            mime_type=ANY_IMAGE if is_image else "",
            extras={NAME: without(item, "asset_pointer")},
        )
    if isinstance(text := item.get("text"), str):
        return TextPart(text=text)
    return opaque(item, NAME)


def _with_attachments(parts: list[ContentPart], details: Json) -> list[ContentPart]:
    # An uploaded image is both a pointer among the parts and an attachment.
    files = {part.file_id.rpartition("/")[2]: part for part in parts if isinstance(part, FilePart)}
    for attachment in dicts(details.get("attachments")):
        file_id = string(attachment, "id")
        if (file := files.get(file_id)) is None:
            parts.append(file := FilePart(file_id=file_id, provider=NAME))
        file.filename = string(attachment, "name")
        file.mime_type = (
            string(attachment, "mime_type") or string(attachment, "mimeType") or file.mime_type
        )
    return parts
