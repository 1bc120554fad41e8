"""Every note that a format or an adapter keeps in `extras`, under its own name.

This is a stored format, and stored keys hash it: add notes, but never rename or redefine one.

How formats and adapters write a message back as it came, with its text in typed fields.

A decoder fills those fields and notes the rest in `extras`; `note_table` lists the notes. The
remainder of a wire object is its difference from what the encoder would write: `keys` to add, and
what to `omit`. It yields wherever the encoder's output has changed since, so an edit always shows.

What frameworks leave on a stored message for themselves, mended for a context.

Pins: the notes by which a decoded payload keeps its faults.

`encode(decode(payload))` is the payload, even one that its provider refused. A context must be
accepted instead, so its messages lose their pins, and `encode` mends them like any others.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from chatledger.formats.shared.wire import Json, child, filled, new_text, set_fields
from chatledger.models import ContentPart, ToolCall
from chatledger.models.facts import dig
from chatledger.models.messages import INSTRUCTION_ROLES, AnyMessage


class Note(NamedTuple):
    """A note's type. A `pin` keeps a fault of the payload; a `remainder` holds its own data."""

    type: type
    pin: bool = False
    remainder: bool = False


_FLAG, _PIN = Note(bool), Note(bool, pin=True)
_OF_WIRE, _OF_OBJECT = Note(dict, remainder=True), Note(list, remainder=True)

NOTES = {
    # Several formats
    "keys": _OF_WIRE,  # What the encoder would not write.
    "omit": _OF_WIRE,  # What it would write and must not.
    "turn": _OF_WIRE,  # The `keys` and `omit` of the turn that this message opens.
    "blocks": Note(list),  # The notes of each text that was folded into `content`.
    "lengths": Note(list),  # The lengths of those texts, but for the last.
    "after_calls": Note(int),  # How many calls came before this part.
    "list": _FLAG,  # The content was a list, though a string would do.
    "json": _FLAG,  # The text spells a JSON value.
    "key": Note(str),  # The key that held the arguments or the output.
    "last": _FLAG,  # Reasoning that ended its message.
    "joined": _FLAG,  # In one turn with the message before.
    "no_id": _FLAG,  # It came without an id. Under Gemini, the stored one is made up.
    "keep_id": _PIN,  # An id that is repeated or illegal.
    "unanswered": _PIN,  # A call without a result.
    "orphan": _PIN,  # A result without a call.
    "in_place": _PIN,  # A result that does not follow its call.
    "verbatim": _PIN,  # A part or result that the provider does not take there, or as it is.
    "empty": _PIN,  # A turn that says nothing.
    "opens": _PIN,  # The model spoke first.
    "apart": _PIN,  # Not in one turn with the message before.
    "alone": _PIN,  # Instructions that no turn follows.
    # openai_chat
    "legacy": _FLAG,  # A `function_call`, or its result.
    "named": _FLAG,  # A result that named its tool.
    "custom": _FLAG,  # A custom tool's call.
    "refusal": _FLAG,  # Text that was a refusal.
    "short": _FLAG,  # A URL that stood alone under its type.
    "video": _FLAG,  # A file that was a `video_url`.
    "detail": Note(str),  # The type of an entry of `reasoning_details`.
    "reasoning_key": Note(str),  # The key that held the reasoning.
    # openai_responses
    "type": Note(str),  # The item's or block's type, where it is not the usual one.
    "id_key": Note(str),  # The key that held the call's id.
    "item": _OF_WIRE,  # The output message that held this block.
    "block": Note(int),  # Its place there.
    "is_item": _FLAG,  # An opaque part that was a whole item.
    "reasoning_id": Note(str),  # The reasoning item that led to this one.
    "in_content": _FLAG,  # Reasoning that stood in `content`, not `summary`.
    "unstored": _FLAG,  # Reasoning that neither the server nor its item has kept.
    "screenshot": _FLAG,  # A computer's result.
    "instructions": _FLAG,  # The request's `instructions`.
    "whole_input": _FLAG,  # `input` was a string.
    "continues": Note(dict, pin=True),  # The request's `previous_response_id`.
    "keep_form": _PIN,  # A result of another kind than its call.
    # anthropic
    "redacted": _FLAG,  # Redacted thinking.
    "inline": _FLAG,  # A system turn among the messages.
    "misplaced": _PIN,  # One that may not stand there.
    "untrimmed": _PIN,  # A prefill that ends in white space.
    "all_marks": _PIN,  # More cache breakpoints than are allowed.
    "keep_links": _PIN,  # Citations and callers, whose sources may be missing.
    # gemini
    "snake": Note(list),  # The keys that were in snake_case.
    "snake_key": _FLAG,  # So was `system_instruction`.
    "string": _FLAG,  # The instruction was a string.
    "nested": _FLAG,  # Media within a result.
    "url_safe": _FLAG,  # Base64 in the URL-safe alphabet.
    "unpadded": _FLAG,  # Base64 without padding.
    "unsigned": _PIN,  # A first call without a signature.
    "own_name": _PIN,  # A result that names another tool than its call.
    "omit_id": _PIN,  # A result without an id, among calls that have one.
    # ai_sdk
    "step": _FLAG,  # A `step-start` part led the message.
    # langchain and pydantic_ai. A remainder is an object's JSON, followed by its tags.
    "fields": _OF_OBJECT,  # Of a message.
    "part": _OF_OBJECT,  # Of the request part that became this message.
    "shape": _OF_OBJECT,  # Of a block.
    "raw": _OF_OBJECT,  # Of a call as OpenAI sent it.
    "invalid": _OF_OBJECT,  # Of a call that LangChain could not parse.
    "marks": Note(list),  # The tags of the JSON that a typed field holds.
    "voiced": _FLAG,  # Only in a context: its text repeats a part that `fields` holds.
    "file": Note(str),  # The class of a file.
    # langgraph
    "shell": _FLAG,  # The thread's state holds what this row cannot say of its message.
    "write": Note(str),  # A token of the write that began with this message.
    # adk, which also has `fields`
    "part_of": Note(str),  # The id of the event that an earlier message began.
}
PINS = frozenset(name for name, note in NOTES.items() if note.pin)


