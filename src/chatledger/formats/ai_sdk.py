"""The Vercel AI SDK's UI messages, which `useChat` sends and shows, and their stream.

One of the assistant's UI messages holds a whole turn: each step, in which a tool's part has both
the call and its result. The stream is server-sent events from which the client builds that message.
"""

import base64
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, overload

from chatledger.context.pairing import answered_calls
from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.shared.assembling import sequel_key
from chatledger.formats.shared.media import ANY_IMAGE, drawn, guess_type, inline
from chatledger.formats.shared.notes import (
    Piece,
    fold,
    interleave,
    less_unsound,
    note,
    notes,
    remainder,
    restore,
    separate,
    unfold,
)
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    filled,
    from_json,
    new_call,
    new_message,
    new_text,
    objects,
    pick,
    string,
    to_json,
    without,
)
from chatledger.models import (
    AudioPart,
    ChatMessage,
    ContentPart,
    Delta,
    FilePart,
    ImagePart,
    ImageUrlPart,
    Message,
    OpaquePart,
    ReasoningPart,
    Role,
    Run,
    Source,
    TextPart,
    ToolCall,
)
from chatledger.models.encoded import parse_data_url, to_data_url
from chatledger.models.facts import tells
from chatledger.models.media import references
from chatledger.models.messages import INSTRUCTION_ROLES, STOPPED, AnyMessage, with_approval

NAME = "ai_sdk"

MediaUrl = Callable[[str], str]
AllowUrl = Callable[[str], bool]
Describe = Callable[[Message], Json]

STEP = {"type": "step-start"}
_SOURCES = ("source-url", "source-document")
_ANY_FILE = "application/octet-stream"
_DENIED = "The user did not allow this call."
_BROKEN_OFF = ("stopped", "failed", "abandoned", "deleted")


def decode(
    payload: object, *, trusted: bool = False, allow_url: AllowUrl | None = None
) -> list[ChatMessage]:
    """The messages in a list of UI messages, or in a request with `messages` or one `message`.

    Unless `trusted`, anything but a user's text, data and files raises `FormatError`. A file must
    be inline, or at a URL for which `allow_url` is true.
    """
    if isinstance(payload, list | tuple):
        payload = {"messages": payload}
    elif isinstance(payload, Mapping) and "message" in payload and "messages" not in payload:
        payload = {"messages": [payload["message"]]}
    messages: list[ChatMessage] = []
    for index, wire in enumerate(objects(pick(payload, "messages").get("messages"), "messages")):
        place = f"messages[{index}]"
        turn = _decode_turn(wire if trusted else _vetted(wire, place, allow_url), place)
        follows_reply = messages and messages[-1].role in ("assistant", "tool")
        note(turn[0], NAME, apart=turn[0].role == "assistant" and bool(follows_reply))
        messages += turn
    return messages


def encode(
    messages: Iterable[AnyMessage],
    *,
    runs: Iterable[Run] = (),
    instructions: bool = False,
    metadata: Describe | None = None,
    media_url: MediaUrl | None = None,
    strict: bool = False,
) -> dict[str, Any]:
    """The UI messages, under `messages`. Each has the id of the first stored message in it.

    A reply whose run is among `runs` has that run's status in its metadata. System and developer
    messages are left out, unless `instructions` is set. `metadata` gives what else the browser may
    know of a message, and `media_url` the address of a `media_id`. What a browser cannot show warns
    or, if `strict`, raises: a provider's own block, a file without an address, a result's media,
    and a result without its call.
    """
    history, losses = list(map(_checked, messages)), Losses(NAME, strict)
    results = _results(history, losses)
    statuses = {run.run_id: run.status for run in runs}
    wires: list[Json] = []
    for index, message in enumerate(history):
        if message.role == "tool" or (message.role in INSTRUCTION_ROLES and not instructions):
            continue
        goes_on = bool(wires) and wires[-1]["role"] == message.role == "assistant"
        if not goes_on or notes(message, NAME).get("apart"):
            wires.append(_envelope(message, index, metadata))
        wire, run_id = wires[-1], getattr(message, "run_id", 0)
        status = statuses.get(run_id, "")
        parts = _encode_step(message, results.get(index, {}), media_url, status)
        if not all(parts):
            losses.add(index, "a provider's own block, or a file that has no address")
        wire["parts"] += filter(None, parts)
        if run_id and message.role == "assistant":
            wire["parts"] = _as_received(wire["parts"])
            wire |= filled(metadata=child(wire, "metadata") | filled(status=status))
    for wire in wires:
        if not wire["parts"] and wire["role"] != "assistant":  # The SDK would refuse it.
            wire["parts"] = [{"type": "text", "text": ""}]
    losses.warn()
    return {"messages": wires}


