"""Chooses how much of a history to summarise."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, dropwhile

from chatledger.context.blocks import Block, in_order, to_blocks, without_thinking
from chatledger.context.mending import as_object
from chatledger.context.trimming import shortened, without_media
from chatledger.context.values import CountTokens, Entry
from chatledger.context.window import Window, starts
from chatledger.errors import LimitError
from chatledger.models import ChatMessage
from chatledger.models.messages import INSTRUCTION_ROLES

_MAX_BYTES = 20 * 2**20  # Photos count few tokens, and no summariser takes an endless request.


def to_summarise(
    entries: Sequence[Entry],
    keep_turns: int | None,
    keep_tokens: int | None,
    count_tokens: CountTokens,
    max_tokens: int | None = None,
    *,
    is_whole: bool = True,
) -> tuple[list[ChatMessage], int] | None:
    """The messages for the summariser and the last position among them, if there are any.

    Given only the start of a history, it gives the plan for the whole, or None if it needs more.
    """
    rest = list(_replaceable(entries))
    summary = [rest.pop(0)] if rest and rest[0].is_summary else []
    # The summariser's own instructions change the prefix, so no thinking would hold.
    blocks = [without_thinking(block) for block in to_blocks(rest, "close")]
    earlier = [without_thinking(block) for block in to_blocks(summary, "close")]
    old = blocks[: _kept_from(blocks, keep_turns, keep_tokens, count_tokens, bool(summary))]
    if not any(block.messages for block in old):
        return None
    reader = Window(max_tokens, count_tokens=count_tokens, max_bytes=max_tokens and _MAX_BYTES)
    if max_tokens is not None and reader.fitting_from(earlier + old, []):
        old = _first_batch(old, earlier, reader)
    elif not is_whole:
        return None
    if not is_whole and any(map(_under_way, old)):
        return None  # The missing result may come further on.
    messages = in_order(earlier + old)
    if max_tokens is not None and reader.fitting_from(earlier + old, []):
        messages = _squeezed(messages, max_tokens, reader)
    return messages, max(block.entries[-1].position for block in old)


def _first_batch(old: list[Block], earlier: list[Block], reader: Window) -> list[Block]:
    """The most that fits beside the earlier summary, for choice in whole turns; or the least."""
    most = len(old) - reader.fitting_from(old[::-1], earlier)
    reach = list(accumulate((block.entries[-1].position for block in old), max))
    first = next(index for index, block in enumerate(old) if block.messages)
    safe = [cut for cut in range(first + 1, len(old)) if reach[cut - 1] < old[cut].position]
    fitting = [cut for cut in safe if cut <= most]
    whole_turns = [cut for cut in fitting if old[cut].role == "user"]
    return old[: (whole_turns or fitting or safe[:1] or [len(old)])[-1]]


def _squeezed(messages: list[ChatMessage], max_tokens: int, reader: Window) -> list[ChatMessage]:
    """Messages that cannot be parted, with no media and as much of each text as fits."""
    bare, limit = list(map(without_media, messages)), max_tokens
    while limit:
        short = [_short(message, limit, reader.count_tokens) for message in bare]
        if reader.fitting_from([Block("", [], [(0, message) for message in short])], []) == 0:
            return short
        limit = limit * 2 // 3
    raise LimitError("max_tokens is too small for even the shortest form of the oldest messages")


def _short(message: ChatMessage, limit: int, count_tokens: CountTokens) -> ChatMessage:
    if count_tokens(message) > limit:
        calls = [
            call.model_copy(update={"arguments": as_object(call.arguments[:limit])})
            for call in message.tool_calls
        ]
        message = message.model_copy(update={"tool_calls": calls, "reasoning_content": ""})
    return shortened(message, limit, count_tokens) if message.text or message.parts else message


def _kept_from(
    blocks: list[Block],
    keep_turns: int | None,
    keep_tokens: int | None,
    count_tokens: CountTokens,
    after_summary: bool,
) -> int:
    turns = starts(blocks, "user")
    cut = 0
    # What lies between a summary and the first turn is the rest of a turn, and counts as one.
    if keep_turns and keep_turns < len(turns) + after_summary:
        cut = turns[-keep_turns]
    if keep_tokens is not None:
        least = Window(keep_tokens, count_tokens=count_tokens).fitting_from(blocks, [])
        choices = turns + starts(blocks, "assistant", turns[-1] if turns else 0)
        if least and choices:
            cut = max(cut, next((i for i in choices if i >= least), choices[-1]))
    if 0 in (keep_turns, keep_tokens):
        cut = len(blocks)
    return _safe_cut(blocks, cut, turns)


def _replaceable(entries: Iterable[Entry]) -> Iterator[Entry]:
    """All but the leading instructions. It starts with the summary, if there is one."""
    return dropwhile(lambda e: e.message.role in INSTRUCTION_ROLES and not e.is_summary, entries)


def _safe_cut(blocks: list[Block], cut: int, turns: list[int]) -> int:
    """Move back until no result is parted from its call, and no reply from its future."""
    rounds = [index for index, block in enumerate(blocks) if block.role == "assistant"]
    if rounds and _under_way(blocks[rounds[-1]]):
        cut = min(cut, rounds[-1])
    cut = next((index for index in range(cut) if blocks[index].is_running), cut)
    reach = list(accumulate((block.entries[-1].position for block in blocks), max))
    whole_turns = set(turns)
    while 0 < cut < len(blocks):
        at_a_start = cut in whole_turns or not turns or cut > turns[-1] + 1
        if at_a_start and reach[cut - 1] < blocks[cut].position:
            break
        cut -= 1
    return cut


def _under_way(block: Block) -> bool:
    return any(entry.status == "streaming" for entry in block.entries) or any(
        repair.kind == "closed_call" for repair in block.repairs
    )


def fingerprint(entries: Iterable[Entry], through_position: int) -> str:
    """A digest that changes if anything that a summary would replace does."""
    digest = hashlib.sha256()
    for entry in _replaceable(entries):
        if entry.is_summary or entry.position <= through_position:
            body = entry.message.model_dump_json(exclude_defaults=True)
            digest.update(f"{entry.message_id} {entry.status} {body}\n".encode())
    return digest.hexdigest()
