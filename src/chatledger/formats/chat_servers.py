"""The rules of the servers that copy Chat Completions, each with where it was learnt.

The content parts and reasoning details of the Chat Completions API.

Makes a request that OpenAI would take into one that a compatible server takes.
"""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

from chatledger.context.blocks import as_object
from chatledger.context.pairing import dig
from chatledger.formats.gemini import NO_SIGNATURE
from chatledger.formats.shared.codec import (
    NO_CONTENT,
    CallRules,
    Codec,
    Step,
    demote,
    numbered_id,
    opening,
)
from chatledger.formats.shared.media import (
    OPENAI,
    PDF,
    data_url,
    filename,
    guess_type,
    image_at,
    is_document,
    is_public,
    is_web_image,
    openai_file,
    parse_data_url,
)
from chatledger.formats.shared.notes import note, notes, remainder
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    filled,
    new_message,
    new_text,
    string,
)
from chatledger.models import (
    AudioPart,
    ContentPart,
    FilePart,
    ImagePart,
    ImageUrlPart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.models.messages import INSTRUCTION_ROLES

ApiName = Literal[
    "openai",
    "deepseek",
    "mistral",
    "kimi",
    "openrouter",
    "litellm",
    "vllm",
    "groq",
    "cerebras",
    "gemini",
]


def _with_its_meaning(call: ToolCall, number: int) -> str:
    """Kimi reads the tool's name from `functions.name:0`; LiteLLM, a signature from the end."""
    if counted := re.fullmatch(r"(.+):[0-9]+", call.id):
        return f"{counted[1]}:{number}"
    _, seam, signature = call.id.partition("__thought__")
    return f"call_{number}{seam}{signature}" if seam else numbered_id(call, number)


def _nine_characters(call: ToolCall, number: int) -> str:
    return hashlib.sha256(f"{number} {call.id}".encode()).hexdigest()[:9]


_ANY_ID = CallRules(re.compile(r".+"), per_message=True, new_id=_with_its_meaning)


@dataclass(frozen=True)
class Api:
    """How a server's rules differ from the commonest ones."""

    calls: CallRules = _ANY_ID
    reasoning_key: str | None = None  # Where it reads reasoning: "" if nowhere, None if anywhere.
    blank_reasoning: str | None = None  # If every reply needs reasoning, what stands for none.
    developer_role: bool = False
    one_system: bool = False  # One system message, first, and then a user's.
    reply_after_results: bool = False  # Only the assistant may follow a tool's result.
    keys: frozenset[str] | None = None  # If it refuses unknown keys, those that a message may have.
    signed_calls: bool = False  # The first call of a reply needs Gemini's signature.
    gateway: bool = False  # It passes on a custom tool's calls, and the `images` that a model drew.
    mistral_blocks: bool = False  # It takes `thinking` and `document_url`, but no file or video.


_CORE = frozenset({"role", "content", "tool_calls", "tool_call_id"})

APIS: dict[str, Api] = {
    # The types of the `openai` package. Longer ids get "string too long".
    "openai": Api(CallRules(re.compile(r".{1,40}"), per_message=True), developer_role=True),
    # api-docs.deepseek.com/guides/thinking_mode; github.com/openclaw/openclaw/issues/73417
    "deepseek": Api(reasoning_key="reasoning_content", blank_reasoning=""),
    # The validators of `mistral-common`; github.com/datapizza-labs/datapizza-ai/issues/98
    "mistral": Api(
        CallRules(re.compile(r"[A-Za-z0-9]{9}"), per_message=True, new_id=_nine_characters),
        reasoning_key="",
        one_system=True,
        reply_after_results=True,
        keys=_CORE | {"prefix"},
        mistral_blocks=True,
    ),
    # github.com/MoonshotAI/kimi-code/pull/2503; github.com/anomalyco/opencode/issues/29619
    "kimi": Api(reasoning_key="reasoning_content", blank_reasoning=" "),
    # github.com/earendil-works/pi/pull/5221. Its `reasoning_details` name calls by their ids.
    "openrouter": Api(gateway=True),
    # docs.litellm.ai/blog/gemini_3. It adapts a request to the model behind it.
    "litellm": Api(developer_role=True, gateway=True),
    # github.com/vllm-project/vllm/pull/43590 and 44505, on what chat templates refuse.
    "vllm": Api(one_system=True),
    # github.com/janhq/jan/issues/8136; github.com/tensorzero/tensorzero/pull/6353
    "groq": Api(reasoning_key="reasoning", keys=_CORE | {"name", "reasoning"}),
    # github.com/QwenLM/qwen-code/issues/11045
    "cerebras": Api(reasoning_key="reasoning", keys=_CORE | {"name", "reasoning"}),
    # ai.google.dev/gemini-api/docs/thought-signatures; github.com/microsoft/autogen/issues/6117
    "gemini": Api(one_system=True, signed_calls=True),
}


NAME = "openai_chat"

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


def decode_detail(detail: Json) -> ReasoningPart:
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
            return image_at(url, string(image, "detail"))
        case {"type": "image_url", "image_url": str(url)}:
            return _short(image_at(url, ""))
        case {"type": "input_audio", "input_audio": {"data": str(data), "format": str(kind)}}:
            return AudioPart(data=data, mime_type="audio/" + ("mpeg" if kind == "mp3" else kind))
        case {"type": "file", "file": dict(file)}:
            return openai_file(file, NAME)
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
    return FilePart(url=url, mime_type=guess_type(url) or usual_type)


def _write(part: ContentPart) -> Json:
    noted = notes(part, NAME)
    match part:
        case TextPart():
            kind = "refusal" if noted.get("refusal") else "text"
            return {"type": kind, kind: part.text}
        case ImagePart() | ImageUrlPart():
            url = part.url if isinstance(part, ImageUrlPart) else data_url(part)
            image = {"url": url} | filled(
                detail=part.detail in ("auto", "low", "high") and part.detail
            )
            return {"type": "image_url", "image_url": url if noted.get("short") else image}
        case AudioPart():
            kind = _AUDIO_FORMATS.get(part.mime_type, part.mime_type.removeprefix("audio/"))
            return {"type": "input_audio", "input_audio": {"data": part.data, "format": kind}}
        case FilePart() if noted.get("short"):
            return {"type": "document_url", "document_url": part.url or data_url(part)}
        case FilePart() if noted.get("video"):
            return {"type": "video_url", "video_url": {"url": part.url or data_url(part)}}
        case FilePart() if part.data:
            file = {"filename": filename(part), "file_data": data_url(part)}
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
            return False
        case ImagePart():
            return is_web_image(part)
        case ImageUrlPart():
            return is_public(part.url)
        case AudioPart():
            return bool(part.data) and part.mime_type in _AUDIO_FORMATS
        case FilePart() if notes(part, NAME).keys() & {"short", "video"}:
            return True  # It came in a form that only a compatible provider has.
        case FilePart() if part.data:
            return part.mime_type == PDF
        case FilePart():
            return bool(part.file_id) and part.provider in OPENAI and is_document(part)
    return False


CODEC = Codec(NAME, APIS["openai"].calls, _read, _write, _accepts, takes_reasoning_content=True)


_REASONING_KEYS = ("reasoning_content", "reasoning")
_TEXT_BLOCKS = ("text", "refusal")
_PLAIN = ("text", "image_url", "input_audio")  # Blocks that are whole under their type's name.


def reordered(steps: list[Step], api: Api, losses: Losses) -> list[Step]:
    """The steps in roles, and in an order, that the server accepts."""
    if api.one_system:
        steps = _with_one_system(steps, losses)
    for step in steps:
        if step.role == "developer" and not api.developer_role:
            step.role = "system"
    return steps


def _with_one_system(steps: list[Step], losses: Losses) -> list[Step]:
    count = next((i for i, s in enumerate(steps) if s.role not in INSTRUCTION_ROLES), len(steps))
    head, rest = steps[:count], steps[count:]
    if count > 1:
        texts = [part.text for step in head for part in step.parts if part.type == "text"]
        merged = new_text("\n\n".join(texts))
        head = [Step(head[0].index, new_message("system"), "system", parts=[merged])]
    for step in rest:
        if step.role in INSTRUCTION_ROLES:
            demote(step, losses)
    if steps and not (rest and rest[0].role == "user"):
        rest.insert(0, opening())
    return head + rest


def fitted(steps: list[Step], wires: list[Json], api: Api, losses: Losses) -> list[Json]:
    """The messages that were written for `steps`, with the keys that the server accepts."""
    sent: list[Json] = []
    for step, wire in zip(steps, wires, strict=True):
        if api.mistral_blocks:
            _fit_blocks(wire, step, losses)
        else:
            _move_thinking(wire, step)
        if step.role == "assistant":
            _fit_reasoning(wire, step, api, losses)
            _fit_calls(wire, step, api)
        if not api.gateway and wire.pop("images", None):
            losses.add(step.index, "an image of this type or in this place")
        if api.keys is not None:
            _drop_unknown_keys(wire, api.keys)
        if step.role == "assistant" and not any(map(wire.get, ("content", "tool_calls", "images"))):
            wire["content"] = NO_CONTENT
        if api.reply_after_results and step.role == "user" and sent and sent[-1]["role"] == "tool":
            sent.append({"role": "assistant", "content": NO_CONTENT})
        sent.append(wire)
    return sent


def _fit_blocks(wire: Json, step: Step, losses: Losses) -> None:
    blocks = wire["content"] if isinstance(wire.get("content"), list) else []
    for index, block in enumerate(blocks):
        if url := dig(block, "file", "file_data"):
            blocks[index] = {"type": "document_url", "document_url": url}
        elif block.get("type") in ("file", "video_url"):
            losses.add(step.index, "a video, or another provider's uploaded file")
            blocks[index] = {"type": "text", "text": NO_CONTENT}
        elif block.get("type") in _TEXT_BLOCKS:
            blocks[index] = {"type": "text", "text": string(block, block["type"])}


def _move_thinking(wire: Json, step: Step) -> None:
    """Mistral's thinking is a block of the content. Other servers have a key for it."""
    blocks = wire["content"] if isinstance(wire.get("content"), list) else []
    others = [block for block in blocks if block.get("type") != "thinking"]
    if len(others) < len(blocks):
        wire["content"] = others or None
        wire.setdefault("reasoning_content", step.message.reasoning)


def _fit_reasoning(wire: Json, step: Step, api: Api, losses: Losses) -> None:
    if api.reasoning_key is None:
        return
    given = [wire.pop(key, None) for key in _REASONING_KEYS]
    details = wire.pop("reasoning_details", None)
    text = next(filter(None, given), step.message.reasoning if details else "")
    if (details or text) and not (api.reasoning_key and text):
        losses.add(step.index, "reasoning that it did not produce")
    if api.reasoning_key and (text or api.blank_reasoning is not None):
        wire[api.reasoning_key] = text or api.blank_reasoning


def _fit_calls(wire: Json, step: Step, api: Api) -> None:
    calls = wire.get("tool_calls") or []
    for call in calls:
        if not api.gateway and (tool := call.pop("custom", None)):
            function = {"name": tool.get("name"), "arguments": tool.get("input")}
            call.update(type="function", function=function)
    for function in filter(None, (child(call, "function") for call in calls)):
        function["arguments"] = as_object(string(function, "arguments"))
    if api.signed_calls and calls and not calls[0].get("extra_content"):
        native = child(child(step.calls[0].extras, "gemini"), "keys")
        signature = native.get("thoughtSignature") or native.get("thought_signature")
        calls[0]["extra_content"] = {"google": {"thought_signature": signature or NO_SIGNATURE}}


def _drop_unknown_keys(wire: Json, known: frozenset[str]) -> None:
    for key in wire.keys() - known:
        del wire[key]
    for call in wire.get("tool_calls") or []:
        for key in call.keys() - {"id", "type", "function"}:
            del call[key]
    for block in wire["content"] if isinstance(wire.get("content"), list) else []:
        for key in block.keys() - {"type", block["type"]} if block.get("type") in _PLAIN else ():
            del block[key]
