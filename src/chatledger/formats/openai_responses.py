"""OpenAI's Responses API: `instructions` and `input`.

The items of one response, from its reasoning to its calls, make one assistant message. Whole
requests and responses come first, and then streams. Single items are in `responses_items`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, starmap
from typing import Any

from chatledger.errors import FormatError
from chatledger.formats.responses_items import (
    CODEC,
    NAME,
    References,
    as_function_call,
    decode_call,
    decode_picture,
    decode_result,
    encode_call,
    encode_result,
    is_call,
    is_result,
    picture_item,
    usual_items,
)
from chatledger.formats.shared.assembling import (
    Assembler,
    Growing,
    grow,
    joined_arguments,
    position,
    settled,
)
from chatledger.formats.shared.codec import Step, report_size
from chatledger.formats.shared.notes import (
    Piece,
    interleave,
    is_sound,
    note,
    notes,
    remainder,
    restore,
    unfold,
)
from chatledger.formats.shared.outcome import (
    annotated_sources,
    concluded,
    error_text,
    responses_ending,
)
from chatledger.formats.shared.think_tags import as_tagged, tagged, untagged
from chatledger.formats.shared.usage import OPENAI_KEYS, responses_usage
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    new_message,
    new_text,
    objects,
    pick,
    string,
    without,
)
from chatledger.models import (
    ChatMessage,
    ContentPart,
    OpaquePart,
    ReasoningPart,
    Role,
    Source,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import dig, tells
from chatledger.models.messages import AnyMessage, keep_error

_INPUT_ROLES = ("system", "developer", "user")
_RESPONSE_ONLY = ("created_by", "parsed", "parsed_arguments", "logprobs")
_REQUIRED_THOUGH_NULL = ("code", "outputs", "result")


def decode(payload: object) -> list[ChatMessage]:
    """The history in a request body. Batches decoded apart encode as their items in a row."""
    body = pick(payload, "input", "instructions", "previous_response_id")
    for key in ("instructions", "previous_response_id"):
        if not isinstance(body.get(key, ""), str):
            raise FormatError(f"{key} should be a string")
    if isinstance(text := body.get("input"), str):
        messages = [ChatMessage(role="user", content=text, extras={NAME: {"whole_input": True}})]
    else:
        messages = _decode_items(objects(body.get("input"), "input"), "input")
    if "instructions" in body:
        extras = {NAME: {"instructions": True}}
        messages.insert(0, ChatMessage(role="system", content=body["instructions"], extras=extras))
    if messages and "previous_response_id" in body:
        # The history before these items lives on the server, and this is the only way to it.
        note(messages[0], NAME, continues={"previous_response_id": body["previous_response_id"]})
    for trigger in _early_triggers([(m.parts, m.tool_calls) for m in messages]):
        note(trigger, NAME, verbatim=True)
    # This may be one batch of many: another may answer a call, or repeat an item's id.
    # A reply without a `type` goes back without one.
    items = [] if isinstance(text, str) else body["input"]
    is_kept = any("id" in i or (i.get("role") == "assistant" and "type" not in i) for i in items)
    for message in messages:
        note(message, NAME, keep_id=is_kept and message.role == "assistant")
        for call in message.tool_calls:
            note(call, NAME, keep_id=True)
    return CODEC.exactly(messages, body, _mended)


def decode_response(response: object) -> list[ChatMessage]:
    """The messages in a `Response`, or in its JSON, with the model and the usage."""
    keys = "output", "tool_usage", "store", "status", "incomplete_details", "error"
    body = pick(response, *keys, *OPENAI_KEYS)
    items = [_replayable(item) for item in objects(body.get("output"), "output")]
    messages = _decode_items(items, "output")
    if body.get("store") is False:
        for part in (part for message in messages for part in message.parts):
            if part.type == "reasoning" and not notes(part, NAME).keys() & {"in_content", "think"}:
                note(part, NAME, unstored=not part.signature)
    messages = concluded(
        CODEC.folded(messages),
        string(body, "model"),
        "refusal" if any(map(_refuses, items)) else responses_ending(body),
        responses_usage(body),
    )
    if body.get("error"):
        keep_error(messages[-1], error_text(body))
    return messages


def encode(messages: Iterable[AnyMessage], *, strict: bool = False) -> dict[str, Any]:
    """The history part of a request body. What it cannot carry warns or, if `strict`, raises."""
    losses, history = Losses(NAME, strict), list(messages)
    items = usual_items(history)
    payload = _mended(history, losses) if items is None else {"input": items}
    report_size("openai", payload, losses)
    losses.warn()
    return payload


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    if not is_sound(notes(message, NAME)):
        return []
    sources: list[Source] = []
    start = hidden = 0
    for part in unfold(message, NAME):
        hidden += len(as_tagged(part, NAME))
        if part.type == "text":
            annotations = dig(part.extras, NAME, "keys", "annotations")
            sources += annotated_sources(annotations, start, start + len(part.text), hidden)
            start, hidden = start + len(part.text) + len("\n"), 0
    return sources


def _mended(messages: list[AnyMessage], losses: Losses) -> Json:
    steps = CODEC.steps(messages, losses)
    first = notes(steps[0].message, NAME) if steps else {}
    payload = pick(child(first, "continues"), "previous_response_id")
    if first.get("instructions") and steps[0].role == "system":
        payload["instructions"] = steps.pop(0).message.text
    _drop_spent_items(steps)
    items = _encode_steps(steps, losses)
    whole = len(steps) == 1 and notes(steps[0].message, NAME).get("whole_input")
    is_text = whole and items == [{"role": "user", "content": steps[0].message.text}]
    payload["input"] = items[0]["content"] if is_text else items
    return payload


def _early_triggers(replies: list[tuple[list[ContentPart], list[ToolCall]]]) -> list[ContentPart]:
    """The requests for a compaction that are not the last item, as the API wants them to be."""
    parts = (part for parts, _ in replies for part in parts if part.type == "opaque")
    triggers = [part for part in parts if part.data.get("type") == "compaction_trigger"]
    last = interleave(*replies[-1], NAME)[-1:] if triggers else []
    return [trigger for trigger in triggers if not any(trigger is piece for piece in last)]


def _drop_spent_items(steps: list[Step]) -> None:
    """Remove the items that meant something only to the request or response they were in."""
    early = _early_triggers([(step.parts, step.calls) for step in steps])
    spent = {id(trigger) for trigger in early if not notes(trigger, NAME).get("verbatim")}
    for step in steps:
        if step.role == "assistant":
            kept = (part for part in step.parts if id(part) not in spent)
            step.parts = [part for part in kept if not notes(part, NAME).get("unstored")]


def _replayable(item: Json) -> Json:
    kept = without(item, *_RESPONSE_ONLY)
    kept |= {key: item[key] for key in _REQUIRED_THOUGH_NULL if key in item}
    if "async_" in kept:  # The SDK's own spelling, in a dump made without aliases.
        kept["async"] = kept.pop("async_")
    for key in ("content", "output"):
        if isinstance(blocks := kept.get(key), list):
            kept[key] = [without(b, *_RESPONSE_ONLY) if isinstance(b, dict) else b for b in blocks]
    return kept


def _refuses(item: Json) -> bool:
    return bool(dig(item, "content", 0, "type") == "refusal")


def _is_message(item: Json) -> bool:
    return item.get("type") in (None, "message") and "role" in item


def _is_from_client(item: Json) -> bool:
    return item.get("role") in _INPUT_ROLES or is_result(item)


def _decode_items(items: list[Json], key: str) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    placed = ((item, f"{key}[{index}]") for index, item in enumerate(items))
    for from_client, group in groupby(placed, lambda pair: _is_from_client(pair[0])):
        run = list(group)
        messages += starmap(_decode_input, run) if from_client else _decode_replies(run)
    return messages


def _decode_replies(items: Iterable[tuple[Json, str]]) -> list[ChatMessage]:
    """What the model wrote since the client last spoke. Text after only text is a new reply."""
    replies: list[list[Piece]] = [[]]
    reasoning_id = ""
    for item, place in items:
        if _is_message(item) and all(isinstance(piece, TextPart) for piece in replies[-1]):
            replies.append([])
        for piece in _decode_output(item, place):
            if isinstance(piece, ReasoningPart):
                reasoning_id = string(item, "id")
            elif item.get("id"):
                note(piece, NAME, reasoning_id=reasoning_id)
            replies[-1].append(piece)
    return [CODEC.message("assistant", untagged(pieces, NAME)) for pieces in replies if pieces]


def _decode_input(item: Json, place: str) -> ChatMessage:
    if "role" not in item:
        return decode_result(item, place)
    role: Role = item["role"]
    if len(item) == 2 and string(item, "content"):  # Plain text, which has nothing to note.
        return new_message(role, content=item["content"])
    if not _is_message(item):
        part = OpaquePart(provider=NAME, data=item, extras={NAME: {"is_item": True}})
        return ChatMessage(role=role, parts=[part])
    content = item.get("content")
    message = new_message(role, parts=CODEC.decode_content(content, f"{place}.content"))
    CODEC.note_spelling(message, content)
    written = CODEC.spell([CODEC.encode_block(part) for part in message.parts], message)
    note(message, NAME, **remainder(item, {"role": role, "content": written}))
    return message


def _decode_output(item: Json, place: str) -> list[Piece]:
    if is_call(item):
        return [decode_call(item)]
    if picture := decode_picture(item):
        return [picture]
    if item.get("type") == "reasoning":
        return [CODEC.decode_block(item)]
    if _is_message(item) and item["role"] != "assistant":
        raise FormatError(f"{place}.role should be system, developer, user or assistant")
    content = item.get("content")
    if not _is_message(item) or content in (None, []):
        return [OpaquePart(provider=NAME, data=item)]
    # Each part notes the item that held it, since one message may hold several items.
    envelope = {key: value for key, value in item.items() if key not in ("role", "content")}
    if isinstance(content, str):
        noted = {NAME: {"item": envelope}} if envelope or not content else {}
        return [new_text(content, noted)]
    parts = CODEC.decode_content(content, f"{place}.content")
    for block, part in enumerate(parts):
        part.extras.setdefault(NAME, {}).update(item=envelope, block=block)
    return list(parts)


def _encode_steps(steps: list[Step], losses: Losses) -> list[Json]:
    results: dict[int, Json] = {}
    recast: set[int] = set()
    for step in steps:
        if step.role == "tool":
            results[id(step)], as_function = encode_result(step)
            if as_function and step.answers:
                losses.add(step.index, "a plain result for a built-in tool (sent as a function's)")
                recast.add(id(step.answers))
    items: list[Json] = []
    item_ids: set[str] = set()
    references = References(losses)
    for step in steps:
        if step.role == "tool":
            mend = step.answers and not notes(step.answers, NAME).get("keep_id")
            items += references.add([results[id(step)]], step.index, mend=bool(mend))
        elif step.role == "assistant":
            # A batch that was decoded apart may refer to another batch, or to the server's copy.
            written = _encode_reply(step, recast, item_ids, losses)
            items += references.add(written, step.index, mend=not step.pinned)
        else:
            items += _encode_input(step)
    return items


def _encode_input(step: Step) -> list[Json]:
    items: list[Json] = []
    blocks: list[Json] = []
    for part in step.parts:
        (items if notes(part, NAME).get("is_item") else blocks).append(CODEC.encode_block(part))
    if blocks or not items:
        written = {"role": step.role, "content": CODEC.spell(blocks, step.message)}
        items.append(restore(written, notes(step.message, NAME)))
    return items


def _encode_reply(step: Step, recast: set[int], taken: set[str], losses: Losses) -> list[Json]:
    """The API refuses an item's id twice, so a reply that repeats one is sent without any."""
    step.parts = tagged(step.parts, NAME)
    items = _encode_output(step, recast, losses)
    ids = [string(item, "id") for item in items if item.get("id")]
    repeats = len(set(ids) - taken) < len(ids)
    taken.update(ids)
    if not repeats or step.pinned:
        return items
    texts: list[ContentPart] = [part for part in step.parts if part.type == "text"]
    if len(texts) < len(step.parts):
        losses.add(step.index, "reasoning or a built-in tool's item in a reply that repeats an id")
    step.parts = texts
    return _encode_output(step, recast, losses, with_ids=False)


