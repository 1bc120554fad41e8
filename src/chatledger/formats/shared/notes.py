"""How formats and adapters write a message back as it came, with its text in typed fields.

A decoder fills those fields and notes the rest in `extras`, under its own name. `NOTES` is a
stored format: add to it, but never rename or redefine a note. The *remainder* of a wire object is
its difference from what the encoder would write: `keys` to add, and what to `omit`. It yields
wherever the encoder's output has changed since, so an edit always shows.

A payload may break a rule of ours that its server does not have, and an export or an adapter must
give back what it was given. So where `encode` would mend a payload, `decode` *pins* its messages.
A context must be accepted instead, so its messages lose their pins.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from chatledger.formats.shared.wire import Json, child, filled, new_text, set_fields
from chatledger.models import ContentPart, ToolCall
from chatledger.models.facts import dig, tells
from chatledger.models.messages import AnyMessage, passages, visible_text

# A remainder holds the payload's own data: of a provider's object, or of a framework's.
_OF_WIRE, _OF_OBJECT = dict, list

NOTES: dict[str, type] = {
    # Several formats
    "keys": _OF_WIRE,  # What the encoder would not write.
    "omit": _OF_WIRE,  # What it would write and must not.
    "turn": _OF_WIRE,  # The `keys` and `omit` of the turn that this message opens.
    "blocks": list,  # The notes of each text that was folded into `content`.
    "lengths": list,  # The lengths of those texts, but for the last.
    "after_calls": int,  # How many calls came before this part.
    "list": bool,  # The content was a list, though a string would do.
    "json": bool,  # The text spells a JSON value.
    "key": str,  # The key that held the arguments or the output.
    "last": bool,  # Reasoning that ended its message.
    "think": list,  # The tags, with their white space, around reasoning that led a text.
    "refusal": bool,  # Text that was a refusal, or a user's denial of a call.
    "joined": bool,  # In one turn with the message before.
    "no_id": bool,  # It came without an id. Under Gemini, the stored one is made up.
    "verbatim": bool,  # The pin: a message or part that `encode` would otherwise mend.
    "opens": bool,  # The model spoke first.
    "apart": bool,  # Not in one turn with the message before.
    # openai_chat
    "legacy": bool,  # A `function_call`, or its result.
    "named": bool,  # A result that named its tool.
    "custom": bool,  # A custom tool's call.
    "short": bool,  # A URL that stood alone under its type.
    "video": bool,  # A file that was a `video_url`.
    "drawn": bool,  # A picture that came in `images`.
    "detail": str,  # The type of an entry of `reasoning_details`.
    "reasoning_key": str,  # The key that held the reasoning.
    # openai_responses
    "type": str,  # The item's or block's type, where it is not the usual one.
    "id_key": str,  # The key that held the call's id.
    "item": _OF_WIRE,  # The output item that held this block or picture.
    "block": int,  # Its place there.
    "is_item": bool,  # An opaque part that was a whole item.
    "reasoning_id": str,  # The reasoning item that led to this one.
    "in_content": bool,  # Reasoning that stood in `content`, not `summary`.
    "unstored": bool,  # Reasoning that neither the server nor its item has kept.
    "screenshot": bool,  # A computer's result.
    "instructions": bool,  # The request's `instructions`.
    "keep_id": bool,  # The pin of a reply or call that other batches of items may refer to.
    "whole_input": bool,  # `input` was a string.
    "continues": dict,  # The request's `previous_response_id`.
    # anthropic
    "redacted": bool,  # Redacted thinking.
    "cited": list,  # The blocks that citations cut this text into: a `length` and notes each.
    "inline": bool,  # A system turn among the messages.
    # gemini
    "snake": list,  # The keys that were in snake_case.
    "snake_key": bool,  # So was `system_instruction`.
    "string": bool,  # The instruction was a string.
    "ran": _OF_WIRE,  # The `calls` that the SDK ran and answered by itself.
    "nested": bool,  # Media within a result.
    "url_safe": bool,  # Base64 in the URL-safe alphabet.
    "unpadded": bool,  # Base64 without padding.
    # ai_sdk
    "step": bool,  # A `step-start` part led the message.
    # langchain and pydantic_ai. A remainder is an object's JSON, followed by its tags.
    "fields": _OF_OBJECT,  # Of a message.
    "part": _OF_OBJECT,  # Of the request part that became this message.
    "shape": _OF_OBJECT,  # Of a block.
    "raw": _OF_OBJECT,  # Of a call as OpenAI sent it.
    "invalid": _OF_OBJECT,  # Of a call that LangChain could not parse.
    "marks": list,  # The tags of the JSON that a typed field holds.
    "voiced": bool,  # Only in a context: its text repeats a part that `fields` holds.
    "file": str,  # The class of a file.
    # langgraph
    "shell": bool,  # The thread's state holds what this row cannot say of its message.
    "write": str,  # A token of the write that began with this message.
    # adk, which also has `fields`
    "part_of": str,  # The id of the event that an earlier message began.
}
# Rows of releases up to 0.2.0 name the fault that they keep.
_FAULTS = "unanswered orphan in_place empty alone keep_form misplaced untrimmed all_marks unsigned"
_PINS = frozenset({"verbatim", "keep_id", "own_name", "omit_id", *_FAULTS.split()})


def is_sound(noted: Any) -> bool:
    """Whether notes have the types that a decoder gives them. An imported file's may not."""
    if not isinstance(noted, dict):
        return False
    for name, value in noted.items():
        kind = NOTES.get(name, bool)  # For a flag, any value will do.
        if kind is not bool and not isinstance(value, kind):
            return False
        if kind is list and not all(_is_sound_item(name, item) for item in value):
            return False
    return True


