"""Gemini's generateContent API: `systemInstruction` and `contents`.

The API takes two spellings of each key and two base64 alphabets. In order: parts, whole requests
and responses, sources, and streams, in which each chunk is a response that holds what is new.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from typing import Any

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
from chatledger.formats.shared.media import guess_type, inline
from chatledger.formats.shared.notes import Piece, note, notes, remainder, restore
from chatledger.formats.shared.outcome import concluded
from chatledger.formats.shared.usage import gemini_usage, summed
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    camel,
    child,
    filled,
    from_json,
    legal_name,
    listed,
    new_call,
    new_message,
    new_text,
    objects,
    pick,
    plain,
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
    Source,
    TextPart,
    ToolCall,
    Usage,
)
from chatledger.models.encoded import standard_base64
from chatledger.models.facts import dig, tells
from chatledger.models.messages import AnyMessage, arguments_object, keep_sources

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


def _camel_cased(block: Json) -> tuple[Json, list[str]]:
    """The part with the keys that we read in camelCase, and those that were in snake_case."""
    cased: Json = {}
    snake: list[str] = []
    for key, value in block.items():
        if key in _CAMEL and _CAMEL[key] not in block:
            snake.append(key)
            key = _CAMEL[key]
        if key in _MEDIA_KEYS and isinstance(value, dict):
            value, inner = _camel_cased(value)
            snake += inner
        cased[key] = value
    return cased, snake


def _to_snake(block: Json, snake: list[str]) -> Json:
    """The reverse of `_camel_cased`."""
    if not snake:
        return block
    spelling = {_CAMEL.get(key): key for key in snake}
    return {
        spelling.get(key, key): _to_snake(value, snake) if key in _MEDIA_KEYS else value
        for key, value in block.items()
    }


def _is_signed(block: Json) -> bool:
    return bool(block.get("thoughtSignature") or block.get("thought_signature"))


def _read(block: Json) -> ContentPart | None:
    cased, snake = _camel_cased(block)
    part: ContentPart
    match cased:
        case {"text": str(text), "thought": True}:
            signature = string(cased, "thoughtSignature")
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
    return _to_snake(block, noted.get("snake", []))


def _accepts(part: ContentPart, role: Role) -> bool:
    match part:
        case TextPart():
            return bool(part.text) or _is_signed(notes(part, NAME).get("keys", {}))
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
_RESPONSE_KEYS = ("candidates", "usageMetadata", "modelVersion", "promptFeedback")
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
    body = camel(pick(response, *_RESPONSE_KEYS, *map(snake_case, _RESPONSE_KEYS)))
    if not body:
        raise FormatError("candidates should be a list")
    # A prompt that was blocked has no candidates, and a reply that was cut short no parts.
    candidate = camel(next(iter(objects(body.get("candidates", []), "candidates")), {}))
    parts = objects(child(candidate, "content").get("parts") or [], "candidates[0].content.parts")
    turn = {"role": "model", "parts": list(map(_without_nulls, parts))}
    [reply] = messages = _decode_turn(turn, "candidates[0].content")
    _make_missing_ids(messages, secrets.token_hex())
    keep_sources(reply, sources_of(reply.text, candidate))
    is_blocked = camel(child(body, "promptFeedback")).get("blockReason")
    ending = "content_filter" if is_blocked else candidate.get("finishReason")
    model = string(body, "modelVersion")
    usage = gemini_usage(model, child(body, "usageMetadata"), candidate)
    return concluded(CODEC.folded(messages), model, ending, usage)


def encode(messages: Iterable[AnyMessage], *, strict: bool = False) -> dict[str, Any]:
    """The history part of a request body. What it cannot carry warns or, if `strict`, raises."""
    losses = Losses(NAME, strict)
    payload = _encode(messages, losses)
    report_size(NAME, payload, losses)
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
    cased, snake = _camel_cased(block)
    if role == "assistant" and isinstance(wire := cased.get("functionCall"), dict):
        arguments = to_json({} if wire.get("args") is None else wire["args"])
        call = new_call(string(wire, "id"), string(wire, "name"), arguments)
        note(call, NAME, snake=snake, no_id=not call.id)
        note(call, NAME, **remainder(block, _write_call(call)))
        return call
    if role == "user" and isinstance(wire := cased.get("functionResponse"), dict):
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


def _make_missing_ids(messages: list[ChatMessage], seed: str = "") -> None:
    """Give calls and results that came without an id one that pairs them, by name and order.

    It is a digest of `seed` and of all that came before, so no other call of a session has it.
    A result that is decoded apart from its call is paired later, since it `lacks_call_id`.
    """
    calls: list[ToolCall] = []
    history = hashlib.sha256(seed.encode())

    def make_id(*words: str) -> str:
        history.update(to_json(words).encode())
        return f"{legal_name(words[0], 27)}_{history.hexdigest()[:12]}"

    for index, message in enumerate(messages):
        history.update(message.text.encode())
        if message.role == "assistant" and messages[index - 1].role != "assistant":
            calls.clear()
        for call in message.tool_calls:
            call.id = call.id or make_id(call.name, call.arguments)
            calls.append(call)
        if message.role == "tool":
            given = message.tool_call_id
            own = next(
                (c for c in calls if c.id == given or (not given and c.name == message.name)), None
            )
            if own:
                calls.remove(own)
            message.tool_call_id = own.id if own else given or make_id(message.name)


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
            if first_call and not _is_signed(blocks[-1]) and not step.pinned:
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
    return _to_snake({"functionCall": wire}, noted.get("snake", []))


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
    return _to_snake({"functionResponse": wire | filled(parts=nested)}, noted.get("snake", []))


def sources_of(text: str, candidate: Json) -> list[Source]:
    """What a reply with this `text` was grounded on, and what it recites."""
    metadata = camel(candidate)
    grounding, data = camel(child(metadata, "groundingMetadata")), text.encode()

    def source(about: Json, place: Json) -> Source:
        # Offsets count bytes, from the start of one part. So the quoted words decide.
        start, stop = position(place, "startIndex"), position(place, "endIndex")
        quote = string(place, "text") or data[start:stop].decode(errors="ignore")
        near = text.find(quote, len(data[:start].decode(errors="ignore")))
        at = near if near >= 0 else text.find(quote)
        return Source(
            url=string(about, "uri") or string(about, "sourceUri"),
            title=string(about, "title"),
            span=(at, at + len(quote)) if quote and at >= 0 else None,
        )

    # A chunk has one key, for its kind: web, maps, image or retrievedContext.
    given = _listed(grounding, "groundingChunks")
    chunks = {i: camel(child(chunk, next(iter(chunk), ""))) for i, chunk in enumerate(given)}
    cited = [
        (index, camel(child(support, "segment")))
        for support in _listed(grounding, "groundingSupports")
        for index in listed(support, "groundingChunkIndices")
        if isinstance(index, int) and index in chunks
    ]
    cited += [(index, {}) for index in sorted(chunks.keys() - dict(cited))]
    recited = _listed(camel(child(metadata, "citationMetadata")), "citations", "citationSources")
    found = [source(chunks[i], segment) for i, segment in cited] + [source(c, c) for c in recited]
    return [source for source in found if source.url or source.title]


def _listed(wire: Json, *keys: str) -> list[Json]:
    items = (item for key in keys for item in listed(wire, key))
    return [camel(item) if isinstance(item, dict) else {} for item in items]


# The lists in a candidate's metadata, of which each chunk has only the new items.
_CITING = {
    "groundingMetadata": ("groundingChunks", "groundingSupports"),
    "citationMetadata": ("citations", "citationSources"),
}
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})]|\['(.*?)']|\["(.*?)"]""")


