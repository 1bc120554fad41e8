"""A conversation of ChatGPT's data export: a `mapping` of nodes that name their parents."""

import re
from collections.abc import Iterator
from itertools import filterfalse, zip_longest
from typing import get_args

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
    from_json,
    string,
    without,
)
from chatledger.models import (
    ContentPart,
    FilePart,
    Message,
    ReasoningPart,
    Role,
    Source,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import dig, tells
from chatledger.models.messages import AnyMessage, keep_sources
from chatledger.transfer.conversations import (
    Conversation,
    Node,
    Unfolding,
    check_messages,
    digest,
    message_of,
    milliseconds,
    session_of,
    short_id,
    unfold,
)
from chatledger.transfer.unread import check_turn, opaque, unread_words

NAME = "chatgpt"

_KEYS = "title", "default_model_slug", "create_time", "update_time", "mapping", "current_node"
_REASONING = "thoughts", "reasoning_recap"
_CONTEXT = "user_editable_context", "model_editable_context"
# Where the kinds of content that have no `parts` keep their words.
_TEXT_KEYS = (
    *("title", "url", "text", "result", "output", "summary", "content"),
    *("user_profile", "user_instructions", "model_set_context"),
)
# What the page shows as a citation, a link or a widget. Older replies have the second form.
_MARK = re.compile("( ?)(\ue200[a-z_]+(?:\ue202[^\ue200\ue201]*)?\ue201|【[^【】]*】)")
_CITED_STRETCH = re.compile("[\ue203\ue204\ue206]")
_SEARCH_RESULT = re.compile(r"turn\d+\w+")


def decode(record: Json, unfolding: Unfolding) -> Conversation:
    mapping = record.get("mapping")
    if not isinstance(mapping, dict) or not all(isinstance(n, dict) for n in mapping.values()):
        raise FormatError("mapping should be an object of nodes")
    check_messages(sum(bool(n.get("message")) for n in mapping.values()), unfolding.most_messages)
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
    cited = _take_marks(parts, details) if role == "assistant" else []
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
    if cited:
        placed = {(source.url, source.title) for source in cited}
        keep_sources(
            message, cited + [s for s in message.sources if (s.url, s.title) not in placed]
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
    read: tuple[str, ...] = ("parts",)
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
    elif isinstance(items, str):
        yield words(text=items)
    elif items is None and (read := tuple(k for k in _TEXT_KEYS if type(content.get(k)) is str)):
        yield from (words(text=content[key]) for key in read)
    else:
        read = tuple(content)
        if any(without(content, "content_type").values()):
            yield opaque(content, NAME)
    if unread := {key: content[key] for key in unread_words(content, read)}:
        yield opaque(filled(content_type=kind) | unread, NAME)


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


def _take_marks(parts: list[ContentPart], details: Json) -> list[Source]:
    """Take the marks out of a reply's text, and give what they cite.

    A mark stands behind the words that it supports, which reach back to the last mark on its line.
    """
    texts = [part for part in parts if isinstance(part, TextPart) and part.text]
    whole = "\n".join(part.text for part in texts)
    references = {string(r, "matched_text"): r for r in dicts(details.get("content_references"))}
    for citation in dicts(details.get("citations")):
        start = count(citation, "start_ix")
        references.setdefault(whole[start : min(count(citation, "end_ix"), start + 200)], citation)
    sources: list[Source] = []
    length, begin, span = 0, 0, None
    for part in texts:
        pieces = _MARK.split(_CITED_STRETCH.sub("", part.text) if references else part.text)
        shown = []
        for words, space, mark in zip_longest(
            pieces[::3], pieces[1::3], pieces[2::3], fillvalue=""
        ):
            label = _label(mark, references.get(mark))
            shown.append(said := words + (space + label if label else ""))
            if "\n" in said:
                begin = length + said.rindex("\n") + 1
            length += len(said)
            if mark and (pages := _pages(references.get(mark, {}))):
                span, begin = (begin, length) if begin < length else span, length
                sources += [Source(url=url, title=title, span=span) for url, title in pages]
        if text := "".join(shown):  # A blank message would go, and its key, by which it is known.
            part.text = text
        else:
            length += len(part.text)
        begin = length = length + 1
    return sources


def _label(mark: str, reference: Json | None) -> str:
    """The words that a mark shows. A citation has none."""
    if not mark.startswith("\ue200"):
        return "" if reference else mark
    kind, *given = mark[1:-1].split("\ue202")
    if kind.endswith("cite"):
        return ""
    if kind.endswith("entity") and isinstance(name := dig(from_json("".join(given)), 1), str):
        return name
    return string(reference or {}, "alt") or " ".join(filterfalse(_SEARCH_RESULT.fullmatch, given))


def _pages(reference: Json) -> list[tuple[str, str]]:
    """The URL and title of each page or file that a reference names."""
    lists = "items", "fallback_items", "sources"
    pages = [reference, child(reference, "metadata")]
    pages += [page for key in lists for page in dicts(reference.get(key))]
    pages += [other for page in pages for other in dicts(page.get("supporting_websites"))]
    named = (page for page in pages if string(page, "url") or page.get("type") == "file")
    return [(string(p, "url"), string(p, "title") or string(p, "name")) for p in named]


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    notes = child(message.extras, NAME)
    references = dicts(notes.get("content_references")) + dicts(notes.get("citations"))
    pages = dict.fromkeys(page for reference in references for page in _pages(reference))
    return [Source(url=url, title=title) for url, title in pages]