def _as_received(parts: list[Json]) -> list[Json]:
    """A client keeps no transient data, and puts data in the place of the earlier with its id."""
    kept: dict[object, Json] = {}
    for place, part in enumerate(parts):
        name = _is_data(part) and string(part, "id")
        if not part.get("transient"):
            kept[(part["type"], name) if name else place] = part
    return list(kept.values())


def _is_data(part: Json) -> bool:
    return string(part, "type").startswith("data-")


def _results(history: list[AnyMessage], losses: Losses) -> dict[int, dict[int, AnyMessage]]:
    """The tools' results, by the index of their call's message and then by the call's place."""
    pairs = answered_calls(history)
    results: dict[int, dict[int, AnyMessage]] = {}
    for index, message in enumerate(history):
        if pair := pairs.get(index):
            results.setdefault(pair.caller, {})[pair.place] = message
            if any(part.type != "text" for part in message.parts):
                losses.add(index, "a result's media")
        elif message.role == "tool":
            losses.add(index, "a result without its call")
    return results


def _checked(message: object) -> AnyMessage:
    """The message, or a copy without notes that no decoder wrote."""
    if not isinstance(message, ChatMessage | Message):
        raise InvalidInputError("messages: each should be a ChatMessage or a Message")
    return less_unsound(message, NAME)


def _envelope(message: AnyMessage, index: int, describe: Describe | None) -> Json:
    """The UI message that `message` opens, with no parts yet."""
    role = "system" if message.role == "developer" else message.role
    wire = restore({"role": role}, child(notes(message, NAME), "turn"))
    wire = {"id": f"message-{index}", **wire, "role": role, "parts": []}
    if isinstance(message, Message) and message.message_id:
        wire["id"] = str(message.message_id)
        if describe:
            wire["metadata"] = child(wire, "metadata") | describe(message)
    return wire


def _encode_step(
    message: AnyMessage,
    results: Mapping[int, AnyMessage],
    media_url: MediaUrl | None,
    run_status: str = "",
) -> list[Json]:
    """A message's parts, given its results by their calls' places. An empty one is a loss."""
    status = message.status if isinstance(message, Message) else "complete"
    # A browser may run a call as soon as it sees one, so half of one is never shown.
    calls = message.calls_to_run if message.role == "assistant" else []
    tools = (_encode_call(message, c, results.get(n), run_status) for n, c in enumerate(calls))
    is_streamed = NAME not in message.extras or bool(getattr(message, "run_id", 0))
    if message.role == "assistant" and is_streamed:
        # The layout that a stream of deltas gives, so that a reload changes nothing.
        state = "streaming" if status == "streaming" else "done"
        words = filled(reasoning=message.reasoning, text=message.text)
        others = (part for part in message.parts if part.type not in ("text", "reasoning"))
        return [
            dict(STEP),
            *({"type": kind, "text": text, "state": state} for kind, text in words.items()),
            *(_encode_part(part, media_url) for part in others),
            *_beside(message, media_url),
            *tools,
        ]
    parts = [dict(STEP)] if notes(message, NAME).get("step") else []
    if message.reasoning_content:
        parts.append({"type": "reasoning", "text": message.reasoning_content})
    for piece in interleave(unfold(message, NAME), calls, NAME):
        parts.append(next(tools) if isinstance(piece, ToolCall) else _encode_part(piece, media_url))
    return parts + _beside(message, media_url)


def _beside(message: AnyMessage, media_url: MediaUrl | None) -> list[Json]:
    """The pictures and the sources of a reply that none of its parts shows."""
    pictures = [_write(picture, media_url) for picture in _drawn(message)]
    sources = {} if _own_sources(message) else {s.url or s.title: s for s in message.sources}
    return [*pictures, *filter(None, map(_write_source, sources.values()))]


