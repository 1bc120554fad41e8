"""Whole requests and responses.

The chunks of a streamed completion, from OpenAI and from the servers that copy it.

OpenAI's Chat Completions API, and the many that copy it: `messages`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from chatledger.context.pairing import AnyMessage
from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.chat_servers import (
    APIS,
    CODEC,
    NAME,
    ApiName,
    decode_detail,
    fitted,
    reordered,
)
from chatledger.formats.shared.assembling import Assembler, grow, position
from chatledger.formats.shared.codec import Step, report_size
from chatledger.formats.shared.notes import note, notes, remainder, restore, unpin
from chatledger.formats.shared.outcome import concluded
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    count,
    filled,
    legal_name,
    new_call,
    new_message,
    objects,
    pick,
    set_fields,
    string,
    to_json,
    without,
)
from chatledger.models import ChatMessage, ReasoningPart, Role, ToolCall

_ROLES = (*get_args(Role), "function")


def decode(payload: object) -> list[ChatMessage]:
    """The history in a request body."""
    wires = objects(pick(payload, "messages").get("messages"), "messages")
    messages = [_decode_message(wire, f"messages[{i}]") for i, wire in enumerate(wires)]
    return CODEC.exactly(messages, {"messages": wires}, _for_openai)


def decode_response(response: object) -> list[ChatMessage]:
    """The first choice of a `ChatCompletion`, or of its JSON, with the model and the usage."""
    body = pick(response, "choices", "model", "usage")
    choices = objects(body.get("choices"), "choices")
    if not choices or not isinstance(wire := choices[0].get("message"), dict):
        raise FormatError("choices[0].message should be an object")
    usage, ending = child(body, "usage"), choices[0].get("finish_reason")
    prompt = count(usage, "prompt_tokens")
    details = child(usage, "prompt_tokens_details")
    return concluded(
        CODEC.folded([_decode_message(_replayable(wire), "choices[0].message")]),
        string(body, "model"),
        "refusal" if ending == "stop" and wire.get("refusal") else ending,
        usage,
        prompt_tokens=prompt,
        # Some compatible providers count reasoning in the total alone.
        completion_tokens=max(
            count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt
        ),
        cached_tokens=count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
        # LiteLLM passes on Anthropic's own name for it.
        cache_write_tokens=count(details, "cache_write_tokens")
        or count(usage, "cache_creation_input_tokens"),
        reasoning_tokens=count(child(usage, "completion_tokens_details"), "reasoning_tokens"),
    )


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
    return {"messages": list(map(_encode_message, CODEC.steps(messages, losses)))}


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


def _decode_reasoning(message: ChatMessage, wire: Json) -> None:
    details = wire.get("reasoning_details")
    if isinstance(details, list) and all(isinstance(detail, dict) for detail in details):
        message.parts[:0] = map(decode_detail, details)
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
    for part in step.parts:
        (details if "detail" in notes(part, NAME) else blocks).append(CODEC.encode_block(part))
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
    if details:
        wire["reasoning_details"] = details
    return wire


def _write_call(call: ToolCall) -> Json:
    custom = notes(call, NAME).get("custom")
    kind, key = ("custom", "input") if custom else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": legal_name(call.name), key: call.arguments}}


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
        self._calls: list[Json] = []
        self._call_at: dict[int, Json] = {}

    def _take(self, event: Json) -> None:
        if string(event, "type").startswith(_REPEATS):
            return
        chunk = child(event, "chunk") or event
        if not (chunk.keys() & {"choices", "usage", "error"} or string(chunk, "object")):
            raise FormatError("a chunk of a chat completion should have choices")
        choices = objects(chunk.get("choices") or [], "choices")
        usage = child(chunk, "usage") or child(child(chunk, "x_groq"), "usage")
        self._completion |= filled(**without(chunk, "choices") | {"usage": usage})
        self.failed |= bool(chunk.get("error"))
        # Some servers give no finish reason, and close with the usage alone.
        self.ended |= bool(usage and self._choice and not choices)
        for choice in choices:
            if position(choice, "index") == 0:
                self._take_choice(choice)

    def _take_choice(self, choice: Json) -> None:
        self._choice |= filled(**without(choice, "delta", "logprobs")) | {"index": 0}
        self.ended |= bool(choice.get("finish_reason"))
        self.failed |= choice.get("finish_reason") == "error" or bool(choice.get("error"))
        if usage := child(choice, "usage"):  # Where Kimi puts it.
            self._completion["usage"] = usage
        delta = child(choice, "delta")
        _merge(self._message, without(delta, "content", "tool_calls", "reasoning_details"))
        self._add_reasoning(delta)
        self._add_content(delta.get("content"))
        if words := string(delta, "refusal") or string(child(delta, "audio"), "transcript"):
            self._tell("text", 1, words)
        for call in objects(delta.get("tool_calls") or [], "delta.tool_calls"):
            self._add_call(call)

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
        self._tell("text" if kind == "text" else "reasoning", len(self._blocks), words)

    def _add_call(self, delta: Json) -> None:
        index = position(delta, "index")
        call = self._call_at.get(index)
        # Some servers give parallel calls one index, or none. Then a name starts the next call.
        is_same = delta["id"] == (call or {}).get("id") if delta.get("id") else "index" in delta
        if call is None or (child(delta, "function").get("name") and not is_same):
            call = self._call_at[index] = {"index": index}
            self._calls.append(call)
        _merge(call, without(delta, "index"))

    def _content(self) -> list[Json]:
        as_text = self._blocks[0]["text"] if self._blocks and not self._has_block_list else None
        calls = sorted(self._calls, key=lambda call: call["index"])
        gathered = filled(tool_calls=calls, reasoning_details=self._details)
        return [self._message | {"content": as_text or self._blocks} | gathered]

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        choice = self._choice | {"message": content[0] if content else {}}
        return decode_response(self._completion | {"choices": [choice]})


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
