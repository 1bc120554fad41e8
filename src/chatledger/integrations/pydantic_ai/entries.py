"""Pydantic AI's tree of entries, as a session's current line and its variants.

An entry's id is in the keys of its messages. What was written elsewhere goes by its message id.
The current line needs no more than that. A line that is left is noted as a list of message ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_ai.conversation_store import ConversationEntry
from pydantic_ai.messages import ModelMessage, ModelResponse

from chatledger import Message, Repository
from chatledger.integrations.kit import latest
from chatledger.integrations.pydantic_ai.messages import decode_groups, encode_groups

_FIRST_KEY = "entry/0/"
_LEFT = "pydantic_ai/left/"


class Entry(NamedTuple):
    id: str
    rows: list[Message]
    message: ModelMessage


def to_messages(entries: Sequence[ConversationEntry], left: Sequence[Entry]) -> list[Message]:
    """A rewritten history repeats replies of the line that it has `left`. They are paid for."""
    paid = {_call(entry.message) for entry in left} - {None}
    return [
        Message.from_model(
            chat, key=f"entry/{number}/{entry.id}", inherited=_call(entry.message) in paid
        )
        for entry, chats in zip(entries, decode_groups(e.message for e in entries), strict=True)
        for number, chat in enumerate(chats)
    ]


def _call(message: ModelMessage) -> object:
    """Which call to a model gave this message, whatever has been done to its parts."""
    if isinstance(message, ModelResponse):
        return message.timestamp, message.provider_response_id, message.usage.total_tokens
    return None


def linked(line: Sequence[Entry], limit: int | None) -> list[ConversationEntry]:
    """The last `limit` entries. `line` holds one more, unless they are all that there is."""
    parents = [None, *(entry.id for entry in line)]
    start = 0 if limit is None else max(0, len(line) - limit)
    return [
        ConversationEntry(id=entry.id, parent_id=parents[index], message=entry.message)
        for index, entry in enumerate(line[start:], start)
    ]


@dataclass(frozen=True)
class Tree:
    """One session's entries. `types` are the classes to rebuild in them."""

    repository: Repository
    session: int | str
    types: Sequence[type]

    def current(self, count: int | None = None) -> list[Entry]:
        """The current line, or its last `count` entries."""
        return latest(self.repository, self.session, count, self._entries)

    def line_to(self, entry_id: str, count: int | None = None) -> list[Entry]:
        """The line that ends with an entry, or at least its last `count`; empty if none does."""
        line = self.current(count)
        if line and line[-1].id == entry_id:
            return line
        if found := _through(line if count is None else self.current(), entry_id):
            return found
        left = self.repository.get_state(self.session, _LEFT + entry_id)
        left = left or self.repository.get_state(self.session, prefix=_LEFT)
        for ids in left.values():
            rows = {row.message_id: row for row in self.repository.get_messages(self.session, ids)}
            if found := _through(self._entries([rows[n] for n in ids if n in rows]), entry_id):
                return found
        return []

    def move_to(self, entry_id: str | None, tips: Sequence[str]) -> bool:
        """Make the current line end with an entry, or before the first. False if it is gone.

        Of the lines that were left, this one among them, only those that end in `tips` stay noted.
        """
        line = self.line_to(entry_id, 1) if entry_id else []
        if entry_id and not line:
            return False
        self._note_current_line(tips)
        last = line[-1].rows[-1] if line else None
        if last and last.aside:
            self.repository.switch_variant(self.session, last.message_id)
        after = last.message_id if last else None
        following = self.repository.list_messages(
            self.session, after=after, include_compacted=True, limit=1
        )
        for row in following:
            self.repository.branch(self.session, row.message_id)
        return True

    def _note_current_line(self, tips: Sequence[str]) -> None:
        line = self.current()
        noted = self.repository.get_state(self.session, prefix=_LEFT)
        changes: dict[str, list[int] | None] = dict.fromkeys(
            noted.keys() - {_LEFT + tip for tip in tips}
        )
        if line and line[-1].id in tips:
            changes[_LEFT + line[-1].id] = [row.message_id for entry in line for row in entry.rows]
        self.repository.set_state(self.session, changes)

    def _entries(self, rows: list[Message]) -> list[Entry]:
        entries = []
        for group, message in encode_groups(rows, types=self.types):
            key = group[0].key or ""
            if not key.startswith(_FIRST_KEY):
                entries.append(Entry(str(group[-1].message_id), group, message))
                continue
            entry_id = key.removeprefix(_FIRST_KEY)
            own = [row for row in group if row.key and row.key.endswith(entry_id)]
            if len(own) < len(group):  # A saved request does not grow by what others add to it.
                entries += self._entries(own) + self._entries([r for r in group if r not in own])
            else:
                entries.append(Entry(entry_id, group, message))
        return entries


def _through(line: list[Entry], entry_id: str) -> list[Entry]:
    ends = (end for end, entry in enumerate(line, 1) if entry.id == entry_id)
    return line[: next(ends, 0)]
