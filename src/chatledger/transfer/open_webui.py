"""A chat of Open WebUI's export: a `history` of messages that name their parents."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from chatledger.errors import FormatError
from chatledger.formats.shared.media import ANY_IMAGE, image_at, inline
from chatledger.formats.shared.outcome import stated_cost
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
from chatledger.models import ContentPart, Message, ReasoningPart, Source, TextPart, ToolCall
from chatledger.models.encoded import parse_data_url
from chatledger.models.facts import tells
from chatledger.models.messages import MAX_INT64, AnyMessage, keep_error
from chatledger.transfer.conversations import (
    Conversation,
    Node,
    Unfolding,
    check_messages,
    check_values,
    digest,
    is_blank,
    message_of,
    milliseconds,
    session_of,
    short_id,
    text_file,
    unfold,
)
from chatledger.transfer.unread import arguments_of, check_turn, opaque, result_of, warn_aside

NAME = "open_webui"

# A piece of a reply. A message among them is a tool's result.
Piece = ContentPart | ToolCall | Message

_KEYS = "title", "model", "created_at", "updated_at", "chat", "history", "messages", "system"
_NOTED = "sources", "citations", "annotation", "error", "merged", "code_executions"
_ROLES = "user", "assistant", "system"
_INSTRUCTIONS = "system prompt"
# Reasoning and tool calls as the page shows them, within a reply's text.
_DETAILS = re.compile(r'<details type="(reasoning|tool_calls)"([^<>]*)>\s*')
_SUMMARY = re.compile(r"<summary>[^<]*</summary>")
_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')


def decode(record: Json, unfolding: Unfolding) -> Conversation:
    chat = child(record, "chat") or record
    wires = _by_id(chat)
    check_messages(len(wires), unfolding.most_messages)
    fields = {"created_at": chat.get("timestamp")} | without(chat) | without(record)
    fields |= filled(id=record.get("id") or chat.get("id"))
    settings = fields["params"] = without(child(chat, "params"))
    instructions = as_text(settings.pop("system", None) or chat.get("system"))
    session = session_of(NAME, fields, fields.get("id") or digest(record), _KEYS)
    nodes = {
        name: Node(
            as_text(wire.get("parentId")) or _INSTRUCTIONS, milliseconds(wire.get("timestamp"))
        )
        for name, wire in wires.items()
    }
    if wires:
        nodes[_INSTRUCTIONS] = Node(None)
        wires[_INSTRUCTIONS] = {"role": "system", "content": instructions}

    def read(name: str, before: list[Message]) -> list[Message]:
        return _messages(wires[name], name, unfolding.most_messages)

    return unfold(session, nodes, string(child(chat, "history"), "currentId"), read, unfolding)


def _by_id(chat: Json) -> dict[str, Json]:
    """`history` has every branch, and `messages` only the current one."""
    wires = child(chat, "history").get("messages") or chat.get(
        "messages", {} if "history" in chat else None
    )
    if isinstance(wires, list) and len(dicts(wires)) == len(wires):
        listed, wires, previous = wires, {}, None
        for index, wire in enumerate(listed):
            if (name := string(wire, "id") or f"message-{index}") in wires:
                raise FormatError("two of its messages have the same id")
            wires[name], previous = {"parentId": previous} | wire, name
    if not isinstance(wires, dict) or not all(isinstance(wire, dict) for wire in wires.values()):
        raise FormatError("history.messages should be an object of messages")
    return dict(wires)


def _messages(wire: Json, name: str, most: int) -> list[Message]:
    if (role := wire.get("role")) not in _ROLES:
        raise FormatError(f"message {short_id(name)}: role should be one of {', '.join(_ROLES)}")
    if not isinstance(text := wire.get("content") or "", str):
        raise FormatError(f"message {short_id(name)}: content should be a string")
    if (items := dicts(wire.get("output"))) != (wire.get("output") or []):
        raise FormatError(f"message {short_id(name)}: 'output' should be a list of objects")
    check_turn(wire, NAME, f"message {short_id(name)}")
    files = [_file(file) for file in dicts(wire.get("files"))]
    if role != "assistant":
        return [message_of([TextPart(text=text), *files], role=role)]
    # Where a reply has `output`, its `content` shows the same again, or the words that it lacks.
    pieces: Iterable[Piece] = [*map(_item, items)] or _shown(text, name, most)
    if items and not any(isinstance(piece, TextPart) and piece.text for piece in pieces):
        pieces = chain(pieces, (p for p in _shown(text, name, most) if isinstance(p, TextPart)))
    messages = _split_at_results(chain(pieces, files), string(wire, "model"), most)
    last = next((m for m in reversed(messages) if m.role == role and not is_blank(m)), messages[-1])
    usage = child(wire, "usage") or child(wire, "info")
    last.prompt_tokens = _tokens(usage, "prompt_tokens", "input_tokens", "prompt_eval_count")
    last.completion_tokens = _tokens(usage, "completion_tokens", "output_tokens", "eval_count")
    last.cached_tokens = _tokens(child(usage, "prompt_tokens_details"), "cached_tokens")
    last.cost = stated_cost(usage)
    if wire.get("done") is False or wire.get("error"):
        last.status = "interrupted"
    if noted := filled(**{key: wire.get(key) for key in _NOTED}):
        last.extras = {NAME: noted}
        warn_aside([noted])
    if error := string(child(wire, "error"), "content"):
        keep_error(last, error)
    return messages


def _split_at_results(pieces: Iterable[Piece], model: str, most: int) -> list[Message]:
    messages: list[Message] = []
    parts: list[ContentPart] = []
    calls: list[ToolCall] = []
    for count_so_far, piece in enumerate(pieces):
        check_messages(count_so_far, most)
        if isinstance(piece, Message):
            messages += message_of(parts, role="assistant", tool_calls=calls, model=model), piece
            parts, calls = [], []
        elif isinstance(piece, ToolCall):
            calls.append(piece)
        else:
            parts.append(piece)
    return [*messages, message_of(parts, role="assistant", tool_calls=calls, model=model)]


def _tokens(usage: Json, *spellings: str) -> int:
    """Whichever server answered wrote these, in its own way."""
    given = {key: from_json(as_text(usage.get(key))) for key in spellings}
    return min(max(count(given, key) for key in spellings), MAX_INT64)


def _item(item: Json) -> Piece:
    """An item of `output`, which resembles those of OpenAI's Responses."""
    text, call_id = string(item, "content"), string(item, "call_id")
    blocks = [{"text": text}] if text else dicts(item.get("content"))
    match item.get("type"):
        case "message" if blocks and all(isinstance(b.get("text"), str) for b in blocks):
            return TextPart(text="".join(block["text"] for block in blocks))
        case "reasoning":
            blocks = dicts(item.get("summary")) or blocks
            return ReasoningPart(text="".join(string(block, "text") for block in blocks))
        case "function_call":
            arguments = as_text(arguments_of(item, "arguments"))
            return ToolCall(id=call_id, name=string(item, "name"), arguments=arguments)
        case "function_call_output":
            output = result_of(item, "output")
            blocks = dicts(output) or [{"text": as_text(output or "")}]
            return message_of(map(_output_part, blocks), role="tool", tool_call_id=call_id)
    return opaque(item, NAME)