def _encode_output(
    step: Step, recast: set[int], losses: Losses, *, with_ids: bool = True
) -> list[Json]:
    items: list[Json] = []
    reasoning_ids = {""}
    open_content: list[Json] = []  # The blocks of the last item, while more may join them.
    for piece in CODEC.interleave(step, losses):
        noted = notes(piece, NAME)
        # The API refuses an item's id once the reasoning that led to it is gone.
        parted = not with_ids or noted.get("reasoning_id", "") not in reasoning_ids
        if noted.get("block") and open_content and not isinstance(piece, ToolCall):
            open_content.append(CODEC.encode_block(piece))
            continue
        open_content = []
        if isinstance(piece, ToolCall):
            item = (as_function_call if id(piece) in recast else encode_call)(piece)
            items.append(without(item, "id") if parted and "call_id" in item else item)
        elif isinstance(piece, TextPart) and (parted or "block" not in noted):
            envelope = child(noted, "item")
            envelope = without(envelope, "id", "status") if parted else envelope
            items.append(_output_message(piece.text, envelope, step))
        elif parted and not piece.is_summary:
            losses.add(step.index, "a built-in tool's item without its reasoning")
        elif "block" in noted:
            open_content = [CODEC.encode_block(piece)]
            items.append(_output_message(open_content, child(noted, "item"), step))
        else:
            items.append(picture_item(piece) or CODEC.encode_block(piece))
            if isinstance(piece, ReasoningPart):
                reasoning_ids.add(string(items[-1], "id"))
    return items


