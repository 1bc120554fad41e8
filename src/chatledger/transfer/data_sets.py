"""Data sets and saved requests, which hold a session on each line.

Turns come as ShareGPT's `from` and `value`, in LLaMA-Factory's dialects, or as in a request.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from chatledger.context.pairing import pair_calls
from chatledger.errors import FormatError
from chatledger.formats import ai_sdk, anthropic, gemini, openai_chat, openai_responses
from chatledger.formats.shared.media import guess_type, image_at
from chatledger.formats.shared.wire import (
    Json,
    as_text,
    child,
    dicts,
    filled,
    from_json,
    objects,
    string,
    without,
)
from chatledger.models import (
    AudioPart,
    ContentPart,
    FilePart,
    Message,
    ReasoningPart,
    Session,
    TextPart,
    ToolCall,
)
from chatledger.transfer import chatgpt
from chatledger.transfer.conversations import (
    BY_CONTENT,
    Conversation,
    check_messages,
    check_values,
    is_blank,
    link_results,
    message_of,
    warn,
)
from chatledger.transfer.unread import arguments_of

SHAREGPT = "sharegpt"
TURN_KEYS = "conversations", "conversation", "messages"
CALLERS = "function_call", "tool_call"
ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "tool_response": "tool",
}

# Each format's codec, and the keys of a request that it reads and writes.
PROVIDERS = {
    "openai_chat": (openai_chat, {"messages"}),
    "openai_responses": (openai_responses, {"input", "instructions", "previous_response_id"}),
    "anthropic": (anthropic, {"messages", "system"}),
    "gemini": (gemini, {"contents", "systemInstruction", "system_instruction"}),
}
READERS = {**PROVIDERS, "ai_sdk": (ai_sdk, {"messages"})}

_BLOCKS = "text", "reasoning", "tool_call", "image_url", "audio_url", "video_url", "input_audio"
_READ = "from", "role", "value", "content", "tool_calls", "function_call", "tool_call_id"

_ENCODER = json.JSONEncoder(ensure_ascii=False)
# JSON allows these in a string, but many readers of JSONL would end the line there.
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


def decode_sharegpt(record: Json, most_messages: int) -> Conversation:
    present = [key for key in TURN_KEYS if key in record] or TURN_KEYS
    key = next(filter(record.get, present), present[0])
    system = string(record, "system")
    messages = [Message(role="system", content=system)] if system else []
    due = 0  # How many of the latest calls have no result yet.
    for index, turn in enumerate(objects(record.get(key), key)):
        message = _Turn(turn, key, index, most_messages).message()
        if message.role == "tool":
            results = _one_for_each_call(message, due, most_messages)
            messages += results
            due -= len(results)
        else:
            goes_on = bool(messages) and messages[-1].role == message.role
            due = len(message.tool_calls) + due * goes_on
            messages.append(message)
        check_messages(len(messages) + max(due, 0), most_messages)
    link_results(messages)
    extras = {SHAREGPT: without(record, key, "title", *["system"] * bool(system))}
    if tools := dicts(_embedded(record.get("tools"), most_messages)):
        del extras[SHAREGPT]["tools"]
        wrapped = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        extras["openai_chat"] = {"tools": wrapped}
    session = Session(
        title=string(record, "title"), model=string(record, "model"), extras=filled(**extras)
    )
    return Conversation(session, messages)


def _embedded(value: object, most_messages: int) -> object:
    """Calls, results and tools are often JSON within a string."""
    if not isinstance(value, str):
        return value
    check_values(value, most_messages)
    return from_json(value)


def _one_for_each_call(result: Message, due: int, most_messages: int) -> list[Message]:
    """The results of parallel calls come as a turn each, or as one list."""
    may_be_list = due > 1 and not result.tool_call_id
    values = _embedded(result.content, most_messages) if may_be_list else None
    if not isinstance(values, list) or len(values) != due:
        return [result]
    return [result.model_copy(update={"content": as_text(value)}) for value in values]


class _Turn:
    def __init__(self, wire: Json, key: str, index: int, most_messages: int) -> None:
        self._wire, self._index, self._most_messages = wire, index, most_messages
        self._place = f"{key}[{index}]"
        self._calls: list[ToolCall] = []

    def message(self) -> Message:
        wire = self._wire
        speaker = (string(wire, "from") or string(wire, "role")).lower()
        if speaker not in ROLES:
            raise FormatError(f"{self._place}.from should be one of {', '.join(ROLES)}")
        role, value = ROLES[speaker], wire.get("value")
        if value in (None, ""):  # Data sets that were merged as tables have both keys in each turn.
            value = value if wire.get("content") is None else wire["content"]
        elif wire.get("content") not in (None, "", [], value):
            raise FormatError(f"{self._place} has both a value and a different 'content'")
        has_other = string(wire, "reasoning") and not wire.get("reasoning_content")
        thought = "reasoning" if has_other else "reasoning_content"
        parts: list[ContentPart] = [ReasoningPart(text=string(wire, thought))]
        if speaker in CALLERS and value:
            self._add_calls(value)
        else:
            parts += self._parts(value, is_result=role == "tool")
        for key in ("tool_calls", "function_call"):
            if wire.get(key) and wire[key] != "[]":
                self._add_calls(wire[key])
        if not self._calls and (value is None or speaker in CALLERS):
            raise FormatError(f"{self._place} has no value")
        if self._calls and role != "assistant":
            raise FormatError(f"{self._place} calls a tool, but is not the assistant's")
        rest = without(wire, *_READ, thought, *["name"] * (role == "tool"))
        return message_of(
            parts,
            role=role,
            name=string(wire, "name") * (role == "tool"),
            tool_calls=self._calls,
            tool_call_id=string(wire, "tool_call_id"),
            extras={SHAREGPT: rest} if rest else {},
        )

    def _parts(self, value: object, is_result: bool) -> Iterator[ContentPart]:
        blocks = dicts(value)
        # A list of objects may as well be what a tool or a model answered.
        known = [string(block, "type") in _BLOCKS for block in blocks]
        if blocks != value or not any(known) or (is_result and not all(known)):
            yield TextPart(text=as_text(value))
            return
        for block in blocks:
            match block:
                case {"type": "tool_call", "value": call}:
                    self._add_calls(call)
                case {"type": "text", "value": text} | {"type": "text", "content": str(text)}:
                    yield TextPart(text=as_text(text))
                case {"type": "reasoning", "value": str(text)}:
                    yield ReasoningPart(text=text)
                case {"type": "image_url" | "audio_url" | "video_url" as kind, "value": str(url)}:
                    yield _media(kind, url)
                case _:
                    yield openai_chat.CODEC.decode_block(block)

    def _add_calls(self, given: object) -> None:
        value = _embedded(given, self._most_messages)
        wires = value if isinstance(value, list) else [value]
        check_messages(len(self._calls) + len(wires), self._most_messages)
        tools = [child(wire, "function") or wire for wire in dicts(wires)]
        if not tools or len(tools) < len(wires) or not all(string(t, "name") for t in tools):
            raise FormatError(f"{self._place}: a call should be JSON that names a tool")
        for wire, tool in zip(dicts(wires), tools, strict=True):
            arguments = arguments_of({"arguments": {}} | tool, "arguments")
            call = ToolCall(name=tool["name"], arguments=as_text(arguments))
            call.id = string(wire, "id") or f"call_{self._index}_{len(self._calls)}"
            self._calls.append(call)


def _media(kind: str, url: str) -> ContentPart:
    if kind == "image_url":
        return image_at(url, "")
    part = AudioPart if kind == "audio_url" else FilePart
    return part(url=url, mime_type=guess_type(url))


def decode_request(record: Json, format_name: str) -> Conversation:
    codec, history_keys = READERS[format_name]
    decoded = ai_sdk.decode(record, trusted=True) if codec is ai_sdk else codec.decode(record)
    messages = [Message.from_model(message) for message in decoded]
    rest = {key: value for key, value in record.items() if key not in history_keys}
    session = Session(
        title=string(record, "title"),
        model=string(record, "model"),
        extras={format_name: rest} if rest else {},
    )
    return Conversation(session, messages)


def encode_request(
    session: Session, messages: Sequence[Message], format_name: str, skip_truncated: bool
) -> Json | None:
    """The session as a request, or None if it has no reply to learn from."""
    finished = [message for message in messages if message.status == "complete"]
    if skip_truncated:
        finished = [message for message in finished if message.finish_reason != "length"]
    is_imported = (session.key or "").startswith(BY_CONTENT)
    if not is_imported:
        finished = [*_without_providers_summaries(finished)]
    turns = _without_partial_results(_joined(finished))
    if left := _left_behind(session, format_name):
        warn(f"{format_name} cannot carry another format's {', '.join(left)}")
    # A line that was imported without a reply, as those of evaluation files are, stays as it was.
    is_as_imported = is_imported and not left and len(turns) == len(messages)
    replies = (message for message in turns if message.role == "assistant")
    if not is_as_imported and all(is_blank(reply) or reply.is_summary for reply in replies):
        if messages:
            warn("a session that has no reply is left out")
        return None
    body: Json = PROVIDERS[format_name][0].encode(turns)
    if not (body.get("messages") or body.get("input") or body.get("contents")):
        return None
    rest = child(session.extras, format_name)
    return body | {key: value for key, value in rest.items() if key not in body}


def as_line(request: Json) -> Iterator[bytes]:
    """A line of JSONL, a turn at a time, so that a session's photos are not held once more."""
    for number, (key, value) in enumerate(request.items()):
        yield (b", " if number else b"{") + _spelled(key) + b": "
        if value and isinstance(value, list):
            for index, item in enumerate(value):
                yield (b", " if index else b"[") + _spelled(item)
            yield b"]"
        else:
            yield _spelled(value)
    yield b"}\n"


