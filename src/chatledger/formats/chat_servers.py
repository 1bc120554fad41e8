"""The servers that copy Chat Completions: their rules, each with where it was learnt.

`reordered` and `fitted` make a request that OpenAI would take into one that such a server takes.
"""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

from chatledger.context.mending import as_object
from chatledger.formats.gemini import NO_SIGNATURE
from chatledger.formats.shared.codec import (
    NO_CONTENT,
    CallRules,
    Step,
    demote,
    numbered_id,
    opening,
)
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    listed,
    new_message,
    new_text,
    string,
)
from chatledger.models import ToolCall
from chatledger.models.facts import dig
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
    for index, block in enumerate(blocks := listed(wire, "content")):
        if url := dig(block, "file", "file_data"):
            blocks[index] = {"type": "document_url", "document_url": url}
        elif block.get("type") in ("file", "video_url"):
            losses.add(step.index, "a video, or another provider's uploaded file")
            blocks[index] = {"type": "text", "text": NO_CONTENT}
        elif block.get("type") in _TEXT_BLOCKS:
            blocks[index] = {"type": "text", "text": string(block, block["type"])}


def _move_thinking(wire: Json, step: Step) -> None:
    """Mistral's thinking is a block of the content. Other servers have a key for it."""
    others = [block for block in listed(wire, "content") if block.get("type") != "thinking"]
    if len(others) < len(listed(wire, "content")):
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
    calls = listed(wire, "tool_calls")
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
    for call in listed(wire, "tool_calls"):
        for key in call.keys() - {"id", "type", "function"}:
            del call[key]
    for block in listed(wire, "content"):
        for key in block.keys() - {"type", block["type"]} if block.get("type") in _PLAIN else ():
            del block[key]