def _output_part(block: Json) -> ContentPart:
    match block:
        case {"text": str(text)}:
            return TextPart(text=text)
        case {"image_url": str(url)}:
            return image_at(url, "")
    return opaque(block, NAME)


def _shown(text: str, name: str, most: int) -> Iterator[Piece]:
    """The pieces of a reply that has only its text."""
    start = 0
    while found := _DETAILS.search(text, start):
        if (end := text.find("</details>", found.end())) < 0:
            break
        yield TextPart(text=text[start : found.start()].strip())
        body = html.unescape(_SUMMARY.sub("", text[found.end() : end], count=1)).strip()
        given = {key: html.unescape(value) for key, value in _ATTRIBUTE.findall(found[2])}
        start = end + len("</details>")
        if found[1] == "reasoning":
            yield ReasoningPart(text=re.sub(r"(?m)^> ?", "", body))
        elif "name" in given:
            call_id = given.get("id") or f"call_{digest([name, start])[:24]}"
            arguments = _unquoted(given.get("arguments", "{}"))
            yield ToolCall(id=call_id, name=given["name"], arguments=arguments)
            if given.get("done") == "true":
                result = _unquoted(given.get("result") or body)
                yield Message(role="tool", tool_call_id=call_id, content=result)
        else:
            yield from _listed(given, body, name, most)
    yield TextPart(text=text[start:].strip() if start else text)


def _listed(given: dict[str, str], body: str, name: str, most: int) -> Iterator[Piece]:
    """Earlier releases show all of a step's calls at once, in the form of Chat Completions."""

    def listed(key: str) -> list[Json]:
        check_values(given.get(key, ""), most)
        return dicts(from_json(given.get(key, "")))

    calls, results = listed("content"), listed("results")
    if not calls or not all(string(child(call, "function"), "name") for call in calls):
        raise FormatError(f"message {short_id(name)}: a call in its 'content' names no tool")
    for call in calls:
        tool = call["function"]
        arguments = as_text(arguments_of(tool, "arguments")) or "{}"
        yield ToolCall(id=string(call, "id"), name=tool["name"], arguments=arguments)
    for result in results:
        text = as_text(result_of(result, "content"))
        yield Message(role="tool", tool_call_id=string(result, "tool_call_id"), content=text)
    if not results:  # Whatever is known of them is in what the page showed.
        yield TextPart(text=body)


def _unquoted(text: str) -> str:
    """Arguments and results that were strings are shown as JSON strings."""
    return value if text.startswith('"') and isinstance(value := from_json(text), str) else text


def _file(file: Json) -> ContentPart:
    mime_type, data = parse_data_url(url := string(file, "url"))
    if data:
        return inline(data, mime_type)
    upload = child(file, "file")
    return text_file(
        string(child(upload, "data"), "content") or string(file, "content"),
        string(file, "content_type") or ANY_IMAGE * (file.get("type") == "image"),
        filename=string(file, "name") or string(upload, "filename"),
        file_id=string(file, "id") or url,
        provider=NAME,
    )


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    """Each entry names a search or a file, and has `metadata` for each passage that it gave."""
    notes, pages = child(message.extras, NAME), {}
    for entry in dicts(notes.get("sources") or notes.get("citations")):
        source = child(entry, "source")
        for passage in dicts(entry.get("metadata")) or [{}]:
            places = (string(wire, key) for wire in (passage, source) for key in ("url", "source"))
            url = next((place for place in places if place.startswith(("http:", "https:"))), "")
            title = string(passage, "title") or string(passage, "name") or string(source, "name")
            pages[url, title] = Source(url=url, title=title)
    return [source for source in pages.values() if source.url or source.title]