def _spelled(value: object) -> bytes:
    text = _ENCODER.encode(value)
    return _LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _left_behind(session: Session, format_name: str) -> list[str]:
    """The keys that an imported line had beside its turns, and that this format will not get."""
    keys = {
        key
        for other in (*PROVIDERS, SHAREGPT)
        if other != format_name
        for key, value in child(session.extras, other).items()
        if value not in (None, "", "[]", [], {})
    }
    keys -= {"id", "title", "model", *child(session.extras, format_name)}
    return ["tool definitions" if key == "tools" else ascii(key[:40]) for key in sorted(keys)]


def _without_providers_summaries(messages: list[Message]) -> Iterator[Message]:
    """One that follows a reply repeats it, and would pass for the model's own words."""
    follows_reply = False
    for message in messages:
        parts = [part for part in message.parts if not (follows_reply and part.is_summary)]
        if len(parts) == len(message.parts):
            yield message
        elif not is_blank(rest := message.model_copy(update={"parts": parts})):
            yield rest
        follows_reply |= message.role == "assistant"


def _joined(messages: list[Message]) -> list[Message]:
    """ChatGPT has messages of reasoning alone, and several results to a call. Requests do not."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if not last or chatgpt.NAME not in last.extras or last.role != message.role:
            joined.append(message)
        elif last.role == "tool" and last.tool_call_id == message.tool_call_id:
            parts = [p for m in (last, message) for p in m.parts or [TextPart(text=m.content)]]
            joined[-1] = last.model_copy(update={"content": "", "parts": parts})
        elif is_blank(last.model_copy(update={"reasoning_content": ""})):
            reasoning = f"{last.reasoning_content}\n\n{message.reasoning_content}".strip()
            joined[-1] = message.model_copy(update={"reasoning_content": reasoning})
        else:
            joined.append(message)
    return joined


def _without_partial_results(messages: list[Message]) -> list[Message]:
    """An example may end on calls, or on all their results, but not on some of them."""
    results = len(list(takewhile(lambda message: message.role == "tool", reversed(messages))))
    asked = messages[: len(messages) - results]
    start = len(asked) - len(list(takewhile(lambda m: m.role == "assistant", reversed(asked))))
    return asked if any(pair.result is None for pair in pair_calls(messages[start:])) else messages
