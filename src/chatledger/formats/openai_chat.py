"""OpenAI's Chat Completions API, and the many that copy it: `messages`.

Whole requests and responses come first, then their messages and blocks, and then streams. What
each compatible server refuses is in `chat_servers`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.chat_servers import APIS, ApiName, fitted, reordered
from chatledger.formats.shared import media
from chatledger.formats.shared.assembling import Assembler, Call, Calls, grow, position, settled
from chatledger.formats.shared.codec import Codec, Step, is_bare, report_size
from chatledger.formats.shared.notes import note, notes, remainder, restore, unpin
from chatledger.formats.shared.outcome import annotated_sources, concluded, error_text
from chatledger.formats.shared.think_tags import as_tagged, tagged, untagged
from chatledger.formats.shared.usage import OPENAI_KEYS, chat_usage
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    children,
    filled,
    legal_name,
    listed,
    new_call,
    new_message,
    new_text,
    objects,
    pick,
    plain,
    set_fields,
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
)
from chatledger.models.encoded import PDF, parse_data_url
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import AnyMessage, keep_error, keep_sources

NAME = "openai_chat"

_ROLES = (*get_args(Role), "function")
_AUDIO_FORMATS = {
    "audio/mpeg": "mp3",
    "audio/mp3": "mp3",
    "audio/wav": "wav",
    "audio/x-wav": "wav",
}
# The keys for the text and the signature in each type of OpenRouter's `reasoning_details`.
_DETAIL_KEYS = {
    "reasoning.summary": ("summary", "signature"),
    "reasoning.encrypted": ("text", "data"),
}


def decode(payload: object) -> list[ChatMessage]:
    """The history in a request body."""
    wires = objects(pick(payload, "messages").get("messages"), "messages")
    messages = [_decode_message(wire, f"messages[{i}]") for i, wire in enumerate(wires)]
    return CODEC.exactly(messages, {"messages": wires}, _for_openai)


def decode_response(response: object) -> list[ChatMessage]:
    """The first choice of a `ChatCompletion`, or of its JSON, with the model and the usage."""
    body = pick(response, "choices", "citations", "search_results", *OPENAI_KEYS)
    choices = objects(body.get("choices"), "choices")
    if not choices or not isinstance(wire := choices[0].get("message"), dict):
        raise FormatError("choices[0].message should be an object")
    [reply] = CODEC.folded([_decode_message(_replayable(wire), "choices[0].message")])
    cited = _annotated(reply, wire.get("annotations"))
    keep_sources(reply, _listed_sources(body, {source.url for source in cited}) + cited)
    if error := choices[0].get("error"):
        keep_error(reply, error_text(error))
    ending = choices[0].get("finish_reason")
    ending = "refusal" if ending == "stop" and wire.get("refusal") else ending
    return concluded([reply], string(body, "model"), ending, chat_usage(body))


def encode(
    messages: Iterable[AnyMessage], *, strict: bool = False, api: ApiName = "openai"
) -> dict[str, Any]:
    """The history part of a request body. What it cannot carry warns or, if `strict`, raises.

    `api` names the server whose rules the request must meet.
    """
    if not isinstance(api, str) or api not in APIS:
        raise InvalidInputError(f"api: should be one of {', '.join(APIS)}")
    if api == "openai":
        losses = Losses(NAME, strict)
        payload = _for_openai(messages, losses)
    else:
        losses, rules = Losses(f"{NAME} for {api}", strict), APIS[api]
        steps = replace(CODEC, call_rules=rules.calls).steps(map(_unpinned, messages), losses)
        steps = reordered(steps, rules, losses)
        payload = {"messages": fitted(steps, list(map(_encode_message, steps)), rules, losses)}
    report_size(api, payload, losses)
    losses.warn()
    return payload


def _for_openai(messages: Iterable[AnyMessage], losses: Losses) -> Json:
    steps = CODEC.steps(messages, losses, bare=True)
    return {
        "messages": [
            _encode_message(s) if s.parts or not is_bare(s.message) else _bare(s) for s in steps
        ]
    }


def _bare(step: Step) -> Json:
    """What `_encode_message` would write for it."""
    wire: Json = {"role": step.role, "content": step.message.content}
    if step.role != "tool":
        return wire
    if step.answers and notes(step.answers, NAME).get("legacy"):
        return wire | {"role": "function", "name": legal_name(step.answers.name)}
    return wire | {"tool_call_id": step.call_id()}


def _unpinned(message: AnyMessage) -> AnyMessage:
    """Pins keep what OpenAI's rules would mend, which says nothing of another server's."""
    if isinstance(message, AnyMessage) and any(
        NAME in piece.extras for piece in (message, *message.parts, *message.tool_calls)
    ):
        message = message.model_copy(deep=True)
        unpin(message)
        for piece in (message, *message.tool_calls):
            notes(piece, NAME).pop("legacy", None)  # Only OpenAI still takes a `function_call`.
    return message


def _encode_message(step: Step) -> Json:
    return restore(_write_message(step), notes(step.message, NAME))


def _replayable(wire: Json) -> Json:
    kept = without(wire, "annotations", "parsed", "refusal", "audio", "tool_calls")
    audio = child(wire, "audio")
    text = wire.get("content") or wire.get("refusal") or audio.get("transcript")
    calls = [
        without(call, "index")
        | filled(function=without(child(call, "function"), "parsed_arguments"))
        for call in objects(wire.get("tool_calls") or [], "choices[0].message.tool_calls")
    ]
    # The id of a spoken reply soon expires, and would then fail each request; its words do not.
    content = text or (None if calls or "function_call" in kept else "")
    return kept | {"role": "assistant", "content": content} | filled(tool_calls=calls)


def _annotated(message: AnyMessage, annotations: object) -> list[Source]:
    hidden = sum(len(as_tagged(part, NAME)) for part in message.parts)
    return list(annotated_sources(annotations, 0, len(message.text), hidden))


def _listed_sources(body: Json, known: set[str]) -> list[Source]:
    """Perplexity and xAI list them beside the choices. A `[1]` in the text means the first."""
    urls = listed(body, "citations")
    titles = {string(r, "url"): string(r, "title") for r in children(body, "search_results")}
    ordered = dict.fromkeys(url for url in (*urls, *titles) if url and isinstance(url, str))
    return [Source(url=url, title=titles.get(url, "")) for url in ordered if url not in known]


def _decode_message(wire: Json, place: str) -> ChatMessage:
    role = wire.get("role")
    if role not in _ROLES:
        raise FormatError(f"{place}.role should be one of {', '.join(get_args(Role))}")
    message = new_message(
        "tool" if role == "function" else role,
        name=string(wire, "name"),
        parts=CODEC.decode_content(wire.get("content"), f"{place}.content"),
    )
    CODEC.note_spelling(message, wire.get("content"))
    if message.role == "tool":
        id_key = "name" if role == "function" else "tool_call_id"
        set_fields(message, tool_call_id=string(wire, id_key))
        note(message, NAME, legacy=role == "function", named=bool(message.name))
    elif message.role == "assistant":
        message.tool_calls.extend(_decode_calls(wire, place))
        set_fields(message, parts=[*untagged(message.parts, NAME), *_decode_pictures(wire)])
        _decode_reasoning(message, wire)
    step = Step(0, message, message.role, message.tool_calls, parts=message.parts)
    note(message, NAME, **remainder(wire, _write_message(step)))
    return message


def _decode_calls(wire: Json, place: str) -> list[ToolCall]:
    calls = [_decode_call(c) for c in objects(wire.get("tool_calls") or [], f"{place}.tool_calls")]
    if function := child(wire, "function_call"):
        calls.append(_decode_call({"id": function.get("name"), "function": function}))
        calls[-1].extras = {NAME: {"legacy": True}}
    return calls


def _decode_call(wire: Json) -> ToolCall:
    custom = wire.get("type") == "custom"
    tool = child(wire, "custom" if custom else "function")
    arguments = tool.get("input" if custom else "arguments")
    text = (arguments or "") if isinstance(arguments, str | None) else to_json(arguments)
    call = new_call(string(wire, "id"), string(tool, "name"), text)
    note(call, NAME, custom=custom)
    note(call, NAME, **remainder(wire, _write_call(call)))
    return call


def _decode_pictures(wire: Json) -> list[ContentPart]:
    """OpenRouter and LiteLLM return what a model drew beside the content."""
    images = listed(wire, "images")
    if any(dig(i, "type") != "image_url" for i in images):
        return []
    pictures = [CODEC.decode_block(image) for image in images]
    for picture in pictures:
        note(picture, NAME, drawn=True)
    return pictures


def _decode_reasoning(message: ChatMessage, wire: Json) -> None:
    details = wire.get("reasoning_details")
    if isinstance(details, list) and all(isinstance(detail, dict) for detail in details):
        message.parts[:0] = map(_decode_detail, details)
    key = next((key for key in ("reasoning_content", "reasoning") if string(wire, key)), "")
    if not key:
        return
    if any(isinstance(part, ReasoningPart) and part.text for part in message.parts):
        note(message, NAME, reasoning_key=key)  # The key repeats what the parts say.
    else:
        message.reasoning_content = wire[key]
        note(message, NAME, reasoning_key=key != "reasoning_content" and key)


def _write_message(step: Step) -> Json:
    message, noted = step.message, notes(step.message, NAME)
    blocks: list[Json] = []
    details: list[Json] = []
    images: list[Json] = []
    for part in tagged(step.parts, NAME):
        about = notes(part, NAME)
        is_drawn = "drawn" in about and step.role == "assistant"
        holder = images if is_drawn else details if "detail" in about else blocks
        holder.append(CODEC.encode_block(part))
    content = CODEC.spell(blocks, message) if blocks or not step.calls else None
    wire: Json = {"role": step.role, "content": content}
    if message.name and (step.role != "tool" or noted.get("named")):
        wire["name"] = legal_name(message.name)
    if step.role == "tool":
        if notes(step.answers or message, NAME).get("legacy"):
            name = step.answers.name if step.answers and not noted.get("legacy") else message.name
            return wire | {"role": "function", "name": legal_name(name)}
        wire["tool_call_id"] = step.call_id()
    for call in step.calls:
        if notes(call, NAME).get("legacy"):
            wire["function_call"] = {"name": legal_name(call.name), "arguments": call.arguments}
        else:
            wire.setdefault("tool_calls", []).append(restore(_write_call(call), notes(call, NAME)))
    reasoning = message.reasoning if "reasoning_key" in noted else message.reasoning_content
    if reasoning and step.role == "assistant":
        wire[noted.get("reasoning_key", "reasoning_content")] = reasoning
    return wire | filled(reasoning_details=details, images=images)


def _write_call(call: ToolCall) -> Json:
    custom = notes(call, NAME).get("custom")
    kind, key = ("custom", "input") if custom else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": legal_name(call.name), key: call.arguments}}


def _decode_detail(detail: Json) -> ReasoningPart:
    kind = string(detail, "type") or "reasoning.text"
    text, signature = (string(detail, key) for key in _detail_keys(kind))
    part = ReasoningPart(text=text, signature=signature, provider=NAME)
    note(part, NAME, detail=kind)
    note(part, NAME, **remainder(detail, _write(part)))
    return part


def _detail_keys(kind: str) -> tuple[str, str]:
    return _DETAIL_KEYS.get(kind, ("text", "signature"))


def _read(block: Json) -> ContentPart | None:
    match block:
        case {"type": "text", "text": str(text)}:
            return new_text(text)
        case {"type": "refusal", "refusal": str(text)}:
            return TextPart(text=text, extras={NAME: {"refusal": True}})
        case {"type": "image_url", "image_url": {"url": str(url)} as image}:
            return media.image_at(url, string(image, "detail"))
        case {"type": "image_url", "image_url": str(url)}:
            return _short(media.image_at(url, ""))
        case {"type": "input_audio", "input_audio": {"data": str(data), "format": str(kind)}}:
            return AudioPart(data=data, mime_type="audio/" + ("mpeg" if kind == "mp3" else kind))
        case {"type": "file", "file": dict(file)}:
            return media.openai_file(file, NAME)
        case {"type": "document_url", "document_url": str(url)}:
            return _short(_file_at(url, PDF))
        case {"type": "video_url", "video_url": {"url": str(url)}}:
            part = _file_at(url, "video/mp4")
            note(part, NAME, video=True)
            return part
        case {"type": "thinking", "thinking": [{"type": "text", "text": str(text)}]}:
            return ReasoningPart(text=text, provider=NAME)
    return None


def _short(part: ContentPart) -> ContentPart:
    """A part whose URL stands alone under its type, as Mistral writes it."""
    note(part, NAME, short=True)
    return part


def _file_at(url: str, usual_type: str) -> FilePart:
    mime_type, data = parse_data_url(url)
    if data:
        return FilePart(data=data, mime_type=mime_type)
    return FilePart(url=url, mime_type=media.guess_type(url) or usual_type)


def _write(part: ContentPart) -> Json:
    noted = notes(part, NAME)
    match part:
        case TextPart():
            kind = "refusal" if noted.get("refusal") else "text"
            return {"type": kind, kind: part.text}
        case ImagePart() | ImageUrlPart():
            url = part.url if isinstance(part, ImageUrlPart) else media.data_url(part)
            image = {"url": url} | filled(
                detail=part.detail in ("auto", "low", "high") and part.detail
            )
            return {"type": "image_url", "image_url": url if noted.get("short") else image}
        case AudioPart():
            kind = _AUDIO_FORMATS.get(part.mime_type, part.mime_type.removeprefix("audio/"))
            return {"type": "input_audio", "input_audio": {"data": part.data, "format": kind}}
        case FilePart() if noted.get("short"):
            return {"type": "document_url", "document_url": part.url or media.data_url(part)}
        case FilePart() if noted.get("video"):
            return {"type": "video_url", "video_url": {"url": part.url or media.data_url(part)}}
        case FilePart() if part.data:
            file = {"filename": media.filename(part), "file_data": media.data_url(part)}
            return {"type": "file", "file": file}
        case FilePart():
            return {"type": "file", "file": {"file_id": part.file_id}}
    assert isinstance(part, ReasoningPart)
    if kind := noted.get("detail", ""):
        text_key, signature_key = _detail_keys(kind)
        return {"type": kind} | filled(**{text_key: part.text, signature_key: part.signature})
    return {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}


def _accepts(part: ContentPart, role: Role) -> bool:
    match part:
        case TextPart():
            return bool(part.text)
        case ReasoningPart():
            return True
        case _ if role != "user":
            return role == "assistant" and "drawn" in notes(part, NAME)
        case ImagePart():
            return media.is_web_image(part)
        case ImageUrlPart():
            return media.is_public(part.url)
        case AudioPart():
            return bool(part.data) and part.mime_type in _AUDIO_FORMATS
        case FilePart() if notes(part, NAME).keys() & {"short", "video"}:
            return True  # It came in a form that only a compatible provider has.
        case FilePart() if part.data:
            return part.mime_type == PDF
        case FilePart():
            return bool(part.file_id) and part.provider in media.OPENAI and media.is_document(part)
    return False


CODEC = Codec(NAME, APIS["openai"].calls, _read, _write, _accepts, takes_reasoning_content=True)


@tells("takes_free_text")
def _is_custom(call: ToolCall) -> object:
    return dig(call.extras, NAME, "custom")


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    """Those of a reply that came in a request, as a host had stored it."""
    annotations = dig(message.extras, NAME, "keys", "annotations")
    return _annotated(message, annotations) if annotations else []


@tells("drawn_images")
def _drawn_images(message: AnyMessage | ContentPart) -> list[str]:
    """Releases up to 0.2.0 stored them in the remainder."""
    images = listed(child(child(message.extras, NAME), "keys"), "images")
    return [url for image in images if isinstance(url := dig(image, "image_url", "url"), str)]


@removes("media")
def _without_drawn_images(message: AnyMessage | ContentPart) -> AnyMessage | ContentPart:
    if not _drawn_images(message):
        return message
    noted = message.extras[NAME] | {"keys": without(message.extras[NAME]["keys"], "images")}
    return message.model_copy(update={"extras": message.extras | {NAME: noted}})


# Strings that come in pieces. Servers repeat others, such as a role or an id, in every chunk.
_IN_PIECES = {
    *("refusal", "reasoning", "reasoning_content", "transcript"),
    *("arguments", "input", "text", "summary"),
}
# Events that the SDK's `chat.completions.stream()` adds, which only repeat its chunks.
_REPEATS = ("content.", "refusal.", "tool_calls.", "logprobs.")


def decode_stream(events: Iterable[object], *, partial: bool = False) -> list[ChatMessage]:
    """The reply in the first choice of a stream of chunks, as `decode_response` gives it.

    A stream that fails or ends early raises `FormatError`, unless `partial` is set.
    """
    return ChunkAssembler().read(events, partial)


class ChunkAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._completion: Json = {}
        self._choice: Json = {}
        self._message: Json = {}
        self._blocks: list[Json] = []
        self._has_block_list = False
        self._details: list[Json] = []
        self._thinking: list[Json] = []
        self._calls = Calls()

    def _take(self, event: Json) -> None:
        if string(event, "type").startswith(_REPEATS) or event in ({}, {"type": "ping"}):
            return
        chunk = child(event, "chunk") or event
        if not (chunk.keys() & {"choices", "usage", "error"} or string(chunk, "object")):
            raise FormatError("a chunk of a chat completion should have choices")
        choices = objects(chunk.get("choices") or [], "choices")
        usage = child(chunk, "usage") or child(child(chunk, "x_groq"), "usage")
        self._completion |= filled(**without(chunk, "choices") | {"usage": usage})
        if chunk.get("error") or chunk.get("object") == "error":  # The latter is an older vLLM's.
            self._fail(chunk)
        # Some servers give no finish reason, and close with the usage alone.
        self.ended |= bool(usage and self._choice and not choices)
        for choice in choices:
            if position(choice, "index") == 0:
                self._take_choice(choice)

    def _take_choice(self, choice: Json) -> None:
        self._choice |= filled(**without(choice, "delta", "logprobs")) | {"index": 0}
        if "stop_reason" in choice:  # Even a null one tells that this is vLLM.
            self._choice.setdefault("stop_reason", None)
        self.ended |= bool(choice.get("finish_reason"))
        if choice.get("finish_reason") == "error" or choice.get("error"):
            self._fail(choice.get("error"))
        if usage := child(choice, "usage"):  # Where Kimi puts it.
            self._completion["usage"] = usage
        # A server may answer a request for a stream with one whole completion.
        is_whole = choice.get("delta") is None and not (self._blocks or self._calls.in_order())
        delta = self._less_thinking(child(choice, "message" if is_whole else "delta"))
        _merge(self._message, without(delta, "content", "tool_calls", "reasoning_details"))
        self._add_reasoning(delta)
        self._add_content(delta.get("content"))
        if words := string(delta, "refusal") or string(child(delta, "audio"), "transcript"):
            self._tell("text", 1, words)
        for call in objects(delta.get("tool_calls") or [], "delta.tool_calls"):
            self._add_call(call)

    def _less_thinking(self, delta: Json) -> Json:
        """Gather LiteLLM's `thinking_blocks`, and return the rest of the delta."""
        pieces = objects(delta.get("thinking_blocks") or [], "delta.thinking_blocks")
        if not pieces:
            return delta
        new_words = ""
        for piece in pieces:
            if not self._thinking or _is_sealed(self._thinking[-1]) or piece.get("data"):
                self._thinking.append({})
            block, words = self._thinking[-1], string(piece, "thinking")
            # The piece with the signature may repeat all the words.
            if piece.get("signature") and words == settled(block.get("thinking")):
                words = ""
            block |= without(piece, "thinking")
            if "thinking" in piece or not piece.get("data"):
                grow(block, "thinking", words)
            new_words += words
        copies = without(child(delta, "provider_specific_fields"), "thinking_blocks")
        rest = without(delta, "thinking_blocks", "provider_specific_fields")
        return filled(reasoning_content=new_words, provider_specific_fields=copies) | rest

    def _add_reasoning(self, delta: Json) -> None:
        for detail in objects(delta.get("reasoning_details") or [], "delta.reasoning_details"):
            if not (self._details and _continues(self._details[-1], detail)):
                self._details.append({})
            _merge(self._details[-1], detail)
            words = string(detail, "text") or string(detail, "summary")
            self._tell("reasoning", len(self._details), words)
        if not self._added["reasoning"]:  # Beside details, these keys say the same again.
            words = string(delta, "reasoning_content") or string(delta, "reasoning")
            self._tell("reasoning", self._places.get("reasoning", 1), words)

    def _add_content(self, content: object) -> None:
        if isinstance(content, str):
            self._add_words("text", content)
            return
        for block in objects(content or [], "delta.content"):  # Mistral's way.
            self._has_block_list = True
            if block.get("type") == "text":
                self._add_words("text", string(block, "text"))
            elif block.get("type") == "thinking":
                for thought in objects(block.get("thinking") or [], "delta.content: thinking"):
                    self._add_words("thinking", string(thought, "text"))
            else:
                self._blocks.append(block)

    def _add_words(self, kind: str, words: str) -> None:
        if not words:
            return
        if not self._blocks or self._blocks[-1].get("type") != kind:
            text = {"type": "text"}
            self._blocks.append(text if kind == "text" else {"type": kind, "thinking": [text]})
        block = self._blocks[-1]
        grow(block if kind == "text" else block["thinking"][0], "text", words)
        if kind == "text":
            self._tell_tagged(len(self._blocks), words)
        else:
            self._tell("reasoning", len(self._blocks), words)

    def _add_call(self, delta: Json) -> None:
        function = child(delta, "function")
        arguments = function.get("arguments")
        piece = (
            (arguments or "") if isinstance(arguments, str | None) else to_json(plain(arguments))
        )
        if not (function.get("name") or piece or _has_more(delta)):
            return  # Some servers fill every chunk with an empty call.
        index = None if delta.get("index") is None else position(delta, "index")
        call = self._calls.add(index, string(delta, "id"), string(function, "name"), piece)
        rest = filled(function=without(function, "name", "arguments"))
        _merge(call.rest, without(delta, "index", "id", "function") | rest)

    def _content(self) -> list[Json]:
        as_text = self._blocks[0]["text"] if self._blocks and not self._has_block_list else None
        gathered = filled(
            tool_calls=list(map(self._whole_call, self._calls.in_order())),
            reasoning_details=self._details,
            # Claude refuses a block without its signature. `reasoning_content` has its words.
            thinking_blocks=list(filter(_is_sealed, self._thinking)),
        )
        return [self._message | {"content": as_text or self._blocks} | gathered]

    def _whole_call(self, call: Call) -> Json:
        wire = {"id": call.id} | call.rest | {"type": call.rest.get("type") or "function"}
        if wire["type"] == "custom":
            return wire
        is_finished = self.complete and self._choice.get("finish_reason") != "length"
        function = {"name": call.name, "arguments": call.arguments(is_finished)}
        return wire | {"function": function | child(wire, "function")}

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        choice = self._choice | {"message": content[0] if content else {}}
        return decode_response(self._completion | {"choices": [choice]})


def _has_more(call: Json) -> bool:
    return any(without(call, "index", "type", "function").values())


def _is_sealed(thinking: Json) -> bool:
    return bool(thinking.get("signature") or thinking.get("data"))


def _continues(detail: Json, piece: Json) -> bool:
    """Whether `piece` is more of a reasoning detail. A signature or data ends one."""
    if detail.get("data") or (detail.get("signature") and piece.get("text")):
        return False
    shared = (
        key for key in ("type", "index", "id") if None not in (detail.get(key), piece.get(key))
    )
    return all(detail[key] == piece[key] for key in shared)


def _merge(wire: Json, delta: Json) -> None:
    for key, value in delta.items():
        known = wire.get(key)
        if isinstance(value, str) and key in _IN_PIECES:
            grow(wire, key, value)
        elif isinstance(value, dict):
            wire[key] = child(wire, key)
            _merge(wire[key], value)
        elif isinstance(value, list):
            wire[key] = known if type(known) is list else []
            wire[key] += value
        elif not known:
            wire[key] = value
        elif key == "name" and value and value != known:
            wire[key] = f"{known}{value}"


__all__ = ["decode", "decode_response", "decode_stream", "encode"]
