"""What a reader passed over. A record whose words, calls or results were missed is no success.

The providers' decoders keep whatever they do not know in `extras` or in an opaque part, which is
right for a new kind of block, and wrong for a file in some other dialect.
"""

import re
from collections.abc import Container

from chatledger.errors import FormatError
from chatledger.formats.shared.wire import Json, child, dicts, string
from chatledger.models import Message, OpaquePart
from chatledger.transfer.conversations import Conversation, is_blank, warn

# Keys that may hold the words of a block or a turn, and those that hold words of their own.
_SAID = "output|result|prompt|question|utterance|response|reply|answer"
_WORDS = re.compile(f"(?i)text|value|contents?|parts|message|msg|body|data|kwargs|{_SAID}")
_FURTHER_WORDS = re.compile(f"(?i){_SAID}")
_RESULTS = re.compile(r"content|output|result")
_TOOLS = re.compile(r"(?i)(tool|function)[-_]?(call|use|invocation|result|response|output)s?")
_ARGUMENTS = re.compile(r"arguments|args|parameters|input")
_EMPTY: tuple[object, ...] = None, "", "{}", [], {}
_ANSWERS = {"tool_use_id", "functionResponse", "function_response", "output"}
_TEXT_BLOCKS = "", "text", "input_text", "output_text"
# The keys for words and tools that each format reads in a turn, if more than `content`.
_READ = {
    "openai_chat": {"content", "tool_calls", "function_call"},
    "gemini": {"parts"},
    "sharegpt": {"value", "content", "tool_calls", "function_call"},
    "ai_sdk": {"parts"},
    "claude": {"text", "content"},
    "open_webui": {"content", "output"},
}
_TURNS = "messages", "conversations", "conversation", "contents", "input"
# What data sets keep beside their turns.
_BESIDE = re.compile(
    r"(\w+_)?(chosen|rejected|completion|response|output|answer|choices|prompt|question|reference"
    r"|system|instruction|target|ideal|history|images|audios|videos|" + "|".join(_TURNS) + ")"
)
# What a turn may hold beside its words, or in their place, that no reader takes for such.
_ASIDE = "thinking", "refusal", "audio", "additional_kwargs", "code_executions"


def _turns(record: Json) -> tuple[str, list[Json]]:
    """The key of a request's or a data set's turns, and those."""
    key = next((key for key in _TURNS if dicts(record.get(key))), "")
    return key, dicts(record.get(key))


def count_messages(record: Json) -> int:
    """About how many messages a request has, before any is built. Each tool's result is one."""
    pieces = (dicts(turn.get("content") or turn.get("parts")) for turn in _turns(record)[1])
    return sum(max(1, sum(not _ANSWERS.isdisjoint(p) for p in turn)) for turn in pieces)


def check(record: Json, name: str, conversation: Conversation) -> None:
    """Raise if a turn was not understood, and warn of words that stand outside the turns."""
    key, wires = _turns(record)
    for index, turn in enumerate(wires):
        check_turn(turn, name, f"{key}[{index}]")
    for spelling in ("systemInstruction", "system_instruction") if name == "gemini" else ():
        check_turn(child(record, spelling), name, spelling)
    if all(map(is_blank, conversation.messages)):
        _check_silence(wires, name)
    for message in conversation.messages:
        if problem := _missed_piece(message, name):
            raise FormatError(f"the format {name} cannot read {problem}")
    rest = conversation.session.extras.get(name, {})
    said = (key for key, value in rest.items() if value and not isinstance(value, int | float))
    if beside := [key[:40] for key in said if _BESIDE.fullmatch(key)]:
        warn(f"{', '.join(beside)}: kept in session.extras[{name!r}], not read as messages")
    warn_aside([turn for turn in wires if turn.get("type") in (None, "message")])


def warn_aside(wires: list[Json]) -> None:
    if aside := [key for key in _ASIDE if any(turn.get(key) for turn in wires)]:
        warn(f"{', '.join(aside)}: kept in the messages' extras, not read as text or calls")


def _check_silence(wires: list[Json], name: str) -> None:
    """Where no turn says anything, any key that is not read may be where the words are."""
    read = {"role", "from", "type", "id", "name", *_ASIDE, *_READ.get(name, {"content"})}
    for key in (key for turn in wires for key in turn if key not in read and string(turn, key)):
        raise FormatError(f"its turns have no text where {name} reads it, but have {key[:40]!r}")


