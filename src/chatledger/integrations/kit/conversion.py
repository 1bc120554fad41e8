"""Keeping in `extras` what a framework's messages hold beyond the typed fields."""

import base64
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_core import from_json, to_jsonable_python

from chatledger import (
    ChatLedgerWarning,
    ChatMessage,
    ContentPart,
    FormatError,
    Message,
    OpaquePart,
    ReasoningPart,
    ToolCall,
)
from chatledger.formats.shared import notes as extras
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.wire import Json, filled, to_json
from chatledger.models.encoded import to_data_url
from chatledger.models.messages import AnyMessage, arguments_object, copied

_OWN_FIELDS = frozenset(ChatMessage.model_fields)
_FAULTS = LookupError, TypeError, ValueError, AttributeError, NotImplementedError


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for the value of the typed field `name`, so that it is stored once and edits show.

    Other names: "bytes" and "data_url" for a part's data, "args" for a call's arguments as a dict,
    and "line 2" for the third of the texts that `Notes.fill` joined.
    """

    name: str


class Notes:
    """One framework's entry in `extras`, under `name`, for the length of one decode or encode.

    `types` are the classes to rebuild. Stored data may come from an uploaded file, so it never
    imports or finds a class by itself.
    """

    def __init__(self, name: str, types: Iterable[type] = ()) -> None:
        self.name = name
        # Without the module, so that a class may move.
        self._classes = {f"class {kind.__name__}": kind for kind in types}
        self._losses: set[str] = set()

    def of(self, piece: Piece | AnyMessage) -> Json:
        """What this framework has noted on a message, part or call."""
        return extras.notes(piece, self.name)

    def add(self, piece: Piece | AnyMessage, **facts: Any) -> None:
        """Note each fact that is not empty."""
        if facts := filled(**facts):
            piece.extras = piece.extras | {self.name: self.of(piece) | facts}  # So it is checked.

    def keep(self, piece: Piece | AnyMessage, name: str, rest: object) -> None:
        """Note an object under `name`, with a `Slot` wherever a typed field took its value."""
        plain, tags = flatten(rest)
        self.add(piece, **{name: [plain, *tags]})

    def kept(self, piece: Piece | AnyMessage, name: str) -> Any:
        """What `keep` was given, with the piece's present values in its slots; or None."""
        if name not in (noted := self.of(piece)):
            return None
        plain, *tags = noted[name]
        return _revive(plain, tags, self._classes, lambda slot: self._slot(piece, slot))

    def _slot(self, piece: Any, slot: str) -> Any:
        if slot in _OWN_FIELDS:
            return vars(piece)[slot]
        match slot.split():
            case ["data_url"]:
                return to_data_url(piece.mime_type, piece.data)
            case ["bytes"]:
                return base64.b64decode(piece.data)
            case ["args"]:
                return self.arguments(piece)
            case ["line", index]:
                texts = extras.split_lines(piece.text, self.of(piece).get("lengths", []))
                return "".join(texts[int(index) :][:1])
        if isinstance(piece, Message):
            raise KeyError(slot)  # An uploaded file must not reach the row's owner or metadata.
        return vars(piece)[slot]

    def as_text(self, piece: Piece, value: object) -> str:
        """`value` as JSON text for one of the piece's typed fields."""
        plain, tags = flatten(value)
        self.add(piece, marks=tags)
        return to_json(plain)

    def from_text(self, piece: Piece, text: str) -> Any:
        """The inverse of `as_text`; the text itself if it is not JSON."""
        try:
            plain = from_json(text)
        except ValueError:
            return text
        return _revive(plain, self.of(piece).get("marks", []), self._classes, str)

    def arguments(self, call: ToolCall) -> Json:
        """A call's arguments as a dict. Text that spells none is wrapped."""
        value = self.from_text(call, call.arguments) if "marks" in self.of(call) else None
        return value if isinstance(value, dict) else arguments_object(call.arguments)

    def opaque(self, block: object) -> OpaquePart:
        """A block that no typed part fits. `block` gives it back."""
        plain, tags = flatten(block)
        part = OpaquePart(provider=self.name, data=plain)
        self.add(part, marks=tags)
        return part

    def block(self, part: ContentPart) -> Any:
        """A part as this framework gave it; None if it came from elsewhere or left no remainder."""
        if isinstance(part, OpaquePart) and part.provider == self.name:
            return _revive(part.data, self.of(part).get("marks", []), self._classes, str)
        return self.kept(part, "shape")

    def fill(self, message: ChatMessage, pieces: Iterable[Piece]) -> None:
        """Give a message its parts and calls, or only `content` if the parts are all text."""
        parts, message.tool_calls = extras.separate(pieces, self.name)
        if not (folded := extras.fold(parts, self.name)):
            message.parts = parts
            return
        message.content, lengths, blocks = folded
        if any(blocks) or lengths or not message.content:
            self.add(message, blocks=blocks, lengths=lengths)

    def pieces(self, message: AnyMessage) -> list[Piece]:
        """The inverse of `fill`, for a message from anywhere."""
        return extras.interleave(extras.unfold(message, self.name), message.tool_calls, self.name)

    def is_plain(self, message: AnyMessage) -> bool:
        """Whether the message is one text without notes, so that `content` says it all."""
        noted = self.of(message)
        has_pieces = message.parts or message.tool_calls or "blocks" in noted or "lengths" in noted
        return bool(message.content) and not has_pieces

    def lose(self, part: ContentPart) -> None:
        """Remember that the framework cannot carry this part."""
        self._losses.add(part.type)

    def warn(self) -> None:
        """End an encode with one warning for all that was lost."""
        if self._losses:
            kinds = ", ".join(sorted(self._losses))
            text = f"{self.name} cannot carry some parts that were written elsewhere: {kinds}"
            warnings.warn(text, ChatLedgerWarning, stacklevel=3)