def _drawn(message: AnyMessage) -> Iterator[ImagePart | ImageUrlPart]:
    urls = message.drawn_images
    left_out = iter(references(message) if urls else ())
    for url in urls:
        mime_type, data = parse_data_url(url)
        if mime_type and not data and (media := next(left_out, None)):
            yield ImagePart(mime_type=mime_type, media_id=media.media_id)
        else:
            yield ImageUrlPart(url=url)


def _write_source(source: Source) -> Json:
    named = {"sourceId": source.url or source.title} | filled(title=source.title)
    if source.url.lower().startswith(("http://", "https://")):  # A page makes a link of it.
        return {"type": "source-url", "url": source.url, **named}
    return {"type": "source-document", "mediaType": _ANY_FILE, **named} if source.title else {}


@tells("sources")
def _own_sources(message: AnyMessage) -> list[Source]:
    own = (part.data for part in message.parts if part.type == "opaque" and part.provider == NAME)
    cited = (wire for wire in own if wire.get("type") in _SOURCES)
    return [Source(url=string(wire, "url"), title=string(wire, "title")) for wire in cited]


def _vetted(wire: Json, place: str, allow_url: AllowUrl | None) -> Json:
    """A browser's message, with only the keys that can mean nothing to a provider or a store."""
    if wire.get("role") != "user":
        raise FormatError(f"{place}.role should be user; pass trusted=True for your own messages")
    parts = [
        _vetted_part(part, f"{place}.parts[{index}]", allow_url)
        for index, part in enumerate(objects(wire.get("parts"), f"{place}.parts"))
    ]
    return _only(wire, "id", "role", "metadata") | {"parts": parts}


def _vetted_part(wire: Json, place: str, allow_url: AllowUrl | None) -> Json:
    match wire:
        case {"type": "text", "text": str()}:
            return _only(wire, "type", "text")
        case {"type": str(kind)} if kind.startswith("data-"):
            return _only(wire, "type", "id", "data")
        case {"type": "file", "url": str(url)} if url:
            if not (
                _is_inline(url) if url[:5].lower() == "data:" else allow_url and allow_url(url)
            ):
                raise FormatError(f"{place}.url should hold a file, or be one that allow_url takes")
            return _only(wire, "type", "url", "mediaType", "filename")
    raise FormatError(f"{place} should be a text, file or data part")


def _is_inline(url: str) -> bool:
    """A provider would refuse every later request of a chat with a file that is empty or broken."""
    try:
        return bool(base64.b64decode(parse_data_url(url, _ANY_FILE)[1], validate=True))
    except ValueError:
        return False


def _only(wire: Json, *keys: str) -> Json:
    return {key: value for key, value in wire.items() if key in keys}


def _decode_turn(wire: Json, place: str) -> list[ChatMessage]:
    role = wire.get("role")
    if role not in ("system", "user", "assistant"):
        raise FormatError(f"{place}.role should be system, user or assistant")
    steps: list[list[Json]] = [[]]
    for index, part in enumerate(objects(wire.get("parts"), f"{place}.parts")):
        if not string(part, "type"):
            raise FormatError(f"{place}.parts[{index}] should have a type")
        if part == STEP and role == "assistant" and index:
            steps.append([])
        steps[-1].append(part)
    messages = [message for step in steps for message in _decode_step(role, step)]
    rest = {key: value for key, value in wire.items() if key != "parts"}
    note(messages[0], NAME, turn=remainder(rest, {"role": role}))
    return messages


def _decode_step(role: Role, wires: list[Json]) -> list[ChatMessage]:
    is_marked = role == "assistant" and wires[:1] == [STEP]
    pieces: list[Piece] = []
    results: list[ChatMessage] = []
    for wire in wires[is_marked:]:
        if role == "assistant" and _is_call(wire):
            call, result = _decode_call(wire)
            pieces.append(call)
            results += [result] if result else []
        else:
            pieces.append(_decode_part(wire))
    parts, calls = separate(pieces, NAME)
    message = new_message(role, parts=parts, tool_calls=calls)
    if folded := fold(parts, NAME):
        message.content, lengths, blocks = folded
        message.parts = []
        note(message, NAME, lengths=lengths, blocks=(any(blocks) or not message.content) and blocks)
    note(message, NAME, step=is_marked)
    return [message, *results]


