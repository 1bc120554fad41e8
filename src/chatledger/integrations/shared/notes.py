"""What LangChain and Pydantic AI keep in `extras`, and how a message is put together from it.

A framework's object is kept as its remainder: the object with a `Slot` wherever a typed field
has taken its value. A piece that would be written as it came anyway needs none.
"""

import base64
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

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
from chatledger.context.pairing import AnyMessage
from chatledger.formats.shared import notes as extras
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.wire import Json, filled, to_json
from chatledger.integrations.shared.tags import Classes, flatten, revive

_OWN_FIELDS = frozenset(ChatMessage.model_fields)
_FAULTS = LookupError, TypeError, ValueError, AttributeError, NotImplementedError


@dataclass
class Notes:
    """One framework's entry in `extras`, for the length of one `decode` or `encode`."""

    name: str
    classes: Classes = field(default_factory=dict)
    losses: set[str] = field(default_factory=set)

    def of(self, piece: Piece | AnyMessage) -> Json:
        return extras.notes(piece, self.name)

    def add(self, piece: Piece | AnyMessage, **facts: Any) -> None:
        """Note each fact that is not empty."""
        if facts := filled(**facts):
            piece.extras = piece.extras | {self.name: self.of(piece) | facts}  # So it is checked.

    def keep(self, piece: Piece | AnyMessage, name: str, rest: object) -> None:
        plain, tags = flatten(rest)
        self.add(piece, **{name: [plain, *tags]})

    def kept(self, piece: Piece | AnyMessage, name: str) -> Any:
        """What `keep` was given, with the piece's present values in its slots; or None."""
        if name not in (noted := self.of(piece)):
            return None
        plain, *tags = noted[name]
        return revive(plain, tags, self.classes, lambda slot: self._slot(piece, slot))

    def _slot(self, piece: Any, slot: str) -> Any:
        if slot in _OWN_FIELDS:
            return vars(piece)[slot]
        match slot.split():
            case ["data_url"]:
                return f"data:{piece.mime_type};base64,{piece.data}"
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
        return revive(plain, self.of(piece).get("marks", []), self.classes, str)

    def arguments(self, call: ToolCall) -> Json:
        """A call's arguments as a dict. Text that spells none is wrapped."""
        value = self.from_text(call, call.arguments or "{}")
        return value if isinstance(value, dict) else {"arguments": call.arguments}

    def opaque(self, block: object) -> OpaquePart:
        plain, tags = flatten(block)
        part = OpaquePart(provider=self.name, data=plain)
        self.add(part, marks=tags)
        return part

    def block(self, part: ContentPart) -> Any:
        """A part as this framework gave it; None if it came from elsewhere or left no remainder."""
        if isinstance(part, OpaquePart) and part.provider == self.name:
            return revive(part.data, self.of(part).get("marks", []), self.classes, str)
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
        self.losses.add(part.type)

    def warn(self) -> None:
        if self.losses:
            kinds = ", ".join(sorted(self.losses))
            text = f"{self.name} cannot carry some parts that were written elsewhere: {kinds}"
            warnings.warn(text, ChatLedgerWarning, stacklevel=3)


def redacted_thinking(signature: str) -> ReasoningPart:
    """Anthropic's redacted thinking, with the note that its format gives it."""
    noted = {"anthropic": {"redacted": True}}
    return ReasoningPart(signature=signature, provider="anthropic", extras=noted)


def is_redacted(part: ReasoningPart) -> bool:
    return bool(extras.notes(part, "anthropic").get("redacted"))


class placed:
    """Say which message is at fault. The frameworks' own errors would quote its text."""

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
