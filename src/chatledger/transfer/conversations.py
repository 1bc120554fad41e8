"""How much a conversation may hold. Memory follows the number of its values as well as its size.

What a bulk import is given, and what it answers with.

A conversation that was read from a file, and what its readers share.

A chat whose edits and retries made a tree, as paths from its root. Nothing here recurses.

What a reader passed over. A record whose words, calls or results were missed is no success.

The providers' decoders keep whatever they do not know in `extras` or in an opaque part, which is
right for a new kind of block, and wrong for a file in some other dialect.

The files that a data export holds beside its conversations, as parts of their messages.
"""

import base64
import hashlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from chatledger.context.pairing import answered_calls
from chatledger.errors import (
    ChatLedgerError,
    ChatLedgerWarning,
    FormatError,
    InvalidInputError,
    LimitError,
    StorageError,
)
from chatledger.formats.shared.media import ANY_IMAGE, guess_type, inline, true_type
from chatledger.formats.shared.wire import Json, child, filled, string, to_json, without
from chatledger.models import (
    ContentPart,
    FilePart,
    ImagePart,
    Message,
    OpaquePart,
    ReasoningPart,
    Session,
    TextPart,
)
from chatledger.models.messages import well_formed

MAX_MESSAGES = 100_000

_VALUES_PER_MESSAGE = 10
# Up to the next comma or opening bracket outside a string: there is about one for each value.
_TO_NEXT_VALUE = re.compile(r'(?:[^",[{]++|"(?:[^"\\]++|\\.?)*+"?)*+(?:[,[{]|\Z)', re.DOTALL)


def check_messages(count: int, most: int) -> None:
    if count > most:
        raise LimitError(f"more than the limit of {most} messages; raise `max_messages`")


def most_values(most_messages: int) -> int:
    return _VALUES_PER_MESSAGE * max(most_messages, MAX_MESSAGES)


def too_many_values(most_messages: int) -> LimitError:
    return LimitError(
        f"more than the limit of {most_values(most_messages)} JSON values; raise `max_messages`,"
        f" each of which allows {_VALUES_PER_MESSAGE}"
    )


def check_values(text: str | bytes | bytearray, most_messages: int) -> None:
    """Refuse JSON of too many values before any of them is built."""
    most = most_values(most_messages)
    if len(text) <= most:
        return
    if not isinstance(text, str):  # Only ASCII matters, and Latin-1 takes one byte for each.
        encoding = json.detect_encoding(text)
        text = text.decode("latin-1" if encoding.startswith("utf-8") else encoding, "replace")
    may_have_more = sum(map(text.count, ",[{")) > most
    if may_have_more and next(islice(_TO_NEXT_VALUE.finditer(text), most, None), None):
        raise too_many_values(most_messages)


T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ImportLimits:
    """Bounds on one conversation and its attachments, and on what a ZIP unpacks to."""

    conversation_bytes: int = 64 * 2**20
    depth: int = 200
    unpacked_bytes: int = 8 * 2**30
    max_messages: int = MAX_MESSAGES
    attachment_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise InvalidInputError(f"{name}: expected a positive integer")


@dataclass(frozen=True, slots=True)
class ImportEntry:
    """One conversation: its `place` in the source, and how many `messages` were added."""

    place: str
    session_id: int | None = None
    key: str | None = None
    title: str = ""
    messages: int = 0
    reason: str = ""


@dataclass(frozen=True)
class ImportReport:
    """What became of each conversation. Those `skipped` or `failed` give a `reason`."""

    imported: list[ImportEntry] = field(default_factory=list)
    skipped: list[ImportEntry] = field(default_factory=list)
    failed: list[ImportEntry] = field(default_factory=list)


class Refused(NamedTuple):
    """What could not be read. `recognised` says that it was a conversation, though a broken one."""

    place: str
    fault: ChatLedgerError
    recognised: bool = False
    title: str = ""
    key: str | None = None