def _output_message(content: str | list[Json], envelope: Json, step: Step) -> Json:
    """OpenAI needs no `type` here, but llama.cpp refuses the whole request without it."""
    item = restore({"role": "assistant", "content": content}, {"keys": envelope})
    return item if step.pinned else item | {"type": "message"}


# For each kind of delta to a part of an item: the list that the part is in, its key for the words,
# and what those are to a reader. The part's type is the kind's last two words.
_PART_DELTAS = {
    "output_text": ("content", "text", "text"),
    "refusal": ("content", "refusal", "text"),
    "reasoning_text": ("content", "text", "reasoning"),
    "reasoning_summary_text": ("summary", "text", "reasoning"),
}
_ITEM_DELTAS = {
    "function_call_arguments": "arguments",
    "mcp_call_arguments": "arguments",
    "custom_tool_call_input": "input",
    "code_interpreter_call_code": "code",
}


def decode_stream(events: Iterable[object], *, partial: bool = False) -> list[ChatMessage]:
    """The reply in the events of a streamed response, as `decode_response` gives it.

    A stream that fails or ends early raises `FormatError`, unless `partial` is set.
    """
    return EventAssembler().read(events, partial)


@dataclass
class _Item:
    """An output item so far. Until it `is_done`, its `parts` are gathered from deltas."""

    index: int
    wire: Json
    is_done: bool = False
    parts: dict[tuple[str, int], Json] = field(default_factory=dict)


