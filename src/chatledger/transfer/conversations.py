"""A conversation that was read from a file, what its readers share, and how much it may hold.

Edits and retries make a chat a tree, which `unfold` turns into paths. Nothing here recurses.
"""

import base64
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice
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
from chatledger.formats.shared.wire import Json, as_text, filled, string, without
from chatledger.models import ContentPart, FilePart, Message, ReasoningPart, Session, TextPart
from chatledger.models.messages import well_formed

MAX_MESSAGES = 100_000
# Each fork repeats the path to it, so a small file could ask for a vast number of rows.
MAX_FORKED_NODES = 1_000_000
BY_CONTENT = "import:"  # Starts the key of a conversation that has no id.
YEAR_5000 = 95_617_584_000

T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MESSAGES_PER_VARIANT = 50  # Storing a variant takes as long as storing this many messages.
_VALUES_PER_MESSAGE = 10
# Up to the next comma or opening bracket outside a string: there is about one for each value.
_TO_NEXT_VALUE = re.compile(r'(?:[^",[{]++|"(?:[^"\\]++|\\.?)*+"?)*+(?:[,[{]|\Z)', re.DOTALL)


def check_messages(count: int, most: int) -> None:
    if count > most:
        raise LimitError(f"more than the limit of {most} messages; raise `max_messages`")


def check_values(text: str | bytes | bytearray, most_messages: int) -> None:
    """Refuse JSON of too many values before any is built. Memory follows their number."""
    most = _VALUES_PER_MESSAGE * max(most_messages, MAX_MESSAGES)
    if len(text) <= most:
        return
    if not isinstance(text, str):  # Only ASCII matters, and Latin-1 takes one byte for each.
        encoding = json.detect_encoding(text)
        text = text.decode("latin-1" if encoding.startswith("utf-8") else encoding, "replace")
    may_have_more = sum(map(text.count, ",[{")) > most
    if may_have_more and next(islice(_TO_NEXT_VALUE.finditer(text), most, None), None):
        raise LimitError(
            f"more than the limit of {most} JSON values; raise `max_messages`, each of which"
            f" allows {_VALUES_PER_MESSAGE}"
        )


def warn(problem: str) -> None:
    warnings.warn(problem, ChatLedgerWarning, stacklevel=3)


@dataclass(frozen=True, kw_only=True)
class ImportLimits:
    """Bounds on one conversation and its attachments, and on what a ZIP unpacks to.

    A conversation within the defaults imports in 2 GB of memory.

    Args:
        conversation_bytes: Its JSON; 64 MiB by default.
        depth: Its nesting; 200. A stored value may nest 100 deep, whatever this is.
        unpacked_bytes: What is read of one ZIP; 8 GiB.
        max_messages: Its messages; 100,000. It may have a fiftieth as many variants, and ten times
            as many JSON values, but at least a million. With `branches=True`, a chat's forks may
            hold a million messages in all.
        attachment_bytes: Its attachments; 256 MiB. Those of one message, together with the JSON,
            may take a quarter of this.
    """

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


@dataclass
class Conversation:
    """A session to store. `branch` names a path through a chat, and stays as that path grows.

    `tree`, if variants are wanted, has every message after the key of the one that it follows:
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
    if not isinstance(time, int | float) or not 0 < time < YEAR_5000 * 1000:
        return 0
    # Some of ChatGPT's times are in milliseconds already.
    return int(time) if time > YEAR_5000 else round(time * 1_000_000) // 1000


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
        raise LimitError(
            f"more than {most} variants; raise `max_messages`, or give `variants=False`"
        )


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