def until_fault(place: str, items: Iterable[T]) -> Iterator[T | Refused]:
    """The items of one file and the fault that ends them, so that the next file is still read."""
    try:
        yield from items
    except (FormatError, LimitError, StorageError) as fault:
        fault.args = (str(fault).removeprefix(f"{place}: "),)
        yield Refused(place, fault)


def format_named(name: str, known: tuple[str, ...]) -> str:
    if (spelled := name.replace("-", "_")) not in known:
        raise InvalidInputError(f"format: expected one of {', '.join(known)}")
    return spelled


BY_CONTENT = "import:"  # Starts the key of a conversation that has no id.

_EPOCH = datetime.fromtimestamp(0, UTC)
_YEAR_5000 = 95_617_584_000


@dataclass
class Conversation:
    """A session to store. `branch` names a path through a chat, and stays as that path grows.

    `tree`, if variants were asked for, has every message after the key of the one that it follows:
    each branch whole, the eldest first.
    `former_key` is the key under which an earlier release would have stored it, if another.
    """

    session: Session
    messages: list[Message]
    branch: str = ""
    forks: list["Conversation"] = field(default_factory=list)
    tree: list[tuple[str | None, Message]] = field(default_factory=list)
    former_key: str = ""


def digest(value: object) -> str:
    """A name for a JSON value, whatever its key order. Stored keys hold it: never change it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def milliseconds(time: object) -> int:
    """Unix milliseconds for Unix seconds or an ISO 8601 time; 0 for anything else."""
    if isinstance(time, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", time):
        time = float(time)
    elif isinstance(time, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(time)
            since_1970 = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
            return max(0, since_1970 // timedelta(milliseconds=1))
    if not isinstance(time, int | float) or not 0 < time < _YEAR_5000 * 1000:
        return 0
    # Some of ChatGPT's times are in milliseconds already.
    return int(time) if time > _YEAR_5000 else round(time * 1_000_000) // 1000


def as_text(value: object) -> str:
    """A string as it is, and any other JSON value spelled out."""
    return value or "" if isinstance(value, str | None) else to_json(value)


def dicts(value: object) -> list[dict[str, Any]]:
    """The objects in an optional list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def message_of(pieces: Iterable[ContentPart], **fields: Any) -> Message:
    """A message that has parts only if it is more than text and reasoning."""
    parts: list[ContentPart] = []
    thoughts = []
    for piece in pieces:
        if isinstance(piece, ReasoningPart):
            thoughts.append(piece.text)
        elif not isinstance(piece, TextPart) or piece.text:
            parts.append(piece)
    fields["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts):
        return Message(content="\n".join(texts), **fields)
    return Message(parts=parts, **fields)


def text_file(text: str, mime_type: str, **fields: Any) -> FilePart:
    """An upload of `mime_type`, whose data is the `text` that was extracted from it, if any."""
    data = base64.b64encode(well_formed(text).encode()).decode()
    return FilePart(data=data, mime_type="text/plain" if text else mime_type, **fields)


def link_results(messages: list[Message]) -> None:
    """Give each result the id of the call that it answers, and the tool's name if it has none."""
    for index, pair in answered_calls(messages).items():
        result = messages[index]
        vars(result).update(tool_call_id=pair.call.id, name=result.name or pair.call.name)


def is_blank(message: Message) -> bool:
    said = message.content or message.parts or message.reasoning_content or message.tool_calls
    return not said and message.role != "tool"


# Each fork repeats the path to it, so a small file could ask for a vast number of rows.
MAX_FORKED_NODES = 1_000_000
# Storing a variant takes as long as storing this many messages.
_MESSAGES_PER_VARIANT = 50


@dataclass(frozen=True)
class Unfolding:
    """What becomes of a chat's other branches, and how many messages it may have in all."""

    forks: bool
    variants: bool
    most_messages: int


@dataclass(slots=True)
class Node:
    parent: str | None
    time: int = 0
    branch: str = "first"
    depth: int = 0
    children: list[str] = field(default_factory=list)


# Gives the messages of the node with this id, given the latest that lead up to it.
Reader = Callable[[str, list[Message]], Iterable[Message]]


def short_id(given: str) -> str:
    """An export's id, in a form that fits into a key."""
    return given if 0 < len(given) <= 100 and given.isprintable() else digest(given)


def session_of(name: str, record: Json, chat_id: object, keys: tuple[str, ...]) -> Session:
    """`keys` name the title, the model, the two times, and then what else stays out of `extras`."""
    title, model, created, updated = keys[:4]
    return Session(
        key=f"{name}:{short_id(given) if (given := as_text(chat_id)) else digest(record)}",
        title=string(record, title),
        model=string(record, model),
        created_at=milliseconds(record.get(created)),
        updated_at=milliseconds(record.get(updated)),
        extras={name: filled(**without(record, *keys))},
    )


def unfold(
    session: Session, nodes: dict[str, Node], current: str, read: Reader, unfolding: Unfolding
) -> Conversation:
    """The path to `current`, or else to the latest leaf, and on request every other path."""
    roots = _link(nodes)
    times = [node.time for node in nodes.values() if node.time]
    session.created_at = session.created_at or min(times, default=0)
    session.updated_at = max([session.updated_at, *times])
    leaves = [name for name, node in nodes.items() if not node.children]
    if not leaves:
        return Conversation(session, [])
    if current not in nodes:
        current = max(reversed(leaves), key=lambda name: nodes[name].time)
    others = [leaf for leaf in leaves if unfolding.forks and leaf != current]
    _check_branches([nodes[leaf] for leaf in leaves if leaf != current], unfolding)
    known: dict[str, list[Message]] = {}
    total = 0

    def read_once(name: str, before: list[Message]) -> list[Message]:
        nonlocal total
        if name not in known:
            known[name] = _keyed(read(name, before), name, nodes[name].time or session.created_at)
            check_messages(total := total + len(known[name]), unfolding.most_messages)
        return known[name]

    def follow(leaf: str) -> Conversation:
        messages: list[Message] = []
        for name in _path(nodes, leaf):
            messages += read_once(name, messages)
        return Conversation(session, messages, nodes[leaf].branch)

    conversation = follow(current)
    conversation.forks = [fork for leaf in others if (fork := follow(leaf)).messages]
    if unfolding.variants:
        conversation.tree = list(_depth_first(nodes, roots, read_once))
    session.model = session.model or next(
        (message.model for message in reversed(conversation.messages) if message.model), ""
    )
    return conversation


def _check_branches(leaves: list[Node], unfolding: Unfolding) -> None:
    if unfolding.forks and sum(leaf.depth for leaf in leaves) > MAX_FORKED_NODES:
        raise LimitError(f"its forks would pass {MAX_FORKED_NODES} messages; omit `branches`")
    most = unfolding.most_messages // _MESSAGES_PER_VARIANT
    if unfolding.variants and len(leaves) > most:
        raise LimitError(f"more than {most} variants; raise `max_messages`, or omit `variants`")


def _depth_first(
    nodes: dict[str, Node], roots: list[str], read: Reader
) -> Iterator[tuple[str | None, Message]]:
    waiting: list[tuple[str, list[Message]]] = [(name, []) for name in reversed(roots)]
    while waiting:
        name, before = waiting.pop()
        for message in read(name, before):
            yield before[-1].key if before else None, message
            before = [message]
        waiting += [(child, before) for child in reversed(nodes[name].children)]


def _link(nodes: dict[str, Node]) -> list[str]:
    """Fill in children, eldest first, depths and branches, and return the roots.

    An eldest child continues its parent's branch.
    """
    top = Node(None)
    for name, node in nodes.items():
        (top if node.parent is None else nodes.get(node.parent, top)).children.append(name)
    if len({nodes[root].parent for root in top.children}) > 1:
        raise FormatError("a message names a parent that is not in the conversation")
    reached = [top]
    for parent in reached:
        parent.children.sort(key=lambda name: (nodes[name].time, name))
        for rank, name in enumerate(parent.children):
            node = nodes[name]
            node.branch = short_id(name) if rank else parent.branch
            node.depth = parent.depth + 1
            reached.append(node)
    if len(reached) <= len(nodes):
        raise FormatError("the parents of its messages form a cycle")
    return top.children


def _path(nodes: dict[str, Node], leaf: str) -> list[str]:
    path = [leaf]
    while (parent := nodes[path[-1]].parent) in nodes:
        path.append(parent)
    return path[::-1]


def _keyed(read: Iterable[Message], name: str, time: int) -> list[Message]:
    messages = [message for message in read if not is_blank(message)]
    for number, message in enumerate(messages):
        vars(message).update(key=short_id(name) + (f"#{number}" if number else ""), created_at=time)
    return messages


_WORDS = re.compile(r"(?i)text|value|contents?|parts|message|msg|body|data|kwargs|output|result")
_TURN_WORDS = re.compile(_WORDS.pattern + "|prompt|question|utterance|response|reply|answer")
_RESULTS = re.compile(r"content|output|result")
_TOOLS = re.compile(r"(?i)(tool|function)[-_]?(call|use|invocation|result|response|output)s?")
_ARGUMENTS = re.compile(r"arguments|args|parameters|input")
_EMPTY: tuple[object, ...] = None, "", "{}", [], {}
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


def turns(record: Json) -> tuple[str, list[Json]]:
    """The key of a request's or a data set's turns, and those."""
    key = next((key for key in _TURNS if dicts(record.get(key))), "")
    return key, dicts(record.get(key))


def check(record: Json, name: str, conversation: Conversation) -> None:
    """Raise if a turn was not understood, and warn of words that stand outside the turns."""
    key, wires = turns(record)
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
        _warn(f"{', '.join(beside)}: kept in session.extras[{name!r}], not read as messages")
    warn_aside([turn for turn in wires if turn.get("type") in (None, "message")])


def warn_aside(wires: list[Json]) -> None:
    if aside := [key for key in _ASIDE if any(turn.get(key) for turn in wires)]:
        _warn(f"{', '.join(aside)}: kept in the messages' extras, not read as text or calls")


def _check_silence(wires: list[Json], name: str) -> None:
    """Where no turn says anything, any key that is not read may be where the words are."""
    read = {"role", "from", "type", "id", "name", *_ASIDE, *_READ.get(name, {"content"})}
    for key in (key for turn in wires for key in turn if key not in read and string(turn, key)):
        raise FormatError(f"its turns have no text where {name} reads it, but have {key[:40]!r}")


def _warn(problem: str) -> None:
    warnings.warn(problem, ChatLedgerWarning, stacklevel=3)


def check_turn(turn: Json, name: str, place: str) -> None:
    """Raise if a turn has calls or results, or all its words, under a key that is not read."""
    if name == "openai_responses" and turn.get("type") not in (None, "message"):
        return  # Each kind of item has keys of its own.
    read = _READ.get(name, {"content"})
    if turn.keys() <= read | {"role"}:
        return
    has_words = any(turn.get(key) for key in read if _WORDS.fullmatch(key))
    if name == "ai_sdk" and any("toolInvocation" in part for part in dicts(turn.get("parts"))):
        raise FormatError(f"{place} has a tool call of AI SDK 4; only 5 and later are read")
    for key, value in turn.items():
        matters = _TOOLS.fullmatch(key) or (not has_words and _TURN_WORDS.fullmatch(key))
        if matters and value and key not in read:
            raise FormatError(f"{place} has {key!r}, which the format {name} does not read")


def opaque(block: Json, name: str) -> OpaquePart:
    """A chat's block of an unknown kind. Raises if it is text, and warns if it has some."""
    is_text = "text" in (block.get("type"), block.get("content_type"))
    if is_text and (key := _filled_key(block, _WORDS)):
        raise FormatError(f"the format {name} cannot read a text block's {key!r}")
    if any(string(block, key) for key in block if _WORDS.fullmatch(key)):
        kind = string(block, "type") or string(block, "content_type")
        _warn(f"{name}'s block {kind[:40]!a}: kept in an OpaquePart, not read as text")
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


# ChatGPT starts a file's name with its id. Claude's ids are UUIDs.
_ID = re.compile(r"(?:^|/)(file[-_][a-z0-9]+)|([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.I)


class HeldFile(NamedTuple):
    path: str
    size: int
    read: Callable[[], bytes]


class Attachments:
    """The files of one export. They are listed only when a message first names one."""

    def __init__(self, list_files: Callable[[], Iterable[HeldFile]], most_bytes: int) -> None:
        self._list_files, self._most_bytes = list_files, most_bytes

    def fill(self, conversation: Conversation, size: int) -> None:
        """Put the bytes into the parts that only name a file, where the export has it.

        `size` is that of the conversation's JSON, all of which might be in one message.
        """
        lines = conversation, *conversation.forks
        every = chain((message for _, message in conversation.tree), *(c.messages for c in lines))
        messages = {id(message): message for message in every if message.parts}.values()
        wanted = [
            (message.parts, index, part, file)
            for message in messages
            for index, part in enumerate(message.parts)
            if isinstance(part, FilePart) and not part.data and (file := self._find(part))
        ]
        sizes: Counter[int] = Counter()
        for parts, *_, file in wanted:
            sizes[id(parts)] += file.size
        # Writing a message takes several times its size.
        if sizes and max(sizes.total(), 4 * (size + max(sizes.values()))) > self._most_bytes:
            raise LimitError(
                f"its attachments pass the limit of {self._most_bytes} bytes, of which one message"
                " may take a quarter; raise `attachment_bytes`, or give `attachments=False`"
            )
        for parts, index, part, file in wanted:
            parts[index] = _with_data(part, file)

    def _find(self, part: FilePart) -> HeldFile | None:
        found = self._by_id.get(part.file_id.rpartition("/")[2])
        # Many of Claude's files have nothing but a name.
        return found or (self._by_name.get(part.filename) if part.provider == "claude" else None)

    @cached_property
    def _files(self) -> list[HeldFile]:
        return [file for file in self._list_files() if file.size and "__MACOSX/" not in file.path]

    @cached_property
    def _by_id(self) -> dict[str, HeldFile]:
        return {ours or uuid: file for file in self._files for ours, uuid in _ID.findall(file.path)}

    @cached_property
    def _by_name(self) -> dict[str, HeldFile]:
        """Not a name that two files have, nor JSON, in which the export keeps the account."""
        named = [(file.path.rpartition("/")[2], file) for file in self._files]
        uses = Counter(name for name, _ in named)
        return {name: f for name, f in named if uses[name] == 1 and not name.endswith(".json")}


def _with_data(part: FilePart, file: HeldFile) -> ContentPart:
    data, noted = base64.b64encode(file.read()).decode(), child(part.extras, part.provider)
    names = part.filename, file.path, f".{string(noted, 'format')}"
    guessed = next(filter(None, map(guess_type, names)), part.mime_type)
    mime_type = guessed if part.mime_type in ("", ANY_IMAGE) else part.mime_type
    held = inline(data, mime_type or "application/octet-stream")
    if isinstance(held, FilePart):
        return part.model_copy(update={"data": data, "mime_type": held.mime_type})
    if isinstance(held, ImagePart):
        held.mime_type = true_type(held)
    held.extras = {part.provider: noted | filled(file_id=part.file_id, filename=part.filename)}
    return held
