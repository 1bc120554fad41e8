"""Gathering a reply while it streams: from a provider's events, or from the host's own deltas.

An `Assembler` gathers events into the response that the provider would have sent whole. Only
`decode_response` then reads that response, so a streamed reply cannot differ from another. Events
belong to the caller: an object from one is copied before anything is added to it.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.shared.outcome import error_text
from chatledger.formats.shared.think_tags import TagReader
from chatledger.formats.shared.wire import Json, dumped, filled, to_json
from chatledger.models import ChatMessage, ToolCall
from chatledger.models.messages import json_object, keep_error, well_formed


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
        self.error = ""  # The first error that the provider has reported.
        self._added = {"text": "", "reasoning": ""}
        self._places: dict[str, Hashable] = {}
        self._tags: dict[Hashable, TagReader] = defaultdict(TagReader)

    @property
    def complete(self) -> bool:
        return self.ended and not self.error

    def feed(self, event: object) -> Added:
        """Take the next event, an SDK's object or its JSON. An unknown kind adds nothing."""
        if event is None:  # A keep-alive, `data: null`.
            return Added()
        if not isinstance(event := dumped(event), Mapping):
            raise FormatError(f"an event is an SDK's object or a dict, not {type(event).__name__}")
        self._added = {"text": "", "reasoning": ""}
        self._take(dict(event))
        return Added(**self._added)

    def messages(self) -> list[ChatMessage]:
        """The reply so far."""
        messages = self._decode(settled(self._content()))
        keep_error(next(m for m in reversed(messages) if m.role == "assistant"), self.error)
        return messages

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
            fault = "reported an error" if self.error else "ended before the reply did"
            raise FormatError(f"the stream {fault}; partial=True gives what arrived")
        return self.messages()

    def _fail(self, error: object) -> None:
        """Take a provider's error, or the event that holds it."""
        self.error = self.error or error_text(error)

    def _tell(self, kind: str, place: Hashable, piece: str) -> None:
        """Report "text" or "reasoning". As in a message, each block has a line of its own."""
        if piece or kind == "text":
            starts_line = self._places.get(kind, place) != place
            self._added[kind] += "\n" * starts_line + piece
            self._places[kind] = place

    def _tell_tagged(self, place: Hashable, piece: str) -> None:
        """Report a text that may begin with reasoning in `<think>` tags."""
        for thought, words in self._tags[place].read(piece):
            if thought:
                self._tell("reasoning", (place, thought), words)
            else:
                self._tell("text", place, words)

    @abstractmethod
    def _take(self, event: Json) -> None:
        """Gather an event, and `_tell` what it says."""

    @abstractmethod
    def _content(self) -> list[Json]:
        """The blocks, items or parts so far."""

    @abstractmethod
    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        """What `decode_response` gives for the response so far, with this content."""


def joined_arguments(pieces: list[str]) -> str:
    """A finished call's arguments, less what a server has sent again.

    Pieces that add up to a JSON object are true ones, whatever they look like. Others are repeats
    only if the last is an object that says all that they say. If not, nothing is left out.
    """
    whole = "".join(pieces)
    if len(pieces) < 2 or _spelled(whole) is not None:
        return whole
    # Some gateways open or close each call with the arguments of one that has none.
    pieces = pieces[pieces[0] == "{}" : len(pieces) - (pieces[-1] == "{}")] or ["{}"]
    if _spelled(bare := "".join(pieces)) is not None:
        return bare
    last = pieces[-1]
    earlier = [piece for piece in pieces if piece != last]
    so_far = "".join(earlier)
    if (said := _spelled(last)) is None:
        return whole
    is_repeat = last.startswith(so_far) or all(map(last.startswith, earlier))
    return last if is_repeat or _spelled(so_far) == said else whole


def _spelled(arguments: str) -> Json | None:
    return json_object(well_formed(arguments))  # A character's halves may be in two pieces.


@dataclass
class Call:
    """A tool call so far. `rest` is for the other keys that a format gathers."""

    index: int
    id: str = ""
    name: str = ""
    times_named: int = 0
    pieces: list[str] = field(default_factory=list)
    rest: Json = field(default_factory=dict)

    def arguments(self, is_finished: bool) -> str:
        """Of a call that was cut off, a true piece cannot be told from a repeat."""
        return joined_arguments(self.pieces) if is_finished else "".join(self.pieces)

    def is_continued_by(self, piece: str) -> bool:
        """Whether `piece` cannot begin any arguments, and this call's may still be open."""
        is_closed = self.pieces and self.pieces[-1].rstrip().endswith("}")
        is_closed = is_closed and _spelled("".join(self.pieces)) is not None
        return bool(piece) and not piece.lstrip().startswith("{") and not is_closed

    def is_followed_by(self, call_id: str, name: str, piece: str) -> bool:
        """Whether a delta at this call's index begins another call. Only one with a name can."""
        if not (name and self.name):
            return False
        if call_id and self.id and call_id != self.id:  # Some servers make up an id for each delta.
            return not (name == self.name and self.pieces and self.is_continued_by(piece))
        if name != self.name:  # A name may itself come in pieces, ahead of the arguments.
            return bool(self.pieces) or not self.id
        if self.id or not (self.pieces and self.pieces[-1].rstrip().endswith("}")):
            return False
        if (said := _spelled(self.arguments(True))) is None:
            return False
        if not piece.strip():  # Some servers repeat the name in every delta.
            return self.times_named == 1
        # The same again is a repeat after pieces, and a second call after a whole one.
        return _spelled(piece) != said or len(self.pieces) == 1


