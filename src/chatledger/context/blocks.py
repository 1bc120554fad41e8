"""Mends a history and groups it into blocks, between which it may be cut anywhere.

A block is a user message, an instruction, or a round: consecutive assistant messages with the
results of their calls. What becomes of a block never depends on the blocks before it, so the
newest rows of a session give the same blocks as the whole session does.

The exception is Claude's thinking, whose signature covers every message before it. It may be
removed from the start of a history, from its end, or all of it, so what stays is one unbroken run.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pydantic_core import to_json

from chatledger.context.pairing import (
    Pair,
    answered_calls,
)
from chatledger.context.values import Entry, Repair, RepairKind, Unanswered
from chatledger.models import (
    ChatMessage,
    ContentPart,
    OpaquePart,
    ReasoningPart,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import less
from chatledger.models.messages import INSTRUCTION_ROLES, arguments_object, json_object


def as_object(arguments: str) -> str:
    """`arguments_object` as text. Arguments that spell an object stay as they are written."""
    is_object = json_object(arguments) is not None
    return arguments if is_object else to_json(arguments_object(arguments)).decode()


INTERRUPTED = "The tool call was interrupted and has no result. It may or may not have run."

_NOT_RUN = {
    **dict.fromkeys(("requested", "denied"), "The tool call was not approved, so it did not run."),
    **dict.fromkeys(("approved", "lapsed"), "The tool call waited for approval, and did not run."),
}

_Answers = dict[int, dict[int, Entry]]  # By the id of the caller, then by the place of the call.


@dataclass(slots=True)
class Block:
    """Stored `entries`, and the `messages` sent for them, each under its entry's id.

    The `late` results of a tool that outlived its round are kept or cut with their call, but are
    sent where they stand.
    """

    role: str
    entries: list[Entry]
    messages: list[tuple[int, ChatMessage]] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    late: tuple[Entry, ...] = ()
    is_running: bool = False  # Whether such a tool has yet to give its last result.

    @property
    def position(self) -> int:
        return self.entries[0].position

    def note(self, kind: RepairKind, entry: Entry, tool_call_id: str = "") -> None:
        self.repairs.append(Repair(kind, entry.message_id, tool_call_id))


def interrupted(call: ToolCall) -> ChatMessage:
    """The result that closes a call which never got one."""
    content = _NOT_RUN.get(call.approval, INTERRUPTED)
    return ChatMessage(role="tool", tool_call_id=call.id, content=content, is_error=True)


def to_blocks(stored: Sequence[Entry], unanswered: Unanswered) -> list[Block]:
    """Group and mend entries. A block of which nothing can be sent has no messages."""
    entries = [_less_declined(entry) if entry.message.parts else entry for entry in stored]
    answered = answered_calls([entry.message for entry in entries])
    blocks: list[Block] = []
    homes: list[Block] = []  # The block of each entry.
    answers: _Answers = defaultdict(dict)
    for index, entry in enumerate(entries):
        role = entry.message.role
        goes_on = role == "tool" or role == entries[index - 1].message.role == "assistant"
        if not (blocks and goes_on):
            blocks.append(Block(role, []))
        block = blocks[-1]
        if (pair := answered.get(index)) and entries[pair.caller].status == "complete":
            block = homes[pair.caller]
            if answer := _place(entry, index, pair, block, moved=block is not blocks[-1]):
                answers[entries[pair.caller].message_id][pair.place] = answer
        elif role == "tool":
            block = homes[pair.caller] if pair else block
            block.note("dropped_result", entry, entry.message.tool_call_id)
        for kind in entry.repairs:
            block.note(kind, entry, entry.message.tool_call_id)
        block.entries.append(_with_objects(entry, block) if entry.message.tool_calls else entry)
        homes.append(block)
    for block in blocks:
        if not block.late and _is_plain(block.entries):
            block.messages = [(entry.message_id, entry.message) for entry in block.entries]
        else:
            _mend(block, answers, unanswered)
    return blocks


def in_order(blocks: Sequence[Block]) -> list[ChatMessage]:
    """The messages to send for `blocks`."""
    if not any(block.late for block in blocks):
        return [message for block in blocks for _, message in block.messages]
    sent: list[ChatMessage] = []
    due: list[tuple[int, ChatMessage]] = []
    for block in blocks:
        positions = {entry.message_id: entry.position for entry in block.entries}
        late = {entry.message_id for entry in block.late}
        for message_id, message in block.messages:
            if message_id in late:
                insort(due, (positions[message_id], message), key=lambda placed: placed[0])
        for message_id, message in block.messages:
            if message_id not in late:
                while due and due[0][0] < positions[message_id]:
                    sent.append(due.pop(0)[1])
                sent.append(message)
    return sent + [message for _, message in due]


def _less_declined(entry: Entry) -> Entry:
    message = less("declined", entry.message)
    return (
        entry
        if message is entry.message
        else entry._replace(message=message, repairs=(*entry.repairs, "dropped_declined"))
    )


def _with_objects(entry: Entry, block: Block) -> Entry:
    """The entry with arguments that are JSON objects, which many servers insist on."""
    calls = entry.message.tool_calls
    for place, call in enumerate(calls if entry.status == "complete" else ()):
        if (arguments := as_object(call.arguments)) != call.arguments and not call.takes_free_text:
            if call.arguments:
                block.note("wrapped_arguments", entry, call.id)
            mended = call.model_copy(update={"arguments": arguments})
            calls = [*calls[:place], mended, *calls[place + 1 :]]
    if calls is entry.message.tool_calls:
        return entry
    return entry._replace(message=entry.message.model_copy(update={"tool_calls": calls}))


def _place(result: Entry, index: int, pair: Pair, block: Block, *, moved: bool) -> Entry | None:
    """Give a result to its call's block, and return it if it is the call's first."""
    if result.message.is_running and index == (pair.result, *pair.later)[-1]:
        block.is_running = True
    if index != pair.result or (moved and pair.call.is_async):
        block.late += (result,)
    elif moved:
        block.note("moved_result", result, result.message.tool_call_id)
    return _answer(result, pair.call, block) if index == pair.result else None


def _answer(result: Entry, call: ToolCall, block: Block) -> Entry:
    """The result under the id of its call."""
    if result.message.tool_call_id == call.id:
        return result
    block.note("matched_result", result, call.id)
    return result._replace(message=result.message.model_copy(update={"tool_call_id": call.id}))


def _mend(block: Block, answers: _Answers, unanswered: Unanswered) -> None:
    waiting: list[Entry] = []
    for entry in [_finished(e, block) for e in block.entries if e.message.role != "tool"]:
        message, results = entry.message, answers[entry.message_id]
        kept = []
        for place, call in enumerate(message.tool_calls):
            if (answer := results.get(place)) is None:
                if call.is_async and message.role == "assistant":
                    block.is_running = True
                    kept.append(call)
                    continue
                if unanswered == "drop" or message.role != "assistant":
                    block.note("dropped_call", entry, call.id)
                    continue
                block.note("closed_call", entry, call.id)
                answer = entry._replace(message=interrupted(call))
            kept.append(call)
            waiting.append(answer)
        if len(kept) < len(message.tool_calls):
            message = message.model_copy(update={"tool_calls": kept})
        block.messages.append((entry.message_id, message))
        # A reply that follows wholly unanswered calls was given after they had been closed.
        if kept and not results:
            _add_results(block, waiting)
    _add_results(block, waiting)
    sent = {message_id for message_id, _ in block.messages} if block.late else ()
    block.messages += [(e.message_id, e.message) for e in block.late if e.message_id not in sent]
    _drop_what_says_nothing(block)


def _is_plain(entries: list[Entry]) -> bool:
    """Whether a block is just a text, or a reply and the results of its calls in their order."""
    message = entries[0].message
    if message.parts or message.role == "tool":
        return False
    if not message.tool_calls:
        return len(entries) == 1 and _has_text(message.content)
    answered = [e.message.role == "tool" and e.message.tool_call_id for e in entries[1:]]
    return (
        (message.role, entries[0].status) == ("assistant", "complete")
        and answered == [call.id for call in message.tool_calls]
        and len(set(answered)) == len(answered)
    )


def _finished(entry: Entry, block: Block) -> Entry:
    """A reply that was cut short, less its calls and whatever else may be half written."""
    if entry.status == "complete":
        return entry
    message = entry.message
    parts = [
        part
        for part in message.parts
        if not isinstance(part, OpaquePart)
        and not (isinstance(part, ReasoningPart) and not part.signature)
    ]
    if not message.tool_calls and len(parts) == len(message.parts):
        return entry
    block.note("dropped_unfinished", entry)
    return entry._replace(message=message.model_copy(update={"parts": parts, "tool_calls": []}))


def _add_results(block: Block, waiting: list[Entry]) -> None:
    # Where ids repeat, only the order of the calls can tell the results apart.
    if len({result.message.tool_call_id for result in waiting}) == len(waiting):
        waiting.sort(key=lambda result: result.position)
    block.messages += [(result.message_id, result.message) for result in waiting]
    waiting.clear()


def _drop_what_says_nothing(block: Block) -> None:
    """Remove empty messages, and reasoning that leads to nothing."""
    kept: list[tuple[int, ChatMessage]] = []
    for message_id, message in reversed(block.messages):
        leads_on = bool(kept) and kept[-1][1].role == "assistant"
        if is_empty(message) and not (leads_on and _has_reasoning(message)):
            block.repairs.append(Repair("dropped_empty", message_id))
            continue
        if not leads_on and not message.tool_calls and message.role == "assistant":
            parts = _without_trailing_reasoning(message)
            if len(parts) < len(message.parts):
                block.repairs.append(Repair("dropped_reasoning", message_id))
                message = message.model_copy(update={"parts": parts})
        kept.append((message_id, message))
    block.messages = kept[::-1]


def _without_trailing_reasoning(message: ChatMessage) -> list[ContentPart]:
    parts = list(message.parts)
    if _has_text(message.content) and not any(isinstance(part, TextPart) for part in parts):
        return parts
    last = max(index for index, part in enumerate(parts) if _says_something(part)) if parts else 0
    return parts[: last + 1] + [p for p in parts[last + 1 :] if not isinstance(p, ReasoningPart)]


def is_empty(message: ChatMessage) -> bool:
    """Whether, reasoning aside, there is nothing to send. An empty result still answers a call."""
    if message.tool_calls or message.role == "tool" or message.drawn_images:
        return False
    if message.role in INSTRUCTION_ROLES and message.extras:
        return False  # A provider's setting may be all that it carries.
    return not (any(map(_says_something, message.parts)) or _has_text(message.text))


def _says_something(part: ContentPart) -> bool:
    if isinstance(part, TextPart):
        return _has_text(part.text)
    return not isinstance(part, ReasoningPart)


def _has_reasoning(message: ChatMessage) -> bool:
    return bool(message.reasoning_content) or any(
        isinstance(part, ReasoningPart) for part in message.parts
    )


def _has_text(text: str) -> bool:
    return bool(text) and not text.isspace()


# The other repairs touch only what no request can have carried, so no signature covers it.
_REWRITES = ("closed_call", "dropped_call", "dropped_result", "moved_result")


def without_stale_thinking(blocks: Sequence[Block], edited_through: int) -> list[Block]:
    """Keep only the thinking that came after the latest edit and before the first repair."""
    # A reply that directly follows an edit may have been requested before it.
    stale_through = edited_through and edited_through + 1
    fresh = []
    rewritten = False
    for block in blocks:
        kinds = [repair.kind for repair in block.repairs if repair.kind in _REWRITES]
        # A repair among the results lies behind the thinking of the message that made the calls.
        within = "dropped_call" in kinds or (kinds and _replies(block) > 1)
        stale = rewritten or within or block.position <= stale_through
        fresh.append(without_thinking(block) if stale else block)
        rewritten = rewritten or bool(kinds)
    return fresh


def without_thinking(block: Block) -> Block:
    """The block with none of Claude's thinking; the same object if it had none."""
    if not has_thinking(message for _, message in block.messages):
        return block
    bare = replace(block, messages=[], repairs=list(block.repairs))
    for message_id, given in block.messages:
        if (message := less("thinking", given)) is not given:
            bare.repairs.append(Repair("dropped_thinking", message_id))
            if not any(part.type == "reasoning" for part in message.parts) and is_empty(message):
                continue
        bare.messages.append((message_id, message))
    return bare


def has_thinking(messages: Iterable[ChatMessage]) -> bool:
    return any(less("thinking", m) is not m for m in messages if m.parts or m.extras)


def _replies(block: Block) -> int:
    return sum(message.role == "assistant" for _, message in block.messages)