def _decode_part(wire: Json) -> ContentPart:
    part: ContentPart
    match wire:
        case {"type": "text", "text": str(text)}:
            part = new_text(text)
        case {"type": "reasoning", "text": str(text)}:
            part = ReasoningPart(text=text, provider=NAME)
        case {"type": "file", "url": str(url)} if url:
            part = _read_file(url, string(wire, "mediaType"), string(wire, "filename"))
        case _:
            return OpaquePart(provider=NAME, data=wire)
    note(part, NAME, **remainder(wire, _write(part, None)))
    return part


def _encode_part(part: ContentPart, media_url: MediaUrl | None) -> Json:
    """The part, or nothing if a browser could not show it."""
    written = _write(part, media_url)
    # A URL that was noted for its spelling is hollow once its media is left out.
    is_hollow = bool(getattr(part, "media_id", ""))
    address = {"url": written["url"]} if written and is_hollow else {}
    return written and restore(written, notes(part, NAME)) | address


def _read_file(url: str, mime_type: str, filename: str) -> ContentPart:
    inline_type, data = parse_data_url(url, mime_type or _ANY_FILE)
    if data:
        part = inline(data, inline_type)
        return part.model_copy(update={"filename": filename}) if part.type == "file" else part
    if mime_type.startswith("image/"):
        return ImageUrlPart(url=url)
    if mime_type.startswith("audio/"):
        return AudioPart(url=url, mime_type=mime_type)
    return FilePart(url=url, mime_type=mime_type, filename=filename)


def _write(part: ContentPart, media_url: MediaUrl | None) -> Json:
    match part:
        case TextPart() | ReasoningPart():
            return {"type": part.type, "text": part.text}
        case OpaquePart() if picture := drawn(part.data):
            for left_out in references(new_message("assistant", parts=[part]))[:1]:
                picture = ImagePart(mime_type=picture.mime_type, media_id=left_out.media_id)
            return _write_file(picture, media_url)
        case OpaquePart():
            return deepcopy(part.data) if part.provider == NAME else {}
        case ImageUrlPart():
            mime_type = parse_data_url(part.url)[0] or guess_type(part.url)
            return {"type": "file", "mediaType": mime_type or ANY_IMAGE, "url": part.url}
    return _write_file(part, media_url)


def _write_file(part: ImagePart | AudioPart | FilePart, media_url: MediaUrl | None) -> Json:
    filename, url = getattr(part, "filename", ""), getattr(part, "url", "")
    mime_type = part.mime_type or guess_type(filename or url) or _ANY_FILE
    if media_url and part.media_id:
        url = media_url(part.media_id)
    elif part.data:
        url = to_data_url(mime_type, part.data)
    written = {"type": "file", "mediaType": mime_type, "url": url} | filled(filename=filename)
    return written if url else {}


def _is_call(wire: Json) -> bool:
    """Whether this is a call for the host to run. One that the provider ran is kept whole."""
    kind = string(wire, "type")
    return (kind == "dynamic-tool" or kind.startswith("tool-")) and not wire.get("providerExecuted")


def _decode_call(wire: Json) -> tuple[ToolCall, ChatMessage | None]:
    name = string(wire, "toolName") or string(wire, "type").removeprefix("tool-")
    call = new_call(string(wire, "toolCallId"), name, to_json(wire.get("input", {})))
    result = new_message("tool", tool_call_id=call.id, name=name)
    match wire.get("state"), wire.get("output"):
        case "output-available", str(text):
            result.content = text
        case "output-available", value:
            result.content = to_json(value)
            note(result, NAME, json=True)
        case "output-error", _:
            result.content, result.is_error = string(wire, "errorText"), True
        case "output-denied", _:
            reason = string(child(wire, "approval"), "reason")
            result.content, result.is_error = reason or _DENIED, True
            note(result, NAME, refusal=True)
        case _:
            note(call, NAME, **remainder(wire, _write_call(call, None)))
            return call, None
    note(call, NAME, **remainder(wire, _write_call(call, result)))
    return call, result