class Calls:
    """A reply's calls so far. Some servers give parallel calls one index, or none, and no ids."""

    def __init__(self) -> None:
        self._all: list[Call] = []
        self._latest: dict[tuple[int, str], Call] = {}  # By index and id, and by index alone.

    def add(self, index: int | None, call_id: str, name: str, piece: str) -> Call:
        """Add a delta to the call that it belongs to, and return that."""
        place = index or 0
        call = self._latest.get((place, call_id)) or self._latest.get((place, ""))
        if not (call or call_id or name) and piece and self._all:
            last = self._all[-1]  # Some servers count the deltas in `index`, and not the calls.
            is_open = last.is_continued_by(piece) or not last.pieces
            call = last if last.name and is_open else None
        is_unplaced = index is None and name and not call_id
        if not call or is_unplaced or call.is_followed_by(call_id, name, piece):
            self._all.append(call := Call(place))
        call.id = call.id or call_id
        call.name += name if name != call.name else ""
        call.times_named += bool(name)
        call.pieces += [piece] if piece else []
        self._latest[place, call.id] = self._latest[place, ""] = call
        return call

    def in_order(self) -> list[Call]:
        return sorted(self._all, key=lambda call: call.index)


class Deltas:
    """A reply's text, reasoning and calls, as the pieces in which they came.

    A batch of them is stored as JSON: `text`, `reasoning`, and `calls` as lists of index, id, name
    and arguments. Each holds only what is new.
    """

    def __init__(self, batches: Iterable[str] = ()) -> None:
        self._words: dict[str, list[str]] = defaultdict(list)
        self._new_calls: list[tuple[int, str, str, str]] = []
        self._calls = Calls()
        for batch in batches:
            self.add_batch(batch)

    def __bool__(self) -> bool:
        return bool(self._words or self._new_calls)

    def add_text(self, delta: str | None) -> None:
        if piece := _checked(delta):
            self._words["text"].append(piece)

    def add_reasoning(self, delta: str | None) -> None:
        if piece := _checked(delta):
            self._words["reasoning"].append(piece)

    def add_tool_call(
        self, index: int, call_id: str | None, name: str | None, arguments: str | None
    ) -> None:
        if not isinstance(index, int):
            raise InvalidInputError(f"a tool call's index is an int, not {type(index).__name__}")
        self._new_calls.append((index, _checked(call_id), _checked(name), _checked(arguments)))

    def add_batch(self, batch: str) -> None:
        added = json.loads(batch)
        self.add_text(added.get("text"))
        self.add_reasoning(added.get("reasoning"))
        for call in added.get("calls", ()):
            self._calls.add(*call)

    def take_batch(self, *, last: bool) -> str:
        """Remove the deltas. Half of a surrogate pair stays to await the other, unless `last`."""
        taken = {key: "".join(pieces) for key, pieces in self._words.items()}
        calls, self._new_calls = self._new_calls, []
        self._words.clear()
        for key, words in taken.items():
            if not last and "\ud800" <= words[-1:] <= "\udbff":
                self._words[key].append(words[-1])
                words = words[:-1]
            taken[key] = well_formed(words)
        # In a call's piece such a half is escaped, and meets the other when the pieces are joined.
        return to_json(filled(**taken, calls=calls)).encode(errors="backslashreplace").decode()

    def fields(self, is_finished: bool = False) -> dict[str, Any]:
        """The fields of a message that the batches spell."""
        return {
            "content": "".join(self._words.get("text", ())),
            "reasoning_content": "".join(self._words.get("reasoning", ())),
            "tool_calls": [
                ToolCall(id=call.id, name=call.name, arguments=call.arguments(is_finished))
                for call in self._calls.in_order()
            ],
        }


def _checked(delta: str | None) -> str:
    if not isinstance(delta, str | None):
        raise InvalidInputError(f"a delta is a str, not {type(delta).__name__}")
    return delta or ""
