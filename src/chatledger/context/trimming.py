"""Smaller forms of a message, and which messages get them before a window is chosen.

A message may lose its media, and a tool's result all but the start and end of its text.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import ceil
from operator import is_

from chatledger.context.values import CountTokens, Entry
from chatledger.models import ChatMessage, ContentPart, TextPart
from chatledger.models.facts import less
from chatledger.models.messages import INSTRUCTION_ROLES, MAX_INT64

CUT = "\n[... the middle was left out ...]\n"
# Of a shortened text, at most this many characters for each token allowed stay at either end.
KEPT_PER_TOKEN = 3
# A longer text is shortened whatever it counts, so the middle of a huge one need not be read.
LONGEST_PER_TOKEN = 8

_NOUNS = {"image": "An image", "image_url": "An image", "audio": "Audio", "file": "A file"}


def without_media(message: ChatMessage) -> ChatMessage:
    """The message with a note in place of each image, sound and file; itself if it has none."""
    parts = [left_out(less("media", part)) for part in message.parts]
    if message.drawn_images:
        parts.append(_note("An image"))
    if len(parts) == len(message.parts) and all(map(is_, parts, message.parts)):
        return message
    if message.content and not any(part.type == "text" for part in message.parts):
        parts.insert(0, TextPart(text=message.text))  # Text parts would hide it.
    return less("media", message).model_copy(update={"content": "", "parts": parts})


def _note(noun: str) -> TextPart:
    return TextPart(text=f"[{noun} was left out.]")


def left_out(part: ContentPart) -> ContentPart:
    """A note that tells the model of an image, sound or file; the part itself if it is none."""
    if part.type not in _NOUNS:
        return less("media", part)
    name = getattr(part, "filename", "")[:100]
    note = _note(f"The file {name}" if name else _NOUNS[part.type])
    note.extras = part.cache_marks
    return note


def shortened(message: ChatMessage, limit: int, count_tokens: CountTokens) -> ChatMessage:
    """The message within `limit` tokens, or as near as it can come; itself if it is within them.

    The outcome depends on nothing else, so every request has the same one.
    """
    text = message.text
    if len(text) <= LONGEST_PER_TOKEN * limit and count_tokens(message) <= limit:
        return message
    others: list[ContentPart] = [part for part in message.parts if part.type != "text"]
    if others and count_tokens(_saying(message, CUT, others)) > limit:
        notes = (part if part.type == "text" else _as_text(part) for part in message.parts)
        said = [] if len(others) < len(message.parts) else [message.content]
        text, others = "\n".join(filter(None, [*said, *(note.text for note in notes)])), []
        whole = _saying(message, text, [])
        if len(text) <= LONGEST_PER_TOKEN * limit and count_tokens(whole) <= limit:
            return whole

    def keeping(length: int) -> ChatMessage:
        return _saying(message, text[:length] + CUT + text[len(text) - length :], others)

    lengths = range(1, min(KEPT_PER_TOKEN * limit, len(text) // 2) + 1)
    return keeping(bisect_left(lengths, True, key=lambda n: count_tokens(keeping(n)) > limit))


def _as_text(part: ContentPart) -> TextPart:
    return note if isinstance(note := left_out(part), TextPart) else _note("A block")


def _saying(message: ChatMessage, text: str, others: list[ContentPart]) -> ChatMessage:
    parts = [TextPart(text=text), *others] if others else []
    return message.model_copy(update={"content": "" if others else text, "parts": parts})


_ENVELOPE = 400  # The bytes that a message may take in a request beyond those that are stored.


def split_head(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Part the leading instructions and the summary, which are always sent, from the rest."""
    head = list(takewhile(lambda e: e.is_summary or e.message.role in INSTRUCTION_ROLES, entries))
    return head, list(entries[len(head) :])


@dataclass(frozen=True)
class Horizon:
    """Media stays from `position` on, and in the message at `prompt`."""

    position: int = 0
    prompt: int = 0

    def hides(self, entry: Entry) -> bool:
        return (
            entry.position < self.position
            and entry.position != self.prompt
            and not (entry.is_summary or entry.message.role in INSTRUCTION_ROLES)
        )


@dataclass(frozen=True)
class Trimming:
    """The arguments of `get_context` that make messages smaller."""

    max_bytes: int | None
    keep_media: int | None
    max_result_tokens: int | None
    count_tokens: CountTokens
    step: int

    @property
    def is_asked(self) -> bool:
        return (self.max_bytes, self.keep_media, self.max_result_tokens) != (None, None, None)

    def horizon(self, entries: Sequence[Entry]) -> Horizon:
        """It goes by roles and stored sizes alone, so it is known before any body is read."""
        if self.keep_media == 0:
            return Horizon(MAX_INT64)
        if self.keep_media is None and self.max_bytes is None:
            return Horizon()
        prompts = [entry.position for entry in entries if entry.message.role == "user"]
        latest = prompts[-1] if prompts else 0
        position = self._beyond_bytes(entries, latest)
        if self.keep_media and self.keep_media <= len(prompts):
            position = max(position, prompts[-self.keep_media])
        if position <= entries[0].position:
            return Horizon()
        # Like the cut, it waits at a multiple of `step`, so that requests keep their beginning.
        stepped = ceil((position - 1) / self.step) * self.step + 1
        return Horizon(min(stepped, max(position, latest)), latest)

    def _beyond_bytes(self, entries: Sequence[Entry], prompt: int) -> int:
        """The first position from which the messages fit `max_bytes` with all their media."""
        if (room := self.max_bytes) is None:
            return 0
        # A later instruction counts where it stands, or the room would depend on how far was read.
        head, rest = split_head(entries)
        fixed = head + [entry for entry in rest if entry.position == prompt]
        room -= sum(entry.size + _ENVELOPE for entry in fixed)
        for entry in (entry for entry in reversed(rest) if entry.position != prompt):
            if (room := room - entry.size - _ENVELOPE) < 0:
                return entry.position + 1
        return 0

    def trimmed(self, entry: Entry, horizon: Horizon) -> Entry:
        if horizon.hides(entry) and (bare := without_media(entry.message)) is not entry.message:
            entry = entry._replace(message=bare, repairs=("replaced_media",))
        if self.max_result_tokens is None or entry.message.role != "tool":
            return entry
        short = shortened(entry.message, self.max_result_tokens, self.count_tokens)
        if short is entry.message:
            return entry
        return entry._replace(message=short, repairs=(*entry.repairs, "shortened_result"))

    def edited_through(self, entries: Sequence[Entry]) -> int:
        """The last position whose thinking may have been written with media that is now gone."""
        if not any("replaced_media" in entry.repairs for entry in entries):
            return 0
        if self.max_bytes is not None:  # Each round may move the horizon. Else only a turn does.
            return entries[-1].position
        return max((e.position - 1 for e in entries if e.message.role == "user"), default=0)