def _encode_call(
    caller: AnyMessage, call: ToolCall, result: AnyMessage | None, run_status: str
) -> Json:
    wire = restore(_write_call(call, result), notes(call, NAME))
    # Some providers give the same id to calls in different replies.
    approval: Json = {"id": f"{getattr(caller, 'message_id', 0)}:{call.id}"}
    if call.approval == "denied":
        approval |= {"approved": False} | filled(reason=call.approval_reason)
        return without(wire, "errorText") | {"state": "output-denied", "approval": approval}
    if not result:
        is_lost = call.approval == "released" and run_status in ("complete", "waiting")
        if call.approval == "lapsed":
            return wire | {"state": "output-error", "errorText": "The call did not run."}
        if is_lost or run_status in _BROKEN_OFF:
            return wire | {"state": "output-error", "errorText": "The call was interrupted."}
        if call.approval == "requested":
            return wire | {"state": "approval-requested", "approval": approval}
        if call.approval:
            return wire | {"state": "approval-responded", "approval": approval | {"approved": True}}
    has_run = wire["state"] in ("output-available", "output-error")
    if has_run and child(wire, "approval").get("approved") is not True:
        wire.pop("approval", None)  # The request is out of date: a result was appended since.
    return wire


def _outcome(result: AnyMessage) -> Json:
    """The keys that a result gives its call's part."""
    if result.is_error:
        return {"state": "output-error", "errorText": result.text}
    is_json = notes(result, NAME).get("json")
    return {"state": "output-available", "output": _value(result.text) if is_json else result.text}


def _write_call(call: ToolCall, result: AnyMessage | None) -> Json:
    written: Json = {"type": f"tool-{call.name}", "toolCallId": call.id, "state": "input-available"}
    written |= {"input": _value(call.arguments or "{}")}
    # A denial's reason is the result's text, so that the call's notes hold no copy of it.
    if result and notes(result, NAME).get("refusal"):
        approval = filled(reason=result.text != _DENIED and result.text)
        return written | {"state": "output-denied", "approval": approval}
    return written | (_outcome(result) if result else {})


def _value(text: str) -> object:
    """The JSON value that `text` spells, or else the text."""
    value = from_json(text)
    return text if value is None and text != "null" else value


HEADERS = MappingProxyType(
    {
        "content-type": "text/event-stream",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",  # Or nginx would hold the events back.
        "x-vercel-ai-ui-message-stream": "v1",
    }
)

_FINISH_REASONS = {"tool_calls": "tool-calls", "filtered": "content-filter"}
_ENDS: dict[str, Json] = {
    "stopped": {"type": "abort"},
    "interrupted": {"type": "error", "errorText": "The reply failed."},
    "failed": {"type": "error", "errorText": "The reply failed."},
    "abandoned": {"type": "error", "errorText": "The reply broke off."},
    "deleted": {"type": "error", "errorText": "The reply was deleted."},
}

Item = Delta | AnyMessage


@overload
def encode_stream(
    deltas: Iterable[Item],
    *,
    earlier: Iterable[AnyMessage] = (),
    shown: Json | None = None,
    metadata: Describe | None = None,
    media_url: MediaUrl | None = None,
) -> Iterator[str]: ...
@overload
def encode_stream(
    deltas: AsyncIterable[Item],
    *,
    earlier: Iterable[AnyMessage] = (),
    shown: Json | None = None,
    metadata: Describe | None = None,
    media_url: MediaUrl | None = None,
) -> AsyncIterator[str]: ...
def encode_stream(
    deltas: Iterable[Item] | AsyncIterable[Item],
    *,
    earlier: Iterable[AnyMessage] = (),
    shown: Json | None = None,
    metadata: Describe | None = None,
    media_url: MediaUrl | None = None,
) -> Iterator[str] | AsyncIterator[str]:
    """The body of a response with `HEADERS`, from `follow_run` or `follow_message`, sync or async.

    Follow from the start, with no cursor. A run's calls reach the browser's `onToolCall` only if
    the run leaves them unanswered, and asks for no approval. `Run.error` is never sent.

    Args:
        deltas: Among those of `follow_message` may stand a turn's other replies and results.
        earlier: The replies and results that the run goes on from, unless it asks a new question.
        shown: The assistant's UI message that the browser has posted. Only what it lacks is sent.
        metadata: As in `encode`.
        media_url: As in `encode`.
    """
    turn = _Turn(metadata, media_url, list(earlier), _steps_of(shown or {}))

    def events(items: Iterable[Item]) -> Iterator[str]:
        for item in items:
            yield from map(_event, turn.add(item))
        yield from turn.end()

    async def async_events(items: AsyncIterable[Item]) -> AsyncIterator[str]:
        async for item in items:
            for chunk in turn.add(item):
                yield _event(chunk)
        for event in turn.end():
            yield event

    return async_events(deltas) if isinstance(deltas, AsyncIterable) else events(deltas)


