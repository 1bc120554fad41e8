"""The items of OpenAI's Responses API, one at a time.

Content blocks, reasoning and pictures come first, then the calls that a client answers and its
answers, and last a short cut for the history that an agent reads on every turn.
"""

import re
from collections.abc import Sequence
from copy import deepcopy

from chatledger.errors import FormatError
from chatledger.formats.shared import media
from chatledger.formats.shared.codec import CallRules, Codec, Step
from chatledger.formats.shared.notes import (
    Piece,
    is_sound,
    join_lines,
    note,
    notes,
    remainder,
    restore,
    split_lines,
)
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    filled,
    from_json,
    legal_name,
    new_call,
    new_message,
    new_text,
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
    OpaquePart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.models.encoded import to_data_url
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import AnyMessage, arguments_object

NAME = "openai_responses"

_REASONING_TYPES = {"content": "reasoning_text", "summary": "summary_text"}
_AUDIO_TYPES = {
    **{f"audio/{kind}": f"audio/{kind}" for kind in ("wav", "mpeg", "mp4", "webm", "ogg")},
    "audio/x-wav": "audio/wav",
    "audio/mp3": "audio/mpeg",
    **dict.fromkeys(("audio/m4a", "audio/x-m4a"), "audio/mp4"),
}


def _read(block: Json) -> ContentPart | None:
    match block:
        case {"type": "input_text", "text": str(text)}:
            return new_text(text)
        case {"type": "output_text", "text": str(text)}:
            return new_text(text, {NAME: {"type": "output_text"}})
        case {"type": "refusal", "refusal": str(text)}:
            return TextPart(text=text, extras={NAME: {"type": "refusal"}})
        case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
            return media.image_at(url, string(block, "detail"))
        case {"type": "input_image" | "computer_screenshot", "file_id": str(file_id)}:
            return FilePart(file_id=file_id, provider=NAME, mime_type=media.ANY_IMAGE)
        case {"type": "input_file"}:
            file = media.openai_file(block, NAME)
            file.url = string(block, "file_url")
            return file
        case {"type": "reasoning"}:
            return _read_reasoning(block)
    return None


def _read_reasoning(item: Json) -> ReasoningPart:
    part = ReasoningPart(signature=string(item, "encrypted_content"), provider=NAME)
    for key, kind in _REASONING_TYPES.items():
        blocks = item.get(key)
        if isinstance(blocks, list) and blocks:
            texts = [string(block, "text") for block in blocks if isinstance(block, dict)]
            if blocks == [{"type": kind, "text": text} for text in texts]:
                part.text, lengths = join_lines(texts)
                note(part, NAME, lengths=lengths, in_content=key == "content")
                break
    return part


def _write(part: ContentPart) -> Json:
    noted = notes(part, NAME)
    match part:
        case TextPart() if noted.get("type") == "output_text":
            return {"type": "output_text", "text": part.text, "annotations": []}
        case TextPart() if noted.get("type") == "refusal":
            return {"type": "refusal", "refusal": part.text}
        case TextPart():
            return {"type": "input_text", "text": part.text}
        case ImagePart() | ImageUrlPart():
            url = part.url if isinstance(part, ImageUrlPart) else media.data_url(part)
            detail = part.detail if part.detail in ("low", "high", "original") else "auto"
            return {"type": "input_image", "image_url": url, "detail": detail}
        case AudioPart() if part.mime_type in _AUDIO_TYPES:
            url = to_data_url(_AUDIO_TYPES[part.mime_type], part.data)
            return {"type": "input_audio", "audio_url": url}
        case FilePart():
            return _write_file(part)
    if not isinstance(part, ReasoningPart):
        raise FormatError(f"{NAME} cannot carry {part.type}, whatever the part's extras say")
    key = "content" if noted.get("in_content") else "summary"
    texts = split_lines(part.text, noted.get("lengths", [])) if part.text else []
    blocks = [{"type": _REASONING_TYPES[key], "text": text} for text in texts]
    return {"type": "reasoning", "summary": [], key: blocks} | filled(
        encrypted_content=part.signature
    )


def _write_file(file: FilePart) -> Json:
    if file.file_id and file.mime_type.startswith("image/"):
        return {"type": "input_image", "file_id": file.file_id, "detail": "auto"}
    if file.file_id and file.mime_type.startswith("audio/") and not file.data:
        return {"type": "input_audio", "file_id": file.file_id}
    if file.data:
        name = media.filename(file)
        return {"type": "input_file", "filename": name, "file_data": media.data_url(file)}
    if file.file_id and file.provider in media.OPENAI:
        return {"type": "input_file", "file_id": file.file_id}
    return {"type": "input_file", "file_url": file.url}


