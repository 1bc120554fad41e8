"""Chooses the part of a history that fits a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from math import ceil, inf
from operator import itemgetter
from typing import NamedTuple

from pydantic_core import to_json

from chatledger.context.blocks import (
    Block,
    has_thinking,
    in_order,
    to_blocks,
    without_stale_thinking,
    without_thinking,
)
from chatledger.context.tokens import estimate_tokens
from chatledger.context.trimming import shortened, split_head
from chatledger.context.values import Context, CountTokens, Entry, Gap, Repair, Thinking, Unanswered
from chatledger.errors import LimitError
from chatledger.models import ChatMessage

_SHORTEST_RESULT = 32  # Tokens.
# Tokens and bytes, by a message's id(). Holding the message keeps that id from being reused.
Measures = dict[int, tuple[ChatMessage, int, int]]


def starts(blocks: Sequence[Block], role: str, first: int = 0) -> list[int]:
    """The indexes, from `first` on, of the blocks in which `role` says something."""
    return [i for i in range(first, len(blocks)) if blocks[i].role == role and blocks[i].messages]


def _latest_summary(blocks: Sequence[Block]) -> tuple[int, list[Block]]:
    """The index of the last block with a server's summary, and what stays of it if it is cut."""
    for index in reversed(range(len(blocks))):
        block = blocks[index]
        for message_id, message in reversed(block.messages):
            if message.holds_summary:
                alone = [(message_id, _summary_alone(message))]
                return index, [Block(block.role, block.entries, alone)]
    return -1, []


def _summary_alone(message: ChatMessage) -> ChatMessage:
    """What is sent of a message that holds a summary, once the rest of its turn has been cut."""
    parts = [part for part in message.parts if part.is_summary]
    if not parts:
        return message
    bare = {"content": "", "reasoning_content": "", "parts": parts[-1:], "tool_calls": []}
    return message.model_copy(update=bare)


class _Fixed(NamedTuple):
    """The `blocks` that no cut removes, and the `summary` that stays of the one at `place`."""

    blocks: list[Block]
    place: int
    summary: list[Block]

    def before(self, start: int) -> list[Block]:
        if start <= self.place or not self.summary:
            return self.blocks
        return sorted(self.blocks + self.summary, key=lambda block: block.position)


def _gap(after: Sequence[Entry], blocks: Sequence[Block], first: int, end: int) -> list[Gap]:
    if first >= end:
        return []
    before = blocks[end].entries[0].message_id if end < len(blocks) else None
    return [Gap(after[-1].message_id if after else None, before)]


def _with_short_results(block: Block, limit: int, count_tokens: CountTokens) -> Block:
    short = replace(block, messages=[], repairs=list(block.repairs))
    for message_id, message in block.messages:
        if message.role == "tool":
            # A copy is measured afresh, so the stand-in of a result that is not yet read will fit.
            given = message.model_copy()
            message = shortened(given, limit, count_tokens)
            repair = Repair("shortened_result", message_id, message.tool_call_id)
            if message is not given and repair not in short.repairs:
                short.repairs.append(repair)
        short.messages.append((message_id, message))
    return short