def is_sound(noted: Any) -> bool:
    """Whether notes have the types that a decoder gives them. An imported file's may not."""
    if not isinstance(noted, dict):
        return False
    for name, value in noted.items():
        kind = NOTES.get(name, _FLAG).type  # For a flag, any value will do.
        if kind is not bool and not isinstance(value, kind):
            return False
        if kind is list and not all(_is_sound_item(name, item) for item in value):
            return False
    return True


def _is_sound_item(name: str, item: object) -> bool:
    if name == "lengths":
        return isinstance(item, int) and item >= 0
    return is_sound(item) if name == "blocks" else name != "snake" or isinstance(item, str)


Piece = ContentPart | ToolCall


def notes(piece: Piece | AnyMessage, format_name: str) -> Json:
    """What this format has noted on a message, part or call."""
    noted: Json = piece.extras.get(format_name, {})
    return noted


def note(piece: Piece | AnyMessage, format_name: str, **facts: Any) -> None:
    """Note each fact that is not empty."""
    for key, fact in facts.items():
        if fact:
            piece.extras.setdefault(format_name, {})[key] = fact


def remainder(wire: Json, written: Json) -> Json:
    """What `restore` needs to turn `written` into `wire`."""
    if wire == written:
        return {}
    keys: Json = {}
    omit = {key: value for key, value in written.items() if key not in wire}
    for key, value in wire.items():
        if key not in written:
            keys[key] = value
        elif value == written[key]:
            continue
        elif isinstance(value, dict) and isinstance(written[key], dict):
            inner = remainder(value, written[key])
            keys[key] = inner.get("keys", {})
            if "omit" in inner:
                omit[key] = inner["omit"]
        else:
            keys[key], omit[key] = value, written[key]
    return filled(keys=keys, omit=omit)


