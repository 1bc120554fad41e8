"""A graph's messages: taking them out of its values, making rows of them, and the way back.

A message can be anywhere: in a channel, a write, the input, a `Send`. It comes back as LangGraph's
own savers would give it. Nearly every one survives `decode` and `encode`. Of one that doesn't, such
as a subclass or a result with an array for its artifact, the serializer keeps a *shell*: the
message without what its row holds.
"""

import copy
import dataclasses
import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, convert_to_messages
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from chatledger import ChatMessage, FormatError, Message
from chatledger.integrations.kit import flatten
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
    twin = object.__new__(type(message))
    twin.__setstate__(
        {
            "__dict__": _copied(message.__dict__),
            "__pydantic_extra__": _copied(extra) if extra else {},
            "__pydantic_fields_set__": message.__pydantic_fields_set__.copy(),
            "__pydantic_private__": private and _copied(private),
        }
    )
    return twin


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind is not dict and kind is not list:
        return copy.deepcopy(value)
    twin = value.copy()
    for place, item in value.items() if kind is dict else enumerate(value):
        if (inner := type(item)) not in ATOMS:
            is_empty = (inner is dict or inner is list) and not item
            twin[place] = inner() if is_empty else _copied(item)
    return twin


# How a message was spelled if it came as a dict: its keys, and the values that the message lacks.
Spelling = tuple[list[str], dict[str, Any]] | None

_ROLES = {"human": "user", "ai": "assistant"}
_ENVELOPES = (Send, Overwrite, Command, Interrupt)


class Hollower:
    """Takes the messages out of one value. `refer` gives their ids, which gather in `ids`."""

    def __init__(self, refer: Callable[[list[BaseMessage]], list[int]], messages_key: str) -> None:
        self._refer, self._messages_key = refer, messages_key
        self.token = secrets.token_hex(6)
        self.ids: list[int] = []

    def hollow(self, value: Any, is_chat: bool = False) -> Any:
        """`value` with markers. Where `is_chat`, a dict with a role and content is a message."""
        if type(value) in ATOMS:
            return value
        count = len(self.ids)
        message, spelling = _as_message(value, is_chat)
        if message is not None:
            self.ids += self._refer([message])
            return {self.token: ["one", count, spelling, [] if is_chat else None]}
        hollowed = self._inside(value, is_chat)
        return hollowed if len(self.ids) > count else value

    def _inside(self, value: Any, is_chat: bool) -> Any:
        if isinstance(value, dict):
            return {
                key: self.hollow(item, is_chat or key == self._messages_key)
                for key, item in value.items()
            }
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self.hollow(item, is_chat) for item in value)
        if isinstance(value, list | tuple):
            return self._items(value, is_chat)
        fields = {
            name: hollowed
            for name, item in _fields(value).items()
            if (hollowed := self.hollow(item, is_chat or name == self._messages_key)) is not item
        }
        # Beside the object and not in it, since its class may check what it is given.
        emptied = _with_fields(value, {name: [] for name in fields}) if fields else value
        return {self.token: ["object", emptied, fields]}

    def _items(self, items: Sequence[Any], is_chat: bool) -> list[Any]:
        kinds = set(map(type, items))
        if kinds and all(map(_is_message_class, kinds)):  # A long conversation, the quick way.
            self.ids += self._refer(list(items))
            return [{self.token: ["run", len(self.ids) - len(items), None, len(items)]}]
        if kinds <= ATOMS:
            return list(items)
        found = [_as_message(item, is_chat) for item in items]
        ids = iter(self._refer([message for message, _ in found if message is not None]))
        hollowed, index = [], 0
        for (is_other, spelling), group in groupby(found, lambda one: (one[0] is None, one[1])):
            count = len(list(group))
            if is_other:
                hollowed += [self.hollow(item, is_chat) for item in items[index : index + count]]
            else:
                hollowed.append({self.token: ["run", len(self.ids), spelling, count]})
                self.ids += [next(ids) for _ in range(count)]
            index += count
        return hollowed


def fill(value: Any, token: str, messages: Sequence[BaseMessage | None]) -> Any:
    """The inverse of `hollow`. A message that is None has been deleted, and is left out."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return marked(*value[token]) if token in value else {k: walk(value[k]) for k in value}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(walk, value))
        if isinstance(value, list):
            return [one for item in value for one in (walk(item) if is_run(item) else [walk(item)])]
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
    elif _is_message_class(type(value)):
        return value, None
    return None, None


def _is_message_class(kind: type) -> bool:
    return issubclass(kind, BaseMessage) and not issubclass(kind, RemoveMessage)


def _as_dict(message: BaseMessage) -> dict[str, Any]:
    return {"role": _ROLES.get(message.type, message.type), **vars(message)}


def _spelled(message: BaseMessage, keys: list[str], rest: dict[str, Any]) -> dict[str, Any]:
    known = _as_dict(message) | rest
    return {key: known.get(key) for key in keys}


def _fields(value: Any) -> dict[str, Any]:
    """The fields of an object that can be emptied while it is stored."""
    if isinstance(value, Send):
        return {"arg": value.arg}
    if isinstance(value, BaseModel):
        fields = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return {}
    is_envelope = isinstance(value, _ENVELOPES)
    return {name: item for name, item in fields.items() if is_envelope or isinstance(item, list)}


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, dict):  # The serializer gives this for a class that it may not rebuild.
        return value | fields
    changed = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(changed, name, item)
    return changed