def check_turn(turn: Json, name: str, place: str) -> None:
    """Raise if a turn has calls or results, or all its words, under a key that is not read."""
    if name == "openai_responses" and turn.get("type") not in (None, "message"):
        return  # Each kind of item has keys of its own.
    for part in dicts(turn.get("parts")) if name == "ai_sdk" else ():
        _check_ui_part(part, place)
    read = _READ.get(name, {"content"})
    for key in (key for key, value in turn.items() if value and key not in read):
        if _TOOLS.fullmatch(key) or (
            _WORDS.fullmatch(key) and not any(_says(turn.get(words)) for words in read)
        ):
            raise FormatError(f"{place} has {key!r}, which the format {name} does not read")
        if _FURTHER_WORDS.fullmatch(key):
            warn(f"{key}: stands beside a message's words, and is not read as text")


def _says(value: object) -> bool:
    """Whether there is more to a turn's content than empty blocks."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not key.endswith(("type", "timestamp"))]
    return any(map(_says, value)) if isinstance(value, list) else bool(value)


def _check_ui_part(part: Json, place: str) -> None:
    if "toolInvocation" in part:
        raise FormatError(f"{place} has a tool call of AI SDK 4; only 5 and later are read")
    if "toolCallId" in part:
        for usual, others in ("input", _ARGUMENTS), ("output", _WORDS):
            if part.get(usual) in _EMPTY and (key := _filled_key(part, others)):
                raise FormatError(f"{place} has a tool's {key!r}, which ai_sdk does not read")


def unread_words(wire: Json, read: Container[str]) -> list[str]:
    """The keys other than those `read` that, by their names, hold words."""
    return [key for key in wire if key not in read and _WORDS.fullmatch(key) and _says(wire[key])]


def opaque(block: Json, name: str) -> OpaquePart:
    """A chat's block of an unknown kind. Raises if it is text, and warns if it has some."""
    is_text = "text" in (block.get("type"), block.get("content_type"))
    if is_text and (key := _filled_key(block, _WORDS)):
        raise FormatError(f"the format {name} cannot read a text block's {key!r}")
    if any(string(block, key) for key in block if _WORDS.fullmatch(key)):
        kind = string(block, "type") or string(block, "content_type")
        warn(f"{name}'s block {kind[:40]!a}: kept in an OpaquePart, not read as text")
    return OpaquePart(provider=name, data=block)


def arguments_of(call: Json, usual: str) -> object:
    """A call's arguments, under its format's key or else under another that is common."""
    return _under(call, usual, _ARGUMENTS)


def result_of(wire: Json, usual: str) -> object:
    """What a tool answered, under its format's key or else under another that is common."""
    return _under(wire, usual, _RESULTS)


def _under(wire: Json, usual: str, names: re.Pattern[str]) -> object:
    return wire.get(usual if wire.get(usual) not in _EMPTY else _filled_key(wire, names) or usual)


def _filled_key(wire: Json, names: re.Pattern[str]) -> str:
    return next((k for k, value in wire.items() if names.fullmatch(k) and value not in _EMPTY), "")


def _kept_aside(extras: Json, name: str, names: re.Pattern[str]) -> str:
    """One of these keys, if the remainder of a call or a result has it, or an object in that."""
    keys = child(child(extras, name), "keys")
    found = (_filled_key(wire, names) for wire in dicts([keys, *keys.values()]))
    return next(filter(None, found), "")


def _missed_piece(message: Message, name: str) -> str:
    if any(not call.name for call in message.tool_calls):
        return "a tool call that has no name where that format keeps it"
    for call in message.tool_calls:
        if call.arguments in _EMPTY and (key := _kept_aside(call.extras, name, _ARGUMENTS)):
            return f"a tool call's {key!r}"
    is_empty_result = message.role == "tool" and not message.parts and message.content in _EMPTY
    if is_empty_result and (key := _kept_aside(message.extras, name, _WORDS)):
        return f"a tool result's {key!r}"
    for block in (part.data for part in message.parts if isinstance(part, OpaquePart)):
        kind = string(block, "type")
        if name == "gemini":  # Its parts have no type, but are named by their key.
            kind = "text" if _filled_key(block, _WORDS) else kind or "known"
        has_words = string(block, "text") or string(block, "value") or string(block, "reasoning")
        has_more = any(value for key, value in block.items() if key != "type")
        if has_words or (has_more and (kind in _TEXT_BLOCKS or _TOOLS.fullmatch(kind))):
            keys = ", ".join(ascii(key[:40]) for key in [*block][:5])
            of_type = f" of type {given[:40]!a}" if (given := string(block, "type")) else ""
            return f"a block{of_type} with the keys {keys}"
    return ""