def redacted_thinking(signature: str) -> ReasoningPart:
    """Anthropic's redacted thinking, with the note that its format gives it."""
    noted = {"anthropic": {"redacted": True}}
    return ReasoningPart(signature=signature, provider="anthropic", extras=noted)


def is_redacted(part: ReasoningPart) -> bool:
    """Whether reasoning is Anthropic's redacted thinking, whose signature is all its data."""
    return bool(extras.notes(part, "anthropic").get("redacted"))


class placed:
    """`with placed(index):` says which message is at fault. Other errors would quote its text."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, FormatError):
            raise FormatError(f"messages[{self._index}]: {error}") from None
        if isinstance(error, _FAULTS):
            problem = f"not a message that can be converted ({type(error).__name__})"
            raise FormatError(f"messages[{self._index}]: {problem}") from None


# Python values as JSON

Tag = list[Any]
Classes = Mapping[str, type]

_MAX_DEPTH = 80  # The store's limit, less the levels that `extras` adds.
_SCALARS = (bytes, datetime, date, time, timedelta, Decimal, UUID, Path)
_COLLECTIONS = (tuple, set, frozenset)
_BUILT_IN: Classes = {kind.__name__: kind for kind in (*_SCALARS, *_COLLECTIONS, float)}


def flatten(value: object) -> tuple[Any, list[Tag]]:
    """`value` as JSON, and its tags, inner ones first. Refuses what could not come back.

    A tag is the kind of something that JSON lacks, and the path to where it stood.
    """
    tags: list[Tag] = []

    def walk(value: Any, path: list[str | int], in_model: bool) -> Any:
        if len(path) > _MAX_DEPTH:
            raise FormatError(f"a value is nested more than {_MAX_DEPTH} deep, or holds itself")
        kind, plain = _one_level(value, in_model)
        in_model = in_model or kind.startswith("class ")
        if isinstance(plain, dict):
            plain = {key: walk(item, [*path, key], in_model) for key, item in plain.items()}
        elif isinstance(plain, list):
            plain = [walk(item, [*path, index], in_model) for index, item in enumerate(plain)]
        if kind:
            tags.append([kind, *path])
        return plain

    return walk(value, [], False), tags


def _one_level(value: Any, in_model: bool) -> tuple[str, Any]:
    """A value's kind, if JSON lacks it, and its outermost level as JSON."""
    if isinstance(value, Enum):
        return "" if in_model else f"class {type(value).__name__}", to_jsonable_python(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "float", str(value)
    if isinstance(value, str | int | float | list | None):
        return "", value
    if isinstance(value, Slot):
        return f"slot {value.name}", None
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return "", value
        if all(type(key) is int for key in value):
            return "int keys", {str(key): item for key, item in value.items()}
        raise FormatError("a dict can be stored only if its keys are all strings or all integers")
    return _of_class(value, in_model)


def _of_class(value: Any, in_model: bool) -> tuple[str, Any]:
    for kind in _SCALARS:
        if isinstance(value, kind):
            return kind.__name__, _adapter(kind).dump_python(value, mode="json")
    for collection in _COLLECTIONS:
        if isinstance(value, collection):
            return collection.__name__, list(value)
    with suppress(ValueError, TypeError, NameError):
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            model: type = type(value)
            fields = _adapter(model).dump_python(value, by_alias=True, warnings=False)
            return f"class {type(value).__name__}", fields
        if in_model:  # Such as a URL, which the model's own validation brings back.
            return "", to_jsonable_python(value)
    name = type(value).__name__
    raise FormatError(f"a value of type {name} cannot be stored; use JSON or a pydantic model")


def _revive(plain: Any, tags: list[Tag], classes: Classes, slots: Callable[[str], Any]) -> Any:
    """The inverse of `flatten`. A tag that an edit has left without its value does nothing."""
    root = [copied(plain)]
    for kind, *path in tags:
        holder: Any = root
        last = 0
        try:
            for step in path:
                holder, last = holder[last], step
            is_slot = kind.startswith("slot ")
            holder[last] = slots(kind[5:]) if is_slot else _revived(kind, holder[last], classes)
        except (LookupError, TypeError, ValueError, AttributeError):
            continue
    return root[0]


def _revived(kind: str, value: Any, classes: Classes) -> Any:
    if kind == "int keys":
        return {int(key): item for key, item in value.items()}
    if known := _BUILT_IN.get(kind) or classes.get(kind):
        return _adapter(known).validate_python(value, strict=False, by_name=True)
    text = f"a stored value of {kind!r} comes back as plain data unless `types` lists its class"
    warnings.warn(text, ChatLedgerWarning, stacklevel=2)
    return value


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    base64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(kind, config=base64 if kind is bytes else None)
