"""Anthropic's Messages API: `system` and `messages`.

In order: content blocks, what their notes tell others, citations, the rules that span a request,
whole requests and responses, and streams.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from chatledger.errors import FormatError
from chatledger.formats.shared.assembling import Assembler, grow, position
from chatledger.formats.shared.codec import (
    NO_CONTENT,
    CallRules,
    Codec,
    Step,
    Turn,
    demote,
    flatten,
    group,
    keep_text,
    report_size,
    sendable,
    side,
    split_turn,
    take_instructions,
)
from chatledger.formats.shared.media import (
    ANY_IMAGE,
    file_text,
    guess_type,
    is_public,
    is_web_image,
    true_type,
)
from chatledger.formats.shared.notes import Piece, note, notes, remainder, restore, text_spans
from chatledger.formats.shared.outcome import concluded
from chatledger.formats.shared.usage import anthropic_usage
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    child,
    filled,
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
from chatledger.models.encoded import PDF, standard_base64
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import INSTRUCTION_ROLES, AnyMessage, arguments_object, passages

NAME = "anthropic"


def _read(block: Json) -> ContentPart | None:
    match block:
        case {"type": "text", "text": str(text)}:
            return new_text(text)
        case {"type": "thinking", "thinking": str(text)}:
            return ReasoningPart(text=text, signature=string(block, "signature"), provider=NAME)
        case {"type": "redacted_thinking", "data": str(data)}:
            return ReasoningPart(signature=data, provider=NAME, extras={NAME: {"redacted": True}})
        case {"type": "image", "source": dict(source)}:
            return _read_image(source)
        case {"type": "document", "source": dict(source)}:
            return _read_document(source, string(block, "title"))
    return None


def _read_image(source: Json) -> ContentPart | None:
    match source:
        case {"type": "base64", "data": str(data), "media_type": str(mime_type)}:
            return ImagePart(data=standard_base64(data), mime_type=mime_type)
        case {"type": "url", "url": str(url)}:
            return ImageUrlPart(url=url)
        case {"type": "file", "file_id": str(file_id)}:
            return FilePart(file_id=file_id, provider=NAME, mime_type=ANY_IMAGE)
    return None


def _read_document(source: Json, title: str) -> FilePart | None:
    match source:
        case {"type": "base64", "data": str(data), "media_type": str(mime_type)}:
            return FilePart(data=standard_base64(data), mime_type=mime_type, filename=title)
        case {"type": "text", "data": str(text)}:
            data = base64.b64encode(text.encode()).decode()
            return FilePart(data=data, mime_type="text/plain", filename=title)
        case {"type": "url", "url": str(url)}:
            return FilePart(url=url, mime_type=PDF, filename=title)
        case {"type": "file", "file_id": str(file_id)}:
            return FilePart(file_id=file_id, provider=NAME, filename=title)
    return None


def _write(part: ContentPart) -> Json:
    match part:
        case TextPart():
            return {"type": "text", "text": part.text}
        case ReasoningPart() if notes(part, NAME).get("redacted"):
            return {"type": "redacted_thinking", "data": part.signature}
        case ReasoningPart():
            return {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case ImagePart():
            source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
            return {"type": "image", "source": source}
        case ImageUrlPart():
            return {"type": "image", "source": {"type": "url", "url": part.url}}
    if not isinstance(part, FilePart):
        raise FormatError(f"{NAME} cannot carry {part.type}, whatever the part's extras say")
    if part.mime_type.startswith("image/"):
        return {"type": "image", "source": _source(part)}
    return {"type": "document", "source": _source(part)} | filled(title=part.filename)


def _source(file: FilePart) -> Json:
    if text := file_text(file):
        return {"type": "text", "media_type": "text/plain", "data": text}
    if file.data:
        return {"type": "base64", "media_type": file.mime_type, "data": file.data}
    if file.provider == NAME and file.file_id:
        return {"type": "file", "file_id": file.file_id}
    return {"type": "url", "url": file.url}


def _accepts(part: ContentPart, role: Role) -> bool:
    match part:
        case TextPart():
            return bool(part.text.strip())
        case ReasoningPart():
            return bool(part.signature)
        case _ if role not in ("user", "tool"):
            return False
        case ImagePart():
            return is_web_image(part) and true_type(part) == part.mime_type
        case ImageUrlPart():
            return is_public(part.url)
        case FilePart() if part.data:
            return part.mime_type == PDF or bool(file_text(part))
        case FilePart() if part.file_id and part.provider == NAME:
            return True
        case FilePart():
            known = part.mime_type or guess_type(part.url) or PDF
            return is_public(part.url) and known == PDF
    return False


_CALL_RULES = CallRules(re.compile(r"[A-Za-z0-9_-]+"), running_results=True)
CODEC = Codec(NAME, _CALL_RULES, _read, _write, _accepts)


@tells("is_running")
def _is_running(result: AnyMessage) -> bool:
    return bool(dig(result.extras, NAME, "keys", "status") == "running")


@tells("cache_marks")
def _cache_marks(part: ContentPart) -> Json:
    mark = dig(part.extras, NAME, "keys", "cache_control")
    return {NAME: {"keys": {"cache_control": mark}}} if mark else {}


_ATTEMPTED = ("tool_use", "connector_text", "thinking", "redacted_thinking")


def _last_fallback(message: AnyMessage) -> int | None:
    """The index of the part at which Anthropic last handed a declined reply to another model."""
    found = None
    for index, part in enumerate(message.parts):
        if _kind(part) == "fallback":
            found = index
    return found


@removes("declined")
def _without_declined(message: AnyMessage) -> AnyMessage:
    """A reply less the thinking and calls of a model that declined; itself if there are none.

    Text and finished server tools stay, and so does the `fallback` block, in its place.
    """
    if message.role != "assistant" or not any(map(_kind, message.parts)):
        return message
    end = _last_fallback(message)
    declined = 0 if end is None else _calls_before(message.parts[end])
    attempt, rest = message.parts[: end or 0], message.parts[end or 0 :]
    answered = [dig(part.data, "tool_use_id") for part in message.parts if part.type == "opaque"]
    parts = [part for part in attempt if _outlasts_its_attempt(part, answered)]
    parts += [part for part in rest if _kind(part) != "tool_use"]  # Those of a refusal.
    if not declined and len(parts) == len(message.parts):
        return message
    shifted = [_shifted(part, declined) for part in parts]
    update = {"parts": shifted, "tool_calls": message.tool_calls[declined:]}
    return message.model_copy(update=update)


def _kind(part: ContentPart) -> object:
    return part.type == "opaque" and part.provider == NAME and part.data.get("type")


def _outlasts_its_attempt(part: ContentPart, answered: list[object]) -> bool:
    if part.type == "opaque" and _kind(part) in _SERVER_CALLS:
        return part.data.get("id") in answered
    return part.type != "reasoning" and _kind(part) not in _ATTEMPTED


def _calls_before(part: ContentPart) -> int:
    count = dig(part.extras, NAME, "after_calls")
    return count if isinstance(count, int) else 0


def _shifted(part: ContentPart, dropped_calls: int) -> ContentPart:
    if not (count := _calls_before(part)):
        return part
    noted = part.extras[NAME] | {"after_calls": max(0, count - dropped_calls)}
    return part.model_copy(update={"extras": part.extras | {NAME: noted}})


@tells("is_cited")
def _is_cited(part: TextPart) -> object:
    return dig(part.extras, NAME, "keys", "citations")


def _as_one(run: list[Piece | ChatMessage]) -> Piece | ChatMessage:
    """One part for the blocks into which the API cuts a passage at each citation."""
    if len(run) == 1:
        return run[0]
    texts = [part for part in run if isinstance(part, TextPart)]
    cited = [notes(part, NAME) | {"length": len(part.text)} for part in texts]
    return new_text("".join(part.text for part in texts), {NAME: {"cited": cited}})


def _cuts(noted: Json, length: int) -> Iterator[tuple[int, int, Json]]:
    """The start, stop and notes of each block in a text. An edit of its length leaves it whole."""
    cited, start = noted.get("cited", []), 0
    if not cited or sum(block["length"] for block in cited) != length:
        cited = [noted | {"length": length}]
    for block in cited:
        yield start, (start := start + block["length"]), noted | block


def _as_blocks(part: ContentPart, pinned: bool) -> list[ContentPart]:
    """The reverse of `_as_one`, less the blank blocks, which the API writes but refuses."""
    if part.type != "text" or "cited" not in notes(part, NAME):
        return [part]
    cuts = _cuts(notes(part, NAME), len(part.text))
    blocks = [new_text(part.text[start:stop], {NAME: noted}) for start, stop, noted in cuts]
    return [block for block in blocks if pinned or block.text.strip()]


@tells("sources")
def _sources(message: AnyMessage) -> list[Source]:
    return [
        Source(
            url=string(citation, "url") or string(citation, "source"),
            title=string(citation, "title") or string(citation, "document_title"),
            span=(offset + start, offset + stop),
        )
        for offset, end, noted in text_spans(message, NAME)
        for start, stop, block in _cuts(noted, end - offset)
        for citation in _blocks(dig(block, "keys", "citations"))
    ]


_MAX_BREAKPOINTS = 4
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def _surplus_breakpoints(payload: Json) -> list[Json]:
    """The blocks with a cache breakpoint beyond the limit, or one that expires before a later one.

    The system prompt's and the latest are worth most.
    """
    in_system = _breakpoints(payload.get("system"))
    in_turns = [
        block for turn in payload["messages"] for block in _breakpoints(turn.get("content"))
    ]
    surplus = [*in_turns, *in_system][:-_MAX_BREAKPOINTS]
    hour_follows = False
    for block in reversed([*in_system[-_MAX_BREAKPOINTS:], *in_turns[len(surplus) :]]):
        if child(block, "cache_control").get("ttl") == "1h":
            hour_follows = True
        elif hour_follows:
            surplus.append(block)
    return surplus


def _breakpoints(content: object) -> list[Json]:
    return [block for block in _blocks(content) if block.get("cache_control")]


def _blocks(content: object) -> Iterator[Json]:
    """The blocks in `content` at any depth, each after those that it holds."""
    for block in content if isinstance(content, list) else [content]:
        if isinstance(block, dict):
            yield from _blocks(block.get("content"))
            yield block


def _citations(block: Json) -> list[Json]:
    return list(_blocks(block.get("citations"))) if block.get("type") == "text" else []


def _caller(block: Json) -> str:
    return string(child(block, "caller"), "tool_id")


class _Shown:
    """What a request's turns have shown so far. The API refuses a link to anything else."""

    def __init__(self) -> None:
        self._calls: set[str] = set()
        self._urls: set[str] = set()
        self._documents: list[str] = []  # By title.
        self._search_results: list[str] = []  # By source.

    def add(self, turn: Json, *, mend: bool) -> bool:
        """Take in the next turn. If `mend`, remove its broken links, and say if it had any."""
        broken = False
        for block in _blocks(turn.get("content")):
            match block.get("type"):
                case "server_tool_use":
                    self._calls.add(string(block, "id"))
                case "web_search_result":
                    self._urls.add(string(block, "url"))
                case "document":
                    self._documents.append(string(block, "title"))
                case "search_result":
                    self._search_results.append(string(block, "source"))
                case "text" if mend and not all(map(self._has, cited := _citations(block))):
                    del block["citations"]
                    block.update(filled(citations=list(filter(self._has, cited))))
                    broken = True
            if mend and (caller := _caller(block)) and caller not in self._calls:
                del block["caller"]
                broken = True
        return broken

    def _has(self, citation: Json) -> bool:
        # An index counts from the start of the request, so after a cut it may mean another source.
        match citation:
            case {"type": "web_search_result_location"}:
                return string(citation, "url") in self._urls
            case {"document_index": int(index)}:
                return string(citation, "document_title") in self._documents[index : index + 1]
            case {"search_result_index": int(index)}:
                return string(citation, "source") in self._search_results[index : index + 1]
        return True


