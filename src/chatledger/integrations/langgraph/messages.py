"""A graph's messages: taking them out of its values, making rows of them, and the way back.

A message can be anywhere: in a channel, a write, the input, a `Send`. It comes back as LangGraph's
own savers would give it. Nearly every one survives `decode` and `encode`. Of one that doesn't, such
as a subclass or a result with an array for its artifact, the serializer keeps a *shell*: the
message without what its row holds.
"""

import copy
import dataclasses
import json
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    RemoveMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from chatledger import ChatMessage, FormatError, Message
from chatledger.integrations.kit import copied, flatten, trusted
from chatledger.integrations.langchain import decode, encode

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
Shell = tuple[list[str], Any]  # The fields that the row holds, and the message without them.

_NAME = "langgraph"
_BULKY = ("content", "tool_calls", "additional_kwargs", "artifact")


def as_reloaded(message: BaseMessage, serde: SerializerProtocol) -> BaseMessage:
    """A copy as a saver gives it back: with lists for tuples, and dicts for nested models."""
    reloaded = serde.loads_typed(serde.dumps_typed(message))
    return reloaded if isinstance(reloaded, BaseMessage) else duplicate(message)


def to_row(message: BaseMessage) -> tuple[ChatMessage, Shell | None]:
    odd = {name: _emptied(value) for name, value in message if not _is_plain(value)}
    try:
        [chat] = decode([message.model_copy(update=odd) if odd else message])
    except FormatError:
        is_reply = isinstance(message, AIMessage)
        chat = ChatMessage(role="assistant" if is_reply else "user", content=str(message.text))
    [back] = encode([chat])
    if not odd and is_same(back, message):
        return chat, None
    fields = vars(message)
    held = [n for n in _BULKY if n in fields and n not in odd and fields[n] == vars(back).get(n)]
    note(chat, shell=True)
    return chat, (held, message.model_copy(update={name: _emptied(fields[name]) for name in held}))


def note(message: ChatMessage | Message, **facts: object) -> None:
    message.extras = message.extras | {_NAME: message.extras.get(_NAME, {}) | facts}


def has_shell(row: Message) -> bool:
    return "shell" in row.extras.get(_NAME, {})


def in_shell(message: BaseMessage, shell: Shell, row: Message) -> BaseMessage:
    held, emptied = shell
    if not isinstance(emptied, BaseMessage):  # The serializer may not rebuild its class.
        return message
    names = [*held, "content"] if row.usage_stale else held
    return emptied.model_copy(update={name: getattr(message, name) for name in names})


def _is_plain(value: object) -> bool:
    if type(value) in ATOMS or (type(value) in (dict, list) and not value):
        return True
    with suppress(FormatError):
        return not any(kind.startswith("class ") for kind, *_ in flatten(value)[1])
    return False


def _emptied(value: object) -> object:
    return next((kind() for kind in (str, list, dict) if isinstance(value, kind)), None)


def _blank(message: BaseMessage) -> BaseMessage:
    """A message of the same class that says nothing."""
    fields: dict[str, Any] = {
        name: type(value)() if type(value) in ATOMS else _emptied(value)
        for name, value in vars(message).items()
        if (field := type(message).model_fields.get(name)) and field.is_required()
    }
    return type(message).model_construct(**fields)


def is_same(one: BaseMessage, other: BaseMessage) -> bool:
    """Like `==`, but several times quicker, and not upset by arrays or NaN."""
    if type(one) is not type(other):
        return False
    try:
        if one.__dict__ == other.__dict__ and one.__pydantic_extra__ == other.__pydantic_extra__:
            return True
    except ValueError:  # An array. `suppress` would be slow here.
        pass
    return bool(_comparable(dict(one)) == _comparable(dict(other)))


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # Containers take one object as equal to itself.
    return (value.shape, value.tobytes()) if hasattr(value, "__array__") else value


def duplicate(message: BaseMessage) -> BaseMessage:
    """A deep copy, several times quicker than pydantic's. Each turn copies the whole history."""
    extra, private = message.__pydantic_extra__, message.__pydantic_private__
    return trusted(
        type(message),
        copied(message.__dict__),
        __pydantic_extra__=copied(extra) if extra else {},
        __pydantic_fields_set__=message.__pydantic_fields_set__.copy(),
        __pydantic_private__=private and copied(private),
    )


# How a message was spelled, if not as itself: a dict's keys, or None for an `AIMessageChunk`, and
# the values that the message lacks.
Spelling = tuple[list[str] | None, dict[str, Any]] | None

_ROLES = {"human": "user", "ai": "assistant"}
_ENVELOPES = (Send, Overwrite, Command, Interrupt)