@dataclass
class Window:
    """The arguments of one call of `get_context`, and the context that they give."""

    max_tokens: int | None = None
    max_messages: int | None = None
    count_tokens: CountTokens = estimate_tokens
    unanswered: Unanswered = "close"
    thinking: Thinking = "auto"
    step: int = 1
    max_bytes: int | None = None
    gives_way: bool = False  # Whether a latest round that is too large shrinks or goes.
    instructions: str = ""
    filled: float = field(default=0, init=False)  # The share of the budget that too few rows took.
    measures: Measures = field(default_factory=dict, init=False)

    def of_whole(self, entries: Sequence[Entry], edited_through: int = 0) -> Context:
        """The context of a session, given all its active messages."""
        head, rest = split_head(entries)
        fixed, blocks = self._head(head), to_blocks(rest, self.unanswered)
        if self.thinking == "auto":
            if self._asked and (turns := starts(blocks, "user")):
                edited_through = max(edited_through, blocks[turns[-1]].position - 1)
            untrimmed = without_stale_thinking(fixed + blocks, edited_through)
            if self.fitting_from(untrimmed, []) == 0:
                return self._context(untrimmed, [])
        fixed, blocks = self._detached(fixed), self._detached(blocks)
        if self.fitting_from(fixed + blocks, []) == 0:
            return self._context(fixed + blocks, [])
        return self._cut(head, blocks)

    def of_ends(self, oldest: Sequence[Entry], newest: Sequence[Entry]) -> Context | None:
        """The same context from the two ends of a session, or None if more must be read.

        `oldest` is the head, the message after it and, in their order, the last user message and
        the last server's summary before `newest`.
        """
        head, landmarks = split_head(oldest)
        if not landmarks:
            return None
        blocks = self._detached(to_blocks(newest, self.unanswered))
        if blocks[0].role != "user":
            partial = blocks.pop(0)  # It may have begun before the rows that were read.
            landmarks += [entry for entry in partial.entries if entry.message.holds_summary]
        if self.fitting_from(blocks, self._detached(self._head(head))) == 0:
            limits = self.max_tokens, self.max_messages, self.max_bytes
            used = zip(self._size(blocks), limits, strict=True)
            self.filled = max((amount / most for amount, most in used if most), default=0)
            return None
        earlier = self._detached(self._each(landmarks))
        if not starts(blocks, "user"):
            empty_prompt = any(block.role == "user" and not block.messages for block in earlier)
            if empty_prompt or not starts(blocks, "assistant"):
                return None
        unread = Block("unread", landmarks[-1:])
        return self._cut(head, [*earlier, unread, *blocks])

    def fitting_from(self, blocks: Sequence[Block], beside: Sequence[Block]) -> int:
        """The least index from which `blocks` fit the budget, together with those `beside`."""
        limits = self.max_tokens, self.max_messages, self.max_bytes
        if limits == (None, None, None):
            return 0
        used = self._size(beside)
        tokens, count, size = (
            inf if most is None else most - n for most, n in zip(limits, used, strict=True)
        )
        for index in range(len(blocks), 0, -1):
            for _, message in blocks[index - 1].messages:
                _, its_tokens, its_size = self.measures.get(id(message)) or self._measure(message)
                tokens, count, size = tokens - its_tokens, count - 1, size - its_size
            if tokens < 0 or count < 0 or size < 0:
                return index
        return 0

    def assume(self, stand_in: ChatMessage, tokens: int, size: int) -> None:
        """Take a message that has not been read to cost this much, which is the least it can."""
        self.measures[id(stand_in)] = stand_in, tokens, size

    def _cut(self, head: Sequence[Entry], blocks: list[Block]) -> Context:
        """Keep the latest whole turns or, if not even one fits, its prompt and latest rounds."""
        fixed = _Fixed(self._detached(self._head(head)), *_latest_summary(blocks))
        turns = starts(blocks, "user")
        start = self._first_kept(blocks, turns, fixed)
        if start is not None:
            return self._context(fixed.before(start) + blocks[start:], _gap(head, blocks, 0, start))

        gaps, before_rounds, first_round = [], head, 0
        if turns:
            prompt = blocks[turns[-1]]
            gaps = _gap(head, blocks, 0, turns[-1])
            summary = [] if fixed.place == turns[-1] else fixed.summary
            fixed = _Fixed([*fixed.blocks, prompt], fixed.place, summary)
            before_rounds, first_round = prompt.entries, turns[-1] + 1
        rounds = starts(blocks, "assistant", first_round)
        if (start := self._first_kept(blocks, rounds, fixed)) is not None:
            kept = fixed.before(start) + blocks[start:]
        else:
            start = rounds[-1] if rounds else first_round
            kept = fixed.before(start) + blocks[start:]
            if not (self.gives_way and rounds):
                raise self._too_small(kept)
            if not (kept := self._squeezed(kept)):
                start, kept = len(blocks), fixed.before(len(blocks))
                if self.fitting_from(kept, []):
                    raise self._too_small(kept)
        return self._context(kept, gaps + _gap(before_rounds, blocks, first_round, start))

    def _first_kept(self, blocks: list[Block], choices: list[int], fixed: "_Fixed") -> int | None:
        start = self._start(blocks, choices, fixed.blocks)
        if start is None or fixed.before(start) is fixed.blocks:
            return start
        return self._start(blocks, choices, fixed.before(start))

    def _squeezed(self, blocks: list[Block]) -> list[Block]:
        """The blocks with results that are short enough to fit; nothing if none would be."""
        limit = min(most for most in (self.max_tokens, self.max_bytes, 2**20) if most is not None)
        while limit >= _SHORTEST_RESULT:
            smaller = [_with_short_results(block, limit, self.count_tokens) for block in blocks]
            if self.fitting_from(smaller, []) == 0:
                return smaller
            limit = limit * 2 // 3
        return []

    def _start(self, blocks: list[Block], choices: list[int], beside: list[Block]) -> int | None:
        """The earliest choice that fits and begins a step; failing that, the last, if it fits."""
        least = self.fitting_from(blocks, beside)
        if not choices or choices[-1] < least:
            return None
        # Positions never change, so this boundary stays put until the window outgrows it.
        boundary = ceil(blocks[least - 1].position / self.step) * self.step if least else 0
        return next((i for i in choices if blocks[i].position > boundary), choices[-1])

    @cached_property
    def _asked(self) -> ChatMessage | None:
        is_blank = not self.instructions.strip()
        return None if is_blank else ChatMessage(role="system", content=self.instructions)

    def _head(self, head: Sequence[Entry]) -> list[Block]:
        """The head, with this request's instructions between the stored ones and the summary."""
        if not self._asked:
            return self._each(head)
        stored = list(takewhile(lambda entry: not entry.is_summary, head))
        asked = Entry(0, stored[-1].position if stored else 0, "complete", False, self._asked)
        return self._each([*stored, asked, *head[len(stored) :]])

    def _each(self, entries: Sequence[Entry]) -> list[Block]:
        return [block for entry in entries for block in to_blocks([entry], self.unanswered)]

    def _detached(self, blocks: list[Block]) -> list[Block]:
        """The blocks as they are sent when the history before them is not the stored one."""
        if self.thinking == "keep" or not has_thinking(m for b in blocks for _, m in b.messages):
            return blocks
        return [without_thinking(block) for block in blocks]

    def _measure(self, message: ChatMessage) -> tuple[ChatMessage, int, int]:
        size = 0 if self.max_bytes is None else len(to_json(message))
        measured = self.measures[id(message)] = message, self.count_tokens(message), size
        return measured

    def _size(self, blocks: Sequence[Block]) -> tuple[int, int, int]:
        """Tokens, messages and bytes."""
        known = self.measures.get
        each = [known(id(m)) or self._measure(m) for block in blocks for _, m in block.messages]
        return sum(map(itemgetter(1), each)), len(each), sum(map(itemgetter(2), each))

    def _too_small(self, least: list[Block]) -> LimitError:
        tokens, count, size = self._size(least)
        return LimitError(
            "the budget is too small: what every request must have, such as the instructions and "
            f"the latest prompt, needs max_tokens={tokens} and max_messages={count}"
            + (f" and max_bytes={size}" if size else "")
        )

    def _context(self, blocks: list[Block], left_out: list[Gap]) -> Context:
        repairs = [repair for block in blocks for repair in block.repairs]
        return Context(in_order(blocks), self._size(blocks)[0], left_out, repairs)