_MAX_NAME = 128
_MAX_IMAGE = 10 * 2**20  # platform.claude.com/docs/en/build-with-claude/vision


def decode(payload: object) -> list[ChatMessage]:
    """The history in a request body."""
    body = pick(payload, "messages", "system")
    wires = objects(body.get("messages"), "messages")
    messages = flatten(CODEC, [_decode_turn(w, f"messages[{i}]") for i, w in enumerate(wires)])
    for message in messages:
        note(message, NAME, inline=message.role == "system")
    if "system" in body:
        messages[:0] = _decode_turn({"role": "system", "content": body["system"]}, "system")
    return CODEC.exactly(messages, body, _encode)


def decode_response(response: object) -> list[ChatMessage]:
    """The reply in a `Message`, or in its JSON, with the model and the usage."""
    body = pick(response, "content", "model", "usage", "stop_reason")
    blocks = [_replayable(block) for block in objects(body.get("content"), "content")]
    # What a model wrote before it declined is kept, but its calls are not for the host to run.
    handovers = [index for index, block in enumerate(blocks) if block.get("type") == "fallback"]
    declined = len(blocks) if body.get("stop_reason") == "refusal" else max(handovers, default=0)
    turn = {"role": "assistant", "content": blocks or ""}
    messages = CODEC.folded(_decode_turn(turn, "response", declined))
    model, ending = string(body, "model"), body.get("stop_reason")
    return concluded(messages, model, ending, anthropic_usage(body))