class Hollower:
    """Takes the messages out of one value. `refer` gives their ids, which gather in `ids`."""

    def __init__(self, refer: Callable[[list[BaseMessage]], list[int]], messages_key: str) -> None:
        self._refer, self._messages_key = refer, messages_key
        self.token = secrets.token_hex(6)
        self.ids: list[int] = []
        self._blanks: list[BaseMessage | None] = []  # For each id, unless a list can do without.

    def hollow(self, value: Any, is_chat: bool = False) -> Any:
        """`value` with markers. Where `is_chat`, a dict with a role and content is a message."""
        if type(value) in ATOMS:
            return value
        count = len(self.ids)
        message, spelling = _as_message(value, is_chat)
        if message is not None:
            self.ids += self._refer([message])
            self._blanks.append(_blank(message))
            return {self.token: ["one", count, spelling, [] if is_chat else None]}
        hollowed = self._inside(value, is_chat)
        return hollowed if len(self.ids) > count else value

    def _inside(self, value: Any, is_chat: bool) -> Any:
        if isinstance(value, dict):
            key = self._messages_key
            return {name: self.hollow(item, is_chat or name == key) for name, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self.hollow(item, is_chat) for item in value)
        for kind in (list, tuple, deque):
            if isinstance(value, kind):
                return kind(self._items(list(value), is_chat, is_tuple=kind is tuple))
        given = _fields(value)
        fields = {n: v for n, v in self._inside(given, is_chat).items() if v is not given[n]}
        if not fields:
            return value
        # Beside the object and not in it, since its class may check what it is given.
        is_envelope = isinstance(value, _ENVELOPES)
        blanks: dict[str, Any] = {
            name: [] if is_envelope or type(item) is list else fill(item, self.token, self._blanks)
            for name, item in fields.items()
        }
        return {self.token: ["object", _with_fields(value, blanks), fields]}

    def _items(self, items: list[Any], is_chat: bool, is_tuple: bool) -> list[Any]:
        def run(messages: list[Any], ids: Iterable[int], spelling: Spelling) -> dict[str, Any]:
            self._blanks += map(_blank, messages) if is_tuple else [None] * len(messages)
            self.ids += islice(ids, len(messages))
            return {self.token: ["run", len(self.ids) - len(messages), spelling, len(messages)]}

        kinds = set(map(type, items))
        if kinds <= ATOMS:
            return items
        if all(map(_is_stored_as_it_is, kinds)):  # A long conversation, the quick way.
            return [run(items, self._refer(items), None)]
        found = [(*_as_message(item, is_chat), item) for item in items]
        ids = iter(self._refer([message for message, _, _ in found if message is not None]))
        hollowed = []
        for (is_other, spelling), group in groupby(found, lambda one: (one[0] is None, one[1])):
            if is_other:
                hollowed += [self.hollow(item, is_chat) for _, _, item in group]
            else:
                hollowed.append(run([message for message, _, _ in group], ids, spelling))
        return hollowed


def fill(value: Any, token: str, messages: Sequence[BaseMessage | None]) -> Any:
    """The inverse of `hollow`. A message that is None has been deleted, and is left out."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return marked(*value[token]) if token in value else {k: walk(value[k]) for k in value}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(walk, value))
        if isinstance(value, list | tuple | deque):
            groups = (walk(item) if is_run(item) else [walk(item)] for item in value)
            return type(value)(chain.from_iterable(groups))
        return value

    def is_run(item: Any) -> bool:
        return isinstance(item, dict) and token in item and item[token][0] == "run"

    def marked(kind: str, *details: Any) -> Any:
        if kind == "object":
            return _with_fields(details[0], walk(details[1]))
        start, spelling, last = details
        found = messages[start : start + (last if kind == "run" else 1)]
        kept = [_spelled(m, *spelling) if spelling else m for m in found if m is not None]
        return kept if kind == "run" else next(iter(kept), last)

    return walk(value)


def _as_message(value: Any, is_chat: bool) -> tuple[BaseMessage | None, Spelling]:
    if isinstance(value, dict):
        if is_chat and "content" in value and ("role" in value or "type" in value):
            with suppress(ValueError, TypeError, LookupError, AttributeError, NotImplementedError):
                [message] = convert_to_messages([value])
                known = _as_dict(message)
                rest = {key: item for key, item in value.items() if known.get(key, ...) != item}
                if not isinstance(message, RemoveMessage):
                    return message, (list(value), rest)
    elif _is_stored_as_it_is(type(value)):
        return value, None
    elif type(value) is AIMessageChunk:  # It shares its row with what `add_messages` makes of it.
        calls = [call | {"args": None} for call in value.tool_call_chunks]
        rest = {"chunk_position": value.chunk_position, "tool_call_chunks": calls}
        return message_chunk_to_message(value), (None, rest)
    return None, None


def _is_stored_as_it_is(kind: type) -> bool:
    is_said = issubclass(kind, BaseMessage) and not issubclass(kind, RemoveMessage)
    return is_said and kind is not AIMessageChunk


def _as_dict(message: BaseMessage) -> dict[str, Any]:
    role = _ROLES.get(message.type, message.type)
    return {**message.additional_kwargs, "role": role, **vars(message)}


def _spelled(message: BaseMessage, keys: list[str] | None, rest: dict[str, Any]) -> Any:
    if keys is not None:
        known = _as_dict(message) | rest
        return {key: known.get(key) for key in keys}
    fields: dict[str, Any] = dict(message) | rest | {"type": "AIMessageChunk"}
    texts = {(c["id"], c["name"]): json.dumps(c["args"], default=str) for c in fields["tool_calls"]}
    texts |= {(c["id"], c["name"]): c["args"] for c in fields["invalid_tool_calls"]}
    calls = rest["tool_call_chunks"]
    fields["tool_call_chunks"] = [c | {"args": texts.get((c["id"], c["name"]))} for c in calls]
    return AIMessageChunk.model_construct(**fields)


def _fields(value: Any) -> dict[str, Any]:
    """The fields that the serializer would store of an object."""
    if isinstance(value, Send):
        return {"arg": value.arg}
    if isinstance(value, BaseModel):
        stored = {name for name, field in type(value).model_fields.items() if not field.exclude}
        return {n: v for n, v in vars(value).items() if n in stored} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, dict):  # The serializer gives this for a class that it may not rebuild.
        return value | fields
    if isinstance(value, BaseModel):  # Its validation would have made tuples of these lists.
        tuples = {n: tuple(fields[n]) for n in fields if type(getattr(value, n, None)) is tuple}
        return value.model_copy(update=fields | tuples)
    changed = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(changed, name, item)
    return changed