def _event(chunk: Json) -> str:
    # ASCII only: some readers of events take U+2028 for the end of a line.
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


def _steps_of(wire: Json) -> list[dict[str, str]]:
    """For each step of a UI message, the states of its calls by their ids."""
    steps: list[dict[str, str]] = []
    for part in objects(wire.get("parts", []), "parts"):
        if part == STEP:
            steps.append({})
        elif steps and _is_call(part):
            steps[-1][string(part, "toolCallId")] = string(part, "state")
    return steps


@dataclass
class _Call:
    caller: AnyMessage
    call: ToolCall
    shown: str  # Its state in the message that the browser has posted.
    is_answered: bool = False

    def chunks(self, result: AnyMessage | None, run_status: str = "") -> Iterator[Json]:
        """What brings the call's part to the state that `encode` gives it."""
        part = _encode_call(self.caller, self.call, result, run_status)
        state, named = part["state"], {"toolCallId": self.call.id}
        if state == self.shown:
            return
        if state == "input-available":
            yield {"type": "tool-input-available", **_heading(part), "input": part.get("input", {})}
        elif state in ("output-available", "output-error"):
            yield {"type": f"tool-{state}", **named, **_only(part, "output", "errorText")}
        # Version 6 has no chunk for a decision. Approving an approved call again does no harm.
        elif "approval" in part and not self.shown.startswith("approval"):
            approval_id = part["approval"].get("id", self.call.id)
            yield {"type": "tool-approval-request", **named, "approvalId": approval_id}
        if state == "output-denied":
            yield {"type": "tool-output-denied", **named}


def _heading(part: Json) -> Json:
    name = part.get("toolName") or part["type"].removeprefix("tool-")
    dynamic = filled(dynamic=part["type"] == "dynamic-tool")
    return {"toolCallId": part["toolCallId"], "toolName": name, **dynamic}