def encode(messages: Iterable[AnyMessage], *, strict: bool = False) -> dict[str, Any]:
    """The history part of a request body. What it cannot carry warns or, if `strict`, raises."""
    losses = Losses(NAME, strict)
    payload = _encode(messages, losses)
    report_size(NAME, payload, losses)
    losses.warn()
    return payload


def _encode(messages: Iterable[AnyMessage], losses: Losses) -> Json:
    steps = _from_compaction(CODEC.steps(messages, losses))
    for step in steps:
        step.parts = [block for part in step.parts for block in _as_blocks(part, step.pinned)]
    _drop_unpaired_server_blocks(steps, losses)
    steps = sendable(CODEC, steps, losses)
    payload: Json = {}
    if instructions := take_instructions(CODEC, steps):
        for step in instructions:
            if notes(step.message, NAME).get("inline"):
                keep_text(step, losses)
        payload["system"] = _encode_turn(instructions, losses).get("content", "")
    placed = _placed_instructions([step.role for step in steps])
    for index, step in enumerate(steps):
        stays = notes(step.message, NAME).get("inline") and (step.pinned or index in placed)
        if side(step.role) == "system" and not stays:
            demote(step, losses)
        if any(part.type == "image" and len(part.data) > _MAX_IMAGE for part in step.parts):
            losses.add(step.index, "an image of more than 10 MB as base64")
    _trim_prefill(steps)
    payload["messages"] = _encode_turns(group(CODEC, steps, instructions), losses)
    if not all(step.pinned for step in (*instructions, *steps)):
        for block in _surplus_breakpoints(payload):
            del block["cache_control"]
    return payload