class EventAssembler(Assembler):
    """An item is replaced by its finished form, and all of them by the final response's."""

    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._items: list[_Item] = []
        self._latest: dict[tuple[int, str], _Item] = {}  # By index and id, and by index alone.

    def _take(self, event: Json) -> None:
        match string(event, "type").split("."):
            case ["response", stage] if child(event, "response"):
                self._response = event["response"]
                # "incomplete" is a reply that met a limit, as a response that is sent whole may.
                self.ended |= stage in ("completed", "incomplete")
                if stage == "failed":
                    self._fail(self._response.get("error"))
            case ["response", "output_item", stage] if child(event, "item"):
                item = self._item(event, opens=stage == "added")
                item.wire, item.is_done = settled(event["item"]), stage == "done"
            case ["response", kind, "delta"] if kind in _PART_DELTAS:
                self._add_to_part(kind, event)
            case ["response", "output_text", "annotation", "added"]:
                self._part("output_text", event)["annotations"].append(event.get("annotation"))
            case ["response", kind, "delta"] if kind in _ITEM_DELTAS:
                grow(self._item(event).wire, _ITEM_DELTAS[kind], string(event, "delta"))
            case ["error"] | ["response", "error"]:
                self._fail(event)
            case [""] if event.get("error"):  # As llama.cpp and gateways send it.
                self._fail(event)
            case [""] | ["message_start"]:
                raise FormatError("this is not an event of the Responses API")

    def _item(self, event: Json, *, opens: bool = False) -> _Item:
        """The item that an event is about. Some servers give all items one index, or none."""
        index, wire = position(event, "output_index"), child(event, "item")
        name = string(event, "item_id") or string(wire, "id") or string(wire, "call_id")
        item = self._latest.get((index, name)) if name else None
        if not (item or opens):  # Others give an item a new id in each event.
            item = self._latest.get((index, ""))
            item = None if item and item.is_done and (wire or name) else item
        if not item:
            self._items.append(item := _Item(index, {}))
        self._latest[index, name] = self._latest[index, ""] = item
        return item

    def _part(self, kind: str, event: Json) -> Json:
        holder, _, told = _PART_DELTAS[kind]
        item = self._item(event)
        unannounced = {"type": "message", "role": "assistant"} if told == "text" else {"type": told}
        item.wire = item.wire or unannounced
        blank: Json = {"type": "_".join(kind.split("_")[-2:])}
        blank |= {"text": "", "annotations": []} if kind == "output_text" else {}
        return item.parts.setdefault((holder, position(event, f"{holder}_index")), blank)

    def _add_to_part(self, kind: str, event: Json) -> None:
        _, key, told = _PART_DELTAS[kind]
        part, words = self._part(kind, event), string(event, "delta")
        grow(part, key, words)
        if told == "text":
            self._tell_tagged(id(part), words)
        else:
            self._tell(told, id(part), words)

    def _content(self) -> list[Json]:
        if self.ended and self._response.get("output"):
            return objects(self._response["output"], "response.output")
        items = sorted(self._items, key=lambda item: item.index)
        return [self._so_far(item) for item in items if "type" in item.wire or "role" in item.wire]

    def _so_far(self, item: _Item) -> Json:
        gathered: Json = {}
        for (holder, _), part in () if item.is_done else sorted(item.parts.items()):
            gathered.setdefault(holder, []).append(part)
        pieces = item.wire.get("arguments")
        if isinstance(pieces, Growing) and self._response.get("status") == "completed":
            gathered["arguments"] = joined_arguments(list(filter(None, pieces)))
        return item.wire | gathered

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        return decode_response(self._response | {"output": content})


__all__ = ["decode", "decode_response", "decode_stream", "encode"]
