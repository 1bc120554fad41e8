"""From a document to conversations that are ready to store.

A document is cut into records, its lines or the items of its array, without parsing it. So each is
measured before it is built, and a file may be far larger than memory.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from chatledger.errors import ChatLedgerError, FormatError, LimitError
from chatledger.formats.shared.wire import Json, child, dicts, string, to_json
from chatledger.models import Role
from chatledger.models.messages import describe, well_formed
from chatledger.transfer import chatgpt, claude, claude_code, history_format, open_webui
from chatledger.transfer.conversations import (
    BY_CONTENT,
    Conversation,
    ImportLimits,
    Refused,
    Unfolding,
    check_messages,
    digest,
)
from chatledger.transfer.data_sets import READERS, ROLES, decode_request, decode_sharegpt
from chatledger.transfer.sources import (
    CUT_SHORT,
    HEAD_BYTES,
    NOT_JSON,
    Attachments,
    Document,
    parse,
)
from chatledger.transfer.unread import check, count_messages

_CHATS = {"chatgpt": chatgpt.decode, "claude": claude.decode, "open_webui": open_webui.decode}
FORMATS = ("history", *_CHATS, "claude_code", "sharegpt", *READERS)
BACKUP_HEADER = "chatledger_backup"

_SHARE_MESSAGES = ("openai_chat", "anthropic")
_LOOK_AHEAD_BYTES = 2**22
# Up to the next bracket outside a string, or else through the string in which the text ends.
_TO_BRACKET = re.compile(
    rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+(?:([\[\]{}])|(")(?:[^"\\]++|\\.)*+(\\?))?', re.DOTALL
)
_DEPTH = {b"[": 1, b"{": 1, b"": 0, b"]": -1, b"}": -1}

_BY_KEY = {
    "mapping": "chatgpt",
    "chat_messages": "claude",
    "conversations": "sharegpt",
    "contents": "gemini",
}
_EXPECTED = f"an object with one of the keys messages, input, chat, {', '.join(_BY_KEY)}"
# Files that are easily taken for conversations, by the keys that give them away.
_OTHER_KINDS = {
    ("preferred_output",): "a preference example, with a preferred and a rejected reply",
    ("chosen", "rejected"): "a preference example, with a chosen and a rejected reply",
    ("chosen_messages",): "a preference example, with a chosen and a rejected conversation",
    ("instruction", "output"): "an instruction and its output, as in Alpaca data sets",
    ("prompt", "completion"): "a prompt and its completion",
    ("custom_id", "body"): "a line of a batch, whose `body` is the request",
    ("custom_id", "params"): "a line of a batch, whose `params` is the request",
    ("custom_id",): "a result of a batch, which lacks its request",
    ("choices",): "a provider's response, which lacks its request",
    ("data_files",): "the manifest of Claude's export; import the ZIPs that it lists",
    ("role",): "a single message; a conversation is an array of them",
    ("text",): "plain text, as in data sets for pre-training",
}

_DATA_SET_ROLES = ROLES.keys() - {*get_args(Role), "function"}
_OPENAI_ROLES = {"tool", "function", "developer"}
_OPENAI_KEYS = {"tool_calls", "function_call", "name", "reasoning_content", "reasoning", "weight"}
_OPENAI_BLOCKS = {"image_url", "input_audio", "file", "refusal"}
_ANTHROPIC_BLOCKS = {"redacted_thinking", "container_upload", "compaction", "search_result"}


def recognise(record: object) -> list[str]:
    """The formats of which `record` shows signs. None for plain `messages`, which two share."""
    if not isinstance(record, dict):
        return []
    history, chat = child(record, "history"), child(record, "chat")
    if isinstance(history.get("messages"), dict) or chat.keys() & {"history", "messages"}:
        return ["open_webui"]
    found = [name for key, name in _BY_KEY.items() if key in record]
    if "messages" in record:
        return found + _among_messages(record)
    if not found and dicts(record.get("conversation")):
        return ["sharegpt"]
    # Data sets also have `input`, beside what should come of it.
    is_request = "input" in record and not record.keys() & {"output", "preferred_output", "chosen"}
    return found or ["openai_responses"] * is_request


def other_kind(record: object) -> str:
    """What a record that is no conversation is instead, if we can tell."""
    keys = record.keys() if isinstance(record, dict) else set()
    return next((kind for signs, kind in _OTHER_KINDS.items() if keys >= set(signs)), "")


def is_message(record: object) -> bool:
    is_turn = isinstance(record, dict) and ("role" in record or record.keys() >= {"from", "value"})
    return is_turn and not is_conversation(record)


def is_conversation(record: object) -> bool:
    return isinstance(record, dict) and ("messages" in record or bool(recognise(record)))


def _among_messages(record: Json) -> list[str]:
    messages, tools = dicts(record["messages"]), dicts(record.get("tools"))
    has_roles = any("role" in message for message in messages)
    if not has_roles and ("version" in record or any("message" in turn for turn in messages)):
        return ["history"]
    if any("type" in part for message in messages for part in dicts(message.get("parts"))):
        return ["ai_sdk"]
    blocks = [block for message in messages for block in dicts(message.get("content"))]
    if any(map(_is_data_set_turn, messages)) or any(map(_is_data_set_block, blocks)):
        return ["sharegpt"]
    signs = {
        "openai_chat": any(
            string(message, "role") in _OPENAI_ROLES or _OPENAI_KEYS & message.keys()
            for message in messages
        )
        or any(string(block, "type") in _OPENAI_BLOCKS for block in blocks)
        or any("function" in tool for tool in tools),
        "anthropic": record.get("system") is not None
        or any(map(_is_anthropic, blocks))
        or any("input_schema" in tool for tool in tools),
    }
    return [name for name, shown in signs.items() if shown]


def _is_data_set_turn(turn: Json) -> bool:
    return string(turn, "role") in _DATA_SET_ROLES or ("value" in turn and "content" not in turn)


def _is_data_set_block(block: Json) -> bool:
    """LLaMA-Factory has every block's data under `value`."""
    is_text = block.get("type") == "text" and "content" in block
    return ("value" in block or is_text) and "text" not in block