def _from_compaction(steps: list[Step]) -> list[Step]:
    """The leading instructions, and the steps from the last compaction on, if any is signed.

    It must then be a request's first block and only compaction. It stands for all before it.
    """
    found = [
        (index, place, part.data)
        for index, step in enumerate(steps)
        for place, part in enumerate(step.parts)
        if part.type == "opaque" and part.is_summary
    ]
    if not any(block.get("signature") for _, _, block in found):
        return steps
    index, place, _ = found[-1]
    if (first := steps[index]).pinned:
        return steps
    first.parts = first.parts[place:]
    if first.role in INSTRUCTION_ROLES:
        first.role = "assistant"
    return [*takewhile(lambda s: s.role in INSTRUCTION_ROLES, steps[:index]), *steps[index:]]


def _drop_unpaired_server_blocks(steps: list[Step], losses: Losses) -> None:
    """Drop server tools' results without a call, and calls that the user spoke before the end of.

    A paused call, or one made beside a client's call, gets its result in the next reply.
    """
    unpaired: list[tuple[Step, ContentPart]] = []
    running: dict[str, tuple[Step, ContentPart]] = {}
    for step in steps:
        if step.role == "user":
            unpaired += running.values()
            running.clear()
        for part in step.parts if step.role == "assistant" else ():
            block = part.data if part.type == "opaque" else {}
            if block.get("type") in _SERVER_CALLS:
                running[string(block, "id")] = step, part
            elif string(block, "type").endswith("_tool_result") and not running.pop(
                string(block, "tool_use_id"), None
            ):
                unpaired.append((step, part))
    for step, part in unpaired:
        if not step.pinned:
            losses.add(step.index, "a server tool's call or result without the other")
            step.parts = [kept for kept in step.parts if kept is not part]


