"""Telling a conversation's format by its structure.

The top-level values of a document, one at a time: its lines, or the items of its array.

From the records of a document to conversations that are ready to store.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from chatledger.errors import ChatLedgerError, FormatError, LimitError
from chatledger.formats.shared.wire import Json, child, string
from chatledger.models import Role
from chatledger.models.messages import describe, well_formed
from chatledger.transfer import chatgpt, claude, history_format, open_webui
from chatledger.transfer.conversations import (
    BY_CONTENT,
    Attachments,
    Conversation,
    ImportLimits,
    Refused,
    Unfolding,
    check,
    check_messages,
    check_values,
    dicts,
    digest,
    most_values,
    too_many_values,
    turns,
)
from chatledger.transfer.data_sets import READERS, ROLES, decode_request, decode_sharegpt
from chatledger.transfer.sources import CUT_SHORT, HEAD_BYTES, NOT_FINITE, Document, parse, repeated

_BY_KEY = {
    "mapping": "chatgpt",
    "chat_messages": "claude",
    "conversations": "sharegpt",
    "contents": "gemini",
}
BACKUP_HEADER = "chatledger_backup"
EXPECTED = f"an object with one of the keys messages, input, chat, {', '.join(_BY_KEY)}"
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


_NOT_JSON = "not valid JSON"
_CONTAINERS = {"start_map": dict, "start_array": list}
_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_NOT_A_NUMBER = re.compile(r"[:,\[ ] *(NaN|-?Infinity)(?= *[,}\]\\\n]|  )")
_LONG_NUMBER = re.compile(rb"(?<!\d)(\d{4000})(\d)")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class Record(NamedTuple):
    """A JSON value of about `size` bytes, or the `fault` that kept it from being read."""

    place: str
    value: Any = None
    size: int = 0
    fault: ChatLedgerError | None = None


def records(document: Document, limits: ImportLimits) -> Iterator[Record]:
    """A fault in a line spoils that line alone; a syntax error in an array, all that follows."""
    if not _has_lines(document.head):
        yield from _items(document, limits)
        return
    for place, line in lines(document, limits.conversation_bytes):
        try:
            if line is None:
                raise _too_large(limits)
            check_values(line, limits.max_messages)
            value = parse(line)
            if line.count(b"[") + line.count(b"{") > limits.depth:
                _check_depth(value, limits)
            record = Record(place, value, len(line))
        except ChatLedgerError as fault:
            record = Record(place, fault=type(fault)(str(fault)))
        yield record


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


def lines(document: Document, most_bytes: int) -> Iterator[tuple[str, bytes | None]]:
    """Each line that is not blank, with its place. One that is too long comes as None, early."""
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
                    yield f"{document.name}, line {number}", None


def _check_depth(value: Any, limits: ImportLimits) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.depth):
        inner = (item for one in level for item in (one.values() if type(one) is dict else one))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise _too_deep(limits)


def _too_large(limits: ImportLimits) -> LimitError:
    limit = limits.conversation_bytes
    return LimitError(f"larger than the limit of {limit} bytes; raise `conversation_bytes`")


def _too_deep(limits: ImportLimits) -> LimitError:
    return LimitError(f"nested deeper than the limit of {limits.depth}; raise `depth`")


def _items(document: Document, limits: ImportLimits) -> Iterator[Record]:
    events = chain.from_iterable(_events(document.chunks, limits))
    number, in_array, is_first, place = 0, False, False, document.name
    try:
        for event in events:
            if event[0] == "end_array" or (event[0] == "start_array" and not in_array):
                is_first = in_array = not in_array
                continue
            number += 1
            place = document.name + f", conversation {number}" * (in_array or number > 1)
            value, size, fault, depth = _build(event, events, limits)
            if is_first and is_message(value):  # The array is one conversation.
                rest, size, fault, depth = _build(("start_array", None), events, limits, size)
                value, in_array = rest if fault else {"messages": [value, *rest]}, False
                place = document.name + f", conversation {number}" * (number > 1)
            elif type(value) is list and value and is_message(value[0]):
                value = {"messages": value}
            is_first = False
            yield Record(place, value, size, fault)
            while depth:  # The rest of a value that was refused.
                kind, _ = next(events)
                depth += kind.startswith("start_") - kind.startswith("end_")
            place = f"{document.name}, after conversation {number}"
    except (FormatError, LimitError) as fault:
        problem = str(fault)
        if problem == _NOT_JSON and document.is_all_in_head and (in_array or number <= 1):
            problem = _located(document.head)
        yield Record(place, fault=type(fault)(problem))


def _located(data: bytes) -> str:
    """The streaming parser gives no line or column, which whoever edited a small file needs."""
    try:
        parse(data)
    except ChatLedgerError as fault:
        if str(fault).startswith(_NOT_JSON):
            return str(fault)
    return _NOT_JSON


def _build(
    first: tuple[str, Any], events: Iterator[tuple[str, Any]], limits: ImportLimits, size: int = 0
) -> tuple[Any, int, ChatLedgerError | None, int]:
    """The value that starts with `first` and its size, or a fault and the depth that it is at."""
    outermost: list[Any] = []
    here: Any = outermost
    around: list[Any] = []
    key, most_bytes, room = None, limits.conversation_bytes, most_values(limits.max_messages)
    for kind, value in chain([first], events):
        size += 2
        if type(value) is str:
            size += len(value) if value.isascii() else len(value.encode())
        room -= kind != "map_key"  # An object or an array, which takes more memory, counts twice.
        if kind == "map_key":
            if (key := value) in here:
                return None, 0, repeated(key), len(around)
        elif kind == "end_map" or kind == "end_array":
            here = around.pop()
        elif container := _CONTAINERS.get(kind):
            around.append(here)
            here = _put(here, key, container())
            if len(around) > limits.depth:
                return None, 0, _too_deep(limits), len(around)
        else:
            _put(here, key, float(value) if type(value) is Decimal else value)
        if size > most_bytes or room < 0:
            fault = too_many_values(limits.max_messages) if room < 0 else _too_large(limits)
            return None, 0, fault, len(around)
        if not around:
            break
    return outermost[0], size, None, 0


def _put(container: Any, key: str | None, value: Any) -> Any:
    if type(container) is dict:
        container[key] = value
    else:
        container.append(value)
    return value


def _events(chunks: Iterable[bytes], limits: ImportLimits) -> Iterator[list[tuple[str, Any]]]:
    """The parser's events, in batches. A value that does not end raises."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    held, stalled, due, problem = bytearray(), 0, 0, _NOT_JSON
    most = limits.conversation_bytes + HEAD_BYTES
    try:
        for chunk in chunks:
            held += chunk
            # An unfinished string is scanned anew each time, so ever more is taken at once.
            if len(held) >= due or stalled + len(held) > most:
                if ready := _take_mended(held):
                    parser.send(ready)
                stalled = 0 if events else stalled + len(ready)
                due = max(stalled, 2 * len(held))
                yield events
                events.clear()
            if stalled + len(held) > most:
                raise LimitError(f"{_too_large(limits)}. The rest of the file was not read")
        if ready := _take_mended(held + b" ")[:-1]:
            parser.send(ready)
        problem = CUT_SHORT
        parser.close()
        problem = ""
    except (ijson.JSONError, UnicodeDecodeError, ArithmeticError) as error:
        problem = _cause(error) or problem
    yield events
    if problem:
        raise FormatError(problem)


