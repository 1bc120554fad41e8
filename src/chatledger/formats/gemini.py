"""The parts of Gemini's API, which takes two spellings of each key and two base64 alphabets.

Whole requests and responses.

The chunks of streamGenerateContent: each is a response that holds what is new.

Gemini's generateContent API: `systemInstruction` and `contents`.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pydantic.alias_generators import to_camel
from pydantic.alias_generators import to_snake as snake_case

from chatledger.errors import FormatError
from chatledger.formats.shared.assembling import Assembler, Growing, grow, position, settled
from chatledger.formats.shared.codec import (
    CallRules,
    Codec,
    Step,
    Turn,
    demote,
    flatten,
    group,
    report_size,
    sendable,
    side,
    split_turn,
    take_instructions,
)
from chatledger.formats.shared.media import guess_type, inline, standard_base64
from chatledger.formats.shared.notes import Piece, note, notes, remainder, restore
from chatledger.formats.shared.outcome import concluded
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    count,
    filled,
    from_json,
    legal_name,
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
    FilePart,
    ImagePart,
    ImageUrlPart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import dig, tells
from chatledger.models.messages import AnyMessage, arguments_object

NAME = "gemini"
# What Google's docs say to put on a step's first call when Gemini did not write it.
NO_SIGNATURE = "skip_thought_signature_validator"

_CAMEL = {
    "function_call": "functionCall",
    "function_response": "functionResponse",
    "thought_signature": "thoughtSignature",
    "inline_data": "inlineData",
    "file_data": "fileData",
    "mime_type": "mimeType",
    "file_uri": "fileUri",
}
_MEDIA_KEYS = ("inlineData", "fileData")
# Any other type, such as an Office file's or an archive's, fails the whole request.
_READABLE = re.compile(
    r"image/(?!jpg|svg)|audio/|video/|text/"
    r"|application/(pdf|json|rtf|x-javascript|x-typescript|x-python)"
)
_TO_URL_SAFE = str.maketrans("+/", "-_")


def camel_cased(block: Json) -> tuple[Json, list[str]]:
    """The part with the keys that we read in camelCase, and those that were in snake_case."""
    camel: Json = {}
    snake: list[str] = []
    for key, value in block.items():
        if key in _CAMEL and _CAMEL[key] not in block:
            snake.append(key)
            key = _CAMEL[key]
        if key in _MEDIA_KEYS and isinstance(value, dict):
            value, inner = camel_cased(value)
            snake += inner
        camel[key] = value
    return camel, snake


def to_snake(block: Json, snake: list[str]) -> Json:
    """The reverse of `to_camel`."""
    if not snake:
        return block
    spelling = {_CAMEL.get(key): key for key in snake}
    return {
        spelling.get(key, key): to_snake(value, snake) if key in _MEDIA_KEYS else value
        for key, value in block.items()
    }


def is_signed(block: Json) -> bool:
    return bool(block.get("thoughtSignature") or block.get("thought_signature"))


def _read(block: Json) -> ContentPart | None:
    camel, snake = camel_cased(block)
    part: ContentPart
    match camel:
        case {"text": str(text), "thought": True}:
            signature = string(camel, "thoughtSignature")
            part = ReasoningPart(text=text, signature=signature, provider=NAME)
        case {"text": str(text)}:
            return new_text(text)
        case {"inlineData": {"data": str(data), "mimeType": str(mime_type)}}:
            part = _read_inline(data, mime_type)
        case {"fileData": {"fileUri": str(url)} as file}:
            part = _read_file(url, string(file, "mimeType"))
        case _:
            return None
    note(part, NAME, snake=snake)
    return part


def _read_inline(data: str, mime_type: str) -> ContentPart:
    standard = standard_base64(data)
    padding = "=" * (-len(data) % 4) if not data.endswith("=") else ""
    part = inline(standard + padding, mime_type)
    note(part, NAME, url_safe=standard != data, unpadded=bool(padding))
    return part


def _read_file(url: str, mime_type: str) -> ContentPart:
    if mime_type.startswith("image/"):
        return ImageUrlPart(url=url)
    if mime_type.startswith("audio/"):
        return AudioPart(url=url, mime_type=mime_type)
    return FilePart(url=url, mime_type=mime_type)


def _write(part: ContentPart) -> Json:
    noted = notes(part, NAME)
    block: Json
    match part:
        case TextPart():
            return {"text": part.text}
        case ReasoningPart():
            block = {"text": part.text, "thought": True} | filled(thoughtSignature=part.signature)
        case ImageUrlPart():
            mime_type = guess_type(part.url)
            mime_type = mime_type if mime_type.startswith("image/") else "image/jpeg"
            block = {"fileData": {"fileUri": part.url, "mimeType": mime_type}}
        case AudioPart(data="") | FilePart(data=""):
            url = part.url or getattr(part, "file_id", "")
            mime_type = part.mime_type or guess_type(url)
            block = {"fileData": {"fileUri": url} | filled(mimeType=mime_type)}
        case _:
            assert isinstance(part, ImagePart | AudioPart | FilePart)
            data = part.data.translate(_TO_URL_SAFE) if noted.get("url_safe") else part.data
            data = data.rstrip("=") if noted.get("unpadded") else data
            block = {"inlineData": {"mimeType": part.mime_type, "data": data}}
    return to_snake(block, noted.get("snake", []))


def _accepts(part: ContentPart, role: Role) -> bool:
    match part:
        case TextPart():
            return bool(part.text) or is_signed(notes(part, NAME).get("keys", {}))
        case ReasoningPart():
            return bool(part.text or part.signature)
        # Only newer models take media within a result, so only what came that way goes back so.
        case _ if role not in ("user", "assistant") and not notes(part, NAME).get("nested"):
            return False
        case ImageUrlPart():
            return bool(part.url) and not part.url.startswith("data:")
        case FilePart(data="", url=""):
            return bool(part.file_id) and part.provider == NAME
        case AudioPart(data="") | FilePart(data=""):
            return bool(part.url) and bool(not part.mime_type or _READABLE.match(part.mime_type))
        case ImagePart() | AudioPart() | FilePart():
            return bool(part.data and _READABLE.match(part.mime_type))
    return False


CODEC = Codec(NAME, CallRules(re.compile(r".+"), in_call_order=True), _read, _write, _accepts)


@tells("lacks_call_id")
def _lacks_call_id(result: AnyMessage) -> object:
    return dig(result.extras, NAME, "no_id")


_ROLES: dict[str, Role] = {
    "": "user",
    "user": "user",
    "function": "user",
    "tool": "user",
    "model": "assistant",
}
_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")
_USERS_OWN_KEYS = ("args", "response", "partMetadata", "part_metadata")


def decode(payload: object) -> list[ChatMessage]:
    """The history in a request body."""
    body = pick(payload, "contents", "systemInstruction", "system_instruction")
    wires = objects(body.get("contents"), "contents")
    decoded = [_decode_turn(wire, f"contents[{index}]") for index, wire in enumerate(wires)]
    messages = flatten(CODEC, decoded)
    _make_missing_ids(messages)
    if key := next((key for key in body if key != "contents"), ""):
        messages[:0] = _decode_instruction(body[key], key)
    return CODEC.exactly(messages, body, _encode)


def decode_response(response: object) -> list[ChatMessage]:
    """The first candidate of a `GenerateContentResponse`, or of its JSON, with model and usage."""
    keys = ("candidates", "usageMetadata", "modelVersion", "promptFeedback")
    body = _snake_keys(pick(response, *keys, *map(snake_case, keys)))
    if not body:
        raise FormatError("candidates should be a list")
    # A prompt that was blocked has no candidates, and a reply that was cut short no parts.
    candidates = objects(body.get("candidates", []), "candidates")
    parts = child(candidates[0], "content").get("parts") if candidates else None
    blocks = [_without_nulls(part) for part in objects(parts or [], "candidates[0].content.parts")]
    messages = _decode_turn({"role": "model", "parts": blocks}, "candidates[0].content")
    _make_missing_ids(messages)
    usage = _snake_keys(child(body, "usage_metadata"))
    thoughts = count(usage, "thoughts_token_count")
    return concluded(
        CODEC.folded(messages),
        string(body, "model_version"),
        _ending(candidates, child(body, "prompt_feedback")),
        usage,
        prompt_tokens=count(usage, "prompt_token_count")
        + count(usage, "tool_use_prompt_token_count"),
        completion_tokens=count(usage, "candidates_token_count") + thoughts,
        cached_tokens=count(usage, "cached_content_token_count"),
        reasoning_tokens=thoughts,
    )


def encode(messages: Iterable[AnyMessage], *, strict: bool = False) -> dict[str, Any]:
    """The history part of a request body. What it cannot carry warns or, if `strict`, raises."""
    losses = Losses(NAME, strict)
    payload = _encode(messages, losses)
    report_size(NAME, [], payload, losses)
    losses.warn()
    return payload


def _encode(messages: Iterable[AnyMessage], losses: Losses) -> Json:
    steps = sendable(CODEC, CODEC.steps(messages, losses), losses)
    payload: Json = {}
    if instructions := take_instructions(CODEC, steps):
        noted = notes(instructions[0].message, NAME)
        content = _encode_turn(instructions, losses)
        text = instructions[0].message.text
        as_text = noted.get("string") and content == {"parts": [{"text": text}]}
        key = "system_instruction" if noted.get("snake_key") else "systemInstruction"
        payload[key] = text if as_text else content
    for step in steps:
        if side(step.role) == "system":
            demote(step, losses)
    grouped = group(CODEC, steps, instructions)
    payload["contents"] = [_encode_turn(turn, losses) for turn in grouped]
    return payload


def _ending(candidates: list[Json], feedback: Json) -> object:
    if _snake_keys(feedback).get("block_reason"):
        return "content_filter"
    return _snake_keys(candidates[0]).get("finish_reason") if candidates else None


def _snake_keys(wire: Json) -> Json:
    return {snake_case(key): value for key, value in wire.items()}


def _without_nulls(wire: Json) -> Json:
    return {
        key: _without_nulls(value)
        if isinstance(value, dict) and key not in _USERS_OWN_KEYS
        else value
        for key, value in without(wire).items()
    }


def _decode_instruction(wire: object, key: str) -> list[ChatMessage]:
    content = {"parts": [{"text": wire}]} if isinstance(wire, str) else wire
    if not isinstance(content, dict):
        raise FormatError(f"{key} should be an object or a string")
    messages = _decode_turn(content, key, "system")
    note(messages[0], NAME, string=isinstance(wire, str), snake_key=key == "system_instruction")
    return messages


def _decode_turn(wire: Json, place: str, role: Role | None = None) -> list[ChatMessage]:
    role = role or _ROLES.get(string(wire, "role"))
    if role is None:
        raise FormatError(f"{place}.role should be user or model")
    parts = wire.get("parts")
    blocks = objects([] if parts is None else parts, f"{place}.parts")
    messages = split_turn(CODEC, role, [_decode_piece(b, role, place) for b in blocks])
    note(messages[0], NAME, turn=remainder(wire, _write_turn(role, blocks)))
    return messages


def _decode_piece(block: Json, role: Role, place: str) -> Piece | ChatMessage:
    camel, snake = camel_cased(block)
    if role == "assistant" and isinstance(wire := camel.get("functionCall"), dict):
        arguments = to_json({} if wire.get("args") is None else wire["args"])
        call = new_call(string(wire, "id"), string(wire, "name"), arguments)
        note(call, NAME, snake=snake, no_id=not call.id)
        note(call, NAME, **remainder(block, _write_call(call)))
        return call
    if role == "user" and isinstance(wire := camel.get("functionResponse"), dict):
        result = _decode_result(wire, place)
        note(result, NAME, snake=snake, no_id=not result.tool_call_id)
        written = _write_result(Step(0, result, "tool", parts=result.parts))
        note(result, NAME, **remainder(block, written))
        return result
    return CODEC.decode_block(block)


def _decode_result(wire: Json, place: str) -> ChatMessage:
    response = child(wire, "response")
    result = new_message(
        "tool",
        name=string(wire, "name"),
        tool_call_id=string(wire, "id"),
        is_error=bool(response.get("error")),
    )
    match list(response.items()):
        case [(key, str(text))] if key:
            note(result, NAME, key=key != _usual_key(result) and key)
        case _:
            text = to_json(response)
            note(result, NAME, json=True)
    nested = objects(wire.get("parts") or [], f"{place}: a function response's parts")
    result.parts.extend(CODEC.decode_content(text, place))
    for part in map(CODEC.decode_block, nested):
        note(part, NAME, nested=True)
        result.parts.append(part)
    return result


def _make_missing_ids(messages: list[ChatMessage]) -> None:
    """Give calls and results that came without an id one that pairs them, by name and order.

    The same rule on both sides pairs them even when they are decoded apart. These ids are
    stored and hashed, so the rule is fixed; `pair_calls` then goes by them.
    """
    calls: list[ToolCall] = []
    made: Counter[tuple[Role, str]] = Counter()

    def make_id(role: Role, name: str) -> str:
        made[role, name] += 1
        return f"{legal_name(name)}_{made[role, name]}"

    for index, message in enumerate(messages):
        if message.role == "assistant" and messages[index - 1].role != "assistant":
            calls.clear()
            made.clear()
        for call in message.tool_calls:
            if not call.id:
                call.id = make_id("assistant", call.name)
            calls.append(call)
        if message.role == "tool":
            given = message.tool_call_id
            own = next(
                (c for c in calls if c.id == given or (not given and c.name == message.name)), None
            )
            if own:
                calls.remove(own)
            message.tool_call_id = own.id if own else given or make_id("tool", message.name)


def _write_turn(role: Role, blocks: list[Json]) -> Json:
    if role == "system":
        return {"parts": blocks}
    return {"role": "model" if role == "assistant" else "user", "parts": blocks}


def _encode_turn(turn: Turn, losses: Losses) -> Json:
    blocks: list[Json] = []
    first_call = True
    for step in turn:
        if step.role == "tool":
            blocks.append(restore(_write_result(step), notes(step.message, NAME)))
            continue
        for piece in CODEC.interleave(step, losses):
            if not isinstance(piece, ToolCall):
                blocks.append(CODEC.encode_block(piece))
                continue
            blocks.append(restore(_write_call(piece), notes(piece, NAME)))
            if first_call and not is_signed(blocks[-1]) and not step.pinned:
                blocks[-1]["thoughtSignature"] = NO_SIGNATURE
            first_call = False
    written = _write_turn(side(turn[0].role), blocks)
    return restore(written, child(notes(turn[0].message, NAME), "turn"))


def _tool_name(piece: ToolCall | AnyMessage) -> str:
    return piece.name if _LEGAL_NAME.fullmatch(piece.name) else f"_{legal_name(piece.name)}"[:64]


def _write_call(call: ToolCall) -> Json:
    noted = notes(call, NAME)
    wire = filled(id=not noted.get("no_id") and call.id)
    wire |= {"name": _tool_name(call), "args": arguments_object(call.arguments)}
    return to_snake({"functionCall": wire}, noted.get("snake", []))


def _usual_key(result: AnyMessage) -> str:
    return "error" if result.is_error else "output"


def _write_result(step: Step) -> Json:
    noted = notes(step.message, NAME)
    text = "\n".join(part.text for part in step.parts if isinstance(part, TextPart))
    response = from_json(text) if noted.get("json") else None
    if not isinstance(response, dict):
        response = {noted.get("key", _usual_key(step.message)): text}
    nested = [CODEC.encode_block(part) for part in step.parts if not isinstance(part, TextPart)]
    named = step.answers or step.message
    wire = filled(id=not notes(named, NAME).get("no_id") and step.call_id())
    wire |= {"name": _tool_name(named), "response": response}
    return to_snake({"functionResponse": wire | filled(parts=nested)}, noted.get("snake", []))


_KEYS = {"candidates", "usageMetadata", "modelVersion", "promptFeedback", "responseId", "error"}
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})]|\['(.*?)']|\["(.*?)"]""")