def _is_sound_item(name: str, item: object) -> bool:
    if name == "lengths":
        return isinstance(item, int) and item >= 0
    if name == "cited":
        return is_sound(item) and _is_sound_item("lengths", dig(item, "length"))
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


def less_unsound(message: AnyMessage, format_name: str) -> AnyMessage:
    """A copy without those of this format's notes that no decoder wrote; itself if it has none."""
    pieces = message, *message.parts, *message.tool_calls
    if all(is_sound(notes(piece, format_name)) for piece in pieces if piece.extras):
        return message
    message = message.model_copy(deep=True)
    for piece in (message, *message.parts, *message.tool_calls):
        if not is_sound(notes(piece, format_name)):
            del piece.extras[format_name]
    return message


def is_pinned(message: AnyMessage, format_name: str) -> bool:
    """Whether this format writes the message as it came, without mending it."""
    pieces = message, *message.parts, *message.tool_calls
    return any(p.extras and not _PINS.isdisjoint(notes(p, format_name)) for p in pieces)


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
        return sentences(message, format_name)
    unfolded: list[ContentPart] = []
    if "blocks" in noted or "lengths" in noted:
        texts = split_lines(message.content, noted.get("lengths", []))
        # Text that an edit has made one keeps the last block's keys, such as `cache_control`.
        blocks = ([{}] * len(texts) + noted.get("blocks", []))[-len(texts) :]
        unfolded += map(new_text, texts, ({format_name: block} for block in blocks))
    elif message.content:
        unfolded.append(new_text(message.text))
    return parts + unfolded if message.role == "assistant" else unfolded + parts


def sentences(message: AnyMessage, format_name: str = "") -> list[ContentPart]:
    """A message's parts, with texts joined that another format's citations had parted."""
    parts: list[ContentPart] = []
    for run in passages(message.parts):
        if len(run) == 1 or any(format_name in part.extras for part in run):
            parts += run
        else:
            parts.append(new_text(visible_text("", run)))
    return parts


class Signs(NamedTuple):
    """What the stored JSON of a message's parts or extras `has` and `lacks`, for SQL to test."""

    has: str
    lacks: str


# Releases up to 0.2.0 stored a cited passage in pieces, which only `Message.text` can join.
TEXT_IN_PIECES = Signs(has='"citations":[{', lacks='"cited":[{')


@tells("text")
def _text(message: AnyMessage) -> str:
    """In `content`, LangChain's rows and those up to 0.2.0 give each cited block its own line."""
    for name in () if message.parts else ("anthropic", "langchain"):
        noted = message.extras.get(name)
        if dig(noted, "lengths") and is_sound(noted):
            return visible_text("", unfold(message, name))
    return ""


def text_spans(message: AnyMessage, format_name: str) -> list[tuple[int, int, Json]]:
    """The start and stop in `message.text` of each text block, and this format's notes on it."""
    if not is_sound(notes(message, format_name)):
        return []
    text, stop, spans = message.text, 0, []
    for part in unfold(message, format_name):
        if part.type == "text" and is_sound(noted := notes(part, format_name)):
            start = max(stop, text.find(part.text, stop))
            spans.append((start, stop := start + len(part.text), noted))
    return spans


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


PLACEHOLDER = "__fake_id__"  # The Agents SDK's id for an item that no Responses server wrote.
_WORDS = {"speech": "transcript", "compaction": "content"}


def drop_agents_keys(noted: Json) -> None:
    """Remove the Agents SDK's own ids and keys from the notes of a Responses item, in place."""
    keys = child(noted, "keys")
    if "provider_data" in keys:
        keys.pop("id", None)  # It is another provider's, and without it reasoning is not sent.
    if dig(noted, "item", "id") == PLACEHOLDER:
        noted.pop("block", None)  # Without an id, an output message is valid only as plain text.
        noted["item"].pop("status", None)
    for item in (keys, child(noted, "item")):
        clean_item(item)


def clean_item(item: Json) -> None:
    if item.get("id") == PLACEHOLDER:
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
    # A response on the server expires, and only Anthropic takes turns in any order.
    layout = () if format_name == "anthropic" else ("opens", "apart")
    for name in _PINS.union(layout, ["continues"]).intersection(noted):
        del noted[name]
    if "turn" in noted:
        _drop_override(noted["turn"], "role")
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