def _is_anthropic(block: Json) -> bool:
    kind = string(block, "type")
    return (
        kind in _ANTHROPIC_BLOCKS
        or kind.endswith(("tool_use", "tool_result"))
        or (kind in ("image", "document") and "source" in block)
        or (kind == "thinking" and isinstance(block.get("thinking"), str) and "signature" in block)
    )


class Record(NamedTuple):
    """A JSON value of about `size` bytes, or the `fault` that kept it from being read."""

    place: str
    value: Any = None
    size: int = 0
    fault: ChatLedgerError | None = None


def records(document: Document, limits: ImportLimits) -> Iterator[Record]:
    """A fault in a line spoils that line alone; a syntax error in an array, all that follows."""
    if claude_code.is_metadata(document) or claude_code.is_transcript(document):
        yield from _transcript(document, limits)
        return
    if _has_lines(document.head):
        rows = lines(document, limits.conversation_bytes)
        yield from (_record(place, line, limits) for place, line in rows)
        return
    if not document.head.lstrip().startswith((b"[", b"{")):
        raise FormatError(f"{NOT_JSON}: expected an array or an object")
    for record in _items(document, limits):
        if str(record.fault).startswith(NOT_JSON):
            # Whoever edited a small file needs the line in the file, not that in the conversation.
            whole = _record("", document.head, limits).fault if document.is_all_in_head else None
            is_located = str(whole).startswith(NOT_JSON) and "Extra data" not in str(whole)
            yield record._replace(fault=whole if is_located else FormatError(NOT_JSON))
            return
        yield record


def _transcript(document: Document, limits: ImportLimits) -> Iterator[Record]:
    """Claude Code's lines are entries of one conversation. The last may be half written."""
    entries: list[Json] = []
    size, most = 0, limits.conversation_bytes
    if claude_code.is_metadata(document):
        about = _record(document.name, document.head, limits)
        if not isinstance(about.value, dict):
            raise about.fault or FormatError("a sub-agent's metadata should be an object")
        entries.append(about.value | {"type": "agent_metadata"})
    for place, line in () if entries else lines(document, most):
        if not line or (size := size + len(line)) > most:
            raise LimitError(f"larger than the limit of {most} bytes; raise `conversation_bytes`")
        check_messages(len(entries) + 1, limits.max_messages)
        record = _record(place, line, limits)
        if isinstance(record.value, dict) and "type" in record.value:
            entries.append(record.value)
        else:
            yield Record(place, fault=record.fault or FormatError("an entry should have a `type`"))
    try:
        yield Record(document.name, claude_code.decode(entries, document.name), size)
    except ValidationError as error:
        raise FormatError(describe(error)) from None