def restore(written: Json, rest: Json) -> Json:
    """`written` with its remainder put back."""
    if "keys" not in rest and "omit" not in rest:
        return written
    keys, omit = child(rest, "keys"), child(rest, "omit")
    wire = written.copy()
    for key, value in omit.items():
        if key in wire and wire[key] == value:
            del wire[key]
    for key, value in keys.items():
        if key not in wire and (key in written or key not in omit):
            wire[key] = value if type(value) is str else deepcopy(value)
        elif isinstance(value, dict) and isinstance(wire.get(key), dict):
            wire[key] = restore(wire[key], {"keys": value, "omit": omit.get(key)})
    return wire


def join_lines(texts: list[str]) -> tuple[str, list[int]]:
    """Several texts as one, and the lengths with which `split_lines` parts them again."""
    return "\n".join(texts), list(map(len, texts[:-1]))


def split_lines(text: str, lengths: list[int]) -> list[str]:
    """The texts that were joined, or the whole if an edit has moved the seams."""
    texts, start = [], 0
    for length in lengths:
        end = start + length
        if text[end : end + 1] != "\n":
            return [text]
        texts.append(text[start:end])
        start = end + 1
    return [*texts, text[start:]]


def fold(
    parts: Sequence[ContentPart], format_name: str
) -> tuple[str, list[int], list[Json]] | None:
    """Parts that are all text as `content`, for plain SQL, with their `lengths` and `blocks`."""
    texts = [part.text for part in parts if part.type == "text"]
    if not texts or len(texts) < len(parts):
        return None
    return *join_lines(texts), [notes(part, format_name) for part in parts]


def unfold(message: AnyMessage, format_name: str) -> list[ContentPart]:
    """The parts of a message from anywhere, with `content` as the texts that were folded."""
    parts, noted = list(message.parts), notes(message, format_name)
    if parts and any(part.type == "text" for part in parts):
        return parts
    unfolded: list[ContentPart] = []
    if "blocks" in noted or "lengths" in noted:
        texts = split_lines(message.content, noted.get("lengths", []))
        # Text that an edit has made one keeps the last block's keys, such as `cache_control`.
        blocks = ([{}] * len(texts) + noted.get("blocks", []))[-len(texts) :]
        unfolded += map(new_text, texts, ({format_name: block} for block in blocks))
    elif message.content:
        unfolded.append(new_text(message.content))
    return parts + unfolded if message.role == "assistant" else unfolded + parts


def separate(pieces: Iterable[Piece], format_name: str) -> tuple[list[ContentPart], list[ToolCall]]:
    """A message's parts and its calls, with the notes from which `interleave` gives their order."""
    parts: list[ContentPart] = []
    calls: list[ToolCall] = []
    for piece in pieces:
        if isinstance(piece, ToolCall):
            calls.append(piece)
        else:
            note(piece, format_name, after_calls=len(calls))
            parts.append(piece)
    return parts, calls


def interleave(parts: list[ContentPart], calls: list[ToolCall], format_name: str) -> list[Piece]:
    """The inverse of `separate`."""
    pieces: list[Piece] = []
    sent = 0
    for part in parts:
        due = max(sent, notes(part, format_name).get("after_calls", 0))
        pieces += [*calls[sent:due], part]
        sent = due
    return [*pieces, *calls[sent:]]


_PLACEHOLDER = "__fake_id__"  # The Agents SDK's id for an item that no Responses server wrote.
_WORDS = {"speech": "transcript", "compaction": "content"}


def drop_agents_keys(noted: Json) -> None:
    """Remove the Agents SDK's own ids and keys from the notes of a Responses item, in place."""
    keys = child(noted, "keys")
    if "provider_data" in keys:
        keys.pop("id", None)  # It is another provider's, and without it reasoning is not sent.
    if dig(noted, "item", "id") == _PLACEHOLDER:
        noted.pop("block", None)  # Without an id, an output message is valid only as plain text.
        noted["item"].pop("status", None)
    for item in (keys, child(noted, "item")):
        clean_item(item)