def _placed_instructions(roles: Sequence[Role]) -> set[int]:
    """Where a system turn may stand: after the user's, and before the model's or the end."""
    placed: set[int] = set()
    start = 0
    for end, role in enumerate([*roles, "assistant"]):
        if role != "system":
            if role == "assistant" and start and roles[start - 1] in ("user", "tool"):
                placed.update(range(start, end))
            start = end + 1
    return placed


def _trim_prefill(steps: list[Step]) -> None:
    """The API refuses a final assistant turn that ends in white space."""
    if not steps or steps[-1].role != "assistant" or not (parts := steps[-1].parts):
        return
    if isinstance(last := parts[-1], TextPart) and not steps[-1].pinned:
        parts[-1] = last.model_copy(update={"text": last.text.rstrip()})


def _replayable(block: Json) -> Json:
    kept = without(block, "parsed_output")
    if isinstance(citations := kept.get("citations"), list):
        kept["citations"] = [
            {key: value for key, value in citation.items() if key != "file_id"}
            for citation in objects(citations, "citations")
        ]
    return kept | ({"content": block["content"]} if "content" in block else {})


def _decode_turn(wire: Json, place: str, declined: int = 0) -> list[ChatMessage]:
    role, content = wire.get("role"), wire.get("content")
    if role not in ("user", "assistant", "system"):
        raise FormatError(f"{place}.role should be user, assistant or system")
    place += "" if place == "system" else ".content"
    pieces: Sequence[Piece | ChatMessage]
    if isinstance(content, list):
        pieces = [
            CODEC.decode_block(block) if index < declined else _decode_piece(block, role, place)
            for index, block in enumerate(objects(content, place))
        ]
    else:
        pieces = CODEC.decode_content(content, place)
    messages = split_turn(CODEC, role, map(_as_one, passages(pieces)))
    CODEC.note_spelling(messages[0], content)
    note(messages[0], NAME, turn=remainder(wire, {"role": role, "content": content or ""}))
    return messages


def _decode_piece(block: Json, role: Role, place: str) -> Piece | ChatMessage:
    if (role, block.get("type")) == ("assistant", "tool_use"):
        arguments = to_json(block.get("input", {}))
        call = new_call(string(block, "id"), string(block, "name"), arguments)
        note(call, NAME, **remainder(block, _write_call(call)))
        return call
    if (role, block.get("type")) == ("user", "tool_result"):
        result = new_message(
            "tool",
            tool_call_id=string(block, "tool_use_id"),
            parts=CODEC.decode_content(block.get("content"), f"{place}: a tool result's content"),
            is_error=block.get("is_error") is True or block.get("status") == "failed",
        )
        CODEC.note_spelling(result, block.get("content"))
        written = _write_result(Step(0, result, "tool", parts=result.parts))
        note(result, NAME, **remainder(block, written))
        return result
    return CODEC.decode_block(block)


def _encode_turns(grouped: list[Turn], losses: Losses) -> list[Json]:
    wires = [_encode_turn(turn, losses) for turn in grouped]
    shown = _Shown()
    for turn, wire in zip(grouped, wires, strict=True):
        if shown.add(wire, mend=not any(step.pinned for step in turn)):
            losses.add(turn[0].index, "a citation or a call's `caller` without its source")
    return wires


def _encode_turn(turn: Turn, losses: Losses) -> Json:
    blocks: list[Json] = []
    for step in turn:
        if step.role == "tool":
            blocks.append(restore(_write_result(step), notes(step.message, NAME)) | _toolset(step))
            continue
        for piece in CODEC.interleave(step, losses):
            if isinstance(piece, ToolCall):
                blocks.append(restore(_write_call(piece), notes(piece, NAME)))
            else:
                blocks.append(CODEC.encode_block(piece))
    first = turn[0]
    written = {"role": side(first.role), "content": CODEC.spell(blocks, first.message)}
    return restore(written, child(notes(first.message, NAME), "turn"))


