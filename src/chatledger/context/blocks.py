"""Groups a history into blocks, between which it may be cut anywhere, and has each one mended.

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

from chatledger.context.mending import (
    Rules,
    Step,
    arranged,
    as_messages,
    as_object,
    finished,
    has_text,
    is_empty,
    outlives_its_round,
)
from chatledger.context.pairing import Pair, by_result, pair_calls
from chatledger.context.values import Entry, Repair, RepairKind, Unanswered
from chatledger.models import ChatMessage
from chatledger.models.facts import less

# A context keeps what any provider may take. An encoder then narrows it to its own.
_ANY_PROVIDER = Rules(async_calls=True, running_results=True)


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


def to_blocks(stored: Sequence[Entry], unanswered: Unanswered) -> list[Block]:
    """Group and mend entries. A block of which nothing can be sent has no messages."""
    entries = [_less_declined(entry) if entry.message.parts else entry for entry in stored]
    pairs = pair_calls([entry.message for entry in entries])
    answered = by_result(pairs)
    blocks: list[Block] = []
    homes: list[Block] = []  # The block of each entry.
    for index, entry in enumerate(entries):
        role = entry.message.role
        goes_on = role == "tool" or role == entries[index - 1].message.role == "assistant"
        if not (blocks and goes_on):
            blocks.append(Block(role, []))
        block = blocks[-1]
        if pair := answered.get(index):
            block = homes[pair.caller]
            if entries[pair.caller].status == "complete":
                _take_result(block, entry, index, pair)
        for kind in entry.repairs:
            block.note(kind, entry, entry.message.tool_call_id)
        block.entries.append(_with_objects(entry, block) if entry.message.tool_calls else entry)
        homes.append(block)
    broken = []
    for block in blocks:
        if not block.late and _is_plain(block.entries):
            block.messages = [(entry.message_id, entry.message) for entry in block.entries]
        else:
            broken.append(block)
    if broken:
        _mend_each(broken, homes, pairs, unanswered)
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
    if (message := less("declined", entry.message)) is entry.message:
        return entry
    return entry._replace(message=message, repairs=(*entry.repairs, "dropped_declined"))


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


def _take_result(block: Block, result: Entry, index: int, pair: Pair) -> None:
    if result.message.is_running and index == (pair.result, *pair.later)[-1]:
        block.is_running = True
    if index != pair.result or outlives_its_round(pair):
        block.late += (result,)
    elif pair.is_apart:
        block.note("moved_result", result, result.message.tool_call_id)


def _mend_each(
    blocks: list[Block], homes: list[Block], pairs: list[Pair], unanswered: Unanswered
) -> None:
    indexes, own_pairs = defaultdict(list), defaultdict(list)
    for index, home in enumerate(homes):
        indexes[id(home)].append(index)
    for pair in pairs:
        own_pairs[id(homes[pair.caller])].append(pair)
    for block in blocks:
        _mend(block, indexes[id(block)], own_pairs[id(block)], unanswered)


def _mend(block: Block, indexes: list[int], pairs: list[Pair], unanswered: Unanswered) -> None:
    """Fill in the block's messages. `indexes` are those by which `pairs` name its entries."""
    entries = dict(zip(indexes, block.entries, strict=True))

    def report(kind: RepairKind, index: int, call_id: str) -> None:
        block.note(kind, entries[index], call_id)

    steps = {}
    for index, entry in entries.items():
        message = entry.message if entry.status == "complete" else finished(entry.message)
        if message is not entry.message:
            report("dropped_unfinished", index, "")
        steps[index] = Step(index, message, message.role)
    pairs = [pair for pair in pairs if entries[pair.caller].status == "complete"]
    block.is_running |= any(pair.result is None and pair.call.is_async for pair in pairs)
    sent = as_messages(arranged(steps, pairs, _ANY_PROVIDER, report, unanswered), report)
    block.messages = [(entries[index].message_id, message) for index, message in sent]


def _is_plain(entries: list[Entry]) -> bool:
    """Whether a block is just a text, or a reply and the results of its calls in their order."""
    message = entries[0].message
    if message.parts or message.role == "tool":
        return False
    if not message.tool_calls:
        return len(entries) == 1 and has_text(message.content)
    answered = [e.message.role == "tool" and e.message.tool_call_id for e in entries[1:]]
    return (
        (message.role, entries[0].status) == ("assistant", "complete")
        and answered == [call.id for call in message.tool_calls]
        and len(set(answered)) == len(answered)
    )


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