def _cause(error: Exception) -> str:
    """In our words, since the parser's own message quotes the text around the fault."""
    if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error).partition("\\n")[0][:60]:
        return "not UTF-8 text"
    return NOT_FINITE if _NOT_A_NUMBER.search(str(error)) else ""


def _take_mended(held: bytearray) -> bytes:
    """Take what ends outside any escape or number, less two things that ijson's C parser fails on.

    It garbles a lone surrogate escape, and an integer too long for Python crashes the process.
    Writing a digit as an escape leaves a string as it is, and makes such a number a syntax error.
    """
    ready = bytes(held).rstrip(b"\\u0123456789abcdefABCDEF")
    del held[: len(ready)]
    if b"0" * 4001 in ready.translate(_DIGITS_AS_ZERO):
        ready = _LONG_NUMBER.sub(rb"\1\\u003\2", ready)
    return _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], ready)


_CHATS = {"chatgpt": chatgpt.decode, "claude": claude.decode, "open_webui": open_webui.decode}
FORMATS = ("history", *_CHATS, "sharegpt", *READERS)

_SHARE_MESSAGES = ("openai_chat", "anthropic")
_LOOK_AHEAD_BYTES = 2**22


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
    """With no id, the content names it. The format does not: `format=` may differ."""
    if name == "open_webui" and "messages" in value:  # 0.1.0 took these for requests.
        conversation.former_key = f"{BY_CONTENT}{digest(value)}:1"
    elif name != "history" and not conversation.session.key:
        repeats[content := digest(value)] += 1
        conversation.session.key = f"{BY_CONTENT}{content}:{repeats[content]}"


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
    raise FormatError(f"not a conversation in a known format; expected {EXPECTED}")


def _decode(value: Any, name: str, place: str, unfolding: Unfolding) -> Conversation:
    if not isinstance(value, dict):
        raise FormatError("a conversation should be an object")
    most = unfolding.most_messages
    if name == "history":
        return Conversation(*history_format.decode(value, place, most))
    if name in _CHATS:
        return _CHATS[name](value, unfolding)
    check_messages(len(turns(value)[1]), most)
    decoded = decode_sharegpt(value, most) if name == "sharegpt" else decode_request(value, name)
    check_messages(len(decoded.messages), most)
    check(value, name, decoded)
    return decoded


def _title(value: Any) -> str:
    title = isinstance(value, dict) and (value.get("title") or value.get("name"))
    return well_formed(title) if isinstance(title, str) else ""