def _accepts(part: ContentPart, role: Role) -> bool:
    match part:
        case TextPart():
            return bool(part.text or "item" in notes(part, NAME))
        case ReasoningPart():
            return "id" in notes(part, NAME).get("keys", ()) or "think" in notes(part, NAME)
        case ImagePart() if role == "assistant":
            return bool(picture_item(part))
        case _ if role not in ("user", "tool"):
            return False
        case ImagePart():
            return media.is_web_image(part)
        case ImageUrlPart():
            return media.is_public(part.url)
        case AudioPart():
            return bool(part.data) and part.mime_type in _AUDIO_TYPES
        case FilePart() if part.data:
            return bool(part.mime_type) and media.is_document(part)
        case FilePart():
            is_upload = bool(part.file_id) and part.provider in media.OPENAI
            return is_upload or (media.is_public(part.url) and media.is_document(part))
    return False


CODEC = Codec(NAME, CallRules(re.compile(r".{1,64}"), async_calls=True), _read, _write, _accepts)


def decode_picture(item: Json) -> ImagePart | None:
    """What the model drew, if the item holds that."""
    if not ((picture := media.drawn(item)) and picture.data):
        return None
    note(picture, NAME, item=item | {"result": None})
    return picture


def picture_item(piece: Piece) -> Json:
    """The item in which the model drew this part, or nothing."""
    if not isinstance(piece, ImagePart) or dig(piece.extras, NAME, "item", "type") != media.PICTURE:
        return {}
    return deepcopy(child(notes(piece, NAME), "item")) | {"result": piece.data}


@removes("media")
def _without_media(part: AnyMessage | ContentPart) -> AnyMessage | ContentPart:
    """A picture's item stays, since the API refuses the reasoning that led to it without that."""
    if isinstance(part, ImagePart) and (item := picture_item(part)):
        noted = without(notes(part, NAME), "item")
        return OpaquePart(provider=NAME, data=item | {"result": None}, extras={NAME: noted})
    if not isinstance(part, OpaquePart):
        return part
    kind = part.data.get("type")
    if kind == media.PICTURE and part.data.get("result"):  # As releases up to 0.2.0 stored it.
        return part.model_copy(update={"data": part.data | {"result": None}})
    return TextPart(text="[Audio was left out.]") if kind == "input_audio" else part


class References:
    """The programs and approval requests that a request's items have shown so far.

    The API refuses a reference to what the request lacks.
    """

    def __init__(self, losses: Losses) -> None:
        self._losses = losses
        self._shown: set[str] = set()

    def add(self, items: list[Json], index: int, *, mend: bool) -> list[Json]:
        """Take in a message's items. If `mend`, return them without their broken references."""
        kept: list[Json] = []
        for item in items:
            kind = item.get("type")
            if kind in ("program", "mcp_approval_request"):
                self._shown.add(string(item, "call_id" if kind == "program" else "id"))
            elif mend and kind == "program_output" and self._lacks(item, "call_id", index):
                continue
            elif mend and kind == "mcp_call" and self._lacks(item, "approval_request_id", index):
                del item["approval_request_id"]
            elif (
                mend and "caller" in item and self._lacks(child(item, "caller"), "caller_id", index)
            ):
                del item["caller"]
            kept.append(item)
        while len(kept) < len(items) and kept and kept[-1].get("type") == "reasoning":
            kept.pop()  # It led to an item that is gone.
        return kept

    def _lacks(self, holder: Json, key: str, index: int) -> bool:
        if (wanted := string(holder, key)) and wanted not in self._shown:
            self._losses.add(index, "a reference to a program or an approval request that is gone")
            return True
        return False


_FUNCTION_CALL, _FUNCTION_OUTPUT = "function_call", "function_call_output"
_APPROVAL_REQUEST, _APPROVAL_RESPONSE = "mcp_approval_request", "mcp_approval_response"
# The server has run these, though they may have a `call_id`. All but the first two are xAI's.
_RUN_BY_SERVER = (
    *("program", "program_output", "web_search_call", "x_search_call", "code_interpreter_call"),
    *("code_execution_call", "view_image_call", "view_x_video_call"),
)
_XAI_SEARCHES = ("xs_call", "ws_call")  # Only by its id can one be told from a custom tool's call.
_ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation")
_OUTPUT_KEYS = ("output", "tools", "approve")
_OUTPUT_BLOCKS = ("input_text", "input_image", "input_file")
_ANSWERED_BY_TEXT = {
    _FUNCTION_CALL: _FUNCTION_OUTPUT,
    "custom_tool_call": "custom_tool_call_output",
}