def _write_call(call: ToolCall) -> Json:
    name, arguments = legal_name(call.name, _MAX_NAME), arguments_object(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": name, "input": arguments}


def _toolset(result: Step) -> Json:
    """A result must repeat its call's."""
    return filled(
        toolset_name=result.answers and dig(result.answers.extras, NAME, "keys", "toolset_name")
    )


def _write_result(step: Step) -> Json:
    failed = step.message.is_error
    content = CODEC.spell([CODEC.encode_block(part) for part in step.parts], step.message)
    # The API refuses an error that says nothing.
    said = filled(content=content or (failed and NO_CONTENT), is_error=failed)
    return {"type": "tool_result", "tool_use_id": step.call_id()} | said


# The blocks that hold words, each under a key that is its type, and what those are to a reader.
_TOLD = {"text": "text", "thinking": "reasoning"}


def decode_stream(events: Iterable[object], *, partial: bool = False) -> list[ChatMessage]:
    """The reply in the events of a streamed message, as `decode_response` gives it.

    A stream that fails or ends early raises `FormatError`, unless `partial` is set.
    """
    return EventAssembler().read(events, partial)


class EventAssembler(Assembler):
    """Also takes `messages.stream()`, whose own events only repeat the raw ones among them."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._inputs: dict[int, list[str]] = {}
        self._lines: dict[int, int] = {}  # By a block's index, that of the first in its passage.

    def _take(self, event: Json) -> None:
        index = position(event, "index")
        match event.get("type"):
            case "message_start":
                self._start(child(event, "message"))
            case "content_block_start":
                self._start_block(index, child(event, "content_block"))
            case "content_block_delta":
                self._add(index, child(event, "delta"))
            case "content_block_stop" if event.get("incomplete"):
                # Left out of the response. A fallback block may take its index.
                self._blocks.pop(index, None)
                self._inputs.pop(index, None)
            case "content_block_stop" if dig(self._blocks, index, "type") == "text":
                self._say(index, "text", "")  # Even an empty block has its line.
            case "message_delta":
                # Counts are totals so far, and those that have not changed may be missing.
                usage = child(self._message, "usage") | without(child(event, "usage"))
                self._message |= without(child(event, "delta")) | {"usage": usage}
            case "message_stop":
                self.ended = True
            case "error":
                self._fail(event)
            case kind if kind != "ping" and not self._message:
                raise FormatError("an Anthropic stream starts with a message_start event")

    def _start(self, message: Json) -> None:
        if self._message:
            raise FormatError("a second message_start event: a stream holds one reply")
        self._message = dict(message)
        for index, block in enumerate(objects(message.get("content") or [], "message.content")):
            self._start_block(index, block)

    def _start_block(self, index: int, block: Json) -> None:
        self._blocks[index] = dict(block)
        kind = string(block, "type")
        if kind in _TOLD and string(block, kind):
            self._say(index, kind, block[kind])
        elif kind == "fallback":
            self._message["model"] = child(block, "to").get("model") or self._message.get("model")

    def _add(self, index: int, delta: Json) -> None:
        if (block := self._blocks.get(index)) is None:
            raise FormatError(f"a delta for block {index}, which has not started")
        match string(delta, "type").removesuffix("_delta"):
            case "text" | "thinking" as kind:
                grow(block, kind, string(delta, kind))
                self._say(index, kind, string(delta, kind))
            case "input_json":
                self._inputs.setdefault(index, []).append(string(delta, "partial_json"))
            case "citations":
                so_far = objects(block.get("citations") or [], "citations")
                block["citations"] = [*so_far, child(delta, "citation")]
            case "signature" | "compaction":  # These come whole.
                block |= without(delta, "type")

    def _say(self, index: int, kind: str, words: str) -> None:
        if index not in self._lines:
            pair = self._blocks.get(index - 1, {}), self._blocks[index]
            # A block that will get citations starts with an empty list of them.
            cites = pair[0].get("citations") or isinstance(pair[1].get("citations"), list)
            runs_on = cites and all(block.get("type") == "text" for block in pair)
            self._lines[index] = self._lines.get(index - 1, index) if runs_on else index
        self._tell(_TOLD[kind], self._lines[index], words)

    def _content(self) -> list[Json]:
        inputs = {index: "".join(pieces) for index, pieces in self._inputs.items()}
        return [
            block | {"input": _parsed(inputs[index])} if inputs.get(index) else block
            for index, block in sorted(self._blocks.items())
        ]

    def _decode(self, content: list[Json]) -> list[ChatMessage]:
        return decode_response(self._message | {"content": content})


def _parsed(text: str) -> Any:
    """A tool's input. Of one that was cut off, the fields that are whole, as the SDK gives it."""
    try:
        return from_json(text.encode(), allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return arguments_object(text)


__all__ = ["decode", "decode_response", "decode_stream", "encode"]
