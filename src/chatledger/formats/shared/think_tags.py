"""Reasoning that a server leaves at the start of a text, between `<think>` and `</think>`.

It becomes a `ReasoningPart` ahead of the text. Its note `think` holds the two tags with the white
space around them, so that the text goes back as it came: some models need their own thoughts.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from chatledger.formats.shared.notes import notes
from chatledger.formats.shared.wire import new_text
from chatledger.models import ContentPart, ReasoningPart, TextPart

_OPEN, _CLOSE = "<think>", "</think>"

P = TypeVar("P")


def untagged(pieces: Iterable[P], format_name: str) -> Iterator[P | ContentPart]:
    """A reply's pieces, with the leading thoughts of each text as parts of their own."""
    for piece in pieces:
        if not (isinstance(piece, TextPart) and piece.text.lstrip().startswith(_OPEN)):
            yield piece
            continue
        text, start = piece.text, 0
        first = text.index(_OPEN)
        while text.startswith(_OPEN, first):
            begin = _past_space(text, first + len(_OPEN))
            close = text.find(_CLOSE, begin)  # A reply may be cut off in mid-thought.
            thought = text[begin : close if close >= 0 else None].rstrip()
            first = _past_space(text, close + len(_CLOSE)) if close >= 0 else len(text)
            tags = [text[start:begin], text[begin + len(thought) : first]]
            extras = {format_name: {"think": tags}}
            yield ReasoningPart(text=thought, provider=format_name, extras=extras)
            start = first
        if text[start:] or piece.extras:
            yield new_text(text[start:], piece.extras)


def _past_space(text: str, start: int) -> int:
    while text[start : start + 1].isspace():
        start += 1
    return start


def as_tagged(part: ContentPart, format_name: str) -> str:
    """A thought as it stood in the text; nothing for any other part."""
    match part, notes(part, format_name):
        case ReasoningPart(text=thought), {"think": [str(opening), str(closing)]}:
            return opening + thought + closing
    return ""


def tagged(parts: Iterable[ContentPart], format_name: str) -> list[ContentPart]:
    """The inverse of `untagged`."""
    joined: list[ContentPart] = []
    thoughts = ""
    for part in parts:
        if thought := as_tagged(part, format_name):
            thoughts += thought
        elif thoughts and part.type == "text":
            if part.text and not thoughts.rstrip().endswith(_CLOSE):  # An edit has added the text.
                thoughts += _CLOSE
            joined.append(new_text(thoughts + part.text, part.extras))
            thoughts = ""
        else:
            joined.append(part)
    return [*joined, new_text(thoughts)] if thoughts else joined


class TagReader:
    """Parts a text as `untagged` will, while it arrives. What may yet be a tag is held back."""

    def __init__(self) -> None:
        self._held = ""
        self._awaited = _OPEN  # The tag that may come next; none once the reply proper has begun.
        self._thoughts = 0
        self._follows_tag = False

    def read(self, piece: str) -> Iterator[tuple[int, str]]:
        """The words that are now certain, each with the number of its thought, or 0 for text."""
        self._held += piece
        while self._awaited:
            if self._follows_tag:
                self._held = self._held.lstrip()
            before, tag, after = self._held.partition(self._awaited)
            if self._awaited == _CLOSE:
                last = before.rfind("<")
                may_be_tag = not tag and last >= 0 and _CLOSE.startswith(before[last:])
                words = (before[:last] if may_be_tag else before).rstrip()
                self._held = self._held[len(words) :]
                self._follows_tag &= not words
                yield self._thoughts, words
            elif before.strip() and not _OPEN.startswith(self._held.lstrip()):
                self._awaited = ""
                break
            if not tag:
                return
            self._thoughts += tag == _OPEN
            self._held, self._follows_tag = after, True
            self._awaited = _CLOSE if tag == _OPEN else _OPEN
        words, self._held = self._held, ""
        yield 0, words