def _id_key(item: Json) -> str:
    """The key that ties a call to its result; nothing for an item that is neither."""
    if "role" in item or item.get("execution") == "server":
        return ""
    kind = string(item, "type")
    if kind in _RUN_BY_SERVER or string(item, "call_id").startswith(_XAI_SEARCHES):
        return ""
    if kind == _APPROVAL_RESPONSE:
        return "approval_request_id"
    if string(item, "call_id") or kind in (_FUNCTION_CALL, _FUNCTION_OUTPUT):
        return "call_id" if kind else ""
    return "id" if kind in (_APPROVAL_REQUEST, "local_shell_call_output") else ""


def is_result(item: Json) -> bool:
    return string(item, "type").endswith(("_output", _APPROVAL_RESPONSE)) and bool(_id_key(item))


def is_call(item: Json) -> bool:
    return bool(_id_key(item)) and not is_result(item)


def _form(item: Json, usual_type: str, keys: tuple[str, ...]) -> tuple[Json, object]:
    """How an item differs from a function's, and the value that holds its arguments or output."""
    if item["type"] == usual_type and (value := item.get(keys[0])) is not None:
        return {}, value
    key = next((key for key in keys if item.get(key) is not None), keys[0])
    form = {"type": item["type"], "id_key": _id_key(item), "key": key}
    usual = {"type": usual_type, "id_key": "call_id", "key": keys[0]}
    return {name: value for name, value in form.items() if value != usual[name]}, item.get(key)


def decode_call(item: Json) -> ToolCall:
    form, value = _form(item, _FUNCTION_CALL, _ARGUMENT_KEYS)
    is_json = not isinstance(value, str | None)
    call = new_call(
        string(item, form.get("id_key", "call_id")),
        string(item, "name") or item["type"].removesuffix("_call"),
        to_json(value) if is_json else str(value or ""),
    )
    note(call, NAME, **form, json=is_json)
    note(call, NAME, **remainder(item, encode_call(call)))
    return call


def as_function_call(call: ToolCall) -> Json:
    item = {"type": _FUNCTION_CALL, "call_id": call.id, "name": legal_name(call.name)}
    return item | {"arguments": call.arguments} | _caller(call)


@tells("is_async")
def _is_async(call: ToolCall) -> bool:
    return dig(call.extras, NAME, "keys", "async") is True


@tells("takes_free_text")
def _is_built_in(call: ToolCall) -> object:
    return dig(call.extras, NAME, "type")


def encode_call(call: ToolCall) -> Json:
    noted = notes(call, NAME)
    arguments: object = call.arguments
    if noted.get("json") and (arguments := from_json(call.arguments)) is None:
        arguments = arguments_object(call.arguments)
    item = {"type": noted.get("type", _FUNCTION_CALL), noted.get("id_key", "call_id"): call.id}
    if item["type"] == _FUNCTION_CALL or call.name != item["type"].removesuffix("_call"):
        item["name"] = legal_name(call.name)
    return restore(item | {noted.get("key", "arguments"): arguments}, noted)


def decode_result(item: Json, place: str) -> ChatMessage:
    form, value = _form(item, _FUNCTION_OUTPUT, _OUTPUT_KEYS)
    parts: list[ContentPart]
    if isinstance(value, dict) and value.get("type") == "computer_screenshot":
        form["screenshot"], parts = True, [CODEC.decode_block(value)]
    elif isinstance(value, str | None) or _are_blocks(value, item["type"]):
        parts = CODEC.decode_content(value, f"{place}.output")
    else:
        form["json"], parts = True, [TextPart(text=to_json(value))]
    call_id = string(item, form.get("id_key", "call_id"))
    result = new_message("tool", tool_call_id=call_id, parts=parts)
    note(result, NAME, **form)
    CODEC.note_spelling(result, value)
    written = _write_result(result, result.parts, result.tool_call_id, form)
    note(result, NAME, **remainder(item, written or {}))
    return result


def _are_blocks(value: object, kind: str) -> bool:
    if not isinstance(value, list) or not all(isinstance(block, dict) for block in value):
        return False
    return kind in _ANSWERED_BY_TEXT.values() or any(
        block.get("type") in _OUTPUT_BLOCKS for block in value
    )


def _write_result(
    result: AnyMessage, parts: list[ContentPart], call_id: str, form: Json
) -> Json | None:
    """The item, or None where an edit has left something that this form cannot hold."""
    blocks = [CODEC.encode_block(part) for part in parts]
    output: object = CODEC.spell(blocks, result)
    if form.get("json"):
        output = from_json(output) if isinstance(output, str) else None
    elif form.get("screenshot"):
        output = blocks[0] if [b.get("type") for b in blocks] == ["computer_screenshot"] else None
    if output is None:
        return None
    return {
        "type": form.get("type", _FUNCTION_OUTPUT),
        form.get("id_key", "call_id"): call_id,
        form.get("key", "output"): output,
    }


def _caller(piece: ToolCall | AnyMessage) -> Json:
    """The `caller` of a call that a program made, which its result must repeat; or nothing."""
    caller = dig(piece.extras, NAME, "keys", "caller")
    return {"caller": dict(caller)} if dig(caller, "type") == "program" else {}


