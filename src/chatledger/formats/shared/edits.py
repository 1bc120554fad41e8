"""Copies of a message's text in `extras`, where providers and frameworks may have repeated it.

What an edit makes of a message. The text that it removes stays nowhere, not even in `extras`.
"""

import re
from collections.abc import Sequence
from typing import Any

from chatledger.formats.shared.notes import NOTES, Piece
from chatledger.formats.shared.wire import Json, child, filled, from_json, without
from chatledger.models import ContentPart, Message, ReasoningPart, TextPart, ToolCall

# Keys that hold a text in another form, or point into it.
_DERIVED = re.compile(r"logprobs.*|parsed.*|annotations|citations|content_references")
# Keys whose strings steer a provider or a framework, even if a message has said the same word.
_STEERING = re.compile(
    r"(.*_)?(type|kind|id|role|name|status|state|outcome|phase|reason|provider|timestamp|ttl)_*"
)
_SHORTEST_QUOTE = 8  # Anything shorter is a copy only if it is the whole text.


class Copies:
    """Finds `texts`, and the JSON `values` that they spell, in what a decoder did not read.

    A mere piece of one is no copy while the message `still` says it, as it may a document's title.
    """

    def __init__(self, texts: set[str], still: set[str]) -> None:
        self.texts, self.still = texts, still
        self.values = [v for v in map(from_json, texts) if v and isinstance(v, dict | list)]

    def clean(self, extras: Json, edited: bool) -> Json:
        """`extras` without copies and, if their piece was `edited`, what was derived from it."""
        return {name: self._notes(noted, edited) for name, noted in extras.items()}

    def _notes(self, noted: Any, edited: bool) -> Any:
        if not isinstance(noted, dict):
            return self._value(noted, edited, keep_keys=False)
        kept = {}
        for name, value in noted.items():
            if name == "blocks" and isinstance(value, list):
                kept[name] = [self._notes(block, edited) for block in value]
            elif name not in NOTES or (NOTES[name].remainder and isinstance(value, dict)):
                kept |= self._value({name: value}, edited, keep_keys=False)
            elif NOTES[name].remainder and value and isinstance(value, list):
                # A framework's object may need each of its keys, and its tags are ours.
                kept[name] = [self._value(value[0], edited, keep_keys=True), *value[1:]]
            else:
                kept[name] = value
        return kept

    def _value(self, value: Any, edited: bool, keep_keys: bool) -> Any:
        if self._is_copy(value):
            return type(value)()
        if isinstance(value, list):
            return [self._value(item, edited, keep_keys) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, item in value.items():
            if isinstance(item, str) and _STEERING.fullmatch(key):
                kept[key] = item
            elif not (edited and _DERIVED.fullmatch(key)) and (
                keep_keys or not self._is_copy(item)
            ):
                kept[key] = self._value(item, edited, keep_keys)
        return kept

    def _is_copy(self, value: object) -> bool:
        if not isinstance(value, str):
            return value in self.values
        if value in self.texts or (self.values and from_json(value) in self.values):
            return True
        quotable = [text for text in self.texts if min(len(text), len(value)) >= _SHORTEST_QUOTE]
        if any(value in text for text in quotable):
            return not any(value in text for text in self.still)
        return any(text in value for text in quotable)


def edited_fields(
    message: Message,
    content: str | None,
    parts: Sequence[ContentPart] | None,
    reasoning_content: str | None,
    tool_calls: Sequence[ToolCall] | None,
    name: str | None,
) -> dict[str, Any]:
    """The fields that change, with their new values. An argument of None changes nothing."""
    if parts is not None:
        content = "" if content is None and parts else content
        replaced = [p.text for p in message.parts if p.type == "reasoning" and p not in parts]
        if reasoning_content is None and message.reasoning_content in replaced:
            reasoning_content = ""
    elif message.parts:
        parts = message.parts
        if reasoning_content is not None:
            parts = [part for part in parts if not isinstance(part, ReasoningPart)]
        if content is not None:
            content, parts = "", _with_text(parts, content)
    given = {
        "content": content,
        "parts": None if parts is None else list(parts),
        "reasoning_content": reasoning_content,
        "tool_calls": None if tool_calls is None else list(tool_calls),
        "name": name,
    }
    changes: dict[str, Any] = {
        field: value
        for field, value in given.items()
        if value is not None and value != getattr(message, field)
    }
    edited = message.model_copy(update=changes)
    if gone := _said(message) - _said(edited):
        changes |= _without(gone, message, edited)
    return changes


def _with_text(parts: Sequence[ContentPart], text: str) -> list[ContentPart]:
    """One text in the place of the first, with the keys of the last, such as `cache_control`."""
    places = [place for place, part in enumerate(parts) if isinstance(part, TextPart)]
    others: list[ContentPart] = [part for part in parts if not isinstance(part, TextPart)]
    if text:
        last = parts[places[-1]].extras if places else {}
        extras = {name: without(child(last, name), "after_calls") for name in last}
        others.insert(
            places[0] if places else len(parts), TextPart(text=text, extras=filled(**extras))
        )
    return others


def _said(message: Message) -> set[str]:
    """A message's text and reasoning, whole and in parts, and its calls' arguments."""
    texts = {part.text for part in message.parts if isinstance(part, TextPart | ReasoningPart)}
    texts |= {message.content, message.text, message.reasoning_content, message.reasoning}
    return (texts | {call.arguments for call in message.tool_calls}) - {""}


def _without(gone: set[str], old: Message, new: Message) -> Json:
    """The fields of `new` that must change so that no `extras` repeat the texts that are gone."""
    copies = Copies(gone, _said(new))

    def cleaned(pieces: Sequence[Piece], before: Sequence[Piece]) -> list[Piece]:
        return [
            piece.model_copy(update={"extras": copies.clean(piece.extras, piece not in before)})
            for piece in pieces
        ]

    fields = {
        "extras": copies.clean(new.extras, new.text != old.text),
        "parts": cleaned(new.parts, old.parts),
        "tool_calls": cleaned(new.tool_calls, old.tool_calls),
    }
    return {name: value for name, value in fields.items() if value != getattr(new, name)}