def clean_item(item: Json) -> None:
    if item.get("id") == _PLACEHOLDER:
        del item["id"]
    for key in [key for key in item if key == "provider_data" or key.startswith("_agents_")]:
        del item[key]


def voice(message: AnyMessage) -> None:
    """Release 0.1.0 stored Pydantic AI's speech and summaries as empty system messages."""
    if message.role != "system" or message.content:
        return
    said = (dig(p, _WORDS.get(str(dig(p, "part_kind")), "")) for p in message.unread_parts)
    if words := [text for text in said if isinstance(text, str) and text]:
        set_fields(message, role="user", content="\n".join(words))
        note(message, "pydantic_ai", voiced=True)


_FORMATS = {"openai_chat", "openai_responses", "anthropic", "gemini"}
# The keys of a message, call or result that must be there, as the encoder writes them.
_IDENTITY = frozenset({"name", "id", "call_id", "tool_call_id", "tool_use_id"})
_REQUIRED = _IDENTITY | {"type", "input", "arguments", "response", "output", "content"}
_ENVELOPES = (
    *("function", "custom"),
    *("functionCall", "function_call", "functionResponse", "function_response"),
)


def unpin(message: AnyMessage) -> None:
    """Remove the pins from a message, in place, and any notes that no decoder wrote."""
    if isinstance(message.extras.get("pydantic_ai"), dict):
        voice(message)
    for part in message.parts:
        if part.type == "opaque" and part.provider == "openai_responses":
            clean_item(part.data)
    for piece in (message, *message.parts, *message.tool_calls):
        if not piece.extras:
            continue
        for name in _FORMATS & piece.extras.keys():
            noted = piece.extras[name]
            if is_sound(noted):
                _unpin_notes(noted, name, message, is_part=hasattr(piece, "type"))
            else:
                del piece.extras[name]


def _unpin_notes(noted: Json, format_name: str, message: AnyMessage, *, is_part: bool) -> None:
    pins = PINS - {"opens", "apart"} if format_name == "anthropic" else PINS  # No faults there.
    if "turn" in noted:
        _drop_override(noted["turn"], "role")
        settings = child(noted["turn"], "keys").keys() - {"role", "content"}
        if settings and message.role in INSTRUCTION_ROLES:
            pins -= {"empty"}  # A system turn may carry a setting and no text.
    for pin in pins.intersection(noted):
        del noted[pin]
    if message.tool_calls:
        # Reasoning that ends a reply may lead on to the next one, but not past results.
        noted.pop("last", None)
    for block in (noted, *noted.get("blocks", ())):
        block.pop("verbatim", None)
        if format_name == "openai_responses":
            drop_agents_keys(block)
        if "block" in block:  # Of a Responses reply, which may not hold `input_text`.
            block.setdefault("type", "output_text")
    if not is_part and ("keys" in noted or "omit" in noted):
        required = _IDENTITY if "type" in noted else _REQUIRED  # Built-in tools have own keys.
        if message.tool_calls and child(noted, "keys").get("content") in (None, ""):
            required -= {"content"}
        _mend_remainder(noted, required)


def _mend_remainder(rest: Json, required: frozenset[str]) -> None:
    keys, omit = child(rest, "keys"), child(rest, "omit")
    for key in required.intersection(omit):
        del omit[key]
        keys.pop(key, None)
    _drop_override(rest, "args")
    for key in ("name", "tool_calls"):
        if not keys.get(key):
            keys.pop(key, None)
    for key in _ENVELOPES:
        if key in omit:
            _mend_remainder({"keys": keys.get(key), "omit": omit[key]}, required)


def _drop_override(rest: Json, key: str) -> None:
    """For a key that may be absent, but may hold only what the encoder writes."""
    if key in child(rest, "keys") and key in child(rest, "omit"):
        del rest["keys"][key], rest["omit"][key]
