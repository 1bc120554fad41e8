"""How a LangGraph thread is kept in its session's state. It needs nothing of LangGraph's.

The names all start with `langgraph/`:

    c/<namespace>/<checkpoint id>!~       a checkpoint, without its values
    c/<namespace>/<checkpoint id>!<uuid>  the writes of one `put_writes`, in the order of calling
    v/<hash>                              one version of a channel's value
    m/<message id>                        the shell of an unusual message
    r/<hash>                              a chunk of a long list of message ids
    e/<message id>                        the LangChain id of a row that revises an earlier one
    imported                              set where the `inherited` rows are originals, not copies
    line                                  the next id, the ids on the line, and a trail of writes
    redacted                              the id of each redacted row, with its LangChain id

The first four are `Packed`: serialized, with a marker in the place of each message. A marker is a
dict whose only key is a token drawn for that value, so nothing in the value can pass for one.

A list of message ids is *folded*, so that its size hardly grows. Consecutive ids make one run,
`[first, count]`, and most conversations are a single run. Where there are many, each full group of
them is stored once as a *chunk*, named by its hash, and groups of those names likewise. Lists that
start alike share their chunks.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from chatledger.errors import FormatError, InvalidInputError
from chatledger.models import Message
from chatledger.models.facts import dig
from chatledger.models.messages import AnyMessage, json_object

__all__ = [
    "CHECKPOINTS",
    "CHUNKS",
    "IMPORTED",
    "LINE",
    "PREFIX",
    "REDACTED",
    "REVISIONS",
    "SHELLS",
    "VALUES",
    "Folded",
    "Packed",
    "Redaction",
    "digest",
    "fold",
    "missing_chunks",
    "unfold",
]

PREFIX = "langgraph/"
CHECKPOINTS, VALUES, SHELLS, CHUNKS, REVISIONS = (f"{PREFIX}{letter}/" for letter in "cvmre")
LINE, REDACTED, IMPORTED = (PREFIX + name for name in ("line", "redacted", "imported"))

Folded = list[Any]  # Runs, and the names of chunks.
_GROUP = 8


class Packed(NamedTuple):
    """A serialized value, the token of its markers, and the ids of the messages taken from it."""

    kind: str
    token: str
    ids: Folded
    data: bytes

    @classmethod
    def parse(cls, stored: bytes) -> Self:
        header, _, data = stored.partition(b"\n")
        kind, token, ids = from_json(header)
        return cls(_unless_pickle(kind), token, ids, data)

    def __bytes__(self) -> bytes:
        header = [_unless_pickle(self.kind), self.token, self.ids]
        return to_json(header) + b"\n" + self.data


def _unless_pickle(kind: str) -> str:
    if "pickle" in kind:
        raise FormatError("pickles are neither stored nor loaded: use JSON or a pydantic model")
    return kind


def digest(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()[:24]


def fold(ids: Iterable[int], chunks: dict[str, Folded]) -> Folded:
    """The short form of `ids`. The chunks that it needs are added to `chunks`."""
    runs: Folded = []
    following = None
    for message_id in ids:
        if message_id != following:
            runs.append([message_id, 0])
        runs[-1][1] += 1
        following = message_id + 1
    return _grouped(runs, chunks)


def _grouped(items: Folded, chunks: dict[str, Folded]) -> Folded:
    closed = (len(items) - 1) // _GROUP * _GROUP  # The last run may yet grow.
    if closed <= 0:
        return items
    groups = [items[start : start + _GROUP] for start in range(0, closed, _GROUP)]
    names = [digest(group) for group in groups]
    chunks.update(zip(names, groups, strict=True))
    return _grouped(names, chunks) + items[closed:]


def unfold(folded: Folded, chunks: Mapping[str, Folded]) -> Iterator[int]:
    for item in folded:
        if isinstance(item, str):
            yield from unfold(chunks[item], chunks)
        else:
            yield from range(item[0], item[0] + item[1])


def missing_chunks(folded: Folded, chunks: Mapping[str, Folded]) -> Iterator[str]:
    """The chunks to fetch next, before `unfold` can work."""
    for item in folded:
        if isinstance(item, str):
            yield from missing_chunks(chunks[item], chunks) if item in chunks else [item]


def graph_id(message: AnyMessage) -> str | None:
    """The id by which a graph knows a message. All its versions have the same."""
    found = dig(message.extras, "langchain", "fields", 0, "id")
    if not found and isinstance(message, Message) and dig(message.extras, "langgraph", "shell"):
        return message.key
    return found if found and isinstance(found, str) else None


def is_graph_summary(message: Message) -> bool:
    """Whether LangChain's summarisation middleware wrote this in the place of earlier messages."""
    source = dig(message.extras, "langchain", "fields", 0, "additional_kwargs", "lc_source")
    return bool(source == "summarization")


_STRUCTURE = ("type", "role", "id", "name", "tool_call_id", "status", "index", "chunk_position")
_CALLS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks")