@dataclass
class _Turn:
    """Turns what a follower yields into chunks."""

    describe: Describe | None
    media_url: MediaUrl | None
    earlier: list[AnyMessage]
    shown: list[dict[str, str]]
    _run: Run | None = None
    _steps: int = 0
    _speaker: int | None = None  # The message whose step is open.
    _open: list[str] = field(default_factory=list)  # "text" and "reasoning", once they have begun.
    _calls: dict[str, _Call] = field(default_factory=dict)
    _first: AnyMessage | None = None
    _followed: int = 0  # The latest followed reply,
    _since: int = 0  # and how many items have come after it.
    _ending: str = "complete"
    _reason: str = ""

    def add(self, item: Item) -> Iterator[Json]:
        self._since += 1
        if not isinstance(item, Delta):
            yield from self._add_message(_checked(item))
            return
        self._run = item.run
        if item.message_id or not item.run:
            yield from self._catch_up()
            self._followed, self._since = item.message_id, 0
            yield from self._say(item.message_id, item.reasoning, item.text)
        if item.end:
            yield from self._catch_up()
            yield from self._end_step(item.message)
            self._ending = item.end

    def end(self) -> Iterator[str]:
        chunks = [*self._leave_calls(self._run)] if self._run else []
        described = {}
        if self.describe and isinstance(self._first, Message):
            described = self.describe(self._first)
        if described := described | filled(status=self._run and self._steps and self._ending):
            chunks.append({"type": "message-metadata", "messageMetadata": described})
        is_stopped = (self._ending, self._reason) == ("interrupted", STOPPED)
        reason = filled(finishReason=_FINISH_REASONS.get(self._reason, self._reason))
        closing = _ENDS.get("stopped" if is_stopped else self._ending, {"type": "finish"} | reason)
        yield from map(_event, [*chunks, closing])
        yield "data: [DONE]\n\n"

    def _catch_up(self) -> Iterator[Json]:
        earlier, self.earlier = self.earlier, []
        for message in earlier:
            yield from self._add_message(_checked(message))

    def _add_message(self, message: AnyMessage) -> Iterator[Json]:
        if message.role == "user":
            self.earlier = []
        elif message.role == "tool":
            yield from self._catch_up()
            yield from self._add_result(message)
        elif message.role == "assistant":
            yield from self._catch_up()
            message_id = getattr(message, "message_id", 0)
            # `follow_message` gives the words of all of a response's messages.
            key = not self._run and sequel_key(self._followed, self._since)
            is_told = self._speaker == message_id or getattr(message, "key", None) == key
            words = ("", "") if is_told else (message.reasoning, message.text)
            yield from self._say(message_id, *words)
            yield from self._end_step(message)
            self._ending = getattr(message, "status", "complete")

    def _add_result(self, result: AnyMessage) -> Iterator[Json]:
        if known := self._calls.get(result.tool_call_id):
            known.is_answered = True
            yield from known.chunks(result)
        elif not (self._run or self._steps):  # The host knows that the browser has this call.
            yield from _Call(result, ToolCall(id=result.tool_call_id), "").chunks(result)

    def _leave_calls(self, run: Run) -> Iterator[Json]:
        for known in self._calls.values():
            if not known.is_answered:
                if known.call.id in run.waiting_for:  # That came after its message was read.
                    known.call = with_approval(known.call, "requested")
                yield from known.chunks(None, self._ending)

    def _say(self, message_id: int, reasoning: str, text: str) -> Iterator[Json]:
        if not self._steps:
            named = filled(messageId=message_id and str(message_id))
            status = self._run and {"status": self._run.status}
            yield {"type": "start"} | named | filled(messageMetadata=status)
        if self._speaker != message_id:
            yield from self._end_step(None)  # Its reply was deleted.
            self._steps, self._speaker = self._steps + 1, message_id
            yield from [{"type": "start-step"}] * self._is_new
        for kind, words in filled(reasoning=reasoning, text=text).items() if self._is_new else ():
            if kind not in self._open:
                self._open.append(kind)
                yield self._chunk(kind, "start")
            yield self._chunk(kind, "delta") | {"delta": words}

    @property
    def _is_new(self) -> bool:
        return self._steps > len(self.shown)

    def _chunk(self, kind: str, stage: str) -> Json:
        return {"type": f"{kind}-{stage}", "id": f"{kind}-{self._steps}"}

    def _end_step(self, message: AnyMessage | None) -> Iterator[Json]:
        if self._speaker is None:
            return
        yield from (self._chunk(kind, "end") for kind in self._open)
        self._open, self._speaker, self._first = [], None, self._first or message
        self._reason = message.finish_reason if message else ""
        shown = {} if self._is_new else self.shown[self._steps - 1]
        if message:
            message = _checked(message)
            for call in message.calls_to_run:
                self._calls[call.id] = _Call(message, call, shown.get(call.id, ""))
        if self._is_new:
            for part in _encode_step(message, {}, self.media_url) if message else ():
                yield from self._show(part)
            yield {"type": "finish-step"}

    def _show(self, part: Json) -> Iterator[Json]:
        if _is_call(part) and self._run:
            # This shows the call without offering it, which a replay would do a second time.
            yield {"type": "tool-input-start", **_heading(part)}
            whole = {"inputTextDelta": to_json(part.get("input", {}))}
            yield {"type": "tool-input-delta", "toolCallId": part["toolCallId"], **whole}
        elif _is_call(part):
            yield {"type": "tool-input-available", **_heading(part), "input": part.get("input", {})}
        elif part.get("type") == "file":
            yield without(part, "filename")
        elif part.get("type") in _SOURCES or _is_data(part):
            yield part


__all__ = ["HEADERS", "decode", "encode", "encode_stream"]