def decode_stream(events: Iterable[object], *, partial: bool = False) -> list[ChatMessage]:
    """The reply in the first candidate of a stream of chunks, as `decode_response` gives it.

    A stream that fails or ends early raises `FormatError`, unless `partial` is set.
    """
    return ChunkAssembler().read(events, partial)


class ChunkAssembler(Assembler):
    """The SDK may run the model's calls by itself, and go on with the chunks of a new request.

    The reply is still one message. It has the tokens of all requests, and only the last's calls.
    """

    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._open_call: Json | None = None  # A call whose arguments are still arriving.
        self._cited: list[Json] = [{}]  # The `_CITING` metadata of each request.
        self._earlier_parts = 0  # How many of the parts belong to earlier requests.
        self._earlier_usage: list[Usage] = []

    def _take(self, event: Json) -> None:
        chunk = camel(event)
        if not chunk.keys() & {*_RESPONSE_KEYS, "responseId", "error", "sdkHttpResponse"}:
            raise FormatError("a chunk from Gemini should have candidates")
        if self.ended and self._answers_calls(chunk):
            self._earlier_usage.append(self._usage(self._parts[self._earlier_parts :]))
            del self._response["usageMetadata"]
            self._earlier_parts, self._candidate = len(self._parts), {}
            self._cited.append({})
            self.ended = False
        self._response |= without(chunk, "candidates", "usageMetadata")
        usage = child(self._response, "usageMetadata") | camel(child(chunk, "usageMetadata"))
        self._response["usageMetadata"] = usage
        if "error" in chunk:
            self._fail(chunk)
        self.ended |= "blockReason" in camel(child(chunk, "promptFeedback"))
        for candidate in map(camel, objects(chunk.get("candidates", []), "candidates")):
            if position(candidate, "index") == 0:
                self._candidate |= without(candidate, *_CITING)
                self._add_citations(candidate)
                # After CONTINUATION, the SDK may go on with the chunks of a further request.
                self.ended = bool(self._candidate.get("finishReason"))
                for part in objects(child(candidate, "content").get("parts") or [], "parts"):
                    self._add(without(part))

    def _answers_calls(self, chunk: Json) -> bool:
        """Whether a chunk after the end belongs to a request that held the calls' results."""
        calls = any(map(_is_call, self._parts[self._earlier_parts :]))
        if not calls or self._candidate.get("finishReason") == "CONTINUATION":
            return False
        history = "automaticFunctionCallingHistory"
        if any(chunk.get(k) and chunk[k] != self._response.get(k) for k in ("responseId", history)):
            return True
        parts = (
            p for c in _listed(chunk, "candidates") for p in _listed(child(c, "content"), "parts")
        )
        return "responseId" not in chunk and any(part.get("text") for part in parts)

    def _add_citations(self, candidate: Json) -> None:
        for name in _CITING.keys() & candidate.keys():
            metadata, gathered = (
                camel(child(candidate, name)),
                self._cited[-1].setdefault(name, {}),
            )
            for key in _CITING[name]:
                so_far, new = gathered.setdefault(key, []), _listed(metadata, key)
                so_far += new[len(so_far) :] if new[: len(so_far)] == so_far else new
            gathered.setdefault("webSearchQueries", []).extend(listed(metadata, "webSearchQueries"))

    def _add(self, part: Json) -> None:
        call = camel(child(camel(part), "functionCall"))
        is_end = camel(part).get("functionCall") is not None and "name" not in call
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
        self._open_call |= without(camel(part), "functionCall")
        gathered = self._open_call["functionCall"]
        gathered |= settled(without(call, "partialArgs", "willContinue"))
        for argument in objects(call.get("partialArgs", []), "partialArgs"):
            _set_argument(gathered, camel(argument))
        if not call.get("willContinue"):
            self._open_call = None

    def _content(self) -> list[Json]:
        return self._parts

    def _usage(self, parts: list[Json]) -> Usage:
        """That of the latest request, which brought these parts."""
        model = string(self._response, "modelVersion")
        candidate = self._cited[-1] | {"content": {"parts": parts}}
        return gemini_usage(model, child(self._response, "usageMetadata"), candidate)

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        earlier, latest = content[: self._earlier_parts], content[self._earlier_parts :]
        parts = [part for part in earlier if not _is_call(part)] + latest
        candidate = self._candidate | {"content": {"role": "model", "parts": parts}}
        said = self._candidate or "promptFeedback" not in self._response
        [reply] = decode_response(self._response | {"candidates": [candidate] if said else []})
        usage = self._usage(latest)
        reply.usage = summed([*self._earlier_usage, usage]) if self._earlier_usage else usage
        for cited in self._cited if content else ():
            keep_sources(reply, reply.sources + sources_of(reply.text, cited))
        ran = [_without_nulls(camel(part)["functionCall"]) for part in earlier if _is_call(part)]
        note(reply, NAME, ran=filled(calls=plain(ran)))
        return [reply]


def _is_call(part: Json) -> bool:
    return bool(child(camel(part), "functionCall"))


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