class Redaction:
    """Takes what some messages said out of packed values, which may hold it beside their rows.

    A value may hold a message whole, where no marker took its place; a part of it, in the marker's
    spelling; or one of its calls, as a `Send` to a tool does. `said` has the rows' ids, each with
    its message as it was. A call is known by its id and arguments, or by an id in `unique_calls`.
    An interrupt's question may quote a message's text or a call's arguments anywhere.
    """

    def __init__(
        self, said: Sequence[tuple[int, AnyMessage]], text: str, unique_calls: Collection[str] = ()
    ) -> None:
        self._rows, self._text = {row for row, _ in said}, text
        self._ids = [graph_id(message) for _, message in said]
        self._texts = [message.text for _, message in said if message.text]
        self._calls = [(c.id, json_object(c.arguments)) for _, m in said for c in m.tool_calls]
        self._unique_calls = list(unique_calls)
        self._actions = [(c.name, json_object(c.arguments)) for _, m in said for c in m.tool_calls]
        quotes = {*self._texts, *(text for _, given in self._actions for text in _strings(given))}
        self._quotes = sorted(filter(str.strip, quotes), key=len, reverse=True)

    def of(self, packed: Packed, ids: Sequence[int]) -> Packed:
        """`packed` without them. `ids` are its own, unfolded."""

        def walk(value: Any) -> Any:
            match value:
                case list():
                    return [walk(item) for item in value]
                case {packed.token: ["one" | "run" as kind, start, [keys, dict(rest)], last]} if (
                    self._rows.intersection(ids[start : start + (last if kind == "run" else 1)])
                ):
                    return {packed.token: [kind, start, [keys, _structure(rest)], last]}
                case dict() if self._is_message(value):
                    return _structure(value) | {"content": self._text}
                case dict() if self._is_call(value):
                    return _structure(value)
                case dict():
                    return {key: walk(item) for key, item in value.items()}
            return value

        def change(value: Any) -> Any:
            return walk(self._questions(value, packed.token, is_asked=False))

        return packed._replace(data=_rewritten(packed.kind, packed.data, change))

    def _questions(self, value: Any, token: str, *, is_asked: bool) -> Any:
        """`value` without the quotes in its interrupts, or throughout if it `is_asked` by one."""

        def inner(item: Any, is_asked: bool = is_asked) -> Any:
            return self._questions(item, token, is_asked=is_asked)

        match value:
            case str() if is_asked:
                return self._without_quotes(value)
            case ["langgraph.types", "Interrupt", {"value": asked} as fields]:
                return [*value[:2], fields | {"value": inner(asked, True)}]
            case list():
                return [inner(item) for item in value]
            case {"name": name, "args": given} if is_asked and (name, given) in self._actions:
                return _structure(value) | {"description": self._text}
            case dict() if token in value:  # An interrupt that holds messages is in a marker.
                kind, *details = value[token]
                return {token: [kind, details[0], inner(details[1])]} if kind == "object" else value
            case {"__interrupt__": raised}:
                return {"__interrupt__": inner(raised, True)}
            case dict() if not self._is_message(value):
                return {key: inner(item) for key, item in value.items()}
        return value

    def _without_quotes(self, text: str) -> str:
        quoted = "|".join(re.escape(quote) for quote in self._quotes if quote in text)
        # Whole words only, in scripts that have spaces.
        pattern = f"(?<![A-Za-z0-9])(?:{quoted})(?![A-Za-z0-9])"
        return re.sub(pattern, lambda _: self._text, text) if quoted else text

    def _is_message(self, value: dict[Any, Any]) -> bool:
        match value:
            case {"type": "remove"}:
                return False
            case {"content": _, "id": str(given)} if given:
                return given in self._ids
            # A message gets its id from a reducer, and may have been stored before that.
            case {"content": str(text), "additional_kwargs": _}:
                return text in self._texts
            case {"content": list(blocks), "additional_kwargs": _}:
                texts = (one if isinstance(one, str) else dig(one, "text") for one in blocks)
                return "\n".join(text for text in texts if isinstance(text, str)) in self._texts
        return False

    def _is_call(self, value: dict[Any, Any]) -> bool:
        match value:
            case {"id": call_id, "args": given} | {"id": call_id, "function": {"arguments": given}}:
                arguments = json_object(given) if isinstance(given, str) else given
                return call_id in self._unique_calls or (call_id, arguments) in self._calls
        return False


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _structure(value: dict[Any, Any]) -> dict[Any, Any]:
    """A message or a call, in LangChain's or OpenAI's spelling, without what it says."""
    kept: dict[Any, Any] = {}
    for key, item in value.items():
        if key in _STRUCTURE:
            kept[key] = item
        elif key in ("args", "arguments"):
            kept[key] = {} if isinstance(item, dict) else "{}"
        elif key == "function" and isinstance(item, dict):
            kept[key] = _structure(item)
        elif key in _CALLS and isinstance(item, list):
            kept[key] = [_structure(call) for call in item if isinstance(call, dict)]
    return kept


def _rewritten(kind: str, data: bytes, change: Callable[[Any], Any]) -> bytes:
    """Change a serialized value as plain data, without building any object that it names."""
    if kind in ("null", "bytes", "bytearray"):
        return data
    if kind == "json":
        plain = from_json(data)
        return data if (changed := change(plain)) == plain else to_json(changed)
    if kind != "msgpack":
        raise FormatError(f"checkpoints stored as {kind!r} cannot be redacted; purge the thread")
    try:
        import ormsgpack
    except ImportError:
        raise InvalidInputError("redacting a thread needs chatledger's `langgraph` extra") from None

    def repacked(data: bytes) -> bytes:
        option = ormsgpack.OPT_NON_STR_KEYS
        plain = ormsgpack.unpackb(
            data, ext_hook=lambda code, inner: ormsgpack.Ext(code, repacked(inner)), option=option
        )
        return ormsgpack.packb(change(plain), option=option)

    try:
        return repacked(data)
    except (ormsgpack.MsgpackDecodeError, ormsgpack.MsgpackEncodeError):
        raise FormatError("a checkpoint cannot be read, so it cannot be redacted") from None