def decode_stream(events: Iterable[object], *, partial: bool = False) -> list[ChatMessage]:
    """The reply in the first candidate of a stream of chunks, as `decode_response` gives it.

    A stream that fails or ends early raises `FormatError`, unless `partial` is set.
    """
    return ChunkAssembler().read(events, partial)


class ChunkAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._open_call: Json | None = None  # A call whose arguments are still arriving.

    def _take(self, event: Json) -> None:
        chunk = _camel(event)
        if not chunk.keys() & {*_KEYS, "sdkHttpResponse"}:
            raise FormatError("a chunk from Gemini should have candidates")
        self._response |= without(chunk, "candidates", "usageMetadata")
        usage = child(self._response, "usageMetadata") | _camel(child(chunk, "usageMetadata"))
        self._response["usageMetadata"] = usage
        self.failed |= "error" in chunk
        self.ended |= "blockReason" in _camel(child(chunk, "promptFeedback"))
        for candidate in map(_camel, objects(chunk.get("candidates", []), "candidates")):
            if position(candidate, "index") == 0:
                self._candidate |= candidate
                # After CONTINUATION, the SDK may go on with the chunks of a further request.
                self.ended = bool(self._candidate.get("finishReason"))
                for part in objects(child(candidate, "content").get("parts") or [], "parts"):
                    self._add(without(part))

    def _add(self, part: Json) -> None:
        call = _camel(child(_camel(part), "functionCall"))
        is_end = _camel(part).get("functionCall") is not None and "name" not in call
        if isinstance(part.get("text"), str):
            self._add_text(part)
        elif call.keys() & {"partialArgs", "willContinue"} or (self._open_call and is_end):
            self._add_to_call(part, call)
        else:
            self._open_call = None
            self._parts.append(part)

    def _add_text(self, part: Json) -> None:
        last = self._parts[-1] if self._parts else {}
        marks = without(part, "text", "thought")  # A signature, above all. Two are never merged.
        is_same_kind = "text" in last and bool(last.get("thought")) == bool(part.get("thought"))
        if is_same_kind and not marks.keys() & last.keys():
            grow(last, "text", part["text"])
            last |= marks
        elif part["text"] or marks:
            self._parts.append(part)
        else:
            return
        self._tell("reasoning" if part.get("thought") else "text", len(self._parts), part["text"])

    def _add_to_call(self, part: Json, call: Json) -> None:
        """Vertex AI can send a call's arguments a value at a time, each with its JSON path."""
        if self._open_call is None or "name" in call:
            self._open_call = {"functionCall": {"args": {}}}
            self._parts.append(self._open_call)
        self._open_call |= without(_camel(part), "functionCall")
        gathered = self._open_call["functionCall"]
        gathered |= settled(without(call, "partialArgs", "willContinue"))
        for argument in objects(call.get("partialArgs", []), "partialArgs"):
            _set_argument(gathered, _camel(argument))
        if not call.get("willContinue"):
            self._open_call = None

    def _content(self) -> list[Json]:
        return self._parts

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        candidate = self._candidate | {"content": {"role": "model", "parts": content}}
        said = self._candidate or "promptFeedback" not in self._response
        return decode_response(self._response | {"candidates": [candidate] if said else []})


def _camel(wire: Json) -> Json:
    return {to_camel(key) if "_" in key else key: item for key, item in without(wire).items()}


def _set_argument(call: Json, argument: Json) -> None:
    holder: Any = call
    key: Any = "args"
    try:
        for name, index, *quoted in _STEP.findall(string(argument, "jsonPath")):
            if holder[key] is None:
                holder[key] = [] if index else {}
            holder, key = holder[key], int(index) if index else name + "".join(quoted)
            if not index:
                holder.setdefault(key, None)
            elif key == len(holder):
                holder.append(None)
        if "stringValue" in argument:
            holder[key] = holder[key] or Growing()
            holder[key].append(string(argument, "stringValue"))
        elif argument.keys() & {"numberValue", "boolValue"}:
            value = argument.get("numberValue", argument.get("boolValue"))
            holder[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    except (AttributeError, LookupError, TypeError):
        raise FormatError("partialArgs: a path does not fit the arguments before it") from None


__all__ = ["decode", "decode_response", "decode_stream", "encode"]