def encode_result(step: Step) -> tuple[Json, bool]:
    """A result's item, and whether its call must be recast as a function's to match it.

    A shell, a computer or an approval wants an answer of its own shape. Plain text is not one.
    """
    noted = notes(step.message, NAME)
    call_type = notes(step.answers, NAME).get("type", _FUNCTION_CALL) if step.answers else ""
    same_kind = (call_type == _FUNCTION_CALL) == ("type" not in noted)
    fits = same_kind or not step.answers
    repeated = _caller(step.answers) if step.answers else {}
    if fits and (own := _write_result(step.message, step.parts, step.call_id(), noted)):
        return restore(own, noted) | ({} if _caller(step.message) else repeated), False
    form = {"type": _ANSWERED_BY_TEXT.get(call_type, _FUNCTION_OUTPUT)}
    item = _write_result(step.message, step.parts, step.call_id(), form)
    assert item is not None
    return item | repeated, call_type not in _ANSWERED_BY_TEXT


_ENVELOPE = frozenset({"type", "id", "status", "phase"})
_OF_CALL = frozenset({"keys", "keep_id", "unanswered", "reasoning_id"})
_OF_TEXT = frozenset({"type", "item", "block", "keys", "reasoning_id"})
_OF_REASONING = frozenset({"keys", "omit", "lengths"})


class _UnusualError(Exception):
    pass


def usual_items(messages: Sequence[AnyMessage]) -> list[Json] | None:
    """The items of a history that needs no mending, or None if it may.

    This knows only text, reasoning and function calls, with exactly the notes that `decode` gives
    them. Anything else sends the whole history the long way, and a test holds the two ways equal.
    """
    items: list[Json] = []
    waiting: list[str] = []
    try:
        for message in messages:
            _expect(isinstance(message, AnyMessage) and not message.reasoning_content)
            if message.role == "tool":
                waiting.remove(call_id := message.tool_call_id)
                item = {"type": "function_call_output", "call_id": call_id}
                items.append(item | {"output": _plain_text(message)})
            elif waiting:
                return None
            elif message.role == "assistant":
                items += _reply(message)
                waiting = [call.id for call in message.tool_calls]
            else:
                items.append({"role": message.role, "content": _plain_text(message)})
    except (_UnusualError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return items


def _expect(condition: object) -> None:
    if not condition:
        raise _UnusualError


def _plain_text(message: AnyMessage) -> str:
    _expect(message.content and not (message.parts or message.tool_calls or message.extras))
    return message.content


def _reply(message: AnyMessage) -> list[Json]:
    """At most one reasoning item, then at most one text, then calls."""
    noted, parts = message.extras[NAME], message.parts
    _expect(noted["keep_id"] and len(noted) == (2 if message.content else 1))
    items, reasoning_id = [], None
    if parts:
        first, *others = parts
        about = first.extras[NAME]
        _expect(first.type == "reasoning" and first.provider == NAME and not message.content)
        _expect(
            about.keys() <= _OF_REASONING and is_sound(about) and (others or message.tool_calls)
        )
        items.append(CODEC.encode_block(first))
        _expect((reasoning_id := about["keys"]["id"]) == items[0]["id"] and len(others) < 2)
        for part in others:
            items.append(
                _text(part.text if part.type == "text" else "", part.extras[NAME], reasoning_id)
            )
    elif message.content:
        [block] = noted["blocks"]
        items.append(_text(message.content, block, None))
    return items + [_call(call, reasoning_id) for call in message.tool_calls]


def _text(text: str, noted: Json, reasoning_id: object) -> Json:
    _expect(text and noted.keys() <= _OF_TEXT and noted.get("reasoning_id") == reasoning_id)
    _expect(noted["type"] == "output_text" and noted["block"] == 0)
    block: Json = {"type": "output_text", "text": text, "annotations": []}
    if "keys" in noted:
        _expect(noted["keys"] == {"logprobs": []})
        block["logprobs"] = []
    return {"role": "assistant", "content": [block], **_envelope(noted["item"])}


def _call(call: ToolCall, reasoning_id: object) -> Json:
    noted = call.extras[NAME]
    _expect(call.id and noted.keys() <= _OF_CALL and noted.get("reasoning_id") == reasoning_id)
    _expect(noted["keep_id"] and "type" not in (keys := noted.get("keys", {})))
    named = {"type": "function_call", "call_id": call.id, "name": legal_name(call.name)}
    return {**named, "arguments": call.arguments, **_envelope(keys)}


def _envelope(keys: Json) -> Json:
    _expect(keys.keys() <= _ENVELOPE)
    for value in keys.values():
        _expect(isinstance(value, str | None))
    return keys