def _record(place: str, data: bytes | bytearray, limits: ImportLimits) -> Record:
    try:
        if not data or len(data) > limits.conversation_bytes:
            limit = limits.conversation_bytes
            raise LimitError(f"larger than the limit of {limit} bytes; raise `conversation_bytes`")
        value = parse(data, most_messages=limits.max_messages)
        if data.count(b"[") + data.count(b"{") > limits.depth:
            _check_depth(value, limits.depth)
    except ChatLedgerError as fault:
        return Record(place, fault=type(fault)(str(fault)))
    is_chat = isinstance(value, list) and value and is_message(value[0])
    return Record(place, {"messages": value} if is_chat else value, len(data))


def _check_depth(value: Any, most: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(most):
        inner = (item for one in level for item in (one.values() if type(one) is dict else one))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise LimitError(f"nested deeper than the limit of {most}; raise `depth`")


def _has_lines(head: bytes) -> bool:
    """Whether this is JSONL, even if its first lines are broken or longer than `head`."""
    if head.lstrip().startswith(b"["):
        return False
    rows = head.split(b"\n")
    if rows[-1].startswith(b"{") and len(rows[-1]) > HEAD_BYTES // 2:
        return True
    return any(_is_whole(row) for row in rows if row.startswith(b"{"))


def _is_whole(line: bytes) -> bool:
    try:
        return is_conversation(parse(line))
    except ChatLedgerError:
        return False


def lines(document: Document, most_bytes: int) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, with its place. One that is too long comes empty, and early."""
    number, line, too_long = 1, bytearray(), False
    for chunk in chain(document.chunks, [b"\n"]):
        for index, piece in enumerate(chunk.split(b"\n")):
            if index:
                if line and not line.isspace():
                    yield f"{document.name}, line {number}", bytes(line)
                number, line, too_long = number + 1, bytearray(), False
            if not too_long:
                line += piece
                if len(line) > most_bytes:
                    line, too_long = bytearray(), True
                    yield f"{document.name}, line {number}", b""


def _items(document: Document, limits: ImportLimits) -> Iterator[Record]:
    """The values of a document that has no lines. An array among them stands for its items."""
    most = limits.conversation_bytes
    pieces = _to_brackets(document.chunks, most)
    number, in_array, is_first = 0, False, False

    def record(data: bytes | bytearray) -> Record:
        place = document.name + f", conversation {number + 1}" * bool(in_array or number)
        return _record(place, data, limits)

    for piece, bracket in pieces:
        if others := piece.removesuffix(bracket).strip(b", \t\r\n"):  # No objects or arrays.
            yield record(b"[" + others + b"]" * bool(bracket or not in_array))
            number += 1
        elif in_array and not bracket:
            place = document.name + f", after conversation {number}" * bool(number)
            yield Record(place, fault=FormatError(CUT_SHORT))
        if bracket == (b"]" if in_array else b"["):
            in_array = is_first = not in_array
        elif bracket:
            found = record(data := _closed(bracket, pieces, most))
            if is_first and is_message(found.value):  # The array is one conversation.
                in_array = False
                found = record(_closed(b"[" + data, pieces, most))
            yield found
            number, is_first = number + 1, False


def _closed(start: bytes, pieces: Iterator[tuple[bytes, bytes]], most_bytes: int) -> bytearray:
    """An object or array from its `start` to its end. What passes `most_bytes` is not kept."""
    held, depth = bytearray(start), _DEPTH[start[:1]]
    while depth > 0 and (following := next(pieces, None)):
        if len(held) <= most_bytes:
            held += following[0]
        depth += _DEPTH[following[1]]
    return held


def _to_brackets(chunks: Iterable[bytes], most_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The text in pieces, each with the bracket on which it ends. The last has none."""
    held: list[bytes] = []
    size, opened = 0, b""  # The quote, and the backslash, that the last chunk left open.
    for chunk in chunks:
        text, start = opened + chunk, len(opened)
        for found in _TO_BRACKET.finditer(text):
            if size <= most_bytes:
                held.append(text[start : found.end()])
            start, size = found.end(), size + found.end() - start
            if not found[1]:
                opened = found[2] + found[3] if found[2] else b""
                break
            yield b"".join(held), found[1]
            held, size = [], 0
    yield b"".join(held), b""


class Found(NamedTuple):
    place: str
    format: str
    conversation: Conversation


def conversations(
    records: Iterator[Record],
    format_name: str | None,
    unfolding: Unfolding,
    attachments: Attachments | None,
) -> Iterator[Found | Refused]:
    usual, records = ("", records) if format_name else _first_format(records)
    repeats: Counter[str] = Counter()
    for place, value, size, fault in records:
        if fault:
            yield Refused(place, fault)
            continue
        if isinstance(value, dict) and BACKUP_HEADER in value:
            problem = "a backup must be read as it was written: as JSONL, from its first line"
            yield Refused(place, FormatError(problem))
            return
        try:
            name = _format_of(value, format_name, usual)
            conversation = _decode(value, name, place, unfolding)
            _name(conversation, value, name, repeats)
            if attachments and name in _CHATS:
                attachments.fill(conversation, size)
        except ChatLedgerError as error:
            fault = type(error)(str(error).removeprefix(f"{place}: "))
        except ValidationError as error:
            fault = FormatError(describe(error))
        except RecursionError:
            fault = LimitError("the JSON is nested too deep to read")
        if fault:
            yield Refused(place, fault, is_conversation(value), _title(value))
        else:
            yield Found(place, name, conversation)


def _name(conversation: Conversation, value: Any, name: str, repeats: Counter[str]) -> None:
    """With no id, the record names it. The format does not: `format=` may differ."""
    if name == "open_webui" and "messages" in value:  # 0.1.0 took these for requests.
        conversation.former_key = f"{BY_CONTENT}{digest(value)}:1"
    elif name != "history" and not conversation.session.key:
        repeats[content := digest(value)] += 1
        conversation.session.key = f"{BY_CONTENT}{content}:{repeats[content]}"
        if (mended := well_formed(text := to_json(value))) != text:  # As arrays once were read.
            conversation.former_key = f"{BY_CONTENT}{digest(json.loads(mended))}:{repeats[content]}"


def _first_format(records: Iterator[Record]) -> tuple[str, Iterator[Record]]:
    """The first format that shows. Lines of plain text fit two, and follow their neighbours."""
    seen, size = [], 0
    for record in records:
        seen.append(record)
        size += record.size + 1000
        if len(names := recognise(record.value)) == 1:
            return names[0], chain(seen, records)
        if size > _LOOK_AHEAD_BYTES:
            break
    return "", chain(seen, records)


def _format_of(value: Any, given: str | None, usual: str) -> str:
    if isinstance(value, claude_code.Transcript):
        if given not in (None, "claude_code"):
            raise FormatError(f"not {given}, but Claude Code's transcript")
        return "claude_code"
    if (kind := other_kind(value)) and not is_conversation(value):
        raise FormatError(f"not a conversation, but {kind}")
    names = [given] if given else recognise(value)
    if len(names) > 1:
        raise FormatError(f"ambiguous: it has signs of {' and of '.join(names)}; give `format`")
    if names:
        return names[0]
    if is_conversation(value):
        return usual if usual in _SHARE_MESSAGES else _SHARE_MESSAGES[0]
    if usual:
        return usual  # Whose reader says what is missing.
    raise FormatError(f"not a conversation in a known format; expected {_EXPECTED}")


def _decode(value: Any, name: str, place: str, unfolding: Unfolding) -> Conversation:
    if isinstance(value, claude_code.Transcript):
        return value
    if not isinstance(value, dict):
        raise FormatError("a conversation should be an object")
    if name == "claude_code":
        raise FormatError("not Claude Code's transcript, which has an entry on each line")
    most = unfolding.most_messages
    if name == "history":
        return Conversation(*history_format.decode(value, place, most))
    if name in _CHATS:
        return _CHATS[name](value, unfolding)
    check_messages(count_messages(value), most)
    decoded = decode_sharegpt(value, most) if name == "sharegpt" else decode_request(value, name)
    check_messages(len(decoded.messages), most)
    check(value, name, decoded)
    return decoded


def _title(value: Any) -> str:
    title = isinstance(value, dict) and (value.get("title") or value.get("name"))
    return well_formed(title) if isinstance(title, str) else ""
