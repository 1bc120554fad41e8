"""Gathering a provider's stream events into the response that it would have sent whole.

Only `decode_response` then reads that response, so a streamed reply cannot differ from another.
Events belong to the caller: an object from one is copied before anything is added to it.

A reply, gathered from its deltas.

A batch of deltas is stored as JSON: `text`, `reasoning`, and `calls` as lists of index, id, name
and arguments. Each holds only what is new.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.shared.wire import Json, filled, to_json
from chatledger.models import ChatMessage, ToolCall
from chatledger.models.messages import well_formed


class Added(NamedTuple):
    """What one event added to the reply's `text` and `reasoning`."""

    text: str = ""
    reasoning: str = ""


class Growing(list[str]):
    """A string that is still arriving. Joining its pieces only once keeps the work linear."""


def grow(wire: Json, key: str, piece: str) -> None:
    """Add to the string at `key`."""
    if not isinstance(so_far := wire.get(key), Growing):
        wire[key] = Growing([so_far] if isinstance(so_far, str) else [])
    wire[key].append(piece)


def settled(value: Any) -> Any:
    """A copy of `value` in which every growing string is a string."""
    if isinstance(value, Growing):
        return "".join(value)
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    return [settled(item) for item in value] if isinstance(value, list) else value


def position(wire: Json, key: str) -> int:
    """The index at `key`, or 0."""
    value = wire.get(key)
    return value if isinstance(value, int) else 0


def sequel_key(message_id: int, number: int) -> str:
    """The key of a further message, where a provider's response decodes to several."""
    return f"stream:{message_id}:{number}"


class Assembler(ABC):
    """One reply's events so far."""

    def __init__(self) -> None:
        self.ended = False  # The provider has said that the reply is over.
        self.failed = False  # The provider has reported an error.
        self._added = {"text": "", "reasoning": ""}
        self._places: dict[str, Hashable] = {}

    @property
    def complete(self) -> bool:
        return self.ended and not self.failed

    def feed(self, event: object) -> Added:
        """Take the next event, an SDK's object or its JSON. An unknown kind adds nothing."""
        if hasattr(type(event), "model_dump"):
            event = event.model_dump(by_alias=True, exclude_unset=True, warnings=False)  # type: ignore[attr-defined]
        if not isinstance(event, Mapping):
            raise FormatError(f"an event is an SDK's object or a dict, not {type(event).__name__}")
        self._added = {"text": "", "reasoning": ""}
        self._take(dict(event))
        return Added(**self._added)

    def messages(self) -> list[ChatMessage]:
        """The reply so far."""
        return self._decode(settled(self._content()))

    def heading(self) -> ChatMessage:
        """An empty message with the model and usage so far. Its cost is the same at any length."""
        return self._decode([])[-1]

    def read(self, events: Iterable[object], partial: bool) -> list[ChatMessage]:
        """The reply in a whole stream."""
        if isinstance(events, str | bytes | Mapping) or not isinstance(events, Iterable):
            raise FormatError("events should be an iterable; gather an async stream in a list")
        for event in events:
            self.feed(event)
        if not (self.complete or partial):
            fault = "reported an error" if self.failed else "ended before the reply did"
            raise FormatError(f"the stream {fault}; partial=True gives what arrived")
        return self.messages()

    def _tell(self, kind: str, place: Hashable, piece: str) -> None:
        """Report "text" or "reasoning". As in a message, each block has a line of its own."""
        if piece or kind == "text":
            starts_line = self._places.get(kind, place) != place
            self._added[kind] += "\n" * starts_line + piece
            self._places[kind] = place

    @abstractmethod
    def _take(self, event: Json) -> None:
        """Gather an event, and `_tell` what it says."""

    @abstractmethod
    def _content(self) -> list[Json]:
        """The blocks, items or parts so far."""

    @abstractmethod
    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        """What `decode_response` gives for the response so far, with this content."""


_Key = str | int  # "text", "reasoning", or the index of a call.


class Deltas:
    def __init__(self, batches: Iterable[str] = ()) -> None:
        self._pieces: dict[_Key, list[str]] = defaultdict(list)
        self._calls: dict[int, tuple[str, str]] = {}
        for batch in batches:
            self.add_batch(batch)

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add_text(self, delta: str | None) -> None:
        if _checked(delta):
            self._pieces["text"].append(delta or "")

    def add_reasoning(self, delta: str | None) -> None:
        if _checked(delta):
            self._pieces["reasoning"].append(delta or "")

    def add_tool_call(
        self, index: int, call_id: str | None, name: str | None, arguments: str | None
    ) -> None:
        if not isinstance(index, int) or not all(
            isinstance(x, str | None) for x in (call_id, name)
        ):
            raise InvalidInputError("a tool call has an int index, and a str id and name")
        piece = _checked(arguments)
        known_id, known_name = self._calls.get(index, ("", ""))
        self._calls[index] = well_formed(call_id or known_id), well_formed(name or known_name)
        self._pieces[index].append(piece)

    def add_batch(self, batch: str) -> None:
        added = json.loads(batch)
        self.add_text(added.get("text"))
        self.add_reasoning(added.get("reasoning"))
        for call in added.get("calls", ()):
            self.add_tool_call(*call)

    def take_batch(self, *, last: bool) -> str:
        """Remove the deltas. Half of a surrogate pair stays to await the other, unless `last`."""
        taken = {key: "".join(pieces) for key, pieces in self._pieces.items()}
        self._pieces.clear()
        for key, words in taken.items():
            if not last and "\ud800" <= words[-1:] <= "\udbff":
                self._pieces[key].append(words[-1])
                words = words[:-1]
            taken[key] = well_formed(words)
        calls = [[key, *self._calls[key], taken[key]] for key in taken if isinstance(key, int)]
        return to_json(
            filled(text=taken.get("text"), reasoning=taken.get("reasoning"), calls=calls)
        )

    def fields(self) -> dict[str, Any]:
        """The fields of a message that the deltas spell."""

        def whole(key: _Key) -> str:
            return "".join(self._pieces.get(key, ()))

        return {
            "content": whole("text"),
            "reasoning_content": whole("reasoning"),
            "tool_calls": [
                ToolCall(id=call_id, name=name, arguments=whole(index))
                for index, (call_id, name) in sorted(self._calls.items())
            ],
        }


def _checked(delta: str | None) -> str:
    if not isinstance(delta, str | None):
        raise InvalidInputError(f"a delta is a str, not {type(delta).__name__}")
    return delta or ""
